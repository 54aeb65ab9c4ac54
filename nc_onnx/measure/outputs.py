"""Each output's pooled SQNR, cosine and share of equal values, whatever its kind."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.interface.padding import Padding
from nc_onnx.measure.closeness import Closeness
from nc_onnx.measure.figures import OutputReport


@dataclass
class Pooled:
    """The sums for one output on one batch."""

    closeness: Closeness = field(default_factory=Closeness)
    float_length: int = 0
    quantized_length: int = 0
    is_variable: bool = False


def may_differ(declared: ir.Shape | None, want: tuple[int, ...], got: tuple[int, ...]) -> bool:
    """Whether the model's own declaration allows both shapes."""
    if len(want) != len(got) or declared is None or len(declared) != len(want):
        return len(want) == len(got)
    return all(want[i] == got[i] or not declared.is_static(i) for i in range(len(want)))


def pool(value: ir.Value, want: Any, got: Any, feed: Mapping[str, Any], padding: Padding) -> Pooled:
    sums = Pooled()
    if isinstance(want, np.ndarray) and isinstance(got, np.ndarray):
        sums.float_length = want.size
        sums.quantized_length = got.size
        if want.shape == got.shape:
            want, got = (padding.strip(tensor, feed, value.shape) for tensor in (want, got))
        elif may_differ(value.shape, want.shape, got.shape):
            return replace(sums, is_variable=True)
    sums.closeness.update(want, got)
    return sums


def total_closeness(batches: Sequence[Pooled]) -> Closeness:
    return sum((batch.closeness for batch in batches), Closeness())


def output_report(name: str, batches: Sequence[Pooled], is_variable: bool) -> OutputReport:
    entry = total_closeness(batches).report(name)
    if not is_variable and not any(batch.is_variable for batch in batches):
        return entry
    return replace(
        entry,
        float_length=sum(batch.float_length for batch in batches),
        quantized_length=sum(batch.quantized_length for batch in batches),
    )
