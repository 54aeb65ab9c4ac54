"""onnxruntime's data reader and calibration methods, with the same members and values."""

from enum import Enum

from nc_onnx.data import CalibrationDataReader

__all__ = ["CalibrationDataReader", "CalibrationMethod"]


class CalibrationMethod(Enum):
    """How ranges are chosen. Distribution is for float8, and is refused."""

    MinMax = 0
    Entropy = 1
    Percentile = 2
    Distribution = 3
