"""Neural Compressor's module `data_reader`."""

from nc_onnx.data import CalibrationDataReader

__all__ = ["CalibrationDataReader"]
