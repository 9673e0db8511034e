"""The commands that score a model and apply a fine-tuned one."""

import argparse
from typing import Any

from gptbert import glue
from gptbert.builtin import TASKS
from gptbert.cli.flags import Action, Flags, add_flags, add_task_flags, spelt, take
from gptbert.cli.inputs import add_inputs, take_inputs, take_model
from gptbert.cli.printing import prediction_line, score_lines
from gptbert.data.io.source import Source
from gptbert.devices import hosts
from gptbert.errors import require
from gptbert.evaluation import evaluating
from gptbert.evaluation.settings import Evaluate
from gptbert.inference.predicting import Encoded, Predictor, read_as_trained, task_of
from gptbert.store.files import output_file, write_json_lines
from gptbert.tasks.supervised.tag import Tag


def _take_task(flags: Flags) -> Any:
    name = flags.pop("task")
    return name and evaluating.named(name, **take(flags, evaluating.NAMED[name]))


def evaluate(parser: argparse.ArgumentParser) -> Action:
    add_flags(parser, "the evaluation", Evaluate)
    add_task_flags(parser, evaluating.NAMED, None, only=True)

    def act(flags: Flags) -> tuple[dict[str, Any], str]:
        result = evaluating.evaluate(Evaluate(task=_take_task(flags), **take(flags, Evaluate)))
        return result.summary(), "\n".join(score_lines(result))

    return act


def predict(parser: argparse.ArgumentParser) -> Action:
    add_inputs(parser, "Texts. Tabs divide a pair, a question from its passage, or a context and its candidates.", True)
    parser.add_argument("--out", help="A .jsonl file for the predictions; with --glue, a .zip to add them to.")
    parser.add_argument("--glue", metavar="TASK", help="Write --out as GLUE's submission for this task, such as SST-2.")
    add_task_flags(parser, TASKS, None, only=True)

    def act(flags: Flags) -> tuple[dict[str, Any], str]:
        task = _take_task(flags)
        if "glue" in flags:
            unused = flags.keys() & {"text", "limit", "batch_size"}
            require(
                not unused and not task,
                f"{', '.join(map(spelt, unused or ['task']))}: no effect with --glue; leave it out.",
            )
            require(
                "data" in flags and "out" in flags and not flags["texts"],
                "--glue needs --data and --out, and no texts.",
            )
            found = glue.submit(
                flags["out"], flags["glue"], take_model(flags), flags["data"], flags.get("encoding", "utf-8")
            )
        else:
            out = output_file(flags["out"], [".jsonl"], flags.get("data")) if "out" in flags else None
            given, model = take_inputs(flags), take_model(flags)
            model = evaluating.with_task(model, task) if task else model
            own = task_of(model)
            if isinstance(given, Source):
                examples = read_as_trained(model, given)
            else:  # in raw text to tag, a tab is only a space
                inputs = given if isinstance(own, Tag) else [text.split("\t") for text in given]
                examples = [own.example(each, f"Input {number}") for number, each in enumerate(inputs, 1)]
            encoded = Encoded.of(model, examples, "inputs")
            found = encoded.predict(Predictor(model, flags.get("batch_size")))
            if out:
                hosts.by_leader(write_json_lines, out, encoded.records(found))
        shown = (
            f"{len(found):,} predictions are in {flags['out']}."
            if "out" in flags
            else "\n".join(map(prediction_line, found))
        )
        return {"predictions": found}, shown

    return act
