"""Masking units in English and Chinese: is n-gram harder than whole word, and that than token? Does it help afterwards?

    python experiments/masking_units.py smoke|small|paper

After whole-word BERT and Cui et al.'s Chinese BERT-wwm. smoke: seconds. small: two cores, about an hour.
paper: a v5e-8, about three days with its six pretraining runs; Chinese is read from DATA/wikipedia-zh.
"""

import itertools
from typing import Any

import labelled
from bert_pretrain import pretrained
from scales import Scale, tabulate

import gptbert as gb

UNITS: list[Any] = ["token", "word", "ngram"]
PAPER = {
    "BERT-large, token, published": {"span F1": 0.910},
    "BERT-large, word, published": {"span F1": 0.928},
    "Chinese BERT, token, published": {"span F1": 0.840},
    "Chinese BERT, word, published": {"span F1": 0.847},
}


def experiment(scale: Scale) -> gb.Table:
    def trial(language: str, unit: Any, seed: int, out: Any) -> dict[str, float]:
        corpus: dict[str, Any] = {}
        name = "bert" if (language, unit) == ("English", "token") else f"bert-{language.lower()}-{unit}"
        unseen: dict[str, Any] = {"data": f"{scale.data}/lambada"}
        tasks = {"accuracy": "SST-2", **scale.pick({}, {"entity F1": "WNUT-17"}, {"span F1": "SQuAD 1.1"})}
        if language == "Chinese":
            reviews = {"data": f"{scale.data}/chnsenticorp/train.tsv", "text": "text_a", "documents": "file"}
            paper = {"data": f"{scale.data}/wikipedia-zh", "tokenizer": "google-bert/bert-base-chinese"}
            corpus, unseen = (
                scale.pick(reviews, reviews, paper),
                {"data": f"{scale.data}/afqmc/dev.json", "text": "sentence1"},
            )
            tasks = {
                "accuracy": "ChnSentiCorp",
                **scale.pick({}, {"entity F1": "People's Daily"}, {"span F1": "CMRC 2018"}),
            }
        model = pretrained(scale, name, objective=gb.Masked(unit=unit), **corpus).model
        found = {}
        for each in UNITS[: scale.pick(1, 3, 3)]:
            objective = gb.Masked(unit=each, sentence_task="none")
            settings = gb.Evaluate(model=model, task=objective, limit=scale.pick(4, 500, None), seed=seed, **unseen)
            found[f"loss by {each}"] = gb.evaluate(settings).metrics["mask_loss"]
        for column, task in tasks.items():
            found[column] = labelled.score(scale, task, model=model, seed=seed, out=out / column)["score"]
        return found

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
            "Accuracy: SST-2, ChnSentiCorp. Entity F1: WNUT-17, People's Daily. Span F1: SQuAD 1.1, CMRC 2018.",
            labelled.differences(scale, entities=True)
            + scale.pick("", " Chinese is pretrained on ChnSentiCorp's 9,600 training reviews.", ""),
        )
    )


if __name__ == "__main__":
    tabulate(experiment)
