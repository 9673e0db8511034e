"""GPT-3 (Brown et al. 2020), Figure 3.1: held-out loss against training compute, for several model sizes.

    python experiments/gpt3_scaling.py paper

It has the four pretraining runs of gpt3_shots.py.
Each point is a finished run. The paper plots whole training curves, whose early points lack the learning rate decay.
"""

from typing import Any

import gpt3_pretrain
from command import Arguments, tabulate

import gptbert as gb


def experiment(arguments: Arguments) -> gb.Table:
    def trial(size: str, seed: int, out: Any) -> gb.Result:
        return gb.pretrain(gpt3_pretrain.recipe(arguments, size))

    table = arguments.sweep("gpt3_scaling", trial, size=["small", "medium", "large", "xl"])
    return table.show("flops", "loss", title="GPT-3, Figure 3.1: loss against compute").noting(
        "The loss is in nats for each held-out token. FLOPs include attention and the output layer."
    )


if __name__ == "__main__":
    tabulate(experiment, seeds=None, flags={}, plot={"x": "flops", "y": "loss", "log": "xy"})
