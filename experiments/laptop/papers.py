"""What the laptop studies take from the papers' scripts, which are one folder up."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parent.parent))

import cove_translation
from command import Arguments, parser, write

import gptbert as gb

__all__ = ["Arguments", "cove_translation", "tabulate"]

Experiment = Callable[[Arguments], gb.Table]


def tabulate(experiment: Experiment | dict[str, tuple[Experiment, Any]], seeds: int = 3, plot: Any = False) -> None:
    """A dictionary has several, each with its `plot`, and the command line names one."""
    options = parser(seeds)
    if isinstance(experiment, dict):
        options.add_argument("name", choices=experiment)
    given = options.parse_args()
    chosen, plot = experiment[given.name] if isinstance(experiment, dict) else (experiment, plot)
    arguments = Arguments(given.data, f"{given.out}/laptop", seeds=given.seeds)
    write(lambda: chosen(arguments), f"{arguments.out}/results/{getattr(given, 'name', Path(sys.argv[0]).stem)}", plot)
