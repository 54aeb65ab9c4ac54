"""Names that are unique across all scopes of a model."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable, Iterator

import onnx_ir as ir


class Namer:
    """Hands out names that differ from the taken ones and from each other."""

    def __init__(self, taken: Iterable[str | None]) -> None:
        self._taken = set(taken)
        self._suffixes: Counter[str] = Counter()

    def __call__(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._suffixes[stem] += 1
            name = f"{stem}_{self._suffixes[stem]}"
        self._taken.add(name)
        return name


def all_values(model: ir.Model) -> Iterator[ir.Value]:
    """Each value once: the model's inputs and outputs first, outer scopes before inner ones."""
    values = [*model.graph.inputs, *model.graph.outputs]
    for graph in model.graphs():
        values += [*graph.inputs, *graph.initializers.values()]
        values += [output for node in graph for output in node.outputs]
    return iter(dict.fromkeys(values))


def is_used(value: ir.Value) -> bool:
    return value.is_graph_output() or bool(value.uses())


def name_everything(model: ir.Model) -> None:
    """Give every node and value a name of its own. The first holder of a name keeps it.

    An omitted optional output keeps its empty name, which is how ONNX marks it as omitted.
    """
    nodes = [node for graph in model.graphs() for node in graph]
    fresh = Namer(node.name for node in nodes)
    seen: set[str] = set()
    for index, node in enumerate(nodes):
        if not node.name or node.name in seen:
            node.name = fresh(node.name or f"{node.op_type}_{index}")
        seen.add(node.name)

    values = [v for v in all_values(model) if v.name != "" or v.producer() is None or is_used(v)]
    fresh = Namer(value.name for value in values)
    seen = set()
    for value in values:
        if not value.name or value.name in seen:
            producer = value.producer()
            stem = value.name or (f"{producer.name}_output" if producer else "input")
            if isinstance(value.const_value, ir.serde.TensorProtoTensor):
                # Renaming would write through to a proto that the caller may still hold.
                value.const_value = ir.serde.deserialize_tensor(copy.copy(value.const_value.raw))
            value.name = fresh(stem)
        seen.add(value.name)
