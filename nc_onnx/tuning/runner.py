"""Build one trial's model and score it, in whichever process this runs."""

from __future__ import annotations

import hashlib
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from nc_onnx.calibration.statistics import Statistics
from nc_onnx.config import BaseConfig
from nc_onnx.errors import NcOnnxError, PluginError
from nc_onnx.graph.saving import save_model
from nc_onnx.measure.runtime import Runtime
from nc_onnx.ops.targets import get_target
from nc_onnx.pipeline.dispatch import Job
from nc_onnx.runtime.session import RuntimeOptions
from nc_onnx.tuning.metrics import METRICS
from nc_onnx.tuning.workload import Workload

MODEL_FILE = "model.onnx"
TOO_LARGE = "Not evaluated: the model is larger than max_bytes."
Evaluate = Callable[[str], Any]


@dataclass(frozen=True)
class Order:
    """What to build, and when the result is not worth an evaluation."""

    jobs: list[Job]
    statistics: Statistics | None = None
    #: The scores of the models made so far, by digest.
    scores: Mapping[str, float] = field(default_factory=dict)
    max_bytes: float = math.inf
    evaluate: bool = True


@dataclass
class Attempt:
    """What came of an order. `folder` holds the model's files, if it was built."""

    folder: Path | None = None
    digest: str = ""
    report: dict[str, Any] = field(default_factory=dict)
    statistics: Statistics | None = None
    score: float | None = None
    error: str = ""
    seconds: float = 0.0


class Executor(Protocol):
    def width(self) -> int:
        """How many orders can run at once."""

    def baseline(self, configs: Sequence[BaseConfig]) -> float:
        """The float model's score, on the providers that `configs` name."""

    def run(self, orders: Sequence[Order], deadline: float) -> Iterator[Attempt]:
        """The attempts, in order. Work that is still running at `deadline` may be given up."""


def explain(error: BaseException) -> str:
    return str(error) if isinstance(error, NcOnnxError) else f"{type(error).__name__}: {error}"


class Runner:
    """The serial executor. `evaluate` is a function, or the name of a built-in metric."""

    def __init__(
        self,
        workload: Workload,
        evaluate: Evaluate | str,
        scratch: Path,
        model_path: str | None = None,
    ) -> None:
        self.workload, self.evaluate = workload, evaluate
        self.scratch, self._model_path = scratch, model_path
        self._metrics: dict[RuntimeOptions, Evaluate] = {}

    def width(self) -> int:
        return 1

    def _scorer(self, configs: Sequence[BaseConfig]) -> Evaluate:
        """A built-in metric runs on the providers that the run or these configs name."""
        if not isinstance(self.evaluate, str):
            return self.evaluate
        work, runtime = self.workload, self.workload.runtime(*configs)
        if runtime not in self._metrics:
            metric = METRICS[self.evaluate]
            assert work.eval_samples is not None
            self._metrics[runtime] = metric(
                work.model, work.eval_samples, Runtime(runtime, get_target(work.target))
            )
        return self._metrics[runtime]

    def _score(self, path: str | Path, configs: Sequence[BaseConfig]) -> float:
        result = self._scorer(configs)(str(path))
        try:
            score = float(np.asarray(result).item()) if not isinstance(result, str) else math.nan
        except (TypeError, ValueError):
            score = math.nan
        if not math.isfinite(score):
            raise PluginError(f"The evaluation returned {result!r}. It must be a finite number.")
        return score

    def baseline(self, configs: Sequence[BaseConfig]) -> float:
        if self.evaluate == "closeness":
            return 1.0
        if self._model_path is not None:
            return self._score(self._model_path, configs)
        with tempfile.TemporaryDirectory(dir=self.scratch, ignore_cleanup_errors=True) as folder:
            save_model(self.workload.model, Path(folder, MODEL_FILE))
            return self._score(Path(folder, MODEL_FILE), configs)

    def run(self, orders: Sequence[Order], deadline: float) -> Iterator[Attempt]:
        return (self.attempt(order) for order in orders)

    def attempt(self, order: Order) -> Attempt:
        start, attempt = time.monotonic(), Attempt()
        try:
            self._build(order, attempt)
            assert attempt.folder is not None
            attempt.score = order.scores.get(attempt.digest)
            if attempt.score is None and attempt.report["quantized_bytes"] > order.max_bytes:
                attempt.error = TOO_LARGE
            elif attempt.score is None and order.evaluate:
                configs = [config for _, config in order.jobs]
                attempt.score = self._score(attempt.folder / MODEL_FILE, configs)
        except Exception as error:  # an algorithm or an evaluation may raise anything
            attempt.error = explain(error)
        attempt.seconds = time.monotonic() - start
        return attempt

    def _build(self, order: Order, attempt: Attempt) -> None:
        attempt.folder = Path(tempfile.mkdtemp(dir=self.scratch))
        path = attempt.folder / MODEL_FILE
        result = self.workload.quantize(order.jobs, path, order.statistics)
        attempt.report = result.report.to_dict()
        attempt.statistics = result.statistics if self.workload.samples else None
        # External data is named after its content, so this digest covers it too.
        with open(path, "rb") as file:
            attempt.digest = hashlib.file_digest(file, "sha256").hexdigest()
