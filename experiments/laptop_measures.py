"""The contrast that chose the measures of laptop.py: pretrained against not pretrained, with equal tuning.

python experiments/laptop_measures.py small
"""

import laptop
from scales import Scale, tabulate

import gptbert as gb

RUNS = {"GPT": laptop.GPT, "BERT": laptop.BERT, "Chinese BERT": laptop.CHINESE_BERT}


def on_a_laptop(scale: Scale) -> gb.Table:
    arms: dict[str, laptop.Arm] = {}
    contrasts = [(name, f"{name}, not pretrained") for name in RUNS]
    for (pretrained, fresh), run in zip(contrasts, RUNS.values(), strict=True):
        arms |= {pretrained: laptop.Arm(run), fresh: laptop.Arm(run, pretrained=False)}
    return laptop.compare(scale, "model", arms, contrasts).show(title="Does pretraining help?")


if __name__ == "__main__":
    tabulate(on_a_laptop, scales=["small"])
