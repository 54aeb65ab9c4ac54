"""Bias correction: cancel the shift that quantization gives each channel's mean."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from nc_onnx import BaseConfig, register_config
from nc_onnx.plugin import (
    Array,
    Context,
    Layer,
    LayerKind,
    Stage,
    before_last_layer,
    layer_moments,
    register_stage,
)

from .static_quant import plan_static_if_alone


@register_config(algo_name="bias_correction", priority=20)
@dataclass(kw_only=True)
class BiasCorrectionConfig(BaseConfig):
    """Shift biases so that each layer's mean output is the float model's. Alone, it is static."""

    holds_out_samples: ClassVar[bool] = True


register_stage("bias_correction", Stage.PLAN)(plan_static_if_alone)


def _takes_shift(layer: Layer) -> bool:
    """Whether the layer has a constant bias for each channel, or none and can be given one."""
    has_bias_input = any(value is not None for value in layer.node.inputs[2:])
    is_product = layer.kind in (LayerKind.CONV, LayerKind.LINEAR)
    return is_product and (layer.bias is not None or not has_bias_input)


def _outputs(matrix: Array, inputs: Array) -> Array:
    """The layer's output, without bias, for one input vector in each Conv group."""
    grouped = matrix.reshape(len(inputs), -1, matrix.shape[1])
    result: Array = (grouped @ inputs[:, :, None].astype(np.float32)).ravel()
    return result


def _gain(exact: Array, quantized: Array) -> float:
    """The one factor that best turns the float model's mean input into the quantized model's."""
    return float(np.vdot(exact, quantized) / (np.vdot(exact, exact) or 1))


@register_stage("bias_correction", Stage.CORRECT)
def correct_biases(context: Context, config: BiasCorrectionConfig) -> None:
    """Shift each bias by the difference between the float and the quantized mean output.

    Each layer sees the corrected layers before it, so no shift is cancelled twice.
    """
    layers = [
        layer
        for layer, _ in context.select(config)
        if _takes_shift(layer) and context.plan.weight_spec(layer)
    ]
    inner = before_last_layer(context.model)
    for layer, sums in layer_moments(
        context, "bias_correction", layers, quantized=True, second_order=False
    ):
        if sums.count:
            wanted = _outputs(layer.matrix(), sums.float_total / sums.count)
            # If all inputs have shrunk, a negative mean has risen. To lower it again would shrink
            # what a Relu lets through further, and in a deep network that feeds on itself.
            if not inner.isdisjoint(layer.output.consumers()):
                wanted[wanted < 0] *= _gain(sums.float_total, sums.total)
            actual = _outputs(context.plan.weight(layer).dequantize(), sums.total / sums.count)
            alpha = layer.node.attributes.get_float("alpha", 1.0)
            context.plan.bias_shifts[layer.name] = alpha * (wanted - actual)
