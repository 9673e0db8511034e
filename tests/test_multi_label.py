"""Multi-label classification: its files, its loss, its scores and its export."""

import json

import numpy as np
import pytest
import tiny
from sklearn import metrics

import gptbert as gb
from gptbert.cli.main import main
from gptbert.data.io.source import Source

ROWS = [("a dog", ["joy"]), ("a fox", ["fear"]), ("dog fox", ["joy", "fear"]), ("the end", [])]


@pytest.mark.parametrize(
    "cell",
    [
        "joy,fear",
        "joy; fear",
        "joy|fear",
        "['joy', 'fear']",
        '["joy","fear"]',
        "['joy' 'fear']",
        ["joy", "fear"],
        np.array(["joy", "fear"]),
    ],
)
def test_a_list_of_labels_as_people_and_pandas_write_it(cell):
    records = [{"text": "a", "Labels": each} for each in (cell, "", "[]", None, 3.0, "sad face")]
    found = [example.label for example in gb.MultiLabel().read(Source.of(records))]
    assert found == [("joy", "fear"), (), (), (), ("3",), ("sad face",)]


@pytest.mark.parametrize("write", [str, json.dumps, lambda labels: str(np.array(labels))])
@pytest.mark.parametrize(
    "labels", [["iPhone 11 64GB", "sale"], ["the 90s' 2 hits", 'a 5" 3', "'a' \"b\" 1"], [2, -1, 30]]
)
def test_a_written_list_keeps_its_labels(labels, write):
    (example,) = gb.MultiLabel().read(Source.of([{"text": "a", "label": write(labels)}]))
    assert example.label == tuple(map(str, labels))


@pytest.mark.parametrize(
    ("cell", "message"), [("[joy", "give a list"), ([0, 1, 0], "0 or 1 for every label"), ([["a"]], "give a list")]
)
def test_other_cells_are_refused(cell, message):
    with pytest.raises(gb.UsageError, match=f"Item 0 .*{message}"):
        gb.MultiLabel().read(Source.of([{"text": "a", "label": cell}]))


def test_micro_and_macro_f1_are_scikit_learns():
    draws, task = np.random.default_rng(0), gb.MultiLabel(labels=("a", "b", "c", "never"))
    gold, found = draws.random((2, 50, 4)) < [0.6, 0.3, 0.1, 0]
    examples = [gb.Example(("",), tuple(np.array(task.labels)[row])) for row in gold]
    scores = task.score(task.decode(np.where(found, 1.0, -1.0), [], examples), examples)
    expected = {f"{way}_f1": metrics.f1_score(gold, found, average=way, zero_division=0) for way in ("micro", "macro")}
    assert scores.metrics == pytest.approx(expected | {"exact_match": metrics.accuracy_score(gold, found)})
    assert 0 < scores.standard_errors["micro_f1"] < 0.2


def test_it_learns_predicts_and_survives_an_export(tmp_path, capsys):
    (path := tmp_path / "a.tsv").write_text(
        "text\tlabels\n" + "".join(f"{text}\t{','.join(labels)}\n" for text, labels in ROWS)
    )
    tiny.random_model("bert", layers=1).save(tmp_path / "model")
    command = f"finetune --task multi-label --model {tmp_path}/model --train {path} --dev {path} --out {tmp_path}/run"
    main([*command.split(), *"--epochs 80 --lr 0.02 --validate-every 0 --json".split()])  # noqa: SIM905
    assert json.loads(capsys.readouterr().out)["metrics"] == {"micro_f1": 1, "macro_f1": 1, "exact_match": 1}
    gb.load(tmp_path / "run").export(tmp_path / "exported")
    assert json.loads((tmp_path / "exported/config.json").read_text())["problem_type"] == "multi_label_classification"
    for model, more, shown in [
        ("run", [], "fear,joy\n(no label)\n"),
        ("exported", [], "fear,joy\n(no label)\n"),
        ("run", ["--task", "multi-label", "--threshold", "0"], "fear,joy\n" * 2),
    ]:
        main(["predict", "--model", str(tmp_path / model), *more, "dog fox", "the end"])
        assert capsys.readouterr().out == shown


def test_the_loss_by_hand(tmp_path):
    options = {"model": tiny.random_model("gpt", layers=1), "task": gb.MultiLabel(lm_weight=0), "lr": 0, "epochs": 1}
    result = gb.finetune(gb.Finetune(train=ROWS, out=tmp_path, **options))
    predictions = zip(result.model.predict([text for text, _ in ROWS]), ROWS, strict=True)
    shares = [
        p if name in labels else 1 - p for each, (_, labels) in predictions for name, p in each["probabilities"].items()
    ]
    assert result.loss == pytest.approx(-np.log(shares).mean(), rel=1e-5)
