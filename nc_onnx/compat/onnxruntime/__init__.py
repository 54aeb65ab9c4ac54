"""The interface of `onnxruntime.quantization`. docs/migration.md maps each argument to ours."""

from nc_onnx.compat.onnxruntime._quantize import quantize_dynamic, quantize_static
from nc_onnx.compat.onnxruntime.calibrate import CalibrationDataReader, CalibrationMethod
from nc_onnx.compat.onnxruntime.matmul_nbits_quantizer import MatMulNBitsQuantizer
from nc_onnx.compat.onnxruntime.quant_utils import QuantFormat, QuantType
from nc_onnx.compat.onnxruntime.shape_inference import quant_pre_process

__all__ = [
    "CalibrationDataReader",
    "CalibrationMethod",
    "MatMulNBitsQuantizer",
    "QuantFormat",
    "QuantType",
    "quant_pre_process",
    "quantize_dynamic",
    "quantize_static",
]
