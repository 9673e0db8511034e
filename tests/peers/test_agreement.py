"""The peer of experiments/laptop/agreement.py."""

import csv

import numpy as np
import pytest
import shrinking
import torch


def test_cancelling_the_bias_correction_gives_berts_optimiser(monkeypatch):
    monkeypatch.syspath_prepend(shrinking.FOLDER / "laptop")
    import agreement

    monkeypatch.setattr(agreement, "BERT_LR", 0.1)
    monkeypatch.setattr(agreement, "EPOCHS", 20)
    torch.manual_seed(0)
    layer = torch.nn.Linear(3, 1, dtype=torch.float64)
    weight, mean, square = layer.weight.detach().clone(), 0, 0
    for done in range(20):
        gradient = 2e-5 * weight  # so small that epsilon matters
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        lr = 0.1 * (done / 2 if done < 2 else (20 - done) / 18)
        weight = weight - lr * (mean / (square.sqrt() + 1e-6) + 0.01 * weight)
    agreement.descend(layer, [(None, 0)], lambda *_: 1e-5 * layer.weight.square().sum(), agreement.bert_adam)
    torch.testing.assert_close(layer.weight.detach(), weight, rtol=1e-6, atol=0)


def test_the_area_under_the_roc_curve_by_hand(monkeypatch):
    monkeypatch.syspath_prepend(shrinking.FOLDER / "laptop")
    import agreement

    assert agreement.area_under_roc(np.array([0.1, 0.4, 0.35, 0.8]), np.array([0, 0, 1, 1])) == 3 / 4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cola_agreement", "mrpc_agreement"])
def test_both_libraries_give_a_score(name, real_data, monkeypatch, tmp_path):
    for path in [*real_data.glob("cola/*.tsv"), *real_data.glob("mrpc/*.tsv")]:
        (copy := tmp_path / path.relative_to(real_data)).parent.mkdir(exist_ok=True)
        copy.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:40]))
    shrinking.run(monkeypatch, "laptop/agreement", name, "--data", tmp_path, "--out", tmp_path, "--seeds", 1)
    rows = csv.DictReader((tmp_path / f"laptop/results/{name}.csv").read_text().splitlines())
    assert [abs(float(row["seed 0"])) <= 1 for row in rows] == [True] * {"cola_agreement": 6, "mrpc_agreement": 3}[name]
