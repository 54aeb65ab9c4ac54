"""Run the float model once, and compare any number of quantized ones with it."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.report.emulation import faithful_optimization
from nc_onnx.report.model import OutputReport
from nc_onnx.report.outputs import OutputComparison
from nc_onnx.runtime.data import Samples
from nc_onnx.runtime.session import RuntimeOptions, Session
from nc_onnx.runtime.spool import Spool


class ReferenceOutputs:
    """A float model's outputs on some samples, without its key/value cache."""

    def __init__(
        self, model: ir.Model, samples: Samples, runtime: RuntimeOptions, target: str
    ) -> None:
        self._model, self._samples, self._runtime = model, samples, runtime
        self._level = faithful_optimization(target, runtime)
        outputs = OutputComparison(model)
        self._names = [name for name in outputs.names if name not in outputs.caches]
        self._wanted = Spool(in_memory=runtime.in_memory)
        session = Session(model, runtime)
        for sample in samples:
            self._wanted.append(self._run(session, sample))

    def _run(self, session: Session, sample: dict[str, Any]) -> dict[str, Any]:
        return dict(
            zip(self._names, map(_as_arrays, session.run(sample, self._names)), strict=True)
        )

    def compare(self, quantized: ir.Model) -> list[OutputReport]:
        session = Session(quantized, self._runtime, optimization=self._level)
        comparison = OutputComparison(self._model)
        for sample, wanted in zip(self._samples, self._wanted, strict=True):
            runs = wanted, self._run(session, sample)
            comparison.update(sample, *([run.get(n) for n in comparison.names] for run in runs))
        return [output for output in comparison.reports() if not output.is_cache]


def _as_arrays(output: Any) -> Any:
    """Maps, as classifiers from scikit-learn return, in a form that a spool can hold."""
    if isinstance(output, dict):
        return np.array(list(output.values()))
    return [_as_arrays(item) for item in output] if isinstance(output, list) else output
