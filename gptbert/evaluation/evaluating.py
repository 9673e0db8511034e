"""`evaluate`, for fine-tuned tasks and benchmarks."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

from gptbert.builtin import OBJECTIVES, TASKS
from gptbert.data.io.source import Columns, Source, refuse_unused_table_options
from gptbert.data.io.table_settings import table_options
from gptbert.data.io.tfds import held_out_source
from gptbert.devices import hosts
from gptbert.devices.connecting import connect
from gptbert.errors import UsageError, require
from gptbert.evaluation.keeping import kept_or_scored
from gptbert.evaluation.objectives import score_objective
from gptbert.evaluation.settings import Evaluate, Evaluation, refuse_unused
from gptbert.inference.caching import require_causal
from gptbert.inference.predicting import Encoded, Predictor, task_of
from gptbert.inference.runner import Runner
from gptbert.metrics.overlap import with_overlap
from gptbert.model import Model, as_model
from gptbert.prompting import BENCHMARKS
from gptbert.prompting.engine import Benchmark, BenchmarkRun, Engine, ScoredItems
from gptbert.recipes.dev_sets import counted_overlap
from gptbert.recipes.trained_on import kept_hashes
from gptbert.runs.cell import running_cell
from gptbert.store.code import forget_traces
from gptbert.store.files import output_file, write_json_lines
from gptbert.tasks.base import Objective, Supervised, changed_fields
from gptbert.tasks.parts import evaluation_length, require_task_layers
from gptbert.tasks.supervised.labels import refuse_indices

NAMED: dict[str, type] = TASKS | OBJECTIVES | BENCHMARKS


def named(name: str, **fields: Any) -> Any:
    require(name in NAMED, f"No task is named {name!r}; choose from {', '.join(NAMED)}.")
    # Pairs need several documents, and any text should do.
    return NAMED[name](**({"sentence_task": "none"} if name == "masked" else {}) | fields)


def evaluate(settings: Evaluate) -> Evaluation:
    """Evaluates a model on a data set or a benchmark."""
    connect()
    with hosts.together():
        return _evaluate(settings)


def _evaluate(settings: Evaluate) -> Evaluation:
    task = named(settings.task) if isinstance(settings.task, str) else settings.task
    out = None if settings.out is None else output_file(settings.out, [".jsonl"], settings.data, settings.train)
    refuse_unused_table_options(settings, [settings.data, settings.train])
    model = as_model(settings.model, settings.mesh, settings.precision)
    require(
        (settings.seq_len or 1) <= model.config.context,
        f"seq_len {settings.seq_len} is longer than the model's context of {model.config.context}; shorten it.",
    )
    score = functools.partial(_score, settings, model, task, out)
    if not (cell := running_cell()):
        return score()
    sources = [_source(settings, settings.data, getattr(task, "split", "validation"), settings.limit)]
    sources += [] if settings.train is None else [_source(settings, settings.train, "train", None)]
    return kept_or_scored(cell, settings, model, sources, score)


def _score(settings: Evaluate, model: Model, task: Any, out: Path | None) -> Evaluation:
    forget_traces(model.config, model.task, task)
    if isinstance(task, Benchmark):
        outcome = _run_benchmark(settings, model, task)
    elif isinstance(task, Objective):
        outcome = score_objective(settings, model, task)
    else:
        outcome = _score_task(settings, with_task(model, task))
    if out:
        hosts.by_leader(write_json_lines, out, outcome.records)
    protocol = outcome.scores.protocol + "; computed in bfloat16" * (model.execution.dtype != "float32")
    return Evaluation(**vars(outcome.scores) | {"protocol": protocol}, count=outcome.count, records=outcome.records)


def _source(settings: Evaluate, data: Any, split: str, limit: int | None) -> Source:
    source = Source.of(
        data, settings.text, settings.encoding, label=settings.label, limit=limit, **table_options(settings)
    )
    return dataclasses.replace(source, locations=tuple(held_out_source(each, split) for each in source.locations))


def _run_benchmark(settings: Evaluate, model: Model, benchmark: Benchmark) -> ScoredItems:
    require(settings.shots or not settings.shared_shots, "shared_shots needs shots; give some.")
    if benchmark.needs_causal_attention:
        require_causal(model, "Prompted evaluation")
    source = _source(settings, settings.data, benchmark.split, settings.limit)
    trial = BenchmarkRun(
        engine=Engine(Runner(model, settings.batch_size), settings.seq_len or evaluation_length(model)),
        source=source,
        train=None if settings.train is None else _source(settings, settings.train, "train", None).without([source]),
        shots=settings.shots,
        shared_shots=settings.shared_shots,
        seed=settings.seed,
    )
    outcome = benchmark.run(trial)
    protocol = f"{outcome.count:,} item(s) of {trial.source.name}; {outcome.scores.protocol}"
    return dataclasses.replace(outcome, scores=dataclasses.replace(outcome.scores, protocol=protocol))


def _score_task(settings: Evaluate, model: Model) -> ScoredItems:
    refuse_unused(
        settings,
        "shots",
        "shared_shots",
        "train",
        "seed",
        because="on a fine-tuned task (to prompt, use the task prompt)",
    )
    model, task = dataclasses.replace(model, seq_len=settings.seq_len or model.seq_len), task_of(model)
    source = _source(settings, settings.data, "validation", settings.limit)
    examples = task.read(source.defaulting_to(model.columns))
    if model.columns.unordered:
        refuse_indices(task, examples)
    encoded = Encoded.of(model, examples, "examples")
    overlap = counted_overlap(source.name, encoded, {"training": kept_hashes(model._run)} if model._run else {})
    predictions = encoded.predict(Predictor(model, settings.batch_size))
    scores = with_overlap(encoded.score(task, predictions, source.name), overlap)
    return ScoredItems(scores, len(predictions), encoded.records(predictions))


def with_task(model: Model, given: Any) -> Model:
    """The model with its own task, changed wherever `given` departs from the defaults."""
    if given is None:
        require_task_layers(model)
        require(
            model.task, f"This model was not fine-tuned, so name a task: one of {', '.join(OBJECTIVES | BENCHMARKS)}."
        )
        return model
    require(isinstance(given, Supervised), f"task is {given!r:.60}; give a task, an objective, a benchmark or a name.")
    names = {cls: name for name, cls in TASKS.items()}
    if type(given) is not type(model.task):
        if given.head(model.config) is None:
            return dataclasses.replace(model, task=given.fitted([], model.config), seq_len=None, columns=Columns())
        own = f"was fine-tuned for {names.get(type(model.task), type(model.task).__name__)} and " * bool(model.task)
        raise UsageError(
            f"This model {own}has no head for {names.get(type(given), type(given).__name__)}; fine-tune it first."
        )
    changes = changed_fields(model.task, given)
    fixed = changes.keys() - set(task_of(model).adjustable)
    require(not fixed, f"{', '.join(sorted(fixed))}: set when the model was fine-tuned; leave it out.")
    return dataclasses.replace(model, task=task_of(model).adjusted(changes, trains_on=False))
