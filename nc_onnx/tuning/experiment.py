"""Experiment: build and judge configs on one model, for a search loop that is not ours."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from nc_onnx.calibration.statistics import Statistics
from nc_onnx.config import BaseConfig, ConfigLike, WeightOnlyConfig, as_config
from nc_onnx.data import load_samples
from nc_onnx.errors import ConfigError, DataError
from nc_onnx.files import guarded
from nc_onnx.fitting.fitted import Fitted
from nc_onnx.fitting.settings import Arguments
from nc_onnx.fitting.stages import Job, Stage, jobs_for, run_stage, steps_of
from nc_onnx.graph.loading import ModelSource, load_model
from nc_onnx.graph.model import ONNXModel, read_any
from nc_onnx.measure.criteria import AgreementFunction
from nc_onnx.measure.judge import Judge
from nc_onnx.ops.targets import Target
from nc_onnx.precision.recipes import MIXED, raised_layers
from nc_onnx.progress import Progress, reporting
from nc_onnx.quantizer.forms import Choice
from nc_onnx.run.entry import conclude
from nc_onnx.run.result import PathLike, QuantizationResult
from nc_onnx.runtime.session import Provider
from nc_onnx.tuning.workload import Workload

# These only say which grid a weight is rounded to.
_GRID_FIELDS = ("weight_bits", "weight_group_size", "weight_sym")


class Experiment:
    """Reads a model and its samples once, and keeps what one config learnt for the next.

    Args:
        model: A path, a ModelProto or its bytes. It is never changed.
        data: Samples for calibration, and for `judge`.
        eval_data: Samples for `judge`, in place of `data`.
        target, providers, custom_op_libraries, threads, progress: As for `quantize`.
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
        threads: int = 0,
        progress: Progress | None = None,
        output_kinds: Mapping[str, str] | None = None,
        agreement_fn: AgreementFunction | None = None,
    ) -> None:
        judging: dict[str, Any] = {"output_kinds": output_kinds, "agreement_fn": agreement_fn}
        arguments = Arguments(target, providers, custom_op_libraries, threads=threads, **judging)
        with reporting(progress), guarded():
            loaded, source = read_any(model)
            fit, judged = (
                None if x is None else load_samples(x, loaded) for x in (data, eval_data)
            )
        self._work = Workload(loaded, source, arguments, fit, judged)
        self._runtime = self._work.settings().runtime
        self._progress = progress
        self._work.settings().criteria.check_names(loaded)
        self._statistics: Statistics | None = None

    def build(
        self, config: ConfigLike | None = None, *, verify: bool = False
    ) -> QuantizationResult:
        """The model that `config` gives. With `verify`, its report is as full as `quantize`'s."""
        config = as_config("auto" if config is None else config)
        _check(config)
        jobs = jobs_for(config)
        with reporting(self._progress):
            if earlier := self._work.earlier_fit(jobs):
                choice: Choice = raised_layers(config.to_recipe())
            elif earlier := self._fit_on_other_grids(config):
                choice = _forms(earlier, jobs)
            else:
                fitted = self._work.fit(jobs, self._statistics)
                result = conclude(fitted, fitted.build(), None, verify=verify)
                if self._work.samples is not None:
                    self._statistics = fitted.statistics
                return result
            return conclude(earlier, earlier.build(choice), None, verify=verify, recipe=config)

    def judge(self, result: QuantizationResult | ModelSource) -> float:
        """The loss that `tune` goes by: 0 for a model that equals the float one."""
        with reporting(self._progress):
            if isinstance(result, QuantizationResult):
                return self._judge.verdict(result._model).loss
            return self._judge.verdict(load_model(result, check_weights=False)).loss

    @cached_property
    def _judge(self) -> Judge:
        if (samples := self._work.eval_samples or self._work.samples) is None:
            raise DataError("Judging needs samples: give the Experiment data or eval_data.")
        return Judge(self._work.model, samples, self._runtime, self._work.settings().criteria)

    def _fit_on_other_grids(self, config: BaseConfig) -> Fitted | None:
        wanted = _apart_from_grids(config)
        fits = (fitted for fitted in reversed(self._work._fits) if fitted.jobs)
        return next((x for x in fits if wanted and _apart_from_grids(x.recipe) == wanted), None)


def _check(config: BaseConfig) -> None:
    if config.expand()[0].to_recipe() != config.to_recipe():
        raise ConfigError("The config lists alternatives. Build each of its expand() in turn.")
    for part in config.parts:
        for name in ("calibration_data_reader", "convert_nchw_to_nhwc", "convert_fp16_to_fp32"):
            if (value := getattr(part, name, None)) is not None and value is not False:
                raise ConfigError(
                    f"{name} cannot be set here: all the configs of an Experiment share its "
                    "samples and its model's inputs."
                )


def _apart_from_grids(config: BaseConfig) -> str:
    """Equal for configs that can share a fit and its integers. "" if the grids steer more."""
    remainder = []
    for algorithm, part in jobs_for(config):
        stages = steps_of(algorithm).keys()
        if not stages or {Stage.RECIPE, Stage.REWRITE} & stages or part.name == MIXED:
            return ""
        ignored = _GRID_FIELDS if isinstance(part, WeightOnlyConfig) else ()
        whole = part.to_dict()
        own, *local = (
            fields
            if isinstance(fields, str)
            else {k: fields[k] for k in fields if k not in ignored}
            for fields in (whole.get("global", whole), *whole.get("local", {}).values())
        )
        # An override can widen the scope, or undo an earlier one.
        is_plain = part.white_list == "*" and all(fields == own for fields in local)
        remainder.append([part.name, own, [] if is_plain else [list(part.local_config), local]])
    return json.dumps(remainder, default=repr)


def _forms(fitted: Fitted, jobs: list[Job]) -> Choice:
    """The layers that these jobs plan otherwise than the fit did."""
    context = fitted.context.scratch()
    context.configs = [config for _, config in jobs]
    for stage in (Stage.PLAN, Stage.ADJUST):
        run_stage(context, jobs, stage)
    new = context.plan.nodes
    old = fitted.context.plan.nodes
    names = (layer.name for layer in context.layers())
    return {name: new[name] for name in names if name in new and new[name] != old.get(name)}
