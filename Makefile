PYTHON ?= python3
BIN := .venv/bin
UV := .compat/uv/bin/uv --quiet
install-into = $(UV) pip install --compile-bytecode --python $(1)
SNAKEMAKE := 9.27.2

.PHONY: demo test lint ui bench soak cluster compat compat-lowest compat-latest

# Without compiled bytecode every step's process starts about three times slower.
unexport PYTHONDONTWRITEBYTECODE
export DAGSTER_DISABLE_TELEMETRY := 1
export GX_ANALYTICS_ENABLED := false
export DBT_SEND_ANONYMOUS_USAGE_STATS := false

# dbt needs an older pathspec than mypy does, so it has an environment of its own, with the same DuckDB.
# From 1.12 on, installing it downloads a program from outside the package index.
define install-dbt
$(PYTHON) -m venv $(1)/dbt
$(call install-into,$(1)/dbt) $(2) "dbt-core<1.12" dbt-duckdb duckdb==$$($(1)/bin/python -c "import duckdb; print(duckdb.__version__)")
ln -sf ../dbt/bin/dbt $(1)/bin/dbt
endef
# This package says that it needs pandas 2, and works with 3. It is released together with dagster-duckdb.
duckdb-pandas = --no-deps dagster-duckdb-pandas==$$($(1)/bin/python -c "import dagster_duckdb as d; print(d.__version__)")

demo: .venv/.run
	$(BIN)/kfm demo

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

ui: .venv/.run
	mkdir -p .dagster && cp dagster.yaml .dagster/
	DAGSTER_HOME="$(CURDIR)/.dagster" PATH="$(CURDIR)/$(BIN):$$PATH" dagster dev -w workspace.yaml

bench: .venv/.dev .compat/snakemake/.$(SNAKEMAKE)
	$(BIN)/python -m benchmarks $(ARGS)

soak: .venv/.dev
	$(BIN)/python -m tests.proof.soak $(ARGS)

cluster: .venv/.dev
	$(BIN)/python -m benchmarks.cluster $(ARGS)

# The tests on the lowest versions that pyproject.toml allows, and on the latest. A bound that the others
# do not let be installed fails here too.
compat: compat-lowest compat-latest

compat-lowest: PINS := -c .compat/lowest.txt
compat-lowest: .compat/lowest.txt
compat-lowest compat-latest: compat-%: .compat/uv/bin/uv
	$(UV) venv --clear --python $(PYTHON) .compat/$*
	$(call install-into,.compat/$*) $(PINS) -e ".[dev]"
	$(call install-into,.compat/$*) $(call duckdb-pandas,.compat/$*)
	$(call install-dbt,.compat/$*)
	.compat/$*/bin/pytest $(or $(ARGS),-n 2 --dist worksteal)

.compat/lowest.txt: pyproject.toml | .compat/uv/bin/uv
	$(UV) pip compile --python $(PYTHON) --upgrade --no-deps --resolution lowest-direct --extra all --extra airflow -o $@ $<

.compat/uv/bin/uv:
	$(PYTHON) -m venv .compat/uv
	.compat/uv/bin/pip install --quiet uv

# Only the benchmarks need it, as a peer.
.compat/snakemake/.$(SNAKEMAKE):
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet snakemake==$(SNAKEMAKE)
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[geo,ui]"
	touch $@

.venv/.dev: pyproject.toml constraints.txt constraints-dbt.txt | $(BIN)/python .compat/uv/bin/uv
	$(call install-into,.venv) -c constraints.txt -e ".[dev]"
	$(call install-into,.venv) $(call duckdb-pandas,.venv)
	$(call install-dbt,.venv,-c constraints-dbt.txt)
	touch $@ .venv/.run
