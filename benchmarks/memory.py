"""`plan`'s estimate of a device's memory, beside XLA's analysis of the step compiled for eight virtual CPU devices.

python -m benchmarks.memory
"""

import dataclasses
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


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    gb.connect(platform="cpu", hosts=1)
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
    main()
