"""Rank layers by what quantizing each one alone does to the model's outputs."""

from __future__ import annotations

import heapq
import math
import time
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from nc_onnx.calibration.statistics import Statistics
from nc_onnx.config import BaseConfig, ConfigLike, as_config
from nc_onnx.errors import NcOnnxWarning
from nc_onnx.graph.loading import ModelSource, copy_model
from nc_onnx.graph.model import ONNXModel, read_any
from nc_onnx.graph.normalize import normalize
from nc_onnx.measure.judge import Judge
from nc_onnx.measure.runtime import Runtime
from nc_onnx.ops.layers import Layer, LayerKind, find_layers
from nc_onnx.ops.targets import get_target
from nc_onnx.pipeline.context import Context
from nc_onnx.pipeline.dispatch import jobs_for
from nc_onnx.pipeline.result import PathLike, graph_of
from nc_onnx.pipeline.stages import Stage, StagedAlgorithm, Step
from nc_onnx.pipeline.verify import spread
from nc_onnx.progress import track
from nc_onnx.quantizer.plan import Mode, Plan
from nc_onnx.quantizer.quantizer import apply_plan
from nc_onnx.runtime.data import load_samples
from nc_onnx.runtime.session import Provider
from nc_onnx.tuning.recipes import is_staged, with_float, without_readers
from nc_onnx.tuning.workload import Workload

_BATCHES = 4
# A measurement runs the whole model. Past this many layers, they are measured in groups, and only
# the worst groups are split, so that the work stays linear in the model's size.
_MEASURED_SINGLY = 128
_GROUPS = 32
_SPLITS = 64

Group = tuple[str, ...]


@dataclass(frozen=True)
class LayerSensitivity:
    """The harm that one layer's quantization does."""

    name: str
    #: Noise power over signal power, averaged over the model's outputs.
    error: float
    weights: int
    #: Whether its 8-bit weights are all that is quantized, so that only float is safer.
    weight_only_8_bit: bool = False


def rank_layers(
    model: ModelSource | ONNXModel,
    config: ConfigLike | None = None,
    *,
    data: Any,
    target: str = "cpu",
    statistics: Statistics | None = None,
    providers: Sequence[Provider] | None = None,
    custom_op_libraries: Sequence[PathLike] = (),
) -> list[LayerSensitivity]:
    """The layers that `config` quantizes, the most harmful first, measured on a few samples.

    `data` takes the place of the config's `calibration_data_reader`.
    """
    loaded = read_any(model)[0]
    samples = load_samples(data, loaded)
    for notice in samples.notices:
        warnings.warn(notice, NcOnnxWarning, stacklevel=2)
    workload = Workload(loaded, samples, target, providers, custom_op_libraries)
    chosen, _ = without_readers(as_config("auto" if config is None else config))
    return measure_layers(workload, chosen, statistics)


def measure_layers(
    workload: Workload,
    config: BaseConfig,
    statistics: Statistics | None = None,
    only: Collection[str] | None = None,
    deadline: float = math.inf,
) -> list[LayerSensitivity]:
    """Raises TimeoutError once `time.monotonic()` passes `deadline`."""
    samples = spread(workload.real_samples or load_samples("random", workload.model), _BATCHES)
    isolator = (
        _PlanIsolator(workload, config, statistics)
        if is_staged(config)
        else _FunctionIsolator(workload, config)
    )
    reference = Judge(
        isolator.model, samples, Runtime(workload.runtime(config), get_target(workload.target))
    )

    def error_of(group: Group) -> float:
        if time.monotonic() > deadline:
            raise TimeoutError
        return reference.verdict(isolator.quantized(group)).loss

    names = tuple(name for name in isolator.layers if only is None or name in only)
    errors = _attribute(names, error_of)
    ranking = [
        LayerSensitivity(name, errors[name], isolator.layers[name].size, isolator.is_stored(name))
        for name in names
    ]
    return sorted(ranking, key=lambda layer: -layer.error)


def _attribute(names: Group, error_of: Callable[[Group], float]) -> dict[str, float]:
    """Each layer's error. The members of a group that was never split share its error."""
    size = 1 if len(names) <= _MEASURED_SINGLY else math.ceil(len(names) / _GROUPS)
    groups = [names[start : start + size] for start in range(0, len(names), size)]
    heap = [(len(g) == 1, -error_of(g), g) for g in track(groups, "Ranking layers")]
    heapq.heapify(heap)
    for _ in range(_SPLITS):
        if not heap or heap[0][0]:
            break
        group = heapq.heappop(heap)[2]
        for half in (group[: len(group) // 2], group[len(group) // 2 :]):
            heapq.heappush(heap, (len(half) == 1, -error_of(half), half))
    return {name: -error / len(group) for _, error, group in heap for name in group}


def _followers(layers: list[Layer]) -> dict[str, list[str]]:
    """For a layer that shares its weight with embedding tables, those: they go where it goes."""
    tied = [layer for layer in layers if layer.is_tied]
    heads = {layer.key: layer.name for layer in tied if layer.kind is LayerKind.LINEAR}
    tables: dict[str, list[str]] = {}
    for layer in tied:
        if layer.kind is LayerKind.TABLE and layer.key in heads:
            tables.setdefault(heads[layer.key], []).append(layer.name)
    return tables


class _Planned(Exception):
    """Ends a run once its plan is settled, before any slow rounding."""

    def __init__(self, context: Context) -> None:
        self.context = context


class _StopConfig(BaseConfig):
    name = "layer ranking"
    priority = math.inf


def _stop(context: Context, config: BaseConfig) -> None:
    context.settle()
    raise _Planned(context)


class _PlanIsolator:
    """Writes a part of a config's plan into a copy of the float graph."""

    def __init__(
        self, workload: Workload, config: BaseConfig, statistics: Statistics | None
    ) -> None:
        stop = StagedAlgorithm(_StopConfig.name)
        stop.steps[Stage.ROUND] = Step(_stop)
        try:
            workload.quantize([*jobs_for(config), (stop, _StopConfig())], None, statistics)
        except _Planned as planned:
            context = planned.context
        self.model: ir.Model = context.model
        self._plan: Plan = context.plan
        layers = [layer for layer in context.layers() if self._plan.weight_spec(layer)]
        self._tables = _followers(layers)
        following = {name for tables in self._tables.values() for name in tables}
        self.layers = {layer.name: layer for layer in layers if layer.name not in following}

    def is_stored(self, name: str) -> bool:
        entry = self._plan.nodes[name]
        bits = entry.weight.grid.dtype.bits if entry.weight else 32
        return entry.mode is Mode.WEIGHT_ONLY and bits >= 8

    def quantized(self, group: Group) -> ir.Model:
        names = [*group, *(table for name in group for table in self._tables.get(name, ()))]
        model = copy_model(self.model)
        apply_plan(model, replace(self._plan, nodes={n: self._plan.nodes[n] for n in names}))
        return model


class _FunctionIsolator:
    """Runs an algorithm that has no plan, with all the other layers excluded."""

    def __init__(self, workload: Workload, config: BaseConfig) -> None:
        self._workload, self._config = workload, config
        self.model = copy_model(workload.model)
        normalize(self.model)
        layers = {layer.name: layer for layer in find_layers(self.model)}
        nodes = {node.name or "": node.op_type for node in self.model.graph.all_nodes()}
        mapping = config.to_config_mapping(nodes.items())
        covered = {key[0] for key in mapping if isinstance(key, tuple)}
        self.layers = {name: layer for name, layer in layers.items() if name in covered}

    def is_stored(self, name: str) -> bool:
        return False

    def quantized(self, group: Group) -> ir.Model:
        others = [name for name in self.layers if name not in group]
        return graph_of(self._workload.quantize(jobs_for(with_float(self._config, others))))
