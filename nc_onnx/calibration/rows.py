"""Turn a layer's input into the rows that its weight matrix multiplies (im2col for a Conv)."""

from __future__ import annotations

import functools
import math

import numpy as np

from nc_onnx.numerics.grid import Array
from nc_onnx.ops.layers import Layer, LayerKind


def input_rows(layer: Layer, array: Array, limit: int, seed: int) -> Array:
    """Return rows of a layer's input, each of which `layer.matrix()` maps to one output position.

    Args:
        layer: A Conv, MatMul or Gemm layer. A Conv's rows are the patches under its kernel.
        array: A value of the layer's input.
        limit: The most rows to return. If there are more, a random subset is taken.
        seed: The seed of that subset.

    Returns:
        An array of the shape [groups, rows, columns].
    """
    if layer.kind is LayerKind.CONV:
        return _patches(layer, array, limit, seed)
    rows = np.moveaxis(array, layer.input_axis, -1).reshape(-1, layer.columns)
    return (rows if len(rows) <= limit else rows[_pick(len(rows), limit, seed)])[None]


# The layers of one block ask for the same few subsets.
@functools.lru_cache(maxsize=32)
def _pick(count: int, limit: int, seed: int) -> Array:
    if count <= limit:
        return np.arange(count)
    return np.sort(np.random.default_rng(seed).choice(count, limit, replace=False))


def _padding(layer: Layer, sizes: Array, reach: Array, strides: Array) -> Array:
    attributes = layer.node.attributes
    mode = attributes.get_string("auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        return np.reshape(attributes.get_ints("pads", [0] * 2 * len(sizes)), (2, -1)).T
    total = np.maximum((-(-sizes // strides) - 1) * strides + reach - sizes, 0)
    halves = np.stack([total // 2, total - total // 2], axis=1)
    return halves if mode == "SAME_UPPER" else halves[:, ::-1]


def _patches(layer: Layer, array: Array, limit: int, seed: int) -> Array:
    kernel = np.array(layer.shape[2:])
    attributes = layer.node.attributes
    strides = np.array(attributes.get_ints("strides", [1] * len(kernel)))
    dilations = np.array(attributes.get_ints("dilations", [1] * len(kernel)))
    reach = (kernel - 1) * dilations + 1
    sizes = np.array(array.shape[2:])
    padding = _padding(layer, sizes, reach, strides)
    positions = (len(array), *((sizes + padding.sum(1) - reach) // strides + 1))
    batch, *where = np.unravel_index(_pick(math.prod(positions), limit, seed), positions)
    corners = where * strides[:, None] - padding[:, :1]
    taps = np.indices(layer.shape[2:]).reshape(len(kernel), -1) * dilations[:, None]
    # The axes of `points` are the spatial axis, the kernel position and the row. All channels are
    # read at the same points, so they need no indices of their own.
    points = taps[:, :, None] + corners[:, None]
    flat = np.ravel_multi_index((batch, *points), (len(array), *sizes), mode="clip")
    by_channel = array.swapaxes(0, 1).reshape(array.shape[1], -1)
    patches = by_channel.take(flat, axis=1, mode="clip")
    patches[:, ((points < 0) | (points >= sizes[:, None, None])).any(axis=0)] = 0
    return patches.reshape(layer.groups, layer.columns, -1).transpose(0, 2, 1)
