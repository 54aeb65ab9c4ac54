"""Reading a model into a private IR copy whose weights are read-only arrays."""

from __future__ import annotations

import copy
import hashlib
import os
from collections.abc import Mapping

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from nc_onnx.errors import MissingFileError, ModelError, NcOnnxError
from nc_onnx.files import existing, expanded, real_path, reason
from nc_onnx.graph.external_data import ExternalData, refuse_lfs_pointer
from nc_onnx.graph.finite_weights import check_finite_weights
from nc_onnx.graph.ownership import every_graph, own_contents, own_tensor
from nc_onnx.graph.saving import EXTERNAL_DATA_BYTES, MAX_PROTO_BYTES, serialized_size
from nc_onnx.graph.skeleton import (
    body_protos,
    make_skeleton,
    root_cause,
    tensor_bytes,
    without_maps,
)
from nc_onnx.graph.source import Source
from nc_onnx.graph.sparse import without_sparse_tensors
from nc_onnx.graph.traversal import sort_nodes
from nc_onnx.graph.validation import (
    MAX_SUBGRAPH_DEPTH,
    check_structure,
    check_tensor_size,
    invalid,
)
from nc_onnx.graph.values import name_of
from nc_onnx.graph.wire import Weights, read_apart
from nc_onnx.hub import fetch_file, is_address, likely_address

ModelSource = str | os.PathLike[str] | onnx.ModelProto | ir.Model | bytes

# A file in the ORT format is a FlatBuffer, whose identifier follows a 4-byte offset.
_ORT_FORMAT_IDENTIFIER = b"ORTM"
_NAMES_ON_LOADING = "nc_onnx.names_on_loading"


def load_model(source: ModelSource, *, check_weights: bool = True) -> ir.Model:
    """Return a checked model that shares nothing with `source` but read-only weight memory.

    Args:
        source: A path, an address on the Hub, a proto, its bytes or an IR model.
        check_weights: Whether to refuse NaN and infinity in weights, which takes reading them all.
    """
    return _load(_local(source), check_weights)[0]


def read_model(source: ModelSource, *, check_weights: bool = True) -> tuple[ir.Model, Source]:
    """Load a model as `load_model` does, and also return its size and the files that were read."""
    source = _local(source)
    model, files = _load(source, check_weights)
    if isinstance(source, str | os.PathLike):
        files[str(real_path(source))] = os.path.getsize(expanded(source))
        return model, Source(
            sum(files.values()), tuple(files), path=os.path.abspath(expanded(source))
        )
    size = serialized_size(model)
    # Measuring a proto serialises it, which is exact but needs its size again in memory.
    if isinstance(source, onnx.ModelProto) and size < EXTERNAL_DATA_BYTES // 4:
        size = source.ByteSize()
    elif isinstance(source, bytes) and not files:
        size = len(source)
    return model, Source(size, tuple(files))


def _local(source: ModelSource) -> ModelSource:
    """Return the model, with an address on the Hub replaced by the downloaded file."""
    if is_address(source):
        return fetch_file(source)
    if isinstance(source, str) and not os.path.exists(source) and (meant := likely_address(source)):
        raise MissingFileError(
            f"The model {source!r} does not exist. Check the path, or write {meant} for the one "
            "on the Hugging Face Hub."
        )
    return source


def _load(source: ModelSource, check_weights: bool) -> tuple[ir.Model, dict[str, int]]:
    if isinstance(source, bytes | bytearray | memoryview):
        source = _parse(bytes(source), "The bytes value")
    if not isinstance(source, str | os.PathLike | onnx.ModelProto | ir.Model):
        raise ModelError(
            f"A model must be a path, an onnx.ModelProto, its bytes or an onnx_ir.Model, "
            f"not {type(source).__name__}."
        )
    path = expanded(source).absolute() if isinstance(source, str | os.PathLike) else None
    external = ExternalData(path)
    try:
        if isinstance(source, ir.Model):
            model = _clone(source)
        else:
            parts = (source, {}) if isinstance(source, onnx.ModelProto) else _read_file(source)
            model = _from_proto(*parts, external)
        nodes = own_contents(model, external)
        # What cannot be written back, such as a name that is not UTF-8, is refused now.
        skeleton = make_skeleton(model)
        if isinstance(source, ir.Model):
            check_structure(skeleton.proto)
        sort_nodes(model)
        for function in model.functions.values():
            function.sort()
    except NcOnnxError:
        raise
    except (ValueError, TypeError, RuntimeError, AssertionError, IndexError) as error:
        raise invalid(root_cause(error)) from error
    _check_generated_sizes(nodes)
    if check_weights:
        check_finite_weights(model, nodes)
    # A model that was loaded before keeps its first names.
    model.graph.meta.setdefault(_NAMES_ON_LOADING, _constant_tensor_names(nodes))
    return model, external.files


def copy_model(model: ir.Model) -> ir.Model:
    """Return a copy of a loaded model that shares only read-only weight memory with it."""
    copied = _clone(model)
    own_contents(copied, ExternalData(None))
    return copied


def model_fingerprint(model: ir.Model) -> str:
    """Return a hash of the graph and weights that does not depend on how they were stored.

    Whenever the tensor of a Constant node is read, onnx-ir renames it after the node's output.
    So that reading does not change the hash, the tensor counts under the name it had on loading.
    """
    return _fingerprint(model, model.graph.meta.get(_NAMES_ON_LOADING, {}))


def known_fingerprints(model: ir.Model) -> set[str]:
    """Return every fingerprint under which stored statistics may know this model.

    Those of release 0.1 have the hash that the model had once all its constants had been read.
    """
    known = {model_fingerprint(model)}
    if model.graph.meta.get(_NAMES_ON_LOADING):
        known.add(_fingerprint(model, {}))
    return known


def _fingerprint(model: ir.Model, tensor_names: Mapping[str, str | None]) -> str:
    """Hash the model, with each Constant's tensor named as `tensor_names` says for its output.

    A tensor that is not listed takes the output's own name.
    """
    skeleton = make_skeleton(model)
    nodes = [node for body in body_protos(skeleton.proto) for node in body.node]
    outputs = {value.name for value in skeleton.proto.graph.output}
    used = outputs | {name for node in nodes for name in node.input}
    for node in nodes:
        if node.op_type == "Constant" and node.output and node.output[0] in used:
            name = tensor_names.get(node.output[0], node.output[0])
            for tensor in (item.t for item in node.attribute if item.HasField("t")):
                tensor.ClearField("name")
                tensor.MergeFrom(onnx.TensorProto(name=name))
    digest = hashlib.sha256(skeleton.proto.SerializeToString(deterministic=True))
    for weight in skeleton.weights:
        digest.update(tensor_bytes(weight).data)
    return digest.hexdigest()


def _constant_tensor_names(nodes: list[ir.Node]) -> dict[str, str | None]:
    """Return the name of each Constant node's tensor, by the name of the node's output."""
    names = {}
    for node in nodes:
        value = node.attributes.get("value") if node.op_type == "Constant" else None
        if value is not None and value.type == ir.AttributeType.TENSOR and not value.is_ref():
            names[name_of(node.outputs[0])] = value.as_tensor().name or None
    return names


def _from_proto(proto: onnx.ModelProto, weights: Weights, external: ExternalData) -> ir.Model:
    check_structure(proto)
    model = ir.serde.deserialize_model(without_maps(without_sparse_tensors(proto, external)))
    for name, data in weights.items():
        value = model.graph.initializers.get(name)
        # Of two tensors with one name the last counts, and it may have kept its data.
        if value and value.const_value is not None and not value.const_value.tobytes():
            value.const_value = own_tensor(value.const_value, external, data)
    return model


def _read_file(location: str | os.PathLike[str]) -> tuple[onnx.ModelProto, Weights]:
    path = existing(location, "model")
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
    return _parse(content, path), weights


def _parse(content: bytes, origin: object) -> onnx.ModelProto:
    try:
        proto: onnx.ModelProto = onnx.ModelProto.FromString(content)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise ModelError(
                f"{origin} is nested beyond the depth limit of {MAX_SUBGRAPH_DEPTH} subgraphs."
            ) from error
        proto = onnx.ModelProto()
    if proto.HasField("graph") and proto.opset_import:
        return proto
    if content[4:8] == _ORT_FORMAT_IDENTIFIER:
        raise ModelError(
            f"{origin} is in onnxruntime's ORT format, which cannot be turned back into ONNX. "
            "Quantize the .onnx file that it was made from, and convert the result with "
            "`python -m onnxruntime.tools.convert_onnx_models_to_ort`."
        )
    raise ModelError(f"{origin} is not an ONNX model, or is truncated. Export or copy it again.")


def _clone(source: ir.Model) -> ir.Model:
    model = source.clone()
    for graph in every_graph(model):
        produced = [value for node in graph for value in node.outputs]
        for value in (*graph.inputs, *graph.initializers.values(), *produced):
            # A clone shares type objects, and setting a value's dtype changes its type in place.
            is_plain = isinstance(value.type, ir.TensorType)
            value.type = copy.copy(value.type) if is_plain else copy.deepcopy(value.type)
    return model


def _check_generated_sizes(nodes: list[ir.Node]) -> None:
    """Refuse a ConstantOfShape or Expand whose result is too large, since runtimes fold them."""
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
