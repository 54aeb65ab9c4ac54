"""Find the shapes that tensors have in a run, without keeping the tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from nc_onnx.graph.pieces import extract
from nc_onnx.graph.values import name_of
from nc_onnx.runtime.session import RuntimeOptions, Session


class ShapeSession:
    """Runs a model as far as some tensors of its main graph, for their shapes.

    Args:
        model: The model.
        tensors: The tensors whose shapes are wanted.
        sample: A feed with the names that those of `run` will have.
        options: The settings of the session.
        read: The names of those of `tensors` whose values are wanted too.
    """

    def __init__(
        self,
        model: ir.Model,
        tensors: list[ir.Value],
        sample: Mapping[str, Any],
        options: RuntimeOptions | None,
        read: Sequence[str] = (),
    ) -> None:
        piece = extract(model, tensors, sample)
        by_name = {name_of(value): value for value in piece.graph.outputs}
        for index, value in enumerate(by_name.values()):
            shape = ir.val(f"{value.name}/nc_onnx/shape", ir.DataType.INT64)
            piece.graph.append(ir.node("Shape", [value], outputs=[shape], name=shape.name))
            piece.graph.outputs[index] = shape
        piece.graph.outputs.extend(by_name[name] for name in read)
        self._names = list(by_name)
        self._session = Session(piece, options, optimization="none", shapes_first=True)

    def run(self, feed: Mapping[str, Any]) -> tuple[dict[str, tuple[int, ...]], list[Any]]:
        """Return the shapes by name, and the values that are to be read."""
        results = self._session.run(feed)
        shapes = {name: tuple(x.tolist()) for name, x in zip(self._names, results, strict=False)}
        return shapes, results[len(self._names) :]
