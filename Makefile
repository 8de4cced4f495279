PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo docs test

demo: .venv/.installed
	$(BIN)/odeformer demo

docs: .venv/.installed-all
	$(BIN)/mkdocs build

# The tests run two at a time, and threads that wait for a core would slow them several times over.
test: export OMP_NUM_THREADS = 1
test: .venv/.installed-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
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
