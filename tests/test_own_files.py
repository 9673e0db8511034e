"""Users' own tables: quoting, flags in place of guesses, workbooks, column files, and labels that are none."""

import json

import openpyxl
import pandas
import pytest
from test_readers import tagged

import gptbert as gb
from gptbert.data.io.source import Source
from gptbert.data.tokens.corpus import Corpus
from gptbert.recipes.corpora import training_corpora
from gptbert.recipes.dev_sets import dev_sources, training_source


def read(data, **options):
    return [(*each.texts, each.label) for each in gb.Classify().read(Source.of(data, **options))]


def inputs(data, **options):
    return [each[:-1] for each in read(data, labelled=False, **options)]


def test_quoted_cells_with_tabs_and_line_breaks(tmp_path):
    frame = pandas.DataFrame({"sentence": ["Loud fan\n\tIt hums.", "Nice lamp\nverdict\tbright"], "label": [0, 1]})
    frame.to_csv(tmp_path / "train.tsv", sep="\t", index=False)
    assert read(tmp_path / "train.tsv") == [(frame.sentence[0], "0"), (frame.sentence[1], "1")]
    for rows in ([0], [1], [0, 1]):
        frame.iloc[rows, :1].to_csv(tmp_path / "test.tsv", sep="\t", index_label="index")
        assert inputs(tmp_path / "test.tsv") == [(frame.sentence[row],) for row in rows]


def test_where_two_readings_fit_the_message_names_the_flag(file, capsys):
    path = file("a.tsv", 'text_a\ttext_b\n"one\ttwo\nthree"\tfour\n')
    with pytest.raises(gb.UsageError, match=r"line 2, .*--quoting csv .* --quoting none"):
        inputs(path)
    assert inputs(path, quoting="csv") == [("one\ttwo\nthree", "four")]
    assert inputs(path, quoting="none") == [('"one', "two"), ('three"', "four")]
    assert read(file("b.tsv", 'text\tlabel\n"Wow"\t1\nmeh\t0\n')) == [('"Wow"', "1"), ("meh", "0")]
    assert read(file("c.tsv", 'text\tlabel\n"Oh, wow"\t1\nmeh\t0\n')) == [("Oh, wow", "1"), ("meh", "0")]
    (printed,) = capsys.readouterr().err.splitlines()
    assert "c.tsv" in printed and "--quoting none keeps them" in printed
    with pytest.raises(gb.UsageError, match="--quoting none"):
        read(path := file("d.csv", 'text,label\n"Wow" he said,1\n'))
    assert read(path, quoting="none") == [('"Wow" he said', "1")]


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", '"7","Tide","It is in, at last."\n"8","Fog","It lifts"\n', {"columns": ["label", "_", "text"]}),
        ("a.csv", "It is in, at last.;7\nIt lifts;8\n", {"columns": ["text", "label"]}),
        ("a.csv", 'Text,Label\n"It is in, at last.",7\nIt lifts,8\n', {"columns": ["text", "label"]}),
        ("a.txt", "7\tIt is in, at last.\n\n8\tIt lifts\n", {"columns": ["label", "text"]}),
        ("a.label", "7 It is in, at last.\n8  It lifts\n", {"columns": ["label", "text"], "separator": " "}),
        ("a.txt", "It is in, at last. ||| 7\nIt lifts ||| 8", {"columns": ["text", "label"], "separator": "|||"}),
        ("a.txt", "text^label\nIt is in, at last.^7\nIt lifts^8\n", {"separator": "^"}),
        ("a.csv", "text\tlabel\nIt is in, at last.\t7\nIt lifts\t8\n", {"separator": r"\t"}),
        ("a.csv", 'text,label\r"It is in, at last.",7\rIt lifts,8\r', {}),
        ("a.csv", 'text,label\r\r\n"It is in, at last.",7\r\r\nIt lifts,8\r\r\n', {}),
        ("a.csv", 'label,text\n7, "It is in, at last."\n8, It lifts\n', {}),
    ],
)
def test_columns_and_separator(name, content, options, file):
    assert read(file(name, content), **options) == [("It is in, at last.", "7"), ("It lifts", "8")]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", "7,It is in\n", {}, "--columns label text"),
        ("a.label", "7 It is in\n", {}, "--columns.*--separator"),
        ("a.label", "7 It is, in\n8 It lifts\n", {"columns": ["label", "text"]}, "give --separator"),
        ("a.csv", "7,Tide,It is in\n", {"columns": ["label", "text"]}, "3 cells and --columns names 2"),
        ("a.csv", "text,label\nIt is in,7\n", {"columns": ["label", "text"]}, "has a header"),
        ("a.csv", "7,It is in\n", {"columns": ["label,text"]}, "each name on its own"),
        ("a.csv", "7,It is in\n", {"columns": ["text", "Text"]}, "none twice"),
        ("a.csv", "7,It is in\n", {"separator": ""}, "separator is ''"),
        ("a.csv", "id,body\n1,fine\n2,text\n3,more\n", {"labelled": False}, "begins with the columns 'id', 'body'"),
        ("a.xlsx", "text,label\n", {}, "as a workbook"),
        ("a.xls", "", {}, r"save it as \.xlsx"),
    ],
)
def test_the_advice_names_what_to_change(name, content, options, message, file):
    with pytest.raises(gb.UsageError, match=message):
        read(file(name, content), **options)


@pytest.mark.parametrize("header", ["review,sentiment", "text,sentiment"])
def test_a_header_with_other_names_is_no_class(header, file):
    rows = "fine,positive\ndull,negative\n" * 10
    with pytest.raises(gb.UsageError, match="seems to be a header"):
        read(file("a.csv", f"{header}\n{rows}"), columns=["text", "label"])
    assert len(read(file("a.csv", rows), columns=["text", "label"])) == 20


def test_the_flags_reach_every_source_or_are_refused(file):
    table, lines = file("a.label", "7 It is in\n"), file("a.jsonl", '{"text": "It lifts", "label": 8}')
    flags = {"arch": "gpt-tiny", "columns": ("label", "text"), "separator": " "}
    settings = gb.Finetune(train=table, dev=[table, lines], **flags)
    sources = [training_source(settings), *dev_sources(settings).values()]
    assert [gb.Classify().read(each)[0].texts for each in sources] == [("It is in",), ("It is in",), ("It lifts",)]
    ((corpus, _),) = training_corpora(gb.Pretrain(data=table, **flags))
    assert [piece.text for piece in corpus.pieces()] == ["It is in"] and corpus.identity() != Corpus(
        (table,)
    ).identity()
    with pytest.raises(gb.UsageError, match="columns has no effect"):
        dev_sources(gb.Finetune(train=lines, **flags))
    with pytest.raises(gb.UsageError, match="sheet has no effect"):
        training_corpora(gb.Pretrain(arch="gpt-tiny", data=table, sheet="one"))


def test_a_corpus_keeps_the_text_that_stored_runs_had(file):
    path = file("a.csv", 'id,text\n1, indented\n2,"a\rb\r\nc"\n')
    file("notes.xlsx", "")
    assert [piece.text for piece in Corpus((path.parent,)).pieces()] == ["indented", "a\nb\nc"]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        sheet["F40"].number_format = "0.0"  # formatting far below the table
    book.save(path)
    return path


def test_workbooks(tmp_path):
    table = [["Survey"], [], [None, "Text", "Label"], [None, "fine", 1.0], [], [None, 1984, 0, "a note"]]
    path = workbook(tmp_path / "a.xlsx", Notes=[["Read me"]], Train=table)
    assert read(path) == read(tmp_path) == [("fine", "1"), ("1984", "0")]
    assert inputs(path) == [("fine",), ("",), ("1984",)]
    path = workbook(tmp_path / "b.xlsx", Train=table, Dev=[["text", "label"], ["dull", None]], Bare=[[2, "odd"]])
    assert read(path, sheet="bare", columns=["label", "text"]) == [("odd", "2")]
    for sheet, message in {None: "Train, Dev; choose one with --sheet", "Dev": "Dev, row 2, has no label"}.items():
        with pytest.raises(gb.UsageError, match=message):
            read(path, sheet=sheet)


def test_empty_rows_and_cells_mean_the_same_in_every_container(file):
    rows = [{"text": "a", "label": "x"}, {"text": None, "label": None}, {"text": 12, "label": "y"}]
    for data in (
        pandas.DataFrame(rows),
        file("a.jsonl", "\n".join(map(json.dumps, rows))),
        file("a.csv", "text,label\na,x\n,\n12,y\n\n"),
    ):
        assert read(data) == [("a", "x"), ("12", "y")] and inputs(data) == [("a",), ("",), ("12",)]


def test_word_rows_may_name_a_sentence_once_or_end_it_with_an_empty_row(file):
    wanted = [(["In", "1990"], ("O", "B-DATE")), (["Go"], ("O",))]
    named = {"Sentence #": ["s1", None, "s2"], "Word": ["In", 1990, "Go"], "Tag": ["O", "B-DATE", "O"]}
    spaced = {"token": ["In", "1990", None, "Go"], "ner": ["O", "B-DATE", None, "O"]}
    both = {"Sentence ID": [1, None, 1, 2], "token": ["In", None, "1990", "Go"], "ner": ["O", None, "B-DATE", "O"]}
    for frame in map(pandas.DataFrame, (named, both, spaced)):
        for data in (frame, file("a.csv", frame.to_csv(index=False))):
            assert [each[:2] for each in tagged(data)] == wanted
            assert [each[0] for each in tagged(data, labelled=False)] == [words for words, _ in wanted]
    assert tagged(file("a.txt", "O;In\nB-DATE;1990\n\nO;Go"), columns=["tag", "word"], separator=";") == tagged(data)


@pytest.mark.parametrize(
    "comment",
    [
        "# id=4",
        "# text = In #",
        "# 4",
        "#begin",
        "# source: the web, 2020",
        "# id\tx=y",
        "## s-1\t<Al:PER> #",
        "## id\t7",
    ],
)
@pytest.mark.parametrize("gap", [" ", "\t", " _ _ "])
def test_comments_are_not_words_and_hash_signs_are(comment, gap, file):
    sentences = [(["Al", "#"], ("B-PER", "O")), (["#", "1"], ("O", "O")), (["#oslo"], ("B-LOC",))]
    blocks = ["\n".join([comment, *map(gap.join, zip(*each, strict=True))]) for each in sentences]
    assert [each[:2] for each in tagged(file("a.conll", "\n\n".join(blocks)))] == sentences


@pytest.mark.parametrize("line", [" \tO", "\tO", "  O"])
def test_a_space_may_be_a_word(line, file):
    found = tagged(file("a.conll", f"他\tO\n{line}\n京\tB-LOC\n \t\n走\tO\n"))
    assert [each[:2] for each in found] == [(["他", " ", "京"], ("O", "O", "B-LOC")), (["走"], ("O",))]


def test_a_lone_carriage_return_does_not_shift_aligned_files(file):
    english, german = file("a.en", "one\rmore\r\ntwo\r\nthree\r\n"), file("a.de", "eins\nzwei\ndrei\rmehr\n")
    found = [(*each.texts, *each.label) for each in gb.Translate().read(Source.of([english, german]))]
    assert found == [("one more", "eins"), ("two", "zwei"), ("three", "drei mehr")]
    assert inputs(english) == [("one\rmore",), ("two",), ("three",)]
    assert inputs(file("old.txt", "one\rtwo\r")) == [("one",), ("two",)]


def classes(*labels, **fields):
    task = gb.Classify(**fields)
    return task.fitted(task.read(Source.of([("a", label) for label in labels])), gb.preset("bert-tiny")).labels


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        *(((0, 1, label), "usually means none") for label in ("N/A", "NA", "None", "?", "<NA>")),
        *((("good", "bad", label), "usually means none") for label in ("n/a", "NA")),
        (("good", "bad", "good."), "spell them alike"),
        *(
            (("joy", "awe", label), "multi-label")
            for label in ("['joy', 'awe']", "['awe']", "joy; awe", ["joy"], "[0 1]")
        ),
    ],
)
def test_what_is_no_label_is_refused_by_its_row(labels, message):
    with pytest.raises(gb.UsageError, match=f"Item 2 .*{message}"):
        classes(*labels)


def test_classes_that_only_look_like_none():
    assert classes("Mild", "None", "Severe") == ("Mild", "None", "Severe")
    assert classes("EU", "NA", "APAC") == ("APAC", "EU", "NA")
    assert classes("0", "N/A", labels=("0", "N/A")) == ("0", "N/A")
    assert classes("arts, crafts", "[other]") == ("[other]", "arts, crafts")


@pytest.mark.parametrize(
    ("header", "last"),
    [("a,b", "TOTAL,,6.5"), ("a,b", "Average:,,2"), ("a,b", "Yhteensä,,6.5"), ("a", "Sum,6.5"), ("a", ",2.17")],
)
def test_a_row_of_totals_is_refused(header, last, file):
    rows = [header + ",score", *(f"{'x,' * len(header.split(','))}{score}" for score in (1.5, 2, 3))]
    with pytest.raises(gb.UsageError, match="line 5, looks like a row of totals"):
        gb.Regress().read(Source.of(file("a.csv", "\n".join([*rows, last])), header.split(",")))
    assert len(gb.Regress().read(Source.of([("fine", 1.5), ("good", 2), ("average", 1)]))) == 3


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (("3.375", "4,100.25"), "Item 1 .* thousands separator; write it as 4100.25"),
        (("3,5", "4.100,25"), "Item 1 .* write it as 4100,25"),
        (("3.375", "4,100,000"), "Item 1 .* write it as 4100000"),
        (("3.375", "4,100"), "Item 1 .* write 4100 or 4.100"),
        (("3.375", "4,5"), "Item 0 .* write 3375 or 3,375"),
    ],
)
def test_advice_on_thousands_keeps_the_value(labels, message):
    with pytest.raises(gb.UsageError, match=message):
        gb.Regress().read(Source.of([("a", label) for label in labels]))
