"""Best-effort shape and type inference that never touches the weights."""

from __future__ import annotations

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from nc_onnx.graph.normalize._names import all_values

# Inference reads the contents only of short vectors such as shapes, axes and pads.
READABLE_SIZE = 256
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
    proto = _without_weights(model)
    for opset in proto.opset_import:
        # Opset 14 gives the same shapes as 13, and can follow a Reshape to a computed shape.
        if (opset.domain, opset.version) == ("", 13):
            opset.version = 14
    try:
        inferred = onnx.shape_inference.infer_shapes(proto, data_prop=True)
    except INFERENCE_ERRORS:
        return
    for info in _value_infos(inferred.graph):
        if info.name and info.name in intermediates:
            value = intermediates[info.name]
            value.type = ir.serde.deserialize_type_proto_for_type(info.type)
            value.shape = ir.serde.deserialize_type_proto_for_shape(info.type)


def _is_inner(value: ir.Value) -> bool:
    return not value.is_graph_input() and not value.is_graph_output()


def _without_weights(model: ir.Model) -> onnx.ModelProto:
    weights = {
        value: value.const_value
        for graph in model.graphs()
        for value in graph.initializers.values()
        if value.const_value is not None and value.const_value.size > READABLE_SIZE
    }
    try:
        for value, tensor in weights.items():
            shape = ir.Shape(tensor.shape.numpy())
            value.const_value = ir.ExternalTensor(
                "absent", None, None, tensor.dtype, shape=shape, name=value.name or ""
            )
        return ir.serde.serialize_model(model)
    finally:
        for value, tensor in weights.items():
            value.const_value = tensor


def _value_infos(graph: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    yield from graph.value_info
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _value_infos(attribute.g)
