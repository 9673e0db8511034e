"""Two processes: what each reads and writes, and what they decide together."""

import contextlib
import errno
import io
import json
import os
import resource
import signal
import time
from unittest import mock

import numpy as np
import orbax.checkpoint as ocp
import pytest
import texts
import tiny
from processes import Hosts

import gptbert as gb
from gptbert.data.tokens import building, shards
from gptbert.data.tokens import corpus as corpus_module
from gptbert.devices import hosts
from gptbert.recipes.pretraining import CorpusDataset
from gptbert.runs import logs
from gptbert.store.checkpoints import saved_steps
from gptbert.train import hooks, trainer


@pytest.fixture(scope="module")
def pair():
    with contextlib.closing(Hosts(2, 1)) as both:
        yield both


def pretrain(corpus, out, **changes):
    """A change given as a list has a value for each host."""
    own = {name: value[hosts.index()] if isinstance(value, list) else value for name, value in changes.items()}
    settings = tiny.settings("gpt", own.pop("data", corpus), own.pop("folder", out), **{"steps": 12} | own)
    return gb.pretrain(settings).summary()


@pytest.fixture(scope="module")
def unbroken(pair, corpus, tmp_path_factory):
    pair.run(pretrain, corpus, out := tmp_path_factory.mktemp("unbroken"))
    return out


def spied(owner, name, note):
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **options: (note(*args), original(*args, **options))[1])


def rows_and_lines(corpus, out):
    rows, lines = [], []
    with (
        spied(CorpusDataset, "part", lambda self, step, examples: rows.extend(4 * step + examples[examples < 4])),
        spied(logs, "_lines", lines.extend),
    ):
        pretrain(corpus, out, seed=1)
    return sorted(rows), len(lines)


def test_hosts_read_disjoint_rows_and_one_writes_the_log(pair, corpus, tmp_path):
    (first, written), (second, silent) = pair.run(rows_and_lines, corpus, tmp_path)
    assert (written, silent) == (12, 0) and len(first) == len(second)
    assert sorted(first[1:] + second[1:]) == list(range(12 * 4))  # each also reads row 0, for its shapes
    assert json.loads((tmp_path / "run.json").read_text())["attempts"][0]["hosts"] == 2


def tokenise(corpus, cache):
    groups = []
    with (
        mock.patch.object(corpus_module, "_GROUP_BYTES", 1),
        mock.patch("loky.cpu_count", lambda: 1),
        spied(shards.Tokenising, "batches", lambda self, group: groups.append(group)),
    ):
        return gb.prepare(tiny.settings("bert", corpus, cache=cache, tokenizer=None))["data"], groups


def test_hosts_share_the_building_of_the_token_cache(pair, corpus, tmp_path):
    expected, groups = tokenise(corpus, tmp_path / "one")
    assert sorted(groups) == list(range(12))
    assert pair.run(tokenise, corpus, tmp_path / "two") == [(expected, groups[::2]), (expected, groups[1::2])]


def on_a_bucket(corpus, root):
    with mock.patch.dict(os.environ, STAND_IN_BUCKETS=str(root), GPTBERT_CACHE=str(root / f"disk{hosts.index()}")):
        compiled = mock.patch("gptbert.runs.folder.prepare_compiling")
        with compiled:
            return pretrain(corpus, "gs://b/run")


def test_hosts_with_only_a_bucket_in_common(pair, unbroken, corpus, tmp_path):
    (tmp_path / "b").mkdir()
    pair.run(on_a_bucket, corpus, tmp_path)
    assert tiny.losses(tmp_path / "b/run") == tiny.losses(unbroken)
    assert list(tmp_path.glob("b/.gptbert-cache/tokens/*/*.tokens")) and not list(tmp_path.glob("disk*/tokens"))


def test_what_differs_between_hosts_is_refused_on_both_before_a_step(pair, corpus, tmp_path):
    other = texts.write_documents(tmp_path / "other", 12, 50)
    cases = {
        "do not share": {"folder": [tmp_path / "a", tmp_path / "b"]},
        "different runs (data.seed: 0 -> 1": {"seed": [0, 1]},
        "different runs (checkpoint_every": {"checkpoint_every": [2, 3]},
        "different files": {"data": [corpus, other]},
        "absent does not exist": {"data": [corpus, tmp_path / "absent"]},
    }
    for message, changes in cases.items():
        for outcome in pair.outcomes(pretrain, corpus, tmp_path / "run", **changes):
            assert isinstance(outcome, gb.UsageError) and message in str(outcome)
    assert not list(tmp_path.rglob("run.json"))


def with_a_fast_clock(host, corpus, out):
    clock = mock.Mock(wraps=time, monotonic=lambda: time.monotonic() * (1e9 if hosts.index() == host else 1))
    with mock.patch.object(hooks, "time", clock):
        return pretrain(corpus, out, checkpoint_minutes=10, keep_last=99)


@pytest.mark.slow
@pytest.mark.parametrize(("host", "saved"), [(0, list(range(13))), (1, [12])])
def test_one_clock_decides_when_to_save(host, saved, pair, corpus, tmp_path):
    pair.run(with_a_fast_clock, host, corpus, tmp_path)
    assert saved_steps(tmp_path / "checkpoints") == saved


PHASES = {
    "tokenising": (building, "_build"),
    "compiling": (trainer.StepScalars, "of"),
    "validating": (gb.Trainer, "mean_losses"),
    "saving": (hooks, "_first_not_finite"),
    "ending": (trainer.saved, "save"),
}


def signalled(phase, host, number, corpus, out):
    sent = []

    def send(*args):
        if hosts.index() == host and not sent:
            sent.append(os.kill(os.getpid(), number))

    with spied(*PHASES[phase], send), mock.patch.object(hooks, "_SECONDS_BETWEEN_VOTES", 0):
        pretrain(corpus, out, validate_every=3, checkpoint_every=5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("phase", "host", "number", "step"),
    [
        ("tokenising", 1, signal.SIGTERM, None),
        ("compiling", 1, signal.SIGTERM, 1),
        ("validating", 0, signal.SIGINT, 3),
        ("saving", 1, signal.SIGINT, 3),  # the best so far
        ("ending", 0, signal.SIGTERM, 12),
    ],
)
def test_a_signal_to_one_host_in_any_phase_stops_both_at_one_step(phase, host, number, step, pair, unbroken, tmp_path):
    corpus, out = texts.write_documents(tmp_path / "text", 12, 60), tmp_path / "run"
    first, second = pair.outcomes(signalled, phase, host, number, corpus, out)
    assert isinstance(first, gb.Interrupted) and isinstance(second, gb.Interrupted) and str(first) == str(second)
    assert [each["resumed_from"] for each in pair.run(pretrain, corpus, out)] == [step, step]
    np.testing.assert_array_equal(tiny.losses(out), tiny.losses(unbroken))
    tiny.assert_trees_equal(gb.load(out).params, gb.load(unbroken).params)


@contextlib.contextmanager
def no_room_for_arrays():
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    with contextlib.redirect_stderr(io.StringIO()):  # pytest's is a file
        yield
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    signal.signal(signal.SIGXFSZ, handler)


def no_room_to_commit():
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return mock.patch.object(ocp.CompositeCheckpointHandler, "finalize", side_effect=full)


def short_of_room(host, fault, corpus, out, **changes):
    with fault() if hosts.index() == host else contextlib.nullcontext(), pytest.raises(OSError) as caught:
        pretrain(corpus, out, mesh="fsdp=2", keep_last=1, **changes)
    assert not hosts.is_stranded(caught.value)
    return str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("host", "fault", "changes"),
    [
        (1, no_room_for_arrays, {"steps": 8}),  # found as the run ends
        (1, no_room_for_arrays, {"steps": 12, "checkpoint_every": 1}),  # at the next save
        (0, no_room_to_commit, {"steps": 10**6, "checkpoint_every": 0, "keep_steps": (5,)}),  # between saves
    ],
)
def test_a_save_that_fails_on_one_host_stops_both_at_once(host, fault, changes, pair, corpus, tmp_path):
    pair.run(pretrain, corpus, tmp_path, steps=4, mesh="fsdp=2")
    before = gb.load(tmp_path).params
    messages = pair.run(short_of_room, host, fault, corpus, tmp_path, **changes)
    assert "The checkpoint of step 4 is whole" in messages[host]
    assert f"Host {host} could not write" in messages[1 - host]
    tiny.assert_trees_equal(gb.load(tmp_path, step=4).params, before)
    resumed = pair.run(pretrain, corpus, tmp_path, mesh="fsdp=2", allow_changes=True)
    assert [each["resumed_from"] for each in resumed] == [4, 4]


def tokenise_on_nodes(corpus, root):
    return gb.prepare(tiny.settings("gpt", corpus, cache=root / f"node{hosts.index() // 2}"))["data"]


@pytest.mark.slow
def test_hosts_of_which_only_some_share_a_cache(corpus, tmp_path):
    with contextlib.closing(Hosts(3, 1)) as three:
        first, *others = three.run(tokenise_on_nodes, corpus, tmp_path)
    assert others == [first] * 2 and len(list(tmp_path.glob("node*/tokens/*/manifest.json"))) == 2
