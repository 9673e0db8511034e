"""GPT-BERT (Charpentier and Samuel 2024): one Transformer on a mix of causal and masked next-token rows.

    python experiments/hybrid.py paper [--plan]

The worked example of an objective of your own. elmo_comparison.py sets the model beside the others.
A v5e-8, about an hour by estimate, on DATA/books and DATA/wikipedia.
The masking rate falls from 30% to 15%, as in the paper. It masks spans of tokens in LTG-BERT; this, spans of words.
A state predicts the next token, and the model records that for `fill_mask`, `score` and the benchmarks.
To use it left to right, call `model.with_config(attention="causal")`.
"""

import dataclasses
from typing import Any

import numpy as np
from command import Arguments, pretrain_or_plan

import gptbert as gb


@dataclasses.dataclass(frozen=True, kw_only=True)
class Falling(gb.Masked):
    def rate_at(self, windows: gb.Windows) -> float:
        return self.rate * (1 - windows.progress / 2)


SPANS = Falling(
    unit="span", lengths=(1, 2, 3), length_weights=(1, 1, 1), rate=0.3, sentence_task="none", next_token=True
)


@dataclasses.dataclass(frozen=True)
class Hybrid(gb.Objective):
    """Position k always predicts token k + 1: every token of a causal row, and the chosen ones of a masked row."""

    causal_share: float = 1 / 16
    masked: gb.Masked = SPANS

    def adapt(self, model: Any) -> Any:
        return self.masked.adapt(model)

    def check(self, layout: gb.Layout, stream: Any) -> None:
        self.masked.check(layout, stream)

    def stride(self, seq_len: int) -> int:
        return self.masked.stride(seq_len)

    def batch(self, windows: gb.Windows, layout: gb.Layout) -> dict[str, Any]:
        masked = self.masked.batch(windows, layout)
        clean, chosen = self.masked.uncorrupted(masked)
        causal = windows.uniform("causal") < self.causal_share
        real = np.arange(layout.seq_len) < masked["lengths"][:, None]
        return {
            "tokens": np.where(causal[:, None], clean, masked["tokens"]),
            "lengths": masked["lengths"],
            "causal": causal,
            "targets": clean[:, 1:],
            "scored": np.where(causal[:, None], real, chosen)[:, 1:],
        }

    def loss(self, network: gb.nn.Network, batch: dict[str, Any]) -> dict[str, gb.Term]:
        states = network(batch["tokens"], batch["lengths"], causal_B=batch["causal"])[:, :-1]
        counts = batch["scored"].sum(axis=1, keepdims=True)
        weights = batch["scored"] / counts.clip(1)  # rows count equally, as the paper's devices do
        total, losses = network.token_losses(states, batch["targets"], weights)
        terms = {"token_loss": gb.Term(total, (counts > 0).sum())}
        for name, rows in {"causal_loss": batch["causal"], "masked_loss": ~batch["causal"]}.items():
            scored = batch["scored"] * rows[:, None]
            terms[name] = gb.Term((losses * scored).sum(), scored.sum(), weight=0)
        return terms


def recipe(arguments: Arguments) -> gb.Pretrain:
    """At the budget of elmo_comparison.py."""
    return gb.Pretrain(
        arch=gb.preset("bert-base", vocab_size=30_000),
        objective=Hybrid(),
        data=[f"{arguments.data}/books", f"{arguments.data}/wikipedia"],
        tokenizer="wordpiece",
        lowercase=False,
        holdout=0.001,
        batch_size=256,
        seq_len=128,
        steps=100_000,
        validate_every=0,
        out=f"{arguments.out}/pretrained/equal-hybrid",
    )


if __name__ == "__main__":
    pretrain_or_plan(lambda arguments: [recipe(arguments)], "v5e-8")
