"""The command that plans a run."""

import argparse
from typing import Any

from gptbert.cli.flags import Action, Flags
from gptbert.cli.training import add_pretraining_flags, pretraining_settings
from gptbert.devices.connecting import connect
from gptbert.recipes import planning


def plan(parser: argparse.ArgumentParser) -> Action:
    parser.add_argument(
        "--target",
        metavar="TYPE",
        help="The devices to plan for, such as v5e-8, v4-32, h100-8 or t4-1. [this machine's devices]",
    )
    parser.add_argument(
        "--slices", type=int, metavar="N", help="The number of slices of that type, joined by data parallelism. [1]"
    )
    parser.add_argument(
        "--utilisation",
        type=float,
        metavar="X",
        help="The model FLOPs utilisation (MFU) to assume, as a fraction of the peak. [0.4]",
    )
    add_pretraining_flags(parser)

    def act(flags: Flags) -> tuple[dict[str, Any], str]:
        options = {name: flags.pop(name) for name in ("target", "slices", "utilisation") if name in flags}
        if "target" in options:  # a TPU on this machine is left to whoever is using it
            connect(platform="cpu", hosts=1)
        found = planning.plan(pretraining_settings(flags), **options)
        return found.summary(), "\n".join(_lines(found))

    return act


def _lines(found: planning.Plan) -> list[str]:
    ways = [found.precision, f"{found.attention} attention", *["scanned layers"] * found.scan]
    ways += ["gradient checkpointing (remat)"] * found.remat
    collectives = ", ".join(f"{count} {kind}" for kind, count in found.collectives.items()) or "none"
    time = f"{found.seconds / 3600:,.1f} hours" if found.seconds > 5400 else f"{found.seconds / 60:.1f} minutes"
    rows = {
        "Parameters": f"{found.parameters:,}",
        "Devices": f"{found.devices}, as {','.join(f'{axis}={size}' for axis, size in found.mesh.items())}",
        "Batch": f"{found.batch_size:,} x {found.seq_len:,} tokens, "
        f"in {found.microbatches} gradient accumulation step(s)",
        "Computed": ", ".join(ways),
        "Memory": "an estimate, not compiled: " * found.estimated
        + f"{found.bytes_per_device / 2**30:,.2f} GiB of {found.bytes_available / 2**30:,.2f} on each device",
        "Collectives": collectives if found.program else "not known",
        "Work": f"{found.flops_per_step:.3g} FLOPs per step",
        "Time": f"{time} for {found.steps:,} steps, if {found.utilisation:.0%} of {found.peak_flops / 1e12:.3g} "
        "TFLOP/s per device is reached",
    }
    verdict = ("By this estimate it " if found.estimated else "It ") + ("fits." if found.fits else "does not fit.")
    return [*(f"{name:<13}{text}" for name, text in rows.items()), verdict, *(f"- {line}" for line in found.advice)]
