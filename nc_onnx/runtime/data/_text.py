"""A text file and a tokenizer as a data source."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from nc_onnx.errors import DataError, check_positive, import_extra
from nc_onnx.files import existing, read_text
from nc_onnx.runtime.data._inputs import Role, check_size
from nc_onnx.runtime.data._items import Context, Item

_DEFAULT_LENGTH = 256


@dataclass(frozen=True)
class TextFile:
    """A UTF-8 file with one sample per line, and the `tokenizer.json` (or its folder) to use.

    Lines are cut to `max_length` tokens: by default the model's fixed length, or else 256.
    `batch_size` is by default the model's fixed one, or else 1.
    """

    path: str | os.PathLike[str]
    tokenizer: str | os.PathLike[str]
    max_length: int | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        for name in ("max_length", "batch_size"):
            if getattr(self, name) is not None:
                check_positive(name, getattr(self, name))


def read_tokens(source: TextFile, context: Context) -> Iterator[Item]:
    signature, spec = context.signature, context.signature.tokens
    if spec is None or len(spec.shape or "BT") > 2:
        raise DataError(
            f"Text suits a model that takes token ids, but this one expects {signature}."
        )
    is_flat = len(spec.shape or "BT") == 1
    fixed_length, fixed_batch = spec.fixed(-1), 1 if is_flat else spec.fixed(0)
    max_length = source.max_length or fixed_length or _DEFAULT_LENGTH
    batch_size = source.batch_size or fixed_batch or 1
    if max_length > (fixed_length or max_length) or batch_size != (fixed_batch or batch_size):
        raise DataError(
            f"The model expects {spec}, but max_length is {max_length} and batch_size is "
            f"{batch_size}. Leave them out."
        )
    check_size(spec.name, (batch_size, fixed_length or 1))
    lines = filter(None, map(str.strip, read_text(source.path).split("\n")))
    tokenizer, pad_id = _load_tokenizer(existing(source.tokenizer, "tokenizer"), max_length)
    masks = [mask for mask in signature.with_role(Role.MASK) if len(mask.shape or ()) <= 2]
    encoded = filter(None, (_encode(tokenizer, line, source) for line in lines))
    while batch := list(islice(encoded, batch_size)):
        lengths = np.array([len(ids) for ids in batch])
        is_token = np.arange(fixed_length or lengths.max()) < lengths[:, None]
        ids = np.full(is_token.shape, pad_id, np.int64)
        ids[is_token] = np.concatenate(batch)
        values = {spec.name: ids, **{mask.name: is_token for mask in masks[:1]}}
        if is_flat:
            values = {name: value[0] for name, value in values.items()}
        yield Item(values, origin=os.fspath(source.path))


def _encode(tokenizer: Any, line: str, source: TextFile) -> list[int]:
    try:
        return list(tokenizer.encode(line).ids)
    except Exception as error:  # tokenizers raises plain Exception.
        raise DataError(f"{source.tokenizer} cannot encode {line[:60]!r}: {error}") from error


def _load_tokenizer(file: Path, max_length: int) -> tuple[Any, int]:
    tokenizers = import_extra("tokenizers", "text", "Reading text")
    if file.is_dir():
        file = existing(file / "tokenizer.json", "tokenizer")
    try:
        # The file format is the same before and after tokenizers 1.0; the setters are not.
        settings = json.loads(read_text(file))
        pad_id = (settings.get("padding") or {}).get("pad_id")
        settings["padding"] = None
        settings["truncation"] = {
            "max_length": int(max_length),
            "strategy": "LongestFirst",
            "direction": "Right",
            "stride": 0,
        }
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(settings))
        if hasattr(tokenizer, "compile"):
            tokenizer = tokenizer.compile()
    except Exception as error:  # tokenizers raises plain Exception.
        raise DataError(
            f"Cannot read the tokenizer {file}: {error}. Give the model's tokenizer.json."
        ) from error
    candidates = [pad_id, *map(tokenizer.token_to_id, ("[PAD]", "<pad>", "<|pad|>"))]
    return tokenizer, next((token for token in candidates if token is not None), 0)
