"""Measure the target `web`, which is onnxruntime-web on WebAssembly."""

from __future__ import annotations

import onnx_ir as ir

from nc_onnx.ops.conformance import cpu_fallbacks
from nc_onnx.runtime.emulation import Runtime


class Browser(Runtime):
    """This machine's onnxruntime, standing in for the WebAssembly build.

    That build has the CPU provider's fusions, so the numbers are the same. The speed is not.
    """

    @property
    def stands_in(self) -> bool:
        return True

    def warnings(self, model: ir.Model) -> list[str]:
        return cpu_fallbacks(model, ["WebGpuExecutionProvider", "CoreMLExecutionProvider"])
