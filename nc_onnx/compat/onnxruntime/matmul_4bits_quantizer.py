"""MatMul4BitsQuantizer, the form of MatMulNBitsQuantizer that transformers.js's script calls."""

from __future__ import annotations

from typing import Any

from nc_onnx.compat.onnxruntime.matmul_nbits_quantizer import (
    DefaultWeightOnlyQuantConfig,
    GPTQWeightOnlyQuantConfig,
    HQQWeightOnlyQuantConfig,
    MatMulNBitsQuantizer,
    RTNWeightOnlyQuantConfig,
)
from nc_onnx.graph.loading import ModelSource

__all__ = [
    "DefaultWeightOnlyQuantConfig",
    "GPTQWeightOnlyQuantConfig",
    "HQQWeightOnlyQuantConfig",
    "MatMul4BitsQuantizer",
    "RTNWeightOnlyQuantConfig",
]


class MatMul4BitsQuantizer(MatMulNBitsQuantizer):
    """MatMulNBitsQuantizer without the argument `bits`, which is 4."""

    def __init__(self, model: ModelSource, *args: Any, **options: Any) -> None:
        super().__init__(model, 4, *args, **options)
