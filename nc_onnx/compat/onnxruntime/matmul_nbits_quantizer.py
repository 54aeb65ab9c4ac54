"""MatMulNBitsQuantizer, and the configs of its algorithms."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, ClassVar, Literal

import onnx_ir as ir

from nc_onnx.compat._options import Options, refuse_ratios, weight_format
from nc_onnx.compat.onnxruntime._selection import Selection, listed, literal
from nc_onnx.compat.onnxruntime.onnx_model import ONNXModel
from nc_onnx.compat.onnxruntime.quant_utils import QuantFormat
from nc_onnx.errors import ConfigError, check_choice
from nc_onnx.fitting.settings import Arguments
from nc_onnx.graph.loading import ModelSource
from nc_onnx.graph.values import input_at, is_op, name_of

__all__ = [
    "DefaultWeightOnlyQuantConfig",
    "GPTQWeightOnlyQuantConfig",
    "HQQWeightOnlyQuantConfig",
    "KQuantWeightOnlyQuantConfig",
    "MatMulNBitsQuantizer",
    "RTNWeightOnlyQuantConfig",
]

_Axes = Sequence[tuple[str, int]] | Mapping[str, int] | None
_ALGORITHMS = {"DEFAULT": "hqq", "RTN": "rtn", "HQQ": "hqq", "GPTQ": "gptq", "k_quant": "hqq"}
# The default stands for plain rounding, and must be quick. Of what ten rounds of HQQ take off the
# weights' error, the first three take over nine tenths.
_DEFAULT_ROUNDS = 3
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
class KQuantWeightOnlyQuantConfig(RTNWeightOnlyQuantConfig):
    """Scales and zero points that are fitted to each block. Its blocks are never symmetric."""

    algorithm: ClassVar[str] = "k_quant"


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
        self.model = ONNXModel(model)
        self.nodes_to_exclude = nodes_to_exclude
        self.nodes_to_include = nodes_to_include
        self._arguments = DefaultWeightOnlyQuantConfig(
            *(block_size, is_symmetric, accuracy_level, quant_format, op_types_to_quantize),
            *(quant_axes, bits, channel_wised_quantize),
        )
        self.algo_config = algo_config or self._arguments

    def process(self) -> None:
        """Quantize. The model that was given is not changed."""
        selection = Selection(self.model)
        recipe = self._recipe(selection)
        data = getattr(self.algo_config, "calibration_data_reader", None)
        if recipe:
            result = selection.quantize(recipe, Arguments(), None, data=data)
            self.model = self.model._quantized(result)
        selection.warn()

    def _recipe(self, selection: Selection) -> dict[str, Any]:
        """The recipe for the settings, which is empty if they select no node."""
        algorithm: Any = getattr(self.algo_config, "algorithm", self.algo_config)
        check_choice("algo_config", algorithm, tuple(_ALGORITHMS))
        settings = {**vars(self._arguments), **vars(self.algo_config)}
        if not (nodes := self._nodes(selection, settings["op_types_to_quantize"])):
            return {}
        _refuse_unsupported(settings, nodes)
        may_be_symmetric = algorithm != "k_quant"
        fields: dict[str, Any] = {"iterations": _DEFAULT_ROUNDS} if algorithm == "DEFAULT" else {}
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
            "weight_sym": bool(settings["is_symmetric"]) and may_be_symmetric,
            "weight_format": weight_format(settings["quant_format"]),
            "accuracy_level": settings["accuracy_level"] or 0,
            "nodes_to_quantize": literal(map(name_of, nodes)),
        }
        if fields["weight_format"] != "matmul_nbits":  # the level is an attribute of that operator
            del fields["accuracy_level"]
        customized = settings.get("customized_weight_config") or {}
        local = {
            f"{re.escape(name)}$": _local_fields(customized[name], may_be_symmetric)
            for name in map(name_of, nodes)
            if name in customized
        }
        return {_ALGORITHMS[algorithm]: {"global": fields, "local": local}}

    def _nodes(self, selection: Selection, op_types: Any) -> list[ir.Node]:
        """The selected nodes that read a matrix directly.

        A head that transposes a float table is left out, since it would need a copy of it.
        """
        types = listed(op_types, "op_types_to_quantize") or ["MatMul"]
        included = set(selection.named(self.nodes_to_include, "nodes_to_include"))
        excluded = set(selection.named(self.nodes_to_exclude, "nodes_to_exclude"))
        nodes = [
            node
            for name, node in selection.nodes.items()
            if (node.op_type in types or name in included) and name not in excluded
            if _reads_matrix(node)
        ]
        if not nodes:
            selection.notices.append(
                f"The model stays float: no selected {' or '.join(types)} node has a constant "
                "matrix. nc_onnx.quantize also takes Gemm and Conv."
            )
        return nodes


def _reads_matrix(node: ir.Node) -> bool:
    weight = input_at(node, _WEIGHTS[node.op_type][0]) if is_op(node, *_WEIGHTS) else None
    tensor = None if weight is None else ir.convenience.get_const_tensor(weight)
    return tensor is not None and len(tensor.shape) == 2 and tensor.dtype.is_floating_point()


def _local_fields(given: Mapping[str, Any], may_be_symmetric: bool) -> dict[str, Any]:
    """The fields for one node's entry in `customized_weight_config`."""
    schema = {"bits": int, "group_size": int, "scheme": Literal["sym", "asym"]}
    entry = Options(given, schema, "customized_weight_config")
    scheme = entry.get("scheme")
    fields = {
        "weight_bits": entry.get("bits"),
        "weight_group_size": entry.get("group_size"),
        "weight_sym": scheme and scheme == "sym" and may_be_symmetric,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _refuse_unsupported(settings: Mapping[str, Any], nodes: list[ir.Node]) -> None:
    """Refuse the settings that we cannot follow, where they concern one of the selected nodes."""
    weights = {value.name for node in nodes for value in node.inputs if value is not None}
    ratios = settings.get("ratios") or {}
    refuse_ratios({name: ratio for name, ratio in ratios.items() if name in weights})
    if settings.get("axis", 1) != 1:
        raise ConfigError("axis must be 1: MatMulNBits has its blocks along the input channels.")
    present = {node.op_type for node in nodes}
    for op_type, axis in dict(settings["quant_axes"] or ()).items():
        if op_type in present and axis not in (_WEIGHTS[op_type][1], _WEIGHTS[op_type][1] - 2):
            raise ConfigError(f"quant_axes takes MatMul 0 and Gather 1, not {op_type} {axis}.")
