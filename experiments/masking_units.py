"""Masking units in English and Chinese: is n-gram harder than whole word, and that than token? Does it help afterwards?

    python experiments/masking_units.py smoke|small|paper|released
    python experiments/masking_units.py released --tasks "CMRC 2018" \\
        --model google-bert/bert-base-chinese hfl/chinese-bert-wwm

After whole-word BERT and Cui et al.'s Chinese BERT-wwm. smoke: seconds. small: the protocol of laptop.py.
paper: a v5e-8, about three days with its six pretraining runs; Chinese is read from DATA/wikipedia-zh.
"""

import itertools
from typing import Any

import labelled
import laptop
from bert_pretrain import pretrained
from scales import Scale, tabulate

import gptbert as gb

RECIPE = {"epochs": 3, "batch_size": 32, "seq_len": 128, "optimizer": "bert-adam", "lr": 2e-5, "warmup": 0.1}
SPAN_RECIPE = RECIPE | {"seq_len": 384, "lr": 5e-5}
RELEASED = ["google-bert/bert-large-uncased", "google-bert/bert-large-uncased-whole-word-masking"]
UNITS: list[Any] = ["token", "word", "ngram"]
PAPER = {
    "BERT-large, token, published": {"span F1": 0.910},
    "BERT-large, word, published": {"span F1": 0.928},
    "Chinese BERT, token, published": {"span F1": 0.840},
    "Chinese BERT, word, published": {"span F1": 0.847},
}


def tuned(scale: Scale, task: str, **cell: Any) -> float:
    recipe = SPAN_RECIPE if task in ("SQuAD 1.1", "CMRC 2018") else RECIPE
    return labelled.scores(gb.finetune(labelled.settings(scale, task, recipe, **cell)), task)["dev"]


def of_released_models(scale: Scale) -> gb.Table:
    def trial(**cell: Any) -> dict[str, float]:
        return {"span F1": tuned(scale, **cell)}

    tasks = labelled.checked(scale, scale.tasks(["SQuAD 1.1"], ["CMRC 2018"]))
    table = scale.sweep("masking_units", trial, **scale.models(*RELEASED), task=tasks)
    return table.show(title="Masking units").beside(PAPER).noting("All on dev: SQuAD 1.1, and for Chinese CMRC 2018.")


def tasks_in(scale: Scale, language: str) -> dict[str, str]:
    sentiment, spans = {"English": ("SST-2", "SQuAD 1.1"), "Chinese": ("ChnSentiCorp", "CMRC 2018")}[language]
    return {"accuracy": sentiment} | ({"span F1": spans} if scale.is_full else {})


def on_a_laptop(scale: Scale) -> gb.Table:
    arms, contrasts = {}, []
    for language, unit in itertools.product(("English", "Chinese"), UNITS):
        run = laptop.Run(f"bert-{language.lower()}-{unit}", "bert", masking={"unit": unit}, language=language)
        arms[f"{language}, {unit}"] = laptop.Arm(laptop.BERT if (language, unit) == ("English", "token") else run)
        contrasts += [(f"{language}, {unit}", f"{language}, token")] * (unit != "token")
    table = laptop.compare(scale, "unit", arms, contrasts, ["tagging", "probe", "loss"]).show(title="Masking units")
    return table.noting("Each loss is under the row's own masking, so it shows how hard that unit is to predict.")


def experiment(scale: Scale) -> gb.Table:
    if scale.name == "released":
        return of_released_models(scale)
    if scale.name == "small":
        return on_a_laptop(scale)
    if "tasks" in scale.given:
        raise SystemExit("Here --tasks goes with the scale released.")

    def trial(language: str, unit: Any, seed: int, out: Any) -> dict[str, float]:
        corpus: dict[str, Any] = {}
        name = "bert" if (language, unit) == ("English", "token") else f"bert-{language.lower()}-{unit}"
        unseen: dict[str, Any] = {"data": f"{scale.data}/lambada"}
        if language == "Chinese":
            reviews = {"data": f"{scale.data}/chnsenticorp/train.tsv", "text": "text_a", "documents": "file"}
            paper = {"data": f"{scale.data}/wikipedia-zh", "tokenizer": "google-bert/bert-base-chinese"}
            corpus, unseen = (
                paper if scale.is_full else reviews,
                {"data": f"{scale.data}/afqmc/dev.json", "text": "sentence1"},
            )
        model = pretrained(scale, name, objective=gb.Masked(unit=unit), **corpus).model
        found = {}
        for each in UNITS[: scale.pick(1, 3, 3)]:
            objective = gb.Masked(unit=each, sentence_task="none")
            settings = gb.Evaluate(model=model, task=objective, limit=None if scale.is_full else 4, seed=seed, **unseen)
            found[f"loss by {each}"] = gb.evaluate(settings).metrics["mask_loss"]
        for column, task in tasks_in(scale, language).items():
            found[column] = tuned(scale, task, model=model, seed=seed, out=out / column)
        return found

    scale.require("lambada", "afqmc/dev.json", *scale.pick([], [], ["wikipedia-zh"]))
    labelled.checked(scale, [*tasks_in(scale, "English").values(), *tasks_in(scale, "Chinese").values()])
    table = scale.sweep(
        "masking_units", trial, language=["English", "Chinese"], unit=scale.pick(["word"], UNITS, UNITS)
    )
    gaps = [
        f"{language}, {one} less {other}, accuracy: "
        f"{table.difference(arm | {'unit': one}, arm | {'unit': other}, 'accuracy')}."
        for language, arm in ((each, {"language": each}) for each in ("English", "Chinese"))
        for other, one in itertools.pairwise(scale.pick([], UNITS, UNITS))
        if all(cell.state == "done" for cell in table.cells)
    ]
    return (
        table.show(title="Masking units")
        .beside(PAPER)
        .noting(
            *gaps,
            "One pretraining run a row. Losses at [MASK] are on LAMBADA's or AFQMC's texts; seeds draw their masks.",
            "Accuracy: SST-2, ChnSentiCorp. Span F1: SQuAD 1.1, CMRC 2018.",
            labelled.differences(scale),
        )
    )


if __name__ == "__main__":
    tabulate(experiment, "model", "tasks", "precision")
