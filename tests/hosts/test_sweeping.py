"""A sweep on two processes: as one slice, and as separate machines."""

import contextlib
import json
import os
import time

import pytest
import tiny
from processes import Hosts

import gptbert as gb
from gptbert.devices import hosts


def together(corpus, folder):
    def trial(lr, seed, out):
        assert lr != 0.02 or hosts.index() == 0, "only host 1 fails"
        run = gb.pretrain(tiny.settings("gpt", corpus, out, lr=lr, steps=12))
        return {"loss": run.loss, "devices": run.mesh["data"]}

    return gb.sweep(trial, {"lr": [0.01, 0.02, 0.03]}, seeds=1, out=folder, keep_checkpoints=False).cells


@pytest.mark.slow
def test_the_hosts_of_a_slice_run_each_cell_together_and_pass_over_one_hosts_failure(corpus, tmp_path):
    with contextlib.closing(Hosts(2, 1)) as pair:
        first, second = pair.run(together, corpus, tmp_path)
    assert first == second and [cell.metrics.get("devices") for cell in first] == [2, None, 2]
    assert "only host 1 fails" in first[1].error


def apart(corpus, folder):
    def trial(number, seed, out):
        (folder / f"began-{number}-{os.getpid()}").touch()
        while len({path.name.split("-")[2] for path in folder.glob("began-*")}) < 2:
            time.sleep(0.01)
        return gb.pretrain(tiny.settings("gpt", corpus, folder / "shared")).loss + number

    return gb.sweep(trial, {"number": range(5)}, seeds=1, out=folder / "sweep", skip_finished=True).cells


def test_separate_machines_split_the_cells_and_share_a_pretraining_run(corpus, tmp_path):
    with contextlib.closing(Hosts(1, 1)) as one, contextlib.closing(Hosts(1, 1)) as other:
        other.pipes[0].send((apart, (corpus, tmp_path), {}))
        assert [cells := one.run(apart, corpus, tmp_path)[0]] == [other.pipes[0].recv()]
    assert [cell.state for cell in cells] == ["done"] * 5
    assert sorted(path.name.split("-")[1] for path in tmp_path.glob("began-*")) == list("01234")
    assert len(json.loads((tmp_path / "shared/run.json").read_text())["attempts"]) == 1
