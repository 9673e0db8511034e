"""A model is scored on the columns that it was fine-tuned on, also where others have the usual names."""

import dataclasses
import json

import pytest
import tiny

import gptbert as gb
from gptbert.cli.main import main
from gptbert.data.io.source import Columns, Source
from gptbert.store.records import describe

ROWS = [{"text": f"title {i}", "body": f"body {i}", "label": str(i % 2), "coarse": str(i // 2)} for i in range(4)]


def write(path, *columns):
    path.write_text("\n".join(["\t".join(columns), *("\t".join(row[name] for name in columns) for row in ROWS)]))
    return path


def read(model, data, **given):
    records = gb.evaluate(gb.Evaluate(model=model, data=data, **given)).records
    return [(*record["texts"], record["gold"]) for record in records]


def cells(text, label):
    return [(row[text], row[label]) for row in ROWS]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    named = {"text": "body", "label": "coarse", "out": tmp_path_factory.mktemp("tuned")}
    return gb.finetune(gb.Finetune(model=tiny.random_model("bert", layers=1), train=ROWS, epochs=1, **named))


def test_the_columns_of_fine_tuning_are_the_default(tuned, tmp_path):
    file = write(tmp_path / "dev.tsv", *ROWS[0])
    assert read(tuned.model, ROWS) == read(tuned.out, file) == cells("body", "coarse")
    assert read(tuned.model, file, label="label") == cells("body", "label")
    assert read(tuned.model, file, text="text") == cells("text", "coarse")
    main(["predict", "--model", str(tuned.out), "--data", str(file), "--out", str(tmp_path / "found.jsonl")])
    assert json.loads((tmp_path / "found.jsonl").read_text().splitlines()[0])["texts"] == ["body 0"]
    assert read(tuned.model, cells("text", "label")) == cells("text", "label")


def test_without_them_no_other_columns_are_read_unless_they_are_named(tuned, tmp_path, capsys):
    file = write(tmp_path / "dev.tsv", "text", "label")
    with pytest.raises(gb.UsageError, match="--text"):
        read(tuned.model, file)
    with pytest.raises(SystemExit):
        main(["predict", "--model", str(tuned.out), "--data", str(file)])
    assert "--text" in (printed := capsys.readouterr()).err and not printed.out
    assert read(tuned.model, file, text="text", label="label") == cells("text", "label")
    (tmp_path / "lines.txt").write_text("one\ntwo\n")
    main(["predict", "--model", str(tuned.out), "--data", str(tmp_path / "lines.txt"), "--json"])
    assert len(json.loads(capsys.readouterr().out)["predictions"]) == 2


def test_a_bad_row_is_refused_and_not_read_from_other_columns(tuned):
    with pytest.raises(gb.UsageError, match=r"Item 4 .* 'body'"):
        read(tuned.model, [*ROWS, ROWS[0] | {"body": None}])


def test_a_columns_number_is_not_carried_to_another_file():
    source = Source.of("other.conll")
    assert source.defaulting_to(Columns(("2",), "3")) == source


def test_columns_are_no_part_of_a_runs_identity(tuned):
    assert "columns" not in describe(dataclasses.replace(tuned.model, params={}))
