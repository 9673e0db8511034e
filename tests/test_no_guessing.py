"""Inputs that could be read in two ways are read rightly, or refused with the flag that decides."""

import tracemalloc
import zipfile

import pandas
import pytest
from test_own_files import classes, inputs, read, workbook
from test_readers import tagged

import gptbert as gb
from gptbert.data.io import workbooks
from gptbert.data.io.source import Source
from gptbert.recipes.dev_sets import dev_sources


@pytest.mark.parametrize(("ending", "gap"), [("csv", ","), ("csv", ";"), ("tsv", "\t")])
@pytest.mark.parametrize("labels", [("0", "1"), ("up", "down"), ("a", "b", "c"), ("0.5", "12", "3.25", "7", "1")])
@pytest.mark.parametrize("order", [1, -1])
def test_rows_that_stray_quotation_marks_would_fuse_are_refused(ending, gap, labels, order, file):
    rows = [(f'row {n}"' if n % 2 else f'"row {n}', labels[n % len(labels)]) for n in range(20)]
    path = file(f"a.{ending}", "".join(gap.join(row[::order]) + "\n" for row in [("text", "label"), *rows]))
    with pytest.raises(gb.UsageError, match=r"line 2, .*--quoting csv .*--quoting none"):
        read(path)
    assert read(path, quoting="none") == rows and len(read(path, quoting="csv")) == 10


def test_one_pair_of_stray_marks_is_found_far_into_a_file_that_quotes_other_cells(file):
    rows = [f'"well, {n}",{("up", "down")[n % 2]}\n' for n in range(1500)]
    with pytest.raises(gb.UsageError, match="line 1502, opens a quotation"):
        read(file("a.csv", "".join(["text,label\n", *rows, '"Great,up\n', 'he is 6",down\n'])))


@pytest.mark.parametrize(("ending", "gap"), [("csv", ","), ("tsv", "\t")])
@pytest.mark.parametrize("labels", [(0, 1), ("up", "down")])
@pytest.mark.parametrize("text", ["Hello{} dear all\nbye", "It cost 1{}250\nin all", "Dear Al{}\nbye", "one\ntwo"])
def test_a_valid_file_with_line_breaks_in_its_cells_is_read_without_a_remark(
    ending, gap, labels, text, tmp_path, capsys
):
    frame = pandas.DataFrame([(f"{text.format(gap)} {n}", str(labels[n % 2])) for n in range(8)])
    frame.to_csv(path := tmp_path / f"a.{ending}", sep=gap, header=["text", "label"], index=False)
    assert read(path) == list(frame.itertuples(index=False, name=None)) and not capsys.readouterr().err


def test_listed_classes_that_differ_in_case_are_kept_apart():
    units = ("mW", "MW", "kW")
    examples = gb.Classify().read(Source.of([("a", label) for label in ("MW", "mW", "KW")]))
    task = gb.Classify(labels=units).fitted(examples, gb.preset("bert-tiny"))
    assert task.score([{"label": label} for label in ("MW", "MW", "kW")], examples).metrics["accuracy"] == 2 / 3
    assert gb.MultiLabel(labels=units).target(gb.Example(("a",), ("MW",))).tolist() == [0, 1, 0]
    rows = [("a", "mW")] * 30 + [("b", "MW"), ("c", "kW")]
    seen = gb.inspect(gb.Finetune(arch="bert-tiny", tokenizer="bytes", train=rows, task=task, sample=3))
    assert {each["label"] for each in seen} == set(units)
    with pytest.raises(gb.UsageError, match="'mw', which is not among"):
        classes("mW", "mw", labels=units)


def test_case_is_merged_aloud_where_it_may_be_a_slip_and_is_otherwise_refused(capsys):
    assert classes("Yes", "yes", "NO", "no", "no") == ("no", "yes")
    assert "one class: NO (1) and no (2); Yes (1) and yes (1)." in capsys.readouterr().err
    assert classes(*"A" * 10, "a", "B") == ("a", "B")
    with pytest.raises(gb.UsageError, match=r"Item 1 .*'MW' beside 'mW'.*--labels"):
        classes("mW", "MW", "kW")
    assert classes("mW", "MW", "kW", labels=("mW", "kW")) == ("mW", "kW")


def test_fasttexts_format(file):
    path = file("a.train", "__label__tea __label__milk which goes first\n\nis it  hot __label__tea\nno label\n")
    found = [(*each.texts, each.label) for each in gb.MultiLabel().read(Source.of(path))]
    assert found == [("which goes first", ("tea", "milk")), ("is it  hot", ("tea",)), ("no label", ())]
    assert inputs(path) == [("which goes first",), ("",), ("is it  hot",), ("no label",)]
    first = gb.MultiLabel().read(Source.of(path, columns=["label", "text"], separator=" "))[0]
    assert first.texts == ("which goes first",)
    assert gb.MultiLabel(labels=("milk", "sugar", "tea")).target(first).tolist() == [1, 0, 1]
    with pytest.raises(gb.UsageError, match=r"line 1, .*--task multi-label"):
        gb.Classify().fitted(gb.Classify().read(Source.of(path, limit=2)), gb.preset("bert-tiny"))
    assert read(file("b.txt", "__label__2\tfine, thanks\n__label__1 dull\n")) == [("fine, thanks", "2"), ("dull", "1")]
    assert read(file("c.txt", "label\ttext\n__label__2\tfine\n")) == [("fine", "__label__2")]


@pytest.mark.parametrize("names", [("val_text.txt", "val_labels.txt"), ("reviews.txt", "labels.txt")])
@pytest.mark.parametrize("header", [("", ""), ("text\n", "label\n")])
def test_texts_and_labels_in_two_files(names, header, file):
    texts, labels = file(names[0], f'{header[0]}"so, so\n\nfine\n\n'), file(names[1], f"{header[1]}1\r\n0\r\n2")
    for data in ([texts, labels], [labels, texts], texts.parent, f"{texts.parent}/*.txt"):
        assert read(data) == [('"so, so', "1"), ("", "0"), ("fine", "2")]
    (dev,) = dev_sources(gb.Finetune(arch="bert-tiny", train=texts, dev=[str(texts), str(labels)])).values()
    assert len(gb.Classify().read(dev)) == 3
    for content in ("1\n0\n", "1\n0\n2\n1\n"):
        with pytest.raises(gb.UsageError, match="must be aligned line by line"):
            read([texts, file(names[1], header[1] + content)], limit=1)


def test_aligned_files_hold_tags_too_and_tables_are_not_paired(file):
    words, tags = file("a.words.txt", "Al ran\nGo\n"), file("a.tags.txt", "B-PER O\nO\n")
    assert [each[:2] for each in tagged([words, tags])] == [(["Al", "ran"], ("B-PER", "O")), (["Go"], ("O",))]
    tables = [file("b.txt", "text,label\none,1\n"), file("b_labels.txt", "text,label\ntwo,0\n")]
    assert read(tables) == [("one", "1"), ("two", "0")]


def test_a_comment_with_as_many_cells_as_a_word_is_no_word(file):
    top = "## columns : CHAR\tTAG\n"
    sentences = "".join(f"## line-{n}\t<Bo:PS> {n}\nB\tB-PS\no\tI-PS\n \tO\n#\tO\n\n" for n in range(3))
    path = file("a.tsv", top + sentences)
    assert [each[:2] for each in tagged(path)] == [(["B", "o", " ", "#"], ("B-PS", "I-PS", "O", "O"))] * 3
    assert [each[0] for each in tagged(path, labelled=False)] == [["B", "o", " ", "#"]] * 3


@pytest.mark.parametrize("minus", "\u2212\u2013\uff0d")
def test_a_typographic_minus_is_a_minus(minus):
    examples = gb.Regress().read(Source.of([("a", f"{minus}{size}") for size in ("2.0", "0,5", f"25e{minus}2")]))
    assert [gb.Regress().target(each) for each in examples] == [-2, -0.5, -0.25]
    assert classes(f"{minus}1", "-1", "1") == ("-1", "1")


@pytest.mark.parametrize("cells", [1, 100])
def test_a_workbooks_row_past_the_limit_is_refused_before_it_is_held(cells, tmp_path, monkeypatch):
    monkeypatch.setattr(workbooks, "RECORD_LIMIT", 100_000)
    rows = [["text", "label"], ["LONG"] * cells, *([f"text {n}", 1] for n in range(2000))]
    with zipfile.ZipFile(workbook(tmp_path / "a.xlsx", Train=rows)) as small:
        assert max(part.file_size for part in small.infolist()) > 100_000
        with zipfile.ZipFile(tmp_path / "b.xlsx", "w", zipfile.ZIP_DEFLATED) as large:
            for name in small.namelist():
                large.writestr(name, small.read(name).replace(b"LONG", b"a" * (8_000_000 // cells)))
    assert len(inputs(tmp_path / "a.xlsx")) == 2001
    tracemalloc.start()
    try:
        with pytest.raises(gb.UsageError, match="a row of over 100,000 characters"):
            inputs(tmp_path / "b.xlsx")
        assert tracemalloc.get_traced_memory()[1] < 3_000_000
    finally:
        tracemalloc.stop()
