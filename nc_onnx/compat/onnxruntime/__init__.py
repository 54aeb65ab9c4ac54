"""The interface of `onnxruntime.quantization`. docs/migration.md maps each argument to ours."""

from nc_onnx.compat.onnxruntime._configs import (
    DynamicQuantConfig,
    StaticQuantConfig,
    get_qdq_config,
)
from nc_onnx.compat.onnxruntime.calibrate import (
    CalibraterBase,
    CalibrationDataReader,
    CalibrationMethod,
    TensorData,
    TensorsData,
    create_calibrator,
)
from nc_onnx.compat.onnxruntime.matmul_nbits_quantizer import MatMulNBitsQuantizer
from nc_onnx.compat.onnxruntime.qdq_quantizer import QDQQuantizer
from nc_onnx.compat.onnxruntime.quant_utils import (
    QuantFormat,
    QuantizationMode,
    QuantType,
    write_calibration_table,
)
from nc_onnx.compat.onnxruntime.quantize import quantize, quantize_dynamic, quantize_static
from nc_onnx.compat.onnxruntime.shape_inference import quant_pre_process

__all__ = [
    "CalibraterBase",
    "CalibrationDataReader",
    "CalibrationMethod",
    "DynamicQuantConfig",
    "MatMulNBitsQuantizer",
    "QDQQuantizer",
    "QuantFormat",
    "QuantType",
    "QuantizationMode",
    "StaticQuantConfig",
    "TensorData",
    "TensorsData",
    "create_calibrator",
    "get_qdq_config",
    "quant_pre_process",
    "quantize",
    "quantize_dynamic",
    "quantize_static",
    "write_calibration_table",
]
