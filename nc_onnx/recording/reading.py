"""Open a recording, and find a model's calls in it. docs/formats.md has the format."""

from __future__ import annotations

import base64
import functools
import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.errors import DataError
from nc_onnx.files import existing, expanded, read_text, reason, upgraded
from nc_onnx.graph.skeleton import make_skeleton, tensor_bytes
from nc_onnx.recording.calls import Call, Given, Link
from nc_onnx.recording.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    NO_CALLS,
    folder_of_calls,
    own_files,
    process_folders,
    read_notes,
    take_folders,
    whole_lines,
)
from nc_onnx.recording.tap.identity import NETWORK_DIGITS, identify

# Each process numbers its calls from zero, so each gets a range of numbers this long.
_CALLS_OF_A_PROCESS = 1 << 40


def identity_of(model: ir.Model) -> str:
    """The hash by which a recording knows this model."""
    skeleton = make_skeleton(model)
    return identify(
        skeleton.proto.SerializeToString(), lambda n: tensor_bytes(skeleton.weights[int(n)])
    )


def is_recording(data: Any) -> bool:
    """Whether `data` is the path of a recording, be it whole, damaged or of a newer release."""
    if not isinstance(data, str | os.PathLike):
        return False
    folder = expanded(data)
    if not os.path.isfile(folder / MANIFEST):
        return False
    # A file of the manifest's name is not enough, since it may be the user's own.
    return bool(folder_of_calls(folder) or take_folders(folder) or process_folders(folder))


@dataclass
class Recording:
    """The calls that a program made to its models."""

    name: str
    #: In the order in which they were made.
    calls: list[Call] = field(default_factory=list)
    #: By identity: the name of the model's file, if it had one, and those of its inputs.
    models: dict[str, tuple[str, frozenset[str]]] = field(default_factory=dict)
    #: What the recorder had to leave out.
    notices: list[str] = field(default_factory=list)
    #: Version 1 stored only the first part of each identity. By that part: the one now in `calls`.
    partial_identities: dict[str, str] = field(default_factory=dict)

    def has_run(self, identity: str) -> bool:
        """Whether the program ran the very model that has this identity.

        Calls that version 1 stored under the identity's first part get the whole one here, so that
        the caller can then find them in `calls`.
        """
        network = identity[:NETWORK_DIGITS]
        if (stored := self.partial_identities.get(network, identity)) != identity:
            self.calls = [_renamed(call, stored, identity) for call in self.calls]
            self.partial_identities[network] = identity
        return any(call.model == identity for call in self.calls)

    def calls_of(self, identity: str) -> list[Call]:
        """The calls that can serve as samples for the model with this identity.

        If the program did not run that very model, they are those of other exports of its network.
        So a recording still serves a model whose axes were fixed afterwards.
        """
        prefix = identity if self.has_run(identity) else identity[:NETWORK_DIGITS]
        return [call for call in self.calls if call.model.startswith(prefix)]

    def why_none(self, model: ir.Model) -> str:
        """The likely cause, if no call is this model's."""
        inputs = {value.name for value in model.graph.inputs if not value.is_initializer()}
        alike = [file for file, names in self.models.values() if names == inputs]
        if not self.calls:
            cause = NO_CALLS
        elif alike:
            cause = (
                f"The program ran {alike[0] or 'a model'}, which has the same inputs but other "
                "weights, nodes or fixed shapes: another export, or an optimized or quantized "
                "copy. Record it with this very model."
            )
        else:
            files = ", ".join(file or "a model in memory" for file, _ in self.models.values())
            cause = f"The program ran only {files}. Record a run that uses this model."
        return " ".join([cause, *self.notices])


def _renamed(call: Call, old: str, new: str) -> Call:
    """The call with another identity for one model, be that its own or one that it reads from."""
    inputs = dict(call.inputs)
    for name, given in inputs.items():
        if given.link and given.link.model == old:
            inputs[name] = replace(given, link=given.link._replace(model=new))
    return replace(call, model=new if call.model == old else call.model, inputs=inputs)


def read_recording(path: str | os.PathLike[str]) -> Recording:
    """Read the calls of a recording. Large arrays stay on disk until they are asked for.

    Args:
        path: The folder that `record` wrote.

    Raises:
        DataError: If the recording is damaged, or comes from a newer release.
    """
    folder = existing(path, "recording")
    recording = Recording(os.fspath(path))
    try:
        manifest = json.loads(read_text(folder / MANIFEST))
        # Later versions only add to the manifest, so each migration is a copy.
        upgraded(manifest, "a recording", DataError, [dict] * (FORMAT_VERSION - 1))
        take = folder_of_calls(folder)
        if take is None or not take.is_dir():
            raise ValueError(f"{MANIFEST} names no take that is there")
        for index, process in enumerate(process_folders(take)):
            _read_process(process, index * _CALLS_OF_A_PROCESS, recording)
        recording.notices = [f"While recording: {note}" for note in read_notes(take)]
    except DataError:
        raise
    except (OSError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise _damaged(folder, error) from error
    recording.calls.sort(key=lambda call: call.number)
    recording.partial_identities = {
        identity: identity for identity in recording.models if len(identity) == NETWORK_DIGITS
    }
    return recording


def _damaged(folder: Path, error: Exception) -> DataError:
    cause = f"{type(error).__name__}: {reason(error)}"
    return DataError(f"The recording {folder} is damaged ({cause}). Record again.")


def _read_process(folder: Path, first: int, recording: Recording) -> None:
    """Add the calls of one process, with `first` added to their numbers."""
    for file in own_files(folder):
        existing(file)  # The run will now refuse to write over it.
        if file.suffix != ".jsonl":
            continue
        for line in map(json.loads, whole_lines(file)):
            inputs = {name: _given(entry, folder, first) for name, entry in line["inputs"].items()}
            outputs = tuple(line["outputs"]) if "outputs" in line else None
            number = first + line["call"]
            run = first + int(file.stem)
            model = _checked_hash(line["model"])
            recording.calls.append(Call(number, run, model, inputs, int(line["branch"]), outputs))
            if model not in recording.models:
                about = json.loads(read_text(folder / f"{model}.json"))
                recording.models[model] = about["file"], frozenset(about["inputs"])


def _checked_hash(text: str) -> str:
    """A hash becomes a file's name, so nothing else may pass for one."""
    if not re.fullmatch("[0-9a-f]{32,40}", text):
        raise ValueError(f"{text!r} is not a hash")
    return text


def _given(entry: Mapping[str, Any], folder: Path, first: int) -> Given:
    """One input of a call, from its entry in the call's line."""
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
    file = folder / f"{_checked_hash(entry['array'])}.bin"
    if file.stat().st_size != size:
        raise ValueError(f"{file.name} does not have {size:,} bytes")
    read = functools.partial(_read_array, file, dtype, shape)
    return Given(shape, size, link, read, f"{file.stem}{dtype}{shape}")


def _read_array(file: Path, dtype: np.dtype[Any], shape: tuple[int, ...]) -> np.ndarray:
    try:
        return np.fromfile(file, dtype).reshape(shape)
    except (OSError, ValueError) as error:
        raise _damaged(file.parents[1], error) from error
