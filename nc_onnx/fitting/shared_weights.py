"""Give a weight that several models hold the integers that the first of them got."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from nc_onnx.config import PowerOfTwo, WeightFormat
from nc_onnx.fitting.context import Context
from nc_onnx.graph.edits import Rewriter, new_tensor, set_constant, set_input
from nc_onnx.numerics.grid import Array
from nc_onnx.numerics.weights import QuantizedWeight, round_weight
from nc_onnx.ops.layers import Layer, LayerKind
from nc_onnx.quantizer.plan import Mode, NodePlan
from nc_onnx.quantizer.ties import table_form

_CORNER = 64
_BALANCING_ROUNDS = 12


@dataclass(frozen=True)
class _Settled:
    """A weight of an earlier file, and how it was quantized there."""

    kind: LayerKind
    form: NodePlan
    matrix: Array
    #: None if it was rounded to nearest, which is cheaper to do again than to keep.
    fitted: QuantizedWeight | None


class SharedWeights:
    """The weights of the files of a folder that have been fitted so far."""

    def __init__(self) -> None:
        self._settled: dict[tuple[object, ...], _Settled] = {}

    def adopt(self, context: Context) -> set[str]:
        """Give layers the form and integers of an earlier file's weight. Returns their names."""
        adopted = [layers for layers in _by_weight(context) if self._adopt(context, layers)]
        if adopted:
            context.notes.append(f"{len(adopted)} weight(s) have the integers of an earlier file.")
        return {layer.name for layers in adopted for layer in layers}

    def keep(self, context: Context, adopted: set[str]) -> None:
        """Remember a file's rounded weights for later files, except those that it `adopted`."""
        plan = context.plan
        for layers in _by_weight(context):
            layer = min(layers, key=lambda each: each.kind is LayerKind.TABLE)
            if layer.name not in adopted and (spec := plan.weight_spec(layer)) is not None:
                fitted = plan.weight(layer) if plan.has_weight(layer, spec) else None
                settled = _Settled(layer.kind, plan.nodes[layer.name], layer.matrix(), fitted)
                self._settled[_signs(layer)] = settled

    def _adopt(self, context: Context, layers: list[Layer]) -> bool:
        """Do so for the layers that read one matrix. Returns whether that was possible."""
        first = self._settled.get(_signs(layers[0]))
        if first is None or not {x.kind for x in layers} <= {first.kind, LayerKind.TABLE}:
            return False
        own_form = context.plan.nodes[layers[0].name]
        if first.form.rows is not None and own_form.storage is WeightFormat.MatMulNBits:
            return False  # Its input is too uneven for row scales, or has not been evened out.
        spec = first.form.weight
        own = layers[0].matrix()
        assert spec is not None
        if (factors := _rescaling(own, first.matrix)) is None:
            return False
        rows, columns = factors
        if rows is not None and not (spec.per_channel and spec.grid.power_of_two is PowerOfTwo.Off):
            return False
        if columns is not None and not _rescale_inputs(context, layers, columns):
            return False
        weight = first.fitted or round_weight(first.matrix, spec)
        if rows is not None:
            weight = replace(weight, scale=weight.scale / rows[:, None])
        context.set_weight(layers[0], weight)
        for layer in layers:
            context.plan.nodes[layer.name] = _form(context, layer, first)
        return True


def _by_weight(context: Context) -> list[list[Layer]]:
    """The quantized layers, grouped by the matrix that they read."""
    readers: dict[object, list[Layer]] = {}
    for layer in filter(context.plan.weight_spec, context.layers()):
        readers.setdefault(layer.key, []).append(layer)
    return list(readers.values())


def _signs(layer: Layer) -> tuple[object, ...]:
    """A key to look a weight up by: its signs, which SmoothQuant's and AWQ's rescaling keep."""
    matrix = layer.matrix()
    rows, columns = (max(1, size // _CORNER) for size in matrix.shape)
    return matrix.shape, np.packbits(matrix[::rows, ::columns] > 0).tobytes()


def _rescaling(own: Array, other: Array) -> tuple[Array | None, Array | None] | None:
    """The factors for the rows and the columns of `own` that give `other`, if there are any."""
    if np.array_equal(own, other):
        return None, None
    have = np.abs(own)
    want = np.abs(other)
    rows = np.ones(len(own), np.float32)
    for _ in range(_BALANCING_ROUNDS):
        columns = _ratio(want.sum(0), rows @ have)
        rows = _ratio(want.sum(1), have @ columns)
    if np.allclose(columns, columns[0], 1e-4):
        rows = rows * columns[0]
        columns = np.ones_like(columns)
    elif np.allclose(rows, rows[0], 1e-4):
        columns = columns * rows[0]
        rows = np.ones_like(rows)
    if not np.allclose(own * rows[:, None] * columns, other, 1e-3, 0):
        return None
    return None if (rows == 1).all() else rows, None if (columns == 1).all() else columns


def _ratio(above: Array, below: Array) -> Array:
    ratio: Array = np.divide(above, below, out=np.ones_like(above), where=above * below > 0)
    return ratio


def _rescale_inputs(context: Context, layers: list[Layer], factors: Array) -> bool:
    """Multiply the weight's columns, and divide each layer's input. False if that cannot be."""
    layer = layers[0]
    nodes = {each.node for each in layers}
    takes_rows = all(each.kind is LayerKind.LINEAR and each.input_axis == -1 for each in layers)
    if not takes_rows or not nodes.issuperset(layer.source.consumers()):
        return False
    scaled = layer.from_matrix(layer.matrix() * factors)
    set_constant(layer.source, new_tensor(context.model, np.ascontiguousarray(scaled)))
    editor = Rewriter(context.model)
    for each in layers:
        assert each.node.graph is not None
        inverse = editor.constant(each.node.graph, f"{each.name}_inverse_scale", 1 / factors)
        set_input(each.node, 0, editor.before(each.node, "Mul", [each.input, inverse]))
    return True


def _form(context: Context, layer: Layer, first: _Settled) -> NodePlan:
    """The form in which `layer` reads the integers of an earlier file's weight."""
    if layer.kind is not first.kind:
        return table_form(context.plan.nodes[layer.name], first.form)
    if first.form.mode is Mode.STATIC and context.samples is None:
        reason = "without data, its input has no fixed scale"
        return NodePlan(
            Mode.WEIGHT_ONLY, first.form.weight, storage=WeightFormat.Cast, reason=reason
        )
    return first.form
