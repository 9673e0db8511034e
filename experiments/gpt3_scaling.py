"""GPT-3 (Brown et al. 2020), Figure 3.1: held-out loss against training compute, for several model sizes.

    python experiments/gpt3_scaling.py smoke|small|paper

smoke: seconds. small: the pretraining of laptop.py. paper: the four pretraining runs of gpt3_shots.py.
Each point is a finished run. The paper plots whole training curves, whose early points lack the learning rate decay.
"""

from typing import Any

import gpt3_pretrain
import laptop
from scales import Scale, tabulate

import gptbert as gb

LAPTOP_SIZES = {
    "1x32": {"layers": 1, "width": 32, "heads": 1, "init_std": 0.159},
    "2x64": {"layers": 2, "width": 64, "heads": 2, "init_std": 0.112},
    "2x128": {},
}
LAPTOP_STEPS = [100, 300, 1000]


def on_a_laptop(scale: Scale) -> gb.Table:
    def trial(size: str, steps: int, seed: int, out: Any) -> gb.Result:
        is_shared = not LAPTOP_SIZES[size] and steps == laptop.PRETRAINING["steps"]
        run = laptop.GPT if is_shared else laptop.Run(f"gpt-{size}-{steps}", "gpt", LAPTOP_SIZES[size], steps=steps)
        return run.pretrain(scale, seed)

    scale.require("english_novels")
    table = scale.sweep("gpt3_scaling", trial, seeds=1, size=list(LAPTOP_SIZES), steps=LAPTOP_STEPS)
    return table.noting("A size is layers x hidden size. All have the same learning rate, which was tuned for 2x128.")


def experiment(scale: Scale) -> gb.Table:
    def trial(size: str, seed: int, out: Any) -> gb.Result:
        return gb.pretrain(gpt3_pretrain.recipe(scale, size))

    if scale.name == "small":
        table = on_a_laptop(scale)
    elif "seeds" in scale.given:
        raise SystemExit("Here --seeds goes with the scale small.")
    else:
        sizes = ["small", "medium", "large", "xl"] if scale.is_full else ["1x16"]
        table = scale.sweep("gpt3_scaling", trial, seeds=1, size=sizes)
    return table.show("flops", "loss", title="GPT-3, Figure 3.1: loss against compute").noting(
        "The loss is in nats for each held-out token. FLOPs include attention and the output layer."
    )


if __name__ == "__main__":
    tabulate(experiment, plot={"x": "flops", "y": "loss", "log": "xy"})
