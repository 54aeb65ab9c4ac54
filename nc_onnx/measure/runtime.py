"""Run a quantized model as its target would, whatever machine this is."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from nc_onnx.ops.targets import Target
from nc_onnx.runtime.session import Optimization, RuntimeOptions, Session


class Runtime:
    """onnxruntime, set up to give a target's numbers. With no target, as users run it here.

    Without VNNI, the CPU provider's kernels saturate on full-range weights. A processor that was
    promised such weights does not, and an accelerator runs no fused kernels of that provider.
    """

    def __init__(self, options: RuntimeOptions, target: Target | None = None) -> None:
        #: `plain` is how the user asked for models to be run.
        self.plain, self.target = options, target
        first = options.providers[0]
        on_cpu = (first if isinstance(first, str) else first[0]) == "CPUExecutionProvider"
        is_foreign = on_cpu and target is not None and not target.onnxruntime_cpu
        is_exact = on_cpu and target is not None and not target.setting(None, "reduce_range")
        self.options = replace(options, exact_products=is_exact)
        self._level: Optimization = "basic" if is_foreign else "all"

    @property
    def is_emulated(self) -> bool:
        return self.options != self.plain or self._level != "all"

    def open(self, model: ir.Model) -> Session:
        return Session(model, self.options, optimization=self._level)
