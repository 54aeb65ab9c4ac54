"""Pooled measures of how far one tensor is from another."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from nc_onnx.graph.values import MASK_LEVEL
from nc_onnx.measure.figures import OutputReport
from nc_onnx.numerics.grid import Array

#: SQNR is capped here, because JSON has no infinity.
EXACT_DB = 200.0
_CHUNK = 1 << 16
_STEADY_VALUES = 16
_ALWAYS_A_FILL = 1e30


def decibels(signal: float, noise: float) -> float:
    if noise <= 0:
        return EXACT_DB
    ratio = signal / noise
    return max(-EXACT_DB, min(EXACT_DB, 10 * math.log10(ratio))) if ratio > 0 else -EXACT_DB


def without_fills(want: Array, *others: Array) -> tuple[Array, ...]:
    """The tensors, zeroed wherever `want` holds a mask's fill value or is not finite.

    A fill is one very low value, far from all the rest. It is no signal, and would drown it.
    """
    level = 0.9 * MASK_LEVEL
    if want.dtype.kind != "f" or not want.size:
        return want, *others
    if float(want.min()) > level and float(want.max()) < _ALWAYS_A_FILL:
        return want, *others
    wide = want.astype(np.float64)
    is_fill = ~(np.abs(wide) < _ALWAYS_A_FILL)
    is_low = (wide <= level) & ~is_fill
    if (low := wide[is_low]).size:
        rest = np.abs(wide[~is_low & ~is_fill]).max(initial=0)
        is_one_value = low.min() > 1.02 * low.max() and (low.size > 1 or low.max() <= -1e8)
        if is_one_value and low.size < want.size and 20 * rest < -low.max():
            is_fill |= is_low
    if not is_fill.any():
        return want, *others
    return tuple(np.where(is_fill, 0, tensor) for tensor in (want, *others))


@dataclass
class Closeness:
    """Sums over any number of samples. Differing shapes count as wholly wrong."""

    signal: float = 0.0
    noise: float = 0.0
    power: float = 0.0
    fourth_powers: float = 0.0
    floats: int = 0
    equal: int = 0
    discrete: int = 0

    def update(self, reference: Any, candidate: Any) -> None:
        if isinstance(reference, list) and isinstance(candidate, list):
            for pair in zip_longest(reference, candidate):
                self.update(*pair)
        elif isinstance(reference, np.ndarray):
            comparable = isinstance(candidate, np.ndarray) and candidate.shape == reference.shape
            if reference.dtype.kind == "f":
                self._add_floats(reference, candidate if comparable else np.zeros_like(reference))
            else:
                self.discrete += reference.size
                self.equal += int(np.sum(reference == candidate)) if comparable else 0

    def _add_floats(self, reference: Array, candidate: Array) -> None:
        self.floats += reference.size
        reference, candidate = without_fills(reference.reshape(-1), candidate.reshape(-1))
        # Many logits take so long that single precision is worth its rounding. Probabilities
        # would underflow in it.
        is_large = reference.size > 2 * _CHUNK and 1e-2 < -reference[:_CHUNK].min() < 1e4
        dtype = np.result_type(reference, np.float32 if is_large else np.float64)
        for start in range(0, reference.size, _CHUNK):
            want, got = (
                a[start : start + _CHUNK].astype(dtype, copy=False) for a in (reference, candidate)
            )
            squares = np.square(want - got)
            self.signal += float(np.einsum("i,i", want, want))
            self.power += float(np.einsum("i,i", got, got))
            noise = float(squares.sum())
            self.noise += math.inf if math.isnan(noise) else noise
            self.fourth_powers += float(np.einsum("i,i", squares, squares))

    def __add__(self, other: Closeness) -> Closeness:
        return Closeness(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def is_steady(self) -> bool:
        """Whether the noise is spread over many values, so that other samples give as much."""
        return not self.noise * self.noise < _STEADY_VALUES * self.fourth_powers

    @property
    def sqnr_db(self) -> float:
        return decibels(self.signal, self.noise)

    @property
    def cosine(self) -> float:
        if not self.noise or not math.isfinite(self.noise) or not self.signal * self.power:
            return float(not self.noise)
        product = (self.signal + self.power - self.noise) / 2
        return max(-1.0, min(1.0, product / math.sqrt(self.signal * self.power)))

    def report(self, name: str) -> OutputReport:
        if self.floats:
            return OutputReport(name, self.sqnr_db, self.cosine)
        return OutputReport(name, agreement=self.equal / self.discrete if self.discrete else None)
