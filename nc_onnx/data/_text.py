"""A text file and a tokenizer as a data source."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from nc_onnx.data._passages import passages
from nc_onnx.data._reading import Item, Reading
from nc_onnx.errors import DataError, check_positive, import_extra
from nc_onnx.files import existing, expanded, read_text
from nc_onnx.graph.source import Source
from nc_onnx.interface.model_files import ModelFiles
from nc_onnx.interface.signature import InputRole, check_size

_DEFAULT_LENGTH = 256


@dataclass(frozen=True)
class TextFile:
    """A UTF-8 file with a sample in each line or row, and the `tokenizer.json` (or its folder).

    By default the tokenizer is the one in the model's folder, or in the folder above.
    Longer samples are split into windows of `max_length` tokens: by default the model's fixed
    length, or else 256. `batch_size` is by default the model's fixed one, or else 1. `field` is
    the JSON field or the CSV column (a name, or a number from 1) that holds the text.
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
        return Path(data).suffix.lower() in (".txt", ".md")
    return isinstance(data, TextFile)


def text_files(data: TextFile | str | os.PathLike[str]) -> list[Path]:
    """Return the path of the text in `data`, and those of the tokenizer that it names."""
    text = _as_text_file(data)
    if text.tokenizer is None:
        return [expanded(text.path)]
    tokenizer = expanded(text.tokenizer)
    return [expanded(text.path), tokenizer, tokenizer / "tokenizer.json"]


def with_tokenizer(data: Any, model: Source) -> Any:
    """Return text as a TextFile that names its tokenizer, and any other data as it is.

    Args:
        data: Anything that `load_samples` takes.
        model: Where the model came from. Its tokenizer is used unless the text names another.
    """
    return _with_tokenizer(data, ModelFiles(model.path)) if is_text(data) else data


def _as_text_file(data: TextFile | str | os.PathLike[str]) -> TextFile:
    return data if isinstance(data, TextFile) else TextFile(data)


def _with_tokenizer(data: TextFile | str | os.PathLike[str], files: ModelFiles) -> TextFile:
    text = _as_text_file(data)
    if text.tokenizer is not None:
        return text
    return replace(text, tokenizer=files.find("tokenizer.json"))


def read_tokens(data: TextFile | str | os.PathLike[str], reading: Reading) -> Iterator[Item]:
    source = _with_tokenizer(data, reading.model_files)
    signature = reading.signature
    spec = reading.signature.tokens
    if spec is None or len(spec.shape or "BT") > 2:
        raise DataError(
            f"Text suits a model that takes token ids, but this one expects {signature}."
        )
    if source.tokenizer is None:
        raise DataError(
            f"{source.path} is text, and there is no tokenizer.json beside the model. Name one, "
            "with TextFile(path, tokenizer) or --tokenizer."
        )
    is_flat = len(spec.shape or "BT") == 1
    fixed_length = spec.fixed(-1)
    fixed_batch = 1 if is_flat else spec.fixed(0)
    max_length = source.max_length or fixed_length or _DEFAULT_LENGTH
    batch_size = source.batch_size or fixed_batch or 1
    if max_length > (fixed_length or max_length) or batch_size != (fixed_batch or batch_size):
        raise DataError(
            f"The model expects {spec}, but max_length is {max_length} and batch_size is "
            f"{batch_size}. Leave them out."
        )
    check_size(spec.name, (batch_size, fixed_length or 1))
    lines = passages(existing(source.path, "text file"), source.field, reading)
    tokenizer, pad_id = _load_tokenizer(existing(source.tokenizer, "tokenizer"))
    masks = [mask for mask in signature.with_role(InputRole.MASK) if len(mask.shape or ()) <= 2]
    encoded = (ids for line in lines for ids in _windows(tokenizer, line, max_length, reading))
    while batch := list(islice(encoded, batch_size)):
        lengths = np.array([len(ids) for ids in batch])
        is_token = np.arange(fixed_length or lengths.max()) < lengths[:, None]
        ids = np.full(is_token.shape, pad_id, np.int64)
        ids[is_token] = np.concatenate(batch)
        values = {spec.name: ids, **{mask.name: is_token for mask in masks[:1]}}
        if is_flat:
            values = {name: value[0] for name, value in values.items()}
        yield Item(values, origin=os.fspath(source.path))


def _windows(tokenizer: Any, text: str, length: int, reading: Reading) -> list[list[int]]:
    """The text's ids in equal parts of at most `length`, each within the special tokens."""
    try:
        ids = list(tokenizer.encode(text).ids)
        if len(ids) <= length:
            return [ids] if ids else []
        bare = list(tokenizer.encode(text, add_special_tokens=False).ids)
    except Exception as error:  # tokenizers raises plain Exception.
        raise DataError(f"The tokenizer cannot encode {text[:60]!r}: {error}") from error
    added = len(ids) - len(bare)
    if added >= length:
        raise DataError(f"The tokenizer adds {added} tokens, so max_length must be more than that.")
    start = next((i for i in range(added + 1) if ids[i : i + len(bare)] == bare), 0)
    before = ids[:start]
    after = ids[start + len(bare) :]
    reading.notice(f"Text of over {length} tokens was split into windows; max_length sets that.")
    parts = np.array_split(bare, -(-len(bare) // (length - added)))
    return [[*before, *part.tolist(), *after] for part in parts]


def _load_tokenizer(file: Path) -> tuple[Any, int]:
    tokenizers = import_extra("tokenizers", "text", "Reading text")
    if file.is_dir():
        file = existing(file / "tokenizer.json", "tokenizer")
    try:
        # The file format is the same before and after tokenizers 1.0; the setters are not.
        settings = json.loads(read_text(file))
        pad_id = (settings.get("padding") or {}).get("pad_id")
        settings["padding"] = settings["truncation"] = None
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(settings))
        if hasattr(tokenizer, "compile"):
            tokenizer = tokenizer.compile()
    except Exception as error:  # tokenizers raises plain Exception.
        raise DataError(
            f"Cannot read the tokenizer {file}: {error}. Give the model's tokenizer.json."
        ) from error
    candidates = [pad_id, *map(tokenizer.token_to_id, ("[PAD]", "<pad>", "<|pad|>"))]
    return tokenizer, next((token for token in candidates if token is not None), 0)
