"""Intel's OpenVINO, on this machine's processor."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.errors import ModelError
from nc_onnx.graph.saving import EXTERNAL_DATA_BYTES, save_model, serialized_size, to_proto
from nc_onnx.graph.values import is_op, name_of, stored_constant
from nc_onnx.ops.integer_ops import DECODING
from nc_onnx.runtime.emulation import Runtime, seeded
from nc_onnx.runtime.kernels import Kernel
from nc_onnx.runtime.session import RuntimeOptions, Session, private_folder

_TELEMETRY = "openvino_telemetry"
_WEIGHTED_LAYERS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul")


def _import_openvino() -> Any:
    """Importing it sends a usage event, unless it cannot import its telemetry package."""
    is_hidden = _TELEMETRY not in sys.modules
    modules: dict[str, Any] = sys.modules
    modules.setdefault(_TELEMETRY, None)
    try:
        return importlib.import_module("openvino")
    finally:
        if is_hidden:
            del modules[_TELEMETRY]


@contextlib.contextmanager
def _errors(action: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        lines = (line.strip() for line in str(error).splitlines())
        cause = " ".join(line for line in lines if line and not line.startswith("Exception from"))
        raise ModelError(f"OpenVINO cannot {action} the model: {cause[:400]}") from error


class _Compiled(Session):
    def __init__(self, model: ir.Model, options: RuntimeOptions) -> None:
        core = _import_openvino().Core()
        # Without the hint, a processor with bfloat16 computes the float parts in it.
        config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": options.threads}
        config["ENABLE_CPU_PINNING"] = False
        if serialized_size(model) < EXTERNAL_DATA_BYTES:
            with _errors("load"):
                read = core.read_model(to_proto(model).SerializeToString(), b"")
                self.compiled = core.compile_model(read, "CPU", config)
        elif options.in_memory:
            raise ModelError("OpenVINO reads over 2 GB only from a file, which in_memory forbids.")
        else:
            with private_folder() as folder, _errors("load"):
                save_model(model, folder / "model.onnx")
                config["ENABLE_MMAP"] = False
                self.compiled = core.compile_model(folder / "model.onnx", "CPU", config)
        self.output_names = [name_of(value) for value in model.graph.outputs]
        # It drops the inputs that nothing reads.
        self._input_names = {name for port in self.compiled.inputs for name in port.get_names()}

    def run(self, feed: Mapping[str, Any], outputs: Sequence[str] | None = None) -> list[Any]:
        with _errors("run"):
            given = {name: np.asarray(v) for name, v in feed.items() if name in self._input_names}
            found = dict(zip(self.output_names, self.compiled(given).to_tuple(), strict=True))
        return [found[name] for name in (self.output_names if outputs is None else outputs)]


class OpenVINO(Runtime):
    product = "OpenVINO"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.name = f"OpenVINO {_import_openvino().get_version().partition('-')[0]} on the CPU"

    @property
    def stands_in(self) -> bool:
        return False

    def open(self, model: ir.Model) -> Session:
        return _Compiled(seeded(model), self.plain)

    def to_time(self, models: Sequence[ir.Model], opened: Sequence[Session]) -> Sequence[Session]:
        return self.open(models[0]), opened[1]

    def kernels(self, model: ir.Model) -> dict[str, Kernel]:
        found = {}
        for layer in _Compiled(model, self.plain).compiled.get_runtime_model().get_ops():
            facts = layer.get_rt_info()
            kind, precision, names = (
                facts[key].astype(str)
                for key in ("layerType", "runtimePrecision", "originalLayersNames")
            )
            if kind in _WEIGHTED_LAYERS:
                kernel = Kernel(kind, precision in ("u8", "i8"))
                weight = layer.input_value(1)
                while weight.get_node().get_input_size():
                    weight = weight.get_node().input_value(0)
                for name in (*names.split(","), weight.get_node().get_friendly_name()):
                    found[name.removesuffix("/WithoutBiases")] = kernel
        # A layer keeps the name of its node or of the model's output, or only that of its weight.
        return {
            name_of(node): found[name]
            for node in model.graph
            if is_op(node, "Conv", "ConvTranspose", "Gemm", "MatMul")
            for item in (stored_constant(node.inputs[1], DECODING), node.outputs[0], node)
            if (name := name_of(item)) in found
        }
