# Each target creates .venv and installs what it needs.
PYTHON ?= python3
BIN := .venv/bin
DEMO_MODEL := HuggingFaceTB/SmolLM2-360M-Instruct
# pip installs the build backend in an isolated environment, which --constraint does not reach.
INSTALL := PIP_BUILD_CONSTRAINT=constraints.txt $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test test-slow validate lint bench constraints

demo: .venv/installed
	@$(BIN)/yeasayer audit $(DEMO_MODEL) facts --out runs/demo

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

test-slow: .venv/installed-dev
	$(BIN)/pytest -m slow

validate: .venv/installed-dev
	$(BIN)/python -m validation
	$(BIN)/python -m validation.guarantees
	$(BIN)/python -m validation.rates
	$(BIN)/python -m validation.early_exit

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# DATA is a directory of public data sets: see docs/reference/performance.md.
# Every benchmark runs, and the target fails if any of them missed its goal.
bench: .venv/installed-bench
	@# OpenVINO declares an upper bound on NumPy that excludes ours, but it works with it.
	$(INSTALL) --no-deps openvino==2026.5.1
	@status=0; for line in commands probes resampling audit sampling server memory judge_memory \
			$(if $(DATA),"inference $(DATA)" "judge $(DATA)" "replies $(DATA)/sst5-dev.tsv" \
				"architectures $(DATA)/cities.csv"); do \
		$(BIN)/python -m benchmarks.$$line || status=1; \
	done; exit $$status

# Pin the latest releases that pyproject.toml allows, for every platform and Python version.
constraints: | $(BIN)/pip
	$(BIN)/pip install --quiet --upgrade uv
	$(BIN)/uv pip compile pyproject.toml --all-extras --group build --universal --upgrade \
		--python-version 3.14 --system-certs --no-annotate --quiet \
		--custom-compile-command 'make constraints' --output-file constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

.venv/installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[$*]'
	@touch $@ .venv/installed
