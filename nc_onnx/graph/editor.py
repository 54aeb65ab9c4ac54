"""Edit a graph by tensor name: queue new nodes, then commit them together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import ArrayLike
from onnx_ir.passes.common import RemoveUnusedNodesPass

from nc_onnx.errors import ModelError, suggest
from nc_onnx.graph.edits import add_constant, set_input, take_over
from nc_onnx.graph.names import Namer
from nc_onnx.graph.provenance import Original, originals_of, set_originals
from nc_onnx.graph.spill import stash
from nc_onnx.graph.traversal import all_graphs, all_nodes, sort_nodes
from nc_onnx.graph.values import graph_of, name_of


class GraphEditor:
    """Edits a model whose names are unique across all scopes.

    A queued node that writes an existing tensor's name takes over that tensor's readers, graph
    outputs included. The old producer is dropped, unless `divert` gave its output a new name.

        editor = GraphEditor(model)
        editor.in_place_of(square)  # the node y = Pow(x, 2)
        editor.write("Mul", ["x", "x"], ["y"])
        editor.commit()

    Args:
        model: The model to edit in place.
    """

    def __init__(self, model: ir.Model) -> None:
        self.queue: list[onnx.NodeProto] = []
        #: For each node that `write` or `rename` named anew, the name that it had before.
        self.origins: dict[str, str] = {}
        self._anchor = ""
        self._anchors: dict[str, str] = {}
        self._in_place_of: tuple[Original, ...] = ()
        self._originals: dict[str, tuple[Original, ...]] = {}
        self._renamed: dict[str, str] = {}
        self._diverted: dict[str, str] = {}
        self._rewired: list[tuple[str, int, str]] = []
        self._namer = Namer()
        self.attach(model)

    def attach(self, model: ir.Model) -> None:
        """Index `model` afresh. Queued edits are kept."""
        self.model = model
        self.nodes = {name_of(node): node for node in all_nodes(model)}
        self.values = {
            name_of(value): value for node in self.nodes.values() for value in node.outputs
        }
        for graph in all_graphs(model):
            owned = (*graph.inputs, *graph.initializers.values())
            self.values.update((name_of(value), value) for value in owned)
        self.values.pop("", None)
        self._namer.taken.update(self.nodes, self.values)

    def value(self, name: str) -> ir.Value:
        """The tensor called `name`. If there is none, a ModelError suggests similar names."""
        if name not in self.values:
            raise ModelError(f"The model has no tensor {name!r}. {suggest(name, self.values)}")
        return self.values[name]

    def unique(self, wanted: str) -> str:
        """Reserve `wanted`, or the nearest name that is still free."""
        return self._namer(wanted)

    def release(self, name: str) -> None:
        """Free the name of a node that is gone, so that another node can take it."""
        self._namer.taken.discard(name)

    def constant(self, name: str, data: ArrayLike, dtype: ir.DataType | None = None) -> str:
        """Add an initializer, at once, where every scope sees it. Returns its name.

        Args:
            name: The name wanted. It gets a suffix if it is taken.
            data: The values.
            dtype: The type to convert the values to. By default they keep theirs.
        """
        name = self.unique(name)
        array = np.asarray(data)
        if dtype is not None:
            array = array.astype(dtype.numpy(), copy=False)
        tensor = ir.Tensor(stash(self.model, array))
        self.values[name] = add_constant(self.model.graph, name, tensor)
        return name

    def beside(self, node: ir.Node | None) -> None:
        """Put the nodes queued from now on in the scope of `node`; None is the main graph."""
        self._anchor = name_of(node)
        self._in_place_of = ()

    def in_place_of(self, *nodes: ir.Node) -> None:
        """Have the nodes queued from now on stand for `nodes`, until `beside` or `commit`.

        A selector that names one of `nodes` then applies to the new ones, and reports use the
        old names. This removes nothing: `commit` and `prune` do.

        Args:
            nodes: The nodes being replaced. The new ones go in the scope of the last.
        """
        self.beside(nodes[-1])
        self._in_place_of = originals_of(*nodes)

    def add(self, op_type: str, inputs: Sequence[str], output: str, **attributes: Any) -> str:
        """Queue a node with one new output. Returns that output's name.

        Args:
            op_type: The operator.
            inputs: The names of its inputs.
            output: The name wanted for its output. It gets a suffix if it is taken.
            attributes: Its attributes, and the keywords of `write`.
        """
        output = self.unique(output)
        self.write(op_type, inputs, [output], **attributes)
        return output

    def write(
        self,
        op_type: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        *,
        stands_for: ir.Node | None = None,
        name: str | None = None,
        **attributes: Any,
    ) -> None:
        """Queue a node that writes exactly `outputs`.

        Args:
            op_type: The operator.
            inputs: The names of its inputs, with "" for an optional one that is left out.
            outputs: The names of its outputs: those of existing tensors, or ones from `unique`.
            stands_for: The one node that it replaces, and is named after.
            name: Its name. It gets a suffix if it is taken.
            attributes: Its attributes, and `domain` for an operator outside the standard.
        """
        inputs = list(inputs)
        while inputs and not inputs[-1]:
            inputs.pop()
        originals = self._in_place_of if stands_for is None else originals_of(stands_for)
        origin = self.origin(name_of(stands_for))
        if stands_for is not None and origin != stands_for.name:
            # That node was renamed once already, and hands its new name on.
            name = name_of(stands_for)
            self.rename(stands_for, f"{name}_replaced")
            self.beside(stands_for)
        else:
            name = self.unique(name or (f"{origin}_quant" if origin else f"{outputs[0]}_{op_type}"))
        if origin:
            self.origins[name] = origin
        if originals:
            self._originals[name] = originals
        self._anchors[name] = self._anchor
        self.queue.append(onnx.helper.make_node(op_type, inputs, outputs, name, **attributes))

    def origin(self, node_name: str) -> str:
        """The name that the node `node_name` had, or the node that it replaces, before any edit."""
        return self.origins.get(node_name, node_name)

    def rename(self, node: ir.Node, name: str) -> None:
        """Give `node`, at once, `name` or the nearest name that is free."""
        old = name_of(node)
        node.name = self.unique(name)
        self.origins[node.name] = self.origin(old)
        self.nodes[node.name] = self.nodes.pop(old)
        self._renamed[old] = node.name

    def _node_once_named(self, name: str) -> ir.Node:
        """The node that had this name when an edit was queued."""
        return self.nodes[self._renamed.get(name, name)]

    def divert(self, tensor: str, suffix: str) -> str:
        """Have a tensor's producer write another name, for a queued node to read. Returns it.

        Args:
            tensor: The tensor's name, which a queued node must write.
            suffix: What to add to that name.
        """
        self._diverted[tensor] = self.unique(tensor + suffix)
        return self._diverted[tensor]

    def rewire(self, node: ir.Node, index: int, tensor: str) -> None:
        """Have input `index` of `node` read the tensor named `tensor`, from the next commit on."""
        self._rewired.append((name_of(node), index, tensor))

    def substitute(self, value: ir.Value, tensor: str) -> None:
        """Have all readers of a node's output read another tensor, from the next commit on.

        Args:
            value: The output. If it is a graph's output too, an Identity writes it.
            tensor: The name of the tensor that takes its place.
        """
        self.write("Identity", [tensor], [name_of(value)])
        for node, index in value.uses():
            self.rewire(node, index, tensor)

    def commit(self) -> None:
        """Apply the queued edits, and leave every graph sorted."""
        replaced = self._create_outputs()
        for proto in self.queue:
            beside = self._anchors.get(proto.name)
            anchor = self._node_once_named(beside) if beside else None
            node = ir.Node(
                proto.domain,
                proto.op_type,
                [self.value(name) if name else None for name in proto.input],
                [ir.serde.deserialize_attribute(attribute) for attribute in proto.attribute],
                outputs=[self.values[name] if name else ir.Value(name="") for name in proto.output],
                name=proto.name or self.unique(proto.op_type),
            )
            if proto.name in self._originals:
                set_originals(node, self._originals.pop(proto.name))
            if anchor is not None:
                anchor.prepend(node)
            else:
                self.model.graph.append(node)
            self.nodes[name_of(node)] = node
            if proto.domain:
                self.model.opset_imports.setdefault(proto.domain, 1)
        for name, index, tensor in self._rewired:
            set_input(self._node_once_named(name), index, self.value(tensor) if tensor else None)
        for node in replaced:
            self.remove(node)
        if self.queue:
            sort_nodes(self.model)
        for pending in (self.queue, self._anchors, self._renamed, self._diverted, self._rewired):
            pending.clear()
        self.beside(None)

    def _create_outputs(self) -> list[ir.Node]:
        """Make the queued nodes' outputs. Returns the nodes that thereby lose an output."""
        replaced: dict[ir.Node, None] = {}
        for name in (name for proto in self.queue for name in proto.output if name):
            new = ir.Value(name=name)
            old = self.values.get(name)
            self.values[name] = new
            if old is None:
                continue
            take_over(old, new)
            if name in self._diverted:
                old.name = self._diverted[name]
                old.type = None
                old.shape = None
                self.values[self._diverted[name]] = old
            elif (producer := old.producer()) is not None:
                replaced[producer] = None
            elif old.graph is not None:
                old.graph.initializers.pop(name)
        return list(replaced)

    def prune(self) -> None:
        """Remove the nodes and constants that no output depends on."""
        RemoveUnusedNodesPass()(self.model)
        self.attach(self.model)

    def remove(self, node: ir.Node) -> None:
        """Remove, at once, a node whose outputs nothing reads."""
        graph_of(node).remove(node, safe=True)
        self.nodes.pop(name_of(node), None)
        for output in node.outputs:
            if self.values.get(name_of(output)) is output:
                del self.values[name_of(output)]


def attributes_of(node: ir.Node, *omit: str) -> dict[str, Any]:
    """A node's attributes, as keyword arguments for `GraphEditor.write`."""
    return {name: attr.value for name, attr in node.attributes.items() if name not in omit}
