"""Measure how much noise quantization adds to each layer's own output."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nc_onnx.plugin import Array, Context, Layer, input_rows, name_of, track

from ._moments import as_quantized, blocks_by_memory

_SAMPLES = 4
_ROWS_PER_SAMPLE = 96
_OUTPUT_CHANNELS = 128


@dataclass(frozen=True)
class LayerError:
    """Noise over signal, in power, and the layer's multiply-adds in the runs measured."""

    from_input: float
    from_weight: float
    work: float


def _row_count(layer: Layer, array: Array) -> float:
    strides = layer.node.attributes.get_ints("strides", [1])
    channels = array.shape[layer.input_axis]
    return float(array.size / channels / np.prod(strides))


def _measure(
    context: Context, layer: Layer, arrays: list[tuple[Array, Array]], work: float
) -> LayerError:
    rows, seen = (np.concatenate(part, axis=1) for part in zip(*arrays, strict=True))
    step = -(-layer.rows // layer.groups // _OUTPUT_CHANNELS)
    exact, rounded = (
        matrix.reshape(layer.groups, -1, layer.columns)[:, ::step].transpose(0, 2, 1)
        for matrix in (layer.matrix(), context.plan.weight(layer).dequantize())
    )
    signal, from_input, from_weight = (
        np.square(inputs @ weight, dtype=np.float64).sum(axis=(0, 2))
        for inputs, weight in ((rows, exact), (seen - rows, exact), (rows, rounded - exact))
    )
    # Row by row, or one token with huge activations would hide the damage to all the others.
    typical = (signal + np.median(signal)) / 2 + 1e-30
    return LayerError(
        float(np.mean(from_input / typical)), float(np.mean(from_weight / typical)), work
    )


def layer_errors(context: Context, layers: list[Layer]) -> dict[Layer, LayerError]:
    """Layers that the samples do not reach are left out."""
    sweep = context.sweep(
        "mixed_precision", samples=context.few_samples("mixed_precision", _SAMPLES)
    )
    errors = {}
    for block in track(list(blocks_by_memory(layers, second_order=False)), "Measuring layers"):
        taken: dict[Layer, list[tuple[Array, Array]]] = {layer: [] for layer in block}
        work = dict.fromkeys(block, 0.0)
        for seed, readings in enumerate(sweep.advance([layer.input for layer in block])):
            for layer in block:
                for array in readings.get(name_of(layer.input), ()):
                    if array.size and np.isfinite(array.sum()):
                        work[layer] += _row_count(layer, array) * layer.size
                        if len(taken[layer]) < 4 * _SAMPLES:
                            rows = input_rows(layer, array, _ROWS_PER_SAMPLE, seed)
                            taken[layer].append((rows, as_quantized(context, layer, array, rows)))
        errors.update({x: _measure(context, x, taken[x], work[x]) for x in block if taken[x]})
    sweep.finish()
    return errors
