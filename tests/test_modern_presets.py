"""The modern presets and Ettin's: their defaults, their exports, and the runs that began on an older shape."""

import dataclasses
import json

import pytest
import tiny

import gptbert as gb
from gptbert import presets
from gptbert.cli.main import main
from gptbert.migration.runs import _PRESETS
from gptbert.text.tokenizer import with_usage
from gptbert.text.usage import Frame, Usage

PACKED = gb.Masked(rate=0.3, sentence_task="none", isolate_documents=True)


def test_an_encoder_of_today_packs_documents_wherever_it_comes_from(corpus, tmp_path):
    tiny.random_model("bert-modern").export(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "modernbert"
    converted = tiny.random_model("gpt-modern").with_config(attention="bidirectional")
    for start in ({}, {"model": tmp_path}, {"model": converted}):
        data = tiny.dataset("bert-modern", corpus, documents="paragraph", **start)
        assert data.task == PACKED and data.batch(0)["lengths"].mean() > 15
    assert tiny.dataset("bert", corpus).task == gb.Masked()


@pytest.mark.parametrize(("size", "millions"), [("17m", 17), ("32m", 32), ("68m", 68), ("150m", 149)])
def test_ettins_sizes(size, millions):
    assert round(gb.count_parameters(gb.preset(f"ettin-encoder-{size}")) / 1e6) == millions


def test_ettins_pair_shares_a_vocabulary_and_a_recipe(corpus):
    sizes = {"layers": 2, "width": 16, "heads": 2, "mlp_width": 24, "vocab_size": 300}
    pair = [gb.preset(f"ettin-{kind}-17m", **sizes) for kind in ("encoder", "decoder")]
    encoder, decoder = (gb.dataset(gb.Pretrain(arch=each, data=corpus, batch_size=2, seq_len=16)) for each in pair)
    assert encoder.model.tokenizer.encode("The lazy Dog") == decoder.model.tokenizer.encode("The lazy Dog")
    assert (encoder.task, decoder.task) == (PACKED, gb.Causal(isolate_documents=True))
    assert tiny.hyperparameters(pair[0]) == tiny.hyperparameters(pair[1])
    assert gb.plan(gb.Pretrain(arch="ettin-encoder-17m"), target="v5e-8").fits


def test_an_objective_that_is_given_later_is_not_taken_for_the_presets(corpus, tmp_path):
    gb.pretrain(tiny.settings("bert-modern", corpus, tmp_path, steps=1))
    with pytest.raises(gb.UsageError, match=r"task\.rate: 0\.3 -> 0\.15"):
        gb.pretrain(tiny.settings("bert-modern", corpus, tmp_path, steps=1, objective=gb.Masked()))


def test_a_run_keeps_the_shape_and_the_objective_that_its_preset_had(corpus, tmp_path, monkeypatch, capsys):
    line = f"pretrain --arch bert-modern-tiny --layers 1 --width 16 --tokenizer bytes --data {corpus} --masking word"
    words = [*line.split(), *f"--steps 1 --batch-size 4 --seq-len 16 --holdout 0 --json --out {tmp_path}".split()]
    with monkeypatch.context() as earlier:
        now = presets.PRESETS["bert-modern-tiny"]
        old = dataclasses.replace(
            now, recipe=dataclasses.replace(now.recipe, masking={}), **_PRESETS["bert-modern-tiny"]
        )
        earlier.setitem(presets.PRESETS, "bert-modern-tiny", old)
        main(words)
    capsys.readouterr()
    main(words)
    assert json.loads(capsys.readouterr().out)["resumed_from"] == 1 and gb.load(tmp_path).config.segments == 2


def test_a_frozen_modernbert_keeps_the_layer_that_its_heads_share(tmp_path):
    model, rows = tiny.random_model("bert-modern", layers=1), [("a", "x"), ("b", "y")]
    tuned = gb.finetune(gb.Finetune(model=model, train=rows, freeze_backbone=True, warmup=0, out=tmp_path)).model
    tiny.assert_trees_equal(tuned.params["transform"], model.params["transform"])


def test_a_modernbert_made_causal_exports_a_classifier(tmp_path):
    model = tiny.random_model("bert-modern", layers=1).with_config(attention="causal")
    tuned = gb.finetune(gb.Finetune(model=model, train=[("a", "x"), ("b", "y")], out=tmp_path / "run")).model
    tuned.export(tmp_path / "out")
    found, expected = (each.predict("a dog")["probabilities"] for each in (gb.load(tmp_path / "out"), tuned))
    assert found == pytest.approx(expected, abs=1e-6)


def test_a_decoder_has_its_opening_token_again_after_a_round_trip(corpus):
    tokenizer = gb.train_tokenizer(corpus, "bpe", 300).with_specials(start="<s>")
    usage = Usage(frame=Frame((tokenizer.special("start"),)))
    model = tiny.random_model("gpt-modern", with_usage(tokenizer, usage, without_roles=("cls", "start")))  # as Llama's
    back = model.with_config(attention="bidirectional").with_config(attention="causal")
    assert back.score("a dog", "so") == model.add_special_tokens(mask="[MASK]").score("a dog", "so")
