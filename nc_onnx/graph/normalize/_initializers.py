"""Turn every constant into an initializer, and keep the big ones in the main graph."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from nc_onnx.errors import ModelError
from nc_onnx.graph.edits import remove_node
from nc_onnx.graph.normalize._rewriter import Rewriter
from nc_onnx.graph.traversal import all_graphs, all_nodes
from nc_onnx.graph.values import constant_of, is_op

# Smaller constants stay in their subgraph, where shape inference can read them.
_HOISTED_BYTES = 1024
_NUMBER_TYPES = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def drop_initializer_inputs(model: ir.Model) -> None:
    """An initializer that is also an input could be overridden, so runtimes do not fuse it."""
    # From IR version 4, a subgraph input is always fed by the node that owns the subgraph.
    for graph in all_graphs(model) if model.ir_version < 4 else [model.graph]:
        fed = [value for value in graph.inputs if not value.is_initializer()]
        graph.inputs.clear()
        graph.inputs.extend(fed)


def lift_constants(model: ir.Model) -> None:
    nodes = [node for node in all_nodes(model) if is_op(node, "Constant")]
    if not nodes:
        return
    rewriter = Rewriter(model)
    for node in nodes:
        rewriter.replace_with_constant(node.outputs[0], _tensor_of(rewriter, node))
        remove_node(node)


def _tensor_of(rewriter: Rewriter, node: ir.Node) -> ir.TensorProtocol:
    """A new tensor object: inlined calls, and the caller's proto, may share the attribute's."""
    for name, item in node.attributes.items():
        if name in _NUMBER_TYPES:
            return rewriter.tensor(np.array(item.value, _NUMBER_TYPES[name]))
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
                return rewriter.tensor(tensor.numpy())
            return ir.Tensor(tensor.numpy(), dtype=tensor.dtype)
    raise ModelError(f"Constant node {node.name!r} has no value. Export the model again.")


def hoist_large_initializers(model: ir.Model) -> None:
    for graph in all_graphs(model)[1:]:
        for name, value in list(graph.initializers.items()):
            tensor = constant_of(value)
            if tensor is None or tensor.dtype == ir.DataType.STRING or value.is_graph_output():
                continue
            if tensor.nbytes >= _HOISTED_BYTES:
                del graph.initializers[name]
                model.graph.register_initializer(value)
