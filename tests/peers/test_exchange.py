"""Models go to transformers and come from it, with their tokenizers and heads."""

import dataclasses

import flax.serialization
import lora
import numpy as np
import pytest
import safetensors.numpy
import texts
import tiny
import torch
import transformers
from flax import traverse_util
from peer_models import TEXT, assert_close, head_logits, opened, randomised

import gptbert as gb

KINDS = {
    "bert": {},
    "roberta": {"position_offset": 1, "pair_separators": 2, "segments": 1},
    "distilbert": {"segments": 0, "pooler_activation": "relu"},
}


def own_model(family, tokenizer, **changes):
    config = tiny.arch(family, vocab_size=len(tokenizer), context=128, **changes)
    return gb.Model(config, tiny.random_params(config), tokenizer)


@pytest.mark.parametrize(
    ("family", "kind", "changes"),
    [
        ("gpt", "bpe", {"bias": False, "activation": "gelu"}),
        ("gpt", "sentencepiece", {"tied_output": False}),
        ("gpt", "bytes", {"norm_position": "post", "mlp_width": None}),
        ("bert", "wordpiece", {"tied_output": False}),
        ("bert", "bpe", KINDS["distilbert"]),
        ("bert", "wordpiece", KINDS["roberta"]),
    ],
)
def test_our_language_models_give_the_same_ids_and_logits_there(family, kind, changes, corpus, tmp_path):
    vocabulary = gb.load_tokenizer("bytes") if kind == "bytes" else gb.train_tokenizer(corpus, kind, 400)
    model = own_model(family, vocabulary, **changes).add_tokens(["dogs"])
    model.export(tmp_path)
    tokenizer, peer = opened(tmp_path)
    long = (corpus / "003.txt").read_text()
    assert tokenizer(long, add_special_tokens=False)["input_ids"] == model.tokenizer.encode(long)
    inputs, ids = tokenizer(TEXT, return_tensors="pt"), model.tokenizer.encode(TEXT)
    ids = ids if family == "gpt" else [model.tokenizer.specials["cls"], *ids, model.tokenizer.specials["end"]]
    assert (
        inputs["input_ids"][0].tolist()
        == ids
        == [*ids[: family == "bert"], *gb.load_tokenizer(tmp_path).encode(TEXT), *ids[-1:] * (family == "bert")]
    )
    assert_close(model.logits([ids]), peer(**inputs)[0])


HEADS = {
    "classify": (gb.Classify(labels=("z", "Yes", "no")), ("the lazy dog", "a fox")),
    "multi-label": (gb.MultiLabel(labels=("z", "Yes", "no")), ("the lazy dog", "a fox")),
    "regress": (gb.Regress(), ("the lazy dog", "a fox")),
    "choice": (gb.Choice(), ("the dog", ["jumps", "walked"])),
    "span": (gb.Span(), ("the dog", "a fox jumps over")),
    "tag": (gb.Tag(labels=("O", "B-X", "I-X")), ["the", "lazier", "dog"]),
}


@pytest.mark.parametrize(
    ("kind", "name"),
    [(kind, name) for kind in KINDS for name in HEADS if kind == "bert" or name in ("classify", "choice")],
)
def test_a_head_predicts_the_same_there_and_comes_back(kind, name, corpus, tmp_path):
    (task, given), model = (
        HEADS[name],
        own_model("bert", gb.train_tokenizer(corpus, "wordpiece", 400), layers=1, **KINDS[kind]),
    )
    draws = np.random.default_rng(1)
    head = {
        "kernel": draws.normal(size=(16, task.width)).astype(np.float32),
        "bias": draws.normal(size=task.width).astype(np.float32),
    }
    model = dataclasses.replace(model, task=task, seq_len=20, params=model.params | {"head": {"linear": head}})
    model.export(tmp_path)
    tokenizer, peer = opened(tmp_path)
    if name == "choice":
        pairs = tokenizer([given[0]] * 2, given[1], padding=True, return_tensors="pt")
        output = peer(**{key: value[None] for key, value in pairs.items()})
    else:
        output = peer(
            **tokenizer(*([given] if name == "tag" else given), is_split_into_words=name == "tag", return_tensors="pt")
        )
    assert_close(head_logits(model, given), torch.stack(output[:2], -1)[0] if name == "span" else output.logits[0])
    assert tuple(peer.config.id2label.values()) == getattr(task, "labels", tuple(peer.config.id2label.values()))
    again = gb.load(tmp_path)
    assert again.predict([given]) == model.predict([given]) and (again.task, again.seq_len) == (task, 20)


@pytest.mark.parametrize("name", ["GPT2ForSequenceClassification", "GPT2ForTokenClassification"])
def test_gpt2s_heads_come_from_there_in_shards(name, tmp_path):
    own_model("gpt", gb.load_tokenizer("bytes"), layers=1).export(tmp_path)
    peer = randomised(getattr(transformers, name).from_pretrained(tmp_path, id2label={0: "O", 1: "B-X", 2: "I-X"}))
    (tmp_path / "model.safetensors").unlink()
    peer.save_pretrained(tmp_path, max_shard_size="10KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    text = "a dog" if "Sequence" in name else " a dog"
    assert_close(head_logits(gb.load(tmp_path), "a dog"), peer(torch.tensor([list(text.encode())])).logits[0])


@pytest.mark.parametrize("family", ["gpt", "bert"])
def test_flax_msgpack(family, tmp_path):
    """transformers 5 writes none. In version 4's, a matrix is a transposed kernel unless it is a table."""
    model = own_model(family, gb.load_tokenizer("bytes"))
    model.export(tmp_path)
    peer, tree = opened(tmp_path)[1], {}
    for name, tensor in safetensors.numpy.load_file(tmp_path / "model.safetensors").items():
        path, _, leaf = name.rpartition(".")
        if leaf == "weight":
            leaf = {torch.nn.Embedding: "embedding", torch.nn.LayerNorm: "scale"}.get(
                type(peer.get_submodule(path)), "kernel"
            )
        tree[(*path.split("."), leaf)] = tensor.T if leaf == "kernel" else tensor
    expected = gb.load(tmp_path).params
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "flax_model.msgpack").write_bytes(flax.serialization.to_bytes(traverse_util.unflatten_dict(tree)))
    tiny.assert_trees_equal(gb.load(tmp_path).params, expected)


def test_attention_weights(tmp_path):
    model = own_model("bert", gb.load_tokenizer("bytes"), layers=11)
    model.export(tmp_path)
    peer = transformers.AutoModel.from_pretrained(tmp_path, attn_implementation="eager")
    expected = peer(torch.tensor([[257, *b"a dog", 256]]), output_attentions=True).attentions
    assert_close(model.embed(["a dog"], attention=True).attention[0], torch.cat(expected))


def test_a_multi_label_model_from_there_has_the_same_loss(tmp_path):
    tiny.random_model("bert", layers=1).export(tmp_path / "base")
    peer = transformers.BertForSequenceClassification.from_pretrained(
        tmp_path / "base", problem_type="multi_label_classification", id2label=dict(enumerate("cab"))
    )
    randomised(peer).save_pretrained(tmp_path / "base")
    model = gb.load(tmp_path / "base")
    options = {"task": gb.MultiLabel(), "train": [("dog", ["c", "b"])], "keep_head": True, "dropout": 0, "epochs": 1}
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")("dog", return_tensors="pt")
    expected = peer(**inputs, labels=torch.tensor([[1.0, 0, 1]]))
    assert gb.finetune(gb.Finetune(model=model, out=tmp_path / "run", **options)).loss == pytest.approx(
        expected.loss.item(), rel=1e-4
    )
    assert_close(list(model.predict(["dog"])[0]["probabilities"].values()), expected.logits[0].sigmoid())


def test_a_merged_lora_model_gives_the_unmerged_ones_probabilities_there(tmp_path):
    tiny.random_model("bert", layers=1).save(tmp_path / "base")
    train = texts.write_labelled(tmp_path / "train.tsv", 16)
    tuned = lora.run(train, train, tmp_path / "run", tmp_path / "base", lr=0.1).model
    assert np.abs(tuned.params["backbone"]["layer_0"]["attention"]["value"]["lora_b"]).max() > 0.1
    lora.merged(tuned).export(tmp_path / "merged")
    tokenizer, peer = opened(tmp_path / "merged")
    expected = peer(**tokenizer("the dog", return_tensors="pt")).logits[0].softmax(0)
    assert_close(list(tuned.predict(["the dog"])[0]["probabilities"].values()), expected)


def test_pretraining_reads_data_frames_and_hugging_face_data_sets(corpus):
    import datasets
    import pandas as pd

    columns = {"text": [texts.document(index, 60) for index in range(12)], "year": range(12)}
    frame, expected = pd.DataFrame(columns, index=range(20, 8, -1)), tiny.dataset("bert", corpus).batch(1)
    for data in (frame, table := datasets.Dataset.from_pandas(frame)):
        tiny.assert_trees_equal(tiny.dataset("bert", data).batch(1), expected)
        assert gb.prepare(tiny.settings("bert", corpus, validation=data))["validation"][0]["documents"] == 12
    for data, message in [
        (frame["text"], "not one of its columns"),
        (datasets.DatasetDict(train=table), "give one"),
        (table.to_iterable_dataset(), "streamed"),
    ]:
        with pytest.raises(gb.UsageError, match=message):
            tiny.dataset("bert", data)
