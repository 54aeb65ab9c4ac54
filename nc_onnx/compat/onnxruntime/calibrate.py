"""onnxruntime's calibrators, which find the ranges of a model's tensors without quantizing it."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.calibration.augment import ONNXRTAugment
from nc_onnx.calibration.cache import need_for, observe
from nc_onnx.calibration.probe import Readings
from nc_onnx.calibration.statistics import Need
from nc_onnx.compat._options import Options, checked
from nc_onnx.compat.onnxruntime._selection import stated_types
from nc_onnx.data import CalibrationDataReader, load_samples
from nc_onnx.errors import ConfigError, DataError, ModelError
from nc_onnx.graph.loading import ModelSource, load_model, read_model
from nc_onnx.graph.model import ONNXModel
from nc_onnx.graph.normalize import infer_shapes, inline_functions, name_everything, normalize
from nc_onnx.graph.values import clamp_bounds, name_of, sole_consumer
from nc_onnx.numerics.grid import Grid
from nc_onnx.numerics.observers import ActivationSpec
from nc_onnx.numerics.summaries import Range
from nc_onnx.ops.layers import layers_of
from nc_onnx.run.folder import PathLike
from nc_onnx.runtime.session import Provider, RuntimeOptions

__all__ = [
    "CalibraterBase",
    "CalibrationDataReader",
    "CalibrationMethod",
    "TensorData",
    "TensorsData",
    "create_calibrator",
]

_SCHEMA = {
    "symmetric": bool,
    "moving_average": bool,
    "averaging_constant": float,
    "percentile": float,
    "num_quantized_bins": int,
    "per_channel": bool,
    # These two bound onnxruntime's memory. Our summaries have a fixed size, and finer bins.
    "num_bins": int,
    "max_intermediate_outputs": int,
    # Only Distribution reads this.
    "scenario": str,
}
# A tensor whose type could not be inferred may be float too.
_FLOAT_TYPES = (None, ir.DataType.FLOAT, ir.DataType.FLOAT16)


class CalibrationMethod(Enum):
    """How ranges are chosen. Distribution is for float8, and is refused."""

    MinMax = 0
    Entropy = 1
    Percentile = 2
    Distribution = 3


@dataclass
class TensorData:
    """The calibrated range of one tensor."""

    lowest: Any
    highest: Any

    @property
    def range_value(self) -> tuple[Any, Any]:
        return self.lowest, self.highest


class TensorsData(dict[str, TensorData]):
    """The calibrated range of each tensor, by its name.

    Args:
        calibration_method: The method that chose the ranges.
        data: For each tensor, a `TensorData` or `(low, high)`.
    """

    def __init__(self, calibration_method: Enum, data: Mapping[str, Any]) -> None:
        for tensor, entry in data.items():
            self[tensor] = TensorData(*entry[:2]) if isinstance(entry, tuple) else entry
        self.calibration_method = calibration_method

    @property
    def data(self) -> dict[str, TensorData]:
        return self


class CalibraterBase:
    """Collects statistics from one reader after another. `create_calibrator` makes one."""

    def __init__(
        self, model: ModelSource, op_types: list[str], method: CalibrationMethod, options: Options
    ) -> None:
        self.execution_providers: Sequence[Provider] = ["CPUExecutionProvider"]
        self._method = method
        self._spec = _spec(method, options)
        self._is_symmetric = options.get("symmetric", method is CalibrationMethod.Percentile)
        self._is_averaged = method is CalibrationMethod.MinMax and options.get("moving_average")
        self._weight_of_new = options.get("averaging_constant", 0.01)
        if self._is_averaged and not 0 <= self._weight_of_new <= 1:
            raise ConfigError(f"averaging_constant must be 0 to 1, not {self._weight_of_new}.")
        self._model, self._source = read_model(model)
        self._tensors = _tensors_by_graph(self._model, op_types)
        self._summaries: dict[Need, Any] = {}

    def set_execution_providers(
        self, execution_providers: Sequence[Provider] = ("CPUExecutionProvider",)
    ) -> None:
        """Choose the providers that later calls of `collect_data` run the model on."""
        self.execution_providers = execution_providers

    def collect_data(self, data_reader: Any) -> None:
        """Add the statistics of the feeds that a reader has left, or of any other kind of data."""
        options = RuntimeOptions(self.execution_providers)
        data = feeds_of(data_reader) if hasattr(data_reader, "get_next") else data_reader
        samples = load_samples(data, self._model, options=options, source=self._source)
        for model, tensors in self._tensors:
            augment = ONNXRTAugment(ONNXModel(model), None, (), backend=options)
            runs = augment.read_tensors(tensors, samples)
            needs = [need_for(tensor, self._spec) for tensor in tensors]
            if self._is_averaged:
                self._average_in(needs, runs)
                continue
            summaries = {n: self._summaries.setdefault(n, n.empty_summary()) for n in needs}
            for readings in runs:
                observe(summaries, readings)

    def _average_in(self, needs: list[Need], runs: Iterable[Readings]) -> None:
        """Move each range towards the mean of these batches' ranges."""
        seen = defaultdict(list)
        for readings in runs:
            batch = {need: Range() for need in needs}
            observe(batch, readings)
            for need, found in batch.items():
                if not found.low > found.high:
                    seen[need].append((found.low, found.high))
        for need, ranges in seen.items():
            ends = np.mean(ranges, axis=0)
            if (old := self._summaries.get(need)) is not None:
                ends += (1 - self._weight_of_new) * ((old.low, old.high) - ends)
            self._summaries[need] = Range(*ends)

    def compute_data(self) -> TensorsData:
        """Return the range of each float tensor, from all the data that was collected so far."""
        if not self._summaries:
            raise DataError("There are no statistics yet. Call collect_data first.")
        ranges = {
            need.tensor: tuple(map(np.float32, self._range(summary)))
            for need, summary in self._summaries.items()
            if not summary.low > summary.high
        }
        return TensorsData(self._method, ranges)

    def _range(self, summary: Range) -> tuple[float, float]:
        if not summary.usable:  # The quantizer keeps such a tensor in float.
            return summary.low, summary.high
        low, high = self._spec.choose(summary)
        if not self._is_symmetric:
            return low, high
        peak = max(-low, high)
        if self._method is CalibrationMethod.Percentile:  # As in onnxruntime, it only clips.
            return max(-peak, summary.low), min(peak, summary.high)
        return -peak, peak


def create_calibrator(
    model: ModelSource,
    op_types_to_calibrate: Sequence[str] | None = None,
    augmented_model_path: PathLike = "augmented_model.onnx",
    calibrate_method: Enum | str = CalibrationMethod.MinMax,
    use_external_data_format: bool = False,
    providers: Sequence[Provider] | None = None,
    extra_options: Mapping[str, Any] | None = None,
) -> CalibraterBase:
    """Return a calibrator. Give it samples with `collect_data`, and get ranges with `compute_data`.

    Args:
        model: The float model. It is not changed.
        op_types_to_calibrate: The operator types whose tensors are measured. By default all are.
        augmented_model_path: Where onnxruntime keeps a working copy. None is written here.
        calibrate_method: How ranges are chosen.
        use_external_data_format: It concerns only that working copy.
        providers: The execution providers that run the model.
        extra_options: The settings of the method, as docs/migration.md lists them.
    """
    method = checked(calibrate_method, CalibrationMethod, "calibrate_method")
    op_types = stated_types(op_types_to_calibrate, "op_types_to_calibrate")
    calibrator = CalibraterBase(model, op_types, method, Options(extra_options, _SCHEMA))
    if providers:
        calibrator.set_execution_providers(providers)
    return calibrator


def feeds_of(reader: Any) -> Iterator[Any]:
    """Yield the feeds that a reader has left. Scripts count on its not being rewound."""
    return itertools.takewhile(bool, iter(reader.get_next, None))


def _spec(method: CalibrationMethod, options: Options) -> ActivationSpec:
    """The observer that stands for a method with these options."""
    if method is CalibrationMethod.Distribution:
        raise ConfigError("calibrate_method=Distribution is for float8, which is not supported.")
    if method is CalibrationMethod.Percentile:
        percentile = options.get("percentile", 99.999)
        if not 50 < percentile <= 100:
            raise ConfigError(f"percentile must be above 50 and at most 100, not {percentile}.")
        return ActivationSpec(method="percentile", percentile=percentile)
    if method is CalibrationMethod.Entropy:
        if (steps := options.get("num_quantized_bins", Grid().span)) < 1:
            raise ConfigError(f"num_quantized_bins must be positive, not {steps}.")
        return ActivationSpec(Grid(steps=steps), "entropy")
    if options.get("per_channel"):
        raise ConfigError("per_channel is not supported: an activation has one range. Turn it off.")
    return ActivationSpec()


def _tensors_by_graph(model: ir.Model, op_types: list[str]) -> list[tuple[ir.Model, list[str]]]:
    """The tensors to measure, grouped by the graph that has them.

    A quantizer works on the normalised graph. There a layer may end after its BatchNorm, bias or
    Relu, or read a tensor that the user's graph lacks. Those tensors are measured as well.
    """
    inline_functions(model)
    name_everything(model)
    infer_shapes(model)
    selected = [
        node for node in model.graph.all_nodes() if not op_types or node.op_type in op_types
    ]
    tensors = _float_activations(v for node in selected for v in (*node.inputs, *node.outputs))
    if not tensors:
        raise ModelError(f"No {' or '.join(op_types) or 'node'} of the model has a float tensor.")

    normalize(normalized := load_model(model, check_weights=False))
    names = set(map(name_of, selected))
    for node in normalized.graph.all_nodes():
        if not op_types or node.op_type in op_types or node.name in names:
            ends = [*node.outputs, *(layer.output for layer in layers_of(node))]
            clamps = [after for v in ends if (after := sole_consumer(v)) and clamp_bounds(after)]
            tensors |= _float_activations([*node.inputs, *ends, *(c.outputs[0] for c in clamps)])
    own = tensors & ir.convenience.create_value_mapping(model.graph).keys()
    groups = (model, sorted(own)), (normalized, sorted(tensors - own))
    return [group for group in groups if group[1]]


def _float_activations(values: Iterable[ir.Value | None]) -> set[str]:
    return {
        value.name
        for value in values
        if value is not None and value.name and value.dtype in _FLOAT_TYPES
        if ir.convenience.get_const_tensor(value) is None
    }
