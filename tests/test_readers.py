"""Labelled files as data sets and users write them."""

import csv
import dataclasses
import json

import pyarrow
import pyarrow.parquet
import pytest

import gptbert as gb
from gptbert.data.datasets.examples import read_examples
from gptbert.data.io.source import Source

ROWS = [('He said "go', "1"), ("a, b; c", "0"), ('"Quoted" start', "1"), ('ends so"', "0")]


def read(path, text=(), label=None):
    return [(*example.texts, example.label) for example in read_examples(Source.of(path, text, label=label))]


@pytest.mark.parametrize("separator", "\t,;")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_tables_as_spreadsheets_save_them(separator, quoting, tmp_path):
    with (tmp_path / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = [["My export", "", ""], [], [" Sentence", "LABEL ", ""], *([*row, ""] for row in ROWS), ["", "", ""]]
        csv.writer(file, delimiter=separator, quoting=quoting).writerows([*rows, ["two\nlines", "1", ""]])
    assert read(tmp_path / "a.csv") == [*ROWS, ("two\nlines", "1")]


def test_in_a_plain_tsv_quotation_marks_are_text(tmp_path):
    (tmp_path / "a.tsv").write_text("sentence\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS))
    assert read(tmp_path / "a.tsv") == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("sentence\tlabel\n", "no examples"),
        ("sentence\tlabel\na\t1\n\nb\n", "line 4, has 1 cell"),
        ("sentence\tlabel\na\tb\t1\n", "line 2, has 3 cell"),
        ("sentence\tlabel\na\t\n", "line 2, has no label"),
        ('sentence,label\n"a,1\nb,0\n', "line 2, has a stray quotation mark"),
        ("index\tsentence\n0\ta\n", "index, sentence; say which to use with --label"),
        ("text\tsentence\tlabel\na\tb\t1\n", "--text"),
        ("a good film\t1\n", "put a line of column names"),
        ("text\ttext\tlabel\na\tb\t1\n", "two columns of one name"),
    ],
)
def test_a_bad_table_is_reported_by_line(content, message, tmp_path):
    (tmp_path / "a.tsv").write_text(content)
    with pytest.raises(gb.UsageError, match=message):
        read(tmp_path / "a.tsv")


def test_named_columns(tmp_path):
    (tmp_path / "a.tsv").write_text("Stars\ttitle\tbody\n5\tx\ty\n")
    assert read(tmp_path / "a.tsv", ("body", "title"), "stars") == [("y", "x", "5")]


def written(path, content):
    path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
    return path


def test_every_container_gives_the_same_examples(tmp_path):
    class Indexable:
        def __len__(self):
            return len(records)

        def __getitem__(self, index):
            return records[index]

    records = [{"text": text, "label": label} for text, label in ROWS]
    table = pyarrow.table({"text": [text for text, _ in ROWS], "label": [1 - int(label) for _, label in ROWS]})
    names = {"info": {"features": {"label": {"names": ["1", "0"], "_type": "ClassLabel"}}}}
    pyarrow.parquet.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps(names)}), tmp_path / "a.parquet"
    )
    files = {
        "list.json": records,
        "line.json": json.dumps(records),
        "data.json": {"data": records},
        "a.jsonl": "\n".join(map(json.dumps, records)),
    }
    for data in [
        ROWS,
        records,
        Indexable(),
        tmp_path / "a.parquet",
        *(written(tmp_path / name, each) for name, each in files.items()),
    ]:
        assert read(data) == ROWS
    assert read([("a", "b", 1)]) == [("a", "b", 1)]


def test_unlabelled_files(tmp_path):
    def texts(name, content):
        return [each.texts for each in read_examples(Source.of(written(tmp_path / name, content), labelled=False))]

    assert texts("a.txt", "one, two\n\nthe text\n") == [("one, two",), ("",), ("the text",)]
    assert texts("c.txt", "a\tb\n") == texts("d.tsv", "index\tsentence1\tsentence2\n0\ta\tb\n") == [("a", "b")]


def test_decimal_commas_are_read_unless_they_could_be_thousands():
    def values(*labels):
        return [
            float(gb.Regress().target(each))
            for each in gb.Regress().read(Source.of([("a", label) for label in labels]))
        ]

    assert values("1,250", "2,5", "3") == [1.25, 2.5, 3]
    for labels in [("1,250", "3"), ("1.250", "2,5"), ("high",), ("inf",)]:
        with pytest.raises(gb.UsageError, match="Item 0 of the list has "):
            values(*labels)


STORY = "InputStoryid,InputSentence1,InputSentence2,InputSentence3,InputSentence4,RandomFifthSentenceQuiz1,RandomFifthSentenceQuiz2,AnswerRightEnding"  # noqa: E501
RACE = {
    "article": "A",
    "questions": ["_ is", "Why"],
    "options": [list("pqrs"), list("tuvw")],
    "answers": ["D", "A"],
    "id": "1",
}


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", f'{STORY}\nx,A.,"B, b.",C.,D.,Yes.,No.,2\n', [("A. B, b. C. D.", "", "Yes.", "No.", 1)]),
        ("a.csv", ",sent1,sent2,ending0,ending1,label\n0,A.,He,ran,sat,0\n", [("A.", "", "He ran", "He sat", 0)]),
        ("1.txt", json.dumps(RACE), [("A", "_ is", *"pqrs", 3), ("A", "Why", *"tuvw", 0)]),
        ("a.tsv", "question\tchoice1\tchoice2\tchoice3\tanswer\nQ\tcat\tdog\t\tDog\n", [("", "Q", "cat", "dog", 1)]),
        ("a.json", [{"question": "Q", "choices": {"text": ["x", "y"]}, "answerKey": "B"}], [("", "Q", "x", "y", 1)]),
        (
            "a.json",
            [
                {
                    "question": {"stem": "Q", "choices": [{"text": "x", "label": "1"}, {"text": "y", "label": "2"}]},
                    "answerKey": "1",
                }
            ],
            [("", "Q", "x", "y", 0)],
        ),
    ],
)
def test_choice_layouts(name, content, expected, tmp_path):
    written(tmp_path / name, content)
    assert [(*each.texts, each.label) for each in gb.Choice().read(Source.of(tmp_path))] == expected


@pytest.mark.parametrize(
    ("choices", "labels", "expected"),
    [
        ("xyz", [1, 2, 3], [0, 1, 2]),
        ("xyz", [0, "2.0"], [0, 2]),
        ("xyz", ["b", "C."], [1, 2]),
        ("2345", ["2", "3"], [0, 1]),
        ("12345", [1, 2, 3, 4], [0, 1, 2, 3]),
        ("BA", ["A", "B"], [1, 0]),
        ("差好", ["好"], [1]),
        ("xyz", [1, 2], "number from 0 or its number from 1"),
        ("210", [0, 2], "text or its number from 0"),
        ("xyz", [0, 1, 2, 3], "Item 3 of the list has '3'"),
    ],
)
def test_what_a_choices_label_means_is_decided_for_the_whole_file(choices, labels, expected):
    source = Source.of([{"question": "Q", "choices": list(choices), "label": label} for label in labels], limit=1)
    if isinstance(expected, str):
        with pytest.raises(gb.UsageError, match=expected):
            gb.Choice().read(source)
    else:
        assert [each.label for each in gb.Choice().read(dataclasses.replace(source, limit=None))] == expected
        assert [each.label for each in gb.Choice().read(source)] == expected[:1]


def tagged(path, **options):
    found = gb.Tag().read(Source.of(path, **options))
    return [([each.texts[0][a:b] for a, b in each.words], each.label, each.document) for each in found]


def test_conll_2003_and_conll_u(tmp_path):
    start = "-DOCSTART- -X- O O\n\n"
    path = written(tmp_path / "eng.testa", f"{start}Al NNP I-NP I-PER\n# SYM O O\n\n\nGo VB I-VP O\n\n{start}. . O O")
    assert tagged(path) == [(["Al", "#"], ("I-PER", "O"), 1), (["Go"], ("O",), 1), (["."], ("O",), 2)]
    assert tagged(path, label="2")[0][1] == ("NNP", "SYM")
    rows = [
        "# newdoc",
        "# text = du x",
        "1-2\tdu" + "\t_" * 8,
        "1\tde\tde\tADP\tP" + "\t_" * 5,
        "2\tle x\tle\tDET\tD" + "\t_" * 5,
    ]
    path = written(tmp_path / "a.conllu", "\n".join(rows))
    assert tagged(path)[0][:2] == (["de", "le x"], ("ADP", "DET")) and tagged(path, label="XPOS")[0][1] == ("P", "D")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'My tags,\nWord,Tag\nAl,B-PER\n",",O\n"""",O\n,\nGo,O\n'),
        ("a.csv", 'Sentence #;word;tag;pos\ns1;Al;B-PER;N\n;,;O;P\n;";O;P\ns2;Go;O;V\n'),
        ("a.tsv", '# one\n1\tAl\tB-PER\n2\t,\tO\n3\t"\tO\n\n1\tGo\tO\n'),
        ("a.tsv", 'tokens\ttags\nAl , "\tB-PER O O\nGo\tO\n'),
        ("a.json", [{"text": 'Al , "', "labels": ["B-PER", "O", "O"]}, {"text": ["Go"], "labels": ["O"]}]),
    ],
)
def test_tagged_words_as_people_keep_them(name, content, tmp_path):
    wanted = [(["Al", ",", '"'], ("B-PER", "O", "O")), (["Go"], ("O",))]
    assert (
        [each[:2] for each in tagged(written(tmp_path / name, content))]
        == [each[:2] for each in tagged(wanted)]
        == wanted
    )


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "the text has a label", ["the text has a label"]),
        ("a.txt", "Al lives in Paris.", ["Al lives in Paris."]),
        ("a.txt", "the word is out\n\nAl saw the text\n", ["the word is out", "", "Al saw the text"]),
        ("a.txt", "我爱北京天安门\n\n你好\n", ["我爱北京天安门", "", "你好"]),
        ("a.txt", "Al B-PER\nran O\n\nGo O\n", ["Al ran", "Go"]),
        ("a.txt", "Text\nword\nAl\n", ["Text", "word", "Al"]),
        ("a.txt", "Al\n\nBo\n", ["Al", "", "Bo"]),
        ("a.conll", "Al\nran\n\nGo\n", ["Al ran", "Go"]),
        ("a.csv", "id,sentence\n1,Al ran\n2,Go\n", ["Al ran", "Go"]),
    ],
)
def test_text_to_tag_is_told_from_columns(name, content, expected, tmp_path):
    source = Source.of(written(tmp_path / name, content), labelled=False)
    assert [each.texts[0] for each in gb.Tag().read(source)] == expected


@pytest.mark.parametrize("content", ["a O\nb\n", "a O\nb c O\n", "\nb\n"])
def test_a_bad_tagged_line_is_reported(content, tmp_path):
    with pytest.raises(gb.UsageError, match=r"a\.conll, line 2,"):
        tagged(written(tmp_path / "a.conll", content))


def test_answers_off_their_offsets_are_moved_or_counted(capsys):
    answers = [{"text": "b", "answer_start": 5}, {"text": "z", "answer_start": 0}, {"text": " a", "answer_start": 3}]
    rows = [{"question": "Q", "context": "a b a b", "answers": answers}, ("Q", "a b", "b")]
    rows.append({"question": "Q", "context": "a b", "answers": {"text": [], "answer_start": []}})
    assert [each.label for each in gb.Span().read(Source.of(rows))] == [
        (("b", 6), ("z", None), ("a", 4)),
        (("b", 2),),
        (),
    ]
    printed = capsys.readouterr().err
    assert "1 answer(s) are not at their offset" in printed and "1 answer(s) are not in their passage" in printed


def test_an_answer_with_no_offset_is_a_whole_word_and_a_blank_one_is_a_mistake():
    assert gb.Span().read(Source.of([("Q", "In 2015 he had 5", "5")]))[0].label == (("5", 15),)
    assert gb.Span(unanswerable=True).read(Source.of([("Q", "a", "")]))[0].label == ()
    for answer, message in {"": "if a blank means none", "['a']": "list written out as text"}.items():
        with pytest.raises(gb.UsageError, match=message):
            gb.Span().read(Source.of([("Q", "a", answer)]))


def test_a_second_text_is_never_dropped():
    with pytest.raises(gb.UsageError, match="Item 1 of the list has 2 text"):
        read([{"text_a": "a", "label": 0}, {"text_a": "a", "text_b": "b", "label": 1}])


@pytest.mark.parametrize(
    ("task", "counts"),
    [
        (gb.Classify(), {"sst2/train.tsv": 67_349, "sst2/dev.tsv": 872, "mrpc/train.tsv": 3668, "mrpc/dev.tsv": 408}),
        (gb.Classify(), {"rte/train.tsv": 2490, "rte/dev.tsv": 277, "qnli": 5463, "afqmc": 4316}),
        (gb.Classify(), {"cola/in_domain_train.tsv": 8551, "cola/*_dev.tsv": 1043, "chnsenticorp": 12_000}),
        (gb.Regress(), {"stsb/train.tsv": 5749, "stsb/dev.tsv": 1500, "stsb/original": 1379}),
        (gb.Choice(), {"piqa": 1838, "wsc": 273}),
        (gb.Tag(), {"wnut17/wnut17train.conll": 3394, "wnut17/*dev*": 1009, "wnut17/*test*": 1287}),
        (gb.Tag(), {"peoples_daily_ner/example.dev": 2318, "peoples_daily_ner/example.test": 4636}),
        (
            gb.Span(),
            {"squad_v1/dev-v1.1.json": 10_570, "squad_v1/train*": 3807, "squad_v2": 6078, "xquad/*.json": 2380},
        ),
        (gb.Span(), {"cmrc2018/cmrc2018_dev.json": 3219, "cmrc2018/cmrc2018_trial.json": 1002}),
        (gb.Complete(template="{en} =", target="{de}"), {"multi30k/val.*": 1014}),
        (gb.Complete(template="{question}"), {"nq_open": 3610}),
    ],
)
def test_public_sets_are_read_to_their_published_counts(task, counts, real_data):
    assert {name: len(task.read(Source.of(real_data / name))) for name in counts} == counts


@pytest.mark.parametrize(("name", "count"), {"sst2": 1821, "mrpc": 1725, "stsb": 1379}.items())
def test_test_splits_can_be_predicted_and_not_scored(name, count, real_data):
    path = real_data / name / "test.tsv"
    assert [each.id for each in read_examples(Source.of(path, labelled=False))] == list(map(str, range(count)))
    with pytest.raises(gb.UsageError, match="unlabelled split is for predict"):
        read(path)


def test_a_row_of_totals_under_pairs_is_refused(tmp_path):
    (tmp_path / "a.tsv").write_text("sentence1\tsentence2\tscore\na\tb\t2\nc\t\t3\n\t\t5\n")
    with pytest.raises(gb.UsageError, match="line 4, has neither text"):
        gb.Regress().read(Source.of(tmp_path / "a.tsv"))
