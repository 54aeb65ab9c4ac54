"""Measure on the CPU a model that is meant for another runtime."""

from __future__ import annotations

from nc_onnx.ops.targets import get_target
from nc_onnx.runtime.session import Optimization, RuntimeOptions


def faithful_optimization(target: str, options: RuntimeOptions) -> Optimization:
    """The level at which onnxruntime computes what `target` will. "" is an unknown target.

    Above "basic", the CPU provider fuses Q/DQ pairs into kernels of its own. Without VNNI those
    saturate on full-range weights, which an accelerator's do not.
    """
    first = options.providers[0]
    on_cpu = (first if isinstance(first, str) else first[0]) == "CPUExecutionProvider"
    return "basic" if on_cpu and target and not get_target(target).onnxruntime_cpu else "all"
