"""Whether a folder holds the run that is asked for: by its spec and, where specs cannot tell, by its numbers."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gptbert.console import note, working
from gptbert.devices import hosts
from gptbert.errors import ChangedRunError, require
from gptbert.runs.cell import in_sweep
from gptbert.runs.folder import SOURCE, RunFolder
from gptbert.runs.logs import read_log
from gptbert.runs.spec import Spec, is_length, require_resumable
from gptbert.store.checkpoints import saved_steps
from gptbert.store.code import is_built_in, package_of
from gptbert.store.files import as_folder, is_read_only, read_versioned, write_versioned
from gptbert.store.records import Difference, differences, digest, listed
from gptbert.tasks.base import Objective
from gptbert.train.dataset import Dataset

if TYPE_CHECKING:
    from gptbert.train.trainer import Trainer

_REPLAYED = 10  # steps at most
_LENGTHS = ("steps:", "epochs:", "data.epochs:")


def require_same_on_all_hosts(trainer: "Trainer") -> None:
    """Hosts that differ in their intervals would wait for each other for ever."""
    layout = {name: value for name, value in trainer.layout.items() if name != "devices"}
    intervals = {"callback_every": trainer.settings.callback_every, "keep_steps": trainer.keep_steps}
    first, *others = hosts.exchange(trainer.spec.compared() | trainer.spec.intervals | intervals | layout)
    unequal = next(filter(None, (differences(first, other) for other in others)), [])
    require(not unequal, f"The hosts were given different runs ({listed(unequal)}); start the same command on all.")


def changes_since_stored(trainer: "Trainer") -> list[Difference]:
    """The changes that the run goes on with. It raises if there are others."""
    folder, spec, settings = trainer.folder, trainer.spec, trainer.settings
    saved, result = folder.saved_steps(), folder.result()
    if not (saved or result):
        return []
    first = spec.parent.step if spec.parent else -1
    passed = [step for step in trainer.keep_steps if first < step < max(saved, default=0) and step not in saved]
    require(
        not passed, f"keep_steps has {passed}, but {folder.path} is past them and did not keep them.", ChangedRunError
    )
    stored = folder.spec()
    changes = stored.changes_to(spec)
    if all(map(is_length, changes)):
        changes += _other_numbers(trainer, stored, is_longer=bool(changes))
    if result and not changes:
        return []
    require(
        saved,
        f"{folder.path} holds a finished run of other settings or code ({listed(changes)}); use another folder.",
        ChangedRunError,
    )
    require(
        spec.steps >= saved[-1],
        f"The run in {folder.path} is already at step {saved[-1]}; ask for more, or use another folder.",
        ChangedRunError,
    )
    if spec.steps == saved[-1] and _undoes_extension(folder, changes, spec.steps):
        return changes
    defaults = set(spec.defaults)
    is_left_out = not trainer._has_own_length and ("epochs" in defaults or {"steps", "tokens"} <= defaults)
    # A table must not depend on what was run before, so a sweep does not extend a run.
    is_longer = spec.steps > stored.steps and (settings.allow_changes or not (in_sweep() or is_left_out))
    require_resumable(folder.path, changes, is_longer, spec.steps > saved[-1], settings.allow_changes)
    return changes


def _undoes_extension(folder: RunFolder, changes: list[Difference], step: int) -> bool:
    """Whether a run that ended at `step` was made longer and saved nothing since, and now has its old length again."""
    made = {
        each for attempt in folder.record()["attempts"] if attempt["from_step"] == step for each in attempt["changes"]
    }
    undone = {str(Difference(each.path, each.new, each.old)) for each in changes if is_length(each)}
    return len(undone) == len(changes) > 0 and undone <= made and all(each.startswith(_LENGTHS) for each in made)


def _other_numbers(trainer: "Trainer", stored: Spec, is_longer: bool) -> list[Difference]:
    """Hashes cannot tell if another gptbert or another JAX computes the same, nor what a scoring function reads."""
    folder, spec, result = trainer.folder, trainer.spec, trainer.folder.result()
    is_other = stored.versions[SOURCE] != spec.versions[SOURCE] or stored.program != spec.program
    mark = digest([spec.compared(), spec.versions])
    is_other = is_other and hosts.by_leader(_last_check, folder) != mark
    scores_by_own_code = bool(spec.validate) or not (
        (isinstance(trainer.task, Objective) or is_built_in(trainer.task))
        and package_of(type(trainer.data).validate) == package_of(Dataset)
    )
    if not (is_other or (result and scores_by_own_code and not is_longer)):
        return []
    attempts, log = folder.record()["attempts"], read_log(folder.path)
    changed = [each for attempt in attempts for each in attempt["changes"]]
    # Only a CPU in float32 gives the same numbers, up to the order of a sum, under every compiler.
    is_exact = all(each["compute"] == "float32" and each["devices"][0] == "cpu" for each in [*attempts, trainer.layout])
    tolerance, found, compared = 1e-4 if is_exact else 3e-2, [], []

    with working(f"Checking the numbers of {folder.path}"):
        first = spec.first_step
        can_begin = not spec.parent or first in saved_steps(as_folder(spec.parent.run) / "checkpoints")
        if is_other and can_begin and all(each.startswith(_LENGTHS) for each in changed):
            last = min(first + (1 if is_longer or changed or spec.hooks else _REPLAYED), folder.step_reached() or 1)
            logged = {each["step"]: each for each in log if first < each["step"] <= last and each["loss"] is not None}
            for step, metrics in enumerate(trainer._first_steps(range(first, max(logged, default=0))), first + 1):
                now = {name: metrics[name] for name in ("loss", "gradient_norm")[: 1 + (step == first + 1)]}
                path, slack = ("replay", f"step {step}"), 1 if step == first + 1 or not is_exact else 10
                found += _beyond(path, logged.get(step, {}), now, tolerance * slack, {})
            compared += ["first steps"] * bool(logged)
        # A record that names no source may also have been scored by other definitions.
        if not found and (stored.versions[SOURCE] or scores_by_own_code or spec.program):
            step = folder.step_reached() or 0
            entry = next((each for each in log if each["step"] == step), {})
            of_log = {name[11:]: value for name, value in entry.items() if name.startswith("validation_")}
            if (scores := result["metrics"] if result else of_log) and (
                again := trainer._stored_scores(step, bool(result))
            ):
                errors = again.standard_errors if is_other or not is_exact else {}
                found += _beyond(("scores",), scores, again.metrics, tolerance, errors)
                if result and not is_other and scores.keys() != again.metrics.keys():
                    found.append(Difference(("scores",), sorted(scores), sorted(again.metrics)))
                compared.append("scores")
    if is_other and not found:
        if not compared:
            note(f"{folder.path} stored no number by which to check that its code is still the same.")
        hosts.by_leader(_keep_check, folder, {"spec": mark, "compared": compared})
    return [Difference(tuple(path), old, new) for path, old, new in hosts.exchange(found)[0]]


def _beyond(
    path: tuple[str, ...], old: Mapping[str, Any], new: Mapping[str, float], share: float, errors: Mapping[str, float]
) -> list[Difference]:
    """Rounding may turn a few predictions, so a score may move by a part of its standard error."""
    pairs = {name: (math.nan if old[name] is None else old[name], new[name]) for name in old.keys() & new.keys()}
    return [
        Difference((*path, name), *pair)
        for name, pair in sorted(pairs.items())
        if not math.isclose(*pair, rel_tol=share, abs_tol=max(1e-6, errors.get(name, 0) / 2))
        and not all(map(math.isnan, pair))
    ]


def _last_check(folder: RunFolder) -> str | None:
    file = folder.path / "checked.json"
    return read_versioned(file, "run", "delete it")["spec"] if file.exists() else None


def _keep_check(folder: RunFolder, check: dict[str, Any]) -> None:
    if not is_read_only(folder.path):
        write_versioned(folder.path / "checked.json", "run", check)
