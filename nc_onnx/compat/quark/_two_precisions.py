"""Give as many layers as possible the lower of two precisions, within a limit on the loss."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nc_onnx.config import BaseConfig, ComposableConfig, StaticQuantConfig
from nc_onnx.errors import DataError
from nc_onnx.fitting.fit import fit
from nc_onnx.fitting.fitted import Fitted
from nc_onnx.fitting.settings import Arguments, Settings
from nc_onnx.fitting.stages import jobs_for
from nc_onnx.graph.loading import ModelSource, copy_model, read_model
from nc_onnx.measure.judge import Judge, LossFunction, Outputs
from nc_onnx.precision.estimate import FEW_SAMPLES
from nc_onnx.precision.ladder import Budget, Ladder, Move, Point
from nc_onnx.run.entry import conclude
from nc_onnx.run.result import QuantizationResult

#: Fields of StaticQuantConfig, or "fp16" or "bf16".
Precision = Mapping[str, Any] | str


@dataclass(frozen=True)
class TwoPrecisions:
    """`loss(float outputs, quantized outputs)` must stay at or under `limit`."""

    low: Precision
    high: Precision
    loss: LossFunction
    #: None is half the loss of the model with every layer at the lower precision.
    limit: float | None = None


def mean_distance(wanted: Outputs, got: Outputs) -> float:
    """The Euclidean distance between outputs, averaged over batches and outputs."""
    pairs = (pair for runs in zip(wanted, got, strict=True) for pair in zip(*runs, strict=True))
    return float(np.mean([np.linalg.norm(np.subtract(a, b, dtype=np.float64)) for a, b in pairs]))


def quantize_mixed(
    model: ModelSource, config: BaseConfig, search: TwoPrecisions, data: Any, arguments: Arguments
) -> QuantizationResult:
    """The ladder, with Quark's loss, and the higher precision as each layer's one move."""
    loaded, source = read_model(model)
    static = next(part for part in config.parts if type(part) is StaticQuantConfig)
    others = [part for part in config.parts if part is not static]

    def fit_as(base: Precision, lowered: Iterable[str] = (), like: Fitted | None = None) -> Fitted:
        chosen = (
            static.replace().set_local(".*", base)
            if isinstance(base, str)
            else static.replace(**base)
        )
        for name in lowered:
            chosen.set_local(f"{re.escape(name)}$", search.low)
        jobs = jobs_for(ComposableConfig([chosen, *others]))
        settings = Settings([chosen, *others], arguments)
        known = (like.inputs.samples, like.statistics) if like else (data, None)
        return fit(jobs, copy_model(loaded), source, settings, *known)

    low = fit_as(search.low)
    reference = low.inputs.reference
    samples = low.inputs.samples
    runtime = low.settings.runtime
    if reference is None or samples is None:
        raise DataError("Choosing between two precisions needs calibration samples.")
    judge = Judge(reference, samples, runtime, low.settings.criteria)
    lowest = low.build()
    most = judge.loss_by(search.loss, lowest.model)
    budget = Budget(most / 2 if search.limit is None else search.limit)
    if budget.is_met(most, 0):
        return conclude(low, lowest, None, verify=True)
    ranking = low.rank(
        Judge(
            low.model, low.context.few_samples("Quark", FEW_SAMPLES), runtime, low.settings.criteria
        ),
        {},
    )
    high = fit_as(search.high, like=low)
    forms = low.context.plan.nodes

    def score(raised: dict[str, str]) -> Point:
        built = high.build({x.name: forms[x.name] for x in ranking if x.name not in raised})
        return Point(raised, judge.loss_by(search.loss, built.model))

    moves = [Move(layer.name, "high", layer.error, 1) for layer in ranking]
    raised = Ladder(moves, score, Point({}, most)).climb(budget).choice
    # Fitted once more, so that the report's recipe makes this very model.
    final = fit_as(search.high, [x.name for x in ranking if x.name not in raised], low)
    built = final.build()
    result = conclude(final, built, None, verify=True)
    result.report.raised_layers = list(raised)
    result.report.goal_met = budget.is_met(judge.loss_by(search.loss, built.model), 0)
    if not result.report.goal_met:
        result.report.warnings.append(
            f"The loss exceeds {budget.max_loss:g} even with {len(raised)} of {len(ranking)} "
            "layers at the higher precision."
        )
    return result
