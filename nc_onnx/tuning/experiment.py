"""Build and judge configs on one model or folder, for a search loop of the user's own."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from nc_onnx.calibration.statistics import Statistics
from nc_onnx.config import BaseConfig, ConfigLike, WeightOnlyConfig
from nc_onnx.errors import ConfigError, DataError
from nc_onnx.files import guarded
from nc_onnx.fitting.drafting import check_single
from nc_onnx.fitting.fitted import Fitted
from nc_onnx.fitting.settings import Arguments
from nc_onnx.fitting.stages import Job, Stage, jobs_for, run_stage, stages_of
from nc_onnx.graph.loading import ModelSource
from nc_onnx.graph.model import ONNXModel
from nc_onnx.measure.criteria import AgreementFunction
from nc_onnx.ops.targets import Target
from nc_onnx.precision.recipes import MIXED
from nc_onnx.progress import Progress, reporting
from nc_onnx.quantizer.forms import Choice
from nc_onnx.run.application import Application, config_for, read_configs
from nc_onnx.run.candidate import Candidate
from nc_onnx.run.chain import Chain, chain_of
from nc_onnx.run.counterparts import judged_models
from nc_onnx.run.folder import PathLike, is_folder
from nc_onnx.run.quantizing import deliver, make_each, quantize_all, verify_quantized
from nc_onnx.run.result import QuantizationResult
from nc_onnx.runtime.session import Provider
from nc_onnx.tuning.recipes import check_same_interface, statistics_scope
from nc_onnx.tuning.workload import Workload

# These fields only say which grid a weight is rounded to.
_GRID_FIELDS = ("weight_bits", "weight_group_size", "weight_sym")


class Experiment:
    """Reads a model and its samples once, and keeps what one config learnt for the next.

    Args:
        model: A file or folder, a ModelProto or its bytes. It is never changed. The files of a
            folder of several models are fitted anew for each config.
        data: Samples for calibration, and for `judge`.
        eval_data: Samples for `judge`, in place of `data`.
        target, providers, custom_op_libraries, threads, progress: As for `quantize`.
        min_runtime, axes, integer_io, in_memory, tolerance: As for `quantize`.
        output_kinds, agreement_fn: As for `quantize`. `judge` follows them.
    """

    def __init__(
        self,
        model: ModelSource | ONNXModel,
        data: Any = None,
        *,
        eval_data: Any = None,
        target: str | Target = "cpu",
        providers: Sequence[Provider] | None = None,
        custom_op_libraries: Sequence[PathLike] = (),
        min_runtime: str | None = None,
        axes: Mapping[str, int] | None = None,
        integer_io: bool | str = False,
        in_memory: bool = False,
        threads: int = 0,
        progress: Progress | None = None,
        output_kinds: Mapping[str, str] | None = None,
        agreement_fn: AgreementFunction | None = None,
        tolerance: float | None = None,
    ) -> None:
        arguments = Arguments.among(locals())
        with reporting(progress), guarded():
            self._app = Application.open(model, arguments, data=data, eval_data=eval_data)
        self._folder = model if is_folder(model) else None
        self._progress = progress
        self._scored = self._app.eval_feeding or self._app.feeding
        self._workloads = {name: Workload(run) for name, run in self._app.runs.items()}
        self._statistics: dict[str, Statistics] = {}

    def build(
        self, config: ConfigLike | None = None, *, verify: bool = False
    ) -> QuantizationResult:
        """Build the model that a config gives.

        Args:
            config: As for `quantize`.
            verify: Whether to measure the model, which gives the report that `quantize` gives.
        """
        app = self._app
        configs = read_configs(config, self._folder)
        for name in app.runs:
            _check(config_for(configs, name))
        with reporting(self._progress):
            if len(app.runs) > 1:
                candidates = quantize_all(app, configs)
            else:
                candidates = make_each(
                    app, app.runs, lambda n: self._build(n, config_for(configs, n))
                )
            verified = verify_quantized(app, candidates, configs, measure=verify)
            return QuantizationResult(*deliver(app, verified))

    def judge(self, result: QuantizationResult | ModelSource) -> float:
        """The loss that `tune` goes by, which is 0 for a model that equals the float one.

        Args:
            result: What `build` returned, or a quantized model or folder from elsewhere.
        """
        if not self._scored.samples:
            raise DataError(
                "Measuring accuracy needs samples: give the Experiment data or eval_data."
            )
        with reporting(self._progress):
            models = judged_models(self._app, result)
            chained = self._scored.files.values() if self._chain else ()
            alone = (name for name in self._scored.samples if name not in chained)
            losses = [self._workloads[name].judge().verdict(models[name]).loss for name in alone]
            return max([*losses, self._chain.loss(models)] if self._chain else losses)

    @cached_property
    def _chain(self) -> Chain | None:
        is_chain = len(self._app.runs) > 1 and self._scored.is_chained
        return chain_of(self._scored, self._app.runs) if is_chain else None

    def _build(self, name: str, config: BaseConfig) -> Candidate:
        """Build from an earlier fit if one can serve, and otherwise from a new one."""
        workload = self._workloads[name]
        jobs = jobs_for(config)
        if candidate := workload.rebuild(jobs):
            return candidate
        wanted = _apart_from_grids(config)
        for fitted in reversed(workload.fits):
            if wanted and fitted.jobs and _apart_from_grids(fitted.recipe) == wanted:
                return workload.run.build(fitted, _forms(fitted, jobs), config)
        scope = statistics_scope(config)
        candidate = workload.build(jobs, self._statistics.get(scope))
        if workload.run.samples is not None:
            self._statistics[scope] = candidate.statistics()
        return candidate


def _check(config: BaseConfig) -> None:
    check_same_interface(config)
    for part in config.parts:
        check_single(part)
        if getattr(part, "calibration_data_reader", None) is not None:
            raise ConfigError(
                "calibration_data_reader cannot be set here: all the configs of an Experiment "
                "share its samples."
            )


def _apart_from_grids(config: BaseConfig) -> str:
    """A key that is equal for configs which differ only in their grids, and so can share a fit.

    It is "" for a config whose grids steer a rewrite or a search too.
    """
    remainder = []
    for algorithm, part in jobs_for(config):
        stages = stages_of(algorithm).keys()
        if not stages or {Stage.RECIPE, Stage.REWRITE} & stages or part.name == MIXED:
            return ""
        ignored = _GRID_FIELDS if isinstance(part, WeightOnlyConfig) else ()
        own, *local = (
            fields
            if isinstance(fields, str)
            else {k: fields[k] for k in fields if k not in ignored}
            for fields in (part.global_fields(), *part.to_dict().get("local", {}).values())
        )
        # An override can widen the scope, or undo an earlier one.
        is_plain = part.white_list == "*" and all(fields == own for fields in local)
        remainder.append([part.name, own, [] if is_plain else [list(part.local_config), local]])
    return json.dumps(remainder, default=repr)


def _forms(fitted: Fitted, jobs: list[Job]) -> Choice:
    """The forms that these jobs plan for the layers, where they differ from the fit's."""
    context = fitted.context.scratch()
    context.configs = [config for _, config in jobs]
    for stage in (Stage.PLAN, Stage.ADJUST):
        run_stage(context, jobs, stage)
    new = context.plan.nodes
    old = fitted.context.plan.nodes
    names = (layer.name for layer in context.layers())
    return {name: new[name] for name in names if name in new and new[name] != old.get(name)}
