"""Measure the target `openvino` with Intel's OpenVINO, on this machine's processor."""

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
from nc_onnx.ops.targets import Target
from nc_onnx.runtime.emulation import Runtime, seeded
from nc_onnx.runtime.kernels import Kernel
from nc_onnx.runtime.session import RuntimeOptions, Session, private_folder

_TELEMETRY = "openvino_telemetry"
_WEIGHTED_LAYERS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul")


def _import_openvino() -> Any:
    """Import OpenVINO with its telemetry package hidden, so that it sends no usage event."""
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
    """Turn OpenVINO's errors into ModelError, without their lines of C++ locations."""
    try:
        yield
    except RuntimeError as error:
        lines = (line.strip() for line in str(error).splitlines())
        cause = " ".join(line for line in lines if line and not line.startswith("Exception from"))
        raise ModelError(f"OpenVINO cannot {action} the model: {cause[:400]}") from error


class _Compiled(Session):
    """A model that OpenVINO has compiled at its default precision, which is what users get."""

    def __init__(self, model: ir.Model, options: RuntimeOptions) -> None:
        core = _import_openvino().Core()
        config = {"INFERENCE_NUM_THREADS": options.threads, "ENABLE_CPU_PINNING": False}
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
        # OpenVINO drops the inputs that nothing reads.
        self._input_names = {name for port in self.compiled.inputs for name in port.get_names()}

    def run(self, feed: Mapping[str, Any], outputs: Sequence[str] | None = None) -> list[Any]:
        with _errors("run"):
            given = {name: np.asarray(v) for name, v in feed.items() if name in self._input_names}
            found = dict(zip(self.output_names, self.compiled(given).to_tuple(), strict=True))
        return [found[name] for name in (self.output_names if outputs is None else outputs)]


class OpenVINO(Runtime):
    """OpenVINO's CPU device. The arguments are those of `Runtime`."""

    product = "OpenVINO"

    def __init__(self, options: RuntimeOptions, target: Target | None = None) -> None:
        super().__init__(options, target)
        openvino = _import_openvino()
        release = openvino.get_version().partition("-")[0]
        # It is bf16 or f16 on processors that have them, and the verdict includes that rounding.
        precision = openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT")
        self.name = f"OpenVINO {release} on the CPU, with floats in {precision.get_type_name()}"

    @property
    def stands_in(self) -> bool:
        return False

    def open(self, model: ir.Model) -> Session:
        return _Compiled(seeded(model), self.plain)

    def to_time(self, models: Sequence[ir.Model], opened: Sequence[Session]) -> Sequence[Session]:
        # The float model was judged on onnxruntime, but its speed must be OpenVINO's too.
        return self.open(models[0]), opened[1]

    def kernels(self, model: ir.Model) -> dict[str, Kernel]:
        compiled = _kernels_by_name(_Compiled(model, self.plain).compiled)
        kernels = {}
        for node in model.graph:
            if not is_op(node, "Conv", "ConvTranspose", "Gemm", "MatMul"):
                continue
            # A compiled layer keeps the name of its node, of the model's output, or of its weight.
            for item in (node, node.outputs[0], stored_constant(node.inputs[1], DECODING)):
                if name_of(item) in compiled:
                    kernels[name_of(node)] = compiled[name_of(item)]
                    break
        return kernels


def _kernels_by_name(compiled: Any) -> dict[str, Kernel]:
    """Return the kernel of each weighted layer of a compiled model, under every name it has."""
    kernels = {}
    for layer in compiled.get_runtime_model().get_ops():
        facts = layer.get_rt_info()
        layer_type = facts["layerType"].astype(str)
        if layer_type not in _WEIGHTED_LAYERS:
            continue
        is_integer = facts["runtimePrecision"].astype(str) in ("u8", "i8")
        weight = layer.input_value(1).get_node()
        while weight.get_input_size():
            weight = weight.input_value(0).get_node()
        names = facts["originalLayersNames"].astype(str).split(",")
        for name in (*names, weight.get_friendly_name()):
            kernels[name.removesuffix("/WithoutBiases")] = Kernel(layer_type, is_integer)
    return kernels
