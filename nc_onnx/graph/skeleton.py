"""Serialise a model without its large tensors, so that they are never copied into a proto."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
import onnx_ir as ir

from nc_onnx.errors import ModelError
from nc_onnx.files import reason
from nc_onnx.graph.maps import has_maps, hide_maps, restore_maps

_SMALL_BYTES = 1024
# Shape inference reads shapes, axes and splits, and cannot follow a reference to external data.
_SMALL_INDEX_BYTES = 2**16


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A model as a small proto, and a list of the large tensors that were left out of it.

    Each such tensor leaves a hole: a TensorProto that is marked as external, and whose location is
    an index into `weights`.
    """

    proto: onnx.ModelProto
    weights: list[ir.TensorProtocol]

    def weight(self, hole: onnx.TensorProto) -> ir.TensorProtocol:
        """Return the tensor that belongs in a hole."""
        return self.weights[int(hole.external_data[0].value)]

    def holes(self) -> list[onnx.TensorProto]:
        """Return the proto's tensors that still have no data."""
        return [tensor for tensor in tensor_protos(self.proto) if is_external(tensor)]

    def fill(self, hole: onnx.TensorProto) -> None:
        """Copy the data that belongs in a hole into the proto."""
        hole.raw_data = tensor_bytes(self.weight(hole)).tobytes()
        hole.ClearField("external_data")
        hole.ClearField("data_location")


def make_skeleton(model: ir.Model) -> Skeleton:
    """Serialise all of a model but its large tensors, without changing or cloning it."""
    builder = _Builder()
    functions = {key: builder.body(function) for key, function in model.functions.items()}
    view: Any = _Overlay(model, graph=builder.graph(model.graph), functions=functions)
    try:
        proto = ir.serde.serialize_model(view)
    except ir.serde.SerdeError as error:
        raise ModelError(f"The model cannot be serialised: {root_cause(error)}.") from error
    restore_maps(body_protos(proto))
    return Skeleton(proto, builder.weights)


def without_maps(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Return `proto`, or a copy whose map types are in a form that onnx-ir can read."""
    if has_maps(body_protos(proto)):
        proto = copy.deepcopy(proto)
        hide_maps(body_protos(proto))
    return proto


def root_cause(error: BaseException) -> str:
    """Return the innermost cause of an error, since onnx-ir's own messages quote whole graphs."""
    while error.__cause__ is not None:
        error = error.__cause__
    return reason(error)[:300]


def tensor_bytes(tensor: ir.TensorProtocol) -> npt.NDArray[np.uint8]:
    """Return a tensor's bytes as ONNX stores them, as a view of its memory where possible."""
    if isinstance(tensor, ir.PackedTensor):
        return np.ascontiguousarray(tensor.numpy_packed())
    if tensor.dtype.bitwidth < 8:
        return np.frombuffer(tensor.tobytes(), np.uint8)
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8)


def is_external(tensor: onnx.TensorProto) -> bool:
    """Whether a tensor's data lies outside its proto."""
    return bool(tensor.data_location == onnx.TensorProto.EXTERNAL)


def point_at(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    """Make a tensor refer to `length` bytes at `offset` in the file `location`."""
    del tensor.external_data[:]
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def subgraph_protos(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.GraphProto]:
    """Yield the graphs that some attributes hold, without those nested inside them."""
    for attribute in attributes:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def body_protos(model: onnx.ModelProto) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    """Yield the main graph, every function, and all subgraphs inside them."""
    bodies: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    for body in bodies:
        yield body
        bodies.extend(subgraph_protos(attribute_protos(body)))


def attribute_protos(body: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.AttributeProto]:
    """Yield the attributes of a graph's or function's nodes, and a function's default ones."""
    if isinstance(body, onnx.FunctionProto):
        yield from body.attribute_proto
    for node in body.node:
        yield from node.attribute


def tensor_protos(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield every dense tensor of a model, in initializers and attributes at any depth."""
    for body in body_protos(model):
        if isinstance(body, onnx.GraphProto):
            yield from body.initializer
        for attribute in attribute_protos(body):
            if attribute.HasField("t"):
                yield attribute.t
            yield from attribute.tensors


class _Overlay:
    """A view of an onnx-ir object for the serialiser, with some attributes replaced."""

    def __init__(self, original: Any, **replaced: Any) -> None:
        self.__dict__.update(replaced, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __iter__(self) -> Iterator[Any]:
        yield from self.nodes

    def __len__(self) -> int:
        return len(self.nodes)

    def __bool__(self) -> bool:
        return True


class _Builder:
    """Builds the views in which large tensors are holes, and collects those tensors."""

    def __init__(self) -> None:
        self.weights: list[ir.TensorProtocol] = []

    def graph(self, graph: ir.Graph) -> Any:
        initializers = {}
        for name, value in graph.initializers.items():
            if value.const_value is None:
                raise ModelError(f"The initializer {name!r} has no data. Give it a const_value.")
            # A tensor states its own type and shape, so it needs no value_info.
            tensor = self.tensor(value.const_value)
            initializers[name] = _Overlay(value, const_value=tensor, type=None, shape=None)
        outputs = [_Overlay(v, shape=None) if v.type is None else v for v in graph.outputs]
        return self.body(graph, initializers=initializers, outputs=outputs)

    def body(self, body: ir.Graph | ir.Function, **replaced: Any) -> Any:
        return _Overlay(body, nodes=[self.node(node) for node in body], **replaced)

    def node(self, node: ir.Node) -> Any:
        replaced = {}
        for name, attribute in node.attributes.items():
            if attribute.is_ref():
                continue
            value: Any
            if attribute.type == ir.AttributeType.GRAPH:
                value = self.graph(attribute.value)
            elif attribute.type == ir.AttributeType.GRAPHS:
                value = [self.graph(graph) for graph in attribute.value]
            elif attribute.type == ir.AttributeType.TENSOR:
                value = self.tensor(attribute.value)
            elif attribute.type == ir.AttributeType.TENSORS:
                value = [self.tensor(tensor) for tensor in attribute.value]
            else:
                continue
            replaced[name] = _Overlay(attribute, value=value)
        return _Overlay(node, attributes={**node.attributes, **replaced}) if replaced else node

    def tensor(self, tensor: ir.TensorProtocol) -> ir.serde.TensorProtoTensor:
        proto = onnx.TensorProto(
            name=tensor.name or None,
            doc_string=tensor.doc_string or None,
            data_type=tensor.dtype.value,
            dims=tensor.shape.numpy(),
        )
        is_index = tensor.dtype in (ir.DataType.INT64, ir.DataType.INT32)
        if tensor.dtype == ir.DataType.STRING:
            proto.string_data.extend(ir.serde.serialize_tensor(tensor).string_data)
        elif tensor.nbytes < (_SMALL_INDEX_BYTES if is_index else _SMALL_BYTES):
            proto.raw_data = tensor_bytes(tensor).tobytes()
        else:
            proto.data_location = onnx.TensorProto.EXTERNAL
            point_at(proto, str(len(self.weights)), 0, tensor.nbytes)
            self.weights.append(tensor)
        stand_in = ir.serde.TensorProtoTensor(proto)
        stand_in.metadata_props.update(tensor.metadata_props)
        return stand_in
