"""The laptop protocol, shrunk to a few steps."""

import csv
import runpy
import sys
from pathlib import Path

import pytest
import texts

import gptbert as gb

FOLDER = Path(__file__).parent.parent / "experiments"
ON_A_LAPTOP = sorted(path.stem for path in FOLDER.glob("*.py") if "def on_a_laptop" in path.read_text())


@pytest.fixture(scope="module")
def data(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("laptop")
    texts.write_documents(folder / "english_novels", 6, 200)
    for name in ("ud_english_ewt", "peoples_daily_ner", "chnsenticorp", "cmrc2018"):
        (folder / name).symlink_to(real_data / name)
    (folder / "blimp").mkdir()
    (folder / "blimp/transitive.jsonl.gz").symlink_to(real_data / "blimp/transitive.jsonl.gz")
    (folder / "multi30k").mkdir()
    for language in ("en", "de"):
        (folder / f"multi30k/train.{language}.gz").symlink_to(real_data / f"multi30k/val.{language}.gz")
    return folder


@pytest.fixture
def laptop(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    import laptop
    import laptop_data

    tagged, corpus, preset = laptop_data.tagged, laptop_data.corpus, gb.preset

    def few_sentences(data, language):
        longest, count = {"English": (8, 8), "Chinese": (24, 4)}[language]
        return laptop_data.Tagged(
            *([each for each in part if len(each["tags"]) <= longest][:count] for part in tagged(data, language))
        )

    def little_text(data, language):
        if language == "English":
            return corpus(data, language)
        text = "".join(word for part in few_sentences(data, language) for each in part for word in each["tokens"])
        return [{"text": text}] * 9

    shrunk = {"VOCABULARY": 300, "SENTENCES": 4, "BLIMP_PAIRS": 2, "CHECKPOINTS": (0, 1, 2), "SEEDS": 2}
    shrunk["PRETRAINING"] = {"steps": 2, "batch_size": 4, "seq_len": 32, "validation_tokens": 64}
    shrunk["FINE_TUNING"] = {"epochs": 2, "batch_size": 4, "seq_len": 64}
    shrunk["LEARNING_RATES"] = {"fine-tuned": [1e-5, 1e-2], "frozen": [1e-2]}
    for name, value in shrunk.items():
        monkeypatch.setattr(laptop, name, value)
    monkeypatch.setattr(laptop_data, "tagged", few_sentences)
    monkeypatch.setattr(laptop_data, "corpus", little_text)
    narrow = {"gpt": {"width": 16, "heads": 2}, "bert": {"width": 16, "heads": 2}, "lstm": {"width": 16, "cells": 16}}
    monkeypatch.setattr(gb, "preset", lambda name, **own: preset(name, **own | narrow.get(name.split("-")[0], {})))
    return laptop


def test_dev_chooses_the_learning_rate_and_the_table_shows_test(laptop, data, tmp_path):
    from scales import Scale

    scale = Scale("small", str(data), str(tmp_path))
    arms = {"pretrained": laptop.Arm(laptop.GPT), "fresh": laptop.Arm(laptop.GPT, pretrained=False)}
    table = laptop.compare(scale, "arm", arms, [("pretrained", "fresh")], ["tagging", "loss"])
    for label, arm in arms.items():
        tried = laptop.tagging(scale, arm)
        rates = [{"arm": arm.name, "lr": lr} for lr in laptop.LEARNING_RATES["fine-tuned"]]
        best = max(rates, key=lambda each: sum(tried.values(each, "dev").values()))
        assert table.values({"arm": label, "measure": "tagging"}, "test") == tried.values(best, "test")
        assert f"{label}, tagging: {best['lr']}" in str(table)
    losses = table.values({"arm": "pretrained", "measure": "loss"}, "test")
    assert losses[0] != losses[1] and not table.values({"arm": "fresh", "measure": "loss"}, "test")
    assert "pretrained minus fresh, tagging: " in str(table) and "not run" not in str(table)


def test_the_sets_are_apart_and_the_baseline_is_right_by_hand(real_data, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    import laptop_data

    for language, tags in {"English": 17, "Chinese": 7}.items():
        found = laptop_data.tagged(real_data, language)
        pool, dev, test = ({tuple(each["tokens"]) for each in part} for part in found)
        assert not pool & (dev | test) and not dev & test and len(found.tags) == tags
    train = [{"tokens": list("aaabcc"), "tags": list("XXYZYY")}]
    assert laptop_data.commonest_tag_accuracy(train, [{"tokens": list("aabq"), "tags": list("XYZY")}]) == 3 / 4


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_A_LAPTOP)
def test_every_table_runs(name, laptop, data, monkeypatch, tmp_path_factory):
    out = tmp_path_factory.getbasetemp() / "laptop-runs"
    monkeypatch.setattr(sys, "argv", [f"{name}.py", "small", "--data", str(data), "--out", str(out), "--seeds", "1"])
    runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
    rows = list(csv.DictReader((out / f"small/results/{name}.csv").read_text().splitlines()))
    assert sum(bool(row["seed 0"]) and float(row["seed 0"]) >= 0 for row in rows) >= 3
