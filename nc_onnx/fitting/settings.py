"""The settings of a run, from the caller's arguments and the fields of its configs."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from nc_onnx.config import BaseConfig
from nc_onnx.errors import ConfigError
from nc_onnx.fitting.integer_io import checked_sides
from nc_onnx.graph.spill import Spill
from nc_onnx.measure.closeness import decibels
from nc_onnx.measure.criteria import AgreementFunction, Criteria
from nc_onnx.measure.rules.base import TOLERANCE
from nc_onnx.ops.targets import Target, get_target
from nc_onnx.runtime.emulation import Runtime
from nc_onnx.runtime.session import Provider, RuntimeOptions


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """What a caller says of a run beside its configs. `quantize` describes all but the last."""

    target: str | Target = "cpu"
    providers: Sequence[Provider] | None = None
    custom_op_libraries: Sequence[str | os.PathLike[str]] = ()
    external_data: bool | None = None
    in_memory: bool = False
    threads: int = 0
    output_kinds: Mapping[str, str] | None = None
    agreement_fn: AgreementFunction | None = None
    tolerance: float | None = None
    min_runtime: str | None = None
    axes: Mapping[str, int] | None = None
    integer_io: bool | str = False
    work_dir: str | os.PathLike[str] | None = None
    #: Whether some samples may be kept from fitting, to verify on.
    holds_out: bool = True

    @classmethod
    def among(cls, given: Mapping[str, Any], work_dir: Any = None) -> Arguments:
        """Pick these arguments from all those of an entry point, so that none can be forgotten.

        `work_dir` is apart, because that of `tune` keeps trials and not weights.
        """
        known = {each.name for each in fields(cls)} - {"work_dir"}
        return cls(**{name: given[name] for name in known & given.keys()}, work_dir=work_dir)


@dataclass(frozen=True)
class Siblings:
    """What all models of a folder hold. A name in a config need be found in only one."""

    #: Operator types by node name.
    nodes: Mapping[str, str]
    outputs: frozenset[str]
    #: For each operator type, the number of models that have it.
    models_with: Mapping[str, int]
    #: Whether some model scores a next token.
    predict_tokens: bool


def fits_to_samples(configs: Sequence[BaseConfig]) -> bool:
    """Whether some config may fit the weights to the samples, and so overfit them."""
    return any(config.holds_out_samples for config in configs)


class Settings:
    """The arguments and the configs' fields about the whole run, checked and reconciled.

    Args:
        configs: The parts of the run's config.
        arguments: The caller's other arguments.
        siblings: None unless the model is one of several in a folder.
    """

    def __init__(
        self, configs: Sequence[BaseConfig], arguments: Arguments, siblings: Siblings | None = None
    ) -> None:
        self._configs = configs
        self.siblings = siblings
        self.target = get_target(arguments.target).since(arguments.min_runtime)
        if not isinstance(arguments.axes, Mapping | None):
            raise ConfigError(f"axes maps the names of axes to sizes, unlike {arguments.axes!r}.")
        self.axes = arguments.axes or {}
        self.integer_io = checked_sides(arguments.integer_io)
        self.options = RuntimeOptions(
            self._providers(arguments.providers),
            arguments.custom_op_libraries,
            arguments.threads,
            arguments.in_memory,
        )
        self.runtime = Runtime(self.options, self.target)
        kinds = self._agreed("output_kinds", arguments.output_kinds)
        tolerance = self._agreed("tolerance", arguments.tolerance)
        tolerance = TOLERANCE if tolerance is None else tolerance
        self.criteria = Criteria(kinds or {}, arguments.agreement_fn, tolerance)
        #: The loss, in dB, at which a model can be expected to meet the tolerance.
        self.accurate_db = round(decibels(1, self.criteria.max_loss), 2)
        self.external_data = self._agreed("use_external_data_format", arguments.external_data)
        self.spill = self._spill(arguments.in_memory)
        self.work_dir = arguments.work_dir
        if not isinstance(self.work_dir, str | os.PathLike | None):
            raise ConfigError(f"work_dir must be a folder's path, not {self.work_dir!r}.")
        if self.work_dir is not None and arguments.in_memory:
            raise ConfigError("work_dir keeps weights on disk, which in_memory forbids. Drop one.")
        self.sampling_size: int | None = self._agreed("calibration_sampling_size")
        self.fits_to_samples = fits_to_samples(configs)
        self.float32 = bool(self._agreed("convert_fp16_to_fp32"))
        self.channels_last = bool(self._agreed("convert_nchw_to_nhwc"))
        self.fold_batch_norm = self._agreed("fold_batch_norm") is not False
        self.merge_duplicates = bool(self._agreed("merge_duplicate_nodes"))

    def _agreed(self, field: str, argument: Any = None) -> Any:
        """The one value that an argument and the configs' fields of the same meaning give."""
        given = [argument, *(getattr(config, field, None) for config in self._configs)]
        values = [list(v) if isinstance(v, tuple) else v for v in given if v is not None]
        if any(value is not values[0] and value != values[0] for value in values[1:]):
            raise ConfigError(f"{field} is set more than once, to different values. Set it once.")
        return values[0] if values else None

    def _providers(self, given: Sequence[Provider] | None) -> Sequence[Provider]:
        if (only := self._agreed("execution_provider")) is not None:
            given = given or [only]
            if list(given) != [only]:
                raise ConfigError(
                    "providers and execution_provider disagree. Set only one of them."
                )
        given = self._agreed("providers", given)
        return ("CPUExecutionProvider",) if given is None else given

    def _spill(self, in_memory: bool) -> Spill:
        every = [c for config in self._configs for c in (config, *config.local_config.values())]
        layer_wise = any(getattr(config, "layer_wise_quant", False) for config in every)
        if layer_wise and in_memory:
            raise ConfigError(
                "layer_wise_quant keeps weights in temporary files, which in_memory forbids. "
                "Turn one of them off."
            )
        return "always" if layer_wise else "never" if in_memory else "huge models"
