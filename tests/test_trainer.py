"""The public trainer, data sets, tasks and hooks, as a script of a user's would use them."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import own_code
import pytest
import texts
import tiny
from test_resuming import Stop, stop_at

import gptbert as gb
from gptbert.store.weights import flatten
from gptbert.train.optim import Optimizer


@dataclasses.dataclass
class Counting(gb.Dataset):
    stride: int = 1
    batch_size: int = 4

    def batch(self, step):
        ids = (step + np.arange(self.batch_size)[:, None] + self.stride * np.arange(17)) % 256
        return {"tokens": ids[:, :-1], "targets": ids[:, 1:], "lengths": np.full(self.batch_size, 16)}


def trainer(out, data=None, steps=4, hooks=(), validate=None, **changes):
    usual = {"arch": tiny.arch("gpt"), "tokenizer": "bytes", "dropout": 0.1, "log_every": 1, "checkpoint_every": 2}
    settings = gb.Training(out=out, **usual | changes)
    return gb.Trainer(settings, gb.Causal(), data or Counting(), steps=steps, hooks=hooks, validate=validate)


def test_the_trainer_on_a_built_in_data_set_is_pretrain(corpus, tmp_path):
    expected, data = gb.pretrain(tiny.settings("gpt", corpus, tmp_path / "a")), tiny.dataset("gpt", corpus)
    found = gb.Trainer(gb.Training(model=data.model, out=tmp_path / "b", log_every=1), data.task, data).run()
    assert tiny.losses(found.out) == tiny.losses(expected.out) and found.metrics == expected.metrics
    other = tiny.dataset("gpt", corpus, seed=1)
    with pytest.raises(gb.UsageError, match=r"data\.seed: 0 -> 1"):
        gb.Trainer(gb.Training(model=other.model, out=tmp_path / "b"), other.task, other).run()


def test_a_data_set_of_ones_own_resumes_and_is_recorded(tmp_path):
    def validate(trainer):
        return trainer.mean_losses([Counting().batch(99)])

    whole = trainer(tmp_path / "whole", validate=validate).run()
    with pytest.raises(Stop):
        trainer(tmp_path / "run", validate=validate, **stop_at(3)).run()
    for changes, message in [
        ({"data": Counting(stride=2), "validate": validate}, "your batches or your schedule"),
        ({"data": Counting(batch_size=2), "validate": validate, "allow_changes": True}, "another batch size"),
        ({"validate": lambda trainer: {"loss": 0}}, r"validate\.source"),
    ]:
        with pytest.raises(gb.UsageError, match=message):
            trainer(tmp_path / "run", **changes).run()
    assert trainer(tmp_path / "run", validate=validate).run().metrics == whole.metrics
    batch = Counting().batch(99)
    expected = optax.softmax_cross_entropy_with_integer_labels(whole.model.logits(batch["tokens"]), batch["targets"])
    assert whole.metrics["loss"] == pytest.approx(float(expected.mean()), rel=1e-5)


@dataclasses.dataclass(frozen=True)
class StopAt(gb.Hook):
    step: int

    def is_due(self, trainer, step):
        return step == self.step

    def after_step(self, trainer, entry):
        entry["gain"] = trainer.model.params["backbone"]["final_norm"]["scale"][0]
        trainer.stop()


class StopBefore(StopAt):
    def is_due(self, trainer, step):
        return False

    def before_step(self, trainer, step):
        if step == self.step:
            trainer.stop()


@pytest.mark.parametrize("platform", ["cpu", "tpu"])  # on the second, metrics are read a step late
def test_a_hook_sees_its_steps_weights_logs_and_stops_the_run(platform, tmp_path, monkeypatch):
    monkeypatch.setattr("gptbert.train.trainer.platform_of", lambda mesh: platform)
    result = trainer(tmp_path, steps=9, hooks=[StopAt(3)], log_every=100).run()
    assert result.step == 3 and [entry["step"] for entry in tiny.log(tmp_path)] == [1, 3]
    assert tiny.log(tmp_path)[-1]["gain"] == result.model.params["backbone"]["final_norm"]["scale"][0] != 1
    tiny.assert_trees_equal(gb.load(tmp_path, step=3).params, result.model.params)
    with pytest.raises(gb.UsageError, match="hooks"):
        trainer(tmp_path, steps=9, hooks=[StopAt(5)]).run()
    before = trainer(tmp_path.with_name(f"before-{platform}"), steps=9, hooks=[StopBefore(4)]).run()
    assert (before.step, before.loss) == (3, result.loss)
    tiny.assert_trees_equal(before.model.params, result.model.params)


def test_a_trainer_applies_freeze_layers_as_finetune_does(tmp_path):
    model = tiny.random_model("gpt")
    settings = gb.Finetune(model=model, train="unread", freeze_layers=1, warmup=0, out=tmp_path)
    found, before = gb.Trainer(settings, gb.Causal(), Counting(), steps=1).run().model.params, model.params
    tiny.assert_trees_equal(found["backbone"]["layer_0"], before["backbone"]["layer_0"])
    assert (found["backbone"]["final_norm"]["scale"] != before["backbone"]["final_norm"]["scale"]).any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batch_size": 5}, "data set's is 4"),
        ({"limit": 5}, "no effect on a Trainer"),
        ({"tokenizer": None}, "no text to train a vocabulary"),
        ({"steps": None}, "number of updates"),
        ({"freeze": ("layer_9",)}, "freeze has the pattern 'layer_9'"),
        ({"freeze": ("(",)}, "not a regular expression"),
        ({"freeze": ("mlp",), "lr_multipliers": {"mlp": 2}}, "lr_multipliers has the pattern"),
        ({"weight_decays": {"mlp": -1}}, "0 or more"),
        ({"weight_decays": {"mlp": 1}, "optimizer": optax.sgd}, "weight_decays has no effect"),
        ({"schedule": lambda step: 0.1, "lr": 0.1}, "lr has no effect"),
        ({"schedule": lambda step: -1}, "learning rate of -1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_or_unused_setting_is_refused(changes, message, tmp_path):
    with pytest.raises(gb.UsageError, match=message):
        trainer(tmp_path, **changes).run()


def test_a_model_that_lacks_the_data_sets_tokens_is_refused(tmp_path):
    model = tiny.random_model("gpt")
    data = gb.dataset(gb.Finetune(model=model, train=[("a", "x"), ("b", "y")]))
    with pytest.raises(gb.UsageError, match="another vocabulary"):
        gb.Trainer(gb.Training(model=model, out=tmp_path), data.task, data).run()


def test_freezing_multipliers_and_a_schedule_by_pattern(tmp_path):
    def subtract_the_learning_rate(lr):
        return optax.stateless(lambda gradients, params: jax.tree.map(lambda g: jnp.full_like(g, -lr), gradients))

    options = {
        "optimizer": subtract_the_learning_rate,
        "schedule": lambda step: 0.01 * step,
        "freeze": ("layer_0/mlp_",),
    }
    model = trainer(tmp_path, lr_multipliers={"layer_1/mlp": 3, "layer_1": 0.5}, **options).run().model
    gains = {name: leaf[0] for name, leaf in flatten(model.params["backbone"]).items() if name.endswith("scale")}
    moved = {"layer_0/attention": 1, "layer_0/mlp": 0, "layer_1/attention": 0.5, "layer_1/mlp": 3, "final": 1}
    assert gains == pytest.approx({f"{name}_norm/scale": 1 - 0.06 * each for name, each in moved.items()})


@pytest.mark.parametrize("kind", ["adamw", "bert-adam", "muon"])
def test_weight_decay_by_pattern(kind):
    params = {"backbone": {name: {"kernel": np.ones((2, 2)), "bias": np.ones(2)} for name in ("a", "b")}}
    optimizer = Optimizer(kind, (0.9, 0.99), 1e-8, 0, weight_decays=(("a/kernel", 0), ("a/", 2))).build(0.1, 0.5)
    updates, _ = optimizer.update(jax.tree.map(np.zeros_like, params), optimizer.init(params), params)
    found = {name: float(leaf.mean()) for name, leaf in flatten(updates["backbone"]).items()}
    assert found == pytest.approx({"a/kernel": 0, "a/bias": -0.2, "b/kernel": -0.05, "b/bias": 0})


class Gated(gb.nn.Block):
    start: float = 0.0

    sharding_rules = (("gate$", ("fsdp",)),)

    @nn.compact
    def __call__(self, x, context):
        gate = self.param("gate", nn.initializers.constant(self.start), x.shape[-1:])
        real = context.visible.lengths_B > 0 if context.visible.lengths_B is not None else jnp.ones(len(x))
        self.sow("losses", "penalty", gb.Term((context.layer + 1) * gate.sum() * real.sum(), real.sum(), weight=0.5))
        return super().__call__(x, context)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"scan": True, "remat": True, "microbatches": 2}], ids=["unrolled", "scanned"])
def test_a_block_has_its_index_options_and_a_loss_on_trained_weights(options, tmp_path, capsys):
    model = tiny.random_model("gpt").with_block(Gated, start=0.25)
    assert "32 new parameters start from fresh values: layer_*/gate" in capsys.readouterr().err
    settings = gb.Training(model=model, out=tmp_path, optimizer=optax.sgd(0.1), clip=0, **options)
    result = gb.Trainer(settings, gb.Causal(), Counting(), steps=1).run()
    (entry,) = tiny.log(tmp_path)
    assert entry["penalty"] == (4 + 2 * 4) / 2 and entry["loss"] == pytest.approx(entry["token_loss"] + 3)
    opened = gb.load(tmp_path, block=Gated)
    assert opened.config.block_options == (("start", 0.25),) and len(opened.generate(["a"], 2)) == 1
    gates = [result.model.params["backbone"][f"layer_{layer}"]["gate"][0] for layer in range(2)]
    assert gates == pytest.approx([0.25 - 0.025, 0.25 - 0.05])


def test_a_block_that_would_lose_trained_weights_or_lacks_an_option_is_refused():
    model = tiny.random_model("gpt")
    with pytest.raises(gb.UsageError, match=r"attention_norm/\w+ is not expected"):
        model.with_block(own_code.Sandwich)
    with pytest.raises(gb.UsageError, match="no such field"):
        model.with_block(Gated, begin=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Weighted(gb.Classify):
    extra_columns = ("weight",)

    def terms(self, logits, batch):
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
        return {"label_loss": gb.Term((losses * batch["weight"]).sum(), batch["weight"].sum())}


def test_example_weights_reach_the_loss(tmp_path):
    (path := tmp_path / "a.csv").write_text("Reviews\nWeight;text;label\n3;a long dog;x\n\n0.5;b;y\n0;cc;x\n")
    options = {"model": tiny.random_model("bert", layers=1), "task": Weighted(), "train": path, "epochs": 1, "lr": 0}
    result = gb.finetune(gb.Finetune(out=tmp_path / "run", dev=[("no weight", "x")], **options))
    first, second = (each["probabilities"] for each in result.model.predict(["a long dog", "b"]))
    assert result.loss == pytest.approx(-(3 * np.log(first["x"]) + 0.5 * np.log(second["y"])) / 3.5, rel=1e-5)
    path.write_text(path.read_text().replace("0.5", "2"))
    with pytest.raises(gb.UsageError, match=r"train\.fingerprint"):
        gb.finetune(gb.Finetune(out=tmp_path / "run", dev=[("no weight", "x")], **options))
    for content, message in {
        "text,label\na,x\n": "no column 'weight'",
        "text,label,weight\na,x,n/a": "line 2, has 'n/a'",
    }.items():
        path.write_text(content)
        with pytest.raises(gb.UsageError, match=message):
            gb.dataset(gb.Finetune(**options))


def test_records_in_memory_are_read_as_files_are(corpus, tmp_path):
    files = sorted(map(str, corpus.iterdir()))
    records = [{"Body": texts.document(index, 60), "year": index} for index in range(12)]
    expected = tiny.dataset("bert", files).batch(1)
    tiny.assert_trees_equal(tiny.dataset("bert", records, text="body").batch(1), expected)
    mixed = [
        tiny.dataset("gpt", [first, files[2]], weights=(1, 2), holdout=0, **options).batch(1)
        for first, options in ((files[0], {}), (records[:1], {"text": "body"}))
    ]
    tiny.assert_trees_equal(*mixed)
    run = {"text": "body", "steps": 1, "validation": records[:2]}
    assert "loss/validation" in gb.pretrain(tiny.settings("gpt", records, tmp_path, **run)).metrics
    assert "lazy" not in (tmp_path / "run.json").read_text()
    records[5]["Body"] += " More."
    with pytest.raises(gb.UsageError, match=r"data\.sources: "):
        gb.pretrain(tiny.settings("gpt", records, tmp_path, **run))
    for data, message in [
        (records, "no column 'text'"),
        ([{"text": "a"}, "b"], "Item 1 of the records"),
        ([3], "neither a path"),
    ]:
        with pytest.raises(gb.UsageError, match=message):
            tiny.dataset("gpt", data)


def test_a_mixture_holds_each_data_sets_batch():
    model = tiny.random_model("bert", context=64)
    words = gb.dataset(gb.Finetune(model=model, task=gb.Tag(), train=[(["a", "dog"], ["O", "B-X"])] * 3, batch_size=2))
    long = gb.dataset(gb.Finetune(model=model, task=gb.Regress(), train=[("a" * 40, 0.5)], batch_size=3))
    batch, own = gb.Mixture({"words": words, "long": long}).batch(1), words.batch(1)
    assert batch["words"].tolist() == [1, 0, 0, 0, 0] and batch["long/labels"].tolist() == [0, 0, 0.5, 0, 0]
    assert batch["tokens"].shape == batch["words/labels"].shape == (5, 48) and batch["lengths"][2] == 42
    np.testing.assert_array_equal(batch["words/labels"][0, :32], own["labels"][0])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Centred(gb.Regress):
    """Learns a field of its own from the training set."""

    mean: float = 0.0

    def fitted(self, examples, config):
        return dataclasses.replace(
            super().fitted(examples, config), mean=float(np.mean([each.label for each in examples]))
        )


def test_what_a_task_learned_from_its_training_set_comes_back(tmp_path):
    options = {"model": tiny.random_model("bert", layers=1), "train": [("a", 1), ("b", 4)], "epochs": 1}
    gb.finetune(gb.Finetune(task=Centred(), out=tmp_path, **options))
    assert gb.load(tmp_path, task=Centred()).task.mean == 2.5 and gb.load(tmp_path, task=Centred(mean=1)).task.mean == 1
