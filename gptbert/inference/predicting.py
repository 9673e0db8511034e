"""A task's predictions: the one path of fine-tuning's validation, `evaluate` and `predict`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from gptbert.console import note
from gptbert.data.datasets.examples import Example
from gptbert.errors import UsageError, require
from gptbert.inference.generating import generate
from gptbert.inference.runner import Runner
from gptbert.inference.sampling import Decoding
from gptbert.metrics.scores import Scores
from gptbert.tasks.base import Layout, Row, Supervised
from gptbert.tasks.parts import ModelParts, require_task_layers


class Predictor(Runner):
    def complete(self, prompts: Sequence[Sequence[int]], max_new_tokens: int, stop: Sequence[str]) -> list[str]:
        decoding = Decoding(max_new_tokens=max_new_tokens, temperature=0, stop=tuple(stop))
        return generate(self, [tuple(ids) for ids in prompts], decoding)


def task_of(model: ModelParts) -> Supervised:
    require_task_layers(model)
    if not isinstance(model.task, Supervised):
        raise UsageError("This model has no task's head to predict with; fine-tune it first.")
    return model.task


@dataclasses.dataclass(frozen=True)
class Encoded:
    """Examples with their rows."""

    examples: Sequence[Example]
    rows: Sequence[Row]
    seq_len: int

    @classmethod
    def of(cls, model: ModelParts, examples: Sequence[Example], name: str, training: bool = False) -> "Encoded":
        layout = Layout(model.config, model.tokenizer, model.seq_len or model.config.context)
        rows = task_of(model).encode(examples, layout, training)
        if len(rows) == len(examples) and not any(row.example for row in rows):  # one for each, left unnumbered
            rows = [row._replace(example=number) for number, row in enumerate(rows)]
        if training and examples and examples[0].extra:
            clash = examples[0].extra.keys() & {*rows[0].arrays, *rows[0].fixed} if rows else ()
            require(not clash, f"The batch already has {', '.join(clash)}; rename that extra column.")
            rows = [row._replace(arrays=row.arrays | dict(examples[row.example].extra)) for row in rows]
        encoded = cls(examples, rows, layout.seq_len)
        if encoded.truncated:
            note(f"{encoded.truncated:,} of {len(examples):,} {name} are cut to {layout.seq_len} tokens.")
        return encoded

    @property
    def truncated(self) -> int:
        return len({row.example for row in self.rows if row.truncated})

    def predict(self, predictor: Predictor) -> list[Any]:
        return task_of(predictor.model).predict(predictor, self.rows, self.examples)

    def score(self, task: Supervised, predictions: Sequence[Any], name: str) -> Scores:
        scores, cut = task.score(predictions, self.examples), f"{self.truncated:,} cut to {self.seq_len} tokens"
        if not isinstance(scores, Scores):
            scores = Scores({key: float(value) for key, value in scores.items()}, f"scored by {type(task).__name__}")
        return dataclasses.replace(
            scores, protocol=f"{len(self.examples):,} examples of {name}, {cut}; {scores.protocol}"
        )

    def records(self, predictions: Sequence[Any]) -> list[dict[str, Any]]:
        """Each prediction beside its example, as plain JSON."""
        return [
            {"id": example.id, "texts": example.texts, "gold": example.label, "prediction": prediction}
            for example, prediction in zip(self.examples, predictions, strict=True)
        ]
