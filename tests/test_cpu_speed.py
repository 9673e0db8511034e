"""What makes a CPU fast changes no result. Programs are read here, and nothing is timed."""

import itertools
import re

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from hypothesis import strategies as st

import gptbert as gb
from gptbert.devices.process import step_options
from gptbert.inference.caching import advance
from gptbert.nn.attention import Visibility, plain
from gptbert.nn.chunks import in_chunks
from gptbert.nn.config import Execution
from gptbert.nn.products import product, traced_for
from gptbert.tasks.batching import worth_compiling
from gptbert.text.training import train_vocabulary


@pytest.mark.parametrize("spec", ["ab,bc->ac", "bhqe,bhke->bhqk", "bhqk,bkhe->bqhe"])
def test_the_cpus_form_of_a_product_and_its_gradients_are_einsums(spec):
    """Small integers are exact in bfloat16."""
    draws, sizes = np.random.default_rng(0), dict(zip("abcqhek", (2, 3, 4, 5, 2, 4, 6), strict=True))
    left, right, upstream = (
        draws.integers(-3, 4, [sizes[axis] for axis in axes]).astype(np.float32) for axes in re.split(",|->", spec)
    )

    @jax.jit
    def both(left, right):
        with traced_for(None):
            ours = jax.vjp(lambda a, b: product(spec, a.astype(jnp.bfloat16), b, jnp.float32), left, right)
        return [
            (value, *back(upstream)) for value, back in (ours, jax.vjp(lambda *x: jnp.einsum(spec, *x), left, right))
        ]

    tiny.assert_trees_equal(*both(left, right))


def operand_types(function, *args):
    """Where XLA cannot use the bfloat16 instructions, it converts a product's operands to float32."""
    text = jax.jit(function).lower(*args).compile().as_text()
    types = dict(re.findall(r"(%[\w.-]+) = (\w+)\[", text))
    return [types[name] for pair in re.findall(r" dot\((%[\w.-]+), (%[\w.-]+)\)", text) for name in pair]


def test_every_product_of_a_mixed_precision_step_keeps_its_bfloat16_operands(corpus):
    config = tiny.arch("gpt", layers=1, width=128, mlp_width=256, context=64)
    data = tiny.dataset("gpt", corpus, arch=config, seq_len=64)
    network, params = data.model.network(Execution(dtype=jnp.dtype("bfloat16"))), tiny.random_params(data.model.config)
    operands = operand_types(jax.grad(lambda params: network.loss(params, data.task, data.batch(0))[0]), params)
    # Dense layers, attention and logits, forward and twice backward. Attention's output may be computed again.
    assert set(operands) == {"bf16"} and len(operands) >= 2 * 3 * (6 + 2 + 1)


@pytest.mark.parametrize(("rows", "heads", "shared", "length"), [(2, 4, 4, 64), (1, 1, 1, 64), (2, 4, 2, 256)])
def test_attention_runs_in_mixed_precision(rows, heads, shared, length):
    """A bfloat16 product that XLA has turned round compiles, and fails only when it runs."""
    draws, visible = np.random.default_rng(0), Visibility("causal", documents_BT=np.arange(length)[None] // 100)
    inputs = [draws.normal(size=(rows, length, each, 48)) for each in (heads, shared, shared)]

    def attend(q, k, v, queries, keys):
        return plain(q, k, v, visible.mask(queries[None], length, keys), lambda weights: weights)

    def total(q, k, v):
        with traced_for(None):
            return jnp.sin(in_chunks(attend, q, k.swapaxes(1, 2), v.swapaxes(1, 2), (None, 0), 128, visible.span)).sum()

    gradients = jax.jit(jax.grad(total, (0, 1, 2)))
    rounded, exact = (gradients(*(jnp.asarray(x, dtype) for x in inputs)) for dtype in (jnp.bfloat16, jnp.float32))
    for one, other in zip(rounded, exact, strict=True):
        assert np.linalg.norm(np.float32(one) - other) < 0.03 * np.linalg.norm(other)


def test_every_product_that_fills_the_key_value_cache_keeps_its_bfloat16_operands():
    model = tiny.random_model("gpt", layers=1, width=128, mlp_width=256, context=64)
    network, places = model.network(Execution(dtype=jnp.dtype("bfloat16"))), np.arange(64)[None].repeat(4, 0)
    operands = operand_types(lambda params: advance(network, params, {}, places, places, places), model.params)
    assert operands == ["bf16"] * 2 * (6 + 2)


def test_xla_still_takes_the_option_that_updates_moments_in_place():
    assert step_options("cpu") and step_options("tpu") is None


@pytest.mark.parametrize("changes", [{}, {"norm_position": "pre", "positions": "rope"}])
def test_a_pooled_head_skips_the_last_layers_other_positions_and_gets_the_same_gradients(changes):
    model = tiny.random_model("bert", layers=1, dropout=0.3, attention_dropout=0.3, **changes)
    tokens, lengths = np.arange(24).reshape(2, 12), np.array([12, 5])

    def first_state(network, for_summary):
        states = network(tokens, lengths, None, for_summary=for_summary)
        assert states.shape[1] == (1 if for_summary else 12)
        return jnp.sin(states[:, 0]).sum()

    def loss(params, for_summary):
        return model.network().run(params, first_state, for_summary, noise=gb.nn.Randomness.for_step(0, 0, 2))

    tiny.assert_trees_close(
        *jax.jit(lambda at: [jax.value_and_grad(loss)(at, way) for way in (True, False)])(model.params)
    )


@pytest.mark.parametrize("cost", [0, 30, 300, 10**6])
def test_the_lengths_that_are_compiled_are_the_cheapest_of_all_choices(cost):
    lengths = np.random.default_rng(cost).choice([8, 16, 24, 40, 64, 128], 60, p=[0.2, 0.4, 0.2, 0.1, 0.05, 0.05])
    *shorter, longest = np.unique(lengths)
    choices = [np.array([*some, longest]) for size in range(6) for some in itertools.combinations(shorter, size)]
    least = min(each[np.searchsorted(each, lengths)].sum() + cost * len(each) for each in choices)
    padded = worth_compiling(lengths, cost)
    assert (padded >= lengths).all() and padded.sum() + cost * len(np.unique(padded)) == least


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt", "bert"])
def test_packed_texts_get_the_vectors_that_they_get_alone(family):
    model = tiny.random_model(family, context=80, window=5)
    texts = [("ab" * (n % 7), "c" * (n % 5 + 1)) if n % 3 else "xyz"[n % 2 :] * (n % 25 + 1) for n in range(90)]
    with tiny.counting_compilations() as compiled:
        packed = model.embed(texts, layers=(1, -1), pooling="token").vectors
    assert len(compiled) == 2  # the packed texts, and the few that are too long
    tiny.assert_trees_close(packed, model.embed(texts, (1, -1), "token", batch_size=32).vectors, atol=2e-5)
    for pooling in ("mean", "last"):
        pooled = (model.embed(texts, (1, -1), pooling, batch_size=size).vectors for size in (None, 32))
        tiny.assert_trees_close(*pooled, atol=2e-5)


@hypothesis.settings(max_examples=40, derandomize=True, deadline=None, database=None)
@hypothesis.given(
    st.lists(st.text("ab AΣ.,\t\n\u0301\u00a0\u200b\x00é北[]#", max_size=12) | st.text(max_size=6), max_size=9)
)
def test_tokenising_each_word_once_gives_the_ids_of_whole_texts(texts):
    plain = train_vocabulary(["ab ba a b σ e , . 北 [ ]"], "wordpiece", 60, True)
    assert plain._backend._reads_word_by_word
    for tokenizer in (plain, plain.with_tokens(["a b"])):
        batch = [*texts, "a b [CLS] ab"]
        found = tokenizer.encode_batch(batch * 256)[: len(batch)]
        assert [ids.tolist() for ids in found] == list(map(tokenizer.encode, batch))
