"""Integers whose bits are answers of their own, as those of a hash or a binary embedding are."""

from __future__ import annotations

import numpy as np

from nc_onnx.measure.rules.base import LOSS_PER_CHANGE, Measurements, Output, OutputRule, Pair
from nc_onnx.numerics.grid import Array


class Bits(OutputRule):
    """Packed bits, which all count alike. Those that no integer uses are left out."""

    kind = "bits"
    counts = "the bits are the same for"

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        if not is_whole(output):
            raise TypeError("that takes integers")
        words = _words(output.values())
        self._used = max(1, int(_ones(np.bitwise_or.reduce(words ^ words[:1], keepdims=True))[0]))

    @property
    def task(self) -> str:
        return "packed bits"

    def measure(self, pair: Pair) -> Measurements:
        changed = _ones(_words(pair.want) ^ _words(pair.got.astype(pair.want.dtype)))
        return {"agreement": pair.mean(np.maximum(1 - changed / self._used, 0))}

    def derive(self, means: dict[str, Array]) -> dict[str, Array]:
        return {**means, "loss": LOSS_PER_CHANGE * (1 - means["agreement"]) ** 2}


def is_whole(output: Output) -> bool:
    """Return whether the output holds only whole numbers, in whichever type."""
    return not output.is_float or not (output.values() % 1).any()


def _words(tensor: Array) -> Array:
    """Return the tensor as a vector of integers."""
    return (tensor.astype(np.int64) if tensor.dtype.kind == "f" else tensor).reshape(-1)


def _ones(words: Array) -> Array:
    """Return how many bits are set in each integer of a vector."""
    ones: Array = np.unpackbits(words[:, None].view(np.uint8), axis=1).sum(1)
    return ones
