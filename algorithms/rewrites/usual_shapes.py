"""Give the shapes that the samples show a path on which a shape region takes no time.

The region goes behind an If. One branch is the region itself, for any sizes. The other is a copy
whose sizes are constants, which onnxruntime folds as it loads. So no result is stored in the file.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from nc_onnx import ModelError
from nc_onnx.plugin import (
    Array,
    Context,
    GraphEditor,
    Match,
    RewriteRule,
    Session,
    Stage,
    constants,
    costs_of,
    extract,
    name_of,
)

from .shape_regions import ShapeRegion, Sizes, evaluate, free_regions, time_of

_BATCHES = 32
# The kernels that test the sizes and enter a branch, beyond one for each tensor of sizes.
_CALLS = 10


@dataclass(frozen=True, kw_only=True)
class UsualRegion(Match):
    """A region, with the sizes that the samples often give it."""

    region: ShapeRegion
    usual: list[Sizes]
    #: The type of each of the region's results.
    types: list[ir.DataType]
    #: The time saved in a run, on average over the samples and less that of the Ifs.
    time_saved: float


class FoldUsualShapes(RewriteRule[UsualRegion]):
    """Put a region behind one If for each of its usual sizes.

    It runs on the quantized graph, so that both branches read one copy of the integers, and so
    that calibration need not enter a branch.
    """

    name = "fold_usual_shapes"
    stage = Stage.FINISH

    def find(self, context: Context, nodes: Collection[ir.Node]) -> Iterator[UsualRegion]:
        regions = free_regions(context.model, nodes)
        groups = _usual_feeds(context) if regions else []
        read = list(dict.fromkeys(value for region in regions for value in region.sizes))
        feeds = [feed for _, pair in groups for feed in pair]
        if not feeds or not (seen := _observed(context, read, feeds)):
            return
        # Later regions go first, since their copies take in the nodes of earlier ones.
        for region in reversed(regions):
            shares = defaultdict[bytes, float](float)
            by_key: dict[bytes, Sizes] = {}
            for (share, _), one, other in zip(groups, seen[::2], seen[1::2], strict=True):
                # Some shapes, such as that of a predicted duration, follow the inputs' values.
                if (key := _key(region, one).tobytes()) == _key(region, other).tobytes():
                    shares[key] += share
                    by_key[key] = {name: one[name] for name in map(name_of, region.sizes)}
            yield _priced(context, region, [(shares[key], by_key[key]) for key in by_key])

    def check(self, context: Context, match: UsualRegion) -> str | None:
        return None if match.usual else "an If would take longer than it saves"

    def replace(self, context: Context, editor: GraphEditor, match: UsualRegion) -> None:
        _Branches(editor, match).write()


def _usual_feeds(context: Context) -> list[tuple[float, tuple[dict[str, Array], ...]]]:
    """For each of the commonest shapes of the inputs, its share of the samples and two of those."""
    if context.samples is None:
        return []
    samples = context.few_samples("precompute", _BATCHES)
    by_shapes = defaultdict[object, list[int]](list)
    for index, feed in enumerate(samples):
        by_shapes[tuple((name, getattr(x, "shape", None)) for name, x in feed.items())].append(
            index
        )
    repeated = [group for group in by_shapes.values() if len(group) >= min(2, len(samples))]
    commonest = sorted(repeated, key=len, reverse=True)[: constants.MOST_FOLDED_SHAPES]
    return [(len(x) / len(samples), (samples[x[0]], samples[x[-1]])) for x in commonest]


def _observed(
    context: Context, values: list[ir.Value], feeds: list[dict[str, Array]]
) -> list[Sizes]:
    """What `values` hold for each feed. If the model fails on one, calibration will say why."""
    try:
        session = Session(extract(context.model, values, feeds[0]), context.runtime)
        return [dict(zip(map(name_of, values), session.run(x), strict=True)) for x in feeds]
    except ModelError:
        return []


def _key(region: ShapeRegion, sizes: Sizes) -> Array:
    """All of a region's sizes in one vector."""
    return np.concatenate([sizes[name_of(value)].ravel() for value in region.sizes], dtype=np.int64)


def _priced(context: Context, region: ShapeRegion, seen: list[tuple[float, Sizes]]) -> UsualRegion:
    """Keep those of the `seen` sizes, each with its share of the samples, that repay their If."""
    costs = costs_of(context.target)
    testing = costs["float_call"] * (_CALLS + len(region.sizes))
    usual = []
    types = []
    time_saved = 0.0
    room = constants.MOST_FOLDED_BYTES
    for share, sizes in seen:
        time = time_of(context, region, sizes)
        if share * time <= testing:
            continue
        results = (evaluate(context, region.results, sizes) or {}).values()
        if not results:
            continue
        # An If copies its results out of the branch.
        copying = costs["float_elementwise"] * sum(result.size for result in results)
        gain = share * (time - copying) - testing
        held = sum(result.nbytes for result in results)
        # The table is rough, so the saving has to be clear.
        if gain > share * copying + testing and held <= room:
            usual.append(sizes)
            types = [ir.DataType.from_numpy(result.dtype) for result in results]
            time_saved += gain
            room -= held
    return UsualRegion(
        kept=region.kept, region=region, usual=usual, types=types, time_saved=time_saved
    )


class _Branches:
    """Moves one region into Ifs. `GraphEditor` cannot queue branches, so the edits are direct."""

    def __init__(self, editor: GraphEditor, match: UsualRegion) -> None:
        self._editor = editor
        self._match = match
        self._region = match.region
        self._graph = editor.model.graph

    def write(self) -> None:
        """Replace the region by nested Ifs, whose last branch is the region itself."""
        region = self._region
        key = self._key_in_graph()
        # The copies are made while the region's nodes still read each other.
        cases = [(self._equals(key, sizes), self._copy(sizes)) for sizes in self._match.usual]
        outputs = [self._take_readers(result) for result in region.results]
        self._graph.remove(region.kept)
        nodes = list(region.kept)
        results = region.results
        for index, (condition, copy) in reversed(list(enumerate(cases))):
            branches = {"then_branch": copy, "else_branch": self._branch(nodes, results)}
            results = [self._value() for _ in outputs] if index else outputs
            name = self._editor.unique("usual_shapes")
            nodes = [ir.node("If", [condition], branches, outputs=results, name=name)]
        self._graph.extend(nodes)
        self._graph.sort()

    def _value(self) -> ir.Value:
        return ir.Value(name=self._editor.unique("usual"))

    def _constant(self, array: Array) -> ir.Value:
        return self._editor.value(self._editor.constant("usual", array))

    def _add(self, op_type: str, *inputs: ir.Value, **attributes: int) -> ir.Value:
        """Add a node to the main graph, and return its output."""
        name = self._editor.unique("usual")
        node = ir.node(op_type, inputs, attributes, outputs=[self._value()], name=name)
        self._graph.append(node)
        return node.outputs[0]

    def _key_in_graph(self) -> ir.Value:
        """The nodes that compute what `_key` does."""
        flat = self._constant(np.array([-1], np.int64))
        parts = []
        for value in self._region.sizes:
            is_wide = value.dtype == ir.DataType.INT64
            wide = value if is_wide else self._add("Cast", value, to=int(ir.DataType.INT64))
            parts.append(self._add("Reshape", wide, flat))
        return self._add("Concat", *parts, axis=0)

    def _equals(self, key: ir.Value, sizes: Sizes) -> ir.Value:
        same = self._add("Equal", key, self._constant(_key(self._region, sizes)))
        counts = self._add("Cast", same, to=int(ir.DataType.INT32))
        return self._add("Cast", self._add("ReduceMin", counts), to=int(ir.DataType.BOOL))

    def _copy(self, sizes: Sizes) -> ir.Graph:
        """A branch that computes the region's results from constant `sizes`."""
        region = self._region
        copies = {value: self._constant(sizes[name_of(value)]) for value in region.sizes}
        nodes = []
        for node in region.lineage:
            inputs = [value and copies.get(value, value) for value in node.inputs]
            outputs = [self._value() if value.name else ir.Value(name="") for value in node.outputs]
            copies.update(zip(node.outputs, outputs, strict=True))
            attributes = list(node.attributes.values())
            name = self._editor.unique("usual")
            nodes.append(
                ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs, name=name)
            )
        return self._branch(nodes, [copies[result] for result in region.results])

    def _take_readers(self, result: ir.Value) -> ir.Value:
        """Return a new tensor with the name of `result`, which nodes outside the region read."""
        own = set(self._region.kept)
        inside = [use for use in result.uses() if use.node in own]
        output = ir.Value(name=result.name, type=result.type, shape=result.shape)
        result.replace_all_uses_with(output, replace_graph_outputs=True)
        result.name = self._editor.unique(f"{result.name}_computed")
        for node, index in inside:
            node.replace_input_with(index, result)
        return output

    def _branch(self, nodes: list[ir.Node], outputs: list[ir.Value]) -> ir.Graph:
        """A graph of `nodes`. Its outputs state the ranks, which onnxruntime's fusions need."""
        declared = zip(outputs, self._region.results, self._match.types, strict=True)
        for output, result, dtype in declared:
            output.type = ir.TensorType(dtype)
            if result.shape is not None:
                output.shape = ir.Shape(x if isinstance(x, int) else None for x in result.shape)
        return ir.Graph([], outputs, nodes=nodes, name=self._editor.unique("usual"))
