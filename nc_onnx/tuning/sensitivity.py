"""Rank layers by what quantizing each one alone does to the model's outputs."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Sequence
from typing import Any

from nc_onnx.calibration.statistics import Statistics
from nc_onnx.config import BaseConfig, ConfigLike, as_config
from nc_onnx.data import load_samples
from nc_onnx.errors import NcOnnxWarning
from nc_onnx.fitting.settings import Arguments
from nc_onnx.fitting.stages import jobs_for
from nc_onnx.graph.loading import ModelSource, copy_model
from nc_onnx.graph.model import ONNXModel, read_any
from nc_onnx.graph.normalize import normalize
from nc_onnx.measure.judge import Judge
from nc_onnx.ops.layers import find_layers
from nc_onnx.ops.targets import Target
from nc_onnx.precision.estimate import FEW_SAMPLES
from nc_onnx.precision.ranking import Group, LayerSensitivity, measured
from nc_onnx.precision.recipes import raised_layers
from nc_onnx.run.result import PathLike
from nc_onnx.runtime.session import Provider
from nc_onnx.tuning.recipes import is_staged, with_float, without_readers
from nc_onnx.tuning.workload import Workload


def rank_layers(
    model: ModelSource | ONNXModel,
    config: ConfigLike | None = None,
    *,
    data: Any,
    target: str | Target = "cpu",
    statistics: Statistics | None = None,
    providers: Sequence[Provider] | None = None,
    custom_op_libraries: Sequence[PathLike] = (),
) -> list[LayerSensitivity]:
    """The layers that `config` quantizes, the most harmful first, measured on a few samples.

    `data` takes the place of the config's `calibration_data_reader`.
    """
    loaded, source = read_any(model)
    samples = load_samples(data, loaded, source=source)
    for notice in samples.notices:
        warnings.warn(notice, NcOnnxWarning, stacklevel=2)
    workload = Workload(loaded, source, Arguments(target, providers, custom_op_libraries), samples)
    chosen = without_readers(as_config("auto" if config is None else config))
    return measure_layers(workload, chosen, statistics)


def measure_layers(
    workload: Workload,
    config: BaseConfig,
    statistics: Statistics | None = None,
    only: Collection[str] | None = None,
    deadline: float = math.inf,
) -> list[LayerSensitivity]:
    """Raises TimeoutError once `time.monotonic()` passes `deadline`."""
    samples = (workload.real_samples or load_samples("random", workload.model)).spread(FEW_SAMPLES)
    jobs = jobs_for(config)
    runtime = workload.settings(config).runtime
    if is_staged(config):
        fitted = workload.earlier_fit(jobs) or workload.fit(jobs, statistics)
        judge = Judge(fitted.model, samples, runtime, workload.settings(config).criteria)
        return fitted.rank(judge, raised_layers(config.to_recipe()), only, deadline=deadline)

    # A plain function has no plan, so it runs for each measurement, with the others excluded.
    model = copy_model(workload.model)
    mapping = config.to_config_mapping(normalize(model).items())
    sizes = {x.name: x.size for x in find_layers(model) if (x.name, x.node.op_type) in mapping}
    judge = Judge(model, samples, runtime, workload.settings(config).criteria)

    def error_of(group: Group) -> float:
        alone = with_float(config, [name for name in sizes if name not in group])
        return judge.verdict(workload.fit(jobs_for(alone)).build().model).loss

    layers = [
        LayerSensitivity(n, 0, size) for n, size in sizes.items() if only is None or n in only
    ]
    return measured(layers, error_of, deadline=deadline)
