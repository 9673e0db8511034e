"""The Transformer: sizes, switches, what sees what, initial values and dropout."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny
from own_code import Sandwich

import gptbert as gb
from gptbert.nn.config import Execution
from gptbert.nn.layers import rotate
from gptbert.nn.logits import token_losses
from gptbert.nn.network import Network
from gptbert.nn.randomness import Randomness
from gptbert.store.weights import flatten

TOKENS = np.random.default_rng(0).integers(0, 256, (2, 12))


def states(model, tokens=TOKENS, execution=Execution(), noise=None, **options):  # noqa: B008
    def run(params, tokens):
        return model.network(execution).run(params, lambda network: network(tokens, **options), noise=noise)

    return np.asarray(jax.jit(run)(model.params, tokens))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count"),
    {
        "gpt1": 116_534_784,
        "gpt2-small": 124_439_808,
        "gpt2-medium": 354_823_168,
        "gpt2-large": 774_030_080,
        "gpt2-xl": 1_557_611_200,
        "gpt3-small": 125_226_240,
        "gpt3-medium": 355_871_744,
        "gpt3-large": 760_300_032,
        "gpt3-xl": 1_315_723_264,
        "gpt3-2.7b": 2_651_553_280,
        "gpt3-6.7b": 6_658_404_352,
        "gpt3-13b": 12_853_386_240,
        "gpt3-175b": 174_604_259_328,
        "bert-base": 109_482_240,
        "bert-large": 335_141_888,
    }.items(),
)
def test_presets_have_the_papers_parameter_counts(name, count):
    assert gb.count_parameters(gb.preset(name)) == count


def test_bert_with_its_pretraining_heads():
    assert gb.count_parameters(gb.preset("bert-base"), heads=True) == 110_106_428
    assert gb.count_parameters(gb.preset("bert-large"), heads=True) == 336_226_108


@pytest.mark.parametrize(
    ("family", "direction", "moved"),
    [("gpt", "causal", range(5, 12)), ("gpt", "right-to-left", range(6)), ("bert", "bidirectional", range(12))],
)
def test_changing_a_token_moves_exactly_the_positions_that_see_it(family, direction, moved):
    model, edited = tiny.random_model(family, attention=direction), TOKENS.copy()
    edited[:, 5] += 1
    both = states(model, np.concatenate([TOKENS, edited]))
    assert np.flatnonzero((both[0] != both[2]).any(axis=-1)).tolist() == list(moved)


@pytest.mark.parametrize(
    "change",
    [
        {"norm": "rms"},
        {"norm_position": "post"},
        {"norm_eps": 1e-1},
        {"embedding_norm": True},
        {"activation": "gelu"},
        {"activation": "swiglu"},
        {"positions": "rope"},
        {"window": 3},
        {"bias": False},
        {"heads": 4},
        {"segments": 2},
        {"tied_output": False},
        {"output_bias": True},
        {"output_transform": True},
    ],
    ids=str,
)
def test_each_switch_changes_the_logits_of_the_same_weights(change):
    base, changed = tiny.random_model("gpt"), tiny.random_model("gpt", **change)
    known = flatten(base.params)
    shared = jax.tree_util.tree_map_with_path(
        lambda path, leaf: known.get(jax.tree_util.keystr(path, simple=True, separator="/"), leaf), changed.params
    )
    assert np.abs(dataclasses.replace(changed, params=shared).logits(TOKENS) - base.logits(TOKENS)).max() > 1e-4


def test_rope_depends_on_distance_alone_and_on_its_base():
    q, k = np.random.default_rng(0).normal(size=(2, 1, 1, 1, 8)).astype(np.float32)

    def score(at_q, at_k, base=10_000):
        return float((rotate(q, np.array([[at_q]]), base) * rotate(k, np.array([[at_k]]), base)).sum())

    assert score(7, 3) == pytest.approx(score(24, 20), abs=1e-5)
    assert abs(score(7, 3) - score(7, 4)) > 1e-2 and abs(score(7, 3) - score(7, 3, base=10)) > 1e-2


def test_the_configured_rope_base_is_used():
    usual, other = (tiny.random_model("gpt", positions="rope", rope_base=base) for base in (10_000, 10))
    assert np.abs(usual.logits(TOKENS) - other.logits(TOKENS)).max() > 1e-3


@pytest.mark.parametrize("direction", ["causal", "right-to-left", "bidirectional"])
def test_padding_changes_no_real_position_even_under_dropout(direction):
    model = tiny.random_model("bert", attention=direction, dropout=0.2, attention_dropout=0.2)
    options = {"noise": Randomness.for_step(0, 0, jnp.arange(2)), "lengths_B": np.array([7, 12])}
    short, long = (
        states(model, **options),
        states(model, np.pad(TOKENS, ((0, 0), (0, 9)), constant_values=9), **options),
    )
    np.testing.assert_allclose(long[0, :7], short[0, :7], atol=1e-5)
    np.testing.assert_allclose(long[1, :12], short[1], atol=1e-5)


@pytest.mark.parametrize("kernel", ["plain", "splash"])
def test_editing_one_packed_document_leaves_the_others_alone(kernel):
    model, documents = tiny.random_model("gpt", layers=1), np.repeat([[0, 1, 2]], 4, axis=1).repeat(2, axis=0)
    edited = TOKENS[[0, 0]]
    edited[1, 4:8] += 1
    found = states(model, edited, Execution(kernel=kernel), documents_BT=documents)
    assert np.flatnonzero((found[0] != found[1]).any(axis=-1)).tolist() == [4, 5, 6, 7]


@pytest.mark.parametrize("block", [None, Sandwich])
def test_scanning_and_rematerialising_change_nothing(block):
    model = tiny.random_model("gpt", layers=5, window=3, dropout=0.2, attention_dropout=0.2, block=block)
    noise = Randomness.for_step(1, 2, jnp.arange(2))
    found = states(model, execution=Execution(scan=True, remat=True), noise=noise)
    np.testing.assert_allclose(found, states(model, noise=noise), atol=1e-5)


def test_dropout_differs_by_row_step_seed_layer_site_and_head_and_keeps_the_mean():
    def kept(seed=0, step=0, layer=0, site="a"):
        noise = Randomness.for_step(seed, step, jnp.arange(4)).fork(layer)
        return np.asarray(noise.dropout(jnp.ones((4, 2, 64, 64)), 0.25, site))

    base = kept()
    assert set(np.unique(base)) == {0, np.float32(4 / 3)} and base.mean() == pytest.approx(1, abs=0.01)
    others = [kept(seed=1), kept(step=1), kept(layer=1), kept(site="b"), *(np.roll(base, 1, axis) for axis in range(4))]
    for other in others:
        assert abs(np.corrcoef(base.ravel(), other.ravel())[0, 1]) < 0.025
    assert (Randomness().dropout(jnp.ones((4, 8)), 0.25, "a") == 1).all()


@pytest.mark.parametrize("kind", ["dropout", "attention_dropout"])
def test_identical_rows_are_dropped_differently_in_training_and_not_at_all_in_evaluation(kind):
    model, twins = tiny.random_model("gpt", **{kind: 0.2}), TOKENS[[0, 0]]
    training, evaluation = states(model, twins, noise=Randomness.for_step(0, 0, jnp.arange(2))), states(model, twins)
    assert np.abs(training[0] - training[1]).max() > 0.01
    np.testing.assert_allclose(evaluation[0], evaluation[1], atol=1e-6)


def fresh(name, **changes):
    config = gb.preset(name, width=128, heads=2, vocab_size=1000, context=64, **changes)
    params = jax.jit(lambda: Network(config).initial_params(0, lambda network: network.logits(network(TOKENS))))()
    return config, params, {name: np.asarray(leaf) for name, leaf in flatten(params).items()}


def test_gpt2_starts_as_published():
    config, params, flat = fresh("gpt2-small", layers=2)
    for name in ("attention/output", "mlp/down"):
        assert flat[f"backbone/layer_1/{name}/kernel"].std() == pytest.approx(0.02 / math.sqrt(4), rel=0.03)
    assert flat["backbone/layer_1/mlp/up/kernel"].std() == pytest.approx(0.02, rel=0.03)
    assert flat["backbone/positions/embedding"].std() == pytest.approx(0.01, rel=0.03)
    logits = Network(config).run(params, lambda network: network.logits(network(TOKENS)))
    loss = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], TOKENS[:, 1:]).mean()
    assert loss == pytest.approx(math.log(1000), abs=0.15)


def test_bert_starts_truncated_and_unscaled_and_sinusoids_can_replace_its_positions():
    flat = fresh("bert-base", layers=1, init_std=0.05, init_positions="sinusoid")[2]
    down = flat["backbone/layer_0/mlp/down/kernel"]
    assert np.abs(down).max() <= 0.1 and down.std() == pytest.approx(0.05 * 0.88, rel=0.03)
    np.testing.assert_allclose(
        flat["backbone/positions/embedding"][:, 0], 0.05 * 2**0.5 * np.sin(np.arange(64)), atol=1e-6
    )


@pytest.mark.parametrize("budget", [2**30, 20_000, 0])
def test_logits_in_pieces_give_the_loss_and_gradients_of_whole_logits(budget):
    draws = np.random.default_rng(0)
    inputs = [draws.normal(size=shape).astype(np.float32) for shape in [(3, 11, 8), (200, 8), (200,)]]
    targets, weights = draws.integers(0, 200, (3, 11)), draws.random((3, 11), np.float32)

    def whole(states, table, bias):
        losses = optax.softmax_cross_entropy_with_integer_labels(states @ table.T + bias, targets)
        return 0.5 * (losses * weights).sum(), losses

    def pieces(*inputs):
        total, losses = token_losses(*inputs, targets, weights, Execution(logits_bytes=budget))
        return 0.5 * total, losses

    expected, found = (jax.jit(jax.value_and_grad(f, (0, 1, 2), has_aux=True))(*inputs) for f in (whole, pieces))
    tiny.assert_trees_close(found, expected)
    tiny.assert_trees_close(pieces(*inputs), expected[0])


def test_logits_in_pieces_stay_near_their_budget():
    def temporary_bytes(budget):
        def loss(states, table):
            return token_losses(
                states, table, None, jnp.zeros((4, 256), int), jnp.ones((4, 256)), Execution(logits_bytes=budget)
            )[0]

        lowered = jax.jit(jax.grad(loss, (0, 1))).lower(jnp.ones((4, 256, 8)), jnp.ones((4000, 8)))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(2**20) < 5 * 2**20 < 4 * 256 * 4000 * 4 < temporary_bytes(2**30)


@pytest.mark.parametrize(
    ("ids", "message"),
    [([[1.0, 2.0]], "integers"), ([[259]], "from 0 to 258"), ([[-1]], "from 0"), ([[1] * 33], "context of 32")],
)
def test_bad_ids_are_refused(ids, message):
    with pytest.raises(gb.UsageError, match=message):
        tiny.random_model("gpt").logits(ids)


@pytest.mark.parametrize("tied", [True, False])
def test_adding_tokens_keeps_old_rows_and_old_logits(tied):
    model = tiny.random_model("gpt", tied_output=tied, output_bias=True)
    larger = model.add_tokens(["zebra", "北京"])
    assert larger.tokenizer.encode("a zebra在北京") != model.tokenizer.encode("a zebra在北京")
    assert larger.tokenizer.encode("zebra") == [259] and larger.config.vocab_size == 261
    np.testing.assert_array_equal(larger.params["tokens"]["embedding"][:259], model.params["tokens"]["embedding"])
    np.testing.assert_allclose(larger.logits(TOKENS)[..., :259], model.logits(TOKENS), atol=1e-5)
    assert ("table" in larger.params["lm"]) != tied and len(model.tokenizer) == 259


def test_logits_far_from_zero_lose_no_precision_in_bfloat16():
    """GPT-2's lie near -100."""
    draws = np.random.default_rng(0)
    states, table = (
        jnp.asarray(draws.normal(1, 1, (2, 9, 16)), jnp.bfloat16),
        draws.normal(-6, 0.3, (50, 16)).astype("f"),
    )
    targets, weights = draws.integers(0, 50, (2, 9)), np.ones((2, 9), "f")
    loss = jax.value_and_grad(lambda x: token_losses(x, table, None, targets, weights, Execution()), has_aux=True)
    ((_, rounded), _), ((_, exact), _) = map(jax.jit(loss), (states, states.astype("f")))
    np.testing.assert_allclose(rounded, exact, atol=0.03)
