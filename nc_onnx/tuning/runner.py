"""Build one trial's model and score it, in whichever process this runs."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from nc_onnx.calibration.statistics import Statistics
from nc_onnx.config import BaseConfig
from nc_onnx.errors import NcOnnxError, OutputError
from nc_onnx.fitting.integer_io import with_float_io
from nc_onnx.fitting.stages import Job
from nc_onnx.graph.loading import model_fingerprint
from nc_onnx.tuning.scorers import Figures, Scored, Scorer
from nc_onnx.tuning.speed import Timing
from nc_onnx.tuning.workload import Workload


@dataclass(frozen=True)
class Order:
    """What to build, and when the result is not worth an evaluation."""

    jobs: list[Job]
    statistics: Statistics | None = None
    #: The scores of the models made so far, by digest.
    scores: Mapping[str, float] = field(default_factory=dict)
    max_bytes: float = math.inf
    evaluate: bool = True
    #: Whether to fit anew, as `quantize` would, even if an earlier fit could serve.
    alone: bool = False


@dataclass
class Entry:
    """A finished trial, apart from any goal."""

    #: The report of the model as it was built, or nothing if it could not be.
    report: dict[str, Any] = field(default_factory=dict)
    #: A hash of the model.
    digest: str = ""
    score: float | None = None
    error: str = ""
    seconds: float = 0.0
    #: Whether it was built on the fit or the statistics of earlier trials.
    reused: bool = False
    #: The float graph's name for each node that was renamed.
    origins: dict[str, str] | None = None
    figures: Figures = field(default_factory=dict)
    timing: Timing | None = None
    #: Whether it was left unscored because it was larger than the goal allowed.
    too_large: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(r"([0-9a-f]{64})?", self.digest):
            raise ValueError(f"{self.digest!r} is not a digest")
        if self.score is not None:
            size = self.report["quantized_bytes"]
            recipe = self.report["recipe"]
            if not isinstance(self.score + size, float) or not isinstance(recipe, dict):
                raise TypeError("a trial's score, size or recipe is damaged")

    def judged(self, model: ir.Model, reference: ir.Model) -> ir.Model:
        """This trial's `model`, with the float inputs and outputs that it is scored through."""
        return with_float_io(model, self.report.get("integer_io", {}), reference)


@dataclass
class Attempt:
    """What came of an order. It has no model if none could be built."""

    entry: Entry
    model: ir.Model | None = None
    statistics: Statistics | None = None


def explain(error: BaseException) -> str:
    """An error as one line for a trial's record."""
    return str(error) if isinstance(error, NcOnnxError) else f"{type(error).__name__}: {error}"


class Runner:
    """Runs trials one after another, in this process."""

    def __init__(self, workload: Workload, scorer: Scorer) -> None:
        self.workload = workload
        self.scorer = scorer

    def width(self) -> int:
        """How many orders can run at once."""
        return 1

    def score(self, model: ir.Model | None, configs: Sequence[BaseConfig]) -> Scored:
        """The score of a model that is built already, or for None that of the float model."""
        if model is None:
            return self.scorer.baseline(self.workload, configs)
        return self.scorer.score(self.workload, model, configs)

    def run(self, orders: Sequence[Order], deadline: float) -> Iterator[Attempt]:
        """The attempts, in order. Work that is still running at `deadline` may be given up."""
        return (self.attempt(order) for order in orders)

    def attempt(self, order: Order) -> Attempt:
        """Build and score one model. A failure is recorded in the entry, and not raised."""
        start = time.monotonic()
        entry = Entry()
        attempt = Attempt(entry)
        try:
            shared = None if order.alone else self.workload.rebuild(order.jobs)
            candidate = shared or self.workload.build(order.jobs, order.statistics)
            attempt.model = candidate.model
            attempt.statistics = candidate.statistics() if self.workload.run.samples else None
            entry.report = candidate.report.to_dict()
            entry.origins = None if candidate.origins is None else dict(candidate.origins)
            entry.reused = bool(shared or (order.statistics and candidate.origins is not None))
            entry.digest = model_fingerprint(candidate.model)
            entry.score = order.scores.get(entry.digest)
            if entry.score is None and candidate.report.quantized_bytes > order.max_bytes:
                entry.too_large = True
                entry.error = "Not evaluated: the model is larger than max_bytes."
            elif entry.score is None and order.evaluate:
                configs = [config for _, config in order.jobs]
                entry.score, entry.figures = self.score(candidate.judged, configs)
        except OutputError:  # A full disk is no fault of the config's, to be stored with it.
            raise
        except Exception as error:  # An algorithm or an evaluation may raise anything.
            entry.error = explain(error)
        entry.seconds = time.monotonic() - start
        return attempt
