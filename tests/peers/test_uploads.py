"""The less usual uploads of BERT and GPT-2, made here with random weights."""

import json
import os
import pathlib

import numpy as np
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from peer_models import assert_close, randomised

import gptbert as gb
from gptbert.cli.main import main

WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "The", "the", "dog", "fox", "ran", "far", "query"]
IDS = np.array([[2, 6, 7, 9, 10, 3]])
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 20,
}


def uploaded(folder, name, /, **options):
    kind = getattr(transformers, name)
    peer = randomised(kind(kind.config_class(**SIZES | options)))
    peer.save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    return peer


def rewrite(file, change):
    file.write_text(json.dumps(change(json.loads(file.read_text()))))


@pytest.mark.parametrize(
    ("name", "options", "removed"),
    [
        ("CamembertForMaskedLM", {"type_vocab_size": 1}, []),
        ("RobertaForMaskedLM", {"type_vocab_size": 1}, ["model_type"]),
        ("BertForPreTraining", {"language": "fi", "name": "ours"}, ["model_type", "architectures"]),
        ("GPT2LMHeadModel", {"activation_function": "gelu_accurate"}, ["model_type", "architectures"]),
        ("DistilBertForMaskedLM", {"activation": "gelu_python"}, ["model_type", "architectures"]),
    ],
)
def test_logits(name, options, removed, tmp_path):
    peer = uploaded(tmp_path, name, **options)
    rewrite(tmp_path / "config.json", lambda source: {key: source[key] for key in source.keys() - removed})
    assert_close(gb.load(tmp_path).logits(IDS), peer(torch.tensor(IDS))[0])


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("BertForMaskedLM", "hidden_act"),
        ("DistilBertForMaskedLM", "activation"),
        ("GPT2LMHeadModel", "activation_function"),
    ],
)
def test_relu_comes_from_there_and_goes_back(name, option, tmp_path):
    expected = uploaded(tmp_path / "given", name, **{option: "relu"})(torch.tensor(IDS))[0]
    (model := gb.load(tmp_path / "given")).export(tmp_path / "back")
    assert_close(model.logits(IDS), expected)
    assert torch.equal(getattr(transformers, name).from_pretrained(tmp_path / "back")(torch.tensor(IDS))[0], expected)


def test_robertas_head_has_the_exact_gelu_whatever_the_blocks_have(tmp_path):
    peer = uploaded(tmp_path, "RobertaForMaskedLM", hidden_act="gelu_new")
    np.testing.assert_allclose(gb.load(tmp_path).logits(IDS), peer(torch.tensor(IDS))[0].detach(), atol=2e-5)


def test_roberta_with_relu_has_no_language_model_head_here(tmp_path):
    peer = uploaded(tmp_path, "RobertaForMaskedLM", hidden_act="relu")
    model = gb.load(tmp_path)
    assert_close(model.embed(["the dog ran far"], pooling="token").vectors, peer.roberta(torch.tensor(IDS))[0])
    with pytest.raises(gb.UsageError, match="language-model head"):
        model.logits(IDS)


@pytest.mark.parametrize("family", ["Bert", "Camembert"])
def test_a_multi_label_head(family, tmp_path):
    options = {"problem_type": "multi_label_classification", "id2label": dict(enumerate(["joy", "fear", "awe"]))}
    peer = uploaded(tmp_path, f"{family}ForSequenceClassification", **options)
    (found,), expected = gb.load(tmp_path).predict(["the dog ran far"]), peer(torch.tensor(IDS))[0][0].sigmoid()
    assert_close([found["probabilities"][label] for label in ("joy", "fear", "awe")], expected)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_pickle_gives_its_tensors_when_allowed_and_runs_no_code(dtype, tmp_path, monkeypatch):
    peer = uploaded(folder := tmp_path / "old", "BertForPreTraining").to(dtype)
    (folder / "model.safetensors").unlink()
    torch.save(peer.state_dict(), folder / "pytorch_model.bin", _use_new_zipfile_serialization=dtype != torch.float32)
    main(["export", "--model", str(folder), "--allow-pickle", "--out", str(tmp_path / "new")])
    assert gb.load(tmp_path / "new").stored_as == str(dtype).removeprefix("torch.")
    assert_close(gb.load(tmp_path / "new").logits(IDS), peer.float()(torch.tensor(IDS))[0])
    with pytest.raises(gb.UsageError, match="--allow-pickle"):
        gb.load(folder)
    monkeypatch.setitem(os.environ, "GPTBERT_ALLOW_PICKLE", "1")
    tiny.assert_trees_equal(gb.load(folder).params, gb.load(tmp_path / "new").params)
    torch.save({"weight": Trap(tmp_path / "sprung")}, folder / "pytorch_model.bin")
    with pytest.raises(gb.UsageError, match="more than named tensors"):
        gb.load(folder)
    assert not (tmp_path / "sprung").exists()


def test_every_pooling_mode_a_dense_module_and_a_prompt(tmp_path):
    peer, dense = uploaded(tmp_path, "BertModel"), randomised(torch.nn.Linear(6 * 16, 5))
    switches = ["lasttoken", "cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens"]
    paths = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Normalize": "Normalize"}
    files = {
        "modules.json": [
            {"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in paths.items()
        ],
        "1_Pooling/config.json": {f"pooling_mode_{switch}": True for switch in switches},
        "2_Dense/config.json": {"bias": True, "activation_function": "torch.nn.modules.activation.Tanh"},
        "sentence_bert_config.json": {"do_lower_case": True},
        "tokenizer_config.json": {"model_max_length": 6},
        "config_sentence_transformers.json": {"prompts": {"q": "query "}, "default_prompt_name": "q"},
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content))
    dense.weight.data /= 10
    safetensors.torch.save_file(dense.state_dict(prefix="linear."), tmp_path / "2_Dense/model.safetensors")
    found = gb.load(tmp_path).embed(["The dog ran far", "fox"], pooling="sentence-transformers").vectors
    for vector, ids in zip(found, ([2, 11, 6, 7, 9, 3], [2, 11, 8, 3]), strict=True):
        states, places = peer(torch.tensor([ids]))[0][0], torch.arange(1.0, len(ids) + 1)
        means = [states.mean(0), states.sum(0) / len(ids) ** 0.5, places @ states / places.sum()]
        expected = dense(torch.cat([states[0], states.amax(0), *means, states[-1]])).tanh()
        assert_close(vector, expected / expected.norm())
