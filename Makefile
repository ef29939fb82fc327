PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint chaos bench gpu install

demo: install
	$(BIN)/streamer demo $(ARGS)

# The tests start some 200 processes, which would each compile the source where bytecode is not kept.
test: install
	$(BIN)/python -m compileall -q streamer tests/support
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: install
	$(BIN)/python -m tests.chaos $(ARGS)

bench: install .venv/peers/installed
	$(BIN)/python -m benchmarks $(ARGS)

# It installs nothing, so that it runs on a machine with no network.
gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu $(ARGS)

install: .venv/installed

.venv/peers/installed: benchmarks/peers/requirements.txt
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/peers
	$(BIN)/uv pip install --compile-bytecode --quiet --python .venv/peers/bin/python --requirement $<
	touch $@

# uv fetches the several gigabytes of torch and FAISS in parallel; plain pip works too.
.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --compile-bytecode --quiet --python $(BIN)/python --editable '.[dev]'
	touch $@
