"""The command line of the papers' scripts, and the files that hold a table.

    python experiments/NAME.py paper|released [--data DATA] [--out runs/experiments]

`released` follows the paper as `paper` does, but starts from released weights and pretrains nothing.
DATA, by default GPTBERT_DATA, holds the public data sets that docs/results.md describes. At `paper`, gs:// will do.
Run a command again and it goes on, cell by cell. Experiments with one --out share their pretraining runs.
"""

import argparse
import dataclasses
import os
import platform
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from etils import epath

import gptbert as gb

PRECISION: dict[str, Any] = {"precision": {"choices": ["float32", "bfloat16"], "help": "Of fine-tuning."}}


@dataclasses.dataclass(frozen=True)
class Arguments:
    data: str
    out: str
    models: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # an axis at `released`, and none at `paper`
    tasks: Sequence[str] = ()
    seeds: int = 1
    flags: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # those of the script's own that were given

    def has(self, pattern: str) -> bool:
        """A path or a glob within DATA."""
        return any(epath.Path(self.data).glob(pattern))

    def require(self, *patterns: str) -> None:
        """Called before any training, so that a missing file does not show up a day in."""
        if missing := [pattern for pattern in dict.fromkeys(patterns) if not self.has(pattern)]:
            sys.exit(f"{self.data} lacks {', '.join(missing)}. Give another --data, or choose other --tasks.")

    def sweep(self, name: str, trial: Callable[..., Any], **grid: Any) -> gb.Table:
        return gb.sweep(trial, grid, seeds=self.seeds, out=f"{self.out}/{name}", keep_checkpoints=False)


def published(columns: Sequence[str], rows: Mapping[str, Sequence[float]]) -> dict[str, dict[str, float]]:
    """From a paper's percentages to fractions."""
    return {
        f"{name}, published": {column: round(value / 100, 5) for column, value in zip(columns, values, strict=True)}
        for name, values in rows.items()
    }


def parser(seeds: int | None = None) -> argparse.ArgumentParser:
    about = sys.modules["__main__"].__doc__
    found = argparse.ArgumentParser(description=about, formatter_class=argparse.RawDescriptionHelpFormatter)
    found.add_argument("--data", type=lambda path: path.rstrip("/"), default=os.environ.get("GPTBERT_DATA", "data"))
    found.add_argument("--out", type=lambda path: path.rstrip("/"), default="runs/experiments")
    if seeds:
        found.add_argument("--seeds", type=int, default=seeds, help=f"How many seeds. [{seeds}]")
    return found


def tabulate(
    experiment: Callable[[Arguments], gb.Table],
    tasks: Collection[str] = (),
    other_tasks: Collection[str] = (),
    released: Collection[str] = (),
    pretrains: bool = True,
    seeds: int | None = 3,
    flags: Mapping[str, dict[str, Any]] = PRECISION,
    plot: bool | dict[str, Any] = False,
) -> None:
    """`tasks` and `released` are the defaults of --tasks and --model."""
    options = parser(seeds)
    options.add_argument("scale", choices=["paper"] * pretrains + ["released"] * bool(released))
    if released:
        options.add_argument("--model", nargs="+", help="With released: hub names or folders, a row for each.")
    if tasks:
        options.add_argument("--tasks", nargs="+", help="Only these of the table's tasks.")
    for name, option in flags.items():
        options.add_argument(f"--{name}", **option)
    given = {name: value for name, value in vars(options.parse_args()).items() if value is not None}
    if "model" in given and given["scale"] == "paper":
        options.error("paper chooses its own models; --model goes with released")
    arguments = Arguments(
        given["data"],
        f"{given['out']}/{given['scale']}",
        {"model": given.get("model", released)} if given["scale"] == "released" else {},
        _chosen(given.get("tasks", tasks), [*tasks, *other_tasks]),
        given.get("seeds", 1),
        {name: given[name] for name in flags if name in given},
    )
    write(lambda: experiment(arguments), f"{arguments.out}/results/{Path(sys.argv[0]).stem}", plot)


def _chosen(names: Collection[str], known: Sequence[str]) -> list[str]:
    """In any letter case, and with or without hyphens."""

    def plain(name: str) -> str:
        return re.sub(r"\W", "", name).lower()

    spelt = {plain(name): name for name in known}
    if unknown := [name for name in names if plain(name) not in spelt]:
        sys.exit(f"This table has no task {unknown[0]}; choose from {shlex.join(spelt.values())}.")
    return list(dict.fromkeys(spelt[plain(name)] for name in names))


def write(make_table: Callable[[], gb.Table], stem: str, plot: bool | dict[str, Any] = False) -> None:
    """With the command, the commit and the processor. `plot` is True, or the arguments of `Table.plot`."""
    origin, began = _origin(), time.monotonic()
    try:
        table = make_table()
    except gb.UsageError as error:
        sys.exit(str(error))
    minutes = (time.monotonic() - began) / 60
    table = table.noting(origin, f"Processor: {_processor()}. The last call took {minutes:.0f} minutes.")
    print(table)
    for ending in ["md", "tex", "csv", *["svg"] * (plot is True)]:
        table.save(f"{stem}.{ending}")
    if isinstance(plot, dict):
        table.plot(f"{stem}.svg", **plot)
    if any(cell.state != "done" for cell in table.cells):
        sys.exit("Some cells have no result.")


def _origin() -> str:
    """The command without its folders, which say nothing to a reader."""
    root = Path(__file__).resolve().parent.parent
    git = subprocess.run("git describe --always --dirty --exclude='*'", shell=True, cwd=root, capture_output=True)
    words = re.sub(r" --(data|out)[ =]('[^']*'|\S+)", "", f" {shlex.join(sys.argv[1:])}").rstrip()
    script = os.path.relpath(Path(sys.argv[0]).resolve(), root)
    return (
        f"Command: python {script}{words}. gptbert {gb.__version__}, commit {git.stdout.decode().strip() or 'unknown'}."
    )


def _processor() -> str:
    """A virtual machine's name for it can be vague, so Linux's family and model numbers come with it."""
    if jax.default_backend() != "cpu":
        return f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    listed = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    found = re.search(r"cpu family\s*: (\d+)\nmodel\s*: (\d+)\nmodel name\s*: (.*)", listed)
    name = f"{found[3]} (family {found[1]}, model {found[2]})" if found else platform.machine()
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return f"{cores} core{'s' * (cores != 1)} of {name}"


def pretrain_or_plan(phases: Callable[[Arguments], list[gb.Pretrain]], target: str) -> None:
    options = parser()
    options.add_argument("scale", choices=["paper"])
    options.add_argument("--plan", action="store_true", help=f"Estimate the memory and the time on a {target}.")
    given = options.parse_args()
    runs = phases(Arguments(given.data, f"{given.out}/paper"))
    if not given.plan:
        for run in runs:
            print(gb.pretrain(run).metrics)
        return
    gb.connect(platform="cpu", hosts=1)
    plans = []
    for before, run in zip([runs[0], *runs], runs, strict=False):
        if not run.branch_from:
            first = run
        else:  # its trunk is yet to be trained
            own: Any = {"seq_len": run.seq_len, "batch_size": run.batch_size, "steps": run.steps - before.steps}
            run = dataclasses.replace(first, arch=run.arch or first.arch, ramp_steps=0, ramp_from=None, **own)
        plans.append(gb.plan(run, target))
    print(*plans, sep="\n")
    sys.exit(not all(plan.fits for plan in plans))
