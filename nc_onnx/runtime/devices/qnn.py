"""Measure the target `qnn` on Qualcomm's Hexagon NPU (the HTP), or on its simulator."""

from __future__ import annotations

import contextlib
import importlib
import os
import platform
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.axes import free_axes, sizes_in, with_axes
from nc_onnx.graph.values import is_op, name_of
from nc_onnx.ops.targets import Target
from nc_onnx.runtime.emulation import Runtime, seeded
from nc_onnx.runtime.kernels import Kernel
from nc_onnx.runtime.providers import CPU
from nc_onnx.runtime.session import RuntimeOptions, Session

_PROVIDER = "QNNExecutionProvider"
# The simulator must be told which chip to be. This one, the Snapdragon X Elite, has float16.
_SIMULATED = {"soc_model": "60", "htp_arch": "73"}
_SIMULATOR_SLOWNESS = 200
_MOST_NODES_NAMED = 5


@contextlib.contextmanager
def _without_stdout() -> Iterator[None]:
    """Silence standard output, where the simulator's greeting would break the caller's JSON."""
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
            saved = os.dup(1)
            undo.callback(os.close, saved)
            undo.callback(os.dup2, saved, 1)
            os.dup2(nowhere.fileno(), 1)
        yield


class _ByShape(Session):
    """A session that is compiled again whenever the shapes change, as the HTP takes fixed ones."""

    def __init__(self, model: ir.Model, options: RuntimeOptions) -> None:
        self._model = model
        self._options = options
        self._sizes: dict[str, int] | None = None
        self.output_names = [name_of(value) for value in model.graph.outputs]
        #: The session of the latest shapes.
        self.latest: Session | None = None
        if free_axes(model):
            # Until samples come, only the CPU can tell whether the model loads.
            Session(model, replace(options, providers=[CPU]), optimization="basic")
        else:
            self._compile({})

    def _compile(self, sizes: dict[str, int]) -> Session:
        if self.latest is None or sizes != self._sizes:
            with _without_stdout():
                self.latest = Session(with_axes(self._model, sizes), self._options)
            self._sizes = sizes
        return self.latest

    def run(self, feed: Mapping[str, Any], outputs: Sequence[str] | None = None) -> list[Any]:
        shapes = {name: np.shape(value) for name, value in feed.items()}
        return self._compile(sizes_in(self._model, shapes)).run(feed, outputs)


class HTP(Runtime):
    """The HTP behind onnxruntime-qnn, or on x86 its simulator. See `Runtime` for the arguments."""

    product = "onnxruntime-qnn"

    def __init__(self, options: RuntimeOptions, target: Target | None = None) -> None:
        super().__init__(options, target)
        plugin = importlib.import_module("onnxruntime_qnn")
        self._is_simulated = _is_x86()
        settings = {"backend_path": plugin.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}
        if self._is_simulated:
            settings.update(_SIMULATED)
            self.slowness = _SIMULATOR_SLOWNESS
        self._on_htp = replace(self.plain, providers=[(_PROVIDER, settings)])
        self._opened: tuple[ir.Model, _ByShape] | None = None
        device = "HTP simulator" if self._is_simulated else "HTP"
        self.name = f"Qualcomm's {device} (onnxruntime-qnn {plugin.__version__})"

    @classmethod
    def runs_here(cls) -> bool:
        # Only Linux has the simulator. On Windows, the package for x86 compiles and runs nothing.
        return not _is_x86() or platform.system() == "Linux"

    @property
    def stands_in(self) -> bool:
        return False

    @property
    def has_speed(self) -> bool:
        return not self._is_simulated

    def open(self, model: ir.Model) -> _ByShape:
        # Compiling is slow, so the session of the latest model is kept.
        if self._opened is None or self._opened[0] is not model:
            self._opened = model, _ByShape(seeded(model), self._on_htp)
        return self._opened[1]

    def to_time(self, models: Sequence[ir.Model], opened: Sequence[Session]) -> Sequence[Session]:
        return _ByShape(models[0], self._on_htp), opened[1]

    def left_to_cpu(self, model: ir.Model) -> dict[str, str] | None:
        """Return the type of each node, by name, that the HTP did not take.

        It is None while no sample has fixed the model's shapes.
        """
        session = self.open(model).latest
        return None if session is None else session.nodes_left_by(_PROVIDER)

    def kernels(self, model: ir.Model) -> dict[str, Kernel]:
        on_cpu = self.left_to_cpu(model)
        if on_cpu is None:
            return {}
        kernels = {}
        for node in model.graph:
            if is_op(node, "Conv", "ConvTranspose", "Gemm", "MatMul"):
                device = "CPU" if node.name in on_cpu else "HTP"
                is_integer = device == "HTP" and _has_integer_operands(node, on_cpu)
                kernels[name_of(node)] = Kernel(f"{node.op_type} on the {device}", is_integer)
        return kernels

    def warnings(self, model: ir.Model) -> list[str]:
        on_cpu = self.left_to_cpu(model)
        if not on_cpu:
            return []
        nodes = [f"{op_type} {name!r}" for name, op_type in on_cpu.items()]
        named = ", ".join(nodes[:_MOST_NODES_NAMED])
        if len(nodes) > _MOST_NODES_NAMED:
            named += f" and {len(nodes) - _MOST_NODES_NAMED} more"
        return [
            f"The HTP leaves nodes to the CPU, and each crossing costs time: {named}. "
            "Move those operators out of the model, or replace them."
        ]


def _is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def _has_integer_operands(layer: ir.Node, on_cpu: Container[str]) -> bool:
    """Whether the HTP itself dequantizes both the layer's input and its weight."""
    sources = [value.producer() for value in layer.inputs[:2] if value]
    return all(is_op(node, "DequantizeLinear") and name_of(node) not in on_cpu for node in sources)
