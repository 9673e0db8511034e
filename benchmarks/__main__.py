"""Every row of the speed table beside its peer, on the device that is present.

GPTBERT_DATA=DATA python -m benchmarks [ROW ...] [--eager] [--precision NAME] [--json FILE] [--models FOLDER]

With --made-up-text the training rows need no data and no network.
"""

import argparse
import importlib.metadata
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import commands, embedding, generating, pipeline, training
from benchmarks.models import GPT2, SMOLLM
from benchmarks.sides import Disagreement, Inputs, Row, compare, in_new_process, machine

CPU_ROWS: dict[str, Row] = {
    "gpt2": training.row("gpt", 2, 512, target=1.1),
    "bert": training.row("bert", 8, 128, target=1.5, dropout=0.1, attention_dropout=0.1),
    "modernbert": training.row("modernbert", 1, 1024, target=1.3),
    "smollm": training.row("smollm", 2, 512, target=None),
    "embed-4096": embedding.long_row(4096, target=1.2),
    "embed-8192": embedding.long_row(8192, target=None),
    "stsb": commands.FINETUNING,
    "sweep": commands.SWEEP,
    "embed": embedding.EMBEDDING,
    "generate-1": generating.row(SMOLLM, 1, 32, target=1.2),
    "generate-16": generating.row(SMOLLM, 16, 32, target=1.2),
    "prepare": pipeline.PREPARING,
    "prepare-files": pipeline.PREPARING_FILES,
    **{f"mask-{unit}": pipeline.masking_row(unit) for unit in ("token", "word", "ngram", "span")},
    **{f"shards-{count}": pipeline.masking_row("token", count) for count in (300, 3000)},
}
GPU_ROWS: dict[str, Row] = {
    "gpt2": training.row("gpt", 32, 1024, target=1.15, gpu=True),
    "bert-128": training.row("bert", 256, 128, target=1.5, dropout=0.1, gpu=True),
    "bert-512": training.row("bert", 64, 512, target=1.5, dropout=0.1, gpu=True),
    "bert-dropout": training.row("bert", 256, 128, target=None, dropout=0.1, attention_dropout=0.1, gpu=True),
    "modernbert": training.row("modernbert", 16, 1024, target=1.2, gpu=True),
    "modernbert-8192": training.row("modernbert", 2, 8192, target=1.2, gpu=True),
    "smollm": training.row("smollm", 16, 1024, target=None, gpu=True),
    "generate-1": generating.row(GPT2, 1, 128, target=3),
    "generate-64": generating.row(GPT2, 64, 128, target=3),
}


Found = dict[str, dict[str, dict[str, Any]]]  # by precision, and then by side


def ratio(row: Row, found: Found) -> float:
    """Of our best speed to the peer's best."""
    ours = max(sides["ours"]["speed"] for sides in found.values())
    peers = [side["speed"] for sides in found.values() for form, side in sides.items() if form != "ours"]
    return ours / (row.needed or max(peers))


def line(name: str, row: Row, found: Found, peak_flops: dict[str, float]) -> str:
    def cell(form: str, precision: str, side: dict[str, Any]) -> str:
        label = " ".join([form] * (form != "ours") + [precision] * (len(found) > 1))
        if row.unit == "s":
            figures = f"{side['seconds']:.{int(side['seconds'] < 20)}f} s"
        else:
            used = f"; {side['speed'] * side['flops'] / peak_flops[precision]:.0%}" if "flops" in side else ""
            figures = f"{side['speed']:,.{int(side['speed'] < 100)}f}{used}; {side['start']:.0f} s"
        return f"{label}{': ' * bool(label)}{figures}; {side['gib']:.1f} GiB"

    cells = [(form, cell(form, precision, side)) for precision in found for form, side in found[precision].items()]
    ours, peers = ("<br>".join(text for form, text in cells if (form == "ours") == own) for own in (True, False))
    exact = f"{ratio(row, {'': found['float32']}):.2f}" if "float32" in found and row.mixed_precision else ""
    verdict = "" if row.target is None else f"{row.target:g}" + ", missed" * (ratio(row, found) < row.target)
    return f"| `{name}` | {row.work} | {ours} | {peers} | {exact} | **{ratio(row, found):.2f}** | {verdict} |"


def measure(row: Row, flags: argparse.Namespace, gpu: bool, precision: str) -> dict[str, dict[str, Any]]:
    """One precision at a time, since the sides of both would not fit in memory."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        data = Path(scratch if flags.made_up_text else os.environ["GPTBERT_DATA"])
        return compare(row, Inputs(data, flags.models, Path(scratch), gpu, flags.layers, precision))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks")
    parser.add_argument("rows", nargs="*", help="By default all of this device's.")
    parser.add_argument("--eager", action="store_true", help="On a CPU, leave out the peer under torch.compile.")
    parser.add_argument("--precision", nargs="+", help="By default float32, and bfloat16 if the device has it.")
    parser.add_argument("--json", type=Path, help="A file to add every turn's figures to.")
    parser.add_argument("--models", default="", help="A folder that holds the models under their hub names.")
    parser.add_argument("--made-up-text", action="store_true", help="For the training rows, in place of the data.")
    parser.add_argument("--layers", type=int, help="Of the models that are trained; fewer, to rehearse.")
    flags = parser.parse_args()
    if "GPTBERT_DATA" not in os.environ and not flags.made_up_text:
        parser.error("set GPTBERT_DATA to the folder of data sets that docs/results.md describes")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the sides share one GPU
    here = in_new_process(machine)
    rows = GPU_ROWS if here["gpu"] else CPU_ROWS
    if not set(flags.rows) <= rows.keys():
        parser.error(f"the rows on this device are {', '.join(rows)}")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "torch", "transformers"))
    peaks = " and ".join(f"{here['flops'][each] / 1e9:,.0f} GFLOP/s in {each}" for each in here["precisions"])
    print(f"{here['device']}, where a large product runs at {peaks}; {versions}")
    if flags.layers:
        print(f"A rehearsal: the trained models have {flags.layers} layer(s).")
    precisions = flags.precision or here["precisions"]
    print(f"Each side runs in {' and in '.join(precisions)}.")
    print("Cells: tokens a second; utilisation; compiling and warming up; peak memory.\n")
    print("| Row | Work | gptbert | PyTorch or other reference ", end="")
    print("| Ratio in float32 | Ratio of the fastest variants | Target |")
    print("|---" * 7 + "|", flush=True)
    done = 0
    for name in flags.rows or rows:
        row = rows[name]
        if flags.eager and "eager" in row.sides:
            row.sides.pop("compiled", None)
        try:
            wanted = precisions if row.mixed_precision else ["float32"]
            found = {precision: measure(row, flags, here["gpu"], precision) for precision in wanted}
        except (Disagreement, EOFError) as error:  # the second, if a side has died
            print(f"| `{name}` | failed: {error!r:.300} |", flush=True)
            continue
        print(line(name, row, found, here["flops"]), flush=True)
        done += 1
        if flags.json:
            with flags.json.open("a") as file:
                print(json.dumps({"row": name, **here, "versions": versions, "sides": found}), file=file)
    sys.exit(done < len(flags.rows or rows))


if __name__ == "__main__":
    main()
