"""ONNXModel, the wrapper of a model that ONNXRTAugment and Quantizer work on."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import ArrayLike

from nc_onnx.errors import ModelError, suggest
from nc_onnx.graph.edits import drop_if_unused, remove_node
from nc_onnx.graph.loading import ModelSource, load_model, read_model
from nc_onnx.graph.saving import save_model, to_proto
from nc_onnx.graph.source import NO_SOURCE, Source
from nc_onnx.graph.traversal import all_graphs
from nc_onnx.graph.values import is_op, is_used


class ONNXModel:
    """A model that can be edited as a ModelProto (`model`) or as onnx-ir (`ir_model`).

    Reading either attribute brings that form up to date, and makes it the one to edit. The methods
    that look up or edit nodes and initializers see only the main graph.

    Args:
        model: A path, bytes, a ModelProto, an `onnx_ir.Model` or another ONNXModel. A ModelProto or
            `onnx_ir.Model` is edited in place, and a file never is.
    """

    def __init__(self, model: ModelSource | ONNXModel) -> None:
        #: How the model was quantized, if an adaptor did it.
        self.q_config: Any = None
        self.model_path: str | None = None
        self._proto: onnx.ModelProto | None = None
        self._graph: ir.Model | None = None
        # The files that `save` must not overwrite.
        self._source = NO_SOURCE
        if isinstance(model, ONNXModel):
            self._proto = model.model
            self._source = model._source
            self.model_path = model.model_path
        elif isinstance(model, onnx.ModelProto):
            self._proto = model
        elif isinstance(model, ir.Model):
            self._graph = model
        else:
            self._graph, self._source = read_model(model)
            self.model_path = None if isinstance(model, bytes) else os.fspath(model)

    @property
    def model(self) -> onnx.ModelProto:
        """The model as a ModelProto."""
        if self._graph is not None:
            current = to_proto(self._graph)
            if self._proto is None:
                self._proto = current
            else:
                self._proto.CopyFrom(current)
            self._graph = None
        assert self._proto is not None
        return self._proto

    @model.setter
    def model(self, model: onnx.ModelProto) -> None:
        self._proto = model
        self._graph = None

    @property
    def ir_model(self) -> ir.Model:
        """The model as an `onnx_ir.Model`."""
        if self._graph is None:
            self._graph = load_model(self.model, check_weights=False)
        return self._graph

    def _snapshot(self) -> ir.Model:
        """A private copy to read. It does not change which form is the one to edit."""
        return load_model(self._graph or self.model, check_weights=False)

    def _publish(self) -> None:
        """Copy the edits made so far into the ModelProto that the caller may be holding."""
        if self._proto is not None:
            self.model = self.model

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to `path` atomically, with external data if it needs any."""
        save_model(self._snapshot(), path, self._source)

    def graph(self) -> onnx.GraphProto:
        return self.model.graph

    def nodes(self) -> Any:
        return self.graph().node

    def initializer(self) -> Any:
        return self.graph().initializer

    def opset_import(self) -> Any:
        return self.model.opset_import

    def input(self) -> list[str]:
        """Return the names of the graph's inputs."""
        return [value.name for value in self.graph().input]

    def output(self) -> list[str]:
        """Return the names of the graph's outputs."""
        return [value.name for value in self.graph().output]

    def get_node(self, name: str) -> onnx.NodeProto | None:
        """Return the node of this name, or None."""
        return next((node for node in self.nodes() if node.name == name), None)

    def get_initializer(self, name: str) -> onnx.TensorProto | None:
        """Return the initializer of this name, or None."""
        return next((tensor for tensor in self.initializer() if tensor.name == name), None)

    @property
    def input_name_to_nodes(self) -> dict[str, list[onnx.NodeProto]]:
        """The nodes that read each tensor, by the tensor's name."""
        readers: dict[str, list[onnx.NodeProto]] = {}
        for node in self.nodes():
            for name in filter(None, node.input):
                readers.setdefault(name, []).append(node)
        return readers

    @property
    def output_name_to_node(self) -> dict[str, onnx.NodeProto]:
        """The node that writes each tensor, by the tensor's name."""
        return {name: node for node in self.nodes() for name in node.output if name}

    def get_children(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        """Return the nodes that read an output of `node`."""
        written = set(filter(None, node.output))
        return [other for other in self.nodes() if written.intersection(other.input)]

    def get_parents(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        """Return the nodes that write the inputs of `node`."""
        producers = self.output_name_to_node
        return [producers[name] for name in node.input if name in producers]

    def add_nodes(self, nodes: Iterable[onnx.NodeProto]) -> None:
        """Append nodes to the graph. Call `topological_sort` when the edits are done."""
        self.graph().node.extend(nodes)

    def add_node(self, node: onnx.NodeProto) -> None:
        self.add_nodes([node])

    def remove_node(self, node: onnx.NodeProto) -> None:
        self.graph().node.remove(node)

    def remove_nodes(self, nodes: Iterable[onnx.NodeProto]) -> None:
        for node in list(nodes):
            self.remove_node(node)

    def add_initializers(self, tensors: Iterable[onnx.TensorProto]) -> None:
        for tensor in tensors:
            self.add_initializer(tensor)

    def add_initializer(self, tensor: onnx.TensorProto) -> None:
        """Add an initializer, unless the graph already has one of that name."""
        if self.get_initializer(tensor.name) is None:
            self.graph().initializer.append(tensor)

    def remove_initializer(self, tensor: onnx.TensorProto) -> None:
        self.graph().initializer.remove(tensor)

    def set_initializer(self, name: str, array: ArrayLike) -> None:
        """Replace the values of the initializer `name` with `array`, converted to its type."""
        tensor = self.get_initializer(name)
        if tensor is None:
            hint = suggest(name, [other.name for other in self.initializer()])
            raise ModelError(f"The model has no initializer {name!r}. {hint}")
        values = np.asarray(array, onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, name))

    def topological_sort(self) -> None:
        """Put each node after the nodes whose outputs it reads."""
        self.ir_model.graph.sort()
        self._publish()

    def remove_unused_constant(self) -> None:
        """Remove the initializers and Constant nodes that nothing reads."""
        for graph in all_graphs(self.ir_model):
            for node in graph:
                if is_op(node, "Constant") and not is_used(node.outputs[0]):
                    remove_node(node)
            for value in list(graph.initializers.values()):
                if value.is_graph_input() and not is_used(value):
                    graph.inputs.remove(value)
                drop_if_unused(value)
        self._publish()


def read_any(model: ModelSource | ONNXModel) -> tuple[ir.Model, Source]:
    """Return a validated copy of a model in any accepted form, and where it was loaded from."""
    if not isinstance(model, ONNXModel):
        return read_model(model)
    copy, source = read_model(model._graph or model.model)
    return copy, Source(source.size, (*source.files, *model._source.files), path=model._source.path)
