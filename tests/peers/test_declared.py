"""A released model is used as its files declare: the ids and outputs are transformers', also after a round trip."""

import functools
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from peer_models import randomised
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, processors

import gptbert as gb
from gptbert.inference.predicting import Encoded
from gptbert.prompting.harness import HarnessModel

WORDS = ["the", "The", "owl", "Owl", "café", "cafe", "naps", "a", "moth"]
SIZE, CONTEXT = 300, 32
SPECIALS = {
    "bert": {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"},
    "roberta": {"cls": "<s>", "pad": "<pad>", "sep": "</s>", "unk": "<unk>", "mask": "<mask>"},
    "gpt2": {"eos": "<|endoftext|>", "bos": "<|go|>", "sep": "<|sep|>", "pad": "<|pad|>", "turn": "<|turn|>"},
}
CLASSES = {"bert": "BertTokenizer", "roberta": "RobertaTokenizer", "gpt2": "GPT2Tokenizer", "llama": "GPT2Tokenizer"}
NEWER = {
    "modernbert": {},
    "eurobert": {"classifier_pooling": "bos"},
    "llama": {},
    "modernbert-decoder": {},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 8},
    "gpt_neox": {},
}
texts = st.lists(st.sampled_from(WORDS), min_size=1, max_size=12).map(" ".join)
sides, switches = st.sampled_from(["left", "right"]), st.booleans()
quick = functools.partial(settings, derandomize=True, deadline=None, database=None)


def vocabulary(family):
    specials = list(SPECIALS[family].values())
    if family == "bert":
        inner = tokenizers.Tokenizer(models.WordPiece({token: i for i, token in enumerate(specials + WORDS)}))
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.BertPreTokenizer(), tokenizers.decoders.WordPiece()
    else:
        inner = tokenizers.Tokenizer(models.BPE())
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(False), tokenizers.decoders.ByteLevel()
        options = {"special_tokens": specials, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
        trainer = tokenizers.trainers.BpeTrainer(vocab_size=SIZE, show_progress=False, **options)
        inner.train_from_iterator([f"{word} {word}" for word in WORDS], trainer)
    inner.add_special_tokens(specials)
    return inner


@functools.cache
def peer_of(family, head, labels=2, kind=None):
    """`kind` is another model_type, with this family's vocabulary."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "num_labels": labels}
    sizes |= {"vocab_size": vocabulary(family).get_vocab_size()}
    own = {
        "bert": {"max_position_embeddings": CONTEXT, "intermediate_size": 24},
        "roberta": {"max_position_embeddings": CONTEXT + 2, "intermediate_size": 24},
        "gpt2": {"max_position_embeddings": CONTEXT, "bos_token_id": 0, "eos_token_id": 0},
    }
    if kind:
        own[family] = {"max_position_embeddings": CONTEXT, "intermediate_size": 24, "pad_token_id": 1}
        own[family] |= dict.fromkeys(["bos_token_id", "eos_token_id"], 0) | NEWER[kind]
    config = transformers.AutoConfig.for_model(kind or family, **sizes, **own[family])
    return randomised(getattr(transformers, f"AutoModelFor{head}").from_config(config))


@st.composite
def tokenizer_files(draw, family, kind=None):
    """tokenizer.json and its options, which need not agree."""
    inner, spelt = vocabulary(family), SPECIALS[family]
    options = {
        "tokenizer_class": draw(
            st.sampled_from([CLASSES.get(kind or family, "TokenizersBackend"), "TokenizersBackend"])
        ),
        "backend": "tokenizers",
    }
    optional = {"truncation_side": sides, "padding_side": sides, "model_max_length": st.integers(7, CONTEXT)}
    if family == "bert":
        inner.normalizer = normalizers.BertNormalizer(lowercase=draw(switches))
        options["do_lower_case"], optional["strip_accents"] = draw(switches), switches
    else:
        inner.pre_tokenizer.add_prefix_space, options["add_prefix_space"] = draw(switches), draw(switches)
    if family == "gpt2":
        optional |= {f"{role}_token": st.just(spelt[role]) for role in ("bos", "sep", "pad")}
        options["eos_token"] = draw(st.sampled_from([spelt["eos"], spelt["turn"]]))
        opening, closing = draw(st.sampled_from(["", spelt["bos"]])), draw(st.sampled_from(["", spelt["eos"]]))
    else:
        options |= {f"{role}_token": token for role, token in spelt.items()}
        optional["model_input_names"] = st.just(["input_ids", "token_type_ids", "attention_mask"])
        opening, closing = spelt["cls"], spelt["sep"]
        inner.add_special_tokens([AddedToken(spelt["mask"], lstrip=draw(switches), rstrip=draw(switches))])
    middle, second = f"{spelt['sep']} " * draw(st.integers(0, 2)), draw(st.integers(0, 1))
    inner.post_processor = processors.TemplateProcessing(
        single=f"{opening} $A {closing}".split(),
        pair=[*f"{opening} $A {middle}".split(), *(f"{each}:{second}" for each in f"$B {closing}".split())],
        special_tokens=[(token, inner.token_to_id(token)) for token in spelt.values()],
    )
    if draw(switches):
        inner.enable_truncation(5, direction=draw(sides))
    return inner, options | draw(st.fixed_dictionaries({}, optional=optional))


def written(folder, peer, inner, options, config=None):
    peer.save_pretrained(folder)
    inner.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | (config or {})))
    return folder


def round_trip(peer, files, config=None):
    """Our model and their tokenizer and model: as released, and after `save`, `load` and `export`."""
    with tempfile.TemporaryDirectory() as scratch:
        released, saved, exported = (Path(scratch, name) for name in ("released", "saved", "exported"))
        gb.load(written(released, peer, *files, config)).save(saved)
        gb.load(saved).export(exported)
        found = [
            (gb.load(each), transformers.AutoTokenizer.from_pretrained(each), type(peer).from_pretrained(each))
            for each in (released, exported)
        ]
    before, after = (tokenizer for _, tokenizer, _ in found)
    assert before.special_tokens_map.items() <= after.special_tokens_map.items()
    assert (before.truncation_side, before.padding_side) == (after.truncation_side, after.padding_side)
    return found


ACTIVATIONS = {
    "Identity": {},
    "Sigmoid": {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Sigmoid"}},
    "Tanh": {"sbert_ce_default_activation_function": "torch.nn.modules.activation.Tanh"},
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "kind"), [("bert", None), ("roberta", None), slow("roberta", "modernbert"), slow("roberta", "eurobert")]
)
@quick(max_examples=20)
@given(data=st.data(), activation=st.sampled_from([None, *ACTIVATIONS]), first=texts, second=texts)
def test_a_head_reads_the_same_ids_and_gives_the_same_output(family, kind, data, activation, first, second):
    peer, expected = peer_of(family, "SequenceClassification", 1 if activation else 2, kind), {}
    for model, tokenizer, theirs in round_trip(
        peer, data.draw(tokenizer_files(family, kind)), ACTIVATIONS.get(activation)
    ):
        for each in [(first,), (first, second)]:
            inputs = tokenizer(*each, truncation=True, max_length=min(tokenizer.model_max_length, CONTEXT))
            logits = theirs(**{name: torch.tensor([ids]) for name, ids in inputs.items()}).logits[0].detach()
            output = getattr(torch.nn, activation)()(logits) if activation else logits.softmax(0)
            ids, output = expected.setdefault(each, (inputs["input_ids"], output))
            (row,) = Encoded.of(model, [model.task.example(each, "")], "inputs").rows
            batch = model.tokenizer(*each, truncation=True, max_length=model.seq_len or CONTEXT)
            assert ids == inputs["input_ids"] == row.arrays["tokens"].tolist() == batch["input_ids"][0].tolist()
            (found,) = model.predict([each])
            found = [found["value"]] if activation else list(found["probabilities"].values())
            np.testing.assert_allclose(found, output, atol=1e-4)
            np.testing.assert_allclose(logits, expected.setdefault((each, "logits"), logits), atol=1e-5)


@quick(max_examples=12)
@given(files=tokenizer_files("roberta"), spaces=st.tuples(*[st.sampled_from(["", " ", "  "])] * 2))
def test_a_mask_takes_the_spaces_that_its_files_say(files, spaces):
    text = "The owl{}<mask>{}naps".format(*spaces)
    for model, tokenizer, theirs in round_trip(peer_of("roberta", "MaskedLM"), files):
        ids = tokenizer(text, return_tensors="pt")["input_ids"]
        expected = theirs(ids).logits[ids == tokenizer.mask_token_id][0].softmax(0).max().item()
        assert model.fill_mask(text)[0][0]["probability"] == pytest.approx(expected, rel=1e-3)


def log_probability(peer, ids, given):
    logits = peer(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
    return logits[range(given - 1, len(ids) - 1), ids[given:]].sum().item()


@pytest.mark.parametrize("kind", [None, *map(slow, ["llama", "qwen3", "gpt_neox", "modernbert-decoder"])])
@quick(max_examples=20)
@given(data=st.data(), text=texts)
def test_a_decoder_opens_and_ends_its_texts_as_declared(kind, data, text):
    scores, files = [], data.draw(tokenizer_files("gpt2", kind))
    for model, tokenizer, theirs in round_trip(peer_of("gpt2", "CausalLM", kind=kind), files):
        own, whole = tokenizer(text, add_special_tokens=False)["input_ids"], tokenizer(text)["input_ids"]
        opening = whole[: whole.index(own[0])]
        first = opening or [tokenizer.bos_token_id if tokenizer.bos_token else theirs.config.bos_token_id]
        scores.append(log_probability(theirs, first + own, 1))
        assert model.score(text)["log_probability"] == pytest.approx(scores[0], abs=1e-3) == scores[-1]
        assert model.tokenizer.special("end") == tokenizer.eos_token_id
        assert model.embed([text]).tokens == [tokenizer.convert_ids_to_tokens(whole)]

        prompt = opening + tokenizer("the owl<|sep|>", add_special_tokens=False)["input_ids"]
        found = model.score("naps", "the owl<|sep|>", special_tokens=True)["log_probability"]
        ids = opening + tokenizer("the owl<|sep|>naps", add_special_tokens=False)["input_ids"]
        assert found == pytest.approx(log_probability(theirs, ids, len(prompt)), abs=1e-3)


@pytest.mark.parametrize("adds_bos", [False, True])
def test_lm_eval_gets_the_same_scores_from_a_model_with_its_own_bos(adds_bos, tmp_path):
    inner, options = vocabulary("gpt2"), {"tokenizer_class": "TokenizersBackend", "eos_token": "<|endoftext|>"}
    if adds_bos:
        inner.post_processor = processors.TemplateProcessing("<|go|> $A", special_tokens=[("<|go|>", 1)])
    written(tmp_path, peer_of("gpt2", "CausalLM"), inner, options | {"bos_token": "<|go|>"})
    ours, theirs = HarnessModel(tmp_path), HFLM(str(tmp_path), device="cpu")
    pairs = [Instance("loglikelihood", {}, pair, 0) for pair in [("", "the owl"), ("the owl", " naps")]]
    np.testing.assert_allclose(ours.loglikelihood(pairs), theirs.loglikelihood(pairs), atol=1e-3)
    rolling = ours.loglikelihood_rolling([Instance("loglikelihood_rolling", {}, ("the owl",), 0)])
    assert rolling[0] == pytest.approx(theirs.loglikelihood(pairs[:1])[0][0], abs=1e-3)


@pytest.mark.parametrize("kind", ["released", "digits", "sentencepiece"])
def test_an_exported_tagger_gets_the_ids_that_training_saw(kind, corpus, tmp_path):
    inner = vocabulary("roberta")
    inner.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    if kind == "digits":
        inner.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(), inner.pre_tokenizer])
    options = {"tokenizer_class": "RobertaTokenizer" if kind == "released" else "TokenizersBackend"}
    start = {"model": written(tmp_path / "base", peer_of("roberta", "MaskedLM"), inner, options)}
    if kind == "sentencepiece":
        arch = gb.preset("bert-tiny", layers=1, width=16, heads=2, context=CONTEXT)
        start = {"arch": arch, "tokenizer": gb.train_tokenizer(corpus, kind, 400)}
    words = ["Owl", "naps", "a2", "moth"]
    train = [(words, ["B-BIRD", "O", "O", "B-BUG"])]
    model = gb.finetune(gb.Finetune(**start, task=gb.Tag(), train=train, epochs=1, out=tmp_path / "run")).model
    model.export(tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    (row,) = Encoded.of(model, [model.task.example(words, "")], "inputs").rows
    assert tokenizer(words, is_split_into_words=True)["input_ids"] == row.arrays["tokens"].tolist()
    assert tokenizer(" ".join(words))["input_ids"] == row.arrays["tokens"].tolist()
    assert gb.load(tmp_path / "out").predict([words]) == model.predict([words])


def test_an_exported_regression_gives_the_labels_units_there(tmp_path):
    inner, options = vocabulary("bert"), {"tokenizer_class": "BertTokenizer"}
    start = written(tmp_path / "base", peer_of("bert", "SequenceClassification"), inner, options)
    train = [("the owl", 52_000), ("a moth", 48_000)]
    model = gb.finetune(gb.Finetune(model=start, task=gb.Regress(), train=train, out=tmp_path / "run")).model
    model.export(tmp_path / "out")
    (found,) = transformers.pipeline("text-classification", str(tmp_path / "out"))("the owl")
    assert 40_000 < found["score"] < 60_000
    assert found["score"] == pytest.approx(model.predict("the owl")["value"], rel=1e-5)
