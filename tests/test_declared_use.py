"""What a released model's files declare is applied and kept. tests/peers compares it with transformers."""

import dataclasses
import json

import numpy as np
import pytest
import safetensors.numpy
import tiny

import gptbert as gb
from gptbert.cli.main import main
from gptbert.inference.predicting import Encoded

GO, SEP, TURN, END = 259, 260, 261, 256  # after the 256 bytes come <|endoftext|>, [CLS] and [MASK]


def edit(file, changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


def released(model, folder, tokenizer=None, config=None):
    model.export(folder)
    edit(folder / "tokenizer_config.json", tokenizer or {})
    edit(folder / "config.json", config or {})
    return gb.load(folder)


def copies(model, folder):
    model.save(folder / "saved")
    gb.load(folder / "saved").export(folder / "exported")
    return model, gb.load(folder / "saved"), gb.load(folder / "exported")


def decoder():
    tokenizer = gb.load_tokenizer("bytes").with_specials(a="<|go|>", b="<|sep|>", c="<|turn|>")
    return tiny.random_model("gpt", tokenizer, tied_output=False)


def with_head(task, **changes):
    model, draws = tiny.random_model("bert", layers=1, **changes), np.random.default_rng(0)
    head = {"kernel": draws.normal(size=(16, task.width)).astype(np.float32), "bias": np.zeros(task.width, np.float32)}
    return dataclasses.replace(model, task=task, params=model.params | {"head": {"linear": head}})


def log_probability(model, ids, given):
    return tiny.log_probabilities(model, ids)[range(given - 1, len(ids) - 1), ids[given:]].sum()


def test_a_text_follows_the_models_own_bos_in_every_score(tmp_path):
    model = released(decoder(), tmp_path / "given", {"bos_token": "<|go|>"})
    expected = log_probability(model, [GO, *b"owl"], 1)
    for each in copies(model, tmp_path):
        assert each.score("owl")["log_probability"] == pytest.approx(expected, abs=1e-4)
    whole = gb.evaluate(gb.Evaluate(model=model, task=gb.prompting.Perplexity(), data=[{"text": "owl"}]))
    assert whole.records[0]["log_probability"] == pytest.approx(expected, abs=1e-4) and "<|go|>" in whole.protocol
    assert json.loads((tmp_path / "exported/config.json").read_text())["bos_token_id"] == GO


@pytest.mark.parametrize(("token", "text"), [(SEP, "<|sep|><|sep|>"), (END, ""), (TURN, "")])
def test_generation_passes_a_separator_and_stops_at_each_eos(token, text, tmp_path):
    model = decoder()
    model.params["backbone"]["final_norm"] = {"scale": np.zeros(16, np.float32), "bias": np.ones(16, np.float32)}
    model.params["lm"]["table"][token] = 9  # so it always writes this token
    released(model, tmp_path / "given", {"sep_token": "<|sep|>"})
    edit(tmp_path / "given/generation_config.json", {"eos_token_id": [END, TURN]})
    for each in copies(gb.load(tmp_path / "given"), tmp_path):
        assert each.generate("a", 2, temperature=0) == text
    options = json.loads((tmp_path / "exported/tokenizer_config.json").read_text())
    assert (options["sep_token"], options["eos_token"]) == ("<|sep|>", "<|endoftext|>")


def test_a_prompt_that_spells_a_special_token_needs_a_choice(tmp_path, capsys):
    model = released(decoder(), tmp_path)
    for call in (model.generate, model.score, lambda text: tiny.random_model("bert").fill_mask("[MASK][CLS]" + text)):
        with pytest.raises(gb.UsageError, match=r"token (<\|sep\|>|\[CLS\])\. Give --special-tokens"):
            call("a<|sep|>")
    for flag, ids in {"--special-tokens": [*b"a", SEP], "--no-special-tokens": [*b"a<|sep|>"]}.items():
        main(["score", "--model", str(tmp_path), "--context", "a<|sep|>", "b", flag, "--json"])
        found = json.loads(capsys.readouterr().out)["scores"][0]["log_probability"]
        assert found == pytest.approx(log_probability(model, [*ids, *b"b"], len(ids)), abs=1e-4)
    assert SEP not in model.tokenizer.encode("a<|sep|>")


def test_a_sentencepiece_prompt_can_hold_a_special_token(corpus):
    model = tiny.random_model("gpt", gb.train_tokenizer(corpus, "sentencepiece", 330))
    assert model.score("the<|endoftext|>", special_tokens=True)["tokens"][-1] == "<|endoftext|>"


def test_a_template_may_spell_a_special_token_and_its_data_never_becomes_one():
    model, rows = decoder(), [{"q": "a", "label": "b"}]

    def ranked(data, **options):
        task = gb.prompting.Prompt(template="{q}<|sep|>", choices=("b", "c"), **options)
        return gb.evaluate(gb.Evaluate(model=model, task=task, data=data)).records[0]["log_probabilities"][0]

    def tuned(data, **options):
        task = gb.Complete(template="{q}<|sep|>", target="{label}", **options)
        return gb.inspect(gb.Finetune(model=model, task=task, train=data))[0]["ids"][0]

    assert ranked(rows, special_tokens=True) == pytest.approx(log_probability(model, [*b"a", SEP, *b" b"], 2), abs=1e-4)
    assert tuned(rows, special_tokens=True) == [*b"a", SEP, *b" b"]
    assert tuned(rows, special_tokens=False) == [*b"a<|sep|> b"]
    for use in (ranked, tuned):
        with pytest.raises(gb.UsageError, match="--special-tokens"):
            use(rows)
        with pytest.raises(gb.UsageError, match=r"Item 0 .* spells the special token <\|go\|>"):
            use([{"q": "<|go|>", "label": "b"}], special_tokens=True)


def test_the_truncation_side_and_length_are_kept_through_fine_tuning(tmp_path):
    options = {"truncation_side": "left", "model_max_length": 6}
    model = released(with_head(gb.Classify(labels=("x", "y"))), tmp_path / "given", options)
    assert model.predict("abcdefgh") == model.predict("efgh") != model.predict("abcd")
    assert (
        model.tokenizer.fingerprint
        != released(model, tmp_path / "b", {"truncation_side": "right"}).tokenizer.fingerprint
    )
    train = [("ab", "x"), ("cd", "y")]
    tuned = gb.finetune(gb.Finetune(model=model, train=train, seq_len=5, epochs=1, out=tmp_path / "run")).model
    for each in copies(tuned, tmp_path):
        assert each.predict("abcdefgh") == tuned.predict("fgh") != tuned.predict("abc")


def test_a_model_that_was_stored_without_its_usage_cuts_pairs_as_it_did(tmp_path):
    def kept():
        model = gb.load(tmp_path)
        (row,) = Encoded.of(model, [model.task.example(("aaaa", "bbbb"), "")], "inputs").rows
        model.save(tmp_path)
        return bytes(each for each in row.arrays["tokens"].tolist() if each < 256)

    dataclasses.replace(with_head(gb.Regress()), seq_len=8).save(tmp_path)
    assert kept() == b"aabbb"
    description = json.loads((tmp_path / "vocabulary.json").read_text())
    del description["usage"]
    (tmp_path / "vocabulary.json").write_text(json.dumps(description))
    assert kept() == kept() == b"aaabb"


SIGMOID = "torch.nn.modules.activation.Sigmoid"


@pytest.mark.parametrize(
    ("config", "general"),
    [
        ({"sentence_transformers": {"activation_fn": SIGMOID}}, None),
        ({"sentence_transformers": None, "sbert_ce_default_activation_function": SIGMOID}, None),
        ({"sentence_transformers": {"version": "4"}, "sbert_ce_default_activation_function": None}, None),
        ({}, {"model_type": "CrossEncoder", "activation_fn": SIGMOID}),
    ],
)
def test_a_cross_encoders_activation(config, general, tmp_path):
    plain, folder = with_head(gb.Regress()), tmp_path / "given"
    released(plain, folder, config=config)
    if general:
        (folder / "modules.json").write_text('[{"path": "", "type": "sentence_transformers.models.Transformer"}]')
        edit(folder / "config_sentence_transformers.json", general)
    expected = 1 / (1 + np.exp(-plain.predict([("a", "b")])[0]["value"]))
    for each in copies(gb.load(folder), tmp_path):
        assert each.predict([("a", "b")])[0]["value"] == pytest.approx(expected, abs=1e-6)
    with pytest.raises(gb.UsageError, match="sigmoid gives values from 0 to 1"):
        gb.inspect(gb.Finetune(model=each, task=gb.Regress(), keep_head=True, train=[("a", "b", 3)]))


def test_an_activation_or_a_layer_that_is_not_computed_is_refused(tmp_path):
    with pytest.raises(gb.UsageError, match=r"activation softplus.*--ignore-option activation_fn"):
        released(
            with_head(gb.Regress()), tmp_path, config={"sentence_transformers": {"activation_fn": "torch.Softplus"}}
        )
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    safetensors.numpy.save_file(tensors | {"crf.moves": np.ones(2, np.float32)}, tmp_path / "model.safetensors")
    with pytest.raises(gb.UsageError, match="--ignore-option crf"):
        gb.load(tmp_path, ignore=["activation_fn"])
    assert gb.load(tmp_path, ignore=["activation_fn", "crf"]).task.activation is None


@pytest.mark.parametrize(("kind", "uncased"), [("BertTokenizerFast", True), ("PreTrainedTokenizerFast", False)])
def test_berts_class_takes_its_casing_from_the_options(kind, uncased, corpus, tmp_path):
    model = tiny.random_model("bert", gb.train_tokenizer(corpus, "wordpiece", 100, lowercase=False), layers=1)
    assert released(model, tmp_path, {"tokenizer_class": kind, "do_lower_case": True}).tokenizer.lowercase == uncased


def test_a_special_token_that_only_the_options_name_stays_text_in_data(tmp_path):
    (tmp_path / "vocab.txt").write_text("[UNK]\n<\nx\n>\n")
    edit(tmp_path / "added_tokens.json", {"<x>": 4})
    edit(tmp_path / "special_tokens_map.json", {"additional_special_tokens": ["<x>"]})
    assert gb.load_tokenizer(tmp_path).encode("<x>") == [1, 2, 3]


def test_a_mask_takes_all_the_spaces_before_it_if_its_files_say_so(tmp_path):
    model = released(tiny.random_model("bert").add_tokens([" ran"]), tmp_path)  # an export says so
    assert model.fill_mask("a  [MASK]") == model.fill_mask("a[MASK]")
    edit(tmp_path / "tokenizer_config.json", {"added_tokens_decoder": {258: {"content": "[MASK]", "special": True}}})
    assert gb.load(tmp_path).fill_mask("a [MASK]") != model.fill_mask("a [MASK]")


def test_an_export_that_left_lstrip_out_keeps_the_space_with_its_mask(tmp_path):
    model = released(tiny.random_model("bert").add_tokens([" ran"]), tmp_path)
    content = (tmp_path / "tokenizer.json").read_text()
    (tmp_path / "tokenizer.json").write_text(content.replace('"lstrip":true', '"lstrip":false').replace("id257", "cls"))
    assert gb.load(tmp_path).fill_mask("a [MASK]") == model.fill_mask("a [MASK]")


def test_a_tagger_whose_ids_transformers_would_change_is_not_exported(tmp_path):
    with pytest.raises(gb.UsageError, match="other tokens for the word 'owl'"):
        with_head(gb.Tag(labels=("a", "b"))).add_tokens("owl").export(tmp_path)
