"""Every row of the speed table beside its peer, on the device that is present.

GPTBERT_DATA=DATA python -m benchmarks [ROW ...] [--eager] [--json FILE] [--models FOLDER]

With --made-up-text the training rows need no data and no network.
"""

import argparse
import importlib.metadata
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import commands, generating, pipeline, prompting, training
from benchmarks.sides import Disagreement, Inputs, Row, compare, in_new_process, machine

CPU_ROWS: dict[str, Row] = {
    "gpt2": training.row("gpt", 2, 512, dropout=0, attention_dropout=0, target=1.0),
    "bert": training.row("bert", 8, 128, dropout=0.1, attention_dropout=0.1, target=1.3),
    "mrpc": commands.mrpc_row("random", seed=1, target=1.5),
    "mrpc-grouped": commands.mrpc_row("grouped", seed=2, target=None),
    "generate-1": generating.row(1, 32, target=1.2),
    "generate-16": generating.row(16, 32, target=1.5),
    "piqa": prompting.PIQA,
    "shakespeare": commands.SHAKESPEARE,
    "prepare": pipeline.PREPARING,
    **{f"mask-{unit}": pipeline.masking_row(unit) for unit in ("token", "word", "ngram", "span")},
}
GPU_ROWS: dict[str, Row] = {
    "gpt2": training.row("gpt", 32, 1024, dropout=0, attention_dropout=0, target=1.15, gpu=True),
    "bert-128": training.row("bert", 256, 128, dropout=0.1, attention_dropout=0, target=1.5, gpu=True),
    "bert-512": training.row("bert", 64, 512, dropout=0.1, attention_dropout=0, target=1.5, gpu=True),
    "bert-dropout": training.row("bert", 256, 128, dropout=0.1, attention_dropout=0.1, target=None, gpu=True),
    "generate-1": generating.row(1, 128, target=3),
    "generate-64": generating.row(64, 128, target=3),
}


def line(name: str, row: Row, found: dict[str, dict[str, Any]], peak_flops: float) -> str:
    def cell(side: dict[str, Any] | None) -> str:
        if side is None:
            return "not run"
        if row.unit == "s":
            return f"{side['seconds']:.0f} s; {side['gib']:.1f} GiB"
        used = f"; {side['speed'] * side['flops'] / peak_flops:.0%}" if "flops" in side else ""
        return f"{side['speed']:,.{int(side['speed'] < 100)}f}{used}; {side['start']:.0f} s; {side['gib']:.1f} GiB"

    ratio = found["ours"]["speed"] / max(side["speed"] for form, side in found.items() if form != "ours")
    verdict = "" if row.target is None else f"{row.target:g}" + ", missed" * (ratio < row.target)
    cells = [cell(found.get(side)) for side in ("ours", "eager", "compiled")]
    return f"| `{name}` | {row.work} | {' | '.join(cells)} | **{ratio:.2f}** | {verdict} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks")
    parser.add_argument("rows", nargs="*", help="By default all of this device's.")
    parser.add_argument("--eager", action="store_true", help="On a CPU, leave out the peer under torch.compile.")
    parser.add_argument("--json", type=Path, help="A file to add every turn's figures to.")
    parser.add_argument("--models", default="", help="A folder that holds the models under their hub names.")
    parser.add_argument("--made-up-text", action="store_true", help="For the training rows, in place of the data.")
    parser.add_argument("--layers", type=int, default=12, help="Of the models that are trained; fewer, to rehearse.")
    flags = parser.parse_args()
    if "GPTBERT_DATA" not in os.environ and not flags.made_up_text:
        parser.error("set GPTBERT_DATA to the folder of data sets that docs/results.md describes")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the sides share one GPU
    here = in_new_process(machine)
    rows = GPU_ROWS if here["gpu"] else CPU_ROWS
    if not set(flags.rows) <= rows.keys():
        parser.error(f"the rows on this device are {', '.join(rows)}")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "torch", "transformers"))
    print(f"{here['device']}, where a large product runs at {here['flops'] / 1e9:,.0f} GFLOP/s; {versions}")
    if flags.layers != 12:
        print(f"A rehearsal: the trained models have {flags.layers} layer(s), and not 12.")
    print("Cells: tokens a second; utilisation; compiling and warming up; peak memory.\n")
    print("| Row | Work | gptbert | Peer, eager | Peer, compiled | Ratio | Target |\n" + "|---" * 7 + "|", flush=True)
    done = 0
    for name in flags.rows or rows:
        scratch, sides = Path(tempfile.mkdtemp()), rows[name].sides
        data = scratch if flags.made_up_text else Path(os.environ["GPTBERT_DATA"])
        if flags.eager and "eager" in sides:
            sides.pop("compiled", None)
        try:
            found = compare(rows[name], Inputs(data, flags.models, scratch, here["gpu"], flags.layers))
        except (Disagreement, EOFError) as error:  # the second, if a side has died
            print(f"| `{name}` | failed: {error!r:.300} |", flush=True)
            continue
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        print(line(name, rows[name], found, here["flops"]), flush=True)
        done += 1
        if flags.json:
            with flags.json.open("a") as file:
                print(json.dumps({"row": name, **here, "versions": versions, "sides": found}), file=file)
    sys.exit(done < len(flags.rows or rows))


if __name__ == "__main__":
    main()
