"""Judge a decoder on the last tokens of each sample, which it reads one by one as in generation.

That is the only way to get more than one answer from a model that scores just its last position.
It also has a model read what it wrote into its own cache.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.data.stepwise import LONG_CONTEXTS, StepwiseReader
from nc_onnx.interface.next_token import NextToken
from nc_onnx.interface.signature import Signature
from nc_onnx.measure.parts import Tensors
from nc_onnx.numerics.grid import Array
from nc_onnx.runtime.session import Session


class LastTokens:
    """Gets the logits of each row's last real tokens, and cuts the float model's down to those.

    Args:
        model: The float model.
        next_token: Its logits and its mask.
    """

    def __init__(self, model: ir.Model, next_token: NextToken) -> None:
        self.logits = next_token.logits
        self._mask = next_token.mask
        self._reader = StepwiseReader.of(model)
        #: How many last tokens of a sample are worth a step each. It is 0 if none can get one.
        self.steps = self._reader.affordable_steps if self._reader else 0
        tokens = Signature(model).tokens
        self._tokens = tokens.name if tokens else None
        #: Whether some model has given logits for fewer positions than the float one.
        self.found_fewer = False
        #: Whether some model has read a sample in steps.
        self.has_stepped = False

    def decoded(
        self, session: Session, feed: Tensors, logits: Any, length: int, count: int | None
    ) -> Any:
        """Return the logits that a model is to be judged by on one batch.

        Args:
            session: The quantized model.
            feed: The batch.
            logits: What the model gave for it in one run. They stand if it cannot be read in steps.
            length: The number of positions that the float model scored.
            count: How many last tokens to get logits for. With None, the model reads some in steps
                only if it scores fewer positions than the float one.
        """
        if np.ndim(logits) != 3:
            return logits
        has_fewer = logits.shape[1] < length
        self.found_fewer |= has_fewer
        if self._reader is None or count == 0 or (count is None and not has_fewer):
            return logits
        # With all positions, nothing would tell `aligned` that each row ends in the last column.
        count = min(count or self.steps, length - 1)
        stepped = self._reader.last_logits(session, feed, self._ends(feed, length), count)
        self.has_stepped |= stepped is not None
        return logits if stepped is None else stepped

    def aligned(self, feed: Tensors, want: Tensors, got: Tensors) -> tuple[Tensors, Tensors]:
        """Return a batch and its float outputs, cut to the positions that `got` has logits for."""
        wanted = want.get(self.logits)
        given = got.get(self.logits)
        if not (isinstance(wanted, np.ndarray) and isinstance(given, np.ndarray)):
            return feed, want
        if wanted.ndim != 3 or given.ndim != 3 or not 0 < given.shape[1] < wanted.shape[1]:
            return feed, want
        length = wanted.shape[1]
        places = self._ends(feed, length)[:, None] - np.arange(given.shape[1], 0, -1)
        places = np.broadcast_to(places, (len(wanted), given.shape[1]))
        exists = places >= 0
        rows = np.arange(len(wanted))[:, None]
        cut = dict(feed)
        for name in filter(None, (self._tokens, self._mask)):
            if np.ndim(feed[name]) == 2 and len(feed[name]) == len(wanted):
                cut[name] = feed[name][:, -length:][rows, places * exists] * exists
        return cut, {**want, self.logits: wanted[rows, places * exists]}

    def long_texts(self, samples: Iterable[Tensors]) -> Iterator[dict[str, Any]]:
        """Yield feeds of one text that outruns every sample, the longest first.

        It is the samples' real tokens in a row, and starts over if those are too few.
        """
        if self._reader is None or self._tokens is None:
            return
        rows = []
        for feed in samples:
            ids = feed[self._tokens]
            ends = np.broadcast_to(self._ends(feed, ids.shape[1]), len(ids))
            rows += [row[:end] for row, end in zip(ids, ends, strict=True)]
        text = np.concatenate(rows)
        for length in LONG_CONTEXTS:
            if length > max(map(len, rows)):
                yield self._reader.feed(np.resize(text, length))

    def _ends(self, feed: Tensors, length: int) -> Array:
        """Return for each row the number of its `length` positions up to the last real token."""
        mask = feed.get(self._mask or "")
        if mask is None or mask.shape[1] < length:
            return np.array([length])
        ends: Array = length - mask[:, -length:][:, ::-1].argmax(1)
        return ends
