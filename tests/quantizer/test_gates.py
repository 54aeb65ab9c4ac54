"""Hard-swish, SiLU and squeeze-excite between integer kernels."""

import numpy as np
import pytest

import nc_onnx
from tests.models.builder import op_types
from tests.models.written import written
from tests.quantizer.test_static_kernels import kernels

SQUEEZE = "r = Conv(p, u) s = Relu(r) e = Conv(s, u)"
GATES = {
    "operator": "b = HardSwish(a)",
    "product": "g = HardSigmoid<alpha = 0.16666667>(a) b = Mul(g, a)",
    "written": "s = Add(a, three) c = Clip(s, zero, six) m = Mul(a, c) b = Div(m, six)",
    "alone": "b = HardSigmoid(a)",
    "negative beta": "b = HardSigmoid<alpha = 0.3, beta = -0.2>(a)",
    "no beta": "b = HardSigmoid<alpha = 0.3, beta = 0.0>(a)",
    "silu": "g = Sigmoid(a) b = Mul(a, g)",
    "swish of 1": "m = Mul(a, one) g = Sigmoid(m) b = Mul(a, g)",
    "excite": f"p = GlobalAveragePool(a) {SQUEEZE} g = HardSigmoid(e) b = Mul(a, g)",
    "mean": f"p = ReduceMean<axes = [-1, 2]>(a) {SQUEEZE} g = Sigmoid(e) b = Mul(a, g)",
}


def gated(gate, bias=0.0):
    return written(
        "(float[1,8,6,6] x) => (float[1,8,6,6] y) "
        f"{{ a = Conv(x, v, bias) {GATES[gate]} y = Conv(b, w) }}",
        v=3 * np.eye(8, dtype=np.float32)[..., None, None],
        bias=[bias] + [0.0] * 7,
        **dict.fromkeys("uw", (8, 8, 1, 1)),
        zero=0.0,
        one=[1.0],
        three=3.0,
        six=6.0,
    )


@pytest.mark.parametrize("form", ["qdq", "qoperator"])
@pytest.mark.parametrize("gate", GATES)
def test_gates_stay_on_integers(gate, form):
    _, found = kernels(gated(gate), floor=29, quant_format=form)
    assert {name: n for name, n in found.items() if not name.startswith("QLinear")} == {
        "QuantizeLinear": 1,
        "DequantizeLinear": 1,
    }


@pytest.mark.parametrize("gate", ["operator", "written", "alone", "silu"])
def test_no_range_is_spent_on_what_a_gate_shuts_out(gate):
    model, samples = case = gated(gate, bias=-300.0)
    kernels(case, floor=29)
    report = nc_onnx.quantize(model, None, "static_quant", data=samples).report
    assert min(layer.own_sqnr_db for layer in report.layer_errors) > 29


@pytest.mark.parametrize(
    "fields",
    [{"activation_type": "int8"}, {"activation_type": "uint16"}, {"fold_activations": False}],
)
@pytest.mark.parametrize(("gate", "kept"), [("operator", "HardSwish"), ("alone", "HardSigmoid")])
def test_a_gate_stays_as_it_is_where_no_range_can_clamp_it(gate, kept, fields):
    assert kept in op_types(kernels(gated(gate), floor=25, **fields)[0])


@pytest.mark.parametrize("target", ["npu", "tensorrt"])
def test_accelerators_keep_the_operator(target):
    model, samples = gated("operator")
    result = nc_onnx.quantize(
        model, None, "static_quant", data=samples, target=target, verify=False
    )
    assert "HardSwish" in op_types(result.model)
