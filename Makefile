# Every target sets up what it needs inside the checkout. Needs python3 with venv, and for
# test-heavy also micromamba, which brings MinIO, nginx, CDO and ncdump.

TOOLS := $(CURDIR)/.tools
UV := $(TOOLS)/uv/bin/uv
VENV := $(CURDIR)/.venv
BIN := $(VENV)/bin
INSTALL := $(UV) pip install --quiet --compile-bytecode
PINNED := -c constraints/main.txt
TESTED := -e ".[cluster,grib,parquet,plot,tiff]"
PYTEST := pytest --quiet --numprocesses auto --maxprocesses 4 --dist worksteal
# Their examples need PyTorch, Ray or a checkout of WeatherGenerator.
ADAPTERS := vstore/torch vstore/ray.py
CORE := $(addprefix --ignore ,tests/heavy $(ADAPTERS) vstore/weathergen.py)
# These values depend most on the versions of the libraries.
CASES := tests/heavy/test_cases.py
INPUTS := pyproject.toml $(wildcard constraints/*.txt)

export MINIO := $(TOOLS)/programs/bin/minio
export NCDUMP := $(TOOLS)/programs/bin/ncdump
export CDO := $(TOOLS)/programs/bin/cdo
export NGINX := $(TOOLS)/programs/bin/nginx
export ZARR2_PYTHON := $(TOOLS)/zarr2/bin/python

.PHONY: demo test test-heavy test-weathergen-pins test-lowest test-install lint docs bench scale clean

demo: $(VENV)/base
	$(BIN)/vstore demo
	@echo "To run these, first: source .venv/bin/activate"

test: $(VENV)/test
	$(BIN)/$(PYTEST) $(CORE)

test-heavy: $(VENV)/heavy $(MINIO) $(TOOLS)/zarr2/ready
	$(BIN)/pytest --quiet tests/heavy $(ADAPTERS)

test-weathergen-pins: $(TOOLS)/weathergen-pins/ready
	$(TOOLS)/weathergen-pins/bin/$(PYTEST) $(CORE)
	$(TOOLS)/weathergen-pins/bin/$(PYTEST) $(CASES)

test-lowest: $(TOOLS)/lowest/ready
	$(TOOLS)/lowest/bin/$(PYTEST) $(CORE)
	$(TOOLS)/lowest/bin/$(PYTEST) $(CASES)

test-install: $(UV)
	scripts/check_install.sh $(UV)

lint: $(VENV)/heavy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: $(VENV)/heavy
	$(BIN)/mkdocs build --strict --site-dir build/site

bench: $(VENV)/heavy
	$(BIN)/python scripts/bench_workloads.py
	$(BIN)/python scripts/bench_frames.py
	$(BIN)/python scripts/bench_regrid.py
	$(BIN)/python scripts/bench_writer.py
	$(BIN)/python scripts/bench_build.py

scale: $(VENV)/test
	$(BIN)/python scripts/scale.py
	$(BIN)/python scripts/scale.py --only scans
	$(BIN)/python scripts/scale.py --only cluster
	$(BIN)/python scripts/scale.py --only weights
	$(BIN)/python scripts/bench_expire.py

clean:
	rm -rf $(VENV) $(TOOLS) .bench

# Any Python can fetch uv, which then finds the one that .python-version names.
$(UV):
	cd / && python3 -m venv $(TOOLS)/uv
	$(TOOLS)/uv/bin/pip install --quiet $(PINNED) uv

$(VENV)/base: $(INPUTS) | $(UV)
	$(UV) venv --quiet --allow-existing $(VENV)
	$(INSTALL) --python $(VENV) $(PINNED) -e ".[plot]"
	touch $@

$(VENV)/test: $(VENV)/base
	$(INSTALL) --python $(VENV) $(PINNED) $(TESTED) --group test
	touch $@

$(VENV)/heavy: $(VENV)/test
	$(INSTALL) --python $(VENV) $(PINNED) -e ".[ray,torch]" --group heavy --group lint --group bench --group docs
	touch $@

$(TOOLS)/weathergen-pins/ready: $(INPUTS) | $(UV)
	$(UV) venv --quiet --allow-existing $(@D)
	$(INSTALL) --python $(@D) --dry-run -r constraints/weathergen.txt -e ".[grib,torch]"
	$(INSTALL) --python $(@D) -c constraints/weathergen.txt $(TESTED) --group test
	touch $@

# The test tools come second, at their newest, and may not move what is there.
$(TOOLS)/lowest/ready: $(INPUTS) | $(UV)
	$(UV) venv --quiet --clear $(@D)
	$(INSTALL) --python $(@D) --resolution lowest-direct $(TESTED)
	$(UV) pip freeze --quiet --python $(@D) --exclude-editable > $(@D)/versions.txt
	$(INSTALL) --python $(@D) -c $(@D)/versions.txt --group test
	touch $@

$(TOOLS)/zarr2/ready: constraints/zarr2.txt | $(UV)
	$(UV) venv --quiet --allow-existing $(@D)
	$(INSTALL) --python $(@D) -r constraints/zarr2.txt
	touch $@

$(MINIO):
	@command -v micromamba >/dev/null || { echo "Install micromamba first: it brings MinIO, nginx, CDO and ncdump." >&2; exit 1; }
	micromamba create --yes --quiet --prefix $(TOOLS)/programs --channel conda-forge minio-server nginx cdo libnetcdf
