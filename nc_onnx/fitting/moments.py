"""Collect the means and Hessians of layers' inputs, one block of the model at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from nc_onnx.calibration.blocks import BLOCK_BYTES, BUFFERED_ROWS, by_depth, by_memory, walk
from nc_onnx.calibration.rows import input_rows
from nc_onnx.fitting.context import Context
from nc_onnx.numerics.grid import Array
from nc_onnx.numerics.weights import WeightSpec
from nc_onnx.ops.layers import Layer, LayerKind
from nc_onnx.precision.estimate import as_quantized

_ROWS_PER_COLUMN = 4
_FEWEST_ROWS = 8192
_FEWEST_PATCHES = 6000
_BUFFERED_VALUES = 40 << 20
# A Hessian is kept whole if it is small, or if its layer is shaped like those of language models.
# Otherwise only blocks on its diagonal are kept.
_SMALL_HESSIAN = 6144**2
_WIDEST_RATIO = 8
_WIDEST = 20_000
_BLOCK_VALUES = 16 << 20
_NARROWEST = 32


@dataclass(eq=False)
class Moments:
    """The first and second moments of a layer's input rows, for each group of a Conv.

    Attributes:
        ranges: The ranges of columns whose products are summed. It is empty if only means are
            wanted.
        count: The number of rows seen.
        total: The sum of the rows, of the shape [groups, columns].
        float_total: The same sum over the float model's rows.
    """

    ranges: list[slice]
    count: int = 0
    total: Array = field(default_factory=lambda: np.zeros(()))
    float_total: Array = field(default_factory=lambda: np.zeros(()))
    _products: list[Array] = field(default_factory=list)
    _drifts: list[Array] = field(default_factory=list)
    _flushed: int = 0
    _waiting: list[tuple[Array, Array]] = field(default_factory=list)

    def add(self, rows: Array, float_rows: Array) -> None:
        """Add input rows, unless they are not finite.

        Args:
            rows: The rows, as [groups, rows, columns].
            float_rows: The same rows in the float model. It is `rows` itself if those are float's.
        """
        sums = rows.sum(1, dtype=np.float64)
        if not rows.size or not np.isfinite(sums).all():
            return
        self.count += rows.shape[1]
        self.total = self.total + sums
        self.float_total = self.float_total + (sums if float_rows is rows else float_rows.sum(1))
        if self.ranges:
            self._waiting.append((rows, float_rows))
            most = min(BUFFERED_ROWS, _BUFFERED_VALUES // rows[:, 0].size)
            if self.count - self._flushed >= most:
                self._flush()

    def _flush(self) -> None:
        waiting = self._waiting
        self._waiting = []
        self._flushed = self.count
        for index, columns in enumerate(self.ranges):
            rows = np.concatenate([part[..., columns] for part, _ in waiting], axis=1)
            others = [(self._products, rows)]
            if waiting[0][0] is not waiting[0][1]:
                exact = np.concatenate([part[..., columns] for _, part in waiting], axis=1)
                others.append((self._drifts, exact - rows))
            for sums, other in others:
                # The property `blocks` checks whether the sums are finite.
                with np.errstate(over="ignore", invalid="ignore"):
                    products = rows.transpose(0, 2, 1) @ other
                if index < len(sums):
                    sums[index] += products
                else:
                    sums.append(products)

    @property
    def blocks(self) -> list[tuple[slice, Array]]:
        """The Hessian's diagonal blocks, each with its range of columns.

        The Hessian is the sum of the rows' outer products. There is one block unless the layer is
        wide, and none if no finite rows were seen.
        """
        if self._waiting:
            self._flush()
        usable = all(np.isfinite(np.einsum("gkk->", block)) for block in self._products)
        return list(zip(self.ranges, self._products, strict=False)) if usable else []

    def corrected(self, matrix: Array, damping: float) -> Array:
        """Solve for the weights that give the float model's outputs on the quantized inputs.

        Args:
            matrix: The float weight, with a row for each output channel.
            damping: What is added to the Hessian's diagonal.

        Returns:
            The least-squares solution. It equals `matrix` unless the moments were collected with
            `quantized=True`.
        """
        result = np.array(matrix)
        for (columns, hessian), drift in zip(self.blocks, self._drifts, strict=False):
            own = matrix[:, columns].reshape(len(hessian), -1, hessian.shape[1])
            damped = hessian + damping * np.eye(hessian.shape[1], dtype=hessian.dtype)
            change = np.linalg.solve(damped, drift @ own.transpose(0, 2, 1))
            result[:, columns] += change.transpose(0, 2, 1).reshape(len(matrix), -1)
        return result if np.isfinite(result).all() else matrix

    @property
    def hessian(self) -> Array | None:
        """The whole Hessian, or None if there is none or it comes in several `blocks`."""
        return blocks[0][1] if len(blocks := self.blocks) == 1 else None


def _column_ranges(layer: Layer, spec: WeightSpec | None, slices: int) -> list[slice]:
    """Split the columns into at least `slices` ranges, so that memory is linear in the layer."""
    columns = layer.columns
    rows = layer.rows // layer.groups
    is_ordinary = columns <= min(_WIDEST_RATIO * rows, _WIDEST)
    if not is_ordinary and layer.groups * columns**2 > _SMALL_HESSIAN:
        fitting = max(_BLOCK_VALUES, layer.size) // (layer.groups * columns)
        slices = max(slices, -(-columns // max(fitting, _NARROWEST)))
    # Weights that share a scale stay in one range, unless the whole row shares one.
    unit = spec.group_width(columns) % columns or 1 if spec else 1
    width = -(-columns // (slices * unit)) * unit
    return [slice(start, min(start + width, columns)) for start in range(0, columns, width)]


def fittable(context: Context, layer: Layer) -> bool:
    """Return whether a layer's rounding can be fitted to its inputs.

    That holds for a Conv, MatMul or Gemm whose weight is planned as integers. A weight that is also
    an embedding table is excluded, since rounding that suits its product would hurt the lookups.

    Args:
        context: The context of the running step.
        layer: The layer.
    """
    is_product = layer.kind in (LayerKind.CONV, LayerKind.LINEAR)
    return is_product and not layer.is_tied and context.plan.weight_spec(layer) is not None


def _reading(context: Context, layer: Layer, quantized: bool) -> Hashable:
    """A key that is equal for layers whose input rows are the same."""
    attributes = layer.node.attributes
    geometry = [(key, str(attributes[key].value)) for key in sorted(attributes) if key != "transB"]
    mode = context.plan.nodes[layer.name].mode if quantized else None
    return layer.input, layer.shape[2:], tuple(geometry), mode


def _rows(
    context: Context, layer: Layer, arrays: list[list[Array]], limit: int, seed: int
) -> Iterator[list[Array]]:
    """For each run of the layer, the float model's rows and then any quantized model's."""
    for exact, *seen in zip(*arrays, strict=False):
        if exact.size and all(array.shape == exact.shape for array in seen):
            rounded = (
                as_quantized(context.plan, layer, a, input_rows(layer, a, limit, seed))
                for a in seen
            )
            yield [input_rows(layer, exact, limit, seed), *rounded]


def layer_moments(
    context: Context,
    algorithm: str,
    layers: Iterable[Layer],
    *,
    quantized: bool = False,
    second_order: bool = True,
    one_at_a_time: bool = False,
    slices: Callable[[Layer], int] = lambda layer: 1,
) -> Iterator[tuple[Layer, Moments]]:
    """Run the samples, and collect the moments of each layer's input.

    Args:
        context: The context of the running step.
        algorithm: The algorithm's name, for progress and for errors.
        layers: The layers, in graph order. `fittable` says which are suitable.
        quantized: Whether the inputs are those of the model as planned so far. What the caller does
            to one layer then reaches the next.
        second_order: Whether Hessians are collected, and not only sums.
        one_at_a_time: Whether only one input's Hessian is held at a time, to save memory. It does
            not apply with `quantized`.
        slices: Gives the least number of blocks that a layer's Hessian is split into.

    Yields:
        Each layer with its `Moments`. Layers that read the same rows share one. Without
        `quantized`, all uses of a shared weight add to one, which is yielded with the last of them
        only.
    """
    layers = list(layers)
    blocks = (
        by_depth(context.model, layers)
        if quantized
        else by_memory(layers, second_order, 0 if one_at_a_time else BLOCK_BYTES)
    )
    sweeps = [context.sweep(algorithm, quantized=q) for q in (False, True)[: 1 + quantized]]
    sample_count = len(context.require_samples(algorithm))
    ranges = {
        x: _column_ranges(x, context.plan.weight_spec(x), slices(x)) if second_order else []
        for x in layers
    }
    width = {layer: own[0].stop if own else layer.columns for layer, own in ranges.items()}
    weight_of = {layer: (layer.key, layer.groups, width[layer]) for layer in layers}
    uses = Counter(() if quantized else weight_of.values())
    shared = {key: Moments(ranges[x]) for x, key in weight_of.items() if uses[key] > 1}
    for block, samples in walk(blocks, sweeps, algorithm):
        readers: dict[Hashable, tuple[Layer, Moments]] = {}
        moments = {}
        for layer in block:
            own = shared.get(weight_of[layer])
            key = layer if own else (_reading(context, layer, quantized), width[layer])
            moments[layer] = readers.setdefault(key, (layer, own or Moments(ranges[layer])))[1]
        for seed, inputs in enumerate(samples):
            for layer, sums in readers.values():
                fewest = _FEWEST_PATCHES if layer.kind is LayerKind.CONV else _FEWEST_ROWS
                wanted = max(fewest, _ROWS_PER_COLUMN * width[layer])
                for rows in _rows(context, layer, inputs[layer], wanted // sample_count + 1, seed):
                    sums.add(rows[-1], rows[0])
        readers.clear()
        for layer in block:
            uses[weight_of[layer]] -= 1
            sums = moments.pop(layer)
            if uses[weight_of[layer]] <= 0:
                shared.pop(weight_of[layer], None)
                yield layer, sums
