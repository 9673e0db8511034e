"""Export and import without PyTorch. tests/peers checks the same folders against transformers."""

import dataclasses
import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import tiny

import gptbert as gb
from gptbert.cli.main import main


def exported(family, folder, **changes):
    model = tiny.random_model(family, **changes)
    model.export(folder)
    return model


def edit(folder, config=None, tensors=None):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | (config or {})))
    found = safetensors.numpy.load_file(folder / "model.safetensors")
    safetensors.numpy.save_file((tensors or dict)(found), folder / "model.safetensors")


@pytest.mark.parametrize("family", ["gpt", "bert"])
@pytest.mark.parametrize("tied", [True, False])
def test_export_and_import_return_every_tensor_bit_for_bit(family, tied, tmp_path):
    model = exported(family, tmp_path, tied_output=tied)
    loaded = gb.load(tmp_path)
    tiny.assert_trees_equal(
        loaded.params, {part: tree for part, tree in model.params.items() if family == "bert" or part != "order"}
    )
    assert loaded.config.tied_output == tied and loaded.tokenizer.encode("a é [MASK]") == model.tokenizer.encode(
        "a é [MASK]"
    )
    assert loaded.tokenizer.specials.items() >= model.tokenizer.specials.items()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_storage_and_compute_types_are_separate(dtype, tmp_path):
    tiny.random_model("bert").export(tmp_path / "half", dtype=dtype)
    model = gb.load(tmp_path / "half")
    model.export(tmp_path / "again")
    one, other = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("half", "again"))
    assert one == other and model.params["tokens"]["embedding"].dtype == jnp.float32


def test_old_spellings_shards_and_unused_tensors(tmp_path, capsys):
    model = exported("bert", tmp_path)
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors") | {"extra.weight": np.ones(2, np.float32)}
    old = {
        name.removeprefix("bert.").replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in tensors.items()
    }
    places = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(old)}
    (tmp_path / "model.safetensors").unlink()
    for file in set(places.values()):
        safetensors.numpy.save_file({name: old[name] for name in old if places[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    tiny.assert_trees_equal(gb.load(tmp_path).params, model.params)
    assert "not used: extra.weight" in capsys.readouterr().err
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../model-0.safetensors"}}))
    with pytest.raises(gb.UsageError, match="outside its folder"):
        gb.load(tmp_path)


def test_an_output_table_that_differs_stays_untied_whatever_the_configuration_says(tmp_path):
    model = exported("gpt", tmp_path, tied_output=False)
    edit(tmp_path, {"tie_word_embeddings": True})
    tiny.assert_trees_equal(gb.load(tmp_path).params["lm"], model.params["lm"])


def without(ending):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if not name.endswith(ending)}


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"model_type": "t5"}, None, "model_type t5"),
        ({"architectures": ["BertForSomething"]}, None, "is a BertForSomething"),
        ({"position_embedding_type": "relative_key"}, None, "position_embedding_type to relative_key"),
        ({"hidden_act": "silu"}, None, "activation silu"),
        ({"alibi": True}, None, "unknown option alibi"),
        ({"norm_type": "rms", "gain": 2}, None, "--ignore-option norm_type --ignore-option gain"),
        ({"auto_map": {"AutoModel": "own.Model"}}, None, "unknown option auto_map"),
        ({"model_type": None, "architectures": None, "type_vocab_size": 1}, None, "has no model_type"),
        ({"model_type": None, "architectures": ["BertGenerationEncoder"]}, None, "has no model_type"),
        ({"hidden_size": "16"}, None, "not valid"),
        ({"num_hidden_layers": 1}, None, r"layer\.1\..* is not expected"),
        ({"intermediate_size": 8}, None, r"intermediate.dense.bias is \(24,\), not \(8,\)"),
        ({"architectures": ["BertForTokenClassification"]}, None, "classifier.weight is missing"),
        (
            {"architectures": ["BertForSequenceClassification"], "problem_type": "regression"},
            None,
            "problem_type",
        ),
        (None, without("1.output.dense.bias"), "bert.encoder.layer.1.output.dense.bias is missing"),
        (None, without("predictions.bias"), "cls.predictions.bias is missing"),
    ],
)
def test_loading_is_strict(config, tensors, message, tmp_path):
    exported("bert", tmp_path)
    edit(tmp_path, config, tensors)
    with pytest.raises(gb.UsageError, match=message):
        gb.load(tmp_path)


@pytest.mark.parametrize("family", ["gpt", "bert"])
@pytest.mark.parametrize("architectures", [{}, {"architectures": None}])
def test_an_older_upload_with_notes_of_its_own_loads(family, architectures, tmp_path):
    exported(family, tmp_path)
    before = gb.load(tmp_path)
    notes = {"language": ["fi", "sv"], "name": "ours", "author": {"team": "x"}, "num_train_epochs": 3, "unset": None}
    edit(tmp_path, {"model_type": None, "pad_token_id": 0, "max_seq_length": 9, **notes, **architectures})
    assert gb.load(tmp_path).config == before.config
    tiny.assert_trees_equal(gb.load(tmp_path).params, before.params)


def with_modules(folder, *later, **pooling):
    kinds = ["Transformer", "Pooling", *later]
    modules = [
        {"path": f"{index}_{kind}" * bool(index), "type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(kinds)
    ]
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 6}')
    return gb.load(folder)


def test_sentence_transformers_modules_are_applied_by_default_and_kept(tmp_path):
    plain = exported("bert", folder := tmp_path / "given", layers=1)
    model = with_modules(folder, "Normalize", pooling_mode_cls_token=True, pooling_mode_mean_tokens=False)
    first = plain.embed(["ab", "abcd"], pooling="cls").vectors
    np.testing.assert_array_equal(model.embed(["ab"], pooling="mean").vectors, plain.embed(["ab"]).vectors)
    assert model.embed(["ab"], attention=True).attention[0].shape == (1, 2, 4, 4)
    with pytest.raises(gb.UsageError, match="other layers, give --pooling"):
        model.embed(["ab"], layers=0)
    head = {"linear": {"kernel": np.ones((16, 1), np.float32), "bias": np.ones(1, np.float32)}}
    dataclasses.replace(model, task=gb.Regress(), params=model.params | {"head": head}).export(tmp_path / "tuned")
    model.save(tmp_path / "saved")
    model.export(tmp_path / "exported")
    (tmp_path / "exported/config.json").unlink()  # as a kill leaves it
    model.export(tmp_path / "exported")
    for each in (model, *(gb.load(tmp_path / name) for name in ("saved", "exported", "tuned"))):
        found = each.embed(["ab", "abcdefgh"]).vectors
        np.testing.assert_allclose(found, first / np.linalg.norm(first, axis=1, keepdims=True), atol=1e-6)
    for each, message in [
        (plain, "no modules.json"),
        (with_modules(folder, "LSTM"), "Transformer, Pooling, LSTM"),
        (with_modules(folder, "Dense"), "damaged or missing"),
        (with_modules(folder, pooling_mode="median"), "pooling mode median"),
    ]:
        with pytest.raises(gb.UsageError, match=message):
            each.embed(["ab"], pooling="sentence-transformers")


def test_an_unknown_option_can_be_vouched_for_and_a_pickle_is_not_opened_unasked(tmp_path):
    exported("gpt", tmp_path)
    edit(tmp_path, {"my_note": 1})
    main(["export", "--model", str(tmp_path), "--ignore-option", "my_note", "--out", str(tmp_path / "out")])
    with pytest.raises(gb.UsageError, match="unknown option my_note"):
        gb.load(tmp_path)
    assert gb.load(tmp_path, ignore=["my_note"]).config.layers == 2
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(gb.UsageError, match=r"never opened.*--allow-pickle.*save_pretrained"):
        gb.load(tmp_path, ignore=["my_note"])


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("gpt", {"positions": "none"}),
        ("gpt", {"window": 4}),
        ("gpt", {"norm": "rms"}),
        ("gpt", {"activation": "swiglu"}),
        ("gpt", {"attention": "right-to-left"}),
        ("gpt", {"output_bias": True}),
        ("gpt", {"mlp_width": 24, "norm_position": "post"}),
        ("bert", {"attention": "causal"}),
        ("bert", {"norm_position": "pre"}),
    ],
)
def test_what_the_layout_cannot_express_is_refused_by_name_and_writes_nothing(family, change, tmp_path):
    with pytest.raises(gb.UsageError, match="cannot express .*{}={}".format(*next(iter(change.items())))):
        exported(family, tmp_path / "out", **change)
    assert not (tmp_path / "out").exists()


def test_spare_rows_are_not_exported_and_no_folder_is_overwritten(tmp_path):
    config = dataclasses.replace(tiny.arch("bert"), vocab_size=300)
    model = gb.Model(config, tiny.random_params(config), gb.load_tokenizer("bytes"))
    model.export(tmp_path)
    assert gb.load(tmp_path).params["lm"]["bias"].shape == (259,)
    with pytest.raises(gb.UsageError, match="not empty"):
        model.export(tmp_path)


def test_a_tokenizer_with_rules_of_its_own_is_refused(tmp_path):
    (tmp_path / "vocab.txt").write_text("[UNK]\n東京\n")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "BertJapaneseTokenizer"}))
    with pytest.raises(gb.UsageError, match="BertJapaneseTokenizer"):
        gb.load_tokenizer(tmp_path)


def test_a_head_that_cannot_be_expressed_can_be_left_out(tmp_path):
    model = tiny.random_model("bert")
    task, params = gb.Regress(head_kind="bilstm"), model.params | {"head": {"linear": {"bias": np.zeros(1)}}}
    tuned = dataclasses.replace(model, task=task, params=params)
    with pytest.raises(gb.UsageError, match="cannot express a BiLSTM"):
        tuned.export(tmp_path)
    tuned.export(tmp_path, head=False)
    tiny.assert_trees_equal(gb.load(tmp_path).params, model.params)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Doubled(gb.Classify):
    factor: float = 2

    def terms(self, logits, batch):
        return super().terms(self.factor * logits, batch)


class Reversed(gb.Classify):
    def decode(self, logits, rows, examples):
        return super().decode([-each for each in logits], rows, examples)


def test_a_task_with_its_own_loss_loads_with_its_labels_and_exports_with_its_length(tmp_path):
    train, start = [("a dog", "dog"), ("a fox", "fox")], tiny.random_model("bert", layers=1, pooler=True)
    model = gb.finetune(gb.Finetune(model=start, task=Doubled(), train=train, seq_len=8, out=tmp_path / "run")).model
    assert gb.load(tmp_path / "run", task=Doubled(labels=("fox", "dog"))).task == model.task
    with pytest.raises(gb.UsageError, match=r"give Doubled\(\)"):
        gb.load(tmp_path / "run", task=Doubled)
    model.export(tmp_path / "out")
    assert gb.load(tmp_path / "out").predict(["the lazy dog"]) == model.predict(["the lazy dog"])
    assert json.loads((tmp_path / "out/tokenizer_config.json").read_text())["model_max_length"] == 8
    with pytest.raises(gb.UsageError, match="no class for the head of Reversed"):
        dataclasses.replace(model, task=Reversed(labels=model.task.labels)).export(tmp_path / "other")


def test_a_mirror_that_serves_files_but_no_commits_tree(tmp_path):
    exported("gpt", folder := tmp_path / "served")
    listing = {"id": "a/b", "sha": "1" * 40, "siblings": [{"rfilename": path.name} for path in folder.iterdir()]}

    class Mirror(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            file = folder / self.path.rpartition("/")[2]
            body = file.read_bytes() if file.is_file() else json.dumps(listing).encode()
            self.send_response(404 if "/tree/" in self.path else 200)
            headers = {"Content-Length": len(body), "X-Repo-Commit": "2" * 40, "ETag": hashlib.sha256(body).hexdigest()}
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "hub")}
        script = f"import gptbert as gb; gb.load('a/b').save({str(tmp_path / 'copy')!r})"
        subprocess.run([sys.executable, "-c", script], env=os.environ | hub, check=True, timeout=120)
        server.shutdown()
    tiny.assert_trees_equal(gb.load(tmp_path / "copy").params, gb.load(folder).params)
