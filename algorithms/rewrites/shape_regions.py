"""Find the parts of a graph that compute tensors from constants and shapes alone.

A resized table of positions, sinusoidal encodings and the masks of shifted windows are such
regions. A region's *sizes* are the few integers that it reads, such as a height and a width.
Equal sizes give equal results, whatever the model's inputs hold.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from scipy.cluster.hierarchy import DisjointSet

from nc_onnx import ModelError
from nc_onnx.plugin import (
    Array,
    Context,
    Match,
    Session,
    Work,
    array_of,
    extract,
    is_op,
    is_random,
    name_of,
    subgraphs_of,
    upstream,
)

#: A region's sizes, by tensor name.
Sizes = Mapping[str, Array]

# A tensor of sizes has at most this many values: one for each axis, or two in a Pad's.
_MOST_SIZES = 16
_SIZE_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
_DETERMINISTIC_DOMAINS = ("", "com.microsoft")


@dataclass(frozen=True, kw_only=True)
class ShapeRegion(Match):
    """Connected nodes, in `kept`, that depend on nothing but constants and `sizes`."""

    #: Their outputs that the rest of the graph uses.
    results: list[ir.Value]
    #: The tensors of sizes that they read, directly or through other regions.
    sizes: list[ir.Value]
    #: The nodes that compute `results` from `sizes`: the region's own, and those of other regions.
    lineage: list[ir.Node]


def free_regions(model: ir.Model, nodes: Collection[ir.Node]) -> list[ShapeRegion]:
    """The regions that depend on shapes, each after those that it reads from.

    Nodes that read constants alone are no part of them, since a runtime folds those as it loads.

    Args:
        model: The model. Only its main graph is searched.
        nodes: The nodes that a region may hold.
    """
    constant: set[ir.Node | None] = set()
    sizes: set[ir.Node | None] = set()
    members: dict[ir.Node | None, None] = {}
    for node in filter(_is_pure, model.graph):
        sources = _sources(node) - constant
        if not sources:
            constant.add(node)
        elif _gives_sizes(node) and (sources <= sizes or _reads_shape(node, members)):
            sizes.add(node)
        elif node in nodes and all(source in sizes or source in members for source in sources):
            members[node] = None
    return _regions(model, members, sizes, constant)


def fixed_regions(
    model: ir.Model, nodes: Collection[ir.Node]
) -> tuple[list[ShapeRegion], dict[str, Array]]:
    """The regions whose sizes never change, since they come from axes that the graph fixes.

    Args:
        model: The model, with its shapes inferred. Only its main graph is searched.
        nodes: The nodes that a region may hold.

    Returns:
        The regions, and the lengths of the fixed axes, by the name of the tensor that holds them.
    """
    lengths: dict[str, Array] = {}
    sizes: set[ir.Node | None] = set()
    members: dict[ir.Node | None, None] = {}
    for node in filter(_is_pure, model.graph):
        sources = _sources(node)
        is_inside = any(source in members for source in sources)
        if not is_inside and (fixed := _fixed_lengths(node)) is not None:
            lengths[name_of(node.outputs[0])] = fixed
            sizes.add(node)
        elif _gives_sizes(node) and sources <= sizes:
            sizes.add(node)
        elif node in nodes and all(source in sizes or source in members for source in sources):
            members[node] = None
    return _regions(model, members, sizes, constant=sizes), lengths


def evaluate(context: Context, values: list[ir.Value], sizes: Sizes) -> dict[str, Array] | None:
    """Compute tensors that follow from `sizes`, and return them by name.

    The result is None if one is no numeric tensor, or if the runtime cannot compute them here, as
    for an operator that it has only on a GPU.
    """
    found = dict(sizes)
    if wanted := [value for value in values if name_of(value) not in sizes]:
        try:
            session = Session(_piece(context, wanted, sizes), context.runtime, optimization="none")
            found.update(zip(map(name_of, wanted), session.run({}), strict=True))
        except ModelError:
            return None
    results = {name: found[name] for name in map(name_of, values)}
    are_numbers = all(
        isinstance(x, np.ndarray) and x.dtype.kind in "biuf" for x in results.values()
    )
    return results if are_numbers else None


def time_of(context: Context, region: ShapeRegion, sizes: Sizes) -> float:
    """The time that a region takes in each run with these sizes, by the target's table."""
    piece = _piece(context, region.results, sizes)
    times = Work(piece, context.target, {}, context.runtime).in_float
    own = set(map(name_of, region.kept))
    return sum(time for node, time in times.items() if name_of(node) in own)


def _piece(context: Context, values: list[ir.Value], sizes: Sizes) -> ir.Model:
    """A model without inputs that computes `values`. The sizes are constants in it."""
    piece = extract(context.model, values, sizes)
    while piece.graph.inputs:
        value = piece.graph.inputs.pop()
        value.const_value = ir.Tensor(sizes[name_of(value)], name=value.name)
        value.shape = ir.Shape(value.const_value.shape.numpy())
        piece.graph.register_initializer(value)
    return piece


def _is_pure(node: ir.Node) -> bool:
    """Whether the node computes tensors, and equal ones from equal inputs."""
    is_plain = node.domain in _DETERMINISTIC_DOMAINS and not subgraphs_of(node)
    gives_tensors = all(isinstance(value.type, ir.TensorType | None) for value in node.outputs)
    return is_plain and gives_tensors and not is_random(node) and "Dropout" not in node.op_type


def _sources(node: ir.Node) -> set[ir.Node | None]:
    """The nodes that write this one's inputs, with None for an input of the model."""
    values = (value for value in node.inputs if value is not None)
    return {v.producer() for v in values if v.is_graph_input() or not v.is_initializer()}


def _reads_shape(node: ir.Node, members: Collection[ir.Node | None]) -> bool:
    """Whether the node gives the shape of an activation, and not that of a region's own tensor."""
    return is_op(node, "Shape", "Size") and not any(source in members for source in _sources(node))


def _is_tiny(value: ir.Value) -> bool:
    shape = value.shape
    return shape is not None and shape.is_static() and math.prod(shape.numpy()) <= _MOST_SIZES


def _gives_sizes(node: ir.Node) -> bool:
    return all(value.dtype in _SIZE_TYPES and _is_tiny(value) for value in node.outputs)


def _axes_read_by(node: ir.Node | None) -> Array | None:
    """The lengths that a Shape gives, with -1 for a free axis. None for any other node."""
    source = node.inputs[0] if node is not None and is_op(node, "Shape") else None
    if node is None or source is None or source.shape is None:
        return None
    lengths = [size if isinstance(size, int) else -1 for size in source.shape]
    span = slice(node.attributes.get_int("start", 0), node.attributes.get_int("end"))
    return np.array(lengths[span], np.int64)


def _fixed_lengths(node: ir.Node) -> Array | None:
    """The node's result, if it is a shape or a part of one, in which no axis is free."""
    lengths = _axes_read_by(node)
    if is_op(node, "Gather", "Slice") and (shape := node.inputs[0]) is not None:
        whole = _axes_read_by(shape.producer())
        places = [array_of(value) for value in node.inputs[1:]]
        known = [place for place in places if place is not None]
        # A Slice's fourth operand would be its step.
        if whole is None or len(known) < len(places) or len(known) > 3:
            return None
        if is_op(node, "Slice"):
            lengths = whole[known[0].item() : known[1].item()]
        elif np.isin(known[0], np.arange(-len(whole), len(whole))).all():
            lengths = np.asarray(whole[known[0]])
    return lengths if lengths is not None and (lengths >= 0).all() else None


def _regions(
    model: ir.Model,
    members: Collection[ir.Node | None],
    sizes: Collection[ir.Node | None],
    constant: Collection[ir.Node | None],
) -> list[ShapeRegion]:
    """Group `members` into regions, and leave out those that only compute a few numbers."""
    # A member may read the shape of an activation that an earlier member went into. The two cannot
    # be one region, which would wait for itself. So a region has members of one depth, which
    # counts how often the paths to a node have left the members.
    depths: dict[ir.Node | None, int] = defaultdict(int)
    joined = DisjointSet(members)
    for node in model.graph:
        inner = [child for body in subgraphs_of(node) for child in body.all_nodes()]
        sources = set[ir.Node | None]().union(*map(_sources, (node, *inner)))
        leaving = (depths[x] + (x in members and node not in members) for x in sources)
        depths[node] = 0 if node in constant else max(leaving, default=0)
        for source in sources if node in members else ():
            if source in members and depths[source] == depths[node]:
                joined.merge(node, source)

    groups = defaultdict[ir.Node, list[ir.Node]](list)
    for node in sorted((node for node in members if node is not None), key=depths.__getitem__):
        groups[joined[node]].append(node)
    given = {name_of(v) for node in (*sizes, *constant) if node is not None for v in node.outputs}
    regions = []
    for group in groups.values():
        own = set(group)
        outputs = [value for node in group for value in node.outputs if value.name]
        results = [v for v in outputs if v.is_graph_output() or not own.issuperset(v.consumers())]
        if results and not all(map(_is_tiny, outputs)):
            lineage, read = upstream(results, given)
            read = [value for value in read if value.producer() in sizes]
            regions.append(ShapeRegion(kept=group, results=results, sizes=read, lineage=lineage))
    return regions
