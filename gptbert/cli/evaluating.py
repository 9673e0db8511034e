"""The commands that evaluate a model and make predictions with a fine-tuned one."""

import argparse
from collections.abc import Iterable, Iterator
from typing import Any

from gptbert import glue
from gptbert.builtin import TASKS
from gptbert.cli.flags import Action, Flags, add_flags, add_task_flags, spelt, take
from gptbert.cli.inputs import add_inputs, take_inputs, take_model
from gptbert.cli.opening import chosen_changes, chosen_step, own_code, with_opened_model
from gptbert.cli.printing import prediction_line, score_lines
from gptbert.cli.streaming import chunks, with_neighbours, write_records
from gptbert.console import note, quiet
from gptbert.data.datasets.examples import Example
from gptbert.data.io.source import Source
from gptbert.data.io.table_settings import TABLE_FIELDS
from gptbert.errors import require
from gptbert.evaluation import evaluating
from gptbert.evaluation.settings import Evaluate
from gptbert.inference.predicting import Encoded, Predictor, task_of
from gptbert.model import Model
from gptbert.store.files import output_file
from gptbert.tasks.supervised.tag import Tag


def _take_task(flags: Flags) -> Any:
    name = flags.pop("task")
    return name and evaluating.named(name, **take(flags, evaluating.NAMED[name]))


def evaluate(parser: argparse.ArgumentParser) -> Action:
    add_flags(parser, "the evaluation (in Python, gptbert.Evaluate)", Evaluate)
    add_task_flags(parser, evaluating.NAMED, None, only=True)
    parser.add_argument(
        "--curve",
        metavar="FILE",
        help="Evaluate every checkpoint that the run has kept, and save a plot (.svg, .png, .pdf) or a table "
        "(.md, .tex, .csv). In Python: gptbert.evaluate_checkpoints.",
    )

    def act(flags: Flags) -> tuple[dict[str, Any], str]:
        task, settings = _take_task(flags), take(flags, Evaluate)
        if "curve" in flags:
            return _curve(Evaluate(task=task, **settings), flags["curve"])
        result = evaluating.evaluate(Evaluate(task=task, **with_opened_model(settings, settings.get("mesh"))))
        return result.summary(), "\n".join(score_lines(result))

    return act


def _curve(settings: Evaluate, path: str) -> tuple[dict[str, Any], str]:
    from gptbert.study.curves import evaluate_checkpoints

    require(chosen_step() is None, "--curve evaluates every checkpoint, and --step only one; give one of them.")
    changed = ", ".join(map(spelt, chosen_changes()))
    require(not changed, f"{changed}: --curve evaluates the checkpoints as they were trained; leave it out.")
    plots = [".svg", ".png", ".pdf"]
    file = output_file(path, [*plots, ".md", ".tex", ".csv"], settings.data)
    table = evaluate_checkpoints(settings, **own_code())
    overall = [name for name in table.cells[0].metrics if "/" not in name]  # without the score of each phenomenon
    table.plot(file, "step", overall[0]) if file.suffix.lower() in plots else table.save(file)
    scores = {cell.arm["step"]: cell.metrics for cell in table.cells}
    return {"checkpoints": scores, "out": str(file)}, f"{table.show(*overall)}\nThe curve is in {file}."


def predict(parser: argparse.ArgumentParser) -> Action:
    add_inputs(
        parser,
        "The input texts. Use tabs to separate a text pair, a question and its passage, or a context and its choices.",
        True,
    )
    parser.add_argument(
        "--out", help="Write the predictions to this .jsonl file. With --glue, add them to this .zip file."
    )
    parser.add_argument("--glue", metavar="TASK", help="Write --out as a GLUE submission for this task, such as SST-2.")
    add_task_flags(parser, TASKS, None, only=True)
    as_json = "--json" in parser.get_default("arguments")

    def act(flags: Flags) -> tuple[dict[str, Any], str]:
        task = _take_task(flags)
        if "glue" in flags:
            found = _submit(flags, task)
            return {"predictions": found}, f"{len(found):,} predictions are in {flags['out']}."
        out = output_file(flags["out"], [".jsonl"], flags.get("data")) if "out" in flags else None
        given, model = take_inputs(flags), take_model(flags)
        model = evaluating.with_task(model, task) if task else model
        parts, found = _predicted(model, _examples(model, given), flags.get("batch_size")), []

        def gathered(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
            found.extend(record["prediction"] for record in records if as_json)
            return records

        if out:
            count = write_records(out, map(gathered, parts))
            return {"predictions": found}, f"{count:,} predictions are in {flags['out']}."
        found = [record["prediction"] for records in parts for record in records]
        # A line for each input, even if an answer has line breaks.
        return {"predictions": found}, "\n".join("\\n".join(prediction_line(each).splitlines()) for each in found)

    return act


def _submit(flags: Flags, task: Any) -> list[Any]:
    unused = flags.keys() & {"limit", "batch_size", "sheet"}
    require(
        not unused and not task, f"{', '.join(map(spelt, unused or ['task']))}: no effect with --glue; leave it out."
    )
    require("data" in flags and "out" in flags and not flags["texts"], "--glue needs --data and --out, and no texts.")
    table = {name: flags[name] for name in ("text", *TABLE_FIELDS) if name in flags}
    return glue.submit(
        flags["out"], flags["glue"], take_model(flags), flags["data"], flags.get("encoding", "utf-8"), **table
    )


def _examples(model: Model, given: list[str] | Source) -> Iterable[Example]:
    task = task_of(model)
    if isinstance(given, Source):
        return task.read(given.defaulting_to(model.columns))
    inputs = (
        given if isinstance(task, Tag) else [text.split("\t") for text in given]
    )  # in text to tag, a tab is a space
    return [task.example(each, f"Input {number}") for number, each in enumerate(inputs, 1)]


def _predicted(model: Model, examples: Iterable[Example], batch_size: int | None) -> Iterator[list[dict[str, Any]]]:
    """Each prediction with its input, one chunk at a time."""
    task, predictor, count, cut = task_of(model), Predictor(model, batch_size), 0, 0
    seq_len = model.seq_len or model.config.context
    # A sequence is filled with at most that many neighbouring sentences, which may lie in other chunks.
    neighbours = seq_len if isinstance(task, Tag) and task.document_context else 0
    for chunk, own in with_neighbours(chunks(examples), neighbours):
        with quiet():  # truncated inputs are counted once, at the end
            encoded = Encoded.of(model, chunk, "inputs")
        cut += len({row.example for row in encoded.rows if row.truncated and own.start <= row.example < own.stop})
        count += own.stop - own.start
        yield encoded.records(encoded.predict(predictor))[own]
    if cut:
        note(f"{cut:,} of {count:,} inputs are cut to {seq_len} tokens.")
