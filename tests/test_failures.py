"""Full and read-only disks, kills, closed pipes and no network; and the same command afterwards."""

import contextlib
import errno
import os
import resource
import shutil
import signal
import subprocess
import sys

import huggingface_hub.constants
import pytest
import tiny

import gptbert as gb
from gptbert.cli.main import main
from gptbert.runs.logs import read_log
from gptbert.store.files import whole_file, write_whole

_read_only = []


def _refuse_writing(event, arguments):
    if _read_only and event in ("open", "os.mkdir", "os.remove", "os.rename"):
        writes = event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)
        exists = event == "os.mkdir" and os.path.exists(arguments[0])
        if writes and not exists and str(arguments[0]).startswith(_read_only[0]):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), arguments[0])


sys.addaudithook(_refuse_writing)


@contextlib.contextmanager
def read_only(folder):
    """Permissions would not stop root."""
    _read_only.append(str(folder))
    try:
        yield
    finally:
        _read_only.clear()


@contextlib.contextmanager
def room_for(size):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def finished(corpus, tmp_path_factory):
    return gb.pretrain(tiny.settings("gpt", corpus, tmp_path_factory.mktemp("finished") / "run"))


def test_a_full_disk_in_export_is_named_and_leaves_nothing(tmp_path):
    model = tiny.random_model("bert")
    with room_for(20_000), pytest.raises(OSError, match=f"{tmp_path}/model.safetensors is not written; make room"):
        model.export(tmp_path)
    assert not contents(tmp_path)
    model.export(tmp_path)
    tiny.assert_trees_equal(gb.load(tmp_path).params, model.params)


@pytest.mark.parametrize("unnamed", [["config.json"], ["config.json", "model.safetensors"]])
def test_a_killed_export_is_written_again(unnamed, tmp_path):
    (model := tiny.random_model("gpt")).export(tmp_path)
    whole = contents(tmp_path)
    for name in unnamed:
        os.truncate((tmp_path / name).rename(tmp_path / f"{name}.0123abcd.partial"), 10)
    model.export(tmp_path)
    assert contents(tmp_path) == whole


@pytest.mark.parametrize("name", ["tokenizer.json", "model.safetensors", "notes.partial"])
def test_export_replaces_no_file_of_the_user(name, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(gb.UsageError, match="not empty"):
        tiny.random_model("gpt").export(tmp_path)
    assert contents(tmp_path) == {name: b"mine"}


def test_a_save_that_was_killed_or_had_no_room_is_done_again(tmp_path):
    model = tiny.random_model("gpt")
    (tmp_path / "model.json.0123abcd.partial").write_text("{")
    with room_for(20_000), pytest.raises(OSError, match="weights-00000"):
        model.save(tmp_path)
    with pytest.raises(gb.UsageError, match="save the model there again"):
        gb.load(tmp_path)
    model.save(tmp_path)
    tiny.assert_trees_equal(gb.load(tmp_path).params, model.params)
    assert not list(tmp_path.glob("*.partial"))


def test_writing_a_file_removes_its_partial_copies_and_fails_no_other_writer(tmp_path):
    (tmp_path / "a[1].npy.0123abcd.partial").touch()
    (tmp_path / "b.npy.0123abcd.partial").touch()
    with whole_file(tmp_path / "a[1].npy") as slow:
        slow.write(b"slow")
        write_whole(tmp_path / "a[1].npy", b"quick")
    assert contents(tmp_path) == {"a[1].npy": b"quick", "b.npy.0123abcd.partial": b""}
    with pytest.raises(FileNotFoundError), whole_file(tmp_path / "a[1].npy") as file:
        os.remove(file.name)  # by a user who tidies up: the old content must not pass for the new


@pytest.mark.parametrize(
    ("damage", "lost"),
    [
        (b"\0" * 90 + b"\n", []),
        (b"\0" * 90, []),
        (b'{"step": 3, "lo\n', []),
        (b'{"step": 3, "lo', [3]),
        (b'\xff\xfe\n\n3\n{"loss": 1}\n', []),
    ],
)
def test_damaged_lines_of_a_log_cost_no_other_line(damage, lost, tmp_path, capsys):
    lines = [b'{"step": %d}\n' % step for step in (1, 2, 3, 4)]
    (tmp_path / "metrics.jsonl").write_bytes(b"".join([*lines[:2], damage, *lines[2:], damage]))
    assert [entry["step"] for entry in read_log(tmp_path)] == [step for step in (1, 2, 3, 4) if step not in lost]
    assert "damaged lines" in capsys.readouterr().err


def test_a_crashed_run_is_reported_and_resumed_and_keeps_no_partial_file(finished, corpus, tmp_path):
    out = shutil.copytree(finished.out, tmp_path / "run")
    with (out / "metrics.jsonl").open("ab") as log:
        log.write(b'{"step": 7, "lo\n' + b"\0" * 200 + b"\n")
    for name in ("predictions.jsonl", "model/weights-00007.safetensors"):
        (out / f"{name}.0123abcd.partial").touch()
    assert "loss by step" in gb.report(out, tmp_path / "report.html").read_text()
    assert gb.pretrain(tiny.settings("gpt", corpus, out, steps=8)).resumed_from == 6
    assert [entry["step"] for entry in tiny.log(out)] == list(range(1, 9)) and not list(out.rglob("*.partial"))


def test_a_read_only_disk_gives_finished_results_and_refuses_more_work(finished, corpus, tmp_path):
    out = shutil.copytree(finished.out, tmp_path / "run")
    gb.prepare(tiny.settings("gpt", corpus, cache=tmp_path / "cache"))
    table = gb.sweep(lambda seed, out: seed / 2, seeds=2, out=tmp_path / "sweep")
    with read_only(tmp_path):
        assert gb.pretrain(tiny.settings("gpt", corpus, out, cache=tmp_path / "cache")).metrics == finished.metrics
        assert gb.sweep(lambda seed, out: seed / 2, seeds=2, out=tmp_path / "sweep").cells == table.cells
        for work, message in [
            (lambda: gb.pretrain(tiny.settings("gpt", corpus, out, steps=8)), "Read-only.*resume a copy"),
            (lambda: gb.pretrain(tiny.settings("gpt", corpus, tmp_path / "new")), "Read-only.*another folder"),
            (lambda: gb.prepare(tiny.settings("gpt", corpus, cache=tmp_path / "new")), "read-only.*--cache"),
            (lambda: gb.sweep(lambda seed, out: seed / 2, seeds=3, out=tmp_path / "sweep"), "read-only, and 1 cell"),
            (lambda: gb.report(out, out / "report.html"), "read-only"),
            (lambda: finished.model.export(tmp_path / "exported"), "read-only"),
        ]:
            with pytest.raises(gb.UsageError, match=message):
                work()
        with pytest.raises(OSError, match=r"/copy/model\.json is not written; choose another folder"):
            finished.model.save(tmp_path / "copy")


def test_offline_mode_is_named_as_the_cause(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(SystemExit, match="2"):
        main(["embed", "--model", "google-bert/bert-base-cased", "a"])
    message = capsys.readouterr().err
    assert "HF_HUB_OFFLINE=0" in message and str(tmp_path) in message and "spelling" not in message


def test_a_streamed_result_reaches_standard_output_and_a_closed_pipe_is_quiet(finished):
    script = """if True:
        import os, sys
        from gptbert.cli.main import main
        generate = ["generate", "--model", sys.argv[1], "--max-new-tokens", "2", "hello"]
        main(generate)
        reader, writer = os.pipe()
        os.dup2(writer, 1)
        os.close(reader)
        for command in (generate, ["--help"], ["embed", "--help"], ["embed", "--model", sys.argv[1], "a", "b"]):
            try:
                main(command)
            except SystemExit as stop:
                print(stop.code, file=sys.stderr)
    """
    done = subprocess.run([sys.executable, "-c", script, finished.out], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("hello") and done.stderr.split() == ["141"] * 4
