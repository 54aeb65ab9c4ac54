"""Qualcomm's Hexagon NPU (the HTP) behind onnxruntime-qnn, or on x86 its simulator."""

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
from nc_onnx.runtime.emulation import Runtime, seeded
from nc_onnx.runtime.kernels import Kernel
from nc_onnx.runtime.providers import CPU
from nc_onnx.runtime.session import RuntimeOptions, Session

_PROVIDER = "QNNExecutionProvider"
# The simulator must be told which chip to be. This one, the Snapdragon X Elite, has float16.
_SIMULATED = {"soc_model": "60", "htp_arch": "73"}
_SIMULATOR_SLOWNESS = 200
_LISTED = 5


@contextlib.contextmanager
def _without_stdout() -> Iterator[None]:
    """The simulator greets on standard output, where it would break the caller's JSON."""
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
            undo.callback(os.close, saved := os.dup(1))
            undo.callback(os.dup2, saved, 1)
            os.dup2(nowhere.fileno(), 1)
        yield


class _ByShape(Session):
    """The HTP takes fixed shapes, so a model with free axes is compiled whenever they change."""

    def __init__(self, model: ir.Model, options: RuntimeOptions) -> None:
        self._model = model
        self._options = options
        self._sizes: dict[str, int] | None = None
        self.output_names = [name_of(value) for value in model.graph.outputs]
        #: The session of the latest shapes.
        self.latest: Session | None = None
        if free_axes(model):  # until samples come, only the CPU can tell whether it loads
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
    product = "onnxruntime-qnn"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        plugin = importlib.import_module("onnxruntime_qnn")
        self._is_simulated = platform.machine().lower() in ("x86_64", "amd64")
        chosen = {"backend_path": plugin.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}
        chosen |= _SIMULATED if self._is_simulated else {}
        self._on_htp = replace(self.plain, providers=[(_PROVIDER, chosen)])
        self._opened: tuple[ir.Model, _ByShape] | None = None
        device = "HTP simulator" if self._is_simulated else "HTP"
        self.name = f"Qualcomm's {device} (onnxruntime-qnn {plugin.__version__})"
        self.slowness = _SIMULATOR_SLOWNESS if self._is_simulated else 1

    @property
    def stands_in(self) -> bool:
        return False

    @property
    def has_speed(self) -> bool:
        return not self._is_simulated

    def open(self, model: ir.Model) -> Session:
        """Compiling is slow, so the session of the latest model is kept."""
        if self._opened is None or self._opened[0] is not model:
            self._opened = model, _ByShape(seeded(model), self._on_htp)
        return self._opened[1]

    def to_time(self, models: Sequence[ir.Model], opened: Sequence[Session]) -> Sequence[Session]:
        return _ByShape(models[0], self._on_htp), opened[1]

    def left_to_cpu(self, model: ir.Model) -> dict[str, str] | None:
        """The type of each node that the HTP left. None if no sample has fixed the shapes."""
        session = self.open(model)
        assert isinstance(session, _ByShape)
        return None if session.latest is None else session.latest.nodes_left_by(_PROVIDER)

    def kernels(self, model: ir.Model) -> dict[str, Kernel]:
        if (on_cpu := self.left_to_cpu(model)) is None:
            return {}
        return {
            name_of(node): Kernel(f"{node.op_type} on the CPU", False)
            if node.name in on_cpu
            else Kernel(f"{node.op_type} on the HTP", _has_integer_operands(node, on_cpu))
            for node in model.graph
            if is_op(node, "Conv", "ConvTranspose", "Gemm", "MatMul")
        }

    def warnings(self, model: ir.Model) -> list[str]:
        if not (on_cpu := self.left_to_cpu(model)):
            return []
        named = ", ".join(f"{kind} {name!r}" for name, kind in list(on_cpu.items())[:_LISTED])
        more = f" and {len(on_cpu) - _LISTED} more" if len(on_cpu) > _LISTED else ""
        return [
            f"The HTP leaves nodes to the CPU, and each crossing costs time: {named}{more}. "
            "Move those operators out of the model, or replace them."
        ]


def _has_integer_operands(node: ir.Node, on_cpu: Container[str]) -> bool:
    sources = [value.producer() for value in node.inputs[:2] if value]
    return all(is_op(n, "DequantizeLinear") and name_of(n) not in on_cpu for n in sources)
