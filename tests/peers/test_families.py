"""Llama, Qwen3, EuroBERT, GPT-NeoX and ModernBERT against transformers, on random weights and in both directions."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import tiny
import torch
import transformers
from peer_models import arrays, assert_close, converted, head_logits, opened, randomised

import gptbert as gb
from gptbert.hub.families import FAMILIES
from gptbert.store.weights import flatten

SIZES = {"vocab_size": 259, "hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 40}
SIZES |= {"max_position_embeddings": 32, "pad_token_id": None, "bos_token_id": 256, "eos_token_id": 256}
PATTERN = {"local_attention": 6, "global_rope_theta": 500.0, "local_rope_theta": 20.0, "pad_token_id": 258}
PATTERN |= {"cls_token_id": 257, "sep_token_id": 256}
OPTIONS = {
    "llama": {"num_key_value_heads": 2, "rope_theta": 50.0, "attention_bias": True, "mlp_bias": True},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 6, "tie_word_embeddings": True},
    "eurobert": {"num_key_value_heads": 2, "classifier_pooling": "mean", "mask_token_id": 258},
    "gpt_neox": {"rotary_pct": 0.5, "rotary_emb_base": 30},
    "modernbert": PATTERN | {"num_hidden_layers": 4, "classifier_pooling": "mean"},
    "modernbert-decoder": PATTERN | {"num_hidden_layers": 3, "global_attn_every_n_layers": 2},
}
TEXT = "a dog jumps"
TOKENS = np.random.default_rng(0).integers(0, 256, (2, 13))


def released(kind, ending, folder, **changes):
    """transformers' model, saved with a vocabulary of bytes."""
    family = FAMILIES[kind]
    tiny.random_model(family.base.family, layers=1).export(folder)
    config = transformers.AutoConfig.for_model(kind, **{"num_hidden_layers": 2} | SIZES | OPTIONS[kind] | changes)
    peer = randomised(getattr(transformers, family.name + ending)(config))
    peer.save_pretrained(folder)
    return peer


@pytest.mark.parametrize("kind", OPTIONS)
def test_logits_and_gradients_and_the_way_back(kind, tmp_path):
    is_decoder = FAMILIES[kind].base.attention == "causal"
    peer = released(kind, "ForCausalLM" if is_decoder else "ForMaskedLM", tmp_path / "in")
    model, lengths = gb.load(tmp_path / "in"), np.array([13, 8])
    real = np.arange(13) < lengths[:, None]
    inputs = {"input_ids": torch.tensor(TOKENS), "attention_mask": torch.tensor(real)}
    expected = peer(**inputs).logits[real]
    expected.sin().mean().backward()

    def loss(params):
        logits = model.network().run(params, lambda network: network.logits(network(TOKENS, lengths)))[real]
        return jax.numpy.sin(logits).mean(), logits

    gradients, logits = jax.jit(jax.grad(loss, has_aux=True))(model.params)
    assert_close(logits, expected)
    theirs = flatten(converted(peer, ((name, each.grad) for name, each in peer.named_parameters()))[1])
    assert theirs.keys() == flatten(gradients).keys()
    for name, gradient in flatten(gradients).items():
        np.testing.assert_allclose(gradient, theirs[name], atol=1e-6, rtol=1e-3, err_msg=name)

    model.export(tmp_path / "out")
    again = opened(tmp_path / "out")[1]
    assert type(again) is type(peer)
    tiny.assert_trees_equal(arrays(again.state_dict().items()), arrays(peer.state_dict().items()))
    assert_close(logits, again(**inputs).logits[real])


@pytest.mark.parametrize(
    "kind", ["llama", "modernbert-decoder", *(pytest.param(k, marks=pytest.mark.slow) for k in ("qwen3", "gpt_neox"))]
)
def test_generating_with_the_kv_cache(kind, tmp_path):
    peer = released(kind, "ForCausalLM", tmp_path)
    model, ids = gb.load(tmp_path), list(TEXT.encode())
    for _ in range(8):
        ids.append(int(peer(torch.tensor([ids])).logits[0, -1].argmax()))
    assert 256 not in ids
    assert TEXT + model.generate(TEXT, 8, temperature=0) == model.tokenizer.decode(ids)


HEADS = [(kind, ending) for kind in OPTIONS for ending, own in FAMILIES[kind].classes.items() if "head/linear" in own]
QUICK = [("llama", "ForSequenceClassification"), ("modernbert", "ForTokenClassification")]


@pytest.mark.parametrize(
    ("kind", "ending"), [each if each in QUICK else pytest.param(*each, marks=pytest.mark.slow) for each in HEADS]
)
def test_a_released_head_predicts_the_same_and_goes_back(kind, ending, tmp_path):
    labels = {0: "O", 1: "B-X"} | ({} if "Question" in ending else {2: "I-X"})
    peer = released(kind, ending, tmp_path / "in", id2label=labels)
    model = gb.load(tmp_path / "in")
    given = {"ForQuestionAnswering": ("who", TEXT), "ForMultipleChoice": ("a", ["dog", "fox"])}.get(ending, TEXT)
    model.export(tmp_path / "out")
    tokenizer, again = opened(tmp_path / "out")
    if ending == "ForMultipleChoice":
        inputs = {name: ids[None] for name, ids in tokenizer(["a", "a"], given[1], return_tensors="pt").items()}
    else:
        inputs = tokenizer(*([given] if given == TEXT else given), return_tensors="pt")
    for each in (peer, again):
        output = each(**inputs)
        expected = torch.stack([output.start_logits, output.end_logits], -1) if "Question" in ending else output.logits
        assert_close(head_logits(model, given), expected[0])


def finetuned(model, folder, task=None):
    train = [("a dog", "a fox", "x"), ("the fox", "jumps", "y"), ("a", "b", "z")]
    return gb.finetune(gb.Finetune(model=model, task=task or gb.Classify(), train=train, epochs=2, lr=0.01, out=folder))


def assert_same_probabilities_there(model, folder, name):
    model.export(folder)
    (tokenizer, peer), pairs = opened(folder), [("the dog", "a fox"), ("a", "dog")]
    assert type(peer).__name__ == name
    expected = peer(**tokenizer(*map(list, zip(*pairs, strict=True)), padding=True, return_tensors="pt")).logits
    for each in (model, gb.load(folder)):
        assert_close([list(one["probabilities"].values()) for one in each.predict(pairs)], expected.softmax(1))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gpt_neox", "modernbert-decoder"])
def test_a_fine_tuned_decoder_exports_with_its_input_format(kind, tmp_path):
    released(kind, "ForCausalLM", tmp_path / "in")
    model = finetuned(tmp_path / "in", tmp_path / "run").model
    assert_same_probabilities_there(model, tmp_path / "out", f"{FAMILIES[kind].name}ForSequenceClassification")


@pytest.mark.parametrize(
    ("kind", "name", "mean"),
    [
        ("llama", "EuroBert", False),
        pytest.param("llama", "EuroBert", True, marks=pytest.mark.slow),
        pytest.param("modernbert-decoder", "ModernBert", False, marks=pytest.mark.slow),
    ],
)
def test_a_decoder_made_bidirectional_exports_as_an_encoder(kind, name, mean, tmp_path):
    released(kind, "ForCausalLM", tmp_path / "in", attention_bias=False, mlp_bias=False)
    model = gb.load(tmp_path / "in").with_config(attention="bidirectional", mean_pooled=mean)
    model.export(tmp_path / "lm")
    tokenizer, peer = opened(tmp_path / "lm")
    inputs = tokenizer("a dog [MASK]s high", return_tensors="pt")
    expected = peer(**inputs).logits[inputs["input_ids"] == tokenizer.mask_token_id][0].softmax(0).max()
    assert type(peer).__name__ == f"{name}ForMaskedLM" and "is_causal" not in peer.config.to_dict()
    assert_close(model.fill_mask("a dog [MASK]s high")[0][0]["probability"], expected)
    linear = {"kernel": np.random.default_rng(0).normal(size=(32, 3)).astype(np.float32)}
    head = {"task": gb.Classify(labels=("x", "y", "z")), "params": model.params | {"head": {"linear": linear}}}
    tuned = dataclasses.replace(model, **head)
    assert_same_probabilities_there(tuned, tmp_path / "tuned", f"{name}ForSequenceClassification")


def test_the_flat_spelling_is_written(tmp_path):
    """transformers 4 would ignore the nested one, and take its default bases."""
    released("modernbert", "ForMaskedLM", tmp_path / "in", global_attn_every_n_layers=2)
    assert "rope_parameters" in json.loads((tmp_path / "in/config.json").read_text())
    gb.load(tmp_path / "in").export(tmp_path / "out")
    written = json.loads((tmp_path / "out/config.json").read_text())
    assert written.items() >= {"global_attn_every_n_layers": 2, "local_attention": 6, "local_rope_theta": 20}.items()
