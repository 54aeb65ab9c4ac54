"""Give each integer kernel an int8 weight of its own, for sessions whose products are exact.

To avoid saturation, onnxruntime turns each kernel's int8 weight and zero point into uint8 ones.
It names the new tensor after the old, and so fails to load a weight that two kernels read. It
also overlooks a weight that a body takes from the outer graph, whose products then saturate.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from nc_onnx.graph.edits import Rewriter
from nc_onnx.graph.loading import copy_model
from nc_onnx.graph.traversal import all_nodes
from nc_onnx.graph.values import constant_of, graph_of, is_op, name_of, stored_constant
from nc_onnx.ops.integer_ops import integer_op

# onnxruntime folds these, or fuses them into the kernel, before it converts the weight.
_STEPS_TO_KERNEL = ("DequantizeLinear", "Transpose", "Reshape", "Identity")


def with_unshared_weights(model: ir.Model) -> ir.Model:
    """Return the model, or a copy in which no kernel shares an int8 constant.

    The copied constants are views of the same memory.
    """
    if not any(_is_shared(reader, index) for reader, index in _int8_reads(model)):
        return model
    model = copy_model(model)
    rewriter = Rewriter(model)
    for reader, index in _int8_reads(model):
        if _is_shared(reader, index):
            _copy_input(rewriter, reader, index)
    return model


def _int8_reads(model: ir.Model) -> Iterator[tuple[ir.Node, int]]:
    """Yield each input on the way from an int8 constant to a kernel, starting at the kernel."""
    for node in all_nodes(model):
        if integer_op(node).computes or is_op(node, "Conv", "Gemm", "MatMul"):
            yield from _reads_behind(node)


def _reads_behind(reader: ir.Node) -> Iterator[tuple[ir.Node, int]]:
    for index in range(len(reader.inputs)):
        tensor = constant_of(stored_constant(reader.inputs[index], _STEPS_TO_KERNEL))
        if tensor is not None and tensor.dtype == ir.DataType.INT8:
            yield reader, index
            # The caller may just have replaced this input with a copy.
            value = reader.inputs[index]
            if value is not None and (step := value.producer()) is not None:
                yield from _reads_behind(step)


def _is_shared(reader: ir.Node, index: int) -> bool:
    value = reader.inputs[index]
    return value is not None and (len(value.uses()) > 1 or value.graph is not reader.graph)


def _copy_input(rewriter: Rewriter, reader: ir.Node, index: int) -> None:
    """Copy the constant, or the one node, that gives `reader` this input."""
    value = reader.inputs[index]
    assert value is not None
    if (tensor := constant_of(value)) is not None:
        copy = rewriter.constant(graph_of(reader), name_of(value), ir.Tensor(tensor.numpy()))
    else:
        step = value.producer()
        assert step is not None
        attributes = {name: item.value for name, item in step.attributes.items()}
        copy = rewriter.before(reader, step.op_type, step.inputs, **attributes)
        copied_step = copy.producer()
        assert copied_step is not None
        copied_step.domain = step.domain
    reader.replace_input_with(index, copy)
