"""Micro-batches, scanning, rematerialisation and logits in pieces, on four devices under each optimiser."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
from own_code import Sandwich

import gptbert as gb

INVARIANCE = """
import json, sys, tiny, gptbert as gb
from pathlib import Path
from own_code import Sandwich
family, optimizer, corpus, out, *layouts = sys.argv[1:]
for index, layout in enumerate(layouts):
    arch = tiny.arch(family, block=Sandwich if family == "gpt" else None, window=5)
    options = dict(arch=arch, optimizer=optimizer, lr=0.02, batch_size=6, steps=5, holdout=0, **json.loads(layout))
    model = gb.pretrain(tiny.settings(family, corpus, Path(out, str(index)), **options)).model
    whole = model.params["backbone"]["layer_0"]["mlp"]["up"]["kernel"].is_fully_replicated
    assert whole == ("fsdp" not in layout and "tensor" not in layout)
"""
LAYOUTS = {
    1: [{}],
    4: [
        {"mesh": "fsdp=2,tensor=2", "microbatches": 2, "scan": True, "remat": True, "logits_mib": 0.01},
        {"mesh": "data=4"},
        {"mesh": "fsdp=4", "microbatches": 3},
        {"mesh": "data=2,tensor=2", "scan": True},
    ],
}


def losses_under_layouts(family, optimizer, corpus, folder):
    found = []
    for devices, layouts in LAYOUTS.items():
        out = folder / str(devices)
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
        command = [sys.executable, "-c", INVARIANCE, family, optimizer, corpus, out, *map(json.dumps, layouts)]
        subprocess.run(command, check=True, env=environment, cwd=Path(__file__).parent)
        found += [tiny.losses(out / str(index)) for index in range(len(layouts))]
    return found


@pytest.mark.slow
@pytest.mark.parametrize(("family", "optimizer"), [("gpt", "muon"), ("bert", "lamb"), ("bert", "adamw")])
def test_devices_microbatches_and_scanning_leave_the_losses_unchanged(family, optimizer, corpus, tmp_path):
    reference, *others = losses_under_layouts(family, optimizer, corpus, tmp_path)
    assert reference[-1] < reference[0] - 0.05
    np.testing.assert_allclose(others, [reference] * len(LAYOUTS[4]), atol=2e-5)
    # A checkpoint from four devices opens here, on one, from its path alone.
    own = {"block": Sandwich} if family == "gpt" else {}
    sharded = gb.load(tmp_path / "4/0", step=5, **own)
    tiny.assert_trees_equal(sharded.params, gb.load(tmp_path / "4/0", **own).params)
    assert json.loads((tmp_path / "4/0/result.json").read_text())["mesh"] == {"data": 1, "fsdp": 2, "tensor": 2}
