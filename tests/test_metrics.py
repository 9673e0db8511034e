"""Scores by hand."""

import math
import unicodedata

import numpy as np
import pytest
import sacrebleu
from rouge_score import rouge_scorer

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


def matches(text, gold):
    return score_texts("exact_match", [text], [[gold]]).metrics["exact_match"]


@pytest.mark.parametrize(
    "pair",
    [
        "75%|7.5%", "€199|€1.99", "12 F|-12 F", "12 F|−12 F", "$40|-$40", "$40|$-40", "5 kg|.5 kg", "34 cup|3/4 cup",
        "at 130|at 1:30", "15 m|1,5 m", "0125|0,125", "1e4|1e-4", "<8 days|>8 days", "won 21|won 2-1", "x=3|x=-3",
        "气温是4度|气温是-4度", "比分是31|比分是3：1", "1,250|1.250", "第12章节|第1、2章节",
    ],
)  # fmt: skip
def test_different_numbers_do_not_match(pair):
    one, other = pair.split("|")
    assert (matches(one, other), matches(other, one)) == (0, 0)
    assert matches(f"{other.upper()}~", other) == 1


@pytest.mark.parametrize(
    "pair",
    ["The 7.5%.|7.5", "12,500|12500", "$1,250.50|1250.50", "−3|-3", "B-52|b52", "Zoe\u0308|Zoë", "Ro\xadme|Rome"],
)
def test_other_spellings_of_an_answer_match(pair):
    assert matches(*pair.split("|")) == 1


def test_the_official_rules_still_drop_the_signs_in_numbers():
    assert score_texts("squad", ["75%"], [["7.5%"]]).metrics["exact_match"] == 1
    assert answers.cmrc("4度", ["-4度"]) == (1, 1)


def test_f1_counts_the_characters_of_a_script_without_spaces():
    assert score_texts("exact_match", ["น้ำดี"], [["น้ำ"]]).metrics == {"exact_match": 0, "f1": 2 / 3}


@pytest.mark.parametrize(
    "text",
    ["ねこがすきです", "東京都知事選挙です", "ฉันชอบแมวมาก", "ຂ້ອຍມັກແມວ", "ខ្ញុំចូលចិត្តឆ្មា", "ང་ཁྱི་ལ་དགའ།", "我很喜欢猫"],
)
def test_a_perfect_translation_scores_1_in_a_script_without_spaces(text):
    assert score_texts("bleu", [text], [[text]]).metrics["bleu"] == pytest.approx(1)
    assert score_texts("bleu", ["It rains", text], [["It rains"], [text]]).metrics["bleu"] == pytest.approx(1)


def test_japanese_bleu_is_sacrebleus_by_character():
    found, gold = ["私はねこがすきです。", "ガスが出た"], ["私はいぬがすきです。", "ガスが出ました"]
    scores = score_texts("bleu", [unicodedata.normalize("NFD", text) for text in found], [[text] for text in gold])
    assert scores.metrics["bleu"] == pytest.approx(sacrebleu.corpus_bleu(found, [gold], tokenize="char").score / 100)
    assert "characters" in scores.protocol


@pytest.mark.parametrize(
    ("text", "gold", "rouge1"),
    [
        ("मेरा दिल", "मोर दाल", 0),
        ("मेरा दिल", "मेरा घर।", 1 / 2),
        ("น้ำดี", "นำดี", 1 / 2),
        ("می\u200cروم", "می\u200cخورم", 0),
        ("ne\u0301e a\u0300 Paris", "née a Paris", 2 / 3),
        ("Rot\xadterdam", "Rotterdam", 1),
    ],
)
def test_rouge_keeps_marks_and_invisible_characters_inside_words(text, gold, rouge1):
    assert score_texts("rouge", [text], [[gold]]).metrics["rouge1"] == pytest.approx(rouge1)


def test_english_rouge_is_the_usual_one_and_spares_the_other_scripts_among_it():
    text, gold = "Dogs don't run in the café gardens.", "The dog is running to a garden, 3.5 miles off."
    usual = rouge_scorer.RougeScorer(["rouge1"], use_stemmer=True).score(gold, text)["rouge1"].fmeasure
    found = score_texts("rouge", [text] * 20 + ["घर"], [[gold]] * 20 + [["घर"]])
    assert found.metrics["rouge1"] == pytest.approx((20 * usual + 1) / 21) and "unstemmed in 1 " in found.protocol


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
