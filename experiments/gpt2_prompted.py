"""GPT-2 (Radford et al. 2019), sections 3.6 to 3.8: prompted summaries, translations and answers.

    python experiments/gpt2_prompted.py smoke|small|paper|released

smoke: seconds. small: two cores, about 10 minutes. paper: a v5e-8, some hours.
"""

import re
from pathlib import Path
from typing import Any

import gpt2_pretrain
from scales import Scale, published, tabulate

import gptbert as gb

FOLDERS = {"fr-en": "wmt14_fr_en", "en-fr": "wmt14_fr_en", "NQ": "nq_open", "WikiText": "wikitext2_raw"}
PAPER = published(["fr-en", "en-fr", "NQ", "CNN/DM"], {"1542M": [11.5, 5, 4.1, 29.34]})


def summaries(scale: Scale) -> Any:
    """Below the paper's scale: a Wikipedia article's body, to be summarised by its first paragraph."""
    if scale.is_full:
        return "tfds:cnn_dailymail:test"
    text = Path(scale.data, "wikitext2_raw/wiki.test.raw").read_text()
    pairs = []
    for article in re.split(r"\n = [^=].* = \n \n", text):
        lead, _, body = article.partition("\n = = ")
        paragraphs = [line for line in body.split("\n") if len(line) > 200]
        pairs += [("".join(paragraphs)[:2000], lead.split("\n")[0])] * bool(paragraphs)
    return pairs


def experiment(scale: Scale) -> gb.Table:
    def trial(model: str, task: str, seed: int, out: Any) -> dict[str, float]:
        short, shots = scale.pick({"max_new_tokens": 4}, {}, {}), {"shots": scale.pick(1, 5, 10), "shared_shots": True}
        if task == "NQ":
            work, metric = (
                {"task": gb.prompting.OpenQa(**short), "data": f"{scale.data}/nq_open", **shots},
                "exact_match",
            )
        elif "-" in task:
            translation = gb.prompting.Translation(languages=tuple(task.split("-")), **short)
            work, metric = {"task": translation, "data": f"{scale.data}/wmt14_fr_en", **shots}, "bleu"
        else:
            work, metric = {"task": gb.prompting.Summarization(**short), "data": summaries(scale)}, "rouge1"
        limit = scale.pick(2, 128 if task == "NQ" else 32, None)
        return {"score": gb.evaluate(gb.Evaluate(model=model, limit=limit, seed=seed, **work)).metrics[metric]}

    tasks = scale.tasks(["fr-en", "en-fr", "NQ", scale.pick("WikiText", "WikiText", "CNN/DM")])
    scale.require(*(FOLDERS[task] for task in tasks if task in FOLDERS))
    table = scale.sweep("gpt2_prompted", trial, model=gpt2_pretrain.models(scale), task=tasks)
    return (
        table.show(across="task", title="GPT-2, prompted")
        .beside(PAPER)
        .noting(
            "Our rows are of the released weights.",
            "BLEU on WMT14, exact match on Natural Questions, and ROUGE-1. Seeds draw the shots and the samples.",
            scale.pick(
                "",
                "The first 32 items (128 questions). WikiText's opening paragraphs stand in for CNN/DM.",
                "",
            ),
        )
    )


if __name__ == "__main__":
    tabulate(experiment, "model", "tasks")
