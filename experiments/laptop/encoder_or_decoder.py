"""Should an encoder start as a decoder? Four objectives, with nothing else changed.

    python experiments/laptop/encoder_or_decoder.py [--data DATA] [--seeds 3]

Ettin (Weller et al. 2025) finds that a decoder, continued briefly as an encoder, stays behind a true encoder.
Gisserot-Boukhlef et al. (2025) find that causal and then masked pretraining is the best use of a budget. The arms here
split a fixed budget, as theirs do. The models have 2 layers of 128, and the longer runs read the novels 1.6 times.

Every arm has the same initial weights, vocabulary, optimiser and schedule, and its windows of text begin at the same
places, in the same order. The budget is in tokens, not FLOPs: the masked arm makes the fewest predictions.

The main measure is `tagging`: part-of-speech accuracy after fine-tuning on 200 sentences, always as an encoder. So the
causal arm first meets [CLS] and bidirectional attention there. `probe` is a linear layer on the frozen model, with its
own attention. Both read a word's last token, where the causal and hybrid arms learned to predict the next one.

Dev chooses the fine-tuning's learning rate for each model. It chooses the pretraining's for each arm and budget, by
the first seed's `tagging`, and the other seeds use that rate.
"""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np
import sentences
from papers import Arguments, tabulate

import gptbert as gb

DECODER = gb.preset("gpt-modern-tiny", vocab_size=4096)
ENCODER = gb.preset("gpt-modern-tiny", vocab_size=4096, attention="bidirectional")
PRETRAINING: Any = {"tokenizer": "wordpiece", "lowercase": False, "batch_size": 32, "seq_len": 64, "optimizer": "muon"}
PRETRAINING |= {
    "documents": "paragraph",
    "schedule": "wsd",
    "cooldown": 0.2,
    "validate_every": 0,
    "validation_tokens": 32768,
}
BUDGETS = [1000, 4000]  # steps: 2 and 8 million tokens
PRETRAINING_RATES = [3e-3, 1e-2, 3e-2]
CAUSAL_PART = 0.25  # of the steps of "causal then masked"
MASKED = gb.Masked(rate=0.3, sentence_task="none")

FINE_TUNING: Any = {"epochs": 10, "batch_size": 16, "seq_len": 64, "validate_every": 0, "checkpoint_every": 0}
RATES = {"tagging": [1e-3, 3e-3, 1e-2], "probe": [3e-2, 1e-1, 3e-1]}
SENTENCES = 200
WORKERS = 2  # one for each core, or for each chip


@dataclasses.dataclass(frozen=True)
class Causal(gb.Causal):
    """On the masked arm's windows, so that a branch reads on where it stopped."""

    uses_boundaries = True

    def stride(self, seq_len: int) -> int:
        return MASKED.stride(seq_len)


@dataclasses.dataclass(frozen=True)
class Hybrid(gb.Objective):
    """GPT-BERT (Charpentier and Samuel 2024): one row in 16 is causal. Position k always predicts token k + 1."""

    masked: gb.Masked = dataclasses.replace(MASKED, next_token=True)

    def adapt(self, model: Any) -> Any:
        return self.masked.adapt(model)

    def stride(self, seq_len: int) -> int:
        return self.masked.stride(seq_len)

    def batch(self, windows: gb.Windows, layout: gb.Layout) -> dict[str, Any]:
        clean, chosen = self.masked.uncorrupted(rows := self.masked.batch(windows, layout))
        causal = windows.uniform("causal") < 1 / 16
        scored = np.where(causal[:, None], np.arange(layout.seq_len) < rows["lengths"][:, None], chosen)[:, 1:]
        inputs = {"tokens": np.where(causal[:, None], clean, rows["tokens"]), "lengths": rows["lengths"]}
        return inputs | {"causal": causal, "targets": clean[:, 1:], "scored": scored}

    def loss(self, network: gb.nn.Network, batch: dict[str, Any]) -> dict[str, gb.Term]:
        states = network(batch["tokens"], batch["lengths"], causal_B=batch["causal"])[:, :-1]
        counts = batch["scored"].sum(axis=1, keepdims=True)  # rows count equally
        total, _ = network.token_losses(states, batch["targets"], batch["scored"] / counts.clip(1))
        return {"token_loss": gb.Term(total, (counts > 0).sum())}


ARMS: dict[str, Any] = {
    "causal": {"arch": DECODER, "objective": Causal()},
    "masked": {"arch": ENCODER, "objective": MASKED},
    "causal then masked": {"arch": ENCODER, "objective": MASKED},
    "hybrid": {"arch": ENCODER, "objective": Hybrid()},
}


def pretrained(text: str, arm: str, steps: int, lr: float, seed: int, out: Any) -> gb.Model:
    run = PRETRAINING | {"data": text, "lr": lr, "warmup": steps // 50, "decay_steps": steps, "seed": seed}
    if arm == "causal then masked":  # a branch goes on with the optimiser's state and the schedule
        trunk = gb.pretrain(gb.Pretrain(**run | ARMS["causal"], steps=round(CAUSAL_PART * steps), out=out / "trunk"))
        run = {"branch_from": trunk.out}
    return gb.pretrain(gb.Pretrain(**run | ARMS[arm], steps=steps, out=out / "pretrained")).model


def trial(data: str, arm: str, steps: int, lr: float, seed: int, out: Any) -> dict[str, float]:
    model, tagged = pretrained(f"{data}/english_novels", arm, steps, lr, seed, out), sentences.tagged(data, "English")
    shared = FINE_TUNING | {"task": gb.Tag(labels=tagged.tags, lm_weight=0, piece="last"), "seed": seed}
    shared |= {"train": tagged.train(SENTENCES, seed), "dev": tagged.dev}
    starts: Any = {"tagging": {"model": model.with_config(attention="bidirectional")}}
    starts["probe"] = {"model": model, "freeze_backbone": True}
    scores: dict[str, float] = {}
    for measure, start in starts.items():
        tried = {rate: gb.Finetune(**shared | start, lr=rate, out=out / f"{measure}-{rate}") for rate in RATES[measure]}
        runs = {rate: gb.finetune(settings) for rate, settings in tried.items()}
        rate, best = max(runs.items(), key=lambda each: each[1].metrics["accuracy"])
        scores |= {f"{measure} rate": rate, f"dev {measure}": best.metrics["accuracy"]}
        scores[f"test {measure}"] = gb.evaluate(gb.Evaluate(model=best.model, data=tagged.test)).metrics["accuracy"]
    return scores


def experiment(arguments: Arguments) -> gb.Table:
    arguments.require(*sentences.NEEDED["English"])
    grid: Any = {"arm": list(ARMS), "steps": BUDGETS}
    out = f"{arguments.out}/encoder_or_decoder"
    sweep = functools.partial(gb.sweep, workers=WORKERS, keep_checkpoints=False)
    run = functools.partial(trial, arguments.data)
    search = sweep(run, grid | {"lr": PRETRAINING_RATES}, seeds=1, out=f"{out}/search")
    tried: dict[tuple[str, int], dict[float, Any]] = {}
    for cell in search.cells:
        if cell.state == "done":
            tried.setdefault((cell.arm["arm"], int(cell.arm["steps"])), {})[float(cell.arm["lr"])] = cell
        elif not str(cell.error).startswith("DivergedError"):  # only a run that diverges loses
            raise gb.UsageError(f"The search has no result for {cell.arm}; run it again.")

    def at_the_best_rate(arm: str, steps: int, seed: int, out: Any) -> dict[str, float]:
        lr, cell = max(tried[arm, steps].items(), key=lambda each: each[1].metrics["dev tagging"])
        return run(arm, steps, lr, seed, out if seed else Path(cell.folder))  # the search has trained the first seed

    table = sweep(at_the_best_rate, grid, seeds=arguments.seeds, out=f"{out}/seeds")
    table = table.show("test tagging", "test probe", title="Encoder or decoder?")
    is_paired = arguments.seeds > 1 and all(cell.state == "done" for cell in table.cells)
    for (arm, steps), rates in tried.items():
        scores = {lr: f"{cell.metrics['dev tagging']:.3f}" for lr, cell in rates.items()}
        found = ", ".join(f"{scores.get(lr, 'diverged')} at {lr}" for lr in PRETRAINING_RATES)
        own = {"arm": arm, "steps": steps}
        chosen = "; ".join(f"{name} {list(table.values(own, f'{name} rate').values())}" for name in RATES)
        table = table.noting(f"{arm}, {steps} steps. Dev tagging in the search: {found}. Fine-tuning rates: {chosen}.")
        for measure in RATES if is_paired and arm != "masked" else ():
            gap = table.difference(own, own | {"arm": "masked"}, f"test {measure}")
            table = table.noting(f"{arm} minus masked, {steps} steps, {measure}: {gap}.")
    return table


if __name__ == "__main__":
    tabulate(experiment, plot=True)
