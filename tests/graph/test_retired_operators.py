"""Raising an opset loses no operator that onnxruntime ran before."""

import numpy as np
import onnx
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_state

import nc_onnx
from nc_onnx.graph.normalize._opset import LAST_AT_21
from tests.graph.test_normalize_opset import converted, single
from tests.models.builder import run
from tests.models.written import written

RETIRED = {
    "affine": single(8, "Affine", alpha=2.0, beta=-0.5),
    "scale": single(9, "Scale", scale=3.0),
    "image_scaler": single(8, "ImageScaler", scale=0.5, bias=[0.1, 0.2, 0.3, 0.4]),
    "crop_border": single(8, "Crop", border=[1, 2, 0, 1]),
    "crop_size": single(8, "Crop", border=[1, 2, 0, 0], scale=[3, 2]),
    "scaled_tanh": single(7, "ScaledTanh", alpha=1.7, beta=0.6),
    "softplus": single(7, "ParametricSoftplus", alpha=0.2, beta=5.0),
    "dynamic_slice": single(9, "DynamicSlice", [np.int64([1]), np.int64([3]), np.int64([2])]),
    "thresholded_relu": single(8, "ThresholdedRelu", alpha=0.3),
    **{
        f"variance_{across}_{divide}": single(
            8, "MeanVarianceNormalization", across_channels=across, normalize_variance=divide
        )
        for across in (0, 1)
        for divide in (0, 1)
    },
}


@pytest.mark.parametrize("version", [13, 21])
@pytest.mark.parametrize("name", RETIRED)
def test_experimental_operators_are_written_out(name, version):
    model, samples = RETIRED[name]
    got, want = run(converted(model, version), samples[0]), run(model, samples[0])
    np.testing.assert_allclose(got[0], want[0], atol=1e-5)


def test_an_operator_without_a_later_kernel_is_named():
    text = "(float[1,32,8,8] x) => (float[1,32,1,1] y) { c = Conv(x, w) y = GlobalLpPool(c) }"
    model, _ = written(text, w=(32, 32, 3, 3))
    with pytest.raises(nc_onnx.ModelError, match=r"opset 25.*GlobalLpPool.*4 bits"):
        nc_onnx.quantize(model, None, {"rtn": {"weight_bits": 2}}, target="onnx", verify=False)


def test_the_list_holds_every_kernel_that_onnxruntime_loses():
    starts = {}
    for kernel in runtime_state.get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider" and not kernel.domain:
            starts.setdefault(kernel.op_name, set()).add(kernel.version_range[0])

    def runs(op_type, opset):
        schema = onnx.defs.get_schema(op_type, opset)
        is_expanded = schema.has_function or schema.has_context_dependent_function
        return is_expanded or schema.since_version <= max(starts[op_type])

    standard = [op_type for op_type in starts if onnx.defs.has(op_type, 13)]
    assert all(runs(op_type, 21) for op_type in standard if op_type not in ("Scatter", "Upsample"))
    lost = {op_type for op_type in standard if runs(op_type, 21) and not runs(op_type, 25)}
    assert lost <= set(LAST_AT_21)
