"""Neural Compressor's `quantize` and `_quantize`."""

from __future__ import annotations

import os
from typing import Any

import onnx

import nc_onnx
from nc_onnx.config import ConfigLike
from nc_onnx.files import guarded
from nc_onnx.fitting.levels import BASIC, at_level
from nc_onnx.graph.loading import ModelSource
from nc_onnx.graph.model import ONNXModel


def quantize(
    model_input: ModelSource | ONNXModel,
    model_output: str | os.PathLike[str],
    quant_config: ConfigLike,
    optimization_level: Any = BASIC,
) -> None:
    """Quantize a model, and write it to a file.

    Args:
        model_input: A path, a ModelProto or an ONNXModel. It is not changed.
        model_output: The path to write.
        quant_config: The config. Its `calibration_data_reader` gives the samples.
        optimization_level: One of onnxruntime's levels. ORT_DISABLE_ALL keeps BatchNorm unfolded,
            and the levels above basic also merge duplicate nodes.
    """
    with guarded():
        nc_onnx.quantize(model_input, model_output, at_level(quant_config, optimization_level))


def _quantize(
    model_input: ModelSource | ONNXModel,
    quant_config: ConfigLike,
    calibration_data_reader: Any = None,
) -> onnx.ModelProto:
    """Run each algorithm of a config, without verifying the result.

    Args:
        model_input: A path, a ModelProto or an ONNXModel. It is not changed.
        quant_config: The config, or its dict form.
        calibration_data_reader: The samples.

    Returns:
        The quantized model.
    """
    data = calibration_data_reader
    return nc_onnx.quantize(model_input, None, quant_config, data=data, verify=False).model
