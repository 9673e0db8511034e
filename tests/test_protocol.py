"""Test sets and training samples: what a paper's protocol needs of a fine-tuning."""

import collections
import dataclasses
import json

import numpy as np
import pytest
import texts
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

import gptbert as gb
from gptbert.cli.main import main
from gptbert.recipes.sampling import sampled
from gptbert.study.cells import Cell


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("protocol")
    sizes = {"train": 96, "dev": 24, "test": 40}
    return {name: texts.write_labelled(folder / f"{name}.tsv", size, size) for name, size in sizes.items()}


def run(files, out=None, **changes):
    usual = {"arch": tiny.arch("bert"), "tokenizer": "bytes", "batch_size": 8, "epochs": 2, "lr": 1e-2}
    return gb.Finetune(**files | usual | changes, out=out)


def predictions(path):
    return [json.loads(line)["prediction"] for line in path.read_text().splitlines()]


def test_the_test_set_is_scored_with_the_model_that_dev_chose_and_changes_nothing(files, tmp_path):
    chosen = {"keep": "best", "keep_best": "min:validation_accuracy", "epochs": 4, "dev_limit": 10}
    without = gb.finetune(run(files, tmp_path / "without", test=None, **chosen))
    result = gb.finetune(run(files, tmp_path / "with", **chosen))
    assert result.model_step < result.step and result.details["test"]["count"] == 40
    assert {name: result.metrics[name] for name in without.metrics} == without.metrics
    assert tiny.losses(result.out) == tiny.losses(without.out)
    assert not [name for entry in tiny.log(result.out) for name in entry if "test" in name]

    found = gb.evaluate(gb.Evaluate(model=result.out, data=files["test"]))
    assert {name: result.metrics[f"test_{name}"] for name in found.metrics} == found.metrics
    shares = [each["probabilities"]["dog"] for each in predictions(result.out / "test-predictions.jsonl")]
    assert shares == pytest.approx([each["prediction"]["probabilities"]["dog"] for each in found.records], abs=1e-6)
    assert "test_accuracy" in gb.report(result.out, tmp_path / "report.html").read_text()
    with pytest.raises(gb.UsageError, match="must name one of loss, validation_accuracy"):
        gb.finetune(run(files, tmp_path / "chooses", keep_best="max:test_accuracy"))


def test_a_finished_run_gets_a_test_score_once_and_never_a_stale_one(files, tmp_path, monkeypatch):
    out, other = tmp_path / "run", texts.write_labelled(tmp_path / "other.tsv", 9, 5)
    first = gb.finetune(run(files, out, test=None))
    scored = gb.finetune(run(files, out, test=other))
    assert scored.resumed_from == first.step and scored.details["test"]["count"] == 9
    with monkeypatch.context() as patch:
        patch.setattr(gb.Classify, "predict", None)
        assert gb.finetune(run(files, out, test=other)).metrics == scored.metrics

    other.write_text(other.read_text().replace("\tdog", "\tx").replace("\tfox", "\tdog").replace("\tx", "\tfox"))
    flipped = gb.finetune(run(files, out, test=other))
    assert flipped.metrics["test_accuracy"] == pytest.approx(1 - scored.metrics["test_accuracy"])
    gb.finetune(run(files, out, test=None, epochs=3))
    assert not list(out.glob("test*"))


def test_several_test_sets_on_the_command_line_and_one_that_is_not_held_out(files, tmp_path, capsys):
    tiny.random_model("bert").save(tmp_path / "model")
    flags = f"finetune --model {tmp_path}/model --train {files['train']} --dev {files['dev']} --out {tmp_path}/run"
    main([*flags.split(), "--sample", "16", "--test", f"new={files['test']}", f"old={files['dev']}", "--json"])
    printed = capsys.readouterr()
    result = json.loads(printed.out)
    metrics = result["metrics"]
    assert metrics["test_accuracy"] == metrics["test_accuracy/new"] and metrics["test_f1/old"] == metrics["f1"]
    assert result["details"]["test"]["overlap/old"]["dev"] == 24
    assert all("24 of the 24 examples are also in the dev set" in text for text in (result["protocol"], printed.err))
    assert "a random sample of 16" in result["protocol"]


def test_a_test_set_without_labels_is_refused_before_training(files, tmp_path):
    (tmp_path / "test.tsv").write_text("index\tsentence\n0\ta dog\n")
    with pytest.raises(gb.UsageError, match="label"):
        gb.finetune(run(files, tmp_path / "run", test=tmp_path / "test.tsv"))
    assert not (tmp_path / "run" / "run.json").exists()


def test_only_dev_scores_are_called_optimistic():
    scores = {"low": {"accuracy": 0.6, "test_accuracy": 0.9}, "high": {"accuracy": 0.7, "test_accuracy": 0.5}}
    table = gb.Table(cells=tuple(Cell(arm={"lr": lr}, seed=0, state="done", metrics=scores[lr]) for lr in scores))
    best = table.best("lr", on="max:accuracy")
    assert "optimistic" in str(best) and "optimistic" in str(best.show("accuracy")) and "optimistic" not in str(table)
    assert "optimistic" not in (shown := str(best.show("test_accuracy"))) and "0.500" in shown and "best of 2" in shown


def test_a_single_class_on_test_marks_only_the_test_scores(files, tmp_path):
    def trial(seed, out):
        return dataclasses.replace(result, details={"test": {"collapsed": True}})

    result = gb.finetune(run(files, tmp_path / "run"))
    (cell,) = gb.sweep(trial, seeds=1, out=tmp_path / "sweep").cells
    assert set(cell.collapsed) == {"test_accuracy", "test_f1", "test_matthews"}


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.integers(0, 2**32 - 1), st.data())
def test_a_sample_is_stratified_ordered_and_nested(sizes, seed, data):
    strata = [label for label, size in enumerate(sizes) for _ in range(size)]
    count = data.draw(st.integers(len(sizes), len(strata)))
    drawn = sampled(range(len(strata)), count, seed, strata)
    counts = collections.Counter(strata[index] for index in drawn)
    assert drawn == sorted(set(drawn)) and len(drawn) == count and len(counts) == len(sizes)
    if min(sizes) * count >= len(strata):  # no class is raised to its one example
        assert all(abs(counts[label] - size * count / len(strata)) < 1.5 for label, size in enumerate(sizes))
    assert set(drawn) <= set(sampled(range(len(strata)), min(count + 1, len(strata)), seed, strata))


def test_every_example_is_as_likely_to_be_drawn():
    counts = np.bincount([index for seed in range(2000) for index in sampled(range(20), 5, seed, None)])
    assert counts == pytest.approx([500] * 20, abs=4 * np.sqrt(2000 * 0.25 * 0.75))


def test_a_sample_of_a_sorted_file_trains_as_a_file_of_those_examples_would(tmp_path):
    rows = [f"text {number}\t{'dog' if number < 60 else 'fox'}" for number in range(80)]
    (whole := tmp_path / "sorted.tsv").write_text("\n".join(["sentence\tlabel", *rows]))

    def lines(seed):
        seen = gb.inspect(run({"train": whole}, sample=8, seed=seed))
        return sorted(int(each["where"].rpartition(" ")[2]) - 2 for each in seen)

    drawn = lines(1)
    assert sum(number < 60 for number in drawn) == 6 and len(drawn) == 8 and drawn == lines(1) != lines(2)
    (part := tmp_path / "part.tsv").write_text("\n".join(["sentence\tlabel", *(rows[number] for number in drawn)]))
    one = gb.finetune(run({"train": whole}, tmp_path / "one", sample=8, seed=1))
    assert one.loss == gb.finetune(run({"train": part}, tmp_path / "other", seed=1)).loss
    with pytest.raises(gb.UsageError, match="sample"):
        gb.finetune(run({"train": whole}, tmp_path / "one", sample=7, seed=1))
    for count, cause in ((1, "2 classes"), (81, "only 80")):
        with pytest.raises(gb.UsageError, match=cause):
            gb.dataset(run({"train": whole}, sample=count))


def test_a_sample_keeps_the_labels_that_it_lacks():
    sentences = [(["a", "b"], ["O", "B-PER"])] * 200 + [(["c"], ["B-LOC"])]
    assert gb.dataset(run({"train": sentences}, task=gb.Tag(), sample=2)).task.labels == ("B-LOC", "B-PER", "O")
    with pytest.raises(gb.UsageError, match="document_context"):
        gb.dataset(run({"train": sentences}, task=gb.Tag(document_context=True), sample=2))
    texts = [{"text": "a", "labels": ["joy"]}] * 50 + [{"text": "b", "labels": ["joy", "fear"]}]
    seen = gb.inspect(run({"train": texts}, task=gb.MultiLabel(), sample=2))
    assert sorted(len(each["label"]) for each in seen) == [1, 2]
