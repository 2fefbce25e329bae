# Every target runs through `uv run`, which installs the versions in uv.lock into .venv.
# If uv is not on the PATH, it is first installed into .tools.
UV := $(or $(shell command -v uv),$(CURDIR)/.tools/bin/uv)
RUN := $(UV) run --quiet --locked

.PHONY: install demo test test-long test-exhaustive lint docs notebooks wheel calibrate bench

$(CURDIR)/.tools/bin/uv:
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv

install: | $(UV)
	$(UV) sync --quiet --locked --inexact --no-dev

demo: | $(UV)
	$(RUN) --no-dev urnmix demo

test: | $(UV)
	$(RUN) pytest --quiet --numprocesses 2 --dist worksteal -m "not long"

test-long: | $(UV)
	$(RUN) pytest --quiet --numprocesses 2 --dist worksteal -m "long and not exhaustive"

test-exhaustive: | $(UV)
	$(RUN) pytest --quiet --numprocesses 2 --dist worksteal -m exhaustive

# models/ and inference/ install inside urnmix/. Static tools read a copy that is laid out so.
.PHONY: build/package
build/package:
	rm -rf $@/urnmix && mkdir -p $@
	cp -pR urnmix pyproject.toml $@ && cp -pR models inference $@/urnmix

lint: build/package | $(UV)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) --project $(CURDIR) --directory build/package mypy --package urnmix
	$(RUN) --project $(CURDIR) --directory build/package lint-imports

# Builds the manual and the API reference into site/.
docs: build/package | $(UV)
	$(RUN) --group docs mkdocs build --strict

# Runs the notebooks and stores their outputs; OUT=some/folder leaves the originals alone.
OUT ?= notebooks
# Some need the real data.
NOTEBOOKS := $(filter-out $(if $(wildcard $(URNMIX_DATA)/dentistry),,notebooks/1-% notebooks/5-% notebooks/7-%),$(wildcard notebooks/*.ipynb))
notebooks: | $(UV)
	$(RUN) --group notebooks jupyter-nbconvert --to notebook --execute --output-dir $(OUT) \
		--ExecutePreprocessor.record_timing=False $(NOTEBOOKS)

# Installs a built wheel outside the checkout and runs the demo; FROM=git installs from git.
wheel: | $(UV)
	UV=$(UV) FROM=$(FROM) bash .ci/check-install

calibrate: | $(UV)
	$(RUN) python -m benchmarks.calibrate $(ONLY)

# Three peers have environments of their own. Stan needs micromamba.
.peers/dynamax: | $(UV)
	$(UV) venv --quiet $@
	$(UV) pip install --quiet --python $@/bin/python dynamax scipy

# polca has no wheel for a later Python.
.peers/polca: | $(UV)
	$(UV) venv --quiet --python 3.13 $@
	$(UV) pip install --quiet --python $@/bin/python polca polars

.peers/stan:
	micromamba create --yes --quiet --prefix $(abspath $@) --channel conda-forge cmdstan

bench: | $(UV) .peers/dynamax .peers/polca .peers/stan
	$(RUN) --group bench python -m benchmarks.run $(ONLY)
