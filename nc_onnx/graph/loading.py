"""Reading a model into a private IR copy whose weights are read-only arrays."""

from __future__ import annotations

import copy
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from nc_onnx.errors import MissingFileError, ModelError, NcOnnxError
from nc_onnx.files import reason
from nc_onnx.graph.external_data import ExternalData, refuse_lfs_pointer
from nc_onnx.graph.finite_weights import check_finite_weights
from nc_onnx.graph.saving import EXTERNAL_DATA_BYTES, MAX_PROTO_BYTES, serialized_size
from nc_onnx.graph.skeleton import (
    attribute_protos,
    body_protos,
    make_skeleton,
    root_cause,
    tensor_bytes,
)
from nc_onnx.graph.source import SOURCE_KEY, Source, source_of
from nc_onnx.graph.validation import (
    MAX_SUBGRAPH_DEPTH,
    check_structure,
    check_tensor_size,
    invalid,
)
from nc_onnx.graph.wire import read_apart

ModelSource = str | os.PathLike[str] | onnx.ModelProto | ir.Model

MAX_DENSIFIED_BYTES = 4 * 2**30


def load_model(source: ModelSource, *, check_weights: bool = True) -> ir.Model:
    """A checked model that shares nothing with `source` but read-only weight memory."""
    if not isinstance(source, str | os.PathLike | onnx.ModelProto | ir.Model):
        raise ModelError(
            f"A model must be a path, an onnx.ModelProto or an onnx_ir.Model, "
            f"not {type(source).__name__}."
        )
    path = Path(source).absolute() if isinstance(source, str | os.PathLike) else None
    external = ExternalData(path)
    try:
        if isinstance(source, ir.Model):
            model = _clone(source)
        else:
            proto, weights = (
                (source, {}) if isinstance(source, onnx.ModelProto) else _parse(Path(source))
            )
            check_structure(proto)
            model = ir.serde.deserialize_model(_without_sparse_tensors(proto, external))
            for name, data in weights.items():
                if (value := model.graph.initializers.get(name)) and value.const_value is not None:
                    value.const_value = _own_tensor(value.const_value, external, data)
        nodes = _own_contents(model, external)
        # What cannot be written back, such as a name that is not UTF-8, is refused now.
        skeleton = make_skeleton(model)
        if isinstance(source, ir.Model):
            check_structure(skeleton.proto)
        model.graph.sort()
        for function in model.functions.values():
            function.sort()
    except NcOnnxError:
        raise
    except (ValueError, TypeError, RuntimeError, AssertionError, IndexError) as error:
        raise invalid(root_cause(error)) from error
    _check_generated_sizes(nodes)
    if check_weights:
        check_finite_weights(model, nodes)
    _record_source(model, source, external)
    return model


def copy_model(model: ir.Model) -> ir.Model:
    """Like `load_model`, without the checks, for a model that has passed them."""
    copied = _clone(model)
    _own_contents(copied, ExternalData(None))
    return copied


def source_size(model: ir.Model) -> int:
    """The bytes of the model as it was loaded, external data included."""
    return source_of(model).size or serialized_size(model)


def model_fingerprint(model: ir.Model) -> str:
    """A hash of the graph and weights that does not depend on how they were stored."""
    skeleton = make_skeleton(model)
    digest = hashlib.sha256(skeleton.proto.SerializeToString(deterministic=True))
    for tensor in skeleton.weights:
        digest.update(tensor_bytes(tensor).data)
    return digest.hexdigest()


def _parse(path: Path) -> tuple[onnx.ModelProto, dict[str, npt.NDArray[np.uint8]]]:
    if not os.path.exists(path):
        raise MissingFileError(f"The model {path} does not exist. Check the path.")
    if not path.is_file():
        kind = "a folder" if path.is_dir() else "not a regular file"
        raise ModelError(f"{path} is {kind}. Give the path of an .onnx file.")
    if path.stat().st_size > MAX_PROTO_BYTES:
        raise ModelError(f"{path} is not an ONNX model: those are under 2 GB, weights aside.")
    try:
        content, weights = read_apart(path)
    except OSError as error:
        raise ModelError(f"Cannot read the model {path}: {reason(error)}.") from error
    if not content:
        raise ModelError(f"The model {path} is empty. Export or copy it again.")
    refuse_lfs_pointer(content, path)
    try:
        proto: onnx.ModelProto = onnx.ModelProto.FromString(content)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise ModelError(
                f"{path} is nested beyond the depth limit of {MAX_SUBGRAPH_DEPTH} subgraphs."
            ) from error
        proto = onnx.ModelProto()
    if not proto.HasField("graph") or not proto.opset_import:
        raise ModelError(f"{path} is not an ONNX model, or is truncated. Export or copy it again.")
    return proto, weights


def _clone(source: ir.Model) -> ir.Model:
    model = source.clone()
    model.meta.update(source.meta)
    for graph in _graphs(model):
        produced = [value for node in graph for value in node.outputs]
        for value in (*graph.inputs, *graph.initializers.values(), *produced):
            # A clone shares type objects, and setting a value's dtype changes its type in place.
            is_plain = isinstance(value.type, ir.TensorType)
            value.type = copy.copy(value.type) if is_plain else copy.deepcopy(value.type)
    return model


def _graphs(model: ir.Model) -> Iterator[ir.Graph]:
    yield from model.graphs()
    for function in model.functions.values():
        yield function.graph
        yield from function.subgraphs()


def _own_contents(model: ir.Model, external: ExternalData) -> list[ir.Node]:
    """Give the model tensor objects of its own, and list all its nodes."""
    nodes = []
    for graph in _graphs(model):
        nodes += list(graph)
        produced = [value for node in graph for value in node.outputs]
        for value in (*graph.initializers.values(), *produced):
            if value.const_value is not None:
                value.const_value = _own_tensor(value.const_value, external)
    holders: list[ir.Node | ir.Function] = [*nodes, *model.functions.values()]
    for holder in holders:
        for name, attribute in list(holder.attributes.items()):
            owned: Any
            if attribute.value is None:
                continue
            if attribute.type == ir.AttributeType.TENSOR:
                owned = _own_tensor(attribute.value, external)
            elif attribute.type == ir.AttributeType.TENSORS:
                owned = [_own_tensor(tensor, external) for tensor in attribute.value]
            else:
                continue
            holder.attributes[name] = ir.Attr(
                name, attribute.type, owned, doc_string=attribute.doc_string
            )
    return nodes


def _own_tensor(
    tensor: ir.TensorProtocol, external: ExternalData, read: npt.NDArray[np.uint8] | None = None
) -> ir.TensorProtocol:
    dtype, dims = tensor.dtype, tensor.shape.numpy()
    size = check_tensor_size(tensor.name or "", dims, dtype)
    details: dict[str, Any] = {
        "shape": ir.Shape(dims),
        "name": tensor.name,
        "doc_string": tensor.doc_string or None,
        "metadata_props": dict(tensor.metadata_props),
    }
    if dtype == ir.DataType.STRING:
        strings = list(ir.serde.serialize_tensor(tensor).string_data)
        if len(strings) != size:
            raise invalid(f"the tensor {tensor.name!r} holds {len(strings)} of {size} strings")
        return ir.StringTensor(strings, **details)
    if isinstance(tensor, ir.ExternalTensor):
        data = external.read(tensor)
    elif isinstance(tensor, ir.serde.TensorProtoTensor):
        data = np.frombuffer(tensor.tobytes(), np.uint8) if read is None else read
    elif dtype.bitwidth < 8:
        data = tensor_bytes(tensor)
    else:
        return ir.Tensor(_read_only(tensor.numpy()), dtype, **details)
    if data.size != size:
        raise invalid(
            f"the tensor {tensor.name!r} declares the shape {list(dims)}, which takes {size:,} "
            f"bytes, but holds {data.size:,}"
        )
    if dtype.bitwidth < 8:
        return ir.PackedTensor(_read_only(data), dtype, **details)
    return ir.Tensor(data.view(dtype.numpy()).reshape(dims), dtype, **details)


def _read_only(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    view = array.view()
    view.flags.writeable = False
    return view


def _without_sparse_tensors(proto: onnx.ModelProto, external: ExternalData) -> onnx.ModelProto:
    """`proto`, or a copy in which sparse tensors, which the IR would drop, are dense."""
    sparse = [
        tensor
        for body in body_protos(proto)
        for tensor in (
            *getattr(body, "sparse_initializer", ()),
            *(a.sparse_tensor for a in attribute_protos(body) if a.name == "sparse_value"),
        )
    ]
    if not sparse:
        return proto
    size = sum(check_tensor_size(s.values.name, s.dims, s.values.data_type) for s in sparse)
    if size > MAX_DENSIFIED_BYTES:
        raise ModelError(
            f"The model's sparse tensors take {size:,} bytes when dense, too large for the limit "
            f"of {MAX_DENSIFIED_BYTES >> 30} GiB. Store them as dense external data."
        )
    proto = copy.deepcopy(proto)
    for body in body_protos(proto):
        if isinstance(body, onnx.GraphProto):
            body.initializer.extend(_densify(s, external) for s in body.sparse_initializer)
            del body.sparse_initializer[:]
        for attribute in attribute_protos(body):
            if attribute.name == "sparse_value":
                dense = _densify(attribute.sparse_tensor, external)
                attribute.CopyFrom(onnx.helper.make_attribute("value", dense))
    return proto


def _densify(sparse: onnx.SparseTensorProto, external: ExternalData) -> onnx.TensorProto:
    values, indices = (
        _own_tensor(ir.serde.deserialize_tensor(part), external).numpy()
        for part in (sparse.values, sparse.indices)
    )
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    if indices.ndim == 2:
        dense[tuple(indices.T)] = values
    else:
        dense.reshape(-1)[indices] = values
    return onnx.numpy_helper.from_array(dense, sparse.values.name)


def _check_generated_sizes(nodes: list[ir.Node]) -> None:
    """These nodes declare a tensor as much as an initializer does, and runtimes fold them."""
    for node in nodes:
        if node.op_type in ("ConstantOfShape", "Expand") and node.domain == "" and node.inputs:
            value = node.inputs[-1]
            producer = None if value is None else value.producer()
            if value is None or (
                producer and any(a.is_ref() for a in producer.attributes.values())
            ):
                continue
            shape = ir.convenience.get_const_tensor(value)
            if shape is not None and shape.dtype == ir.DataType.INT64:
                dims = np.maximum(shape.numpy().reshape(-1), 0).tolist()
                check_tensor_size(node.outputs[0].name or "", dims, ir.DataType.FLOAT)


def _record_source(model: ir.Model, source: ModelSource, external: ExternalData) -> None:
    files = external.files
    if isinstance(source, str | os.PathLike):
        files[os.path.realpath(source)] = os.path.getsize(source)
        size = sum(files.values())
    else:
        size = serialized_size(model)
        # Measuring a proto serialises it, which is exact but needs its size again in memory.
        if isinstance(source, onnx.ModelProto) and size < EXTERNAL_DATA_BYTES // 4:
            size = source.ByteSize()
    earlier = source_of(model)
    model.meta[SOURCE_KEY] = Source(size, max(size, earlier.largest_size), (*earlier.files, *files))
