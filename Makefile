# Every target makes the virtual environment first. Those that measure need DATA, the folder of
# public data that docs/development.md describes, and write under WORK.
PYTHON ?= python3
DATA ?= $(SLIDEMAPS_TEST_DATA)
WORK ?= build
BIN := .venv/bin
INSTALLED := .venv/installed
UV ?= $(or $(shell command -v uv),.uv/bin/uv)
# uv compiles no bytecode, so each of the tests' hundreds of processes would compile torch again.
unexport PYTHONDONTWRITEBYTECODE
# Three files at a time keep two cores busy, since many tests wait on workers, browsers or queues.
# tests/conftest.py orders the files.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 3 --dist loadfile --no-loadscope-reorder --durations 20
# pytest's marker expression for `make test`. An empty one selects every test.
MARKERS ?= not slow
PACKAGES := chromium-headless-shell munge slurm-client slurmctld slurmd

.PHONY: demo install system-packages test test-slow test-slurm docs lint data bundled

demo: $(INSTALLED)
	$(BIN)/slidemaps demo

install: $(INSTALLED)

# uv finds or downloads the Python of .python-version, whatever the version of $(PYTHON).
$(INSTALLED): pyproject.toml .python-version | $(filter .uv/%,$(UV))
	$(UV) venv --quiet --allow-existing --seed .venv
	$(UV) pip install --python .venv --editable '.[dev]'
	touch $@

.uv/bin/uv:
	$(PYTHON) -m venv .uv
	.uv/bin/pip install --quiet uv

system-packages:
	dpkg -s $(PACKAGES) >/dev/null 2>&1 || { apt-get update -qq && \
		DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $(PACKAGES); }

test: $(INSTALLED)
	$(PYTEST) -m '$(MARKERS)'

test-slow: $(INSTALLED)
	$(PYTEST) -m slow

test-slurm: $(INSTALLED) system-packages
	SLIDEMAPS_TEST_SLURM=1 $(BIN)/pytest -q tests/slidemaps/cluster/test_slurm.py

docs: $(INSTALLED)
	mkdir -p build
	$(BIN)/python -c 'from slidemaps.cli import build_app; print(build_app().generate_docs(heading_level=2))' >build/cli.md
	$(BIN)/zensical build --strict --clean

lint: $(INSTALLED) docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

data: $(INSTALLED)
	@test -d "$(DATA)" || { echo "Set DATA to the folder of public data: see docs/development.md"; exit 2; }

$(WORK)/data/labels.csv: | data
	$(BIN)/python scripts/prepare_public_data.py $(DATA) $(@D)

# Training goes on from the pair of this commit, which has had eleven epochs of PatchCamelyon.
START := 8bbade0
STAGES := $(WORK)/bundled

$(STAGES)/%/steady.safetensors: | $(WORK)/data/labels.csv
	mkdir -p $(@D)
	git show $(START):models/bundled/$*/weights.safetensors > $(@D)/start.safetensors
	$(BIN)/python -m scripts.bundled.train $* $(WORK)/data $(@D)/start.safetensors $(@D)

bundled: $(STAGES)/breast-resnet18/steady.safetensors $(STAGES)/breast-vit-tiny/steady.safetensors
	$(BIN)/python -m scripts.bundled.finalize $(WORK)/data $(STAGES) models/bundled
	$(call MEASURE,bundled)
	$(BIN)/python -m scripts.bundled.record_metrics $(STAGES)/figures.json

MEASURE = $(BIN)/python -m benchmarks.$(1) $(DATA) $(WORK)

# For a machine with torch and no network, `make gpu-wheels` fetches what `run` needs besides the
# usual contents of a PyTorch image. If WHEELS holds any, `make gpu-check` uses them and no .venv.
WHEELS ?= wheels
WHEELS_PYTHON ?= 3.12

.PHONY: gpu-wheels gpu-check
gpu-wheels: $(INSTALLED)
	$(BIN)/pip download --quiet --dest $(WHEELS) --only-binary :all: --python-version $(WHEELS_PYTHON) \
		$(foreach glibc,2014 _2_27 _2_28,--platform manylinux$(glibc)_x86_64) \
		cryptography cyclopts defusedxml distributed hatchling loky natsort \
		openslide-bin openslide-python platformdirs pydantic pydicom python-calamine shapely \
		simplejpeg tensorboardx threadpoolctl xstatic-leaflet zarr
	rm $(WHEELS)/numpy-* $(WHEELS)/pillow-*

ifeq ($(wildcard $(WHEELS)/*.whl),)
GPU_PYTHON := $(BIN)/python
gpu-check: $(INSTALLED)
else
GPU_PYTHON := env PYTHONPATH=$(CURDIR):$(abspath $(WORK))/site $(PYTHON)
gpu-check: $(WORK)/site
endif

$(WORK)/site: $(wildcard $(WHEELS)/*.whl)
	rm -rf $@
	$(PYTHON) -m pip install --quiet --no-index --find-links $(WHEELS) --no-deps \
		--ignore-requires-python --target $@ $^ .

# The benchmark runs even if a test fails, since time on a GPU may be short.
gpu-check:
	$(GPU_PYTHON) -c 'from models.devices import resolve_device; resolve_device("cuda")'
	timeout 160 $(GPU_PYTHON) -m pytest -q --tb short -k cuda \
		tests/slidemaps/pipeline/test_gpu.py tests/explain/gpu/test_resampling.py tests/models/training/test_data_loaders.py; tests=$$?; \
	timeout 280 $(GPU_PYTHON) -m benchmarks.throughput "$(DATA)" $(WORK) && exit $$tests

.PHONY: bench faults study ablation unlike-sites
bench: bench-speed bench-feeding bench-scale bench-width bench-viewer bench-validation \
	bench-attribution

bench-%: $(WORK)/data/labels.csv
	$(call MEASURE,$*)

bench-width: $(WORK)/data/labels.csv
	$(call MEASURE,commands)

bench-gpu: | data
	$(call MEASURE,gpu_comparison)

bench-feeding: $(INSTALLED)
	$(BIN)/python -m benchmarks.throughput "$(DATA)" $(WORK)

faults: $(INSTALLED)
	unshare --mount $(BIN)/python -m benchmarks.faults . $(WORK)

study ablation: $(WORK)/data/labels.csv
	$(call MEASURE,$@)

unlike-sites: $(WORK)/data/labels.csv
	$(call MEASURE,heterogeneous_sites)
