"""The test sets of a fine-tuning. The trainer never sees them: they are scored once, with the model that it returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from gptbert.console import note, working
from gptbert.devices import hosts
from gptbert.errors import UsageError
from gptbert.inference.predicting import Encoded, Predictor
from gptbert.model import Model
from gptbert.recipes import dev_sets
from gptbert.recipes.dev_sets import DevSet
from gptbert.recipes.labelled import LabelledExamples, dev_fingerprint
from gptbert.runs.folder import RunFolder
from gptbert.store import dependencies
from gptbert.store.files import is_read_only
from gptbert.store.records import digest
from gptbert.train.result import Result
from gptbert.train.settings import Finetune


class FinalScores:
    """The sets are read at once, so that a mistake in them does not wait for the training."""

    def __init__(self, settings: Finetune, model: Model, data: LabelledExamples) -> None:
        self._sets, self._caveats = [], []
        for name, source in dev_sets.test_sources(settings).items():
            examples = settings.task.read(source)
            self._sets.append(DevSet(name, source.name, Encoded.of(model, examples, "test examples")))
            texts = {example.texts for example in examples}
            seen = [f"the dev set {each.origin}" for each in data.dev if _texts(each) <= texts]
            seen += ["the training set"] * bool(source.locations and source.locations == data.source.locations)
            self._caveats += [f"{source.name} is not held out: it holds {each}" for each in seen]
        for caveat in self._caveats:
            note(f"Warning: the test set {caveat}.")

    def added_to(self, result: Result, folder: RunFolder) -> Result:
        key = digest([[[each.name, dev_fingerprint(each)] for each in self._sets], result.step, result.model_step])
        scores = hosts.by_leader(_stored_scores, folder)
        if not scores or scores["key"] != key:
            scores = self._score(result.model, folder, key)
        unstated = [caveat for caveat in self._caveats if caveat not in scores["protocol"]]
        result = dataclasses.replace(
            result,
            metrics=result.metrics | scores["metrics"],
            standard_errors=result.standard_errors | scores["standard_errors"],
            details=result.details | {"test": scores["details"]},
            protocol="; ".join([f"{result.protocol}. Test: {scores['protocol']}", *unstated]),
        )
        dependencies.saw_scores(result.metrics, result.details)
        return result

    def _score(self, model: Model, folder: RunFolder, key: str) -> dict[str, Any]:
        with working("Scoring the test set"):
            found = dev_sets.validate(Predictor(model), self._sets)
        scores = {
            "key": key,
            "metrics": _prefixed(found.metrics),
            "standard_errors": _prefixed(found.standard_errors),
            "details": found.details | {"count": found.count},
            "protocol": "; ".join([found.protocol, *self._caveats]),  # reports and model cards show it
        }
        if not hosts.by_leader(is_read_only, folder.path):
            folder.forget_test_scores()
            dev_sets.write_predictions(folder.path, self._sets, found, "test-predictions")
            folder.keep_test_scores(scores)
        return scores


def _stored_scores(folder: RunFolder) -> dict[str, Any] | None:
    try:
        return folder.test_scores()
    except UsageError:
        note(f"The test scores in {folder.path} cannot be read, so they are computed again.")
        return None


def _texts(dev: DevSet) -> set[tuple[str, ...]]:
    return {example.texts for example in dev.encoded.examples}


def _prefixed(values: Mapping[str, float]) -> dict[str, float]:
    return {f"test_{name}": value for name, value in values.items()}
