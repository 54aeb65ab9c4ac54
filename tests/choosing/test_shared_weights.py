"""The search counts a matrix once, however many layers read it."""

import numpy as np
import onnx
import pytest

import nc_onnx
from nc_onnx.precision.ladder import Move, affordable
from tests.models.applications import build, normal, weight


def float_matrices(names, share):
    """Which of a chain's matrices stay in float32, under a floor that needs them all to."""
    steps = " ".join(f"t{n + 1} = MatMul(t{n}, {name})" for n, name in enumerate(names))
    weights = {name: weight(ord(name)) for name in names}
    model = build(f"g (float[4, 64] t0) => (float[4, 64] t{len(names)}) {{ {steps} }}", **weights)
    search = {"min_output_sqnr_db": 120, "max_float_share": share}
    data = [normal(seed, 4, 64) for seed in range(8)]
    config = {"dynamic_quant": {}, "mixed_precision": search}
    result = nc_onnx.quantize(model, config=config, data=data, verify=False)
    stored = [onnx.numpy_helper.to_array(each) for each in result.model.graph.initializer]
    return [name for name in weights if any(np.array_equal(weights[name], x) for x in stored)]


@pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning")
@pytest.mark.parametrize("names", ["ABCD" + 8 * "S", 8 * "S" + "ABCD"])
def test_the_share_in_float32_is_a_share_of_the_stored_weights(names):
    assert len(float_matrices(names, 0.3)) <= 1


@pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning")
def test_both_matrices_of_a_recurrent_node_count():
    text = """g (float[8, 2, 256] x) => (float[8, 1, 2, 256] y) {
        h = LSTM<hidden_size=32>(x, W, R) y = MatMul(h, M) }"""
    weights = {"W": normal(0, 1, 128, 256) / 16, "R": normal(1, 1, 128, 32) / 6}
    weights["M"] = weight(2, 32, 256)
    search = {"min_output_sqnr_db": 120, "max_float_share": 0.4}
    config = {"dynamic_quant": {}, "mixed_precision": search}
    data = [normal(seed, 8, 2, 256) for seed in range(8)]
    result = nc_onnx.quantize(build(text, **weights), config=config, data=data, verify=False)
    stored = [onnx.numpy_helper.to_array(each) for each in result.model.graph.initializer]
    floats = sum(each.size for each in stored if each.dtype == np.float32)
    assert floats <= 0.4 * sum(each.size for each in weights.values())


def test_all_readers_of_a_matrix_may_use_its_one_float_copy():
    moves = [Move(name, "fp32", 1, 1) for name in ("S1", "A", "S2", "S3")]
    kept = affordable(moves, 1.5, lambda move: 1, lambda move: move.layer[0])
    assert [move.layer for move in kept] == ["S1", "S2", "S3"]
