"""Static word vectors, CoVe, ELMo, GPT, BERT and their hybrid after equally many tokens, frozen and fine-tuned.

    python experiments/elmo_comparison.py paper

After Peters et al. 2018 and Devlin et al. 2019.
A v5e-8, about two days by estimate, on DATA/books, DATA/wikipedia and DATA/wmt/train.{en,de}.gz.
"""

import dataclasses
import math
from typing import Any

import cove_translation
import flax.linen as nn
import hybrid
import jax.numpy as jnp
import labelled
import numpy as np
from command import Arguments, tabulate

import gptbert as gb

BUDGET: Any = {"steps": 100_000, "batch_size": 256, "seq_len": 128}
VOCABULARY = 30_000  # one cased WordPiece vocabulary
RECIPE: Any = {"epochs": 3, "batch_size": 32}  # with each family's own optimiser and learning rate, unless set below
MODELS = ["static vectors", "CoVe", "ELMo", "GPT", "BERT", "hybrid"]


class Static(nn.Module):
    """A token's state is its vector, whatever is round it."""

    config: gb.Config

    def __call__(self, x: Any, segments: Any, context: gb.nn.Context) -> Any:
        return x


@dataclasses.dataclass(frozen=True)
class BagOfWords(gb.Objective):
    """word2vec's CBOW (Mikolov et al. 2013), with a full softmax: each token from the mean of its neighbours."""

    reach: int = 5

    def batch(self, windows: gb.Windows, layout: gb.Layout) -> dict[str, Any]:
        tokens, _, lengths = windows.read(layout.seq_len)
        return {"tokens": tokens, "lengths": lengths}

    def loss(self, network: gb.nn.Network, batch: dict[str, Any]) -> dict[str, gb.Term]:
        index = np.arange(batch["tokens"].shape[1])
        real, gaps = index < batch["lengths"][:, None], abs(index - index[:, None])
        near = real[:, None] & (gaps > 0) & (gaps <= self.reach)
        means = jnp.matmul(near / near.sum(axis=2, keepdims=True).clip(1), network(batch["tokens"], batch["lengths"]))
        return {"token_loss": gb.Term(network.token_losses(means, batch["tokens"], real)[0], real.sum())}


def pretrained(arguments: Arguments, name: str) -> gb.Result:
    out = f"{arguments.out}/pretrained/equal-{name.split()[0].lower()}"
    if name == "hybrid":
        return gb.pretrain(hybrid.recipe(arguments))
    if name == "CoVe":
        arch, tokens = gb.preset("cove", vocab_size=VOCABULARY), math.prod(BUDGET.values())
        return cove_translation.at_budget(f"{arguments.data}/wmt", arch, tokens, batch_size=1024, lr=1e-3, out=out)
    preset = {"ELMo": "elmo", "GPT": "gpt1"}.get(name, "bert-base")
    run: dict[str, Any] = {"arch": gb.preset(preset, vocab_size=VOCABULARY)}
    if name == "static vectors":
        bare = {"backbone": Static, "mean_pooled": True, "pooler": False, "output_transform": False}
        arch = gb.preset(preset, vocab_size=VOCABULARY, tied_output=False, **bare)
        run = {"arch": arch, "objective": BagOfWords(), "lr": 5e-3}
    run |= {"data": [f"{arguments.data}/books", f"{arguments.data}/wikipedia"], "holdout": 0.001}
    return gb.pretrain(gb.Pretrain(**run, **BUDGET, tokenizer="wordpiece", lowercase=False, validate_every=0, out=out))


def experiment(arguments: Arguments) -> gb.Table:
    def trial(model: str, use: str, task: str, **cell: Any) -> dict[str, float]:
        base = pretrained(arguments, model).model
        head: dict[str, Any] = {"both_orders": False} if (model, task) == ("GPT", "STS-B") else {}
        if use == "frozen":
            head |= {"head_kind": "bilstm", "lstm_width": 384}
            if model not in ("static vectors", "CoVe"):
                head |= {"head_layers": range(base.config.layers + 1), "combine": "mix"}
            cell |= {"freeze_backbone": True, "optimizer": "adamw", "lr": 1e-3}
        elif model not in ("GPT", "BERT", "hybrid"):
            cell["lr"] = 5e-4
        return labelled.scores(labelled.finetune(arguments, task, head, model=base, **RECIPE, **cell), task)

    labelled.require(arguments, arguments.tasks)
    arguments.require("books", "wikipedia", "wmt/train.en.gz", "wmt/train.de.gz")
    table = arguments.sweep("elmo_comparison", trial, model=MODELS, use=["frozen", "fine-tuned"], task=arguments.tasks)
    runs = {name: pretrained(arguments, name) for name in dict.fromkeys(cell.arm["model"] for cell in table.cells)}
    costs = "; ".join(
        f"{name} {run.tokens / 1e6:,.1f}M and {gb.count_parameters(run.model.config) / 1e6:,.1f}M"
        for name, run in runs.items()
    )
    return table.show(across="task", title="At an equal budget").noting(
        "SST-2: accuracy; STS-B: Spearman, with the pair in one row; entities: F1. One pretraining run for each model.",
        "Our scores are on dev sets, unless the column says test. No learning rate was tuned for each model.",
        f"The budget is in tokens read by the encoder. Tokens and parameters: {costs}.",
        "CoVe reads parallel text, and the others one corpus under one cased WordPiece vocabulary.",
        "Frozen: a BiLSTM on a learned mix of the layers, or on CoVe's last.",
        "Fine-tuned: a linear head; BERT and the hybrid keep their pooler, and GPT its auxiliary loss.",
    )


if __name__ == "__main__":
    tabulate(experiment, ["SST-2", "STS-B", "CoNLL-2003"])
