"""Names that are unique across all scopes of a model."""

from __future__ import annotations

import copy

import onnx_ir as ir

from nc_onnx.graph.names import Namer
from nc_onnx.graph.traversal import all_graphs, all_values
from nc_onnx.graph.values import is_used


def name_everything(model: ir.Model) -> None:
    """Give every node and value a name of its own. The first holder of a name keeps it.

    An omitted optional output keeps its empty name, which is how ONNX marks it as omitted.
    onnx-ir's NameFixPass names those too, and lets sibling bodies repeat a name.
    """
    nodes = [node for graph in all_graphs(model) for node in graph]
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
