"""The Python interface of quantize-rs. Every failure is a RuntimeError, and an NcOnnxError."""

from __future__ import annotations

import contextlib
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import onnx_ir as ir

from nc_onnx.config import (
    BaseConfig,
    CalibrationMethod,
    RTNConfig,
    StaticQuantConfig,
    WeightFormat,
    coerce,
)
from nc_onnx.data import RandomData
from nc_onnx.errors import ConfigError, NcOnnxError, NcOnnxWarning, suggest
from nc_onnx.files import guarded
from nc_onnx.fitting.settings import Arguments
from nc_onnx.graph.loading import load_model
from nc_onnx.graph.model import ONNXModel
from nc_onnx.graph.normalize import name_everything
from nc_onnx.graph.values import is_op, name_of
from nc_onnx.run.quantizing import run_quantization

__all__ = ["ModelInfo", "model_info", "quantize", "quantize_with_calibration"]

_Path = str | os.PathLike[str]


class _Failure(NcOnnxError, RuntimeError):
    """What quantize-rs raises for any cause. Ours is its `__cause__`."""


@dataclass(frozen=True)
class ModelInfo:
    """A model's graph name, `model_version`, node count, and input and output names."""

    name: str
    version: int
    num_nodes: int
    inputs: list[str]
    outputs: list[str]


def model_info(input_path: _Path) -> ModelInfo:
    """Describe a model. Initializers that it lists as inputs count as inputs."""
    with _failing("Failed to load model"):
        model = load_model(input_path, check_weights=False)
    graph = model.graph
    inputs, outputs = (list(map(name_of, values)) for values in (graph.inputs, graph.outputs))
    return ModelInfo(graph.name or "", model.model_version or 0, len(graph), inputs, outputs)


def quantize(
    input_path: _Path,
    output_path: _Path,
    bits: int = 8,
    per_channel: bool = False,
    excluded_layers: Sequence[str] | None = None,
    min_elements: int = 0,
    layer_bits: Mapping[str, int] | None = None,
    native_int4: bool = False,
    symmetric: bool = False,
) -> None:
    """Store the weights as integers behind DequantizeLinear.

    Layers are named by node or by weight. 4-bit levels take a byte each, unless `native_int4`.
    """

    def width(count: int) -> dict[str, Any]:
        storage = "int4" if native_int4 and _checked_bits(count) == 4 else "int8"
        return {"weight_bits": _checked_bits(count), "tied_bits": count, "storage_type": storage}

    with _quantizing(input_path, output_path) as model:
        config = RTNConfig(
            weight_sym=symmetric,
            per_channel=per_channel,
            weight_group_size=-1,
            weight_format=WeightFormat.DequantizeLinear,
            **width(bits),
        )
        _write(model, output_path, config, excluded_layers, min_elements, layer_bits, width, None)


def quantize_with_calibration(
    input_path: _Path,
    output_path: _Path,
    calibration_data: _Path | None = None,
    bits: int = 8,
    per_channel: bool = False,
    method: str = "minmax",
    num_samples: int = 100,
    sample_shape: Sequence[int] | None = None,
    excluded_layers: Sequence[str] | None = None,
    min_elements: int = 0,
    layer_bits: Mapping[str, int] | None = None,
    native_int4: bool = False,
    symmetric: bool = False,
) -> None:
    """Quantize weights to `bits` and activations to 8 bits, with ranges from calibration.

    Without `calibration_data`, `num_samples` random ones are drawn. `sample_shape` is the shape
    of one of those, without the batch axis.
    """

    def width(count: int) -> dict[str, Any]:
        is_narrow = _checked_bits(count) == 4
        return {
            "weight_type": "int4" if is_narrow and native_int4 else "int8",
            "weight_range_bits": 4 if is_narrow and not native_int4 else None,
        }

    methods = list(map(str, CalibrationMethod))
    if (name := str(method).lower()) not in methods:
        raise _Failure(f"Unknown method {method!r}. {suggest(name, methods)}")
    with _quantizing(input_path, output_path) as model:
        config = StaticQuantConfig(
            calibrate_method=name,
            percentile=99.9 if name == CalibrationMethod.Percentile else None,
            per_channel=per_channel,
            # An integer Conv takes one zero point for all of its channels.
            weight_symmetric=symmetric or per_channel,
            **width(bits),
        )
        data: Any = calibration_data
        if data is None:
            data = _random_samples(model.ir_model, num_samples, sample_shape)
        _write(model, output_path, config, excluded_layers, min_elements, layer_bits, width, data)


@contextlib.contextmanager
def _failing(action: str) -> Iterator[None]:
    try:
        yield
    except NcOnnxError as error:
        raise _Failure(f"{action}: {error}") from error


@contextlib.contextmanager
def _quantizing(path: _Path, output: _Path) -> Iterator[ONNXModel]:
    """The model, inside the run that it is loaded for."""
    with guarded():
        with _failing("Failed to load model"):
            model = ONNXModel(path)
        with _failing("Quantization failed"):
            if not isinstance(output, str | os.PathLike):
                raise ConfigError(f"output_path must be a path, not {output!r}.")
            yield model


def _checked_bits(bits: Any) -> int:
    try:
        return int(coerce(bits, Literal[4, 8]))
    except ConfigError:
        raise ConfigError(f"bits must be 4 or 8, not {bits!r}.") from None


def _random_samples(model: ir.Model, count: int, shape: Sequence[int] | None) -> RandomData:
    if shape is None:
        return RandomData(count)
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    if len(inputs) != 1:
        raise ConfigError("sample_shape is for a model with one input. Leave it unset.")
    batch = inputs[0].shape[0] if inputs[0].shape else None
    sizes = [batch if isinstance(batch, int) and batch > 0 else 1, *coerce(shape, list[int])]
    return RandomData(count, {name_of(inputs[0]): sizes})


def _nodes_by_layer(model: ir.Model) -> dict[str, list[str]]:
    """For each node's name that node, and for each weight's name the nodes that read it."""
    name_everything(model)
    nodes = {name_of(node): [name_of(node)] for node in model.graph.all_nodes()}
    for weight in (value for graph in model.graphs() for value in graph.initializers.values()):
        readers = list(weight.consumers())
        for reader in readers:  # grows as it goes
            if is_op(reader, "Identity", "Cast", "Transpose"):
                readers.extend(reader.outputs[0].consumers())
        nodes.setdefault(name_of(weight), list(map(name_of, readers)))
    return nodes


def _write(
    wrapper: ONNXModel,
    output: _Path,
    config: BaseConfig,
    excluded: Sequence[str] | None,
    min_elements: int,
    layer_bits: Mapping[str, int] | None,
    width: Callable[[int], dict[str, Any]],
    data: Any,
) -> None:
    excluded = coerce(excluded, list[str] | None) or []
    local = coerce(layer_bits, dict[str, int] | None) or {}
    nodes = _nodes_by_layer(wrapper.ir_model) if excluded or local else {}
    for layer in (*excluded, *local):
        if layer not in nodes:
            raise ConfigError(f"The model has no node or weight {layer!r}. {suggest(layer, nodes)}")
    names = [name for layer in excluded for name in nodes[layer]]
    config = config.replace(nodes_to_exclude=names or None, min_elements=min_elements)
    for layer, count in local.items():
        for name in nodes[layer]:
            config.set_local(f"{re.escape(name)}$", width(count))
    result = run_quantization(wrapper, output, config, Arguments(), data=data)
    for message in result.report.warnings if data is not None else ():
        warnings.warn(message, NcOnnxWarning, stacklevel=3)
