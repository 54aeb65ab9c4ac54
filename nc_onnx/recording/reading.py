"""Open a recording, and find a model's calls in it. docs/applications.md has the format."""

from __future__ import annotations

import base64
import functools
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.errors import DataError
from nc_onnx.files import existing, read_text, reason, upgraded
from nc_onnx.graph.skeleton import make_skeleton, tensor_bytes
from nc_onnx.recording.calls import Call, Given, Link
from nc_onnx.recording.manifest import MANIFEST, NO_CALLS, process_folders
from nc_onnx.recording.tap.identity import identify
from nc_onnx.recording.tap.recorder import NOTES

_CALLS_OF_A_PROCESS = 1 << 40


def identity_of(model: ir.Model) -> str:
    """What a recording calls this model."""
    skeleton = make_skeleton(model)
    return identify(
        skeleton.proto.SerializeToString(), lambda n: tensor_bytes(skeleton.weights[int(n)])
    )


def is_recording(data: Any) -> bool:
    is_path = isinstance(data, str | os.PathLike)
    return is_path and os.path.isfile(os.path.join(os.path.expanduser(data), MANIFEST))


@dataclass
class Recording:
    name: str
    #: In the order in which they were made.
    calls: list[Call] = field(default_factory=list)
    #: By identity: the name of the model's file, if it had one, and those of its inputs.
    models: dict[str, tuple[str, frozenset[str]]] = field(default_factory=dict)
    #: What the recorder had to leave out.
    notices: list[str] = field(default_factory=list)

    def calls_of(self, identity: str) -> list[Call]:
        return [call for call in self.calls if call.model == identity]

    def why_none(self, model: ir.Model) -> str:
        """The likely cause, if no call is this model's."""
        inputs = {value.name for value in model.graph.inputs if not value.is_initializer()}
        alike = [file for file, names in self.models.values() if names == inputs]
        if not self.calls:
            cause = NO_CALLS
        elif alike:
            cause = (
                f"The program ran {alike[0] or 'a model'}, which has the same inputs but other "
                "weights or nodes: another export, or an optimized or quantized copy. Record it "
                "with this very model."
            )
        else:
            files = ", ".join(file or "a model in memory" for file, _ in self.models.values())
            cause = f"The program ran only {files}. Record a run that uses this model."
        return " ".join([cause, *self.notices])


def read_recording(path: str | os.PathLike[str]) -> Recording:
    folder = existing(path, "recording")
    recording = Recording(os.fspath(path))
    try:
        upgraded(json.loads(read_text(folder / MANIFEST)), "a recording", DataError)
        for index, process in enumerate(process_folders(folder)):
            _read_process(process, index * _CALLS_OF_A_PROCESS, recording)
    except DataError:
        raise
    except (OSError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise _damaged(folder, error) from error
    recording.calls.sort(key=lambda call: call.number)
    return recording


def _damaged(folder: Path, error: Exception) -> DataError:
    cause = f"{type(error).__name__}: {reason(error)}"
    return DataError(f"The recording {folder} is damaged ({cause}). Record again.")


def _read_process(folder: Path, first: int, recording: Recording) -> None:
    for file in sorted(folder.iterdir()):
        existing(file)
        for line in _whole_lines(file) if file.suffix == ".jsonl" else ():
            inputs = {name: _given(entry, folder, first) for name, entry in line["inputs"].items()}
            outputs = tuple(line["outputs"]) if "outputs" in line else None
            number = first + line["call"]
            run = first + int(file.stem)
            model = _name(line["model"])
            recording.calls.append(Call(number, run, model, inputs, int(line["branch"]), outputs))
            if model not in recording.models:
                about = json.loads(read_text(folder / f"{model}.json"))
                recording.models[model] = about["file"], frozenset(about["inputs"])
        if file.name == NOTES:
            notes = (f"While recording: {note}" for note in read_text(file).splitlines())
            recording.notices = list(dict.fromkeys([*recording.notices, *notes]))


def _whole_lines(file: Path) -> Iterator[dict[str, Any]]:
    """A program that was killed may have left its last line unfinished."""
    return map(json.loads, file.read_bytes().split(b"\n")[:-1])


def _name(text: str) -> str:
    if not re.fullmatch("[0-9a-f]{32}", text):
        raise ValueError(f"{text!r} is not a hash")
    return text


def _given(entry: Mapping[str, Any], folder: Path, first: int) -> Given:
    if "items" in entry:
        items = [_given(item, folder, first) for item in entry["items"]]
        size = sum(item.nbytes for item in items)
        return Given((len(items),), size, read=lambda: [i.read() for i in items if i.read])
    shape = tuple(map(int, entry["shape"]))
    if "text" in entry:
        texts = np.array(entry["text"], object).reshape(shape)
        return Given(shape, texts.nbytes, read=texts.copy)
    if (dtype := np.dtype(entry["dtype"])).kind not in "biufc":
        raise ValueError(f"{dtype} is not a type of numbers")
    link = None
    size = math.prod(shape) * dtype.itemsize
    if "from" in entry:
        link = Link(first + entry["from"][0], *entry["from"][1:])
    if "base64" in entry:
        values = np.frombuffer(base64.b64decode(entry["base64"]), dtype).reshape(shape)
        return Given(shape, size, link, values.copy)
    if link and "array" not in entry:
        return Given(shape, size, link)
    file = folder / f"{_name(entry['array'])}.bin"
    if file.stat().st_size != size:
        raise ValueError(f"{file.name} does not have {size:,} bytes")
    read = functools.partial(_read_array, file, dtype, shape)
    return Given(shape, size, link, read, f"{file.stem}{dtype}{shape}")


def _read_array(file: Path, dtype: np.dtype[Any], shape: tuple[int, ...]) -> np.ndarray:
    try:
        return np.fromfile(file, dtype).reshape(shape)
    except (OSError, ValueError) as error:
        raise _damaged(file.parents[1], error) from error
