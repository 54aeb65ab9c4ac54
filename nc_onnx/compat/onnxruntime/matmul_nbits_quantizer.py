"""MatMulNBitsQuantizer, and the configs of its algorithms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, ClassVar

import onnx_ir as ir

from nc_onnx.compat._options import weight_format
from nc_onnx.compat.onnxruntime._selection import Selection, listed, literal
from nc_onnx.compat.onnxruntime.quant_utils import QuantFormat
from nc_onnx.errors import ConfigError, check_choice
from nc_onnx.fitting.settings import Arguments
from nc_onnx.graph.loading import ModelSource
from nc_onnx.graph.model import ONNXModel
from nc_onnx.graph.saving import save_model
from nc_onnx.graph.values import input_at, is_op
from nc_onnx.run.folder import PathLike

__all__ = [
    "DefaultWeightOnlyQuantConfig",
    "GPTQWeightOnlyQuantConfig",
    "HQQWeightOnlyQuantConfig",
    "MatMulNBitsQuantizer",
    "RTNWeightOnlyQuantConfig",
]

_Axes = Sequence[tuple[str, int]] | Mapping[str, int] | None
_ALGORITHMS = {"DEFAULT": "hqq", "RTN": "rtn", "HQQ": "hqq", "GPTQ": "gptq"}
#: For each operator: the input that is its weight, and the axis that blocks run along.
_WEIGHTS = {"MatMul": (1, 0), "Gather": (0, 1)}


@dataclass
class DefaultWeightOnlyQuantConfig:
    """Rounding to the nearest level, on scales fitted to the weights."""

    algorithm: ClassVar[str] = "DEFAULT"

    block_size: int = 128
    is_symmetric: bool = False
    accuracy_level: int | None = None
    quant_format: Enum | str = QuantFormat.QOperator
    op_types_to_quantize: Sequence[str] | None = None
    quant_axes: _Axes = None
    bits: int = 4
    channel_wised_quantize: bool = False


@dataclass
class RTNWeightOnlyQuantConfig:
    """Rounding to the nearest level, on scales that cover each block."""

    algorithm: ClassVar[str] = "RTN"

    ratios: Mapping[str, float] | None = None
    quant_format: Enum | str = QuantFormat.QOperator
    op_types_to_quantize: Sequence[str] | None = None
    customized_weight_config: Mapping[str, Any] | None = None


@dataclass
class HQQWeightOnlyQuantConfig:
    """Half-quadratic quantization."""

    algorithm: ClassVar[str] = "HQQ"

    block_size: int = 128
    bits: int = 4
    axis: int = 1
    quant_format: Enum | str = QuantFormat.QOperator
    op_types_to_quantize: Sequence[str] | None = None
    quant_axes: _Axes = None


@dataclass
class GPTQWeightOnlyQuantConfig:
    """Rounding fitted to the data. `block_size` is the solver's, and not that of the scales."""

    algorithm: ClassVar[str] = "GPTQ"

    calibration_data_reader: Any = None
    percdamp: float = 0.01
    block_size: int = 128
    actorder: bool = False
    mse: bool = False
    perchannel: bool = True
    quant_format: Enum | str = QuantFormat.QOperator
    op_types_to_quantize: Sequence[str] | None = None


class _Model(ONNXModel):
    def save_model_to_file(
        self, output_path: PathLike, use_external_data_format: bool = False
    ) -> None:
        external = bool(use_external_data_format) or None
        save_model(self._snapshot(), output_path, self._source, external_data=external)


class MatMulNBitsQuantizer:
    """Stores the weights of MatMul nodes in blocks of 2, 4 or 8 bits.

    After `process`, `model.model` is the ModelProto, and `model.save_model_to_file` writes it.
    The settings that `algo_config` has take the place of the arguments of the same names.
    """

    def __init__(
        self,
        model: ModelSource,
        bits: int = 4,
        block_size: int = 128,
        is_symmetric: bool = False,
        accuracy_level: int | None = None,
        nodes_to_exclude: Sequence[str] | None = None,
        nodes_to_include: Sequence[str] | None = None,
        quant_format: Enum | str = QuantFormat.QOperator,
        op_types_to_quantize: Sequence[str] | None = None,
        quant_axes: _Axes = None,
        channel_wised_quantize: bool = False,
        algo_config: Any = None,
    ) -> None:
        self.model = _Model(model)
        self.nodes_to_exclude = nodes_to_exclude
        self.nodes_to_include = nodes_to_include
        self._arguments = DefaultWeightOnlyQuantConfig(
            *(block_size, is_symmetric, accuracy_level, quant_format, op_types_to_quantize),
            *(quant_axes, bits, channel_wised_quantize),
        )
        self.algo_config = algo_config or self._arguments

    def process(self) -> None:
        """Quantize. The model that was given is not changed."""
        selection = Selection(self.model._snapshot())
        recipe = self._recipe(selection)
        data = getattr(self.algo_config, "calibration_data_reader", None)
        if recipe and (result := selection.quantize(recipe, Arguments(), None, data=data)):
            quantized = _Model(result.one_model().model)
            quantized._source = self.model._source
            self.model = quantized
        selection.warn()

    def _recipe(self, selection: Selection) -> dict[str, Any]:
        """Empty if no node is selected."""
        algorithm: Any = getattr(self.algo_config, "algorithm", self.algo_config)
        check_choice("algo_config", algorithm, tuple(_ALGORITHMS))
        settings = {**vars(self._arguments), **vars(self.algo_config)}
        _refuse_unsupported(settings)
        fields: dict[str, Any] = {}
        if algorithm == "GPTQ":
            fields = {
                name: settings[name] for name in ("percdamp", "actorder", "mse", "block_size")
            }
            fields["per_channel"] = settings["perchannel"]
            settings["block_size"] = self._arguments.block_size
        is_whole = settings["channel_wised_quantize"] or not fields.get("per_channel", True)
        fields |= {
            "weight_bits": settings["bits"],
            "tied_bits": settings["bits"],
            "weight_group_size": -1 if is_whole else settings["block_size"],
            "weight_sym": bool(settings["is_symmetric"]),
            "weight_format": weight_format(settings["quant_format"]),
            "accuracy_level": settings["accuracy_level"] or 0,
            "nodes_to_quantize": self._nodes(selection, settings["op_types_to_quantize"]),
        }
        if fields["weight_format"] != "matmul_nbits":  # the level is an attribute of that operator
            del fields["accuracy_level"]
        return {_ALGORITHMS[algorithm]: fields} if fields["nodes_to_quantize"] else {}

    def _nodes(self, selection: Selection, op_types: Any) -> list[str] | None:
        """Those that read a matrix directly. A head that transposes a float table would copy it."""
        types = listed(op_types, "op_types_to_quantize") or ["MatMul"]
        included = set(selection.named(self.nodes_to_include, "nodes_to_include"))
        excluded = set(selection.named(self.nodes_to_exclude, "nodes_to_exclude"))
        names = literal(
            name
            for name, node in selection.nodes.items()
            if (node.op_type in types or name in included) and name not in excluded
            if _reads_matrix(node)
        )
        if names is None:
            selection.notices.append(
                f"The model stays float: no selected {' or '.join(types)} node has a constant "
                "matrix. nc_onnx.quantize also takes Gemm and Conv."
            )
        return names


def _reads_matrix(node: ir.Node) -> bool:
    weight = input_at(node, _WEIGHTS[node.op_type][0]) if is_op(node, *_WEIGHTS) else None
    tensor = None if weight is None else ir.convenience.get_const_tensor(weight)
    return tensor is not None and len(tensor.shape) == 2 and tensor.dtype.is_floating_point()


def _refuse_unsupported(settings: Mapping[str, Any]) -> None:
    for name in ("ratios", "customized_weight_config"):
        if settings.get(name):
            raise ConfigError(f"{name} is not supported. Use nc_onnx.RTNConfig and its set_local.")
    if settings.get("axis", 1) != 1:
        raise ConfigError("axis must be 1: MatMulNBits has its blocks along the input channels.")
    for op_type, axis in dict(settings["quant_axes"] or ()).items():
        if op_type not in _WEIGHTS or axis != _WEIGHTS[op_type][1]:
            raise ConfigError(f"quant_axes takes MatMul 0 and Gather 1, not {op_type} {axis}.")
