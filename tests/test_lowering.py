"""Training steps as JAX hands them to the TPU compiler. That needs no libtpu; tests/tpu reads what comes back."""

import math
import re

import pytest
import tiny

import gptbert as gb
from gptbert.recipes import planning
from gptbert.train.step import train_step

# No two sizes are alike, so that a shape tells what a tensor is.
ROWS, LENGTH, WIDTH, VOCABULARY = 3, 640, 256, 2176


class Lowered(Exception):
    """Ends a plan before it compiles for the CPU."""


class ForTpu:
    def lower(self, *inputs):
        raise Lowered(train_step.trace(*inputs).lower(lowering_platforms=("tpu",)).as_text())


def lowered(arch, monkeypatch, **options):
    tiny.pretend(monkeypatch.setattr, "v5e-1")
    monkeypatch.setattr(planning, "train_step", ForTpu())
    config = gb.preset(arch, layers=1, width=WIDTH, heads=2, mlp_width=384, context=LENGTH, vocab_size=VOCABULARY)
    with pytest.raises(Lowered) as caught:
        gb.plan(gb.Pretrain(arch=config, batch_size=ROWS, seq_len=LENGTH, **options))
    return str(caught.value)


def faults(program, predicted):
    shapes = {tuple(map(int, sizes.split("x"))) for sizes in re.findall(r"tensor<((?:\d+x)*\d+)x\w+>", program)}
    logits = {math.prod(shape) // VOCABULARY for shape in shapes if VOCABULARY in shape} - {WIDTH}
    products = re.findall(r"dot_general .*: \(tensor<([\dx]+)x(\w+)>, tensor<[\dx]+x(\w+)>\) -> tensor<(.*)x", program)
    large = [  # neither the pooler's, nor Splash's sums along each row
        types
        for sizes, *types, result in products
        if math.prod(map(int, sizes.split("x"))) > 16 * WIDTH and result != sizes.rpartition("x")[0]
    ]
    kernels = "".join(re.findall(r'@tpu_custom_call.*kernel_name = "(splash\w+)"', program))
    found = {
        "no Splash": not ("fwd" in kernels and "dkv" in kernels),
        "attention matrix": any(shape.count(LENGTH) > 1 and math.prod(shape) > LENGTH**2 for shape in shapes),
        "whole logits": max(logits) >= ROWS * predicted,
        "float32 product": any("f32" in types for types in large),
    }
    return [fault for fault, present in found.items() if present]


@pytest.mark.parametrize(("arch", "predicted"), [("gpt2-small", LENGTH), ("bert-base", math.ceil(0.15 * (LENGTH - 3)))])
def test_the_fast_recipes_lower_to_lean_programs(arch, predicted, monkeypatch):
    assert not faults(lowered(arch, monkeypatch, attention_dropout=0, precision="bfloat16", logits_mib=1), predicted)


def test_those_checks_notice_the_plain_float32_path(monkeypatch):
    monkeypatch.setattr("gptbert.train.execution._QUERY_CHUNK", 0)
    assert len(faults(lowered("gpt2-small", monkeypatch, precision="float32", logits_mib=1024), LENGTH)) == 4
