"""Turn every constant into an initializer, and keep the big ones in the main graph."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from nc_onnx.errors import ModelError
from nc_onnx.graph.edits import Rewriter, new_tensor, remove_node
from nc_onnx.graph.traversal import all_graphs, nodes_of
from nc_onnx.graph.values import constant_of

# Smaller constants stay in their subgraph, where shape inference can read them.
_HOISTED_BYTES = 1024
_NUMBER_TYPES = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def lift_constants(rewriter: Rewriter) -> None:
    # onnx-ir's pass skips graph outputs, and renames tensors that other nodes may share.
    for node in nodes_of(rewriter.model, "Constant"):
        rewriter.replace_with_constant(node.outputs[0], _tensor_of(rewriter, node))
        remove_node(node)


def _tensor_of(rewriter: Rewriter, node: ir.Node) -> ir.TensorProtocol:
    """A new tensor object: inlined calls, and the caller's proto, may share the attribute's."""
    for name, item in node.attributes.items():
        if name in _NUMBER_TYPES:
            return new_tensor(rewriter.model, np.array(item.value, _NUMBER_TYPES[name]))
        if name in ("value_string", "value_strings"):
            texts = [item.value] if name == "value_string" else item.value
            encoded = [text.encode() if isinstance(text, str) else text for text in texts]
            shape = [] if name == "value_string" else [len(encoded)]
            return ir.StringTensor(encoded, shape=ir.Shape(shape))
        if name == "value":
            tensor = item.value
            if tensor.dtype == ir.DataType.STRING:
                return ir.StringTensor(list(tensor.string_data()), shape=tensor.shape)
            if isinstance(tensor, ir.serde.TensorProtoTensor):
                return new_tensor(rewriter.model, tensor.numpy())
            return ir.Tensor(tensor.numpy(), dtype=tensor.dtype)
    raise ModelError(f"Constant node {node.name!r} has no value. Export the model again.")


def hoist_large_initializers(model: ir.Model) -> None:
    # onnx-ir's pass would take the small ones too.
    for graph in all_graphs(model)[1:]:
        for name, value in list(graph.initializers.items()):
            tensor = constant_of(value)
            if tensor is None or tensor.dtype == ir.DataType.STRING or value.is_graph_output():
                continue
            if tensor.nbytes >= _HOISTED_BYTES:
                del graph.initializers[name]
                model.graph.register_initializer(value)
