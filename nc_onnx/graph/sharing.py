"""Store equal constants only once, including one that is the transpose of another."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Container, Hashable

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.edits import Rewriter, drop_if_unused, redirect, remove_node
from nc_onnx.graph.normalize import Float32View
from nc_onnx.graph.traversal import nodes_of
from nc_onnx.graph.values import attribute, constant_of, dims_of, is_op
from nc_onnx.numerics.grid import Array

# Algorithms can rescale only a constant that one node reads, so sharing small ones does not pay.
_SMALLEST_MATRIX = 1 << 10
_SMALLEST_VECTOR = 1 << 14
_CHUNK_ROWS = 256


def share_constants(rewriter: Rewriter, apart: Container[str] = ()) -> None:
    """Make the readers of equal or transposed large constants read one copy.

    Args:
        rewriter: Edits a normalised model, whose large constants are all in the main graph.
        apart: The names of constants that must keep their own copy.
    """
    turn_tables(rewriter)
    alike: dict[Hashable, list[ir.Value]] = defaultdict(list)
    # An embedding table goes first, since a lookup needs the stored rows.
    for value in sorted(rewriter.model.graph.initializers.values(), key=_is_table, reverse=True):
        if value.name not in apart and (glimpse := _glimpse(value)) is not None:
            alike[glimpse].append(value)
    for group in (group for group in alike.values() if len(group) > 1):
        kept: dict[Hashable, ir.Value] = {}
        for value in group:
            array = _stored(value)
            if (twin := kept.get(digest := _digest(array))) is not None:
                redirect(value.uses(), twin)
            elif array.ndim == 2 and not _is_table(value) and (twin := kept.get(_digest(array.T))):
                _read_transposed(rewriter, value, twin)
            else:
                kept[digest] = value
            drop_if_unused(value)


def _stored(value: ir.Value) -> Array:
    tensor = value.const_value
    assert tensor is not None
    return (tensor.source if isinstance(tensor, Float32View) else tensor).numpy()


def _glimpse(value: ir.Value) -> Hashable:
    """A cheap key that equal or transposed constants share, or None if `value` cannot be shared."""
    tensor = constant_of(value)
    if tensor is None or tensor.dtype != ir.DataType.FLOAT or value.is_graph_output():
        return None
    dims = dims_of(tensor)
    if tensor.size < (_SMALLEST_MATRIX if len(dims) > 1 else _SMALLEST_VECTOR):
        return None
    array = _stored(value)
    start = array.diagonal()[:8] if len(dims) == 2 else array.flat[:8]
    return tuple(sorted(dims)), start.tobytes(), array.flat[-1].tobytes()


def _digest(array: Array) -> Hashable:
    digest = hashlib.sha256()
    for start in range(0, len(array), _CHUNK_ROWS):
        digest.update(np.ascontiguousarray(array[start : start + _CHUNK_ROWS]).view(np.uint8).data)
    return array.shape, array.dtype, digest.digest()


def _is_table(value: ir.Value) -> bool:
    return any(is_op(node, "Gather") and index == 0 for node, index in value.uses())


def _swaps_axes(node: ir.Node) -> bool:
    return is_op(node, "Transpose") and list(attribute(node, "perm", [1, 0])) == [1, 0]


def _read_transposed(rewriter: Rewriter, value: ir.Value, twin: ir.Value) -> None:
    """Have the readers of `value` read `twin`, which holds its transpose."""
    for node, index in value.uses():
        if _swaps_axes(node) and not node.outputs[0].is_graph_output():
            redirect(node.outputs[0].uses(), twin)
            remove_node(node)
        else:
            turned = rewriter.before(node, "Transpose", [twin], perm=[1, 0])
            turned.type = value.type
            turned.shape = value.shape
            node.replace_input_with(index, turned)


def turn_tables(rewriter: Rewriter) -> None:
    """Transpose each table that a Gather reads through a Transpose, and drop that node."""
    for node in nodes_of(rewriter.model, "Transpose"):
        value = node.inputs[0]
        result = node.outputs[0]
        if value is None or (tensor := constant_of(value)) is None or len(tensor.shape) != 2:
            continue
        if _swaps_axes(node) and _is_table(result) and not _is_table(value):
            table = rewriter.constant(rewriter.model.graph, f"{value.name}_table", tensor.numpy().T)
            table.meta.update(value.meta)
            _read_transposed(rewriter, value, table)
            drop_if_unused(value)
