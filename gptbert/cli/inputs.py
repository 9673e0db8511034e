"""The model and the texts that a command is given."""

import argparse
from typing import Any

from gptbert.cli.flags import Flags, add_flags, spelt
from gptbert.cli.opening import open_model
from gptbert.data.io.source import Source, refuse_unused_table_options
from gptbert.data.io.table_settings import TABLE_FIELDS, TableSettings
from gptbert.errors import require
from gptbert.evaluation.settings import Evaluate
from gptbert.model import Model

MODEL_HELP = "A run's folder, a model's folder, or a name on the Hugging Face Hub."
_COMPUTING = ("mesh", "precision")
_READING = ("text", "encoding", "limit", *TABLE_FIELDS)


def add_inputs(parser: argparse.ArgumentParser, help: str, files: bool = False) -> None:
    parser.add_argument("texts", nargs="*", default=[], help=help)
    parser.add_argument("--model", required=True, help=MODEL_HELP)
    parser.add_argument(
        "--batch-size",
        type=int,
        metavar="N",
        help="The batch size. It changes the speed and the memory use, but not the results.",
    )
    add_flags(parser, "devices and precision", Evaluate, only=_COMPUTING)
    if files:
        parser.add_argument("--data", help="Read the texts from a file, a folder, a glob pattern or tfds:NAME:SPLIT.")
        parser.add_argument(
            "--text", nargs="+", metavar="COLUMN", help="The text column of --data, or the two columns of a text pair."
        )
        parser.add_argument("--encoding", help="The text encoding of --data. [utf-8]")
        parser.add_argument("--limit", type=int, metavar="N", help="Use only the first N examples of --data.")
        add_flags(parser, "", TableSettings)


def take_model(flags: Flags) -> Model:
    return open_model(flags.pop("model"), **{name: flags.pop(name) for name in _COMPUTING if name in flags})


def take_inputs(flags: Flags) -> list[str] | Source:
    """The texts on the command line, or the source that --data names, which is streamed."""
    texts, data = flags.pop("texts"), flags.pop("data", None)
    reading: dict[str, Any] = {name: flags.pop(name) for name in _READING if name in flags}
    if data is None:
        require(texts, "Give one or more texts, each in quotation marks.")
        require(not reading, f"{', '.join(map(spelt, reading))}: no effect without --data; leave it out.")
        return texts
    require(not texts, "Give texts or --data, not both.")
    require(reading.get("limit", 1) > 0, "--limit must be at least 1.")
    source = Source.of(data, labelled=False, streamed=True, **reading)
    refuse_unused_table_options(source, [data])
    return source
