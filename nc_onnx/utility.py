"""The helpers and constants that plugins written for Neural Compressor import."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from packaging.version import Version

from nc_onnx.calibration.q_config import grid_of, grid_spanning
from nc_onnx.config import QuantType
from nc_onnx.errors import ConfigError, DataError
from nc_onnx.graph.loading import ModelSource, load_model
from nc_onnx.graph.model import ONNXModel
from nc_onnx.graph.normalize import name_everything
from nc_onnx.graph.values import name_of
from nc_onnx.numerics.grid import Array
from nc_onnx.registry import (
    PRIORITY_AWQ,
    PRIORITY_GPTQ,
    PRIORITY_RTN,
    PRIORITY_SMOOTH_QUANT,
    algos_mapping,
    register_algo,
)

__all__ = [
    "MAXIMUM_PROTOBUF",
    "ONNXRT116_VERSION",
    "ONNXRT1161_VERSION",
    "PRIORITY_AWQ",
    "PRIORITY_GPTQ",
    "PRIORITY_RTN",
    "PRIORITY_SMOOTH_QUANT",
    "WHITE_MODULE_LIST",
    "algos_mapping",
    "check_model_with_infer_shapes",
    "dtype_mapping",
    "find_by_name",
    "get_model_info",
    "get_qrange_for_qType",
    "is_B_transposed",
    "quantize_data",
    "register_algo",
    "simple_progress_bar",
]

ONNXRT116_VERSION = Version("1.16.0")
ONNXRT1161_VERSION = Version("1.16.1")
WHITE_MODULE_LIST = ["MatMul", "Conv"]
MAXIMUM_PROTOBUF = 2**31

_SPELLINGS = {
    "FLOAT": ("fp32", "float32"),
    "FLOAT16": ("fp16", "float16"),
    "BFLOAT16": ("bf16", "bfloat16"),
}
dtype_mapping: dict[str, int] = {
    spelling: number
    for name, number in onnx.TensorProto.DataType.items()
    if 1 <= number <= onnx.TensorProto.BFLOAT16
    for spelling in _SPELLINGS.get(name, (name.lower(),))
}


def find_by_name(name: str, item_list: Iterable[Any]) -> Any:
    """Return the first item of `item_list` whose attribute `name` equals `name`, or None."""
    return next((item for item in item_list if item.name == name), None)


def simple_progress_bar(total: int, i: int) -> None:
    """Redraw a one-line progress bar on stdout. It is for plugins: nc_onnx never calls it.

    Args:
        total: The number of items.
        i: The number of items that are done.
    """
    done = i / total if total else 1.0
    sys.stdout.write(f"\rProgress: [{'#' * int(20 * done):<20}] {done:.2%}")
    sys.stdout.flush()


def get_model_info(
    model: ModelSource | ONNXModel, white_op_type_list: Sequence[str]
) -> list[tuple[str, str]]:
    """List a model's nodes of some operator types.

    Args:
        model: A path, a ModelProto or an ONNXModel. It is not changed.
        white_op_type_list: The operator types.

    Returns:
        `(name, op_type)` for each node, in graph order. A node without a name has the generated one
        that configs see.
    """
    graph = model._snapshot() if isinstance(model, ONNXModel) else load_model(model)
    name_everything(graph)
    nodes = graph.graph.all_nodes()
    return [(name_of(node), node.op_type) for node in nodes if node.op_type in white_op_type_list]


def is_B_transposed(node: onnx.NodeProto) -> bool:
    """Return whether `node` has the attribute `transB` set, as a Gemm may."""
    return any(attribute.name == "transB" and attribute.i > 0 for attribute in node.attribute)


def get_qrange_for_qType(qType: int, reduce_range: bool = False) -> int:
    """Return the number of steps between the lowest and the highest level of an 8-bit type.

    Args:
        qType: The ONNX type number: 2 for uint8, or 3 for int8, which is taken as symmetric.
        reduce_range: Whether only half of the levels are used.

    Returns:
        255 for uint8 and 254 for int8, or 127 and 128 with `reduce_range`.
    """
    grid = grid_of({"dtype": qType}, QuantType.QUInt8, reduce_range)
    if grid.dtype.bits != 8:
        raise ConfigError(f"qType must be uint8 (2) or int8 (3), not {qType!r}.")
    return grid.span


def quantize_data(
    data: ArrayLike, quantize_range: int, qType: int, scheme: str
) -> tuple[float, float, int, float, Array]:
    """Quantize an array with one scale.

    Args:
        data: Finite real numbers.
        quantize_range: The number of steps, from `get_qrange_for_qType`.
        qType: The ONNX type number: 2 for uint8, or 3 for int8.
        scheme: "asym" for uint8, or "sym" for int8.

    Returns:
        `(rmin, rmax, zero_point, scale, integers)`. The range always includes zero.
    """
    grid = grid_spanning(qType, scheme, quantize_range)
    values = np.asarray(data, np.float64)
    if grid.dtype.bits != 8 or grid.symmetric != grid.dtype.signed:
        raise ConfigError(f"Expected int8 and 'sym', or uint8 and 'asym', not {qType}, {scheme!r}.")
    if not np.isfinite(values).all():
        raise DataError("The data holds NaN or infinity, which no scale covers. Remove them.")
    low = float(values.min(initial=0))
    high = float(values.max(initial=0))
    scale, zero_point = grid.fit(low, high)
    levels = grid.round(values, scale, zero_point).astype(grid.storage)
    return low, high, int(zero_point), float(scale), levels


def check_model_with_infer_shapes(model: ModelSource | ONNXModel) -> bool:
    """Return whether `model`, a path, ModelProto or ONNXModel, holds inferred shapes."""
    if isinstance(model, ONNXModel):
        model = model._graph or model.model
    if isinstance(model, onnx.ModelProto):
        # onnx-ir also lists the initializers there, and their shapes need no inference.
        constants = {tensor.name for tensor in model.graph.initializer}
        return any(value.name not in constants for value in model.graph.value_info)
    nodes = load_model(model, check_weights=False).graph
    return any(v.type and not v.is_graph_output() for node in nodes for v in node.outputs)
