"""Recognise kinds of layers from the graph's structure and weights, without any samples."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from nc_onnx.plugin import Layer, LayerKind, array_of, constants, is_op, layers_of

_PLAIN = ("Identity", "Cast", "Reshape", "Flatten", "Concat", "Slice", "Squeeze", "Unsqueeze")


def reads_mixed_units(layer: Layer) -> bool:
    """Whether the layer reads raw model inputs whose columns have very different units.

    The weights of such a layer undo the units, so its columns differ as widely in size.
    """
    if layer.kind is not LayerKind.LINEAR:
        return False
    pending = [layer.input]
    for value in pending:
        node = value.producer()
        if node is not None and (layers_of(node) or not is_op(node, *_PLAIN)):
            return False
        pending.extend(
            v
            for v in (node.inputs if node else ())
            if v and v.dtype == ir.DataType.FLOAT and array_of(v) is None
        )
    sizes = np.linalg.norm(layer.matrix(), axis=0)
    live = sizes[sizes > 0]
    return (
        layer.rows >= 4
        and live.size > 1
        and bool(live.max() > constants.MIXED_UNITS_SPREAD * live.min())
    )
