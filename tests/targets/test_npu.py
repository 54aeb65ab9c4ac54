"""Fixed-point accelerators: shared scales, and the types that AMD's Quark names."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nc_onnx
from nc_onnx.numerics.grid import Grid, TensorScale
from nc_onnx.ops.conformance import violations
from nc_onnx.ops.targets import TARGETS
from tests.models.builder import sqnr
from tests.models.pairs import Pairs
from tests.targets.models import branches, scales_around


@pytest.mark.parametrize("kind", ["int8", "uint8"])
def test_concat_and_pooling_have_one_scale(kind):
    model, samples = branches()
    config = {"static_quant": {"activation_type": kind}}
    result = nc_onnx.quantize(model, None, config, data=samples, target="npu", verify=False).model
    for op_type, count in (("Concat", 3), ("AveragePool", 2), ("GlobalAveragePool", 2)):
        found = scales_around(result, op_type)
        assert len(found) == count and len(set(found)) == 1
    assert all(np.log2(scale) % 1 == 0 for scale in Pairs(result).parameters(1))
    assert sqnr(model, result, samples)[0] > 28


@pytest.mark.parametrize(("kind", "floor"), [("int8", 32), ("int16", 36)])
def test_a8w8_and_a16w8(kind, floor):
    model, samples = branches()
    config = {"static_quant": {"activation_type": kind, "power_of_two": "off"}}
    result = nc_onnx.quantize(model, None, config, data=samples, target="npu", verify=False).model
    pairs = Pairs(result)
    assert {(zero.dtype.name, zero.item()) for zero in pairs.activations(2)} == {(kind, 0)}
    assert any(np.log2(scale) % 1 for scale in pairs.activations(1))
    assert len(set(scales_around(result, "Concat"))) == 1
    assert sqnr(model, result, samples)[0] > floor
    npu = TARGETS["npu"]
    shifts_only = replace(npu, allows={**npu.allows, "power_of_two": ("min_mse",)})
    assert "not a power of two" in next(violations(ir.from_proto(result), shifts_only))


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.floats(-100, 0), st.floats(0.01, 100))
def test_a_scale_survives_the_way_to_16_bits_and_back(low, high):
    narrow = TensorScale.covering(Grid(), low, high)
    back = narrow.on(Grid(nc_onnx.QuantType.QUInt16)).on(narrow.grid)
    assert back.zero_point == narrow.zero_point and back.scale == pytest.approx(narrow.scale)
