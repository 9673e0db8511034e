"""The programs that TPUs and GPUs get, on eight virtual devices and with the CPU's wheels alone.

JAX lowers them for both platforms, which shows their kernels and tensors. Compiling them for the virtual devices runs
the partitioner that every platform uses, which shows each device's work and any resharding. tests/tpu has the rest.
"""

import contextlib
import functools
import math
import os
import re
import tempfile
from unittest import mock

import jax
import pytest
import tiny
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from processes import Hosts

import gptbert as gb
from gptbert.inference import decoder, generating, scoring
from gptbert.recipes.planning import PlannedStep, planned_step
from gptbert.train.execution import make_step_config

# No two sizes are alike, so that a shape tells what a tensor is.
ROWS, LENGTH, WIDTH, VOCABULARY = 24, 640, 256, 2176
TARGETS = {"tpu": "v5e-8", "cuda": "h100-8"}
KERNELS = {"tpu": ("splash_mha_fwd", "splash_mha_dkv"), "cuda": ("__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward")}
CUBE = "data=2,fsdp=2,tensor=2"


@pytest.fixture(scope="module")
def on_eight():
    with contextlib.closing(Hosts(1, 8)) as eight:
        yield lambda *args, **options: eight.run(*args, **options)[0]


@contextlib.contextmanager
def as_on(platform):
    with pytest.MonkeyPatch.context() as patched:
        tiny.pretend(patched.setattr, TARGETS[platform])
        patched.setattr(cudnn, "check_cudnn_version", lambda: 91200)
        yield


def training_step(work, arch, rows=ROWS, **options):
    config = gb.preset(arch, layers=1, width=WIDTH, heads=2, mlp_width=384, context=LENGTH, vocab_size=VOCABULARY)
    options = {"batch_size": rows, "seq_len": LENGTH, "logits_mib": 1} | options
    if work == "pretrain":
        return planned_step(gb.Pretrain(arch=config, **options), jax.devices()).traced()
    model = gb.Model(config, {}, gb.load_tokenizer("bytes"))
    data = gb.dataset(settings := gb.Finetune(model=model, train=[("a" * 600, "x"), ("b", "y")], **options))
    chosen = tiny.hyperparameters(config, data.task).overridden(settings)
    return PlannedStep(make_step_config(settings, data.model, chosen, (1, LENGTH)), chosen, data.batch(0), {}).traced()


def lowered(platform, *args, **options):
    with as_on(platform):
        return training_step(*args, **options).lower(lowering_platforms=(platform,)).as_text()


def faults(program, platform, predicted):
    shapes = {tuple(map(int, sizes.split("x"))) for sizes in re.findall(r"tensor<((?:\d+x)*\d+)x\w+>", program)}
    logits = {math.prod(shape) // VOCABULARY for shape in shapes if VOCABULARY in shape} - {WIDTH}
    products = re.findall(r"dot_general .*: \(tensor<([\dx]+)x(\w+)>, tensor<[\dx]+x(\w+)>\) -> tensor<(.*)x", program)
    large = [  # neither a head's, nor Splash's sums along each row
        types
        for sizes, *types, result in products
        if math.prod(map(int, sizes.split("x"))) > WIDTH**2 and result != sizes.rpartition("x")[0]
    ]
    calls = "".join(re.findall(r"stablehlo.custom_call @.*", program))
    found = {
        "no fused kernel": not all(kernel in calls for kernel in KERNELS[platform]),
        "attention matrix": any(shape.count(LENGTH) > 1 and math.prod(shape) > LENGTH**2 for shape in shapes),
        "whole logits": max(logits, default=0) >= ROWS // 8 * predicted,
        "float32 product": any("f32" in types for types in large),
    }
    return [fault for fault, present in found.items() if present]


@pytest.mark.parametrize("platform", TARGETS)
@pytest.mark.parametrize(
    ("work", "arch", "mesh", "predicted"),
    [
        ("pretrain", "gpt2-small", CUBE, LENGTH),
        ("pretrain", "bert-base", "data=2,fsdp=4", math.ceil(0.15 * (LENGTH - 3))),
        ("finetune", "gpt1", "data=8", LENGTH - 1),
        ("finetune", "bert-base", CUBE, LENGTH),
    ],
)
def test_training_steps_lower_to_lean_programs(platform, work, arch, mesh, predicted, on_eight):
    program = on_eight(lowered, platform, work, arch, mesh=mesh, attention_dropout=0)
    assert "mhlo.num_partitions = 8" in program and not faults(program, platform, predicted)


def test_attention_dropout_does_without_the_kernel_and_without_the_matrix(on_eight):
    """The scores are float32, and so is their gradient where it is multiplied."""
    assert faults(on_eight(lowered, "tpu", "pretrain", "gpt2-small"), "tpu", LENGTH) == [
        "no fused kernel",
        "float32 product",
    ]


def slow_path():
    with mock.patch("gptbert.train.execution._QUERY_CHUNK", 0):
        return lowered("tpu", "pretrain", "gpt2-small", precision="float32", logits_mib=1024)


def test_those_checks_notice_the_plain_float32_path(on_eight):
    assert len(faults(on_eight(slow_path), "tpu", LENGTH)) == 4


def partitioned(traced):
    """One device's FLOPs, and what XLA said as it compiled."""
    with (
        tempfile.TemporaryFile() as said,
        mock.patch("jax._src.compilation_cache.is_cache_used", lambda backend: False),
    ):
        saved = os.dup(2)
        os.dup2(said.fileno(), 2)
        try:
            compiled = traced.lower().compile()
        finally:
            os.dup2(saved, 2)
        said.seek(0)
        return compiled.cost_analysis()["flops"], said.read().decode()


def share_of_training(work, arch, mesh, gathering=True):
    """Beside data parallelism, where each device has an eighth. A loop counts once, so none is left in."""
    options = {"rows": 16, "logits_mib": 1024, "seq_len": 128, "precision": "float32"}
    with (
        contextlib.nullcontext()
        if gathering
        else mock.patch("gptbert.nn.network.with_whole_tables", lambda params, mesh: params)
    ):
        flops, said = partitioned(training_step(work, arch, mesh=mesh, microbatches=1, clip=1 + gathering, **options))
    with mock.patch("jax.devices", lambda devices=jax.devices(): devices[:1]):  # noqa: B008
        whole = training_step(work, arch, **options).lower().cost_analysis()["flops"]
    return flops / whole, said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("work", "arch", "mesh"),
    [
        ("pretrain", "gpt2-small", "data=2,fsdp=4"),
        ("pretrain", "bert-base", CUBE),
        ("finetune", "gpt1", CUBE),
        ("finetune", "bert-base", "data=2,fsdp=4"),
    ],
)
def test_each_device_does_its_share_of_training_with_no_resharding(work, arch, mesh, on_eight):
    share, said = on_eight(share_of_training, work, arch, mesh)
    assert 0.1 < share < 0.16 and "rematerialization" not in said


@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="a later partitioner may do without the help")
def test_that_check_hears_of_resharding(on_eight):
    assert "rematerialization" in on_eight(share_of_training, "pretrain", "gpt2-small", "data=2,fsdp=4", False)[1]


def inference_programs(mesh):
    """For each program of scoring and generating: its text for each platform, a device's share, and XLA's words."""
    tokenizer = gb.load_tokenizer("bytes").with_tokens([f"<{number}>" for number in range(VOCABULARY - 259)])
    model = tiny.random_model("gpt", tokenizer, layers=1, width=128, mlp_width=256, context=64).on(mesh, "bfloat16")
    calls, found = {}, {}

    def spy(name, function, *inputs):
        calls[name] = function.trace(*inputs)
        return function(*inputs)

    with as_on("tpu"), contextlib.ExitStack() as patches:
        for owner, name in [
            (scoring, "_states"),
            (scoring, "_judge_at"),
            (decoder, "_begin"),
            (decoder, "_step"),
            (generating, "choose"),
        ]:
            patches.enter_context(mock.patch.object(owner, name, functools.partial(spy, name, getattr(owner, name))))
        prompts = [f"{number} dogs walked by" for number in range(32)]
        model.score(prompts, [f"{number}" for number in range(32)])
        model.generate(prompts, 2, top_k=9, top_p=0.9)
        for name, traced in calls.items():
            texts = {platform: traced.lower(lowering_platforms=(platform,)).as_text() for platform in TARGETS}
            flops, said = partitioned(traced)
            found[name] = (texts, flops / traced.lower().cost_analysis()["flops"], said)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["data=8", CUBE])
def test_scoring_and_generation_lower_for_both_and_each_device_does_its_share(mesh, on_eight):
    found = on_eight(inference_programs, mesh)
    assert len(found) == 5
    for name, (texts, share, said) in found.items():
        assert "rematerialization" not in said and (share < 0.2 or name == "choose"), (name, share)
        for text in texts.values():  # the KV cache takes plain attention
            assert "mhlo.num_partitions = 8" in text and not re.search("splash|cudnn", text)
            assert name != "choose" or not re.search(r"stablehlo\.(scatter|sort)|top_?k", text, re.IGNORECASE)
