"""Whether a model predicts tokens, and how large its vocabulary is, by the graph's structure.

A model predicts tokens if it looks an input up in an embedding table, and ends in a head: a
matrix product that gives one score for each row of that table.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from nc_onnx.graph.values import array_of, dims_of, is_op, subgraphs_of
from nc_onnx.interface.signature import InputRole, role_by_name

# Subword vocabularies have tens of thousands of entries, and alphabets a few hundred at most. The
# recipes for language models were measured on subword models alone.
_SMALLEST_SUBWORD_VOCABULARY = 1000
# Either the table or the head may be padded to a round size, or hold a few special tokens more.
_PADDING_SHARE = 0.05

_REARRANGES = (
    *("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand"),
    *("Slice", "Gather", "GatherND"),
)
_KEEPS_IDS = (*_REARRANGES, "Clip", "Min", "Max", "Where", "Concat")
# Tanh caps logits softly. The last three choose a token inside the graph.
_KEEPS_SCORES = (
    *_REARRANGES,
    *("Softmax", "LogSoftmax", "Tanh", "Clip", "QuantizeLinear", "DequantizeLinear"),
    *("ArgMax", "TopK", "Multinomial"),
)
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_LOOKUPS = ("Gather", "GatherBlockQuantized")


def vocabulary_size(output: ir.Value) -> int | None:
    """Return the number of tokens that an output scores, or None if it scores no tokens.

    Causal and masked language models both score tokens, and so do the decoders of translation and
    speech models. Only running the model tells them apart.

    Args:
        output: An output of a graph, such as `model.graph.outputs[0]`.
    """
    graph = output.graph
    if not isinstance(graph, ir.Graph):
        return None
    tables = {rows for value in graph.inputs for rows in _token_tables(value)}
    for width in _head_widths(output):
        if any(abs(width - rows) <= _PADDING_SHARE * width for rows in tables):
            return width
    return None


def is_language_model(model: ir.Model) -> bool:
    """Return whether the model predicts tokens from a vocabulary of words or subwords.

    Args:
        model: Any model. The decoder may lie in a subgraph, as under a Loop or a beam search.
    """
    sizes = (vocabulary_size(output) for graph in model.graphs() for output in graph.outputs)
    return any(size is not None and size >= _SMALLEST_SUBWORD_VOCABULARY for size in sizes)


def _token_tables(graph_input: ir.Value) -> Iterator[int]:
    """Yield the number of rows of each embedding table that the input is looked up in."""
    if role_by_name(graph_input.name or "") in (InputRole.POSITIONS, InputRole.TOKEN_TYPES):
        return
    if graph_input.dtype is not None and not graph_input.dtype.is_integer():
        return
    reached = [graph_input]
    for value in reached:
        for node, index in value.uses():
            if node.op_type in _LOOKUPS and index == 1:
                if shape := _matrix_shape(node.inputs[0]):
                    yield shape[0]
            elif node.op_type == "EmbedLayerNormalization" and index == 0:
                if shape := _matrix_shape(node.inputs[2]):
                    yield shape[0]
            elif is_op(node, *_KEEPS_IDS) and node.outputs[0] not in reached:
                reached.append(node.outputs[0])


def _head_widths(output: ir.Value) -> Iterator[int]:
    """Yield the width of each matrix product whose scores reach the output with their meaning."""
    reached = [output]
    for value in reached:
        node = value.producer()
        if node is None:
            continue
        if width := _product_width(node):
            yield width
        reached.extend(
            source
            for source in _score_sources(value, node)
            if source is not None and source not in reached
        )


def _score_sources(value: ir.Value, node: ir.Node) -> list[ir.Value | None]:
    """Return the inputs of `node` that `value` only moves, shifts, scales or normalises."""
    if is_op(node, "If"):
        return [body.outputs[node.outputs.index(value)] for body in subgraphs_of(node)]
    if is_op(node, "Concat", "Where"):
        return list(node.inputs)
    # The sum of two computed tensors is a residual connection, and no bias.
    if is_op(node, *_ARITHMETIC) and any(array_of(operand) is not None for operand in node.inputs):
        return list(node.inputs)
    return [node.inputs[0]] if is_op(node, *_KEEPS_SCORES) else []


def _product_width(node: ir.Node) -> int | None:
    """Return the number of output channels, if the node multiplies by a constant matrix."""
    if node.op_type == "MatMulNBits":
        return node.attributes["N"].as_int()
    if node.op_type not in ("MatMul", "FusedMatMul", "Gemm", "MatMulIntegerToFloat"):
        return None
    shape = _matrix_shape(node.inputs[1])
    return shape[0 if node.attributes.get_int("transB", 0) else 1] if shape else None


def _matrix_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    """Return the shape of a constant matrix as it is read, after any cast or transposition."""
    if value is None:
        return None
    if (tensor := ir.convenience.get_const_tensor(value)) is not None:
        return dims_of(tensor) if len(dims_of(tensor)) == 2 else None
    node = value.producer()
    if node is None or not is_op(node, "Identity", "Cast", "DequantizeLinear", "Transpose", "Mul"):
        return None
    shape = _matrix_shape(node.inputs[0])
    is_swapped = is_op(node, "Transpose") and node.attributes.get_ints("perm", [1, 0])[0] == 1
    return shape[::-1] if shape and is_swapped else shape
