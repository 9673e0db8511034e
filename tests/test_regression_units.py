"""Regression learns labels of any size, and predicts in their units."""

import dataclasses

import pytest
import tiny

import gptbert as gb
from gptbert.data.datasets.examples import Example

RENTS = [("aaaa", 91_000), ("zzzz", 97_000)] * 4


def test_large_labels_are_learned_and_keep_their_units(tmp_path):
    start = tiny.random_model("bert", layers=1)
    settings = gb.Finetune(model=start, task=gb.Regress(), train=RENTS, epochs=40, lr=0.01, dropout=0)
    model = gb.finetune(dataclasses.replace(settings, out=tmp_path / "run")).model
    model.export(tmp_path / "exported")
    continued = dataclasses.replace(settings, train=[("a", 5), ("z", 7)], keep_head=True, epochs=1, lr=1e-9)
    kept = [
        gb.finetune(dataclasses.replace(continued, model=tmp_path / name, out=tmp_path / f"after-{name}")).model
        for name in ("run", "exported")
    ]
    for each in (model, gb.load(tmp_path / "run"), gb.load(tmp_path / "exported"), *kept):
        assert [found["value"] for found in each.predict(["aaaa", "zzzz"])] == pytest.approx([91_000, 97_000], abs=500)


@pytest.mark.parametrize(
    ("task", "texts", "labels", "units"),
    [
        (gb.Regress(), 2, [0, 5], (None, None)),  # STS-B's recipe
        (gb.Regress(), 1, [0, 5], (2.5, 2.5)),
        (gb.Regress(), 2, [1, 5], (3, 2)),
        (gb.Regress(), 2, [0, 100], (50, 50)),
        (gb.Regress(), 1, [-2e-6, 6e-6], (2e-6, 4e-6)),
        (gb.Regress(), 1, [7, 7], (7, None)),
        (gb.Regress(label_scale=1), 1, [0, 100], (None, None)),
    ],
)
def test_all_labels_but_similarity_scores_are_standardised(task, texts, labels, units):
    fitted = task.fitted([Example(("a",) * texts, label) for label in labels], tiny.arch("bert"))
    assert (fitted.label_mean, fitted.label_scale) == pytest.approx(units)
