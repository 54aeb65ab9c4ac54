"""Decide which of an input folder's files go into the output, so that nothing private travels."""

from __future__ import annotations

import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from nc_onnx.data import TextFile, sample_files
from nc_onnx.errors import NcOnnxError
from nc_onnx.files import expanded, read_document
from nc_onnx.graph.source import Source
from nc_onnx.run.feeding import by_file
from nc_onnx.run.folder import HIDDEN, Folder, PathLike, is_hidden

_CHECKPOINT_SUFFIXES = (
    *(".safetensors", ".pt", ".pth", ".ckpt", ".h5", ".keras", ".pb", ".msgpack", ".ot", ".gguf"),
    *(".tflite", ".mlmodel", ".ort", ".pdparams", ".pdiparams", ".nemo"),
)
# What transformers, diffusers and optimum call a model's weights, a shard of them, or their index.
_CHECKPOINT_NAME = re.compile(
    r"((diffusion_)?pytorch_|tf_|flax_|rust_|openvino_|adapter_)?model"
    r"([.-]\w+)*?(-\d+-of-\d+)?\.(safetensors|bin|h5|msgpack|ot|pt|pth|ckpt)(\.index\.json)?"
)
# Under any other name, a file this much smaller than the largest model cannot hold its weights,
# even at 4 bits. It may be something that the program loads, such as a speaker's embedding.
_SMALLEST_CHECKPOINT_SHARE = 0.1


@dataclass(frozen=True)
class Layout:
    """What becomes of each file of an input folder."""

    folder: Folder
    #: For each model, the files that hold its external data.
    data_files: dict[str, list[str]]
    #: The files and subfolders that stay behind, each with the reason.
    left_out: dict[str, str]
    #: The run's work folder, by its real path. It may lie in the output.
    work_dir: Path | None

    @property
    def shipped(self) -> list[str]:
        """The files that have a counterpart in the output."""
        return [name for name in self.folder.files if not _lies_in(name, self.left_out)]


def plan_layout(
    folder: Folder, sources: Mapping[str, Source], data: Iterable[Any], work_dir: PathLike | None
) -> Layout:
    """Sort a folder's files into those that are shipped and those that are left out.

    Args:
        folder: The input folder.
        sources: What was read for each of its models.
        data: The run's samples, in the forms in which they were given.
        work_dir: The run's work folder, if it has one.
    """
    data_files = {name: _data_files(folder, name, source) for name, source in sources.items()}
    needed = {*sources, *(file for files in data_files.values() for file in files)}
    work = None if work_dir is None else _real(work_dir)
    private = dict.fromkeys(map(_real, _sample_paths(data, sources)), "samples")
    private |= {work: "the work folder"} if work else {}
    least = _SMALLEST_CHECKPOINT_SHARE * max(source.size for source in sources.values())
    modules = _loaded_modules(folder)

    left_out = dict(folder.skipped)
    for name in (name for name in folder.files if name not in needed):
        # A folder of samples is listed as one entry, unless the application's files lie in it too.
        above = [str(parent) for parent in reversed(PurePosixPath(name).parents[:-1])]
        whole = [each for each in above if not any(_lies_in(file, [each]) for file in needed)]
        entry = next((x for x in (*whole, name) if _real(folder.path / x) in private), None)
        if entry is not None:
            left_out[entry] = private[_real(folder.path / entry)]
        elif is_hidden(name):
            left_out[name] = HIDDEN
        elif _is_checkpoint(folder.path / name, least) and not _lies_in(name, modules):
            left_out[name] = "float weights in another format"
    return Layout(folder, data_files, dict(sorted(left_out.items())), work)


def _real(path: PathLike) -> Path:
    return Path(os.path.realpath(expanded(path)))


def _lies_in(name: str, entries: Iterable[str]) -> bool:
    """Whether a path within the folder is one of these, or lies below one."""
    return any(name == entry or name.startswith(f"{entry}/") for entry in entries)


def _data_files(folder: Folder, model: str, source: Source) -> list[str]:
    beside = (name for name in folder.files if Path(name).is_relative_to(Path(model).parent))
    found = (name for name in beside if os.path.realpath(folder.path / name) in source.files)
    return [name for name in found if name not in folder.models]


def _sample_paths(data: Iterable[Any], models: Mapping[str, Source]) -> Iterator[PathLike]:
    """The files and folders that hold samples. A tokenizer belongs to the model, and is shipped."""
    for given in data:
        named = by_file(given, models)
        for each in [given] if named is None else named.values():
            yield from [each.path] if isinstance(each, TextFile) else sample_files(each)


def _is_checkpoint(file: Path, least_bytes: float) -> bool:
    if _CHECKPOINT_NAME.fullmatch(file.name.lower()):
        return True
    suffix = file.suffix.lower()
    # Any raw array may end in .bin. What torch saves under that ending is a zip archive.
    is_format = suffix in _CHECKPOINT_SUFFIXES or (suffix == ".bin" and zipfile.is_zipfile(file))
    return is_format and file.stat().st_size >= least_bytes


def _loaded_modules(folder: Folder) -> list[str]:
    """The subfolders whose weights sentence-transformers loads beside the ONNX model."""
    try:
        paths = [module["path"] for module in read_document(folder.path / "modules.json")]
    except (NcOnnxError, KeyError, TypeError):  # There is no such file, or it is another tool's.
        return []
    return [path for path in paths if not any(_lies_in(name, [path]) for name in folder.models)]
