"""Ranges that are the mean, over the batches, of each batch's extremes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from nc_onnx.calibration.calibrator import Calibrator
from nc_onnx.calibration.probe import Probe
from nc_onnx.config.builtin import MOVING_AVERAGE
from nc_onnx.errors import DataError
from nc_onnx.numerics.observers import minmax
from nc_onnx.numerics.summaries import Range
from nc_onnx.progress import track
from nc_onnx.registry import register_observer

# The observer keeps the whole of the range that `averaged_ranges` gives it.
register_observer(MOVING_AVERAGE)(minmax)


def averaged_ranges(calibrator: Calibrator, tensors: Collection[str]) -> dict[str, Range]:
    """Runs the model again, since saved statistics do not tell the batches apart."""
    if not tensors:
        return {}
    if calibrator.samples is None:
        raise DataError(f"{MOVING_AVERAGE} needs the samples themselves: pass data= (--data).")
    values = ir.convenience.create_value_mapping(calibrator.model.graph)
    probe = Probe(calibrator.model, [values[name] for name in tensors], calibrator.options)
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))
    for sample in track(calibrator.samples, "Averaging ranges"):
        for name, arrays in probe.run(sample).items():
            totals[name] += sum(np.array([a.min(), a.max(), 1.0]) for a in arrays if a.size)
    return {name: Range(low / n, high / n) for name, (low, high, n) in totals.items() if n}
