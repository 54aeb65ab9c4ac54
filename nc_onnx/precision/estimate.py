"""Estimate the noise that each form adds to a layer's own output, from a few sampled rows."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from nc_onnx.calibration.sampled_inputs import SampledInput
from nc_onnx.config import QuantType, WeightFormat
from nc_onnx.graph.values import name_of
from nc_onnx.numerics.grid import Array, Grid, TensorScale
from nc_onnx.numerics.weights import WeightSpec, round_weight
from nc_onnx.ops.layers import Layer
from nc_onnx.quantizer.forms import SAFER, safer_forms
from nc_onnx.quantizer.plan import Mode, NodePlan, Plan

_OUTPUT_CHANNELS = 128


@dataclass(frozen=True)
class Estimate:
    """Noise over signal, in power, and the layer's multiply-adds in the runs measured."""

    from_input: float
    from_weight: float
    multiply_adds: float
    #: The noise in each safer form, by its name.
    safer: dict[str, float]

    @property
    def noise(self) -> float:
        return self.from_input + self.from_weight


def as_quantized(plan: Plan, layer: Layer, whole: Array, rows: Array) -> Array:
    """`rows`, taken from the input `whole`, as they are once the layer has rounded them."""
    form = plan.nodes[layer.name]
    if form.mode not in (Mode.STATIC, Mode.DYNAMIC):
        return rows
    if form.rows is not None:
        return form.rows.rounded(rows)
    # Until the plan is settled, this one sample's range stands in for a calibrated one.
    fixed = plan.activations.get(name_of(layer.input)) if form.mode is Mode.STATIC else None
    scale = fixed or TensorScale.covering(form.activation.grid, whole.min(), whole.max())
    levels = scale.grid.round(rows, scale.scale, scale.zero_point)
    rounded: Array = (levels - scale.zero_point) * scale.scale
    return rounded


def _rounded(stack: Array, spec: WeightSpec) -> Array:
    return round_weight(stack.reshape(-1, stack.shape[-1]), spec).dequantize().reshape(stack.shape)


def _some_channels(plan: Plan, layer: Layer) -> tuple[Array, Array]:
    """A few rows of the weight, exact and as planned, each as [groups, rows, columns]."""
    step = -(-layer.rows // layer.groups // _OUTPUT_CHANNELS)
    channels = np.arange(layer.rows).reshape(layer.groups, -1)[:, ::step]
    exact = layer.matrix()[channels]
    spec = plan.weight_spec(layer)
    assert spec is not None
    # Rows with scales of their own are rounded alone, since a head has very many others.
    if spec.per_channel and not plan.has_weight(layer, spec):
        return exact, _rounded(exact, spec)
    return exact, plan.weight(layer).of_rows(channels.ravel()).dequantize().reshape(exact.shape)


def estimate(
    plan: Plan, layer: Layer, sampled: SampledInput, menu: Collection[str] = SAFER
) -> Estimate:
    """Estimate a Conv's or a matrix product's noise, as planned and in the forms of `menu`.

    Args:
        plan: It has the layer's form.
        layer: The layer.
        sampled: Some rows of its input.
        menu: The names of the other forms.
    """
    if not sampled.rows:
        return estimate_from_weight(plan, layer, menu)
    runs = zip(sampled.extremes, sampled.rows, strict=True)
    seen = np.concatenate([as_quantized(plan, layer, *run) for run in runs], axis=1)
    rows = np.concatenate(sampled.rows, axis=1)
    exact, rounded = _some_channels(plan, layer)

    def power(inputs: Array, weight: Array) -> Array:
        total: Array = np.square(inputs @ weight.transpose(0, 2, 1), dtype=float).sum(axis=(0, 2))
        return total

    # Row by row, or one token with huge activations would hide the damage to all the others.
    signal = power(rows, exact)
    typical = (signal + np.median(signal)) / 2 + 1e-30

    def noise(inputs: Array, weight: Array) -> float:
        return float(np.mean(power(inputs, weight) / typical))

    def noise_in(form: NodePlan) -> float:
        if form.weight is None:
            return 0.0
        total = noise(rows, _rounded(exact, form.weight) - exact)
        if form.storage is WeightFormat.MatMulNBits:  # which rounds its input by blocks
            blocks = WeightSpec(Grid(QuantType.QInt8, True), group_size=form.weight.group_size)
            total += noise(_rounded(rows, blocks) - rows, exact)
        return total

    forms = safer_forms(layer, plan.nodes[layer.name], plan.target, menu)
    safer = {name: noise_in(form) for name, form in forms.items()}
    work = sampled.positions * layer.size
    return Estimate(noise(seen - rows, exact), noise(rows, rounded - exact), work, safer)


def estimate_from_weight(plan: Plan, layer: Layer, menu: Collection[str] = SAFER) -> Estimate:
    """For a table, or without samples: as if every input channel were equally loud."""
    now = plan.nodes[layer.name]
    exact = layer.matrix()
    exact = exact[:: -(-len(exact) // (4 * _OUTPUT_CHANNELS))]
    signal = np.square(exact, dtype=float).sum() + 1e-30

    def noise_in(form: NodePlan) -> float:
        error = 0 if form.weight is None else _rounded(exact, form.weight) - exact
        return float(np.square(error, dtype=float).sum() / signal)

    forms = safer_forms(layer, now, plan.target, menu)
    return Estimate(0.0, noise_in(now), 0.0, {name: noise_in(f) for name, f in forms.items()})
