"""A user's own code never gets a stale or a silently different result."""

import dataclasses
import functools
import os
import random
import re
import threading
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import own_code
import pytest
import tiny
from absl import flags

import gptbert as gb
from gptbert.cli.main import main
from gptbert.store import code
from gptbert.store.code import fingerprint
from gptbert.store.records import digest

TEACHER = None


def small(family, corpus, out, **changes):
    usual = {"steps": 2, "holdout": 0} | ({} if "model" in changes else {"arch": tiny.arch(family, layers=1)})
    return tiny.settings(family, corpus, out, **usual | changes)


class Rule:
    def __init__(self, size, held=None):
        self._size, self._held = size, held

    def __call__(self, tokens, words):
        return np.broadcast_to(np.arange(tokens.shape[1]) // self._size, tokens.shape)


class Slotted:
    __slots__ = ("_size",)

    def __init__(self, size):
        self._size = size


@dataclasses.dataclass(frozen=True)
class SetLater:
    size: dataclasses.InitVar[int]

    def __post_init__(self, size):
        object.__setattr__(self, "_size", size)


def scaled(factor):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(x):
            return factor * function(x)

        return wrapper

    return decorate


def with_attribute(size):
    def function():
        return function.size

    function.size = size
    return function


def reversing(size):
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, None), lambda _, gradient: (-size * gradient,))
    return function


def read_size(settings):
    return settings.SIZE


def passing_on(settings):
    return lambda: read_size(settings)


def module_with(size):
    (module := types.ModuleType("own_settings")).SIZE = size
    return module


def flags_with(size):
    flags.DEFINE_integer("SIZE", size, "", flag_values=(values := flags.FlagValues()))
    flags.DEFINE_float("unread", random.random(), "", flag_values=values)
    return values


class WithMethod(Rule):
    def fingerprint(self):
        return self._size


HOLDERS = {
    "backward rule": reversing,
    "vmap's axes": lambda size: jax.vmap(read_size, in_axes=size),
    "grad's argument": lambda size: jax.jit(jax.grad(read_size, argnums=size)),
    "module passed on": lambda size: passing_on(module_with(size)),
    "flags passed on": lambda size: passing_on(flags_with(size)),
    "beside a method named fingerprint": WithMethod,
    "beside a device": lambda size: Rule(size, jax.make_mesh((1,), ("data",))),
    "beside global generators": lambda size: Rule(size, (random.shuffle, np.random.rand)),
    "private attribute": Rule,
    "slot": Slotted,
    "set after the fields": SetLater,
    "private class attribute": lambda size: type("Class", (), {"_size": size}),
    "special method": lambda size: type("Class", (), {"__mul__": lambda self, x: size * x}),
    "decorator": lambda size: scaled(size)(lambda x: x),
    "function attribute": with_attribute,
    "random generator": lambda size: Rule(1, np.random.default_rng(size)),
    "pattern": lambda size: Rule(1, re.compile("a" * size)),
    "schedule": lambda size: Rule(1, optax.cosine_decay_schedule(1.0, size)),
    "transformation": lambda size: Rule(1, optax.adam(size)),
    "jitted": lambda size: jax.jit(lambda x: size * x),
    "beside a lock": lambda size: Rule(size, threading.Lock()),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_value_counts_wherever_it_is_held(name):
    for measure in (fingerprint, digest):
        first = measure(HOLDERS[name](1))
        random.random(), np.random.rand()
        assert first == measure(HOLDERS[name](1)) != measure(HOLDERS[name](3))


def test_an_attribute_is_not_taken_for_a_global_and_a_task_may_refer_to_its_model(monkeypatch):
    class Reading(gb.Causal):
        def loss(self, network, batch):
            return network.model, TEACHER

    monkeypatch.setitem(globals(), "TEACHER", dataclasses.replace(tiny.random_model("gpt"), task=Reading()))
    first = fingerprint(Reading())
    monkeypatch.setitem(globals(), "model", 1)
    assert fingerprint(Reading()) == first


def test_a_task_with_a_fingerprint_keeps_its_labels(tmp_path):
    class Versioned(gb.Classify):
        fingerprint = property(lambda self: 1)

    rows = [{"text": text, "label": text} for text in ("dog", "fox")]
    gb.finetune(gb.Finetune(model=tiny.random_model("gpt", layers=1), task=Versioned(), train=rows, out=tmp_path))
    assert gb.load(tmp_path, task=Versioned()).task.labels == ("dog", "fox")


def test_a_variable_of_the_environment_counts(monkeypatch):
    found = []
    for value in "112":
        monkeypatch.setenv("WEIGHT", value)
        found.append(fingerprint(lambda: float(os.environ["WEIGHT"])))
    assert found[0] == found[1] != found[2]


def test_a_private_attribute_is_a_change_in_runs_and_sweeps(corpus, tmp_path):
    def trial(rule, seed, out):
        return {"loss": gb.pretrain(small("bert", corpus, out, objective=gb.Masked(unit=rule))).loss}

    first, again, other = (
        gb.sweep(trial, {"rule": {"own": Rule(size)}}, seeds=1, out=tmp_path).cells[0] for size in (1, 1, 3)
    )
    assert first == again and other.metrics != first.metrics
    with pytest.raises(gb.UsageError, match=r"task\.unit\.state"):
        trial(Rule(3), 0, first.folder)


def test_what_cannot_be_compared_is_never_taken_as_unchanged(corpus, tmp_path, capsys):
    rule = Rule(1, held=(number for number in range(3)))
    settings = small("bert", corpus, tmp_path / "run", objective=gb.Masked(unit=rule))
    gb.pretrain(settings)
    with pytest.raises(gb.UsageError, match=r"task\.unit: may have changed.*generator.*`fingerprint`"):
        gb.pretrain(settings)
    for _ in range(2):
        gb.sweep(lambda seed, out: float(rule._size), seeds=1, out=tmp_path / "sweep")
        assert "every cell is called again" in (said := capsys.readouterr().err) and "Cell: seed 0" in said


def test_an_edited_library_is_recorded_and_remarked_on(corpus, tmp_path, monkeypatch, capsys):
    def both():
        gb.pretrain(small("gpt", corpus, tmp_path / "run"))
        gb.sweep(lambda seed, out: 1.0, seeds=1, out=tmp_path / "sweep")
        return capsys.readouterr().err.count("own source has been edited")

    assert both() == both() == 0
    assert code.library_source() in (tmp_path / "run/run.json").read_text()
    for name in ("run/run.json", "sweep/seed-0.json"):
        (tmp_path / name).write_text((tmp_path / name).read_text().replace(code.library_source(), "another"))
    assert both() == 2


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

    first, size = results("first"), gb.count_parameters(model.config)
    with tiny.counting_compilations() as compiled:
        assert model.score(["dog"])[0]["log_probability"] == first[1] and not compiled
    monkeypatch.setitem(globals(), "GAIN", -20)
    assert all(one != other for one, other in zip(results("other"), first, strict=True))
    monkeypatch.setitem(globals(), "INNER", 5)
    assert gb.count_parameters(model.config) == size + 2 * 16 + 1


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


def test_a_loss_that_couples_examples_is_never_split_in_silence(corpus, tmp_path, monkeypatch, capsys):
    whole = gb.pretrain(small("gpt", corpus, tmp_path / "whole", objective=InBatch())).loss
    monkeypatch.setattr("gptbert.nn.footprint.memory_of", lambda device: 1)
    assert gb.pretrain(small("gpt", corpus, tmp_path / "split", objective=InBatch())).loss < whole - 0.1
    assert "set couples_examples" in capsys.readouterr().err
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
    alone = gb.evaluate(gb.Evaluate(model=first, task="causal", data=corpus / "000.txt")).metrics
    assert scored["teacher_loss"] == pytest.approx(alone["loss"])
