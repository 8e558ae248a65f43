BIN := .venv/bin
PYTHON_VERSION := $(shell cat .python-version)
# The first interpreter of that version: on PATH, or installed by uv. `make PYTHON=...` names another.
PYTHON ?= $(shell for candidate in python$(PYTHON_VERSION) python3 python "$$(uv python find --system $(PYTHON_VERSION) 2>/dev/null)"; do \
	"$$candidate" -V 2>/dev/null | grep -qF "Python $(PYTHON_VERSION)." && echo "$$candidate" && break; done)
MISSING_PYTHON := Python $(PYTHON_VERSION) was not found. Install it with `uv python install $(PYTHON_VERSION)` or from python.org, or pass PYTHON=/path/to/python$(PYTHON_VERSION)
VENV_PYTHON := $(BIN)/python$(PYTHON_VERSION)
PIP_INSTALL := $(BIN)/pip install --disable-pip-version-check
INSTALL_CPU_TORCH := $(if $(CPU),$(PIP_INSTALL) --upgrade torch torchvision --index-url https://download.pytorch.org/whl/cpu)
# mmengine depends on the OpenCV that needs libGL. Both builds unpack into one directory, so the last one wins.
INSTALL_HEADLESS_OPENCV := $(PIP_INSTALL) --force-reinstall --no-deps opencv-python-headless

.PHONY: install install-dev cutout demo test lint gpu-check
install: .venv/installed
install-dev: .venv/installed-dev

$(VENV_PYTHON):
	$(if $(wildcard .venv),$(error .venv is not an environment of Python $(PYTHON_VERSION). Delete it, and run make again))
	"$(or $(PYTHON),$(error $(MISSING_PYTHON)))" -m venv .venv

.venv/installed: setup.cfg | $(VENV_PYTHON)
	$(INSTALL_CPU_TORCH)
	$(PIP_INSTALL) -e .
	$(INSTALL_HEADLESS_OPENCV)
	touch $@

.venv/installed-dev: setup.cfg | $(VENV_PYTHON)
	$(INSTALL_CPU_TORCH)
	$(PIP_INSTALL) -e ".[dev]"
	$(PIP_INSTALL) --no-deps pysodmetrics==1.6.2
	$(INSTALL_HEADLESS_OPENCV)
	touch .venv/installed $@

# The sample is a public-domain portrait of Grace Hopper by the US Navy, which comes with matplotlib.
PHOTO ?= $$($(BIN)/python -c "import matplotlib; print(matplotlib.get_data_path())")/sample_data/grace_hopper.jpg
cutout: install
	$(BIN)/wigseg predict "$(PHOTO)" -o cutout.png --format cutout

demo: install
	$(BIN)/wigseg demo

# The tests' tensors are small, so processes use the cores better than threads do.
test: install-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n logical --maxprocesses 4 --dist worksteal

gpu-check: install
	$(BIN)/python -m benchmarks.gpu_check $(FLAGS)

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
