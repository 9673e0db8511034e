PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile

.PHONY: demo test test-peers test-hosts test-tpu test-examples test-full lint benchmark

demo: .venv/.base
	$(BIN)/gptbert demo --out runs/demo

test: .venv/.test
	$(PYTEST) --ignore tests/peers --ignore tests/hosts --ignore tests/tpu --ignore tests/test_experiments.py --ignore tests/test_docs.py -m "not slow"

test-peers: .venv/.peers
	$(BIN)/python -m pytest tests/peers -m "not slow"

test-hosts: .venv/.test
	$(PYTEST) tests/hosts -m "not slow"

test-examples: .venv/.test
	$(BIN)/python -m pytest -n 2 tests/test_experiments.py tests/test_docs.py

test-tpu: .venv-tpu/.tpu
	.venv-tpu/bin/python -m pytest -n 2 tests/tpu -m "not slow"

test-full: .venv/.peers .venv-tpu/.tpu
	$(PYTEST) --ignore tests/tpu
	.venv-tpu/bin/python -m pytest tests/tpu

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/.peers
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.test: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[test]"
	touch $@

.venv/.peers: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[test,peers]"
	touch $@

# An environment of its own, so that nothing else loads libtpu.
.venv-tpu/.tpu: pyproject.toml
	$(PYTHON) -m venv .venv-tpu
	.venv-tpu/bin/python -m pip install --quiet --editable ".[tpu]" pytest pytest-xdist
	touch $@
