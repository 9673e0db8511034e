"""The stored run from which a run takes the settings that it was not given: itself, or else its trunk."""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from gptbert.errors import ChangedRunError, require
from gptbert.nn.config import as_tuples
from gptbert.runs.folder import RunFolder
from gptbert.runs.spec import CARRIED, Parent, Spec
from gptbert.settings import is_given, usual
from gptbert.store.checkpoints import fingerprint
from gptbert.store.files import PathLike, as_folder
from gptbert.store.records import Json
from gptbert.train.settings import Training


@dataclasses.dataclass(frozen=True)
class Earlier:
    """A run that has taken `step` steps, and that a trainer goes on from."""

    folder: Path
    spec: Spec
    step: int
    is_trunk: bool  # or else the same run, which is being resumed

    @property
    def carried(self) -> Json:
        """What its data set's `record` put under "carried"."""
        return self.spec.data.get(CARRIED, {})

    def part(self, name: str) -> "Earlier":
        """As one data set of a mixture sees it."""
        data = self.spec.data.get("parts", {}).get(name, {})
        return dataclasses.replace(self, spec=dataclasses.replace(self.spec, data=data))

    def inherited(self, settings: Training, stored: Mapping[str, Any], defaults: Collection[str]) -> dict[str, Any]:
        """A setting that the run was once given, and is not given now, has been changed. So it is not inherited."""
        names = [name for name in stored if not is_given(settings, name) and (self.is_trunk or name in defaults)]
        for name in names:
            require(
                not (isinstance(stored[name], dict) and "code" in stored[name]),
                f"{self.folder} was trained with a Python object as {name}, which is not stored; give {name} again.",
            )
        return {name: usual(as_tuples(stored[name])) for name in names}


def earlier_run(settings: Training) -> Earlier | None:
    if settings.out and (as_folder(settings.out) / "run.json").exists():
        own = RunFolder(settings.out)
        if (step := own.step_reached()) is not None:
            return Earlier(own.path, own.spec(), step, is_trunk=False)
    if settings.branch_from is None:
        return None
    parent = parent_of(settings, None)
    assert parent is not None
    spec = RunFolder(trunk := as_folder(parent.run)).spec()
    # A branch is a new run. It keeps only the rules that it needs to go on with its trunk's data and state.
    has_own_data = any(name in vars(settings) and is_given(settings, name) for name in ("data", "validation"))
    new = {"holds_out_files": spec.rules.holds_out_files or has_own_data, "validates_on_training_loss": False}
    rules = dataclasses.replace(spec.rules, **new)  # type: ignore[arg-type]
    return Earlier(trunk, dataclasses.replace(spec, rules=rules), parent.step, is_trunk=True)


def trunk_folder(branch_from: PathLike, out: PathLike | None) -> Path:
    """The run that describes a branch's starting model: its trunk or, if that is gone, the branch itself."""
    found = [path for path in map(as_folder, filter(None, (branch_from, out))) if (path / "run.json").exists()]
    require(found, f"{branch_from} is not a run; give branch_from the folder of one.")
    return found[0]


def parent_of(settings: Training, earlier: Earlier | None) -> Parent | None:
    """A branch that has begun no longer needs its trunk, but a trunk that is still there must be the same."""
    if settings.branch_from is None:
        return None
    path, stored = as_folder(settings.branch_from), earlier.spec.parent if earlier and not earlier.is_trunk else None
    if not (path / "run.json").exists():
        require(stored, f"{settings.branch_from} is not a run; give branch_from the folder of one.")
        return stored
    require(not settings.out or path != as_folder(settings.out), "A branch needs a folder of its own; change out.")
    trunk = RunFolder(path)
    steps, step = trunk.saved_steps(), settings.branch_step
    if step is None and earlier and (earlier.is_trunk or (stored and "branch_step" in earlier.spec.defaults)):
        step = stored.step if stored else earlier.step
        require(
            earlier.is_trunk or not (trunk.result() and RunFolder(earlier.folder).result()) or step >= max([0, *steps]),
            f"The run in {earlier.folder} branched at step {step:,}, and its trunk has gone on since. Give "
            f"branch_step {step} for this branch, or use another folder for a new one.",
            ChangedRunError,
        )
    step = max(steps, default=None) if step is None else step
    if stored and step not in steps and step == stored.step and str(path) == stored.run:
        return stored
    require(
        step in steps,
        f"{path} has no checkpoint{'' if step is None else f' of step {step}'} to branch from; it has {steps}. "
        "A run keeps those that keep_steps and keep_tokens name.",
    )
    assert step is not None
    return Parent(str(path), step, fingerprint(trunk.checkpoints, step))
