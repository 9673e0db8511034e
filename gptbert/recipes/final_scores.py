"""The test sets of a fine-tuning. The trainer never sees them: they are scored once, with the model that it returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from gptbert.console import note, working
from gptbert.devices import hosts
from gptbert.errors import UsageError
from gptbert.inference.predicting import Predictor
from gptbert.metrics.overlap import text_hashes
from gptbert.model import Model
from gptbert.recipes import dev_sets
from gptbert.recipes.labelled import LabelledExamples, dev_fingerprint
from gptbert.runs.folder import RunFolder
from gptbert.store.code import is_built_in
from gptbert.store.files import is_read_only
from gptbert.store.records import digest
from gptbert.train.hooks import Hook
from gptbert.train.result import Result
from gptbert.train.settings import Finetune
from gptbert.train.trainer import Trainer


class FinalScores(Hook):
    """The sets are read at once, so that a mistake in them does not wait for the training."""

    changes_results = False

    def __init__(self, settings: Finetune, data: LabelledExamples) -> None:
        dev = text_hashes(example.texts for each in data.dev for example in each.encoded.examples)
        self._sets = [
            data.scored_set(name, source.name, settings.task.read(source), "test", dev=dev)
            for name, source in dev_sets.test_sources(settings).items()
        ]

    def is_due(self, trainer: Trainer, step: int) -> bool:
        return False

    def conclude(self, trainer: Trainer, result: Result) -> Result:
        folder = trainer.folder
        sets = [[each.name, dev_fingerprint(each) | dict(each.overlap)] for each in self._sets]
        key = digest([sets, result.step, result.model_step])
        scores = hosts.by_leader(_stored_scores, folder)
        if not scores or scores["key"] != key or not is_built_in(trainer.task):  # a user's `score` may read anything
            scores = self._score(result.model, folder, key)
        return dataclasses.replace(
            result,
            metrics=result.metrics | scores["metrics"],
            standard_errors=result.standard_errors | scores["standard_errors"],
            details=result.details | {"test": scores["details"]},
            protocol=f"{result.protocol}. Test: {scores['protocol']}",
        )

    def _score(self, model: Model, folder: RunFolder, key: str) -> dict[str, Any]:
        with working("Scoring the test set"):
            found = dev_sets.validate(Predictor(model), self._sets)
        scores = {
            "key": key,
            "metrics": _prefixed(found.metrics),
            "standard_errors": _prefixed(found.standard_errors),
            "details": found.details | {"count": found.count},
            "protocol": found.protocol,
        }
        if not hosts.by_leader(is_read_only, folder.path):
            hosts.by_leader(folder.forget_test_scores)
            dev_sets.write_predictions(folder.path, self._sets, found, "test-predictions")
            hosts.by_leader(folder.keep_test_scores, scores)
        return scores


def _stored_scores(folder: RunFolder) -> dict[str, Any] | None:
    try:
        return folder.test_scores()
    except UsageError:
        note(f"The test scores in {folder.path} cannot be read, so they are computed again.")
        return None


def _prefixed(values: Mapping[str, float]) -> dict[str, float]:
    return {f"test_{name}": value for name, value in values.items()}
