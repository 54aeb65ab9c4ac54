"""Choose the tensors that ONNXRTAugment exposes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, Literal

import onnx
import onnx_ir as ir

from nc_onnx.calibration import dequantized
from nc_onnx.errors import ConfigError, suggest
from nc_onnx.graph.editor import GraphEditor
from nc_onnx.graph.normalize import convert_opset, infer_shapes, name_everything
from nc_onnx.graph.saving import to_proto
from nc_onnx.graph.values import array_of, name_of
from nc_onnx.ops.quantized import is_quantized, original_node_name

Feed = Mapping[str, Any]
#: For each node, a map from a tensor's name in the float model to the name of the float tensor that
#: holds its values in this model.
NodeTensors = dict[str, dict[str, str]]
#: The operator types to select, the node names to leave out, and the node names to add.
Selection = tuple[Collection[str], Collection[str], Collection[str]]


def _selected(editor: GraphEditor, selection: Selection, quantized: bool) -> dict[str, ir.Node]:
    """The selected nodes, by their names in the float model."""
    op_types, black, white = map(set, selection)
    named = black | white
    nodes = {
        original_node_name(name, named) if quantized else name: node
        for name, node in editor.nodes.items()
    }
    # A quantizer removes folded activations, so there a missing name need not be a typo.
    unknown = sorted(named - nodes.keys())
    if unknown and (not quantized or len(unknown) == len(named)):
        hint = suggest(unknown[0], nodes)
        raise ConfigError(f"The model has no node {unknown[0]!r}. {hint}")
    return {
        name: node
        for name, node in nodes.items()
        if name in white or (node.op_type in op_types and name not in black)
    }


class Taps:
    """The tensors of the selected nodes, in a model that is edited to give them as floats.

    Args:
        model: A private copy of the model. If it is quantized, DequantizeLinear nodes are added.
        selection: The nodes.
        which: The tensors of those nodes to expose.
    """

    def __init__(
        self, model: ir.Model, selection: Selection, which: Literal["all", "outputs", "weights"]
    ) -> None:
        name_everything(model)
        if quantized := is_quantized(model):
            # DequantizeLinear takes a scale for each channel from opset 13.
            convert_opset(model, 13)
        elif any(node.op_type == "Scan" for node in model.graph.all_nodes()):
            # Before opset 9, Scan had a batch axis.
            convert_opset(model, 9)
        editor = GraphEditor(model)
        names: dict[str, str] = {}
        self.activations: NodeTensors = {}
        self.weights: NodeTensors = {}
        for name, node in _selected(editor, selection, quantized).items():
            inputs = {name_of(v): name_of(v) for v in node.inputs if v is not None}
            outputs = {name_of(v): name_of(v) for v in node.outputs if v.name}
            weights = {key: key for key in inputs if array_of(editor.values[key]) is not None}
            if quantized:
                outputs = dict(dequantized.real_output(editor, editor.values[k]) for k in outputs)
                weights = dequantized.real_weights(editor, node)
                inputs = dequantized.real_inputs(editor, node) | weights
            self.activations[name] = outputs
            self.weights[name] = weights
            names.update({"all": inputs | outputs, "outputs": outputs, "weights": weights}[which])
        editor.commit()
        self.model = model
        #: The model's outputs and the chosen tensors, by their names in the float model.
        self.exposed = {name_of(value): value for value in model.graph.outputs}
        self.exposed.update((name, editor.values[tensor]) for name, tensor in names.items())

    @cached_property
    def proto(self) -> onnx.ModelProto:
        """The model with the exposed tensors of its main graph as outputs."""
        model = self.model.clone()
        infer_shapes(model)  # a graph output must have a type
        values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
        for name in map(name_of, self.exposed.values()):
            if name in values and not values[name].is_graph_output():
                model.graph.outputs.append(values[name])
        return to_proto(model)
