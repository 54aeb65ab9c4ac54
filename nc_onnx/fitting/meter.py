"""Measure a plan's effect on the model's outputs, while the plan can still change."""

from __future__ import annotations

from nc_onnx.data import Samples
from nc_onnx.fitting.context import Context
from nc_onnx.graph.loading import copy_model
from nc_onnx.measure.closeness import decibels
from nc_onnx.measure.judge import Judge
from nc_onnx.quantizer.quantizer import apply_plan


class OutputMeter:
    """Runs the float model once, and the planned one each time it is asked."""

    def __init__(self, context: Context, samples: Samples) -> None:
        self._context = context
        self._judge = Judge(
            context.model, samples, context._settings.runtime, context._settings.criteria
        )

    def sqnr_db(self) -> float:
        """The loss under the plan, which must be settled, in dB. For numbers it is their SQNR."""
        model = copy_model(self._context.model)
        apply_plan(model, self._context.plan)
        return decibels(1, self._judge.verdict(model).loss)
