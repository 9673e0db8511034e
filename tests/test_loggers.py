"""The logger hook, and Weights & Biases in offline mode, read back from the files that wandb wrote."""

import dataclasses
import functools
import json
import socket
import struct

import pytest
import tiny
from test_resuming import interrupt

import gptbert as gb


class Recorder(gb.Logger):
    def __init__(self):
        self.lines, self.scores, self.failures = {}, {}, []

    def start(self, run):
        self.run = run

    def log(self, step, metrics):
        self.lines[step] = metrics

    def summary(self, metrics):
        self.scores = metrics

    def close(self, failed):
        self.failures.append(failed)


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """The server is a socket on loopback, which must never be called."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        options = {"MODE": "offline", "ERROR_REPORTING": "false", "PROJECT": "tests", "CONSOLE": "off"}
        options |= dict.fromkeys(["SILENT", "X_DISABLE_STATS", "X_DISABLE_META", "X_DISABLE_MACHINE_INFO"], "true")
        options |= dict.fromkeys(["CONFIG_DIR", "CACHE_DIR", "DATA_DIR"], str(tmp_path / "wandb-home"))
        for name, value in (options | {"BASE_URL": f"http://127.0.0.1:{server.getsockname()[1]}"}).items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        import wandb  # only now, because it reads some of these as it is imported

        yield
        wandb.teardown()
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def records(file):
    """The file is a LevelDB log: blocks of 32 KiB, in which each piece has a checksum, a length and a kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pending = file.read_bytes(), 7, b""
    while at < len(content):
        if (left := -at % 2**15) and left < 7:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", content, at)
        pending, at = pending + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pending)
            pending = b""


def sessions(out):
    """What each call of `wandb.init` wrote, in order."""

    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    found = []
    for file in sorted(out.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime):
        every = list(records(file))
        run = next(each.run for each in every if each.HasField("run"))
        found.append(
            {
                "run": (run.project, run.run_id),
                "config": values(run.config.update),
                "lines": [values(each.history.item) for each in every if each.HasField("history")],
                "summary": values(item for each in every for item in each.summary.update),
                "axes": {each.metric.glob_name: each.metric.step_metric for each in every if each.metric.glob_name},
                "exit": [each.exit.exit_code for each in every if each.HasField("exit")],
            }
        )
    return found


def test_wandb_continues_one_run_and_gets_every_metric(offline, corpus, tmp_path, monkeypatch):
    settings = tiny.settings("gpt", corpus, out := tmp_path / "run", checkpoint_every=2, validate_every=2)
    interrupt(settings, 3)  # no logger yet; the checkpoint is of step 2
    interrupt(dataclasses.replace(settings, logger=gb.Wandb(project="chosen")), 4)  # step 3 is logged and then lost
    monkeypatch.setenv("GPTBERT_LOGGER", "wandb")
    result = gb.pretrain(settings)
    gb.pretrain(settings)  # it is finished, and wandb has it all
    first, second = sessions(out)
    assert (
        first["run"] == second["run"] and first["run"][0] == "chosen" and (first["exit"], second["exit"]) == ([1], [0])
    )
    assert [[line["step"] for line in each["lines"]] for each in (first, second)] == [[1, 2, 3], [3, 4, 5, 6]]
    assert second["axes"] == {"train/*": "step", "validation/*": "step"} and second["config"]["batch_size"] == 4
    for line, entry in zip(first["lines"][:2] + second["lines"], tiny.log(out), strict=True):
        sent = {name.removeprefix("train/").replace("/", "_"): value for name, value in line.items() if name[0] != "_"}
        assert sent == pytest.approx(entry)
    assert second["summary"]["final/loss"] == result.metrics["loss"] == second["lines"][-1]["validation/loss"]
    assert not any(each["changes"] for each in json.loads((out / "run.json").read_text())["attempts"])

    (out / "wandb.json").unlink()
    gb.pretrain(settings)
    third = sessions(out)[-1]
    assert third["run"] != first["run"] and [line["step"] for line in third["lines"]] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("fault", ["truncated", "deleted on the site"])
def test_a_lost_wandb_run_is_replaced_by_a_whole_one(fault, offline, corpus, tmp_path, monkeypatch):
    import wandb

    settings = tiny.settings("gpt", corpus, out := tmp_path / "run", checkpoint_every=2, logger="wandb")
    interrupt(settings, 3)
    stored, init = (out / "wandb.json").read_text(), wandb.init

    def site(reachable, **options):
        if not reachable or options.get("id") == json.loads(stored)["id"]:
            raise wandb.errors.CommError("Run initialization has timed out after 90.0 sec.")
        return init(**options)

    if fault == "truncated":
        (out / "wandb.json").write_text(stored[:20])
    else:
        monkeypatch.setattr(wandb, "init", functools.partial(site, False))
        with pytest.raises(gb.UsageError, match="the connection"):
            gb.pretrain(settings)
        assert (out / "wandb.json").read_text() == stored  # an outage is no reason to give the run up
        monkeypatch.setattr(wandb, "init", functools.partial(site, True))
    assert gb.pretrain(settings).resumed_from == 2
    first, second = sessions(out)
    assert first["run"] != second["run"] == ("tests", json.loads((out / "wandb.json").read_text())["id"])
    assert [line["train/loss"] for line in second["lines"]] == tiny.losses(out)


def test_a_logger_gets_validation_and_test_scores(tmp_path):
    examples = [{"text": f"{word} {n}", "label": word} for n in range(4) for word in ("yes", "no")]
    data = {"train": examples, "dev": examples[:4], "test": examples[4:7]}
    options = {"arch": tiny.arch("bert", layers=1), "tokenizer": "bytes", "epochs": 2, "log_every": 1, "out": tmp_path}
    result = gb.finetune(gb.Finetune(**data, **options, logger=(logger := Recorder())))
    assert {step: line["validation/accuracy"] for step, line in logger.lines.items()} == {
        entry["step"]: entry["validation_accuracy"] for entry in tiny.log(tmp_path)
    }
    assert logger.scores["test/accuracy"] == result.metrics["test_accuracy"] and logger.failures == [False]
    assert logger.scores["final/accuracy"] == result.metrics["accuracy"] and not logger.run.finished

    gb.finetune(gb.Finetune(**data, **options, logger=[again := Recorder()]))
    assert again.run.finished and not again.lines and again.scores == logger.scores
    assert dict(again.run.history()) == logger.lines
    assert len(repr(result)) < 300 and "test_accuracy=" in repr(result) and "task Classify" in repr(result.model)
    assert result.model.predict("yes 1") == result.model.predict(["yes 1"])[0]


def test_truncated_test_scores_are_computed_again_without_training(tmp_path):
    examples = [{"text": f"{word} {n}", "label": word} for n in range(4) for word in ("yes", "no")]
    options = {"arch": tiny.arch("bert", layers=1), "tokenizer": "bytes", "epochs": 2, "out": tmp_path / "run"}
    first = gb.finetune(settings := gb.Finetune(train=examples, test=examples[4:7], **options))
    whole = (file := first.out / "test.json").read_text()
    file.write_text(whole[: len(whole) // 2])
    with pytest.raises(gb.UsageError, match=r"test\.json.*run the same fine-tuning again"):
        gb.report(first.out, out=tmp_path / "report.html")
    again = gb.finetune(settings)
    assert again.metrics == first.metrics and again.resumed_from == first.step and file.read_text() == whole


def test_a_logger_is_no_part_of_a_runs_spec_and_a_wrong_one_is_refused(corpus, tmp_path, monkeypatch):
    data = gb.dataset(settings := tiny.settings("gpt", corpus, tmp_path))
    logged, plain = (dataclasses.replace(settings, logger=logger) for logger in (Recorder(), None))
    assert not gb.Trainer(logged, data.task, data).spec.changes_to(gb.Trainer(plain, data.task, data).spec)
    for wrong in ("mlflow", Recorder, ["wand"]):
        with pytest.raises(gb.UsageError, match=r"logger is .*wandb"):
            gb.Training(arch="gpt-tiny", logger=wrong)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(gb.UsageError, match=r"gptbert\[wandb\]"):
        gb.Training(arch="gpt-tiny", logger="wandb")
