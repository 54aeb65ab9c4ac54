"""Measure a plan's effect on the model's outputs, while the plan can still change."""

from __future__ import annotations

from nc_onnx.graph.loading import copy_model
from nc_onnx.pipeline.context import Context
from nc_onnx.quantizer.quantizer import apply_plan
from nc_onnx.report.closeness import EXACT_DB
from nc_onnx.report.emulation import faithful_optimization
from nc_onnx.report.outputs import OutputComparison
from nc_onnx.runtime.data import Samples
from nc_onnx.runtime.session import Session
from nc_onnx.runtime.spool import Spool


class OutputMeter:
    """Runs the float model once, and the planned one each time it is asked."""

    def __init__(self, context: Context, samples: Samples) -> None:
        self._context, self._samples = context, samples
        self._names = OutputComparison(context.model).names
        self._wanted = Spool(in_memory=context.runtime.in_memory)
        session = Session(context.model, context.runtime)
        for sample in samples:
            outputs = session.run(sample, self._names)
            # Maps, as classifiers from scikit-learn return, are not compared.
            self._wanted.append(
                {n: o for n, o in zip(self._names, outputs, strict=True) if hasattr(o, "shape")}
            )

    def sqnr_db(self) -> float:
        """The worst output's SQNR under the plan, which must be settled."""
        context = self._context
        model = copy_model(context.model)
        apply_plan(model, context.plan)
        level = faithful_optimization(context.target.name, context.runtime)
        session, comparison = (
            Session(model, context.runtime, optimization=level),
            OutputComparison(context.model),
        )
        for sample, wanted in zip(self._samples, self._wanted, strict=True):
            references = [wanted.get(name) for name in self._names]
            comparison.update(sample, references, session.run(sample, self._names))
        comparable = (o.sqnr_db for o in comparison.reports() if o.float_length is None)
        return min((sqnr for sqnr in comparable if sqnr is not None), default=EXACT_DB)
