import numpy as np
import pytest

from nc_onnx.graph.loading import load_model
from nc_onnx.runtime.kernels import Kernel, layer_kernels, optimized_graph
from nc_onnx.runtime.session import RuntimeOptions
from tests.models.io_models import linear, model, node, scattered, weight
from tests.models.kernels import optimized_op_types

PARAMETERS = {"s": np.float32(0.1), "z": np.uint8(128), "wz": np.int8(0)}


def integers(shape=(32, 32)):
    return (weight(shape=shape) * 10).astype(np.int8)


def qdq(source, result):
    return [
        node("QuantizeLinear", [source, "s", "z"], [f"{result}_q"]),
        node("DequantizeLinear", [f"{result}_q", "s", "z"], [result]),
    ]


def dequantize(result="w"):
    return node("DequantizeLinear", ["q", "s", "wz"], [result])


def kernels(nodes, weights, **options):
    return layer_kernels(load_model(model(nodes, {**PARAMETERS, **weights}, **options)))


def test_layers_that_share_a_weight_get_their_own_kernels():
    nodes = [
        *qdq("x", "a"),
        dequantize(),
        node("Conv", ["a", "w"], ["b"], "fused"),
        *qdq("b", "c"),
        node("Conv", ["c", "w"], ["d"], "no_q_after"),
        node("Relu", ["d"], ["y"]),
    ]
    assert kernels(nodes, {"q": integers((16, 16, 3, 3))}, shape=(1, 16, 8, 8)) == {
        "fused": Kernel("QLinearConv", True),
        "no_q_after": Kernel("FusedConv", False),
    }


def test_renamed_layers_with_renamed_weights_are_followed():
    nodes = [
        node("Cast", ["q"], ["c"], to=1),
        node("Mul", ["c", "s"], ["w"]),
        node("MatMul", ["x", "w"], ["h"], "first"),
        node("Add", ["h", "b"], ["i"]),
        node("Relu", ["i"], ["j"]),
        node("MatMul", ["j", "w"], ["k"], "second"),
        node("Add", ["k", "b"], ["l"]),
        node("Transpose", ["l"], ["t"]),
        node("MatMul", ["l", "t"], ["y"], "no_weight"),
    ]
    assert kernels(nodes, {"q": integers(), "b": weight(shape=32)}) == {
        "first": Kernel("FusedGemm", False),
        "second": Kernel("Gemm", False),
    }


def test_dynamic_quantization():
    nodes = [
        node("DynamicQuantizeLinear", ["x"], ["a", "as", "az"]),
        node("MatMulInteger", ["a", "q", "az", "wz"], ["i"], "layer"),
        node("Cast", ["i"], ["f"], to=1),
        node("Mul", ["as", "s"], ["scale"]),
        node("Mul", ["f", "scale"], ["y"]),
    ]
    assert kernels(nodes, {"q": integers()}) == {"layer": Kernel("DynamicQuantizeMatMul", True)}


@pytest.mark.parametrize("level", [0, 4])
def test_matmul_nbits_is_integer_only_at_level_4(level):
    sizes = {"K": 32, "N": 32, "bits": 4, "block_size": 32, "accuracy_level": level}
    nodes = [node("MatMulNBits", ["x", "q", "k"], ["y"], "layer", domain="com.microsoft", **sizes)]
    weights = {"q": np.ones((32, 1, 16), np.uint8), "k": np.ones(32, np.float32)}
    assert kernels(nodes, weights) == {"layer": Kernel("MatMulNBits", level == 4)}


@pytest.mark.parametrize("inline_bytes", [0, 2**26])
def test_subgraphs_are_included(monkeypatch, inline_bytes):
    monkeypatch.setattr("nc_onnx.runtime.session.NESTED_INLINE_BYTES", inline_bytes)
    loaded = load_model(scattered())
    found = layer_kernels(loaded)
    assert found["m3"] == found["m4"] == Kernel("MatMul", False)
    assert optimized_op_types(loaded)["MatMul"] == 5


def test_in_memory_reads_no_optimised_graph():
    options = RuntimeOptions(in_memory=True)
    assert layer_kernels(load_model(linear()), options) == {}
    assert optimized_graph(load_model(linear()), options) is None
