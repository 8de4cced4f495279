PYTHON ?= python3
BIN := .venv/bin

.PHONY: check demo docs lint test

FAST_TESTS := tests/integrate tests/transformer/test_blocks.py tests/test_package.py \
	tests/test_docs.py::test_every_link_leads_somewhere \
	$(patsubst %,tests/transformer/test_%.py,field transformer loop) tests/tasks/test_saving.py

demo: .venv/.installed
	$(BIN)/odeformer demo

docs: .venv/.installed-all
	$(BIN)/mkdocs build

# The tests run two at a time, and threads that wait for a core would slow them several times over.
check test: export OMP_NUM_THREADS = 1

lint: .venv/.installed-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

check: lint
	$(BIN)/pytest -n 2 --dist loadfile $(FAST_TESTS)

test: lint
	$(BIN)/mkdocs build
	$(BIN)/pytest -n 2 --dist loadfile
	ODEFORMER_QUICK=1 $(BIN)/pytest -n 2 --nbmake notebooks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/.installed-all: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[onnx,tables,torchdyn,transformers,dev]'
	touch $@ .venv/.installed
