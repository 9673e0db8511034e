"""The released ModernBERT-base, SmolLM2-135M and pythia-70m, and their tokenizers, against transformers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers
from peer_models import TEXT, assert_close, opened

import gptbert as gb
from gptbert.inference.predicting import Encoded

MODERNBERT, SMOLLM, PYTHIA = "answerdotai/ModernBERT-base", "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m"
TEXTS = [TEXT, "cafe\u0301 A\u030a ﬁ", "a" + " " * 30 + "b   c \n\n    d  ", " 12345 |||EMAIL_ADDRESS||| x", "\r\n\t"]
pytestmark = pytest.mark.slow


def with_tokenizer(arch, name):
    """A tiny model that uses the released tokenizer as its files declare."""
    return tiny.random_model(arch, gb.load_tokenizer(name), layers=1, context=64)


@pytest.mark.parametrize(("arch", "name"), [("bert-modern", MODERNBERT), ("gpt-modern", SMOLLM), ("gpt", PYTHIA)])
def test_a_tokenizer_gives_the_same_ids_also_after_export(arch, name, tmp_path):
    model, theirs = with_tokenizer(arch, name), transformers.AutoTokenizer.from_pretrained(name)
    model.export(tmp_path)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert theirs.special_tokens_map.items() <= exported.special_tokens_map.items()
    for texts in [*([text] for text in TEXTS), TEXTS[:2]]:
        for ours in (model.tokenizer, gb.load_tokenizer(tmp_path)):
            assert ours(*texts)["input_ids"][0].tolist() == theirs(*texts)["input_ids"] == exported(*texts)["input_ids"]
        assert ours.decode(ours.encode(texts[0])) == theirs.decode(
            theirs.encode(texts[0], add_special_tokens=False), clean_up_tokenization_spaces=False
        )
    assert dict(exported("a  [MASK] b", "c")) == dict(theirs("a  [MASK] b", "c"))


def test_a_tagger_exports_with_the_prefix_space_that_training_used(tmp_path):
    words = ["Owl", "naps", "cafe\u0301", "a2"]
    train, start = [(words, ["B-BIRD", "O", "O", "B-BUG"])], with_tokenizer("bert-modern", MODERNBERT)
    model = gb.finetune(gb.Finetune(model=start, task=gb.Tag(), train=train, epochs=1, out=tmp_path / "run")).model
    model.export(tmp_path / "out")
    tokenizer, peer = opened(tmp_path / "out")
    (row,) = Encoded.of(model, [model.task.example(words, "")], "inputs").rows
    assert type(peer).__name__ == "ModernBertForTokenClassification"
    assert tokenizer(words, is_split_into_words=True)["input_ids"] == row.arrays["tokens"].tolist()
    assert tokenizer(" ".join(words))["input_ids"] == row.arrays["tokens"].tolist()
    assert gb.load(tmp_path / "out").predict([words]) == model.predict([words])


def assert_same_logits_also_after_export(model, name, text, folder):
    inputs = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")["input_ids"]
    found = model.logits(inputs.numpy())
    model.export(folder)
    for source in (name, folder):
        kind = getattr(transformers, transformers.AutoConfig.from_pretrained(source).architectures[0])
        with torch.no_grad():
            assert_close(
                found, kind.from_pretrained(source, dtype=torch.float32)(inputs).logits[..., : found.shape[-1]]
            )
    (folder / "model.safetensors").unlink()


def test_modernbert_fills_masks_as_measured_past_its_window(real_data, tmp_path):
    model, play = gb.load(MODERNBERT), next(real_data.glob("*shakespeare*/*.txt")).read_text()[:2000]
    for text, expected in {
        "The capital of France is [MASK].": {"Paris": 0.92334, "Lyon": 0.03595},
        "The capital of France is   [MASK].": {"Paris": 0.92334, "Lyon": 0.03595},
        f"{play} [MASK].": {"andidate": 0.12037, "ritic": 0.11384},
    }.items():
        found = {guess["token"]: guess["probability"] for guess in model.fill_mask(text, top_k=2)[0]}
        assert found == pytest.approx(expected, abs=1e-3)
    assert_same_logits_also_after_export(model, MODERNBERT, play[:700], tmp_path)


@pytest.mark.parametrize(("name", "accuracy", "perplexity"), [(SMOLLM, 0.38, 26.82), (PYTHIA, 0.23, 119.59)])
def test_a_decoder_scores_lambada_as_measured(name, accuracy, perplexity, real_data, tmp_path):
    model = gb.load(name)
    found = gb.evaluate(
        gb.Evaluate(model=model, task="lambada", data=next(real_data.glob("lambada/*test*")), limit=100)
    )
    assert found.metrics["accuracy"] == pytest.approx(accuracy)
    assert found.metrics["perplexity"] == pytest.approx(perplexity, rel=0.005)
    assert_same_logits_also_after_export(model, name, TEXT, tmp_path)


def test_smollm_continues_as_measured():
    found = gb.load(SMOLLM).generate("The capital of France is", 12, temperature=0)
    assert found == " the capital of the country.\n\nThe capital of France"


IN_VERSION_4 = """
import json, sys, transformers
assert transformers.__version__.startswith("4.51"), transformers.__version__
found = []
for folder in sys.argv[2:]:
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"], report
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(sys.argv[1], return_tensors="pt")
    found.append([inputs["input_ids"].tolist(), model(**inputs).logits.tolist()])
print(json.dumps(found))
"""


@pytest.mark.skipif("GPTBERT_TRANSFORMERS_4" not in os.environ, reason="`make test-full` installs transformers 4.51")
def test_exports_give_the_same_ids_and_logits_in_transformers_4(corpus, tmp_path):
    """BabyLM's evaluation has that version."""
    tokenizer, text = gb.train_tokenizer(corpus, "bpe", 400), "The lazy dog jumps over a naïve fox, twice."
    local = {"layers": 4, "window": 3, "global_every": 3, "rope_base": 500.0, "local_rope_base": 20.0}
    models = {
        "llama": tiny.random_model("gpt-modern", tokenizer, kv_heads=1, rope_base=50.0),
        "qwen3": tiny.random_model("gpt-modern", tokenizer, qk_norm=True, head_width=4),
        "gpt_neox": tiny.random_model("gpt", tokenizer, positions="rope", rope_fraction=0.5, rope_base=50.0),
        "modernbert": tiny.random_model("bert-modern", tokenizer, **local),
    }
    for kind, model in models.items():
        model.export(tmp_path / kind)
        assert json.loads((tmp_path / kind / "config.json").read_text())["model_type"] == kind
    path = {"PYTHONPATH": str(Path(os.environ["GPTBERT_TRANSFORMERS_4"]).absolute())}
    command = [sys.executable, "-c", IN_VERSION_4, text, *(tmp_path / kind for kind in models)]
    printed = subprocess.run(command, env=os.environ | path, stdout=subprocess.PIPE, check=True).stdout
    for model, (ids, logits) in zip(models.values(), json.loads(printed), strict=True):
        framed = model.tokenizer(text, add_special_tokens=model.config.family == "bert")["input_ids"]
        assert ids == framed.tolist()
        np.testing.assert_allclose(model.logits(ids), logits, atol=1e-4)
