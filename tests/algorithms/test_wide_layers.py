"""Layers with very many inputs are solved in blocks of columns."""

import tracemalloc

import numpy as np
import pytest

import nc_onnx
from nc_onnx.fitting import moments
from tests.models.builder import sqnr
from tests.models.written import written


def dense(columns, rows=8):
    signature = f"(float[N,{columns}] x) => (float[N,{rows}] y)"
    return written(f"{signature} {{ y = MatMul(x, w) }}", w=(columns, rows))[0]


def test_memory_is_not_quadratic_in_the_width():
    model, x = dense(40_960), np.random.default_rng(0).normal(size=(8, 40_960)).astype("f")
    tracemalloc.start()
    try:
        result = nc_onnx.quantize(model, data=x, verify=False)
        assert tracemalloc.get_traced_memory()[1] < 300 << 20
    finally:
        tracemalloc.stop()
    assert "gptq" in result.report.recipe and sqnr(model, result.model, [{"x": x}])[0] > 30


@pytest.mark.parametrize("columns", [256, 251])
@pytest.mark.parametrize(
    ("plain", "fitting"),
    [
        ({"rtn": {"weight_group_size": 32}}, "gptq"),
        ({"rtn": {"weight_group_size": 128, "weight_sym": False}}, "gptq"),
        ({"rtn": {"weight_group_size": -1}}, "gptq"),
        ({"static_quant": {"weight_type": "int4", "per_channel": False}}, "gptq"),
        ({"rtn": {"weight_group_size": 32}}, "adaround"),
    ],
    ids=str,
)
def test_blocks_keep_the_gain_from_correlations_within_them(monkeypatch, columns, plain, fitting):
    monkeypatch.setattr(moments, "_SMALL_HESSIAN", 0)
    monkeypatch.setattr(moments, "_BLOCK_VALUES", 50 * columns)
    rng, model = np.random.default_rng(0), dense(columns)
    neighbours = np.repeat(rng.normal(size=(8, 256, 32)), 8, axis=2)[..., :columns]
    samples = [{"x": x} for x in np.float32(neighbours + rng.normal(0, 0.1, neighbours.shape))]
    before, after = (
        nc_onnx.quantize(model, None, config, data=samples[:6], verify=False).model
        for config in (plain, {**plain, fitting: {}})
    )
    assert sqnr(model, after, samples[6:])[0] > sqnr(model, before, samples[6:])[0] + 3
