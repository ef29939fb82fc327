PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint chaos install

demo: install
	$(BIN)/streamer demo $(ARGS)

test: install
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: install
	$(BIN)/python -m tests.chaos $(ARGS)

install: .venv/installed

# uv fetches the several gigabytes of torch and FAISS in parallel; plain pip works too.
.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --compile-bytecode --quiet --python $(BIN)/python --editable '.[dev]'
	touch $@
