"""A user's own code never gets a stale or a silently different result."""

import argparse
import dataclasses
import json
import os
import runpy
import sys
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import own_code
import pandas as pd
import pytest
import tiny
from test_resuming import interrupt

import gptbert as gb
from gptbert.cli.main import main
from gptbert.store.code import source_hash
from gptbert.store.records import describe, public_or_hashed


def small(family, corpus, out, **changes):
    usual = {"steps": 2, "holdout": 0} | ({} if "model" in changes else {"arch": tiny.arch(family, layers=1)})
    return tiny.settings(family, corpus, out, **usual | changes)


def from_environment(name):
    return float(os.environ.get(name, 1))


def reading(read):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Reading(gb.Causal):
        def loss(self, network, batch):
            term = super().loss(network, batch)["token_loss"]
            return {"token_loss": gb.Term(read() * term.total, term.count)}

    return Reading()


def test_whatever_a_loss_reads_counts_and_nothing_else(corpus, tmp_path, monkeypatch):
    (file := tmp_path / "weight").write_text("1")
    args = types.SimpleNamespace(weight=1.0, steps=2)
    monkeypatch.setattr(sys, "argv", ["script", "1"])

    def read():
        import fractions

        return (
            from_environment("SCALE") * float(sys.argv[1]) * float(fractions.Fraction(file.read_text())) * args.weight
        )

    def run():
        return gb.pretrain(small("gpt", corpus, tmp_path / "run", objective=reading(read), steps=args.steps))

    run()
    changes = [
        lambda patch: patch.setenv("SCALE", "100"),
        lambda patch: patch.setattr(sys, "argv", ["script", "2"]),
        lambda patch: patch.setattr(args, "weight", 1.0001),
        lambda patch: file.write_text("1/2"),
    ]
    for change in changes:
        with monkeypatch.context() as patch, pytest.raises(gb.UsageError, match="your loss, block or optimiser"):
            change(patch), run()
    file.write_text("2/2")
    read.__doc__, args.steps = "A docstring.", 3
    assert [run().resumed_from for _ in range(2)] == [2, 3]


class Rule:
    def __init__(self, size):
        self._size, self._held = size, (number for number in range(3))

    def __call__(self, tokens, words):
        return np.broadcast_to(np.arange(tokens.shape[1]) // self._size, tokens.shape)


@pytest.mark.slow
def test_a_masking_rule_and_a_schedule_are_what_they_give(corpus, tmp_path):
    def run(size, rate):
        objective, schedule = gb.Masked(unit=Rule(size)), lambda step: rate * (step + 1)
        return gb.pretrain(small("bert", corpus, tmp_path, objective=objective, schedule=schedule))

    assert [run(1, 0.01).resumed_from for _ in range(2)] == [None, 2]
    for changed, name in {(3, 0.01): "data.samples", (1, 0.02): "schedule.samples"}.items():
        with pytest.raises(gb.UsageError, match=name):
            run(*changed)


class Frames(gb.Dataset):
    batch_size = 4

    def __init__(self, texts, index=None):
        self.frame = pd.DataFrame({"text": list(texts.values())}, index=index)
        self.missing, self.key, self.cache = float("nan"), jax.random.key(0), {}

    def batch(self, step):
        ids = self.cache.setdefault(step, np.frombuffer(self.frame["text"].loc[step % 2].encode().ljust(17), np.uint8))
        rows = np.tile(ids[:17].astype(np.int32), (4, 1))
        return {"tokens": rows[:, :-1], "targets": rows[:, 1:], "lengths": np.full(4, 16, np.int32)}


class Shifted(gb.Mixture):
    shift = 0

    def batch(self, step):
        return self.datasets["one"].batch(step + self.shift)


SECRETS = {"first": "a private letter", "second": "another private letter"}


def trained(data, out, **options):
    return gb.Trainer(
        gb.Training(model=tiny.random_model("gpt", layers=1), out=out), gb.Causal(), data, steps=2, **options
    ).run()


def test_a_data_set_is_its_batches(tmp_path):
    same = Frames(SECRETS)
    assert [trained(data, tmp_path / "run").resumed_from for data in (same, same, Frames(SECRETS))] == [None, 2, 2]
    trained(mixture := Shifted({"one": same}), tmp_path / "mixture")
    mixture.shift = 1
    others = [("run", Frames(dict(reversed(SECRETS.items())))), ("run", Frames(SECRETS, [1, 0])), ("mixture", mixture)]
    for name, data in others:
        with pytest.raises(gb.UsageError, match="your batches"):
            trained(data, tmp_path / name)


def test_a_validation_function_is_called_again(tmp_path, monkeypatch):
    def validate(trainer):
        import own_scoring

        return {"score": own_scoring.SCALE * trainer.mean_losses([Frames(SECRETS).batch(0)])["loss"]}

    monkeypatch.setitem(sys.modules, "own_scoring", scoring := types.SimpleNamespace(SCALE=1))
    first, again = (trained(Frames(SECRETS), tmp_path, validate=validate) for _ in range(2))
    assert again.resumed_from == 2 and again.metrics == first.metrics
    scoring.SCALE = 100
    with pytest.raises(gb.UsageError, match="other scores"):
        trained(Frames(SECRETS), tmp_path, validate=validate)


HOOK = """
import gptbert as gb

class Own(gb.Hook):
    def __init__(self, token):
        self.token, self.seen = token, []

    def after_step(self, trainer, entry):
        self.seen.append(entry["step"] + 1)
"""


def test_a_hook_is_its_source_and_its_plain_fields(tmp_path, module):
    def run(name, source, token="x"):
        return trained(Frames(SECRETS), tmp_path / "run", hooks=[module(name, source).Own(token)])

    run("own_hook", HOOK)
    assert run("documented", HOOK.replace("entry):\n", 'entry):\n        "Counts."  # and no more\n')).resumed_from == 2
    for arguments, name in {("edited", HOOK.replace("+ 1", "+ 2")): "source", ("same", HOOK, "y"): "fields"}.items():
        with pytest.raises(gb.UsageError, match=f"hooks.1.{name}"):
            run(*arguments)
    with tiny.edited_spec(tmp_path / "run") as spec:  # as it was stored with another kind of hash
        spec["hooks"]["1"]["source"] = spec["hooks"]["1"].pop("source_hash")[::-1]
    assert run("own_hook", HOOK).resumed_from == 2


@pytest.mark.parametrize(
    "method",
    [
        *(f"@{each}\n    def limit(self): return 5" for each in ("property", "staticmethod", "classmethod", "jax.jit")),
        *(f"@functools.{each}\n    def limit(self): return 5" for each in ("cache", "cached_property")),
        "def limit(self, value=LIMIT): return value",
        "def limit(self, *, value=LIMIT): return value",
    ],
)
@pytest.mark.parametrize("base", ["object", "flax.linen.Module"])
def test_every_kind_of_method_is_part_of_the_source(base, method, tmp_path):
    def hashed(name, source):
        (tmp_path / name).write_text(source)
        return source_hash(runpy.run_path(str(tmp_path / name))["Own"]())

    source = f"import functools, flax.linen, jax\nLIMIT = 5\nclass Own({base}):\n    {method}\n"
    assert hashed("one.py", source) == hashed("same.py", source) != hashed("other.py", source.replace("5", "3"))


def test_an_edit_does_not_count_until_it_is_loaded(tmp_path):
    (file := tmp_path / "hook.py").write_text(HOOK)
    before = source_hash(running := runpy.run_path(str(file))["Own"]("x"))
    file.write_text(HOOK.replace("+ 1", "+ 20"))
    assert source_hash(running) == before != source_hash(runpy.run_path(str(file))["Own"]("x"))


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithKey(gb.Classify):
    api_key: str = dataclasses.field(default="", repr=False)
    glossary: dict = dataclasses.field(default_factory=dict, compare=False)


class Posting(gb.Hook):
    def __init__(self):
        self.token = os.environ["TOKEN"]


class Listening(gb.Logger):
    def start(self, run):
        self.config = run.config


def test_no_secret_and_no_text_is_recorded_or_published(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "a private token")
    settings = gb.Training(
        model=tiny.random_model("gpt", layers=1, head_bias=False), logger=(logger := Listening()), out=tmp_path / "own"
    )
    gb.Trainer(settings, gb.Causal(), Frames(SECRETS), steps=1, hooks=[Posting()], record=SECRETS).run()
    task, rows = WithKey(api_key="a private key", glossary=SECRETS), [("a", "x"), ("b", "y")]
    tuned = gb.finetune(gb.Finetune(model=settings.model, task=task, train=rows, epochs=1, out=tmp_path / "tuned"))
    tuned.model.export(tmp_path / "exported", run=tuned.out)
    gb.report([tmp_path / "own", tuned.out], tmp_path / "report.html")
    assert "Posting" in json.dumps(logger.config) and "private" not in json.dumps(logger.config)
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"a private" in path.read_bytes()] == []
    assert gb.load(tuned.out, task=WithKey()).task.labels == ("x", "y")


def test_a_task_with_a_fingerprint_keeps_its_labels(tmp_path):
    class Versioned(gb.Classify):
        fingerprint = property(lambda self: 1)

    rows = [{"text": text, "label": text} for text in ("dog", "fox")]
    gb.finetune(gb.Finetune(model=tiny.random_model("gpt", layers=1), task=Versioned(), train=rows, out=tmp_path))
    assert gb.load(tmp_path, task=Versioned()).task.labels == ("dog", "fox")


def edit_library(monkeypatch, name):
    monkeypatch.setattr("gptbert.runs.folder.library_source", lambda: name)
    monkeypatch.setattr("gptbert.train.step.is_built_in", lambda *values: False)  # as in a new process


@pytest.mark.slow
def test_an_edit_to_gptbert_counts_only_if_it_changes_a_number(corpus, tmp_path, monkeypatch, capsys):
    runs = [small("gpt", corpus, tmp_path / name, steps=4, checkpoint_every=2, holdout=0.1, lr=0.1) for name in "ab"]
    first = gb.pretrain(runs[0])
    interrupt(runs[1], 3)
    edits = {
        "gptbert.train.step.weighted_loss": lambda terms, counts=None: 1.01 * gb.nn.terms.weighted_loss(terms, counts),
        "gptbert.train.optim.Schedule.__call__": lambda self, done: 0.02,
        "gptbert.recipes.pretraining.CorpusDataset.validate": lambda self, trainer: {"loss": 0.5},
    }
    for number, (name, edit) in enumerate(edits.items()):
        for settings in runs[: 2 - (number > 0)]:
            with monkeypatch.context() as patch, pytest.raises(gb.UsageError, match="gptbert's has changed"):
                edit_library(patch, name), patch.setattr(name, edit)
                gb.pretrain(settings)
    edit_library(monkeypatch, "harmless"), capsys.readouterr()
    assert gb.pretrain(runs[0]).metrics == first.metrics and "Training" not in capsys.readouterr().err
    assert json.loads((first.out / "checked.json").read_text())["compared"] == ["first steps", "scores"]
    with tiny.counting_compilations() as compiled:
        assert gb.pretrain(runs[0]).resumed_from == 4 and not compiled
    assert gb.pretrain(runs[1]).metrics == first.metrics


WEIGHT, GAIN, INNER, STEP_SIZE = 1, 1, 4, 1


@jax.jit  # which keeps its trace
def weighted(total):
    return WEIGHT * total


@dataclasses.dataclass(frozen=True, kw_only=True)
class Weighted(gb.Causal):
    def loss(self, network, batch):
        term = super().loss(network, batch)["token_loss"]
        return {"token_loss": gb.Term(weighted(term.total), term.count)}


class Gained(nn.Module):
    config: gb.Config

    @nn.compact
    def __call__(self, x, context):
        inner = gb.nn.dense(self.config, gb.nn.Attention(self.config, name="attention")(x, context), INNER, "up")
        return x + GAIN * gb.nn.dense(self.config, inner, self.config.width, "down")


@pytest.mark.slow
def test_a_changed_global_reaches_a_loss_and_an_optimiser(corpus, tmp_path, monkeypatch):
    def optimizer(lr):
        return optax.sgd(STEP_SIZE * lr)

    def losses(name):
        run = gb.pretrain(small("gpt", corpus, tmp_path / name, objective=Weighted(), optimizer=optimizer, lr=0.1))
        scored = gb.evaluate(gb.Evaluate(model=tiny.random_model("gpt"), task=Weighted(), data=corpus / "000.txt"))
        return *tiny.losses(run.out), scored.metrics["loss"]

    first = losses("first")
    monkeypatch.setitem(globals(), "STEP_SIZE", 0)
    assert (still := losses("still"))[0] == first[0] and still[1] != first[1]
    monkeypatch.setitem(globals(), "WEIGHT", 100)
    assert losses("heavy") == pytest.approx([100 * each for each in still], rel=1e-5)


@pytest.mark.slow
def test_a_changed_global_reaches_a_block_in_training_and_inference(corpus, tmp_path, monkeypatch):
    model = tiny.random_model("gpt", layers=1, block=Gained)

    def results(name):
        loss = gb.pretrain(small("gpt", corpus, tmp_path / name, model=model)).loss
        return (
            loss,
            model.score(["dog"])[0]["log_probability"],
            model.embed(["dog"]).vectors[0, 0],
            *model.generate(["a"], 9),
        )

    first = results("first")
    with tiny.counting_compilations() as compiled:
        assert model.score(["dog"])[0]["log_probability"] == first[1] and not compiled
    monkeypatch.setitem(globals(), "GAIN", -20)
    assert all(one != other for one, other in zip(results("other"), first, strict=True))
    for step in (None, 2):
        with pytest.raises(gb.UsageError, match="code of Gained has changed"):
            gb.load(tmp_path / "first", block=Gained, step=step)
    assert gb.load(tmp_path / "first", block=Gained, allow_changed_code=True).config.block is Gained
    with pytest.raises(gb.UsageError, match="has no task of yours with layers"):
        gb.load(tmp_path / "other", block=Gained, task=Weighted())


@pytest.mark.parametrize("name", ["bert-rope", "bert-modern-v2", "gpt2-mine", "released"])
def test_a_name_is_only_a_label(name, corpus, tmp_path):
    def chosen(config):
        return tiny.hyperparameters(config), tiny.hyperparameters(config, gb.Classify())

    for config in (gb.preset("bert-base"), gb.preset("bert-tiny"), gb.Config(layers=1)):
        assert chosen(dataclasses.replace(config, name=name)) == chosen(config)
    assert chosen(gb.preset("bert-base", name=name)) == chosen(gb.preset("bert-base")) != chosen(gb.preset("bert-tiny"))
    tiny.random_model("bert", name=name).save(tmp_path)
    assert chosen(gb.load(tmp_path).config) == chosen(tiny.arch("bert"))


@dataclasses.dataclass(frozen=True, kw_only=True)
class InBatch(gb.Causal):
    def loss(self, network, batch):
        vectors, real = network(batch["tokens"], batch["lengths"]).mean(axis=1), batch["lengths"] > 0
        losses = -jnp.diag(jax.nn.log_softmax(jnp.where(real, vectors @ vectors.T / 16, -1e9)))
        return {"contrast": gb.Term(jnp.where(real, losses, 0).sum(), real.sum())}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Declared(InBatch):
    couples_examples = True


@pytest.mark.slow
def test_a_loss_that_couples_examples_is_never_split(corpus, tmp_path, monkeypatch):
    whole = gb.pretrain(small("gpt", corpus, tmp_path / "whole", objective=InBatch())).loss
    monkeypatch.setattr("gptbert.nn.footprint.memory_of", lambda device: 1)
    undeclared = gb.pretrain(small("gpt", corpus, tmp_path / "undeclared", objective=InBatch()))
    assert undeclared.microbatches == 1 and undeclared.loss == pytest.approx(whole, rel=1e-5)
    assert gb.pretrain(small("gpt", corpus, tmp_path / "split", objective=Weighted())).microbatches == 4
    with pytest.raises(gb.UsageError, match=r"contrast.*leave microbatches out"):
        gb.pretrain(small("gpt", corpus, tmp_path / "asked", objective=InBatch(), microbatches=2))
    declared = gb.pretrain(small("gpt", corpus, tmp_path / "declared", objective=Declared()))
    assert declared.microbatches == 1 and declared.loss == pytest.approx(whole, rel=1e-5)
    with pytest.raises(gb.UsageError, match="couples the examples"):
        gb.pretrain(small("gpt", corpus, tmp_path / "refused", objective=Declared(), microbatches=2))
    with pytest.raises(gb.UsageError, match="couples the examples"):
        gb.evaluate(gb.Evaluate(model=declared.model, task=Declared(), data=corpus))
    arch = tiny.arch("gpt", layers=1, block=type("Balanced", (Gained,), {"couples_examples": True}))
    with pytest.raises(gb.UsageError, match="Balanced couples the examples"):
        gb.pretrain(small("gpt", corpus, tmp_path / "block", arch=arch, microbatches=2))


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithGain(gb.Config):
    gains: tuple[float, ...] = (1.0,)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithMethod(WithGain):
    @property
    def inner_width(self):
        return 7


class ReadsGain(nn.Module):
    config: gb.Config

    @nn.compact
    def __call__(self, x, context):
        return x + self.config.gains[0] * gb.nn.MLP(self.config, name="mlp")(x)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [WithGain, WithMethod])
def test_a_subclass_of_the_configuration_saves_and_opens(kind, corpus, tmp_path):
    config = kind(**vars(tiny.arch("gpt", layers=1, block=ReadsGain)), gains=(3.0,))
    trained, again = (gb.pretrain(small("gpt", corpus, tmp_path, arch=config)).model for _ in range(2))
    opened = [again, gb.load(tmp_path, block=ReadsGain, config=kind)]
    if kind is WithGain:
        opened.append(gb.load(tmp_path, block=ReadsGain))
    else:
        with pytest.raises(gb.UsageError, match=r"config WithMethod; pass it"):
            gb.load(tmp_path, block=ReadsGain)
    for model in opened:
        assert model.config.gains == (3.0,)
        np.testing.assert_array_equal(model.logits([[1, 2]]), trained.logits([[1, 2]]))


@pytest.mark.slow
def test_the_backbone_opens_without_the_users_objective(corpus, tmp_path):
    trained = gb.pretrain(small("gpt", corpus, run := tmp_path / "run", objective=own_code.TwoViews())).model
    main(["export", "--model", str(run), "--out", str(tmp_path / "exported"), "--no-head"])
    np.testing.assert_allclose(gb.load(tmp_path / "exported").logits([[1, 2]]), trained.logits([[1, 2]]), atol=1e-6)
    tuned = gb.finetune(gb.Finetune(model=run, train=[("a", "x"), ("b", "y")], epochs=1, out=tmp_path / "tuned"))
    assert tuned.model.predict(["a"])[0]["label"] in "xy"
    for use in (lambda model: model.export(tmp_path / "whole"), lambda model: model.predict(["a"])):
        with pytest.raises(gb.UsageError, match="task TwoViews; pass it"):
            use(gb.load(run))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inner(gb.Causal):
    """Reports how a network of its own is computed: as the head, or as an auxiliary model."""

    as_head: bool = False

    def head(self, config):
        return gb.nn.Network(config, parent=None) if self.as_head else None

    def auxiliary_models(self, config):
        return {} if self.as_head else {"inner": gb.Auxiliary(config)}

    def loss(self, network, batch):
        inner, real = network.head if self.as_head else network.model("inner"), batch["lengths"] > 0
        one, other = (inner(batch["tokens"]) for _ in range(2))
        reported = {"gap": jnp.abs(one - other).mean(axis=(1, 2)), "bytes": one.dtype.itemsize, "at": network.step}
        own = {name: gb.Term((value * real).sum(dtype=jnp.float32), real.sum(), 0) for name, value in reported.items()}
        return own | super().loss(network, batch) | {"inner_loss": super().loss(inner, batch)["token_loss"]}


@pytest.mark.slow
@pytest.mark.parametrize("as_head", [True, False])
def test_a_second_network_gets_dropout_and_mixed_precision_and_is_saved(as_head, corpus, tmp_path):
    run = gb.pretrain(
        small("gpt", corpus, tmp_path, objective=Inner(as_head=as_head), precision="bfloat16", holdout=0.1)
    )
    log = tiny.log(tmp_path)
    assert log[0]["gap"] > 0.01 and run.metrics["gap"] == 0 and log[0]["bytes"] == 2
    assert [entry["at"] for entry in log] == [0, 1] and log[0]["inner_loss"] != log[0]["token_loss"]
    tiny.assert_trees_equal(gb.load(tmp_path, task=Inner(as_head=as_head)).params, run.model.params)
    assert len(run.model.params) == len(gb.load(tmp_path).params) + 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Taught(gb.Causal):
    teacher: gb.Model

    def auxiliary_models(self, config):
        return {"teacher": gb.Auxiliary(self.teacher, frozen=True)}

    def loss(self, network, batch):
        theirs = super().loss(network.model("teacher"), batch)["token_loss"]
        return super().loss(network, batch) | {"teacher_loss": theirs.replace(weight=0)}


@pytest.mark.slow
def test_a_teacher_is_a_field_and_an_argument_of_the_step_and_is_not_saved(corpus, tmp_path):
    first = tiny.random_model("gpt", layers=1, dropout=0.5, mlp_width=4096)
    second = dataclasses.replace(first, params=tiny.random_params(first.config, seed=1))
    batch = tiny.dataset("gpt", corpus, holdout=0).batch(0)
    for name, teacher in {"first": first, "second": second}.items():
        run = gb.pretrain(small("gpt", corpus, tmp_path / name, objective=Taught(teacher=teacher)))
        expected = optax.softmax_cross_entropy_with_integer_labels(teacher.logits(batch["tokens"]), batch["targets"])
        assert tiny.log(run.out)[0]["teacher_loss"] == pytest.approx(float(expected.mean()), rel=1e-5)
        assert run.model.params.keys() == gb.load(run.out, step=2).params.keys() == {"tokens", "backbone"}
    with pytest.raises(gb.UsageError, match=r"task\.teacher\.fingerprint"):
        gb.pretrain(small("gpt", corpus, tmp_path / "first", objective=Taught(teacher=second)))
    scored = gb.evaluate(gb.Evaluate(model=run.model, task=Taught(teacher=first), data=corpus / "000.txt")).metrics
    alone = gb.evaluate(gb.Evaluate(model=first, task="causal", data=corpus / "000.txt", seq_len=16)).metrics
    assert scored["teacher_loss"] == pytest.approx(alone["loss"])


DECAY = 0.9


class Averaging(gb.Hook):
    def after_step(self, trainer, entry):
        entry["average"] = sum(DECAY * each for each in [entry["loss"]])


def test_what_is_recorded_or_named_inside_a_comprehension_counts(corpus, tmp_path, monkeypatch):
    data = gb.dataset(settings := small("gpt", corpus, tmp_path))

    def spec(**record):
        return gb.Trainer(settings, data.task, data, hooks=[Averaging()], record=record).spec

    pairs = [(argparse.Namespace(rate=1), argparse.Namespace(rate=2)), (b"a", b"b"), (np.array(["a"]), np.array(["b"]))]
    for one, other in pairs:
        assert spec(value=one).changes_to(spec(value=other)) and not spec(value=one).changes_to(spec(value=one))
    with pytest.raises(gb.UsageError, match="value holds an object of type object"):
        spec(value=[object()])
    assert spec(value=np.arange(99)).record["value"] == public_or_hashed(describe(np.arange(99)))  # as migrated
    before = spec()
    monkeypatch.setitem(globals(), "DECAY", 0.5)
    assert before.changes_to(spec())


@dataclasses.dataclass(frozen=True)
class TaughtFromAFolder(gb.Causal):
    folder: str = ""

    def auxiliary_models(self, config):
        return {"teacher": gb.Auxiliary(gb.load(self.folder), frozen=True)}

    def loss(self, network, batch):
        gaps = (network(batch["tokens"]) - network.model("teacher")(batch["tokens"])) ** 2
        return {"gap": gb.Term((gaps.sum((1, 2)) * (batch["lengths"] > 0)).sum(), (batch["lengths"] > 0).sum())}


def test_a_teacher_that_a_task_loads_itself_counts_by_its_weights(corpus, tmp_path):
    teacher, specs = tiny.random_model("gpt", layers=1), []
    for seed in (0, 1):
        dataclasses.replace(teacher, params=tiny.random_params(teacher.config, seed)).save(
            tmp_path / "t", overwrite=True
        )
        settings = small("gpt", corpus, tmp_path / "run", objective=TaughtFromAFolder(str(tmp_path / "t")))
        data = gb.dataset(settings)
        specs.append(gb.Trainer(settings, data.task, data, model=data.model).spec)
    assert [each.path for each in specs[0].changes_to(specs[1])] == [("program",)]
