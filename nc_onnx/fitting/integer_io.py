"""Give a quantized model integer inputs and outputs, and measure one that has them."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from nc_onnx.config import QuantType
from nc_onnx.data import Samples
from nc_onnx.errors import ConfigError, DataError
from nc_onnx.fitting.integer_cache import with_float_cache_io
from nc_onnx.graph.edits import Rewriter
from nc_onnx.graph.integer_border import (
    add_border_pairs,
    border_parameters,
    expose_integers,
    float_border,
)
from nc_onnx.graph.loading import copy_model
from nc_onnx.graph.narrowing import HALF_SCALES_OPSET
from nc_onnx.graph.normalize import convert_opset
from nc_onnx.graph.values import name_of
from nc_onnx.numerics.grid import Array, Grid
from nc_onnx.ops.conformance import check_release
from nc_onnx.ops.targets import Target
from nc_onnx.runtime.session import RuntimeOptions, Session

Sides = Literal["inputs", "outputs", "both"]
#: The "type", "scale" and "zero_point" of each input and output that is integer, by its name.
Grids = dict[str, dict[str, Any]]


def checked_sides(integer_io: object) -> Sides | None:
    """Which sides the argument `integer_io` asks for, or None for neither."""
    choices: dict[Any, Sides | None] = {False: None, True: "both"}
    choices |= {"inputs": "inputs", "outputs": "outputs", "both": "both"}
    if not isinstance(integer_io, bool | str) or integer_io not in choices:
        raise ConfigError(f"integer_io is True, 'inputs' or 'outputs', not {integer_io!r}.")
    return choices[integer_io]


def use_integer_io(
    model: ir.Model, sides: Sides, samples: Samples | None, target: Target, options: RuntimeOptions
) -> Grids:
    """Turn the float inputs or outputs of a quantized model into integers.

    Args:
        model: The quantized model, which is changed.
        sides: Which of its tensors to turn.
        samples: They give the range of each tensor that the model does not quantize already.
        target: It decides the integer type.
        options: How to run the model.
    """
    border = [
        value
        for value in float_border(model)
        if sides in ("both", "inputs" if value.is_graph_input() else "outputs")
    ]
    if not border:
        raise ConfigError(f"integer_io={sides!r} finds no float tensor there. Leave it unset.")
    names = list(map(name_of, border))
    if unquantized := [value for value in border if not border_parameters(value)]:
        ranges = _ranges(model, unquantized, samples, options)
        dtype: QuantType = target.setting(None, "activation_type")
        symmetric = bool(target.setting(None, "activation_symmetric"))
        grid = Grid(dtype, symmetric, power_of_two=target.setting(None, "power_of_two"))
        if any(value.dtype != ir.DataType.FLOAT for value in unquantized):
            convert_opset(model, HALF_SCALES_OPSET)
            check_release(model, target)
        add_border_pairs(model, {name: grid.fit(*bounds) for name, bounds in ranges.items()})
    return expose_integers(model, names)


def _ranges(
    model: ir.Model, values: list[ir.Value], samples: Samples | None, options: RuntimeOptions
) -> dict[str, Array]:
    """The least and the greatest value of these inputs and outputs, over the samples."""
    if samples is None:
        name = values[0].name
        raise DataError(f"integer_io needs samples for the range of {name!r}: pass data=.")
    outputs = [name_of(value) for value in values if not value.is_graph_input()]
    session = Session(model, options)
    ranges = {name_of(value): np.zeros(2) for value in values}
    for feed in samples:
        tensors = {**feed, **dict(zip(outputs, session.run(feed, outputs), strict=True))}
        for name, so_far in ranges.items():
            seen = np.append(so_far, tensors[name])
            so_far[:] = seen.min(), seen.max()
    for name, bounds in ranges.items():
        if not np.isfinite(bounds).all():
            raise DataError(f"The range of {name!r} is not finite, so integer_io cannot hold it.")
    return ranges


def with_float_io(model: ir.Model, grids: Grids, reference: ir.Model) -> ir.Model:
    """A model with integer inputs or outputs, wrapped so that it can stand in for the float one.

    The wrapper does what the user's program will: it quantizes the inputs, and dequantizes the
    outputs. An int8 cache is wrapped likewise. Without one or any `grids`, the result is `model`.

    Args:
        model: The quantized model, which is not changed.
        grids: What `use_integer_io` returned for it.
        reference: The float model, whose types the wrapper takes and gives.
    """
    model = with_float_cache_io(model, reference)
    if not grids:
        return model
    model = copy_model(model)
    graph = model.graph
    rewriter = Rewriter(model)
    floats = {name_of(v): v.dtype for v in (*reference.graph.inputs, *reference.graph.outputs)}

    def converter(levels: ir.Value) -> tuple[ir.Value, list[ir.Value]]:
        """The float tensor that takes the name of `levels`, and the scale and zero point."""
        name = name_of(levels)
        float_type = floats[name]
        assert float_type is not None and levels.dtype is not None
        scale = np.array(grids[name]["scale"], float_type.numpy())
        zero_point = np.array(grids[name]["zero_point"], levels.dtype.numpy())
        levels.name = rewriter.value_name(f"{name}_levels")
        outer = ir.Value(name=name, type=ir.TensorType(float_type), shape=levels.shape)
        return outer, [
            rewriter.constant(graph, f"{name}_outer_scale", scale),
            rewriter.constant(graph, f"{name}_outer_zero_point", zero_point),
        ]

    for index, levels in enumerate(list(graph.inputs)):
        if levels.name in grids:
            outer, parameters = converter(levels)
            graph.inputs[index] = outer
            node_name = rewriter.node_name(f"{outer.name}_QuantizeLinear")
            node = ir.node("QuantizeLinear", [outer, *parameters], outputs=[levels], name=node_name)
            graph.insert_before(graph[0], node)
    for levels in [value for value in dict.fromkeys(graph.outputs) if value.name in grids]:
        outer, parameters = converter(levels)
        node_name = rewriter.node_name(f"{outer.name}_DequantizeLinear")
        inputs = [levels, *parameters]
        graph.append(ir.node("DequantizeLinear", inputs, outputs=[outer], name=node_name))
        graph.outputs[:] = [outer if value is levels else value for value in graph.outputs]
    return model
