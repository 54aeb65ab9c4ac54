"""ONNXQuantizer, the class through which optimum and transformers.js quantize."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, ClassVar, Literal

import onnx

from nc_onnx.calibration.statistics import Key, Need, Statistics, Summary
from nc_onnx.compat._options import checked
from nc_onnx.compat.onnxruntime._configs import DynamicQuantConfig, StaticQuantConfig
from nc_onnx.compat.onnxruntime._recipes import run_dynamic, run_static
from nc_onnx.compat.onnxruntime._selection import Selection
from nc_onnx.compat.onnxruntime._table import ranges_of
from nc_onnx.compat.onnxruntime.onnx_model import ONNXModel
from nc_onnx.compat.onnxruntime.quant_utils import QuantFormat, QuantType
from nc_onnx.errors import ConfigError, DataError
from nc_onnx.graph.loading import ModelSource
from nc_onnx.numerics.summaries import Range
from nc_onnx.run.result import QuantizationResult

__all__ = ["ONNXQuantizer"]


class ONNXQuantizer:
    """Writes integer operators, with scales that are given or are found at run time.

    After `quantize_model`, `model.model` is the ModelProto, and `model.save_model_to_file` writes
    it. The arguments that are not listed here are those of `quantize_static`.

    Args:
        model: The float model. It is not changed.
        mode: `QuantizationMode.QLinearOps` if `static`, and otherwise `IntegerOps`.
        static: Whether the activations take their scales from `tensors_range`.
        weight_qType: The type of the weights.
        activation_qType: The type of the activations. Dynamic ones are always QUInt8.
        tensors_range: What a calibrator's `compute_data` returned, or `{tensor: (low, high)}`.
    """

    _format: ClassVar[QuantFormat] = QuantFormat.QOperator

    def __init__(
        self,
        model: ModelSource,
        per_channel: bool,
        reduce_range: bool,
        mode: Enum | str,
        static: bool,
        weight_qType: Enum | str,
        activation_qType: Enum | str,
        tensors_range: Any,
        nodes_to_quantize: Sequence[str] | None,
        nodes_to_exclude: Sequence[str] | None,
        op_types_to_quantize: Sequence[str] | None,
        extra_options: Mapping[str, Any] | None = None,
    ) -> None:
        mode = checked(mode, Literal["IntegerOps", "QLinearOps"], "mode")
        if (mode == "QLinearOps") != bool(static):
            raise ConfigError(
                f"mode={mode} with static={static} is not supported. Use QLinearOps for static "
                "quantization, and IntegerOps for dynamic."
            )
        self.model = ONNXModel(model)
        self.tensors_range = tensors_range
        shared: dict[str, Any] = {
            "weight_type": weight_qType,
            "op_types_to_quantize": op_types_to_quantize,
            "nodes_to_quantize": nodes_to_quantize,
            "nodes_to_exclude": nodes_to_exclude,
            "per_channel": per_channel,
            "reduce_range": reduce_range,
            "extra_options": extra_options,
        }
        self._config: StaticQuantConfig | DynamicQuantConfig
        if static:
            # The ranges are chosen already, and "minmax" keeps the whole of each.
            self._config = StaticQuantConfig(
                None, "minmax", self._format, activation_qType, **shared
            )
        elif checked(activation_qType, QuantType, "activation_qType") is QuantType.QUInt8:
            self._config = DynamicQuantConfig(**shared)
        else:
            raise ConfigError("activation_qType must be QUInt8 unless static is true.")

    def quantize_model(self) -> onnx.ModelProto:
        """Quantize the model, put the result in `model`, and return it as a ModelProto."""
        selection = Selection(self.model)
        if isinstance(self._config, StaticQuantConfig):
            result = self._from_ranges(selection, self._config)
        else:
            result = run_dynamic(selection, self._config, None)
        self.model = self.model._quantized(result)
        selection.warn()
        return self.model.model

    def _from_ranges(
        self, selection: Selection, config: StaticQuantConfig
    ) -> QuantizationResult | None:
        ranges = ranges_of(self.tensors_range, "tensors_range")
        summaries: dict[Key, Summary] = {
            Key(Need(tensor)): Range(low, high) for tensor, (low, high) in ranges.items()
        }
        try:
            return run_static(
                selection, config, None, Statistics("", summaries), fits_rounding=False
            )
        except DataError as error:
            raise DataError(
                "tensors_range lacks a tensor that is to be quantized. Calibrate this model with "
                "this module's create_calibrator, for all the operator types that are quantized."
            ) from error
