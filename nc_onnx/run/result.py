"""What `quantize` returns: the quantized model or folder, and its report."""

from __future__ import annotations

import glob
import json
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from nc_onnx.calibration.statistics import Statistics
from nc_onnx.config.scales import Scales, scales_document
from nc_onnx.errors import ConfigError, OutputError
from nc_onnx.files import atomic_write, expanded, output_errors, resuming
from nc_onnx.fitting.garbage import collector_paused
from nc_onnx.graph.loading import load_model
from nc_onnx.graph.saving import MAX_PROTO_BYTES, save_model, serialized_size, to_proto
from nc_onnx.graph.source import Source
from nc_onnx.numerics.grid import TensorScale
from nc_onnx.report.model import Report
from nc_onnx.run.data_files import move_data
from nc_onnx.run.folder import PathLike
from nc_onnx.run.folder_output import copy_files, draft_folder
from nc_onnx.run.layout import Layout
from nc_onnx.run.transformers_js import CHUNK_BYTES


@dataclass(frozen=True)
class OneModel:
    """The content of a result that is a single model."""

    model: ir.Model
    source: Source
    #: Whether to save it with external data. None decides by its size.
    external_data: bool | None
    statistics: Callable[[], Statistics]
    activations: Callable[[], Mapping[str, TensorScale]]


@dataclass(frozen=True)
class WholeFolder:
    """The content of a result that is a folder."""

    layout: Layout
    #: The result of each model that was quantized. The others are copied.
    parts: dict[str, QuantizationResult]


class QuantizationResult:
    """A quantized model or folder, the evidence for it, and what calibration collected.

    Attributes:
        report: The verdict, sizes, speed and kernels. For a folder it covers all of the models.
        parts: For a folder, the result of each file that was quantized, by its name.
        path: Where the result was last saved.
    """

    def __init__(self, content: OneModel | WholeFolder, report: Report) -> None:
        self._content = content
        self.report = report
        self.parts = content.parts if isinstance(content, WholeFolder) else {}
        self.path: Path | None = None

    def one_model(self, what: str = "model") -> OneModel:
        """The content of a single model's result. For a folder, asking for `what` is an error."""
        if isinstance(self._content, OneModel):
            return self._content
        example = next(iter(self.parts))
        raise ConfigError(f"Each file of a folder has its own {what}: parts[{example!r}].{what}.")

    @cached_property
    def model(self) -> onnx.ModelProto:
        return to_proto(self.one_model("model").model)

    @cached_property
    def statistics(self) -> Statistics:
        """Pass these to a later `quantize` of the same model, to spare it the calibration."""
        content = self.one_model("statistics")
        return content.source.guard.adopt(content.statistics())

    @cached_property
    def scales(self) -> Scales:
        """Each static activation's "scale", "zero_point" and "type", by its float tensor's name."""
        return {
            name: {"scale": x.scale, "zero_point": x.zero_point, "type": x.grid.dtype.value}
            for name, x in self.one_model("scales").activations().items()
        }

    def save_scales(self, path: PathLike) -> None:
        """Write `scales` as JSON, which `StaticQuantConfig(tensor_scales=path)` reads."""
        text = json.dumps(scales_document(self.scales), indent=2) + "\n"
        with self.one_model("scales").source.guard.writing("scales", path):
            atomic_write(path, text)

    def save(self, path: PathLike, *, external_data: bool | None = None) -> None:
        """Write the model or the folder. An earlier output is replaced only by a whole new one.

        Args:
            path: The file, or the folder.
            external_data: Whether weights go in a file of their own. By default they do if the run
                asked for that, if they take over 2 GB, or if a folder's float model has one.
        """
        content = self._content
        if isinstance(content, OneModel):
            wanted = content.external_data if external_data is None else external_data
            with collector_paused():
                size = save_model(content.model, path, content.source, external_data=wanted)
        else:
            _save_folder(content, path, external_data)
            size = sum(part.quantized_bytes for part in self.report.parts.values())
        self.report.quantized_bytes = size
        self.path = expanded(path)

    def __getstate__(self) -> dict[str, Any]:
        """onnx-ir's graphs do not pickle, so a model goes as a ModelProto or, if huge, its path."""
        content = self._content
        if isinstance(content, WholeFolder):
            return vars(self)
        is_huge = serialized_size(content.model) > MAX_PROTO_BYTES
        if is_huge and self.path is None:
            raise OutputError("A model of over 2 GB pickles as its path. Save it first.")
        stored: Any = self.path.absolute() if self.path and is_huge else to_proto(content.model)
        # The cached statistics and scales take the place of the functions that gave them.
        state = {**vars(self), "statistics": self.statistics, "scales": self.scales}
        state.pop("model", None)
        state["_content"] = replace(content, model=stored, statistics=Statistics, activations=dict)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(self._content, OneModel):
            model = load_model(self._content.model, check_weights=False)
            self._content = replace(self._content, model=model)


def _save_folder(content: WholeFolder, output: PathLike, external_data: bool | None) -> None:
    layout = content.layout
    parts = content.parts
    data_files = layout.data_files
    still_needed = (files for name, files in data_files.items() if name not in parts)
    replaced = {file for name in parts for file in data_files[name]}.difference(*still_needed)
    copied = [name for name in layout.shipped if name not in parts and name not in replaced]
    paths = {name: part.path for name, part in parts.items()}
    try:
        with resuming(layout.guard), draft_folder(output, layout) as draft, output_errors(output):
            copy_files(layout.folder, copied, draft)
            for name, part in parts.items():
                part.save(draft / name, external_data=external_data)
                part.report.quantized_bytes += _finish_model(draft, name, layout)
            if layout.js is not None:
                layout.js.finish(draft)
        paths = {name: expanded(output) / name for name in parts}
    finally:
        for name, part in parts.items():
            part.path = paths[name]


def _finish_model(draft: Path, name: str, layout: Layout) -> int:
    """Give a model and its data the names that loaders look for, and the modes of the input's.

    Returns:
        The bytes that this added.
    """
    model = draft / name
    own = layout.data_files[name]
    added = 0
    for written in list(model.parent.glob(f"{glob.escape(model.name)}.{'?' * 16}.data")):
        is_for_js = layout.js is not None and name in layout.js.models
        wanted = [f"{name}_data"] if is_for_js else own
        files = [written]
        if len(wanted) == 1 and not (draft / wanted[0]).exists():
            location = (draft / wanted[0]).relative_to(model.parent).as_posix()
            added -= model.stat().st_size + written.stat().st_size
            files = move_data(model, written, location, CHUNK_BYTES if is_for_js else None)
            added += sum(file.stat().st_size for file in (model, *files))
        for file in files:
            shutil.copymode(layout.folder.path / (own[0] if own else name), file)
    shutil.copymode(layout.folder.path / name, model)
    return added
