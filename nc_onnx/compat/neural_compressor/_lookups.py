"""The members of Neural Compressor's ONNXModel that read a model without changing it."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import onnx

from nc_onnx.errors import MissingExtraError, ModelError
from nc_onnx.graph import model as core
from nc_onnx.graph.saving import MAX_PROTO_BYTES
from nc_onnx.ops.integer_ops import INTEGER_OPS
from nc_onnx.ops.table import OPERATORS

Node = onnx.NodeProto
Producers = Mapping[str, Node] | None


def names_read(node: Node) -> set[str]:
    """Return the names of a node's inputs, and of all tensors that its subgraphs read."""
    graphs = (g for a in node.attribute for g in (*a.graphs, *[a.g] * a.HasField("g")))
    names = set(node.input)
    for graph in graphs:
        names.update(*map(names_read, graph.node), (value.name for value in graph.output))
    return names - {""}


class Lookups(core.ONNXModel):
    """`nc_onnx.ONNXModel`, with Neural Compressor's further ways to find nodes and tensors."""

    framework = "onnxruntime"

    @property
    def ir_version(self) -> int:
        return self.model.ir_version

    @property
    def graph_info(self) -> dict[str, str]:
        """The operator type of each node, by name."""
        return {node.name: node.op_type for node in self.nodes()}

    @property
    def is_large_model(self) -> bool:
        """Whether the weights are external, or too large for one file."""
        tensors = self.initializer()
        if len(self._source.files) > 1 or any(tensor.external_data for tensor in tensors):
            return True
        return sum(len(tensor.raw_data) for tensor in tensors) > MAX_PROTO_BYTES

    def check_is_large_model(self) -> None:
        """Do nothing: `is_large_model` is not cached, so it is always current."""

    def update(self) -> None:
        """Do nothing: lookups are not cached, so they always see the edits."""

    @cached_property
    def hf_config(self) -> Any:
        """The config.json beside the model, as transformers reads it, or None."""
        folder = os.path.dirname(os.path.abspath(self.model_path or ""))
        if self.model_path is None or not os.path.exists(os.path.join(folder, "config.json")):
            return None
        try:
            transformers = importlib.import_module("transformers")
        except ImportError as error:
            raise MissingExtraError("hf_config needs: pip install transformers.") from error
        return transformers.PretrainedConfig.from_pretrained(folder)

    def is_graph_output(self, name: str) -> bool:
        return name in self.output()

    def is_smoothquant_model(self) -> bool:
        """Whether SmoothQuant, ours or Neural Compressor's, left a Mul of its own in the model."""
        return any("_smooth_scale" in tensor.name for tensor in self.initializer())

    def get_initializer_share_num(self, name: str) -> int:
        """Return how many nodes read the initializer `name`."""
        is_there = self.get_initializer(name) is not None
        return sum(name in node.input for node in self.nodes()) if is_there else 0

    def get_node_by_weight(self, weight_name: str) -> Node:
        """Return the node that reads a weight. It is a ModelError unless exactly one does."""
        readers = [node for node in self.nodes() if weight_name in node.input]
        if len(readers) != 1:
            raise ModelError(f"{len(readers)} nodes read {weight_name!r}, and not exactly one.")
        found: Node = readers[0]
        return found

    def get_parent(
        self, node: Node, idx: int, output_name_to_node: Producers = None
    ) -> Node | None:
        """Return the node that writes input `idx` of `node`, or None."""
        producers = output_name_to_node or self.output_name_to_node
        return producers.get(node.input[idx]) if idx < len(node.input) else None

    def get_siblings(self, node: Node) -> list[Node]:
        """Return the other nodes that read the outputs of this node's parents."""
        children = (
            child for parent in self.get_parents(node) for child in self.get_children(parent)
        )
        return [child for child in children if child != node]

    def match_first_parent(
        self,
        node: Node,
        parent_op_type: str,
        output_name_to_node_dict: Producers = None,
        exclude: Iterable[Node] = (),
    ) -> tuple[Node, int] | tuple[None, None]:
        """Return the first parent of a type and the index of the input that it writes, or Nones."""
        producers = output_name_to_node_dict or self.output_name_to_node
        for index in range(len(node.input)):
            if parent := self.match_parent(node, parent_op_type, index, producers, exclude):
                return parent, index
        return None, None

    def match_parent(
        self,
        node: Node,
        parent_op_type: str,
        input_index: int | None = None,
        output_name_to_node_dict: Producers = None,
        exclude: Iterable[Node] = (),
        return_indice: list[int | None] | None = None,
    ) -> Node | None:
        """Return a node's parent of a given type, or None.

        Args:
            node: The node.
            parent_op_type: The parent's operator type.
            input_index: The input that the parent writes. With None, any input may match.
            output_name_to_node_dict: `output_name_to_node`, if the caller has it at hand.
            exclude: Nodes that do not count as a match.
            return_indice: Without `input_index`, the matching input's index is appended to it.
        """
        producers = output_name_to_node_dict
        if input_index is None:
            parent, index = self.match_first_parent(node, parent_op_type, producers, exclude)
            if return_indice is not None:
                return_indice.append(index)
            return parent
        parent = self.get_parent(node, input_index, producers)
        return (
            parent
            if parent and parent.op_type == parent_op_type and parent not in exclude
            else None
        )

    def match_parent_path(
        self,
        node: Node,
        parent_op_types: Sequence[str],
        parent_input_index: Sequence[int | None],
        output_name_to_node_dict: Producers = None,
        return_indice: list[int | None] | None = None,
    ) -> list[Node] | None:
        """Return a chain of ancestors with given types, the nearest first, or None.

        Args:
            node: The node to start from.
            parent_op_types: The ancestors' operator types.
            parent_input_index: For each step, the input to follow, or None for any.
            output_name_to_node_dict: `output_name_to_node`, if the caller has it at hand.
            return_indice: The index that each step with None followed is appended to it.
        """
        if len(parent_op_types) != len(parent_input_index):
            raise ModelError("match_parent_path needs one input index, or None, for each type.")
        producers = output_name_to_node_dict or self.output_name_to_node
        path = [node]
        for op_type, index in zip(parent_op_types, parent_input_index, strict=True):
            parent = self.match_parent(path[-1], op_type, index, producers, (), return_indice)
            if parent is None:
                return None
            path.append(parent)
        return path[1:]

    def get_scale_zero(
        self, tensor: str
    ) -> tuple[onnx.TensorProto | None, onnx.TensorProto | None]:
        """Return the initializers of an integer tensor's scale and zero point, or two Nones."""
        for node in self.input_name_to_nodes.get(tensor, ()):
            index = list(node.input).index(tensor)
            operator = OPERATORS.get((node.domain, node.op_type))
            if operator is not None and operator.keeps_scale and index == 0:
                return self.get_scale_zero(node.output[0])
            if node.op_type in INTEGER_OPS and index in INTEGER_OPS[node.op_type].scaled:
                scale, zero_point = [*node.input[index + 1 : index + 3], "", ""][:2]
                if (found := self.get_initializer(scale)) is not None:
                    return found, self.get_initializer(zero_point)
        producer = self.output_name_to_node.get(tensor)
        if producer is not None and producer.op_type == "QuantizeLinear":
            scale, zero_point = [*producer.input[1:], ""][:2]
            return self.get_initializer(scale), self.get_initializer(zero_point)
        return None, None
