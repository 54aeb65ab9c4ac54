"""The model, data and settings that all trials share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from nc_onnx.calibration.statistics import Statistics
from nc_onnx.config import BaseConfig, ComposableConfig
from nc_onnx.pipeline.dispatch import Job
from nc_onnx.pipeline.result import PathLike, QuantizationResult
from nc_onnx.pipeline.run import run
from nc_onnx.pipeline.settings import runtime_options
from nc_onnx.runtime.data import Samples
from nc_onnx.runtime.session import Provider, RuntimeOptions


@dataclass(frozen=True)
class Workload:
    model: ir.Model
    samples: Samples | None
    target: str = "cpu"
    providers: Sequence[Provider] | None = None
    custom_op_libraries: Sequence[PathLike] = ()
    external_data: bool | None = None
    #: What a built-in metric scores on.
    eval_samples: Samples | None = None

    @property
    def real_samples(self) -> Samples | None:
        """The caller's samples to measure on: those for calibration, or else those for scoring."""
        return self.samples or self.eval_samples

    def runtime(self, *configs: BaseConfig) -> RuntimeOptions:
        """Where the model runs, which the configs may say too."""
        summed = ComposableConfig(list(configs))
        return runtime_options(summed, self.providers, self.custom_op_libraries)

    def quantize(
        self, jobs: list[Job], output: Path | None = None, statistics: Statistics | None = None
    ) -> QuantizationResult:
        if output is None:
            # Where the weights go is a question for files alone.
            jobs = [(algorithm, _inline(config)) for algorithm, config in jobs]
        return run(
            jobs,
            self.model,
            output,
            data=self.samples,
            target=self.target,
            verify=False,
            statistics=statistics,
            runtime=self.runtime(*(config for _, config in jobs)),
            external_data=self.external_data if output else None,
        )


def _inline(config: BaseConfig) -> BaseConfig:
    is_external = getattr(config, "use_external_data_format", None)
    return config.replace(use_external_data_format=None) if is_external else config
