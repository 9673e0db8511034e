"""TensorFlow Datasets without TensorFlow: its real builders on small local files, and a data set of our own."""

import dataclasses
import importlib.util
import json
import os
import struct
import subprocess
import sys
import zipfile
from unittest import mock

import numpy as np
import pytest
import tensorflow_datasets as tfds
import tiny
from google_crc32c import value as crc32c
from tensorflow_datasets import summarization, text, translate  # noqa: F401

import gptbert as gb
from gptbert.data.io.source import Source
from gptbert.data.io.tfds import TfdsSource, dev_splits, held_out_source
from gptbert.data.io.tfrecords import read_tfrecords
from gptbert.evaluation.evaluating import named

tfds.core.utils.gcs_utils._is_gcs_disabled = True

# What tf.io.TFRecordWriter of TensorFlow 2.22 wrote for b"one", b"" and b"three".
WRITTEN = bytes.fromhex(
    "0300000000000000b099490e6f6e6501405508000000000000000029039807d8ea82a20500000000000000eab2043e74687265656023fb45"
)


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """An empty TFDS_DATA_DIR, and nothing can be downloaded."""
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "tfds"))
    for method in ("download", "download_and_extract"):
        monkeypatch.setattr(tfds.download.DownloadManager, method, lambda *_: pytest.fail("A download began."))
    return tmp_path / "tfds"


def framed(content):
    def checksum(part):
        return struct.pack(
            "<I", (int(f"{crc32c(part):032b}"[-15:] + f"{crc32c(part):032b}"[:-15], 2) + 0xA282EAD8) % 2**32
        )

    return (length := struct.pack("<Q", len(content))) + checksum(length) + content + checksum(content)


def prepare(name, **splits):
    """As TFDS leaves it by default, in TFRecord files, with the real builder's features."""
    builder, described = tfds.builder(name), []
    builder.data_path.mkdir(parents=True)
    for split, rows in splits.items():
        shards = [shard for shard in (rows[:2], rows[2:]) if shard]
        for number, shard in enumerate(shards):
            # TFDS's writer of nested lists asks TensorFlow for a type that NumPy also has.
            with mock.patch.object(tfds.features.TensorInfo, "dtype", property(lambda self: self.np_dtype)):
                content = b"".join(framed(builder.info.features.serialize_example(row)) for row in shard)
            (builder.data_path / f"{builder.name}-{split}.tfrecord-{number:05d}-of-{len(shards):05d}").write_bytes(
                content
            )
        described.append(tfds.core.SplitInfo(split, list(map(len, shards)), 1000))
    builder.info.set_splits(tfds.core.SplitDict(described))
    builder.info.write_to_directory(builder.data_dir)
    return builder.data_path


def serve(monkeypatch, tmp_path, files):
    """The builder gets this archive in place of its download, and TFDS unpacks it."""
    with zipfile.ZipFile(tmp_path / "download.zip", "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    extracted = lambda manager, url: manager.extract(tmp_path / "download.zip")  # noqa: E731
    monkeypatch.setattr(tfds.download.DownloadManager, "download_and_extract", extracted)


def column(source, name, labels=()):
    return [record.fields[name] for record in TfdsSource(source).records(labels)]


def pages(*texts):
    return [{"text": each, "url": "", "timestamp": "", "content-type": "", "content-length": ""} for each in texts]


def test_tensorflows_records_are_read_and_any_damage_is_refused(tmp_path):
    (file := tmp_path / "shard").write_bytes(WRITTEN)
    assert list(read_tfrecords(file, 0, 3)) == [b"one", b"", b"three"] and list(read_tfrecords(file, 1, 1)) == [b""]
    assert b"".join(map(framed, [b"one", b"", b"three"])) == WRITTEN
    for place in range(len(WRITTEN)):
        for content in (WRITTEN[:place], WRITTEN[:place] + bytes([WRITTEN[place] ^ 4]) + WRITTEN[place + 1 :]):
            file.write_bytes(content)
            with pytest.raises(gb.UsageError, match="shard is damaged"):
                list(read_tfrecords(file, 0, 3))


def test_versions_splits_and_slices_of_a_prepared_copy(capsys):
    older = prepare("c4/en:2.3.0", train=pages("old"))
    with mock.patch.object(
        text.C4, "_pick_version", lambda *_: tfds.core.Version("3.0.1")
    ):  # today's builder does not know it
        folder = prepare("c4/en", train=pages("a", "b", "c", "é"), validation=pages("held"))
    assert column("tfds:c4/en:2.3.0", "text") == [b"old"]
    for source in ("tfds:c4/en:3.0.1", "tfds:c4/en:3.*.*:train", "tfds:c4/en", "tfds:c4"):
        assert column(source, "text") == [b"a", b"b", b"c", "é".encode()]
    assert "Reading c4/en/3.0.1" in capsys.readouterr().err
    assert column("tfds:c4/en:3.0.1:train[1:3]+validation", "text") == [b"b", b"c", b"held"]
    assert column(held_out_source("tfds:c4/en:3.0.1"), "text") == [b"held"]
    assert dev_splits("tfds:c4/en:3.0.1") == ["validation"]
    assert gb.prepare(tiny.settings("gpt", "tfds:c4/en:3.0.1", holdout=0, seq_len=4))["data"][0]["tokens"] == 5 + 4
    for source, message in [
        ("tfds:c4/en:3.1.0", r"versions there are 2\.3\.0, 3\.0\.1.*too large"),
        ("tfds:c4/en:3.0", "needs three parts"),
        ("tfds:c4/en:3.0.1:test", "no split 'test'; name one of train, validation"),
    ]:
        with pytest.raises(gb.UsageError, match=message):
            TfdsSource(source)
    (older / "features.json").unlink()  # as before TFDS 4
    assert column("tfds:c4/en:2.3.0", "text") == [b"old"]
    (folder / "c4-train.tfrecord-00001-of-00002").unlink()
    with pytest.raises(gb.UsageError, match="tfrecord-00001-of-00002"):
        column("tfds:c4/en:3.0.1", "text")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("c4/en:3.0.1", "too large.*`tfds build c4/en`"),
        ("wikipedia", "too large"),
        ("wmt14_translate/fr-en", "too large"),
        ("cnn_dailymail", "pip install tensorflow"),
        ("race/middle", "pip install tensorflow"),
        ("wsc273", "pip install beautifulsoup4 lxml"),
        ("story_cloze", "Put its files in .*manual.*cloze_test_val__spring2016.csv"),
        ("gleu/sst2", "check the spelling"),
    ],
)
def test_what_preparing_needs_is_said_before_any_download(name, message, root, monkeypatch):
    find = importlib.util.find_spec
    absent = ("tensorflow", "bs4", "lxml")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *more: None if name in absent else find(name, *more))
    with pytest.raises(gb.UsageError, match=message):
        TfdsSource(f"tfds:{name}")
    assert not root.exists()


@pytest.mark.parametrize("cores", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_each_file_of_a_data_set_is_tokenised_on_its_own(cores, tmp_path, monkeypatch):
    monkeypatch.setattr("gptbert.data.tokens.corpus._GROUP_BYTES", 1)
    monkeypatch.setattr("loky.cpu_count", lambda: cores)
    prepare("c4/en", train=pages("one", "two", "three", "four"))
    asked = tiny.settings("gpt", "tfds:c4/en:train[1:]", holdout=0, seq_len=14, batch_size=1, cache=tmp_path / "cache")
    assert gb.inspect(asked)[0]["text"] == "two<|endoftext|>three<|endoftext|>four"
    assert len(list(tmp_path.glob("cache/tokens/*/*.done"))) == 2


def test_the_manuals_benchmarks_read_their_builders_features():
    story = {"context": "Rain fell.", "endings": ["All was dry.", "All was wet."]}
    prepare("story_cloze", validation=[story | {"label": 2}], test=[story | {"label": -1}])
    prepare("piqa", validation=[{"id": "1", "goal": "Dry it", "sol1": "towel", "sol2": "water", "label": 0}])
    questions = {"questions": ["Who?", "Why?"], "answers": ["B", "D"], "options": [list("pqrs"), list("tuvw")]}
    prepare("race", test=[{"article": "A tale.", "example_id": "1", **questions}])
    options = {f"option{n}{kind}": each for n, each in enumerate(["Al", "Bo"], 1) for kind in ("", "_normalized")}
    pronoun = {"pronoun_text": "he", "pronoun_start": 14, "pronoun_end": 16}
    prepare("wsc273", test=[{"text": "Al hit Bo and he fell.", "label": 1, "idx": 0, **pronoun, **options}])
    prepare("lambada", test=[{"passage": "it was a dog\n"}])
    prepare("cnn_dailymail", test=[{"article": "Long.", "highlights": "Short.", "id": "1", "publisher": "cnn"}])
    prepare("natural_questions_open", validation=[{"question": "who", "answer": ["me", "I"]}])
    prepare("wmt14_translate/fr-en", test=[{"fr": "chien", "en": "dog"}])

    def golds(task, name, **options):
        benchmark = named(task, **options)
        items = benchmark.items(Source.of(held_out_source(f"tfds:{name}", benchmark.split)))
        return ["".join(item.pairs()[item.gold]) for item in items]

    assert golds("storycloze", "story_cloze") == ["Rain fell. All was wet."]
    assert golds("piqa", "piqa") == ["Question: Dry it\nAnswer: towel"]
    assert [each[-4:] for each in golds("race", "race")] == ["A: q", "A: w"]
    assert golds("winograd", "wsc273") == ["Al hit Bo and Bo fell."]
    assert golds("lambada", "lambada") == ["it was a dog"]
    assert golds("summarization", "cnn_dailymail") == ["Long.\nTL;DR: Short."]
    assert golds("open-qa", "natural_questions_open") == ["Q: who?\nA: me"]
    assert golds("translation", "wmt14_translate/fr-en", languages=("fr", "en")) == ["chien = dog"]
    with pytest.raises(gb.UsageError, match="label"):
        golds("storycloze", "story_cloze:test")


def test_the_experiments_tasks_read_their_builders_features():
    prepare("sci_tail", train=[{"premise": "p", "hypothesis": "h", "label": "neutral"}])
    assert [each[:2] for each in gb.Classify().read(Source.of("tfds:sci_tail"))] == [(("p", "h"), "neutral")]
    found, none = {"text": ["Oslo"], "answer_start": [7]}, {"text": [], "answer_start": []}
    row = {"id": "1", "title": "", "context": "Née en Oslo", "question": "Where?", "answers": found}
    prepare("squad/v1.1", train=[row])
    prepare("squad/v2.0", train=[row | {"answers": none, "plausible_answers": found, "is_impossible": True}])
    labels = [gb.Span().read(Source.of(f"tfds:squad/{version}"))[0].label for version in ("v1.1", "v2.0")]
    assert labels == [(("Oslo", 7),), ()]


def test_conll_is_prepared_from_its_archive_and_its_empty_example_is_skipped(tmp_path, monkeypatch, capsys):
    lines = "-DOCSTART- -X- -X- O\n\nOslo NNP B-NP B-LOC\nwon VBD B-VP O\n\n"
    serve(monkeypatch, tmp_path, dict.fromkeys(["train.txt", "valid.txt", "test.txt"], lines))
    assert [each.label for each in gb.Tag().read(Source.of("tfds:conll2003:validation"))] == [("B-LOC", "O")]
    assert "skipped 1 of 2 examples" in capsys.readouterr().err
    assert len(list(gb.Tag().read(Source.of("tfds:conll2003:validation", labelled=False)))) == 2


def test_unlabelled_rows_are_skipped_only_where_labels_are_needed(capsys):
    rows = [{"premise": str(index), "hypothesis": "h", "label": label} for index, label in enumerate([0, -1, 2, -1, 1])]
    prepare("snli", train=rows)
    found = gb.Classify().read(Source.of("tfds:snli"))
    assert [each.label for each in found] == ["entailment", "contradiction", "neutral"]
    assert "skipped 2 of 5 examples" in capsys.readouterr().err
    assert len(list(gb.Classify().read(Source.of("tfds:snli", labelled=False)))) == 5
    assert len(column("tfds:snli", "premise", ["premise"])) == 5  # as for a perplexity


def test_hidden_scores_are_refused_and_a_true_minus_one_is_kept(tmp_path, monkeypatch):
    scored = "sentence1\tsentence2\tscore\na\tb\t-1\nc\td\t2.5\n"
    files = {"STS-B/train.tsv": scored, "STS-B/dev.tsv": scored, "STS-B/test.tsv": "sentence1\tsentence2\na\tb\n"}
    serve(monkeypatch, tmp_path, files)
    assert sorted(each.label for each in gb.Regress().read(Source.of("tfds:glue/stsb"))) == [-1, 2.5]
    with pytest.raises(gb.UsageError, match=r"has no label.*for predict"):
        gb.Regress().read(Source.of("tfds:glue/stsb:test"))
    assert len(list(gb.Regress().read(Source.of("tfds:glue/stsb:test", labelled=False)))) == 1


def test_the_archive_gets_the_right_one_of_mnlis_sets(tmp_path, monkeypatch):
    def rows(count):
        return [{"premise": "p", "hypothesis": "h", "label": -1, "idx": index} for index in range(count)]

    prepare("glue/mnli", test_matched=rows(2), test_mismatched=rows(3))
    model, archive = tiny.random_model("bert", layers=1), tmp_path / "glue.zip"
    head = {"linear": {"kernel": np.zeros((16, 3), np.float32), "bias": np.array([0, 1, 0], np.float32)}}
    task = gb.Classify(labels=("entailment", "neutral", "contradiction"))
    model = dataclasses.replace(model, task=task, params=model.params | {"head": head}, seq_len=8)
    with monkeypatch.context() as patch:
        patch.setattr(gb.glue, "_ROWS", {"MNLI-m": (2,), "MNLI-mm": (3,)})
        assert [len(gb.glue.submit(archive, name, model, "tfds:glue/mnli")) for name in gb.glue._ROWS] == [2, 3]
    for name, data, message in [
        ("MNLI-mm", "tfds:glue/mnli", "has 3 rows, and the test set of MNLI-mm has 9,847"),
        ("MNLI-mm", "tfds:glue/mnli:test_matched", "is the other"),
        ("MNLI-m", tmp_path / "test_mismatched.tsv", "is the other"),
        ("MNLI-mm", rows(9796), "The test set of MNLI-m has that many"),
        ("MNLI-m", rows(9815), "The dev set of MNLI-m has that many"),
    ]:
        with pytest.raises(gb.UsageError, match=message):
            gb.glue.submit(archive, name, model, data)
    assert zipfile.ZipFile(archive).read("MNLI-m.tsv") == b"index\tprediction\n0\tneutral\n1\tneutral\n"


SCRIPT = """
import json, sys
import tensorflow_datasets as tfds
tfds.core.utils.gcs_utils._is_gcs_disabled = True

class Pets(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {"text": tfds.features.Text(), "label": tfds.features.ClassLabel(names=["fox", "dog"])}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, manager):
        return {"train": self._generate_examples(40, True), "test": self._generate_examples(4, False)} | {
            "validation": self._generate_examples(10, True)
        }

    def _generate_examples(self, count, labelled):
        for index in range(count):
            text = f"The café has {['a fox', 'a dog'][index % 2]}."
            yield index, {"text": text, "label": index % 2 if labelled else -1}

import gptbert as gb, tiny
out = sys.argv[1]
base = gb.pretrain(tiny.settings("gpt", "tfds:pets", out + "/base", arch=tiny.arch("gpt", layers=1), holdout=0.2))
tuning = dict(model=base.model, train="tfds:pets", epochs=0.5, out=out + "/tuned")
tuned = gb.finetune(gb.Finetune(**tuning))
errors = []
for dev in ("tfds:pets:test", "tfds:pets:nowhere"):
    try:
        gb.finetune(gb.Finetune(dev=dev, **tuning))
    except gb.UsageError as error:
        errors.append(str(error))
tokens = gb.prepare(tiny.settings("gpt", "tfds:pets", holdout=0))["data"][0]["tokens"]
assert "tensorflow" not in sys.modules
print(json.dumps([tokens, tuned.model.task.labels, tuned.count, errors]))
"""


@pytest.mark.slow
def test_pretraining_and_fine_tuning_from_tfds_without_tensorflow(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"TFDS_DATA_DIR": str(tmp_path / "tfds"), "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, tmp_path / "script.py", tmp_path], env=environment)
    tokens, labels, count, errors = json.loads(printed)
    assert tokens == 40 * (len("The café has a fox.".encode()) + 1)
    assert labels == ["fox", "dog"] and count == 10
    assert "has no label" in errors[0] and "nowhere" in errors[1]
