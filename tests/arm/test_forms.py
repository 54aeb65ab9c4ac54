"""Results made on this machine must be as accurate on Arm. `make test-arm` installs QEMU."""

import json
import os
import subprocess

import numpy as np
import onnx
import pytest

import nc_onnx
from tests.arm.rewritten import REWRITTEN, Job
from tests.models.builder import op_types, run
from tests.paths import ROOT
from tests.targets.forms import FORMS
from tests.targets.models import decibels

JOBS = {name: Job(*form) for name, form in FORMS.items()} | REWRITTEN
INSTALLED = ROOT / "build" / "arm"
# Without dot products, with them, and with integer matrix instructions too.
PROCESSORS = ("cortex-a72", "neoverse-n1", "neoverse-v1")
RUN_EACH = """
import pathlib, sys, numpy as np, onnxruntime as ort
options = ort.SessionOptions()
options.intra_op_num_threads = 1
for path in pathlib.Path(sys.argv[1]).glob("*.onnx"):
    feed = dict(np.load(path.with_suffix(".npz")))
    found = ort.InferenceSession(path, options).run(None, feed)[0]
    np.save(path.with_suffix(f".{sys.argv[2]}.npy"), found)
"""


def on_arm(processor, script, *arguments):
    """Run a Python script on an emulated processor, and return what it prints."""
    root = INSTALLED / "root"
    emulator = [root / "usr/bin/qemu-aarch64", "-L", root, "-cpu", processor]
    command = [*emulator, root / "usr/bin/python3.11", "-c", script, *arguments]
    environment = {**os.environ, "PYTHONPATH": str(INSTALLED / "site")}
    # It would name a kernel for x86, which numpy's BLAS for Arm crashes on.
    environment.pop("OPENBLAS_CORETYPE", None)
    return subprocess.check_output(command, env=environment, text=True)


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """By form: the float model's output, the result's here, and the result's on each processor."""
    folder = tmp_path_factory.mktemp("forms")
    found = {}
    for number, (name, (build, config, target, shows)) in enumerate(JOBS.items()):
        model, samples = build()
        result = nc_onnx.quantize(model, None, config, data=samples, target=target, verify=False)
        onnx.save(result.model, folder / f"{number}.onnx")
        np.savez(folder / f"{number}.npz", **samples[0])
        # Unfused, a model for Arm alone does not saturate on an x86 processor without VNNI.
        here = run(result.model, samples[0], fused=target != "cpu-armv8")
        found[name] = {"float": run(model, samples[0])[0], "here": here[0]}
        found[name]["lacks"] = set(shows) - {*result.report.rewrites, *op_types(result.model)}
        assert target != "cpu-armv8" or not op_types(result.model)["MatMulNBits"]
    for processor in PROCESSORS:
        on_arm(processor, RUN_EACH, folder, processor)
        for number, name in enumerate(JOBS):
            found[name][processor] = np.load(folder / f"{number}.{processor}.npy")
    return found


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("form", JOBS)
def test_a_result_is_as_accurate_as_here(outputs, form, processor):
    found = outputs[form]
    assert not found["lacks"]
    here = decibels(found["float"], found["here"])
    # Above 50 dB, the order of additions and the rounding of float16 decide.
    assert decibels(found["float"], found[processor]) > min(here, 50) - 1.5


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("form", ["short row scales", "short row scales, opset 17"])
def test_a_row_of_zeros_stays_zero_and_a_tiny_row_keeps_its_precision(outputs, form, processor):
    """Dividing by the first row's scale gives NaN, which Arm and x86 convert to other integers."""
    found = outputs[form]
    assert not found[processor][0].any()
    assert decibels(found["float"][2], found[processor][2]) > 25


@pytest.mark.parametrize(
    ("processor", "is_missing"), [("cortex-a72", True), ("neoverse-n1", False)]
)
def test_numpy_tells_whether_dot_products_are_missing(processor, is_missing):
    """The report's kernels rest on this."""
    script = "import json, numpy; print(json.dumps(numpy.show_config('dicts')['SIMD Extensions']))"
    extensions = json.loads(on_arm(processor, script))
    assert ("ASIMDDP" in extensions.get("not found", ())) == is_missing
