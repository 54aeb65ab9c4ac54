"""Quark's configuration classes. Scripts edit them freely, so they are checked only when used."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from nc_onnx.config import CalibrationMethod, QuantFormat, QuantType


class PowerOfTwoMethod(Enum):
    """How a power-of-two scale is chosen: the least that never clips, or that of least error."""

    NonOverflow = 0
    MinMSE = 1


class ExtendedQuantFormat(Enum):
    """Quark's extended formats. As in Quark, only QDQ can be written."""

    QOperator = 0
    QDQ = 1


class ExtendedQuantType(Enum):
    """Quark's types. The 32-bit, BFP and MX ones need AMD's custom operators, and are refused."""

    QInt8 = 1
    QUInt8 = 2
    QInt16 = 3
    QUInt16 = 4
    QInt4 = 5
    QUInt4 = 6
    QInt32 = 7
    QUInt32 = 8
    QFloat16 = 9
    QBFloat16 = 10
    QBFP = 11
    QMX = 12


@dataclass
class QuantizationConfig:
    """Quark's settings for quantizing a model. docs/migration.md describes each field.

    A field that takes an enum also takes onnxruntime's enum of the same name.
    """

    calibrate_method: Enum | str = CalibrationMethod.MinMax
    quant_format: Enum | str = QuantFormat.QDQ
    activation_type: Enum | str = QuantType.QInt8
    weight_type: Enum | str = QuantType.QInt8
    input_nodes: list[str] = field(default_factory=list)
    output_nodes: list[str] = field(default_factory=list)
    op_types_to_quantize: list[str] = field(default_factory=list)
    nodes_to_quantize: list[str] = field(default_factory=list)
    extra_op_types_to_quantize: list[str] = field(default_factory=list)
    nodes_to_exclude: list[str] = field(default_factory=list)
    subgraphs_to_exclude: list[Sequence[Sequence[str]]] = field(default_factory=list)
    specific_tensor_precision: bool = False
    execution_providers: list[Any] = field(default_factory=lambda: ["CPUExecutionProvider"])
    per_channel: bool = False
    reduce_range: bool = False
    optimize_model: bool = True
    use_dynamic_quant: bool = False
    use_external_data_format: bool = False
    convert_fp16_to_fp32: bool = False
    convert_nchw_to_nhwc: bool = False
    include_sq: bool = False
    include_rotation: bool = False
    include_cle: bool = True
    include_auto_mp: bool = False
    include_fast_ft: bool = False
    enable_npu_cnn: bool = False
    enable_npu_transformer: bool = False
    debug_mode: bool = False
    crypto_mode: bool = False
    print_summary: bool = True
    ignore_warnings: bool = True
    log_severity_level: int = 1
    extra_options: dict[str, Any] = field(default_factory=dict)


@dataclass
class Config:
    """The whole configuration of a ModelQuantizer."""

    global_quant_config: QuantizationConfig
