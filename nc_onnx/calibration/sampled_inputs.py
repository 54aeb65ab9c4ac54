"""Take a few rows of each layer's input, once for all the estimates that read them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from nc_onnx.calibration.blocks import Walk
from nc_onnx.calibration.rows import input_rows
from nc_onnx.graph.values import name_of
from nc_onnx.numerics.grid import Array
from nc_onnx.ops.layers import Layer, LayerKind
from nc_onnx.runtime.spool import KeyedSpool

#: The batches that estimates and measurements within a search use.
FEW_SAMPLES = 4
_ROWS_PER_RUN = 96
# A layer inside a loop runs many times for one batch.
_RUNS_PER_BATCH = 4


@dataclass
class SampledInput:
    """Some of a layer's input. A layer that the samples do not reach has no rows.

    Attributes:
        rows: For each run of the layer, some finite rows as [groups, rows, columns].
        extremes: For each of those runs, the least and the greatest value of its whole input.
        positions: How many rows the layer multiplied in all of its runs.
    """

    rows: list[Array]
    extremes: list[Array]
    positions: float = 0.0

    def add(self, layer: Layer, arrays: list[Array], seed: int) -> None:
        """Take rows from the values that the layer's input had for one batch."""
        arrays = [array for array in arrays if array.size]
        strides = np.prod(layer.node.attributes.get_ints("strides", [1]))
        self.positions += sum(x.size / x.shape[layer.input_axis] / strides for x in arrays)
        for array in arrays[:_RUNS_PER_BATCH]:
            rows = input_rows(layer, array, _ROWS_PER_RUN, seed)
            extremes = np.array([array.min(), array.max()])
            if not np.isfinite(extremes).all():
                rows = rows[:, np.isfinite(rows).all(axis=(0, 2))]
                extremes = np.array([rows.min(initial=0), rows.max(initial=0)])
            if rows.size:
                self.rows.append(rows)
                self.extremes.append(extremes)


class InputStore:
    """The rows of the latest pass over the model. They wait in a temporary file."""

    def __init__(self, in_memory: bool) -> None:
        self._in_memory = in_memory
        self._entries = KeyedSpool(in_memory)

    def has(self, layer: Layer, origin: Hashable) -> bool:
        """Return whether there are rows for a layer, from the same `origin` as `fill` was given."""
        return _key(layer, origin) in self._entries

    def read(self, origins: Mapping[Layer, Hashable]) -> Iterator[tuple[Layer, SampledInput]]:
        """Yield each layer with the rows that it has now, even if they are replaced meanwhile."""
        entries = self._entries
        return ((x, SampledInput(**entries[_key(x, origin)])) for x, origin in origins.items())

    def fill(self, blocks: Walk, origins: Mapping[Layer, Hashable]) -> None:
        """Replace all rows by those of a new pass.

        Args:
            blocks: The pass.
            origins: For each of its layers, all that its input's values depend on.
        """
        self._entries = KeyedSpool(self._in_memory)
        for block, samples in blocks:
            readers = {_key(layer, origins[layer]): layer for layer in block}
            taken = {key: SampledInput([], []) for key in readers}
            for seed, inputs in enumerate(samples):
                for key, layer in readers.items():
                    taken[key].add(layer, inputs[layer][0], seed)
            for key, sampled in taken.items():
                self._entries[key] = vars(sampled)


def _key(layer: Layer, origin: Hashable) -> Hashable:
    """Matrix products that read one tensor share its rows. A Conv has patches of its own."""
    reading = layer.name if layer.kind is LayerKind.CONV else layer.input_axis
    return name_of(layer.input), reading, origin
