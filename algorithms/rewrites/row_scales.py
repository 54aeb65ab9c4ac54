"""Round a tensor's rows with fewer nodes, or in one pass over the values.

`Quantizer` divides each row by its scale and then rounds, which any runtime gets right. The forms
here rely on onnxruntime: it turns the 0 / 0 of a row of zeros into some level, which that row's
scale of 0 then cancels.

A QuantizeLinear along the rows' axis would also take one pass, but it runs on a single thread.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from nc_onnx.plugin import (
    Context,
    GraphEditor,
    Match,
    RewriteRule,
    Stage,
    array_of,
    costs_of,
    has_standard_quantizer,
    is_language_model,
    is_op,
    product,
    sole_consumer,
)

from ._writing import Writer

_BLOCKS_OPSET = 21


@dataclass(frozen=True, kw_only=True)
class RowRounding(Match):
    """QuantizeLinear(Div(tensor, Max(reduction * factor, ..., a floor)), 1), and its products."""

    quantizer: ir.Node
    division: ir.Node
    maximum: ir.Node
    #: Each reduction of the rows with its factor, the one for the highest value first.
    terms: list[tuple[ir.Value, float]]
    products: list[ir.Node]
    #: Whether the QuantizeLinear is to divide as well, with a block for each row.
    in_one_pass: bool = False


class ShortenRowScales(RewriteRule[RowRounding]):
    """Leave out the floor, and either the division or the first factor."""

    name = "shorten_row_scales"
    stage = Stage.FINISH

    def find(self, context: Context, nodes: Collection[ir.Node]) -> Iterator[RowRounding]:
        quantizers = (node for node in context.model.graph.all_nodes() if node in nodes)
        found = list(filter(None, map(_row_rounding, quantizers)))
        allows_blocks = bool(found) and _allows_blocks(context)
        for match in found:
            yield replace(match, in_one_pass=allows_blocks and _one_pass_pays(context, match))

    def replace(self, context: Context, editor: GraphEditor, match: RowRounding) -> None:
        if match.in_one_pass:
            _round_in_blocks(editor, match)
        else:
            _divide_by_peak(editor, match)


def _row_rounding(quantizer: ir.Node) -> RowRounding | None:
    if quantizer.op_type != "QuantizeLinear" or len(quantizer.inputs) != 3:
        return None
    divided, step, _ = quantizer.inputs
    division = None if divided is None or sole_consumer(divided) is None else divided.producer()
    is_one = (array := array_of(step)) is not None and np.array_equal(array, 1)
    if division is None or not is_op(division, "Div") or not is_one:
        return None
    scales = division.inputs[1]
    maximum = None if scales is None else scales.producer()
    if scales is None or maximum is None or not is_op(maximum, "Max"):
        return None
    products = list(quantizer.successors())
    is_known = all(
        node.op_type == "MatMulIntegerToFloat"
        and node.inputs[2] is scales
        and all(array_of(node.inputs[index]) is not None for index in (1, 3))
        and not any(node.inputs[6:])
        for node in products
    )
    terms = []
    for node in maximum.predecessors():
        factor = array_of(node.inputs[-1]) if is_op(node, "Mul") else None
        if factor is not None and node.inputs[0] is not None:
            terms.append((node.inputs[0], float(factor)))
    has_other_readers = set(scales.consumers()) != {division, *products}
    if not is_known or has_other_readers or not 0 < len(terms) == len(maximum.inputs) - 1:
        return None
    return RowRounding(
        quantizer=quantizer, division=division, maximum=maximum, terms=terms, products=products
    )


def _allows_blocks(context: Context) -> bool:
    """Whether the model's quantizers can have blocks, and may gain by them.

    A decoder's steps have one row, whatever the samples have, so decoders keep the division.
    """
    model = context.model
    return (
        model.opset_imports[""] >= _BLOCKS_OPSET
        and has_standard_quantizer(model, context.target)
        and not is_language_model(model)
    )


def _one_pass_pays(context: Context, match: RowRounding) -> bool:
    """Whether the division takes longer than the two nodes that give each row its zero point."""
    if match.quantizer.graph is not context.model.graph:
        return False
    costs = costs_of(context.target)
    values = min(product(context.probe().sizes(match.division.inputs[0]) or ()))
    return values * costs["float_elementwise"] > 2 * costs["float_call"]


def _round_in_blocks(editor: GraphEditor, match: RowRounding) -> None:
    """Have the QuantizeLinear divide, with a block for each row."""
    quantizer = match.quantizer
    tensor, scales = match.division.inputs
    zero_point = array_of(quantizer.inputs[2])
    weight = array_of(match.products[0].inputs[1])
    assert zero_point is not None and weight is not None
    write = Writer(editor, "rows", before=quantizer)
    match.maximum.resize_inputs(len(match.terms))
    zero_points = write(
        "ConstantOfShape", write("Shape", scales), value=ir.tensor(zero_point[None])
    )
    for index, value in enumerate((tensor, scales, zero_points)):
        quantizer.replace_input_with(index, value)
    quantizer.domain = ""
    quantizer.attributes["axis"] = ir.AttrInt64("axis", -1)
    quantizer.attributes["block_size"] = ir.AttrInt64("block_size", weight.shape[-2])


def _divide_by_peak(editor: GraphEditor, match: RowRounding) -> None:
    """Move the first factor into the QuantizeLinear's scale, and into those of the weights."""
    write = Writer(editor, "rows", before=match.maximum)
    (highest, step), *others = match.terms
    peaks = [write("Mul", value, np.float32(factor / step)) for value, factor in others]
    peak = write("Max", highest, *peaks) if peaks else highest
    match.division.replace_input_with(1, peak)
    match.quantizer.replace_input_with(1, write.tensor(np.float32(step)))
    for node in match.products:
        node.replace_input_with(2, peak)
        scales = np.asarray(array_of(node.inputs[3])) * np.float32(step)
        node.replace_input_with(3, write.tensor(np.asarray(scales)))
