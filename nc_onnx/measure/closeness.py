"""Pooled measures of how far one tensor is from another."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from nc_onnx.measure.figures import OutputReport

#: SQNR is capped here, because JSON has no infinity.
EXACT_DB = 200.0
_CHUNK = 1 << 18


def decibels(signal: float, noise: float) -> float:
    if noise <= 0:
        return EXACT_DB
    ratio = signal / noise
    return max(-EXACT_DB, min(EXACT_DB, 10 * math.log10(ratio))) if ratio > 0 else -EXACT_DB


@dataclass
class Closeness:
    """Sums over any number of samples. Differing shapes count as wholly wrong."""

    signal: float = 0.0
    noise: float = 0.0
    power: float = 0.0
    floats: int = 0
    equal: int = 0
    discrete: int = 0

    def update(self, reference: Any, candidate: Any) -> None:
        if isinstance(reference, dict) and isinstance(candidate, dict):
            reference, candidate = (np.array(list(d.values())) for d in (reference, candidate))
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

    def _add_floats(self, reference: Any, candidate: Any) -> None:
        self.floats += reference.size
        reference, candidate = reference.reshape(-1), candidate.reshape(-1)
        for start in range(0, reference.size, _CHUNK):
            want, got = (
                a[start : start + _CHUNK].astype(np.float64) for a in (reference, candidate)
            )
            # A mask's -inf or lowest float is no signal, and would drown the values that are.
            if not (real := np.abs(want) < 1e30).all():
                want, got = want[real], got[real]
            error = want - got
            self.signal += float(np.einsum("i,i", want, want))
            self.power += float(np.einsum("i,i", got, got))
            self.noise += float(
                np.nan_to_num(np.einsum("i,i", error, error), nan=np.inf, posinf=np.inf)
            )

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
