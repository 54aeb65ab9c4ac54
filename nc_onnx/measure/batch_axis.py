"""Find where an output keeps its samples, so that every rule can take them along axis 0.

A model may give time first, flatten its batch, or squeeze a batch of one away. Its columns would
then be taken for samples, and could cover for each other.
"""

from __future__ import annotations

import numpy as np

from nc_onnx.measure.origins import head_widths
from nc_onnx.measure.rules.base import Output, samples_in
from nc_onnx.numerics.grid import Array


def batch_axis(output: Output) -> int | None:
    """Return the axis along which the model gives its samples, or None if it has lost that axis."""
    examples = output.examples
    if any(example.ndim != output.ndim for example in examples):
        return 0
    counts = [samples_in(feed, output.signature) for feed in output.feeds]
    axes = [axis for axis in range(output.ndim) if [e.shape[axis] for e in examples] == counts]
    if max(counts) > 1:
        # An axis may be as long as the batch by chance, unless the batches differ in size.
        if len(set(counts)) == 1:
            axes = _by_structure(output, axes, counts[0])
        if axes:
            return axes[0]
        return None if rows_per_sample(output) else 0
    if 0 in axes or _follows_a_list(output):
        return 0
    return 1 if output.ndim == 3 and 1 in axes else None


def _by_structure(output: Output, axes: list[int], count: int) -> list[int]:
    """Return those of `axes` that the graph allows to be the batch, the likeliest first."""
    lead = output.signature.lead
    batch = lead.shape[lead.batch_axis] if lead and lead.shape else None
    declared = output.value.shape
    if isinstance(batch, str) and declared is not None and len(declared) == output.ndim:
        if named := [axis for axis in axes if batch and str(declared[axis]) == batch]:
            return named
        axes = [axis for axis in axes if declared.is_dynamic(axis)]
        if declared.is_static(0):
            return axes
    # A table whose rows are a multiple of the samples has been flattened, and ends in its columns.
    widths = head_widths(output.value)
    is_flattened = output.shape[0] % count == 0 and output.shape[0] not in widths
    ends_in_columns = is_flattened or count in widths
    return [axis for axis in axes if not (axis == output.ndim - 1 > 0 and ends_in_columns)]


def rows_per_sample(output: Output) -> int | None:
    """Return how many entries of axis 0 each sample has, if the batch is flattened into it."""
    counts = [samples_in(feed, output.signature) for feed in output.feeds]
    shares = {len(example) / count for example, count in zip(output.examples, counts, strict=True)}
    share = shares.pop()
    is_even = not shares and share.is_integer()
    return int(share) if is_even and share > 1 and max(counts) > 1 else None


def _follows_a_list(output: Output) -> bool:
    """Return whether axis 0 is as long as an input with one axis, such as a batch of ids."""
    lengths = [example.shape[:1] for example in output.examples]
    lists = (name for name, given in output.feeds[0].items() if np.ndim(given) == 1)
    return any([np.shape(feed.get(name, ())) for feed in output.feeds] == lengths for name in lists)


def batch_first(axis: int | None, rows: int | None, tensor: Array) -> Array:
    """Return the tensor with its samples along axis 0.

    Args:
        axis: The output's `batch_axis`.
        rows: Its `rows_per_sample`.
        tensor: What a model gave for one batch.
    """
    if axis is None:
        if rows and not len(tensor) % rows:
            return tensor.reshape(len(tensor) // rows, rows, *tensor.shape[1:])
        return tensor[None]
    return np.moveaxis(tensor, axis, 0) if 0 < axis < tensor.ndim else tensor
