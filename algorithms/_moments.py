"""Collect the moments of layers' inputs, one block of the model at a time."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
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

_BLOCK_BYTES = 160 << 20
# Rows wait until there are this many. BLAS's threads spin after each call, and would slow
# onnxruntime down if the two took turns often.
_BUFFERED_ROWS = 8500
_ROWS_PER_COLUMN = 4
_FEWEST_ROWS = 8192
_FEWEST_PATCHES = 6000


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
        with np.errstate(over="ignore", invalid="ignore"):  # `hessian` checks the outcome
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
    if plan.mode not in (Mode.STATIC, Mode.DYNAMIC):
        return rows
    # Until the plan is settled, this one sample's range stands in for a calibrated one.
    fixed = context.plan.activations.get(name_of(layer.input)) if plan.mode is Mode.STATIC else None
    scale = fixed or TensorScale.covering(plan.activation.grid, whole.min(), whole.max())
    levels = scale.grid.round(rows, scale.scale, scale.zero_point)
    rounded: Array = (levels - scale.zero_point) * scale.scale
    return rounded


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


def _rows(
    context: Context, layer: Layer, arrays: list[list[Array]], limit: int, seed: int
) -> Iterator[list[Array]]:
    """For each run of the layer: the float model's rows, then any quantized model's same ones."""
    for exact, *seen in zip(*arrays, strict=False):
        if exact.size and all(array.shape == exact.shape for array in seen):
            rounded = (
                as_quantized(context, layer, a, input_rows(layer, a, limit, seed)) for a in seen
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
    """Each layer with the moments of its input. Layers that read the same rows share them.

    With `quantized`, the inputs are those of the model as planned so far, so what the caller does
    about one layer reaches the next. Without, all uses of a shared weight add to one Moments,
    which comes with the last of them. `slices` cuts an ungrouped layer's columns into groups.
    """
    layers = list(layers)
    blocks = list(
        _by_depth(context, layers)
        if quantized
        else blocks_by_memory(layers, second_order, 0 if one_at_a_time else _BLOCK_BYTES)
    )
    sweeps = [context.sweep(algorithm, quantized=q) for q in (False, True)[: 1 + quantized]]
    sample_count = len(context.require_samples(algorithm))
    weight_of = {layer: (layer.key, layer.groups, slices(layer)) for layer in layers}
    uses = Counter(() if quantized else weight_of.values())
    shared = {key: Moments(second_order) for key, count in uses.items() if count > 1}
    for block in track(blocks, algorithm):
        readers: dict[Hashable, tuple[Layer, Moments]] = {}
        moments = {}
        for layer in block:
            own = shared.get(weight_of[layer])
            key = layer if own else (_reading(context, layer, quantized), slices(layer))
            moments[layer] = readers.setdefault(key, (layer, own or Moments(second_order)))[1]
        values = [layer.input for layer in block]
        for seed, readings in enumerate(zip(*(s.advance(values) for s in sweeps), strict=True)):
            for layer, sums in readers.values():
                fewest = _FEWEST_PATCHES if layer.kind is LayerKind.CONV else _FEWEST_ROWS
                wanted = max(fewest, _ROWS_PER_COLUMN * layer.columns // slices(layer))
                arrays = [reading.get(name_of(layer.input), []) for reading in readings]
                for rows in _rows(context, layer, arrays, wanted // sample_count + 1, seed):
                    if (count := slices(layer)) > 1:
                        rows = [np.stack(np.hsplit(part[0], count)) for part in rows]
                    sums.add(rows[-1], rows[0])
        readers.clear()
        for layer in block:
            uses[weight_of[layer]] -= 1
            sums = moments.pop(layer)
            if uses[weight_of[layer]] <= 0:
                shared.pop(weight_of[layer], None)
                yield layer, sums
    for sweep in sweeps:
        sweep.finish()
