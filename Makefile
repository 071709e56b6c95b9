PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-slow test-gpu bench-gpu differential sweep soak lint api docs bench opinfo

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[hf,dev,docs]"
	touch $@

demo: install
	$(BIN)/meshwright finetune --nproc 2 --check

# The tests start many processes, which would each compile the source if none may write bytecode.
test: install
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -q -n 2 --dist worksteal

test-slow: install
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

test-gpu: install
	$(BIN)/meshwright doctor
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('No GPU is usable')"
	$(BIN)/pytest -q -rs -m gpu

bench-gpu: install
	$(BIN)/python benchmarks/gpu.py

differential: install
	$(BIN)/python -m tests.train.differential
	MOVED_ROWS_SEEDS=2000 $(BIN)/pytest -q -n 2 tests/train/test_moved_rows.py

sweep: install
	$(BIN)/python -m tests.sweep --page docs/coverage.md

soak: install
	$(BIN)/python -m tests.comm.soak

bench: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[hf,bench]"
	status=0; for script in $$(grep -l __main__ benchmarks/*.py | grep -v /gpu.py); do \
		$(BIN)/python $$script || status=1; done; exit $$status

opinfo: install
	$(BIN)/python -m tests.tensor.opinfo --page docs/coverage.md
	$(BIN)/python -m tests.graph.opinfo

api: install
	$(BIN)/python tools/api_reference.py

docs: install
	$(BIN)/mkdocs build

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
