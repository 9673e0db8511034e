"""Released weights from the hub, against transformers and against the values measured with it."""

import numpy as np
import pytest
import tiny
import torch
import transformers
from peer_models import TEXT, assert_close

import gptbert as gb
from gptbert.store.released import locate

QUICK = ["distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"]
OTHERS = [
    "openai-community/gpt2",
    "openai-community/openai-gpt",
    "google-bert/bert-base-uncased",
    "google-bert/bert-base-cased",
    "google-bert/bert-base-chinese",
    "google-bert/bert-base-multilingual-cased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "dslim/bert-base-NER",
    "distilbert/distilbert-base-uncased",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "distilbert/distilbert-base-cased-distilled-squad",
]


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_a_released_model_matches_in_every_layer_and_survives_export_and_import(name, tmp_path):
    model = gb.load(name)
    texts = (TEXT,) if model.config.family == "gpt" else (TEXT, "And a second text.")
    found = model.embed([texts], range(model.config.layers + 1), "token")
    model.export(tmp_path)
    again, outputs = gb.load(tmp_path), []
    tiny.assert_trees_equal(again.params, model.params)
    assert (again.config.__dict__ | {"mlp_width": 0}, again.task) == (
        model.config.__dict__ | {"mlp_width": 0},
        model.task,
    )
    for source in (name, tmp_path):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        peer = getattr(transformers, transformers.AutoConfig.from_pretrained(source).architectures[0]).from_pretrained(
            source
        )
        inputs = tokenizer(*texts, return_tensors="pt")
        if "distilbert" in peer.config.model_type:
            inputs.pop("token_type_ids", None)
        assert tokenizer.convert_ids_to_tokens(inputs["input_ids"][0].tolist()) == found.tokens[0]
        with torch.no_grad():
            outputs.append(peer(**inputs, output_hidden_states=True))
        layers = outputs[-1].hidden_states
        for ours, theirs in zip(np.split(found.vectors[0], len(layers), axis=1), layers, strict=True):
            assert_close(ours, theirs[0])
    assert_close(outputs[1][0], outputs[0][0])
    (tmp_path / "model.safetensors").unlink()


def test_fill_mask_takes_mask_whatever_the_models_spelling():
    name = "FacebookAI/roberta-base"
    (ours,), (own_spelling,) = gb.load(name).fill_mask(
        ["Paris is the [MASK] of France.", "Paris is the <mask> of France."]
    )
    theirs = transformers.pipeline("fill-mask", name)("Paris is the <mask> of France.")
    assert [each["token"] for each in ours] == [each["token_str"].strip() for each in theirs] and ours == own_spelling
    assert [each["probability"] for each in ours] == pytest.approx([each["score"] for each in theirs], abs=1e-4)


def test_blimp_has_the_log_probabilities_of_transformers(real_data):
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    peer = transformers.AutoModelForCausalLM.from_pretrained(name)

    def log_probability(sentence):
        ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer(sentence)["input_ids"]]])
        with torch.no_grad():
            return -peer(ids, labels=ids).loss.item() * (ids.shape[1] - 1)

    found = gb.evaluate(gb.Evaluate(model=name, task="blimp", data=real_data / "blimp/transitive.jsonl.gz", limit=12))
    theirs = np.array([[log_probability(each[side]) for side in ("good", "bad")] for each in found.records])
    np.testing.assert_allclose([each["log_probabilities"] for each in found.records], theirs, atol=2e-3)
    assert found.count == 12 and found.metrics["accuracy"] == pytest.approx(np.mean(theirs[:, 0] > theirs[:, 1]))


def test_beam_search_finds_what_transformers_does():
    name, prompts = "distilbert/distilgpt2", ["The capital of France is", "Once"]
    tokenizer, peer = (
        transformers.AutoTokenizer.from_pretrained(name),
        transformers.AutoModelForCausalLM.from_pretrained(name),
    )
    found = gb.load(name).generate(prompts, 8, beams=4, length_penalty=0.6)
    for prompt, text in zip(prompts, found, strict=True):
        ids = peer.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=8, num_beams=4, length_penalty=0.6)
        assert prompt + text == tokenizer.decode(ids[0], skip_special_tokens=True)


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "google-bert/bert-base-uncased", "google-bert/bert-base-chinese"]
)
def test_released_tokenizers_with_or_without_their_tokenizer_json(name, tmp_path):

    expected = transformers.AutoTokenizer.from_pretrained(name)(TEXT, add_special_tokens=False)["input_ids"]
    for path in locate(name, ["vocab.*", "merges.txt", "tokenizer_config.json"]).iterdir():
        if path.name != "tokenizer.json":
            (tmp_path / path.name).symlink_to(path)
    assert gb.load_tokenizer(name).encode(TEXT) == gb.load_tokenizer(tmp_path).encode(TEXT) == expected


def test_released_gpt2_continues_as_measured():
    model = gb.load("openai-community/gpt2")
    assert model.generate(["The capital of France is"], 12, temperature=0) == [
        " the capital of the French Republic, and the capital of the"
    ]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "google-bert/bert-base-uncased",
            "The man went to the [MASK] to buy some milk.",
            {"store": 0.32844, "fridge": 0.11432},
        ),
        ("google-bert/bert-base-chinese", "北京是中国的[MASK]都。", {"首": 0.90543, "古": 0.05354}),
    ],
)
def test_released_berts_fill_masks_as_measured(name, text, expected):
    found = {guess["token"]: guess["probability"] for guess in gb.load(name).fill_mask([text], top_k=2)[0][0]}
    assert found == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_pretraining_continues_from_released_weights(tmp_path):
    name, text = "distilbert/distilgpt2", "The man went to the store to buy some milk. Then he went home."
    (tmp_path / "train.txt").write_text(text * 5)
    (tmp_path / "held.txt").write_text(text)
    files = {"data": tmp_path / "train.txt", "validation": tmp_path / "held.txt", "out": tmp_path / "run"}
    result = gb.pretrain(gb.Pretrain(model=name, **files, steps=1, batch_size=1, seq_len=24, lr=0))
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(name)(text + "<|endoftext|>")["input_ids"]])
    expected = transformers.AutoModelForCausalLM.from_pretrained(name)(ids, labels=ids).loss.item()
    assert result.validation_loss == pytest.approx(expected, abs=1e-4)
