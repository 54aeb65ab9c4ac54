"""Round a tensor's rows with fewer nodes.

`Quantizer` divides each row by its scale and then rounds, which any runtime gets right. The form
here relies on onnxruntime: it turns the 0 / 0 of a row of zeros into some level, which that row's
scale of 0 then cancels.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from nc_onnx.plugin import (
    Context,
    GraphEditor,
    Match,
    RewriteRule,
    Stage,
    array_of,
    is_op,
    sole_consumer,
)

from ._writing import Writer


@dataclass(frozen=True, kw_only=True)
class RowRounding(Match):
    """QuantizeLinear(Div(tensor, Max(reduction * factor, ..., a floor)), 1), and its products."""

    quantizer: ir.Node
    division: ir.Node
    maximum: ir.Node
    #: Each reduction of the rows with its factor, the one for the highest value first.
    terms: list[tuple[ir.Value, float]]
    products: list[ir.Node]


class ShortenRowScales(RewriteRule[RowRounding]):
    """Leave out the floor, and move the first factor into the constant scales."""

    name = "shorten_row_scales"
    stage = Stage.FINISH

    def find(self, context: Context, nodes: Collection[ir.Node]) -> Iterator[RowRounding]:
        quantizers = (node for node in context.model.graph.all_nodes() if node in nodes)
        return filter(None, map(_row_rounding, quantizers))

    def replace(self, context: Context, editor: GraphEditor, match: RowRounding) -> None:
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
