"""All that a borrowed GPU can tell in nine minutes, with no network and no data: `make gpu-report`.

Each part runs in its own process and writes to its own file as it goes, so one that hangs or crashes costs only its
own time. The most valuable come first. On a CPU it is a rehearsal, with one layer in each model.
"""

import argparse
import collections
import contextlib
import gzip
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

_SECONDS = 525  # with the clean-up, under nine minutes
_LEAST = 20  # seconds that a part needs to be worth starting


class Part(NamedTuple):
    name: str
    seconds: int  # at most
    arguments: list[str]  # of Python


def parts(gpu: bool, folder: Path) -> list[Part]:
    def row(name: str, seconds: int) -> Part:
        options = ["--made-up-text", "--json", str(folder / "rows.jsonl"), *["--layers", "1"] * (not gpu)]
        return Part(name, seconds, ["-m", "benchmarks", name, *options])

    return [
        Part("check", 230, ["-m", "gptbert", "check", "--no-speed", "--platform", "gpu" if gpu else "cpu"]),
        row("gpt2", 150),
        row("bert-128" if gpu else "bert", 130),
        row("modernbert", 150),
        Part("profile", 70, ["-m", "benchmarks.gpu_report", str(folder), "--profile"]),
        Part(
            "kernels",
            90,
            ["-m", "pytest", "-v", "tests/test_attention.py", "-k", "fused", *["-m", "not slow"] * (not gpu)],
        ),
        *(row(name, 150) for name in ["smollm", *["modernbert-8192", "bert-dropout", "bert-512"] * gpu]),
    ]


def run(part: Part, seconds: float, folder: Path, environment: dict[str, str]) -> str:
    with (folder / f"{part.name}.txt").open("w") as results, (folder / f"{part.name}.log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-u", *part.arguments], stdout=results, stderr=log, env=environment, start_new_session=True
        )
        try:
            return f"failed with status {status}" if (status := process.wait(seconds)) else "done"
        except subprocess.TimeoutExpired:
            return "cut off"
        finally:
            with contextlib.suppress(ProcessLookupError):  # its children too, which would hold the GPU's memory
                os.killpg(process.pid, signal.SIGKILL)


def profile(folder: Path) -> None:
    """Traces three steps of GPT-2, and prints the operations that take the most time."""
    import jax

    import gptbert as gb
    from gptbert.selftest.stages import made_up_text

    gpu = jax.default_backend() == "gpu"
    model = gb.Model(gb.preset("gpt2-small", layers=12 if gpu else 1), {}, gb.load_tokenizer("bytes"))
    shape = {"batch_size": 32, "seq_len": 1024} if gpu else {"batch_size": 1, "seq_len": 128}
    with tempfile.TemporaryDirectory() as out:
        options = {"dropout": 0, "holdout": 0, "steps": 9, "profile": True, **shape}
        gb.pretrain(gb.Pretrain(model=model, data=made_up_text(6, 5000), out=out, **options))  # type: ignore[arg-type]
        (folder / "trace.json.gz").write_bytes(trace := next(Path(out).rglob("*.trace.json.gz")).read_bytes())
    times: collections.Counter[str] = collections.Counter()
    for event in json.loads(gzip.decompress(trace))["traceEvents"]:
        if "hlo_op" in event.get("args", {}):
            times[event["name"].rstrip("0123456789._")] += event.get("dur", 0)
    print("Milliseconds in a step, by operation. trace.json.gz opens in Perfetto.")
    print(*(f"{microseconds / 3000:9.2f}  {name[:100]}" for name, microseconds in times.most_common(25)), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_report")
    parser.add_argument("out", type=Path, help="A folder for report.md and each part's own files.")
    parser.add_argument(
        "--only", nargs="+", metavar="PART", help="These parts alone, each with all the time that is left."
    )
    parser.add_argument("--profile", action="store_true", help=argparse.SUPPRESS)
    flags, deadline = parser.parse_args(), time.monotonic() + _SECONDS
    if flags.profile:
        return profile(flags.out)
    flags.out.mkdir(parents=True, exist_ok=True)
    card = ""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        card = subprocess.check_output(
            ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"], text=True, timeout=20
        )
    # PyTorch's side of a row takes one card.
    environment = {
        "CUDA_VISIBLE_DEVICES": "0",
        **os.environ,
        "HF_HUB_OFFLINE": "1",
        "GPTBERT_TEST_PLATFORM": "cuda" if card else "cpu",
    }
    states = []
    with (flags.out / "report.md").open("w", buffering=1) as report:

        def write(text: str) -> None:
            print(text, flush=True)
            print(text, file=report)

        write(f"# {card.strip() or 'A rehearsal on a CPU'}")
        for part in parts(bool(card), flags.out):
            if flags.only and part.name not in flags.only:
                continue
            began = time.monotonic()
            seconds = min(_SECONDS if flags.only else part.seconds, deadline - began)
            if seconds < _LEAST:
                write(f"\n## {part.name}: not run, for lack of time; pass --only {part.name}")
                continue
            states.append(run(part, seconds, flags.out, environment))
            shown = (flags.out / f"{part.name}.txt").read_text()
            shown += "" if states[-1] == "done" else (flags.out / f"{part.name}.log").read_text()[-3000:]
            write(
                f"\n## {part.name}: {states[-1]}, after {time.monotonic() - began:.0f} s\n\n```\n{shown.strip()}\n```"
            )
    sys.exit(not states or any(state != "done" for state in states))


if __name__ == "__main__":
    main()
