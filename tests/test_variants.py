"""The fields of today's Transformers, under each way of computing them. tests/peers checks their maths."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

import gptbert as gb
from gptbert.nn import footprint
from gptbert.nn.config import Execution
from gptbert.nn.network import training_flops

TOKENS = np.random.default_rng(0).integers(0, 256, (2, 12))
EVERYTHING = {"heads": 4, "kv_heads": 2, "head_width": 8, "qk_norm": True, "rope_fraction": 0.5, "parallel_block": True}
EVERYTHING |= {"window": 3, "global_every": 3, "local_rope_base": 10.0, "first_attention_norm": False}
ENCODER = {"attention": "bidirectional", "family": "bert"}


def modern(**changes):
    config = dataclasses.replace(tiny.arch("gpt-modern", vocab_size=259), **changes)
    return gb.Model(config, tiny.random_params(config), gb.load_tokenizer("bytes"))


@pytest.mark.parametrize(
    ("execution", "layers"),
    [
        (Execution(scan=True, remat=True), 5),
        pytest.param(Execution(scan=True), 8, marks=pytest.mark.slow),
        pytest.param(Execution(kernel="splash"), 2, marks=pytest.mark.slow),
        pytest.param(Execution(query_chunk=5), 2, marks=pytest.mark.slow),
    ],
    ids=["scan", "two-periods", "splash", "chunks"],
)
def test_the_execution_changes_no_layer_and_no_gradient(execution, layers):
    model = modern(layers=layers, **EVERYTHING)

    def results(execution):
        def loss(params):
            states = jnp.stack(model.network(execution).run(params, gb.nn.Network.layers, TOKENS))
            return jnp.sin(states).mean(), states

        return jax.jit(jax.grad(loss, has_aux=True))(model.params)

    tiny.assert_trees_close(results(execution), results(Execution()), atol=3e-5)


def test_flops_and_the_kv_cache_follow_the_layers_and_the_heads():
    config = tiny.arch("gpt-modern", layers=4, **EVERYTHING)
    weights = 4 * (2 * 16 * 32 + 2 * 16 * 16 + 3 * 16 * 24)
    pairs = 2 * (10 * 11 // 2) + 2 * (1 + 2 + 8 * 3)  # layers 0 and 3 are global
    assert training_flops(config, 10, 0) == 6 * weights * 10 + 12 * 32 * pairs
    cached, uncached = (footprint.inference(config, Execution(), 10, each).per_example for each in (True, False))
    assert cached - uncached == 10 * 4 * 2 * (2 * 8) * 4  # tokens, layers, keys and values, features, bytes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"heads": 4, "kv_heads": 3}, "multiple of kv_heads"),
        ({"rope_fraction": 0.4}, "rope_fraction"),
        ({"parallel_block": True, "norm_position": "post"}, "parallel_block"),
        ({"gated": False}, "swiglu is gated"),
        ({"head_transform": True}, "needs output_transform"),
    ],
)
def test_fields_that_do_not_go_together_are_refused(change, message):
    with pytest.raises(gb.UsageError, match=message):
        tiny.arch("gpt-modern", **change)


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ({}, "llama"),
        ({"activation": "silu", "gated": True, "dropout": 0.1}, "llama"),
        ({"qk_norm": True, "kv_heads": 1}, "qwen3"),
        ({"norm": "layer", "activation": "relu"}, "gpt_neox"),
        (ENCODER, "eurobert"),
    ],
)
def test_export_takes_the_family_that_computes_the_model(change, kind, tmp_path):
    modern(**change).export(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == kind


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"window": 4}, "Llama cannot express window=4"),
        ({"rope_fraction": 0.5}, "Llama cannot express rope_fraction=0.5"),
        ({"attention": "bidirectional"}, "Llama cannot express attention=bidirectional"),
        (ENCODER | {"qk_norm": True}, "EuroBert cannot express qk_norm=True"),
    ],
)
def test_export_names_what_the_nearest_family_lacks(change, message, tmp_path):
    with pytest.raises(gb.UsageError, match=message):
        modern(**change).export(tmp_path)


def test_a_classifier_with_a_bias_is_not_exported_to_a_class_without_one(tmp_path):
    model = modern(head_bias=True)
    head = {"linear": {"kernel": np.ones((16, 2), np.float32), "bias": np.array([0, 1], np.float32)}}
    tuned = dataclasses.replace(model, task=gb.Classify(labels=("x", "y")), params=model.params | {"head": head})
    with pytest.raises(gb.UsageError, match="cannot express the bias"):
        tuned.export(tmp_path)


def test_a_model_that_predicts_masks_from_the_position_before_exports_no_masked_lm(tmp_path):
    model = modern(**ENCODER, masks_from_previous=True)
    with pytest.raises(gb.UsageError, match="position before"):
        model.export(tmp_path)
    model.export(tmp_path, head=False)
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == ["EuroBertModel"]
    with pytest.raises(gb.UsageError, match="head was never trained or was not saved"):
        gb.load(tmp_path).fill_mask("a [MASK]")
