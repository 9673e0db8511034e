"""Classification with both families."""

import math

import jax
import numpy as np
import optax
import pytest
import texts
import tiny

import gptbert as gb
from gptbert.data.datasets.examples import Example, read_examples
from gptbert.data.io.source import Source
from gptbert.tasks.base import Layout
from gptbert.tasks.batching import collate
from gptbert.tasks.formats import with_format_tokens
from gptbert.tasks.parts import with_vocabulary
from gptbert.train.step import weighted_loss


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    return {
        "train": texts.write_labelled(folder / "train.tsv", 200),
        "dev": texts.write_labelled(folder / "dev.tsv", 101, 1),
    }


def layout(family, seq_len):
    model = tiny.random_model(family)
    return Layout(model.config, with_format_tokens(model.tokenizer, model.config), seq_len)


def shown(family, parts, seq_len=32):
    (row,) = gb.Classify().encode([Example(parts)], laid := layout(family, seq_len), False)
    return laid.tokenizer.decode(row.arrays["tokens"]), row


def test_the_families_formats():
    assert shown("gpt", ("The movie is fantastic!",))[0] == "[START]The movie is fantastic![EXTRACT]"
    assert shown("gpt", ("ab", "c"))[0] == "[START]ab[DELIMITER]c[EXTRACT]"
    text, row = shown("bert", ("abcdefg", "hi"), seq_len=9)
    assert text == "[CLS]abcd<|endoftext|>hi<|endoftext|>" and row.truncated
    assert row.arrays["segments"].tolist() == [0] * 6 + [1] * 3
    text, row = shown("bert", ("abcdefg",), seq_len=5)
    assert text == "[CLS]abc<|endoftext|>" and not row.arrays["segments"].any()


@pytest.mark.parametrize(("direction", "pooled"), [("causal", -1), ("right-to-left", 0)])
def test_gpts_loss_is_the_tasks_plus_half_the_language_models(direction, pooled):
    model = tiny.random_model("gpt", attention=direction)
    model = with_vocabulary(model, with_format_tokens(model.tokenizer, model.config))
    examples = [Example(("The movie is fantastic!",), "good"), Example(("Dull.",), "bad")]
    task = gb.Classify().fitted(examples, model.config)
    rows = task.encode(examples, Layout(model.config, model.tokenizer, 32), True)
    head = {"kernel": np.random.default_rng(0).normal(size=(16, 2)).astype(np.float32), "bias": np.float32([0.1, -0.2])}
    params, network = model.params | {"head": {"linear": head}}, gb.nn.Network(model.config, task.head(model.config))

    @jax.jit
    def by_hand(params, ids, label):
        states = network.run(params, lambda network: network(ids[None]))[0]
        logits = network.run(params, lambda network: network.logits(states))
        language = (logits[:-1], ids[1:]) if direction == "causal" else (logits[1:], ids[:-1])
        cross_entropy = optax.softmax_cross_entropy_with_integer_labels
        scores = states[pooled] @ head["kernel"] + head["bias"]
        return cross_entropy(scores, label) + 0.5 * cross_entropy(*language).mean()

    expected = [by_hand(params, row.arrays["tokens"], label) for row, label in zip(rows, (1, 0), strict=True)]
    found = jax.jit(lambda params: weighted_loss(network.run(params, task.loss, collate(rows, 32))))(params)
    assert float(found) == pytest.approx(np.mean(expected), rel=1e-5)


@pytest.mark.parametrize("family", ["gpt", "bert"])
def test_fine_tuning_learns_saves_its_labels_and_predicts_as_it_scored(family, files, corpus, tmp_path):
    arch = tiny.arch(family, layers=1, vocab_size=400)
    base = gb.pretrain(tiny.settings(family, corpus, tmp_path / "base", arch=arch, tokenizer=None, holdout=0))
    settings = gb.Finetune(model=base.out, epochs=8, lr=0.01, out=tmp_path / "tuned", **files)
    result = gb.finetune(settings)
    assert (result.count, result.step) == (101, 8 * 7) and result.metrics["accuracy"] > 0.9
    model, dev = gb.load(tmp_path / "tuned"), read_examples(Source.of(files["dev"]))
    found = {size: model.predict([example.texts[0] for example in dev], batch_size=size) for size in (1, 7, 128)}
    for predictions in found.values():
        right = [each["label"] == example.label for each, example in zip(predictions, dev, strict=True)]
        assert np.mean(right) == result.metrics["accuracy"]
        tiny.assert_trees_close(
            [each["probabilities"] for each in predictions], [each["probabilities"] for each in found[1]]
        )
    assert gb.finetune(settings).metrics == result.metrics
    with pytest.raises(gb.UsageError, match="fine-tune it first"):
        base.model.predict(["a dog"])
    with pytest.raises(gb.UsageError, match="the model takes 1"):
        model.predict([("a", "pair")])


def test_an_epoch_takes_each_example_once_with_its_last_batch_short(tmp_path):
    (tmp_path / "a.tsv").write_text("text\tlabel\n" + "".join(f"{chr(65 + i)}\t{i % 2}\n" for i in range(23)))
    dataset = gb.dataset(gb.Finetune(model=tiny.random_model("bert"), train=tmp_path / "a.tsv", batch_size=5, epochs=2))
    first, second = (np.concatenate([dataset.batch(done)["tokens"][:, 1] for done in range(k, k + 5)]) for k in (0, 5))
    assert dataset.steps == 10 and sorted(first) == sorted(second) == list(range(65, 88)) and (first != second).any()


def test_a_pooler_that_was_never_trained_is_flagged(files, tmp_path, capsys):
    model = tiny.random_model("bert", layers=1)
    del model.params["pooler"]
    result = gb.finetune(gb.Finetune(model=model, train=files["train"], limit=8, epochs=1, out=tmp_path))
    assert "'pooler' layers were never trained" in capsys.readouterr().err
    tiny.assert_trees_equal(result.model.params["lm"], model.params["lm"])


def test_the_auxiliary_loss_can_be_turned_off_and_cannot_leak():
    examples = [Example(("a",), 0), Example(("b",), 1)]
    assert gb.Classify(lm_weight=0).fitted(examples, tiny.arch("gpt")).lm_weight == 0
    assert gb.Classify().fitted(examples, tiny.arch("bert")).lm_weight == 0
    with pytest.raises(gb.UsageError, match="sees its targets"):
        gb.Classify(lm_weight=0.5).fitted(examples, tiny.arch("bert"))


def scores(labels, gold, predicted):
    task = gb.Classify(labels=labels).fitted([Example(("",), label) for label in labels], tiny.arch("bert"))
    return task.score([{"label": p} for p in predicted], [Example(("",), g, "Line 2") for g in gold])


def test_metrics_by_hand_whatever_the_order_of_the_labels():
    expected = {
        "accuracy": 5 / 8,
        "f1": 2 * 3 / (2 * 3 + 1 + 2),
        "matthews": (3 * 2 - 1 * 2) / math.sqrt(4 * 5 * 3 * 4),
    }
    for labels in (("0", "1"), ("1", "0")):
        assert scores(labels, "11111000", "11100100").metrics == pytest.approx(expected)
    constant = scores(("0", "1"), "10", "00")
    assert (
        constant.metrics == {"accuracy": 0.5, "f1": 0, "matthews": 0} and "every prediction is '0'" in constant.protocol
    )


def test_labels_match_by_name_in_any_case_and_otherwise_by_index():
    assert scores(("neg", "pos"), ["POS", "Neg"], ["pos", "neg"]).metrics["accuracy"] == 1
    by_index = scores(("neg", "pos"), [1, "0"], ["pos", "neg"])
    assert by_index.metrics["accuracy"] == 1 and "as indices" in by_index.protocol
    for labels, gold in {("neg", "pos"): "neutral", ("1", "2"): "0"}.items():
        with pytest.raises(gb.UsageError, match=f"Line 2 has the label '{gold}'"):
            scores(labels, [gold], labels[:1])
    found = gb.Classify().fitted([Example(("",), label) for label in ("10", "9", "9.0", "９", 2)], tiny.arch("gpt"))
    assert found.labels == ("2", "9", "10")


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1, 2, -1], "usually means none"),
        (["a", "-"], "usually means none"),
        (["1", "#DIV/0!"], "usually means none"),
        ([[0, 1], [1]], "--task multi-label"),
    ],
)
def test_marks_for_no_label_do_not_become_a_class(labels, message):
    with pytest.raises(gb.UsageError, match=message):
        gb.Classify().fitted([Example(("",), label) for label in labels], tiny.arch("bert"))
    assert gb.Classify().fitted([Example(("",), label) for label in (1, -1, 0)], tiny.arch("bert")).labels == (
        "-1",
        "0",
        "1",
    )


def test_which_f1_is_reported():
    examples = [Example(("",), label) for label in "aaab"]

    def f1(**options):
        task = gb.Classify(**options).fitted(examples, tiny.arch("bert"))
        return task.score([{"label": label} for label in "aabb"], examples).metrics["f1"]

    assert [f1(), f1(positive="a"), f1(labels=("a", "b"))] == pytest.approx([(0.8 + 2 / 3) / 2, 0.8, 2 / 3])
