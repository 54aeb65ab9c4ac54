"""The names that scripts import from Neural Compressor's package `quantization`."""

import nc_onnx.compat.neural_compressor.config as config
import nc_onnx.compat.neural_compressor.matmul_nbits_quantizer as matmul_nbits_quantizer
import nc_onnx.compat.neural_compressor.tuning as tuning
from nc_onnx.compat.neural_compressor._entry import quantize
from nc_onnx.config import CalibrationMethod, QuantFormat, QuantType

__all__ = [
    "CalibrationMethod",
    "QuantFormat",
    "QuantType",
    "config",
    "matmul_4bits_quantizer",
    "matmul_nbits_quantizer",
    "quantize",
    "tuning",
]

# One module has both quantizers.
matmul_4bits_quantizer = matmul_nbits_quantizer
