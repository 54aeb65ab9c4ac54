"""Refuse a model whose weights hold NaN or infinity. Masks of 0 and -inf are allowed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from nc_onnx.errors import ModelError
from nc_onnx.graph.values import input_at, is_op, name_of

_WEIGHT_INPUTS = {
    **dict.fromkeys(("Conv", "FusedConv", "ConvTranspose", "Attention"), (1, 2)),
    **dict.fromkeys(("MatMul", "FusedMatMul"), (0, 1)),
    **dict.fromkeys(("Gemm", "FusedGemm"), (0, 1, 2)),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (1, 2, 3)),
    "Gather": (0,),
    "EmbedLayerNormalization": (2, 3, 4),
}
_PASS_THROUGH = ("Cast", "Transpose", "Identity")
_CHUNK_ELEMENTS = 2**18


def check_finite_weights(model: ir.Model, nodes: Sequence[ir.Node]) -> None:
    """Raise ModelError if a weight, bias or embedding table of `nodes` is not finite."""
    arguments: dict[ir.Value, list[ir.Value | None]] = defaultdict(list)
    for node in nodes:
        if (function := model.functions.get(node.op_identifier())) is not None:
            for formal, actual in zip(function.inputs, node.inputs, strict=False):
                arguments[formal].append(actual)
    seen: dict[bool, set[ir.Value]] = {False: set(), True: set()}
    for node in nodes:
        is_table = node.op_type == "Gather"
        for name, tensor in _constants(_weight_inputs(node), arguments, seen[is_table]):
            if not tensor.dtype.is_floating_point() or (is_table and len(tensor.shape) < 2):
                continue
            may_mask = is_table or node.op_type == "Add" or name == _bias_name(node)
            if not _is_finite(tensor) and not (may_mask and _is_mask(tensor)):
                raise ModelError(
                    f"The weight {name!r} of the {node.op_type} node {node.name!r} holds NaN or "
                    "infinity. Export the model again from a sound checkpoint."
                )


def _weight_inputs(node: ir.Node) -> list[ir.Value | None]:
    if node.op_type == "Add":
        # What is added to a linear layer's output is its bias. What is added to a product of two
        # activations is a mask, and is not checked.
        return list(node.inputs) if any(map(_is_linear_output, node.inputs)) else []
    return [node.inputs[i] for i in _WEIGHT_INPUTS.get(node.op_type, ()) if i < len(node.inputs)]


def _bias_name(node: ir.Node) -> str:
    return name_of(input_at(node, 2)) if is_op(node, "Conv", "Gemm") else ""


def _is_linear_output(value: ir.Value | None) -> bool:
    node = None if value is None else value.producer()
    if node is None or node.op_type != "MatMul":
        return False
    return any(True for _ in _constants(list(node.inputs[1:]), {}, set()))


def _constants(
    pending: list[ir.Value | None],
    arguments: dict[ir.Value, list[ir.Value | None]],
    seen: set[ir.Value],
) -> Iterator[tuple[str | None, ir.TensorProtocol]]:
    """The constants behind the `pending` values, through Casts, Transposes and function calls."""
    while pending:
        value = pending.pop()
        if value is None or value in seen:
            continue
        seen.add(value)
        producer = value.producer()
        if value.const_value is not None:
            yield value.name, value.const_value
        elif producer is None:
            pending += arguments.get(value, [])
        elif producer.op_type in _PASS_THROUGH:
            pending += producer.inputs[:1]
        elif producer.op_type == "Constant" and producer.domain == "":
            for attribute in producer.attributes.values():
                if attribute.is_ref():
                    continue
                if attribute.type == ir.AttributeType.TENSOR:
                    yield value.name, attribute.value
                elif attribute.type in (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS):
                    yield value.name, ir.Tensor(np.array(attribute.value, np.float32))


def _chunks(tensor: ir.TensorProtocol) -> Iterator[np.ndarray]:
    array = tensor.numpy()
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    for start in range(0, array.size, _CHUNK_ELEMENTS):
        yield flat[start : start + _CHUNK_ELEMENTS]


def _is_finite(tensor: ir.TensorProtocol) -> bool:
    return all(np.isfinite(chunk).all() for chunk in _chunks(tensor))


def _is_mask(tensor: ir.TensorProtocol) -> bool:
    return all(((chunk == 0) | (chunk == -np.inf)).all() for chunk in _chunks(tensor))
