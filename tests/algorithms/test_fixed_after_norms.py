"""A norm's result gets one fixed scale where its rows are alike, whatever the model is fed."""

from __future__ import annotations

import numpy as np
import pytest

import nc_onnx
from nc_onnx import ConfigError, DataError, DynamicQuantConfig
from tests.algorithms.test_row_scales import WIDTH, dense, error, norm, norm_in_parts, op_types
from tests.models.builder import GraphBuilder, run, value

pytestmark = pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning")

FIXED = DynamicQuantConfig(row_scales=True, fixed_after_norms=True)


def block(seed=0, normalise=norm, residual="before", rank=3):
    """A product behind a norm, with a residual connection from before or after that norm."""
    g = GraphBuilder(seed)
    normalised = normalise(g, "x", "normalised")
    if residual:
        around = "x" if residual == "before" else normalised
        g.op("Add", [dense(g, normalised, "branch"), around], "y")
    else:
        dense(g, normalised, "y")
    shape = ["n", "t", WIDTH][-rank:]
    model = g.model([value("x", shape)], [value("y", shape)])
    return model, [{"x": g.normal(*(1, 40, WIDTH)[-rank:])} for _ in range(10)]


def is_fixed(model):
    return "ReduceMax" not in op_types(model)


@pytest.mark.parametrize("residual", ["before", "after"])
@pytest.mark.parametrize("normalise", [norm, norm_in_parts])
@pytest.mark.parametrize(("target", "rank"), [("cpu", 3), ("cpu", 2), ("onnx", 3)])
def test_rows_of_any_loudness_stay_close_and_apart(residual, normalise, target, rank):
    model, samples = block(rank, normalise, residual, rank)
    config = FIXED + nc_onnx.config.as_config("streamline")
    result = nc_onnx.quantize(model, None, config, data=samples, target=target, verify=False)
    assert is_fixed(result.model)
    assert ("bias_in_product" in result.report.rewrites) == (target == "cpu")

    rng = np.random.default_rng(1)
    rows = rng.standard_normal((7, WIDTH)) * 10.0 ** np.arange(-2, 5)[:, None]
    rows = rows.astype(np.float32).reshape((1, 7, WIDTH)[-rank:])
    (got,), (want,) = (run(each, {"x": rows}) for each in (result.model, model))
    for index in range(7):
        assert error(got[..., index, :], want[..., index, :]) < 0.03
    np.testing.assert_array_equal(run(result.model, {"x": rows[..., :1, :]})[0], got[..., :1, :])
    rows[..., 0, 5] = np.nan
    assert np.isnan(run(result.model, {"x": rows})[0][..., 0, :]).any()


def test_the_default_fixes_them_and_its_recipe_gives_the_same_model():
    model, samples = block()
    result = nc_onnx.quantize(model, data=samples)
    assert result.report.verdict == "accurate" and is_fixed(result.model)
    assert nc_onnx.quantize(model, None, result.report.recipe, data=samples).model == result.model


@pytest.mark.parametrize("case", ["no norm", "no residual", "uneven rows", "few rows"])
def test_other_inputs_keep_a_scale_for_each_row(case):
    normalise = (lambda g, x, name: g.op("Neg", [x], name)) if case == "no norm" else norm
    model, samples = block(0, normalise, None if case == "no residual" else "before")
    if case == "uneven rows":
        for sample in samples:
            sample["x"][0, 0, 3] = 100
    samples = samples[:2] if case == "few rows" else samples
    assert not is_fixed(nc_onnx.quantize(model, None, FIXED, data=samples, verify=False).model)


def test_it_needs_samples_and_row_scales():
    with pytest.raises(DataError, match="fixed_after_norms needs calibration samples"):
        nc_onnx.quantize(block()[0], None, FIXED)
    with pytest.raises(ConfigError, match="row_scales"):
        DynamicQuantConfig(fixed_after_norms=True)
