"""Plots of a table and of runs' logs."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from gptbert.errors import require
from gptbert.study.rendering import Entry, Sheet, one_line

Curve = tuple[Sequence[float], Sequence[float]]

_NO_ENTRY = Entry({}, set(), "mean")
_COLLAPSED = "×: a run predicts a single class."
_MOST_POINTS, _PER_ROW, _LETTERS_PER_INCH = 400, 3, 15
_APART = 0.2  # how far the lines' points are spread round their label, so that their bars do not overlap
# Labels stay text: no mathematics is read in them, and the viewer's fonts draw them.
_STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}


def colour(index: int) -> str:
    from matplotlib import colormaps, colors

    return colors.to_hex(colormaps["tab20"]((2 * index + index // 10 % 2) % 20))


@contextmanager
def _panels(count: int, out: io.BytesIO, kind: str) -> Iterator[list[Any]]:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        if kind == "svg":
            warnings.filterwarnings("ignore", "Glyph .* missing")
        rows, columns = math.ceil(count / _PER_ROW), min(count, _PER_ROW)
        figure = Figure((4.2 * columns, 3 * rows), layout="constrained")
        panels = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
        for panel in panels:
            panel.grid(alpha=0.3)
            panel.spines[["top", "right"]].set_visible(False)
        yield panels
        figure.savefig(out, format=kind, dpi=150, metadata={"Date": None} if kind == "svg" else None)


def of_sheet(sheet: Sheet, kind: str) -> bytes:
    """A panel for each column, the last axis along it, a line for each arm of the others, and a dot for each seed.

    Bars show the standard deviation over the seeds or, with one seed, the 95% interval over the examples.
    """
    require(sheet.axes, "The table has no axis to plot against.")
    labels = list(dict.fromkeys(row[-1] for row in sheet.rows))
    lines = list(dict.fromkeys(row[:-1] for row in sheet.rows))
    columns = [name for name in sheet.columns if any(name in row for row in sheet.rows.values())]
    keys: dict[str, None] = {}
    with _panels(len(columns), out := io.BytesIO(), kind) as panels:
        for panel, name in zip(panels, columns, strict=True):
            handles, collapsed = [], []
            seeded = any(len(row[name].values) > 1 for row in sheet.rows.values() if name in row)
            for index, line in enumerate(lines):
                entries = [sheet.rows.get((*line, label), {}).get(name, _NO_ENTRY) for label in labels]
                places = np.arange(len(labels)) + _APART * (index / len(lines) - 0.5 + 0.5 / len(lines))
                centres = [entry.centre for entry in entries]
                handles += panel.plot(places, centres, "o-", ms=4, color=colour(index))
                halves = [
                    each.spread if seeded else (each.interval or (0, math.nan))[1] - each.centre for each in entries
                ]
                if np.isfinite(halves).any():
                    panel.errorbar(places, centres, halves, fmt="none", color=colour(index), lw=1, capsize=2)
                    keys["Bars: " + ("standard deviation over seeds." if seeded else "95% interval over examples.")] = (
                        None
                    )
                for place, entry in zip(places, entries, strict=True):
                    panel.plot([place] * len(entry.values), entry.values, ".", color=colour(index), alpha=0.4)
                    collapsed += [(place, entry.by_seed[seed]) for seed in sorted(entry.collapsed)]
            if collapsed:
                panel.plot(*zip(*collapsed, strict=True), "kx", ms=8)
                keys[_COLLAPSED] = None
            panel.set_xticks(range(len(labels)), list(map(one_line, labels)))
            panel.set(ylabel=one_line(name), xlabel=one_line(sheet.axes[-1]))
        _legend(panels[-1], handles, lines, sheet)
        _footer(panels[0].figure, [*keys, *sheet.remarks])
        panels[0].figure.suptitle(one_line(sheet.title))
    return out.getvalue()


def of_two_metrics(sheet: Sheet, x: str, y: str, log: str, kind: str) -> bytes:
    """A point for each arm. A line joins those that differ only in the last axis, and a dot shows each seed."""
    lines: dict[tuple[str, ...], list[tuple[str, Entry, Entry]]] = {}
    for labels, row in sheet.rows.items():
        if row[x].values and row[y].values:
            lines.setdefault(labels[:-1], []).append((", ".join(labels[-1:]), row[x], row[y]))
    require(lines, f"No arm has both {x} and {y}.")
    for axis, name in {"x": x, "y": y}.items():
        values = [value for row in sheet.rows.values() for value in row[name].values]
        require(axis not in log or not min(values) <= 0, f"{name} is not always above 0, so its axis cannot be log.")
    with _panels(1, out := io.BytesIO(), kind) as (panel,):
        handles = []
        for index, points in enumerate(lines.values()):
            centres = [(across.centre, up.centre) for _, across, up in points]
            handles += panel.plot(*zip(*centres, strict=True), "o-", ms=4, color=colour(index))
            for (label, across, up), centre in zip(points, centres, strict=True):
                for seed, height in up.by_seed.items():
                    if not isinstance(height, str) and not isinstance(place := across.by_seed[seed], str):
                        mark = {"marker": "x", "color": "k", "ms": 8} if seed in up.collapsed else {}
                        panel.plot(place, height, **{"marker": ".", "color": colour(index), "alpha": 0.4} | mark)
                if len(lines) == 1 and sheet.axes != [x]:
                    panel.annotate(one_line(label), centre, xytext=(4, 4), textcoords="offset points")
        _legend(panel, handles, list(lines), sheet)
        collapsed = any(up.collapsed for points in lines.values() for _, _, up in points)
        _footer(panel.figure, [*[_COLLAPSED] * collapsed, *sheet.remarks])
        for axis in log:
            panel.set(**{f"{axis}scale": "log"})
            # Matplotlib would write the ticks as mathematics, which is turned off here.
            getattr(panel, f"{axis}axis").set(major_formatter="{x:g}", minor_formatter=_minor_ticks())
        panel.set(title=one_line(sheet.title), xlabel=one_line(x), ylabel=one_line(y))
    return out.getvalue()


def _legend(panel: Any, handles: list[Any], lines: list[tuple[str, ...]], sheet: Sheet) -> None:
    """Beside the panel, where it covers no curve."""
    if len(lines) > 1:
        labels, title = [one_line(", ".join(line)) for line in lines], one_line(", ".join(sheet.axes[:-1]))
        panel.legend(handles, labels, title=title, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        panel.figure.set_figwidth(panel.figure.get_figwidth() + 0.6 + 0.07 * min(60, max(map(len, labels))))


def _footer(figure: Any, sentences: list[str]) -> None:
    if lines := textwrap.wrap(one_line(" ".join(sentences)), int(_LETTERS_PER_INCH * figure.get_figwidth())):
        figure.supxlabel("\n".join(lines), fontsize=8)
        figure.set_figheight(figure.get_figheight() + 0.14 * (len(lines) - 1))


def _minor_ticks() -> Any:
    from matplotlib.ticker import LogFormatter

    return LogFormatter(labelOnlyBase=False)


def of_curves(title: str, curves: Mapping[int, Sequence[Curve]]) -> bytes:
    """An SVG picture. Curves under one number have that `colour`. Long ones are averaged over neighbouring steps."""
    with _panels(1, out := io.BytesIO(), "svg") as (panel,):
        for index, alike in curves.items():
            for curve in alike:
                parts = np.array_split(np.array(curve, float), min(len(curve[0]), _MOST_POINTS), axis=1)
                parts[0] = parts[0][:, :1]  # so that a branch starts where it forks
                steps, values = np.array([part.mean(axis=1) for part in parts]).T
                panel.plot(steps, values, marker="o" if len(steps) < 20 else "", ms=3, lw=1, color=colour(index))
        panel.set(title=one_line(title), xlabel="step")
    return out.getvalue()
