"""GPT-3 (Brown et al. 2020), Figure 1.3 and Table H.1: accuracy against shots and size, beside fine-tuning.

    python experiments/gpt3_shots.py paper|released

paper: a v5e-256, about three days by estimate, for the pretraining of four sizes.
released: GPT-3 was not released, so three sizes of GPT-2 stand in, and they are only prompted.
"""

from typing import Any

import gpt3_pretrain
import labelled
from command import Arguments, published, tabulate

import gptbert as gb

RELEASED = ["distilbert/distilgpt2", "openai-community/gpt2", "openai-community/gpt2-medium"]
RECIPE: Any = {"epochs": 3, "batch_size": 32, "optimizer": "adamw", "lr": 6.25e-5, "schedule": "gpt1", "warmup": 0.002}
PAPER = published(["PIQA"], {"125M, 0 shots": [64.6], "125M, 1 shot": [64.3], "125M, 50 shots": [64.3]})
PROMPTS: dict[str, Any] = {
    "SST-2": gb.prompting.Prompt(template="{sentence}\\nIt was", choices=("bad", "good")),
    "PIQA": gb.prompting.Piqa(normalization="token"),
}


def of_released_models(arguments: Arguments) -> gb.Table:
    def trial(model: str, task: str, shots: int, seed: int, out: Any) -> gb.Evaluation:
        files = labelled.files(arguments, task)
        if task == "PIQA" and only_piqas_dev:
            files = {"dev": f"{arguments.data}/piqa/valid.jsonl", "train": None}  # the shots are other items of it
        shown: Any = {"shots": shots, "shared_shots": True, "train": files["train"], "seed": seed} if shots else {}
        return gb.evaluate(gb.Evaluate(model=model, task=PROMPTS[task], data=files["dev"], **shown))

    only_piqas_dev = arguments.has("piqa/valid.jsonl") and not arguments.has("piqa/train.jsonl")
    labelled.require(arguments, [task for task in arguments.tasks if not (task == "PIQA" and only_piqas_dev)])
    table = arguments.sweep("gpt3_shots", trial, **arguments.models, task=arguments.tasks, shots=[0, 1, 4, 16])
    return table.show("accuracy", title="Accuracy against shots and size").noting(
        "Every item gets the same shots, where GPT-3's paper draws them for each item."
    )


def of_own_models(arguments: Arguments) -> gb.Table:
    def trial(size: str, task: str, shots: Any, seed: int, out: Any) -> dict[str, float]:
        model = gb.pretrain(gpt3_pretrain.recipe(arguments, size)).model
        if shots == "fine-tuned":
            return labelled.scores(labelled.finetune(arguments, task, model=model, **RECIPE, seed=seed, out=out), task)
        files = labelled.files(arguments, task)
        shown: Any = {"shots": shots, "train": files["train"] if shots else None, "seed": seed}
        found = gb.evaluate(gb.Evaluate(model=model, task=PROMPTS[task], data=files["dev"], **shown))
        return {"dev": found.metrics["accuracy"]}

    labelled.require(arguments, arguments.tasks)
    sizes, shots = ["small", "medium", "large", "xl"], [0, 1, 4, 16, 50, "fine-tuned"]
    table = arguments.sweep("gpt3_shots", trial, size=sizes, task=arguments.tasks, shots=shots)
    return table.show(title="GPT-3: accuracy against shots and size")


def experiment(arguments: Arguments) -> gb.Table:
    table = of_released_models(arguments) if arguments.models else of_own_models(arguments)
    return (
        table.show(across="task")
        .beside(PAPER)
        .noting(
            "On dev. Seeds draw the examples shown; those that do not fit the context are dropped.",
            "PIQA's prompt is lm-eval's, and not the paper's. The published rows are GPT-3's.",
        )
    )


if __name__ == "__main__":
    tabulate(experiment, PROMPTS, released=RELEASED, plot=True)
