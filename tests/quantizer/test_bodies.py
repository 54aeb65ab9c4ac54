"""onnxruntime loads the bodies of If, whichever form their layers have."""

import pytest

import nc_onnx
from tests.models.builder import sqnr
from tests.models.written import written


@pytest.mark.parametrize(("target", "kind"), [("cpu", "uint16"), ("npu", "int16")])
def test_products_with_16_bit_activations(target, kind):
    model, samples = written(
        """(float[4,32] x, bool c) => (float[4,32] y) {
            y = If(c) <
                then_branch = a () => (float[4,32] t) {t = MatMul(x, w)},
                else_branch = b () => (float[4,32] e) {h = MatMul(x, v) e = MatMul(h, w)}>
        }""",
        w=(32, 32),
        v=(32, 32),
    )
    config = {"static_quant": {"activation_type": kind}}
    result = nc_onnx.quantize(model, None, config, data=samples, target=target, verify=False)
    assert {layer.form for layer in result.report.layers} == {"static int8"}
    assert sqnr(model, result.model, samples)[0] > 30
