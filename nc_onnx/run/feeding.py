"""Share out the data that a folder is given among its models."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from nc_onnx.data import Samples, drain, load_samples, recorded_samples
from nc_onnx.data.generation import find_wiring, generate
from nc_onnx.errors import ConfigError, DataError, naming, suggest
from nc_onnx.graph.source import Source
from nc_onnx.recording.calls import Call
from nc_onnx.recording.reading import Recording, identity_of, is_recording, read_recording
from nc_onnx.run.folder import Folder
from nc_onnx.runtime.session import RuntimeOptions


@dataclass
class Feeding:
    """By file: the samples, or else why there are none."""

    samples: dict[str, Samples] = field(default_factory=dict)
    lacking: dict[str, str] = field(default_factory=dict)
    #: The application's calls if they are known, and the file of each identity in them.
    calls: list[Call] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def is_chained(self) -> bool:
        return any(call.links for call in self.calls)


def by_file(value: Any, folder: Folder) -> Mapping[str, Any] | None:
    """`value`, if it is a mapping from the names of model files."""
    keys = value if isinstance(value, Mapping) else ()
    if not any(str(key).lower().endswith(".onnx") for key in keys):
        return None
    for name in (key for key in keys if key not in folder.models):
        raise ConfigError(f"The folder has no model {name!r}. {suggest(str(name), folder.models)}")
    return dict(value)


def share_out(
    data: Any, folder: Folder, models: Mapping[str, ir.Model], options: RuntimeOptions
) -> Feeding:
    """A model gets its recorded calls, the data under its name, or the data that fit it."""
    feeding = Feeding()
    if data is None:
        return feeding
    if is_recording(data):
        recording = read_recording(data)
        _from_calls(feeding, recording, models, options)
        if not feeding.samples:
            cause = min(feeding.lacking.values(), key=lambda text: "same inputs" not in text)
            raise DataError(f"The recording {data} holds no call of the folder's models. {cause}")
        return feeding
    wiring = find_wiring(models)
    named = by_file(data, folder)
    if named is None and len(models) > 1:
        data = drain(data) if hasattr(data, "get_next") else data
        data = list(map(copy.deepcopy, data)) if isinstance(data, Iterator) else data
    for name, model in models.items():
        if named is not None and named.get(name) is None:
            feeding.lacking[name] = "None were given under its name."
            continue
        try:
            with naming(name, DataError):
                own = data if named is None else named[name]
                place = Source(path=os.path.abspath(folder.path / name))
                feeding.samples[name] = load_samples(own, model, options=options, source=place)
        except DataError as error:
            if named is not None:
                raise
            feeding.lacking[name] = str(error).removeprefix(f"{name}: ")
    if not feeding.samples:
        firsts = {cause: name for name, cause in reversed(feeding.lacking.items())}
        causes = " ".join(f"{name}: {cause}" for cause, name in reversed(firsts.items()))
        raise DataError(f"The data fit no model of the folder. {causes}")
    source = feeding.samples.get(wiring.encoder) if wiring else None
    if wiring and source and not source.synthetic and wiring.decoders.isdisjoint(named or ()):
        for name in wiring.decoders:  # the encoder's samples may have a decoder's shape by chance
            feeding.samples.pop(name, None)
            feeding.lacking[name] = "Generation ran without it."
        _from_calls(
            feeding, generate(folder.path, models, wiring, source, options), models, options
        )
        feeding.notes.append("The decoder's samples come from greedy generation.")
    return feeding


def _from_calls(
    feeding: Feeding, recording: Recording, models: Mapping[str, ir.Model], options: RuntimeOptions
) -> None:
    for name, model in models.items():
        if recording.calls_of(identity := identity_of(model)):
            feeding.files.setdefault(identity, name)
            feeding.lacking.pop(name, None)
            if name not in feeding.samples:
                feeding.samples[name] = recorded_samples(recording, model, options)
        elif name not in feeding.samples:
            feeding.lacking.setdefault(name, recording.why_none(model))
    feeding.calls = [call for call in recording.calls if call.model in feeding.files]
