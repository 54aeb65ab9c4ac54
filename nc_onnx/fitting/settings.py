"""The settings of a whole run, which arguments and any of its configs may give."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from nc_onnx.config import BaseConfig
from nc_onnx.errors import ConfigError
from nc_onnx.fitting.deployment import checked_sides
from nc_onnx.graph.spill import Spill
from nc_onnx.measure.criteria import AgreementFunction, Criteria
from nc_onnx.ops.targets import Target, get_target
from nc_onnx.runtime.emulation import Runtime
from nc_onnx.runtime.session import Provider, RuntimeOptions

_COSTLY_BYTES = 250_000_000


@dataclass(frozen=True)
class Siblings:
    """What a model's run takes from the other models of its folder."""

    #: Operator types by node name. A selector need match in only one of the models.
    nodes: Mapping[str, str] = field(default_factory=dict)
    #: Given the run's Context, what its ROUND stage runs in.
    rounding: Callable[[Any], AbstractContextManager[Any]] = nullcontext
    #: Runs what follows the saving, or keeps it until the folder is in its place.
    finishing: Callable[[Callable[[], None]], object] = operator.call


@dataclass(frozen=True)
class Arguments:
    """What a caller says of a run beside its configs."""

    target: str | Target = "cpu"
    providers: Sequence[Provider] | None = None
    custom_op_libraries: Sequence[str | os.PathLike[str]] = ()
    external_data: bool | None = None
    in_memory: bool = False
    threads: int = 0
    output_kinds: Mapping[str, str] | None = None
    agreement_fn: AgreementFunction | None = None
    siblings: Siblings = field(default_factory=Siblings)
    min_runtime: str | None = None
    axes: Mapping[str, int] | None = None
    integer_io: bool | str = False
    work_dir: str | os.PathLike[str] | None = None


class Settings:
    """The arguments and the configs' fields about the whole run, reconciled once."""

    def __init__(self, configs: Sequence[BaseConfig], arguments: Arguments) -> None:
        self._configs = configs
        self.siblings = arguments.siblings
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
        kinds = self._agreed("output_kinds", arguments.output_kinds)
        self.criteria = Criteria(kinds or {}, arguments.agreement_fn)
        self.runtime = Runtime(self.options, self.target)
        self.external_data = self._agreed("use_external_data_format", arguments.external_data)
        self.spill = self._spill(arguments.in_memory)
        self.work_dir = arguments.work_dir
        if not isinstance(self.work_dir, str | os.PathLike | None):
            raise ConfigError(f"work_dir must be a folder's path, not {self.work_dir!r}.")
        if self.work_dir is not None and arguments.in_memory:
            raise ConfigError("work_dir keeps weights on disk, which in_memory forbids. Drop one.")
        self.sampling_size: int | None = self._agreed("calibration_sampling_size")
        self.holds_out = any(config.holds_out_samples for config in configs)
        self.float32 = bool(self._agreed("convert_fp16_to_fp32"))
        self.channels_last = bool(self._agreed("convert_nchw_to_nhwc"))
        self.fold_batch_norm = self._agreed("fold_batch_norm") is not False
        self.merge_duplicates = bool(self._agreed("merge_duplicate_nodes"))

    def saves_first(self, output: str | os.PathLike[str] | None, float_bytes: int) -> bool:
        """Whether to save before verifying. A quick run rather leaves nothing if it fails."""
        return output is not None and (self.work_dir is not None or float_bytes > _COSTLY_BYTES)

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
