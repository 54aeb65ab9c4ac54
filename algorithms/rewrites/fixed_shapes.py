"""Compute ahead of time what depends only on constants and on axes of a fixed length.

onnxruntime folds a Shape only if all of its axes are fixed, so a free batch keeps it from this.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from nc_onnx.plugin import (
    Array,
    Context,
    GraphEditor,
    Match,
    RewriteRule,
    layers_of,
    upstream,
)

from .shape_regions import ShapeRegion, Sizes, evaluate, fixed_regions, time_of


@dataclass(frozen=True, kw_only=True)
class FixedRegion(Match):
    """A region whose sizes never change."""

    sizes: Sizes
    #: The region's results by name, if the file is smaller with them in the region's place.
    stored: dict[str, Array]
    #: The time that this saves in each run, and the bytes in a file of 8-bit weights.
    time_saved: float
    bytes_saved: int


class FoldFixedShapes(RewriteRule[FixedRegion]):
    """Store a region's results if that shrinks the file, and else make its sizes constants.

    A runtime then folds the region as it loads the model, and the file does not grow.
    """

    name = "fold_fixed_shapes"

    def find(self, context: Context, nodes: Collection[ir.Node]) -> Iterator[FixedRegion]:
        regions, lengths = fixed_regions(context.model, nodes)
        for region in regions:
            reads_axes = any(v.name in lengths for v in upstream(region.sizes, lengths)[1])
            may_shrink = _may_shrink(region) and _leaves_a_layer(context, region)
            if not reads_axes and not may_shrink:
                continue
            if (sizes := evaluate(context, region.sizes, lengths)) is None:
                continue
            stored = _smaller_results(context, region, sizes) if may_shrink else {}
            yield FixedRegion(
                kept=region.kept,
                sizes=sizes,
                stored=stored,
                time_saved=time_of(context, region, sizes) if reads_axes else 0,
                bytes_saved=_own_weights(region) - _bytes_of(stored) if stored else 0,
            )

    def check(self, context: Context, match: FixedRegion) -> str | None:
        return None if match.time_saved or match.bytes_saved else "it would save nothing"

    def replace(self, context: Context, editor: GraphEditor, match: FixedRegion) -> None:
        for name, array in match.stored.items():
            editor.substitute(editor.value(name), editor.constant(f"{name}_folded", array))
        if match.stored:
            return
        own = set(match.kept)
        for name, array in match.sizes.items():
            constant = editor.constant(f"{name}_folded", array)
            for node, index in editor.value(name).uses():
                if node in own:
                    editor.rewire(node, index, constant)


def _smaller_results(context: Context, region: ShapeRegion, sizes: Sizes) -> dict[str, Array]:
    """The region's results by name, or none unless they are smaller than its constants."""
    results = evaluate(context, region.results, sizes)
    return results if results and _bytes_of(results) < _own_weights(region) else {}


def _bytes_of(tensors: dict[str, Array]) -> int:
    return sum(array.nbytes for array in tensors.values())


def _own_weights(region: ShapeRegion) -> int:
    """The values of the constants that only this region reads. Each takes a byte, or more."""
    own = set(region.kept)
    read = {value for node in own for value in node.inputs if value and value.is_initializer()}
    private = (v for v in read if own.issuperset(v.consumers()) and not v.is_graph_output())
    return sum(value.const_value.size for value in private if value.const_value is not None)


def _may_shrink(region: ShapeRegion) -> bool:
    """Whether the results may be smaller than what they come from, judged without running it."""
    least = 0
    for value in region.results:
        lengths = [size for size in value.shape or () if isinstance(size, int)]
        least += math.prod(lengths) * (value.dtype.bitwidth // 8 if value.dtype else 1)
    return least < _own_weights(region)


def _leaves_a_layer(context: Context, region: ShapeRegion) -> bool:
    """Whether there is still something to quantize once the region is gone."""
    own = set(region.kept)
    return any(layers_of(node) for node in context.model.graph.all_nodes() if node not in own)
