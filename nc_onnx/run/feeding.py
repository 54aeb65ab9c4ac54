"""Share out the user's data among the models of an application."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from nc_onnx.data import Samples, drain, recorded_samples
from nc_onnx.data.generation import find_wiring, generate
from nc_onnx.errors import ConfigError, DataError, ModelError, naming, suggest
from nc_onnx.interface.vocabulary import is_language_model
from nc_onnx.recording.calls import Call
from nc_onnx.recording.reading import Recording, identity_of, is_recording, read_recording
from nc_onnx.run.opening import Opened


@dataclass
class Feeding:
    """What each model is fed. All is by the name of the model's file."""

    samples: dict[str, Samples] = field(default_factory=dict)
    #: For each model that got none of the data, the cause.
    lacking: dict[str, str] = field(default_factory=dict)
    #: Those of them that the application was seen not to run.
    unused: set[str] = field(default_factory=set)
    #: The application's calls, if they are known.
    calls: list[Call] = field(default_factory=list)
    #: For each identity in those calls: its file, and the float model that takes them.
    files: dict[str, str] = field(default_factory=dict)
    models: dict[str, ir.Model] = field(default_factory=dict)
    #: Sentences for the report.
    notes: list[str] = field(default_factory=list)

    @property
    def is_chained(self) -> bool:
        """Whether some call is fed the output of an earlier one."""
        return any(link.model in self.files for call in self.calls for link in call.links)


def is_model_name(key: object) -> bool:
    """Whether a mapping's key names a file of a folder, as opposed to an algorithm or an input."""
    return str(key).lower().endswith(".onnx")


def by_file(value: Any, models: Collection[str]) -> Mapping[str, Any] | None:
    """`value` if it is a mapping from the names of a folder's `models`, and otherwise None."""
    keys = value if isinstance(value, Mapping) else ()
    if not any(map(is_model_name, keys)):
        return None
    for name in (key for key in keys if key not in models):
        raise ConfigError(f"The folder has no model {name!r}. {suggest(str(name), models)}")
    return dict(value)


def share_out(data: Any, models: Mapping[str, Opened], folder: Path | None) -> Feeding:
    """Give each model its recorded calls, the data under its name, or the data that fit it.

    Args:
        data: What the user gave, unread.
        models: The models by name.
        folder: Their folder, or None for a single file.
    """
    if data is None:
        return Feeding()
    if is_recording(data):
        return _recorded(read_recording(data), models)
    named = None if folder is None else by_file(data, models)
    if folder is None or (named is None and len(models) == 1):
        return Feeding({name: model.read(data) for name, model in models.items()})
    feeding = _where_it_fits(data, models) if named is None else _by_name(named, models)
    if not feeding.samples:
        first_with = {cause: name for name, cause in reversed(feeding.lacking.items())}
        causes = " ".join(f"{name}: {cause}" for cause, name in reversed(first_with.items()))
        raise DataError(f"The data fit no model of the folder. {causes}")
    _generate_for_decoders(feeding, models, folder, named or ())
    return feeding


def written_by(models: Mapping[str, Opened]) -> Feeding:
    """Have each language model write its own text, if its config fits to samples.

    A model that cannot write goes without samples, and a note says why.
    """
    feeding = Feeding()
    for name, model in models.items():
        if not model.settings.fits_to_samples or not is_language_model(model.reference):
            continue
        try:
            feeding.samples[name] = model.write_text()
        except (DataError, ModelError) as error:
            cause = str(error).rstrip(".")
            feeding.notes.append(f"{name or 'The model'} got no text of its own writing: {cause}.")
    return feeding


def _recorded(recording: Recording, models: Mapping[str, Opened]) -> Feeding:
    feeding = Feeding()
    originals = {name: model.original for name, model in models.items()}
    _take_calls(feeding, recording, models, originals)
    feeding.unused = set(feeding.lacking)
    if not feeding.samples:
        subject = "the folder's models" if any(models) else "this model"
        cause = " ".join(dict.fromkeys(feeding.lacking.values()))
        raise DataError(f"The recording {recording.name} holds no call of {subject}. {cause}")
    return feeding


def _by_name(named: Mapping[str, Any], models: Mapping[str, Opened]) -> Feeding:
    feeding = Feeding()
    for name, model in models.items():
        if named.get(name) is None:
            feeding.lacking[name] = "None were given under its name."
        else:
            with naming(name, DataError):
                feeding.samples[name] = model.read(named[name])
    return feeding


def _where_it_fits(data: Any, models: Mapping[str, Opened]) -> Feeding:
    # Each model reads the data, and an iterator can be read only once.
    data = drain(data) if hasattr(data, "get_next") else data
    data = list(map(copy.deepcopy, data)) if isinstance(data, Iterator) else data
    feeding = Feeding()
    for name, model in models.items():
        try:
            feeding.samples[name] = model.read(data)
        except DataError as error:
            feeding.lacking[name] = str(error)
    return feeding


def _generate_for_decoders(
    feeding: Feeding, models: Mapping[str, Opened], folder: Path, named: Collection[str]
) -> None:
    """Run an encoder's decoders on its samples, unless the user has `named` data for them."""
    references = {name: model.reference for name, model in models.items()}
    wiring = find_wiring(references)
    source = feeding.samples.get(wiring.encoder) if wiring else None
    if not wiring or not source or source.synthetic or not wiring.decoders.isdisjoint(named):
        return
    for name in wiring.decoders:  # The encoder's samples may have a decoder's shape by chance.
        feeding.samples.pop(name, None)
        feeding.lacking[name] = "Generation ran without it."
    options = models[wiring.encoder].settings.options
    _take_calls(feeding, generate(folder, references, wiring, source, options), models, references)
    feeding.unused = feeding.lacking.keys() & wiring.decoders
    feeding.notes.append("The decoder's samples come from greedy generation.")


def _take_calls(
    feeding: Feeding,
    recording: Recording,
    models: Mapping[str, Opened],
    called: Mapping[str, ir.Model],
) -> None:
    """Make samples of each model's calls. `called` has the models as the recording knows them."""
    for name, model in called.items():
        identity = identity_of(model)
        # Only a model by itself takes the calls of another export of the same network.
        if recording.has_run(identity) or (len(called) == 1 and recording.calls_of(identity)):
            if feeding.files.setdefault(identity, name) == name:
                feeding.models[identity] = model
            feeding.lacking.pop(name, None)
            if name not in feeding.samples:
                samples = recorded_samples(recording, model, models[name].settings.options)
                feeding.samples[name] = models[name].read(samples)
        elif name not in feeding.samples:
            feeding.lacking.setdefault(name, recording.why_none(model))
    feeding.calls = [call for call in recording.calls if call.model in feeding.files]
