"""Every task, through the loop, with both families; and what is frozen, transferred and kept."""

import dataclasses
import json
import random
import zipfile

import jax
import numpy as np
import pytest
import tiny

import gptbert as gb
from gptbert.data.io.source import Source
from gptbert.evaluation.evaluating import with_task
from gptbert.store.weights import flatten
from gptbert.tasks.base import Layout, Row
from gptbert.tasks.batching import Epochs, collate
from gptbert.tasks.parts import with_vocabulary
from gptbert.train.step import weighted_loss

slow = pytest.mark.slow


def made_up(name, count, seed=0):
    """Everything turns on where the letter Z is."""
    draws, rows = random.Random(seed), []
    for _ in range(count):
        words, at, present = draws.choices("abc", k=draws.randint(2, 4)), draws.randrange(2), draws.random() < 0.5
        other, marked = " ".join(words), [*words[:at], "Z", *words[at:]]
        text = " ".join(marked) if present else other
        rows.append(
            {
                "classify": (text, "yes" if present else "no"),
                "regress": (text, other, 2 * present + draws.random() / 9),
                "choice": (
                    "q",
                    [other[: 1 + 2 * (word == "a")] if word != "Z" else "Z" for word in marked[: 3 + present]],
                    at,
                ),
                "span": ("q", text, "Z" if present else []),
                "tag": (marked, ["B-X" if word == "Z" else "O" for word in marked]),
                "complete": (text, "yes" if present else "no"),
            }[name]
        )
    return rows


TASKS = {
    "classify": gb.Classify,
    "regress": gb.Regress,
    "choice": gb.Choice,
    "span": gb.Span,
    "tag": gb.Tag,
    "complete": gb.Complete,
}
QUICK = [("regress", "gpt"), ("choice", "bert"), ("span", "bert"), ("tag", "gpt"), ("complete", "gpt")]
OTHERS = [("regress", "bert"), ("choice", "gpt"), ("span", "gpt"), ("tag", "bert")]


def tune(name, family, out, task=None, **changes):
    usual = {"arch": tiny.arch(family, layers=1), "tokenizer": "bytes"} if "model" not in changes else {}
    usual |= {"train": made_up(name, 96), "dev": made_up(name, 31, 1), "epochs": 1, "lr": 0.01}
    return gb.finetune(gb.Finetune(task=task or TASKS[name](), out=out, **usual | changes))


@pytest.mark.parametrize(("name", "family"), [*QUICK, *(pytest.param(*each, marks=slow) for each in OTHERS)])
def test_a_task_is_learned_and_finetune_evaluate_and_predict_agree(name, family, tmp_path):
    task = gb.Tag(piece="last") if name == "tag" else None  # a word's first byte is its space
    result, dev = (
        tune(name, family, tmp_path, task, epochs=40, validate_every=0, checkpoint_every=0),
        made_up(name, 31, 1),
    )
    model = gb.load(tmp_path)
    assert (
        model.task == result.model.task
        and result.metrics["pearson" if name == "regress" else model.task.main_metric] > 0.9
    )
    evaluation = gb.evaluate(gb.Evaluate(model=model, data=dev))
    assert evaluation.metrics == pytest.approx(result.metrics) and evaluation.count == result.count == 31
    saved = [json.loads(line)["prediction"] for line in (tmp_path / "predictions.jsonl").read_text().splitlines()]
    predictions = model.predict([row[0] if len(row) == 2 else row[:-1] for row in dev])
    assert predictions == [each["prediction"] for each in evaluation.records]
    assert jax.tree.leaves(saved) == pytest.approx(jax.tree.leaves(predictions), abs=1e-4)
    if name == "span":
        fixed = gb.evaluate(gb.Evaluate(model=model, data=dev, task=gb.Span(null_threshold=0)))
        assert model.task.tuned and result.metrics["tuned_f1"] >= result.metrics["f1"] == fixed.metrics["f1"]


def loss_and_logits(task, model, rows, length):
    task_loss = lambda network, batch: (weighted_loss(task.loss(network, batch)), task.logits(network, batch))  # noqa: E731
    network, batch = gb.nn.Network(model.config, task.head(model.config)), collate(rows, length)

    @jax.jit
    def run(params):
        head = jax.tree.map(lambda x: x + 0.1, network.initial_params(0, task.loss, batch)["head"])
        return network.run(params | {"head": head}, task_loss, batch)

    return run(model.params)


def encoded(name, family, **fields):
    model, task = tiny.random_model(family, layers=1), TASKS[name](**fields)
    model, examples = (
        with_vocabulary(model, task.vocabulary(model.tokenizer, model.config)),
        task.read(Source.of(made_up(name, 4))),
    )
    task = task.fitted(examples, model.config)
    return task, model, examples, task.encode(examples, Layout(model.config, model.tokenizer, 24), True)


@pytest.mark.parametrize(
    ("name", "family", "fields"),
    [
        ("choice", "gpt", {}),
        ("span", "bert", {}),
        pytest.param("span", "bert", {"head_kind": "bilstm", "head_layers": (0, 1), "combine": "mix"}, marks=slow),
        pytest.param("classify", "bert", {"head_kind": "bilstm"}, marks=slow),
        pytest.param("tag", "gpt", {"head_layers": (0, -1)}, marks=slow),
    ],
)
def test_padding_changes_no_loss(name, family, fields):
    task, model, _, rows = encoded(name, family, **fields)
    assert float(loss_and_logits(task, model, rows, 24)[0]) == pytest.approx(
        float(loss_and_logits(task, model, rows, 32)[0]), rel=1e-5
    )


def test_a_choice_is_a_softmax_over_the_candidates_that_exist():
    task, model, examples, rows = encoded("choice", "bert")
    loss, logits = loss_and_logits(task, model, rows, 24)
    predictions = task.decode(np.asarray(logits), rows, examples)
    assert {len(each["probabilities"]) for each in predictions} == {3, 4}
    shares = [each["probabilities"][example.label] for each, example in zip(predictions, examples, strict=True)]
    assert float(loss) == pytest.approx(-np.log(shares).mean(), rel=1e-5)
    passage = gb.Choice().read(
        Source.of([{"article": "x" * 50, "question": "Why?", "options": ["a", "b"], "label": 0}])
    )
    (row,) = task.encode(passage, Layout(model.config, model.tokenizer, 16), False)
    assert (
        row.truncated
        and model.tokenizer.decode(row.arrays["tokens"][1]) == "[CLS]xxxxxxx Why?<|endoftext|>b<|endoftext|>"
    )


def test_gpt_reads_a_similarity_pair_both_ways_unless_told_not_to():
    for both_orders, symmetric in {None: True, False: False}.items():
        task, model, examples, _ = encoded("regress", "gpt", both_orders=both_orders)
        pair = [examples[0]._replace(texts=texts) for texts in (("ab", "c"), ("c", "ab"))]
        _, logits = loss_and_logits(task, model, task.encode(pair, Layout(model.config, model.tokenizer, 24), True), 24)
        assert np.allclose(*logits, atol=1e-6) == symmetric
    mrpc = gb.Classify().read(Source.of([{"#1 String": "a", "#2 String": "b", "Quality": label} for label in (0, 1)]))
    assert [gb.Classify().fitted(mrpc, tiny.arch(family)).both_orders for family in ("gpt", "bert")] == [True, False]


def test_completion_trains_on_the_target_and_its_end_alone():
    model, task = tiny.random_model("gpt"), gb.Complete(template="Q: {q} A:", target="{a}")
    examples = task.read(Source.of([("who", "me"), ("w" * 40, "me")]))
    short, long = task.encode(examples, Layout(model.config, model.tokenizer, 20), True)
    assert model.tokenizer.decode(long.arrays["tokens"]) == "Q: wwwwwwwwwww A: me" and long.truncated
    ids = [*b"Q: who A: me", 256]
    wanted = -tiny.log_probabilities(model, ids[:-1])[np.arange(12), ids[1:]]
    terms = model.network().run(model.params, dataclasses.replace(task, lm_weight=0.5).loss, collate([short], 32))
    assert float(weighted_loss(terms)) == pytest.approx(wanted[-4:].mean() + 0.5 * wanted[:-4].mean(), rel=1e-5)
    with pytest.raises(gb.UsageError, match="needs causal attention"):
        task.fitted(examples, tiny.arch("bert"))


def changed(before, after):
    old, new = flatten(before.params), flatten(after.params)
    return {
        "/".join(name.split("/")[: 1 + name.startswith("backbone")])
        for name in new
        if name not in old or not np.array_equal(old[name], new[name])
    }


def test_frozen_layers_stay_as_they_are(tmp_path):
    model = tiny.random_model("bert")
    assert changed(model, tune("classify", "bert", tmp_path, model=model, freeze_layers=1).model) == {
        "backbone/layer_1",
        "pooler",
        "head",
    }


@slow
def test_layers_that_are_not_transferred_start_afresh(tmp_path):
    model = tiny.random_model("bert")
    assert changed(model, tune("classify", "bert", tmp_path, model=model, transfer_layers=1, lr=0).model) == {
        "backbone/layer_1",
        "pooler",
        "head",
    }


@pytest.mark.parametrize(
    ("name", "family", "fields"),
    [
        ("tag", "bert", {"head_layers": (1, 2), "combine": "mix"}),
        pytest.param("choice", "gpt", {}, marks=slow),
        pytest.param("classify", "bert", {"head_kind": "bilstm"}, marks=slow),
    ],
)
def test_a_frozen_backbone_is_run_once_and_its_head_predicts_as_it_was_scored(
    name, family, fields, tmp_path, monkeypatch
):
    model, each_output, passes = tiny.random_model(family), gb.inference.runner.Runner.each_output, []
    monkeypatch.setattr(
        gb.inference.runner.Runner, "each_output", lambda *a: passes.append(a[1].__name__) or each_output(*a)
    )
    result = tune(name, family, tmp_path, TASKS[name](**fields), model=model, freeze_backbone=True, epochs=3)
    assert changed(model, result.model) == {"head"} and passes == ["features"] * 2 + ["logits"] * 3
    saved = [json.loads(line)["prediction"] for line in (tmp_path / "predictions.jsonl").read_text().splitlines()]
    again = gb.evaluate(gb.Evaluate(model=tmp_path, data=made_up(name, 31, 1))).records
    tiny.assert_trees_close(
        [each["probabilities"] for each in saved], [each["prediction"]["probabilities"] for each in again]
    )


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """Its first dev set has the labels the wrong way round, so that learning makes it worse."""
    right = made_up("classify", 31, 1)
    dev = {"wrong": [(text, {"yes": "no", "no": "yes"}[label]) for text, label in right], "right": right}
    return tune("classify", "bert", tmp_path_factory.mktemp("run"), dev=dev, epochs=60, keep="best", patience=14), dev


def test_several_dev_sets_the_best_model_and_early_stopping(classifier):
    result, dev = classifier
    history = {
        entry["step"]: entry["validation_accuracy"] for entry in tiny.log(result.out) if "validation_accuracy" in entry
    }
    assert (
        result.model_step == max(history, key=history.get) and result.step == max(history) == result.model_step + 14 * 3
    )
    assert result.metrics["accuracy"] == history[result.model_step] > history[result.step]
    assert result.metrics["accuracy/wrong"] + result.metrics["accuracy/right"] == pytest.approx(1)
    assert f"model of step {result.model_step} of {result.step}" in result.protocol
    evaluation = gb.evaluate(gb.Evaluate(model=result.out, data=dev["wrong"]))
    counts = evaluation.details["confusion"]["counts"]
    assert evaluation.metrics["accuracy"] == result.metrics["accuracy"] == np.trace(counts) / 31
    assert np.sum(counts, axis=1).tolist() == [
        sum(label == name for _, label in dev["wrong"]) for name in ("no", "yes")
    ]


def test_onward_from_another_tasks_model_with_a_new_head_or_its_own(classifier, tmp_path):
    model = classifier[0].model
    assert changed(model, tune("classify", "bert", tmp_path / "a", model=model, lr=0, seed=1).model) == {"head"}
    assert changed(model, tune("classify", "bert", tmp_path / "b", model=model, lr=0, keep_head=True).model) == set()
    with pytest.raises(gb.UsageError, match="head_layers: the kept head"):
        tune("classify", "bert", tmp_path / "c", gb.Classify(head_layers=(0, 1)), model=model, keep_head=True)
    with pytest.raises(gb.UsageError, match="fine-tuned for Tag"):
        tune("tag", "bert", tmp_path / "c", model=model, keep_head=True)
    with pytest.raises(gb.UsageError, match="fine-tuned for classify and has no head for span"):
        gb.evaluate(gb.Evaluate(model=model, task="span", data=made_up("span", 2)))
    with pytest.raises(gb.UsageError, match="labels: set when"):
        gb.evaluate(gb.Evaluate(model=model, task=gb.Classify(labels=("yes", "no")), data=made_up("classify", 2)))


def test_glues_archive_holds_each_tasks_labels_in_the_order_of_the_index(classifier, tmp_path, monkeypatch):
    def relabelled(*labels):
        return dataclasses.replace(model, task=dataclasses.replace(model.task, labels=labels))

    model, rows = (
        gb.load(classifier[0].out, step=classifier[0].step),
        [{"idx": 1, "text": "a Z b"}, {"idx": 0, "text": "a b"}],
    )
    yes = [int(each["label"] == "yes") for each in model.predict(["a b", "a Z b"])]
    with pytest.raises(gb.UsageError, match="has 2 rows, and the test set of SST-2 has 1,821"):
        gb.glue.submit(tmp_path / "s.zip", "sst2", relabelled("positive", "negative"), rows)
    assert not (tmp_path / "s.zip").exists()
    monkeypatch.setattr(gb.glue, "_ROWS", {"SST-2": (2,), "RTE": (2,)})
    gb.glue.submit(tmp_path / "s.zip", "sst2", relabelled("positive", "negative"), rows)
    gb.glue.submit(tmp_path / "s.zip", "RTE", relabelled("ENTAILMENT", "not_entailment"), rows)
    archive, names = zipfile.ZipFile(tmp_path / "s.zip"), ["entailment", "not_entailment"]
    assert (
        yes[0] != yes[1]
        and archive.read("SST-2.tsv").decode() == f"index\tprediction\n0\t{1 - yes[0]}\n1\t{1 - yes[1]}\n"
    )
    assert archive.read("RTE.tsv").decode() == f"index\tprediction\n0\t{names[yes[0]]}\n1\t{names[yes[1]]}\n"
    with pytest.raises(gb.UsageError, match="fine-tune with those names"):
        gb.glue.submit(tmp_path / "s.zip", "RTE", relabelled("0", "1"), rows)


def test_batches_by_length_leave_little_padding_in_few_shapes():
    lengths = np.minimum(128, 3 + np.random.default_rng(0).exponential(20, 4000).astype(int))
    rows = [Row({"tokens": np.ones(length, np.int32), "number": number}) for number, length in enumerate(lengths)]

    def epoch(by_length, seed=0):
        return list(map(Epochs(rows, 128, 32, seed, by_length).batch, range(125)))

    batches = epoch(True)
    widths = [batch["tokens"].shape[1] for batch in batches]
    assert sorted(np.concatenate([batch["number"] for batch in batches])) == list(range(4000))
    assert len(set(widths)) <= 6 and lengths.sum() > 0.7 * 32 * sum(widths) and widths != sorted(widths, reverse=True)
    assert lengths.sum() < 0.4 * sum(batch["tokens"].size for batch in epoch(False))
    assert (epoch(True, seed=1)[0]["number"] != batches[0]["number"]).any()


def test_a_setting_for_prediction_can_be_turned_off_again():
    model = dataclasses.replace(tiny.random_model("bert"), task=gb.Tag(labels=("O", "B"), document_context=True))
    assert [with_task(model, given).task.document_context for given in (gb.Tag(), gb.Tag(document_context=False))] == [
        True,
        False,
    ]
    assert gb.Choice().example(("passage", "why?", ["a", "b"]), "").texts == ("passage", "why?", "a", "b")


def test_candidates_name_their_columns_and_lstm_width_sizes_the_head():
    rows = [{"question": "q", "one": "a", "two": "b", "label": 0}]
    for names, wanted in {("one", "two"): ("a", "b"), ("two", "one"): ("b", "a")}.items():
        assert gb.Choice(candidates=names).read(Source.of(rows))[0].texts[2:] == wanted
    task, model, _, rows = encoded("classify", "bert", head_kind="bilstm", lstm_width=3)
    network = gb.nn.Network(model.config, task.head(model.config))
    shapes = jax.eval_shape(lambda: network.initial_params(0, task.loss, collate(rows, 24)))
    assert shapes["head"]["linear"]["kernel"].shape == (2 * 3, 2)
