"""The laptop protocol, shrunk to a few steps."""

import csv

import numpy as np
import pytest
import shrinking
import texts

import gptbert as gb

FOLDER = shrinking.FOLDER / "laptop"
OTHERS = ["blimp_record", "encoder_or_decoder", "scaling", "tiny_shakespeare", "translator"]
WITH_THE_PEER = ["cola_agreement", "mrpc_agreement"]  # tests/peers runs these
ABLATIONS = sorted({path.stem for path in FOLDER.glob("results/*.md")} - {*OTHERS, *WITH_THE_PEER})


@pytest.fixture(scope="module")
def data(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("laptop")
    texts.write_documents(folder / "english_novels", 6, 200)
    for name in ("ud_english_ewt", "peoples_daily_ner", "chnsenticorp", "cmrc2018", "tinyshakespeare"):
        (folder / name).symlink_to(real_data / name)
    (folder / "blimp").mkdir()
    (folder / "blimp/transitive.jsonl.gz").symlink_to(real_data / "blimp/transitive.jsonl.gz")
    (folder / "multi30k").mkdir()
    for language in ("en", "de"):
        for split in ("train", "test_2016_flickr"):
            (folder / f"multi30k/{split}.{language}.gz").symlink_to(real_data / f"multi30k/val.{language}.gz")
    return folder


@pytest.fixture
def laptop(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    import protocol as laptop
    import sentences

    tagged, corpus, preset = sentences.tagged, sentences.corpus, gb.preset

    def few_sentences(data, language):
        longest, count = {"English": (8, 8), "Chinese": (24, 4)}[language]
        return sentences.Tagged(
            *([each for each in part if len(each["tags"]) <= longest][:count] for part in tagged(data, language))
        )

    def little_text(data, language):
        if language == "English":
            return corpus(data, language)
        text = "".join(word for part in few_sentences(data, language) for each in part for word in each["tokens"])
        return [{"text": text}] * 9

    shrunk = {"VOCABULARY": 300, "SENTENCES": 4, "BLIMP_PAIRS": 2, "CHECKPOINTS": (0, 1, 2)}
    shrunk["PRETRAINING"] = {"steps": 2, "batch_size": 4, "seq_len": 32, "validation_tokens": 64}
    shrunk["FINE_TUNING"] = {"epochs": 2, "batch_size": 4, "seq_len": 64}
    shrunk["LEARNING_RATES"] = {"fine-tuned": [1e-5, 1e-2], "frozen": [1e-2]}
    for name, value in shrunk.items():
        monkeypatch.setattr(laptop, name, value)
    monkeypatch.setattr(sentences, "tagged", few_sentences)
    monkeypatch.setattr(sentences, "corpus", little_text)
    narrow = {"gpt": {"width": 16, "heads": 2}, "bert": {"width": 16, "heads": 2}, "lstm": {"width": 16, "cells": 16}}
    monkeypatch.setattr(gb, "preset", lambda name, **own: preset(name, **own | narrow.get(name.split("-")[0], {})))
    return laptop


@pytest.mark.slow
def test_dev_chooses_the_learning_rate_and_the_table_shows_test(laptop, data, tmp_path):
    from papers import Arguments

    arguments = Arguments(str(data), str(tmp_path), seeds=2)
    arms = {"pretrained": laptop.Arm(laptop.GPT), "fresh": laptop.Arm(laptop.GPT, pretrained=False)}
    table = laptop.compare(arguments, "arm", arms, [("pretrained", "fresh")], ["tagging", "loss"])
    for label, arm in arms.items():
        tried = laptop.tagging(arguments, arm)
        rates = [{"arm": arm.name, "lr": lr} for lr in laptop.LEARNING_RATES["fine-tuned"]]
        best = max(rates, key=lambda each: sum(tried.values(each, "dev").values()))
        assert table.values({"arm": label, "measure": "tagging"}, "test") == tried.values(best, "test")
        assert f"{label}, tagging: {best['lr']}" in str(table)
    losses = table.values({"arm": "pretrained", "measure": "loss"}, "test")
    assert losses[0] != losses[1] and not table.values({"arm": "fresh", "measure": "loss"}, "test")
    assert "pretrained minus fresh, tagging: " in str(table) and "not run" not in str(table)


def test_the_sets_are_apart_and_the_baseline_is_right_by_hand(real_data, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    import sentences

    for language, tags in {"English": 17, "Chinese": 7}.items():
        found = sentences.tagged(real_data, language)
        pool, dev, test = ({tuple(each["tokens"]) for each in part} for part in found)
        assert not pool & (dev | test) and not dev & test and len(found.tags) == tags
    train = [{"tokens": list("aaabcc"), "tags": list("XXYZYY")}]
    assert sentences.commonest_tag_accuracy(train, [{"tokens": list("aabq"), "tags": list("XYZY")}]) == 3 / 4


def figures(path):
    return [float(row["seed 0"]) for row in csv.DictReader(path.read_text().splitlines()) if row["seed 0"]]


@pytest.mark.slow
@pytest.mark.parametrize("name", ABLATIONS)
def test_every_ablation_runs(name, laptop, data, monkeypatch, tmp_path_factory):
    out = tmp_path_factory.getbasetemp() / "laptop-runs"
    shrinking.run(monkeypatch, "laptop/ablations", name, "--data", data, "--out", out, "--seeds", 1)
    assert sum(each >= 0 for each in figures(out / f"laptop/results/{name}.csv")) >= 3


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_every_other_study_runs(name, data, monkeypatch, tmp_path):
    shrinking.shrink(monkeypatch, every_value=name == "encoder_or_decoder")
    shrinking.run(monkeypatch, f"laptop/{name}", "--data", data, "--out", tmp_path, "--seeds", 1)
    assert (found := figures(tmp_path / f"laptop/results/{name}.csv")) and np.isfinite(found).all()


@pytest.mark.parametrize("error", [gb.DivergedError, OSError])
def test_only_a_rate_that_diverges_loses_the_search(error, real_data, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(FOLDER)
    import encoder_or_decoder as study

    def trial(data, arm, steps, lr, seed, out):
        if lr == max(study.PRETRAINING_RATES):
            raise error
        return {name.format(measure): lr for measure in study.RATES for name in ("{} rate", "dev {}", "test {}")}

    monkeypatch.setattr(study, "trial", trial)
    monkeypatch.setattr(study, "WORKERS", 1)
    arguments = study.Arguments(str(real_data), str(tmp_path), seeds=1)
    if error is OSError:
        with pytest.raises(gb.UsageError, match="The search has no result"):
            study.experiment(arguments)
    else:
        table = study.experiment(arguments)
        assert {cell.metrics["test tagging"] for cell in table.cells} == {0.01} and "diverged at 0.03" in str(table)


def test_the_arms_of_encoder_or_decoder_share_all_but_the_objective(data, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    import encoder_or_decoder as study

    shared = study.PRETRAINING | {"data": data / "english_novels"}
    sets = {name: gb.dataset(gb.Pretrain(**shared | arm)) for name, arm in study.ARMS.items()}
    masked = sets["masked"].task.uncorrupted(sets["masked"].batch(3))[0]
    assert (sets["causal"].batch(3)["tokens"][:, :62] == masked[:, 1:-1]).mean() > 0.99
    models = [each.model for each in sets.values()]
    assert len({tuple(model.tokenizer.tokens(range(len(model.tokenizer)))) for model in models}) == 1
    differing = {
        name for model in models for name, own in vars(model.config).items() if own != vars(models[0].config)[name]
    }
    assert differing - {"recipe"} == {"attention", "family", "masks_from_previous"}
