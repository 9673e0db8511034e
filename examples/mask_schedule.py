"""A masking rate that falls as training goes on (Ankner et al. 2023), under a warmup-stable-decay learning rate.

    python examples/mask_schedule.py TEXT_FOLDER runs/mask-schedule

Validation always masks at the final rate, so that its losses compare over the run.
"""

import dataclasses
import sys
from typing import Any

import gptbert as gb


@dataclasses.dataclass(frozen=True, kw_only=True)
class FallingMasks(gb.Masked):
    """From `rate` to `final_rate`, in a straight line."""

    final_rate: float = 0.15

    def rate_at(self, windows: gb.Windows) -> float:
        return self.rate + (self.final_rate - self.rate) * windows.progress

    def loss(self, network: gb.nn.Network, batch: dict[str, Any]) -> dict[str, gb.Term]:
        """Also logs the share of the text's tokens that were chosen. [CLS] and [SEP] never are."""
        maskable = (batch["lengths"] - 2).clip(0).sum()
        return super().loss(network, batch) | {"masking_rate": gb.Term(batch["scored"].sum(), maskable, weight=0)}


def run(data: str, out: str, *, steps: int = 2000, **changes: Any) -> gb.Result:
    objective = FallingMasks(rate=0.3, final_rate=0.15, sentence_task="none")
    settings: dict[str, Any] = {"arch": "bert-tiny", "schedule": "wsd"} | changes
    return gb.pretrain(gb.Pretrain(data=data, objective=objective, steps=steps, out=out, **settings))


if __name__ == "__main__":
    print(run(*sys.argv[1:]).metrics)
