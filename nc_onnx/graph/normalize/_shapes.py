"""Best-effort shape and type inference that never touches the weights."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from nc_onnx.graph.maps import hide_maps
from nc_onnx.graph.skeleton import body_protos, make_skeleton
from nc_onnx.graph.traversal import all_values

INFERENCE_ERRORS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError)


def infer_shapes(model: ir.Model) -> None:
    """Replace the declared shapes and types of intermediate values with inferred ones.

    Names must be unique. Whatever cannot be inferred is left unknown.
    """
    intermediates: dict[str | None, ir.Value] = {}
    for value in all_values(model):
        producer = value.producer()
        if producer is not None and not value.is_graph_output():
            intermediates[value.name] = value
            value.shape = None
            # A declared type is all that can be known about the result of a custom operator.
            if onnx.defs.has(producer.op_type, producer.domain):
                value.type = None
        elif value.const_value is not None and value.is_initializer() and _is_inner(value):
            value.type = ir.TensorType(value.const_value.dtype)
            value.shape = ir.Shape(value.const_value.shape.numpy())
    proto = make_skeleton(model).proto
    for opset in proto.opset_import:
        # Opset 14 gives the same shapes as 13, and can follow a Reshape to a computed shape.
        if (opset.domain, opset.version) == ("", 13):
            opset.version = 14
    try:
        inferred = onnx.shape_inference.infer_shapes(proto, data_prop=True)
    except INFERENCE_ERRORS:
        return
    hide_maps(body_protos(inferred))
    graphs = [body for body in body_protos(inferred) if isinstance(body, onnx.GraphProto)]
    shapes: dict[bytes, ir.Shape | None] = {}  # They are frozen, so values can share them.
    for info in (info for graph in graphs for info in graph.value_info):
        if info.name and (known := intermediates.get(info.name)) is not None:
            if (key := info.type.SerializeToString()) not in shapes:
                shapes[key] = ir.serde.deserialize_type_proto_for_shape(info.type)
            known.type = ir.serde.deserialize_type_proto_for_type(info.type)
            known.shape = shapes[key]


def _is_inner(value: ir.Value) -> bool:
    return not value.is_graph_input() and not value.is_graph_output()
