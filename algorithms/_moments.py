"""Collect the moments of layers' inputs, one block of the model at a time."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from nc_onnx.plugin import (
    Array,
    Context,
    Layer,
    LayerKind,
    Mode,
    TensorScale,
    input_rows,
    name_of,
    reads,
    subgraphs_of,
    track,
)

_BLOCK_BYTES = 96 << 20
# Rows wait until there are this many, because BLAS is slow on few.
_BUFFERED_ROWS = 2048
_ROWS_PER_COLUMN = 4
_FEWEST_ROWS = 8192


@dataclass(eq=False)
class Moments:
    """Sums over input rows, per Conv group. `float_total` is the float model's `total`."""

    second_order: bool
    count: int = 0
    total: Array = field(default_factory=lambda: np.zeros(()))
    float_total: Array = field(default_factory=lambda: np.zeros(()))
    _products: Array | None = None
    _waiting: list[Array] = field(default_factory=list)

    def add(self, rows: Array, float_rows: Array) -> None:
        sums = rows.sum(1, dtype=np.float64)
        if not rows.size or not np.isfinite(sums).all():
            return
        self.count += rows.shape[1]
        self.total = self.total + sums
        self.float_total = self.float_total + (sums if float_rows is rows else float_rows.sum(1))
        if self.second_order:
            self._waiting.append(rows)
            if sum(part.shape[1] for part in self._waiting) >= _BUFFERED_ROWS:
                self._flush()

    def _flush(self) -> None:
        rows = np.concatenate(self._waiting, axis=1)
        self._waiting.clear()
        products = rows.transpose(0, 2, 1) @ rows
        if self._products is None:
            self._products = products
        else:
            self._products += products

    @property
    def hessian(self) -> Array | None:
        """The sum of the rows' outer products, or None if no finite rows were seen."""
        if self._waiting:
            self._flush()
        usable = self._products is not None and np.isfinite(np.einsum("gkk->", self._products))
        return self._products if usable else None


def fittable(context: Context, layer: Layer) -> bool:
    """A tied weight is also an embedding, which rounding fitted to its other use would hurt."""
    is_product = layer.kind in (LayerKind.CONV, LayerKind.LINEAR)
    return is_product and not layer.is_tied and context.plan.weight_spec(layer) is not None


def as_quantized(context: Context, layer: Layer, whole: Array, rows: Array) -> Array:
    """`rows`, taken from the input `whole`, as the layer's kernel will see them."""
    plan = context.plan.nodes[layer.name]
    if plan.mode is Mode.DYNAMIC:
        scale = TensorScale.covering(plan.activation.grid, whole.min(), whole.max())
    elif plan.mode is Mode.STATIC:
        scale = context.plan.activations[name_of(layer.input)]
    else:
        return rows
    levels = scale.grid.round(rows, scale.scale, scale.zero_point)
    return (levels - scale.zero_point) * scale.scale


def _reading(context: Context, layer: Layer, quantized: bool) -> Hashable:
    """Equal for layers whose input rows are the same."""
    attributes = layer.node.attributes
    geometry = [(key, str(attributes[key].value)) for key in sorted(attributes) if key != "transB"]
    mode = context.plan.nodes[layer.name].mode if quantized else None
    return layer.input, layer.shape[2:], tuple(geometry), mode


def blocks_by_memory(
    layers: list[Layer], second_order: bool = True, block_bytes: int = _BLOCK_BYTES
) -> Iterator[list[Layer]]:
    """Runs of layers whose weights and Hessians fit in `block_bytes`, or that share one input."""
    block: list[Layer] = []
    size = 0
    for layer in layers:
        is_new_input = not block or block[-1].input is not layer.input
        hessian = layer.groups * layer.columns * (layer.columns + _BUFFERED_ROWS)
        cost = 4 * (layer.size + hessian * (is_new_input and second_order))
        if block and is_new_input and size + cost > block_bytes:
            yield block
            block, size = [], 0
        block.append(layer)
        size += cost
    if block:
        yield block


def _by_depth(context: Context, layers: list[Layer]) -> Iterator[list[Layer]]:
    """Sets of layers that depend only on those of earlier sets."""
    chosen = {layer.node for layer in layers}
    depth: dict[object, int] = {}
    nested: dict[object, int] = {}
    for node in context.model.graph:
        own = max((depth.get(value.producer(), 0) for value in reads(node)), default=0)
        inside = [node, *(inner for body in subgraphs_of(node) for inner in body.all_nodes())]
        nested.update(dict.fromkeys(inside, own))
        depth[node] = own + (not chosen.isdisjoint(inside))
    ordered = sorted(layers, key=lambda layer: nested[layer.node])
    for _, wave in itertools.groupby(ordered, key=lambda layer: nested[layer.node]):
        yield list(wave)


def layer_moments(
    context: Context,
    algorithm: str,
    layers: Iterable[Layer],
    *,
    quantized: bool = False,
    second_order: bool = True,
    one_at_a_time: bool = False,
) -> Iterator[tuple[Layer, Moments]]:
    """Each layer with the moments of its input. Layers that read the same rows share them.

    With `quantized`, the inputs are those of the model as planned so far, so what the caller does
    about one layer reaches the next. Without, all uses of a shared weight add to one Moments,
    which comes with the last of them.
    """
    layers = list(layers)
    blocks = list(
        _by_depth(context, layers)
        if quantized
        else blocks_by_memory(layers, second_order, 0 if one_at_a_time else _BLOCK_BYTES)
    )
    sweeps = [context.sweep(algorithm, quantized=q) for q in (False, True)[: 1 + quantized]]
    sample_count = len(context.require_samples(algorithm))
    uses = Counter(() if quantized else ((layer.key, layer.groups) for layer in layers))
    shared = {key: Moments(second_order) for key, count in uses.items() if count > 1}
    for block in track(blocks, algorithm):
        readers: dict[Hashable, tuple[Layer, Moments]] = {}
        moments = {}
        for layer in block:
            own = shared.get((layer.key, layer.groups))
            key = layer if own else _reading(context, layer, quantized)
            moments[layer] = readers.setdefault(key, (layer, own or Moments(second_order)))[1]
        values = [layer.input for layer in block]
        for seed, readings in enumerate(zip(*(s.advance(values) for s in sweeps), strict=True)):
            for layer, sums in readers.values():
                limit = max(_FEWEST_ROWS, _ROWS_PER_COLUMN * layer.columns) // sample_count + 1
                arrays = (reading.get(name_of(layer.input), ()) for reading in readings)
                for exact, *seen in zip(*arrays, strict=False):
                    if exact.size and all(array.shape == exact.shape for array in seen):
                        rows = float_rows = input_rows(layer, exact, limit, seed)
                        for array in seen:
                            rows = as_quantized(
                                context, layer, array, input_rows(layer, array, limit, seed)
                            )
                        sums.add(rows, float_rows)
        readers.clear()
        for layer in block:
            uses[layer.key, layer.groups] -= 1
            sums = moments.pop(layer)
            if uses[layer.key, layer.groups] <= 0:
                shared.pop((layer.key, layer.groups), None)
                yield layer, sums
    for sweep in sweeps:
        sweep.close()
