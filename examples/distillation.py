"""Distillation (Hinton et al. 2015): a small GPT learns from the text and from a frozen teacher's predictions.

    python examples/distillation.py TEXT_FOLDER runs/student [TEACHER]

The teacher's weights are arguments of the compiled step, divided over the devices like the student's. They are not
trained or saved, and a run with another teacher is another run.
"""

import dataclasses
import sys
from typing import Any

import jax
import jax.numpy as jnp
import optax

import gptbert as gb


@dataclasses.dataclass(frozen=True, kw_only=True)
class Distillation(gb.Causal):
    teacher: gb.Model
    temperature: float = 2.0
    teacher_weight: float = 0.5  # the text has the rest

    def auxiliary_models(self, config: gb.Config) -> dict[str, gb.Auxiliary]:
        return {"teacher": gb.Auxiliary(self.teacher, frozen=True)}

    def loss(self, network: gb.nn.Network, batch: dict[str, Any]) -> dict[str, gb.Term]:
        vocabulary = len(self.teacher.tokenizer)  # a released table may have spare rows
        student, teacher = (
            each.logits(each(batch["tokens"], batch["lengths"]))[..., :vocabulary]
            for each in (network, network.model("teacher"))
        )
        real = jnp.arange(batch["tokens"].shape[1]) < batch["lengths"][:, None]
        text = optax.softmax_cross_entropy_with_integer_labels(student, batch["targets"])
        divergence = optax.losses.kl_divergence_with_log_targets(
            jax.nn.log_softmax(student / self.temperature), jax.nn.log_softmax(teacher / self.temperature)
        )
        # A higher temperature shrinks the gradients by its square, so the weight makes up for that.
        return {
            "token_loss": gb.Term((text * real).sum(), real.sum(), 1 - self.teacher_weight),
            "divergence": gb.Term((divergence * real).sum(), real.sum(), self.teacher_weight * self.temperature**2),
        }


def run(data: str, out: str, teacher: str = "distilbert/distilgpt2", **changes: Any) -> gb.Result:
    objective = Distillation(teacher=gb.load(teacher))
    settings: dict[str, Any] = {
        "arch": "gpt-tiny",
        "tokenizer": objective.teacher.tokenizer,  # so that the two predict the same tokens
        "steps": 300,
        "batch_size": 8,
        "validation_tokens": 4096,
    }
    return gb.pretrain(gb.Pretrain(data=data, objective=objective, out=out, **settings | changes))


if __name__ == "__main__":
    print(run(*sys.argv[1:]).metrics)
