"""Raise the version of the default operator set.

onnx.version_converter rebuilds the model, needs known shapes, and changes the results of
Upsample and Resize. Most operators only gain types and options, so we edit the few that change.
"""

from __future__ import annotations

import onnx
import onnx_ir as ir

from nc_onnx.errors import ModelError
from nc_onnx.graph.edits import Rewriter
from nc_onnx.graph.normalize._adapters import ADAPTERS, adapt_softmax
from nc_onnx.graph.normalize._functions import inline_functions
from nc_onnx.graph.normalize._initializers import lift_constants
from nc_onnx.graph.normalize._names import name_everything
from nc_onnx.graph.normalize._shapes import infer_shapes
from nc_onnx.graph.traversal import all_nodes, nodes_of
from nc_onnx.graph.values import attribute

_OLDEST_OPSET = 7
_SOFTMAX_OPSET = 13
#: onnxruntime 1.32 runs these up to opset 21, and has no kernel for their later version.
LAST_AT_21 = (
    *("GlobalLpPool", "MaxRoiPool", "RoiAlign", "Multinomial", "Bernoulli"),
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
)


def convert_opset(model: ir.Model, version: int, rewriter: Rewriter | None = None) -> None:
    """Raise the default-domain opset to ``version``; a model at or above it stays as it is."""
    if "ai.onnx" in model.opset_imports:
        model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx"))
    if version > onnx.defs.onnx_opset_version():
        raise ModelError(f"onnx {onnx.__version__} has no opset {version}. Upgrade onnx.")
    if model.opset_imports.get("", 0) < version:
        inline_functions(model)
        if model.opset_imports.setdefault("", version) < version:
            name_everything(model)
            _convert(rewriter or Rewriter(model), version)
    raise_ir_version(model)


def raise_ir_version(model: ir.Model) -> None:
    """Declare at least the IR version that came with the model's opset, and with its types."""
    opset = onnx.helper.make_opsetid("", model.opset_imports.get("", _OLDEST_OPSET))
    needed = onnx.helper.find_min_ir_version_for([opset], ignore_unknown=True)
    # Before version 4, every initializer also had to be a graph input.
    model.ir_version = max(model.ir_version, needed, 4)


def _convert(rewriter: Rewriter, version: int) -> None:
    model = rewriter.model
    current = rewriter.model.opset_imports[""]
    if current < _OLDEST_OPSET:
        raise ModelError(
            f"The model uses opset {current}; the oldest supported is {_OLDEST_OPSET}. "
            "Export it again with a newer opset."
        )
    if current <= 21 < version and (lost := nodes_of(model, *LAST_AT_21)):
        raise ModelError(
            f"The result needs opset {version}, at which onnxruntime has no {lost[0].op_type} "
            f"(node {lost[0].name!r}). 2-bit integers need that opset: use 4 bits or more, or a "
            "target that has MatMulNBits."
        )
    lift_constants(rewriter)
    raise_ir_version(model)
    if current < 11 and nodes_of(model, "Clip", "Pad"):
        infer_shapes(model)  # Their attributes become inputs of the data's type.
    for step, adapters in sorted(ADAPTERS.items()):
        if current < step <= version:
            for node in nodes_of(model, *adapters):
                adapters[node.op_type](rewriter, node)
    model.opset_imports[""] = version
    if current < _SOFTMAX_OPSET <= version:
        _convert_softmaxes(rewriter)
    _check_attributes(model, current, version)


def _convert_softmaxes(rewriter: Rewriter) -> None:
    """These go last because they need ranks, and newer opsets infer more of them."""
    nodes = nodes_of(rewriter.model, "Softmax", "LogSoftmax", "Hardmax")
    if any(attribute(node, "axis") != -1 for node in nodes):
        infer_shapes(rewriter.model)
    for node in nodes:
        adapt_softmax(rewriter, node)


def _check_attributes(model: ir.Model, current: int, version: int) -> None:
    """Refuse an operator that changed in a way for which there is no adapter."""
    for node in all_nodes(model):
        node.version = None
        if node.domain != "" or not onnx.defs.has(node.op_type, version):
            continue
        schema = onnx.defs.get_schema(node.op_type, version)
        known = schema.attributes
        unknown = [name for name in node.attributes if name not in known]
        missing = [name for name in known if known[name].required and name not in node.attributes]
        if unknown or missing:
            raise ModelError(
                f"{node.op_type} node {node.name!r} cannot be converted from opset {current} to "
                f"{version} because of its attribute {(unknown + missing)[0]!r}. "
                f"Export the model with opset {version}."
            )
