"""Compute ahead of time the weights and other parameters that a graph derives from constants."""

from __future__ import annotations

import math

import numpy as np
import onnx
import onnx_ir as ir

from nc_onnx.graph.edits import Rewriter, new_tensor, remove_node
from nc_onnx.graph.normalize._precision import FLOAT, FLOAT16, FROM_FLOAT16, as_float32
from nc_onnx.graph.normalize._shapes import INFERENCE_ERRORS
from nc_onnx.graph.traversal import all_nodes, nodes_of
from nc_onnx.graph.values import MICROSOFT, attribute, constant_of, is_op

# fmt: off
_PARAMETER_READERS = (
    "Add", "BatchNormalization", "Clip", "Conv", "ConvTranspose", "Div", "Einsum", "GRU", "Gather",
    "Gemm", "GroupNormalization", "InstanceNormalization", "LSTM", "LayerNormalization", "MatMul",
    "Mul", "PRelu", "Pad", "RMSNormalization", "RNN", "Sub", "DeformConv", "QuantizeLinear",
)
_FOLDABLE = (
    "Abs", "Add", "Cast", "CastLike", "Ceil", "Clip", "Concat", "ConstantOfShape", "Div", "Equal",
    "Exp", "Expand", "Flatten", "Floor", "Gather", "Gemm", "Greater", "Identity", "Less", "Log",
    "MatMul", "Max", "Min", "Mul", "Neg", "Not", "Pad", "Pow", "Reciprocal", "ReduceL1", "ReduceL2",
    "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare", "Relu",
    "Reshape", "Shape", "Sigmoid", "Sign", "Size", "Slice", "Softplus", "Split", "Sqrt", "Squeeze",
    "Sub", "Sum", "Tanh", "Tile", "Transpose", "Unsqueeze", "Where",
)
# fmt: on
# A result may exceed its operands by this many elements: enough to broadcast a bias.
_ALLOWED_GROWTH = 1 << 14
# Inference reads the contents only of short vectors such as shapes, axes and pads.
_READABLE_SIZE = 256


def fold_parameter_chains(rewriter: Rewriter) -> None:
    """Replace the constant nodes that lead to a parameter with initializers, in a sorted model."""
    for node in _without_repeated_casts(_parameter_chains(rewriter.model)):
        if (tensors := _operands(node)) is None or _must_stay(node, tensors):
            continue
        results = _evaluate(rewriter, node, tensors)
        if results is None:
            continue
        was_float16 = any(
            tensor.dtype == FLOAT16 or value.meta.get(FROM_FLOAT16)
            for value, tensor in tensors.items()
        )
        for output, result in zip(node.outputs, results, strict=True):
            rewriter.replace_with_constant(output, result).meta[FROM_FLOAT16] = was_float16
        remove_node(node)


def store_trained_integers(rewriter: Rewriter) -> int:
    """Compute each QuantizeLinear of a weight, as training with fake quantization leaves them.

    Returns how many values are now stored as the integers that their own scales give.
    """
    count = 0
    for node in nodes_of(rewriter.model, "QuantizeLinear"):
        tensors = _operands(node)
        if tensors is not None and (results := _evaluate(rewriter, node, tensors)) is not None:
            rewriter.replace_with_constant(node.outputs[0], results[0])
            remove_node(node)
            count += results[0].size
    return count


def _operands(node: ir.Node) -> dict[ir.Value, ir.TensorProtocol] | None:
    operands = {value: constant_of(value) for value in node.inputs if value is not None}
    tensors = {value: tensor for value, tensor in operands.items() if tensor is not None}
    return tensors if len(tensors) == len(operands) else None


def _parameter_chains(model: ir.Model) -> list[ir.Node]:
    nodes = all_nodes(model)
    constant: dict[ir.Node | None, None] = {}
    for node in nodes:
        if is_op(node, *_FOLDABLE) and all(
            value is None or constant_of(value) is not None or value.producer() in constant
            for value in node.inputs
        ):
            constant[node] = None
    wanted: set[ir.Node | None] = set()
    for node in reversed(nodes):
        if node in wanted or is_op(node, *_PARAMETER_READERS) or node.domain == MICROSOFT:
            producers = (value.producer() for value in node.inputs if value is not None)
            wanted.update(producer for producer in producers if producer in constant)
    return [node for node in nodes if node in wanted]


def _without_repeated_casts(nodes: list[ir.Node]) -> list[ir.Node]:
    """Merge equal Casts of one constant, so that a tied weight does not become two."""
    first: dict[object, ir.Node] = {}
    for node in nodes:
        if node.op_type == "Cast" and not node.outputs[0].is_graph_output():
            twin = first.setdefault((node.graph, node.inputs[0], attribute(node, "to")), node)
            if twin is not node:
                node.outputs[0].replace_all_uses_with(twin.outputs[0])
                remove_node(node)
    return [node for node in nodes if node.graph is not None]


def _must_stay(node: ir.Node, tensors: dict[ir.Value, ir.TensorProtocol]) -> bool:
    for value, tensor in tensors.items():
        if tensor.dtype == ir.DataType.STRING:
            return True
        if tensor.dtype != ir.DataType.BOOL and tensor.dtype.bitwidth <= 8:
            return True  # A weight that is stored compressed.
        is_tied = len(value.uses()) > 1
        if is_tied and node.op_type == "Transpose" and len(tensor.shape) == 2:
            return True
    return False


def _evaluate(
    rewriter: Rewriter, node: ir.Node, tensors: dict[ir.Value, ir.TensorProtocol]
) -> list[ir.TensorProtocol] | None:
    """The node's results, or None if they are too big or cannot be computed here."""
    first = next(iter(tensors.values()))
    if node.op_type == "Cast" and attribute(node, "to") == FLOAT and first.dtype == FLOAT16:
        return [as_float32(first)]
    opset = rewriter.model.opset_imports[""]
    if node.op_type == "QuantizeLinear":
        opset = max(opset, 19)  # onnx has reference code for no older version with an axis
    proto = ir.serde.serialize_node(node)
    named = {value.name or "": tensor for value, tensor in tensors.items()}
    expected = _result_types(proto, named, opset)
    limit = sum(tensor.size for tensor in tensors.values()) + _ALLOWED_GROWTH
    if expected is None or sum(math.prod(shape) for _, shape in expected) > limit:
        return None
    if any(dtype == ir.DataType.STRING for dtype, _ in expected):
        return None

    from onnx.reference import ReferenceEvaluator  # Slow to import, and most models never need it.

    graph = onnx.helper.make_graph(
        [proto],
        "fold",
        [onnx.ValueInfoProto(name=name) for name in named],
        [onnx.ValueInfoProto(name=name) for name in proto.output],
    )
    try:
        with np.errstate(all="ignore"):
            feed = {name: tensor.numpy() for name, tensor in named.items()}
            arrays = ReferenceEvaluator(graph, opsets={"": opset}).run(None, feed)
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError):
        return None  # The node stays, and the runtime has the last word on it.
    if [np.shape(array) for array in arrays] != [shape for _, shape in expected]:
        return None
    return [
        new_tensor(rewriter.model, np.asarray(array, dtype.numpy()))
        for array, (dtype, _) in zip(arrays, expected, strict=True)
    ]


def _result_types(
    node: onnx.NodeProto, tensors: dict[str, ir.TensorProtocol], opset: int
) -> list[tuple[ir.DataType, tuple[int, ...]]] | None:
    """The type and shape of each result, found without computing it."""
    types = {
        name: onnx.helper.make_tensor_type_proto(tensor.dtype, tensor.shape.numpy())
        for name, tensor in tensors.items()
    }
    data = {
        name: ir.serde.serialize_tensor(tensor)
        for name, tensor in tensors.items()
        if tensor.size <= _READABLE_SIZE
    }
    try:
        schema = onnx.defs.get_schema(node.op_type, opset)
        inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
    except (*INFERENCE_ERRORS, onnx.defs.SchemaError):
        return None
    results = []
    for name in node.output:
        kind = inferred.get(name, onnx.TypeProto()).tensor_type
        if not kind.HasField("shape") or not all(d.HasField("dim_value") for d in kind.shape.dim):
            return None
        results.append((ir.DataType(kind.elem_type), tuple(d.dim_value for d in kind.shape.dim)))
    return results
