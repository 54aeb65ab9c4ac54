"""What quantize() returns."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from nc_onnx.calibration.statistics import Statistics
from nc_onnx.config.scales import Scales, scales_document
from nc_onnx.errors import OutputError
from nc_onnx.files import atomic_write, expanded
from nc_onnx.graph.loading import load_model
from nc_onnx.graph.saving import MAX_PROTO_BYTES, save_model, serialized_size, to_proto
from nc_onnx.graph.source import Source
from nc_onnx.numerics.grid import TensorScale
from nc_onnx.report.model import Report

PathLike = str | os.PathLike[str]


class QuantizationResult:
    """The quantized model, the evidence for it, and the statistics that calibration collected."""

    def __init__(
        self,
        model: ir.Model,
        report: Report,
        statistics: Callable[[], Statistics],
        source: Source,
        activations: Callable[[], Mapping[str, TensorScale]],
    ) -> None:
        self._activations = activations
        self._model = model
        self._statistics = statistics
        self._source = source
        self.report = source.guard.adopt(report)
        #: Where the model was last saved.
        self.path: Path | None = None

    @cached_property
    def model(self) -> onnx.ModelProto:
        return to_proto(self._model)

    @cached_property
    def statistics(self) -> Statistics:
        """Pass these to a later `quantize` of the same model, to spare it the calibration."""
        return self._source.guard.adopt(self._statistics())

    @cached_property
    def scales(self) -> Scales:
        """Each static activation's "scale", "zero_point" and "type", by its float tensor's name."""
        return {
            name: {"scale": x.scale, "zero_point": x.zero_point, "type": x.grid.dtype.value}
            for name, x in self._activations().items()
        }

    def save_scales(self, path: PathLike) -> None:
        """Write `scales` as JSON, which `StaticQuantConfig(tensor_scales=path)` reads."""
        text = json.dumps(scales_document(self.scales), indent=2) + "\n"
        with self._source.guard.writing("scales", path):
            atomic_write(path, text)

    def save(self, path: PathLike, *, external_data: bool | None = None) -> None:
        """Write the model atomically; with external data, by default, only if it needs any."""
        self.report.quantized_bytes = save_model(
            self._model, path, self._source, external_data=external_data
        )
        self.path = expanded(path)

    def __getstate__(self) -> dict[str, Any]:
        """onnx-ir's graphs do not pickle. A model too large for a ModelProto goes as its path."""
        is_huge = serialized_size(self._model) > MAX_PROTO_BYTES
        if is_huge and self.path is None:
            raise OutputError("A model of over 2 GB pickles as its path. Save it first.")
        state = {name: value for name, value in vars(self).items() if name != "model"}
        model = self.path.absolute() if self.path and is_huge else to_proto(self._model)
        found = {"statistics": self.statistics, "scales": self.scales}
        return state | found | {"_model": model, "_statistics": None, "_activations": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _model=load_model(state["_model"], check_weights=False))
