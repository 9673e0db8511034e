"""Timing gptbert and its peer in turns. Each side has a process of its own, and starts with nothing compiled."""

import dataclasses
import multiprocessing
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

FORMS = ("eager", "compiled")  # of PyTorch

_SPAWN = multiprocessing.get_context("spawn")


class Disagreement(Exception):
    """The sides compute different things."""


@dataclasses.dataclass(frozen=True)
class Inputs:
    data: Path  # without english_novels in it, training reads made-up text and needs no model hub
    models: str
    scratch: Path
    gpu: bool
    layers: int | None = None  # of the models that are trained, in a rehearsal
    precision: Any = "float32"

    def model(self, name: str) -> str:
        return os.path.join(self.models, name)


class Turns:
    """A side's end of the line."""

    def __init__(self, pipe: Connection, gpu: bool) -> None:
        self._pipe, self._gpu = pipe, gpu
        self.begin()

    def begin(self) -> None:
        self._began = time.perf_counter()

    def end(self, amount: float, outcome: Any = None, **more: float) -> None:
        """Reports the work since the turn began, and waits for the next turn. After the last it does not return."""
        seconds = time.perf_counter() - self._began
        self._pipe.send({"amount": amount, "seconds": seconds, "outcome": outcome, "gib": self._peak() / 2**30, **more})
        if not self._pipe.recv():
            os._exit(0)
        self.begin()

    def _peak(self) -> float:
        if not self._gpu:
            computes_here = "jax" in sys.modules or "torch" in sys.modules
            return (
                1024 * resource.getrusage(resource.RUSAGE_SELF if computes_here else resource.RUSAGE_CHILDREN).ru_maxrss
            )
        if "torch" in sys.modules:
            return sys.modules["torch"].cuda.max_memory_allocated()
        return sys.modules["jax"].devices()[0].memory_stats()["peak_bytes_in_use"]


Side = Callable[[Inputs, Turns], None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    work: str
    target: float | None
    sides: dict[str, Side]  # ours, and the peer's forms
    # On our first outcome and a peer's, and whether they were computed in float32.
    agree: Callable[[Any, Any, bool], bool] = lambda ours, theirs, exact: ours == theirs
    needed: float | None = None  # a speed that stands in for a peer
    mixed_precision: bool = True  # whether bfloat16 makes a difference
    prepare: Callable[[Inputs], None] | None = None
    unit: str = "tokens"  # or "s", for a whole command, whose first turn counts
    turns: int = 3


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, _SPAWN) as pool:
        return pool.submit(function, *args).result()


def machine() -> dict[str, Any]:
    import jax
    import torch

    from gptbert.devices.chips import has_fast_bfloat16, measured_flops

    gpu = jax.default_backend() == "gpu"
    if gpu != torch.cuda.is_available() or jax.device_count() > 1 or jax.default_backend() == "tpu":
        raise SystemExit("JAX and PyTorch must both see the same single CPU or GPU.")
    name = jax.devices()[0].device_kind if gpu else f"{os.cpu_count()} CPU cores"
    precisions = ["float32"] * (not gpu) + ["bfloat16"] * (gpu or has_fast_bfloat16())
    return {
        "gpu": gpu,
        "device": name,
        "precisions": precisions,
        "flops": {precision: measured_flops(precision) for precision in ("float32", "bfloat16")},
    }


def _serve(side: Side, inputs: Inputs, pipe: Connection) -> None:
    os.dup2(2, 1)  # the table alone goes to standard output
    side(inputs, Turns(pipe, inputs.gpu))


def compare(row: Row, inputs: Inputs) -> dict[str, dict[str, Any]]:
    os.environ |= {name: str(inputs.scratch / name) for name in ("GPTBERT_CACHE", "TORCHINDUCTOR_CACHE_DIR")}
    if row.prepare:
        in_new_process(row.prepare, inputs)
    pipes, processes, turns = {}, [], {}
    try:
        for name, side in row.sides.items():
            pipes[name], theirs = _SPAWN.Pipe()
            processes.append(_SPAWN.Process(target=_serve, args=(side, inputs, theirs)))
            processes[-1].start()
            theirs.close()
            if not inputs.gpu:  # a GPU's host has cores enough to compile both sides at once
                pipes[name].poll(None)
        turns = {name: [pipe.recv()] for name, pipe in pipes.items()}
        outcomes = {name: first["outcome"] for name, (first,) in turns.items()}
        if not all(
            row.agree(outcomes["ours"], outcome, inputs.precision == "float32") for outcome in outcomes.values()
        ):
            raise Disagreement(outcomes)
        for _ in range(row.turns - (row.unit == "s")):
            for name, pipe in pipes.items():
                pipe.send(True)
                turns[name].append(pipe.recv())
        for pipe, process in zip(pipes.values(), processes, strict=True):
            pipe.send(False)
            process.join()
    finally:
        for process in processes:
            process.kill()
    return {name: _summary(each, each[row.unit != "s" :]) for name, each in turns.items()}


def _summary(turns: list[dict[str, Any]], counted: list[dict[str, Any]]) -> dict[str, Any]:
    speeds = [turn["amount"] / turn["seconds"] for turn in counted]
    seconds = statistics.median(turn["seconds"] for turn in counted)
    first = {"outcome": turns[0]["outcome"], "start": max(0, turns[0]["seconds"] - seconds)}
    return turns[-1] | first | {"speed": statistics.median(speeds), "speeds": speeds, "seconds": seconds}
