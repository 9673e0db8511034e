"""`predict` and `embed` give one output for each input, in order, and hold only a chunk of them at a time."""

import dataclasses
import json
import tracemalloc

import numpy as np
import pytest
import tiny
from test_stored import STORED

import gptbert as gb
from gptbert.cli import streaming
from gptbert.cli.main import main
from gptbert.data.io.source import Source

MODELS = STORED / "2/models"


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch, tmp_path):
    monkeypatch.setattr(streaming, "CHUNK_EXAMPLES", 2)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def call(capsys):
    def run(*words):
        capsys.readouterr()
        main(list(map(str, words)))
        return capsys.readouterr().out

    return run


def written(path):
    with open(path) as file:
        return [json.loads(line) for line in file]


@pytest.mark.parametrize(
    ("name", "content", "flags", "texts"),
    [
        ("a.txt", "Sentence\n\ndog\n", [], ["Sentence", "", "dog"]),
        ("a.txt", "\nlabel\nfox\n \n", [], ["", "label", "fox", ""]),
        ("a.csv", 'text\nfox\n""\n\ntext\n', [], ["fox", "", "", "text"]),
        ("a.jsonl", '{"text": "fox"}\n{"text": null}\n{"text": "dog"}\n', [], ["fox", "", "dog"]),
        (
            "a.label",
            "1 a dog\n2 a fox\n3 cat\n",
            ["--columns", "id", "text", "--separator", " "],
            ["a dog", "a fox", "cat"],
        ),
    ],
)
def test_one_output_for_each_input(name, content, flags, texts, call, tmp_path):
    (tmp_path / name).write_text(content)
    model, given = gb.load(MODELS / "classify"), ["--model", MODELS / "classify", "--data", name, *flags]
    call("embed", *given, "--out", "a.npy")
    np.testing.assert_allclose(np.load("a.npy"), model.embed(texts).vectors, atol=1e-5)
    found = json.loads(call("predict", *given, "--out", "out.jsonl", "--json"))["predictions"]
    assert [(each["texts"], each["prediction"]) for each in written("out.jsonl")] == [
        ([t], p) for t, p in zip(texts, found, strict=True)
    ]
    for one, other in zip(found, model.predict(texts), strict=True):
        assert one["probabilities"] == pytest.approx(other["probabilities"], abs=1e-5)


def test_a_model_that_adds_no_special_tokens_embeds_an_empty_text_as_its_end_token():
    found = tiny.random_model("gpt").embed(["a", ""])
    assert found.vectors.shape == (2, 16) and found.tokens == [["a"], ["<|endoftext|>"]]


@pytest.mark.parametrize("task", ["tag", pytest.param("translate", marks=pytest.mark.slow)])
def test_other_tasks_print_a_line_for_a_blank_one(task, call, tmp_path):
    (tmp_path / "a.txt").write_text("the dog\n\n\n\na fox\n")
    assert call("predict", "--model", MODELS / task, "--data", "a.txt").count("\n") == 5


@pytest.mark.slow
def test_a_documents_context_reaches_across_chunks(call, tmp_path, monkeypatch):
    model = gb.load(MODELS / "tag")
    dataclasses.replace(model, task=dataclasses.replace(model.task, document_context=True)).save("tagger")
    (tmp_path / "a.conll").write_text("\n\n".join("abcdefg"))

    def probabilities():
        found = json.loads(call("predict", "--model", "tagger", "--data", "a.conll", "--json"))["predictions"]
        return [each["probabilities"][0] for each in found]

    chunked = probabilities()
    monkeypatch.setattr(streaming, "CHUNK_EXAMPLES", 100)
    assert chunked == pytest.approx(probabilities(), abs=1e-6)


def test_a_bad_row_in_a_later_chunk_leaves_the_old_output(call, tmp_path):
    (tmp_path / "a.csv").write_text("id,text\n1,a\n2,b\n3,c\n4\n")
    (tmp_path / "a.npy").write_text("old")
    with pytest.raises(SystemExit):
        call("embed", "--model", MODELS / "classify", "--data", "a.csv", "--out", "a.npy")
    assert (tmp_path / "a.npy").read_text() == "old" and not list(tmp_path.glob("*.partial"))


@pytest.mark.parametrize(
    "task",
    [gb.Classify(), gb.Regress(), gb.MultiLabel(), gb.Choice(), gb.Span(), gb.Tag(), gb.Complete(), gb.Translate()],
)
def test_each_task_reads_inputs_only_as_they_are_used(task, tmp_path):
    record = dict.fromkeys(["text", "context", "prompt", "source"], "a b") | {"question": "Q", "choices": ["x", "y"]}
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(record)}\n" * 300 + "broken\n")
    examples = iter(task.read(Source.of("a.jsonl", labelled=False, streamed=True)))
    assert "a b" in next(examples).texts
    with pytest.raises(gb.UsageError, match="line 301"):
        list(examples)


@pytest.mark.slow
@pytest.mark.parametrize(("command", "out"), [("embed", "a.npy"), ("predict", "a.jsonl")])
def test_memory_does_not_grow_with_the_inputs(command, out, call, tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "CHUNK_EXAMPLES", 128)

    def peak(count):
        (tmp_path / "a.txt").write_text("a dog\n" * count)
        tracemalloc.start()
        try:
            call(command, "--model", MODELS / "classify", "--data", "a.txt", "--out", out)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(128)  # compiles
    assert peak(6400) < peak(640) + 500_000  # the further examples alone would take three times that
