"""From what a `Trainer` is given to the run that it trains: every setting is resolved here, once."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gptbert.errors import require
from gptbert.model import Model
from gptbert.nn.config import Execution
from gptbert.nn.randomness import Randomness
from gptbert.presets import left_to_preset, recipe_of
from gptbert.runs.folder import SOURCE, RunFolder, versions
from gptbert.runs.spec import CARRIED, Rules, Spec
from gptbert.settings import is_given
from gptbert.store.code import forget_traces, is_built_in, is_plain, source_hash
from gptbert.store.records import Json, describe, digest, in_full, name_of, public_or_hashed
from gptbert.store.weights import checksums
from gptbert.tasks.base import Objective, Task
from gptbert.tasks.parts import auxiliary_params, for_task
from gptbert.tasks.supervised.with_head import TaskWithHead
from gptbert.train import hyperparameters
from gptbert.train.dataset import Dataset, record_of, sampled_steps
from gptbert.train.earlier import Earlier, earlier_run, parent_of, trunk_folder
from gptbert.train.execution import make_step_config
from gptbert.train.hooks import Hook
from gptbert.train.hyperparameters import Hyperparameters
from gptbert.train.room import Demand
from gptbert.train.settings import Finetune, Training
from gptbert.train.start import IDENTITY, starting_model, vocabulary_identity, weights_identity, with_dropout
from gptbert.train.step import StepConfig

_INTERVALS = ("log_every", "validate_every", "checkpoint_every", "checkpoint_minutes", "keep_last")
_STORED = ("seed", "precision", "freeze", "keep", "keep_best", "patience")


@dataclasses.dataclass(frozen=True)
class Run:
    """A spec, and the objects that it describes."""

    spec: Spec
    settings: Training  # with those that it takes from its record or its trunk
    task: Task
    data: Dataset
    start: Model
    hyperparameters: Hyperparameters
    step_config: StepConfig


def resolve(
    given: Training,
    task: Task,
    data: Dataset,
    steps: int | None,
    model: Model | None,
    validate: Callable[..., Any] | None,
    hooks: Sequence[Hook],
    record: Mapping[str, Any],
) -> Run:
    require(
        type(given) is not Training or not (is_given(given, "limit") or is_given(given, "encoding")),
        "limit and encoding have no effect on a Trainer; give them to the data set.",
    )
    earlier, made = earlier_run(given), data
    if (data := made.for_run(earlier)) is not made:  # what was taken from the one now comes from the other
        task, model = data.task or task if task is made.task else task, data.model if model is made.model else model
        given = dataclasses.replace(given, model=data.model) if made.model and given.model is made.model else given
    steps = data.steps if steps is None else steps
    require(isinstance(steps, int) and steps > 0, f"steps is {steps}; give the number of updates.")
    assert steps is not None
    late = sorted(step for step in {*given.keep_steps, *data.keep_steps} if step > steps)
    require(not late, f"keep_steps has {late}, but the run ends at step {steps}.")
    settings, parent = _with_inherited(given, task, data, earlier), parent_of(given, earlier)
    require(
        not parent or steps > parent.step,
        f"A branch counts its steps from the start of its trunk; give more than {parent and parent.step} steps.",
    )
    start, identity = _start(settings, task, model, data.model, earlier)
    if not RunFolder(given.out).result():  # before a data set builds a whole batch to tell its shape
        Demand.least(settings, start.config, task, data.batch_size).require_room()
    config, of_data = start.config, record_of(data, steps)

    shape = {name: of_data[name] for name in ("batch_size", "seq_len")}
    for name, value in shape.items():
        own = getattr(given, name)
        require(own in (None, value), f"{name} is {own}, but the data set's is {value}; leave it out.")
    hyperparameters.require_within_context(shape["seq_len"], config)
    inherited = hyperparameters.inherited_hyperparameters(given, earlier, steps) if earlier else {}
    chosen = dataclasses.replace(hyperparameters.defaults_for(config, task), **inherited | shape).overridden(given)

    own_hooks = [each for each in hooks if each.changes_results]
    program, lowered_with = _program(start, chosen, data)
    defaults = [name for name in (*hyperparameters.NAMES, *_STORED, *_INTERVALS) if not is_given(given, name)]
    defaults = [name for name in defaults if name not in shape] + ["branch_step"] * (given.branch_step is None)
    defaults += [f"arch.{name}" for name in left_to_preset(config)] + of_data.get(CARRIED, {}).get("defaults", [])
    spec = Spec(
        arch=describe(config),
        **describe({name: identity.get(name, of_data.get(name)) for name in IDENTITY}),
        parent=parent,
        task=describe(task),
        data=describe(of_data),
        steps=steps,
        **_described(chosen, steps),
        **{name: describe(getattr(settings, name)) for name in _STORED},
        freeze_layers=getattr(settings, "freeze_layers", None),
        validate_every=settings.validate_every if settings.keep == "best" or settings.patience or own_hooks else None,
        validate=validate and {"name": describe(validate)["code"], "source_hash": source_hash(validate)},
        program=program,
        hooks={str(number): _described_hook(each) for number, each in enumerate(own_hooks, 1)},
        record={name: public_or_hashed(in_full(value, name)) for name, value in record.items()},
        preset=recipe_of(config).preset,
        source=[*start.source, str(given.model)] if start.source else None,
        defaults=sorted(set(defaults)),
        intervals={name: getattr(settings, name) for name in _INTERVALS},
        rules=earlier.spec.rules if earlier else Rules(),
        versions={SOURCE: versions()[SOURCE], **lowered_with},
    )
    freeze = _frozen_patterns(settings, start)
    step_config = make_step_config(settings, start, chosen, data.example_shape(), None, lambda: data.batch(0))
    optimizer = dataclasses.replace(
        step_config.optimizer,
        muon_matrices=spec.rules.muon_matrices,
        lamb_scales_vectors=spec.rules.lamb_scales_vectors,
    )
    step_config = dataclasses.replace(step_config, optimizer=optimizer, freeze=freeze)
    return Run(spec, settings, task, data, _with_trained_length(start, spec), chosen, step_config)


def _with_trained_length(start: Model, spec: Spec) -> Model:
    is_fresh = "backbone" not in start.params and not (spec.initial_weights or spec.parent)
    if start.seq_len or not (start.trained_length or is_fresh):  # fine-tuning's examples may all be far shorter
        return start
    return dataclasses.replace(start, trained_length=max(start.trained_length or 0, spec.seq_len))


def _with_inherited(settings: Training, task: Task, data: Dataset, earlier: Earlier | None) -> Training:
    taken: dict[str, Any] = {}
    if earlier:
        spec = earlier.spec
        # Leaving a flag out must not delete the checkpoints that it kept.
        always = ["keep_last", *["keep_best"] * (spec.keep == "last" and not spec.patience)]
        stored = {name: getattr(spec, name) for name in _STORED} | spec.intervals
        if earlier.is_trunk and spec.keep_best in (None, "min:validation_loss"):  # it follows the branch's own data
            del stored["keep_best"]
        taken = earlier.inherited(settings, stored, [*spec.defaults, *always])
    settings = dataclasses.replace(settings, **taken)
    chooses = settings.keep == "best" or settings.patience
    # Pretraining can end far from its best model, so by default that one's checkpoint stays.
    is_usual = isinstance(task, Objective) and "keep_best" not in taken and settings.checkpoint_every != 0
    if settings.keep_best is None and (chooses or is_usual):
        require(data.main_metric or not chooses, "keep and patience choose on a dev set; give one, or give keep_best.")
        return dataclasses.replace(settings, keep_best=data.main_metric)
    return settings


def _start(
    settings: Training, task: Task, given: Model | None, of_data: Model | None, earlier: Earlier | None
) -> tuple[Model, dict[str, Any]]:
    """The data set's own model needs no fingerprints, as the data set records it."""
    if (
        given
        and settings.branch_from
        and not (given is of_data and given._run == trunk_folder(settings.branch_from, settings.out))
    ):
        settings, given = dataclasses.replace(settings, model=given, arch=None, tokenizer=None), None
    if given is None:
        model, identity = starting_model(settings, task, None, earlier)
    else:
        model = with_dropout(given, settings)
        identity = {} if given is of_data else weights_identity(given) | vocabulary_identity(given.tokenizer)
    require(
        of_data is None
        or of_data.tokenizer is model.tokenizer
        or of_data.tokenizer.fingerprint == model.tokenizer.fingerprint,
        "The data set is in another vocabulary, perhaps with special tokens added; start from its `model`.",
    )
    forget_traces(model.config, task, settings.optimizer)
    return for_task(model, task), identity


def _frozen_patterns(settings: Training, start: Model) -> tuple[str, ...]:
    patterns, task = tuple(settings.freeze), start.task
    if not isinstance(settings, Finetune):
        return patterns
    if settings.freeze_backbone and isinstance(task, TaskWithHead) and task.is_plain(start.config):
        patterns += ("^transform/",) * start.config.head_transform  # the language-model head shares it
    if settings.freeze_layers is None and not settings.word_vectors:
        return patterns
    lowest = [] if settings.freeze_layers is None else lowest_modules(start, settings.freeze_layers, "freeze_layers")
    return (*patterns, f"^(tokens|backbone/({'|'.join(lowest)}))/" if lowest else "^tokens/")


def lowest_modules(model: Model, layers: int, name: str) -> list[str]:
    """The backbone's modules up to and including that many layers."""
    config = model.config
    require(config.backbone is None or not layers, f"{name} counts a Transformer's layers; give 0, or leave it out.")
    require(layers <= config.layers, f"{name} is {layers}, but the model has {config.layers} layers.")
    return ["positions", "segments", "embedding_norm", *(f"layer_{layer}" for layer in range(layers))]


def _described(chosen: Hyperparameters, steps: int) -> Json:
    """The order of patterns counts, and a dictionary's would not be compared."""
    found = {name: list(each.items()) if isinstance(each, Mapping) else each for name, each in vars(chosen).items()}
    if not isinstance(chosen.optimizer, str):
        found["optimizer"] = {"code": "your own", "has_own_rate": not chosen.follows_schedule}
    if callable(chosen.schedule):
        schedule = chosen.make_schedule(steps)
        samples = {str(step): float(f"{schedule(step):.5g}") for step in sorted({*sampled_steps(steps), steps - 1})}
        found["schedule"] = {"code": "your own", "samples": samples}
    return describe(found)


def _described_hook(hook: Hook) -> Json:
    """A list or a dictionary that is not a field of a dataclass is taken for something that the hook fills."""
    if dataclasses.is_dataclass(hook):
        held = {each.name: getattr(hook, each.name) for each in dataclasses.fields(hook) if each.init and each.repr}
    else:
        held = {name: each for name, each in getattr(hook, "__dict__", {}).items() if is_plain(each)}
    declared = describe(hook).get("fingerprint")
    return {"name": name_of(type(hook)), "source_hash": source_hash(hook), "fields": declared or digest(held)}


def _program(start: Model, chosen: Hyperparameters, data: Dataset) -> tuple[str | None, Json]:
    """A user's JAX code is its program: that covers every global, file and import that it reads, and no docstring."""
    if is_built_in(start.config, start.task, chosen.optimizer):
        return None, {}
    network, example = start.network(Execution(query_chunk=0)), data.part(0, np.arange(1))
    batch = {name: jax.ShapeDtypeStruct((2, *array.shape[1:]), array.dtype) for name, array in example.items()}

    def first_step(seed: Any, step: Any, lr: Any, batch: Any) -> Any:
        assert start.task is not None
        params = network.initial_params(seed, start.task.loss, batch)
        noise = Randomness.for_step(seed, step, jnp.arange(2))
        loss, gradients = jax.value_and_grad(network.loss, has_aux=True)(params, start.task, batch, noise)
        if isinstance(chosen.optimizer, str):
            return loss, gradients
        optimizer = chosen.make_optimizer(Execution()).build(lr, 0.0)
        return loss, optimizer.update(gradients, optimizer.init(params), params)

    text = jax.jit(first_step).lower(np.uint32(0), np.uint32(0), np.float32(0), batch).as_text()
    text += digest([checksums(auxiliary_params(start, frozen)) for frozen in (True, False)])  # such as a teacher's
    lowered_with: Json = {name: versions()[name] for name in ("jax", "flax", "optax")}
    shapes = {name: array.shape for name, array in batch.items()}
    return hashlib.sha256(text.encode()).hexdigest()[:16], lowered_with | {
        "on": digest([jax.default_backend(), shapes])
    }
