"""A sweep's results: summarised over seeds, compared, and laid out as a paper's table."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from gptbert.devices import hosts
from gptbert.errors import require
from gptbert.store.files import PathLike, as_folder, output_file, write_whole
from gptbert.study import plotting, rendering
from gptbert.study.cells import GRID, Cell, read_cells
from gptbert.study.rendering import Entry, Sheet

Arm = str | float | Mapping[str, object]  # each axis's label; with one axis, the label alone

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")


class Difference(NamedTuple):
    mean: float
    low: float
    high: float
    confidence: float
    seeds: int
    collapsed: bool = False  # whether a run of either arm predicts a single class
    checked: bool = True  # whether the last call of the sweep confirmed the results of both arms

    def __str__(self) -> str:
        interval = f"{100 * self.confidence:g}% interval {self.low:+.4f} to {self.high:+.4f}"
        warning = "; a run predicts a single class" * self.collapsed
        warning += "; the last call of the sweep did not check them all" * (not self.checked)
        return f"{self.mean:+.4f} ({interval}, paired over {self.seeds} seeds{warning})"


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Table:
    """A row for each arm and a column for each metric. Methods that change it return a copy."""

    cells: tuple[Cell, ...]
    title: str = ""
    notes: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ()  # those shown; by default all
    across: str | None = None
    statistic: Literal["mean", "median"] = "mean"
    digits: int = 3
    each_seed: bool = True
    references: Mapping[str, Mapping[str, float]] = dataclasses.field(default_factory=dict)
    intervals: bool = False
    baseline: bool = False
    _chosen: bool = False  # whether `best` has chosen among the arms

    @classmethod
    def read(cls, folder: PathLike) -> Self:
        """A sweep's table as its folder stands, with the results of earlier grids too. It runs nothing."""
        require((path := as_folder(folder) / GRID).exists(), f"{folder} is not a sweep's folder: it has no {GRID}.")
        return cls(cells=read_cells(path.parent))

    def show(
        self,
        *metrics: str,
        across: str | None = None,
        statistic: Literal["mean", "median"] | None = None,
        digits: int | None = None,
        each_seed: bool | None = None,
        title: str | None = None,
        intervals: bool | None = None,
        baseline: bool | None = None,
    ) -> Self:
        """Shows only these metrics. The labels of the axis `across` become columns. What is left out stays as it is.

        `intervals` adds a 95% interval over the examples that were scored. `baseline` adds a row for a trivial
        prediction. Besides the metrics, `tokens` and `flops` give what each training run cost.
        """
        for metric in metrics:
            self._check_metric(metric)
        require(across in (None, *self._axes), f"across is {across!r}; the axes are {', '.join(self._axes)}.")
        require(statistic in (None, "mean", "median"), f"statistic is {statistic!r}; give mean or median.")
        given = {"across": across, "statistic": statistic, "digits": digits, "each_seed": each_seed, "title": title}
        given |= {"intervals": intervals, "baseline": baseline}
        changes = {name: value for name, value in given.items() if value is not None}
        return dataclasses.replace(self, metrics=metrics or self.metrics, **changes)  # type: ignore[arg-type]

    def beside(self, references: Mapping[str, Mapping[str, float]]) -> Self:
        """With rows of other people's figures, each by column. A column that only they have says "not run"."""
        return dataclasses.replace(self, references={**self.references, **references})

    def noting(self, *notes: object) -> Self:
        return dataclasses.replace(self, notes=(*self.notes, *filter(None, map(str, notes))))

    def best(self, *axes: str, on: str) -> Self:
        """For each arm of the other axes, the values of these that do best by a dev metric, such as max:accuracy."""
        direction, _, metric = on.partition(":")
        require(direction in ("max", "min") and metric, f"on is {on!r}; give max: or min: and a metric.")
        require(not _is_test(metric), f"{metric} is a test score; choose on a dev set.")
        require(axes and set(axes) <= set(self._axes), f"Name axes to choose among {', '.join(self._axes)}.")
        self._check_metric(metric)
        groups: dict[tuple[str, ...], list[list[Cell]]] = {}
        for cells in self._arms().values():
            groups.setdefault(tuple(label for name, label in cells[0].arm.items() if name not in axes), []).append(
                cells
            )

        for rest, group in groups.items():
            done = [cell for cells in group for cell in cells if cell.state == "done"]
            require(
                not done or any(metric in _figures(cell) for cell in done),
                f"{', '.join(rest)} has no {metric} to choose by; have every trial return its score under one name.",
            )

        def merit(cells: list[Cell]) -> tuple[int, float]:  # a value that lacks a seed cannot win by luck
            entry = self._entry(cells, metric)
            finite = math.isfinite(entry.centre)
            return len(entry.values) * finite, entry.centre * (1 if direction == "max" else -1) if finite else 0

        winners = {rest: max(group, key=merit) for rest, group in groups.items()}
        picks = []
        for rest, cells in winners.items():
            pick = ", ".join(cells[0].arm[name] for name in axes) if merit(cells)[0] else "no finite score"
            picks.append(f"{pick} for {', '.join(rest)}" if rest else pick)
        kept = [
            dataclasses.replace(cell, arm={name: label for name, label in cell.arm.items() if name not in axes})
            for cells in winners.values()
            for cell in cells
        ]
        tried = " × ".join(str(len({cell.arm[name] for cell in self.cells})) for name in axes)
        unfinished = sum(cell.state != "done" for cell in self.cells)
        rule = f"{' and '.join(axes)}: the best of {tried} by the {self.statistic} of {metric}"
        rule += f" ({unfinished} cell(s) had no result)" * bool(unfinished)
        return dataclasses.replace(self, cells=tuple(kept), _chosen=True).noting(f"{rule}: {'; '.join(picks)}.")

    def values(self, arm: Arm, metric: str) -> dict[int, float]:
        """By seed, for the cells that have a result."""
        self._check_metric(metric)
        return {cell.seed: _figures(cell)[metric] for cell in self._cells_of(arm) if metric in _figures(cell)}

    def _cells_of(self, arm: Arm) -> list[Cell]:
        named = arm if isinstance(arm, Mapping) else dict.fromkeys(self._axes[:1], arm)
        key = tuple(str(named.get(name)) for name in self._axes)
        require(
            named.keys() == set(self._axes) and key in self._arms(),
            f"No arm is {arm!r}; give one like {self.cells[0].arm}.",
        )
        return self._arms()[key]

    def difference(self, one: Arm, other: Arm, metric: str, confidence: float = 0.95) -> Difference:
        """`one` minus `other`, with a paired t-interval over the seeds that both have. It covers only their noise."""
        from scipy import stats

        require(0 < confidence < 1, f"confidence is {confidence}; give a share, such as 0.95.")
        first, second = self.values(one, metric), self.values(other, metric)
        gaps = [first[seed] - second[seed] for seed in first if seed in second]
        require(len(gaps) > 1, f"The two arms share {len(gaps)} finished seed(s), and an interval needs two or more.")
        mean, half = np.mean(gaps), stats.t.ppf((1 + confidence) / 2, len(gaps) - 1) * stats.sem(gaps)
        cells = [*self._cells_of(one), *self._cells_of(other)]
        doubts = any(metric in cell.collapsed for cell in cells), all(cell.checked for cell in cells)
        return Difference(float(mean), float(mean - half), float(mean + half), confidence, len(gaps), *doubts)

    def markdown(self) -> str:
        return rendering.markdown(self._sheet())

    def latex(self) -> str:
        """It needs the booktabs package."""
        return rendering.latex(self._sheet())

    def csv(self) -> str:
        """A line for each arm and metric, unrounded."""
        return rendering.csv_text(self._sheet())

    def to_pandas(self) -> Any:
        """A data frame with a row for each arm and seed: its labels, its state and its unrounded metrics."""
        import pandas

        metrics, own = self.metrics or self._known_metrics, ["seed", "state", "collapsed"]
        rows = [
            [*cell.arm.values(), cell.seed, cell.state, any(name in cell.collapsed for name in metrics)]
            + [_figures(cell).get(name, math.nan) for name in metrics]
            for cell in self.cells
        ]
        return pandas.DataFrame(rows, columns=[*self._axes, *own, *metrics])

    def __repr__(self) -> str:
        return rendering.plain(self._sheet())

    def _repr_html_(self) -> str:
        return rendering.html_text(self._sheet())

    def plot(self, path: PathLike, x: str, y: str, log: Literal["", "x", "y", "xy"] = "") -> None:
        """Plots one metric against another, such as loss against flops, as .svg, .png or .pdf.

        `x` may also be an axis whose labels are numbers. `log` names the axes that are logarithmic.
        """
        require(log in ("", "x", "y", "xy"), f"log is {log!r}; give x, y or xy.")
        file, cells = output_file(path, [".svg", ".png", ".pdf"]), self.cells
        if x in self._axes:
            require(all(_NUMBER.fullmatch(cell.arm[x]) for cell in cells), f"Not every label of {x} is a number.")
            last = [{name: cell.arm[name] for name in sorted(cell.arm, key=x.__eq__)} for cell in cells]
            cells = tuple(
                dataclasses.replace(cell, arm=arm, costs=cell.costs | {x: float(arm[x])})
                for cell, arm in zip(cells, last, strict=True)
            )
        sheet = dataclasses.replace(self, cells=cells, across=None).show(x, y)._sheet()
        hosts.by_leader(write_whole, file, plotting.of_two_metrics(sheet, x, y, log, file.suffix.lower()[1:]))

    def save(self, path: PathLike) -> None:
        """As .md, .tex or .csv; or as .svg, .png or .pdf, a plot of each column against the last axis."""
        texts = {".md": self.markdown, ".tex": self.latex, ".csv": self.csv}
        ending = (file := output_file(path, [*texts, ".svg", ".png", ".pdf"])).suffix.lower()
        content = texts[ending]().encode() if ending in texts else plotting.of_sheet(self._sheet(), ending[1:])
        hosts.by_leader(write_whole, file, content)

    def _sheet(self) -> Sheet:
        """What is shown, before it takes any format."""
        axes = [name for name in self._axes if name != self.across]
        rows: dict[tuple[str, ...], dict[str, Entry]] = {}
        metrics, arms = self.metrics or self._known_metrics, list(self._arms().values())
        shown: dict[str, list[str]] = {}  # for each label of `across`, its own metrics
        for cells in arms:
            own = shown.setdefault(cells[0].arm.get(self.across or "", ""), [])
            own += [name for name in metrics if name not in own and any(name in _figures(cell) for cell in cells)]
        trivial: dict[str, list[float]] = {}
        for cells in arms:
            label, row = cells[0].arm.get(self.across or "", ""), tuple(cells[0].arm[name] for name in axes)
            for metric in (shown[label] if self.across else metrics) or ["result"]:
                column = label if self.across and len(shown[label]) < 2 else f"{label} {metric}".strip()
                rows.setdefault(row, {})[column] = self._entry(cells, metric)
                trivial.setdefault(column, []).extend(
                    each.baselines[metric] for each in cells if metric in each.baselines
                )
        headings = [*dict.fromkeys(name for row in [*rows.values(), *self.references.values()] for name in row)]
        style = (self.statistic, self.digits, self.each_seed, self.intervals)
        notes, references = list(self.notes), dict(self.references)
        if self.baseline:
            # One figure cannot stand for arms that were scored on different sets.
            known = {name: own[0] for name, own in trivial.items() if len(set(own)) == 1}
            references = {rendering.BASELINE: known} | references
            notes.append(
                "The trivial baseline always gives the commonest label or the mean, or guesses among choices."
                + " It is blank where the results give none, or give different ones." * (len(known) < len(trivial))
            )
        if self._chosen and not all(map(_is_test, metrics)):
            notes.append("The dev sets made that choice, so their scores are optimistic.")
        return Sheet(self.title, axes, headings, rows, references, notes, *style, self._remarks())

    def _remarks(self) -> list[str]:
        """What a reader must know before comparing the numbers. Every format shows them, CSV too."""
        excluded: dict[str, list[str]] = {}
        defaults: dict[str, dict[str, list[dict[str, str]]]] = {}  # for each setting and each value, the arms
        for cell in self.cells:
            if cell.reason:
                excluded.setdefault(cell.reason, []).append(" ".join([*cell.arm.values(), f"seed {cell.seed}"]))
            for name, value in cell.defaults.items():
                defaults.setdefault(name, {}).setdefault(str(value), []).append(cell.arm)
        remarks = [f"Not averaged: {', '.join(cells)}, as {reason}." for reason, cells in excluded.items()]
        for name, arms in defaults.items():
            if len(arms) > 1:
                remarks.append(f"The default {name} differs between the arms: {self._by_arm(arms)}.")
        if unchecked := sum(cell.state == "done" and not cell.checked for cell in self.cells):
            remarks.append(f"The last call of the sweep did not check {unchecked} of the results.")
        return remarks

    def _by_arm(self, arms: Mapping[str, list[dict[str, str]]]) -> str:
        """Each value with its arms, named by a single axis if that tells them apart."""
        for axes in [*([name] for name in self._axes), self._axes]:
            labels = {
                value: dict.fromkeys(" ".join(arm[name] for name in axes) for arm in own) for value, own in arms.items()
            }
            if sum(map(len, labels.values())) == len(set().union(*labels.values())):
                break
        return "; ".join(f"{value} for {', '.join(own)}" for value, own in labels.items())

    @property
    def _axes(self) -> list[str]:
        return list(self.cells[0].arm)

    @property
    def _known_metrics(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for cell in self.cells for name in cell.metrics | cell.excluded))

    def _check_metric(self, metric: str) -> None:
        known = tuple(dict.fromkeys(name for cell in self.cells for name in _figures(cell)))
        require(metric in known or not known, f"No cell has the metric {metric!r}; choose from {', '.join(known)}.")

    def _arms(self) -> dict[tuple[str, ...], list[Cell]]:
        arms: dict[tuple[str, ...], list[Cell]] = {}
        for cell in self.cells:
            arms.setdefault(tuple(cell.arm.values()), []).append(cell)
        return arms

    def _entry(self, cells: list[Cell], metric: str) -> Entry:
        found = {cell.seed: _figures(cell).get(metric, self._instead(cell, metric)) for cell in cells}
        errors = tuple(cell.standard_errors[metric] for cell in cells if metric in cell.standard_errors)
        overlaps = tuple(cell.overlaps[metric] for cell in cells if metric in cell.overlaps)
        collapsed = {cell.seed for cell in cells if metric in cell.collapsed}
        return Entry(found, collapsed, self.statistic, errors, overlaps)

    def _instead(self, cell: Cell, metric: str) -> str:
        if metric in cell.excluded:
            return f"{cell.state}: {cell.excluded[metric]:.{self.digits}f}"
        return "" if cell.state == "done" else cell.state


def _figures(cell: Cell) -> dict[str, float]:
    return cell.costs | cell.metrics


def _is_test(metric: str) -> bool:
    return "test" in re.split(r"[^a-z]+", metric.lower())


def sheet_of(table: Table) -> Sheet:
    return table._sheet()
