"""Decoders made into encoders and the reverse, and the objectives that go on training them."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import tiny

import gptbert as gb
from gptbert.cli.main import main
from gptbert.text.tokenizer import serialized

PLAIN = gb.Masked(sentence_task="none")
SHIFTED = gb.Masked(sentence_task="none", next_token=True)
PACKED = gb.Masked(sentence_task="none", isolate_documents=True, rate=0.3)


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """Like a released one, its vocabulary has only an end token."""
    folder = tmp_path_factory.mktemp("vocabulary")
    content = json.loads(serialized(gb.load_tokenizer("bytes"))[1])
    del content["added_tokens"][1:]
    (folder / "tokenizer.json").write_text(json.dumps(content))
    (folder / "tokenizer_config.json").write_text('{"padding_side": "left", "model_max_length": 32}')
    return tiny.random_model("gpt-modern", gb.load_tokenizer(folder))


@pytest.fixture(scope="module")
def encoder(decoder):
    return decoder.with_config(attention="bidirectional")


def data_set(model, corpus, objective, **changes):
    return tiny.dataset("gpt", corpus, model=model, objective=objective, holdout=0, dropout=0.0, **changes)


def test_a_decoder_made_bidirectional_is_an_encoder(decoder, encoder, tmp_path):
    assert decoder.tokenizer.specials.keys() == {"end"} and encoder.tokenizer.specials.keys() == {"end", "cls", "mask"}
    table = encoder.params["tokens"]["embedding"]
    assert len(table) == len(encoder.tokenizer) == 259
    np.testing.assert_array_equal(table[:257], decoder.params["tokens"]["embedding"])
    encoder.save(tmp_path)
    for model in (encoder, gb.load(tmp_path)):
        found = model.embed(["ab", "ac"], pooling="cls")
        assert found.tokens[0] == ["[CLS]", "a", "b", "<|endoftext|>"]
        assert np.abs(found.vectors[0] - found.vectors[1]).max() > 1e-3
        assert model.tokenizer.tokens(model.tokenizer("ab")["input_ids"][0]) == found.tokens[0]
        assert "padding_side" not in model.tokenizer.usage.options


def test_a_fine_tuned_decoder_loses_the_format_of_its_task(decoder):
    tuned = decoder.add_special_tokens(start="[START]", delimiter="[DELIMITER]", extract="[EXTRACT]")
    tokenizer = tuned.with_config(attention="bidirectional").tokenizer
    assert tokenizer.tokens(tokenizer("a")["input_ids"][0]) == ["[CLS]", "a", "<|endoftext|>"]


def test_and_back_again_it_is_the_same_decoder(decoder, encoder):
    back = encoder.with_config(attention="causal")
    assert back.embed("ab").tokens == [["a", "b"]] and back.tokenizer("ab")["input_ids"].tolist() == [[97, 98]]
    np.testing.assert_allclose(back.logits([[5, 6, 7]])[..., :257], decoder.logits([[5, 6, 7]]), atol=1e-5)


@pytest.mark.parametrize(
    ("family", "attention", "expected"),
    [("gpt", "bidirectional", "[CLS] a <|endoftext|>"), ("bert", "causal", "[START] a [EXTRACT]")],
)
def test_a_preset_is_fine_tuned_in_the_format_of_its_objective(corpus, file, family, attention, expected):
    model = tiny.dataset(family, corpus, arch=tiny.arch(family, attention=attention)).model
    model = dataclasses.replace(model, params=tiny.random_params(model.config))
    tuning = gb.dataset(gb.Finetune(model=model, train=file("a.tsv", "text\tlabel\na\tx\na\ty\n"), task=gb.Classify()))
    batch = tuning.batch(0)
    assert tuning.model.tokenizer.tokens(batch["tokens"][0, : batch["lengths"][0]]) == expected.split()


def test_a_head_goes_only_when_its_states_change():
    model, task = tiny.random_model("bert"), gb.Classify(labels=("x", "y"))
    tuned = dataclasses.replace(model, params=model.params | {"head": {"w": np.ones(2)}}, task=task, seq_len=32)
    shorter = tuned.with_config(context=8, dropout=0.3)
    assert (shorter.task, shorter.seq_len, shorter.config.dropout) == (task, 8, 0.3) and "head" in shorter.params
    for changes in ({"attention": "causal"}, {"mean_pooled": True}):
        assert tuned.with_config(**changes).task is None and "head" not in tuned.with_config(**changes).params


def test_pooling_keeps_the_modules_of_a_sentence_encoder():
    model = dataclasses.replace(tiny.random_model("bert"), sentence_files=(files := {"modules.json": b"[]"}))
    assert model.with_config(mean_pooled=True).sentence_files == files
    assert not model.with_config(attention="causal").sentence_files


def test_context_and_rope_base(decoder):
    learned, ids = tiny.random_model("gpt"), [[5, 6, 7]]
    shorter = learned.with_config(context=8)
    assert shorter.params["backbone"]["positions"]["embedding"].shape == (8, 16)
    np.testing.assert_allclose(shorter.logits(ids), learned.logits(ids), atol=1e-5)
    longer = decoder.with_config(context=64, rope_base=50.0)
    expected = tiny.random_model("gpt-modern", decoder.tokenizer, context=64, rope_base=50.0)
    assert longer.config == expected.config and longer.tokenizer.usage.options["model_max_length"] == 64
    tiny.assert_trees_equal(longer.params, expected.params)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gpt", {"layers": 3}, "layers: a trained model can change only attention"),
        ("gpt", {"context": 33}, "learned embeddings for only 32 positions"),
        ("gpt", {"rope_base": 5e5}, "rope_base has no effect with learned positions"),
        ("gpt", {"attention": "both"}, "attention is 'both'"),
        ("lstm", {"attention": "bidirectional"}, "has no attention"),
    ],
)
def test_what_needs_new_weights_is_refused(family, changes, message):
    with pytest.raises(gb.UsageError, match=message):
        tiny.random_model(family).with_config(**changes)


def test_no_objective_trains_under_the_wrong_mask(decoder, encoder, corpus):
    for model, objective, message in [
        (decoder, PLAIN, "--attention bidirectional"),
        (encoder, gb.Causal(), "--attention causal"),
        (encoder, gb.Masked(one_way=True), "one_way has no effect"),
    ]:
        with pytest.raises(gb.UsageError, match=message):
            data_set(model, corpus, objective)
    with pytest.raises(gb.UsageError, match="--attention bidirectional"):
        gb.evaluate(gb.Evaluate(model=tiny.random_model("gpt"), data=corpus, task="masked"))
    assert data_set(decoder, corpus, gb.Masked(one_way=True)).model.config.attention == "causal"


def test_masked_lm_adds_its_tokens_with_embeddings(decoder, corpus):
    bare = tiny.random_model("bert", decoder.tokenizer)
    data = data_set(bare, corpus, PLAIN)
    tokens, rows = data.batch(0)["tokens"], len(data.model.params["tokens"]["embedding"])
    assert data.model.tokenizer.special("mask") in tokens and tokens.max() < rows == 259
    again = PLAIN.adapt(data.model)
    assert (again.config, again.tokenizer.fingerprint) == (data.model.config, data.model.tokenizer.fingerprint)
    with pytest.raises(gb.UsageError, match="add_special_tokens"):
        gb.Model(bare.config, bare.params, bare.tokenizer.with_specials(mask="[MASK]"))


def test_the_decoders_token_cache_serves_its_encoder(decoder, encoder, corpus):
    (cache,) = gb.prepare(tiny.settings("gpt", corpus, model=decoder))["caches"].values()
    tiny.assert_trees_equal(data_set(encoder, cache, PLAIN).batch(0), data_set(encoder, corpus, PLAIN).batch(0))
    with pytest.raises(gb.UsageError, match="another vocabulary"):
        data_set(encoder.add_tokens("lazy"), cache, PLAIN)


def test_the_position_before_predicts_a_mask(encoder, corpus):
    data = data_set(encoder, corpus, SHIFTED)
    model, batch, mask = data.model, data.batch(0), encoder.tokenizer.special("mask")
    assert model.config.masks_from_previous and data_set(model, corpus, PLAIN).model.config.masks_from_previous
    assert not dataclasses.replace(PLAIN, next_token=False).adapt(model).config.masks_from_previous

    losses = [
        -tiny.log_probabilities(encoder, batch["tokens"][row])[batch["chosen"][row, at] - 1, batch["targets"][row, at]]
        for row, at in np.argwhere(batch["scored"])
    ]
    total = jax.jit(lambda params: model.network().run(params, SHIFTED.loss, batch)["token_loss"].total)(model.params)
    assert total == pytest.approx(sum(losses), rel=1e-4)

    ids = encoder.tokenizer("abc")["input_ids"][0]
    hidden = [tiny.log_probabilities(encoder, np.where(np.arange(5) == at, mask, ids))[at - 1] for at in (1, 2, 3)]
    expected = [each[token] for each, token in zip(hidden, ids[1:4], strict=True)]
    np.testing.assert_allclose(model.score("abc")["log_probabilities"], expected, atol=1e-4)
    assert model.fill_mask("a[MASK]c")[0][0]["probability"] == pytest.approx(np.exp(hidden[1].max()), rel=1e-3)
    with pytest.raises(gb.UsageError, match="trained the other way"):
        gb.evaluate(gb.Evaluate(model=encoder, data=corpus, task=SHIFTED))


def test_benchmarks_and_prompts_follow_a_model_that_predicts_from_the_position_before(encoder):
    model = SHIFTED.adapt(encoder)
    result = gb.evaluate(gb.Evaluate(model=model, task="minimal-pairs", data=[("abc", "acb")]))
    expected = [each["log_probability"] for each in model.score(["abc", "acb"])]
    assert result.records[0]["log_probabilities"] == pytest.approx(expected, rel=1e-5)
    assert abs(expected[0] - encoder.score("abc")["log_probability"]) > 0.01
    causal = model.with_config(attention="causal")
    first = tiny.log_probabilities(encoder, [encoder.tokenizer.special("cls")])[0, 97]
    assert causal.score("a")["log_probability"] == pytest.approx(first, rel=1e-4)


def test_a_stored_model_keeps_the_format_that_it_was_saved_with(tmp_path):
    tiny.random_model("gpt", attention="bidirectional").save(tmp_path)
    assert gb.load(tmp_path).embed("ab").tokens == [["a", "b"]]
    assert len(gb.load(tmp_path).with_config(family="bert").embed("ab").tokens[0]) == 4


@pytest.fixture(scope="module")
def short_documents(tmp_path_factory):
    """No letter is in two documents."""
    letters, documents = iter(map(chr, range(33, 127))), []
    for length in [1, 5, 2, 20, 3, 1, 1, 9, 4, 13, 2, 6, 14, 7]:
        documents.append("".join(next(letters) for _ in range(length)))
    (path := tmp_path_factory.mktemp("short") / "lines.txt").write_text("\n".join(documents))
    return path, documents


def test_packed_documents_each_have_the_input_format(encoder, short_documents):
    (path, documents), seen = short_documents, set()
    data = data_set(encoder, path, PACKED, documents="line", batch_size=128)
    batch = data.batch(0)
    tokens, chosen = PACKED.uncorrupted(batch)
    assert not encoder.tokenizer.is_control[tokens[chosen]].any()
    for row, length in enumerate(batch["lengths"]):
        for number in set(batch["documents"][row, :length]):
            own = np.flatnonzero(batch["documents"][row, :length] == number)
            first, *letters, last = encoder.tokenizer.tokens(tokens[row, own])
            assert (first, last) == ("[CLS]", "<|endoftext|>") and batch["positions"][row, own].tolist() == [
                *range(len(own))
            ]
            assert letters and any("".join(letters) in each for each in documents)
            seen |= set(letters)
    assert seen == set("".join(documents))


def test_a_packed_document_has_the_loss_that_it_has_alone(encoder, short_documents):
    batch = data_set(encoder, short_documents[0], PACKED, documents="line").batch(0)
    assert batch["documents"].max() > 1
    expected = 0.0
    for row, at in np.argwhere(batch["scored"]):
        place, numbers = batch["chosen"][row, at], batch["documents"][row, : batch["lengths"][row]]
        own = np.flatnonzero(numbers == numbers[place])
        expected -= tiny.log_probabilities(encoder, batch["tokens"][row, own])[
            place - own[0], batch["targets"][row, at]
        ]
    total = jax.jit(lambda params: encoder.network().run(params, PACKED.loss, batch)["token_loss"].total)
    assert total(encoder.params) == pytest.approx(expected, rel=1e-4)


def test_the_flags_change_a_trained_model(decoder, encoder, corpus, tmp_path, capsys):
    def call(line):
        capsys.readouterr()
        main([*line.split(), "--model", str(tmp_path), "--json"])
        return json.loads(capsys.readouterr().out)

    decoder.save(tmp_path)
    masked = f"inspect --data {corpus} --objective masked --sentence-task none --isolate-documents --batch-size 2"
    row = call(f"{masked} --attention bidirectional --context 64 --seq-len 48")["rows"][0]
    assert row["tokens"][0] == "[CLS]" and len(row["tokens"]) > 40 and "[MASK]" in row["inputs"]
    assert call("embed ab --model-attention bidirectional")["tokens"] == encoder.embed("ab").tokens
    found = call("score abc --attention bidirectional --rope-base 3")["scores"][0]["log_probability"]
    assert found == pytest.approx(encoder.with_config(rope_base=3.0).score("abc")["log_probability"], rel=1e-5)
    with pytest.raises(SystemExit):
        call(masked)
    assert "--attention bidirectional" in capsys.readouterr().err


def test_a_branch_turns_a_decoder_into_an_encoder(decoder, corpus, tmp_path):
    trunk = gb.pretrain(tiny.settings("gpt", corpus, tmp_path / "trunk", model=decoder, steps=2, schedule="constant"))
    with pytest.raises(gb.UsageError, match="--attention bidirectional"):
        gb.pretrain(gb.Pretrain(branch_from=trunk.out, objective=SHIFTED, steps=4, out=tmp_path / "refused"))
    flags = "--attention bidirectional --objective masked --next-token --sentence-task none --steps 4"
    main(["pretrain", "--branch-from", str(trunk.out), "--out", str(tmp_path / "flags"), *flags.split()])
    model = trunk.model.with_config(attention="bidirectional")
    packed = dataclasses.replace(SHIFTED, rate=0.3, isolate_documents=True)  # the flags leave these to the model
    branch = gb.Pretrain(branch_from=trunk.out, model=model, objective=packed, steps=4, out=tmp_path / "python")
    found = gb.pretrain(branch).model
    assert found.config.masks_from_previous and found.embed("a").tokens == [["[CLS]", "a", "<|endoftext|>"]]
    assert [entry["step"] for entry in tiny.log(tmp_path / "python")][-2:] == [3, 4]
    tiny.assert_trees_equal(gb.load(tmp_path / "flags").params, found.params)
