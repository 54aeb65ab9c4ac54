PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export ORT_DISABLE_TELEMETRY := 1

.PHONY: install test test-arm floor integration lint docs demo benchmark benchmark-targets benchmark-page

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

# One small result of each form, on Arm processors that QEMU emulates. It needs Debian 12.
build/arm/installed: tests/arm/install.sh $(VENV)/installed-dev
	sh $< $(@D) $(BIN)/python
	touch $@

test-arm: build/arm/installed
	$(BIN)/python -m pytest tests/arm $(ARGS)

# The oldest numpy, onnx and onnxruntime that setup.py accepts, in an environment of their own.
# The tests left out need a newer onnxruntime: for opset 23, or for a kernel that it lacks.
FLOOR_TESTS := tests/targets tests/numerics tests/runtime/test_session.py \
	tests/algorithms/test_default_recipe.py tests/run/test_any_model.py
NEEDS_NEWER := opset23 or opset_newest or standard_attention or conv_computed_bias or fused_conv \
	or pooling_options

floor:
	$(MAKE) VENV=build/floor-venv build/floor-venv/installed-floor
	build/floor-venv/bin/python -m pytest -n auto $(FLOOR_TESTS) -k "not ($(NEEDS_NEWER))"

# Olive sends a first event even with its telemetry off, unless CI is set.
integration: $(VENV)/installed-integration
	CI=1 OLIVE_DISABLE_TELEMETRY=1 ZOO="$(ZOO)" $(BIN)/python -m pytest tests/integration $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/installed-docs
	$(BIN)/mkdocs build

demo: $(VENV)/installed-hub
	$(BIN)/python examples/demo.py build/demo

# Whatever needs torch, the exporters and two of the peers, has an environment of its own.
ZOO ?= build/zoo
PACKAGES_export := transformers onnx onnxscript safetensors
PACKAGES_speech := optimum-onnx accelerate onnxruntime pillow scipy sentencepiece
PACKAGES_genai := onnxruntime-genai transformers onnx onnx-ir pillow
PACKAGES_aimet := aimet-onnx==2.42.0 onnxruntime pillow
PACKAGES_quark := amd-quark==0.13 onnxruntime pillow
# Quark's first import compiles C++, which must not count towards its seconds.
PREPARE_quark := PATH="$(CURDIR)/build/quark-venv/bin:$$PATH" python -c "import quark.onnx"

build/%-venv/with-torch:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==2.13.0
	$(@D)/bin/pip install --quiet torch==2.13.0 $(PACKAGES_$*)
	$(PREPARE_$*)
	touch $@

# Each export is named by the last file that it writes.
$(ZOO)/smollm2.onnx: | build/export-venv/with-torch
	build/export-venv/bin/python -m benchmarks.export "$(ZOO)"

$(ZOO)/t5.eval.npz: | build/speech-venv/with-torch
	build/speech-venv/bin/python -m benchmarks.speech_export "$(ZOO)"

$(ZOO)/wide/distilgpt2.npz: | data-folder build/speech-venv/with-torch
	build/speech-venv/bin/python -m benchmarks.wide_export "$(DATA)" "$(ZOO)"

$(ZOO)/genai-fp32/genai_config.json: | build/genai-venv/with-torch
	build/genai-venv/bin/python -m onnxruntime_genai.models.builder -e cpu -p fp32 -o "$(@D)" \
		-m HuggingFaceTB/SmolLM2-135M-Instruct -c "$(ZOO)/cache" --extra_options hf_token=false

# The builder needs a newer transformers than optimum takes, so the test cannot run it.
integration: $(ZOO)/genai-fp32/genai_config.json

build/node_modules/onnxruntime-web:
	npm install --silent --prefix build onnxruntime-web

EXPORTS := smollm2.onnx t5.eval.npz wide/distilgpt2.npz genai-fp32/genai_config.json
FOR_BENCHMARK := data-folder $(VENV)/installed-benchmark $(EXPORTS:%=$(ZOO)/%) \
	build/aimet-venv/with-torch build/quark-venv/with-torch

# Both skip the jobs whose results still hold, so they resume, and may run side by side.
benchmark: $(FOR_BENCHMARK)
	$(BIN)/python -m compileall -q nc_onnx algorithms  # as pip did for the peers
	$(BIN)/python -m benchmarks run "$(DATA)" "$(ZOO)" --part cpu $(ARGS)

benchmark-targets: $(FOR_BENCHMARK) build/node_modules/onnxruntime-web
	$(BIN)/python -m benchmarks run "$(DATA)" "$(ZOO)" --part targets $(ARGS)

benchmark-page: data-folder $(VENV)/installed-benchmark
	$(BIN)/python -m benchmarks publish "$(DATA)" "$(ZOO)" $(ARGS)

.PHONY: data-folder
data-folder:
	@test -d "$(DATA)" || { echo "Usage: make benchmark DATA=folder (see docs/benchmarks.md)"; exit 2; }
