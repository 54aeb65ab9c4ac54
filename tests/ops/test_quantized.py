"""Reading scales and zero points from quantized graphs of each format."""

import numpy as np
import onnx
import pytest

import nc_onnx
from nc_onnx import testing
from nc_onnx.graph.loading import load_model
from nc_onnx.graph.values import array_of
from nc_onnx.ops import quantized
from nc_onnx.utility import is_B_transposed

CONFIGS = {
    "qdq": {"static_quant": {}},
    "qoperator": {"static_quant": {"quant_format": "qoperator", "quantize_outputs": True}},
    "dynamic": {"dynamic_quant": {"op_types_to_quantize": ["Conv", "MatMul", "Gemm"]}},
}
MOVED = """
<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>
moved (float[2, 4] x) => (uint8[4, 4] joined, uint8[4, 2] measured)
<float s = {0.5}, uint8 z = {3}, float t = {0.25}, uint8 u = {7}> {
    levels = QuantizeLinear(x, s, z)
    turned = Transpose(levels)
    back = Transpose(turned)
    joined = com.microsoft.QLinearConcat<axis = 0>(t, u, levels, s, z, back, s, z)
    real = DequantizeLinear(levels, s, z)
    again, scale, zero = DynamicQuantizeLinear(real)
    measured = Transpose(again)
}"""


def reads_transposed(node, stored_name):
    return quantized.original_tensor_name(stored_name) in node.input and is_B_transposed(node)


@pytest.mark.parametrize("make", [testing.mlp, testing.convnet])
@pytest.mark.parametrize("form", CONFIGS)
def test_each_stored_weight_decodes_to_the_float_one(make, form):
    model, samples = make()
    config = {name: {**own, "fold_batch_norm": False} for name, own in CONFIGS[form].items()}
    result = load_model(nc_onnx.quantize(model, config=config, data=samples, verify=False).model)
    floats = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
    decoded = 0
    for name, value in result.graph.initializers.items():
        original = floats.get(quantized.original_tensor_name(name))
        levels = array_of(value)
        if original is None or levels.dtype.kind == "f":
            continue
        encoding = quantized.downstream_encoding(value)
        scale, zero_point = encoding.constants()
        shape = np.ones(levels.ndim, int)
        shape[encoding.axis] = -1
        offset = 0 if zero_point is None else zero_point.reshape(shape)
        real = (levels.astype(np.float64) - offset) * scale.reshape(shape)
        if any(reads_transposed(node, name) for node in model.graph.node):
            real = real.T if form == "dynamic" else real  # MatMulInteger has no transB.
        assert np.abs(real - original).max() <= 0.51 * scale.max(), name
        assert quantized.is_scale(encoding.scale) or form == "dynamic"
        assert not quantized.is_scale(value)
        decoded += 1
    assert decoded >= 2
    assert quantized.has_dynamic_scales(result) == (form == "dynamic")


def test_a_scale_is_followed_through_movers_and_no_further():
    model = load_model(onnx.parser.parse_model(MOVED))
    values = {value.name: value for node in model.graph for value in node.outputs}
    assert quantized.per_tensor(quantized.upstream_encoding(values["back"])) == (0.5, 3)
    assert quantized.per_tensor(quantized.downstream_encoding(values["back"])) == (0.5, 3)
    assert quantized.per_tensor(quantized.upstream_encoding(values["joined"])) == (0.25, 7)
    # These integers have the scale of their run, and not that of the pair before them.
    assert quantized.upstream_encoding(values["measured"]) is None
