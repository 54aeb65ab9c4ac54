"""Rounding that makes up for the layers before it."""

import pytest

import nc_onnx
from tests.models import networks
from tests.models.builder import GraphBuilder, sqnr


def deep():
    g, x = GraphBuilder(), "x"
    for index in range(6):
        x = g.op("Relu", [g.linear(x, f"layer{index}", 48, 48)], f"active{index}")
    model, _ = g.case((256, 48), {x: (256, 48)})
    mixing = g.normal(8, 48)
    return model, [{"x": g.normal(256, 8) @ mixing} for _ in range(12)]


def decibels(case, config):
    (model, samples), half = case, len(case[1]) // 2
    quantized = nc_onnx.quantize(model, None, config, data=samples[:half], verify=False).model
    return min(sqnr(model, quantized, samples[half:]))


def test_it_lowers_the_error_on_unseen_samples():
    plain, propagated = (decibels(deep(), {"gptq": {"propagate": on}}) for on in (False, True))
    assert propagated > plain + 1


@pytest.mark.parametrize("build", [networks.resnet, networks.mobilenet, networks.decoder])
@pytest.mark.parametrize("beside", [{}, {"static_quant": {}}, {"dynamic_quant": {}}], ids=str)
def test_it_works_beside_each_quantizer(build, beside):
    plain, propagated = (
        decibels(build(), {**beside, "gptq": {"propagate": on}}) for on in (False, True)
    )
    assert propagated > plain - 1.5
