"""GPT-3 (Brown et al. 2020), Figure 1.3 and Table H.1: accuracy against shots and size, beside fine-tuning.

    python experiments/gpt3_shots.py smoke|small|paper

smoke: seconds. small: two cores, about 40 minutes. paper: a v5e-256, about three days for four sizes' pretraining.
"""

from typing import Any

import gpt3_pretrain
import labelled
from scales import Scale, published, tabulate

import gptbert as gb

PAPER = published(["PIQA"], {"125M, 0 shots": [64.6], "125M, 1 shot": [64.3], "125M, 50 shots": [64.3]})
SENTIMENT = gb.prompting.Prompt(template="{sentence}\\nIt was", choices=("bad", "good"))


def experiment(scale: Scale) -> gb.Table:
    def trial(size: str, task: str, shots: int | str, seed: int, out: Any) -> dict[str, float]:
        model = gb.pretrain(gpt3_pretrain.recipe(scale, size)).model
        train, dev = labelled.files(scale, task)
        if isinstance(shots, str):
            return labelled.score(scale, task, model=model, seed=seed, out=out)
        if (scale.name, task) == ("small", "PIQA"):
            dev = [item for item in dev if max(len(item["sol1"]), len(item["sol2"])) < 600]
        prompted = {
            "task": SENTIMENT if task == "SST-2" else gb.prompting.Piqa(normalization="token"),
            "data": dev or train,
            "train": train if shots else None,
        }
        settings = gb.Evaluate(model=model, shots=shots, seed=seed, limit=scale.pick(2, None, None), **prompted)
        return {"score": gb.evaluate(settings).metrics["accuracy"]}

    sizes = scale.pick(["1x16"], ["1x32", "2x64", "2x128"], ["small", "medium", "large", "xl"])
    shots = [*scale.pick([0, 1], [0, 1, 4], [0, 1, 4, 16, 50]), "fine-tuned"]
    table = scale.sweep(
        "gpt3_shots", trial, size=sizes, task=scale.pick(["SST-2"], *[["SST-2", "PIQA"]] * 2), shots=shots
    )
    return (
        table.show(across="task", title="GPT-3: accuracy against shots and size")
        .beside(PAPER)
        .noting(
            "Seeds draw the examples shown; those that do not fit the context are dropped.",
            labelled.differences(scale)
            + scale.pick("", " Prompts get 256 tokens, so the two longest of 438 PIQA items are not prompted.", ""),
        )
    )


if __name__ == "__main__":
    tabulate(experiment, plot=True)
