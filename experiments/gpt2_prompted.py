"""GPT-2 (Radford et al. 2019), sections 3.6 to 3.8: prompted summaries, translations and answers.

    python experiments/gpt2_prompted.py smoke|small|paper

smoke: seconds. small: two cores, about 10 minutes. paper: a v5e-8, some hours.
"""

from pathlib import Path
from typing import Any

import gpt2_pretrain
from scales import Scale, published, tabulate

import gptbert as gb

PAPER = published(["fr-en", "en-fr", "NQ", "CNN/DM"], {"1542M": [11.5, 5, 4.1, 29.34]})


def summaries(scale: Scale) -> Any:
    """Below the paper's scale: a Wikipedia article's body, to be summarised by its first paragraph."""
    if scale.name == "paper":
        return "tfds:cnn_dailymail:test"
    parts = Path(scale.data, "wikitext2_raw/wiki.test.raw").read_text().split(" \n \n = ")
    articles = [[line for line in part.split("\n")[1:] if len(line) > 200] for part in parts]
    bodies = [" ".join(line for each in articles[i + 1 : i + 4] for line in each)[:2000] for i in range(len(parts))]
    return [
        (body, each[0])
        for part, each, body in zip(parts, articles, bodies, strict=True)
        if part[0] != "=" and each and body
    ]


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

    tasks = ["fr-en", "en-fr", "NQ", scale.pick("WikiText", "WikiText", "CNN/DM")]
    table = scale.sweep("gpt2_prompted", trial, model=gpt2_pretrain.models(scale), task=tasks)
    return (
        table.show(across="task", title="GPT-2, prompted")
        .beside(PAPER)
        .noting(
            "BLEU on WMT14, exact match on Natural Questions, and ROUGE-1. Seeds draw the examples shown and the samples.",
            scale.pick(
                "",
                "The first 32 items (128 questions). WikiText's opening paragraphs stand in for CNN/DM.",
                "",
            ),
        )
    )


if __name__ == "__main__":
    tabulate(experiment)
