"""The class names that a Hugging Face data set declares decide what its numbers mean."""

import datasets
import pytest
import tiny

import gptbert as gb
from gptbert import prompting
from gptbert.data.io.source import Source


def labelled(*names):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=list(names)))
    return datasets.Dataset.from_dict({"text": list(names), "label": range(len(names))}, features)


@pytest.mark.parametrize(
    ("own", "declared", "expected"),
    [
        (("CONTRADICTION", "NEUTRAL", "ENTAILMENT"), ("entailment", "neutral", "contradiction"), [2, 1, 0]),
        (("0", "1"), ("1", "2"), [0, 1]),
        (("0", "1"), ("1", "0"), [1, 0]),
        (("LABEL_0", "LABEL_1"), ("bad", "good"), [0, 1]),
    ],
)
def test_each_class_gets_its_own_output(own, declared, expected):
    task = gb.Classify(labels=own)
    assert list(map(task.target, task.read(Source.of(labelled(*declared))))) == expected


def test_a_class_that_the_model_lacks_is_refused():
    task = gb.Classify(labels=("0", "1"))
    with pytest.raises(gb.UsageError, match="not among"):
        task.target(task.read(Source.of(labelled("a", "b", "c")))[2])


def test_tags_have_their_names():
    features = {"tokens": [datasets.Value("string")], "ner_tags": [datasets.ClassLabel(names=["O", "B-PER"])]}
    data = datasets.Dataset.from_dict({"tokens": [["Al", "ran"]], "ner_tags": [[1, 0]]}, datasets.Features(features))
    assert gb.Tag().read(Source.of(data))[0].label == ("B-PER", "O")


def test_choices_in_another_order_than_the_classes_are_refused():
    task = prompting.Prompt(template="{text}:", choices=("Business", "Technology", "World"))
    model, data = tiny.random_model("gpt", layers=1), labelled("World", "Business", "Sci/Tech")
    with pytest.raises(gb.UsageError, match="in the order of the classes: World, Business, Sci/Tech"):
        gb.evaluate(gb.Evaluate(model=model, task=task, data=data))


@pytest.mark.parametrize("names", ["ABC", "123"])
def test_a_choice_may_read_like_a_class_that_only_counts(names):
    rows = {"question": ["Which?"] * 2, "choices": [["x", "y", "z"], [*names[1:], "z"]], "answer": [0, 1]}
    data = datasets.Dataset.from_dict(rows).cast_column("answer", datasets.ClassLabel(names=list(names)))
    assert [example.label for example in gb.Choice().read(Source.of(data))] == [0, 1]


def test_a_stored_run_keeps_its_numbers(tmp_path):
    def tuned(data, out):
        options = {"arch": tiny.arch("bert", layers=1), "tokenizer": "bytes", "epochs": 1}
        return gb.finetune(gb.Finetune(train=data, dev=data, test=data, out=tmp_path / out, **options))

    data = labelled("bad", "good")
    first = tuned(list(data), "stored")
    with tiny.edited_spec(first.out) as spec:
        del spec["data"]["carried"]["names_labels"]
    again = tuned(data, "stored")
    assert (again.resumed_from, again.metrics, again.model.task.labels) == (1, first.metrics, ("0", "1"))
    assert [tuned(data, "new").model.task.labels for _ in range(2)] == [("bad", "good")] * 2
