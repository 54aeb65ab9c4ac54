"""Build one trial's model and score it, in whichever process this runs."""

from __future__ import annotations

import hashlib
import math
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nc_onnx.calibration.statistics import Statistics
from nc_onnx.config import BaseConfig, ComposableConfig
from nc_onnx.errors import NcOnnxError, OutputError
from nc_onnx.fitting.stages import Job
from nc_onnx.graph.saving import save_model
from nc_onnx.precision.recipes import raised_layers
from nc_onnx.run.entry import conclude
from nc_onnx.runtime.session import RuntimeOptions
from nc_onnx.tuning.metrics import METRICS, Evaluation, Figures, Scored
from nc_onnx.tuning.speed import Timing
from nc_onnx.tuning.workload import Workload

MODEL_FILE = "model.onnx"
TOO_LARGE = "Not evaluated: the model is larger than max_bytes."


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
    digest: str = ""
    score: float | None = None
    error: str = ""
    seconds: float = 0.0
    #: Whether it was built on the fit or the statistics of earlier trials.
    reused: bool = False
    origins: dict[str, str] | None = None
    figures: Figures = field(default_factory=dict)
    timing: Timing | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"([0-9a-f]{64})?", self.digest):
            raise ValueError(f"{self.digest!r} is not a digest")
        if self.score is not None:
            size = self.report["quantized_bytes"]
            recipe = self.report["recipe"]
            if not isinstance(self.score + size, float) or not isinstance(recipe, dict):
                raise TypeError("a trial's score, size or recipe is damaged")


@dataclass
class Attempt:
    """What came of an order. `folder` holds the model's files, if it was built."""

    entry: Entry
    folder: Path | None = None
    statistics: Statistics | None = None


def explain(error: BaseException) -> str:
    return str(error) if isinstance(error, NcOnnxError) else f"{type(error).__name__}: {error}"


class Runner:
    """Runs trials one after another. `evaluate` is a function, or the name of a built-in metric."""

    def __init__(
        self,
        workload: Workload,
        evaluate: Evaluation | str,
        scratch: Path,
        model_path: str | None = None,
    ) -> None:
        self.workload = workload
        self.evaluate = evaluate
        self.scratch = scratch
        self._model_path = model_path
        self._metrics: dict[RuntimeOptions, Evaluation] = {}

    def width(self) -> int:
        """How many orders can run at once."""
        return 1

    def _score(self, path: str | Path, configs: Sequence[BaseConfig]) -> Scored:
        """A built-in metric runs on the providers that the run or these configs name."""
        if not isinstance(self.evaluate, str):
            return self.evaluate(str(path))
        work = self.workload
        runtime = self.workload.settings(*configs).runtime
        if runtime.plain not in self._metrics:
            assert work.eval_samples is not None
            metric = METRICS[self.evaluate](
                work.model, work.eval_samples, runtime, work.settings(*configs).criteria
            )
            self._metrics[runtime.plain] = Evaluation(metric)
        return self._metrics[runtime.plain](str(path))

    def baseline(self, configs: Sequence[BaseConfig]) -> Scored:
        if self.evaluate == "closeness":
            return 1.0, {}
        if self._model_path is not None:
            return self._score(self._model_path, configs)
        with tempfile.TemporaryDirectory(dir=self.scratch, ignore_cleanup_errors=True) as folder:
            save_model(self.workload.model, Path(folder, MODEL_FILE))
            return self._score(Path(folder, MODEL_FILE), configs)

    def run(self, orders: Sequence[Order], deadline: float) -> Iterator[Attempt]:
        """The attempts, in order. Work that is still running at `deadline` may be given up."""
        return (self.attempt(order) for order in orders)

    def attempt(self, order: Order) -> Attempt:
        start = time.monotonic()
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        entry = Entry()
        attempt = Attempt(entry, folder)
        configs = [config for _, config in order.jobs]
        try:
            earlier = None if order.alone else self.workload.earlier_fit(order.jobs)
            fitted = earlier or self.workload.fit(order.jobs, order.statistics)
            recipe = ComposableConfig(configs) if earlier else None
            built = fitted.build(raised_layers(recipe.to_recipe()) if recipe else None)
            result = conclude(fitted, built, folder / MODEL_FILE, verify=False, recipe=recipe)
            attempt.statistics = result.statistics if self.workload.samples else None
            entry.report = result.report.to_dict()
            entry.origins = built.origins
            entry.reused = bool(earlier or (order.statistics and fitted.jobs))
            # External data is named after its content, so this digest covers it too.
            with open(folder / MODEL_FILE, "rb") as file:
                entry.digest = hashlib.file_digest(file, "sha256").hexdigest()
            entry.score = order.scores.get(entry.digest)
            if entry.score is None and entry.report["quantized_bytes"] > order.max_bytes:
                entry.error = TOO_LARGE
            elif entry.score is None and order.evaluate:
                entry.score, entry.figures = self._score(folder / MODEL_FILE, configs)
        except OutputError:  # A full disk is no fault of the config's, to be stored with it.
            raise
        except Exception as error:  # an algorithm or an evaluation may raise anything
            entry.error = explain(error)
        entry.seconds = time.monotonic() - start
        return attempt
