"""Grids, summaries, observers, solvers and patches, against plain numpy and onnxruntime."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nc_onnx import QuantType
from nc_onnx.graph.loading import load_model
from nc_onnx.numerics import observers
from nc_onnx.ops.layers import find_layers
from nc_onnx.plugin import Grid, Histogram, WeightSpec, input_rows, round_weight
from nc_onnx_algorithms._solvers import factorize, gptq, output_error
from nc_onnx_algorithms.rotation import hadamard_rotation
from tests.models.builder import GraphBuilder, run

quick = settings(max_examples=30, derandomize=True, deadline=None)
seeds = st.integers(0, 2**16)
integer_types = st.sampled_from([dtype for dtype in QuantType if dtype is not QuantType.QFloat8])


def histogram_of(*parts):
    histogram = Histogram()
    for part in parts:
        histogram.update(np.asarray(part, np.float32))
    return histogram


@quick
@given(seeds, integer_types, st.booleans(), st.sampled_from([None, 3, 16]))
def test_nearest_rounding_is_within_half_a_step(seed, dtype, symmetric, group_size):
    random = np.random.default_rng(seed)
    matrix = (random.normal(size=(5, 20)) * 10 ** random.uniform(-4, 4, (5, 1))).astype("f")
    weight = round_weight(matrix, WeightSpec(Grid(dtype, symmetric), True, group_size))
    assert (np.abs(weight.dequantize() - matrix) <= 0.51 * weight.per_element(weight.scale)).all()


@quick
@given(seeds, st.sampled_from([0.1, 5, 50.5, 95, 99.9]))
def test_percentiles_match_numpy_despite_an_outlier(seed, percent):
    values = np.append(np.random.default_rng(seed).normal(1, 2, 50_000), 1e9)
    found = histogram_of(*np.array_split(values, 7)).percentile(percent)
    assert found == pytest.approx(np.percentile(values, percent), rel=0.02, abs=0.01)


def test_mse_has_less_error_than_minmax_on_heavy_tails():
    values = np.random.default_rng(0).laplace(size=100_000).astype("f")
    grid, errors = Grid(QuantType.QUInt4), []
    for observer in (observers.mse, observers.minmax):
        scale, zero = grid.fit(*observer(histogram_of(values), grid))
        errors.append(np.mean(((grid.round(values, scale, zero) - zero) * scale - values) ** 2))
    assert errors[0] < errors[1] / 2


def test_entropy_cuts_an_outlier_and_keeps_the_bulk():
    values = np.append(np.random.default_rng(0).normal(size=100_000), 500)
    low, high = observers.entropy(histogram_of(values), Grid())
    assert low < -3 and 3 < high < 50


def reference_gptq(matrix, start, hessian):
    """The textbook form: after each column, update the rest through the inverse Hessian."""
    upper = np.linalg.cholesky(np.linalg.inv(hessian)).T
    remaining, levels = matrix.astype(np.float64), np.empty(matrix.shape)
    for k in range(matrix.shape[1]):
        levels[:, k] = start.spec.grid.round(remaining[:, k], start.scale[:, 0], 0)
        error = (remaining[:, k] - levels[:, k] * start.scale[:, 0]) / upper[k, k]
        remaining[:, k:] -= np.outer(error, upper[k, k:])
    return levels


@quick
@given(seeds, st.sampled_from([1, 7, 128]))
def test_gptq_equals_the_textbook_algorithm(seed, block):
    random = np.random.default_rng(seed)
    inputs = random.normal(size=(200, 40)) @ (np.eye(40) + random.normal(0, 0.1, (40, 40)))
    hessian, matrix = inputs.T @ inputs, random.normal(size=(6, 40)).astype("f")
    start = round_weight(matrix, WeightSpec(Grid(QuantType.QInt4, True)))
    solved = gptq(matrix, start, factorize(hessian[None].astype("f"), 0, False), block)
    assert np.mean(solved.levels == reference_gptq(matrix, start, hessian)) > 0.9


@pytest.mark.parametrize("rank", [0, 1, 5])
def test_gptq_survives_a_singular_hessian_without_damping(rank):
    random = np.random.default_rng(0)
    inputs, matrix = (
        random.normal(size=(1, rank, 64)).astype("f"),
        random.normal(size=(8, 64)).astype("f"),
    )
    hessian = inputs.transpose(0, 2, 1) @ inputs
    start = round_weight(matrix, WeightSpec(Grid(QuantType.QInt4, True)))
    solved = gptq(matrix, start, factorize(hessian, 0, True))
    after, before = (output_error(w.dequantize() - matrix, hessian).sum() for w in (solved, start))
    assert after <= before + 1e-6


@pytest.mark.parametrize("width", [8, 24, 63, 576])
def test_the_rotation_is_orthogonal_and_keeps_constants(width):
    rotation = hadamard_rotation(width, 0)
    np.testing.assert_allclose(rotation @ rotation.T, np.eye(width), atol=1e-5)
    np.testing.assert_allclose(np.ones(width) @ rotation, 1, atol=1e-4)


@quick
@given(
    st.integers(1, 3),
    st.sampled_from([1, 2, 4]),
    st.integers(1, 2),
    st.sampled_from(["pads", "dilations", "VALID", "SAME_UPPER", "SAME_LOWER"]),
)
def test_patches_times_the_matrix_is_the_convolution(axes, groups, stride, variant):
    g = GraphBuilder()
    options = {"pads": {"pads": [1] * axes + [2] * axes}, "dilations": {"dilations": [2] * axes}}
    inputs = ["x", g.const("w", g.normal(8, 4 // groups, *[2] * axes))]
    g.op(
        "Conv",
        inputs,
        "y",
        group=groups,
        strides=[stride] * axes,
        **options.get(variant, {"auto_pad": variant}),
    )
    model, samples = g.case((2, 4, *[5] * axes), {"y": None})
    layer = find_layers(load_model(model))[0]
    rows = input_rows(layer, samples[0]["x"], 10**6, 0)
    product = rows @ layer.matrix().reshape(groups, -1, layer.columns).transpose(0, 2, 1)
    expected = np.moveaxis(run(model, samples[0])[0], 1, -1).reshape(-1, 8)
    np.testing.assert_allclose(product.transpose(1, 0, 2).reshape(-1, 8), expected, atol=1e-4)
