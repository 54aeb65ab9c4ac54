"""Give as many layers as possible the lower of two precisions, within a limit on the loss."""

from __future__ import annotations

import bisect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.config import BaseConfig, ComposableConfig, StaticQuantConfig
from nc_onnx.errors import DataError
from nc_onnx.graph.loading import ModelSource, load_model
from nc_onnx.measure.runtime import Runtime
from nc_onnx.ops.targets import get_target
from nc_onnx.pipeline.dispatch import jobs_for
from nc_onnx.pipeline.inputs import load_data
from nc_onnx.pipeline.prepare import prepare
from nc_onnx.pipeline.result import QuantizationResult, graph_of
from nc_onnx.pipeline.run import run
from nc_onnx.runtime.session import RuntimeOptions

#: Fields of StaticQuantConfig, or "fp16" or "bf16".
Precision = Mapping[str, Any] | str
#: Each batch's outputs.
Outputs = list[list[Any]]


@dataclass(frozen=True)
class TwoPrecisions:
    """`loss(float outputs, quantized outputs)` must stay at or under `limit`."""

    low: Precision
    high: Precision
    loss: Callable[[Outputs, Outputs], float]
    #: None is half the loss of the model with every layer at the lower precision.
    limit: float | None = None


def mean_distance(wanted: Outputs, got: Outputs) -> float:
    """The Euclidean distance between outputs, averaged over batches and outputs."""
    pairs = (pair for runs in zip(wanted, got, strict=True) for pair in zip(*runs, strict=True))
    return float(np.mean([np.linalg.norm(np.subtract(a, b, dtype=np.float64)) for a, b in pairs]))


def quantize_mixed(
    model: ModelSource,
    config: BaseConfig,
    search: TwoPrecisions,
    *,
    data: Any,
    target: str,
    runtime: RuntimeOptions,
) -> QuantizationResult:
    """Lower the least sensitive layers first, and bisect on how many."""
    source = load_model(model)
    prepared = prepare(source, config.parts)
    samples = load_data(config.parts, data, prepared, runtime.in_memory)
    if samples is None:
        raise DataError("Choosing between two precisions needs calibration samples.")
    static = next(part for part in config.parts if type(part) is StaticQuantConfig)
    others = [part for part in config.parts if part is not static]
    static = static.replace(convert_nchw_to_nhwc=None)  # the reference is converted already
    statistics = None

    def quantized(base: Precision, lowered: Sequence[str], verify: bool) -> QuantizationResult:
        if isinstance(base, str):
            chosen = static.replace().set_local(".*", base)
        else:
            chosen = static.replace(**base)
        for name in lowered:
            chosen.set_local(f"{re.escape(name)}$", search.low)
        return run(
            jobs_for(ComposableConfig([chosen, *others])),
            prepared.reference,
            data=samples,
            target=target,
            verify=verify,
            statistics=statistics,
            runtime=runtime,
        )

    def outputs(network: ir.Model) -> Outputs:
        return list(map(Runtime(runtime, get_target(target)).open(network).run, samples))

    def loss(result: QuantizationResult) -> float:
        return search.loss(wanted, outputs(graph_of(result)))

    def misses(result: QuantizationResult) -> bool:
        return not loss(result) <= limit

    wanted, lowest = outputs(prepared.reference), quantized(search.low, (), verify=True)
    most = loss(lowest)
    limit = most / 2 if search.limit is None else search.limit
    if most <= limit:
        return lowest
    statistics, errors = lowest.statistics, lowest.report.layer_errors
    own = {e.name: math.inf if e.own_sqnr_db is None else e.own_sqnr_db for e in errors}
    ranked = sorted(own, key=lambda name: -own[name])
    count = bisect.bisect_left(
        range(1, len(ranked)), True, key=lambda n: misses(quantized(search.high, ranked[:n], False))
    )
    result = quantized(search.high, ranked[:count], verify=True)
    result.report.raised_layers = ranked[count:]
    result.report.goal_met = bool(count) or not misses(result)
    if not result.report.goal_met:
        result.report.warnings.append(
            f"The loss exceeds {limit:g} even with every layer at the higher precision."
        )
    return result
