"""A run's training FLOPs, against hand calculations for the tiny models."""

import dataclasses

import pytest
import tiny
from test_resuming import interrupt

import gptbert as gb
from gptbert.train.flops import is_countable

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
    assert result.flops == sum(by_hand(n, n * n, masked, OUTPUT + 16 * 16) for n, masked in rows)


@pytest.mark.slow
def test_finetuning_counts_both_orders_and_the_auxiliary_lm_loss_and_no_padding(tmp_path):
    train = [{"a": "x" * size, "b": "yy", "label": size % 2} for size in (1, 4, 9)]
    task = gb.Classify(both_orders=True)
    options = {"arch": tiny.arch("gpt"), "tokenizer": "bytes", "epochs": 1, "batch_size": 2}
    result = gb.finetune(gb.Finetune(train=train, text=("a", "b"), task=task, out=tmp_path, **options))
    assert result.flops == 2 * sum(by_hand(n, n * (n + 1) // 2, n - 1, OUTPUT + 3 * 16) for n in (6, 9, 14))


class OwnLoss(gb.Causal):
    def loss(self, network, batch):
        return super().loss(network, batch)


class OwnTerms(gb.Classify):
    def terms(self, logits, batch):
        return super().terms(logits, batch)


@pytest.mark.parametrize(
    ("family", "task", "freeze", "counted"),
    [
        ("bert", OwnTerms(), (), True),
        ("gpt", OwnLoss(), (), False),
        ("lstm", gb.Causal(), (), False),
        ("gpt", gb.Causal(), ("layer_0",), False),
        ("bert", gb.Classify(head_kind="bilstm"), (), False),
        ("bert", gb.Classify(head_layers=(1,)), (), False),
    ],
)
def test_there_is_no_count_where_it_would_be_a_guess(family, task, freeze, counted):
    assert is_countable(gb.nn.Network(tiny.arch(family)), task, freeze, {}) == counted
