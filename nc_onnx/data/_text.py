"""A text file and a tokenizer as a data source."""

from __future__ import annotations

import bisect
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from nc_onnx.data._derive import complete
from nc_onnx.data._passages import holds_text, passages
from nc_onnx.data._reading import Item, Reading
from nc_onnx.errors import DataError, ModelError, check_positive, import_extra
from nc_onnx.files import existing, expanded, read_text
from nc_onnx.graph.source import Source
from nc_onnx.interface.model_files import ModelFiles
from nc_onnx.interface.signature import Input, InputRole, Signature, check_size
from nc_onnx.interface.tokens import declared_length, pad_token

_DEFAULT_LENGTH = 256
_USUAL_POSITIONS = 512
_TOKENIZER = "tokenizer.json"


@dataclass(frozen=True)
class TextFile:
    """A UTF-8 file with a sample of text in each line, row or record.

    Args:
        path: A plain text, JSON Lines, JSON, CSV or TSV file.
        tokenizer: A `tokenizer.json`, or its folder. By default it is the one in the model's
            folder, or else in the folder above.
        max_length: Longer samples are split into windows of at most this many tokens, or of
            fewer if the model has fewer positions. By default it is the model's fixed length, or
            else 256, or the lower limit that its files declare.
        batch_size: The windows in a batch. By default it is the model's fixed number, or else 1.
        field: The JSON field or the CSV column that holds the text. A column may also be given by
            its number, from 1.
    """

    path: str | os.PathLike[str]
    tokenizer: str | os.PathLike[str] | None = None
    max_length: int | None = None
    batch_size: int | None = None
    field: str | int | None = None

    def __post_init__(self) -> None:
        for name in ("max_length", "batch_size"):
            if getattr(self, name) is not None:
                check_positive(name, getattr(self, name))
        if not isinstance(self.field, str | None):
            check_positive("field, unless it is a name,", self.field)


def is_text(data: Any) -> bool:
    """Return whether `data` is a TextFile, or the path of a file that can only hold text."""
    if isinstance(data, str | os.PathLike):
        return Path(data).suffix.lower() in (".txt", ".md", ".json")
    return isinstance(data, TextFile)


def is_text_for_model(file: Path, reading: Reading) -> bool:
    """Return whether a table or a JSON Lines file holds text that the model's tokenizer can read.

    Such a file may just as well hold numbers, token ids included.
    """
    spec = _token_input(reading.signature)
    has_tokenizer = reading.model_files.find(_TOKENIZER) is not None
    return spec is not None and has_tokenizer and holds_text(file, spec.name)


def text_files(data: TextFile | str | os.PathLike[str]) -> list[Path]:
    """Return the path of the text in `data`, and those of the tokenizer that it names."""
    text = _as_text_file(data)
    if text.tokenizer is None:
        return [expanded(text.path)]
    tokenizer = expanded(text.tokenizer)
    return [expanded(text.path), tokenizer, tokenizer / _TOKENIZER]


def with_tokenizer(data: Any, model: Source) -> Any:
    """Return text as a TextFile that names its tokenizer, and any other data as it is.

    Args:
        data: Anything that `load_samples` takes.
        model: Where the model came from. Its tokenizer is used unless the text names another.
    """
    return _with_tokenizer(data, ModelFiles(model.path)) if is_text(data) else data


def read_tokens(data: TextFile | str | os.PathLike[str], reading: Reading) -> Iterator[Item]:
    """Yield the text in `data` as batches of token ids, padded on the right and masked."""
    text = _with_tokenizer(data, reading.model_files)
    signature = reading.signature
    spec = _token_input(signature)
    if spec is None:
        raise DataError(
            f"Text suits a model that takes token ids, but this one expects {signature}."
        )
    if text.tokenizer is None:
        raise DataError(
            f"{text.path} is text, and there is no tokenizer.json beside the model. Name one, "
            "with TextFile(path, tokenizer) or --tokenizer."
        )
    batch_size = _batch_size(text, spec)
    lines = passages(existing(text.path, "text file"), text.field, reading)
    tokenizer = _Tokenizer(existing(text.tokenizer, "tokenizer"), reading.model_files)
    first = next(lines, None)
    if first is None:
        return
    length = _window_length(text, spec, tokenizer, tokenizer.encode(first), reading)
    windows = (
        w for line in chain([first], lines) for w in tokenizer.windows(line, length, reading)
    )
    while batch := list(islice(windows, batch_size)):
        yield Item(_padded(batch, spec, tokenizer.pad_id, signature), origin=os.fspath(text.path))


def _as_text_file(data: TextFile | str | os.PathLike[str]) -> TextFile:
    return data if isinstance(data, TextFile) else TextFile(data)


def _with_tokenizer(data: TextFile | str | os.PathLike[str], files: ModelFiles) -> TextFile:
    text = _as_text_file(data)
    return text if text.tokenizer is not None else replace(text, tokenizer=files.find(_TOKENIZER))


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


def _window_length(
    text: TextFile, spec: Input, tokenizer: _Tokenizer, example: list[int], reading: Reading
) -> int:
    """Return the most tokens in a window. `example` holds some ids to try the model on."""
    if fixed_length := spec.fixed(-1):
        return text.max_length or fixed_length
    declared = tokenizer.declared_length
    wanted = text.max_length or min(_DEFAULT_LENGTH, declared or _DEFAULT_LENGTH)
    # Near the declared limit only a run can tell, as some models reserve a few of their positions.
    if declared is not None and 2 * wanted <= declared:
        return wanted
    # The user's limit may be far above any real text, and too long to try.
    tried = min(wanted, 2 * (declared or _USUAL_POSITIONS))
    longest = _longest_that_runs(tried, example or [0], spec, reading)
    return wanted if longest == tried else longest


def _longest_that_runs(length: int, example: list[int], spec: Input, reading: Reading) -> int:
    """Return `length`, or less if the model's table of positions ends sooner.

    Exporters look positions up in too many ways to read the limit from the graph. A model that
    runs at no length has another fault, which is left for its first real run to report.
    """

    def feed_of(count: int) -> dict[str, Any]:
        rows = 1 if _is_flat(spec) else spec.fixed(0) or 1
        values = _padded([np.resize(example, count).tolist()] * rows, spec, 0, reading.signature)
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


def _padded(
    batch: list[list[int]], spec: Input, pad_id: int, signature: Signature
) -> dict[str, np.ndarray]:
    """Return the ids of some windows as one array, with its mask if the model takes one."""
    lengths = np.array([len(ids) for ids in batch])
    is_token = np.arange(spec.fixed(-1) or lengths.max()) < lengths[:, None]
    ids = np.full(is_token.shape, pad_id, np.int64)
    ids[is_token] = np.concatenate(batch)
    values: dict[str, np.ndarray] = {spec.name: ids}
    masks = [mask for mask in signature.with_role(InputRole.MASK) if len(mask.shape or ()) <= 2]
    if masks:
        values[masks[0].name] = is_token
    return {name: value[0] for name, value in values.items()} if _is_flat(spec) else values


class _Tokenizer:
    """A `tokenizer.json` that neither pads nor truncates.

    Args:
        path: The file, or its folder.
        model_files: The files that lie with the model, which may be elsewhere.
    """

    def __init__(self, path: Path, model_files: ModelFiles) -> None:
        tokenizers = import_extra("tokenizers", "text", "Reading text")
        file = existing(path / _TOKENIZER, "tokenizer") if path.is_dir() else path
        try:
            # The file's format is the same before and after tokenizers 1.0. The setters are not.
            settings = json.loads(read_text(file))
            plain = json.dumps({**settings, "padding": None, "truncation": None})
            self._tokenizer = tokenizers.Tokenizer.from_str(plain)
            if hasattr(self._tokenizer, "compile"):
                self._tokenizer = self._tokenizer.compile()
        except Exception as error:  # tokenizers raises plain Exception.
            raise DataError(
                f"Cannot read the tokenizer {file}: {error}. Give the model's tokenizer.json."
            ) from error
        files = model_files.with_tokenizer(file, settings)
        pad = pad_token(files)
        self.pad_id = 0 if pad is None else pad.id
        self.declared_length = declared_length(files)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
        except Exception as error:  # tokenizers raises plain Exception.
            raise DataError(f"The tokenizer cannot encode {text[:60]!r}: {error}") from error

    def windows(self, text: str, length: int, reading: Reading) -> list[list[int]]:
        """Return a text's ids in equal parts of at most `length`, each with the special tokens."""
        ids = self.encode(text)
        if len(ids) <= length:
            return [ids] if ids else []
        bare = self.encode(text, add_special_tokens=False)
        added = len(ids) - len(bare)
        if added >= length:
            raise DataError(
                f"The tokenizer adds {added} tokens, so max_length must be more than that."
            )
        start = next((i for i in range(added + 1) if ids[i : i + len(bare)] == bare), 0)
        before = ids[:start]
        after = ids[start + len(bare) :]
        reading.notice(f"Text of over {length} tokens was split into windows.")
        parts = np.array_split(bare, -(-len(bare) // (length - added)))
        return [[*before, *part.tolist(), *after] for part in parts]
