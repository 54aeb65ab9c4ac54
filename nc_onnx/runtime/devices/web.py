"""onnxruntime-web, whose WebAssembly build has the CPU provider's fusions and fewer kernels."""

from __future__ import annotations

import onnx_ir as ir

from nc_onnx.ops.conformance import cpu_fallbacks
from nc_onnx.runtime.emulation import Runtime


class Browser(Runtime):
    """This machine's onnxruntime gives the same numbers, at a speed that says nothing."""

    @property
    def stands_in(self) -> bool:
        return True

    def warnings(self, model: ir.Model) -> list[str]:
        return cpu_fallbacks(model, ["WebGpuExecutionProvider", "CoreMLExecutionProvider"])
