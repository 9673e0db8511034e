"""Ettin (Weller et al. 2025), the table of decoders: zero-shot scores of two models that it compares with.

    python experiments/ettin_zero_shot.py released

The paper used lm-eval. That its ARC is the Challenge set, and that it ranks choices per character where lm-eval
can, is our inference.
"""

from typing import Any

from command import Arguments, published, tabulate

import gptbert as gb

RELEASED = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"]
BENCHMARKS: dict[str, tuple[Any, str]] = {
    "LAMBADA": (gb.prompting.Lambada(), "lambada"),
    "PIQA": (gb.prompting.Piqa(normalization="character"), "piqa/valid.jsonl"),
    "ARC": (gb.prompting.Arc(normalization="character"), "arc/challenge_test.jsonl"),
    "SIQA": (gb.prompting.Siqa(), "siqa/dev.jsonl"),
    "Winogrande": (gb.prompting.Winograd(), "winogrande/dev.jsonl"),
    "WSC273": (gb.prompting.Winograd(), "wsc"),
}
PAPER = {"DistilGPT-2": [25.0, 59.8, 23.0, 36.1, 50.4, 53.8], "SmolLM2-135M": [42.9, 68.4, 29.1, 39.4, 53.7, 59.7]}


def experiment(arguments: Arguments) -> gb.Table:
    def trial(model: str, task: str, **cell: Any) -> gb.Evaluation:
        benchmark, files = BENCHMARKS[task]
        return gb.evaluate(gb.Evaluate(model=model, task=benchmark, data=f"{arguments.data}/{files}"))

    arguments.require(*(BENCHMARKS[task][1] for task in arguments.tasks))
    table = arguments.sweep("ettin_zero_shot", trial, **arguments.models, task=arguments.tasks)
    table = table.show("accuracy", across="task", intervals=True, title="Ettin, zero-shot accuracy of decoders")
    return table.beside(published(list(BENCHMARKS), PAPER)).noting(
        "LAMBADA needs the whole last word. PIQA and ARC-Challenge rank by the log-probability per character."
    )


if __name__ == "__main__":
    tabulate(experiment, BENCHMARKS, released=RELEASED, pretrains=False, seeds=None, flags={})
