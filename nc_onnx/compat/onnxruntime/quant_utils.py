"""onnxruntime's enums, with the same members and values, and its helpers for scripts."""

from __future__ import annotations

from enum import Enum
from typing import Self

import onnx

from nc_onnx.compat.onnxruntime._table import write_calibration_table
from nc_onnx.errors import check_choice
from nc_onnx.graph.loading import ModelSource, load_model
from nc_onnx.graph.normalize import infer_shapes
from nc_onnx.graph.saving import to_proto

__all__ = [
    "QuantFormat",
    "QuantType",
    "QuantizationMode",
    "load_model_with_shape_infer",
    "write_calibration_table",
]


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


def load_model_with_shape_infer(model_path: ModelSource) -> onnx.ModelProto:
    """Return the model with all its weights, and with the shapes that can be inferred."""
    model = load_model(model_path)
    infer_shapes(model)
    return to_proto(model)
