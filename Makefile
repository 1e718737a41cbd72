PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

# Without cached bytecode, each process that a test starts compiles the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow lint format protos tools demo bench clean

run: $(INSTALLED)
	$(BIN)/tu up examples/tools.py

# Most tests wait on processes and sockets, so there are more workers than cores.
test: $(INSTALLED)
	$(BIN)/pytest -q -n 4 --dist loadfile -m "not slow"

test-slow: $(INSTALLED)
	$(BIN)/pytest -q -m slow --timeout 900

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python protos/generate.py --check

format: $(INSTALLED)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

protos: $(INSTALLED)
	$(BIN)/python protos/generate.py

# External programs that some tests compare with or call through. Needs npm on Node 26.
tools: .tools/original/bin/tu tests/node/node_modules

.tools/original/bin/tu: | $(INSTALLED)
	$(BIN)/python -m tests.support.reference_install

tests/node/node_modules: tests/node/package.json
	cd tests/node && npm install --no-package-lock --no-audit --no-fund
	touch $@

demo: $(INSTALLED)
	$(BIN)/python -m benchmarks.demo

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv .tools tests/node/node_modules

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("Python 3.15 or newer is needed. Try: make PYTHON=python3.15")'
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/pip install -q uv; }
	$(BIN)/uv pip install -q --compile-bytecode -p .venv -e '.[dev]'
	touch $@
