"""onnxruntime's functions that write a quantized model."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

from nc_onnx.compat.onnxruntime._configs import (
    DynamicQuantConfig,
    StaticQuantConfig,
    get_qdq_config,
)
from nc_onnx.compat.onnxruntime._recipes import run_dynamic, run_static
from nc_onnx.compat.onnxruntime._selection import Selection
from nc_onnx.compat.onnxruntime.matmul_nbits_quantizer import MatMulNBitsQuantizer
from nc_onnx.compat.onnxruntime.quant_utils import QuantFormat, QuantType
from nc_onnx.config import BaseConfig
from nc_onnx.errors import ConfigError, DataError
from nc_onnx.files import expanded, guarded
from nc_onnx.graph.loading import ModelSource
from nc_onnx.run.folder import PathLike
from nc_onnx.runtime.session import Provider

__all__ = [
    "DynamicQuantConfig",
    "StaticQuantConfig",
    "get_qdq_config",
    "quantize",
    "quantize_dynamic",
    "quantize_static",
]


def quantize(model_input: ModelSource, model_output: PathLike, quant_config: Any) -> None:
    """Write the model that a config describes.

    Args:
        model_input: The float model. It is not changed.
        model_output: The path to write.
        quant_config: A `StaticQuantConfig`, a `DynamicQuantConfig` or a config of
            `matmul_nbits_quantizer`. It may be onnxruntime's own object.
    """
    _check_path(model_output)
    if hasattr(quant_config, "algorithm"):
        quantizer = MatMulNBitsQuantizer(model_input, algo_config=quant_config)
        with guarded(model=model_output):
            quantizer.process()
        quantizer.model.save_model_to_file(model_output, use_external_data_format=True)
        return
    if isinstance(quant_config, BaseConfig) or not hasattr(quant_config, "weight_type"):
        raise ConfigError(
            "quant_config must be this module's StaticQuantConfig or DynamicQuantConfig, or a "
            f"weight-only config, not a {type(quant_config).__name__} of "
            f"{type(quant_config).__module__}. nc_onnx.quantize takes nc_onnx's own configs."
        )
    selection = Selection(model_input)
    if hasattr(quant_config, "calibration_data_reader"):
        _write_static(selection, quant_config, model_output)
    else:
        run_dynamic(selection, quant_config, model_output)
    selection.warn()


def quantize_dynamic(
    model_input: ModelSource,
    model_output: PathLike,
    op_types_to_quantize: Sequence[str] | None = None,
    per_channel: bool = False,
    reduce_range: bool = False,
    weight_type: Enum | str = QuantType.QInt8,
    nodes_to_quantize: Sequence[str] | None = None,
    nodes_to_exclude: Sequence[str] | None = None,
    use_external_data_format: bool = False,
    extra_options: Mapping[str, Any] | None = None,
) -> None:
    """Write a model with integer weights, whose activations get their scales at run time.

    The arguments mean what they do in onnxruntime. docs/migration.md lists the differences.
    """
    _check_path(model_output)
    config = DynamicQuantConfig(
        weight_type=weight_type,
        op_types_to_quantize=op_types_to_quantize,
        nodes_to_quantize=nodes_to_quantize,
        nodes_to_exclude=nodes_to_exclude,
        per_channel=per_channel,
        reduce_range=reduce_range,
        use_external_data_format=use_external_data_format,
        extra_options=extra_options,
    )
    selection = Selection(model_input)
    run_dynamic(selection, config, model_output)
    selection.warn()


def quantize_static(
    model_input: ModelSource,
    model_output: PathLike,
    calibration_data_reader: Any = None,
    quant_format: Enum | str = QuantFormat.QDQ,
    op_types_to_quantize: Sequence[str] | None = None,
    per_channel: bool = False,
    reduce_range: bool = False,
    activation_type: Enum | str = QuantType.QInt8,
    weight_type: Enum | str = QuantType.QInt8,
    nodes_to_quantize: Sequence[str] | None = None,
    nodes_to_exclude: Sequence[str] | None = None,
    use_external_data_format: bool = False,
    calibrate_method: Enum | str | None = None,
    calibration_providers: Sequence[Provider] | None = None,
    extra_options: Mapping[str, Any] | None = None,
    calibration_cache_path: PathLike | None = None,
) -> None:
    """Write a model with integer weights and calibrated activations.

    The arguments mean what they do in onnxruntime. docs/migration.md lists the differences. Unless
    `calibrate_method` is given, each range is the one of least squared error.
    """
    _check_path(model_output)
    config = StaticQuantConfig(
        calibration_data_reader,
        calibrate_method=calibrate_method,
        quant_format=quant_format,
        activation_type=activation_type,
        weight_type=weight_type,
        op_types_to_quantize=op_types_to_quantize,
        nodes_to_quantize=nodes_to_quantize,
        nodes_to_exclude=nodes_to_exclude,
        per_channel=per_channel,
        reduce_range=reduce_range,
        use_external_data_format=use_external_data_format,
        calibration_providers=calibration_providers,
        extra_options=extra_options,
    )
    selection = Selection(model_input)
    _write_static(selection, config, model_output, calibration_cache_path)
    selection.warn()


def _check_path(output: Any) -> None:
    if not isinstance(output, str | os.PathLike):
        raise ConfigError(f"model_output must be a path, not {output!r}.")


def _write_static(
    selection: Selection, config: StaticQuantConfig, output: PathLike, cache: PathLike | None = None
) -> None:
    """Quantize from the cache if it exists. Otherwise calibrate, and fill the cache if named."""
    is_cached = cache is not None and expanded(cache).exists()
    if config.calibration_data_reader is None and not is_cached:
        raise DataError("Pass calibration_data_reader, or a calibration_cache_path that exists.")
    with guarded(statistics=None if is_cached else cache):
        # A cache holds ranges only, and must give the model that the samples gave.
        result = run_static(
            selection, config, output, cache if is_cached else None, fits_rounding=cache is None
        )
    if result is not None and cache is not None and not is_cached:
        result.statistics.save(cache)
