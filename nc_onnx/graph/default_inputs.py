"""Tell an input with a default value from a weight that an exporter listed as an input.

ONNX writes both in the same way, as an initializer that is also a graph input. The first must
stay an input, since programs feed it. The second must become a constant, since nothing can be
quantized or fused while a feed could replace it.
"""

from __future__ import annotations

import onnx_ir as ir

from nc_onnx.graph.edits import Rewriter, bypass, redirect
from nc_onnx.graph.traversal import all_graphs, nodes_of
from nc_onnx.graph.values import dims_of, is_op, name_of

# Before this IR version every initializer had to be an input too, and none could be fed.
_FIRST_IR_WITH_DEFAULTS = 4
_PASS_WEIGHTS_ON = (
    "Identity",
    "Cast",
    "Transpose",
    "Reshape",
    "Unsqueeze",
    "Squeeze",
    "Slice",
    "Concat",
)
_WEIGHT_INPUTS = {
    **dict.fromkeys(("MatMul", "Gemm", "Einsum"), (0, 1)),
    **dict.fromkeys(("Conv", "ConvTranspose"), (1,)),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), (1, 2)),
    **dict.fromkeys(("Gather", "QuantizeLinear"), (0,)),
}


def default_inputs(model: ir.Model) -> list[ir.Value]:
    """Return the inputs that have a default value, and that a program may feed.

    In an export that lists all its weights as inputs, as torch's `keep_initializers_as_inputs`
    does, only those with a free axis count: an exporter declares a weight's exact shape.
    """
    listed = [value for value in model.graph.inputs if value.is_initializer()]
    if not listed or model.ir_version < _FIRST_IR_WITH_DEFAULTS:
        return []
    if _lists_its_weights(model):
        return [value for value in listed if value.shape is not None and value.shape.is_dynamic()]
    return listed


def feedable_weights(model: ir.Model) -> set[str]:
    """Return the names of the weights that can be fed to this model, and not to its result."""
    if model.ir_version < _FIRST_IR_WITH_DEFAULTS:
        return set()
    listed = {value for value in model.graph.inputs if value.is_initializer()}
    return set(map(name_of, listed.difference(default_inputs(model))))


def _lists_its_weights(model: ir.Model) -> bool:
    """Whether most of the model's float matrices and kernels are inputs, in number and in size.

    It need not be all of them, since an optimiser may have added others. The size rules out a
    model that lists only adapters or a first state, whose own weights may be Constant nodes.
    """
    values = [value for graph in all_graphs(model) for value in graph.initializers.values()]
    listed = [v.const_value for v in values if v.is_graph_input() and _is_read_as_weight(v)]
    unlisted = [value.const_value for value in values if not value.is_graph_input()]
    constants = [node.attributes.get_tensor("value") for node in nodes_of(model, "Constant")]
    listed_sizes = [tensor.size for tensor in listed if tensor and _is_float_matrix(tensor)]
    unlisted_count = sum(_is_float_matrix(tensor) for tensor in unlisted if tensor)
    other_size = sum(tensor.size for tensor in (*unlisted, *constants) if tensor)
    return len(listed_sizes) > unlisted_count and sum(listed_sizes) > other_size


def _is_read_as_weight(value: ir.Value) -> bool:
    """Whether a layer multiplies by the value or looks rows up in it. A first state is not."""
    for node, index in value.uses():
        if is_op(node, *_PASS_WEIGHTS_ON):
            if index == 0 and _is_read_as_weight(node.outputs[0]):
                return True
        elif node.domain or index in _WEIGHT_INPUTS.get(node.op_type, ()):
            return True
    return False


def _is_float_matrix(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype.is_floating_point() and len(dims_of(tensor)) > 1


def unlist_weights(model: ir.Model) -> None:
    """Remove from the inputs each initializer that is not one of the `default_inputs`."""
    defaults = set(default_inputs(model))
    inputs = model.graph.inputs
    kept = [value for value in inputs if not value.is_initializer() or value in defaults]
    inputs.clear()
    inputs.extend(kept)


def shield_defaults(rewriter: Rewriter) -> None:
    """Have each input with a default be read through an Identity.

    Its readers then see a computed value, so that no later step takes the default for a constant
    to fold or to quantize. `unshield_defaults` undoes this.
    """
    graph = rewriter.model.graph
    for value in graph.inputs:
        readers = value.uses()
        if value.is_initializer() and readers:
            identity = rewriter.node("Identity", [value], name_of(value))
            graph.insert_before(graph[0], identity)
            redirect(readers, identity.outputs[0])


def unshield_defaults(model: ir.Model) -> None:
    """Remove the Identity nodes that `shield_defaults` added."""
    for value in model.graph.inputs:
        if value.is_initializer():
            for reader in value.consumers():
                if is_op(reader, "Identity"):
                    bypass(reader)
