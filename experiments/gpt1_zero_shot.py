"""GPT-1 (Radford et al. 2018), Figure 2, right: the zero-shot heuristics over the course of pretraining.

    python experiments/gpt1_zero_shot.py smoke|small|paper|released

smoke: seconds. small: BLiMP, by the protocol of laptop.py. paper: a v5e-8, minutes, after gpt1_pretrain.py.
released: the end of each curve, since only the last weights were released.
"""

from typing import Any

import gpt1_pretrain
import gpt1_tasks
import laptop
from scales import Scale, tabulate

import gptbert as gb

TITLE = "GPT-1, Figure 2: zero-shot scores over pretraining"


def on_a_laptop(scale: Scale) -> gb.Table:
    *early, last = laptop.CHECKPOINTS
    arms = {str(step): laptop.Arm(laptop.GPT, step=step) for step in early} | {str(last): laptop.Arm(laptop.GPT)}
    contrasts = [(str(last), str(early[0])), (str(last), str(early[-1]))]
    return laptop.compare(scale, "step", arms, contrasts, ["BLiMP"]).show(title=TITLE)


def experiment(scale: Scale) -> gb.Table:
    if scale.name == "small":
        return on_a_laptop(scale)
    benchmarks: dict[str, tuple[Any, str]] = {
        "SST-2": ("sst2", "sst2/dev.tsv"),
        "CoLA": ("cola", "cola/*_dev.tsv"),
        "Winograd": ("winograd", "wsc"),
        **({"RACE": (gb.prompting.Race(normalization="token"), "RACE/dev")} if scale.is_full else {}),
    }

    def trial(task: str, step: int | None = None, model: Any = None, **cell: Any) -> dict[str, float]:
        model = model or gb.load(gb.pretrain(gpt1_pretrain.recipe(scale)).out, step=step)
        benchmark, files = benchmarks[task]
        settings = gb.Evaluate(
            model=model, task=benchmark, data=f"{scale.data}/{files}", limit=scale.pick(2, None, None)
        )
        return {"score": gb.evaluate(settings).metrics["matthews" if task == "CoLA" else "accuracy"]}

    tasks = scale.tasks(benchmarks if scale.is_full else ["SST-2", "CoLA"])
    scale.require(*(benchmarks[task][1] for task in tasks))
    rows = scale.models(gpt1_tasks.RELEASED) or {"step": gpt1_pretrain.kept_steps(scale)}
    table = scale.sweep("gpt1_zero_shot", trial, seeds=1, **rows, task=tasks)
    return table.show(across="task", title=TITLE).noting(
        "CoLA: Matthews, at the median score; otherwise accuracy. The Winograd schemas stand in for DPRD.",
        "The paper gives no figures, and rescales its rising curves from chance to the best model.",
    )


if __name__ == "__main__":
    tabulate(experiment, "model", "tasks", plot=True)
