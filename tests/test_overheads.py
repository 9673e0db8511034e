"""What a run spends beside its steps, counted and never timed; and what `profile` and `plan` say of it."""

import gzip
import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

import gptbert as gb
from gptbert.devices.chips import topology_of
from gptbert.nn.network import training_flops
from gptbert.store.checkpoints import saved_steps


def test_a_profile_holds_three_steps_and_changes_no_loss(corpus, tmp_path):
    for name in ("plain", "traced"):
        gb.pretrain(tiny.settings("gpt", corpus, tmp_path / name, steps=10, profile=name == "traced"))
    assert tiny.losses(tmp_path / "traced") == tiny.losses(tmp_path / "plain")
    assert not (tmp_path / "plain/profile").exists() and list(tmp_path.glob("traced/profile/**/*.xplane.pb"))
    (trace,) = tmp_path.glob("traced/profile/**/*.trace.json.gz")
    names = [event.get("name", "") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]]
    assert sum(name.startswith("$stages.py") and name.endswith("__call__") for name in names) == 3 * 2  # programs


def test_the_clock_saves_checkpoints(corpus, tmp_path):
    for minutes, steps in {1e-9: [0, 1, 2, 3, 4, 5, 6], 30: [6]}.items():
        gb.pretrain(tiny.settings("gpt", corpus, tmp_path / str(minutes), checkpoint_minutes=minutes, keep_last=9))
        assert saved_steps(tmp_path / str(minutes) / "checkpoints") == steps


FAULTS = """
import resource, sys, tiny, gptbert as gb
from gptbert.devices import process
process._SECONDS_BETWEEN_TRIMS = 3600  # one that fell between two steps would count
def count(model, step):
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
options = dict(arch=tiny.arch("gpt", layers=1, context=512), seq_len=512, batch_size=16, microbatches=1, holdout=0)
gb.pretrain(tiny.settings("gpt", *sys.argv[1:], callback=count, callback_every=4, steps=12, **options))
assert "torch" not in sys.modules
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is told")
def test_a_cpu_step_reuses_its_memory(corpus, tmp_path):
    """Its attention weights alone take 8,192 pages."""
    command = [sys.executable, "-c", FAULTS, corpus, tmp_path]
    *_, before, after = map(int, subprocess.check_output(command, cwd=Path(__file__).parent).split())
    assert after - before < 8192


FREED = """
import time, numpy
from gptbert.devices import process
process._SECONDS_BETWEEN_TRIMS = 0.05
def pages():
    return int(open("/proc/self/statm").read().split()[1])
with process.reusing_memory():
    before, deadline = pages(), time.monotonic() + 10
    numpy.ones(2**25)
    while pages() - before > 8192 and time.monotonic() < deadline:
        time.sleep(0.05)
    print(pages() - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is told")
def test_memory_that_stays_free_during_a_run_is_returned():
    """The array takes 65,536 pages."""
    assert int(subprocess.check_output([sys.executable, "-c", FREED])) <= 8192


def test_generating_in_bfloat16_with_matrices_rounded_once_changes_nothing(monkeypatch):
    model = tiny.random_model("gpt", layers=1).on(precision="bfloat16")
    texts = model.generate(["the dog", "a"], 12, seed=3)
    monkeypatch.setattr("gptbert.inference.generating.rounded", lambda model: model)
    assert model.generate(["the dog", "a"], 12, seed=3) == texts
    assert model.params["backbone"]["layer_0"]["mlp"]["up"]["kernel"].dtype == jnp.float32
    assert 0 < np.abs(model.logits([[1, 2]]) - model.on(precision="float32").logits([[1, 2]])).max() < 0.1


def test_flops_by_hand():
    body, head = 12 * 12 * 768**2, 768 * 50257
    assert training_flops(gb.preset("gpt2-small"), 1024, 1024) == 6 * 1024 * (body + head + 12 * 768 * 1025)
    head = 768 * (768 + 30522)
    assert training_flops(gb.preset("bert-base"), 128, 20) == 6 * (128 * body + 20 * head + 2 * 12 * 768 * 128**2)


def test_a_plan_for_the_devices_at_hand_counts_the_state_and_scales_with_utilisation(corpus):
    found = gb.plan(tiny.settings("gpt", corpus), utilisation=0.25)
    assert found.fits and found.attention == "plain" and found.bytes_per_device > 12 * found.parameters
    assert found.seconds == pytest.approx(6 * found.flops_per_step / found.peak_flops * 4)


def test_googles_names_for_slices():
    names = {"v4-8": "v4:2x2x1", "v5litepod-16": "v5e:4x4", "V6e-1": "v6e:1x1", "v5p-1024": "v5p:8x8x8"}
    assert {name: topology_of(name) for name in names} == names
    for name, message in {"v5e-12": "1, 4, 8, 16", "h100": "is not known"}.items():
        with pytest.raises(gb.UsageError, match=message):
            topology_of(name)


def test_a_run_keeps_no_second_copy_of_the_weights_that_it_loaded(corpus, tmp_path):
    def count(model, step):
        return {"copies": sum(array.shape == (16, 40) for array in jax.live_arrays())}

    model = tiny.random_model("gpt", layers=1, mlp_width=40)
    model.save(tmp_path / "model")
    gb.pretrain(
        tiny.settings("gpt", corpus, tmp_path / "run", model=tmp_path / "model", steps=1, holdout=0, callback=count)
    )
    assert tiny.log(tmp_path / "run")[-1]["copies"] == 4  # the weight, its two moments and the callback's own


@pytest.mark.skipif(platform.system() != "Linux", reason="the limit is Linux's")
def test_old_programs_are_let_go_before_the_memory_mappings_run_out(corpus, tmp_path):
    """In a process of its own, so that the other tests keep their programs."""
    script = """if True:
        import pathlib, sys, tiny, gptbert as gb
        from gptbert.devices import process
        count = lambda: process._MAPPINGS.read_bytes().count(b"\\n")
        run = tiny.settings("gpt", sys.argv[1], "run", steps=1)
        gb.pretrain(run)
        held = count()
        process._MOST_MAPPINGS = limit = pathlib.Path("limit")
        for most in (4 * held, held):
            limit.write_text(str(most))
            gb.pretrain(run)
            print(held - count())
    """
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(Path(__file__).parent)}, "text": True}
    roomy, crowded = map(int, subprocess.check_output([sys.executable, "-c", script, corpus], **options).split())
    assert roomy < 50 < crowded
