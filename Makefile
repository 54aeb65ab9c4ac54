PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install test integration lint demo benchmark data-folder

# One stamp per extra, so that a target installs only what it needs, and only once.
$(VENV)/installed-%: setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

.PRECIOUS: $(VENV)/installed-%

install: $(VENV)/installed-dev

test: install
	$(BIN)/python -m pytest -n auto

# Olive sends a first event even with its telemetry off, unless CI is set.
integration: $(VENV)/installed-integration
	CI=1 OLIVE_DISABLE_TELEMETRY=1 ORT_DISABLE_TELEMETRY=1 \
		$(BIN)/python -m pytest tests/integration $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(VENV)/installed-demo
	$(BIN)/python examples/demo.py build/demo

# The models are exported once, with torch in an environment of its own.
ZOO ?= build/zoo

$(ZOO)/smollm2.onnx: benchmarks/export.py
	$(PYTHON) -m venv build/export-venv
	build/export-venv/bin/pip install --quiet torch==2.13.0
	build/export-venv/bin/pip install --quiet transformers onnx onnxscript safetensors
	build/export-venv/bin/python benchmarks/export.py "$(ZOO)"
	touch "$@"

benchmark: data-folder $(VENV)/installed-benchmark $(ZOO)/smollm2.onnx
	$(BIN)/python -m compileall -q nc_onnx algorithms  # as pip did for the peers
	$(BIN)/python benchmarks/run.py "$(DATA)" "$(ZOO)" $(ARGS)
	$(BIN)/python benchmarks/truth.py "$(DATA)" "$(ZOO)" $(ARGS)

data-folder:
	@test -d "$(DATA)" || { echo "Usage: make benchmark DATA=folder (see docs/benchmarks.md)"; exit 2; }
