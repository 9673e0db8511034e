"""Plain attention against worked examples, and the fused kernels against plain attention.

On a CPU, Splash runs in Pallas's interpreter. With GPTBERT_TEST_PLATFORM=cuda the same cases run on cuDNN.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from jax.extend.core import jaxprs_in_params

import gptbert as gb
from gptbert.nn import attention
from gptbert.nn.attention import Visibility, choose_kernel
from gptbert.nn.chunks import in_chunks
from gptbert.nn.config import Execution
from gptbert.nn.randomness import Randomness

ON_GPU = jax.default_backend() == "gpu"
FUSED = Execution(kernel="cudnn", dtype=jnp.bfloat16) if ON_GPU else Execution(kernel="splash")


def test_worked_example_of_causal_attention():
    scores = jnp.array([[0.5, 1.2, 0.8, 0.3], [1.0, 0.4, 1.5, 0.9], [0.2, 1.1, 0.7, 1.3], [1.4, 0.6, 1.2, 0.5]])
    one_hot = jnp.eye(4)[None, None]  # as keys, they leave the queries as the scores; as values, they show the weights
    mask = Visibility("causal").mask(jnp.arange(4)[None], 4)
    weights = attention.plain(2 * scores[None, :, None], one_hot, one_hot, mask, lambda x: x).swapaxes(1, 2)
    expected = [[1, 0, 0, 0], [0.6457, 0.3543, 0, 0], [0.1958, 0.4815, 0.3228, 0], [0.3739, 0.1680, 0.3061, 0.1520]]
    np.testing.assert_allclose(weights[0, 0], expected, atol=5e-5)


@pytest.mark.parametrize(
    ("direction", "rows"),
    [
        ("causal", "1000 1100 0110 0011"),
        ("right-to-left", "1100 0110 0011 0001"),
        ("bidirectional", "1100 1110 0111 0011"),
    ],
)
def test_a_band_of_two_by_hand(direction, rows):
    mask = Visibility(direction, window=2).mask(jnp.arange(4)[None], 4)[0, 0]
    assert " ".join("".join(str(int(seen)) for seen in row) for row in np.asarray(mask)) == rows


PATTERNS = [("causal", None, False), ("bidirectional", None, False), ("causal", 20, True)]
MORE = [("causal", 20, False), ("causal", None, True), ("right-to-left", None, False), ("bidirectional", 20, True)]
CASES = [(length, *pattern) for length in (1, 64, 127, 192) for pattern in [*PATTERNS, *MORE, ("by row", None, False)]]
QUICK = [(1, *PATTERNS[0]), (64, "by row", None, False), (127, *MORE[2]), (192, *PATTERNS[2])]


@pytest.mark.parametrize(
    ("length", "direction", "window", "packed"),
    [case if case in QUICK else pytest.param(*case, marks=pytest.mark.slow) for case in CASES],
)
def test_fused_attention_matches_plain_in_values_and_gradients(length, direction, window, packed):
    causal = jnp.array([False, True, False]) if direction == "by row" else None
    draws = np.random.default_rng(length)
    q, k, v, upstream = (jnp.asarray(draws.normal(size=(3, length, 2, 64)), FUSED.dtype) for _ in range(4))
    lengths = jnp.array([length, (length + 1) // 2, 0])
    documents = np.cumsum(draws.random((3, length)) < 0.05, axis=1, dtype=np.int32) if packed else None
    visible = Visibility(direction if causal is None else "bidirectional", window, lengths, documents, causal_B=causal)
    real = (np.arange(length) < lengths[:, None])[..., None, None]

    def plain(q, k, v):
        wide = (x.astype(jnp.float32) for x in (q, k.swapaxes(1, 2), v.swapaxes(1, 2)))
        return attention.plain(*wide, visible.mask(jnp.arange(length)[None], length), lambda x: x)

    def results(attend):
        output, pull_back = jax.vjp(lambda *qkv: attend(*qkv).astype(jnp.float32), q, k, v)
        assert_finite = output.sum() * 0  # padding too must stay finite, or it poisons the weights' gradients
        return output * real + assert_finite, *pull_back(upstream.astype(jnp.float32) * real)

    with jax.default_matmul_precision("highest"):
        expected = jax.jit(results, static_argnums=0)(plain)
    found = jax.jit(results, static_argnums=0)(lambda *qkv: attention.fused(*qkv, visible, FUSED))
    for ours, reference in zip(found, expected, strict=True):
        ours, reference = np.asarray(ours, np.float32), np.asarray(reference, np.float32)
        assert np.isfinite(ours).all()
        np.testing.assert_allclose(ours, reference, atol=0.06 if ON_GPU else 2e-5)


def test_a_kernel_without_dropout_is_never_used_in_silence(monkeypatch):
    faithful, execution = gb.preset("bert-base"), Execution(dtype=jnp.bfloat16)
    for target, kernel in {"v5e-1": "splash", "a100-1": "cudnn"}.items():
        tiny.pretend(monkeypatch.setattr, target)
        assert choose_kernel(None, gb.preset("bert-base", attention_dropout=0.0), execution) == (kernel, None)
        chosen, reason = choose_kernel(None, faithful, execution)
        assert chosen == "plain" and "attention dropout" in reason
        with pytest.raises(gb.UsageError, match="attention dropout"):
            choose_kernel(kernel, faithful, execution)


@pytest.mark.parametrize("kind", ["TPU v2", "TPU v3"])
def test_a_tpu_that_cannot_compile_splash_takes_plain_attention(kind, monkeypatch):
    tiny.pretend(monkeypatch.setattr, "v4-8", device_kind=kind)
    config, execution = gb.preset("gpt-modern"), Execution(dtype=jnp.bfloat16)
    chosen, reason = choose_kernel(None, config, execution)
    assert chosen == "plain" and f"v4 or later, and this is a {kind}" in reason
    with pytest.raises(gb.UsageError, match="v4 or later"):
        choose_kernel("splash", config, execution)


@pytest.mark.parametrize(
    ("direction", "window", "chunk"),
    [
        ("causal", 6, 4),
        ("bidirectional", 3, 5),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("right-to-left", 4, 4), ("causal", 30, 4), ("bidirectional", 12, 7), ("causal", 6, 64)]
        ),
    ],
)
@pytest.mark.parametrize("packed", [False, True])
def test_attention_in_chunks_changes_no_value_gradient_or_dropout_bit(direction, window, chunk, packed):
    """Layer 0 is global and layer 1 is local. The narrow windows are computed as bands."""
    model = tiny.random_model("gpt", attention=direction, attention_dropout=0.3, window=window, kv_heads=1, context=64)
    tokens, lengths = np.arange(123).reshape(3, 41), np.array([41, 19, 0])
    documents, real = tokens // 17 if packed else None, (np.arange(41) < lengths[:, None])[..., None]

    def results(execution):
        def loss(params, seed):
            noise = Randomness.for_step(seed, 0, jnp.arange(3))
            states = model.network(execution).run(
                params, lambda n: n(tokens, lengths, documents_BT=documents), noise=noise
            )
            return (jnp.sin(states) * real).mean()

        compiled = jax.jit(jax.value_and_grad(loss))
        return compiled(model.params, 0), compiled(model.params, 1)[0]

    stored = results(Execution(query_chunk=0))
    tiny.assert_trees_close(results(Execution(query_chunk=chunk)), stored, atol=1e-6)
    assert abs(stored[1] - stored[0][0]) > (1e-4 if packed else 2e-5)  # other dropout bits would show


def test_prompts_in_chunks_are_scored_and_continued_alike():
    """With and without a shared prefix in the cache."""
    model = tiny.random_model("gpt", window=5, context=128)
    whole, chunked = (dataclasses.replace(model, execution=Execution(query_chunk=chunk)) for chunk in (0, 8))
    for shared in ("", "the same thirty-five letters, first "):
        prompts = [f"{shared}{word} " + "and so on " * 3 for word in ("a dog", "a dot", "the lazy fox")]
        assert chunked.generate(prompts, 3, temperature=0) == whole.generate(prompts, 3, temperature=0)
        scores = ([each["log_probabilities"] for each in one.score(["ab"] * 3, prompts)] for one in (chunked, whole))
        np.testing.assert_allclose(*scores, atol=1e-5)


def products(jaxpr):
    """Their FLOPs. XLA's own count takes a loop's body once."""
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            summed = [equation.invars[0].aval.shape[axis] for axis in equation.params["dimension_numbers"][0][0]]
            total += 2 * equation.outvars[0].aval.size * math.prod(summed)
        total += equation.params.get("length", 1) * sum(map(products, jaxprs_in_params(equation.params)))
    return total


def share_computed(direction, window, length=2048):
    visible = Visibility(direction, window)

    def attend(q, k, v, queries, keys):
        return attention.plain(q, k, v, visible.mask(queries[None], length, keys), lambda x: x)

    def flops(reach):
        gradient = jax.grad(lambda *qkv: in_chunks(attend, *qkv, reach, Execution.query_chunk).sum(), (0, 1, 2))
        queries, keys = np.zeros((1, length, 1, 8), np.float32), np.zeros((1, 1, length, 8), np.float32)
        return products(jax.make_jaxpr(gradient)(queries, keys, keys).jaxpr)

    return flops(visible.reach()) / flops((None, None))


def test_the_masked_part_of_attention_is_not_computed():
    assert share_computed("causal", None) == share_computed("right-to-left", None) == 9 / 16
    assert share_computed("bidirectional", 65) == (128 + 128) / 2048
    assert share_computed("bidirectional", 65, 8192) == (128 + 128) / 8192
    assert share_computed("causal", 256) == (256 + 128) / 2048


@pytest.mark.parametrize(
    ("direction", "starts", "widths"),
    [
        ("bidirectional", [[4, 12, 32]], [8, 8, 8, 24, 24, 24, 24, 24]),
        ("bidirectional", [[4, 16, 20], [8, 16, 24]], [8, 16, 16, 16, 8, 16, 16, 16]),
        ("causal", [[10]], [8, 8, 16, 8, 16, 16, 24, 24]),
    ],
)
def test_a_chunk_takes_only_the_keys_of_its_own_documents(direction, starts, widths):
    """Eight chunks of four queries, which choose among 8, 16, 24 and 32 keys. Each reports how many it was given."""
    visible = Visibility(direction, None, None, jnp.array([np.searchsorted(row, range(32), "right") for row in starts]))
    q, k = jnp.zeros((len(starts), 32, 1, 1)), jnp.zeros((len(starts), 1, 32, 1))
    found = in_chunks(lambda q, k, *_: q + k.shape[2], q, k, k, visible.reach(), 4, visible.span)
    assert found[0, ::4, 0, 0].tolist() == widths


@pytest.mark.parametrize(("direction", "window"), [("bidirectional", 20), ("bidirectional", None), ("causal", None)])
def test_the_masks_that_cudnn_gets_are_of_one_chunk_and_give_plain_attention(direction, window, monkeypatch):
    """XLA's form of the same function stands in for the kernel."""
    masks, real = [], jax.nn.dot_product_attention

    def stand_in(q, k, v, mask, implementation):
        masks.append(mask.shape[2:])
        return real(q, k, v, mask=mask)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, 771, 1, 8)).astype(np.float32)
    visible = Visibility(direction, window, jnp.array([771, 700]), jnp.arange(2 * 771).reshape(2, -1) // 300)
    found = jax.jit(lambda *qkv: attention.fused(*qkv, visible, Execution(kernel="cudnn")))(q, k, v)
    mask = visible.mask(jnp.arange(771)[None], 771)
    expected = attention.plain(q, k.swapaxes(1, 2), v.swapaxes(1, 2), mask, lambda x: x)
    np.testing.assert_allclose(found[:, :700], expected[:, :700], atol=1e-2 if ON_GPU else 1e-5)
    assert masks and all(queries <= 256 and queries % 2 == keys % 2 == 0 for queries, keys in masks)
    assert not window or all(keys <= 256 + 2 * window for _, keys in masks)
