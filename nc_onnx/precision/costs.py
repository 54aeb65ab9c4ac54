"""What a form costs in bytes and in work. No clock is read, so any machine decides alike."""

from __future__ import annotations

from nc_onnx.config import WeightFormat
from nc_onnx.ops.layers import Layer
from nc_onnx.ops.targets import Target
from nc_onnx.quantizer.plan import Mode, NodePlan


def bytes_of(layer: Layer, form: NodePlan) -> float:
    if (spec := form.weight) is None:
        return 4 * layer.size
    scales = layer.size / spec.group_width(layer.columns) if spec.per_channel else 1
    return layer.size * spec.grid.dtype.bits / 8 + 4 * scales


def work_of(multiply_adds: float, form: NodePlan, target: Target) -> float:
    if form.mode in (Mode.STATIC, Mode.DYNAMIC):
        return multiply_adds * target.costs["integer"]
    is_blockwise = form.mode is Mode.WEIGHT_ONLY and form.storage is WeightFormat.MatMulNBits
    return multiply_adds * (target.costs["blockwise"] if is_blockwise else 1)
