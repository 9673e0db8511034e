"""Preparing a corpus: in parallel, from token files and finished caches, and without the held-out text."""

import dataclasses
import json
import os
import random
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import texts
import tiny
from test_corpus import contents, stored_documents
from test_resuming import interrupt
from test_text import trained

import gptbert as gb
from gptbert.data.tokens import corpus as corpus_module
from gptbert.data.tokens import token_files
from gptbert.data.tokens.annotator import Annotator
from gptbert.data.tokens.building import cache_for
from gptbert.data.tokens.corpus import Corpus
from gptbert.data.tokens.holdout import hold_out
from gptbert.data.tokens.vocabulary import sample


@pytest.fixture
def many_groups(monkeypatch, tmp_path_factory):
    """Each file is a group. They are tokenised in this process, unless a test says otherwise."""
    monkeypatch.setenv("GPTBERT_CACHE", str(tmp_path_factory.mktemp("cache")))  # a key does not cover the groups' size
    monkeypatch.setattr(corpus_module, "_GROUP_BYTES", 1)
    monkeypatch.setattr("loky.cpu_count", lambda: 1)


def folder_of(settings):
    return Path(next(iter(gb.prepare(settings)["caches"].values())))


def test_processes_write_what_one_process_would(many_groups, tmp_path, monkeypatch):
    text = texts.write_documents(tmp_path / "text", 5, 30)
    (text / "more.txt").write_text("北京是首都 <|endoftext|> [MASK]")
    here, original = [], Annotator.__call__
    monkeypatch.setattr(Annotator, "__call__", lambda self, pieces: here.append(1) or original(self, pieces))

    def built(name, segmenter=None):
        here.clear()
        return cache_for(Corpus((text,)), Annotator(trained("bpe"), segmenter=segmenter), tmp_path / name).fingerprint

    expected = built("one")
    monkeypatch.setattr("loky.cpu_count", lambda: 2)
    assert built("two") == expected and not here
    assert built("a function stays here", str.split) != expected and len(here) == 6
    (text / "bad.txt").write_bytes(b"caf\xe9")
    with pytest.raises(gb.UsageError, match=r"bad\.txt is not utf-8"):
        built("two")


@pytest.mark.slow
def test_a_signal_while_the_processes_start_ends_them_all(corpus, tmp_path):
    script = f"""
        import os, signal, loky, tiny, gptbert as gb
        from gptbert.data.tokens import corpus
        corpus._GROUP_BYTES, loky.cpu_count = 1, lambda: 2
        loky.ProcessPoolExecutor._start_executor_manager_thread = lambda pool: os.kill(os.getpid(), signal.SIGTERM)
        gb.prepare(tiny.settings("gpt", {str(corpus)!r}, cache={str(tmp_path)!r}))
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", textwrap.dedent(script)], env=environment, timeout=90).returncode == 75


def test_a_finished_file_is_not_read_again_and_a_lost_one_is(many_groups, corpus, tmp_path, monkeypatch):
    read, original, asked = [], Corpus._read_chunks, tiny.settings("gpt", corpus, cache=tmp_path)

    def counted(self, path):
        read.append(path.name)
        if len(read) == 8:
            raise KeyboardInterrupt
        return original(self, path)

    expected = gb.prepare(tiny.settings("gpt", corpus))["data"]
    monkeypatch.setattr(Corpus, "_read_chunks", counted)
    with pytest.raises(KeyboardInterrupt):
        gb.prepare(asked)
    with pytest.raises(gb.UsageError, match="not finished"):
        (folder,) = tmp_path.glob("tokens/*")
        gb.prepare(tiny.settings("gpt", folder))
    finished, before = set(read[:7]), len(read)
    assert gb.prepare(asked)["data"] == expected and not finished & set(read[before:])

    (folder / "000003-0000.tokens").write_bytes(b"short")
    with pytest.raises(gb.UsageError, match=r"damaged.*delete it and the manifest\.json"):
        gb.prepare(asked)
    for name in ("000003-0000.tokens", "manifest.json"):
        (folder / name).unlink()
    read[:] = [None] * 8
    assert gb.prepare(asked)["data"] == expected and read[8:] == ["003.txt"]


@pytest.mark.parametrize("at", [1, 5, 12])
def test_a_cache_that_is_deleted_while_it_is_built_says_so(at, many_groups, corpus, tmp_path, monkeypatch):
    calls, original, asked = [], Annotator.__call__, tiny.settings("gpt", corpus, cache=tmp_path / "cache")

    def deleting(self, pieces):
        calls.append(pieces)
        if len(calls) == at:
            shutil.rmtree(tmp_path / "cache")
        return original(self, pieces)

    monkeypatch.setattr(Annotator, "__call__", deleting)
    with pytest.raises(gb.UsageError, match="deleted while it was being built; run the same command again"):
        gb.prepare(asked)
    assert gb.prepare(asked)["data"] == gb.prepare(tiny.settings("gpt", corpus))["data"]


@pytest.mark.parametrize(
    "file", ["vocabularies/*/vocabulary.json", "vocabularies/*/tokenizer.json", "tokens/*/manifest.json"]
)
def test_a_truncated_file_that_the_cache_can_make_again_is_made_again(file, corpus, tmp_path):
    expected = gb.prepare(asked := tiny.settings("gpt", corpus, tokenizer=None, cache=tmp_path))
    os.truncate(next(tmp_path.glob(file)), 20)
    assert gb.prepare(asked) == expected


@pytest.mark.parametrize(("documents", "share"), [("file", 0.1), ("line", 0.1), ("line", 0.5)])
def test_with_many_files_the_end_of_each_is_held_out(documents, share, many_groups, tmp_path):
    files = [[texts.document(100 * file + line, 3) for line in range(40)] for file in range(16)]
    for number, lines in enumerate(files):
        (tmp_path / f"{number:02d}.txt").write_text("\n".join(lines))
    cache = cache_for(Corpus((f"{tmp_path}/*.txt",), documents), Annotator(trained("bytes")), tmp_path / "cache")
    train, held = hold_out(cache, share)
    heads, tails = stored_documents(train), stored_documents(held)
    assert (train.documents, held.documents) == (len(heads), len(tails))
    assert 0.8 * share < len(held) / cache.tokens <= 1.01 * share
    if documents == "file":
        assert [head + tail for head, tail in zip(heads, tails, strict=True)] == ["\n".join(each) for each in files]
    else:
        assert sorted(heads + tails) == sorted(line for each in files for line in each)
        assert {each[-1] for each in files} <= set(tails)
    for stream in (train, held):
        ends = np.flatnonzero(contents(stream)[0] == 256)
        np.testing.assert_array_equal(stream.document_around(ends), [np.append(0, ends + 1)[:-1], ends])


def numbered_words(tmp_path, files, lines, words):
    """No word occurs twice."""
    draws, count = random.Random(0), iter(range(10**6))
    (folder := tmp_path / "text").mkdir()
    for file in range(files):
        sizes = [words(draws, line) for line in range(lines)]
        (folder / f"{file:02d}.txt").write_text(
            "\n".join(" ".join(f"w{next(count):05d}" for _ in range(size)) for size in sizes)
        )
    return folder


@pytest.mark.parametrize(
    ("files", "lines", "documents", "words"),
    [
        (3, 300, "line", lambda draws, line: draws.randint(3, 12)),
        (5, 200, "file", lambda draws, line: 8),
        (1, 120, "line", lambda draws, line: 3000 if line == 119 else 3),  # held out by its tails
        (16, 60, "line", lambda draws, line: draws.randint(3, 12)),
        (17, 60, "file", lambda draws, line: 8),
    ],
    ids=["documents", "tails", "unequal", "many files", "many long files"],
)
def test_a_vocabulary_is_trained_on_no_held_out_word(
    files, lines, documents, words, many_groups, tmp_path, monkeypatch
):
    text, seen = numbered_words(tmp_path, files, lines, words), []
    monkeypatch.setattr(
        "gptbert.data.tokens.vocabulary.train_vocabulary", lambda texts, *args: seen.extend(texts) or trained("bytes")
    )
    data = tiny.dataset("gpt", text, tokenizer=None, documents=documents, holdout=0.05, cache=tmp_path / "cache")
    learned, held, train = (
        set(re.findall(r"w\d{5}", " ".join(each)))
        for each in (seen, *(stored_documents(part[0]) for part in (*data.held_out.values(), *data.training.values())))
    )
    assert len(held) > 100 and not learned & held and len(learned) > 0.85 * len(train)


def test_the_sample_of_many_files_reads_only_their_starts(many_groups, tmp_path, monkeypatch):
    text, read, original = numbered_words(tmp_path, 32, 500, lambda draws, line: 5), [], corpus_module._split
    monkeypatch.setattr(corpus_module, "_split", lambda *args: (read.append(each) or each for each in original(*args)))
    drawn = sample(Corpus((text,), "line"), 32 * 340)
    assert len(read) == len(drawn) == 32 * 10 and {int(each[1:6]) // 2500 for each in drawn} == set(range(32))


def test_a_validation_file_is_not_trained_on_because_a_folder_or_a_glob_covers_it(tmp_path):
    text = texts.write_documents(tmp_path / "text", 4, 20)
    (link := tmp_path / "link.txt").symlink_to(text / "003.txt")
    (hard_link := tmp_path / "hard.txt").hardlink_to(text / "003.txt")

    def trained_on(data, validation, **changes):
        return [
            part["documents"]
            for part in gb.prepare(tiny.settings("gpt", data, validation=validation, **changes))["data"]
        ]

    for data in (text, f"{text}/*.txt", sorted(text.iterdir())):
        assert trained_on(data, text / "003.txt") == trained_on(data, link) == trained_on(data, hard_link) == [3]
    assert trained_on(link, link) == [1] and trained_on(text, text) == [4]
    with pytest.raises(gb.UsageError, match="also among the validation files"):
        trained_on(text / "000.txt", text)
    own, apart = (
        gb.train_tokenizer(data, "bpe", 400, **more).fingerprint
        for data, more in [(text, {"validation": link}), (f"{text}/00[012].txt", {})]
    )
    assert own == apart != gb.train_tokenizer(text, "bpe", 400).fingerprint


def llm_c(ids, magic=20240520, dtype="<u2"):
    return np.array([magic, 1, len(ids), *[0] * 253], "<i4").tobytes() + np.array(ids, dtype).tobytes()


IDS = [each for number in range(12) for each in (*texts.document(number, 60).encode(), 256)]


@pytest.mark.parametrize(
    "files",
    [
        [np.array(IDS, "<u2").tobytes()],
        [np.array(IDS[:-1], "<u4").tobytes()],
        [np.array(IDS, "<i8").tobytes()],
        [llm_c(IDS[:5000]), llm_c(IDS[5000:])],
        [llm_c(IDS, 20240801, "<u4")],
    ],
    ids=["nanoGPT", "32 bits and no last end token", "64 bits", "llm.c", "llm.c with 32 bits"],
)
def test_token_files_give_the_batches_of_their_text(files, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(token_files, "_GROUP_TOKENS", 3000)
    monkeypatch.setattr("loky.cpu_count", lambda: 1)
    for number, content in enumerate(files):
        (tmp_path / f"train_{number}.bin").write_bytes(content)
    for family, objective in [("gpt", gb.Causal(isolate_documents=True)), ("bert", gb.Masked(sentence_task="none"))]:
        ids, text = (
            tiny.dataset(family, data, objective=objective, batch_size=900) for data in (f"{tmp_path}/*.bin", corpus)
        )
        tiny.assert_trees_equal(ids.batch(1), text.batch(1))


@dataclasses.dataclass(frozen=True)
class Own(gb.Objective):
    batch = loss = None


@pytest.mark.parametrize(
    ("content", "changes", "message"),
    [
        (llm_c(IDS), {"tokenizer": None}, "holds token ids, not text; give the --tokenizer"),
        (llm_c(IDS)[:-2], {}, "its header promises"),
        (llm_c([*IDS, 50256]), {}, "id 50,256, but the vocabulary has only 259"),
        (b"Some text, and not ids", {}, "but the vocabulary has only 259"),
        (b"\1\0\1", {}, "whole 16-bit ids"),
        (b"", {}, "holds no tokens"),
        (llm_c(IDS, 20240522), {}, "multiple-choice"),
        (llm_c(IDS), {"documents": "line"}, "documents has no effect"),
        (llm_c(IDS), {"limit": 3}, "limit has no effect"),
        (llm_c(IDS[:900]), {"objective": gb.Causal(isolate_documents=True)}, "end token divides nothing"),
        (llm_c(IDS), {"arch": tiny.arch("bert")}, "needs the boundaries of words or sentences"),
        (
            llm_c(IDS),
            {"arch": tiny.arch("bert"), "objective": gb.Masked(unit="word", sentence_task="none")},
            "needs the b",
        ),
        (llm_c(IDS), {"objective": Own()}, "uses_boundaries = False"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_token_file_cannot_give_is_refused(content, changes, message, tmp_path):
    (tmp_path / "train.bin").write_bytes(content)
    with pytest.raises(gb.UsageError, match=message):
        gb.prepare(tiny.settings("gpt", tmp_path / "train.bin", **changes))


def test_ids_are_not_scored_under_a_vocabulary_that_the_run_trains(corpus, tmp_path):
    (tmp_path / "val.bin").write_bytes(llm_c(IDS))
    with pytest.raises(gb.UsageError, match=r"val\.bin holds token ids"):
        gb.prepare(tiny.settings("gpt", corpus, tokenizer=None, validation=tmp_path / "val.bin"))


@pytest.mark.slow
def test_a_run_resumes_from_its_cache_after_the_text_is_deleted_and_another_starts_from_it(tmp_path):
    text = texts.write_documents(tmp_path / "text", 12, 60)

    def settings(data, out):
        options = {"arch": tiny.arch("bert", layers=1), "tokenizer": None, "sentences": "line", "checkpoint_every": 2}
        return tiny.settings("bert", data, tmp_path / out, **options)

    whole = gb.pretrain(settings(text, "whole"))
    interrupt(settings(text, "run"), 3)
    folder = shutil.move(folder_of(settings(text, "run")), tmp_path / "handed over")
    shutil.rmtree(text)
    assert [gb.pretrain(settings(folder, out)).resumed_from for out in ("run", "new")] == [2, None]
    assert tiny.losses(tmp_path / "run") == tiny.losses(tmp_path / "new") == tiny.losses(whole.out)
    assert gb.evaluate(gb.Evaluate(model=whole.model, task=gb.Masked(), data=folder)).count > 50
    ids_alone = folder_of(tiny.settings("gpt", texts.write_documents(text, 3, 60), tokenizer=whole.model.tokenizer))
    with pytest.raises(gb.UsageError, match="needs the boundaries"):
        gb.evaluate(gb.Evaluate(model=whole.model, task=gb.Masked(), data=ids_alone))


def test_what_does_not_fit_a_finished_cache_is_refused(corpus, tmp_path):
    folder = folder_of(tiny.settings("gpt", corpus, tokenizer=trained("bpe")))
    (tmp_path / "elsewhere").mkdir()
    other = [{"text": Path(gb.__file__).with_name("model.py").read_text()}]
    cases = {
        "made with another vocabulary: it has": {"tokenizer": trained("bytes")},
        r"its token \d+ is '.+', not '": {"tokenizer": gb.train_tokenizer(other, "bpe", len(trained("bpe")))},
        "not held out": {"tokenizer": None, "validation": shutil.copy(corpus / "003.txt", tmp_path / "elsewhere")},
        "another vocabulary": {"model": tiny.random_model("gpt", trained("bpe").with_tokens(["zebra"]))},
        "its own vocabulary, so no wordpiece one": {"tokenizer": "wordpiece"},
        "vocab_size is 77": {"tokenizer": None, "arch": tiny.arch("gpt", vocab_size=77)},
        "documents has no effect": {"tokenizer": None, "documents": "line"},
        "needs the boundaries": {"tokenizer": None, "arch": tiny.arch("bert")},
    }
    for message, changes in cases.items():
        with pytest.raises(gb.UsageError, match=message):
            gb.prepare(tiny.settings("gpt", folder, **changes))
    with pytest.raises(gb.UsageError, match="give the sources --weights"):
        gb.prepare(tiny.settings("gpt", [folder, corpus], tokenizer=None))
    first, second = gb.prepare(tiny.settings("gpt", [folder, corpus], tokenizer=None, weights=(1, 1)))["data"]
    assert first == second
    with pytest.raises(gb.UsageError, match=r"is a token cache\. Give that very folder"):
        gb.prepare(tiny.settings("gpt", shutil.copytree(folder, tmp_path / "elsewhere/tokens").parent))
    stored = Path(__file__).with_name("stored") / "2"
    with pytest.raises(gb.UsageError, match="does not say what vocabulary made it"):
        gb.prepare(tiny.settings("bert", stored / "tokens", tokenizer=gb.load_tokenizer(stored / "run")))
    shutil.rmtree(tmp_path / "elsewhere")
    (tmp_path / "manifest.json").write_text(json.dumps({"text": texts.document(0, 60)}))
    assert gb.prepare(tiny.settings("gpt", tmp_path))["data"][0]["documents"] == 1  # a user's own file of that name
