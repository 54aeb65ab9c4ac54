"""Fit a model's inputs and outputs to where it will run: fixed shapes, and integer types."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from nc_onnx.config import QuantType
from nc_onnx.data import Samples
from nc_onnx.errors import ConfigError, DataError
from nc_onnx.graph.axes import fix_axes, free_axes, sizes_in
from nc_onnx.graph.integer_border import add_border_pairs, border_parameters, float_border
from nc_onnx.graph.narrowing import HALF_SCALES_OPSET
from nc_onnx.graph.normalize import convert_opset
from nc_onnx.graph.values import name_of
from nc_onnx.numerics.grid import Grid
from nc_onnx.ops.conformance import check_release
from nc_onnx.ops.targets import Target
from nc_onnx.runtime.session import RuntimeOptions, Session

Sides = Literal["inputs", "outputs", "both"]


def settle_axes(model: ir.Model, samples: Samples | None, target: Target) -> list[str]:
    """If the target needs fixed shapes, take those of all the samples, or return a warning."""
    if not target.fixed_shapes or not (free := free_axes(model)):
        return []
    shapes = ({name: np.shape(value) for name, value in feed.items()} for feed in samples or ())
    seen = {tuple(sizes_in(model, each).items()) for each in shapes}
    if len(seen) == 1:
        fix_axes(model, dict(seen.pop()))
        return []
    example = ", ".join(f"{name!r}: ..." for name in free)
    return [
        f"The target {target.name!r} runs fixed shapes only, and the samples do not settle them. "
        f"Pass axes={{{example}}} (--axis), or override the free dimensions when loading the model."
    ]


def checked_sides(integer_io: object) -> Sides | None:
    choices: dict[Any, Sides | None] = {False: None, True: "both"}
    choices |= {"inputs": "inputs", "outputs": "outputs", "both": "both"}
    if not isinstance(integer_io, bool | str) or integer_io not in choices:
        raise ConfigError(f"integer_io is True, 'inputs' or 'outputs', not {integer_io!r}.")
    return choices[integer_io]


def round_border(
    model: ir.Model, sides: Sides, samples: Samples | None, target: Target, options: RuntimeOptions
) -> list[str]:
    """Put a pair on each float tensor of these sides that lacks one. Returns all their names."""
    border = [
        value
        for value in float_border(model)
        if sides in ("both", "inputs" if value.is_graph_input() else "outputs")
    ]
    if not border:
        raise ConfigError(f"integer_io={sides!r} finds no float tensor there. Leave it unset.")
    names = list(map(name_of, border))
    bare = [v for v in border if not border_parameters(v)]
    if not bare:
        return names
    if samples is None:
        raise DataError(f"integer_io needs samples for the range of {bare[0].name!r}: pass data=.")
    results = [name_of(value) for value in bare if not value.is_graph_input()]
    session = Session(model, options)
    ranges = {name_of(value): np.zeros(2) for value in bare}
    for feed in samples:
        tensors = {**feed, **dict(zip(results, session.run(feed, results), strict=True))}
        for name, so_far in ranges.items():
            seen = np.append(so_far, tensors[name])
            so_far[:] = seen.min(), seen.max()
    for name in (name for name, bounds in ranges.items() if not np.isfinite(bounds).all()):
        raise DataError(f"The range of {name!r} is not finite, so integer_io cannot hold it.")
    dtype: QuantType = target.setting(None, "activation_type")
    symmetric = bool(target.setting(None, "activation_symmetric"))
    grid = Grid(dtype, symmetric, power_of_two=target.setting(None, "power_of_two"))
    if any(value.dtype != ir.DataType.FLOAT for value in bare):
        convert_opset(model, HALF_SCALES_OPSET)
        check_release(model, target)
    add_border_pairs(model, {name: grid.fit(*bounds) for name, bounds in ranges.items()})
    return names
