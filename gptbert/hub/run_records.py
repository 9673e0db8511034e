"""Reading what a run's folder says about its weights, for the model card."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from gptbert.errors import UsageError
from gptbert.store.files import as_described, as_folder, is_remote, read_versioned
from gptbert.store.records import digest


class Scores(NamedTuple):
    split: str
    metrics: Mapping[str, float | None]  # None is a score that is not defined
    standard_errors: Mapping[str, float | None]
    protocol: str


class RunRecord(NamedTuple):
    folder: Path
    configuration: dict[str, Any]  # the run's spec, with its data set's record
    attempts: list[dict[str, Any]]  # one for each time that the run was started or resumed
    settings: dict[str, Any]  # as they were last given, or else as its data set has them
    step: int  # of the weights
    scores: list[Scores]  # empty unless these are the weights that the run scored

    @property
    def hub_model(self) -> tuple[str, str] | None:
        """The name and the commit of the model that it began from. One given in Python may have been changed."""
        name, commit, spelling = self.configuration.get("source") or (None, "", "")
        return (name, commit) if name and spelling.partition("@")[0] == name else None

    @property
    def began_at_random(self) -> bool:
        """A mixture of data sets records the model with each of its parts."""
        records = [self.configuration, *self.configuration.get("parts", {}).values()]
        return next(filter(None, (each.get("initial_weights") for each in records)), None) in (None, digest({}))


def read_run(folder: Path, step: int | None = None, with_test: bool = True) -> RunRecord | None:
    """For a checkpoint, or else the final model. `folder` is a run or its model/ folder; any other gives None."""
    folder = folder.parent if folder.name == "model" and not (folder / "run.json").exists() else folder
    if not (folder / "run.json").exists():
        return None
    record, result, test = (
        read_versioned(path, "run") if is_wanted and (path := folder / f"{name}.json").exists() else {}
        for name, is_wanted in {"run": True, "result": True, "test": with_test}.items()
    )
    if step is None and not result:
        return None
    with as_described(folder / "run.json"):
        settings, step = record["attempts"][-1].get("settings") or {}, result["model_step"] if step is None else step
        scores = []
        if step == result.get("model_step"):
            scores += [_scores("validation", result, "")] if result["metrics"] else []
            scores += [_scores("test", test, _overlap(settings, test["protocol"]))] if test else []
        spec = record["configuration"]
        of_data = {"data" if name == "sources" else name: value for name, value in spec["data"].items()}
        inherited = of_data.get("carried", {}).get("settings", {})
        settings = settings | {name: value for name, value in inherited.items() if not settings.get(name)}
        resolved = of_data | spec | {"data": of_data.get("data")}
        return RunRecord(folder, resolved, record["attempts"], settings, step, scores)


def phases_of(run: RunRecord) -> list[RunRecord]:
    """Its trunks, from the earliest that can still be found, and then the run itself."""
    if (parent := run.configuration["parent"]) and parent["step"]:  # nothing tells untrained checkpoints apart
        from gptbert.store.checkpoints import fingerprint

        step, named = parent["step"], parent["run"]
        beside = run.folder.parent / PurePosixPath(named).name  # runs are often moved together
        is_in_reach = is_remote(run.folder) or "://" not in named  # a local run never makes an export ask a bucket
        for place in [beside, named][: 1 + is_in_reach]:
            with suppress(OSError, UsageError):
                trunk = as_folder(place)
                is_same = fingerprint(trunk / "checkpoints", step) == parent["fingerprint"]
                if is_same and trunk != run.folder and (record := read_run(trunk, step, with_test=False)):
                    return [*phases_of(record), run]
    return [run]


def _scores(split: str, stored: dict[str, Any], warning: str) -> Scores:
    metrics, errors = (
        {name.removeprefix("test_") if split == "test" else name: value for name, value in stored[field].items()}
        for field in ("metrics", "standard_errors")
    )
    return Scores(split, metrics, errors, stored["protocol"] + warning)


def _overlap(settings: dict[str, Any], protocol: str) -> str:
    """An older run's protocol names the test sets, but does not count the examples that they share with others."""
    return "".join(
        f"; {source} is not held out: it is also {role} data"
        for name, role in (("train", "training"), ("dev", "validation"))
        for source in sources_in(settings.get(name))
        if f" of {source}," in f"{protocol.replace(';', ',')},"
    )


def sources_in(setting: Any) -> Iterator[str]:
    """A recorded setting holds one source, a list, a mapping from names to sources, or one from sources to weights."""
    if isinstance(setting, str):
        yield setting
    elif isinstance(setting, list):
        for each in setting:
            yield from sources_in(each)
    elif isinstance(setting, dict):
        for key, each in setting.items():
            yield from sources_in(key if isinstance(each, int | float) else each)
