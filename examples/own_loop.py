"""A training loop of your own, on gptbert's model, batches and dropout.

    python examples/own_loop.py TEXT_FOLDER runs/own-loop

It runs on one device, and keeps no checkpoints. With the same optimiser it gives the losses that `gb.pretrain` gives.
"""

import dataclasses
import sys
from typing import Any

import jax
import optax

import gptbert as gb


def train(settings: gb.Pretrain, optimizer: optax.GradientTransformation) -> tuple[gb.Model, list[float]]:
    data: Any = gb.dataset(settings)  # trains the vocabulary and builds the token cache, or finds them
    network, objective = data.model.network(), data.task

    @jax.jit
    def initial_params(batch: dict[str, Any]) -> Any:
        return network.initial_params(settings.seed, objective.loss, batch)

    @jax.jit
    def update(params: Any, state: Any, batch: dict[str, Any], step: int) -> tuple[Any, Any, Any]:
        randomness = gb.nn.Randomness.for_step(settings.seed, step, data.batch_size)  # turns dropout on
        (loss, _terms), gradients = jax.value_and_grad(network.loss, has_aux=True)(params, objective, batch, randomness)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    params = data.model.params or initial_params(data.batch(0))  # a preset has no weights yet
    state, losses = optimizer.init(params), []
    for step in range(settings.steps):
        params, state, loss = update(params, state, data.batch(step), step)
        losses.append(float(loss))
        if step % 100 == 0:
            print(f"Step {step + 1}: loss {losses[-1]:.3f}")
    return dataclasses.replace(data.model, params=params, task=None), losses


def run(data: str, out: str, **changes: Any) -> gb.Model:
    settings: dict[str, Any] = {"arch": "gpt-tiny", "steps": 500, "dropout": 0.1} | changes
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(2e-3))
    model, _ = train(gb.Pretrain(data=data, **settings), optimizer)
    model.save(out)
    return model


if __name__ == "__main__":
    print(run(*sys.argv[1:]).generate(["It was a"]))
