"""A fine-tuning tokenises its files once, and never trains on rows that are out of date."""

import dataclasses
import json
import os
import shutil

import numpy as np
import pytest
import texts
import tiny

import gptbert as gb
from gptbert.cli.main import main


@pytest.fixture
def settings(tmp_path, own_compilation_cache):
    train, dev = (texts.write_labelled(tmp_path / name, rows) for name, rows in (("train.tsv", 24), ("dev.tsv", 8)))
    model = tiny.random_model("gpt", layers=1)
    return gb.Finetune(model=model, train=train, dev=dev, epochs=1, batch_size=8, cache=tmp_path / "cache")


@pytest.fixture
def tokenised(monkeypatch):
    """The texts that reach a tokenizer in batches."""
    seen, encode = [], gb.Tokenizer.encode_batch
    monkeypatch.setattr(
        gb.Tokenizer, "encode_batch", lambda self, batch: seen.extend(batch * (len(batch) > 1)) or encode(self, batch)
    )
    return seen


def test_a_finished_run_is_recognised_by_its_files_even_without_the_cache(settings, tokenised, tmp_path, capsys):
    first = gb.finetune(run := dataclasses.replace(settings, out=tmp_path / "run"))
    assert len(tokenised) == 24 + 8 and "as the model sees it:\n  [START]" in capsys.readouterr().err
    gb.finetune(dataclasses.replace(settings, out=tmp_path / "other", seed=5, lr=1e-3))
    assert len(tokenised) == 24 + 8 + 8 and "as the model sees it:\n  [START]" in capsys.readouterr().err
    shutil.rmtree(tmp_path / "cache/examples")
    tokenised.clear()
    assert gb.finetune(run).metrics == first.metrics and not tokenised
    assert gb.finetune(dataclasses.replace(run, epochs=2)).step == 6 and len(tokenised) == 24 + 8

    before = settings.train.stat()
    settings.train.write_text(settings.train.read_text().replace("the", "thy", 1))
    os.utime(settings.train, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(gb.UsageError, match=r"train\.fingerprint"):
        gb.finetune(dataclasses.replace(run, epochs=2))


RECORDS = {
    gb.Classify(both_orders=True): [{"text_a": "ab", "text_b": "c" * n, "label": n % 3} for n in range(1, 7)],
    gb.Regress(): [{"text": "a" * n, "score": n / 3} for n in range(1, 7)],
    gb.MultiLabel(): [{"text": "a" * n, "labels": ["x", "y", "z"][n % 3 :]} for n in range(1, 7)],
    gb.Choice(): [{"question": "q" * n, "choices": ["a", "bb", "c"][n % 2 :], "label": "B"} for n in range(1, 7)],
    gb.Tag(): [{"tokens": ["a", "bc"] * n, "tags": ["O", "B-X"] * n} for n in range(1, 7)],
    gb.Span(): [
        {"context": "ab cd " * n, "question": "q", "answers": {"text": ["cd"], "answer_start": [3]}} for n in (1, 9)
    ],
    gb.Complete(): [{"prompt": "a" * n, "target": "b" * n} for n in range(1, 7)],
}


@pytest.mark.parametrize("task", RECORDS, ids=lambda task: type(task).__name__)
def test_stored_rows_give_the_batches_and_the_task_of_a_list_which_is_never_stored(task, settings, tmp_path):
    (file := tmp_path / "train.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RECORDS[task]))
    settings = dataclasses.replace(settings, task=task, dev=None, batch_size=4)
    expected = gb.dataset(dataclasses.replace(settings, train=RECORDS[task]))
    for state in ("new", "stored", "damaged"):
        found = gb.dataset(dataclasses.replace(settings, train=file))
        assert found.task == expected.task and found.record(1) == expected.record(1)
        for step in range(3):
            jointly = zip(sorted(found.batch(step).items()), sorted(expected.batch(step).items()), strict=True)
            for (name, array), (expected_name, expected_array) in jointly:
                assert name == expected_name
                np.testing.assert_array_equal(array, expected_array, strict=True)
        (rows,) = (tmp_path / "cache/examples").glob("*.safetensors")
        if state == "stored":
            rows.write_bytes(rows.read_bytes()[:-4] + b"\xff" * 4)


@pytest.mark.parametrize("change", [{"seq_len": 8}, {"label": "other"}, {"task": gb.Classify(labels=("b", "a", "c"))}])
def test_whatever_changes_the_rows_misses_the_cache(change, settings, tmp_path):
    settings.train.write_text("text\tlabel\tother\n" + "a long text\ta\tb\nanother one\tb\ta\n" * 6)
    settings = dataclasses.replace(settings, dev=None)
    before = gb.dataset(settings).record(1)["train"]
    cached, fresh = (
        gb.dataset(dataclasses.replace(settings, cache=tmp_path / at, **change)) for at in ("cache", "new")
    )
    assert before != cached.record(1)["train"] == fresh.record(1)["train"]


def test_labels_in_a_file_beside_the_named_one_are_read_again(settings, tmp_path):
    (train := tmp_path / "piqa.jsonl").write_text('{"goal": "g", "sol1": "a", "sol2": "b"}\n')
    for label in (0, 1):
        (tmp_path / "piqa-labels.lst").write_text(f"{label}\n")
        data = gb.dataset(dataclasses.replace(settings, task=gb.Choice(), train=train, dev=None))
        assert data.batch(0)["labels"].tolist() == [label]


def test_inspect_shows_the_batch_that_is_trained_on(settings, capsys):
    main(["inspect", "--arch", "bert-tiny", "--tokenizer", "bytes", "--train", str(settings.train), "--limit", "2"])
    assert capsys.readouterr().out.count("\n  [CLS] ") == 2
    shown, batch = gb.inspect(settings, step=2), gb.dataset(settings).batch(1)
    assert [row["ids"][0] for row in shown] == [
        ids[:n].tolist() for ids, n in zip(batch["tokens"], batch["lengths"], strict=True)
    ]
    line = int(shown[0]["where"].rpartition(" ")[2])
    assert shown[0]["label"] in settings.train.read_text().splitlines()[line - 1].split("\t")
