"""What the files that lie with a model declare about its text: special tokens and the length."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nc_onnx.files import read_text
from nc_onnx.interface.model_files import ModelFiles

_USUAL_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>")


@dataclass(frozen=True)
class PadToken:
    """The token that pads a model's text. Many models use it for other ends too."""

    id: int
    #: Whether it is also the token that ends a text.
    is_end: bool = False
    #: Whether it is also the token that may start a text.
    is_start: bool = False
    #: Whether every text starts with it.
    always_starts: bool = False
    #: Whether every text starts with it in the decoder behind an encoder, as in T5.
    starts_decoder: bool = False

    def real_tokens(self, ids: np.ndarray, *, of_decoder: bool = False) -> np.ndarray:
        """Return which of some token ids are no padding.

        Padding is a run of this token at the left or the right end of a row. Between other tokens
        it has another meaning, such as the end of a turn in a chat.

        Args:
            ids: Token ids, with the tokens of a text along the last axis.
            of_decoder: Whether they are those of a decoder behind an encoder.
        """
        is_pad = ids == self.id
        left = np.logical_and.accumulate(is_pad, -1).sum(-1, keepdims=True)
        right = np.logical_and.accumulate(is_pad[..., ::-1], -1).sum(-1, keepdims=True)
        length = ids.shape[-1]
        start = left - (self.always_starts or (of_decoder and self.starts_decoder))
        if self.is_start:
            start = np.where(left == 1, 0, start)
        stop = length - right + self.is_end
        # A row of nothing else keeps its first token, since attention needs one to look at.
        start = np.where(left == length, 0, start)
        stop = np.where(left == length, 1, stop)
        places = np.arange(length)
        real: np.ndarray = (start <= places) & (places < stop)
        return real


def pad_token(files: ModelFiles) -> PadToken | None:
    """Return the token that pads a model's text, or None if its files declare none.

    The word of the model's own tokenizer counts before the model's. A model without a pad token,
    such as GPT-2, is padded with the token that ends a text.

    Args:
        files: The files that lie with the model.
    """
    ends = list(_declared_ids(files, "eos_token"))
    candidates = [
        *(_ids_in_configs(files, "pad_token") if files.shares_tokenizer else ()),
        _table(files.settings("tokenizer.json"), "padding").get("pad_id"),
        *_declared_ids(files, "pad_token"),
        *(_id_of(token, files) for token in _USUAL_PAD_TOKENS),
        *ends,
    ]
    pad = next(filter(_is_count, candidates), None)
    if pad is None:
        return None
    is_start = pad in _declared_ids(files, "bos_token")
    adds_start = is_start and files.settings("tokenizer_config.json").get("add_bos_token") is True
    starts_decoder = pad in _declared_ids(files, "decoder_start_token")
    return PadToken(pad, pad in ends, is_start, adds_start, starts_decoder)


@dataclass(frozen=True)
class StartToken:
    """The token that starts a text."""

    id: int
    #: False if the model's tokenizer is known to leave it out, so that text does well without it.
    may_be_needed: bool


def start_token(files: ModelFiles) -> StartToken | None:
    """Return the token that starts a text, or None if a model's `files` declare none."""
    start = next(_declared_ids(files, "bos_token"), None)
    if start is None:
        return None
    tokenizer = files.settings("tokenizer.json")
    processor = _table(tokenizer, "post_processor")
    steps = [processor, *(processor.get("processors") or ())]
    adds_tokens = any(isinstance(step, dict) and step.get("special_tokens") for step in steps)
    adds_start = files.settings("tokenizer_config.json").get("add_bos_token") is True
    return StartToken(start, adds_tokens or adds_start or not tokenizer)


def declared_length(files: ModelFiles) -> int | None:
    """Return the most tokens that a model's `files` allow in one text, or None if they set none."""
    config = files.settings("config.json")
    limits = [
        _table(files.settings("tokenizer.json"), "truncation").get("max_length"),
        files.settings("tokenizer_config.json").get("model_max_length"),
        config.get("max_position_embeddings"),
        config.get("n_positions"),
        _table(config, "text_config").get("max_position_embeddings"),
    ]
    return min((limit for limit in limits if _is_count(limit) and limit), default=None)


def _declared_ids(files: ModelFiles, key: str) -> Iterator[int]:
    """Yield the ids that the files give to one special token, such as "pad_token"."""
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        token = files.settings(name).get(key)
        found = _id_of(token.get("content") if isinstance(token, dict) else token, files)
        if found is not None:
            yield found
    yield from _ids_in_configs(files, key)


def _ids_in_configs(files: ModelFiles, key: str) -> Iterator[int]:
    """Yield the ids that the model's own settings give to one special token."""
    config = files.settings("config.json")
    generation = files.settings("generation_config.json")
    genai = _table(files.settings("genai_config.json"), "model")
    for settings in (generation, config, _table(config, "text_config"), genai):
        ids = settings.get(f"{key}_id")
        yield from filter(_is_count, ids if isinstance(ids, list) else [ids])


def _id_of(token: Any, files: ModelFiles) -> int | None:
    """Look a token up in the files themselves, so that ids need no tokenizer to be installed."""
    if not isinstance(token, str):
        return None
    tokenizer = files.settings("tokenizer.json")
    vocabulary = _table(tokenizer, "model").get("vocab") or files.settings("vocab.json")
    if not vocabulary and (listing := files.find("vocab.txt")):
        vocabulary = [[line.strip()] for line in read_text(listing).split("\n")]
    added = _table(files.settings("tokenizer_config.json"), "added_tokens_decoder")
    try:
        entries = [(entry["id"], entry) for entry in tokenizer.get("added_tokens") or ()]
        for number, entry in [*entries, *added.items()]:
            if entry["content"] == token:
                return int(number)
        if isinstance(vocabulary, list):  # A unigram model lists [token, score] in order.
            return next((n for n, entry in enumerate(vocabulary) if entry[0] == token), None)
        return int(vocabulary[token])
    except (LookupError, TypeError, ValueError):
        return None


def _table(settings: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    value = settings.get(key)
    return value if isinstance(value, dict) else {}


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0
