"""Text, in files or in Python objects, and a tokenizer as a data source."""

from __future__ import annotations

import bisect
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from nc_onnx.data._derive import complete
from nc_onnx.data._folders import list_files
from nc_onnx.data._passages import (
    Passage,
    holds_text,
    is_text_record,
    passages,
    record_passages,
)
from nc_onnx.data._reading import Item, Reading
from nc_onnx.data._tables import RECORD_NAMES, TABLE_NAMES
from nc_onnx.data._tokenizer import TOKENIZER_FILE, Tokenizer, Window
from nc_onnx.errors import ConfigError, DataError, ModelError, check_positive
from nc_onnx.files import existing, expanded
from nc_onnx.graph.source import Source
from nc_onnx.interface.model_files import ModelFiles
from nc_onnx.interface.signature import Input, InputRole, Signature, check_size

#: A pattern for the names of a folder's plain text files. The others describe a model or the data.
PLAIN_TEXT_NAMES = r"(?!(vocab|merges|readme|licen[cs]e)\.).*\.txt"

_KINDS = (TABLE_NAMES, RECORD_NAMES, PLAIN_TEXT_NAMES)
_DEFAULT_LENGTH = 256
_USUAL_POSITIONS = 512


@dataclass(frozen=True)
class TextFile:
    """A UTF-8 file with a text, a pair of texts or a chat in each line, row or record.

    Args:
        path: A plain text, JSON Lines, JSON, CSV or TSV file, or a folder of such files.
        tokenizer: A `tokenizer.json`, or its folder. By default it is the one in the model's
            folder, or else in the folder above.
        max_length: Longer samples are split into windows of at most this many tokens, or of
            fewer if the model has fewer positions. By default it is the model's fixed length, or
            else 256, or the lower limit that its files declare.
        batch_size: The windows in a batch. By default it is the model's fixed number, or else 1.
        field: The JSON field or the CSV column that holds the text. A column may also be given by
            its number, from 1.
        pair_field: With `field`, the one that holds the second text of a pair. The model then gets
            the two together, as a cross-encoder does.
    """

    path: str | os.PathLike[str]
    tokenizer: str | os.PathLike[str] | None = None
    max_length: int | None = None
    batch_size: int | None = None
    field: str | int | None = None
    pair_field: str | int | None = None

    def __post_init__(self) -> None:
        for name in ("max_length", "batch_size"):
            if getattr(self, name) is not None:
                check_positive(name, getattr(self, name))
        for name in ("field", "pair_field"):
            if not isinstance(getattr(self, name), str | None):
                check_positive(f"{name}, unless it is a name,", getattr(self, name))
        if self.pair_field is not None and self.field is None:
            raise ConfigError("pair_field names the second text. Name the first as field too.")


def is_text(data: Any) -> bool:
    """Return whether `data` is a TextFile, or the path of a file that can only hold text."""
    if isinstance(data, str | os.PathLike):
        return Path(data).suffix.lower() in (".txt", ".md", ".json")
    return isinstance(data, TextFile)


def is_text_for_model(file: Path, reading: Reading) -> bool:
    """Return whether a table or a JSON Lines file holds text, and the model is one for text.

    Such a file may just as well hold numbers, token ids included.
    """
    spec = _text_input(reading)
    return spec is not None and holds_text(file, spec.name)


def is_text_item(item: Any, reading: Reading) -> bool:
    """Return whether an item of the user's collection is text, and the model is one for text."""
    spec = _text_input(reading)
    return spec is not None and is_text_record(item, spec.name)


def _text_input(reading: Reading) -> Input | None:
    """Return the input for token ids, if the model has a tokenizer or plainly lacks just that."""
    spec = _token_input(reading.signature)
    if spec is None or reading.model_files.find(TOKENIZER_FILE) is not None:
        return spec
    return spec if spec.table_rows and len(reading.signature.essential) == 1 else None


def text_files(data: TextFile | str | os.PathLike[str]) -> list[Path]:
    """Return the paths of the text in `data`, and those of the tokenizer that it names."""
    text = _as_text_file(data)
    path = expanded(text.path)
    below = list_files(path).only("|".join(_KINDS)).files if path.is_dir() else ()
    if text.tokenizer is None:
        return [path, *below]
    tokenizer = expanded(text.tokenizer)
    return [path, *below, tokenizer, tokenizer / TOKENIZER_FILE]


def with_tokenizer(data: Any, model: Source) -> Any:
    """Return text as a TextFile that names its tokenizer, and any other data as it is.

    Args:
        data: Anything that `load_samples` takes.
        model: Where the model came from. Its tokenizer is used unless the text names another.
    """
    return _with_tokenizer(data, ModelFiles(model.path)) if is_text(data) else data


def read_tokens(
    data: TextFile | str | os.PathLike[str], reading: Reading, files: Sequence[Path] = ()
) -> Iterator[Item]:
    """Yield text as batches of token ids, padded on the right and masked.

    Args:
        data: A file or a folder of text, with or without options.
        reading: The reading that it belongs to.
        files: The files to read, if they have been listed already.
    """
    text = _with_tokenizer(data, reading.model_files)
    spec = _checked_input(text, reading.signature)
    fields = [field for field in (text.field, text.pair_field) if field is not None]
    files = files or _listed(existing(text.path, "text file"), reading)
    found = chain.from_iterable(passages(file, fields, reading) for file in files)
    yield from _batches(found, text, spec, reading)


def read_texts(items: Iterable[Any], reading: Reading) -> Iterator[Item]:
    """Yield token ids for `items`, which are read like the records of a JSON Lines file."""
    text = _with_tokenizer("The data", reading.model_files)
    spec = _checked_input(text, reading.signature)
    records = ((f"Sample {number}", item) for number, item in enumerate(items, 1))
    return _batches(record_passages(records, "the samples", (), reading), text, spec, reading)


def _checked_input(text: TextFile, signature: Signature) -> Input:
    """Return the input for token ids, and refuse a model that lacks one or lacks a tokenizer."""
    spec = _token_input(signature)
    if spec is None:
        raise DataError(
            f"Text suits a model that takes token ids, but this one expects {signature}. Give the "
            "samples as dicts of arrays, or record the program that runs the model (nc-onnx "
            "record)."
        )
    if text.tokenizer is None:
        raise DataError(
            f"{text.path} is text, and there is no tokenizer.json beside the model. Name one, "
            "with TextFile(path, tokenizer) or --tokenizer. transformers makes it from a "
            "vocabulary: AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
        )
    return spec


def _batches(
    found: Iterable[Passage], text: TextFile, spec: Input, reading: Reading
) -> Iterator[Item]:
    assert text.tokenizer is not None
    batch_size = _batch_size(text, spec)
    tokenizer = Tokenizer(existing(text.tokenizer, "tokenizer"), reading.model_files)
    reading.has_given_inputs = False
    windows = _windows(found, tokenizer, text, spec, reading)
    padder = _Padder(spec, reading.signature, tokenizer.pad_id)
    origin = os.fspath(text.path)
    while batch := list(islice(windows, batch_size)):
        yield Item(padder.padded(batch), origin=origin)


def _windows(
    found: Iterable[Passage], tokenizer: Tokenizer, text: TextFile, spec: Input, reading: Reading
) -> Iterator[Window]:
    """Yield the tokens of each passage, in windows that the model has positions for."""
    declared = tokenizer.declared_length
    fixed = spec.fixed(-1)
    length = text.max_length or fixed or min(_DEFAULT_LENGTH, declared or _DEFAULT_LENGTH)
    # Near the declared limit only a run can tell, as some models reserve a few of their positions.
    # A run costs more than reading thousands of lines, so it waits for a text that is so long.
    known_to_run = fixed or (declared or 0) // 2
    for passage in found:
        whole = tokenizer.whole(passage)
        if min(len(whole.ids), length) > known_to_run:
            # The user's limit may be far above any real text, and too long to try.
            tried = min(length, 2 * (declared or _USUAL_POSITIONS))
            longest = _longest_that_runs(tried, whole.ids, spec, reading)
            length = length if longest == tried else longest
            known_to_run = length
        if whole.ids:
            yield from tokenizer.windows(passage, whole, length, reading)


def _listed(path: Path, reading: Reading) -> Sequence[Path]:
    """Return the file `path`, or the files of that folder that are of the first kind it has."""
    if not path.is_dir():
        return [path]
    everything = list_files(path)
    listings = map(everything.only, _KINDS)
    listing = next((listing for listing in listings if listing.files), None)
    if listing is None:
        return []
    reading.notice(listing.notice("text file"))
    return listing.files


def _as_text_file(data: TextFile | str | os.PathLike[str]) -> TextFile:
    return data if isinstance(data, TextFile) else TextFile(data)


def _with_tokenizer(data: TextFile | str | os.PathLike[str], files: ModelFiles) -> TextFile:
    text = _as_text_file(data)
    return (
        text if text.tokenizer is not None else replace(text, tokenizer=files.find(TOKENIZER_FILE))
    )


def _token_input(signature: Signature) -> Input | None:
    """Return the input that takes text as [batch, tokens] or as [tokens], if there is one."""
    spec = signature.tokens
    return spec if spec is not None and len(spec.shape or ()) <= 2 else None


def _is_flat(spec: Input) -> bool:
    return len(spec.shape or ()) == 1


def _batch_size(text: TextFile, spec: Input) -> int:
    """Return the windows in a batch, and refuse options that contradict the model's shape."""
    fixed_length = spec.fixed(-1)
    fixed_batch = 1 if _is_flat(spec) else spec.fixed(0)
    if fixed_length and (text.max_length or 0) > fixed_length:
        raise DataError(
            f"The model expects {spec}, but max_length is {text.max_length}. Leave it out."
        )
    if fixed_batch and text.batch_size not in (None, fixed_batch):
        raise DataError(
            f"The model expects {spec}, but batch_size is {text.batch_size}. Leave it out."
        )
    batch_size = text.batch_size or fixed_batch or 1
    check_size(spec.name, (batch_size, fixed_length or 1))
    return batch_size


def _longest_that_runs(length: int, example: list[int], spec: Input, reading: Reading) -> int:
    """Return `length`, or less if the model's table of positions ends sooner.

    Exporters look positions up in too many ways to read the limit from the graph. A model that
    runs at no length has another fault, which is left for its first real run to report.
    """

    def feed_of(count: int) -> dict[str, Any]:
        rows = 1 if _is_flat(spec) else spec.fixed(0) or 1
        window = Window(np.resize(example, count).tolist(), [0] * count)
        values = _Padder(spec, reading.signature, 0).padded([window] * rows)
        inputs = reading.signature.inputs
        typed = {name: value.astype(inputs[name].dtype) for name, value in values.items()}
        return complete(typed, reading.signature)

    def fails(count: int) -> bool:
        try:
            session.run(feed_of(count))
        except ModelError:
            return True
        return False

    try:
        feed_of(length)
        session = reading.open_session()
    except (DataError, ModelError):
        return length
    if not fails(length):
        return length
    return bisect.bisect_left(range(1, length), True, key=fails) or length


class _Padder:
    """Joins windows into the ids, the mask and the token types that a model takes."""

    def __init__(self, spec: Input, signature: Signature, pad_id: int) -> None:
        self._spec = spec
        self._pad_id = pad_id
        self._names: list[str | None] = [spec.name]
        for role in (InputRole.MASK, InputRole.TOKEN_TYPES):
            takers = (each for each in signature.with_role(role) if len(each.shape or ()) <= 2)
            self._names.append(next((each.name for each in takers), None))

    def padded(self, batch: list[Window]) -> dict[str, np.ndarray]:
        """Return the values for one batch, by input name."""
        length = self._spec.fixed(-1) or max(len(window.ids) for window in batch)
        arrays = np.zeros((3, len(batch), length), np.int64)
        ids, is_token, types = arrays
        for row, window in enumerate(batch):
            count = len(window.ids)
            ids[row] = window.ids + [self._pad_id] * (length - count)
            is_token[row, :count] = 1
            types[row, :count] = window.types
        values = arrays[:, 0] if _is_flat(self._spec) else arrays
        return {name: value for name, value in zip(self._names, values, strict=True) if name}
