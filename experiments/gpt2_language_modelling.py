"""GPT-2 (Radford et al. 2019), Table 3: LAMBADA and perplexities, zero-shot.

    python experiments/gpt2_language_modelling.py smoke|small|paper|released
    python experiments/gpt2_language_modelling.py released --tasks LAMBADA WikiText-2 \\
        --model openai-community/gpt2 openai-community/gpt2-medium

smoke: seconds. small: two cores, about 25 minutes. paper: a v5e-8, under an hour; it also reads DATA/ptb/ptb.test.txt.
"""

from typing import Any

import gpt2_pretrain
from scales import Scale, tabulate

import gptbert as gb

COLUMNS = ["LAMBADA perplexity", "LAMBADA last token", "WikiText-2", "PTB"]
PAPER = {
    "117M": [35.13, 0.4599, 29.41, 65.85],
    "345M": [15.60, 0.5548, 22.76, 47.33],
    "762M": [10.87, 0.6012, 19.93, 40.31],
    "1542M": [8.63, 0.6324, 18.34, 35.76],
}
FILES = {"LAMBADA": "lambada", "WikiText-2": "wikitext2_raw/wiki.test.raw", "PTB": "ptb/ptb.test.txt"}


def experiment(scale: Scale) -> gb.Table:
    def trial(model: str, task: str, **cell: Any) -> dict[str, float]:
        name, limit = task.partition("-")[0].lower(), scale.pick(1, None, None)
        found = gb.evaluate(
            gb.Evaluate(model=model, task=name, data=f"{scale.data}/{FILES[task]}", limit=limit)
        ).metrics
        if task == "LAMBADA":
            return {
                "perplexity": found["perplexity"],
                "last token": found["last_token_accuracy"],
                "word": found["accuracy"],
            }
        return {"score": found["word_perplexity"]}

    tasks = scale.tasks(list(FILES)[: scale.pick(2, 2, 3)], FILES)
    scale.require(*(FILES[task] for task in tasks))
    table = scale.sweep("gpt2_language_modelling", trial, seeds=1, model=gpt2_pretrain.models(scale), task=tasks)
    references = {f"{size}, published": dict(zip(COLUMNS, row, strict=True)) for size, row in PAPER.items()}
    return (
        table.show(across="task", title="GPT-2, Table 3")
        .beside(references)
        .noting(
            "Our rows are of the released weights. Perplexities are per word.",
            "The paper's LAMBADA accuracy is near the last token's; at 1542M it is 0.5266 without its word filter.",
            "Raw WikiText-2 has WikiText-103's test set, for which the paper gives 37.50 at 117M.",
        )
    )


if __name__ == "__main__":
    tabulate(experiment, "model", "tasks")
