"""Turns a text, a pair of texts or a chat into windows of token ids."""

from __future__ import annotations

import json
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nc_onnx.data._chats import Chat
from nc_onnx.data._passages import Pair, Passage
from nc_onnx.data._reading import Reading
from nc_onnx.errors import DataError, import_extra
from nc_onnx.files import existing, read_text
from nc_onnx.interface.model_files import ModelFiles
from nc_onnx.interface.tokens import declared_length, pad_token

if TYPE_CHECKING:
    from nc_onnx.data._chat_template import ChatTemplate

TOKENIZER_FILE = "tokenizer.json"


class Window(NamedTuple):
    """The tokens of one sample."""

    ids: list[int]
    #: For each token, which text of a pair it belongs to.
    types: list[int]


class Tokenizer:
    """A `tokenizer.json`, without the padding and the truncation that it may have been saved with.

    Args:
        path: The file, or its folder.
        model_files: The files that lie with the model, which may be elsewhere.
    """

    def __init__(self, path: Path, model_files: ModelFiles) -> None:
        self._library = import_extra("tokenizers", "text", "Reading text")
        self._file = existing(path / TOKENIZER_FILE, "tokenizer") if path.is_dir() else path
        # Release 1.0 compiles a tokenizer before its use, and takes a pair as one argument.
        self._is_compiled = hasattr(self._library.Tokenizer, "compile")
        try:
            self._source = read_text(self._file)
            self._settings = json.loads(self._source)
            self._plain = self._built(truncation=None)
        except Exception as error:  # tokenizers raises plain Exception.
            raise DataError(
                f"Cannot read the tokenizer {self._file}: {error}. Give the model's tokenizer.json."
            ) from error
        self._truncating: dict[int, Any] = {}
        files = model_files.with_tokenizer(self._file, self._settings)
        pad = pad_token(files)
        self.pad_id = 0 if pad is None else pad.id
        self.declared_length = declared_length(files)

    def whole(self, passage: Passage) -> Window:
        """Return all the tokens of `passage`, with the special ones."""
        if isinstance(passage, Chat):
            # The template writes the special tokens itself.
            return self._encode(self._template.write(passage), add_special_tokens=False)
        return self._encode(passage)

    def windows(
        self, passage: Passage, whole: Window, length: int, reading: Reading
    ) -> list[Window]:
        """Return the tokens of a passage in windows, each of which has the special tokens.

        Args:
            passage: A text or a chat, which is split into equal parts if it is too long, or a pair.
                That is cut short instead, since its two texts have to stay together.
            whole: All of its tokens.
            length: The most tokens in a window.
            reading: The reading that the passage belongs to.
        """
        if len(whole.ids) <= length:
            return [whole]
        start, stop = self._inner_span(passage, whole.ids)
        added = len(whole.ids) - (stop - start)
        if added + isinstance(passage, Pair) >= length:
            raise DataError(
                f"The tokenizer adds {added} tokens, so max_length must leave room beyond those."
            )
        if isinstance(passage, Pair):
            reading.notice(f"Pairs of over {length} tokens were cut short, the longer text first.")
            return [self._encode(passage, cut_to=length)]
        reading.notice(f"Text of over {length} tokens was split into windows.")
        tokens = np.array(whole)
        parts = np.array_split(tokens[:, start:stop], -(-(stop - start) // (length - added)), 1)
        framed = (np.hstack([tokens[:, :start], part, tokens[:, stop:]]) for part in parts)
        return [Window(*window.tolist()) for window in framed]

    def _inner_span(self, passage: Passage, ids: list[int]) -> tuple[int, int]:
        """Return the start and the end of the ids between the special tokens of each window."""
        if isinstance(passage, Chat):
            # A model that was trained with a start token goes astray in a window without it.
            opening = self._template.special_tokens.get("bos_token", "")
            start_ids = self._encode(opening, add_special_tokens=False).ids
            return int(start_ids == ids[:1]), len(ids)
        bare = self._encode(passage, add_special_tokens=False).ids
        starts = range(len(ids) - len(bare) + 1)
        start = next((i for i in starts if ids[i : i + len(bare)] == bare), 0)
        return start, start + len(bare)

    @cached_property
    def _template(self) -> ChatTemplate:
        # Only chats pay for the import of Jinja.
        from nc_onnx.data._chat_template import ChatTemplate

        return ChatTemplate(self._file.parent)

    def _encode(
        self, text: str | Pair, *, add_special_tokens: bool = True, cut_to: int | None = None
    ) -> Window:
        tokenizer = self._plain if cut_to is None else self._cutting(cut_to)
        arguments: tuple[Any, ...] = (text,)
        if isinstance(text, Pair):
            arguments = (tuple(text),) if self._is_compiled else text
        try:
            encoding = tokenizer.encode(*arguments, add_special_tokens=add_special_tokens)
        except Exception as error:  # tokenizers raises plain Exception.
            raise DataError(f"The tokenizer cannot encode {text!r:.60}: {error}") from error
        return Window(list(encoding.ids), list(encoding.type_ids))

    def _cutting(self, length: int) -> Any:
        """Return a tokenizer that cuts a pair to `length`, as transformers' `truncation=True`."""
        if length not in self._truncating:
            rule = {"strategy": "LongestFirst", "direction": "Right", "stride": 0}
            self._truncating[length] = self._built(truncation={**rule, "max_length": length})
        return self._truncating[length]

    def _built(self, truncation: dict[str, Any] | None) -> Any:
        # The file's format is the same before and after tokenizers 1.0. The setters are not.
        wanted = {"padding": None, "truncation": truncation}
        source = self._source
        if any(self._settings.get(key) != value for key, value in wanted.items()):
            source = json.dumps({**self._settings, **wanted})
        tokenizer = self._library.Tokenizer.from_str(source)
        return tokenizer.compile() if self._is_compiled else tokenizer
