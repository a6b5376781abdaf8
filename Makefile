PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint benchmark tutorials

demo: .venv/library
	$(BIN)/lowprec bench

test: .venv/tools
	$(BIN)/pytest --numprocesses 2

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/tools
	$(BIN)/python benchmarks/run.py

# Runs the notebooks and saves their outputs, then checks what was saved.
tutorials: .venv/tools
	LOWPREC_SAVE_TUTORIALS=1 $(BIN)/pytest tests/test_tutorials.py

.venv/library: pyproject.toml constraints.txt
	@echo "Installing torch and lowprec in .venv. This takes a few minutes, once."
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

# torchrec's wheel requires FBGEMM's CUDA build, which cannot be imported without an NVIDIA
# driver. So its other requirements are named here, with the CPU build in that one's place.
.venv/tools: .venv/library
	$(INSTALL) --editable '.[dev]' fbgemm-gpu-cpu tensordict torchmetrics==1.0.3 pyre-extensions iopath
	$(INSTALL) --no-deps torchrec
	touch $@
