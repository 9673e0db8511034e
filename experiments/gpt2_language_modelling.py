"""GPT-2 (Radford et al. 2019), Table 3: LAMBADA and perplexities, zero-shot.

    python experiments/gpt2_language_modelling.py paper|released
    python experiments/gpt2_language_modelling.py released --tasks LAMBADA WikiText-2 \\
        --model openai-community/gpt2 openai-community/gpt2-medium

Both score the released weights. A v5e-8, under an hour by estimate.
"""

from typing import Any

from command import Arguments, tabulate

import gptbert as gb

RELEASED = {
    "117M": "openai-community/gpt2",
    "345M": "openai-community/gpt2-medium",
    "762M": "openai-community/gpt2-large",
    "1542M": "openai-community/gpt2-xl",
}
FILES = {"LAMBADA": "lambada", "WikiText-2": "wikitext2_raw/wiki.test.raw", "PTB": "ptb/ptb.test.txt"}
COLUMNS = ["LAMBADA perplexity", "LAMBADA last token", "WikiText-2", "PTB"]
PAPER = {
    "117M": [35.13, 0.4599, 29.41, 65.85],
    "345M": [15.60, 0.5548, 22.76, 47.33],
    "762M": [10.87, 0.6012, 19.93, 40.31],
    "1542M": [8.63, 0.6324, 18.34, 35.76],
}


def experiment(arguments: Arguments) -> gb.Table:
    def trial(model: str, task: str, **cell: Any) -> dict[str, float]:
        settings = gb.Evaluate(model=model, task=task.partition("-")[0].lower(), data=f"{arguments.data}/{FILES[task]}")
        found = gb.evaluate(settings).metrics
        if task != "LAMBADA":
            return {"score": found["word_perplexity"]}
        return {
            "perplexity": found["perplexity"],
            "last token": found["last_token_accuracy"],
            "word": found["accuracy"],
        }

    arguments.require(*(FILES[task] for task in arguments.tasks))
    models = arguments.models or {"model": RELEASED}
    table = arguments.sweep("gpt2_language_modelling", trial, **models, task=arguments.tasks)
    table = table.beside({f"{size}, published": dict(zip(COLUMNS, row, strict=True)) for size, row in PAPER.items()})
    return table.show(across="task", title="GPT-2, Table 3").noting(
        "Perplexities are per word.",
        "The paper does not say how it scores LAMBADA. Its accuracy is near the last token's, so it stands there.",
        "Raw WikiText-2 has WikiText-103's test set, for which the paper gives 37.50 at 117M and 26.37 at 345M.",
    )


if __name__ == "__main__":
    tabulate(experiment, FILES, released=RELEASED, seeds=1, flags={})
