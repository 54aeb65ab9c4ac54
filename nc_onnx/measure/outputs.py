"""Compare two models' outputs, leaving out what carries no meaning."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.values import is_op, name_of, reads, subgraphs_of
from nc_onnx.measure.closeness import Closeness
from nc_onnx.measure.figures import OutputReport
from nc_onnx.measure.padding import Padding
from nc_onnx.ops.table import Role, operator_of

_SELECTIONS = ("NonMaxSuppression", "NonZero", "Unique", "Compress")
_CACHE_NAME = re.compile(r"present(s?[._]?\d.*|[._].*(key|value|\d).*)?", re.IGNORECASE)


def _selected(graph: ir.Graph) -> set[ir.Value]:
    """The tensors that list items picked by computed values, as a detector's boxes do."""
    computed: set[ir.Value] = set()
    selected: set[ir.Value] = set()
    for node in graph:
        inner = [node, *(n for body in subgraphs_of(node) for n in body.all_nodes())]
        sources = reads(node)
        if is_op(node, "Shape", "Size"):
            continue
        if any(operator_of(n).role is Role.WEIGHTED for n in inner) or computed & set(sources):
            computed.update(node.outputs)
            if any(is_op(n, *_SELECTIONS) for n in inner) or selected & set(sources):
                selected.update(node.outputs)
    return selected


def _is_cache(output: ir.Value) -> bool:
    """Whether an output is named as a key/value cache, or is an input grown for the next step."""
    if output.shape is not None and len(output.shape) < 3:
        return False
    if _CACHE_NAME.fullmatch(name_of(output)):
        return True
    node = output.producer()
    while node is not None and is_op(node, "Identity") and node.inputs[0] is not None:
        node = node.inputs[0].producer()
    if node is None or not is_op(node, "Concat") or (past := node.inputs[0]) is None:
        return False
    axis = node.attributes.get_int("axis", 0)
    grows = past.is_graph_input() and bool(past.shape and axis and past.shape.is_dynamic(axis))
    return grows and any(not is_op(n, "Identity") for n in node.outputs[0].consumers())


@dataclass
class _Output:
    shape: ir.Shape | None
    is_variable: bool
    closeness: Closeness = field(default_factory=Closeness)
    float_length: int = 0
    quantized_length: int = 0

    def may_differ(self, want: tuple[int, ...], got: tuple[int, ...]) -> bool:
        """Whether the model's own declaration allows both shapes."""
        if len(want) != len(got) or self.shape is None or len(self.shape) != len(want):
            return len(want) == len(got)
        return all(want[i] == got[i] or not self.shape.is_static(i) for i in range(len(want)))


class OutputComparison:
    """Pools each output's error over samples. Padded token positions do not count."""

    def __init__(self, reference: ir.Model) -> None:
        self._padding = Padding(reference)
        selected = _selected(reference.graph)
        self._outputs = {
            name_of(value): _Output(value.shape, value in selected and _has_free_axis(value))
            for value in reference.graph.outputs
        }
        #: The order in which `update` takes the outputs.
        self.names = list(self._outputs)
        caches = {name_of(value) for value in reference.graph.outputs if _is_cache(value)}
        #: Empty if the model has no other output to be judged by.
        self.caches = caches if len(caches) < len(self.names) else set()

    def update(self, sample: Mapping[str, Any], wanted: Sequence[Any], got: Sequence[Any]) -> None:
        for output, want, have in zip(self._outputs.values(), wanted, got, strict=True):
            pair = want, have
            if isinstance(want, np.ndarray) and isinstance(have, np.ndarray):
                output.float_length += want.size
                output.quantized_length += have.size
                if want.shape == have.shape:
                    pair = (
                        self._padding.strip(want, sample, output.shape),
                        self._padding.strip(have, sample, output.shape),
                    )
                elif output.may_differ(want.shape, have.shape):
                    output.is_variable = True
                    continue
            output.closeness.update(*pair)

    def reports(self) -> list[OutputReport]:
        found = []
        for name, output in self._outputs.items():
            entry = replace(output.closeness.report(name), is_cache=name in self.caches)
            if output.is_variable:
                entry = replace(
                    entry,
                    float_length=output.float_length,
                    quantized_length=output.quantized_length,
                )
            found.append(entry)
        return found


def _has_free_axis(value: ir.Value) -> bool:
    return value.shape is None or not value.shape.is_static()
