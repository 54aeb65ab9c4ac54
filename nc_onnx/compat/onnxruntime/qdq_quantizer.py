"""QDQQuantizer, the class through which optimum quantizes statically."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, ClassVar

from nc_onnx.compat.onnxruntime.onnx_quantizer import ONNXQuantizer
from nc_onnx.compat.onnxruntime.quant_utils import QuantFormat, QuantizationMode
from nc_onnx.graph.loading import ModelSource

__all__ = ["QDQQuantizer"]


class QDQQuantizer(ONNXQuantizer):
    """Writes Q/DQ pairs with given ranges. Its arguments are those of a static `ONNXQuantizer`."""

    _format: ClassVar[QuantFormat] = QuantFormat.QDQ

    def __init__(
        self,
        model: ModelSource,
        per_channel: bool,
        reduce_range: bool,
        weight_qType: Enum | str,
        activation_qType: Enum | str,
        tensors_range: Any,
        nodes_to_quantize: Sequence[str] | None,
        nodes_to_exclude: Sequence[str] | None,
        op_types_to_quantize: Sequence[str] | None,
        extra_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(
            model,
            per_channel,
            reduce_range,
            mode=QuantizationMode.QLinearOps,
            static=True,
            weight_qType=weight_qType,
            activation_qType=activation_qType,
            tensors_range=tensors_range,
            nodes_to_quantize=nodes_to_quantize,
            nodes_to_exclude=nodes_to_exclude,
            op_types_to_quantize=op_types_to_quantize,
            extra_options=extra_options,
        )
