"""The table of data sources: how each is recognised, which files it names, and how it is read.

A source is one row of `SOURCES`. A row recognises a value of `data`, or the names of files. This
row would make a `.raw` file, or a folder of them, data for every entry point:

    def read_raw(listing: Listing, reading: Reading) -> Iterator[Item]:
        (spec,) = reading.signature.essential
        for file in listing.files:
            yield Item({spec.name: np.fromfile(file, spec.dtype)}, origin=str(file))

    DataSource("raw file", read_raw, file_names=r".*[.]raw")

A reader only yields values by input name. `load_samples` checks and casts them, adds the batch
axis and the inputs that can be derived, and protects the files from being overwritten. A reader
finds the settings that lie with the model in `reading.model_files`. A source with options of its
own gets a second row for its class, as `ImageFolder` has.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from nc_onnx.data._audio import (
    AUDIO_NAMES,
    TRANSCRIPT_NAMES,
    AudioFolder,
    read_audio_folder,
    read_clips,
)
from nc_onnx.data._batches import checked
from nc_onnx.data._files import read_arrays, read_records, read_tensors
from nc_onnx.data._folders import Listing, first_names, is_named, list_files, list_named
from nc_onnx.data._generated import VariedText, write_text
from nc_onnx.data._images import (
    IMAGE_NAMES,
    ImageFolder,
    read_image_folder,
    read_images,
)
from nc_onnx.data._items import is_array, is_collection, items_in, name_values, read_batches
from nc_onnx.data._numbers import read_numbers
from nc_onnx.data._random import RandomData, read_random
from nc_onnx.data._reader import drain
from nc_onnx.data._reading import Item, Reading
from nc_onnx.data._recorded import recorded_samples
from nc_onnx.data._samples import Samples
from nc_onnx.data._splitting import split
from nc_onnx.data._tables import RECORD_NAMES, TABLE_NAMES
from nc_onnx.data._text import (
    PLAIN_TEXT_NAMES,
    is_text,
    is_text_for_model,
    is_text_item,
    read_texts,
    read_tokens,
    text_files,
)
from nc_onnx.errors import DataError
from nc_onnx.files import existing, expanded
from nc_onnx.interface.audio import takes_audio
from nc_onnx.interface.images import takes_images
from nc_onnx.interface.signature import Signature
from nc_onnx.recording.reading import is_recording, read_recording

_REMEDY = (
    "Give arrays, a list of feeds or texts, a reader with get_next, a file or folder of samples, "
    'an ImageFolder, an AudioFolder, a TextFile, "random" or "generated".'
)


@dataclass(frozen=True)
class DataSource:
    """One kind of data. It sets either `recognizes` or `file_names`."""

    #: What messages call it, in the singular.
    noun: str
    #: Yields the items, or returns samples that are checked already. It is given the value that
    #: was recognised, or else the `Listing` of the files that have one of `file_names`.
    read: Callable[[Any, Reading], Iterable[Item] | Samples]
    #: Whether a value of `data` is of this kind.
    recognizes: Callable[[Any], bool] = lambda data: False
    #: The files that such a value names. The path that the user gave comes first.
    files: Callable[[Any], list[Path]] = lambda data: []
    #: A pattern for the names of its files, in a folder or on their own.
    file_names: str = ""
    #: A pattern for the files that usually lie beside them, and are skipped without a notice.
    companions: str = ""
    #: For files of one sample each, whether a model takes them. Arrays beside many such files may
    #: be only their mean or their labels.
    suits: Callable[[Signature], bool] | None = None
    #: Whether the values are made up, so that they say nothing of a model's accuracy.
    is_synthetic: bool = False
    #: Whether token ids from it may be padded. Otherwise a pad token is a token like any other.
    may_be_padded: bool = True


def source_of(data: Any) -> DataSource:
    """Return the first row of `SOURCES` that recognises `data`, or refuse it."""
    if data is None:
        raise DataError(f"No samples were given. {_REMEDY}")
    source = next((source for source in SOURCES if source.recognizes(data)), None)
    if source is None:
        raise DataError(f"Cannot read samples from a {type(data).__name__}. {_REMEDY}")
    return source


def sample_files(data: Any) -> list[Path]:
    """Return the files that some data names or maps, whether they exist or not.

    The path that the user gave comes first. It is followed by the samples below it, if it is a
    folder, and by a tokenizer that the data names.

    Args:
        data: Anything that `load_samples` takes. For other values, such as None, there are none.
    """
    if declines_data(data):
        return []
    return next((source.files(data) for source in SOURCES if source.recognizes(data)), [])


def declines_data(data: Any) -> bool:
    """Return whether `data` is "none", which also keeps a language model from writing its own."""
    return _is_word(data, "none")


def _is_word(data: Any, word: str) -> bool:
    return isinstance(data, str) and data.lower() == word


def _mapped_files(data: Any) -> list[Path]:
    """Return the files behind the memory-mapped arrays in `data`."""
    if isinstance(data, Mapping | tuple):
        parts = data.values() if isinstance(data, Mapping) else data
        return [file for part in parts if is_array(part) for file in _mapped_files(part)]
    return [Path(data.filename)] if isinstance(data, np.memmap) and data.filename else []


def _files_below(location: str | os.PathLike[str]) -> list[Path]:
    """Return a path, and the files at or below it that some row could read."""
    if not os.fspath(location):
        return []  # pathlib would take it for the working directory.
    listing = list_files(expanded(location))
    patterns = {source.file_names for source in SOURCES} - {"", PLAIN_TEXT_NAMES}
    # Plain text beside other samples is never read, and may be a file that the model needs.
    files = listing.only("|".join(patterns)).files or listing.only(PLAIN_TEXT_NAMES).files
    return [listing.path, *files]


def _names_file(item: Any) -> bool:
    """Return whether an item of a collection is a path, or the name of an image or a clip."""
    if isinstance(item, str):
        return is_named(Path(item), f"{IMAGE_NAMES}|{AUDIO_NAMES}")
    return isinstance(item, os.PathLike)


def _files_in_collection(data: Any) -> list[Path]:
    if isinstance(data, list | tuple) and all(isinstance(item, os.PathLike) for item in data):
        return [file for item in data for file in _files_below(item)]
    return _mapped_files(data)


def _read_collection(data: Any, reading: Reading) -> Iterable[Item] | Samples:
    """Read arrays, or items of the kind that the first one has: texts, paths or batches."""
    items = items_in(data, reading.signature)
    if items is None:
        return split(name_values(data, reading), reading)
    head = list(islice(items, 1))
    items = chain(head, items)
    if not head:
        return ()
    if is_text_item(head[0], reading):
        return read_texts(items, reading)
    types = (spec.dtype for spec in reading.signature.essential)
    takes_strings = any(dtype is not None and dtype.kind in "OSU" for dtype in types)
    if takes_strings or not _names_file(head[0]):
        return read_batches(items, reading)
    paths = list(items)
    for number, path in enumerate(paths, 1):
        if not isinstance(path, str | os.PathLike):
            raise DataError(f"Sample {number} is no path, as the first is. Give only paths.")
    return _read_files(list_named(paths), reading)


def _read_path(location: str | os.PathLike[str], reading: Reading) -> Iterable[Item] | Samples:
    return _read_files(list_files(existing(location, "data path")), reading)


def _read_files(everything: Listing, reading: Reading) -> Iterable[Item] | Samples:
    """Read some files through the one row that their samples belong to."""
    source = _source_of_files(everything, reading)
    listing = everything.only(source.file_names)
    reading.notice(listing.notice(source.noun, source.companions))
    return source.read(listing, reading)


def _source_of_files(listing: Listing, reading: Reading) -> DataSource:
    """Return the first row that has files here, unless a later one holds more samples."""
    counts = {s: len(listing.only(s.file_names).files) for s in SOURCES if s.file_names}
    present = [source for source, count in counts.items() if count]
    if reading.signature.tokens is None:
        present = [source for source in present if source.file_names != PLAIN_TEXT_NAMES]
    if not present:
        problem = f"Cannot read samples from {listing.path}"
        if listing.path.is_dir():
            held = f"has only {first_names(listing.files)}" if listing.files else "has no files"
            problem = f"No samples in {listing.path}, which {held}"
        raise DataError(
            f"{problem}. Give .npy, .npz, .csv, .jsonl, .txt, input_N.pb, image or "
            "audio files (WAV, FLAC, Ogg, MP3, AIFF). Pickles are never loaded."
        )
    first = present[0]
    for rival in present[1:]:
        if _suits(rival, reading) and first.suits is not None and not _suits(first, reading):
            return rival
        if rival.suits is None or counts[rival] <= counts[first]:
            continue
        samples = _count_samples(first, listing, reading, most=counts[rival])
        if not samples or (samples < counts[rival] and _suits(rival, reading)):
            return rival
    return first


def _suits(source: DataSource, reading: Reading) -> bool:
    return source.suits is not None and source.suits(reading.signature)


def _count_samples(source: DataSource, listing: Listing, reading: Reading, most: int) -> int:
    """Count a row's samples in up to `most` batches. There are none if they do not fit."""
    trial = replace(reading, notices={})
    with suppress(DataError):
        items = source.read(listing.only(source.file_names), trial)
        assert not isinstance(items, Samples)
        batches = sum(1 for _ in islice(checked(items, trial), most))
        return batches * (reading.signature.batch_size or 1)
    return 0


def _text_or(
    read_values: Callable[[Path, Reading], Iterator[Item]],
) -> Callable[[Listing, Reading], Iterator[Item]]:
    """Return a reader for a format that holds either text, or what `read_values` reads."""

    def read(listing: Listing, reading: Reading) -> Iterator[Item]:
        kinds = groupby(listing.files, key=lambda file: is_text_for_model(file, reading))
        for holds_text, files in kinds:
            if holds_text:
                # The files share one reading of the tokenizer.
                yield from read_tokens(listing.path, reading, list(files))
            else:
                for file in files:
                    yield from read_values(file, reading)

    return read


def _read_recording(path: str | os.PathLike[str], reading: Reading) -> Samples:
    return recorded_samples(read_recording(path), reading.model, reading.options)


#: The first row that recognises a value reads it. In a folder, the first row that has files does.
SOURCES = [
    DataSource(
        "set of samples",
        lambda samples, _: samples,
        recognizes=lambda data: isinstance(data, Samples),
    ),
    DataSource(
        "random data",
        read_random,
        recognizes=lambda data: isinstance(data, RandomData) or _is_word(data, "random"),
        is_synthetic=True,
        may_be_padded=False,
    ),
    DataSource(
        "generated text",
        write_text,
        recognizes=lambda data: isinstance(data, VariedText) or _is_word(data, "generated"),
        may_be_padded=False,
    ),
    DataSource("recording", _read_recording, recognizes=is_recording, files=_files_below),
    DataSource("text", read_tokens, recognizes=is_text, files=text_files),
    DataSource(
        "folder of images",
        read_image_folder,
        recognizes=lambda data: isinstance(data, ImageFolder),
        files=lambda folder: _files_below(folder.path),
    ),
    DataSource(
        "folder of audio clips",
        read_audio_folder,
        recognizes=lambda data: isinstance(data, AudioFolder),
        files=lambda folder: _files_below(folder.path),
    ),
    DataSource(
        "file or folder",
        _read_path,
        recognizes=lambda data: isinstance(data, str | os.PathLike),
        files=_files_below,
    ),
    DataSource("array file", read_arrays, file_names=r".*\.(npy|npz)"),
    DataSource(
        "input_N.pb file",
        read_tensors,
        file_names=r"input_\d+\.pb",
        companions=r"output_\d+\.pb|.*\.onnx",
    ),
    DataSource("image", read_images, file_names=IMAGE_NAMES, suits=takes_images),
    DataSource(
        "audio clip",
        read_clips,
        file_names=AUDIO_NAMES,
        companions=TRANSCRIPT_NAMES,
        suits=takes_audio,
    ),
    DataSource("table", _text_or(read_numbers), file_names=TABLE_NAMES),
    DataSource("JSON Lines file", _text_or(read_records), file_names=RECORD_NAMES),
    DataSource(
        "text file",
        lambda listing, reading: read_tokens(listing.path, reading, listing.files),
        file_names=PLAIN_TEXT_NAMES,
    ),
    DataSource(
        "reader",
        lambda reader, reading: read_batches(drain(reader), reading),
        recognizes=lambda data: hasattr(data, "get_next"),
    ),
    DataSource(
        "collection", _read_collection, recognizes=is_collection, files=_files_in_collection
    ),
]
