"""Training steps as the real TPU compiler leaves them. Nothing here runs on a TPU."""

import collections
import json
import math
import re

import pytest

import gptbert as gb
from gptbert.cli.main import main

pytest.importorskip("libtpu", reason="`make test-tpu` has the TPU compiler")
slow = pytest.mark.slow

# No two sizes are alike, so that a shape tells what a tensor is.
ROWS, LENGTH, WIDTH, VOCABULARY = 2, 640, 256, 2176
Instruction = collections.namedtuple("Instruction", "kind types shapes operands source")


def small_plan(arch, target, mesh, slices=1, layers=1):
    config = gb.preset(arch, layers=layers, width=WIDTH, heads=2, mlp_width=384, context=LENGTH, vocab_size=VOCABULARY)
    options = {
        "batch_size": 4 * slices * ROWS,
        "seq_len": LENGTH,
        "attention_dropout": 0,
        "logits_mib": 1,
        "scan": layers > 1,
    }
    return gb.plan(gb.Pretrain(arch=config, mesh=mesh, **options), target, slices=slices)


def instructions(program):
    found = {}
    for match in re.finditer(r"^\s+(?:ROOT )?(%\S+) = (\(.*?\)|\S+) ([\w-]+?)(?:-start)?\((.*)", program, re.MULTILINE):
        name, result, kind, rest = match.groups()
        arrays = re.findall(r"(\w+)\[([\d,]*)\]", result)
        shapes = [tuple(map(int, filter(None, sizes.split(",")))) for _, sizes in arrays]
        source = re.search(r'op_name="([^"]*)"|$', rest)[1] or ""
        found[name] = Instruction(kind, [each for each, _ in arrays], shapes, re.findall(r"%[\w.-]+", rest), source)
    return found


def float32_products(found):
    products = [each for each in found.values() if each.kind in ("convolution", "dot")]
    assert len(products) >= 12
    large = [each for each in products if math.prod(found[each.operands[0]].shapes[0]) > 16 * WIDTH]  # not the pooler's
    return [each for each in large if any(found[name].types != ["bf16"] for name in each.operands[:2])]


def has_attention_matrix(found):
    return any(
        shape.count(LENGTH) > 1 and math.prod(shape) > LENGTH**2 for each in found.values() for shape in each.shapes
    )


@pytest.mark.parametrize(
    ("arch", "target", "mesh"),
    [
        ("gpt2-small", "v5e-4", "fsdp=4"),
        ("gpt2-small", "v6e-4", "data=4"),
        ("bert-base", "v5e-4", "data=4"),
        ("bert-base", "v6e-4", "fsdp=4"),
        ("gpt-modern", "v5e-4", "data=4"),
        pytest.param("gpt-modern", "v5p-8", "fsdp=4", marks=slow),
        pytest.param("bert-modern", "v4-8", "data=4", marks=slow),
    ],
)
def test_the_fast_recipes_compile_to_lean_programs(arch, target, mesh):
    plan = small_plan(arch, target, mesh)
    found = instructions(plan.program)
    assert plan.fits and plan.attention == "splash" and plan.devices.startswith("4 x TPU")
    kernels = [name for name, each in found.items() if each.kind == "custom-call" and "splash" in name]
    assert any("fwd" in name for name in kernels) and any("dkv" in name for name in kernels)
    assert not has_attention_matrix(found) and not float32_products(found)

    positions = ROWS * (LENGTH if "gpt" in arch else math.ceil(0.15 * (LENGTH - 3)))
    logits = [shape for each in found.values() for shape in each.shapes if VOCABULARY in shape]
    sizes = {math.prod(shape) // VOCABULARY for shape in logits} - {WIDTH, WIDTH // 4}  # not the table, or its part
    assert 1 < max(sizes) < positions

    moved = [each for each in found.values() if each.kind in plan.collectives]
    assert moved and not [each for each in moved if "token_losses" in each.source and "while/body" in each.source]
    gathered = [math.prod(each.shapes[-1]) for each in moved if each.kind == "all-gather"]
    assert max(gathered, default=0) <= VOCABULARY * WIDTH < plan.parameters
    # Activations stay with their rows. A divided table's embeddings are the exception: they are fewer than its rows.
    for each in moved:
        activation = any(LENGTH in shape and math.prod(shape) > LENGTH * WIDTH for shape in each.shapes)
        assert not activation or ("fsdp" in mesh and "/tokens/" in each.source), each
    if mesh == "data=4" and "modern" not in arch:
        assert plan.collectives.keys() == {"all-reduce"}
        summed = sum(math.prod(shape) for each in moved for shape in each.shapes)
        assert 0.9 < summed / plan.parameters < 1.1 + VOCABULARY * WIDTH / plan.parameters  # a tied table has two uses


@slow
def test_a_scanned_model_is_gathered_a_layer_at_a_time():
    """Any one kind of matrix, over all the layers, is larger than the table."""
    found = instructions(small_plan("gpt-modern", "v5e-4", "fsdp=4", layers=12).program).values()
    gathered = [each for each in found if each.kind in ("all-gather", "collective-permute")]
    assert any("while/body" in each.source for each in gathered) and 12 * WIDTH**2 > VOCABULARY * WIDTH
    assert not [each for each in gathered if max(map(math.prod, each.shapes)) > VOCABULARY * WIDTH]


@slow
def test_those_checks_notice_the_plain_float32_path():
    config = gb.preset("gpt2-small", layers=1, width=WIDTH, heads=2, context=LENGTH, vocab_size=VOCABULARY)
    plan = gb.plan(gb.Pretrain(arch=config, batch_size=ROWS, precision="float32"), "v5e-1")
    found = instructions(plan.program)
    assert plan.attention == "plain" and has_attention_matrix(found) and float32_products(found)


@slow
def test_slices_are_joined_by_the_data_axis():
    plan = small_plan("gpt2-small", "v5e-4", "data=2,fsdp=2,tensor=2", slices=2)
    assert plan.fits and plan.devices == "8 x TPU v5 lite" and "megascale" in plan.program.lower()
    with pytest.raises(gb.UsageError, match="Only the data axis may span slices"):
        small_plan("gpt2-small", "v5e-4", "fsdp=8", slices=2)


@slow
@pytest.mark.parametrize(
    ("flags", "parameters", "fits"),
    [
        ("--arch gpt2-xl --target v5e-16", 1_557_611_200, True),
        ("--arch gpt3-175b --target v5p-1024", 174_604_259_328, True),
        (
            "--arch bert-large --target v5e-4 --batch-size 4096 --seq-len 512 --microbatches 1 --scan",
            335_141_888,
            False,
        ),
    ],
)
def test_whether_the_papers_models_fit(flags, parameters, fits, capsys):
    main(["plan", *flags.split(), "--json"])
    plan = json.loads(capsys.readouterr().out)
    print(plan)
    assert (plan["fits"], plan["parameters"]) == (fits, parameters)
    assert (plan["bytes_per_device"] <= plan["bytes_available"]) == fits
    assert plan["bytes_per_device"] > 12 * parameters / math.prod(plan["mesh"].values())
    assert fits or "Raise --microbatches" in plan["advice"][0]
