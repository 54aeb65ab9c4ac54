"""Convert a quantized model's float32 nodes back to float16.

A float16 model is widened to float32 for quantizing. A runtime that computes in the file's types
needs it narrowed again.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from nc_onnx.graph.edits import Rewriter, bypass, drop_if_unused
from nc_onnx.graph.normalize import convert_opset, infer_shapes
from nc_onnx.graph.traversal import all_nodes, all_values
from nc_onnx.graph.values import attribute, constant_of, is_op, name_of, subgraphs_of

_SINGLE = ir.TensorType(ir.DataType.FLOAT)
_HALF = ir.TensorType(ir.DataType.FLOAT16)
#: From this opset, Q and DQ take float16 scales.
HALF_SCALES_OPSET = 19
_PAIR = ("QuantizeLinear", "DequantizeLinear")


def float32_nodes(model: ir.Model) -> frozenset[str] | None:
    """Return the names of a float16 model's float32 nodes, or None if it is no float16 model."""
    if all(value.type != _HALF for value in all_values(model)):
        return None
    infer_shapes(model)
    types = {n: [v.type for v in (*n.inputs[:1], *n.outputs) if v] for n in all_nodes(model)}
    if not any(_HALF in found for node, found in types.items() if not is_op(node, "Cast")):
        return None
    return frozenset(name_of(node) for node, found in types.items() if _SINGLE in found)


def _kind(parameters: Sequence[onnx.defs.OpSchema.FormalParameter], index: int) -> str:
    """The type, or type variable, of an operator's input or output. The last one may repeat."""
    return parameters[min(index, len(parameters) - 1)].type_str


def _half_inputs(node: ir.Node, opset: int) -> list[int]:
    """The float32 inputs to convert. There are none unless the outputs would be float16 too."""
    if node.domain or subgraphs_of(node) or not onnx.defs.has(node.op_type, opset):
        return []
    schema = onnx.defs.get_schema(node.op_type, opset)
    singles = [i for i, value in enumerate(node.inputs) if value and value.type == _SINGLE]
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    indices = [i for i in singles if "tensor(float16)" in allowed.get(_kind(schema.inputs, i), ())]
    kinds = {_kind(schema.inputs, i) for i in indices}
    for index, value in enumerate(node.outputs):
        follows = _kind(schema.outputs, index) in kinds
        is_float = value.dtype in (None, ir.DataType.FLOAT) and bool(value.name)
        if is_float and not (value.type == _SINGLE and (follows or is_op(node, *_PAIR))):
            return []
    return indices


def narrow(model: ir.Model, kept: Container[str]) -> None:
    """Make every node that can compute in float16 do so, except for those named in `kept`."""
    convert_opset(model, HALF_SCALES_OPSET)
    infer_shapes(model)
    rewriter = Rewriter(model)
    nodes = all_nodes(model)
    opset = model.opset_imports[""]
    chosen = {node: [] if node.name in kept else _half_inputs(node, opset) for node in nodes}
    halves: dict[tuple[ir.Value, bool], ir.Value] = {}

    def half_of(value: ir.Value, reader: ir.Node, is_scale: bool) -> ir.Value:
        producer = value.producer()
        if producer and is_op(producer, "Cast") and (inner := producer.inputs[0]) is not None:
            if inner.type == _HALF:
                return inner
            if inner.dtype is not None and not inner.dtype.is_floating_point():
                return rewriter.before(reader, "Cast", [inner], to=int(_HALF.dtype))
        if (tensor := constant_of(value)) is None:
            return rewriter.before(reader, "Cast", [value], to=int(_HALF.dtype))
        if (value, is_scale) not in halves:
            assert value.graph is not None
            limits = np.finfo(np.float16)
            array = tensor.numpy()
            least = limits.smallest_subnormal if is_scale else limits.min
            array = np.where(np.isinf(array), array, array.clip(least, limits.max))
            stem = f"{value.name}_float16"
            halves[value, is_scale] = rewriter.constant(value.graph, stem, array.astype(np.float16))
        return halves[value, is_scale]

    for node, indices in chosen.items():
        for index in indices:
            value = node.inputs[index]
            assert value is not None
            node.replace_input_with(index, half_of(value, node, is_op(node, *_PAIR) and index == 1))
            drop_if_unused(value)
        if is_op(node, "Cast"):
            if indices and attribute(node, "to") == _HALF.dtype:
                bypass(node)
            continue
        for value in [v for v in node.outputs if indices and v.type == _SINGLE]:
            cast = rewriter.after(value, "Cast", to=int(_SINGLE.dtype))
            assert cast.inputs[0] is not None
            cast.inputs[0].type = _HALF
            cast.outputs[0].type = _SINGLE
