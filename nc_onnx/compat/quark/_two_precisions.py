"""Give as many layers as possible the lower of two precisions, within a limit on the loss."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nc_onnx.calibration.sampled_inputs import FEW_SAMPLES
from nc_onnx.choosing.harm import rank
from nc_onnx.config import BaseConfig, ComposableConfig, StaticQuantConfig
from nc_onnx.errors import DataError
from nc_onnx.fitting.stages import Job, jobs_for
from nc_onnx.measure.judge import Judge, LossFunction, Outputs
from nc_onnx.precision.budget import Budget
from nc_onnx.precision.ladder import Ladder, Move, Point
from nc_onnx.run.candidate import Candidate
from nc_onnx.run.run import Run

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


def mix_precisions(run: Run, config: BaseConfig, search: TwoPrecisions) -> Candidate:
    """Raise the most harmful layers to the higher precision, until the loss is within its limit.

    Args:
        run: The float model and its samples.
        config: A sum with a StaticQuantConfig, whose precision this varies.
        search: The two precisions, and how to measure the loss.
    """
    if run.samples is None:
        raise DataError("Choosing between two precisions needs calibration samples.")
    static = next(part for part in config.parts if type(part) is StaticQuantConfig)
    others = [part for part in config.parts if part is not static]

    def jobs_at(base: Precision, lowered: Iterable[str] = ()) -> list[Job]:
        """The jobs that give all layers the precision `base`, except the `lowered` ones."""
        if isinstance(base, str):
            chosen = static.replace().set_local(".*", base)
        else:
            chosen = static.replace(**base)
        for name in lowered:
            chosen.set_local(f"{re.escape(name)}$", search.low)
        return jobs_for(ComposableConfig([chosen, *others]))

    low = run.fit(jobs_at(search.low))
    lowest = run.build(low)
    settings = low.settings
    judge = Judge(run.model, low.samples or run.samples, settings.runtime, settings.criteria)
    most = judge.loss_by(search.loss, lowest.model)
    budget = Budget(most / 2 if search.limit is None else search.limit)
    if budget.is_met(most, 0):
        return lowest

    ranking = rank(low, low.context.few_samples("Quark", FEW_SAMPLES), {})
    statistics = lowest.statistics()
    high = run.fit(jobs_at(search.high), statistics)
    low_forms = low.context.plan.nodes

    def score(raised: dict[str, str]) -> Point:
        lowered = {x.name: low_forms[x.name] for x in ranking if x.name not in raised}
        return Point(raised, judge.loss_by(search.loss, run.build(high, lowered).model))

    moves = [Move(layer.name, "high", layer.error, 1) for layer in ranking]
    raised = Ladder(moves, score, Point({}, most)).climb(budget).choice
    # This is fitted once more, so that the report's recipe makes this very model.
    lowered = [layer.name for layer in ranking if layer.name not in raised]
    final = run.quantize(jobs_at(search.high, lowered), statistics)
    final.report.raised_layers = list(raised)
    final.report.goal_met = budget.is_met(judge.loss_by(search.loss, final.model), 0)
    if not final.report.goal_met:
        final.report.warnings.append(
            f"The loss exceeds {budget.max_loss:g} even with {len(raised)} of {len(ranking)} "
            "layers at the higher precision."
        )
    return final
