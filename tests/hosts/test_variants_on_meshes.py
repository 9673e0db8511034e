"""Grouped-query attention and local layers on eight virtual devices, and lowered for TPUs and GPUs."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import test_lowering
import tiny
from processes import Hosts

import gptbert as gb

VARIANT = {"layers": 4, "heads": 4, "kv_heads": 2, "qk_norm": True, "global_every": 3, "first_attention_norm": False}
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def on_eight():
    with contextlib.closing(Hosts(1, 8)) as eight:
        yield lambda *args, **options: eight.run(*args, **options)[0]


def trained(corpus, out, **options):
    arch = tiny.arch("gpt-modern", window=5, **VARIANT)
    model = gb.pretrain(tiny.settings("gpt", corpus, out, arch=arch, batch_size=8, **options)).model
    return tiny.losses(out), model.on(options.get("mesh")).generate(["the dog", "a"] * 4, 6, temperature=0)


def test_a_mesh_changes_no_loss_and_no_generated_text(on_eight, corpus, tmp_path):
    """The second mesh divides the queries' heads, and has too many parts for the keys'."""
    losses, texts = trained(corpus, tmp_path / "alone")
    for mesh in (test_lowering.CUBE, "data=2,tensor=4"):
        found = on_eight(trained, corpus, tmp_path / mesh, mesh=mesh, scan=True)
        np.testing.assert_allclose(found[0], losses, atol=1e-4)
        assert found[1] == texts


def lowered(platform, arch):
    with mock.patch(
        "gptbert.preset", lambda name, preset=gb.preset, **sizes: preset(name, **sizes | VARIANT, window=65)
    ):
        return test_lowering.lowered(platform, "pretrain", arch, mesh=test_lowering.CUBE)


@pytest.mark.parametrize("platform", test_lowering.TARGETS)
@pytest.mark.parametrize("arch", ["gpt-modern", "bert-modern"])
def test_the_fused_kernels_serve(arch, platform, on_eight):
    """cuDNN takes a window on both sides and packed documents only as a bias, which is that of one chunk."""
    program = on_eight(lowered, platform, arch).replace("fmhaScaleBiasSoftmax", "fmhaSoftmax")
    assert not test_lowering.faults(program, platform, test_lowering.LENGTH)
