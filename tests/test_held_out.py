"""What is scored is not trained on, and where it is, the count follows the score."""

import contextlib
import csv
import io
import json
import os

import numpy as np
import pytest
import tiny

import gptbert as gb
from gptbert.data.io.source import Source
from gptbert.data.tokens.corpus import Corpus
from gptbert.recipes.corpora import Corpora, splits_of
from gptbert.store.files import output_file


def write(path, texts, labels=("dog", "fox")):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("text\tlabel\n" + "".join(f"{text}\t{labels[n % 2]}\n" for n, text in enumerate(texts)))
    return path


def numbered(name, count):
    return [f"{name} {number}" for number in range(count)]


def run(**changes):
    return gb.Finetune(**{"arch": tiny.arch("bert", layers=1), "tokenizer": "bytes", "epochs": 1} | changes)


def files_read(settings):
    return {os.path.basename(each["where"].split(",")[0]) for each in gb.inspect(settings)}


@pytest.fixture
def folder(tmp_path):
    for name, word in {"train": "plain", "dev": "zzzz", "test": "qqqq"}.items():
        write(tmp_path / "data" / f"{name}.tsv", numbered(word, 8))
    return tmp_path / "data"


def test_a_folder_or_a_glob_gives_no_held_out_file(folder, tmp_path):
    (link := tmp_path / "link.tsv").symlink_to(folder / "test.tsv")
    dev = os.path.relpath(folder / "dev.tsv")
    for train in (folder, f"{folder}/*.tsv", tmp_path / "data/../data"):
        assert files_read(run(train=train, dev=dev, test=link)) == {"train.tsv"}
    assert files_read(run(train=folder, test={"a": f"{folder}/te*"})) == {"train.tsv", "dev.tsv"}
    with pytest.raises(gb.UsageError, match=r"Every file of .* is held out"):
        gb.dataset(run(train=f"{folder}/d*", test=folder))


def test_what_is_named_for_both_is_trained_on(folder):
    assert files_read(run(train=folder / "dev.tsv", dev=folder / "dev.tsv")) == {"dev.tsv"}
    assert files_read(run(train=folder, dev=folder, test=folder / "test.tsv")) == {"train.tsv", "dev.tsv"}


def test_every_reader_leaves_held_out_files_out(tmp_path):
    rows = {
        gb.Choice(): {"question": "q", "choices": ["a", "b"], "label": "A"},
        gb.Tag(): {"tokens": ["a"], "tags": ["O"]},
        gb.Span(): {"question": "q", "context": "a", "answer": "a"},
        gb.Complete(): {"prompt": "q", "target": "a"},
    }
    for task, row in rows.items():
        for name in ("train", "test"):
            (tmp_path / f"{name}.jsonl").write_text(json.dumps(row))
        (example,) = task.read(Source.of(tmp_path).without([Source.of(tmp_path / "test.jsonl")]))
        assert "train.jsonl" in example.where


def test_a_new_vocabulary_learns_no_held_out_text(folder):
    def tokens(**held_out):
        settings = run(arch=tiny.arch("bert", vocab_size=200), tokenizer="wordpiece", train=folder, **held_out)
        tokenizer = gb.dataset(settings).model.tokenizer
        return set(tokenizer.tokens(range(len(tokenizer))))

    assert {"plain", "zzzz", "qqqq"} <= tokens()
    assert {"plain", "zzzz", "qqqq"} & tokens(dev=folder / "dev.tsv", test=folder / "test.tsv") == {"plain"}


def test_a_test_file_chooses_no_model_and_cannot_be_declared_after_it_was_trained_on(folder, tmp_path):
    settings = {"train": folder, "dev": f"{folder}/[dt]e*", "out": tmp_path / "run"}
    result = gb.finetune(run(**settings, test=folder / "test.tsv"))
    assert result.count == 8 and "also in" not in result.protocol
    gb.finetune(run(train=folder, out=tmp_path / "all"))
    with pytest.raises(gb.UsageError, match=r"train\.rows: 24 -> 16"):
        gb.finetune(run(train=folder, out=tmp_path / "all", test=folder / "test.tsv"))


def test_a_stored_run_keeps_its_files_and_its_batches(folder, tmp_path):
    """Its record is as an earlier release left it: grouped by length, and trained on the test set too."""
    first = gb.finetune(run(train=folder, by_length=True, out=tmp_path / "run"))
    with tiny.edited_spec(first.out) as spec:
        spec["rules"]["holds_out_files"] = False
        spec["data"]["carried"]["defaults"].append("by_length")
    again = gb.finetune(run(train=folder, test=folder / "test.tsv", out=first.out))
    assert again.resumed_from == first.step and "8 of the 8 examples are also in the training set" in again.protocol
    assert gb.finetune(run(train=folder, test=folder / "test.tsv", out=first.out, epochs=2)).step == 2
    assert json.loads((first.out / "run.json").read_text())["configuration"]["data"]["by_length"] is True


def test_a_trainer_resumes_a_data_set_on_the_batches_that_it_had(folder, tmp_path):
    def trained(**changes):
        data = gb.dataset(run(train=folder, **changes))
        return gb.Trainer(gb.Training(model=data.model, out=tmp_path / "run"), data.task, data, model=data.model).run()

    steps = trained(by_length=True).step
    with tiny.edited_spec(tmp_path / "run") as spec:  # as if that had been the default
        spec["data"]["carried"]["defaults"].append("by_length")
    assert trained().resumed_from == steps
    with pytest.raises(gb.UsageError, match="by_length: true -> false"):
        trained(by_length=False)


def test_shared_examples_are_counted_in_the_protocol_the_table_and_the_card(tmp_path, capsys):
    train = write(tmp_path / "train.tsv", numbered("plain", 24))
    dev = write(tmp_path / "dev.tsv", ["plain 0", *numbered("zzzz", 7)])
    test = write(tmp_path / "test.tsv", ["PLAIN  1", "plain 2", "plain 2", "zzzz 0", *numbered("qqqq", 4)])
    of_dev = "1 of the 8 examples are also in the training set"
    of_test = "3 of the 8 examples are also in the training set; 1 of the 8 examples are also in the dev set"
    results = []

    def trial(form, seed, out):
        results.append(gb.finetune(run(train=train, dev=dev, test=test, out=tmp_path / "run")))
        return {"bare": results[-1].metrics["test_f1"]} if form == "number" else results[-1]

    gb.sweep(trial, {"form": ["result", "number"]}, seeds=1, out=tmp_path / "sweep")
    table, printed = gb.Table.read(tmp_path / "sweep"), capsys.readouterr().err
    results[0].model.export(tmp_path / "export", run=results[0].out)
    for text in (printed, *(each.protocol for each in results), (tmp_path / "export/README.md").read_text()):
        assert of_dev in text and of_test in text
    assert f"Not held out in accuracy (for result): {of_dev}." in str(table.show("accuracy"))
    assert of_test in table.show("bare").markdown() and of_dev not in table.show("test_accuracy").latex()
    assert next(csv.DictReader(io.StringIO(table.show("test_f1").csv())))["overlap"] == of_test
    for model in (results[0].out, results[0].model, gb.load(results[0].out, step=1)):
        assert gb.evaluate(gb.Evaluate(model=model, data=test)).details["overlap"] == {"examples": 8, "training": 3}
    other = write(tmp_path / "other.tsv", numbered("other", 24))
    assert "training set" not in gb.finetune(run(train=other, dev=dev, test=test, out=tmp_path / "other")).protocol


def test_shots_are_not_drawn_from_the_file_that_is_scored(tmp_path):
    for name in ("train", "test"):
        rows = [{"question": f"{name[:2]}{n}", "choices": ["a", "b"], "label": "A"} for n in range(3)]
        (tmp_path / f"{name}.json").write_text(json.dumps(rows))
    model, files = tiny.random_model("gpt", context=64), {"train": tmp_path, "data": tmp_path / "test.json"}
    assert "drawn from 3 of" in gb.evaluate(gb.Evaluate(model=model, task="piqa", shots=1, **files)).protocol


@pytest.mark.parametrize(
    ("task", "named", "numbers"),
    [
        (gb.Classify, [("a", "real"), ("b", "fake")], [("a", 0), ("b", "1.0")]),
        (gb.MultiLabel, [("a", ["real"]), ("b", ["fake"])], [("a", [0]), ("b", [1])]),
        (gb.Tag, [(["a", "b"], ["real", "fake"])], [(["a", "b"], [0, 1])]),
    ],
)
def test_numbers_name_classes_only_in_a_declared_order(task, named, numbers):
    with pytest.raises(gb.UsageError, match=r"Item 0 .* label 0, .*no declared order.*--labels"):
        gb.dataset(run(task=task(), train=named, dev=numbers))
    assert gb.dataset(run(task=task(labels=("real", "fake")), train=named, dev=numbers)).task.labels[0] == "real"


def test_a_model_knows_that_its_classes_have_no_declared_order(folder, tmp_path):
    numbers = write(tmp_path / "numbers.tsv", numbered("plain", 8), (0, 1))
    model = gb.finetune(run(train=folder, out=tmp_path / "run")).model
    for trained in (model, tmp_path / "run"):
        with pytest.raises(gb.UsageError, match="no declared order"):
            gb.evaluate(gb.Evaluate(model=trained, data=numbers))
    with pytest.raises(gb.UsageError, match="no declared order"):
        gb.dataset(gb.Finetune(model=model, keep_head=True, train=numbers))
    with pytest.raises(gb.UsageError, match="no declared order"):
        gb.finetune(run(train=folder, test=numbers, out=tmp_path / "run"))


def test_a_kept_head_keeps_the_meaning_of_f1(folder, tmp_path):
    first = gb.finetune(run(train=folder / "train.tsv", out=tmp_path / "run")).model
    kept = gb.dataset(gb.Finetune(model=first, keep_head=True, train=folder / "train.tsv"))
    assert first.task.labels == kept.task.labels and first.task.positive is kept.task.positive is None


def test_a_new_vocabulary_learns_from_both_texts_of_a_pair(monkeypatch):
    monkeypatch.setattr("gptbert.recipes.finetuning.SAMPLE_CHARACTERS", 300)
    pairs = [("first", "second", label) for label in "ab" * 20]
    tokenizer = gb.dataset(run(train=pairs, tokenizer="wordpiece")).model.tokenizer
    assert tokenizer.decode(tokenizer.encode("first second")) == "first second"


def test_a_sample_gives_the_units_of_its_own_labels():
    data = gb.dataset(run(task=gb.Regress(), train=[("a", 10.0), ("b", 20.0), ("c", 90.0)], sample=2))
    assert (data.task.label_mean, data.task.label_scale) in [(15, 5), (50, 40), (55, 35)]


@pytest.mark.parametrize(
    "names",
    [
        ["wiki.train.raw", "wiki.test.raw"],
        ["c4-train.00003-of-01024.txt", "c4-validation.00000-of-00008.txt"],
        ["train/1.txt", "test/2.txt"],
    ],
)
def test_a_folder_of_several_splits_is_not_pretrained_on(names, tmp_path):
    def corpus(data, **options):
        return gb.dataset(tiny.settings("gpt", data, None, **options))

    for name in [*names, "the night train.txt", "a test of time.txt"]:
        write(tmp_path / name, numbered(name, 200))
    with pytest.raises(gb.UsageError, match="several splits"):
        corpus(tmp_path)
    assert len(corpus(tmp_path, validation=tmp_path / names[1]).record(1)["sources"]) == 1
    assert len(corpus(f"{tmp_path}/**").record(1)["sources"]) == 1


@pytest.mark.parametrize("weights", [(), (3, 1)])
def test_one_source_does_not_train_on_what_another_holds_out(weights, corpus):
    data = [corpus, min(corpus.iterdir())]
    with pytest.raises(gb.UsageError, match="is in both"):
        gb.dataset(tiny.settings("gpt", data, None, weights=weights))
    assert gb.dataset(tiny.settings("gpt", data, None, weights=weights, holdout=0)).record(1)["sources"]


def test_by_default_a_batch_is_a_random_sample_whatever_the_lengths():
    """The rare class has the long texts, so batches of one length would have all of it or none."""
    rows = [("a" * 28, "rare") if number % 5 == 0 else ("a", "common") for number in range(640)]

    def rare_counts(**changes):
        data = gb.dataset(run(train=rows, **changes))
        return np.array([data.batch(step)["labels"].sum() for step in range(data.steps)])

    assert 0.5 < rare_counts().std() / np.sqrt(32 * 0.2 * 0.8) < 1.5  # the binomial distribution's
    assert set(rare_counts(by_length=True)) == {0, 32}


def test_a_list_of_files_is_not_cut_to_its_first(corpus):
    files = sorted(corpus.iterdir())
    with pytest.raises(gb.UsageError, match="a folder or a glob"):
        gb.dataset(tiny.settings("gpt", [files[:2], files[2:]], None, weights=(3, 1)))


@pytest.mark.parametrize("kind", ["records", "cache", "cache, then text", "many files"])
def test_what_was_trained_on_is_not_held_out_later(kind, corpus, tmp_path):
    def splits(data, earlier=(), **options):
        return splits_of(Corpora.of(tiny.settings("gpt", data, None, **options)), list(earlier), True, True)

    if kind == "many files":
        files = [write(tmp_path / f"{number}.txt", "a") for number in range(600)]
        data, later = tmp_path, {"validation": max(files, key=lambda file: Corpus((file,)).file_marks())}
    else:
        (cache,) = gb.prepare(tiny.settings("gpt", corpus, None, holdout=0))["caches"].values()
        data, later = [{"text": "a dog"}] if kind == "records" else cache, {}
    with pytest.raises(gb.UsageError, match="not held out"):
        splits(corpus if "text" in kind else data, splits(data, holdout=0), **later)


def test_a_chance_match_among_many_files_is_no_overlap(tmp_path, capsys):
    for number in range(200):
        write(tmp_path / f"train/{number}.txt", "a")
        write(tmp_path / f"other/{number}.txt", "ab" if number else "b")
    first, second = (Corpora.of(tiny.settings("gpt", tmp_path / name, None)) for name in ("train", "other"))
    assert len(splits_of(second, splits_of(first, [], True, True), True, True)) == 2
    assert "1 file(s) of" in capsys.readouterr().err


def test_a_cache_is_divided_as_its_text_was(corpus):
    settings = tiny.settings("gpt", corpus, None, documents="line")
    (cache,) = set(gb.prepare(settings)["caches"].values())
    earlier = splits_of(Corpora.of(settings), [], True, True)
    assert splits_of(Corpora.of(tiny.settings("gpt", cache, None)), earlier, True, True) == earlier


@pytest.mark.parametrize("data", ["~/a.jsonl", "~/*.jsonl"])
def test_an_input_in_the_home_folder_is_not_overwritten(data, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.jsonl").touch()
    with pytest.raises(gb.UsageError, match=r"also an input|read as data"):
        output_file("~/a.jsonl", [".jsonl"], data)


@pytest.mark.parametrize(
    ("data", "out", "is_read"),
    [
        ("set", "set/new/a.jsonl", True),
        ("set/*.jsonl", "set/a.jsonl", True),
        ("set/**/*.jsonl", "set/a.jsonl", True),
        ("*.jsonl", "runs/a.jsonl", False),
        ("set", "set2/a.jsonl", False),
    ],
)
def test_answers_are_not_written_where_they_would_be_read_as_data(data, out, is_read, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(gb.UsageError, match="read as data") if is_read else contextlib.nullcontext():
        assert output_file(out, [".jsonl"], data).parent.is_dir()
