"""Have a decoder read a given text as it would write one: a prompt, and then token by token."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.data._derive import complete
from nc_onnx.data._stepping import Decoder, DecodingStep, can_use_cache, decoding_steps
from nc_onnx.errors import DataError
from nc_onnx.interface.signature import InputRole, Signature
from nc_onnx.runtime.session import Session

#: The lengths of a long context. The first that a model has positions for is taken.
LONG_CONTEXTS = (2048, 1024, 512, 256, 128, 64)
_STEPS = 32
# Without a cache, each step reads the whole text again.
_STEPS_WITHOUT_CACHE = 16


class StepwiseReader:
    """Feeds texts to the models that have the interface of one float decoder."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        #: How many steps of each sample are worth their time.
        self.affordable_steps = _STEPS if can_use_cache(decoder, decoder) else _STEPS_WITHOUT_CACHE

    @classmethod
    def of(cls, model: ir.Model) -> StepwiseReader | None:
        """Return a reader, or None unless `model` needs only token ids, of any length."""
        signature = Signature(model)
        tokens = signature.tokens
        if tokens is None or signature.essential != [tokens] or len(tokens.shape or ()) != 2:
            return None
        return None if tokens.fixed(1) else cls(Decoder(model))

    def feed(self, text: np.ndarray, past: int = 0) -> dict[str, Any]:
        """Return a feed of the token ids in `text`, after `past` tokens with a cache of zeros."""
        decoder = self._decoder
        signature = decoder.signature
        ids = np.tile(text.astype(decoder.tokens.dtype), (signature.batch_size or 1, 1))
        given = {decoder.tokens.name: ids}
        empty = complete(given, signature)
        for spec in signature.with_role(InputRole.CACHE):
            shape = [size or past for size in empty[spec.name].shape]
            given[spec.name] = np.zeros(shape, spec.dtype)
        return complete(given, signature)

    def last_logits(
        self, session: Session, feed: Mapping[str, Any], ends: np.ndarray, count: int
    ) -> np.ndarray | None:
        """Return the logits of each row's last tokens as [batch, count, vocabulary].

        The first of them come from reading a prompt, and each of the others from one step. A row
        with fewer tokens has zeros in front. The result is None if the batch is more than plain
        text with padding on the right, since steps would then compute something else.

        Args:
            session: The model to run.
            feed: A full feed of the float model.
            ends: The number of real tokens in each row, or one number for all rows.
            count: The number of tokens to score.
        """
        ids = feed[self._decoder.tokens.name]
        ends = np.broadcast_to(ends, len(ids))
        is_rigid = self._decoder.signature.batch_size and len(set(ends)) > 1
        if count < 1 or is_rigid or not self._is_plain_text(feed, ends):
            return None
        logits = None
        for end in np.unique(ends):
            scores = self._read(session, ids[ends == end, :end], min(count, end))
            if logits is None:
                logits = np.zeros((len(ids), count, scores.shape[-1]), scores.dtype)
            logits[ends == end, -scores.shape[1] :] = scores
        return logits

    def _is_plain_text(self, feed: Mapping[str, Any], ends: np.ndarray) -> bool:
        """Return whether all of the feed's other inputs follow from its tokens and their `ends`."""
        signature = self._decoder.signature
        ids = feed[self._decoder.tokens.name]
        is_real = np.arange(ids.shape[1]) < ends[:, None]
        masks = {spec.name: is_real for spec in signature.with_role(InputRole.MASK)}
        try:
            plain = complete({self._decoder.tokens.name: ids, **masks}, signature)
        except DataError:
            return False
        for name, value in feed.items():
            if name not in plain or np.shape(value) != plain[name].shape:
                return False
            differs = np.asarray(value != plain[name])
            # Programs give the padding any positions.
            is_by_token = name not in masks and differs.shape == is_real.shape
            if (differs[is_real] if is_by_token else differs).any():
                return False
        return True

    def _read(self, session: Session, ids: np.ndarray, count: int) -> np.ndarray:
        """Return the logits of the last `count` tokens of rows that have no padding."""
        scores = []

        def run(step: DecodingStep) -> dict[str, Any]:
            return dict(zip(session.output_names, session.run(step.feed()), strict=True))

        def follow(step: DecodingStep, outputs: Mapping[str, Any]) -> np.ndarray:
            scores.append(step.scores(outputs).copy())
            return ids[:, min(step.tokens.shape[1], ids.shape[1] - 1)]

        prompt = {self._decoder.tokens.name: ids[:, : ids.shape[1] - count + 1]}
        steps = decoding_steps(self._decoder, self._decoder, prompt, run, follow)
        # A step runs when the one after it is asked for.
        next(itertools.islice(steps, count, None))
        return np.stack(scores, 1)
