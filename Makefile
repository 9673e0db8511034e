PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile

NEWEST_PYTHON ?= $(firstword $(wildcard $(HOME)/.pyenv/versions/3.12*/bin/python3.12) python3.12)
NEWEST := tests/hosts/test_check.py::test_it_passes_on_one_device_and_leaves_nothing_in_the_folder tests/hosts/test_lowering.py tests/test_stored.py
EXAMPLES := tests/test_examples.py tests/test_experiments.py tests/test_docs.py tests/test_own_code.py tests/test_trainer.py tests/test_recurrent.py tests/test_laptop.py
RUNS := tests/test_resuming.py tests/test_phases.py tests/test_keeping.py tests/test_stored.py tests/test_sweeps.py tests/test_failures.py \
	tests/test_large_corpus.py tests/test_overheads.py tests/test_tpu_setup.py
OUT ?= runs/gpu-report

.PHONY: demo docs site test test-peers test-hosts test-tpu test-examples test-newest test-full lint benchmark gpu-report wheels

demo: .venv/.base
	$(BIN)/gptbert demo --out runs/demo

docs: .venv/.base
	$(BIN)/python docs/generate.py
	$(MAKE) site

# The pages link to scripts and results, so those are gathered with them. A broken link or anchor fails the build.
site: .venv/.docs
	rm -rf build/manual && mkdir -p build/manual/tests build/manual/benchmarks
	cp -R *.md LICENSE CITATION.cff docs examples experiments build/manual
	cp tests/surface.txt build/manual/tests && cp benchmarks/results.jsonl build/manual/benchmarks
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict
	@echo "To read and search it: $(PYTHON) -m http.server --bind 127.0.0.1 --directory build/site"

test: .venv/.test
	$(PYTEST) --ignore tests/peers --ignore tests/hosts --ignore tests/tpu $(addprefix --ignore ,$(EXAMPLES) $(RUNS)) -m "not slow"

test-peers: .venv/.peers
	$(BIN)/python -m pytest tests/peers -m "not slow"

test-hosts: .venv/.test
	$(PYTEST) tests/hosts $(RUNS) -m "not slow"

test-examples: .venv/.test
	$(PYTEST) $(EXAMPLES) -m "not slow"

# What a TPU VM gets: Python 3.12 and the newest JAX.
test-newest: .venv-newest/.test
	.venv-newest/bin/python -m pytest -n 2 --dist loadfile $(NEWEST)

test-tpu: .venv-tpu/.tpu
	.venv-tpu/bin/python -m pytest -n 2 tests/tpu -m "not slow"

test-full: .venv/.peers .venv/.transformers-4 test-newest demo
	GPTBERT_TRANSFORMERS_4=.venv/transformers-4 $(PYTEST) --ignore tests/tpu

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@# test-full collects all the folders at once, and pytest then refuses two files with one name.
	! find tests -name 'test_*.py' -exec basename {} \; | sort | uniq -d | grep .

benchmark: .venv/.peers
	$(BIN)/python -m benchmarks

# It takes the machine's own JAX and PyTorch. If that has no network, `make wheels` elsewhere and bring the folder.
gpu-report:
	$(if $(wildcard wheels/*.whl),$(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target wheels/installed wheels/*.whl)
	PYTHONPATH=.:wheels/installed $(PYTHON) -m benchmarks.gpu_report $(OUT) $(if $(ONLY),--only $(ONLY))

# What the report needs and a machine with JAX, Flax and PyTorch usually lacks.
wheels:
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir wheels tensorboardX importlib_resources loky cloudpickle

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.test: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[test]"
	touch $@

.venv/.docs: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[docs]"
	touch $@

.venv/.peers: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[test,peers]"
	touch $@

.venv/.transformers-4: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .venv/transformers-4 \
		transformers==4.51.3 tokenizers==0.21.1 huggingface_hub==0.30.2 requests
	touch $@

.venv-newest/.test: pyproject.toml
	$(NEWEST_PYTHON) -m venv .venv-newest
	.venv-newest/bin/python -m pip install --quiet --upgrade --editable . jax pytest pytest-xdist
	touch $@

# An environment of its own, so that nothing else loads libtpu.
.venv-tpu/.tpu: pyproject.toml
	$(PYTHON) -m venv .venv-tpu
	.venv-tpu/bin/python -m pip install --quiet --editable ".[tpu]" pytest pytest-xdist
	touch $@
