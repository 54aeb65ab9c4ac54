"""Measure a plan's effect on the model's outputs, while the plan can still change."""

from __future__ import annotations

from nc_onnx.data import Samples
from nc_onnx.fitting.context import Context
from nc_onnx.graph.loading import copy_model
from nc_onnx.measure.closeness import decibels
from nc_onnx.measure.judge import Judge
from nc_onnx.quantizer.quantizer import apply_plan


class OutputMeter:
    """Measures how close a context's plan comes to the float model, which runs only once.

    Args:
        context: The context whose plan is measured, as it stands at each call.
        samples: The samples to measure on.
    """

    def __init__(self, context: Context, samples: Samples) -> None:
        self._context = context
        self._judge = Judge(
            context.model, samples, context.settings.runtime, context.settings.criteria
        )

    def sqnr_db(self) -> float:
        """The loss under the plan, which must be settled, in dB."""
        model = copy_model(self._context.model)
        apply_plan(model, self._context.plan)
        return decibels(1, self._judge.verdict(model).loss)
