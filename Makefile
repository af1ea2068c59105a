# `make run` and `make test` each set up .venv first, with the versions in constraints.txt.

PYTHON ?= python3
VENV ?= .venv
READY := $(VENV)/.installed

.PHONY: install run test test-long lint benchmark check-release check-gpu docs

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

run: $(READY)
	$(VENV)/bin/python -m purestep.main --gin_file=experiments/scst.gin $(FLAGS)

test: $(READY)
	$(VENV)/bin/python -m pytest -q -n 2 --dist loadfile -m "not long"

test-long: $(READY)
	$(VENV)/bin/python -m pytest -q -n 2 -m long

lint: $(READY)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

docs: $(READY)
	$(VENV)/bin/python -m scripts.write_reference
	$(VENV)/bin/python -m scripts.plot_benchmark
	$(VENV)/bin/mkdocs build

benchmark: $(READY)
	$(VENV)/bin/python -m benchmarks.run $(FLAGS)

check-release: $(READY)
	$(VENV)/bin/python -m scripts.check_release $(FLAGS)

# Without a .venv it takes the packages that $(PYTHON) has, so that it never downloads anything.
check-gpu:
	$(if $(wildcard $(READY)),$(VENV)/bin/python,$(PYTHON)) -m scripts.check_gpu $(FLAGS)
