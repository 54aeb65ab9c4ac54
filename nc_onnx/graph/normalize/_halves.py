"""Store float32 constants in 16 bits, behind nodes that a runtime folds as it loads."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.edits import Rewriter, new_tensor
from nc_onnx.graph.normalize._precision import FLOAT, FLOAT16, FROM_FLOAT16, Float32View
from nc_onnx.graph.traversal import all_graphs
from nc_onnx.graph.values import constant_of
from nc_onnx.numerics.grid import Array

# Below this many elements, a Cast node takes more room than float16 saves.
_NARROWED_SIZE = 256
# The exponents of float16's largest and smallest numbers of full precision.
_HIGHEST = 15
_LOWEST = -14


def _unit(values: Array, top: int) -> np.float32:
    """The power of two in multiples of which the largest value is just below 2 ** `top`."""
    exponent = int(np.frexp(np.abs(values).max())[1])
    return np.float32(2.0 ** max(exponent - top, -126))


def storable_as_float16(scales: Array) -> Array:
    """`scales` with 11 bits of precision, unless many lie too far below the largest."""
    unit = _unit(scales, _HIGHEST - 1)  # rounding may carry into the next exponent
    if scales.size < _NARROWED_SIZE or np.quantile(np.abs(scales), 0.1) < unit * 2.0**_LOWEST:
        return scales
    rounded: Array = (scales / unit).astype(np.float16).astype(np.float32) * unit
    return rounded


def restore_float16(rewriter: Rewriter) -> None:
    """Store the constants that are marked FROM_FLOAT16 as such, where that loses nothing."""
    for graph in all_graphs(rewriter.model):
        for name, value in list(graph.initializers.items()):
            tensor = constant_of(value)
            if tensor is None or not value.meta.get(FROM_FLOAT16) or value.is_graph_output():
                continue
            if (found := _as_float16(rewriter, tensor)) is None:
                continue
            stored = rewriter.constant(graph, f"{name}_float16", found[0])
            nodes = [rewriter.node("Cast", [stored], name, to=int(FLOAT))]
            if found[1] != 1:
                unit = rewriter.constant(graph, f"{name}_unit", np.array(found[1], np.float32))
                nodes.append(rewriter.node("Mul", [nodes[0].outputs[0], unit], name))
            graph[0].prepend(nodes)
            value.replace_all_uses_with(nodes[-1].outputs[0])
            del graph.initializers[name]
            nodes[-1].outputs[0].name = name


def _as_float16(
    rewriter: Rewriter, tensor: ir.TensorProtocol
) -> tuple[ir.TensorProtocol, float] | None:
    """The values, and what to multiply them by."""
    if tensor.dtype != FLOAT or tensor.size < _NARROWED_SIZE:
        return None
    if isinstance(tensor, Float32View) and tensor.source.dtype == FLOAT16:
        # A new object, because clones of the model share the source and its name.
        return ir.Tensor(tensor.source.numpy()), 1
    wide = tensor.numpy()
    for unit in (np.float32(1), _unit(wide, _HIGHEST)):
        with np.errstate(over="ignore"):
            narrow = (wide / unit).astype(np.float16)
        if np.array_equal(narrow.astype(np.float32) * unit, wide):
            return new_tensor(rewriter.model, narrow), float(unit)
    return None
