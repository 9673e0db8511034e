"""Calling a function over a grid and seeds. It is called every time: the runs in it answer from their folders."""

import dataclasses
import datetime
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

from gptbert.console import note, progress, recorded_notes
from gptbert.devices import hosts
from gptbert.devices.connecting import connect
from gptbert.devices.shares import Share, shares
from gptbert.errors import ChangedRunError, UsageError, require
from gptbert.evaluation.settings import Evaluation
from gptbert.runs.cell import RunningCell, running
from gptbert.runs.folder import RunFolder, versions
from gptbert.store.files import PathLike, as_folder, as_path, is_read_only, is_remote
from gptbert.study.cells import LATEST, Record, Slot, cells_of, read_grid, write_grid
from gptbert.study.outcomes import scores_of, settings_of
from gptbert.study.table import Table
from gptbert.study.workers import Death, pool_of
from gptbert.train.result import Result

Outcome = Result | Evaluation | float
Trial = Callable[..., Outcome | Mapping[str, Outcome]]

_CALLS_KEPT = 8


def sweep(
    trial: Trial,
    grid: Mapping[str, Iterable[Any] | Mapping[str, Any]] | None = None,
    *,
    seeds: int | Sequence[int] = 3,
    out: PathLike,
    keep_checkpoints: bool = True,
    part: tuple[int, int] | None = None,
    skip_finished: bool = False,
    workers: int = 1,
) -> Table:
    """Calls `trial(**arm, seed=seed, out=folder)` for each arm of the grid and each seed. Finished runs are reused.

    An axis lists plain values, or maps names to any values. `trial` returns a `Result`, an `Evaluation`, or a
    dictionary of those or of numbers. `part=(i, n)` takes every n-th cell from the i-th, counting from 0.
    With `skip_finished`, a cell that has a result is not called, so a change to it is not noticed.
    `workers` cells run at once, each in a process with its own chips and cores.
    """
    axes = {name: _labelled(name, values) for name, values in (grid or {}).items()}
    seeds = list(range(seeds) if isinstance(seeds, int) else map(int, seeds))
    require(seeds and len(set(seeds)) == len(seeds), f"seeds gives {seeds}; give a count, or different numbers.")
    require(part is None or 0 <= part[0] < part[1], f"part is {part}; give (i, n), with i from 0 to n - 1.")
    require(isinstance(workers, int) and workers > 0, f"workers is {workers!r}; give a number of processes.")
    try:
        inspect.signature(trial).bind(**axes, seed=0, out=None)
    except TypeError as error:
        require(False, f"The trial must take {', '.join([*axes, 'seed', 'out'])} by name, each once ({error}).")
    connect()
    folder, own_shares = as_folder(out), shares(workers) if workers > 1 else []
    read_only = all(hosts.exchange(is_read_only(folder)))
    require(
        read_only or hosts.share(folder),
        f"The hosts do not share {folder}; give a folder on gs:// or on a common disk.",
    )
    arms = [dict(zip(axes, each, strict=True)) for each in itertools.product(*axes.values())]
    keys = hosts.by_leader(lambda: {slot.name: slot.key for slot in read_grid(folder)})
    slots = [Slot(folder, arm, seed, keys.get(Slot(folder, arm, seed).name, "")) for arm in arms for seed in seeds]
    # Seed by seed, so that every arm has a result before any has two.
    own = [slot for seed in seeds for slot in slots if slot.seed == seed]
    own = own[part[0] :: part[1]] if part else own
    if read_only:
        left = hosts.by_leader(lambda: sum(not slot.finished(slot.record()) for slot in own))
        require(not left, f"Cannot write to {folder}, which is read-only, and {left} cell(s) must be run; use a copy.")
    else:
        hosts.by_leader(_begin, folder, slots)
    caller = _Caller(trial, axes, keep_checkpoints, skip_finished, read_only, *hosts.by_leader(_start_of_call, folder))
    if own_shares:
        _in_workers(caller, own, own_shares, folder)
    else:
        for slot in [slot for slot in own if not caller.attempt(slot, wait=False)]:
            caller.attempt(slot, wait=True)
    others = hosts.by_leader(lambda: {slot.name: slot.record() for slot in slots if slot.name not in caller.records})
    cells = cells_of(slots, others | caller.records, caller.call)
    if failed := sum(cell.state == "failed" for cell in cells):
        note(f"{failed} of {len(cells)} cells failed; the same sweep tries them again.")
    return Table(cells=cells)


def _in_workers(caller: "_Caller", slots: list[Slot], own_shares: list[Share], folder: Path) -> None:
    """A cell whose process dies is resumed once, since it may be the cause."""

    def add(slot: Slot, wait: bool = False) -> None:
        pool.add(_title(slot), lambda: (slot, wait, caller.revisions))

    def show() -> None:
        update(len(caller.records), f"{len(caller.records)} of {len(slots)} cells. {pool.status()}")

    deaths: set[str] = set()
    with pool_of(caller.attempt_as_worker, own_shares, folder) as pool, progress("Sweep", len(slots)) as update:
        for slot in slots:
            add(slot)
        for (slot, *_), outcome in pool.outcomes(show):
            if not isinstance(outcome, Death):
                records, revisions = outcome
                caller.records |= records
                caller.revisions |= {arm: max(each, caller.revisions.get(arm, 0)) for arm, each in revisions.items()}
                if not records:
                    add(slot, wait=True)
            elif slot.name in deaths:
                note(f"{_title(slot)} failed: its worker has died again. Did it run out of memory?")
                caller.records[slot.name] = slot.record()
                caller.update(slot, failure=f"its worker died with status {outcome.status}")
            else:
                note(f"{_title(slot)}: its worker has died, with status {outcome.status}. A new one resumes it.")
                deaths.add(slot.name)
                add(slot)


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
    """The cells of earlier grids stay listed if they have a result."""
    require(
        not (folder / "run.json").exists() and not (folder / "model.json").exists(),
        f"{folder} holds a run or a model; give the sweep a folder of its own.",
    )
    with ExitStack() as held:
        _claim(folder / "grid", held, wait=True)
        names = {slot.name for slot in slots}
        earlier = [slot for slot in read_grid(folder) if slot.name not in names and slot.record()["results"]]
        write_grid(folder, slots + earlier)


def _start_of_call(folder: Path) -> tuple[str, dict[str, int]]:
    """The time that names this call of the sweep, and the highest revision in each arm's folder."""
    revisions: dict[str, int] = {}
    for slot in read_grid(folder):
        if result := slot.result(slot.record()):
            arm = str(slot.folder(1).parent)
            revisions[arm] = max(revisions.get(arm, 0), result["revision"])
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="microseconds"), revisions


def _title(slot: Slot) -> str:
    return ", ".join(f"{name} {label}" for name, label in (slot.arm | {"seed": slot.seed}).items())


class _Everything(frozenset[str]):
    def __contains__(self, item: object) -> bool:
        return True


@dataclasses.dataclass
class _Caller:
    trial: Trial
    axes: dict[str, dict[str, Any]]
    keep_checkpoints: bool
    skip_finished: bool
    read_only: bool
    call: str
    revisions: dict[str, int]
    records: dict[str, Record] = dataclasses.field(default_factory=dict)  # as this call left them

    def attempt(self, slot: Slot, wait: bool) -> bool:
        """Returns False if another machine is at it."""
        if wait:
            note(f"{_title(slot)}: waiting for another machine.")
        with ExitStack() as held:
            if not (self.read_only or hosts.by_leader(_claim, slot.folder(1), held, wait)):
                return False
            record = self.records[slot.name] = hosts.by_leader(slot.record)
            result = None if record["outdated"] else slot.result(record)
            if result and (self.skip_finished or hosts.by_leader(_must_stand, slot, record)):
                self.update(slot, failure=None)
            else:
                self._run(slot)
            if not (self.keep_checkpoints or self.read_only):
                hosts.by_leader(_drop_checkpoints, slot, self.records[slot.name])
        return True

    def attempt_as_worker(self, slot: Slot, wait: bool, revisions: dict[str, int]) -> tuple[Any, dict[str, int]]:
        own = dataclasses.replace(self, revisions=revisions, records={})
        own.attempt(slot, wait)
        return own.records, own.revisions

    def update(self, slot: Slot, **changes: Any) -> None:
        before, self.records[slot.name] = self.records[slot.name], self.records[slot.name] | changes
        if self.records[slot.name] != before and not self.read_only:
            hosts.by_leader(slot.write, self.records[slot.name])

    def _run(self, slot: Slot) -> None:
        """In the first folder whose runs the trial accepts: that of its result, another of its own, or a new one."""
        record = self.records[slot.name]
        before, used = slot.result(record), hosts.by_leader(_used_folders, slot, record["start"])
        starts = list(dict.fromkeys([before["start"], *used] if before else used))
        starts.append(max(starts, default=0) + 1)
        if not (is_check := bool(slot.finished(record))):
            note(f"Cell: {_title(slot)}")
        for start in starts:
            self.update(slot, start=max(start, record["start"]))
            folder = slot.folder(start)
            is_quiet = is_check and start in used  # progress bars still show, in case that there is work to do
            try:
                with recorded_notes(unprinted=_Everything() if is_quiet else ()) as notes:
                    result = self._call(slot, start)
            except Exception as error:
                if hosts.is_stranded(error):
                    raise
                is_own = start in used and isinstance(error, UsageError) and str(folder) in str(error)
                lacks_checkpoints = is_own and "checkpoints" in str(error).replace(str(folder), "")
                if is_check and before and before.get("outlives_runs") and hosts.exchange(lacks_checkpoints)[0]:
                    return None  # it reads a checkpoint that is gone, and its result stands unchecked
                if hosts.exchange(is_own and isinstance(error, ChangedRunError))[0]:
                    note(f"Cell: {_title(slot)}. The runs in {folder} differ, and stay as they are.\n{error}")
                    self.update(slot, outdated=True, failure=None)
                    continue
                return self._fail(slot, error)
            return self._finish(slot, result, before, notes if is_quiet else [])

    def _call(self, slot: Slot, start: int) -> Record:
        values = {name: self.axes[name][label] for name, label in slot.arm.items()}
        cell = RunningCell(slot.folder(start))
        with running(cell), hosts.together():
            scores = scores_of(self.trial(**values, seed=slot.seed, out=cell.folder), cell.seen)
        runs = list(dict.fromkeys(slot.stored(each.run) for each in cell.seen if each.run))
        rest: Record = {"start": start, "runs": runs, "library": versions()["gptbert source"]}
        return hosts.by_leader(lambda: scores | settings_of(cell.seen) | rest | {"needed": _needed(slot, cell)})

    def _finish(self, slot: Slot, result: Record, before: Record | None, notes: list[str]) -> None:
        arm, calls = str(slot.folder(1).parent), [self.call]
        if before and all(before[name] in (None, result[name]) for name in ("metrics", "start", "settings")):
            calls = [*before["calls"], self.call][-_CALLS_KEPT:]
        elif before:
            self.revisions[arm] = max(self.revisions.get(arm, 0), before["revision"] + 1)
        if before and before["metrics"] != result["metrics"]:
            note("\n".join([*notes, f"{_title(slot)}: the result has changed. It was {before['metrics']}."]))
        result |= {"calls": calls, "revision": self.revisions.get(arm, 0)}
        self.update(slot, results={LATEST: result}, failure=None, outdated=False)

    def _fail(self, slot: Slot, error: Exception) -> None:
        """A message may quote the data or a secret, so the record has only the error's type and place."""
        note(f"{_title(slot)} failed, and the sweep goes on.\n{''.join(traceback.format_exception(error))}")
        frames, kind = traceback.extract_tb(error.__traceback__), type(error).__name__
        place = next((each for each in frames if each.filename != __file__), frames[-1])
        self.update(slot, failure=f"{kind} at line {place.lineno} of {Path(place.filename).name}")
        self.records[slot.name] |= {"failure": hosts.exchange(f"{kind}: {error}")[0]}


def _claim(folder: Path, held: ExitStack, wait: bool) -> bool:
    if not is_remote(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        try:
            held.enter_context(filelock.FileLock(folder.with_name(f".{folder.name}")).acquire(blocking=wait))
        except filelock.Timeout:
            return False
    return True


def _used_folders(slot: Slot, known: int) -> list[int]:
    starts = itertools.takewhile(lambda start: start <= known or slot.folder(start).exists(), itertools.count(1))
    return [start for start in starts if slot.folder(start).exists()]


def _must_stand(slot: Slot, record: Record) -> bool:
    """Whether the result outlives its runs and one of them is gone, so that a call would train it again."""
    result = slot.finished(record) or {}
    runs = [as_path(slot.found(run)) for run in result["runs"]] if result.get("outlives_runs") else []
    return not all((run / name).exists() for run in runs for name in ("run.json", "result.json", "model/model.json"))


def _needed(slot: Slot, cell: RunningCell) -> list[str]:
    """The runs whose checkpoints the trial loads or branches from."""
    parents = filter(None, (RunFolder(each.run).spec().parent for each in cell.seen if each.run))
    return sorted(set(map(slot.stored, [*cell.checkpoints_read, *(as_path(each.run) for each in parents)])))


def _drop_checkpoints(slot: Slot, record: Record) -> None:
    """Of a finished cell's own runs. Shared ones, elsewhere, stay whole, and so do those that the trial needs."""
    if result := slot.finished(record):
        for run in map(slot.found, set(result["runs"]) - set(result["needed"])):
            folder = as_path(run) / "checkpoints"
            if f"{run}/".startswith(f"{slot.folder(result['start'])}/") and folder.exists():
                folder.rmtree() if is_remote(folder) else shutil.rmtree(folder)  # type: ignore[attr-defined]
