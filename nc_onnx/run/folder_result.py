"""What quantize() returns for a folder."""

from __future__ import annotations

import glob
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import onnx

from nc_onnx.errors import ConfigError
from nc_onnx.files import expanded, guarded, output_errors
from nc_onnx.graph.skeleton import is_external, tensor_protos
from nc_onnx.report.model import Report
from nc_onnx.run.folder import Folder, copy_files, draft_folder
from nc_onnx.run.result import PathLike, QuantizationResult


class FolderResult(QuantizationResult):
    """`parts` has the result of each file that was quantized, and `report` covers them all."""

    def __init__(
        self,
        folder: Folder,
        data_files: Mapping[str, list[str]],
        parts: Mapping[str, QuantizationResult],
        report: Report,
    ) -> None:
        self._folder = folder
        self._data_files = data_files
        self.parts = dict(parts)
        self.report = report
        self.path = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def _of_one_file(self, what: str) -> NoReturn:
        example = next(iter(self.parts))
        raise ConfigError(f"Each file of a folder has its own {what}: parts[{example!r}].{what}.")

    @property
    def model(self) -> NoReturn:
        self._of_one_file("model")

    @property
    def statistics(self) -> NoReturn:
        self._of_one_file("statistics")

    @property
    def scales(self) -> NoReturn:
        self._of_one_file("scales")

    def save(self, path: PathLike, *, external_data: bool | None = None) -> None:
        """Write the whole folder. By default, a model has external data if its source has."""
        with guarded(), draft_folder(path, self._folder) as draft:
            for name, part in self.parts.items():
                like_source = bool(self._data_files[name]) or None
                wanted = like_source if external_data is None else external_data
                part.save(draft / name, external_data=wanted)
            self._complete(draft, path)

    def _complete(self, draft: Path, output: PathLike) -> None:
        """Add the other files to a draft that holds the quantized models."""
        needed = (files for name, files in self._data_files.items() if name not in self.parts)
        stale = {file for name in self.parts for file in self._data_files[name]}.difference(*needed)
        others = [name for name in self._folder.files if name not in {*self.parts, *stale}]
        copy_files(self._folder, others, draft)
        self.path = expanded(output)
        for name, part in self.parts.items():
            own = self._data_files[name]
            if len(own) == 1 and not (draft / own[0]).exists():
                with output_errors(output):
                    part.report.quantized_bytes += _rename_data(draft / name, draft / own[0])
            part.path = self.path / name
        self.report.quantized_bytes = sum(p.quantized_bytes for p in self.report.parts.values())


def _rename_data(model: Path, data: Path) -> int:
    """Give a model's data file the name that loaders know. Returns how much the model grew."""
    if not (written := list(model.parent.glob(f"{glob.escape(model.name)}.{'?' * 16}.data"))):
        return 0
    proto = onnx.load(model, "protobuf", load_external_data=False)
    before = model.stat().st_size
    for tensor in filter(is_external, tensor_protos(proto)):
        location = next(entry for entry in tensor.external_data if entry.key == "location")
        location.value = data.relative_to(model.parent).as_posix()
    os.renames(written[0], data)
    return model.write_bytes(proto.SerializeToString(deterministic=True)) - before
