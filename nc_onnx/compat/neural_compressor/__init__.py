"""The interface of ONNX Neural Compressor and Intel Neural Compressor.

This module defines the names whose behaviour differs from `nc_onnx`'s. The others, such as
`register_algo` and `autotune`, are `nc_onnx`'s own, and can be imported from here too.
"""

from typing import Any

import nc_onnx
import nc_onnx.compat.neural_compressor.tuning  # Or `__getattr__` would give nc_onnx's module.
from nc_onnx.compat.neural_compressor._entry import _quantize as _quantize
from nc_onnx.compat.neural_compressor._entry import quantize
from nc_onnx.compat.neural_compressor._model import ONNXModel
from nc_onnx.compat.neural_compressor.algorithms import Smoother
from nc_onnx.compat.neural_compressor.config import (
    AWQConfig,
    DynamicQuantConfig,
    GPTQConfig,
    RTNConfig,
    SmoothQuantConfig,
    StaticQuantConfig,
    get_default_awq_config,
    get_default_gptq_config,
    get_default_rtn_config,
    get_default_sq_config,
    get_woq_tuning_config,
)
from nc_onnx.compat.neural_compressor.matmul_nbits_quantizer import (
    AWQWeightOnlyQuantConfig,
    GPTQWeightOnlyQuantConfig,
    MatMul4BitsQuantizer,
    MatMulNBitsQuantizer,
    RTNWeightOnlyQuantConfig,
)

__all__ = [
    "AWQConfig",
    "AWQWeightOnlyQuantConfig",
    "DynamicQuantConfig",
    "GPTQConfig",
    "GPTQWeightOnlyQuantConfig",
    "MatMul4BitsQuantizer",
    "MatMulNBitsQuantizer",
    "ONNXModel",
    "RTNConfig",
    "RTNWeightOnlyQuantConfig",
    "SmoothQuantConfig",
    "Smoother",
    "StaticQuantConfig",
    "get_default_awq_config",
    "get_default_gptq_config",
    "get_default_rtn_config",
    "get_default_sq_config",
    "get_woq_tuning_config",
    "quantize",
]

SmoohQuantConfig = SmoothQuantConfig


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(nc_onnx, name)
