"""rtn: the runtime computes with exactly the rounded weights, and the file is really smaller."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto

import nc_onnx
from nc_onnx import testing
from nc_onnx.graph import spill
from tests.models.builder import GraphBuilder, op_types, run, sqnr, value

ROWS, COLUMNS = 12, 45
LAYOUTS = {
    "groups": {"weight_group_size": 16},
    "odd-groups": {"weight_group_size": 7},
    "channels": {"weight_group_size": -1},
    "tensor": {"weight_group_size": -1, "per_channel": False},
}
FORMATS = ["matmul_nbits", "dequantize_linear", "cast"]


def revealing_model(kind, matrix):
    """A model whose outputs are `matrix` itself, one row per output channel, and its input."""
    g, (rows, columns) = GraphBuilder(), matrix.shape
    feed, outputs = {}, []
    if kind in ("table", "tied"):
        feed["ids"] = np.arange(rows)
        outputs.append(g.op("Gather", [g.const("w", matrix), "ids"], "rows"))
    if kind != "table":
        feed["x"] = np.eye(columns, dtype=np.float32)
        if kind == "Conv":
            feed["x"] = feed["x"].reshape(columns, -1, 3, 1)
            kernel = g.const("w", matrix.reshape(rows, -1, 3, 1))
            product = g.op("Flatten", [g.op("Conv", ["x", kernel], "c")], "p")
        elif kind == "Gemm":
            product = g.op("Gemm", ["x", g.const("w", matrix)], "p", transB=1)
        else:
            weight = g.op("Transpose", ["w"], "t") if kind == "tied" else g.const("w", matrix.T)
            product = g.op("MatMul", ["x", weight], "p")
        outputs.append(g.op("Transpose", [product], "y"))
    types = {"ids": TensorProto.INT64, "x": TensorProto.FLOAT}
    inputs = [value(name, array.shape, types[name]) for name, array in feed.items()]
    return g.model(inputs, [value(name, matrix.shape) for name in outputs]), feed


def rounded(matrix, bits, symmetric, layout):
    """The textbook formulas, group by group."""
    width = COLUMNS if layout["weight_group_size"] < 0 else layout["weight_group_size"]
    axis, parts = 1 if layout.get("per_channel", True) else None, []
    for start in range(0, COLUMNS, width):
        group = matrix[:, start : start + width].astype(np.float64)
        low, high = (
            group.min(axis, keepdims=True, initial=0),
            group.max(axis, keepdims=True, initial=0),
        )
        span = 254 if symmetric and bits == 8 else 2**bits - 1
        scale = (2 * np.maximum(high, -low) if symmetric else high - low) / span
        zero = (span + 1) // 2 if symmetric else np.rint(-low / scale)
        parts.append(
            (
                (np.clip(np.rint(group / scale) + zero, 0, span) - zero) * scale,
                np.broadcast_to(scale, group.shape),
            )
        )
    return (np.hstack(part) for part in zip(*parts, strict=True))


@pytest.mark.parametrize("kind", ["MatMul", "Gemm", "Conv", "table", "tied"])
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_the_runtime_sees_the_rounded_weights(bits, form, kind):
    matrix = GraphBuilder().normal(ROWS, COLUMNS)
    model, feed = revealing_model(kind, matrix)
    for name, layout in LAYOUTS.items():
        if (name, form) == ("odd-groups", "matmul_nbits"):
            continue
        for symmetric in (True, False):
            config = nc_onnx.RTNConfig(
                weight_bits=bits, tied_bits=bits, weight_sym=symmetric, weight_format=form, **layout
            )
            quantized = nc_onnx.quantize(model, config=config, verify=False).model
            onnx.checker.check_model(quantized, full_check=True)
            expected, step = rounded(matrix, bits, symmetric, layout)
            for actual in run(quantized, feed):
                # A symmetric group's lowest value lies on a tie, which may round either way.
                on_tie = np.abs(np.abs(expected - matrix) / step - 0.5) < 1e-3
                assert (np.abs(actual - matrix) < 0.501 * step).all(), (name, symmetric)
                np.testing.assert_allclose(
                    actual[~on_tie], expected[~on_tie], atol=1e-4, err_msg=name
                )
            assert ("MatMulNBits" in op_types(quantized)) == (
                form == "matmul_nbits" and kind in ("MatMul", "Gemm", "tied")
            )


@pytest.mark.parametrize("kind", ["MatMul", "Conv", "table", "tied"])
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_the_file_holds_packed_weights_once(bits, form, kind, tmp_path):
    matrix = GraphBuilder().normal(256, 384)
    config = nc_onnx.RTNConfig(
        weight_bits=bits, tied_bits=bits, weight_group_size=128, weight_format=form
    )
    nc_onnx.quantize(revealing_model(kind, matrix)[0], tmp_path / "out.onnx", config, verify=False)
    is_paired = "DequantizeLinear" in op_types(onnx.load(tmp_path / "out.onnx"))
    payload = matrix.size * bits / 8 + matrix.size / 128 * (4 if is_paired else 2)
    assert payload < (tmp_path / "out.onnx").stat().st_size < 1.05 * payload + 6000


@pytest.mark.parametrize("bits", [4, 8])
def test_layer_wise_quant_keeps_the_same_integers_on_disk(bits, monkeypatch):
    g, spilled, map_file = GraphBuilder(), [], spill.map_file
    g.op("MatMul", ["x", g.const("w", g.matrix(256, 256))], "y")
    model = g.model([value("x", [1, 256])], [value("y", [1, 256])])
    monkeypatch.setattr(spill, "map_file", lambda f: spilled.append(map_file(f)) or spilled[-1])
    config = nc_onnx.RTNConfig(weight_bits=bits)
    usual = nc_onnx.quantize(model, None, config, verify=False).model
    assert spilled == []
    config = config.replace(layer_wise_quant=True)
    assert nc_onnx.quantize(model, None, config, verify=False).model == usual
    assert 256 * 256 * bits // 8 in [array.size for array in spilled]
    with pytest.raises(nc_onnx.ConfigError, match="in_memory forbids"):
        nc_onnx.quantize(model, None, config, in_memory=True)


@pytest.mark.parametrize("weight_format", ["matmul_nbits", "dequantize_linear", "cast"])
@pytest.mark.parametrize("symmetric", [True, False])
def test_every_width_gains_about_6_db_on_the_one_below(weight_format, symmetric):
    model, samples = testing.mlp()
    fields = {"weight_format": weight_format, "weight_sym": symmetric, "accuracy_level": 0}
    results = [
        nc_onnx.quantize(model, config={"rtn": {"weight_bits": bits, **fields}}).model
        for bits in range(3, 9)
    ]
    gains = np.diff([sqnr(model, result, samples)[0] for result in results])
    assert gains == pytest.approx([6] * 5, abs=2)
    assert results[0].ByteSize() == pytest.approx(results[1].ByteSize(), 0.02)


@pytest.mark.parametrize("group_size", [32, -1])
def test_computed_scales_hold_with_the_runtimes_optimisations_off(group_size):
    g, options = GraphBuilder(), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    g.linear("x", "y", 256, 128)
    model, samples = g.case([4, 256], {"y": [4, 128]})
    result = nc_onnx.quantize(model, config={"rtn": {"weight_group_size": group_size}}).model
    found = onnxruntime.InferenceSession(result.SerializeToString(), options).run(None, samples[0])
    np.testing.assert_allclose(found, run(result, samples[0]), atol=0.05)
