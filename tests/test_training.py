"""The step and the loop."""

import dataclasses
import gc
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny
from own_code import RunningMean, TwoViews

import gptbert as gb
from gptbert.store.checkpoints import saved_steps
from gptbert.train.execution import make_step_config
from gptbert.train.step import FLOP_COUNTS, StepScalars, programs_for


def programs_and_data(settings):
    data = gb.dataset(settings)
    chosen = tiny.hyperparameters(data.model.config).overridden(settings)
    return programs_for(make_step_config(settings, data.model, chosen, (1, chosen.seq_len))), data


def one_step(corpus, family, edit=lambda batch: batch, lr=0.1, **changes):
    programs, data = programs_and_data(tiny.settings(family, corpus, **changes))
    state = programs.initial_state(batch := edit(data.batch(0)), data.model.params, 0)
    before, placed = jax.tree.map(np.array, state["params"]), programs.config.place(batch, data.batch_size)
    after, metrics = programs.train_step(state, {}, placed, StepScalars.of(0, 0, lr, 0))
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state)), "the state is donated"
    return before, after, metrics | {FLOP_COUNTS: np.int64(metrics[FLOP_COUNTS].total())}


def sgd(lr):
    return optax.sgd(lr)


def test_accumulation_is_exact_with_very_unequal_rows(corpus):
    def uneven(batch):
        batch["scored"][:20, 1:] = 0
        batch["scored"][:9] = 0
        batch["labelled"][25:] = 0
        return batch

    options = {"batch_size": 32, "seq_len": 32, "optimizer": sgd, "arch": tiny.arch("bert", layers=1)}
    whole, *split = (one_step(corpus, "bert", uneven, microbatches=parts, **options)[1:] for parts in (1, 5, 32))
    for found in split:
        tiny.assert_trees_close(found, whole, atol=1e-6)


@pytest.mark.parametrize("clip", [0, 0.01])
def test_a_step_is_the_clipped_gradient_of_the_mean_loss(clip, corpus):
    model, batches = tiny.random_model("gpt", layers=1), []
    before, after, metrics = one_step(
        corpus, "gpt", lambda b: batches.append(b) or b, model=model, optimizer=sgd, clip=clip, dropout=0
    )

    def loss(params):
        logits = model.network().run(params, lambda network: network.logits(network(batches[0]["tokens"])))
        return optax.softmax_cross_entropy_with_integer_labels(logits, batches[0]["targets"]).mean()

    value, gradients = jax.jit(jax.value_and_grad(loss))(before)
    norm = float(optax.tree.norm(gradients))
    assert (float(metrics["loss"]), float(metrics["gradient_norm"])) == pytest.approx((float(value), norm), rel=1e-5)
    scale = 0.1 * (clip / norm if clip else 1)
    tiny.assert_trees_close(after["params"], jax.tree.map(lambda p, g: p - scale * g, before, gradients), atol=1e-6)


def test_bfloat16_compute_keeps_float32_weights_moments_and_loss(corpus):
    before, after, metrics = one_step(corpus, "gpt", lr=1e-5, precision="bfloat16")
    floats = [leaf for leaf in jax.tree.leaves((after, metrics)) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    assert {leaf.dtype for leaf in floats} == {np.dtype("float32")}
    moved = np.abs(after["params"]["backbone"]["final_norm"]["scale"] - before["backbone"]["final_norm"]["scale"])
    np.testing.assert_allclose(moved, 1e-5, rtol=0.05)
    exact = one_step(corpus, "gpt", lr=1e-5, precision="float32")[2]
    assert 0 < abs(float(metrics["loss"] - exact["loss"])) < 0.02


def test_float32_reaches_every_product_in_full_precision(corpus):
    settings = tiny.settings("bert", corpus, precision="float32", optimizer="muon", arch=tiny.arch("bert", layers=1))
    programs, data = programs_and_data(settings)
    inputs = (
        programs.abstract_state(data.batch(0)),
        {},
        programs.config.place(data.batch(0), 4),
        StepScalars.of(0, 0, 0, 0),
    )
    text = programs.train_step.lower(*inputs).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert len(products) > 20 and all("HIGHEST, HIGHEST" in line for line in products)


def test_runs_that_vary_seed_rate_decay_and_length_compile_once_and_leak_nothing(corpus, tmp_path):
    def run(index):
        changes = {"seed": index, "lr": 0.001 * (index + 1), "weight_decay": 0.1 * index, "steps": 2 + index % 3}
        return gb.pretrain(tiny.settings("gpt", corpus, tmp_path / str(index), warmup=index, **changes)).loss

    def listen(event, seconds, **details):
        if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
            compiled.append(details)

    compiled, found = [], [run(0)]
    gc.collect()
    arrays = len(jax.live_arrays())
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        found += [run(index) for index in range(1, 10)]
        assert compiled == []
        jax.jit(lambda x: x + 7)(1)
        assert compiled, "the listener does hear compilations"
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    gc.collect()
    assert len(set(found)) == 10 and len(jax.live_arrays()) <= arrays


@pytest.fixture(scope="module")
def usual(corpus, tmp_path_factory):
    return gb.pretrain(tiny.settings("gpt", corpus, tmp_path_factory.mktemp("usual")))


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"lr": 0.01},
        {"weight_decay": 5.0},
        {"schedule": "cosine"},
        {"warmup": 3},
        {"final_lr_ratio": 0.5},
        {"decay_steps": 3},
        {"holdout": 0.3},
        {"limit": 3},
        {"validation_tokens": 32},
        *(
            pytest.param(change, marks=pytest.mark.slow)
            for change in [
                {"betas": (0.5, 0.6)},
                {"eps": 0.1},
                {"clip": 1e-7},
                {"dropout": 0.0},
                {"attention_dropout": 0.5},
                {"batch_size": 5},
                {"seq_len": 12},
                {"optimizer": "bert-adam"},
                {"tokenizer": "sentencepiece"},
            ]
        ),
    ],
    ids=lambda change: next(iter(change)),
)
def test_each_setting_changes_the_result(change, usual, corpus, tmp_path):
    assert (
        abs(gb.pretrain(tiny.settings("gpt", corpus, tmp_path, **change)).validation_loss - usual.validation_loss)
        > 1e-4
    )


def test_isolating_documents_changes_the_result_by_itself(tmp_path):
    (text := tmp_path / "text.txt").write_text("a dog\nthe fox\n" * 40)
    losses = [
        gb.pretrain(
            tiny.settings(
                "gpt",
                text,
                tmp_path / str(each),
                objective=gb.Causal(isolate_documents=each),
                documents="line",
                holdout=0,
            )
        ).loss
        for each in (False, True)
    ]
    assert abs(losses[0] - losses[1]) > 1e-3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"schedule": "cosin"}, "schedule is 'cosin'; it must be one of cosine"),
        ({"lr": "1e-3"}, "lr is '1e-3'; it must be a number"),
        ({"lr": float("nan")}, "finite"),
        ({"batch_size": 0}, "at least 1"),
        ({"arch": "gpt-9"}, "gpt-tiny"),
        ({"seq_len": 33}, "context of 32"),
        ({"microbatches": 5}, "more than the batch"),
        ({"mesh": "data=3"}, "3 places"),
        ({"mesh": "model=1"}, "among data, fsdp, tensor"),
        ({"kernel": "splash"}, "no attention dropout"),
        ({"schedule": "constant", "final_lr_ratio": 0.1}, "final_lr_ratio has no effect"),
        ({"optimizer": optax.sgd(0.1), "lr": 0.1}, "lr has no effect"),
        ({"optimizer": sgd, "weight_decay": 0.1}, "weight_decay has no effect"),
        ({"lowercase": True}, "is cased"),
        ({"keep_steps": (7,)}, "ends at step 6"),
        ({"callback_every": 2}, "no callback"),
        ({"sentences": "line"}, "no effect on this objective"),
        ({"text": "body"}, "plain text"),
        ({"encoding": "hex"}, "no encoding"),
        ({"validation": ""}, "path is empty"),
        ({"weights": (1, 2)}, "each of the 1 source"),
        ({"validation": "x", "holdout": 0.1}, "not both"),
        ({"arch": tiny.arch("bert"), "objective": gb.Causal()}, "sees the token it predicts"),
        ({"arch": tiny.arch("gpt", vocab_size=1000)}, "leave vocab_size out"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_wrong_or_idle_setting_is_refused_before_anything_is_written(change, message, corpus, tmp_path):
    with pytest.raises(gb.UsageError, match=message):
        gb.pretrain(tiny.settings("gpt", corpus, tmp_path / "run", **change))
    assert not (tmp_path / "run").exists()


def test_the_log_and_the_record(corpus, tmp_path):
    options = {"steps": 7, "log_every": 3, "validate_every": 4, "lr": 0.01, "warmup": 2, "microbatches": 2}
    result = gb.pretrain(tiny.settings("bert", corpus, tmp_path, optimizer="bert-adam", **options))
    log = tiny.log(tmp_path)
    assert [entry["step"] for entry in log] == [1, 3, 4, 6, 7]
    assert [entry["lr"] for entry in log] == pytest.approx([0.005, 0.01, 0.008, 0.004, 0.002])
    assert [entry["step"] for entry in log if "validation_loss" in entry] == [4, 7]
    assert (log[-1]["loss"], log[-1]["validation_loss"]) == (result.loss, result.validation_loss)
    assert log[-1]["loss"] == pytest.approx(log[-1]["token_loss"] + log[-1]["sentence_loss"])
    dataset = tiny.dataset("bert", corpus)
    assert result.tokens == sum(dataset.batch(done)["lengths"].sum() for done in range(7)) < 7 * 4 * 16 + 1
    for entry in log:
        assert entry["padded_tokens_per_second"] * entry["seconds"] == pytest.approx(4 * 16)
        assert entry["tokens_per_second"] <= entry["padded_tokens_per_second"] and entry["gradient_norm"] > 0
    record = json.loads((tmp_path / "run.json").read_text())
    assert record["configuration"]["optimizer"] == "bert-adam" and "jax" in record["attempts"][0]["versions"]
    assert record["attempts"][0]["devices"] == [device.device_kind for device in jax.devices()]
    assert b"validation/mask_loss" in next((tmp_path / "tensorboard").iterdir()).read_bytes()


def test_the_logged_rate_is_the_one_applied_and_a_callback_sees_each_model(corpus, tmp_path):
    seen = {}

    def subtract_the_rate(lr):
        return optax.stateless(lambda gradients, params: jax.tree.map(lambda g: jnp.full_like(g, -lr), gradients))

    def callback(model, step):
        seen[step] = model
        return {"gain": model.params["backbone"]["final_norm"]["scale"][0], "remark": "fine"}

    options = {"optimizer": subtract_the_rate, "lr": 0.01, "warmup": 2, "callback": callback, "callback_every": 2}
    gb.pretrain(tiny.settings("gpt", corpus, tmp_path, keep_steps=(0, 2), keep_last=1, **options))
    log = tiny.log(tmp_path)
    expected = 1 - np.cumsum([entry["lr"] for entry in log])[1::2]
    assert [entry["gain"] for entry in log if "remark" in entry] == pytest.approx(expected, abs=1e-6)
    assert saved_steps(tmp_path / "checkpoints") == [0, 2, 6]
    tiny.assert_trees_equal(gb.load(tmp_path, step=2).params, seen[2].params)
    assert gb.load(tmp_path, step=0).params["backbone"]["final_norm"]["scale"][0] == 1


def test_validation_counts_every_token_once_whatever_the_batch_size(corpus, tmp_path):
    (tmp_path / "a.txt").write_text(text := "The lazy dog jumps over the river, and walked to the house.")
    (tmp_path / "b.txt").write_text("Another.")
    model, ids = tiny.random_model("gpt"), [*text.encode(), 256]
    total = sum(
        optax.softmax_cross_entropy_with_integer_labels(model.logits([window[:-1]])[0], np.array(window[1:])).sum()
        for window in (ids[start : start + 17] for start in range(0, len(ids) - 1, 16))
    )
    for size in (3, 4):
        options = {"model": model, "lr": 0, "steps": 1, "batch_size": size}
        named = [f"first={tmp_path / 'a.txt'}", f"second={tmp_path / 'b.txt'}"]
        metrics = gb.pretrain(tiny.settings("gpt", corpus, tmp_path / str(size), validation=named, **options)).metrics
        assert metrics["loss/first"] == pytest.approx(float(total) / len(text), rel=1e-5)
        assert metrics["loss"] == pytest.approx((metrics["loss/first"] + metrics["loss/second"]) / 2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Poisoned(gb.Causal):
    """Its loss is NaN wherever a row holds a `~`."""

    def loss(self, network, batch):
        term = super().loss(network, batch)["token_loss"]
        return {
            "token_loss": gb.Term(term.total * jnp.where((batch["tokens"] == ord("~")).any(), jnp.nan, 1), term.count)
        }


def test_a_non_finite_step_is_skipped_and_named_or_stops_the_run(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("the lazy dog naps " * 10 + "~" + "the lazy dog naps " * 11)
    options = {
        "objective": Poisoned(),
        "holdout": 0,
        "steps": 12,
        "checkpoint_every": 1,
        "keep_last": 12,
        "log_every": 100,
    }
    dataset = tiny.dataset("gpt", tmp_path / "a.txt", **options)
    bad = [done + 1 for done in range(12) if (dataset.batch(done)["tokens"] == ord("~")).any()]
    assert len(bad) == 2 and 1 < bad[0] < 11
    result = gb.pretrain(tiny.settings("gpt", tmp_path / "a.txt", tmp_path / "skips", keep_steps=bad[:1], **options))
    assert result.skipped_steps == bad and f"Step {bad[0]} has loss nan" in capsys.readouterr().err
    assert [(e["step"], e["loss"]) for e in tiny.log(tmp_path / "skips") if e.get("skipped")] == [
        (step, None) for step in bad
    ]
    tiny.assert_trees_equal(*(gb.load(tmp_path / "skips", step=step).params for step in (bad[0] - 1, bad[0])))
    with pytest.raises(gb.DivergedError, match=f"Step {bad[0]} .* step {bad[0] - 1} is kept"):
        gb.pretrain(tiny.settings("gpt", tmp_path / "a.txt", tmp_path / "stops", max_skipped=0, **options))
    assert saved_steps(tmp_path / "stops/checkpoints")[-1] == bad[0] - 1


def test_weights_that_overflow_are_never_saved(corpus, tmp_path):
    with pytest.raises(gb.DivergedError, match="not finite"):
        gb.pretrain(tiny.settings("gpt", corpus, tmp_path, lr=3e38, weight_decay=100, checkpoint_every=1))
    assert saved_steps(tmp_path / "checkpoints") == []


@pytest.mark.slow
def test_a_backbone_an_objective_and_an_optimiser_of_ones_own(corpus, tmp_path):
    arch = tiny.arch("gpt", backbone=RunningMean)
    result = gb.pretrain(tiny.settings("gpt", corpus, tmp_path / "a", arch=arch, optimizer=optax.adam(0.05), steps=20))
    assert result.loss < tiny.losses(tmp_path / "a")[0] - 1 and "lr" not in tiny.log(tmp_path / "a")[0]
    with pytest.raises(gb.UsageError, match="backbone RunningMean; pass it"):
        gb.load(tmp_path / "a")
    np.testing.assert_array_equal(
        gb.load(tmp_path / "a", backbone=RunningMean).logits([[1, 2]]), result.model.logits([[1, 2]])
    )
    with pytest.raises(gb.UsageError, match="other settings"):
        gb.pretrain(tiny.settings("gpt", corpus, tmp_path / "a", arch=arch, optimizer=optax.adam(0.04), steps=20))

    options = {"arch": tiny.arch("gpt", layers=1), "steps": 1}
    views = gb.pretrain(tiny.settings("gpt", corpus, tmp_path / "b", objective=TwoViews(), **options))
    assert views.loss > 0.01 and views.validation_loss == 0  # the two passes drop different units; validation, none
    assert gb.load(tmp_path / "b", task=TwoViews()).params["head"]["kernel"].shape == (16, 4)
    with pytest.raises(gb.UsageError, match="counts a row of zeros"):
        gb.pretrain(tiny.settings("gpt", corpus, tmp_path / "c", objective=TwoViews(count_filler=True), **options))


@pytest.mark.slow
def test_real_text_is_learned_beyond_its_letter_frequencies(real_data, tmp_path):
    result = gb.pretrain(
        tiny.settings(
            "gpt",
            real_data / "tinyshakespeare/input.txt",
            tmp_path,
            steps=800,
            lr=0.01,
            dropout=0,
            validation_tokens=4096,
        )
    )
    assert result.validation_loss < 3.0  # single characters alone give 3.31


def test_compiled_steps_are_kept_on_disk(corpus, tmp_path, own_compilation_cache):
    gb.pretrain(tiny.settings("gpt", corpus, tmp_path / "run", steps=1, batch_size=7, cache=tmp_path))
    assert list(tmp_path.glob("compiled/jit_gradients_and_terms*"))


def test_an_ablation_keeps_its_presets_hyperparameters():
    found = [
        tiny.hyperparameters(gb.preset("bert-tiny", **change))
        for change in ({}, {"norm_position": "pre"}, {"layers": 8})
    ]
    assert found[0] == found[1] == found[2]


def test_text_that_the_vocabulary_does_not_know_is_refused(corpus, tmp_path):
    (tmp_path / "a.txt").write_text("北京是中国的首都。" * 100)
    with pytest.raises(gb.UsageError, match="does not know 100%"):
        tiny.dataset("gpt", tmp_path / "a.txt", tokenizer=gb.train_tokenizer(corpus, "wordpiece", 100))


def test_reading_metrics_a_step_late_as_on_an_accelerator_changes_nothing(usual, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("gptbert.train.trainer.platform_of", lambda mesh: "gpu")
    late = gb.pretrain(tiny.settings("gpt", corpus, tmp_path, keep_steps=(3,)))
    assert tiny.losses(tmp_path) == tiny.losses(usual.out)
    tiny.assert_trees_equal(late.model.params, usual.model.params)
    shutil.rmtree(tmp_path / "checkpoints/6")
    (tmp_path / "result.json").unlink()
    assert gb.pretrain(tiny.settings("gpt", corpus, tmp_path)).validation_loss == usual.validation_loss


def test_an_added_token_is_learnt_by_continued_pretraining(tmp_path):
    (text := tmp_path / "text.txt").write_text("a-COVID b " * 200)
    start = tiny.random_model("gpt").add_tokens(["COVID"])
    gb.pretrain(tiny.settings("gpt", text, tmp_path / "run", model=start, steps=60, lr=0.03))
    before, after = (model.score(["COVID"], "b a-")[0] for model in (start, gb.load(tmp_path / "run")))
    assert after["tokens"] == ["COVID"] and before["log_probability"] < -3 and after["log_probability"] > -0.5
