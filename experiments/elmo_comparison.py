"""Static word vectors, CoVe, ELMo, GPT, BERT and their hybrid after equally many tokens, frozen and fine-tuned.

    python experiments/elmo_comparison.py smoke|small|paper

After Peters et al. 2018 and Devlin et al. 2019. smoke: seconds. small: the protocol of laptop.py.
paper: a v5e-8, about two days, on DATA/books, DATA/wikipedia and DATA/wmt/train.{en,de}.gz.
"""

import dataclasses
from typing import Any

import cove_translation
import flax.linen as nn
import hybrid
import jax.numpy as jnp
import labelled
import laptop
import numpy as np
from scales import Scale, tabulate

import gptbert as gb

RECIPE = {"epochs": 3, "batch_size": 32}  # with each family's own optimiser and learning rate, unless one is set below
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


def pretrained(scale: Scale, name: str) -> gb.Result:
    if name == "CoVe":
        return cove_translation.at_budget(scale, scale.pick("multi30k", "multi30k", "wmt"))
    if name == "hybrid":
        return gb.pretrain(hybrid.recipe(scale))
    if name == "static vectors":
        bare = {
            "backbone": Static,
            "mean_pooled": True,
            "pooler": False,
            "output_transform": False,
            "tied_output": False,
        }
        run: dict[str, Any] = scale.at_budget("bert", **bare) | {"objective": BagOfWords(), "lr": 5e-3}
    else:
        run = scale.at_budget(name.lower())
    return gb.pretrain(gb.Pretrain(**run, out=f"{scale.out}/pretrained/equal-{name.split()[0].lower()}"))


class Translation(laptop.Run):
    def pretrain(self, scale: Scale, seed: int) -> gb.Result:
        run = laptop.PRETRAINING | {"arch": self.config}
        return cove_translation.translator(scale, "multi30k", run, self.folder(scale, seed), seed)


def on_a_laptop(scale: Scale) -> gb.Table:
    scale.require("multi30k/train.*")
    runs = {
        "CoVe": Translation("cove", "cove"),
        "ELMo": laptop.Run("elmo-0.2", "elmo", {"init_std": 0.2}),  # from 0.02, it learns only word frequencies
        "GPT": laptop.GPT,
        "BERT": laptop.BERT,
    }
    arms = {name: laptop.Arm(run) for name, run in runs.items()}
    contrasts = [("ELMo", "CoVe"), ("BERT", "ELMo"), ("BERT", "GPT")]
    table = laptop.compare(scale, "model", arms, contrasts, ["tagging", "probe"]).show(title="At an equal budget")
    return table.noting(
        "The budget is equal in tokens read by the encoder, and not in parameters or FLOPs.",
        "CoVe reads Multi30k's image captions. The Transformers are pretrained with Muon, and the others with AdamW.",
    )


def experiment(scale: Scale) -> gb.Table:
    if scale.name == "small":
        return on_a_laptop(scale)

    def trial(model: str, use: str, task: str, **cell: Any) -> dict[str, float]:
        base = pretrained(scale, model).model
        head: dict[str, Any] = {"both_orders": False} if (model, task) == ("GPT", "STS-B") else {}
        if use == "frozen":
            head |= {"head_kind": "bilstm", "lstm_width": 384 if scale.is_full else 8}
            if model not in ("static vectors", "CoVe"):
                head |= {"head_layers": range(base.config.layers + 1), "combine": "mix"}
            cell |= {"freeze_backbone": True, "optimizer": "adamw", "lr": 1e-3}
        elif model not in ("GPT", "BERT", "hybrid"):
            cell["lr"] = 5e-4
        return labelled.scores(gb.finetune(labelled.settings(scale, task, RECIPE, head, model=base, **cell)), task)

    tasks = ["SST-2", "STS-B", "CoNLL-2003"] if scale.is_full else ["SST-2"]
    tasks = labelled.checked(scale, scale.tasks(tasks))
    scale.require(*scale.pick(["multi30k"], ["multi30k"], ["books", "wikipedia", "wmt/train.en.gz", "wmt/train.de.gz"]))
    uses = ["frozen", "fine-tuned"] if scale.is_full else ["frozen"]
    table = scale.sweep("elmo_comparison", trial, model=MODELS, use=uses, task=tasks)
    runs = {name: pretrained(scale, name) for name in MODELS}
    costs = "; ".join(
        f"{name} {run.tokens / 1e6:,.1f}M and {gb.count_parameters(run.model.config) / 1e6:,.1f}M"
        for name, run in runs.items()
    )
    return table.show(across="task", title="At an equal budget").noting(
        "SST-2: accuracy; STS-B: Spearman, with the pair in one row; entities: F1. One pretraining run for each model.",
        "No rate was tuned for each model.",
        f"The budget is in tokens read by the encoder. Tokens and parameters: {costs}.",
        "CoVe reads parallel text, and the others one corpus under one cased WordPiece vocabulary.",
        "Frozen: a BiLSTM on a learned mix of the layers, or on CoVe's last.",
        "Fine-tuned: a linear head; BERT and the hybrid keep their pooler, and GPT its auxiliary loss.",
        labelled.differences(scale),
    )


if __name__ == "__main__":
    tabulate(experiment, "tasks", "precision")
