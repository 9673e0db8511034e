"""A table's text in each format. Labels and notes are the user's, and stay text in all of them."""

import csv
import dataclasses
import html
import io
import math
import re
from collections.abc import Mapping

import numpy as np
from rich.cells import cell_len

from gptbert.metrics.overlap import Overlap, in_words

BASELINE = "trivial baseline"


def one_line(text: str) -> str:
    """Without the control characters that would break a row or steer a terminal."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip()


@dataclasses.dataclass(frozen=True)
class Entry:
    """One arm's scores by one metric."""

    by_seed: dict[int, float | str]  # a number, or why there is none
    collapsed: set[int]
    statistic: str
    standard_errors: tuple[float, ...] = ()  # of each value, over the examples that were scored
    overlaps: tuple[Overlap, ...] = ()  # of the values whose examples were not all held out

    @property
    def overlap(self) -> str:
        """The largest, since each seed may train on its own sample."""
        worst = in_words(max(self.overlaps, key=lambda each: sum(each.values()), default={}))
        return "up to " * any(each != self.overlaps[0] for each in self.overlaps) + worst

    @property
    def values(self) -> list[float]:
        return [value for value in self.by_seed.values() if not isinstance(value, str)]

    @property
    def centre(self) -> float:
        return float(getattr(np, self.statistic)(self.values)) if self.values else math.nan

    @property
    def spread(self) -> float:
        return float(np.std(self.values, ddof=1)) if len(self.values) > 1 else math.nan

    @property
    def interval(self) -> tuple[float, float] | None:
        """95%, over the examples. The seeds share those, so more seeds do not narrow it."""
        if not self.values or len(self.standard_errors) != len(self.values):
            return None
        half = 1.96 * float(np.mean(self.standard_errors))
        return self.centre - half, self.centre + half


@dataclasses.dataclass(frozen=True)
class Sheet:
    title: str
    axes: list[str]
    columns: list[str]
    rows: dict[tuple[str, ...], dict[str, Entry]]
    references: Mapping[str, Mapping[str, float]]
    notes: list[str]
    statistic: str
    digits: int
    each_seed: bool
    intervals: bool
    remarks: list[str]

    def lines(self) -> list[list[str]]:
        """The heading, the arms and the references."""
        width = max(len(self.axes), bool(self.references))

        def line(labels: tuple[str, ...], texts: list[str]) -> list[str]:
            return [one_line(each) for each in [*(*labels, *[""] * width)[:width], *texts]]

        ours = [
            line(labels or ("gptbert",), [self._text(row[name]) if name in row else "not run" for name in self.columns])
            for labels, row in self.rows.items()
        ]
        theirs = [
            line((label,), [self._reference(label, row[name]) if name in row else "" for name in self.columns])
            for label, row in self.references.items()
        ]
        return [line(tuple(self.axes), self.columns), *ours, *theirs]

    def _reference(self, label: str, value: float) -> str:
        """Other people's figures keep their own digits."""
        return f"{round(value, self.digits) if label == BASELINE else value:g}"

    def _number(self, value: float) -> str:
        return f"{value:.{self.digits}{'e' if abs(value) >= 1e9 else 'f'}}"  # such as FLOPs

    def _text(self, entry: Entry) -> str:
        ends = entry.interval if self.intervals else None
        return self._over_seeds(entry) + (f" [{', '.join(map(self._number, ends))}]" if ends else "")

    def _over_seeds(self, entry: Entry) -> str:
        each = [
            (value if isinstance(value, str) else self._number(value)) + "†" * (seed in entry.collapsed)
            for seed, value in entry.by_seed.items()
        ]
        if len(each) == 1 or not entry.values:
            return ", ".join(dict.fromkeys(each))
        text = self._number(entry.centre) + f" ± {self._number(entry.spread)}" * (len(entry.values) > 1)
        if self.each_seed:
            return f"{text} ({', '.join(each)})"
        return (
            text
            + "†" * bool(entry.collapsed)
            + f" ({len(entry.values)} of {len(each)})" * (len(entry.values) < len(each))
        )

    def caption(self) -> list[str]:
        entries = [entry for row in self.rows.values() for entry in row.values()]
        seeds = list(entries[0].by_seed)
        method = f"{self.statistic.capitalize()} ± standard deviation over seeds {', '.join(map(str, seeds))}"
        method = f"{method}{', and each seed' * self.each_seed}." if len(seeds) > 1 else "One seed."
        marks = ["† The run predicts a single class."] * any(entry.collapsed for entry in entries)
        if self.intervals:
            lacking = any(entry.values and not entry.interval for entry in entries)
            marks.append(
                "In square brackets: a 95% interval over the examples that were scored"
                + (", where the result gives a standard error." if lacking else ".")
            )
        return [method, *marks, *map(one_line, [*self.remarks, *self._overlaps(), *self.notes])]

    def _overlaps(self) -> list[str]:
        """A sentence for each count, which names its rows unless it holds for all."""
        places: dict[str, list[tuple[str, str]]] = {}
        for labels, row in self.rows.items():
            for column, entry in row.items():
                if entry.overlaps:
                    places.setdefault(entry.overlap, []).append((column, " ".join(labels)))
        sentences = []
        for text, own in places.items():
            columns, rows = (dict.fromkeys(names) for names in zip(*own, strict=True))
            where = ", ".join(columns) + f" (for {', '.join(rows)})" * (len(rows) < len(self.rows))
            sentences.append(f"Not held out in {where}: {text}.")
        return sentences


def plain(sheet: Sheet) -> str:
    lines = sheet.lines()
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    aligned = [
        "  ".join(text + " " * (width - cell_len(text)) for text, width in zip(line, widths, strict=True))
        for line in lines
    ]
    return "\n".join([*filter(None, [one_line(sheet.title)]), *map(str.rstrip, aligned), *sheet.caption()])


def markdown(sheet: Sheet) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|~$&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))

    def block(text: str) -> str:  # nor may it open a list or a heading
        return re.sub(r"^(\d*)([#+=-]|(?<=\d)[.)](?= ))", r"\1\\\2", escaped(text))

    heading, *lines = (f"| {' | '.join(map(escaped, line))} |" for line in sheet.lines())
    table = "\n".join([heading, "|---" * len(sheet.lines()[0]) + "|", *lines])
    parts = [f"**{escaped(sheet.title)}**"] * bool(sheet.title) + [table, "\n".join(map(block, sheet.caption()))]
    return "\n\n".join(parts) + "\n"


_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # after a line's end they would be its arguments
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "†": r"$^\dagger$",
}


def latex(sheet: Sheet) -> str:
    def escaped(text: str) -> str:
        return re.sub("-(?=-)", "-{}", text.translate(str.maketrans(_LATEX)))  # two hyphens would join into a dash

    heading, *lines = (" & ".join(map(escaped, line)) + r" \\" for line in sheet.lines())
    title = [one_line(sheet.title).removesuffix(".") + "."] * bool(sheet.title)
    caption = escaped(" ".join([*title, *sheet.caption()]))
    ours, theirs = lines[: len(sheet.rows)], lines[len(sheet.rows) :]
    body = [r"\toprule", heading, r"\midrule", *ours, *[r"\midrule"] * bool(theirs), *theirs, r"\bottomrule"]
    tabular = [rf"\begin{{tabular}}{{{'l' * len(sheet.lines()[0])}}}", *body, r"\end{tabular}"]
    return "\n".join([r"\begin{table}", r"\centering", *tabular, rf"\caption{{{caption}}}", r"\end{table}", ""])


def csv_text(sheet: Sheet) -> str:
    def inert(value: object) -> object:
        """A spreadsheet would run text that begins like a formula."""
        if isinstance(value, float) and not math.isfinite(value):
            return "nan"
        risky = isinstance(value, str) and re.match(r"\s*[=+@-]|[\t\r]", value)
        return f"'{value}" if risky and not re.fullmatch(r"[+-]?[\d.]+(e[+-]?\d+)?", str(value)) else value

    axes = sheet.axes or ["source"] * bool(sheet.references)
    seeds = list(next(entry for row in sheet.rows.values() for entry in row.values()).by_seed)
    ends = ["low", "high"] * sheet.intervals
    overlap = ["overlap"] * any(entry.overlaps for row in sheet.rows.values() for entry in row.values())
    lines: list[list[object]] = [
        [*axes, "metric", sheet.statistic, "sd", *ends, "collapsed", *(f"seed {seed}" for seed in seeds), *overlap]
    ]
    for labels, row in sheet.rows.items():
        for name, entry in row.items():
            summary = [entry.centre if entry.values else "", entry.spread if len(entry.values) > 1 else ""]
            summary += (entry.interval or ("", "")) if ends else ()
            summary += [len(entry.collapsed), *entry.by_seed.values(), *[entry.overlap] * len(overlap)]
            lines.append([*(labels or ["gptbert"] * len(axes)), name, *summary])
    for label, figures in sheet.references.items():
        lines += [
            [label, *[""] * (len(axes) - 1), name, value, *[""] * (2 + len(ends + seeds + overlap))]
            for name, value in figures.items()
        ]
    if sheet.remarks:  # in a column, so that every line keeps the same fields
        lines = [[*line, "remarks" if not number else " ".join(sheet.remarks)] for number, line in enumerate(lines)]
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(map(inert, line) for line in lines)
    return text.getvalue()


def html_text(sheet: Sheet) -> str:
    """For a notebook. Its mathematics renderer would read text between dollar signs, except inside these classes."""
    title = [f"<b>{html.escape(one_line(sheet.title))}</b>"] * bool(sheet.title)
    caption = "<br>".join(map(html.escape, sheet.caption()))
    parts = "".join([*title, html_table(sheet.lines()), f"<p>{caption}</p>"])
    return f'<div class="tex2jax_ignore mathjax_ignore">{parts}</div>'


def html_table(lines: list[list[str]]) -> str:
    """The first line is the heading."""
    rows = (
        "<tr>" + "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in line) + "</tr>"
        for tag, line in zip(["th", *["td"] * (len(lines) - 1)], lines, strict=True)
    )
    return '<div class="wide"><table>' + "\n".join(rows) + "</table></div>"
