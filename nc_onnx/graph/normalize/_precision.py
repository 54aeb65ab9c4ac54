"""Make weighted nodes compute in float32, whatever float type the model uses."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.edits import (
    Rewriter,
    bypass,
    drop_if_unused,
    redirect,
    set_attributes,
    set_constant,
)
from nc_onnx.graph.normalize._shapes import infer_shapes
from nc_onnx.graph.traversal import all_nodes, all_values, nodes_of
from nc_onnx.graph.values import (
    MICROSOFT,
    ML_DOMAIN,
    attribute,
    constant_of,
    graph_of,
    is_op,
    is_used,
)

FLOAT = ir.DataType.FLOAT
FLOAT16 = ir.DataType.FLOAT16
# Key in Value.meta of a constant that was stored as float16, or has been rounded to be.
FROM_FLOAT16 = "nc_onnx.from_float16"

_LAZY_SIZE = 1 << 18
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_KNOWN_DOMAINS = ("", MICROSOFT, ML_DOMAIN)


class Float32View(ir.LazyTensor):
    """A tensor of another float type that is converted each time it is read."""

    def __init__(self, source: ir.TensorProtocol) -> None:
        super().__init__(lambda: _converted(source), FLOAT, ir.Shape(source.shape.numpy()))
        self.source = source


def _converted(tensor: ir.TensorProtocol) -> ir.Tensor[np.ndarray]:
    return ir.Tensor(tensor.numpy().astype(np.float32))


def as_float32(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return Float32View(tensor) if tensor.size >= _LAZY_SIZE else _converted(tensor)


def widen_halves(rewriter: Rewriter) -> None:
    """Compute in float32 everything that was float16 or bfloat16, keeping the interface."""
    mentioned = _mentioned_types(rewriter.model)
    for half in (FLOAT16, ir.DataType.BFLOAT16):
        if half in mentioned:
            _widen(rewriter, half)


def _widen(rewriter: Rewriter, half: ir.DataType) -> None:
    model = rewriter.model
    infer_shapes(model)
    nodes = all_nodes(model)
    attention = {node for node in nodes if _updates_half_cache(node, half)}
    for node in attention:  # shape inference does not know this operator
        for value in filter(None, (*node.inputs[:3], *node.outputs[:3])):
            value.type = value.type or ir.TensorType(half)
    opaque = [node for node in nodes if _is_opaque(node) or node in attention]
    if not _computes_in(nodes, half) or not _can_cast_at_borders(model, opaque, half):
        return
    halves = [value for value in all_values(model) if value.dtype == half]
    kept = set(model.graph.inputs) | {output for node in opaque for output in node.outputs}
    outputs = [value for value in dict.fromkeys(model.graph.outputs) if value.dtype == half]
    # Caches and tables of angles stay as they are, if attention alone reads them.
    stays = {
        value
        for value in halves
        if (value in kept or value.is_initializer()) and attention and value.uses()
        if attention.issuperset(value.consumers())
    }
    opaque_reads = [
        (node, index)
        for node in opaque
        for index, value in enumerate(node.inputs)
        if value is not None and value.dtype == half and value not in stays
    ]

    for value in outputs:
        if value.producer() is not None and value not in kept:
            _cast_output_back(rewriter, value, half)
    for value in (value for value in halves if value not in stays):
        if value in kept or value in model.graph.outputs:
            _cast_for_readers(rewriter, value)
        else:
            _retype(value, half)
    for node, index in opaque_reads:
        narrowed = rewriter.before(node, "Cast", [node.inputs[index]], to=int(half))
        node.replace_input_with(index, narrowed)
    for node in nodes:
        if not _is_opaque(node):
            _widen_attributes(node, half)
        source = node.inputs[0] if is_op(node, "Cast") else None
        if source is not None and source.dtype == attribute(node, "to") == FLOAT:
            bypass(node)


def _mentioned_types(model: ir.Model) -> set[object]:
    held = {v.dtype if v.const_value is None else v.const_value.dtype for v in all_values(model)}
    return {*held, *(attribute(node, "to") for node in nodes_of(model, "Cast"))}


def _computes_in(nodes: list[ir.Node], half: ir.DataType) -> bool:
    """False if the type serves only to store or round values."""
    return any(
        value is not None and value.dtype == half
        for node in nodes
        if not is_op(node, "Cast")
        for value in node.inputs
    )


def _is_opaque(node: ir.Node) -> bool:
    """Whether the node may accept nothing but the types it has now."""
    return node.domain not in _KNOWN_DOMAINS or is_op(node, "BitCast")


def _updates_half_cache(node: ir.Node, half: ir.DataType) -> bool:
    """Such a node writes into its past's own buffer, which a Cast would copy on every token."""
    is_attention = node.op_type == "GroupQueryAttention" and len(node.inputs) > 3
    past = node.inputs[3] if is_attention and half == FLOAT16 else None
    return past is not None and past.is_graph_input() and past.dtype == half


def _can_cast_at_borders(model: ir.Model, opaque: list[ir.Node], half: ir.DataType) -> bool:
    """Cast needs to know which values have the type, and takes only plain tensors."""
    borders = [*model.graph.inputs, *model.graph.outputs]
    borders += [v for node in opaque for v in (*node.inputs, *node.outputs) if v and is_used(v)]
    return all(
        value.type is not None and (value.dtype != half or isinstance(value.type, ir.TensorType))
        for value in borders
    )


def _cast_output_back(rewriter: Rewriter, value: ir.Value, half: ir.DataType) -> None:
    readers = value.uses()
    rewriter.after(value, "Cast", to=int(half))
    value.dtype = half
    redirect(readers, value)


def _cast_for_readers(rewriter: Rewriter, value: ir.Value) -> None:
    """Leave the value as it is, and give its readers a float32 copy."""
    producer = value.producer()
    graph = graph_of(producer) if producer else rewriter.model.graph
    ends_subgraph = value.is_graph_output() and graph is not rewriter.model.graph
    if not value.uses() and not ends_subgraph:
        return
    readers = value.uses()
    cast = rewriter.node("Cast", [value], value.name or "", to=int(FLOAT))
    cast.outputs[0].dtype = FLOAT
    if producer:
        producer.append(cast)
    else:
        graph[0].prepend(cast)
    redirect(readers, cast.outputs[0])
    if ends_subgraph:
        for index, output in enumerate(graph.outputs):
            if output is value:
                graph.outputs[index] = cast.outputs[0]


def _retype(value: ir.Value, half: ir.DataType) -> None:
    if value.const_value is not None:
        set_constant(value, as_float32(value.const_value))
        value.meta[FROM_FLOAT16] = half == FLOAT16
    elif value.type is not None:
        value.type = _widened(value.type)


def _widened(kind: ir.TypeProtocol) -> ir.TypeProtocol:
    """A new type object, because values may share the old one."""
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        return type(kind)(_widened(kind.elem_type))
    return ir.TensorType(FLOAT)


def _widen_attributes(node: ir.Node, half: ir.DataType) -> None:
    for name, item in list(node.attributes.items()):
        if name in _TYPE_ATTRIBUTES and item.value == half:
            set_attributes(node, **{name: int(FLOAT)})
        elif item.type == ir.AttributeType.TENSOR and item.value.dtype == half:
            set_attributes(node, **{name: _converted(item.value)})
        elif item.type == ir.AttributeType.TYPE_PROTO and item.value.type.dtype == half:
            widened = ir.TypeAndShape(_widened(item.value.type), item.value.shape)
            node.attributes[name] = ir.AttrTypeProto(name, widened)


def cast_around_weighted_nodes(rewriter: Rewriter) -> None:
    """Run each weighted node that still has another float type in float32, between Casts."""
    copies: dict[ir.Value, ir.Value] = {}
    for node in all_nodes(rewriter.model):
        if (dtype := _other_float(node)) is None:
            continue
        for index, value in enumerate(node.inputs):
            if value is None:
                continue
            tensor = constant_of(value)
            if tensor is None:
                node.replace_input_with(
                    index, rewriter.before(node, "Cast", [value], to=int(FLOAT))
                )
                continue
            if value not in copies:
                assert value.graph is not None
                stem = f"{value.name}_float32"
                copies[value] = rewriter.constant(value.graph, stem, as_float32(tensor))
                copies[value].meta[FROM_FLOAT16] = dtype == FLOAT16
            node.replace_input_with(index, copies[value])
            drop_if_unused(value)
        rewriter.after(node.outputs[0], "Cast", to=int(dtype))


def _other_float(node: ir.Node) -> ir.DataType | None:
    if is_op(node, "Conv", "ConvTranspose", "MatMul", "Gemm"):
        for value in node.inputs[:2]:
            tensor = constant_of(value)
            if tensor is not None and tensor.dtype.is_floating_point() and tensor.dtype != FLOAT:
                return tensor.dtype
    return None
