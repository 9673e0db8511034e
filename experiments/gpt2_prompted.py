"""GPT-2 (Radford et al. 2019), sections 3.6 to 3.8: prompted summaries, translations and answers.

    python experiments/gpt2_prompted.py paper|released

Both score the released weights. A v5e-8, some hours by estimate.
"""

from typing import Any

from command import Arguments, published, tabulate
from gpt2_language_modelling import RELEASED

import gptbert as gb

BENCHMARKS: dict[str, tuple[Any, str | None, str]] = {  # the task, its folder within DATA, and its metric
    "fr-en": (gb.prompting.Translation(languages=("fr", "en")), "wmt14_fr_en", "bleu"),
    "en-fr": (gb.prompting.Translation(languages=("en", "fr")), "wmt14_fr_en", "bleu"),
    "NQ": (gb.prompting.OpenQa(), "nq_open", "exact_match"),
    "CNN/DM": (gb.prompting.Summarization(), None, "rouge1"),
}
PAPER = published(list(BENCHMARKS), {"1542M": [11.5, 5, 4.1, 29.34]})


def experiment(arguments: Arguments) -> gb.Table:
    def trial(model: str, task: str, seed: int, out: Any) -> dict[str, float]:
        benchmark, folder, metric = BENCHMARKS[task]
        work: Any = {"data": f"{arguments.data}/{folder}", "shots": 10, "shared_shots": True}
        work = work if folder else {"data": "tfds:cnn_dailymail:test"}
        return {"score": gb.evaluate(gb.Evaluate(model=model, task=benchmark, seed=seed, **work)).metrics[metric]}

    arguments.require(*filter(None, (BENCHMARKS[task][1] for task in arguments.tasks)))
    table = arguments.sweep("gpt2_prompted", trial, **arguments.models or {"model": RELEASED}, task=arguments.tasks)
    table = table.show(across="task", title="GPT-2, prompted").beside(PAPER)
    return table.noting("BLEU on WMT14, exact match on NQ, and ROUGE-1. Seeds draw the shots and the samples.")


if __name__ == "__main__":
    tabulate(experiment, BENCHMARKS, released=RELEASED, flags={})
