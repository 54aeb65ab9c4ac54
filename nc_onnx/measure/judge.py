"""The one place that says how close a model is to its float original."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.errors import ModelError
from nc_onnx.measure.outputs import OutputComparison
from nc_onnx.measure.runtime import Runtime
from nc_onnx.measure.verdict import Verdict
from nc_onnx.progress import track
from nc_onnx.runtime.data import Samples
from nc_onnx.runtime.session import Session
from nc_onnx.runtime.spool import Spool

#: Each batch's outputs.
Outputs = list[list[Any]]
#: The float model's outputs and the quantized one's, to a loss.
LossFunction = Callable[[Outputs, Outputs], float]


class Judge:
    """Runs the float model once, and compares any number of quantized ones with it.

    A decoder's caches are large and not judged, so they are compared only with `caches`.
    """

    def __init__(
        self,
        model: ir.Model,
        samples: Samples,
        runtime: Runtime,
        *,
        session: Session | None = None,
        caches: bool = False,
    ) -> None:
        self._model, self.samples, self.runtime = model, samples, runtime
        outputs = OutputComparison(model)
        self._names = [name for name in outputs.names if caches or name not in outputs.caches]
        self._wanted = Spool(in_memory=runtime.plain.in_memory)
        for found in self._run(session or Session(model, runtime.plain)):
            self._wanted.append(found)

    def _run(self, model: ir.Model | Session) -> Iterator[dict[str, Any]]:
        session = model if isinstance(model, Session) else self.runtime.open(model)
        if missing := set(self._names) - set(session.output_names):
            raise ModelError(
                f"The quantized model lacks the float model's outputs {sorted(missing)}. "
                "Check that the two belong together."
            )
        for sample in track(self.samples, "Judging"):
            found = map(_as_arrays, session.run(sample, self._names))
            yield dict(zip(self._names, found, strict=True))

    def verdict(self, model: ir.Model | Session) -> Verdict:
        comparison = OutputComparison(self._model)
        for sample, *runs in zip(self.samples, self._wanted, self._run(model), strict=True):
            comparison.update(sample, *([run.get(n) for n in comparison.names] for run in runs))
        return Verdict([output for output in comparison.reports() if output.name in self._names])

    def loss_by(self, function: LossFunction, model: ir.Model) -> float:
        """The loss by a measure of the caller's own."""

        def listed(runs: Iterable[dict[str, Any]]) -> Outputs:
            return [[run[name] for name in self._names] for run in runs]

        return function(listed(self._wanted), listed(self._run(model)))


def _as_arrays(output: Any) -> Any:
    """Maps, as classifiers from scikit-learn return, in a form that a spool can hold."""
    if isinstance(output, dict):
        return np.array(list(output.values()))
    return [_as_arrays(item) for item in output] if isinstance(output, list) else output
