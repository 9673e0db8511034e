"""Our benchmarks, backend and metrics against lm-eval, seqeval and sacreBLEU."""

import json
from pathlib import Path
from xml.etree import ElementTree

import datasets
import lm_eval
import pytest
import sacrebleu
import seqeval.metrics
import texts
import tiny
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from lm_eval.api.instance import Instance
from lm_eval.api.task import ConfigurableTask
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from lm_eval.tasks.wikitext.preprocess_wikitext import wikitext_detokenizer
from lm_eval.tasks.wsc273 import utils as wsc273

import gptbert as gb
from gptbert.data.io.source import Source
from gptbert.metrics.entities import score_entities
from gptbert.metrics.generated import score_texts
from gptbert.prompting.harness import HarnessModel
from gptbert.prompting.perplexity import detokenised

quick = settings(max_examples=60, deadline=None, derandomize=True)


@pytest.fixture(scope="module")
def backends(corpus, tmp_path_factory):
    tokenizer, folder = gb.train_tokenizer(corpus, "bpe", 400), tmp_path_factory.mktemp("exported")
    config = tiny.arch("gpt", vocab_size=len(tokenizer))
    gb.Model(config, tiny.random_params(config), tokenizer).export(folder)
    return folder, HarnessModel(folder), HFLM(str(folder), device="cpu")


def test_each_kind_of_request_gives_what_the_harness_gives_with_transformers(backends):
    def both(kind, *requests):
        return [getattr(backend, kind)([Instance(kind, {}, each, 0) for each in requests]) for backend in backends[1:]]

    long = texts.document(0, 12)
    ours, theirs = both("loglikelihood", ("the lazy ", "dog"), ("", "a fox"), (long, " the river"), ("a", " b"))
    assert ours == [(pytest.approx(value, abs=1e-4), greedy) for value, greedy in theirs]
    ours, theirs = both("loglikelihood_rolling", (long,), ("a dog",))
    assert ours == pytest.approx(theirs, rel=1e-5)
    ours, theirs = both(
        "generate_until", *((prompt, {"until": ["e"], "max_gen_toks": 6}) for prompt in ("the dog", long))
    )
    assert ours == theirs


def test_piqa_scores_as_the_harness_scores_it(backends, tmp_path, monkeypatch):
    rows = [
        {"goal": a, "sol1": f"{b} ", "sol2": f"the {c}", "label": len(b) % 2}
        for a, b, c in zip(*(texts.WORDS[k:] for k in range(3)), strict=False)
    ]
    (path := tmp_path / "valid.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "own_piqa",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(path)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{goal}}\nAnswer:",
        "doc_to_choice": "{{[sol1, sol2]}}",
        "doc_to_target": "label",
    }
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    ours = gb.evaluate(gb.Evaluate(model=backends[0], task="piqa", data=path))
    for model, arguments in [("gptbert", {"pretrained": str(backends[0])}), (backends[2], None)]:
        found = lm_eval.simple_evaluate(
            model, arguments, tasks=[task], task_manager=TaskManager(include_defaults=False)
        )
        theirs = found["results"]["own_piqa"]
        assert (theirs["acc,none"], theirs["acc_norm,none"], theirs["acc_stderr,none"]) == pytest.approx(
            (ours.metrics["accuracy"], ours.metrics["accuracy_per_character"], ours.standard_errors["accuracy"])
        )


@pytest.mark.slow
def test_wsc273_differs_from_the_published_score_by_the_harness_doubling_a_space(real_data):
    schemas, name = [], "HuggingFaceTB/SmolLM2-135M"
    for schema in ElementTree.parse(real_data / "wsc/WSCollection.xml").findall("schema")[:273]:
        before, pronoun, after = (" ".join(schema.findtext(f"text/{tag}").split()) for tag in ("txt1", "pron", "txt2"))
        text = f"{before} {pronoun}{' ' * (after[0] not in '.,;:!?')}{after}"
        options = [" ".join(each.text.split()) for each in schema.iter("answer")]
        label = "AB".index(schema.findtext("correctAnswer").strip()[0])
        schemas.append(
            {"text": text, "pronoun": pronoun, "pronoun_loc": len(before) + 1, "options": options, "label": label}
        )
    task = yaml.load(Path(wsc273.__file__).with_name("default.yaml").read_text(), yaml.BaseLoader)
    task = {field: task[field] for field in ("task", "output_type", "doc_to_text", "doc_to_target", "doc_to_choice")}
    task |= {"custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(schemas)}, "test_split": "test"}
    task |= {"process_docs": wsc273.process_doc}
    peer = HFLM(name, device="cpu", dtype="float32", batch_size=16)

    def harness(**changes):
        found = lm_eval.evaluate(peer, {"wsc273": ConfigurableTask(config=task | changes)}, bootstrap_iters=0)
        return found["results"]["wsc273"]["acc,none"]

    ours = gb.evaluate(gb.Evaluate(model=name, task="winograd", data=real_data / "wsc")).metrics["accuracy"]
    assert ours == pytest.approx(harness(target_delimiter=""), abs=1.1 / 273)
    assert harness() == pytest.approx(0.597, abs=3.1 / 273)  # Ettin's table


def test_the_wikitext_detokeniser(real_data):
    benchmark = gb.prompting.WikiText()
    articles = list(benchmark.texts(Source.of(real_data / "wikitext2_raw/wiki.test.raw")))
    assert len(articles) == 62
    assert all(
        detokenised(text, benchmark.detokeniser()[1]) == wikitext_detokenizer({"page": text}) for text in articles
    )


TAGS = st.sampled_from(["O", *(f"{role}-{kind}" for role in "BIES" for kind in ("a", "b-c"))])


@quick
@given(st.lists(st.lists(st.tuples(TAGS, TAGS), min_size=1, max_size=9), min_size=1, max_size=1))
def test_entity_f1(sentences):
    predicted, gold = ([[pair[side] for pair in each] for each in sentences] for side in (0, 1))
    assert score_entities(predicted, gold).metrics["f1"] == pytest.approx(
        seqeval.metrics.f1_score(gold, predicted, zero_division=0)
    )


def test_bleu():
    gold = texts.document(0, 20).split(". ")
    found = [" ".join(text.split()[index % 3 :]) + ", it was." * (index % 2) for index, text in enumerate(gold)]
    assert score_texts("bleu", found, [[text] for text in gold]).metrics["bleu"] == pytest.approx(
        sacrebleu.corpus_bleu(found, [gold]).score / 100
    )
