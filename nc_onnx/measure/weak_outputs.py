"""Find float outputs that make weak evidence: rows without a result, or rows all alike."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nc_onnx.numerics.grid import Array

# Values that differ by under this share of their size differ only by rounding.
_ROUNDING = 1e-6


def _by_sample(output: Array | None, samples: int) -> Array | None:
    """Return an output as [samples, values], or None if it holds no such rows."""
    if output is None or not output.size:
        return None
    return output.reshape(samples, -1) if samples == 1 or output.shape[:1] == (samples,) else None


def _row_count(output: Array | None, samples: int) -> int:
    """Return how many results an output holds. The input's rows may be the nodes of one graph."""
    if output is None or len(output) >= samples:
        return samples
    return len(output) if output.ndim > 1 else 1


def rows_with_a_result(outputs: Sequence[Array | None], samples: int) -> int:
    """Return how many of a batch's samples have a result of their own, other than NaN."""
    is_blank = np.full(samples, bool(outputs))
    for output in outputs:
        rows = _by_sample(output, samples)
        if rows is None or rows.dtype.kind != "f" or not np.isnan(rows[:, 0]).any():
            return max(_row_count(each, samples) for each in outputs)
        is_blank &= np.isnan(rows).all(1)
    return samples - int(is_blank.sum())


class Sameness:
    """Watches whether a model's outputs ever differ between samples."""

    def __init__(self) -> None:
        self._first: dict[int, Array] = {}
        self._samples = 0
        self._varies = False

    @property
    def is_constant(self) -> bool:
        return self._samples > 1 and bool(self._first) and not self._varies

    def add(self, outputs: Sequence[Array | None], samples: int) -> None:
        """Take one batch's outputs into account."""
        self._samples += samples
        self._varies = self._varies or not all(
            self._is_same(place, _by_sample(each, samples)) for place, each in enumerate(outputs)
        )

    def _is_same(self, place: int, rows: Array | None) -> bool:
        if rows is None:
            return False
        first = self._first.setdefault(place, rows[0].copy())
        if first.shape != rows.shape[1:]:
            return False
        if rows.dtype.kind == "f":
            return bool(np.allclose(rows, first, rtol=_ROUNDING, atol=0))
        return bool((rows == first).all())
