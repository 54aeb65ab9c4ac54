"""Generated models of any size, which show how time and memory grow."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx
from onnx import helper, numpy_helper

import nc_onnx
from benchmarks.timing import cost


def chain(op_type: str, layers: int, weight: tuple[int, ...], shape: list[int]) -> onnx.ModelProto:
    """`layers` times a weighted node and a Relu."""
    random, nodes, weights = np.random.default_rng(0), [], []
    for index in range(layers):
        if op_type == "Conv":
            values, options = (
                random.normal(0, (2 / np.prod(weight[1:])) ** 0.5, weight),
                {"pads": [1] * 4},
            )
        else:  # near the identity, so that values survive ten thousand layers
            values, options = np.eye(weight[0]) + random.normal(0, 1e-3, weight), {}
        weights.append(numpy_helper.from_array(values.astype(np.float32), f"w{index}"))
        nodes.append(
            helper.make_node(op_type, [f"x{index}", f"w{index}"], [f"y{index}"], **options)
        )
        nodes.append(helper.make_node("Relu", [f"y{index}"], [f"x{index + 1}"]))
    ends = [
        helper.make_tensor_value_info(f"x{i}", onnx.TensorProto.FLOAT, shape) for i in (0, layers)
    ]
    graph = helper.make_graph(nodes, "chain", ends[:1], ends[1:], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def chain_to_raise(nodes: int, width: int = 32) -> onnx.ModelProto:
    """Residual products, and two pairs in which a product undoes the one before it.

    Rounding either product of a pair ruins the result, so the default has four layers to find.
    """
    random = np.random.default_rng(0)
    blocks = nodes // 2
    made = []
    weights = []

    def multiply(source: str, matrix: np.ndarray, result: str) -> None:
        weights.append(numpy_helper.from_array(matrix.astype(np.float32), f"{result}_weight"))
        made.append(helper.make_node("MatMul", [source, weights[-1].name], [result]))

    for index in range(blocks):
        source, inner, result = f"x{index}", f"y{index}", f"x{index + 1}"
        if index in (blocks // 4, 3 * blocks // 4):
            left, right = (np.linalg.qr(random.normal(size=(width, width)))[0] for _ in range(2))
            matrix = (left * np.geomspace(1, 0.002, width)) @ right
            multiply(source, matrix, inner)
            multiply(inner, np.linalg.inv(matrix), result)
        else:
            multiply(source, random.normal(0, 0.3 / (width * blocks) ** 0.5, (width, width)), inner)
            made.append(helper.make_node("Add", [source, inner], [result]))
    ends = [
        helper.make_tensor_value_info(f"x{i}", onnx.TensorProto.FLOAT, [4, width])
        for i in (0, blocks)
    ]
    graph = helper.make_graph(made, "chain", ends[:1], ends[1:], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def samples(count: int, shape: list[int]) -> Iterator[np.ndarray]:
    random = np.random.default_rng(1)
    return (random.random(shape, np.float32) for _ in range(count))


def measure(case: str, size: int) -> dict[str, float]:
    """Return the seconds and the peak memory of one case of plan.SCALING, at one size."""
    if case == "samples":
        shape = [1, 64, 48, 48]
        model = chain("Conv", 4, (64, 64, 3, 3), shape)
        return cost(lambda: nc_onnx.quantize(model, data=samples(size, shape)))[1]
    config = None if case == "nodes-default" else "static_quant"

    def quantize(model: onnx.ModelProto) -> None:
        shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
        nc_onnx.quantize(model, None, config, data=samples(8, shape), verify=False)

    # Imports and first calls would otherwise count against the shortest chain.
    quantize(chain("MatMul", 4, (16, 16), [4, 16]))
    model = chain("MatMul", size // 2, (16, 16), [4, 16]) if config else chain_to_raise(size)
    return cost(lambda: quantize(model))[1]
