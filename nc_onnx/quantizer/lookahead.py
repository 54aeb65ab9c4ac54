"""Round the next layers' weights in threads, while the nodes of this one are being written."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import onnx_ir as ir

from nc_onnx.numerics.weights import QuantizedWeight, round_weight
from nc_onnx.ops.layers import Layer, find_layers
from nc_onnx.quantizer.plan import Plan, WeightKey

_THREADS = 2
# Smaller weights are rounded sooner than a thread wakes up.
_SMALLEST = 1 << 16
# How many weights may wait for their turn, which bounds the memory.
_WINDOW = 1 << 26


class _Queue:
    def __init__(self, layers: dict[WeightKey, Layer], threads: Executor) -> None:
        self._layers = layers
        self._waiting = iter(layers)
        self._threads = threads
        self._started: dict[WeightKey, Future[QuantizedWeight]] = {}
        self._room = _WINDOW
        self._refill()

    def take(self, key: WeightKey) -> QuantizedWeight | None:
        started = self._started.pop(key, None)
        if started is None:
            return None
        weight = started.result()
        self._room += self._layers[key].size
        self._refill()
        return weight

    def _refill(self) -> None:
        while self._room > 0 and (key := next(self._waiting, None)) is not None:
            layer = self._layers[key]
            self._started[key] = self._threads.submit(round_weight, layer.matrix(), key[1])
            self._room -= layer.size


@contextlib.contextmanager
def rounding_ahead(model: ir.Model, plan: Plan, threads: int) -> Iterator[None]:
    """Inside this block, `plan.weight` finds the nearest integers ready if asked in graph order."""
    if threads == 1:
        yield
        return
    layers: dict[WeightKey, Layer] = {}
    for layer in find_layers(model):
        spec = plan.weight_spec(layer)
        if spec is not None and layer.size >= _SMALLEST and not plan.has_weight(layer, spec):
            layers.setdefault((layer.key, spec), layer)
    with ThreadPoolExecutor(threads or _THREADS) as pool:
        plan._rounded_ahead = _Queue(layers, pool).take
        try:
            yield
        finally:
            plan._rounded_ahead = None
