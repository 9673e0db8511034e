"""Whether a pretraining run fits, and what it costs: from its compiled step or, without a compiler, estimated."""

import collections
import dataclasses
import math
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from gptbert.console import note
from gptbert.data.tokens.annotator import Annotator
from gptbert.data.tokens.building import cache_for
from gptbert.data.tokens.corpus import Corpus
from gptbert.data.tokens.order import Windows
from gptbert.data.tokens.stream import Stream
from gptbert.devices import chips
from gptbert.devices.connecting import all_devices
from gptbert.devices.mesh import row_shards
from gptbert.errors import require
from gptbert.model import Model
from gptbert.nn import footprint
from gptbert.nn.network import count_parameters, training_flops
from gptbert.recipes import inheriting
from gptbert.recipes.pretraining import objective_batch
from gptbert.store.weights import Params
from gptbert.tasks.base import Batch, Layout, Objective
from gptbert.tasks.parts import auxiliary_params, for_task
from gptbert.text.training import bytes_tokenizer
from gptbert.train.earlier import earlier_run
from gptbert.train.execution import make_step_config
from gptbert.train.flops import count_flops
from gptbert.train.hyperparameters import (
    Hyperparameters,
    defaults_for,
    inherited_hyperparameters,
    require_within_context,
)
from gptbert.train.settings import Pretrain
from gptbert.train.start import starting_model
from gptbert.train.step import StepConfig, StepScalars, programs_for

_HOPELESS = 100  # times a device's memory, past which a step is not compiled: its sizes may overflow in XLA
_LONGEST = 2**20  # tokens in a sequence, since one is really made
_COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(.*?channel_id=(\d+)"
)
_USED = re.compile(
    r"[Uu]sed ([\d.]+)([KMGT]?)\w* of .{0,12} hbm|temporaries \(([\d.]+)([KMGT]?)|\(size=(\d+)()\) would"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """The result of `plan`: whether a run fits in memory, how it is sharded, and how long it takes."""

    fits: bool
    advice: list[str]  # what to change, if it does not
    parameters: int
    devices: str
    mesh: dict[str, int]
    batch_size: int
    seq_len: int
    microbatches: int
    scan: bool
    remat: bool
    precision: str
    attention: str  # the kernel
    bytes_per_device: int
    bytes_available: int
    collectives: dict[str, int]  # instructions in the program, however often a loop runs them
    flops_per_step: float
    steps: int
    peak_flops: float  # of one device: published for a TPU or a target, otherwise measured
    utilisation: float
    seconds: float
    program: str = dataclasses.field(repr=False)  # the compiled HLO; empty if the compiler found no room
    estimated: bool = False  # if so, nothing was compiled: the memory is from a formula, and the collectives unknown

    def summary(self) -> dict[str, Any]:
        """Returns everything except the program, as plain JSON."""
        return {name: value for name, value in vars(self).items() if name != "program"}


def plan(settings: Pretrain, target: str | None = None, *, slices: int = 1, utilisation: float = 0.4) -> Plan:
    """Estimates the memory and the time that a pretraining run needs. No data is read.

    `target` names hardware such as v5e-8 or h100-8, which you need not have. The default is the local devices.
    The step is compiled for the local devices, and for a TPU if libtpu is installed. Other plans are `estimated`.
    """
    require(0 < utilisation <= 1, f"utilisation is {utilisation}; give a fraction of the peak, such as 0.4.")
    require(slices == 1 or (target and slices > 1), f"slices is {slices}; give 1 or more, and a target.")
    estimated = target is not None and not chips.has_compiler(target)
    devices: list[Any] = (
        (chips.planned_devices if estimated else chips.compiler_devices)(target, slices) if target else all_devices()
    )
    step, available = planned_step(settings, devices), chips.capacity_of(devices[0]) or chips.memory_of(devices[0])
    estimated |= step.estimate() > _HOPELESS * available
    program, hyperparameters = step.config, step.hyperparameters
    config, execution = program.network.config, program.network.execution
    if estimated:
        needed, text = step.estimate(), ""
    else:
        note(f"Compiling the step for {len(devices):,} x {devices[0].device_kind}.")
        needed, text = _compile(step)
    tokens = hyperparameters.batch_size * hyperparameters.seq_len
    steps = math.ceil(settings.tokens / tokens) if settings.tokens else settings.steps
    flops = hyperparameters.batch_size * step.flops_of_example()
    peak = chips.published_flops(devices[0]) or chips.measured_flops(execution.dtype)
    fits = (estimated or bool(text)) and needed <= available
    return Plan(
        fits=fits,
        advice=[] if fits else _advice(program, hyperparameters, available),
        parameters=count_parameters(config),
        devices=f"{len(devices)} x {devices[0].device_kind}",
        mesh=dict(program.mesh.shape),
        batch_size=hyperparameters.batch_size,
        seq_len=hyperparameters.seq_len,
        microbatches=program.microbatches,
        scan=execution.scan,
        remat=execution.remat,
        precision=str(execution.dtype),
        attention=execution.kernel,
        bytes_per_device=needed,
        bytes_available=available,
        # A transfer that overlaps with computing is printed once for each of its stages.
        collectives=dict(collections.Counter(kind for kind, _ in sorted(set(_COLLECTIVE.findall(text))))),
        flops_per_step=flops,
        steps=steps,
        peak_flops=peak,
        utilisation=utilisation,
        seconds=steps * flops / (len(devices) * peak * utilisation),
        program=text,
        estimated=estimated,
    )


class PlannedStep(NamedTuple):
    config: StepConfig
    hyperparameters: Hyperparameters
    example: Batch  # a made-up one
    frozen_models: Params

    @property
    def predicted(self) -> int:
        """How many of a sequence's positions get logits."""
        return self.example["targets" if "targets" in self.example else "tokens"].size

    def estimate(self) -> int:
        """Of the bytes on a device. An auxiliary model counts as one more model of its size that is trained."""
        config, network = self.config, self.config.network
        examples = math.ceil(self.hyperparameters.batch_size / row_shards(config.mesh) / config.microbatches)
        shape = (examples, self.hyperparameters.seq_len)
        models = [network.config, *(each.network.config for each in network.auxiliary)]
        return footprint.batch_bytes(examples * config.microbatches, (1, shape[1])) + sum(
            footprint.of_step(each, network.execution, shape, self.predicted, config.microbatches) for each in models
        )

    def flops_of_example(self) -> float:
        """The Transformer has a formula, which is quicker than tracing. Other code is counted as in a run."""
        network, counted = self.config.network, None
        if network.config.block or network.config.backbone or network.auxiliary:
            trained, frozen = self.config.split(programs_for(self.config).abstract_state(self.example)["params"])
            batch = {name: array[None] for name, array in self.example.items()}
            counted = count_flops(network, self.config.task, trained, frozen | self.frozen_models, batch)
        length = self.hyperparameters.seq_len
        return counted.total() if counted else training_flops(network.config, length, self.predicted)

    def traced(self) -> Any:
        shape, sharding = self.config.batch_layout(self.hyperparameters.batch_size)
        batch = {
            name: jax.ShapeDtypeStruct((*shape, *x.shape[1:]), x.dtype, sharding=sharding)
            for name, x in self.example.items()
        }
        programs = programs_for(self.config)
        state, frozen = programs.abstract_state(self.example), self.config.abstract(self.frozen_models)
        return programs.train_step.trace(state, frozen, batch, StepScalars.of(0, 0, 0, 0))


def planned_step(settings: Pretrain, devices: Sequence[Any]) -> PlannedStep:
    earlier = earlier_run(settings) if settings.branch_from else None
    settings = inheriting.for_corpus(settings, earlier)
    model, identity = starting_model(settings, settings.objective, lambda *request: bytes_tokenizer(), earlier)
    if identity["vocabulary"]:  # it is yet to be trained, and may come out smaller
        model = dataclasses.replace(
            model, config=dataclasses.replace(model.config, vocab_size=identity["vocabulary"][1])
        )
    objective, usual = inheriting.objective(settings, model.config, earlier), defaults_for(model.config)
    inherited = inherited_hyperparameters(settings, earlier, settings.steps) if earlier else {}
    model, hyperparameters = for_task(model, objective), dataclasses.replace(usual, **inherited).overridden(settings)
    require_within_context(hyperparameters.seq_len, model.config)
    config = make_step_config(settings, model, hyperparameters, (1, hyperparameters.seq_len), devices)
    return PlannedStep(
        config, hyperparameters, _made_up_row(model, objective, hyperparameters), auxiliary_params(model, frozen=True)
    )


def _made_up_row(model: Model, objective: Objective, hyperparameters: Hyperparameters) -> Batch:
    """Only its shapes matter, and only the objective knows them."""
    require(
        hyperparameters.seq_len <= _LONGEST,
        f"plan takes sequences of up to {_LONGEST:,} tokens, and seq_len is {hyperparameters.seq_len:,}; lower it.",
    )
    layout = Layout(model.config, model.tokenizer, hyperparameters.seq_len)
    with tempfile.TemporaryDirectory() as scratch:
        sentence = "One two three. "
        repeats = 4 * layout.seq_len // len(model.tokenizer.encode(sentence)) + 4
        (text := Path(scratch, "text.txt")).write_text((sentence * repeats + "\n") * 4)
        stream = Stream(cache_for(Corpus((text,), "line"), Annotator(model.tokenizer), Path(scratch)))
        objective.check(layout, stream)
        windows = Windows.numbered(stream, objective.stride(layout.seq_len), np.arange(1), 0, "training")
        return objective_batch(objective, layout, dataclasses.replace(windows, step=0, progress=0))


def _compile(step: PlannedStep) -> tuple[int, str]:
    """The bytes needed on a device, and the program's text."""
    try:
        compiled = step.traced().lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if not ("RESOURCE_EXHAUSTED" in str(error) and (used := _USED.search(str(error)))):
            raise
        number, unit = (group for group in used.groups() if group is not None)
        return int(float(number) * 1024 ** ["", *"KMGT"].index(unit)), ""
    memory: Any = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes, compiled.as_text() or ""


def _advice(program: StepConfig, hyperparameters: Hyperparameters, available: int) -> list[str]:
    config, execution, mesh = program.network.config, program.network.execution, program.mesh
    examples = math.ceil(hyperparameters.batch_size / row_shards(mesh))
    state, rows = footprint.STATE_BYTES * count_parameters(config), math.ceil(examples / program.microbatches)
    if footprint.batch_bytes(examples, (1, hyperparameters.seq_len)) > available:
        return ["Lower --batch-size: a device holds its share of the batch whole, even with gradient accumulation."]
    if state / mesh.size > 0.8 * available:
        count = math.ceil(2 * state / available)
        return [
            f"Weights, gradients and optimiser state alone take {state / 2**30:,.0f} GiB: "
            f"use {count:,} devices or more."
        ]
    remedies = {
        f"Raise --microbatches (gradient accumulation), or leave it out: a device takes {rows:,} examples "
        "at once. No result changes.": rows > 1,
        "Move devices from data to fsdp in --mesh, which shards the weights and the optimiser state.": mesh.shape[
            "data"
        ]
        > 1
        and state / (mesh.size / mesh.shape["data"]) > available / 4,
        "Pass --remat (gradient checkpointing), which stores less for about a third more computing.": not (
            execution.remat or config.backbone
        ),
        "Pass --precision bfloat16.": execution.dtype == np.float32 and not chips.is_old_gpu(mesh.devices.flat[0]),
        "Give --mesh a tensor axis, which divides each sequence; or lower --seq-len; or use larger chips.": rows == 1,
    }
    return [remedy for remedy, applies in remedies.items() if applies]
