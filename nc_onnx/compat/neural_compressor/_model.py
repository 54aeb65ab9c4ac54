"""Neural Compressor's ONNXModel, with its edits, splitting and handling of external data."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from onnx import external_data_helper

from nc_onnx.compat.neural_compressor._lookups import Lookups, Node, names_read
from nc_onnx.compat.neural_compressor._standing import StandsForBase
from nc_onnx.errors import ModelError, OutputError, suggest
from nc_onnx.files import output_errors
from nc_onnx.graph import model as core
from nc_onnx.graph.normalize import infer_shapes
from nc_onnx.graph.traversal import all_values


def _keep(items: Any, wanted: Iterable[bool]) -> None:
    """Filter a repeated field in place, so that the messages that callers hold stay part of it."""
    for index, is_wanted in reversed(list(enumerate(wanted))):
        if not is_wanted:
            del items[index]


def _renamed(names: Any, old: str, new: str) -> None:
    names[:] = [new if name == old else name for name in names]


class ONNXModel(Lookups, core.ONNXModel, metaclass=StandsForBase):
    """`nc_onnx.ONNXModel`, with the further members that Neural Compressor's class has."""

    def _snapshot(self) -> ir.Model:
        if self._graph is None and self.model_path is not None:
            self.load_model_initializer_by_tensor()
        return super()._snapshot()

    # Edits

    @staticmethod
    def replace_node_input(node: Node, old_input_name: str, new_input_name: str) -> None:
        _renamed(node.input, old_input_name, new_input_name)

    @staticmethod
    def replace_node_output(node: Node, old_output_name: str, new_output_name: str) -> None:
        _renamed(node.output, old_output_name, new_output_name)

    def _of_types(self, white: Collection[str], black: Collection[str]) -> list[Node]:
        return [
            n for n in self.nodes() if (n.op_type in white if white else n.op_type not in black)
        ]

    def replace_input_of_all_nodes(
        self,
        old_input_name: str,
        new_input_name: str,
        white_optype: Collection[str] = (),
        black_optype: Collection[str] = (),
    ) -> None:
        """Make nodes read another tensor.

        Args:
            old_input_name: The tensor that they read now.
            new_input_name: The tensor to read in its place.
            white_optype: If it is not empty, only nodes of these types are changed.
            black_optype: Otherwise, all nodes but those of these types are changed.
        """
        for node in self._of_types(white_optype, black_optype):
            self.replace_node_input(node, old_input_name, new_input_name)

    def replace_output_of_all_nodes(
        self,
        old_output_name: str,
        new_output_name: str,
        white_optype: Collection[str] = (),
        black_optype: Collection[str] = (),
    ) -> None:
        """Rename a node's output. The types are chosen as in `replace_input_of_all_nodes`."""
        for node in self._of_types(white_optype, black_optype):
            self.replace_node_output(node, old_output_name, new_output_name)

    def remove_initializers(self, init_to_remove: Iterable[onnx.TensorProto]) -> None:
        for tensor in list(init_to_remove):
            self.remove_initializer(tensor)

    def _needed_for(self, names: Iterable[str]) -> set[str]:
        """The given names, and those of all tensors that they are computed from."""
        producers = self.output_name_to_node
        needed = set[str]()
        waiting = list(names)
        while waiting:
            if (name := waiting.pop()) not in needed:
                needed.add(name)
                waiting.extend(names_read(producers[name]) if name in producers else ())
        return needed

    def remove_unused_nodes(self) -> None:
        """Remove the nodes that no output depends on, and then the unused initializers."""
        needed = self._needed_for(self.output())
        _keep(self.nodes(), [not needed.isdisjoint(node.output) for node in self.nodes()])
        self.remove_unused_init()

    def remove_unused_init(self) -> None:
        read = set(self.output()).union(*map(names_read, self.nodes()))
        unused = {tensor.name for tensor in self.initializer()} - read
        for values in (self.initializer(), self.graph().input):
            _keep(values, [value.name not in unused for value in values])

    def _described(self, names: Iterable[str]) -> list[onnx.ValueInfoProto]:
        """Each tensor with its type and shape, as far as they can be inferred."""
        infer_shapes(model := self._snapshot())
        values = {value.name: value for value in all_values(model)}
        return [ir.serde.serialize_value(values.get(name) or ir.Value(name=name)) for name in names]

    def add_tensors_to_outputs(self, tensor_names: Iterable[str]) -> None:
        """Make the named tensors outputs of the graph."""
        names = [name for name in dict.fromkeys(tensor_names) if name not in self.output()]
        try:
            self.graph().output.extend(self._described(names))
        except ModelError:
            # The model may be halfway through an edit. onnxruntime runs outputs that have no type.
            self.graph().output.extend(onnx.ValueInfoProto(name=name) for name in names)

    def remove_tensors_from_outputs(self, tensor_names: Collection[str]) -> None:
        _keep(self.graph().output, [name not in tensor_names for name in self.output()])

    def re_org_output(self, origin_output: Sequence[str]) -> None:
        """Keep only the outputs that `origin_output` names, and put them in that order."""
        for name in set(origin_output) - set(self.output()):
            raise ModelError(f"The model has no output {name!r}. {suggest(name, self.output())}")
        _keep(self.graph().output, [name in origin_output for name in self.output()])
        self.graph().output.sort(key=lambda value: origin_output.index(value.name))

    # Splitting

    def find_split_nodes(self) -> list[Node]:
        """Return the nodes at which the model can be split into layers.

        These are the sums that close a residual branch with weights in it. A model without any
        gives its Softmax nodes.
        """
        self.remove_unused_nodes()
        self.topological_sort()
        matrices = {tensor.name for tensor in self.initializer() if len(tensor.dims) > 1}
        # Sets of tensors are bit masks here. `own` has each tensor's bit, `above` the tensors that
        # it is computed from, and `layers` the outputs of the weighted layers.
        own = {name: 1 << n for n, name in enumerate([*self.input(), *self.output_name_to_node])}
        above = dict(own)
        layers = 0
        found = []
        for node in self.nodes():
            if node.op_type in ("Add", "SkipLayerNormalization") and own.keys() >= {
                *node.input[:2]
            }:
                skip, branch = sorted(node.input[:2], key=lambda name: above[name].bit_count())
                # The residual stream comes from a layer or an input, and an attention mask does
                # not.
                is_stream = above[skip] & layers or skip in self.input()
                if (
                    is_stream
                    and above[branch] & own[skip]
                    and above[branch] & ~above[skip] & layers
                ):
                    found.append(node)
            for name in filter(None, node.output):
                for source in names_read(node):
                    above[name] |= above.get(source, 0)
                if node.op_type in ("MatMul", "Gemm", "Conv", "Gather") and matrices & set(
                    node.input
                ):
                    layers |= own[name]
        return found or [node for node in self.nodes() if node.op_type == "Softmax"]

    def split_model_with_node(
        self,
        split_node_name: str,
        path_of_model_to_split: str | os.PathLike[str],
        save_both_split_models: bool = True,
    ) -> tuple[ONNXModel, ONNXModel]:
        """Split the model in two after a node, and save the parts.

        Args:
            split_node_name: The name of the first part's last node.
            path_of_model_to_split: The parts are saved beside this path, as split_model_part_1.onnx
                and split_model_part_2.onnx.
            save_both_split_models: If False, only the first part is saved.

        Returns:
            The node with all that it depends on, and the rest of the model.
        """
        if (last := self.get_node(split_node_name)) is None:
            hint = suggest(split_node_name, self.graph_info)
            raise ModelError(f"The model has no node {split_node_name!r}. {hint}")
        early = self._needed_for(filter(None, last.output))
        is_early = [not early.isdisjoint(node.output) for node in self.nodes()]
        sides = [
            [node for node, flag in zip(self.nodes(), is_early, strict=True) if flag is side]
            for side in (True, False)
        ]
        written = [name for node in sides[0] for name in node.output]
        read_later = set[str]().union(*map(names_read, sides[1]))
        crossing = self._described(name for name in written if name in read_later)
        parts = self._part(sides[0], [], crossing), self._part(sides[1], crossing, [])
        for number, part in enumerate(parts[: 1 + save_both_split_models], 1):
            path = Path(path_of_model_to_split).with_name(f"split_model_part_{number}.onnx")
            part.save(path)
            part.model_path = str(path)
        return parts

    def _part(
        self,
        nodes: list[Node],
        inputs: list[onnx.ValueInfoProto],
        outputs: list[onnx.ValueInfoProto],
    ) -> ONNXModel:
        whole = self.model
        read = set[str]().union(*map(names_read, nodes))
        written = {name for node in nodes for name in node.output} - {v.name for v in outputs}
        graph = onnx.helper.make_graph(
            nodes,
            whole.graph.name,
            [*(value for value in whole.graph.input if value.name in read), *inputs],
            [*(value for value in whole.graph.output if value.name in written), *outputs],
            [tensor for tensor in whole.graph.initializer if tensor.name in read],
        )
        shared = {
            name: getattr(whole, name) for name in ("ir_version", "opset_import", "functions")
        }
        part = ONNXModel(onnx.ModelProto(graph=graph, **shared))
        part._source = self._source
        return part

    def merge_split_models(self, to_merge_model: core.ONNXModel) -> None:
        """Append the later part of a split. `re_org_output` then restores the outputs' order."""
        later = to_merge_model.model
        graph = self.graph()
        known = {*self.input(), *self.output_name_to_node}
        self.remove_tensors_from_outputs(to_merge_model.input())
        graph.input.extend(value for value in later.graph.input if value.name not in known)
        graph.output.extend(
            value for value in later.graph.output if value.name not in self.output()
        )
        self.add_nodes(later.graph.node)
        self.add_initializers(later.graph.initializer)
        domains = {opset.domain for opset in self.opset_import()}
        self.opset_import().extend(x for x in later.opset_import if x.domain not in domains)

    # External data

    def _folder(self) -> Path:
        if self.model_path is None:
            raise ModelError("External data lies beside the model's file: set model_path first.")
        return Path(self.model_path).parent

    def load_model_initializer_by_tensor(self, data_path: str | None = None) -> None:
        """Load the external weights from the folder `data_path`, or else from the model's own."""
        if any(tensor.external_data for tensor in self.initializer()):
            folder = os.fspath(data_path or self._folder())
            external_data_helper.load_external_data_for_model(self.model, folder)

    def write_external_data_to_new_location(
        self, external_data_location: str = "external.data", overwrite: bool = False
    ) -> None:
        """Move the weights to a file beside the model's, which the ModelProto then refers to.

        Args:
            external_data_location: The file's name.
            overwrite: Whether an existing file may be replaced.
        """
        path = self._folder() / external_data_location
        if path.exists() and not overwrite:
            raise OutputError(f"{path} exists. Pass overwrite=True, or choose another name.")
        self.load_model_initializer_by_tensor()
        with self._source.guard.writing("data file", path), output_errors(path):
            path.unlink(missing_ok=True)
            for tensor in self.initializer():
                if tensor.HasField("raw_data"):
                    external_data_helper.set_external_data(tensor, external_data_location)
            external_data_helper.write_external_data_tensors(self.model, str(self._folder()))
