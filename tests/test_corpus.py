"""Sources, documents and the token cache."""

import bz2
import gzip
import json
import lzma
import os
import re
import subprocess
import sys
import textwrap

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import texts
import tiny
from test_text import KINDS, trained

import gptbert as gb
from gptbert.data.tokens import corpus as corpus_module
from gptbert.data.tokens import shards
from gptbert.data.tokens.annotator import Annotator
from gptbert.data.tokens.building import cache_for
from gptbert.data.tokens.corpus import Corpus
from gptbert.data.tokens.holdout import hold_out
from gptbert.data.tokens.layout import END, SENTENCE, WORD
from gptbert.data.tokens.stream import Stream
from gptbert.data.tokens.vocabulary import sample
from gptbert.migration.corpora import _FirstAnnotator
from gptbert.text.sentences import sentence_starts
from gptbert.text.words import WordList

DOCUMENTS = ["First one. It has two sentences.", "第二个。", "Third, with a\ttab."]
JSON_LINES = "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in DOCUMENTS).encode()


def documents_of(*sources, **options):
    found = [""]
    for piece in Corpus(sources, **options).pieces():
        found[-1:] = [found[-1] + piece.text] + [""] * piece.last
    return found[:-1]


def build(source, root, kind="bytes", **options):
    return cache_for(Corpus((source,), **options), Annotator(trained(kind)), root)


def contents(stream):
    ids, flags = stream.read(np.array([0]), len(stream))
    return ids[0], flags[0]


def stored_documents(stream):
    ids, flags = contents(stream)
    return [bytes(part[:-1].tolist()).decode() for part in np.split(ids, np.flatnonzero(flags & END)[:-1] + 1)]


@pytest.mark.parametrize(
    ("name", "content"),
    {
        "a.jsonl": JSON_LINES,
        "a.JSONL": b"\xef\xbb\xbf" + JSON_LINES.replace(b"\n", b"\r\n\r\n").replace(b'"text"', b'"Text"'),
        "a.json.gz": gzip.compress(JSON_LINES),
        "a.jsonl.bz2": bz2.compress(JSON_LINES),
        "a.jsonl.xz": lzma.compress(JSON_LINES),
        "a.jsonl.zst": pyarrow.compress(JSON_LINES, "zstd", asbytes=True),
        "a.csv": ("text,id\n" + "".join(f'"{text}",1\n' for text in DOCUMENTS)).encode(),
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_record_files(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert documents_of(tmp_path / name) == DOCUMENTS


def test_parquet_with_a_named_column_and_a_limit(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"body": DOCUMENTS}), tmp_path / "a.parquet", compression="zstd")
    assert documents_of(tmp_path / "a.parquet", column="body", limit=2) == DOCUMENTS[:2]
    with pytest.raises(gb.UsageError, match="name one of body with --text"):
        documents_of(tmp_path / "a.parquet")


def test_folders_and_globs(tmp_path, capsys):
    (tmp_path / "deep").mkdir()
    for name, text in zip(["a.txt", "b", "deep/c.txt"], DOCUMENTS, strict=True):
        (tmp_path / name).write_text(text, "utf-8-sig")
    (tmp_path / ".hidden.txt").write_text("no")
    (tmp_path / "cover.png").write_bytes(b"\x89PNG\0")
    assert documents_of(tmp_path) == DOCUMENTS and "cover.png" in capsys.readouterr().err
    assert documents_of(f"{tmp_path}/**/*.txt") == DOCUMENTS[::2]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [("file", ["\na b\nc\n \n\nd\n"]), ("paragraph", ["a b\nc", "d"]), ("line", ["a b", "c", "d"])],
)
def test_document_rules(rule, expected, tmp_path):
    (tmp_path / "a.txt").write_bytes("\r\na b\r\nc\r\n \r\n\r\nd\r\n".encode("utf-16"))
    assert documents_of(tmp_path / "a.txt", documents=rule, encoding="utf-16") == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "holds no text"),
        ("a.txt", b"caf\xe9", "--encoding"),
        ("a.txt", b"a\0b\0", "binary or UTF-16"),
        ("a.txt", b"x" * 5_000_000, "no break between words"),
        ("a.txt.gz", gzip.compress(b"some text")[:-9], "is whole"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "line 2, is not JSON"),
        ("a.jsonl", b'{"text": null}', "line 1,.*not valid text"),
        ("a.jsonl", b'{"text": "\\ud800"}', "not valid text"),
        ("a.jsonl", b"[" * 200_000, "not JSON"),
        ("a.parquet", b"PAR1", "as Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(gb.UsageError, match=message) as raised:
        documents_of(tmp_path / name)
    assert name in str(raised.value)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rule", ["file", "paragraph"])
def test_cutting_into_blocks_and_shards_changes_no_token_or_boundary(kind, rule, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus_module, "_BLOCK", 23)
    monkeypatch.setattr(shards, "_BATCH_CHARACTERS", 100)
    monkeypatch.setattr(shards, "_BATCHES_PER_SHARD", 2)
    parts = [
        texts.document(0, 12),
        "北京是中国的首都。我们喜欢自然语言处理！" * 6,
        "Mr. X  said\n[SEP] <|endoftext|>. Go",
    ]
    (tmp_path / "a.txt").write_text("\n\n".join(parts))
    cache, tokenizer = build(tmp_path / "a.txt", tmp_path / "cache", kind, documents=rule), trained(kind)
    expected_ids, expected_flags = [], []
    for text in parts if rule == "paragraph" else ["\n\n".join(parts)]:
        found = tokenizer.encode_words(text)
        expected_ids += [*found.ids, tokenizer.special("end")]
        first_letters = [len(text) - len(text[start:].lstrip()) for start in found.offsets[:, 0]]
        opens = np.isin(first_letters, [0, *sentence_starts(text)])
        expected_flags += [*found.word_starts * (WORD + SENTENCE * opens), END]
    ids, flags = contents(Stream(cache))
    assert len(list(cache.folder.glob("*.tokens"))) > 2
    assert ids.tolist() == expected_ids and flags.tolist() == expected_flags
    alone = cache_for(Corpus((tmp_path / "a.txt",), rule), Annotator(tokenizer, boundaries=False), tmp_path / "cache")
    np.testing.assert_array_equal(contents(Stream(alone)), [ids, flags & END])
    assert sum(file.stat().st_size for file in alone.folder.glob("*.tokens")) == 2 * len(ids)


def test_id_70000_survives(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(["[UNK]", "[SEP]", *(f"w{i}" for i in range(2, 70_001))]))
    (tmp_path / "a.txt").write_text("w70000 w5")
    cache = cache_for(Corpus((tmp_path / "a.txt",)), Annotator(gb.load_tokenizer(tmp_path / "vocab.txt")), tmp_path)
    assert contents(Stream(cache))[0].tolist() == [70_000, 5, 1]


def test_a_cache_is_reused_unread_and_never_outlives_what_made_it(tmp_path, monkeypatch):
    path = tmp_path / "a.txt"
    path.write_text("北京是 one.\ntwo")
    first = build(path, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(Corpus, "pieces", None)
        assert build(path, tmp_path).folder == first.folder
    tokenizer = trained("bytes")
    annotators = [
        Annotator(trained("bpe")),
        Annotator(tokenizer.with_tokens(["one"])),
        Annotator(tokenizer, "line"),
        Annotator(tokenizer, segmenter=WordList(frozenset({"京是"}))),
        Annotator(tokenizer, segmenter=WordList(frozenset({"北京是"}))),
    ]
    others = [cache_for(Corpus((path,)), annotator, tmp_path) for annotator in annotators]
    others.append(build(path, tmp_path, documents="line"))
    before = path.stat()
    path.write_text("北京是 One.\ntwo")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # the same size, and the same date
    others.append(build(path, tmp_path))
    assert len({cache.folder for cache in [first, *others]}) == 8
    assert stored_documents(Stream(others[-1])) == ["北京是 One.\ntwo"]


def test_an_interrupted_build_resumes_and_a_truncated_one_is_refused(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_BATCH_CHARACTERS", 100)
    monkeypatch.setattr(shards, "_BATCHES_PER_SHARD", 2)
    whole, annotate, calls = build(corpus, tmp_path / "whole"), Annotator.__call__, []

    def counted(self, pieces):
        calls.append(pieces)
        if len(calls) == 9:
            raise KeyboardInterrupt
        return annotate(self, pieces)

    monkeypatch.setattr(Annotator, "__call__", counted)
    with pytest.raises(KeyboardInterrupt):
        build(corpus, tmp_path / "broken")
    assert not list(tmp_path.glob("broken/tokens/*/manifest.json"))
    before = len(calls)
    resumed = build(corpus, tmp_path / "broken")
    assert len(calls) - before == 4  # of twelve batches, the eight in finished shards are not done again
    assert resumed.fingerprint == whole.fingerprint
    assert stored_documents(Stream(resumed)) == [texts.document(index, 60) for index in range(12)]
    os.truncate(resumed.folder / "000000-0001.tokens", 30)
    with pytest.raises(gb.UsageError, match="damaged"):
        build(corpus, tmp_path / "broken")


def test_with_few_documents_the_tail_of_each_is_held_out(corpus, tmp_path):
    train, held = hold_out(build(corpus, tmp_path), 0.1)
    for index, (head, tail) in enumerate(zip(stored_documents(train), stored_documents(held), strict=True)):
        assert head + tail == texts.document(index, 60) and len(tail) == len(head + tail) // 10


@pytest.mark.parametrize("count", [100, 30_000])
def test_with_many_documents_whole_ones_are_held_out_evenly(count, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(map(str, range(count))))
    parts = hold_out(build(tmp_path / "a.txt", tmp_path, documents="line"), 0.1)
    train, held = ([int(text) for text in stored_documents(part)] for part in parts)
    assert sorted(train + held) == list(range(count)) and len(held) == count // 10 == parts[1].documents
    assert np.diff(held).max() < 40


def test_document_bounds_agree_with_the_end_tokens(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus_module, "_BLOCK", 500)  # so that some shards hold no document's end
    monkeypatch.setattr(shards, "_BATCH_CHARACTERS", 100)
    monkeypatch.setattr(shards, "_BATCHES_PER_SHARD", 1)
    for stream in hold_out(build(corpus, tmp_path), 0.2):
        ends, positions = np.flatnonzero(contents(stream)[1] & END), np.arange(len(stream))
        documents = np.searchsorted(ends, positions)
        np.testing.assert_array_equal(
            stream.document_around(positions), [np.append(0, ends + 1)[documents], ends[documents]]
        )


def test_the_vocabulary_sample_is_bounded_and_even(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(f"{number:05d}" for number in range(20_000)))
    drawn = sample(Corpus((tmp_path / "a.txt",), "line"), 5000)
    assert 700 < len(drawn) <= 1000
    assert np.mean([int(text) for text in drawn]) == pytest.approx(10_000, abs=600)


@pytest.mark.slow
def test_ten_times_the_corpus_takes_no_more_memory(tmp_path):
    script = """
        import sys, tracemalloc, gptbert as gb
        from pathlib import Path
        from gptbert.data.tokens import building, corpus, layout, shards, workers
        shards._BATCH_CHARACTERS, shards._BATCHES_PER_SHARD = 1, 10**6
        layout.BLOCK_BYTES, workers._MOST_THREADS = 999, 1
        annotator = building.Annotator(gb.load_tokenizer(sys.argv[1]))
        tracemalloc.start()
        for name in ("small.txt", "large.txt"):
            tracemalloc.reset_peak()
            building.cache_for(corpus.Corpus((Path(sys.argv[1], name),)), annotator, Path(sys.argv[1]))
            print(tracemalloc.get_traced_memory()[1])
    """
    trained("wordpiece").save(tmp_path)
    (tmp_path / "small.txt").write_text(texts.document(0, 4000))
    (tmp_path / "large.txt").write_text(texts.document(0, 4000) * 10)
    small, large = map(int, subprocess.check_output([sys.executable, "-c", textwrap.dedent(script), tmp_path]).split())
    assert large < 1.25 * small


def test_white_space_after_the_last_sentence_begins_nothing(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "A b.\\n"}\n' * 2)
    assert (
        contents(Stream(build(tmp_path / "a.jsonl", tmp_path)))[1].tolist()
        == [WORD + SENTENCE, WORD, 0, WORD, 0, END] * 2
    )


def test_segmenters_that_look_alike_get_their_own_caches(tmp_path):
    (tmp_path / "a.txt").write_text("北京是中国的首都")
    one, other = (Annotator(trained("bytes"), segmenter=re.compile(pattern).findall) for pattern in (".", "..?"))
    assert len({cache_for(Corpus((tmp_path / "a.txt",)), each, tmp_path).fingerprint for each in (one, other)}) == 2


def test_one_huge_document_among_many_is_not_held_out_whole(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("short\n" * 120 + "long " * 2000)
    cache = build(tmp_path / "a.txt", tmp_path, documents="line")
    assert stored_documents(hold_out(cache, 0.02)[1]) == ["long " * 40]
    monkeypatch.setattr("gptbert.data.tokens.holdout.MOST_TAILS", 100)
    with pytest.raises(gb.UsageError, match="so unequal"):
        hold_out(cache, 0.02)


def test_a_limit_counts_in_each_source_and_parquet_may_be_gzipped(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"text": DOCUMENTS}), tmp_path / "a.parquet.gzip", compression="gzip")
    (tmp_path / "b.parquet.gz").write_bytes(gzip.compress((tmp_path / "a.parquet.gzip").read_bytes()))
    assert documents_of(tmp_path / "a.parquet.gzip", tmp_path / "b.parquet.gz", limit=2) == DOCUMENTS[:2] * 2


MARKED = "แมวกินน้ำที่บ้าน. کتاب\u200cها را نمی\u200cخوانم. Rot\xadterdam. " * 12


def test_the_cache_marks_whole_words_and_the_rules_of_format_1_never_change(tmp_path):
    (path := tmp_path / "a.txt").write_text("น้ำ نمی\u200cدانم Ro\xadme", "utf-8")
    old = cache_for(Corpus((path,)), _FirstAnnotator(trained("bytes")), tmp_path / "old")
    starts = [np.flatnonzero(contents(Stream(cache))[1] & WORD).tolist() for cache in (old, build(path, tmp_path))]
    assert starts == [[0, 3, 6, 9, 16, 19, 27, 30, 32], [0, 9, 27]]


@pytest.mark.parametrize("rules", ["first word rules", "one group"])
def test_a_run_begun_by_earlier_rules_resumes_on_its_data_with_or_without_its_cache(rules, tmp_path, monkeypatch):
    """The record may name either rule, as both were in use with one format. The hashes of its data decide."""
    (path := tmp_path / "a.txt").write_text(MARKED + "<e>x</e> " * 9, "utf-8")

    def settings(out, cache):
        tokenizer, objective = trained("bytes").with_tokens(["<e>"]), gb.Masked(unit="word", sentence_task="none")
        options = {"tokenizer": tokenizer, "objective": objective, "cache": tmp_path / cache, "holdout": 0.1}
        return tiny.settings("bert", path, out and tmp_path / out, steps=1, **options)

    with monkeypatch.context() as earlier:
        earlier.setattr("gptbert.recipes.streams.Annotator", _FirstAnnotator)
        earlier.setattr("gptbert.text.backends._is_word", lambda token: True)
        gb.pretrain(settings("run", "first"))
        had = gb.inspect(settings(None, "first"), 2)
    with tiny.edited_spec(tmp_path / "run") as spec:
        spec["rules"]["tokenised_by"] = rules
    vocabulary = json.loads((file := tmp_path / "run/model/vocabulary.json").read_text())
    file.write_text(json.dumps({name: value for name, value in vocabulary.items() if name != "usage"}))
    for cache in ("empty", "empty"):  # the second time, it has been built
        assert gb.inspect(settings("run", cache), 2) == had != gb.inspect(settings(None, cache), 2)
        assert gb.pretrain(settings("run", cache)).resumed_from == 1
