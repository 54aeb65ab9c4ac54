"""onnxruntime's enums of types and formats, with the same members and values."""

from __future__ import annotations

from enum import Enum
from typing import Self

from nc_onnx.errors import check_choice

__all__ = ["QuantFormat", "QuantType"]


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
