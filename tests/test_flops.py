"""A run's training FLOPs, against hand calculations for the tiny models."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny
from test_resuming import interrupt

import gptbert as gb
from gptbert.nn.network import training_flops
from gptbert.store.weights import flatten, unflatten
from gptbert.train.flops import count_flops

BODY, OUTPUT = 2 * (4 * 16 * 16 + 2 * 16 * 24), 16 * len(gb.load_tokenizer("bytes"))  # weights in matrices


def by_hand(length, pairs, predicted, output=OUTPUT):
    return 6 * BODY * length + 2 * 12 * 16 * pairs + 6 * output * predicted


@pytest.mark.parametrize("changes", [{}, pytest.param({"microbatches": 3, "remat": True}, marks=pytest.mark.slow)])
def test_causal_lm_counts_the_same_after_a_resume_however_it_is_computed(changes, corpus, tmp_path):
    step = 4 * by_hand(16, 16 * 17 // 2, 16)
    interrupt(settings := tiny.settings("gpt", corpus, tmp_path, checkpoint_every=2), 4)
    result = gb.pretrain(settings := dataclasses.replace(settings, **changes))
    assert [entry["flops"] for entry in tiny.log(tmp_path)] == [step * n for n in range(1, 7)]
    assert result.resumed_from == 2 and result.flops == gb.pretrain(settings).flops == 6 * step
    assert "flops" not in result.metrics


def test_masked_lm_counts_real_lengths_and_masked_tokens(corpus, tmp_path):
    result, data = gb.pretrain(tiny.settings("bert", corpus, tmp_path)), tiny.dataset("bert", corpus)
    batches = [data.batch(step) for step in range(6)]
    rows = [
        (int(n), int(row.sum())) for each in batches for n, row in zip(each["lengths"], each["scored"], strict=True)
    ]
    pooled = 6 * (16 * 16 + 16 * 2)
    assert result.flops == sum(by_hand(n, n * n, masked, OUTPUT + 16 * 16) + pooled for n, masked in rows)


@pytest.mark.slow
def test_finetuning_counts_both_orders_and_the_auxiliary_lm_loss_and_no_padding(tmp_path):
    train = [{"a": "x" * size, "b": "yy", "label": size % 2} for size in (1, 4, 9)]
    task = gb.Classify(both_orders=True)
    options = {"arch": tiny.arch("gpt"), "tokenizer": "bytes", "epochs": 1, "batch_size": 2}
    result = gb.finetune(gb.Finetune(train=train, text=("a", "b"), task=task, out=tmp_path, **options))
    sequences = 2 * sum(by_hand(n, n * (n + 1) // 2, n - 1, OUTPUT + 3 * 16) for n in (6, 9, 14))
    assert result.flops == sequences + 3 * 6 * 16 * 2


LENGTHS = (11, 5)
TOKENS, CAUSAL_PAIRS = sum(LENGTHS), sum(n * (n + 1) // 2 for n in LENGTHS)
CAUSAL = by_hand(TOKENS, CAUSAL_PAIRS, TOKENS)


def counted(task, family="gpt", frozen=(), padded=16, **changes):
    """Two texts and an empty row, in one micro-batch. Nothing is compiled but the histogram."""
    config = tiny.arch(family, vocab_size=OUTPUT // 16, **changes)
    network, zeros = gb.Model(config, {}, gb.load_tokenizer("bytes"), task).network(), np.zeros((3, padded), np.int32)
    batch = {"tokens": zeros, "targets": zeros, "lengths": np.array([*LENGTHS, 0]), "labels": zeros[:, 0]}
    shapes = flatten(jax.eval_shape(lambda batch: network.initial_params(0, task.loss, batch), batch))
    still = {path: shapes.pop(path) for path in list(shapes) if path.startswith(frozen)}
    found = count_flops(network, task, unflatten(shapes), unflatten(still), jax.tree.map(lambda x: x[None], batch))
    return found and found.total()


class OwnLoss(gb.Causal):
    def loss(self, network, batch):
        logits, real = network.logits(network(batch["tokens"], batch["lengths"])), batch["lengths"] > 0
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
        return {"token_loss": gb.Term(losses.sum(axis=1) @ real, real.sum())}


class OwnBlock(nn.Module):
    """The built-in block's products, with Flax's attention, and recomputed in the backward pass."""

    config: gb.Config

    @nn.compact
    def __call__(self, x, context):
        x += nn.remat(nn.MultiHeadDotProductAttention)(self.config.heads)(x)
        return x + nn.Dense(16)(nn.gelu(nn.Dense(24)(x)))


@pytest.mark.parametrize("padded", [11, 16, 24])  # the last two are also sizes of the model
def test_a_copy_of_the_block_or_the_loss_counts_as_the_built_in_one_at_any_padding(padded):
    assert counted(gb.Causal(), padded=padded) == counted(gb.Causal(), padded=padded, block=OwnBlock) == CAUSAL
    assert counted(OwnLoss(), padded=padded) == CAUSAL + 2 * 2 * len(LENGTHS)  # its last line is a product too


@pytest.mark.parametrize(
    "changes", [{"window": 3}, {"attention": "right-to-left", "activation": "swiglu"}, {"heads": 4, "kv_heads": 2}]
)
def test_the_count_is_the_formula_that_plans_use(changes):
    config = tiny.arch("gpt", vocab_size=OUTPUT // 16, **changes)
    assert counted(gb.Causal(), **changes) == sum(training_flops(config, n, n) for n in LENGTHS)


def test_frozen_weights_save_their_own_gradient_and_frozen_lower_layers_the_whole_backward_pass():
    assert counted(gb.Causal(), frozen=("backbone/layer_0",)) == CAUSAL - 2 * BODY // 2 * TOKENS
    forward_only = (4 * BODY // 2 + 2 * OUTPUT) * TOKENS + 8 * 16 * CAUSAL_PAIRS
    lower = ("tokens", "backbone/positions", "backbone/layer_0")
    assert counted(gb.Causal(), frozen=lower) == CAUSAL - forward_only


def test_a_head_pays_for_the_layers_that_it_reads():
    one_layer, head = by_hand(TOKENS, sum(n * n for n in LENGTHS), 0) // 2, 6 * 16 * 2 * len(LENGTHS)
    assert counted(gb.Classify(labels=("a", "b"), head_layers=(1,)), "bert") == one_layer + head
    pooler = 6 * 16 * 16 * len(LENGTHS)
    assert counted(gb.Classify(labels=("a", "b")), "bert") == 2 * one_layer + pooler + head


def test_an_lstm_counts_each_step_of_its_loop():
    assert counted(gb.Causal(), "lstm") == 6 * TOKENS * (2 * (2 * 16 * 4 * 24 + 24 * 16) + OUTPUT)


class Taught(gb.Causal):
    def auxiliary_models(self, config):
        return {"teacher": gb.Auxiliary(config)}

    def loss(self, network, batch):
        teacher = network.model("teacher")
        return super().loss(network, batch | {"targets": teacher.logits(teacher(batch["tokens"])).argmax(axis=-1)})


def test_a_model_that_no_gradient_reaches_costs_a_third():
    assert counted(Taught()) == CAUSAL + CAUSAL // 3


class Unusual(nn.Module):
    config: gb.Config
    kind: str = ""

    @nn.compact
    def __call__(self, x, context):
        if self.kind == "convolution":
            return nn.Conv(16, (3,), feature_group_count=2, padding="CAUSAL")(x)
        experts = self.param("experts", nn.initializers.zeros, (4, 16, 16))
        if self.kind == "sorted experts":
            return jax.lax.ragged_dot(x.reshape(-1, 16), experts, jnp.full(4, x.size // 64)).reshape(x.shape)
        if self.kind == "gathered experts":
            return jnp.einsum("btd,btdf->btf", x, experts[x[..., :4].argmax(axis=-1)])
        return jax.lax.cond(x.sum() > 0, lambda: x @ experts[0], lambda: x)


@pytest.mark.parametrize(
    ("kind", "weights"), [("convolution", 3 * 8 * 16), ("sorted experts", 256), ("gathered experts", 256)]
)
def test_a_token_pays_for_the_weights_that_it_meets(kind, weights):
    found = counted(gb.Causal(), padded=12, block=Unusual, block_options={"kind": kind})
    assert found == 6 * TOKENS * (2 * weights + OUTPUT)


def test_there_is_no_count_where_it_would_be_a_guess():
    assert counted(gb.Causal(), block=Unusual, block_options={"kind": "branch"}) is None
