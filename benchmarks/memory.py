"""`plan`'s estimate of a device's memory, beside XLA's analysis of the step compiled for eight virtual CPU devices.

Then what one more example costs with attention dropout and without, by the same analysis.

python -m benchmarks.memory [estimate|dropout]
"""

import dataclasses
import sys
from typing import Any

import jax

import gptbert as gb
from gptbert.recipes.planning import planned_step

CASES: list[tuple[str, dict[str, Any]]] = [
    ("gpt2-small", {"batch_size": 32, "microbatches": 1}),
    ("gpt2-small", {"batch_size": 32, "microbatches": 1, "precision": "bfloat16"}),
    ("gpt2-small", {"batch_size": 64, "microbatches": 4, "mesh": "data=2,fsdp=2,tensor=2"}),
    ("gpt2-medium", {"batch_size": 32, "microbatches": 1, "mesh": "fsdp=8", "scan": True}),
    ("gpt2-xl", {"batch_size": 128, "microbatches": 2, "mesh": "fsdp=8", "remat": True}),
    ("bert-base", {"batch_size": 256, "microbatches": 1}),
    ("bert-base", {"batch_size": 256, "microbatches": 1, "precision": "bfloat16"}),
    ("bert-large", {"batch_size": 128, "seq_len": 512, "microbatches": 2, "mesh": "fsdp=8", "scan": True}),
]


def bytes_per_example(arch: str | gb.Config, **options: Any) -> float:
    """On one device."""
    sizes = (2 * jax.device_count(), 4 * jax.device_count())
    small, large = (gb.plan(gb.Pretrain(arch=arch, batch_size=size, microbatches=1, **options)) for size in sizes)
    return (large.bytes_per_device - small.bytes_per_device) / 2


def dropout() -> None:
    print(
        "| Model | Length | With attention dropout, MiB | Without | Without, Splash interpreted |\n" + "|---" * 5 + "|"
    )
    ways: list[dict[str, Any]] = [{}, {"attention_dropout": 0}, {"attention_dropout": 0, "kernel": "splash"}]
    for arch, length in {"gpt2-small": 1024, "bert-base": 512}.items():
        cells = [f"{bytes_per_example(arch, seq_len=length, **way) / 2**20:,.0f}" for way in ways]
        print(f"| `{arch}` | {length} | {' | '.join(cells)} |", flush=True)


def estimate() -> None:
    print("| Model | Settings | XLA, GiB | Estimate, GiB | Error |\n" + "|---" * 5 + "|")
    for arch, options in CASES:
        settings = dataclasses.replace(gb.Pretrain(arch=arch), **options)
        compiled, estimated = (
            gb.plan(settings).bytes_per_device / 2**30,
            planned_step(settings, jax.devices()).estimate() / 2**30,
        )
        shown = ", ".join(f"{name} {value}" for name, value in options.items())
        print(
            f"| `{arch}` | {shown} | {compiled:.1f} | {estimated:.1f} | {estimated / compiled - 1:+.0%} |", flush=True
        )


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    gb.connect(platform="cpu", hosts=1)
    for name in sys.argv[1:] or ["estimate", "dropout"]:
        {"estimate": estimate, "dropout": dropout}[name]()
