"""Each example, on tiny models: against a property or a hand calculation, over a stop, and on a mesh."""

import contextlib
import dataclasses
import functools
import importlib
import itertools
import json
import re
from pathlib import Path

import alibi
import contrastive
import electra
import flax.linen as nn
import jax
import layerwise_decay
import lora
import moe
import multitask
import numpy as np
import optax
import own_loop
import pytest
import texts
import tiny
from processes import Hosts
from scipy.special import log_softmax, logsumexp, softmax
from test_resuming import Stop, stop_at, without_speeds

import gptbert as gb
from gptbert.store.weights import flatten
from gptbert.train.splitting import obstacle_to_splitting

FOLDER = Path(__file__).parent.parent / "examples"
TRAINED = ["alibi", "contrastive", "distillation", "electra", "layerwise_decay", "lora", "mask_schedule", "multitask"]
TRAINED += ["crf", "moe"]
TESTED_ELSEWHERE = {"decoder_to_encoder", "ema", "llm2vec"}
SENTENCES = ["a red fox", "to Rome", "we", "go to New York"]


@pytest.fixture(scope="module")
def files(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    (folder / "text").symlink_to(corpus)
    for family, layers in {"gpt": 1, "bert": 2}.items():
        tiny.random_model(family, layers=layers, dropout=0.1).save(folder / family)
    for seed, name in enumerate(["first/train.tsv", "first/dev.tsv", "second/train.tsv", "second/dev.tsv"]):
        (folder / name).parent.mkdir(exist_ok=True)
        texts.write_labelled(path := folder / name, 20, seed)
        if name.startswith("second"):
            path.write_text(re.sub(r"(?m)^(the.*)\t.*", r"\1\tthe", path.read_text()))
    pairs = [f"{word} here\tsome {word}\t{int(number % 4 > 0)}" for number, word in enumerate(texts.WORDS[:14])]
    (folder / "pairs.tsv").write_text("\n".join(["sentence1\tsentence2\tlabel", *pairs]))
    tags = {"Rome": "B-LOC", "New": "B-LOC", "York": "I-LOC"}
    tagged = ["".join(f"{word} {tags.get(word, 'O')}\n" for word in text.split()) for text in SENTENCES]
    (folder / "tagged.conll").write_text("\n".join(tagged * 3))
    return folder


def run(name, files, out, **changes):
    """Six steps, with dropout on."""
    text, bert = files / "text", files / "bert"
    running = {"steps": 6, "batch_size": 6, "seq_len": 16, "dropout": 0.1, "validation_tokens": 128}
    fresh_bert = running | {"arch": tiny.arch("bert", layers=1), "tokenizer": "bytes"}
    tuning, labelled = {"batch_size": 7, "epochs": 2}, (files / "first/train.tsv", files / "first/dev.tsv", out, bert)
    block = tiny.arch("gpt", layers=1, block=alibi.AlibiBlock, positions="none", context=64)
    experts = tiny.arch("gpt", layers=1, block=moe.MoeBlock, block_options={"experts": 4}, init_std=0.3)
    arguments, options = {
        "alibi": ((text, out), running | {"arch": block, "tokenizer": "bytes"}),
        "contrastive": ((files / "pairs.tsv", files / "pairs.tsv", out, bert), {"batch_size": 5, "epochs": 2}),
        "crf": ((files / "tagged.conll", files / "tagged.conll", out, bert), {"batch_size": 5, "epochs": 2}),
        "distillation": ((text, out, files / "gpt"), running | {"arch": tiny.arch("gpt", layers=1, width=8)}),
        "electra": ((text, out), fresh_bert),
        "layerwise_decay": (labelled, tuning),
        "lora": (labelled, tuning),
        "mask_schedule": ((text, out), fresh_bert | {"batch_size": 60, "seq_len": 32}),
        "moe": ((text, out), running | {"arch": experts, "tokenizer": "bytes"}),
        "multitask": ((files / "first", files / "second", out, bert), {"steps": 6}),
    }[name]
    return importlib.import_module(name).run(*arguments, **options | {"log_every": 1, "checkpoint_every": 2} | changes)


@pytest.fixture(scope="module")
def unbroken(files, tmp_path_factory):
    return functools.cache(lambda name: run(name, files, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def eight():
    with contextlib.closing(Hosts(1, 8)) as devices:
        yield devices


def test_examples_are_short_use_public_names_and_are_in_the_manual():
    manual, paths = (FOLDER.parent / "docs/extending.md").read_text(), sorted(FOLDER.glob("*.py"))
    assert {path.stem for path in paths} - TESTED_ELSEWHERE == {*TRAINED, "own_loop"}
    for path in paths:
        code = path.read_text()
        assert code.count("\n") <= 80 and f"examples/{path.name}" in manual, path.name
        assert "from gptbert" not in code and not re.search(r"\w\._[a-z]", code), path.name
        assert set(re.findall(r"\bgb\.(\w+)", code)) <= set(gb.__all__), path.name
        assert set(re.findall(r"\bgb\.nn\.(\w+)", code)) <= set(gb.nn.__all__), path.name


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in ("lora", "layerwise_decay") else pytest.mark.slow) for name in TRAINED],
)
def test_it_resumes_exactly_and_is_then_finished(name, files, unbroken, tmp_path):
    with pytest.raises(Stop):
        run(name, files, tmp_path, **stop_at(3))
    resumed, again = (run(name, files, tmp_path) for _ in range(2))
    assert (resumed.resumed_from, again.resumed_from, resumed.metrics) == (2, 6, unbroken(name).metrics)
    assert without_speeds(tmp_path) == without_speeds(unbroken(name).out)
    tiny.assert_trees_equal(again.model.params, unbroken(name).model.params)


def on_a_mesh(name, files, out):
    microbatches = 1 if name in ("contrastive", "moe") else 2
    return run(name, files, out, mesh="data=2,fsdp=2,tensor=2", microbatches=microbatches).metrics


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in ("contrastive", "lora") else pytest.mark.slow) for name in TRAINED]
)
def test_a_mesh_gives_the_same_losses(name, files, unbroken, eight, tmp_path):
    (metrics,) = eight.run(on_a_mesh, name, files, tmp_path)
    np.testing.assert_allclose(tiny.losses(tmp_path), tiny.losses(unbroken(name).out), atol=1e-4, rtol=1e-5)
    assert metrics == pytest.approx(unbroken(name).metrics, abs=1e-4, rel=1e-5)


def test_electras_generator_shares_the_embeddings_and_samples_from_its_own_distribution(unbroken, corpus):
    model = unbroken("electra").model
    model = dataclasses.replace(
        model, params=model.params | {"tokens": jax.tree.map(lambda x: 4 * x, model.params["tokens"])}
    )
    assert "tokens" not in model.params["auxiliary_generator"] and model.params["head"]
    batch = {
        name: np.repeat(array[:1], 3000, 0)
        for name, array in tiny.dataset("bert", corpus, objective=model.task).batch(0).items()
    }
    place, still = batch["chosen"][0, 0], dataclasses.replace(model.config, dropout=0, attention_dropout=0)
    network = dataclasses.replace(model, config=still).network()

    def corrupted(params):
        def corrupt(bound):
            return model.task.corrupt(bound.model("generator"), batch)

        tokens, replaced, term = network.run(params, corrupt, noise=gb.nn.Randomness.for_step(0, 0, 3000))
        return term.total, (tokens, replaced)

    gradients, (tokens, replaced) = jax.jit(jax.grad(corrupted, has_aux=True))(model.params)
    assert np.abs(gradients["tokens"]["embedding"]).max() > 0 and not any(
        map(np.any, jax.tree.leaves(gradients["backbone"]))
    )
    np.testing.assert_array_equal(replaced, tokens != model.task.uncorrupted(batch)[0])
    alone = gb.Model(
        model.task.auxiliary_models(still)["generator"].model,
        model.params["auxiliary_generator"] | {"tokens": model.params["tokens"]},
        model.tokenizer,
    )
    expected = np.exp(tiny.log_probabilities(alone, batch["tokens"][0])[place])
    assert np.abs(np.bincount(tokens[:, place], minlength=259) / 3000 - expected).max() < 0.015 < expected.max() / 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class WatchedElectra(electra.Electra):
    def loss(self, network, batch):
        one, other = (network.model("generator")(batch["tokens"]) for _ in range(2))
        seen = {"gap": abs(one - other).max(), "bytes": one.dtype.itemsize}
        return super().loss(network, batch) | {
            name: gb.Term(value, batch["lengths"].max() > 0, 0) for name, value in seen.items()
        }


@pytest.mark.slow
def test_electras_generator_has_dropout_and_mixed_precision(corpus, tmp_path):
    options = {"arch": tiny.arch("bert", layers=1), "steps": 1, "holdout": 0, "precision": "bfloat16"}
    gb.pretrain(tiny.settings("bert", corpus, tmp_path, objective=WatchedElectra(sentence_task="none"), **options))
    (entry,) = tiny.log(tmp_path)
    assert entry["gap"] > 0.1 and entry["bytes"] == 2
    assert entry["loss"] == pytest.approx(entry["generator_loss"] + 50 * entry["detection_loss"])


def test_the_distillation_loss_by_hand(files, tmp_path):
    result = run("distillation", files, tmp_path, dropout=0, steps=1, keep_steps=(0,))
    batch = tiny.dataset("gpt", files / "text", batch_size=6).batch(0)
    student, teacher = (
        np.asarray(each.logits(batch["tokens"])) for each in (gb.load(tmp_path, step=0), gb.load(files / "gpt"))
    )
    text = -np.take_along_axis(log_softmax(student, -1), batch["targets"][..., None], -1).mean()
    ours, theirs = log_softmax(student / 2, -1), log_softmax(teacher / 2, -1)
    assert result.loss == pytest.approx(text / 2 + 2 * (np.exp(theirs) * (theirs - ours)).sum(-1).mean(), rel=1e-5)
    assert result.model.params.keys() == {"tokens", "backbone"}


@pytest.mark.slow
def test_lora_trains_and_counts_only_its_own_parameters_and_merges(files, tmp_path, capsys):
    result, base = run("lora", files, tmp_path / "run", lr=0.05), gb.load(files / "bert")
    adapters, head = 2 * 2 * 2 * 16 * 4, 16 * 2 + 2
    assert (
        f"{adapters} new parameters" in (said := capsys.readouterr().err)
        and f"Training {adapters + head} parameters" in said
    )
    assert json.loads((tmp_path / "run/run.json").read_text())["attempts"][0]["trained_parameters"] == adapters + head
    tiny.assert_trees_equal(
        {name: flatten(result.model.params)[name] for name in flatten(base.params)}, flatten(base.params)
    )
    ids = [[1, 2, 3]]
    np.testing.assert_array_equal(base.with_block(lora.LoraBlock, rank=2).logits(ids), base.logits(ids))
    assert np.abs(result.model.logits(ids) - base.logits(ids)).max() > 0.01
    lora.merged(gb.load(tmp_path / "run", block=lora.LoraBlock)).export(tmp_path / "merged")
    found, expected = (
        each.predict(["the dog"])[0]["probabilities"] for each in (gb.load(tmp_path / "merged"), result.model)
    )
    assert found == pytest.approx(expected, abs=1e-5)


def test_each_layer_moves_by_its_own_learning_rate_and_the_top_one_is_new(files, tmp_path):
    """Adam's first update moves every weight by the learning rate."""
    options = {"epochs": 0.3, "lr": 0.01, "weight_decay": 0, "warmup": 0, "eps": 1e-20, "keep_steps": (0,)}
    after = flatten(run("layerwise_decay", files, tmp_path, decay=0.5, **options).model.params)
    before, base = flatten(gb.load(tmp_path, step=0).params), flatten(gb.load(files / "bert").params)
    lower, upper = (f"backbone/layer_{layer}/mlp/up/kernel" for layer in range(2))
    expected = {
        "head/linear/kernel": 1,
        upper: 0.5,
        lower: 0.25,
        "tokens/embedding": 0.125,
        "backbone/positions/embedding": 0.125,
    }
    assert {name: 100 * np.abs(after[name] - before[name]).max() for name in expected} == pytest.approx(
        expected, rel=1e-3
    )
    assert (before[lower] == base[lower]).all() and (before[upper] != base[upper]).all()
    assert list(layerwise_decay.multipliers(12, 0.9).values())[-2:] == [0.9, 0.9**13]


def test_alibi_by_hand_with_the_cache_and_beyond_its_training_length(unbroken, files):
    model = unbroken("alibi").model
    assert "positions" not in model.params["backbone"]
    weights = model.embed(["aaaaaa"], attention=True).attention[0][0]  # equal tokens, so only the bias tells them apart
    np.testing.assert_allclose(np.diff(np.log(weights[:, -1]), axis=-1), np.repeat([[2**-4], [2**-8]], 5, 1), atol=1e-5)

    model = dataclasses.replace(model, params=tiny.random_params(model.config))
    ids = model.tokenizer.encode(prompt := "the lazy dog walked to the river and")
    for _ in range(9):
        ids.append(int(tiny.log_probabilities(model, ids)[-1].argmax()))
    with pytest.MonkeyPatch.context() as patched:
        patched.delattr("gptbert.inference.decoder._recompute")  # the way without a cache
        assert model.generate([prompt, "a"], 9, temperature=0)[0] == model.tokenizer.decode(ids[len(prompt) :])
    for text, found in zip((" a dog", " a fox"), model.score([" a dog", " a fox"], prompt), strict=True):
        ids = model.tokenizer.encode(prompt + text)
        expected = tiny.log_probabilities(model, ids)[np.arange(len(prompt) - 1, len(ids) - 1), ids[len(prompt) :]]
        np.testing.assert_allclose(found["log_probabilities"], expected, atol=1e-4)
    short, long = alibi.losses_by_length(unbroken("alibi").model, files / "text/000.txt", (16, 64)).values()
    assert 0 < abs(long - short) < 0.05


def test_the_contrastive_loss_and_its_metric_by_hand(files, tmp_path):
    result = run("contrastive", files, tmp_path, batch_size=16, epochs=1, dropout=0, lr=0)
    first, second, labels = zip(
        *(line.split("\t") for line in (files / "pairs.tsv").read_text().splitlines()[1:]), strict=True
    )
    one, other = (gb.load(files / "bert").embed(side).vectors for side in (first, second))
    cosines = one @ other.T / np.outer(np.linalg.norm(one, axis=1), np.linalg.norm(other, axis=1))
    matching = np.array(labels) == "1"
    assert result.loss == pytest.approx(-np.diag(log_softmax(cosines / 0.05, 1))[matching].mean(), rel=1e-4)
    assert result.metrics == {"recall_at_1": np.mean((cosines.argmax(1) == np.arange(14))[matching])}
    assert len(gb.load(tmp_path, task=contrastive.Contrastive()).predict([("a", "b")])[0]["vectors"]) == 2


def test_each_head_of_the_multi_task_model_has_its_own_data_sets_loss(files, tmp_path):
    result = run("multitask", files, tmp_path, steps=1, dropout=0, lr=0)
    for name, classes in {"first": 2, "second": 3}.items():
        data = gb.dataset(gb.Finetune(model=files / "bert", train=files / name / "train.tsv", batch_size=16))
        alone = multitask.classifier(result.model, name, data)
        loss, _ = jax.jit(
            lambda params, alone=alone, data=data: alone.network().loss(params, data.task, data.batch(0))
        )(alone.params)
        assert len(data.task.labels) == classes and tiny.log(tmp_path)[0][f"{name}_loss"] == pytest.approx(
            float(loss), rel=1e-5
        )
    assert result.metrics.keys() == {"first_accuracy", "second_accuracy"}


def test_the_masking_rate_falls_and_the_learning_rate_rises_stays_and_falls(files, tmp_path):
    result = run("mask_schedule", files, tmp_path, steps=20)
    log = tiny.log(tmp_path)
    np.testing.assert_allclose([entry["masking_rate"] for entry in log], 0.3 - 0.15 * np.arange(20) / 20, atol=0.007)
    np.testing.assert_allclose([512 * entry["lr"] for entry in log], [*[1] * 17, 0.75, 0.5, 0.25], atol=1e-6)
    assert result.metrics["masking_rate"] == pytest.approx(0.15, abs=0.02)


@pytest.mark.slow
def test_ones_own_loop_gives_the_trainers_losses(corpus, tmp_path):
    optimizer = optax.adamw(0.01)
    settings = tiny.settings("bert", corpus, tmp_path, optimizer=optimizer, clip=0, seed=3, holdout=0)
    model, losses = own_loop.train(settings, optimizer)
    expected = gb.pretrain(settings)
    assert losses == pytest.approx(tiny.losses(tmp_path), rel=1e-5)
    np.testing.assert_allclose(model.logits([[1, 2]]), expected.model.logits([[1, 2]]), atol=1e-3)
    saved = own_loop.run(corpus, tmp_path / "own", arch=tiny.arch("gpt", layers=1), tokenizer="bytes", steps=1)
    tiny.assert_trees_equal(gb.load(tmp_path / "own").params, saved.params)


def test_the_experts_and_their_balancing_loss_token_by_token(unbroken):
    model, lengths = unbroken("moe").model, np.array([5, 2, 0])
    params = model.params["backbone"]["layer_0"]
    tokens = np.random.default_rng(0).integers(0, 256, (3, 5))
    batch, seen = {"tokens": tokens, "targets": tokens, "lengths": lengths}, []

    def watch(call, args, kwargs, method):
        output = call(*args, **kwargs)
        if method.method_name == "routed":
            seen.extend([args[0], output])
        return output

    with nn.intercept_methods(watch):
        terms, (inputs, outputs) = jax.jit(lambda p: (model.network().loss(p, gb.Causal(), batch)[1], seen))(
            model.params
        )
    params, load, real = jax.tree.map(np.asarray, params), np.zeros(4), (np.arange(5) < lengths[:, None]).ravel()
    shares = softmax(inputs @ params["router"]["kernel"] + params["router"]["bias"], axis=1)[real]
    for x, found, own in zip(inputs[real], outputs[real], shares, strict=True):
        load[best := np.argsort(-own)[:2]] += 1 / 14
        expected = sum(own[e] * jax.nn.gelu(x @ params["experts_up"][e]) @ params["experts_down"][e] for e in best)
        np.testing.assert_allclose(found, expected, atol=1e-5)
    balance = terms["balance_loss"]
    assert balance.total / balance.count == pytest.approx(4 * load @ shares.mean(axis=0), rel=1e-5)
    weights = 4 * 16 * 16 + 16 * 4 + 2 * (2 * 16 * 24) + 16 * 259  # with two of the four experts
    assert unbroken("moe").flops == 6 * 6 * (6 * weights * 16 + 12 * 16 * (16 * 17 // 2))


@pytest.mark.slow
def test_the_experts_generate_with_the_cache_and_would_not_be_split_even_undeclared(unbroken, corpus):
    model = unbroken("moe").model
    ids = model.tokenizer.encode(prompt := "the lazy dog")
    for _ in range(5):
        ids.append(int(tiny.log_probabilities(model, ids)[-1].argmax()))
    assert model.generate([prompt, "a"], 5, temperature=0)[0] == model.tokenizer.decode(ids[len(prompt) :])
    silent = type("Silent", (moe.MoeBlock,), {"couples_examples": False})
    network = dataclasses.replace(model, config=dataclasses.replace(model.config, block=silent)).network()
    found = obstacle_to_splitting(network, gb.Causal(), tiny.dataset("gpt", corpus).batch(0))
    assert found == "balance_loss changes when the batch is split"


def sequence_scores(logits, moves):
    every = itertools.product(range(len(moves)), repeat=len(logits))
    return {tags: logits[range(len(tags)), tags].sum() + moves[tags[:-1], tags[1:]].sum() for tags in every}


@pytest.mark.slow
def test_the_crfs_loss_tags_and_probabilities_by_brute_force(unbroken, files):
    model, draws = unbroken("crf").model, np.random.default_rng(0)
    assert np.abs(model.params["head"]["moves"]).max() > 0.01
    head = {"linear": model.params["head"]["linear"], "moves": (moves := draws.normal(0, 2, (3, 3)).astype("f"))}
    model = dataclasses.replace(model, params=model.params | {"head": head})
    plain = dataclasses.replace(model, task=gb.Tag(**dataclasses.asdict(unbroken("crf").model.task)))
    batch = gb.dataset(gb.Finetune(model=files / "bert", task=gb.Tag(), train=files / "tagged.conll")).batch(0)
    logits, loss = jax.jit(
        lambda p: (plain.network().run(p, plain.task.logits, batch), model.network().loss(p, model.task, batch)[0])
    )(model.params)
    total, differs = 0, False
    for row, scored in enumerate(batch["scored"] > 0):
        scores = sequence_scores(own := np.asarray(logits)[row, scored], moves)
        total += (normaliser := logsumexp(list(scores.values()))) - scores[tuple(batch["labels"][row, scored])]
        text = next(text for text in SENTENCES if len(text.split()) == len(own))
        (found,), best = model.predict([text]), max(scores, key=scores.get)
        assert found["tags"] == [model.task.labels[tag] for tag in best]
        shares = [
            sum(np.exp(score - normaliser) for tags, score in scores.items() if tags[word] == tag)
            for word, tag in enumerate(best)
        ]
        assert found["probabilities"] == pytest.approx(shares, abs=1e-4)
        differs |= best != tuple(own.argmax(axis=1))
    assert differs and loss == pytest.approx(total / batch["scored"].sum(), rel=1e-5)
    assert model.predict([" "])[0]["tags"] == []
