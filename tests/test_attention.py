"""Plain attention against worked examples, and the fused kernels against plain attention.

On a CPU, Splash runs in Pallas's interpreter. With GPTBERT_TEST_PLATFORM=cuda the same cases run on cuDNN.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

import gptbert as gb
from gptbert.nn import attention
from gptbert.nn.attention import Visibility, choose_kernel
from gptbert.nn.config import Execution
from gptbert.nn.randomness import Randomness

ON_GPU = jax.default_backend() == "gpu"
FUSED = Execution(kernel="cudnn", dtype=jnp.bfloat16) if ON_GPU else Execution(kernel="splash")


def test_worked_example_of_causal_attention():
    scores = jnp.array([[0.5, 1.2, 0.8, 0.3], [1.0, 0.4, 1.5, 0.9], [0.2, 1.1, 0.7, 1.3], [1.4, 0.6, 1.2, 0.5]])
    weights = attention.attention_weights(scores[None, None], Visibility("causal").mask(jnp.arange(4)[None], 4))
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
        wide = (x.astype(jnp.float32) for x in (q, k, v))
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


@pytest.mark.parametrize(("family", "chunk"), [("gpt", 8), ("bert", 5), ("bert", 32)])
def test_recomputing_attention_in_chunks_changes_no_value_gradient_or_dropout_bit(family, chunk):
    model = tiny.random_model(family, attention_dropout=0.3, window=6)
    tokens, lengths = np.arange(63).reshape(3, 21), np.array([21, 9, 0])
    documents, real = np.arange(63).reshape(3, 21) // 8, (np.arange(21) < lengths[:, None])[..., None]

    def results(execution, seed=0):
        def loss(params):
            noise = Randomness.for_step(seed, 0, jnp.arange(3))
            states = model.network(execution).run(
                params, lambda n: n(tokens, lengths, documents_BT=documents), noise=noise
            )
            return (jnp.sin(states) * real).mean()

        return jax.jit(jax.value_and_grad(loss))(model.params)

    stored = results(Execution())
    tiny.assert_trees_close(results(Execution(query_chunk=chunk)), stored, atol=1e-6)
    assert chunk != 8 or abs(results(Execution(), seed=1)[0] - stored[0]) > 1e-4
