"""The command that checks a machine."""

import argparse
import typing
from typing import Any

from gptbert.cli.flags import Action, Flags, add_flags
from gptbert.nn.config import Precision
from gptbert.selftest import checks
from gptbert.train.settings import Training


def check(parser: argparse.ArgumentParser) -> Action:
    parser.add_argument("--out", help="Also test writing to this folder or gs:// bucket. The test removes its files.")
    parser.add_argument(
        "--speed",
        action=argparse.BooleanOptionalAction,
        help="Measure the training speed of GPT-2 124M and BERT-base. [on for TPUs and GPUs]",
    )
    parser.add_argument(
        "--precision",
        choices=typing.get_args(Precision),
        help="The precision to check. [bfloat16, but float32 on old GPUs]",
    )
    add_flags(parser, "the configuration to check", Training, only=["kernel", "mesh"])

    def act(flags: Flags) -> tuple[dict[str, Any], str]:
        found = checks.check(**flags)
        return found.summary(), str(found)

    return act
