"""The command that draws runs and sweeps."""

import argparse
from typing import Any

from gptbert.cli.flags import Action, Flags
from gptbert.study import reporting


def report(parser: argparse.ArgumentParser) -> Action:
    parser.add_argument("folders", nargs="+", metavar="FOLDER", help="Runs, sweeps, or folders that hold them.")
    parser.add_argument("--out", default="report.html", help="The page to write. [report.html]")

    def act(flags: Flags) -> tuple[dict[str, Any], str]:
        page = reporting.report(**flags)
        return {"out": str(page)}, f"The report is in {page}."

    return act
