PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-latest lint benchmark tutorials

demo: .venv/library
	@printf '\n== A row for each id against modulo hashing, at 32, 16 and 8 bits ==\n\n'
	$(BIN)/lowprec bench --precisions fp32,bf16-sr,int8-sr
	@printf '\n== Small steps on large weights, as in fine-tuning: nearest rounding (int8) against stochastic (int8-sr) ==\n\n'
	$(BIN)/lowprec bench --methods zch --precisions fp32,int8,int8-sr --events 1M --batch-size 2048 --lr 0.003 --init-range 0.5

test: .venv/tools
	$(BIN)/pytest --numprocesses 2

# The same tests on the newest torch, in an environment of its own.
test-latest: .venv-latest/tools
	.venv-latest/bin/pytest --numprocesses 2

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

INSTALL = $(@D)/bin/python -m pip install --quiet --constraint $(@D:.venv%=constraints%.txt)

.venv/library: constraints.txt
.venv-latest/library: constraints-latest.txt
.venv/library .venv-latest/library: pyproject.toml
	@echo "Installing torch and lowprec in $(@D). This takes a few minutes, once."
	$(PYTHON) -m venv $(@D)
	$(INSTALL) --editable .
	touch $@

# torchrec's wheel requires FBGEMM's CUDA build, which cannot be imported without an NVIDIA
# driver. So its other requirements are named here, with the CPU build in that one's place.
.venv/tools .venv-latest/tools: %/tools: %/library
	$(INSTALL) --editable '.[dev]' fbgemm-gpu-cpu tensordict torchmetrics==1.0.3 pyre-extensions iopath
	$(INSTALL) --no-deps torchrec
	touch $@
