"""Split onnxruntime's FusedConv into a Conv, an optional Add and an activation."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.editor import GraphEditor, attributes_of
from nc_onnx.graph.values import MICROSOFT, input_at, name_of


def split_fused_conv(editor: GraphEditor, node: ir.Node) -> None:
    """Make `node` a plain Conv of the same name, and queue its Add and activation in `editor`."""
    output = name_of(node.outputs[0])
    addend = name_of(input_at(node, 3))
    attributes = attributes_of(node)
    activation = attributes.get("activation", "Identity")
    parameters = list(attributes.get("activation_params", ()))
    editor.beside(node)
    result = editor.divert(output, "_conv")
    if addend:
        result = editor.add("Add", [result, addend], f"{output}_sum")
    if activation == "Clip" and editor.model.opset_imports[""] >= 11:
        bounds = [editor.constant(f"{output}_bound", np.float32(bound)) for bound in parameters]
        editor.write("Clip", [result, *bounds], [output])
    else:
        names = ("min", "max") if activation == "Clip" else ("alpha", "beta")
        editor.write(activation, [result], [output], **dict(zip(names, parameters, strict=False)))
    node.domain = ""
    node.op_type = "Conv"
    node.resize_inputs(min(len(node.inputs), 3))
    for name in ("activation", "activation_params"):
        node.attributes.pop(name, None)


def split_fused_convs(editor: GraphEditor) -> None:
    """Split every FusedConv of the editor's model, and commit the edits."""
    for node in list(editor.nodes.values()):
        if (node.domain, node.op_type) == (MICROSOFT, "FusedConv"):
            split_fused_conv(editor, node)
    editor.commit()
