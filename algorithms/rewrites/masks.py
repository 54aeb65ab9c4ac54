"""Expand an attention mask once, where each layer would broadcast it over the queries again.

onnxruntime adds two tensors of equal rows faster than it broadcasts one row. The result is exact.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from nc_onnx.plugin import Context, GraphEditor, Match, RewriteRule, is_op, name_of, reads


@dataclass(frozen=True, kw_only=True)
class SharedMask(Match):
    """A mask of one row. The `kept` nodes add it to scores that have equally many rows."""

    mask: ir.Value


class ExpandMaskOnce(RewriteRule[SharedMask]):
    """Put one Expand before all the Adds of a mask."""

    name = "expand_mask_once"

    def find(self, context: Context, nodes: Collection[ir.Node]) -> Iterator[SharedMask]:
        graph = context.model.graph
        additions = defaultdict[tuple[ir.Value, object], list[ir.Node]](list)
        # The model inputs that each tensor depends on.
        behind = defaultdict[ir.Value | None, frozenset[ir.Value]](frozenset)
        behind.update((value, frozenset([value])) for value in graph.inputs)
        for node in graph:
            sources = frozenset[ir.Value]().union(*(behind[value] for value in reads(node)))
            behind.update(dict.fromkeys(node.outputs, sources))
            if node not in nodes or not _adds_before_softmax(node):
                continue
            for scores, mask in (node.inputs, node.inputs[::-1]):
                if mask is None or mask.is_initializer() or _row_count(mask) != 1:
                    continue
                if (rows := _row_count(scores)) not in (1, None):
                    # An export may give two inputs' different lengths one name, so scores count
                    # as equally long only if they also come from the same inputs.
                    length = (rows, behind[scores] - behind[mask])
                    additions[mask, length].append(node)
        for (mask, _), readers in additions.items():
            yield SharedMask(kept=readers, mask=mask)

    def check(self, context: Context, match: SharedMask) -> str | None:
        return "only one layer adds this mask" if len(match.kept) == 1 else None

    def replace(self, context: Context, editor: GraphEditor, match: SharedMask) -> None:
        first = match.kept[0]
        mask = name_of(match.mask)
        scores = next(value for value in first.inputs if value is not match.mask)
        editor.beside(first)
        shape = editor.add("Shape", [name_of(scores)], f"{mask}_scores_shape")
        rows = editor.add("Gather", [shape, editor.constant("row_axis", [-2])], f"{mask}_rows")
        any_width = editor.constant("any_width", [1])
        shape = editor.add("Concat", [rows, any_width], f"{mask}_shape", axis=0)
        expanded = editor.add("Expand", [mask, shape], f"{mask}_expanded")
        for node in match.kept:
            editor.rewire(node, node.inputs.index(match.mask), expanded)


def _adds_before_softmax(node: ir.Node) -> bool:
    return is_op(node, "Add") and any(is_op(reader, "Softmax") for reader in node.successors())


def _row_count(value: ir.Value | None) -> int | str | None:
    """The size or name of the second last axis, or None if that is unknown or the batch's."""
    if value is None or value.shape is None or len(value.shape) < 3:
        return None
    rows = value.shape[-2]
    return rows if isinstance(rows, int) else rows.value
