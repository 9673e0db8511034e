"""The choices that are made for TPUs and GPUs, and how hosts and back ends are found. All of it runs on a CPU."""

import http.server
import json
import os
import re
import subprocess
import sys
import threading
import tomllib
import types
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from etils import epath

import gptbert as gb
from benchmarks import memory
from gptbert.cli.main import main
from gptbert.devices import chips, connecting, hosts, process
from gptbert.inference import generating, runner
from gptbert.inference.sampling import _likeliest_until
from gptbert.nn.config import Execution
from gptbert.tasks.base import Row
from gptbert.tasks.batching import Epochs


def estimate(arch, target, **options):
    found = gb.plan(gb.Pretrain(arch=arch, **options), target)
    assert found.estimated and not found.program
    return found


@pytest.fixture(autouse=True)
def without_libtpu(monkeypatch):
    monkeypatch.setattr(chips, "has_compiler", lambda target: False)


def test_an_old_gpu_takes_float32_and_plain_attention_and_says_so(capsys):
    old, new = (estimate("gpt-modern", target) for target in ("t4-1", "l4-1"))
    assert (old.precision, old.attention, new.precision, new.attention) == ("float32", "plain", "bfloat16", "cudnn")
    said = capsys.readouterr().err
    assert "NVIDIA T4 has no bfloat16" in said and "needs compute capability 8.0" in said
    with pytest.raises(gb.UsageError, match=r"T4 has 7\.5"):
        estimate("gpt-modern", "t4-1", kernel="cudnn", precision="bfloat16")


def test_an_estimate_is_labelled_and_gives_advice(capsys):
    main(["plan", "--arch", "gpt2-small", "--target", "h100-8"])
    assert "an estimate, not compiled" in (shown := capsys.readouterr().out) and "By this estimate it fits" in shown
    main(["plan", "--arch", "gpt3-13b", "--target", "a100-4", "--json"])
    found = json.loads(capsys.readouterr().out)
    assert found["estimated"] and not found["fits"] and "devices or more" in found["advice"][0]
    assert found["devices"] == "4 x NVIDIA A100 40GB" and found["bytes_available"] == 30 * 2**30
    sliced = gb.plan(gb.Pretrain(arch="gpt3-6.7b"), "v5p-16", slices=2)
    assert sliced.devices == "16 x TPU v5" and sliced.mesh["data"] % 2 == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "arch", ["gpt1", "gpt2-small", "gpt2-medium", "gpt2-large", "gpt2-xl", "bert-base", "bert-large"]
)
def test_attention_dropout_costs_few_micro_batches(arch):
    length = min(gb.preset(arch).context, 1024)
    faithful, fused = (estimate(arch, "v5e-8", seq_len=length, attention_dropout=rate) for rate in (0.1, 0))
    assert (faithful.attention, fused.attention) == ("plain", "splash") and faithful.fits and fused.fits
    assert faithful.microbatches <= 1.5 * fused.microbatches and faithful.remat == fused.remat


@pytest.mark.slow
def test_xla_finds_that_attention_dropout_stores_no_matrix(monkeypatch):
    config = gb.preset("gpt2-small", layers=6, width=128, heads=2, vocab_size=300)
    faithful, without = (memory.bytes_per_example(config, attention_dropout=rate) for rate in (0.1, 0))
    monkeypatch.setattr("gptbert.train.execution._QUERY_CHUNK", 0)
    matrices = config.layers * config.heads * config.context**2 * 4
    assert faithful < 1.5 * without and faithful + 1.5 * matrices < memory.bytes_per_example(config)


@pytest.mark.parametrize(
    ("target", "options", "compiled", "error"),
    [
        ("v5e-16", {"arch": "gpt2-xl", "mesh": "fsdp=16", "microbatches": 3, "remat": True}, 10.1, 0.04),
        ("v5p-1024", {"arch": "gpt3-175b", "mesh": "data=2,fsdp=256", "microbatches": 1, "remat": True}, 58.0, -0.11),
        ("v5e-4", {"arch": "bert-large", "batch_size": 4096, "seq_len": 512, "microbatches": 1}, 1362, -0.23),
    ],
)
def test_the_estimates_error_against_the_tpu_compiler_is_the_manuals(target, options, compiled, error, monkeypatch):
    """Those steps were compiled with their attention matrices stored."""
    monkeypatch.setattr("gptbert.train.execution._QUERY_CHUNK", 0)
    found = estimate(target=target, scan=True, **options)
    assert found.bytes_per_device / 2**30 / compiled - 1 == pytest.approx(error, abs=0.01)


@pytest.mark.parametrize(("target", "dtype"), [("v5e-1", "float32"), ("t4-1", "float32"), ("h100-1", "bfloat16")])
@pytest.mark.parametrize("beams", [1, 4])
def test_the_key_value_cache_of_a_large_model_fits(target, dtype, beams, monkeypatch):
    tiny.pretend(monkeypatch.setattr, target)
    config, sizes = gb.preset("gpt2-large"), []
    model = gb.Model(config, {}, gb.load_tokenizer("bytes"), execution=Execution(dtype=jnp.dtype(dtype)))
    monkeypatch.setattr(generating, "rounded", lambda model: model)
    monkeypatch.setattr(generating, "Decoder", lambda model, prompts, *rest: sizes.append(len(prompts) * beams))
    prompts = [(number,) * 900 for number in range(100)]
    list(generating._decoders(runner.Runner(model), prompts, generating.Decoding(max_new_tokens=124, beams=beams)))
    cache = 2 * 36 * 1024 * 1280 * jnp.dtype(dtype).itemsize * max(sizes)
    free = chips.planned_devices(target)[0].memory - 4 * gb.count_parameters(config)
    assert free / 20 < cache < free / 2


def test_scoring_and_embedding_take_smaller_batches_on_a_smaller_device(monkeypatch):
    model, sizes = gb.Model(gb.preset("gpt2-xl"), {}, gb.load_tokenizer("bytes")), []
    for target in ("t4-1", "h100-1"):
        tiny.pretend(monkeypatch.setattr, target)
        sizes.append([next(runner.Runner(model).batches([1024] * 99, 1024, cached=each))[1] for each in (None, 0)])
    assert sizes[1] == [16, 16] and 1 <= sizes[0][1] < sizes[0][0] < 16


def test_fixed_lengths_change_only_the_padding():
    lengths = np.minimum(200, 3 + np.random.default_rng(0).exponential(25, 2000).astype(int))
    rows = [Row({"tokens": np.ones(length, np.int32), "number": number}) for number, length in enumerate(lengths)]
    fitted = list(map(Epochs(rows, 200, 32, 0, True).batch, range(70)))
    for shapes, widths in {1: {200}, 2: {64, 200}}.items():
        fixed = list(map(Epochs(rows, 200, 32, 0, True, shapes).batch, range(70)))
        assert {batch["tokens"].shape[1] for batch in fixed} == widths
        for one, other in zip(fitted, fixed, strict=True):
            assert (one["number"] == other["number"]).all() and one["tokens"].sum() == other["tokens"].sum()


@pytest.mark.slow
def test_fine_tuning_on_an_accelerator_compiles_three_programs_for_the_same_result(tmp_path, monkeypatch):
    examples = [("dog " * (1 + n % 22) + "ab"[n % 2], "ab"[n % 2]) for n in range(300)]
    options = {"model": tiny.random_model("bert", layers=1, context=128), "epochs": 1, "log_every": 1, "dropout": 0.1}
    options |= {"train": examples, "dev": {"all": examples, "short": examples[:3]}, "precision": "float32"}
    expected = gb.finetune(gb.Finetune(out=tmp_path / "cpu", **options))
    tiny.pretend(monkeypatch.setattr, "t4-1")
    with tiny.counting_compilations() as compiled:
        found = gb.finetune(gb.Finetune(out=tmp_path / "gpu", **options))
    names = [each["fun_name"] for each in compiled]
    assert sorted(name for name in names if any(part in name for part in ("step", "apply"))) == [
        "jit(_apply)",
        "jit(train_step)",
    ]
    assert len(names) <= 4  # the initial state, and a test that the weights are finite
    assert tiny.losses(found.out) == pytest.approx(tiny.losses(expected.out), abs=1e-5)
    assert found.metrics == pytest.approx(expected.metrics)


def test_the_threshold_keeps_what_sorting_keeps_with_ties_too():
    draws = np.random.default_rng(0)
    logits = np.concatenate([draws.normal(0, 3, (20, 50)), draws.integers(-3, 0, (20, 50))]).astype(np.float32)
    logits -= logits.max(axis=1, keepdims=True)
    order, shares = np.argsort(-logits, axis=1, kind="stable"), np.asarray(jax.nn.softmax(logits))
    for weights, budget in [(np.ones_like(logits), k) for k in (1, 7, 50, 99)] + [(shares, p) for p in (0, 0.31, 0.93)]:
        ranked = np.take_along_axis(weights, order, 1).astype(np.float64)
        wanted = (np.cumsum(ranked, axis=1) - ranked < budget) | (np.arange(50) == 0)
        kept = np.isfinite(jax.jit(_likeliest_until)(logits, weights, np.float32(budget)))
        np.testing.assert_array_equal(np.take_along_axis(kept, order, 1), wanted)


def test_the_next_batch_is_started_before_one_is_awaited(monkeypatch):
    events, apply = [], runner._apply
    monkeypatch.setattr(runner, "_apply", lambda *inputs: events.append("start") or apply(*inputs))
    monkeypatch.setattr(runner, "on_host", lambda outputs: events.append("wait") or jax.device_get(outputs))
    tiny.random_model("bert").embed(["a", "b", "c"], batch_size=1)
    assert events == ["start", "start", "wait", "start", "wait", "wait"]


@pytest.fixture
def metadata(monkeypatch):
    """A TPU VM, whose metadata server is on loopback. Gives its attributes, and the requests that it got."""
    attributes, asked = {}, []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(key := self.path.rpartition("/")[2])
            self.send_response(200 if key in attributes else 404)
            self.end_headers()
            self.wfile.write(attributes.get(key, "").encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("GCE_METADATA_IP", f"127.0.0.1:{server.server_port}")
        monkeypatch.setenv("TPU_ML_PLATFORM", "JAX")
        monkeypatch.delenv("TPU_SKIP_MDS_QUERY")
        yield attributes, asked
        server.shutdown()


def test_hosts_are_counted_from_the_environment_first(metadata, monkeypatch):
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "localhost")
    assert connecting.find_cluster()[0] == 1
    for name, value in {"TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": "1", "MEGASCALE_NUM_SLICES": "3"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("MEGASCALE_SLICE_ID", "2")
    monkeypatch.setenv("MEGASCALE_COORDINATOR_ADDRESS", "first:8080")
    count, arguments = connecting.find_cluster()
    assert (count, arguments["process_id"], arguments["coordinator_address"]) == (6, 5, "first:8482")
    assert arguments["cluster_detection_method"] == "deactivate" and metadata[1] == []


def test_a_plain_tpu_vm_asks_its_metadata_and_stops_without_an_answer(metadata, monkeypatch):
    monkeypatch.setattr(connecting, "_settled", False)
    with pytest.raises(gb.UsageError, match=r"did not list this TPU's hosts .*404.*--hosts 1"):
        gb.connect()
    gb.connect(hosts=1)
    assert connecting.all_devices() and len(metadata[1]) == 1
    metadata[0].update({"worker-network-endpoints": "u:u:10.0.0.2,u:u:10.0.0.3", "tpu-env": "WORKER_ID: '0'\n"})
    assert connecting.find_cluster() == (2, {"cluster_detection_method": "gcetpu"})
    metadata[0]["tpu-env"] += "MEGASCALE_NUM_SLICES: '2'\n"
    assert connecting.find_cluster()[0] == 4


def test_a_host_of_a_slice_that_has_not_joined_the_others_stops(monkeypatch):
    slice_of_two = [types.SimpleNamespace(platform="tpu", process_index=number // 4) for number in range(8)]
    monkeypatch.setattr(jax, "devices", lambda: slice_of_two)
    with pytest.raises(gb.UsageError, match="belong to 2 hosts, which have not joined"):
        connecting.all_devices()


def slurm_shares(tasks, visible, **variables):
    """What each task on the first of two nodes tells JAX."""
    job = {"JOB_ID": "1", "STEP_NODELIST": "127.0.0.1", "NNODES": "2", "NTASKS": str(tasks + 1)}
    job |= {"GTIDS": ",".join(map(str, range(tasks))), **variables}
    for task in map(str, range(tasks)):
        own = {f"SLURM_{name}": value for name, value in (job | {"PROCID": task, "LOCALID": task}).items()}
        with mock.patch.dict(os.environ, own, CUDA_VISIBLE_DEVICES=visible):
            yield connecting.find_cluster()[1]["local_device_ids"]


@pytest.mark.parametrize(
    ("tasks", "visible", "variables", "shares"),
    [
        (1, "0,1,2", {}, [[0, 1, 2]]),
        (3, "0,1,2", {"GPUS_ON_NODE": "3"}, [[0], [1], [2]]),
        (2, "4,5,6,7", {"GPUS_ON_NODE": "4"}, [[0, 1], [2, 3]]),
        (2, "0,1,2,3", {"GPUS_PER_TASK": "2"}, [[0, 1], [2, 3]]),  # with --gpu-bind=none
        (2, "0,1", {"GPUS_PER_TASK": "a100:2"}, [[0, 1], [0, 1]]),
        (2, "0,1", {"GPUS_ON_NODE": "4"}, [[0, 1], [0, 1]]),
        (2, "2", {}, [[0], [0]]),
        (2, "", {}, [None, None]),
    ],
)
def test_slurm_tasks_use_every_gpu_once(tasks, visible, variables, shares):
    assert list(slurm_shares(tasks, visible, **variables)) == shares


def test_slurm_tasks_that_cannot_share_the_gpus_stop_unless_the_user_has_chosen(monkeypatch):
    with pytest.raises(gb.UsageError, match="2 Slurm tasks on this node cannot share its 3 GPUs"):
        list(slurm_shares(2, "0,1,2"))
    monkeypatch.setenv("JAX_LOCAL_DEVICE_IDS", "2")
    assert list(slurm_shares(2, "0,1,2")) == [None, None]


def test_a_single_host_imports_nothing_private_from_jax():
    sources = Path(gb.__file__).parent.rglob("*.py")
    lines = [line for path in sources for line in path.read_text().splitlines() if "jax._src" in line]
    assert len(lines) == 2  # for several hosts, and for a sweep's workers
    assert all(line.startswith("    from") for line in lines) and not jax.distributed.is_initialized()


def test_an_installed_back_end_that_did_not_start_is_announced(tmp_path):
    """The plugin is a stand-in that fails, as the real one does on an old driver."""
    (info := tmp_path / "stand_in-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: stand-in\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[jax_plugins]\nxla_cuda13 = stand_in\n")
    (tmp_path / "stand_in.py").write_text("def initialize():\n    raise RuntimeError('the driver is too old')\n")
    script = "from gptbert.devices.connecting import all_devices; all_devices(); all_devices()"
    for platforms, warnings in {"": 1, "cpu": 0}.items():
        env = os.environ | {"PYTHONPATH": str(tmp_path), "JAX_PLATFORMS": platforms}
        said = subprocess.run(
            [sys.executable, "-c", script], env=env, capture_output=True, text=True, check=True
        ).stderr
        assert said.count("RUNNING ON THE CPU") == said.count("gptbert[cuda12]") == warnings


def test_the_notebook_instructions_install_no_second_cuda_plugin():
    root = Path(__file__).parents[2]
    extras = tomllib.loads((root / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    rows = re.findall(
        r'`%pip install "\.\[(\w+)\]"` \| `!gptbert check --platform (\w+)`', (root / "docs/devices.md").read_text()
    )
    installed = {platform: extras[extra][0].partition(">")[0] for extra, platform in rows}
    assert installed == {"gpu": "jax[cuda12]", "tpu": "jax[tpu]"}


@pytest.fixture
def cache_settings(monkeypatch):
    """What `prepare_compiling` would tell JAX."""
    told = {}
    monkeypatch.setattr(jax.config, "update", told.__setitem__)
    monkeypatch.setattr(process.compilation_cache, "reset_cache", lambda: None)
    monkeypatch.setattr(process, "_shared", set())
    return told


def test_xla_is_never_handed_a_bucket(cache_settings, monkeypatch, tmp_path):
    process.prepare_compiling(tmp_path)
    assert "jax_persistent_cache_enable_xla_caches" not in cache_settings
    monkeypatch.setattr(process, "cache_root", epath.Path)
    process.prepare_compiling("gs://bucket/cache")
    assert cache_settings["jax_compilation_cache_dir"] == "gs://bucket/cache/compiled"
    assert cache_settings["jax_persistent_cache_enable_xla_caches"] == "none"


def test_hosts_use_only_a_compilation_cache_that_they_share(cache_settings, monkeypatch, tmp_path):
    monkeypatch.setattr(hosts, "count", lambda: 2)
    for shared in (False, True):
        monkeypatch.setattr(hosts, "share", lambda folder, shared=shared: shared)
        process.prepare_compiling(tmp_path, on_all_hosts=True)
        assert cache_settings.get("jax_compilation_cache_dir") == (str(tmp_path / "compiled") if shared else None)
