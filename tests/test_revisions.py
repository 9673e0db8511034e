"""Models on a stand-in for the Hub: revisions, and what is fetched before a model is refused."""

import json

import huggingface_hub.constants
import huggingface_hub.hf_api
import pytest
import stand_in_hub
import tiny

import gptbert as gb
from gptbert.cli.main import main
from gptbert.hub import importing


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with stand_in_hub.serving(page=20) as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        places = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": tmp_path / "cache"}
        for name, value in (places | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
        yield server


def publish(hub, folder, layers, branch="main", **options):
    tiny.random_model("gpt-modern", layers=layers).export(folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | options))
    return hub.commit("lab/owl", folder, branch)


def test_a_revision_chooses_the_weights_and_the_model_knows_its_commit(hub, tmp_path):
    early, late = publish(hub, tmp_path / "early", 1, "chck_1M"), publish(hub, tmp_path / "late", 2)
    for name, revision, layers, commit in [
        ("lab/owl", None, 2, late),
        ("lab/owl", "chck_1M", 1, early),
        ("lab/owl@chck_1M", None, 1, early),
        ("lab/owl", early, 1, early),
    ]:
        model = gb.load(name, revision=revision)
        assert (len(model.params["backbone"]) - 1, model.source) == (layers, ("lab/owl", commit))
    main(["export", "--model", "lab/owl", "--revision", "chck_1M", "--out", str(tmp_path / "copy")])
    assert gb.load(tmp_path / "copy").config.layers == 1 and gb.load(tmp_path / "copy").source is None
    for name, message in [("lab/owl", "no such branch"), ("lab/owl@main", "already"), (tmp_path / "copy", "a folder")]:
        with pytest.raises(gb.UsageError, match=message):
            gb.load(name, revision="chck_2M")


def test_a_run_records_its_commit_and_stays_on_it(hub, corpus, tmp_path):
    commit = publish(hub, tmp_path / "early", 1)
    gb.pretrain(settings := tiny.settings("gpt", corpus, tmp_path / "run", model="lab/owl", steps=1))
    assert json.loads((tmp_path / "run/run.json").read_text())["configuration"]["source"][:2] == ["lab/owl", commit]
    publish(hub, tmp_path / "late", 2)
    assert gb.pretrain(settings).resumed_from == 1


def test_files_of_two_commits_are_never_mixed(hub, tmp_path, monkeypatch):
    def read_tokenizer(*args, read=importing.read_tokenizer):
        publish(hub, tmp_path / "late", 1, rope_theta=5.0)
        return read(*args)

    publish(hub, tmp_path / "early", 1)
    monkeypatch.setattr(importing, "read_tokenizer", read_tokenizer)
    with pytest.raises(gb.UsageError, match="changed while it was fetched"):
        gb.load("lab/owl")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_type": "mamba"}, "model_type mamba"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "rope_scaling.rope_type to llama3"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_scaling.type to linear"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 5.0}}, "rope_parameters.rope_type to yarn"),
        ({"rope_parameters": {"rope_theta": 5.0, "mrope_section": [1]}}, "option rope_parameters.mrope_section"),
        ({"is_causal": False}, "is_causal to False"),
        ({"sliding_window": 4}, "unknown option sliding_window"),
        ({"mlp_bias": True}, "mlp_bias must be the same as attention_bias"),
        ({"model_type": "qwen3", "use_sliding_window": True}, "use_sliding_window to True"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"architectures": ["LlamaForMultipleChoice"]}, "is a LlamaForMultipleChoice"),
    ],
)
def test_what_is_not_computed_is_refused_before_the_weights_are_fetched(options, message, hub, tmp_path):
    publish(hub, tmp_path / "model", 2, **options)
    with pytest.raises(gb.UsageError, match=message):
        gb.load("lab/owl")
    assert "config.json" in dict(hub.served) and "model.safetensors" not in dict(hub.served)
