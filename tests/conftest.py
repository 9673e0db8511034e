"""Keeps tests off the network and out of the user's caches."""

import compileall
import gc
import importlib.metadata
import importlib.util
import os
import sys
import tempfile
from pathlib import Path

import pytest
import stand_in_bucket
from texts import write_documents

ON_ACCELERATOR = os.environ.get("GPTBERT_TEST_PLATFORM", "cpu") != "cpu"
os.environ["JAX_PLATFORMS"] = os.environ.get("GPTBERT_TEST_PLATFORM", "cpu")
os.environ["NO_GCE_CHECK"] = "true"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
stand_in_bucket.register()
# Workers inherit the folder, and with it each other's compiled programs.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="gptbert-tests-", ignore_cleanup_errors=True)
    os.environ["GPTBERT_CACHE"] = _cache.name
    _compiled = Path("~/.cache/gptbert-tests").expanduser()  # kept between test runs; a program's key is its content
    _compiled.mkdir(parents=True, exist_ok=True)
    Path(_cache.name, "compiled").symlink_to(_compiled)
    # Where PYTHONDONTWRITEBYTECODE is set, each new process would compile the package again.
    compileall.compile_dir(Path(__file__).parent.parent / "gptbert", quiet=2)
    if not ON_ACCELERATOR:  # compiling is most of the suite's time, and its models are too small to gain from it
        _flags = ["--xla_backend_optimization_level=0"]
        if importlib.metadata.version("jaxlib").startswith("0.10."):  # XLA aborts at a flag that it no longer has
            _flags += [
                "--xla_cpu_use_fusion_emitters=false",
                "--xla_cpu_parallel_codegen_split_count=1",
                "--xla_cpu_opt_preset=CPU_OPT_PRESET_FAST_COMPILE",
            ]
        os.environ["XLA_FLAGS"] = " ".join([*_flags, os.environ.get("XLA_FLAGS", "")])
gc.set_threshold(50_000, 20, 100)  # importing and tracing make millions of objects that stay alive


@pytest.fixture
def file(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content.encode())
        return tmp_path / name

    return write


@pytest.fixture
def module(file, monkeypatch):
    """Imports a text as a user's module, for this test alone, so that another test can use the same name."""

    def imported(name, source):
        spec = importlib.util.spec_from_file_location(name, file(f"{name}.py", source))
        monkeypatch.setitem(sys.modules, name, importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules[name])
        return sys.modules[name]

    return imported


@pytest.fixture
def own_compilation_cache():
    """For a test that names another cache, which would otherwise stay in force."""
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    before = jax.config.jax_compilation_cache_dir
    yield
    compilation_cache.reset_cache()
    jax.config.update("jax_compilation_cache_dir", before)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A folder of twelve documents of made-up prose."""
    return write_documents(tmp_path_factory.mktemp("corpus"), documents=12, sentences=60)


@pytest.fixture(scope="session")
def real_data():
    if "GPTBERT_DATA" not in os.environ:
        pytest.skip("GPTBERT_DATA is not set")
    return Path(os.environ["GPTBERT_DATA"]).absolute()
