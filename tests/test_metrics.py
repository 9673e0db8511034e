"""Scores by hand."""

import math

import numpy as np
import pytest

import gptbert as gb
from gptbert.data.datasets.examples import Example
from gptbert.metrics import answers
from gptbert.metrics.entities import score_entities
from gptbert.metrics.generated import score_texts
from gptbert.metrics.scores import of_sums


def test_squads_rules():
    assert answers.squad("The  Eiffel-Tower!", ["a eiffeltower", "x"]) == (1, 1)
    assert answers.squad("big big dog", ["small cat", "the big dog"]) == (0, 0.8)
    assert [answers.squad(*pair) for pair in [("", []), ("x", []), ("", ["x"]), ("", ["the"])]] == [
        (1, 1),
        (0, 0),
        (0, 0),
        (1, 1),
    ]


def test_cmrcs_rules_take_the_longest_common_run():
    assert answers.cmrc("《北京》。", ["北京"]) == (1, 1)
    assert answers.cmrc("北京和上海市", ["上海市北京"]) == (0, 2 * 3 / (6 + 5))
    assert answers.cmrc("2008年New York", ["在2008年new"]) == (0, 2 * 3 / (4 + 4))


def test_short_and_numeric_answers_are_not_normalised_away():
    found = score_texts("exact_match", ["", "a", "5", "-5.", "15"], [["A"], ["A"], ["-5"], ["-5"], ["1.5"]])
    assert found.metrics["exact_match"] == 2 / 5 and "1 answer(s) are empty" in found.protocol


def test_bleu_is_pooled_over_the_corpus():
    found = score_texts("bleu", ["a b c d e", "f g h x"], [["a b c d e"], ["f g h i j"]])
    assert found.metrics["bleu"] == pytest.approx(math.exp(1 - 10 / 9) * (8 / 9 * 6 / 7 * 4 / 5 * 2 / 3) ** 0.25)


def test_rouge_reads_scripts_other_than_latin():
    assert score_texts("rouge", ["北京很好"], [["北京好"]]).metrics == pytest.approx(
        {"rouge1": 6 / 7, "rouge2": 2 / 5, "rougeL": 6 / 7}
    )


def test_an_entity_needs_its_type_and_both_ends():
    found = score_entities([["B-a", "O", "B-b", "B-c"], ["S-A"]], [["B-a", "I-a", "B-c", "B-c"], ["I-a"]])
    assert (
        found.metrics == {"f1": 0.5, "precision": 0.5, "recall": 0.5} and found.details["types"]["c"]["recall"] == 0.5
    )


def test_correlations_with_ties_and_with_constant_predictions():
    def score(values):
        return gb.Regress().score(
            [{"value": value} for value in values], [Example(("",), gold) for gold in (1, 2, 3, 6)]
        )

    found = score([1, 1, 2, 4]).metrics
    assert found == pytest.approx({"pearson": 9 / math.sqrt(6 * 14), "spearman": math.sqrt(0.9), "squared_error": 1.5})
    assert score([2] * 4).metrics["pearson"] == 0 and "constant" in score([2] * 4).protocol


def test_resampling_gives_a_means_standard_error():
    values = np.random.default_rng(0).normal(0, 3, 900)
    found = of_sums(np.stack([values, np.ones(900)], 1), lambda total, count: {"mean": total / count}, "")
    assert found.standard_errors["mean"] == pytest.approx(0.1, rel=0.12)


@pytest.mark.parametrize(
    ("convention", "figures", "expected"),
    [
        ("bert", [84.6, 83.4, 71.2, 90.5, 93.5, 52.1, 85.8, 88.9, 66.4], 79.6),
        ("gpt1", [82.1, 81.4, 70.3, 88.1, 91.3, 45.4, 82.0, 82.3, 56.0], 74.7),
    ],
)
def test_glue_averages_are_the_papers(convention, figures, expected):
    tasks = ["mnli_matched", "MNLI-mm", "qqp", "qnli", "sst2", "cola", "stsb", "mrpc", "rte"]
    names = [
        "accuracy",
        "accuracy",
        "f1",
        "accuracy",
        "accuracy",
        "matthews",
        {"bert": "spearman", "gpt1": "pearson"}[convention],
        "f1",
        "accuracy",
    ]
    metrics = {task: {name: figure} for task, name, figure in zip(tasks, names, figures, strict=True)}
    assert gb.glue.average(metrics, convention) == pytest.approx(expected, abs=0.06)
    with pytest.raises(gb.UsageError, match="WNLI accuracy"):
        gb.glue.average(metrics)


def test_glues_official_average_counts_each_task_once():
    each = {"accuracy": 0.9, "f1": 0.7, "matthews": 0.3, "pearson": 0.5, "spearman": 0.7}
    metrics = dict.fromkeys(["CoLA", "SST-2", "MRPC", "STS-B", "QQP", "MNLI-m", "QNLI", "RTE", "WNLI"], each)
    assert gb.glue.average(metrics | {"MNLI-mm": {"accuracy": 0.1}}) == pytest.approx(
        (0.3 + 4 * 0.9 + 2 * 0.8 + 0.6 + 0.5) / 9
    )
