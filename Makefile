PYTHON ?= python3
BIN := .venv/bin

.PHONY: install run quick test test-long lint bench bench-quick proto docs

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt $(wildcard secagg/*/*.c)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "secagg needs Python 3.11 or later: set PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@

run: install
	$(BIN)/secagg run quickstart

# For the edit loop: the quickest files of each package, none of which starts Ray.
QUICK := $(addprefix tests/,vectors released tensors config data storage test_docs.py \
	$(patsubst %,protocol/test_%.py,round steps site_promises enrolment policy tally) \
	crypto/test_primitives.py identity/test_tokens.py filters/test_auto.py audit \
	engines/test_in_memory.py transports/test_mod.py attacks/test_attacks.py)

quick: install
	$(BIN)/python -m pytest -q -n 2 --dist worksteal $(QUICK)

test: install
	$(BIN)/python -m pytest -n 3 --dist worksteal -m "not long"

test-long: install
	$(BIN)/python -m pytest -n 2 --dist worksteal -m long

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python benchmarks/round_time.py $(BENCH)
	$(BIN)/python benchmarks/site_work.py

bench-quick: BENCH = --quick
bench-quick: bench

proto: install
	$(BIN)/python -m grpc_tools.protoc -I . --python_out=. --pyi_out=. secagg/transports/rpc/*.proto

docs: install
	$(BIN)/python docs/steps_diagram.py
