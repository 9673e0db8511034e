"""Log-probabilities, filled masks and features, against whole forward passes."""

import jax
import numpy as np
import own_code
import pytest
import sentencepiece
import tiny

import gptbert as gb
from gptbert.inference import scoring


@pytest.fixture(scope="module")
def gpt():
    return tiny.random_model("gpt", context=64)


@pytest.fixture(scope="module")
def bert():
    return tiny.random_model("bert")


def expected(model, context, text):
    before = model.tokenizer.encode(context) or [model.tokenizer.specials["end"]]
    ids = before + model.tokenizer.encode(text)
    return tiny.log_probabilities(model, ids[:-1])[np.arange(len(ids) - 1), ids[1:]][len(before) - 1 :]


PAIRS = [
    ("The dog", " ran"),
    ("The dog", " rests"),
    ("The dog", " ran"),
    ("The", " dog ran off"),
    ("", "ab"),
    ("q", "r"),
]


@pytest.mark.parametrize("changes", [{}, {"positions": "rope", "window": 3}, {"block": own_code.Shifted}])
def test_scores_are_those_of_whole_passes_whatever_is_shared(changes):
    model = tiny.random_model("gpt", context=64, **changes)
    pairs = [("x" * 35 + context, text) for context, text in PAIRS * 4] + PAIRS[3:5]
    contexts, texts = zip(*pairs, strict=True)
    for found, pair in zip(model.score(texts, contexts), pairs, strict=True):
        np.testing.assert_allclose(found["log_probabilities"], expected(model, *pair), atol=2e-5)
        assert found["log_probability"] == pytest.approx(sum(found["log_probabilities"]), abs=1e-5)


def test_scores_do_not_depend_on_batch_mates_order_or_the_side_of_a_space(gpt):
    contexts, texts = zip(*PAIRS, strict=True)
    whole = [each["log_probability"] for each in gpt.score(texts, contexts)]
    alone = [gpt.score([text], context)[0]["log_probability"] for context, text in PAIRS]
    np.testing.assert_allclose(whole, alone, atol=2e-5)
    words = gb.Model(gpt.config, gpt.params, gpt.tokenizer).add_tokens([" ran"])
    one, other = words.score([" ran", "ran"], ["The dog,", "The dog, "])
    assert one == other and one["tokens"] == [" ran"]
    one, other = words.score([" 4", "4"], ["Legs:", "Legs: "])  # here the space is a token of its own
    assert one == other and len(one["tokens"]) == 2


def test_what_sequences_share_is_computed_once(gpt, monkeypatch):
    rows, arrays = [], scoring._as_arrays
    monkeypatch.setattr(scoring, "_as_arrays", lambda tries, *more: rows.extend(tries) or arrays(tries, *more))
    gpt.score(["abc", "def"] * 2, ["x" * 35 + "first one"] * 2 + ["x" * 35 + "second"] * 2)
    assert sum(len(trie.tokens) for trie in rows) == len("first one" + "second") + 4 * 2


def test_texts_that_cannot_be_scored_are_refused(gpt):
    assert len(gpt.score(["a" * 64])[0]["tokens"]) == 64
    for text, message in {"a" * 65: "longer than the context", "": "no tokens"}.items():
        with pytest.raises(gb.UsageError, match=message):
            gpt.score([text])


def test_pseudo_log_likelihood_hides_each_token_in_turn(bert):
    cls, end, mask = (bert.tokenizer.specials[role] for role in ("cls", "end", "mask"))
    ids = [cls, *b"a dog", end]
    wanted = [tiny.log_probabilities(bert, [*ids[:at], mask, *ids[at + 1 :]])[at, ids[at]] for at in range(1, 6)]
    whole, last = bert.score(["a dog", "dog"], ["", "a "])
    np.testing.assert_allclose(whole["log_probabilities"], wanted, atol=2e-5)
    np.testing.assert_allclose(last["log_probabilities"], wanted[1:], atol=2e-5)


def test_a_mask_that_opens_a_text_takes_the_space_that_sentencepiece_adds(corpus, tmp_path):
    files, options = list(map(str, corpus.iterdir())), {"vocab_size": 60, "hard_vocab_limit": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(input=files, model_prefix=str(tmp_path / "own"), **options)
    pieces = gb.load_tokenizer(tmp_path / "own.model").with_specials(cls="[CLS]", mask="[MASK]")
    model = tiny.random_model("bert", pieces)
    ids = [pieces.special("cls"), pieces.special("mask"), *pieces.encode("dog"), pieces.special("end")]
    wanted = np.exp(tiny.log_probabilities(model, ids)[1].max())
    assert model.fill_mask("[MASK] dog")[0][0]["probability"] == pytest.approx(wanted, rel=1e-4)


def test_vectors_are_float32_in_any_precision(bert, tmp_path):
    bert.save(tmp_path)
    found = gb.load(tmp_path, precision="bfloat16").embed(["a dog"], pooling="cls", attention=True)
    assert found.vectors.dtype == found.attention[0].dtype == np.float32


def test_fill_mask_reads_the_logits_at_each_mask(bert):
    cls, end, mask = (bert.tokenizer.specials[role] for role in ("cls", "end", "mask"))
    three, one = bert.fill_mask(["a [MASK]b[MASK][MASK]", "[MASK] long text"], top_k=2)
    wanted = np.exp(tiny.log_probabilities(bert, [cls, *b"a ", mask, 98, mask, mask, end])[[3, 5, 6]])
    np.testing.assert_allclose(
        [[guess["probability"] for guess in each] for each in three], -np.sort(-wanted)[:, :2], atol=1e-6
    )
    assert len(one) == 1
    everything = bert.fill_mask("[MASK]", top_k=len(bert.tokenizer))[0]
    tokens = {guess["id"]: guess["token"] for guess in everything}
    assert (tokens[ord("a")], tokens[ord("\n")]) == ("a", "\n")


def test_features_per_token_word_and_text(bert):
    texts = ["a lazy dog", "hi"]
    tokens = bert.embed(texts, (0, -1), "token", attention=True)
    ids = np.array([[257, *b"hi", 256]])
    states = jax.jit(lambda params: bert.network().run(params, gb.nn.Network.__call__, ids))(bert.params)
    np.testing.assert_allclose(tokens.vectors[1][:, 16:], states[0], atol=2e-5)
    assert tokens.attention[1].shape == (2, 2, 4, 4) and tokens.tokens[1] == ["[CLS]", "h", "i", "<|endoftext|>"]
    np.testing.assert_allclose(tokens.attention[1].sum(axis=-1), 1, atol=1e-6)  # none of it went to padding
    last = [each[:, 16:] for each in tokens.vectors]
    np.testing.assert_allclose(bert.embed(texts).vectors, [each.mean(axis=0) for each in last], atol=2e-5)
    words = bert.embed(texts, pooling="word")
    assert words.words == [["a", "lazy", "dog"], ["hi"]]
    np.testing.assert_allclose(words.vectors[0][1], last[0][2:7].mean(axis=0), atol=2e-5)


def test_pooling_finds_the_last_token_by_length_and_refuses_positions_that_see_nothing(gpt, bert):
    texts = ["a\0\0", "a much longer text"]  # id 0 is also what rows are padded with
    np.testing.assert_allclose(
        gpt.embed(texts, pooling="last").vectors[0], gpt.embed(texts, pooling="token").vectors[0][2], atol=2e-5
    )
    untrained = gb.Model(bert.config, {part: bert.params[part] for part in ("tokens", "backbone")}, bert.tokenizer)
    for model, options, message in [
        (gpt, {"pooling": "cls"}, "sees no other"),
        (untrained, {"pooling": "pooler"}, "never trained"),
        (bert, {"layers": 3}, "to 2"),
    ]:
        with pytest.raises(gb.UsageError, match=message):
            model.embed(texts, **options)


def test_masked_evaluation_follows_the_unit_and_the_seed_and_not_the_batch_size(bert, corpus):
    def loss(unit="token", **changes):
        task = gb.Masked(unit=unit, sentence_task="none")
        return gb.evaluate(gb.Evaluate(model=bert, task=task, data=corpus / "000.txt", **{"batch_size": 8} | changes))

    usual = loss()
    assert loss(batch_size=5).metrics == pytest.approx(usual.metrics, rel=1e-6)
    assert len({usual.metrics["loss"], loss(seed=1).metrics["loss"], loss("word").metrics["loss"]}) == 3
    assert usual.details["counts"]["token_loss"] == pytest.approx(0.15 * (corpus / "000.txt").stat().st_size, rel=0.05)
    assert 0 < usual.standard_errors["loss"] < 0.2 and "unit token" in usual.protocol and "seed 0" in usual.protocol


def test_cls_and_pooler_pooling_by_hand():
    model = tiny.random_model("bert")
    first, pooler = model.embed(["a dog"], pooling="token").vectors[0][0], model.params["pooler"]
    np.testing.assert_allclose(model.embed(["a dog"], pooling="cls").vectors[0], first, atol=1e-5)
    pooled = np.tanh(first @ pooler["kernel"] + pooler["bias"])
    np.testing.assert_allclose(model.embed(["a dog"], pooling="pooler").vectors[0], pooled, atol=1e-5)
