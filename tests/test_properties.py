"""Seeded properties of readers, masking, packing and tag decoding. test_spans_and_tags.py has those of windows."""

import collections
import csv
import itertools
import json

import numpy as np
import pandas
import pyarrow.parquet
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from test_text import trained

import gptbert as gb
from gptbert.data.io.source import Source
from gptbert.data.tokens.annotator import Annotator
from gptbert.data.tokens.building import cache_for
from gptbert.data.tokens.corpus import Corpus
from gptbert.data.tokens.order import Windows, window_count
from gptbert.data.tokens.stream import Stream
from gptbert.metrics.entities import entities_in

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)
CELLS = st.text("ab \"',;|\\\t\n#é好🙂\u2028", min_size=1, max_size=12).map(str.strip).filter(bool)
WORDS = st.text("ab\"',;#.-é好1", min_size=1, max_size=4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


@seeded
@given(
    rows=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5),
    form=st.sampled_from([",", ";", "json", "jsonl", "parquet"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_a_reader_gives_back_what_another_library_wrote(rows, form, encoding, folder):
    records, path = (
        [{"Text": text, "Label": label} for text, label in rows],
        folder / f"a.{form if form[1:] else 'csv'}",
    )
    with path.open("w", encoding=encoding, newline="") as file:
        if form == "json":
            json.dump(records, file, indent=1)
        elif form == "jsonl":
            file.writelines(json.dumps(record, ensure_ascii=False) + "\r\n" for record in records)
        elif form != "parquet":
            csv.writer(file, delimiter=form).writerows([["Text", "Label"], *rows])
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    found = gb.Classify().read(Source.of(path, encoding=encoding.removesuffix("-sig")))
    assert [(*each.texts, each.label) for each in found] == rows


def saved(frame, form, folder):
    """As pandas, or else Python's csv module, writes it by default."""
    if form == "frame":
        return frame
    path = folder / f"table.{form}"
    if form.startswith("module"):
        with path.open("w", newline="") as file:
            writer = csv.writer(file, dialect="excel-tab" if form.endswith("tsv") else "excel")
            writer.writerows([frame.columns, *frame.itertuples(index=False)])
        return path
    options = {"index": form.startswith("indexed")}
    {
        "csv": lambda: frame.to_csv(path, **options),
        "tsv": lambda: frame.to_csv(path, sep="\t", **options),
        "xlsx": lambda: frame.to_excel(path, **options),
        "parquet": lambda: frame.to_parquet(path),
        "jsonl": lambda: frame.to_json(path, orient="records", lines=True),
        "json": lambda: frame.to_json(path),
    }[form.rpartition(".")[2]]()
    return path


FORMS = ["csv", "indexed.csv", "module.csv", "tsv", "indexed.tsv", "module.tsv"]
FORMS += ["xlsx", "parquet", "jsonl", "json", "frame"]
ANY_CELL = st.text('ab1 ""\',;|\\\t\n\r#é好', max_size=6).filter(
    lambda cell: not cell.endswith("\r")
) | st.sampled_from(["", "text", "NA", "None", '"a"', "a\tb\nc\td"])


@pytest.mark.parametrize("form", FORMS)
@settings(seeded, max_examples=20)
@given(width=st.integers(1, 3), rows=st.lists(st.tuples(ANY_CELL, ANY_CELL, ANY_CELL), min_size=1, max_size=5))
def test_a_random_table_survives_each_container(form, width, rows, folder):
    names = ["text", "label", "more"][:width]
    # A row of nothing but spaces reads as empty. A workbook does not keep a last empty row, or a carriage return.
    rows = [[cell if "".join(row[:width]).strip() else "" for cell in row[:width]] for row in rows]
    if form.endswith("xlsx"):
        rows = [[cell.replace("\r", "") for cell in row] for row in [*rows, ["end"] * width]]
    data = saved(pandas.DataFrame(rows, columns=names), form, folder)

    def read(**options):
        records = Source.of(data, labelled=False, **options).records(names)
        return [[record.text(name) for name in names] for record in records]

    try:
        found = read()
    except gb.UsageError as error:  # only where each line of a cell is also a whole row
        assert any("\n" in cell and set(cell) & set("\t,") for row in rows for cell in row)
        assert "--quoting csv" in str(error)
        found = read(quoting="csv")
    assert found == rows


@seeded
@given(
    rows=st.lists(st.tuples(st.text('ab ",', min_size=1, max_size=5), st.sampled_from("01")), min_size=1, max_size=6)
)
def test_an_unquoted_tsv_keeps_a_row_for_each_line(rows, folder):
    (path := folder / "plain.tsv").write_text("text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows))

    def read(**options):
        return [tuple(each.fields.values()) for each in Source.of(path, **options).records(["text", "label"])]

    assert read(quoting="none") == rows
    if any('""' in text for text, _ in rows):  # which is what a program writes
        return
    try:
        assert [(text.strip('"'), label) for text, label in read()] == [(text.strip('"'), n) for text, n in rows]
    except gb.UsageError as error:
        assert "--quoting none" in str(error) and sum(text.count('"') % 2 for text, _ in rows) > 1


@pytest.mark.parametrize("form", ["csv", "indexed.csv", "tsv", "xlsx", "parquet", "jsonl", "frame"])
@settings(seeded, max_examples=10)
@given(
    sentences=st.lists(
        st.lists(st.tuples(WORDS, st.sampled_from(["O", "B-X"])), min_size=1, max_size=4), min_size=1, max_size=4
    )
)
def test_word_rows_mean_the_same_in_each_container(form, sentences, folder):
    rows = [(number, *pair) for number, pairs in enumerate(sentences) for pair in pairs]
    found = gb.Tag().read(
        Source.of(saved(pandas.DataFrame(rows, columns=["sentence_id", "words", "labels"]), form, folder))
    )
    assert [
        [(each.texts[0][slice(*at)], tag) for at, tag in zip(each.words, each.label, strict=True)] for each in found
    ] == sentences


@seeded
@given(
    sentences=st.lists(st.lists(st.tuples(WORDS, st.sampled_from(["O", "B-X", "I-X"])), min_size=1), min_size=1),
    gap=st.sampled_from(" \t"),
)
def test_conll_columns_give_back_every_word_and_tag(sentences, gap, folder):
    (path := folder / "a.conll").write_text("\n\n".join("\n".join(map(gap.join, each)) for each in sentences))
    found = gb.Tag().read(Source.of(path))
    assert [
        [(each.texts[0][slice(*at)], tag) for at, tag in zip(each.words, each.label, strict=True)] for each in found
    ] == sentences


@seeded
@given(
    content=st.binary(max_size=40) | st.text('textlabel,\t\n"{}[]:1', max_size=40).map(str.encode),
    ending=st.sampled_from(["csv", "tsv", "jsonl", "conll", "parquet", "txt.gz", "xlsx"]),
)
def test_any_bytes_give_examples_or_a_message(content, ending, folder):
    (path := folder / f"b.{ending}").write_bytes(content)
    for task in (gb.Classify(), gb.Regress(), gb.Choice(), gb.Span(), gb.Tag(), gb.Complete(), gb.Translate()):
        try:
            assert task.read(Source.of(path))
        except gb.UsageError as error:
            assert str(error).endswith(".")


def one_epoch(objective, path, tokenizer, seq_len, seed, **arch):
    stream = Stream(cache_for(Corpus((path,)), Annotator(tokenizer), path.parent / "cache"))
    stride, layout = objective.stride(seq_len), gb.Layout(tiny.arch("bert", **arch), tokenizer, seq_len)
    windows = Windows.numbered(stream, stride, np.arange(window_count(stream, stride)), seed, "test")
    return objective.batch(windows, layout)


@seeded
@given(
    unit=st.sampled_from(["token", "word", "ngram", "span"]),
    pairs=st.sampled_from(["nsp", "sop", "none"]),
    rate=st.floats(0.01, 1),
    seq_len=st.integers(5, 80),
    seed=st.integers(0, 2**32 - 1),
)
def test_masking_changes_only_chosen_text_and_takes_words_whole(unit, pairs, rate, seq_len, seed, corpus):
    objective, tokenizer = gb.Masked(unit=unit, sentence_task=pairs, rate=rate), trained("wordpiece")
    batch = one_epoch(objective, corpus, tokenizer, seq_len, seed)
    clean, chosen = objective.uncorrupted(batch)
    text = ~tokenizer.is_control[clean] & (np.arange(seq_len) < batch["lengths"][:, None])
    assert chosen.any() and not (chosen & ~text).any() and chosen.sum() == batch["scored"].sum()
    assert (batch["tokens"] == tokenizer.special("mask")).sum() == batch["hidden"].sum()
    assert not tokenizer.is_control[batch["tokens"][chosen & (batch["tokens"] != tokenizer.special("mask"))]].any()
    continues = np.char.startswith(tokenizer.tokens(range(len(tokenizer))), "##")[clean[:, 1:]] & text[:, :-1]
    assert unit == "token" or (chosen[:, 1:] == chosen[:, :-1])[continues].all()


@seeded
@given(
    documents=st.lists(st.text("abc", min_size=1, max_size=30), min_size=1, max_size=8),
    seq_len=st.integers(1, 20),
    seed=st.integers(0, 99),
)
def test_packing_predicts_each_token_once_an_epoch_from_the_one_before(documents, seq_len, seed, folder):
    (path := folder / f"{'-'.join(documents)[:200]}.jsonl").write_text(
        "".join(json.dumps({"text": each}) + "\n" for each in documents)
    )
    tokenizer, objective = gb.load_tokenizer("bytes"), gb.Causal(isolate_documents=True)
    batch = one_epoch(objective, path, tokenizer, seq_len, seed, attention="causal")
    ids = [each for text in documents for each in [*tokenizer.encode(text), tokenizer.special("end")]]
    real = np.arange(seq_len) < batch["lengths"][:, None]
    found = zip(batch["tokens"][real].tolist(), batch["targets"][real].tolist(), strict=True)
    assert collections.Counter(found) == collections.Counter(itertools.pairwise(ids))
    opens = batch["tokens"] == tokenizer.special("end")
    assert ((np.diff(batch["documents"]) > 0) == opens[:, 1:])[real[:, 1:]].all() and not batch["positions"][
        opens
    ].any()


@seeded
@given(
    parts=st.lists(st.tuples(st.sampled_from(["", "PER", "LOC"]), st.integers(1, 3))),
    scheme=st.sampled_from(["BIIB", "BIES", "BILU", "BMES", "IOB1"]),
)
def test_every_scheme_decodes_to_the_entities_that_it_wrote(parts, scheme):
    tags, entities = [], []
    for kind, size in parts:
        touches = bool(tags) and tags[-1][2:] == kind
        begin, inside, end, single = scheme if scheme != "IOB1" else "BIIB" if touches else "IIII"
        roles = single if size == 1 else begin + inside * (size - 2) + end
        entities += [(kind, len(tags), len(tags) + size)] * bool(kind)
        tags += [f"{role}-{kind}" if kind else "O" for role in roles]
    assert entities_in(tags) == entities
