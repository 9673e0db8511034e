"""GPT-3's Figure 3.1 with tiny models: held-out loss against training compute, on the pretraining of protocol.py.

python experiments/laptop/scaling.py
"""

from typing import Any

import protocol
from papers import Arguments, tabulate

import gptbert as gb

SIZES = {
    "1x32": {"layers": 1, "width": 32, "heads": 1, "init_std": 0.159},
    "2x64": {"layers": 2, "width": 64, "heads": 2, "init_std": 0.112},
    "2x128": {},
}


def experiment(arguments: Arguments) -> gb.Table:
    def trial(size: str, steps: int, seed: int, out: Any) -> gb.Result:
        return protocol.Run(f"gpt-{size}-{steps}", "gpt", SIZES[size], steps=steps).pretrain(arguments, seed)

    arguments.require("english_novels")
    table = arguments.sweep("scaling", trial, size=list(SIZES), steps=[100, 300, 1000])
    return table.show("flops", "loss", title="Tiny GPTs: loss against compute").noting(
        "A size is layers x hidden size. All have the same learning rate, which was tuned for 2x128.",
        "The loss is in nats for each held-out token. FLOPs include attention and the output layer.",
    )


if __name__ == "__main__":
    tabulate(experiment, seeds=1, plot={"x": "flops", "y": "loss", "log": "xy"})
