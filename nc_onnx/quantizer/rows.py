"""Write the nodes that keep one row of a batch from changing how the others are rounded."""

from __future__ import annotations

import numpy as np

from nc_onnx.numerics.row_scales import LEAST_SCALE, RowScales
from nc_onnx.quantizer.storage import QuantizedValue, Storage


def quantize_rows(storage: Storage, tensor: str, rows: RowScales, axis: int) -> QuantizedValue:
    """Queue the nodes that quantize each row of a tensor with a scale of its own.

    The rows are divided first. A QuantizeLinear that did so would need a matrix, and the nodes that
    reshape to one and back cost about as much as the Div.

    Args:
        storage: It holds the editor.
        tensor: The name of the float tensor, which may have any rank.
        rows: How the scales are found.
        axis: The axis that a row runs along. The scales keep it, with a length of 1.
    """
    editor = storage.editor
    candidates = []
    for op_type, factor in rows.reductions.items():
        name = f"{tensor}_{op_type}"
        axes_are_input_since = 13 if op_type == "ReduceSum" else 18
        if editor.model.opset_imports[""] >= axes_are_input_since:
            reduced = editor.add(op_type, [tensor, storage.integers(axis)], name)
        else:
            reduced = editor.add(op_type, [tensor], name, axes=[axis])
        candidates.append(editor.add("Mul", [reduced, storage.scalar(np.float32(factor))], name))
    least = storage.scalar(np.float32(LEAST_SCALE))
    scales = editor.add("Max", [*candidates, least], f"{tensor}_row_scales")
    divided = editor.add("Div", [tensor, scales], f"{tensor}_divided")
    zero_point = storage.scalar(np.uint8(rows.zero_point))
    inputs = [divided, storage.scalar(np.float32(1)), zero_point]
    levels = editor.add("QuantizeLinear", inputs, f"{tensor}_quantized")
    return QuantizedValue(tensor, levels, scales, zero_point)
