"""GPT-3 (Brown et al. 2020), Figure 1.3 and Table H.1: accuracy against shots and size, beside fine-tuning.

    python experiments/gpt3_shots.py smoke|small|paper|released

smoke: seconds. small: two cores, about 40 minutes. paper: a v5e-256, about three days for four sizes' pretraining.
released: GPT-3 was not released, so three sizes of GPT-2 stand in, and they are only prompted.
"""

import functools
from typing import Any

import gpt3_pretrain
import labelled
from scales import Scale, published, tabulate

import gptbert as gb

RELEASED = ["distilbert/distilgpt2", "openai-community/gpt2", "openai-community/gpt2-medium"]
RECIPE = {"epochs": 3, "batch_size": 32, "optimizer": "adamw", "lr": 6.25e-5, "schedule": "gpt1", "warmup": 0.002}
PAPER = published(["PIQA"], {"125M, 0 shots": [64.6], "125M, 1 shot": [64.3], "125M, 50 shots": [64.3]})
PROMPTS: dict[str, Any] = {
    "SST-2": gb.prompting.Prompt(template="{sentence}\\nIt was", choices=("bad", "good")),
    "PIQA": gb.prompting.Piqa(normalization="token"),
}


@functools.cache
def accuracy(model: str, task: str, dev: str, train: str | None, shots: int, seed: int) -> float:
    shown: Any = {"shots": shots, "shared_shots": True, "train": train} if shots else {}
    return gb.evaluate(gb.Evaluate(model=model, task=PROMPTS[task], data=dev, seed=seed, **shown)).metrics["accuracy"]


def of_released_models(scale: Scale) -> gb.Table:
    def trial(model: str, task: str, shots: int, seed: int, out: Any) -> dict[str, float]:
        files = labelled.files(scale, task)
        if task == "PIQA" and not scale.has("piqa/train.jsonl") and scale.has("piqa/valid.jsonl"):
            files = {"dev": f"{scale.data}/piqa/valid.jsonl", "train": None}  # the shots are other items of it
        seed = seed if shots else 0  # with no shots to draw, one evaluation serves every seed
        return {"dev": accuracy(model, task, files["dev"], files["train"], shots, seed)}

    tasks = scale.tasks(PROMPTS)
    labelled.checked(scale, [task for task in tasks if task != "PIQA" or not scale.has("piqa/valid.jsonl")])
    table = scale.sweep("gpt3_shots", trial, **scale.models(*RELEASED), task=tasks, shots=[0, 1, 4, 16])
    return table.noting("Every item gets the same shots, where the paper draws them for each item.")


def of_own_models(scale: Scale) -> gb.Table:
    def trial(size: str, task: str, shots: int | str, seed: int, out: Any) -> dict[str, float]:
        model = gb.pretrain(gpt3_pretrain.recipe(scale, size)).model
        if isinstance(shots, str):
            tuned = gb.finetune(labelled.settings(scale, task, RECIPE, model=model, seed=seed, out=out))
            return labelled.scores(tuned, task)
        train, dev = labelled.files(scale, task).values()
        if (scale.name, task) == ("small", "PIQA"):
            dev = [item for item in dev if max(len(item["sol1"]), len(item["sol2"])) < 600]
        prompted = {"task": PROMPTS[task], "data": dev, "train": train if shots else None}
        settings = gb.Evaluate(model=model, shots=shots, seed=seed, limit=scale.pick(2, None, None), **prompted)
        return {"dev": gb.evaluate(settings).metrics["accuracy"]}

    sizes = scale.pick(["1x16"], ["1x32", "2x64", "2x128"], ["small", "medium", "large", "xl"])
    shots = [*scale.pick([0, 1], [0, 1, 4], [0, 1, 4, 16, 50]), "fine-tuned"]
    tasks = labelled.checked(scale, scale.tasks(scale.pick(["SST-2"], PROMPTS, PROMPTS), PROMPTS))
    return scale.sweep("gpt3_shots", trial, size=sizes, task=tasks, shots=shots).noting(
        labelled.differences(scale)
        + scale.pick("", " Prompts get 256 tokens, so the two longest of 438 PIQA items are not prompted.", "")
    )


def experiment(scale: Scale) -> gb.Table:
    table = of_released_models(scale) if scale.name == "released" else of_own_models(scale)
    return (
        table.show(across="task", title="GPT-3: accuracy against shots and size")
        .beside(PAPER)
        .noting(
            "Seeds draw the examples shown; those that do not fit the context are dropped.",
            "PIQA's prompt is lm-eval's, and not the paper's.",
        )
    )


if __name__ == "__main__":
    tabulate(experiment, "model", "tasks", plot=True)
