"""The command that plots runs and sweeps."""

import argparse
from typing import Any

from gptbert.cli.flags import Action, Flags
from gptbert.study import reporting


def report(parser: argparse.ArgumentParser) -> Action:
    parser.add_argument(
        "folders", nargs="+", metavar="FOLDER", help="The folders of runs or sweeps, or folders that contain them."
    )
    parser.add_argument("--out", default="report.html", help="The HTML file to write. [report.html]")

    def act(flags: Flags) -> tuple[dict[str, Any], str]:
        page = reporting.report(**flags)
        return {"out": str(page)}, f"The report is in {page}."

    return act
