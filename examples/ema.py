"""An exponential moving average (EMA) of the weights, which is kept in the checkpoints (Polyak and Juditsky 1992).

    python examples/ema.py TEXT_FOLDER runs/ema

The average is saved in the run's folder as `average`, a model that can be loaded, evaluated and exported.
"""

import dataclasses
import sys
from typing import Any

import jax
import optax

import gptbert as gb

moved = jax.jit(optax.incremental_update, donate_argnums=1)


@dataclasses.dataclass(frozen=True)
class MovingAverage(gb.Hook):
    decay: float = 0.99
    every: int = 1  # the devices wait for a hook, so a large run updates the average less often

    def start(self, trainer: gb.Trainer) -> None:
        if "average" not in trainer.hook_state:  # a resumed run or a branch already has one
            trainer.hook_state["average"] = trainer.copy_of_model().params

    def is_due(self, trainer: gb.Trainer, step: int) -> bool:
        return step % self.every == 0

    def after_step(self, trainer: gb.Trainer, entry: dict[str, Any]) -> None:
        state = trainer.hook_state
        state["average"] = moved(trainer.model.params, state["average"], 1 - self.decay**self.every)

    def finish(self, trainer: gb.Trainer) -> None:
        average = dataclasses.replace(trainer.copy_of_model(), params=trainer.hook_state["average"])
        average.save(trainer.folder.path / "average", overwrite=True)  # a run that is extended ends again


def run(data: str, out: str, *, decay: float = 0.99, **changes: Any) -> gb.Result:
    options: dict[str, Any] = {"arch": "gpt-tiny", "schedule": "constant"} | changes
    settings = gb.Pretrain(data=data, out=out, **options)
    batches = gb.dataset(settings)
    assert batches.task
    return gb.Trainer(settings, batches.task, batches, model=batches.model, hooks=[MovingAverage(decay)]).run()


if __name__ == "__main__":
    text, folder = sys.argv[1:]
    for model in (run(text, folder).model, gb.load(f"{folder}/average")):
        print(gb.evaluate(gb.Evaluate(model=model, task="causal", data=text, limit=1)).metrics)
