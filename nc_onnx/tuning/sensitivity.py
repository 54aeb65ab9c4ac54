"""Rank layers by what quantizing each one alone does to the model's outputs."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Sequence
from typing import Any

from nc_onnx.calibration.sampled_inputs import FEW_SAMPLES
from nc_onnx.calibration.statistics import Statistics
from nc_onnx.choosing.harm import rank
from nc_onnx.config import BaseConfig, ConfigLike, as_config
from nc_onnx.data import load_samples
from nc_onnx.errors import DataError, NcOnnxWarning
from nc_onnx.files import guarded
from nc_onnx.fitting.settings import Arguments
from nc_onnx.fitting.stages import jobs_for
from nc_onnx.graph.loading import ModelSource, copy_model
from nc_onnx.graph.model import ONNXModel
from nc_onnx.graph.normalize import normalize
from nc_onnx.measure.judge import Judge
from nc_onnx.ops.layers import find_layers
from nc_onnx.ops.targets import Target
from nc_onnx.precision.ranking import Group, LayerSensitivity, measured
from nc_onnx.precision.recipes import raised_layers
from nc_onnx.run.application import Application
from nc_onnx.run.folder import PathLike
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
    """List the layers that a config quantizes, the most harmful first.

    Args:
        model: A path, a ModelProto or its bytes. It is never changed.
        config: As for `quantize`.
        data: Samples for calibration, in place of the config's `calibration_data_reader`. The harm
            is measured on a few of them.
        target, statistics, providers, custom_op_libraries: As for `quantize`.
    """
    arguments = Arguments.among(locals())
    chosen = without_readers(as_config("auto" if config is None else config))
    with guarded():
        run = Application.open(model, arguments, configs=chosen, data=data).only_run("rank_layers")
    if run.samples is None:
        raise DataError("Ranking layers needs samples: pass data=.")
    for notice in run.samples.notices:
        warnings.warn(notice, NcOnnxWarning, stacklevel=2)
    return rank_on(Workload(run), chosen, statistics)


def rank_on(
    workload: Workload,
    config: BaseConfig,
    statistics: Statistics | None = None,
    only: Collection[str] | None = None,
    deadline: float = math.inf,
) -> list[LayerSensitivity]:
    """Rank the layers of a workload's model, on random inputs if it has no samples.

    Raises TimeoutError once `time.monotonic()` passes `deadline`.
    """
    run = workload.run
    settings = run.settings(config)
    given = workload.real_samples or load_samples("random", run.model, options=settings.options)
    samples = given.spread(FEW_SAMPLES)
    if is_staged(config):
        fitted = workload.fit(jobs_for(config), statistics)
        return rank(fitted, samples, raised_layers(config.to_recipe()), only, deadline)

    # A plain function has no plan, so it runs for each measurement, with the others excluded.
    model = copy_model(run.model)
    mapping = config.to_config_mapping(normalize(model).items())
    sizes = {x.name: x.size for x in find_layers(model) if (x.name, x.node.op_type) in mapping}
    judge = Judge(model, samples, settings.runtime, settings.criteria)

    def loss_of(group: Group) -> float:
        alone = with_float(config, [name for name in sizes if name not in group])
        return judge.verdict(run.quantize(jobs_for(alone)).judged).loss

    names = (name for name in sizes if only is None or name in only)
    layers = [LayerSensitivity(name, 0, sizes[name]) for name in names]
    return measured(layers, loss_of, deadline=deadline)
