"""Masking units in English and Chinese: is n-gram harder than whole word, and that than token? Does it help afterwards?

    python experiments/masking_units.py paper|released
    python experiments/masking_units.py released --tasks "CMRC 2018" \\
        --model google-bert/bert-base-chinese hfl/chinese-bert-wwm

After whole-word BERT and Cui et al.'s Chinese BERT-wwm.
paper: a v5e-8, about three days by estimate, with its six pretraining runs. Chinese is read from DATA/wikipedia-zh.
"""

import itertools
from typing import Any

import labelled
from bert_pretrain import pretrained
from command import Arguments, tabulate

import gptbert as gb

RECIPE: Any = {"epochs": 3, "batch_size": 32, "seq_len": 128, "optimizer": "bert-adam", "lr": 2e-5, "warmup": 0.1}
SPAN_RECIPE = RECIPE | {"seq_len": 384, "lr": 5e-5}
RELEASED = ["google-bert/bert-large-uncased", "google-bert/bert-large-uncased-whole-word-masking"]
UNITS: list[Any] = ["token", "word", "ngram"]
TASKS = {
    "English": {"accuracy": "SST-2", "span F1": "SQuAD 1.1"},
    "Chinese": {"accuracy": "ChnSentiCorp", "span F1": "CMRC 2018"},
}
PAPER = {
    "BERT-large, token, published": {"span F1": 0.910},
    "BERT-large, word, published": {"span F1": 0.928},
    "Chinese BERT, token, published": {"span F1": 0.840},
    "Chinese BERT, word, published": {"span F1": 0.847},
}


def tuned(arguments: Arguments, task: str, **cell: Any) -> float:
    recipe = SPAN_RECIPE if task in ("SQuAD 1.1", "CMRC 2018") else RECIPE
    return labelled.scores(labelled.finetune(arguments, task, **recipe, **cell), task)["dev"]


def of_released_models(arguments: Arguments) -> gb.Table:
    def trial(**cell: Any) -> dict[str, float]:
        return {"span F1": tuned(arguments, **cell)}

    labelled.require(arguments, arguments.tasks)
    return arguments.sweep("masking_units", trial, **arguments.models, task=arguments.tasks)


def of_own_models(arguments: Arguments) -> gb.Table:
    def trial(language: str, unit: Any, seed: int, out: Any) -> dict[str, float]:
        name = "bert" if (language, unit) == ("English", "token") else f"bert-{language.lower()}-{unit}"
        corpus: dict[str, Any] = {}
        unseen: dict[str, Any] = {"data": f"{arguments.data}/lambada"}
        if language == "Chinese":
            corpus = {"data": f"{arguments.data}/wikipedia-zh", "tokenizer": "google-bert/bert-base-chinese"}
            unseen = {"data": f"{arguments.data}/afqmc/dev.json", "text": "sentence1"}
        model, found = pretrained(arguments, name, objective=gb.Masked(unit=unit), **corpus).model, {}
        for each in UNITS:
            settings = gb.Evaluate(model=model, task=gb.Masked(unit=each, sentence_task="none"), seed=seed, **unseen)
            found[f"loss by {each}"] = gb.evaluate(settings).metrics["mask_loss"]
        for column, task in TASKS[language].items():
            found[column] = tuned(arguments, task, model=model, seed=seed, out=out / column)
        return found

    if arguments.tasks != ["SQuAD 1.1"]:
        raise SystemExit("Here --tasks goes with released.")
    arguments.require("lambada", "afqmc/dev.json", "wikipedia-zh")
    labelled.require(arguments, [task for own in TASKS.values() for task in own.values()])
    table = arguments.sweep("masking_units", trial, language=list(TASKS), unit=UNITS)
    if arguments.seeds > 1 and all(cell.state == "done" for cell in table.cells):
        for language, (other, one) in itertools.product(TASKS, itertools.pairwise(UNITS)):
            gap = table.difference(
                {"language": language, "unit": one}, {"language": language, "unit": other}, "accuracy"
            )
            table = table.noting(f"{language}, {one} minus {other}, accuracy: {gap}.")
    return table.noting(
        "One pretraining run a row. Losses at [MASK] are on LAMBADA's or AFQMC's texts; seeds draw their masks.",
        "Accuracy: SST-2, ChnSentiCorp.",
    )


def experiment(arguments: Arguments) -> gb.Table:
    table = of_released_models(arguments) if arguments.models else of_own_models(arguments)
    return table.show(title="Masking units").beside(PAPER).noting("All on dev. Span F1: SQuAD 1.1, CMRC 2018.")


if __name__ == "__main__":
    tabulate(experiment, ["SQuAD 1.1"], ["CMRC 2018"], released=RELEASED)
