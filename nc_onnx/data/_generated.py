"""What a language model writes by itself, as a data source (as in LLM-QAT, Liu et al., 2023)."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nc_onnx.data._reading import Item, Reading
from nc_onnx.data._stepping import Decoder, DecodingStep, can_use_cache, decoding_steps
from nc_onnx.errors import DataError, ModelError
from nc_onnx.progress import track

_WINDOWS = 32
_BATCH = 16
_LENGTH = 256
# Without a cache, each token costs a run over all those before it.
_LENGTH_WITHOUT_CACHE = 48
# A model that fails on fewer tokens than this is broken, and has not just run out of positions.
_SHORTEST_CONTEXT = 8


def write_text(reading: Reading) -> Iterator[Item]:
    """Yield windows of text that start at a random token, and go on as the model's odds say."""
    writer = _Writer(reading)
    reading.notice(
        "The samples are text that the model wrote itself. Real text of the kind that it will "
        "read calibrates it better, and says more about its accuracy."
    )
    fixed_batch = reading.signature.batch_size
    rows = fixed_batch or 1
    batch = fixed_batch or min(_BATCH, reading.limit or _BATCH)
    for _ in range(0, _WINDOWS, batch):
        ids = writer.windows(batch)
        for start in range(0, batch, rows):
            yield Item({writer.tokens_name: ids[start : start + rows]}, origin="Generated text")


class _Writer:
    """Samples text from a causal language model, and refuses any other model."""

    def __init__(self, reading: Reading) -> None:
        signature = reading.signature
        tokens = signature.tokens
        if tokens is None or len(tokens.shape or ()) != 2:
            raise _refusal(f"it expects {signature}")
        if others := [spec.name for spec in signature.essential if spec is not tokens]:
            raise _refusal(f"it also needs {others[0]!r}")
        if tokens.fixed(1) == 1:
            raise _refusal("it takes one token at a time")
        self.tokens_name = tokens.name
        self._decoder = Decoder(reading.model)
        self._session = reading.open_session()
        self._random = np.random.default_rng(0)
        self._vocabulary = self._check_causal(signature.batch_size or 1)

    def windows(self, batch: int) -> np.ndarray:
        """Return `batch` new windows of token ids."""
        decoder = self._decoder
        length = _LENGTH
        if not can_use_cache(decoder, decoder):
            length = min(decoder.window or _LENGTH, _LENGTH_WITHOUT_CACHE)
        prompt = {self.tokens_name: self._random.integers(0, self._vocabulary, (batch, 1))}
        steps = decoding_steps(decoder, decoder, prompt, self._run, self._draw)
        step = next(steps)
        for _ in track(range(length), "Writing text"):
            try:
                step = next(steps)
            except ModelError:
                if step.number < _SHORTEST_CONTEXT:
                    raise
                break  # The model's table of positions ends here.
        ids = step.tokens[:, :-1]  # The model has not been run on the last token.
        return np.tile(ids, decoder.window)[:, : decoder.window] if decoder.window else ids

    def _run(self, step: DecodingStep) -> dict[str, Any]:
        return dict(zip(self._session.output_names, self._session.run(step.feed()), strict=True))

    def _draw(self, step: DecodingStep, outputs: Mapping[str, Any]) -> np.ndarray:
        scores = step.scores(outputs)[:, : self._vocabulary]
        # The largest logit after Gumbel noise is a draw from their softmax.
        chosen: np.ndarray = (scores + self._random.gumbel(size=scores.shape)).argmax(1)
        return chosen

    def _check_causal(self, batch: int) -> int:
        """Return the size of the vocabulary, if no token's logits depend on the tokens after it."""
        table_rows = self._decoder.tokens.table_rows
        one = self._logits(np.tile([0, 0], (batch, 1)))
        other = self._logits(np.tile([0, 1], (batch, 1)))
        if one.ndim != 3 or one.dtype.kind != "f" or one.shape[2] < (table_rows or 0) / 2:
            raise _refusal("its first output is no logits for each token")
        if one.shape[1] > 1 and np.abs(one - other)[:, 0].max() > 1e-3 * np.ptp(one):
            raise _refusal("it looks at later tokens too")
        return min(int(one.shape[2]), table_rows or one.shape[2])

    def _logits(self, ids: np.ndarray) -> np.ndarray:
        outputs = self._run(DecodingStep(self._decoder, 0, ids, {}, {}))
        return np.asarray(outputs[self._decoder.logits_name])


def _refusal(cause: str) -> DataError:
    return DataError(
        f'data="generated" needs a model that predicts the next token from token ids, but {cause}. '
        "Give samples of your own."
    )
