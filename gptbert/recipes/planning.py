"""Whether a pretraining run fits, and what it costs: from its compiled step or, without a compiler, estimated."""

import collections
import dataclasses
import math
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from gptbert.console import note
from gptbert.data.tokens.building import Annotator, cache_for
from gptbert.data.tokens.corpus import Corpus
from gptbert.data.tokens.stream import Stream
from gptbert.devices import chips
from gptbert.devices.connecting import all_devices
from gptbert.devices.mesh import row_shards
from gptbert.errors import require
from gptbert.model import Model
from gptbert.nn import footprint
from gptbert.nn.network import count_parameters, training_flops
from gptbert.tasks.base import Batch, Layout, Objective
from gptbert.text.training import bytes_tokenizer
from gptbert.train.execution import make_step_config
from gptbert.train.job import Job
from gptbert.recipes.pretraining import pretraining_parts
from gptbert.train.hyperparameters import Hyperparameters
from gptbert.train.rows import Rows
from gptbert.train.settings import Pretrain
from gptbert.train.start import starting_model
from gptbert.train.state import abstract_state, row_shapes
from gptbert.train.step import StepScalars, StepConfig, train_step

_COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(.*?channel_id=(\d+)"
)
_USED = re.compile(
    r"[Uu]sed ([\d.]+)([KMGT]?)\w* of .{0,12} hbm|temporaries \(([\d.]+)([KMGT]?)|\(size=(\d+)()\) would"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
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
        """Everything but the program, as plain JSON."""
        return {name: value for name, value in vars(self).items() if name != "program"}


def plan(settings: Pretrain, target: str | None = None, *, slices: int = 1, utilisation: float = 0.4) -> Plan:
    """For a target such as v5e-8 or h100-8, which need not be there, or for the devices at hand. No data is read.

    The step is compiled for the devices at hand, and for a TPU if libtpu is installed. Other plans are `estimated`.
    """
    require(0 < utilisation <= 1, f"utilisation is {utilisation}; give a share of the peak, such as 0.4.")
    require(slices == 1 or (target and slices > 1), f"slices is {slices}; give 1 or more, and a target.")
    estimated = target is not None and not chips.has_compiler(target)
    devices: list[Any] = (
        (chips.planned_devices if estimated else chips.compiler_devices)(target, slices) if target else all_devices()
    )
    program, job, predicted = planned_step(settings, devices)
    config, recipe, execution, row = job.start.config, job.recipe, program.network.execution, job.batch(0)
    if estimated:
        rows = math.ceil(recipe.batch_size / row_shards(program.mesh) / program.microbatches)
        needed, text = footprint.of_step(config, execution, (rows, recipe.seq_len), predicted, program.microbatches), ""
    else:
        note(f"Compiling the step for {len(devices):,} x {devices[0].device_kind}.")
        needed, text = _compile(program, row, recipe.batch_size)
    available = chips.memory_of(devices[0])
    if devices[0].platform == "cpu":
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // jax.local_device_count()
    flops = recipe.batch_size * training_flops(config, recipe.seq_len, predicted)
    peak = chips.published_flops(devices[0]) or chips.measured_flops(execution.dtype)
    fits = (estimated or bool(text)) and needed <= available
    return Plan(
        fits=fits,
        advice=[] if fits else _advice(program, recipe.batch_size, available),
        parameters=count_parameters(config),
        devices=f"{len(devices)} x {devices[0].device_kind}",
        mesh=dict(program.mesh.shape),
        batch_size=recipe.batch_size,
        seq_len=recipe.seq_len,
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
        steps=settings.steps,
        peak_flops=peak,
        utilisation=utilisation,
        seconds=settings.steps * flops / (len(devices) * peak * utilisation),
        program=text,
        estimated=estimated,
    )


def planned_step(settings: Pretrain, devices: Sequence[Any]) -> tuple[StepConfig, Job, int]:
    """Also how many of a sequence's positions get logits. The job's batch is one made-up sequence."""
    model, identity = starting_model(settings, lambda *request: bytes_tokenizer(), None)
    if identity["vocabulary"]:  # it is yet to be trained, and may come out smaller
        model = dataclasses.replace(
            model, config=dataclasses.replace(model.config, vocab_size=identity["vocabulary"][1])
        )
    model, objective, recipe = pretraining_parts(settings, model)
    row, shape = _made_up_row(model, objective, recipe), (1, recipe.seq_len)
    job = Job(start=model, task=objective, recipe=recipe, steps=settings.steps, batch=lambda done: row, row_shape=shape)
    return make_step_config(settings, job, devices), job, row["targets" if "targets" in row else "tokens"].size


def _made_up_row(model: Model, objective: Objective, recipe: Hyperparameters) -> Batch:
    """Only its shapes matter, and only the objective knows them."""
    layout = Layout(model.config, model.tokenizer, recipe.seq_len)
    with tempfile.TemporaryDirectory() as scratch:
        (text := Path(scratch, "text.txt")).write_text(("One two three. " * recipe.seq_len + "\n") * 4)
        stream = Stream(cache_for(Corpus((text,), "line"), Annotator(model.tokenizer), Path(scratch)))
        objective.check(layout, stream)
        return Rows(objective, layout).training([(stream, 1.0)], 0, np.arange(1))


def _compile(program: StepConfig, row: Batch, rows: int) -> tuple[int, str]:
    """The bytes needed on a device, and the program's text."""
    shape, sharding = program.batch_layout(rows)
    batch = {name: jax.ShapeDtypeStruct((*shape, *x.shape[1:]), x.dtype, sharding=sharding) for name, x in row.items()}
    lowered = train_step.lower(program, abstract_state(program, row_shapes(row)), batch, StepScalars.of(0, 0, 0, 0))
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if not ("RESOURCE_EXHAUSTED" in str(error) and (used := _USED.search(str(error)))):
            raise
        number, unit = (group for group in used.groups() if group is not None)
        return int(float(number) * 1024 ** ["", *"KMGT"].index(unit)), ""
    memory: Any = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes, compiled.as_text() or ""


def _advice(program: StepConfig, batch_size: int, available: int) -> list[str]:
    config, execution, mesh = program.network.config, program.network.execution, program.mesh
    state, rows = 16 * count_parameters(config), math.ceil(batch_size / row_shards(mesh) / program.microbatches)
    if state / mesh.size > 0.8 * available:
        count = math.ceil(2 * state / available)
        return [f"Weights, gradients and moments alone take {state / 2**30:,.0f} GiB: use {count:,} devices or more."]
    remedies = {
        f"Raise --microbatches, or leave it out: a device takes {rows:,} rows at once. No result changes.": rows > 1,
        "Move devices from data to fsdp in --mesh, which divides the weights and moments.": mesh.shape["data"] > 1
        and state / (mesh.size / mesh.shape["data"]) > available / 4,
        "Pass --remat, which stores less for about a third more computing.": not (execution.remat or config.backbone),
        "Pass --precision bfloat16.": execution.dtype == np.float32 and not chips.is_old_gpu(mesh.devices.flat[0]),
        "Give --mesh a tensor axis, which divides each row; or lower --seq-len; or use larger chips.": rows == 1,
    }
    return [remedy for remedy, applies in remedies.items() if applies]
