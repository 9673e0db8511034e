"""Running a function over a grid and seeds, each cell once."""

import dataclasses
import inspect
import itertools
import numbers
import shutil
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from gptbert.console import note
from gptbert.devices import hosts
from gptbert.devices.connecting import connect
from gptbert.errors import ChangedRunError, require
from gptbert.evaluation.settings import Evaluation
from gptbert.store.code import as_first_release, examine, fingerprint, library_source, package_of
from gptbert.store.dependencies import Dependencies, collapsed_metrics, tracking
from gptbert.store.files import PathLike, as_folder, as_path, finite_or_none, is_read_only, is_remote
from gptbert.study.cells import GRID, Cell, Slot, beside_metrics, changed_files, overlaps_by_score, write_grid
from gptbert.study.table import Table
from gptbert.train.result import Result

Outcome = Result | Evaluation | float
Trial = Callable[..., Outcome | Mapping[str, Outcome]]


def sweep(
    trial: Trial,
    grid: Mapping[str, Iterable[Any] | Mapping[str, Any]] | None = None,
    *,
    seeds: int | Sequence[int] = 3,
    out: PathLike,
    keep_checkpoints: bool = True,
    part: tuple[int, int] | None = None,
) -> Table:
    """Calls `trial(**arm, seed=seed, out=folder)` for each arm of the grid and each seed that has no result yet.

    An axis lists plain values, or maps names to any values. `trial` returns a `Result`, an `Evaluation`, or a
    dictionary of those or of numbers. `part=(i, n)` takes every n-th cell from the i-th, counting from 0.
    """
    axes = {name: _labelled(name, values) for name, values in (grid or {}).items()}
    seeds = list(range(seeds) if isinstance(seeds, int) else map(int, seeds))
    require(seeds and len(set(seeds)) == len(seeds), f"seeds gives {seeds}; give a count, or different numbers.")
    require(part is None or 0 <= part[0] < part[1], f"part is {part}; give (i, n), with i from 0 to n - 1.")
    try:
        inspect.signature(trial).bind(**axes, seed=0, out=None)
    except TypeError as error:
        require(False, f"The trial must take {', '.join([*axes, 'seed', 'out'])} by name, each once ({error}).")
    connect()
    folder = as_folder(out)
    read_only = all(hosts.exchange(is_read_only(folder)))
    require(
        read_only or hosts.share(folder),
        f"The hosts do not share {folder}; give a folder on gs:// or on a common disk.",
    )
    arms = [dict(zip(axes, each, strict=True)) for each in itertools.product(*axes.values())]
    values = [{name: axes[name][label] for name, label in sorted(arm.items())} for arm in arms]
    slots = _slots(trial, folder, arms, values, seeds)
    # Seed by seed, so that every arm has a result before any has two.
    cells = [cell for alike in zip(*slots, strict=True) for cell in zip(alike, values, strict=True)]
    own = cells[part[0] :: part[1]] if part else cells
    if read_only:
        left = hosts.by_leader(lambda: sum(slot.cell().state != "done" for slot, _ in own))
        require(not left, f"Cannot write to {folder}, which is read-only, and {left} cell(s) must be run; use a copy.")
    else:
        hosts.by_leader(_begin, folder, list(itertools.chain(*slots)))
        older = hosts.by_leader(lambda: [arm[0].arm for arm in slots if any(map(Slot.chooses_defaults_by_name, arm))])
        worker = _Worker(trial, keep_checkpoints, older)
        for slot, each in [cell for cell in own if not worker.attempt(*cell, wait=False)]:
            note(f"{_title(slot)}: waiting for another machine.")
            worker.attempt(slot, each, wait=True)
    found = hosts.by_leader(lambda: [vars(slot.cell()) for slot in itertools.chain(*slots)])
    if edited := sum(cell["library"] not in (None, library_source()) for cell in found):
        note(f"Warning: gptbert's own source has been edited or upgraded since {edited} of the cells were computed.")
    if failed := [cell for cell in found if cell["state"] == "failed"]:
        note(f"{len(failed)} of {len(found)} cells failed; the same sweep tries them again.")
    return Table(cells=tuple(Cell(**cell) for cell in found))


def _slots(
    trial: Trial, folder: Path, arms: list[dict[str, str]], values: list[dict[str, Any]], seeds: list[int]
) -> list[list[Slot]]:
    """For each arm, its cells. One that the first release finished keeps the identity that it had then."""

    def identified(package: str) -> list[list[Slot]]:
        code = fingerprint(trial, package)
        identities = hosts.exchange([fingerprint([code, each], package) for each in values])[
            0
        ]  # a trial may hold a host's rank
        return [[Slot(folder, arm, seed, each) for seed in seeds] for arm, each in zip(arms, identities, strict=True)]

    package = package_of(trial) if inspect.isfunction(trial) else ""  # the user's own project may be installed
    if unreadable := examine([trial, values], package)[1]:
        note(
            f"The trial refers to what cannot be compared ({', '.join(unreadable)}), so every cell is called again. "
            "A `fingerprint` property on its holder's class can say what counts."
        )
    slots = identified(package)
    if not hosts.by_leader((folder / GRID).exists):
        return slots
    with as_first_release():
        pairs = [list(zip(*each, strict=True)) for each in zip(slots, identified(""), strict=True)]
    older = hosts.by_leader(
        lambda: [[old.cell().state == "done" != new.cell().state for new, old in arm] for arm in pairs]
    )
    if count := sum(map(sum, older)):
        note(
            f"Warning: {count} cell(s) were stored by gptbert 0.1, so your code is compared as it was then: "
            "a change to an attribute that begins with _ is not noticed. If you made one, use another folder."
        )
    return [[pair[is_old] for pair, is_old in zip(*each, strict=True)] for each in zip(pairs, older, strict=True)]


def _labelled(name: str, values: Any) -> dict[str, Any]:
    require(isinstance(values, Iterable) and not isinstance(values, str), f"The axis {name} must list its values.")
    if isinstance(values, Mapping):
        pairs = [(str(label), value) for label, value in values.items()]
    else:
        pairs = [(str(value), value) for value in (sorted(values) if isinstance(values, set) else values)]
        require(
            all(_is_plain(value) for _, value in pairs),
            f"The axis {name} holds objects; give them names, as in {{'name': value}}.",
        )
    require(pairs and len(dict(pairs)) == len(pairs), f"The axis {name} must have one or more values, each once.")
    return dict(pairs)


def _is_plain(value: Any) -> bool:
    return (
        all(map(_is_plain, value)) if isinstance(value, tuple | list) else isinstance(value, str | numbers.Real | None)
    )


def _begin(folder: Path, slots: list[Slot]) -> None:
    require(
        not (folder / "run.json").exists() and not (folder / "model.json").exists(),
        f"{folder} holds a run or a model; give the sweep a folder of its own.",
    )
    write_grid(folder, slots)


def _title(slot: Slot) -> str:
    return ", ".join(f"{name} {label}" for name, label in (slot.arm | {"seed": slot.seed}).items())


@dataclasses.dataclass
class _Worker:
    trial: Trial
    keep_checkpoints: bool
    first_release_arms: list[dict[str, str]]
    earlier: Dependencies = dataclasses.field(
        default_factory=Dependencies
    )  # a trial may have cached what earlier cells read

    def attempt(self, slot: Slot, values: dict[str, Any], wait: bool) -> bool:
        """Returns False if another machine is at it."""
        with ExitStack() as held:
            if not hosts.by_leader(_claim, slot, held, wait):
                return False
            state, record = hosts.by_leader(lambda: (slot.cell().state, slot.record()))
            if state == "outdated":
                result = record["results"].get(slot.identity)
                changed = [*(changed_files(result) if result else []), "the trial, or what it refers to,"][0]
                note(f"{_title(slot)}: {changed} has changed. Runs that are the same are reused.")
            if state != "done":
                note(f"Cell: {_title(slot)}")
                if slot.arm in self.first_release_arms:
                    note("gptbert 0.1 began this arm, so the model's name still chooses its default hyperparameters.")
                    record |= {"defaults_by_name": True}
                self._run(slot, values, record | {"failure": None})
            if not self.keep_checkpoints:
                hosts.by_leader(_drop_checkpoints, slot)
        return True

    def _run(self, slot: Slot, values: dict[str, Any], record: dict[str, Any]) -> None:
        hosts.by_leader(slot.write, record)
        used = hosts.by_leader((folder := slot.folder(record["start"])).exists)
        try:
            with tracking(record.get("defaults_by_name", False)) as dependencies, hosts.together():
                scores = _scores(self.trial(**values, seed=slot.seed, out=folder), dependencies)
        except Exception as error:
            if hosts.is_stranded(error):
                raise
            if hosts.exchange(used and isinstance(error, ChangedRunError) and str(folder) in str(error))[0]:
                note(f"{_title(slot)}: its runs had other settings. They stay in {folder}, and the cell starts afresh.")
                return self._run(slot, values, record | {"start": record["start"] + 1})
            failure = {"identity": slot.identity, "error": f"{type(error).__name__}: {error}"}
            note(f"{_title(slot)} failed, and the sweep goes on. {failure['error']}")
            return hosts.by_leader(slot.write, record | {"failure": failure | {"traceback": traceback.format_exc()}})
        finally:
            self.earlier.sources |= dependencies.sources
            self.earlier.files |= {
                name: each for name, each in dependencies.files.items() if not _within(name, slot.sweep)
            }
        read = {"files": self.earlier.files | dependencies.files, "sources": self.earlier.sources}
        result = (
            scores
            | read
            | {"library": library_source(), "start": record["start"], "runs": list(map(slot.stored, dependencies.runs))}
        )
        hosts.by_leader(slot.write, record | {"results": record["results"] | {slot.identity: result}})


def _claim(slot: Slot, held: ExitStack, wait: bool) -> bool:
    if not is_remote(folder := slot.folder(1)):
        folder.parent.mkdir(parents=True, exist_ok=True)
        try:
            held.enter_context(filelock.FileLock(folder.with_name(f".{folder.name}")).acquire(blocking=wait))
        except filelock.Timeout:
            return False
    return True


def _within(path: str, folder: PathLike) -> bool:
    return f"{path}/".startswith(f"{folder}/")


def _drop_checkpoints(slot: Slot) -> None:
    """Of a finished cell's own runs. Shared ones, elsewhere, stay whole."""
    for run in (cell := slot.cell()).runs:
        if _within(run, cell.folder) and (folder := as_path(run) / "checkpoints").exists():
            folder.rmtree() if is_remote(folder) else shutil.rmtree(folder)  # type: ignore[attr-defined]


def _scores(returned: Any, dependencies: Dependencies) -> dict[str, Any]:
    """A result inside a dictionary gives its metrics under its key: `sst2 accuracy`."""
    metrics: dict[str, float] = {}
    beside: dict[str, dict[str, Any]] = {}
    collapsed, protocols, bare = [], [], []
    for key, each in (returned if isinstance(returned, Mapping) else {"": returned}).items():
        if isinstance(each, Result | Evaluation):
            metrics |= {f"{key} {name}".strip(): float(value) for name, value in each.metrics.items()}
            collapsed += [f"{key} {name}".strip() for name in collapsed_metrics(each.metrics, each.details)]
            protocols.append(each.protocol)
            for field, values in beside_metrics(each).items():
                beside.setdefault(field, {}).update({f"{key} {name}".strip(): value for name, value in values.items()})
        else:
            require(
                np.ndim(each) == 0 and np.asarray(each).dtype.kind in "biufV",
                f"The trial returned {each!r:.60}; return a result, a number or a dictionary of those.",
            )
            bare.append(str(key) or "value")
            metrics[bare[-1]] = float(each)
    require(metrics, "The trial returned no metric; give its run validation data.")
    # A bare number does not say which model it is from: those that a collapsed one has are marked, or else all.
    collapsed += [name for name in bare if metrics[name] in dependencies.collapsed]
    collapsed = collapsed or bare * bool(dependencies.collapsed)
    known = overlaps_by_score(dependencies.runs) if bare else {}
    shared = {name: known[metrics[name]] for name in bare if metrics[name] in known}
    beside["overlaps"] = beside.get("overlaps", {}) | shared
    return {"metrics": finite_or_none(metrics), "collapsed": collapsed, "protocols": protocols} | beside
