"""Give fixed sizes to the dynamic (free) axes of a model's inputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from nc_onnx.errors import ConfigError, suggest
from nc_onnx.graph.loading import copy_model
from nc_onnx.graph.values import name_of


def _free(value: ir.Value) -> Iterator[tuple[int, str]]:
    """Each free axis of a value, with its name. An unnamed one is called like "images[0]"."""
    for axis, size in enumerate(value.shape or ()):
        if not isinstance(size, int) or size < 0:
            name = None if isinstance(size, int) else size.value
            yield axis, name if name and name != "?" else f"{value.name}[{axis}]"


def free_axes(model: ir.Model) -> list[str]:
    """Return the names of the free axes of the model's inputs."""
    return list(dict.fromkeys(name for value in model.graph.inputs for _, name in _free(value)))


def sizes_in(model: ir.Model, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """Return the size of each free axis, given `shapes`, the actual shape of each input by name."""
    given = ((value, shapes.get(name_of(value), ())) for value in model.graph.inputs)
    return {name: shape[i] for value, shape in given for i, name in _free(value) if i < len(shape)}


def fix_axes(model: ir.Model, sizes: Mapping[str, int]) -> None:
    """Fix free axes of the inputs in place, and the outputs' axes of the same names.

    Args:
        model: The model.
        sizes: The size of each axis to fix, by a name that `free_axes` returns.
    """
    free = free_axes(model)
    for name, size in sizes.items():
        if name not in free:
            hint = suggest(str(name), free) if free else "Its shapes are fixed already."
            raise ConfigError(f"axes names {name!r}, which is no free axis of an input. {hint}")
        if isinstance(size, bool) or not isinstance(size, int) or size < 0:
            raise ConfigError(f"The axis {name!r} needs a whole number as its size, not {size!r}.")
    for value in (*model.graph.inputs, *model.graph.outputs):
        if fixed := {axis: sizes[name] for axis, name in _free(value) if name in sizes}:
            value.shape = ir.Shape([fixed.get(*item) for item in enumerate(value.shape or ())])


def with_axes(model: ir.Model, sizes: Mapping[str, int]) -> ir.Model:
    """Return a copy of the model with `sizes` fixed, or the model itself if `sizes` is empty."""
    if sizes:
        fix_axes(model := copy_model(model), sizes)
    return model
