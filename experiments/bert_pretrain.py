"""BERT (Devlin et al. 2019), appendix A.2: pretraining BERT-base, nine tenths of the steps on short rows.

    python experiments/bert_pretrain.py smoke|small|paper [--plan]

smoke: seconds. small: two cores, about 5 minutes. paper: a v5e-8, about 11 hours, on DATA/books and DATA/wikipedia.
The second phase is a branch of the first: it goes on with the same optimiser state and the same schedule.
"""

from typing import Any

from scales import Scale, pretrain_or_plan

import gptbert as gb


def phases(scale: Scale, name: str = "bert", arch: dict[str, Any] | None = None, **changes: Any) -> list[gb.Pretrain]:
    """`arch` changes the architecture. An ablation gives its run a `name` of its own."""
    out, arch = f"{scale.out}/pretrained/{name}", arch or {}
    paper: dict[str, Any] = {
        "arch": gb.preset("bert-base", **arch),
        "tokenizer": "google-bert/bert-base-uncased",
        "data": [f"{scale.data}/books", f"{scale.data}/wikipedia"],
        "holdout": 0.001,
        "steps": 1_000_000,
    }
    run = (paper if scale.name == "paper" else scale.pretraining("bert", **arch)) | changes
    steps, short = run["steps"], run["steps"] * 9 // 10
    schedule = scale.pick({}, {}, {"warmup": 10_000})
    first = gb.Pretrain(**run | schedule | {"steps": short}, decay_steps=steps, out=f"{out}-short")
    longer: dict[str, Any] = {"seq_len": scale.pick(32, 128, 512), "batch_size": scale.pick(4, 16, 256)}
    return [first, gb.Pretrain(branch_from=first.out, objective=first.objective, steps=steps, out=out, **longer)]


def pretrained(scale: Scale, name: str = "bert", arch: dict[str, Any] | None = None, **changes: Any) -> gb.Result:
    return [gb.pretrain(phase) for phase in phases(scale, name, arch, **changes)][-1]


if __name__ == "__main__":
    pretrain_or_plan(phases, "v5e-8")
