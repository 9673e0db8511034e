"""A pretraining ablation that two CPU cores can resolve.

Each arm pretrains a tiny model on two million tokens, once for each seed. It is then measured in three ways:

    tagging   fine-tuning on a few tagged sentences: parts of speech in English, named entities in Chinese
    probe     the same sentences, with a linear layer on frozen features
    BLiMP     zero-shot, on the first pairs of each paradigm; only for left-to-right models, since BERT stays near 0.5

Every arm tries the same learning rates, a dev set chooses one, and the table shows a test set.
The measures were chosen on one contrast, pretrained against not pretrained.
To borrow the protocol, give `compare` arms of your own, as ablations.py does.
"""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sentences
from papers import Arguments

import gptbert as gb

VOCABULARY = 4096
PRETRAINING: dict[str, Any] = {"steps": 1000, "batch_size": 32, "seq_len": 64, "validation_tokens": 32768}
CHECKPOINTS = (0, 30, 100, 300, 1000)
MASKING: dict[str, Any] = {"rate": 0.3}  # a short run learns more from twice the paper's 15%

SENTENCES = 200
FINE_TUNING = {"epochs": 10, "batch_size": 16, "seq_len": 64}
LEARNING_RATES = {"fine-tuned": [1e-3, 3e-3, 1e-2], "frozen": [1e-2, 3e-2, 1e-1]}
BLIMP_PAIRS = 30

PRESETS = {"gpt": "gpt-modern-tiny", "bert": "bert-modern-tiny"}
# The results were measured with these changes to the presets: BERT has GPT's block, segments and a pooler.
SHAPES: dict[str, dict[str, Any]] = {
    "gpt": {"head_bias": True},
    "bert": {
        **{"norm": "rms", "norm_eps": 1e-6, "activation": "swiglu", "gated": None, "first_attention_norm": True},
        **{"segments": 2, "pooler": True, "head_transform": False, "mean_pooled": False},
    },
}
QUIETLY: dict[str, Any] = {"validate_every": 0, "checkpoint_every": 0}  # only at the end
WHAT_IS_MEASURED = {
    "tagging": f"Tagging: part-of-speech accuracy on short sentences of English EWT's test set, "
    f"after training on {SENTENCES} sentences. "
    "The trivial baseline gives each word its commonest tag in those sentences.",
    "probe": "Probe: the same, with a linear layer on the frozen last layer.",
    "BLiMP": f"BLiMP: zero-shot accuracy on the first {BLIMP_PAIRS} pairs of each paradigm.",
    "loss": "Loss: on held-out text, in nats for each predicted token (for BERT, at [MASK]).",
}


@dataclasses.dataclass(frozen=True)
class Run:
    """A pretraining run, with its preset's optimiser. Tables share the runs that have the same name."""

    name: str
    family: str  # gpt, bert, lstm or elmo
    arch: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # changes to the preset
    masking: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # changes to BERT's gb.Masked
    language: str = "English"
    steps: int | None = None  # in place of the protocol's

    def pretrain(self, arguments: Arguments, seed: int) -> gb.Result:
        return gb.pretrain(
            gb.Pretrain(
                arch=self.config,
                data=sentences.corpus(arguments.data, self.language),
                tokenizer="wordpiece",
                lowercase=False,
                objective=gb.Masked(**MASKING | dict(self.masking)) if self.family == "bert" else None,
                **{**PRETRAINING, "steps": self.steps or PRETRAINING["steps"]},
                keep_steps=CHECKPOINTS if self.name == "gpt" else (),
                **QUIETLY,
                seed=seed,
                out=self.folder(arguments, seed),
            )
        )

    @property
    def config(self) -> gb.Config:
        changes = {"vocab_size": VOCABULARY, **SHAPES.get(self.family, {}), **self.arch}
        return gb.preset(PRESETS.get(self.family, f"{self.family}-tiny"), **changes)

    def folder(self, arguments: Arguments, seed: int) -> str:
        return f"{arguments.out}/pretrained/{self.name}/seed-{seed}"


GPT, BERT = Run("gpt", "gpt"), Run("bert", "bert")
CHINESE_BERT = Run("bert-chinese-token", "bert", language="Chinese")


@dataclasses.dataclass(frozen=True)
class Arm:
    """A row of a table: a run, and how it is used."""

    run: Run
    pretrained: bool = True
    step: int | None = None  # a checkpoint in place of the finished model
    task: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # changes to gb.Tag
    fine_tuning: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # changes to gb.Finetune

    @property
    def name(self) -> str:
        """Tables share the cells of the arms that have the same name."""
        changes = {"step": self.step, **self.task, **self.fine_tuning}
        named = [f"{key} {value}" for key, value in changes.items() if value is not None]
        return " ".join([self.run.name, *["not pretrained"] * (not self.pretrained), *named])

    def frozen(self, **task: Any) -> "Arm":
        """The probe: only the head is trained."""
        task = {**self.task, "lm_weight": 0, **task}
        return dataclasses.replace(self, task=task, fine_tuning={**self.fine_tuning, "freeze_backbone": True})

    def model(self, arguments: Arguments, seed: int) -> gb.Model:
        result = self.run.pretrain(arguments, seed)
        return result.model if self.step is None else gb.load(result.out, step=self.step)


def held_out_loss(arguments: Arguments, run: Run) -> gb.Table:
    def trial(run: Run, seed: int, out: Any) -> dict[str, float]:
        metrics = run.pretrain(arguments, seed).metrics
        return {"test": metrics.get("mask_loss", metrics.get("token_loss", math.nan))}

    return arguments.sweep("loss", trial, run={run.name: run})


def blimp(arguments: Arguments, arm: Arm) -> gb.Table:
    def trial(arm: Arm, seed: int, out: Any) -> gb.Evaluation:
        data = f"{arguments.data}/blimp"
        found = gb.evaluate(gb.Evaluate(model=arm.model(arguments, seed), task="blimp", data=data, limit=BLIMP_PAIRS))
        return _renamed(found, test="accuracy")

    return arguments.sweep("blimp", trial, arm={arm.name: arm})


def tagging(arguments: Arguments, arm: Arm) -> gb.Table:
    """With an axis for the learning rate."""

    def trial(arm: Arm, lr: float, seed: int, out: Any) -> gb.Result:
        model, data = arm.model(arguments, seed), sentences.tagged(arguments.data, arm.run.language)
        start = {"model": model} if arm.pretrained else {"arch": model.config, "tokenizer": model.tokenizer}
        sets = {"train": data.train(SENTENCES, seed), "dev": data.dev, "test": data.test}
        options: dict[str, Any] = {"by_length": True, **start, **sets, **FINE_TUNING, **arm.fine_tuning, **QUIETLY}
        result = gb.finetune(
            gb.Finetune(task=gb.Tag(labels=data.tags, **arm.task), lr=lr, seed=seed, out=out, **options)
        )
        metric = {"English": "accuracy", "Chinese": "f1"}[arm.run.language]
        return _renamed(result, dev=metric, test=f"test_{metric}")

    rates = LEARNING_RATES["frozen" if arm.fine_tuning.get("freeze_backbone") else "fine-tuned"]
    return arguments.sweep("tagging", trial, arm={arm.name: arm}, lr=rates)


def _renamed(result: Any, **names: str) -> Any:
    """Every measure's scores are called dev and test, so that one table can hold them all."""
    metrics, errors = (
        {new: own[old] for new, old in names.items()} for own in (result.metrics, result.standard_errors)
    )
    collapsed = result.details.get("test", {}).get("collapsed", False)
    changes = {"metrics": metrics, "standard_errors": errors, "details": {"collapsed": collapsed}}
    return dataclasses.replace(result, **changes | ({"records": []} if isinstance(result, gb.Evaluation) else {}))


def _measured(arguments: Arguments, arm: Arm, measure: str) -> gb.Table | None:
    """None where the measure cannot tell this arm from another, or does not apply to its model."""
    is_plain = not (arm.task or arm.fine_tuning)
    if measure == "tagging":
        return tagging(arguments, arm)
    if measure == "probe":
        return tagging(arguments, arm.frozen()) if is_plain else None
    if not (is_plain and arm.pretrained):
        return None
    if measure == "loss":
        return held_out_loss(arguments, arm.run) if arm.step is None else None
    return blimp(arguments, arm) if arm.run.language == "English" else None


def compare(
    arguments: Arguments,
    axis: str,
    arms: Mapping[str, Arm],
    contrasts: Sequence[tuple[str, str]] = (),
    measures: Sequence[str] = ("tagging", "probe"),
) -> gb.Table:
    """A row for each arm. Each contrast names two arms, and gets their difference on each measure.

    Further measures are `BLiMP`, and `loss` on held-out text, which compares only arms that have the same objective.
    """
    languages = list(dict.fromkeys(arm.run.language for arm in arms.values()))
    arguments.require(
        *(name for each in languages for name in sentences.NEEDED[each]), *["blimp"] * ("BLiMP" in measures)
    )
    tried = [cell for arm in arms.values() for cell in held_out_loss(arguments, arm.run).cells]
    seeds, cells, rates = sorted({cell.seed for cell in tried}), [], []
    for (label, arm), measure in itertools.product(arms.items(), measures):
        found = _measured(arguments, arm, measure)
        blank = [dataclasses.replace(tried[0], seed=seed, state="done", metrics={}) for seed in seeds]
        kept = blank if found is None else found.cells
        if found and "lr" in found.cells[0].arm:
            kept = found.best("lr", on="max:dev").cells
            rates += [f"{label}, {measure}: {each.arm['lr']}" for each in found.cells if each.folder == kept[0].folder]
        cells += [dataclasses.replace(cell, arm={axis: label, "measure": measure}) for cell in kept]
    table = gb.Table(cells=tuple(cells)).show("test", across="measure", intervals=True, each_seed=False)
    trivial = {
        "trivial baseline" + f", {each}" * (len(languages) > 1): _baselines(arguments, each, measures, seeds)
        for each in languages
    }
    return table.beside(trivial).noting(
        *_differences(table, axis, contrasts, measures),
        "The laptop protocol. Each seed repeats the pretraining and draws its own training sentences.",
        *(WHAT_IS_MEASURED[measure] for measure in measures),
        "In Chinese, the sentences are from People's Daily and the score is entity F1." * ("Chinese" in languages),
        f"Learning rates chosen on dev: {'; '.join(rates)}." * bool(rates),
    )


def _baselines(arguments: Arguments, language: str, measures: Sequence[str], seeds: Sequence[int]) -> dict[str, float]:
    data = sentences.tagged(arguments.data, language)
    lexicon = (sentences.commonest_tag_accuracy(data.train(SENTENCES, seed), data.test) for seed in seeds)
    tags = round(statistics.fmean(lexicon), 3) if language == "English" else 0
    return {name: value for name, value in {"tagging": tags, "probe": tags, "BLiMP": 0.5}.items() if name in measures}


def _differences(
    table: gb.Table, axis: str, contrasts: Sequence[tuple[str, str]], measures: Sequence[str]
) -> Iterator[str]:
    for (one, other), measure in itertools.product(contrasts, measures):
        first, second = ({axis: label, "measure": measure} for label in (one, other))
        if len(table.values(first, "test").keys() & table.values(second, "test").keys()) > 1:
            yield f"{one} minus {other}, {measure}: {table.difference(first, second, 'test')}."
