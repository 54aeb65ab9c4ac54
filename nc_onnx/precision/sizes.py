"""How large each tensor of a model is in one run."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.errors import ModelError
from nc_onnx.graph.loading import copy_model
from nc_onnx.graph.normalize import infer_shapes
from nc_onnx.graph.pieces import constant_nodes
from nc_onnx.graph.traversal import all_nodes, all_values
from nc_onnx.graph.values import attribute, dims_of, is_op, name_of
from nc_onnx.ops.layers import Layer, LayerKind, find_layers, layers_of
from nc_onnx.runtime.session import RuntimeOptions
from nc_onnx.runtime.shapes import ShapeSession

Dims = tuple[int, ...]
# Without a sample: a batch of one, of images or of sequences.
_IMAGE_SIDE = 224
_SEQUENCE = 128


class Sizes:
    """Shapes by tensor name, so they hold for every copy of the model.

    They are inferred from the inputs' shapes. The model runs only for those that inference cannot
    follow, and whatever is still unknown is estimated from the node that writes it.
    """

    def __init__(
        self,
        model: ir.Model,
        sample: Mapping[str, Any] | None,
        options: RuntimeOptions | None,
        *,
        may_run: bool = True,
    ) -> None:
        fixed = copy_model(model)
        for value in fixed.graph.inputs:
            if isinstance(value.type, ir.TensorType):
                value.shape = _input_shape(value, (sample or {}).get(name_of(value)))
        for value in fixed.graph.outputs:
            value.shape = value.shape if value.is_graph_input() else None
        fixed.graph.outputs.clear()  # inference leaves the shapes of outputs as they are declared
        infer_shapes(fixed)
        self._dims: dict[str, Dims] = {
            name_of(value): tuple(shape.numpy())
            for value in all_values(fixed)
            if (shape := _declared(value)) is not None and shape.is_static()
        }
        if sample is not None and may_run:
            with contextlib.suppress(ModelError):  # calibration reports it, with the sample
                self._dims.update(self._measured(model, sample, options))
        from_shapes = constant_nodes(model.graph, "Shape")
        # A constant that is cut to an input's length, as a table of positions is, seems whole.
        overstated = set[ir.Value | None]()
        for node in all_nodes(model):
            for value in node.outputs:
                if name_of(value) not in self._dims:
                    sources = [each for each in node.inputs if each not in overstated]
                    self._dims[name_of(value)] = self._estimated(node, sources)
                    if node in from_shapes:
                        overstated.add(value)

    def dims(self, value: ir.Value | None) -> Dims:
        return self._dims.get(name_of(value), ()) if name_of(value) else ()

    def count(self, value: ir.Value | None) -> int:
        return math.prod(self.dims(value))

    def multiply_adds(self, model: ir.Model) -> float:
        """The multiply-adds of the layers of `model`, whose sizes these are."""
        layers = (x for x in find_layers(model) if x.kind is not LayerKind.TABLE and not x.loose)
        return sum(layer.size * max(1, self.count(layer.output) / layer.rows) for layer in layers)

    def with_rows(self, layers: list[Layer], rows: int) -> Sizes:
        """A copy that knows only these matrix products, each with `rows` rows."""
        resized = copy.copy(self)
        resized._dims = {}
        for layer in layers:
            columns = layer.columns if len(layer.shape) == 2 else layer.shape[-2]
            resized._dims[name_of(layer.input)] = rows, columns
            resized._dims[name_of(layer.node.outputs[0])] = rows, layer.size // columns
        return resized

    def _measured(
        self, model: ir.Model, sample: Mapping[str, Any], options: RuntimeOptions | None
    ) -> dict[str, Dims]:
        unknown = [
            value
            for node in model.graph
            for value in node.outputs
            if value.name and value.name not in self._dims
            if value.dtype in (None, ir.DataType.FLOAT) and not _holds_tensors(value)
        ]
        if not unknown:
            return {}
        return ShapeSession(model, unknown, sample, options).run(sample)[0]

    def _estimated(self, node: ir.Node, sources: list[ir.Value | None]) -> Dims:
        """The likely shape of a node's output, which is that of its largest source."""
        if is_op(node, "Shape", "Size"):
            return ()
        if not (layers := layers_of(node)):
            return max(map(self.dims, sources), key=math.prod, default=())
        layer = layers[0]
        count = self.count(layer.input)
        if layer.kind is LayerKind.TABLE:
            return count, layer.columns
        if layer.kind is LayerKind.CONV:
            steps = layer.shape[1] * layer.groups * math.prod(attribute(node, "strides", ()))
            return 1, layer.rows, 1, max(count // steps, 1)
        return max(count // layer.columns, 1), layer.rows


class SizesCache:
    """Keeps the latest `Sizes`, which take a run of the model, until its graph is changed."""

    def __init__(self) -> None:
        self._latest: tuple[object, Sizes] | None = None

    def of(
        self, model: ir.Model, sample: Mapping[str, Any] | None, options: RuntimeOptions | None
    ) -> Sizes:
        """The sizes of a model's tensors in the run of `sample`."""
        wiring = [
            (
                node.op_type,
                *((name_of(v), _constant_dims(v)) for v in (*node.inputs, *node.outputs)),
            )
            for node in all_nodes(model)
        ]
        key = wiring, sample and {name: getattr(v, "shape", None) for name, v in sample.items()}
        if self._latest is None or self._latest[0] != key:
            self._latest = key, Sizes(model, sample, options)
        return self._latest[1]


def _constant_dims(value: ir.Value | None) -> Dims | None:
    return None if value is None or value.const_value is None else dims_of(value.const_value)


def _declared(value: ir.Value) -> ir.Shape | None:
    return value.shape if value.const_value is None else ir.Shape(value.const_value.shape.numpy())


def _holds_tensors(value: ir.Value) -> bool:
    return value.type is not None and not isinstance(value.type, ir.TensorType)


def _input_shape(value: ir.Value, given: Any) -> ir.Shape | None:
    if given is not None:
        return ir.Shape(np.shape(given))
    if value.shape is None:
        return None
    free = _IMAGE_SIDE if len(value.shape) == 4 else _SEQUENCE
    return ir.Shape(
        size if isinstance(size, int) and size > 0 else free if axis else 1
        for axis, size in enumerate(value.shape)
    )
