"""Windows and decoding: gold logits must come back as the gold answers, whatever the windows."""

import dataclasses

import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

import gptbert as gb
from gptbert.data.io.source import Source
from gptbert.metrics.entities import entities_in
from gptbert.tasks.base import Layout
from gptbert.tasks.formats import with_format_tokens

quick = settings(max_examples=60, deadline=None, derandomize=True)
LAYOUTS = {
    family: Layout(tiny.arch(family), with_format_tokens(gb.load_tokenizer("bytes"), tiny.arch(family)), 24)
    for family in ("gpt", "bert")
}


def peaks(row, start, end, height=9):
    logits = np.zeros((24, 2))
    logits[start, 0] = logits[end, 1] = height
    return logits


@quick
@given(st.sampled_from(list(LAYOUTS)), st.text("ab é", min_size=1, max_size=90), st.integers(0, 18))
def test_every_token_is_in_a_window_and_central_in_exactly_one(family, passage, overlap):
    rows = gb.Span(overlap=overlap).encode([gb.Span().example(("Q?", passage), "")], LAYOUTS[family], False)
    central = [row.arrays["tokens"][row.origin.first : -1][row.origin.central_N] for row in rows]
    assert bytes(np.concatenate(central).tolist()) == passage.encode()
    assert all(len(row.arrays["tokens"]) <= 24 for row in rows)


@quick
@given(st.sampled_from(list(LAYOUTS)), st.integers(0, 60), st.integers(0, 60), st.integers(8, 18))
def test_gold_spans_fed_as_predictions_score_100(family, before, after, overlap):
    rows = [("Q?", "x" * before + " é1 " + "y" * after, "é1"), ("Q?", "z" * 40, [])]
    examples = gb.Span().read(Source.of(rows))
    task = gb.Span(overlap=overlap).fitted(examples, LAYOUTS[family].config)
    rows = task.encode(examples, LAYOUTS[family], True)
    predictions = task.decode(
        [
            peaks(row, row.arrays["starts"], row.arrays["ends"]) - 5 * (np.arange(24) == row.origin.null)[:, None]
            for row in rows
        ],
        rows,
        examples,
    )
    assert task.unanswerable and [(each["answer"], each["start"]) for each in predictions] == [
        ("é1", before + 1),
        ("", None),
    ]
    assert set(task.score(predictions, examples).metrics.values()) == {1}


def test_an_answer_is_never_in_the_question_reversed_or_too_long():
    task, examples = gb.Span(max_answer_tokens=3), [gb.Span().example(("Who?", "abcdefgh"), "")]
    (row,) = task.encode(examples, LAYOUTS["bert"], False)
    logits = peaks(row, 1, 2, 99) + peaks(row, 12, 7, 8) + peaks(row, 6, 11, 9) + peaks(row, 0, 0, 99)
    (found,) = task.decode([logits], [row], examples)
    assert found["answer"] == "ab" and sum(each["probability"] for each in found["candidates"]) == pytest.approx(1)
    with pytest.raises(gb.UsageError, match="lower overlap"):
        gb.Span(overlap=17).encode([task.example(("Who?", "x" * 30), "")], LAYOUTS["bert"], False)


def test_the_no_answer_threshold_is_tuned_for_f1():
    examples = gb.Span().read(Source.of([("Q", "x y", "x"), ("Q", "x y", "x"), ("Q", "x y", []), ("Q", "x y", [])]))
    predictions = [{"null_lead": lead, "candidates": [{"answer": "x"}]} for lead in (-5, -3, -2, 4)]
    assert gb.Span(unanswerable=True).calibrated(predictions, examples).null_threshold == -2.5
    assert gb.Span(unanswerable=True, null_threshold=1).calibrated(predictions, examples).null_threshold == 1


def test_a_threshold_is_not_scored_on_the_questions_that_tuned_it_under_the_usual_name():
    def questions(name):
        return gb.Span().read(Source.of([(f"{name}{n}", "x y", "x" if n < 2 else []) for n in range(4)]))

    leads = {-5: "x", -3: "x", -2: "", 4: ""}  # and the answers with the tuned threshold, -2.5
    predictions = [{"null_lead": lead, "candidates": [{"answer": "x"}], "answer": text} for lead, text in leads.items()]
    task = gb.Span(unanswerable=True).calibrated(predictions, questions("dev"))
    on_dev, on_test = (task.score(predictions, questions(name)) for name in ("dev", "test"))
    assert (on_dev.metrics["f1"], on_dev.metrics["exact_match"], on_dev.metrics["tuned_f1"]) == (0.75, 0.75, 1)
    assert on_test.metrics["f1"] == 1 and "tuned_f1" not in on_test.metrics
    assert task.score(predictions[1:], questions("dev")[1:]).metrics["f1"] == 2 / 3
    assert dataclasses.replace(task, tuned=True).score(predictions, questions("test")).metrics == on_dev.metrics


def test_every_scheme_gives_the_same_entities():
    wanted = [("PER", 0, 1), ("PER", 1, 4), ("creative-work", 4, 5)]
    for roles in ("BBIIB", "IBIII", "SBIES", "SBMES", "UBILU"):
        assert entities_in([*map("{}-{}".format, roles, ["PER"] * 4 + ["creative-work"]), "O"]) == wanted
    assert entities_in(list("BESBME")) == [("", 0, 2), ("", 2, 3), ("", 3, 6)]


def gold_logits(rows, task):
    return [np.eye(task.width)[row.arrays["labels"]] * 9 for row in rows]


WORDS = st.tuples(st.text("abé", min_size=1, max_size=8), st.sampled_from(["O", "B-X", "I-X"]))


@quick
@given(
    st.sampled_from(list(LAYOUTS)),
    st.booleans(),
    st.lists(st.lists(WORDS, min_size=1, max_size=14), min_size=1, max_size=4),
)
def test_each_word_is_scored_once_with_or_without_context_from_its_own_document(family, context, sentences):
    rows = [
        {"tokens": [word for word, _ in each], "tags": [tag for _, tag in each], "document": 0} for each in sentences
    ]
    examples = gb.Tag().read(Source.of([*rows, {"tokens": ["Z"], "tags": ["B-X"], "document": 1}]))
    task = gb.Tag(labels=("O", "B-X", "I-X"), document_context=context).fitted(examples, LAYOUTS[family].config)
    rows = task.encode(examples, LAYOUTS[family], True)
    assert sum(row.arrays["scored"].sum() for row in rows) == sum(map(len, sentences)) + 1
    assert all(len(row.arrays["tokens"]) <= 24 for row in rows) and rows[-1].arrays["tokens"][1:-1].tolist() == list(
        b" Z"
    )
    assert not any(ord("Z") in row.arrays["tokens"] for row in rows[:-1])
    predictions = task.decode(gold_logits(rows, task), rows, examples)
    assert [tuple(each["tags"]) for each in predictions] == [each.label for each in examples]
    assert task.score(predictions, examples).metrics["f1"] == 1


@pytest.mark.parametrize(("family", "read", "carrier"), [("bert", " ab cd ef", 4), ("gpt", " ab cd", 6)])
def test_context_comes_from_the_sides_that_the_model_sees(family, read, carrier):
    examples = gb.Tag().read(
        Source.of([{"tokens": [word], "tags": ["O"], "document": 0} for word in ("ab", "cd", "ef")])
    )
    task = gb.Tag(labels=("O", "B-X"), document_context=True).fitted(examples, LAYOUTS[family].config)
    row = task.encode(examples, LAYOUTS[family], False)[1]
    assert bytes(row.arrays["tokens"][1:-1].tolist()).decode() == read and row.origin.tolist() == [carrier]


@pytest.mark.parametrize(
    ("training", "text", "marked", "entity"),
    [
        (["Al", "ran"], "go on, " * 20 + "(Zoë  Zed) ran", "Z", "Zoë  Zed"),
        (list("北京好"), "我们都" * 20 + "去北京了", "北京", "北京"),
    ],
)
def test_an_entity_past_the_first_window_of_raw_text_is_found_once(training, text, marked, entity):
    layout, examples = LAYOUTS["bert"], gb.Tag().read(Source.of([(training, ["I-X", *["O"] * (len(training) - 1)])]))
    task = gb.Tag().fitted(examples, layout.config)
    raw = [task.example(text, ""), task.example(" ", "")]
    rows = task.encode(raw, layout, False)

    def logits(row):
        rest = [bytes(row.arrays["tokens"][at:-1].tolist()).decode(errors="ignore").strip() for at in range(24) if at]
        return np.eye(2)[[1, *(int(not each or each[0] not in marked) for each in rest)]]

    found, blank = task.decode(list(map(logits, rows)), rows, raw)
    assert [(each["text"], each["start"], each["end"]) for each in found["entities"]] == [
        (entity, text.index(entity), text.index(entity) + len(entity))
    ]
    assert task.unit == ("word" if marked == "Z" else "character") and blank["entities"] == []


def test_tags_that_are_not_entities_are_scored_by_accuracy_and_strays_are_refused():
    examples = gb.Tag().read(Source.of([(["a", "b", "c"], ["DET", "NOUN", "X"])]))
    task = gb.Tag().fitted(examples, tiny.arch("bert"))
    assert task.score([{"tags": ["DET", "X", "X"]}], examples).metrics == {"accuracy": 2 / 3}
    with pytest.raises(gb.UsageError, match="Item 0 of the list has the tag 'PER'"):
        gb.Tag().fitted([examples[0]._replace(label=("B-PER", "PER", "O"))], tiny.arch("bert"))
    with pytest.raises(gb.UsageError, match="label 'B-LOC'"):
        dataclasses.replace(task, labels=("O", "B-PER")).encode(
            [examples[0]._replace(label=("S-per", "B-LOC", "O"))], LAYOUTS["bert"], False
        )


def test_n_best_bounds_the_search_and_scoring_chooses_the_rules():
    examples = gb.Span().read(Source.of([("Who?", "abcdefgh", "abcd")]))
    (row,) = gb.Span().encode(examples, LAYOUTS["bert"], False)
    logits = peaks(row, 12, 7, 9) + peaks(row, 6, 13, 8)  # the best start lies after the best end
    found = [gb.Span(n_best=n_best).decode([logits], [row], examples)[0] for n_best in (2, 5)]
    assert [len(each["candidates"]) for each in found] == [2, 5]
    examples = gb.Span().read(Source.of([("Q", "北京大学", "北京大学")]))
    scores = [gb.Span(scoring=rules).score([{"answer": "北京"}], examples).metrics["f1"] for rules in ("squad", "cmrc")]
    assert scores == pytest.approx([0, 2 / 3])


def test_a_tuned_threshold_is_forgotten_when_training_goes_on_or_another_is_given():
    tuned = gb.Span(unanswerable=True, null_threshold=-2.0, tuned=True)
    assert tuned.adjusted({"n_best": 3}, trains_on=False) == dataclasses.replace(tuned, n_best=3)
    assert tuned.adjusted({}, trains_on=True) == gb.Span(unanswerable=True)
    assert tuned.adjusted({"null_threshold": 1}, trains_on=False) == gb.Span(unanswerable=True, null_threshold=1)


@pytest.mark.parametrize("answer", ["गोवे", "Zoe\u0308", "ไม้", "ハ\u309aハ\u309a", "Ro\xadme"])
def test_an_answer_keeps_the_marks_that_the_vocabulary_erases(answer, tmp_path):
    pieces = "[UNK] [CLS] [SEP] in गो ##व zoe ไม ハハ rome"
    (tmp_path / "vocab.txt").write_text(pieces.replace(" ", "\n"), "utf-8")
    layout = Layout(tiny.arch("bert"), gb.load_tokenizer(tmp_path), 24)
    examples = gb.Span().read(Source.of([("Q", f"in {answer}", answer), ("R", f"in {answer} in", answer)]))
    rows = gb.Span().encode(examples, layout, True)
    found = gb.Span().decode([peaks(row, row.arrays["starts"], row.arrays["ends"]) for row in rows], rows, examples)
    assert [each["answer"] for each in found] == [answer] * 2


def test_an_answer_neither_starts_nor_ends_inside_a_character():
    examples = [gb.Span().example(("Q", "aคู่b"), "")]
    (row,) = gb.Span().encode(examples, LAYOUTS["bert"], False)
    vowel = row.origin.first + 4
    assert gb.Span().decode([peaks(row, vowel, vowel)], [row], examples)[0]["answer"] == "คู่"


@pytest.mark.parametrize(
    ("training", "text", "words"),
    [
        (["Al", "ran"], "\ufeffRot\xadterdam نمی\u200cدانم दिल्ली", ["Rot\xadterdam", "نمی\u200cدانم", "दिल्ली"]),
        (["ที่", "นี่"], "น้ำดี ハ\u309aン", ["น้ำ", "ดี", "ハ\u309a", "ン"]),
    ],
)
def test_raw_text_is_tagged_by_whole_words_or_whole_characters(training, text, words):
    task = gb.Tag().fitted(gb.Tag().read(Source.of([(training, ["B-X", "O"])])), tiny.arch("bert"))
    rows = task.encode(raw := [task.example(text, "")], LAYOUTS["bert"], False)
    (found,) = task.decode([np.eye(2)[[0] * 24]] * len(rows), rows, raw)
    assert [each["text"] for each in found["entities"]] == found["words"] == words
