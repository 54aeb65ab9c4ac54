"""Tidy a model after quantization, so that the file holds only what it needs."""

from __future__ import annotations

import re

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedOpsetsPass

from nc_onnx.graph.edits import Rewriter, new_tensor
from nc_onnx.graph.normalize._cleanup import remove_dead_code
from nc_onnx.graph.normalize._names import name_everything
from nc_onnx.graph.normalize._opset import raise_ir_version
from nc_onnx.graph.normalize._precision import FLOAT, FLOAT16, FROM_FLOAT16, Float32View
from nc_onnx.graph.traversal import all_graphs, all_nodes, all_values, sort_nodes
from nc_onnx.graph.values import MICROSOFT, constant_of

# Below this many elements, a Cast node takes more room than float16 saves.
_NARROWED_SIZE = 256
_EXPORTER_KEYS = re.compile(r"pkg\.(torch|onnxscript)\.|namespace$|.*stack_?trace")
_STACK_FRAME = re.compile(r'\.py\(\d+\)|\.py", line \d+|\.py:\d+')


def finalize(model: ir.Model) -> None:
    """Remove what a quantized model no longer needs, and make it a valid ONNX model."""
    sort_nodes(model)
    remove_dead_code(model)
    name_everything(model)
    _restore_float16(Rewriter(model))

    for node in all_nodes(model):
        _drop_exporter_traces(node)
        if node.domain == MICROSOFT:
            model.opset_imports.setdefault(node.domain, 1)
    RemoveUnusedOpsetsPass()(model)
    raise_ir_version(model)

    for value in all_values(model):
        if not value.is_graph_input() and not value.is_graph_output():
            _drop_exporter_traces(value)
            value.shape = None
            producer = value.producer()
            # A runtime may have no other way to learn the type of a custom operator's result.
            if producer is None or producer.domain in ("", MICROSOFT):
                value.type = None


def _drop_exporter_traces(item: ir.Node | ir.Value) -> None:
    for key in [key for key in item.metadata_props if _EXPORTER_KEYS.match(key)]:
        del item.metadata_props[key]
    if item.doc_string and _STACK_FRAME.search(item.doc_string):
        item.doc_string = None


def _restore_float16(rewriter: Rewriter) -> None:
    """Store widened constants as float16 again, where that loses nothing."""
    for graph in all_graphs(rewriter.model):
        for name, value in list(graph.initializers.items()):
            tensor = constant_of(value)
            if tensor is None or not value.meta.get(FROM_FLOAT16) or value.is_graph_output():
                continue
            narrow = _as_float16(rewriter, tensor)
            if narrow is None:
                continue
            stored = rewriter.constant(graph, f"{name}_float16", narrow)
            cast = rewriter.node("Cast", [stored], name, to=int(FLOAT))
            graph[0].prepend(cast)
            value.replace_all_uses_with(cast.outputs[0])
            del graph.initializers[name]
            cast.outputs[0].name = name


def _as_float16(rewriter: Rewriter, tensor: ir.TensorProtocol) -> ir.TensorProtocol | None:
    if tensor.dtype != FLOAT or tensor.size < _NARROWED_SIZE:
        return None
    if isinstance(tensor, Float32View) and tensor.source.dtype == FLOAT16:
        # A new object, because clones of the model share the source and its name.
        return ir.Tensor(tensor.source.numpy())
    wide = tensor.numpy()
    with np.errstate(over="ignore"):
        narrow = wide.astype(np.float16)
    return new_tensor(rewriter.model, narrow) if np.array_equal(narrow, wide) else None
