"""Find the arithmetic that 8 bits cannot carry, by its shape in the graph and by its weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.traversal import all_nodes
from nc_onnx.graph.values import array_of, input_at, is_op
from nc_onnx.ops.layers import Layer, LayerKind, layers_of

NORMALISATION = "it is part of a normalisation, whose squares span too many orders of magnitude"
ANGLE = "it computes the angles of a Sin or Cos"
SPECTROGRAM = "it is part of a spectrogram, whose faint bins a logarithm or a later layer needs"

_MOVERS = (
    *("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Expand", "Tile", "Identity"),
    *("Slice", "Split", "Gather", "Concat", "Pad", "Cast"),
)
_ELEMENTWISE = ("Add", "Sum", "Sub", "Mul", "Div", "Neg", "Max", "Min", "Clip", "Pow", "Sqrt")
_SUMS = ("ReduceMean", "ReduceSum", "GlobalAveragePool", "AveragePool")
_NORMS = ("ReduceL2", "ReduceSumSquare")
_PLAIN = (*_MOVERS, *_ELEMENTWISE, *_SUMS, *_NORMS, "Abs", "Reciprocal")
# Each pattern is a few nodes long. The bound keeps a search from following a residual stream.
_REACH = 24
# A windowed sinusoid has nearly all its energy in this many neighbouring frequencies.
_BAND = 5
_BAND_ENERGY = 0.95
_SHORTEST_BASIS = 32


def fragile_nodes(model: ir.Model) -> dict[ir.Node, str]:
    """The nodes that must compute in float32, each with the reason."""
    nodes = all_nodes(model)
    found = dict[ir.Node, str]()
    if not any(is_op(n, "Sin", "Cos", "Log", "Abs", *_NORMS) or _is_square(n) for n in nodes):
        return found
    # Nodes with a layer upstream, and nodes with one downstream.
    late = _following(nodes, ir.Node.predecessors)
    early = _following(nodes[::-1], ir.Node.successors)
    for node in nodes:
        if is_op(node, "Sin", "Cos"):
            found.update(dict.fromkeys(_angles(node, late, early), ANGLE))
        elif is_op(node, "Log") and node in early:
            found.update(dict.fromkeys(_filter_bank(node), SPECTROGRAM))
        elif _is_square(node) or is_op(node, "Abs", *_NORMS):
            found.update(dict.fromkeys(_normalisation(node), NORMALISATION))
            found.update(dict.fromkeys(_spectrogram(node, early), SPECTROGRAM))
    return found


def _layer(node: ir.Node) -> Layer | None:
    return next((x for x in layers_of(node) if not x.loose and x.kind is not LayerKind.TABLE), None)


def _following(nodes: list[ir.Node], step: Callable[[ir.Node], Iterable[ir.Node]]) -> set[ir.Node]:
    found: set[ir.Node] = set()
    layers = {node for node in nodes if _layer(node)}
    for node in nodes:
        if any(other in found or other in layers for other in step(node)):
            found.add(node)
    return found


def _near(
    start: ir.Node, step: Callable[[ir.Node], Iterable[ir.Node]], passes: Callable[[ir.Node], bool]
) -> list[ir.Node]:
    """`start`, the nearby nodes that pass, and those at which the search stops."""
    found = [start]
    for node in found:
        if len(found) < _REACH and (node is start or passes(node)):
            found += [other for other in step(node) if other not in found]
    return found


def _sources(node: ir.Node) -> list[ir.Node]:
    """The producers of its data, as opposed to its shapes and indices."""
    values = node.inputs[:1] if is_op(node, *_MOVERS) and not is_op(node, "Concat") else node.inputs
    return [producer for value in values if value is not None and (producer := value.producer())]


def _is_plain(node: ir.Node) -> bool:
    return is_op(node, *_PLAIN)


def _is_square(node: ir.Node) -> bool:
    if is_op(node, "Pow"):
        exponent = array_of(input_at(node, 1))
        return exponent is not None and bool((exponent == 2).all())
    return is_op(node, "Mul") and node.inputs[0] is node.inputs[1]


def _normalisation(square: ir.Node) -> list[ir.Node]:
    """From the mean that is taken off, through the variance, to the division by its root."""
    sums = (
        [square] if is_op(square, *_NORMS) else [n for n in square.successors() if is_op(n, *_SUMS)]
    )
    found: list[ir.Node] = []
    for total in sums:
        statistics = {total}

        def is_statistic(node: ir.Node, known: set[ir.Node] = statistics) -> bool:
            joins = is_op(node, "Mul", "Div") and not known.issuperset(_all_sources(node))
            if passes := _is_plain(node) and not joins:
                known.add(node)
            return passes

        after = [node for node in _near(total, ir.Node.successors, is_statistic) if _is_plain(node)]
        if is_op(total, "ReduceL2") or any(
            is_op(n, "Sqrt", "Pow", "Div", "Reciprocal") for n in after
        ):
            found += [square, *after]
    # The mean is taken off the values before they are squared, or its square off their squares.
    for node in [n for member in found for n in (member, *member.predecessors())]:
        if is_op(node, "Sub") or _is_square(node):
            means = [other for other in node.predecessors() if is_op(other, *_SUMS)]
            found += [node, *means] if means else []
    return found


def _all_sources(node: ir.Node) -> list[ir.Node | None]:
    """The producer of each operand that is no constant. A model input has None."""
    return [v.producer() for v in node.inputs if v is not None and array_of(v) is None]


def _angles(wave: ir.Node, late: set[ir.Node], early: set[ir.Node]) -> list[ir.Node]:
    """A first layer that gives angles, as for Fourier features, counts. Hidden layers do not."""

    def passes(node: ir.Node) -> bool:
        if is_op(node, "Einsum", "MatMul", "Gemm"):
            return not _layer(node) or (node not in late and wave in early)
        # A sum of activations is the network's own data, which an activation such as Snake reads.
        return _is_plain(node) and not (
            is_op(node, "Add", "Sum") and len(_sources(node)) > 1 and node in late
        )

    return [node for node in _near(wave, _sources, passes) if node is wave or passes(node)]


def _is_filter_bank(node: ir.Node) -> bool:
    return (layer := _layer(node)) is not None and bool(layer.matrix().min() >= 0)


def _filter_bank(log: ir.Node) -> list[ir.Node]:
    """Weights that only add up energies, and what leads from them to a logarithm."""
    before = _near(log, _sources, _is_plain)
    banks = list(filter(_is_filter_bank, before))
    return [log, *banks, *filter(_is_plain, before)] if banks else []


def _spectrogram(power: ir.Node, early: set[ir.Node]) -> list[ir.Node]:
    """A transform, the power or magnitude of its result, and the way from there to a logarithm."""
    picked = _near(power, _sources, lambda node: is_op(node, *_MOVERS))
    transforms = [node for node in picked if is_op(node, "STFT", "DFT") or _layer(node)]
    if not transforms:
        return []

    def passes(node: ir.Node) -> bool:
        return _is_plain(node) or _is_filter_bank(node)

    after = _near(power, ir.Node.successors, passes)
    logs = [node for node in after if is_op(node, "Log") and node in early]
    if not logs and not all(map(_is_fourier, transforms)):
        return []
    before = [node for first in transforms for node in _near(first, _sources, _is_plain)]
    return [*transforms, *logs, *filter(passes, after), *filter(_is_plain, (*picked, *before))]


def _is_fourier(node: ir.Node) -> bool:
    if (layer := _layer(node)) is None:
        return True
    if layer.columns < _SHORTEST_BASIS:
        return False
    rows = layer.matrix()[:: max(layer.rows // 16, 1)]
    energy = np.sort(np.abs(np.fft.rfft(rows)) ** 2)
    narrow = energy[:, -_BAND:].sum(axis=1) >= _BAND_ENERGY * energy.sum(axis=1)
    return bool(narrow.mean() > 0.5)
