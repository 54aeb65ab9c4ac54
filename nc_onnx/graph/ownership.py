"""Give a model its own tensor objects, whose read-only data it may share with other models."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from nc_onnx.graph.external_data import ExternalData
from nc_onnx.graph.skeleton import tensor_bytes
from nc_onnx.graph.traversal import all_graphs
from nc_onnx.graph.validation import check_tensor_size, invalid


def every_graph(model: ir.Model) -> Iterator[ir.Graph]:
    """Yield the main graph, the functions, and the subgraphs of both."""
    yield from all_graphs(model)
    for function in model.functions.values():
        yield function.graph
        yield from function.subgraphs()


def own_contents(model: ir.Model, external: ExternalData) -> list[ir.Node]:
    """Replace each of the model's tensors with `own_tensor`'s, and return all of its nodes."""
    nodes = []
    for graph in every_graph(model):
        nodes += list(graph)
        produced = [value for node in graph for value in node.outputs]
        for value in (*graph.initializers.values(), *produced):
            if value.const_value is not None:
                value.const_value = own_tensor(value.const_value, external)
    holders: list[ir.Node | ir.Function] = [*nodes, *model.functions.values()]
    for holder in holders:
        for name, attribute in list(holder.attributes.items()):
            owned: Any
            if attribute.value is None:
                continue
            if attribute.type == ir.AttributeType.TENSOR:
                owned = own_tensor(attribute.value, external)
            elif attribute.type == ir.AttributeType.TENSORS:
                owned = [own_tensor(tensor, external) for tensor in attribute.value]
            else:
                continue
            holder.attributes[name] = ir.Attr(
                name, attribute.type, owned, doc_string=attribute.doc_string
            )
    return nodes


def own_tensor(
    tensor: ir.TensorProtocol, external: ExternalData, read: npt.NDArray[np.uint8] | None = None
) -> ir.TensorProtocol:
    """Return a new read-only tensor over the same data, after checking its size.

    Args:
        tensor: The tensor.
        external: Reads the tensor's data, if that is in an external file.
        read: The tensor's bytes, if they were read apart from its proto.
    """
    dtype = tensor.dtype
    dims = tensor.shape.numpy()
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
