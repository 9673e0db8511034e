"""What a run keeps, what it takes from its record, and what it says of its result."""

import dataclasses
import json
import math
import shutil

import ema
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import texts
import tiny
from test_resuming import Stop, interrupt, stop_at

import gptbert as gb
from gptbert import presets
from gptbert.data.io import files
from gptbert.store.checkpoints import saved_steps


def test_extending_a_run_deletes_nothing_that_it_kept(corpus, tmp_path):
    def run(**changes):
        gb.pretrain(tiny.settings("gpt", corpus, tmp_path, checkpoint_every=1, holdout=0, **changes))
        return saved_steps(tmp_path / "checkpoints")

    finished = gb.pretrain(
        tiny.settings("gpt", corpus, tmp_path, checkpoint_every=1, holdout=0, steps=3, keep_last=100)
    )
    assert run(steps=6) == [1, 2, 3, 4, 5, 6]
    tiny.assert_trees_equal(gb.load(tmp_path, step=3).params, finished.model.params)
    assert run(steps=8, keep_last=1) == [1, 2, 3, 6, 8]


def test_nor_does_an_extension_that_dies_before_its_first_checkpoint(corpus, tmp_path):
    gb.pretrain(tiny.settings("gpt", corpus, tmp_path, checkpoint_every=2, holdout=0, steps=2))
    interrupt(longer := tiny.settings("gpt", corpus, tmp_path, checkpoint_every=2, holdout=0, steps=10), 3)
    gb.pretrain(longer)
    assert saved_steps(tmp_path / "checkpoints") == [2, 8, 10]


def test_a_finished_run_looks_at_each_file_once_and_reads_none(corpus, tmp_path, monkeypatch):
    gb.pretrain(settings := tiny.settings("gpt", corpus, tmp_path))
    looked, real = [], files.size_and_version
    monkeypatch.setattr(files, "size_and_version", lambda path: looked.append(path) or real(path))
    monkeypatch.setattr("gptbert.data.tokens.corpus.Corpus.pieces", None)
    assert gb.pretrain(settings).resumed_from == 6 and sorted(looked) == sorted(corpus.iterdir())


def test_the_best_checkpoint_survives_and_the_result_says_that_the_last_is_worse(tmp_path):
    (tmp_path / "a.txt").write_text("abcd" * 100)
    (tmp_path / "b.txt").write_text("abcd" * 10 + "wxyz" * 10)
    options = {"validation": tmp_path / "b.txt", "steps": 40, "validate_every": 4, "lr": 0.05, "keep_last": 1}
    result = gb.pretrain(tiny.settings("gpt", tmp_path / "a.txt", tmp_path / "run", schedule="constant", **options))
    losses = {each["step"]: each["validation_loss"] for each in tiny.log(result.out) if "validation_loss" in each}
    best = min(losses, key=losses.get)
    assert (
        result.details["best"] == {"step": best, "loss": losses[best]} and losses[best] < result.metrics["loss"] - 0.1
    )
    assert f"kept checkpoint {best}" in result.protocol and saved_steps(result.out / "checkpoints") == [best, 40]
    kept = gb.pretrain(
        tiny.settings("gpt", tmp_path / "a.txt", tmp_path / "best", schedule="constant", keep="best", **options)
    )
    assert (kept.model_step, kept.metrics["loss"]) == (best, losses[best]) and "best" not in kept.details


def test_a_loss_that_is_worse_than_guessing_is_remarked_on(corpus, tmp_path):
    wild, calm = (gb.pretrain(tiny.settings("gpt", corpus, tmp_path / str(lr), lr=lr, steps=2)) for lr in (20, 0))
    assert "worse than the 5.56 of guessing" in wild.protocol and "guessing" not in calm.protocol


def test_how_often_it_validates_counts_only_if_that_chooses_the_model(tmp_path):
    texts.write_labelled(file := tmp_path / "train.tsv", 8, 0)
    settings = gb.Finetune(model=tiny.random_model("gpt", layers=1), train=file, dev=file, epochs=2, validate_every=1)
    for keep in ("last", "best"):
        gb.finetune(dataclasses.replace(settings, keep=keep, out=tmp_path / keep))
    assert gb.finetune(dataclasses.replace(settings, validate_every=10, out=tmp_path / "last")).resumed_from == 2
    for every in (10, None):
        with pytest.raises(gb.UsageError, match="validate_every: 1 -> "):
            gb.finetune(dataclasses.replace(settings, keep="best", validate_every=every, out=tmp_path / "best"))


class Balancing(nn.Module):
    config: gb.Config

    @nn.compact
    def __call__(self, x, context):
        real = np.ones(len(x)) if context.visible.lengths_B is None else context.visible.lengths_B > 0
        self.sow("losses", "balance", gb.Term(7.0 * real.sum(), real.sum()))
        return x + gb.nn.MLP(self.config, name="mlp")(x)


def test_the_validation_loss_means_the_same_in_every_arm(corpus, tmp_path):
    (other := tmp_path / "other.txt").write_text("0123456789" * 300)
    arch = tiny.arch("gpt", layers=1, block=Balancing)
    arms = [tiny.settings("gpt", {corpus: w, other: 1}, tmp_path / str(w), arch=arch, lr=0, steps=1) for w in (1, 9)]
    one, another = (gb.pretrain(each).metrics for each in arms)
    assert one == another and one["balance"] == 7
    assert one["loss"] == pytest.approx((one[f"token_loss/{corpus}"] + one[f"token_loss/{other}"]) / 2)


def test_a_run_keeps_the_defaults_that_it_began_with(corpus, tmp_path, monkeypatch):
    def settings(out, **changes):
        return tiny.settings("gpt", corpus, tmp_path / out, checkpoint_every=2, **changes)

    whole = gb.pretrain(settings("whole"))
    interrupt(settings("run"), 3)
    old = presets.PRESETS["gpt-tiny"]
    recipe = dataclasses.replace(old.recipe, pretraining={"lr": 0.5, "optimizer": "lamb", "warmup": 0.5})
    monkeypatch.setitem(presets.PRESETS, "gpt-tiny", dataclasses.replace(old, init_std=0.5, norm="rms", recipe=recipe))
    monkeypatch.setattr("gptbert.recipes.corpora._HOLDOUT", 0.3)
    tiny.assert_trees_equal(gb.pretrain(settings("run")).model.params, whole.model.params)
    assert gb.pretrain(settings("whole")).resumed_from == 6 and gb.dataset(settings("new")).model.config.norm == "rms"
    with pytest.raises(gb.UsageError, match=r'arch\.norm: "layer" -> "rms"'):
        gb.pretrain(settings("run", arch=tiny.arch("gpt", norm="rms")))


def test_leaving_out_what_was_given_or_naming_another_preset_is_a_change(corpus, tmp_path):
    given = {"lr": 0.02, "seed": 4, "holdout": 0.1, "arch": tiny.arch("gpt", norm_eps=1e-3)}
    gb.pretrain(tiny.settings("gpt", corpus, tmp_path, steps=1, **given))
    for name, shown in {"lr": "lr: 0.02", "seed": "seed: 4", "holdout": "data.sources", "arch": "norm_eps"}.items():
        with pytest.raises(gb.UsageError, match=shown):
            gb.pretrain(
                tiny.settings("gpt", corpus, tmp_path, steps=1, **{k: v for k, v in given.items() if k != name})
            )
    with pytest.raises(gb.UsageError, match=r"arch\.positions"):
        gb.pretrain(
            tiny.settings("gpt", corpus, tmp_path, steps=1, **given | {"arch": tiny.arch("gpt-modern", norm_eps=1e-3)})
        )


def test_defaults_suit_the_model():
    def rate(name, /, **changes):
        return tiny.hyperparameters(gb.preset(name, **changes)).lr

    assert rate("gpt-modern-tiny", width=768, heads=12) == pytest.approx(0.014 / 6)
    assert rate("gpt-modern-tiny", layers=4, name="mine") == rate("gpt-modern-tiny", width=64) == 0.014
    assert gb.preset("elmo-tiny").init_std == 0.2


@pytest.mark.slow
def test_a_moving_average_is_right_resumes_exactly_and_can_be_exported(corpus, tmp_path):
    options = {"arch": tiny.arch("gpt"), "tokenizer": "bytes", "steps": 4, "batch_size": 4, "seq_len": 16, "decay": 0.5}
    options |= {"dropout": 0.1, "holdout": 0, "checkpoint_every": 2}
    whole = ema.run(corpus, tmp_path / "whole", keep_steps=range(5), **options)
    steps = [gb.load(whole.out, step=step).params for step in range(5)]
    by_hand = jax.tree.map(lambda a, b, c, d, e: a / 16 + b / 16 + c / 8 + d / 4 + e / 2, *steps)
    tiny.assert_trees_close((average := gb.load(whole.out / "average")).params, by_hand, atol=1e-6)
    with pytest.raises(Stop):
        ema.run(corpus, tmp_path / "run", **options | stop_at(3))
    assert ema.run(corpus, tmp_path / "run", **options).resumed_from == 2
    ema.run(corpus, tmp_path / "branch", branch_from=whole.out, branch_step=1, **options)
    for name in ("run", "branch"):
        tiny.assert_trees_equal(gb.load(tmp_path / name / "average").params, average.params)
    average.export(tmp_path / "exported")
    np.testing.assert_allclose(gb.load(tmp_path / "exported").logits([[1, 2]]), average.logits([[1, 2]]), atol=1e-5)


class StopAtThree(gb.Hook):
    reads_weights = False

    def after_step(self, trainer, entry):
        trainer.hook_state["seen"] = [*trainer.hook_state.get("seen", []), entry["step"]]
        if entry["step"] == 3:
            trainer.stop()


def trained(corpus, out, hook, **changes):
    data = gb.dataset(settings := tiny.settings("gpt", corpus, out, holdout=0, **changes))
    (trainer := gb.Trainer(settings, data.task, data, model=data.model, hooks=[hook])).run()
    return trainer


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_a_hook_stops_at_the_same_step_on_every_device_and_after_a_resume(platform, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("gptbert.train.trainer.platform_of", lambda mesh: platform)
    for _ in range(2):
        trainer = trained(corpus, tmp_path / "run", StopAtThree())
        assert trainer.progress.step == 3 and trainer.hook_state == {"seen": [1, 2, 3]}
        (tmp_path / "run/result.json").unlink()  # as if it was killed at the very end
    with pytest.raises(gb.UsageError, match="leave its changes_results True"):
        trained(corpus, tmp_path / "logger", type("Logger", (StopAtThree,), {"changes_results": False})())


def test_the_norms_of_each_layer_are_logged(corpus, tmp_path):
    result = gb.pretrain(tiny.settings("gpt", corpus, tmp_path, steps=1, keep_steps=(0,), log_norms=True, warmup=0))
    (entry,), before = tiny.log(tmp_path), gb.load(tmp_path, step=0).params
    parts = {name: value for name, value in entry.items() if name.startswith("gradient_norm/")}
    assert {"gradient_norm/tokens", "gradient_norm/layer_0", "gradient_norm/layer_1"} < parts.keys()
    assert math.hypot(*parts.values()) == pytest.approx(entry["gradient_norm"], rel=1e-5)
    moved = jax.tree.map(np.subtract, result.model.params["backbone"]["layer_1"], before["backbone"]["layer_1"])
    assert entry["update_norm/layer_1"] == pytest.approx(
        math.hypot(*map(np.linalg.norm, jax.tree.leaves(moved))), rel=1e-4
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Breaking(gb.Causal):
    def loss(self, network, batch):
        terms = super().loss(network, batch)
        scale = network.variables["params"]["backbone"]["layer_1"]["mlp_norm"]["scale"]
        # At first the value is finite and its gradient is not; later neither is.
        total = jnp.sqrt(jnp.square(scale - jax.lax.stop_gradient(scale)).sum() - network.step)
        return terms | {"root": gb.Term(total, terms["token_loss"].count)}


@pytest.mark.slow
def test_a_run_that_diverges_names_the_first_term_or_parameter_and_no_run_ends_without_a_step(corpus, tmp_path):
    with pytest.raises(gb.DivergedError, match="No step of the 2 has succeeded"):
        gb.pretrain(tiny.settings("gpt", corpus, tmp_path, objective=Breaking(), steps=2, holdout=0))
    named = [entry["not_finite"] for entry in tiny.log(tmp_path)]
    assert named == ["the gradient of backbone/layer_1/mlp_norm/scale", "the term root"]
    shutil.rmtree(tmp_path)
    with pytest.raises(gb.DivergedError, match="not finite is the term root"):
        gb.pretrain(tiny.settings("gpt", corpus, tmp_path, objective=Breaking(), max_skipped=1, holdout=0))


def test_save_replaces_no_other_model_unless_it_is_told_to(corpus, tmp_path):
    run, other = gb.pretrain(tiny.settings("gpt", corpus, tmp_path / "run", steps=1)), tiny.random_model("gpt")
    for _ in range(2):
        run.model.save(tmp_path / "copy")
    for folder in ("copy", "run/model"):
        with pytest.raises(gb.UsageError, match="overwrite=True"):
            other.save(tmp_path / folder)
        tiny.assert_trees_equal(gb.load(tmp_path / folder).params, run.model.params)
    other.save(tmp_path / "copy", overwrite=True)
    tiny.assert_trees_equal(gb.load(tmp_path / "copy").params, other.params)
    assert json.loads((tmp_path / "copy/model.json").read_text())["corpus_positions"] == {}
