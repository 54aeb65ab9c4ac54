"""The enums of config fields. Each field also takes a member's name or value, in any case."""

from __future__ import annotations

from enum import StrEnum


class QuantType(StrEnum):
    """The type of a quantized tensor. All but QFloat8 are integers."""

    QInt8 = "int8"
    QUInt8 = "uint8"
    QInt16 = "int16"
    QUInt16 = "uint16"
    QInt4 = "int4"
    QUInt4 = "uint4"
    QInt2 = "int2"
    QUInt2 = "uint2"
    #: The E4M3 format. Weights and activations have to use it together.
    QFloat8 = "float8e4m3fn"
    #: The short spelling.
    float8 = QFloat8
    #: onnxruntime's spelling.
    QFLOAT8E4M3FN = QFloat8

    @property
    def bits(self) -> int:
        return 8 if self is QuantType.QFloat8 else int(self.value.rpartition("int")[2])

    @property
    def signed(self) -> bool:
        return not self.value.startswith("u")

    @classmethod
    def of(cls, bits: int, signed: bool) -> QuantType:
        """Return the integer type of this width and signedness."""
        return cls(f"{'' if signed else 'u'}int{bits}")


class QuantFormat(StrEnum):
    """The format of a quantized model: Q/DQ pairs around float operators, or integer operators."""

    QOperator = "qoperator"
    QDQ = "qdq"


class CalibrationMethod(StrEnum):
    """The built-in methods that pick an activation's range."""

    MinMax = "minmax"
    Entropy = "entropy"
    Percentile = "percentile"
    MSE = "mse"


class PowerOfTwo(StrEnum):
    """Whether and how scales are rounded to powers of two."""

    Off = "off"
    NonOverflow = "non_overflow"
    MinMSE = "min_mse"


class WeightFormat(StrEnum):
    """The operator through which a weight-only layer reads its integers."""

    Auto = "auto"
    MatMulNBits = "matmul_nbits"
    DequantizeLinear = "dequantize_linear"
    Cast = "cast"
