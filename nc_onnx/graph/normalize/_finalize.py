"""Tidy a model after quantization, so that the file holds only what it needs."""

from __future__ import annotations

import re

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedOpsetsPass

from nc_onnx.graph.default_inputs import unshield_defaults
from nc_onnx.graph.edits import Rewriter
from nc_onnx.graph.normalize._cleanup import remove_dead_code
from nc_onnx.graph.normalize._halves import restore_float16
from nc_onnx.graph.normalize._names import name_everything
from nc_onnx.graph.normalize._opset import raise_ir_version
from nc_onnx.graph.traversal import all_nodes, all_values, sort_nodes
from nc_onnx.graph.values import MICROSOFT

_EXPORTER_KEYS = re.compile(r"pkg\.(torch|onnxscript)\.|namespace$|.*stack_?trace")
_STACK_FRAME = re.compile(r'\.py\(\d+\)|\.py", line \d+|\.py:\d+')


def finalize(model: ir.Model) -> None:
    """Remove what a quantized model no longer needs, and make it a valid ONNX model."""
    sort_nodes(model)
    remove_dead_code(model)
    unshield_defaults(model)
    name_everything(model)
    rewriter = Rewriter(model)
    restore_float16(rewriter)
    _keep_from_prepacking(rewriter)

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


def _keep_from_prepacking(rewriter: Rewriter) -> None:
    """Put an Identity before the weight of an integer MatMulNBits whose parameters are computed.

    With its optimisations off, onnxruntime would pack that weight without its scales or zero
    points, and return wrong values. Any other level removes the Identity, and folds the rest.
    """
    for node in all_nodes(rewriter.model):
        if node.op_type != "MatMulNBits" or node.attributes.get_int("accuracy_level") != 4:
            continue
        weight = node.inputs[1]
        is_computed = any(value and not value.is_initializer() for value in node.inputs[2:4])
        if weight and weight.is_initializer() and is_computed:
            copy = rewriter.node("Identity", [weight], f"read_{weight.name}")
            node.prepend(copy)
            node.replace_input_with(1, copy.outputs[0])


def _drop_exporter_traces(item: ir.Node | ir.Value) -> None:
    for key in [key for key in item.metadata_props if _EXPORTER_KEYS.match(key)]:
        del item.metadata_props[key]
    if item.doc_string and _STACK_FRAME.search(item.doc_string):
        item.doc_string = None
