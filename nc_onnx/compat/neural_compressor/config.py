"""Subclasses of nc_onnx's configs, with Neural Compressor's further members and defaults."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

import onnx
import onnx_ir as ir

import nc_onnx
from nc_onnx.compat._options import (
    check_unpaired_outputs,
    checked,
    refuse_ratios,
    refuse_symmetric,
    weight_format,
)
from nc_onnx.compat.neural_compressor._standing import StandsForBase
from nc_onnx.config import BaseConfig, QuantFormat, WeightFormat, builtin, fields_of
from nc_onnx.errors import ConfigError, suggest
from nc_onnx.graph.loading import ModelSource
from nc_onnx.graph.model import ONNXModel, read_any
from nc_onnx.graph.normalize import name_everything
from nc_onnx.graph.values import name_of
from nc_onnx.ops.layers import layers_of
from nc_onnx.ops.table import is_listed

if TYPE_CHECKING:
    _GPTQ = builtin.WeightOnlyConfig
    _AWQ = builtin.WeightOnlyConfig
    _Smooth = builtin.StaticQuantConfig
else:
    # The core does not import the algorithms, so their classes come from the registry.
    _GPTQ = nc_onnx.GPTQConfig
    _AWQ = nc_onnx.AWQConfig
    _Smooth = nc_onnx.SmoothQuantConfig

_BOTH = [True, False]
# The keys of a static config's `extra_options` that are fields of SmoothQuantConfig.
_SMOOTHING = {
    "SmoothQuantAlpha": "alpha",
    "SmoothQuantFolding": "folding",
    "SmoothQuantOpTypes": "op_types",
    "SmoothQuantCalibIter": "calib_iter",
    "SmoothQuantScalesPerOp": "scales_per_op",
    "AutoAlphaArgs": "auto_alpha_args",
}


class _Members(BaseConfig, metaclass=StandsForBase):
    """The members that all of Neural Compressor's config classes have."""

    #: The fields that can be tuned for each node.
    params_list: ClassVar[list[str]] = []
    _search: ClassVar[Mapping[str, list[Any]]] = {}

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, type(self))
        return is_alike and isinstance(other, BaseConfig) and self.to_dict() == other.to_dict()

    def __getitem__(self, name: str) -> Any:
        if name not in fields_of(self):
            hint = suggest(str(name), fields_of(self))
            raise ConfigError(f"{type(self).__name__} has no field {name!r}. {hint}")
        return getattr(self, name)

    def __setitem__(self, name: str, value: Any) -> None:
        vars(self).update(vars(self.replace(**{name: value})))

    @classmethod
    def get_config_set_for_tuning(cls, **fields: Any) -> Self:
        """Return a config with the given `fields`, and the usual alternatives for the others."""
        return cls(**{**cls._search, **fields})

    @classmethod
    def get_model_info(cls, model: ModelSource | ONNXModel) -> list[tuple[str, str]]:
        """Return the name and type of each node of `model` that this algorithm can quantize."""
        return _pairs(filter(cls._takes, _nodes(model)))

    @classmethod
    def _takes(cls, node: ir.Node) -> bool:
        is_static = issubclass(cls, builtin.StaticQuantConfig)
        return is_listed(node) if is_static else bool(layers_of(node))

    def to_config_mapping(
        self,
        model_info: Any = None,
        config_list: Iterable[BaseConfig] | None = None,
        *,
        model: ModelSource | ONNXModel | None = None,
    ) -> dict[Any, Any]:
        """Return the settings of each node that the config covers.

        Args:
            model_info: `(name, op_type)` for each node, or else a model.
            config_list: Configs to use in place of this one. A later one wins a node.
            model: The model, in place of `model_info`.

        Returns:
            For a model, `{node name: {field: value}}`. For a list of nodes, `{(name, op_type):
            config}` and the model-level fields.
        """
        if isinstance(model_info, str | os.PathLike | onnx.ModelProto | ONNXModel):
            model = model_info
            model_info = None
        if (model is None) == (model_info is None):
            raise ConfigError("to_config_mapping takes either model or model_info.")
        nodes = [] if model is None else _nodes(model)
        every = list(model_info) if model is None else _pairs(nodes)
        mapping: dict[Any, Any] = {}
        for config in config_list or [self]:
            mapping |= BaseConfig.to_config_mapping(config, every)
        if model is None:
            return mapping
        taken = (key for key in _pairs(filter(self._takes, nodes)) if key in mapping)
        return {key[0]: mapping[key].global_fields() for key in taken}


def _nodes(model: ModelSource | ONNXModel) -> list[ir.Node]:
    name_everything(loaded := read_any(model)[0])
    return list(loaded.graph.all_nodes())


def _pairs(nodes: Iterable[ir.Node]) -> list[tuple[str, str]]:
    return [(name_of(node), node.op_type) for node in nodes]


class _Format:
    """The descriptor of the field `quant_format`, which reads and sets `weight_format`."""

    def __get__(self, config: Any, owner: type) -> QuantFormat | None:
        if config is None:
            return None
        is_paired = config.weight_format == WeightFormat.DequantizeLinear
        return QuantFormat.QDQ if is_paired else QuantFormat.QOperator

    def __set__(self, config: Any, value: Any) -> None:
        if value is not None and weight_format(value) is WeightFormat.DequantizeLinear:
            config.weight_format = WeightFormat.DequantizeLinear
        elif value is not None and config.weight_format == WeightFormat.DequantizeLinear:
            config.weight_format = WeightFormat.Auto


@dataclass(eq=False, kw_only=True)
class _WeightOnly(_Members, builtin.WeightOnlyConfig):
    transient_fields: ClassVar[tuple[str, ...]] = ("quant_format",)
    params_list: ClassVar[list[str]] = [
        *("weight_dtype", "weight_bits", "weight_group_size", "weight_sym"),
        *("act_dtype", "accuracy_level"),
    ]
    _search: ClassVar[Mapping[str, list[Any]]] = {"weight_bits": [4, 8], "weight_sym": _BOTH}

    quant_format: Any = _Format()

    def replace(self, **changes: Any) -> Self:
        return super().replace(**{"quant_format": None, **changes})


@dataclass(eq=False, kw_only=True)
class RTNConfig(_WeightOnly, builtin.RTNConfig):
    """`nc_onnx.RTNConfig`, with Neural Compressor's fields `quant_format` and `ratios`."""

    transient_fields: ClassVar[tuple[str, ...]] = (*_WeightOnly.transient_fields, "ratios")

    #: The share of each weight's range to keep. Any other than 1 is refused.
    ratios: Any = None

    def __post_init__(self) -> None:
        refuse_ratios(self.ratios)
        super().__post_init__()


@dataclass(eq=False, kw_only=True)
class GPTQConfig(_WeightOnly, _GPTQ):
    """`nc_onnx.GPTQConfig`, with Neural Compressor's field `quant_format`."""

    _search: ClassVar[Mapping[str, list[Any]]] = {
        **_WeightOnly._search,
        **dict.fromkeys(("actorder", "mse", "per_channel"), _BOTH),
    }


@dataclass(eq=False, kw_only=True)
class AWQConfig(_WeightOnly, _AWQ):
    """`nc_onnx.AWQConfig`, with Neural Compressor's field `quant_format`."""

    _search: ClassVar[Mapping[str, list[Any]]] = {
        **_WeightOnly._search,
        **dict.fromkeys(("enable_auto_scale", "enable_mse_search"), _BOTH),
    }


class _Integer(_Members):
    params_list: ClassVar[list[str]] = ["weight_type", "per_channel", "weight_symmetric"]
    _search: ClassVar[Mapping[str, list[Any]]] = {"per_channel": _BOTH}


class _MaySmooth(_Integer):
    """A base class, since a `__new__` of the config's own would hide its signature from `help`."""

    def __new__(cls, *args: Any, **fields: Any) -> Any:
        config = super().__new__(cls, *args, **fields)
        options = checked(fields.get("extra_options"), dict | None, "extra_options") or {}
        if not checked(options.pop("SmoothQuant", False), bool, "extra_options['SmoothQuant']"):
            return config
        static: Any = cls(*args, **{**fields, "extra_options": options})
        smoothing = {name: options[key] for key, name in _SMOOTHING.items() if key in options}
        # One set of samples serves both steps here, so it is as large as either asks.
        batches = checked(smoothing.pop("calib_iter", 1), int, "SmoothQuantCalibIter")
        if isinstance(static.calibration_sampling_size, int):
            smoothing["calib_iter"] = max(batches, static.calibration_sampling_size)
        return SmoothQuantConfig(**_values(static), **smoothing)


@dataclass(eq=False)
class StaticQuantConfig(_MaySmooth, builtin.StaticQuantConfig):
    """Static quantization with Neural Compressor's defaults: QOperator, per-tensor, 100 batches.

    With `extra_options={"SmoothQuant": True}`, the object is a SmoothQuantConfig with these fields.
    """

    params_list: ClassVar[list[str]] = [
        *_Integer.params_list,
        *("activation_type", "activation_symmetric", "calibrate_method"),
    ]

    quant_format: QuantFormat = QuantFormat.QOperator
    calibration_sampling_size: int | None = 100
    per_channel: bool | None = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        options = checked(self.extra_options, dict | None, "extra_options") or {}
        options.pop("SmoothQuant", None)  # It is off, or `__new__` would have made another class.
        unpaired = options.pop("OpTypesToExcludeOutputQuantization", None)
        self.extra_options = {key: options[key] for key in options if key not in _SMOOTHING}
        super().__post_init__()
        if self.quant_format is not QuantFormat.QOperator:
            check_unpaired_outputs(checked(unpaired or [], list[str], "extra_options"))
        if "quantize_outputs" not in self._given:
            self.quantize_outputs = self.quant_format is QuantFormat.QOperator


def _values(config: BaseConfig) -> dict[str, Any]:
    return {name: getattr(config, name) for name in fields_of(config)}


@dataclass(eq=False, kw_only=True)
class DynamicQuantConfig(_Integer, builtin.DynamicQuantConfig):
    """Dynamic quantization with Neural Compressor's default of one scale for each weight tensor."""

    per_channel: bool | None = False

    def __post_init__(self) -> None:
        if isinstance(self.extra_options, Mapping):
            options = dict(self.extra_options)
            refuse_symmetric(options.pop("ActivationSymmetric", False))
            self.extra_options = options
        super().__post_init__()


@dataclass(eq=False, kw_only=True)
class SmoothQuantConfig(_Members, _Smooth):
    """`nc_onnx.SmoothQuantConfig`, with the members of Neural Compressor's configs."""

    params_list: ClassVar[list[str]] = [*StaticQuantConfig.params_list, "alpha"]
    _search: ClassVar[Mapping[str, list[Any]]] = {"alpha": [n / 20 for n in range(6, 14)]}

    def _as_local(self, config: BaseConfig | Mapping[str, Any] | str | None) -> BaseConfig | str:
        # A script that turned SmoothQuant on in `extra_options` overrides with static configs.
        if type(config) is StaticQuantConfig:
            shared = set(self.model_level_fields) - config._given
            config = {name: value for name, value in _values(config).items() if name not in shared}
        return super()._as_local(config)


SmoohQuantConfig = SmoothQuantConfig


def get_default_rtn_config() -> RTNConfig:
    return RTNConfig()


def get_default_gptq_config() -> GPTQConfig:
    return GPTQConfig()


def get_default_awq_config() -> AWQConfig:
    return AWQConfig()


def get_default_sq_config() -> SmoothQuantConfig:
    return SmoothQuantConfig()


def get_woq_tuning_config(quant_format: Any = QuantFormat.QOperator) -> list[BaseConfig]:
    """Return five asymmetric 4-bit configs in `quant_format` for `autotune`, cheapest first."""
    shared: dict[str, Any] = {"weight_sym": False, "quant_format": quant_format}
    return [
        RTNConfig(**shared),
        GPTQConfig(**shared),
        GPTQConfig(**shared, quant_last_matmul=False),
        GPTQConfig(**shared, weight_group_size=128),
        AWQConfig(**shared),
    ]
