"""What a measurement did not see, and what quantization left alone."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import onnx_ir as ir

from nc_onnx.graph.values import name_of
from nc_onnx.measure.figures import FloatConstant
from nc_onnx.ops.quantized import is_scale
from nc_onnx.runtime.emulation import Runtime, weighted_branches

_LARGE_SHARE = 0.02
_LARGE_SIZE = 1024


def untaken_branches(model: ir.Model, watched: Mapping[str, set[Any]]) -> Iterator[str]:
    """A warning for each branch with layers that no sample took. `watched` has the conditions."""
    for number, (node, sides) in enumerate(weighted_branches(model)):
        for side in sides - watched[f"{Runtime.WATCHED}{number}"]:
            yield (
                f"No sample took the {'then' if side else 'else'} branch of the If node "
                f"{name_of(node) or name_of(node.outputs[0])!r}, so its layers were not checked. "
                f"Add samples for which {name_of(node.inputs[0])!r} is {str(side).lower()}."
            )


def _constants(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    values = (value for node in model.graph.all_nodes() for value in node.inputs if value)
    for value in dict.fromkeys(values):
        if (tensor := ir.convenience.get_const_tensor(value)) is not None:
            yield value, tensor


def float_constants(reference: ir.Model | None, quantized: ir.Model) -> list[FloatConstant]:
    """The large constants that are as wide as the float model's, largest first."""
    stored = list(_constants(quantized))
    wide = {ir.DataType.FLOAT, ir.DataType.DOUBLE}
    if reference is not None:
        wide |= {t.dtype for _, t in _constants(reference) if t.dtype.is_floating_point()}
    least = _LARGE_SHARE * sum(
        tensor.nbytes
        for _, tensor in stored
        if tensor.dtype.is_floating_point() or tensor.dtype.is_integer()
    )
    found = []
    for value, tensor in stored:
        is_large = tensor.size >= _LARGE_SIZE and tensor.nbytes >= least
        if tensor.dtype in wide and is_large and not is_scale(value):
            node = next(iter(value.uses())).node
            found.append(FloatConstant(name_of(value), name_of(node), node.op_type, tensor.nbytes))
    return sorted(found, key=lambda constant: -constant.bytes)
