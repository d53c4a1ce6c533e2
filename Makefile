PYTHON ?= python3
BIN := .venv/bin
PARALLEL := -n 2 --dist loadfile
# The tests start many interpreters, each of which would otherwise compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo lint test test-all gpu-wheels
install: .venv/installed

.venv/installed: setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[dev]"
	$(BIN)/python -m compileall -qq -j0 -x '/tests?/' .venv/lib || true # on all cores, as pip would not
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

# What a GPU image with torch, transformers and pytest usually lacks. Any version of Python can use these wheels.
gpu-wheels:
	rm -rf wheels
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir wheels fairscale==0.4.13 "antlr4-python3-runtime==4.9.*"
	$(PYTHON) -m pip download --quiet --no-deps --dest wheels --python-version 3.12 --platform any \
		"hydra-core>=1.3.2,<1.4" "omegaconf>=2.2,<2.4" "filelock>=4.0" platformdirs prodigyopt schedulefree trl torchao
	$(PYTHON) -m pip download --quiet --no-deps --dest wheels --platform manylinux_2_24_x86_64 bitsandbytes
	du -sh wheels
