"""Convert sparse tensors to dense ones, since onnx-ir would drop them."""

from __future__ import annotations

import copy

import numpy as np
import onnx
import onnx_ir as ir

from nc_onnx.errors import ModelError
from nc_onnx.graph.external_data import ExternalData
from nc_onnx.graph.ownership import own_tensor
from nc_onnx.graph.skeleton import attribute_protos, body_protos
from nc_onnx.graph.validation import check_tensor_size

MAX_DENSIFIED_BYTES = 4 * 2**30


def without_sparse_tensors(proto: onnx.ModelProto, external: ExternalData) -> onnx.ModelProto:
    """Return `proto` if it has no sparse tensors, and otherwise a copy in which they are dense."""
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
        own_tensor(ir.serde.deserialize_tensor(part), external).numpy()
        for part in (sparse.values, sparse.indices)
    )
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    if indices.ndim == 2:
        dense[tuple(indices.T)] = values
    else:
        dense.reshape(-1)[indices] = values
    return onnx.numpy_helper.from_array(dense, sparse.values.name)
