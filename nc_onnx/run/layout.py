"""Decide which of an input folder's files go into the output, so that nothing private travels."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import onnx_ir as ir

from nc_onnx.data import TextFile, sample_files
from nc_onnx.files import Guard, current_guard, real_path
from nc_onnx.graph.source import Source
from nc_onnx.run.checkpoints import Checkpoints
from nc_onnx.run.feeding import by_file
from nc_onnx.run.folder import HIDDEN, Folder, PathLike, is_hidden, lies_in
from nc_onnx.run.transformers_js import JsNames, js_names

SAMPLES = "samples"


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
    #: That of the run, through which the result is saved later too.
    guard: Guard
    #: What transformers.js needs of the output, if it can load the folder.
    js: JsNames | None

    @property
    def shipped(self) -> list[str]:
        """The files that have a counterpart in the output."""
        return [name for name in self.folder.files if not lies_in(name, self.left_out)]


def plan_layout(
    folder: Folder,
    loaded: Mapping[str, tuple[ir.Model, Source]],
    data: Iterable[Any],
    work_dir: PathLike | None,
    target: str,
) -> Layout:
    """Sort a folder's files into those that are shipped and those that are left out.

    Args:
        folder: The input folder.
        loaded: Each of its models, and what was read for it.
        data: The run's samples, in the forms in which they were given.
        work_dir: The run's work folder, if it has one.
        target: The name of the run's target.
    """
    sources = {name: source for name, (_, source) in loaded.items()}
    data_files = {name: _data_files(folder, name, source) for name, source in sources.items()}
    needed = {*sources, *(file for files in data_files.values() for file in files)}
    work = None if work_dir is None else real_path(work_dir)
    private = dict.fromkeys(map(real_path, _sample_paths(data, sources)), SAMPLES)
    private |= {work: "the work folder"} if work else {}
    checkpoints = Checkpoints(folder, loaded)

    left_out = dict(folder.skipped)
    for name in (name for name in folder.files if name not in needed):
        # A folder of samples is listed as one entry, unless the application's files lie in it too.
        above = [str(parent) for parent in reversed(PurePosixPath(name).parents[:-1])]
        whole = [each for each in above if not any(lies_in(file, [each]) for file in needed)]
        entry = next((x for x in (*whole, name) if real_path(folder.path / x) in private), None)
        if entry is not None:
            left_out[entry] = private[real_path(folder.path / entry)]
        elif is_hidden(name):
            left_out[name] = HIDDEN
        elif checkpoints.is_one(name):
            left_out[name] = "float weights in another format"
    js = js_names(folder, is_for_web=target == "web")
    for alias in left_out.keys() & (js.aliases if js else ()):
        left_out[alias] += ", whose name the result has too"
    return Layout(folder, data_files, dict(sorted(left_out.items())), work, current_guard(), js)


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
