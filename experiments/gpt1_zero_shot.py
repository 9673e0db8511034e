"""GPT-1 (Radford et al. 2018), Figure 2, right: the zero-shot heuristics over the course of pretraining.

    python experiments/gpt1_zero_shot.py paper|released

paper: a v5e-8, minutes after gpt1_pretrain.py.
released: the end of each curve, since only the last weights were released.
"""

from typing import Any

import gpt1_pretrain
from command import Arguments, tabulate

import gptbert as gb

BENCHMARKS: dict[str, tuple[Any, str]] = {
    "SST-2": ("sst2", "sst2/dev.tsv"),
    "CoLA": ("cola", "cola/*_dev.tsv"),
    "Winograd": ("winograd", "wsc"),
    "RACE": (gb.prompting.Race(normalization="token"), "RACE/dev"),
}


def experiment(arguments: Arguments) -> gb.Table:
    def trial(task: str, step: int | None = None, model: Any = None, **cell: Any) -> dict[str, float]:
        model = model or gb.load(gb.pretrain(gpt1_pretrain.recipe(arguments)).out, step=step)
        benchmark, files = BENCHMARKS[task]
        found = gb.evaluate(gb.Evaluate(model=model, task=benchmark, data=f"{arguments.data}/{files}"))
        return {"score": found.metrics["matthews" if task == "CoLA" else "accuracy"]}

    arguments.require(*(BENCHMARKS[task][1] for task in arguments.tasks))
    rows = arguments.models or {"step": gpt1_pretrain.KEPT_STEPS}
    table = arguments.sweep("gpt1_zero_shot", trial, **rows, task=arguments.tasks)
    return table.show(across="task", title="GPT-1, Figure 2: zero-shot scores over pretraining").noting(
        "CoLA: Matthews, at the median score; otherwise accuracy. The Winograd schemas stand in for DPRD.",
        "The paper gives no figures, and rescales its rising curves from chance to the best model.",
    )


if __name__ == "__main__":
    tabulate(experiment, BENCHMARKS, released=["openai-community/openai-gpt"], seeds=1, flags={}, plot=True)
