"""Find float outputs that make weak evidence: rows without a result, or rows all alike."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from nc_onnx.numerics.grid import Array

# Values that differ by under this share of their size differ only by rounding.
_ROUNDING = 1e-5


def _by_sample(output: Any, samples: int) -> Array | None:
    """Return an output as [samples, values], or None if it holds no such rows."""
    if not isinstance(output, np.ndarray) or not output.size:
        return None
    return output.reshape(samples, -1) if samples == 1 or output.shape[:1] == (samples,) else None


def blank_rows(outputs: Mapping[str, Any], samples: int) -> int:
    """Return how many of a batch's samples have nothing but NaN in all outputs."""
    is_blank = np.ones(samples, bool)
    for output in outputs.values():
        rows = _by_sample(output, samples)
        if rows is None or rows.dtype.kind != "f" or not np.isnan(rows[:, 0]).any():
            return 0
        is_blank &= np.isnan(rows).all(1)
    return int(is_blank.sum())


class Sameness:
    """Watches whether a model's outputs ever differ between samples."""

    def __init__(self) -> None:
        self._first: dict[str, Array] = {}
        self._samples = 0
        self._varies = False

    @property
    def is_constant(self) -> bool:
        return self._samples > 1 and not self._varies

    def add(self, outputs: Mapping[str, Any], samples: int) -> None:
        """Take one batch's outputs into account."""
        self._samples += samples
        self._varies = self._varies or not all(
            self._is_same(name, _by_sample(output, samples)) for name, output in outputs.items()
        )

    def _is_same(self, name: str, rows: Array | None) -> bool:
        if rows is None:
            return False
        first = self._first.setdefault(name, rows[0].copy())
        if first.shape != rows.shape[1:]:
            return False
        if rows.dtype.kind == "f":
            return bool(np.allclose(rows, first, rtol=_ROUNDING, atol=0))
        return bool((rows == first).all())
