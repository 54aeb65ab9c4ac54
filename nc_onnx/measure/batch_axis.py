"""Find where an output keeps its samples, so that every rule can take them along axis 0."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from nc_onnx.interface.signature import Signature
from nc_onnx.measure.rules.base import samples_in
from nc_onnx.numerics.grid import Array


def batch_first(
    tensors: Sequence[Array], feeds: Sequence[Mapping[str, Any]], signature: Signature
) -> Callable[[Array], Array]:
    """Return a function that puts an output's samples on axis 0.

    A model may give time first, or squeeze a batch of one away. Its columns would then be taken
    for samples, and could cover for each other.

    Args:
        tensors: What the float model gave for some batches.
        feeds: Those batches.
        signature: The model's inputs.
    """
    counts = [samples_in(feed, signature) for feed in feeds]
    rank = tensors[0].ndim
    if any(tensor.ndim != rank for tensor in tensors):
        return np.asarray
    axes = [axis for axis in range(rank) if [t.shape[axis] for t in tensors] == counts]
    if axes[:1] == [0]:
        return np.asarray
    if max(counts) > 1:
        return partial(_moved, axes[0]) if axes else np.asarray
    if rank == 3 and 1 in axes:
        return partial(_moved, 1)
    # An input with one axis, such as a list of ids, may be a batch though it counts as one sample.
    lists = [name for name, given in feeds[0].items() if np.ndim(given) == 1]
    for name in lists:
        if [np.shape(feed.get(name, ())) for feed in feeds] == [t.shape[:1] for t in tensors]:
            return np.asarray
    return partial(np.expand_dims, axis=0)


def _moved(axis: int, tensor: Array) -> Array:
    return np.moveaxis(tensor, axis, 0) if tensor.ndim > axis else tensor
