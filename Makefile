PYTHON ?= python3
BIN := .venv/bin
PARALLEL := -n 2 --dist loadfile

.PHONY: install demo lint test test-all
install: .venv/installed

.venv/installed: setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/python train.py +experiment=cnn_digits

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/pytest $(PARALLEL)

test-all: lint
	$(BIN)/pytest $(PARALLEL) -m "not hub and not browser and not hosts and not slurm"
