"""Each kind of bad input gets one message with its cause and a remedy, and changes no file."""

import gzip
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from test_stored import STORED

import gptbert as gb
from gptbert.cli.main import main
from gptbert.data.io.files import RECORD_LIMIT
from gptbert.data.io.source import Source
from gptbert.store.files import JSON_DEPTH, parse_json

FRESH = "--arch gpt-tiny --tokenizer bytes --out new"
RESUME = (
    "pretrain --arch bert-tiny --layers 1 --width 8 --heads 2 --mlp-width 8 --context 16 --vocab-size 100 --data text "
    "--masking word --steps 4 --batch-size 4 --seq-len 16 --dropout 0.1 --lr 0.05 --holdout 0.2 --out run"
)
PREDICT = "predict --model models/classify dog"
MODEL, WORDS = "models/classify/model.json", "models/classify/vocabulary.json"


@pytest.fixture(autouse=True)
def among_stored_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "1", tmp_path / "work"))
    monkeypatch.setenv("GPTBERT_CACHE", str(tmp_path / "cache"))


def write(name, content):
    return lambda: Path(name).write_bytes(content)


def edit(name, old, new):
    return lambda: Path(name).write_text(Path(name).read_text().replace(old, new))


def truncate(pattern):
    return lambda: [os.truncate(path, path.stat().st_size // 2) for path in Path().glob(pattern) if path.is_file()]


def truncate_cache():
    main(RESUME.replace("pretrain", "prepare").split())
    truncate("../cache/tokens/*/*.tokens")()


def contents():
    return {path: path.read_bytes() for path in Path().rglob("[!.]*") if path.is_file()}


CASES = {
    "missing": (None, f"pretrain {FRESH} --data gone.txt", "gone.txt does not exist; give"),
    "empty text": (write("a.txt", b""), f"pretrain {FRESH} --data a.txt", "holds no text; give"),
    "empty table": (write("a.csv", b"\n"), f"finetune {FRESH} --train a.csv", "is empty; give"),
    "binary": (write("a.txt", bytes(range(128)) * 9), f"pretrain {FRESH} --data a.txt", "binary or UTF-16; give"),
    "encoding": (write("a.csv", "text,label\n好,1".encode("gbk")), f"finetune {FRESH} --train a.csv", "--encoding"),
    "small corpus": (write("a.txt", b"a dog"), f"pretrain {FRESH} --data a.txt", "too small.*give more text"),
    "new label": (
        write("a.csv", b"text,label\na,cat\n"),
        "evaluate --model models/classify --data a.csv",
        "line 2, has the label 'cat', which is not among dog, fox; fix",
    ),
    "long text": (None, f"embed --model models/classify {'x' * 99}", "longer than the context of 32; shorten"),
    "no head": (None, "predict --model models/classify --task tag dog", "no head for tag; fine-tune"),
    "mesh": (None, f"{RESUME} --mesh data=3", "3 places but JAX sees 1"),
    "misspelt": (None, f"{RESUME} --learning-rat 1", "not understood.*--help"),
    "checkpoint": (truncate("run/checkpoints/2/params/**/d/*"), RESUME, "is damaged.*Restore it"),
    "cache": (truncate_cache, RESUME, "cache is damaged.*Or delete"),
    "weights": (truncate("models/classify/*.safetensors"), PREDICT, "Cannot read the weights.*restore"),
    "foreign folder": (None, f"{RESUME} --out text", "holds other files.*new folder"),
    "newer run": (edit("run/run.json", '"version": 1', '"version": 99'), RESUME, "format 99.*upgrade"),
    "newer model": (edit(MODEL, '"version": 1', '"version": 99'), PREDICT, "format 99.*upgrade"),
    "no version": (edit(MODEL, '"version": 1,', ""), PREDICT, "no version; restore"),
    "unknown field": (edit(MODEL, '"heads"', '"hats"'), PREDICT, "model.json is damaged.*hats.*restore"),
    "endless model": (edit(MODEL, '"layers": 1', '"layers": 1000000000'), PREDICT, "layers.*at most"),
    "code": (edit(MODEL, '"block": null', '"block": {"code": "os.system"}'), PREDICT, "block os.system; pass it"),
    "outside file": (
        edit(WORDS, '"tokenizer.json"', '"../tag/tokenizer.json"'),
        PREDICT,
        "not its vocabulary; restore",
    ),
    "deep model": (write(MODEL, b"[" * 10**5), PREDICT, "nested more than 100 deep.*restore"),
}


@pytest.mark.parametrize("name", CASES)
def test_one_message_and_no_harm(name, capsys):
    spoil, line, message = CASES[name]
    spoil and spoil()
    before, _ = contents(), capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        main(line.split())
    out, err = capsys.readouterr()
    assert stop.value.code == 2 and out == "" and err.count("gptbert: ") == 1 and "Traceback" not in err
    assert re.search(message, err.splitlines()[-1]) and before.items() <= contents().items()
    assert all(path.name == "checked.json" for path in contents().keys() - before.keys())


def test_json_may_be_nested_up_to_the_limit():
    text = "[" * JSON_DEPTH + "]" * JSON_DEPTH
    assert json.dumps(parse_json(text)) == text
    with pytest.raises(ValueError, match="nested"):
        parse_json(f'{{"a": {text}}}')


def command(line, prelude="", **environment):
    script = f"import resource; from gptbert.cli.main import main\n{prelude}\nmain()"
    words = [sys.executable, "-c", script, *line.split()]
    done = subprocess.run(words, env=os.environ | environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2 and done.stderr.count("gptbert: ") == 1 and "Traceback" not in done.stderr, done.stderr
    return done.stderr


def test_no_network(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HOME": str(tmp_path / "hub")}
        assert "check the network and the spelling" in command("generate --model openai-community/gpt2 a", **hub)


@pytest.mark.parametrize(
    ("byte", "mebibytes", "message"),
    [(b"a", 4096, f"over {RECORD_LIMIT:,} characters"), (b"[", 64, "nested more than")],
)
def test_input_past_a_limit_is_refused_within_a_cap_on_memory_and_time(byte, mebibytes, message):
    Path("a.jsonl.gz").write_bytes(gzip.compress(byte * 2**20) * mebibytes)
    caps = "resource.setrlimit(resource.RLIMIT_DATA, (2**31,) * 2); resource.setrlimit(resource.RLIMIT_CPU, (40, 40))"
    assert message in command("tokenizer --data a.jsonl.gz --out words", caps)


def test_unknown_columns_are_listed_past_a_title_that_holds_another_separator(tmp_path):
    (path := tmp_path / "sheet.csv").write_text("Films, 2026;;\nID;Opinion;Mood\n1;fine;up\n2;dull;down\n")
    with pytest.raises(gb.UsageError, match="'ID', 'Opinion', 'Mood'"):
        gb.Classify().read(Source.of(path))
