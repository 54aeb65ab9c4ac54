PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export ORT_DISABLE_TELEMETRY := 1

.PHONY: install test floor integration lint demo benchmark benchmark-targets data-folder

# One stamp per extra, so that a target installs only what it needs, and only once.
$(VENV)/installed-%: setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	$(BIN)/python -m pip uninstall --quiet --yes openvino-telemetry 2>/dev/null
	touch $@

.PRECIOUS: $(VENV)/installed-%

install: $(VENV)/installed-dev

test: install
	$(BIN)/python -m pytest -n auto

# The oldest numpy, onnx and onnxruntime that setup.py accepts, in an environment of their own.
# The tests left out need a newer onnxruntime: for opset 23, or for a kernel that it lacks.
FLOOR_TESTS := tests/targets tests/numerics tests/runtime/test_session.py \
	tests/algorithms/test_default_recipe.py tests/pipeline/test_any_model.py
NEEDS_NEWER := opset23 or opset_newest or standard_attention or conv_computed_bias or fused_conv \
	or pooling_options

floor:
	$(MAKE) VENV=build/floor-venv build/floor-venv/installed-floor
	build/floor-venv/bin/python -m pytest -n auto $(FLOOR_TESTS) -k "not ($(NEEDS_NEWER))"

# Olive sends a first event even with its telemetry off, unless CI is set.
integration: $(VENV)/installed-integration
	CI=1 OLIVE_DISABLE_TELEMETRY=1 $(BIN)/python -m pytest tests/integration $(ARGS)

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

# After make benchmark, whose models by NNCF are the measure of speed on OpenVINO.
benchmark-targets: data-folder $(VENV)/installed-benchmark
	npm install --silent --prefix build onnxruntime-web
	NODE_PATH=build/node_modules $(BIN)/python benchmarks/targets.py "$(DATA)" "$(ZOO)" $(ARGS)
	$(BIN)/python benchmarks/releases.py build/releases

data-folder:
	@test -d "$(DATA)" || { echo "Usage: make benchmark DATA=folder (see docs/benchmarks.md)"; exit 2; }
