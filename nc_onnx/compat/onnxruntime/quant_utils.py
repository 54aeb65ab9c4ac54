"""onnxruntime's enums, with the same members and values, and its writer of tables."""

from __future__ import annotations

from enum import Enum
from typing import Self

from nc_onnx.compat.onnxruntime._table import write_calibration_table
from nc_onnx.errors import check_choice

__all__ = ["QuantFormat", "QuantType", "QuantizationMode", "write_calibration_table"]


class _Named(Enum):
    """An enum that converts to and from its members' names, as scripts need for argparse."""

    def __str__(self) -> str:
        return self.name

    @classmethod
    def from_string(cls, name: str) -> Self:
        check_choice(cls.__name__, name, tuple(cls.__members__))
        return cls[name]


class QuantType(_Named):
    """The type of weights or activations. QFLOAT8E4M3FN is refused."""

    QInt8 = 0
    QUInt8 = 1
    QFLOAT8E4M3FN = 2
    QInt16 = 3
    QUInt16 = 4
    QInt4 = 5
    QUInt4 = 6


class QuantFormat(_Named):
    """The format of a quantized model: integer operators, or Q/DQ pairs around float ones."""

    QOperator = 0
    QDQ = 1


class QuantizationMode(_Named):
    """The integer operators of ONNXQuantizer: those for run-time scales, or for fixed ones."""

    IntegerOps = 0
    QLinearOps = 1
