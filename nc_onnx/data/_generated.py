"""What a language model writes by itself, as a data source (as in LLM-QAT, Liu et al., 2023)."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nc_onnx.data._reading import Item, Reading
from nc_onnx.data._samples import WrittenText
from nc_onnx.data._stepping import Decoder, DecodingStep, can_use_cache, decoding_steps
from nc_onnx.errors import DataError, ModelError
from nc_onnx.interface.tokens import start_token
from nc_onnx.interface.wiring import DECODER_INPUT
from nc_onnx.progress import track

_WINDOWS = 32
_BATCH = 16
# The multiply-adds that writing should take. Fitting and verification take a few times as many,
# so a larger model writes shorter windows, between these lengths.
_WORK = 1.2e12
_LENGTHS = (64, 256)
# Without a cache, each token costs a run over all those before it. Writing is then most of the
# work, and may take more.
_WORK_WITHOUT_CACHE = 3e12
_LENGTHS_WITHOUT_CACHE = (16, 48)
# A model that fails on fewer tokens than this is broken, and has not just run out of positions.
_SHORTEST_CONTEXT = 8
# One window in this many follows the start token freely. The others start at a random token, since
# a chat model would open all of them with the same words.
_FREE_STARTS = 4

# A window is a repeat if most of its phrases, which are runs of this many tokens, came before.
_PHRASE = 8
# A model that is stuck shows it within this many tokens.
_FIRST_TOKENS = 32
# Text has at least one distinct token for this many tokens, or for this many of a small vocabulary.
_TOKENS_PER_DISTINCT_ONE = 16
# Text is noise if its perplexity is over this share of the vocabulary.
_NOISE_PERPLEXITY = 0.25
_REPEATS = "the text mostly repeats itself"
_NOISE = "the text is noise, as from random weights"


@dataclass(frozen=True)
class VariedText:
    """Data like "generated", except that a model which only repeats itself raises DataError."""


def write_text(data: object, reading: Reading) -> Iterator[Item]:
    """Yield windows of text that the model draws from its own odds, with a fixed seed.

    Args:
        data: "generated", or a `VariedText`.
        reading: It has the model, and gets a description of the text.
    """
    must_vary = isinstance(data, VariedText)
    try:
        writer = _Writer(reading, must_vary)
    except DataError as error:
        if must_vary:
            raise
        raise DataError(
            'data="generated" needs a model that predicts the next token from token ids, but '
            f"{error}. Give samples of your own."
        ) from None
    fixed_batch = reading.signature.batch_size
    rows = fixed_batch or 1
    count = min(_WINDOWS, rows * (reading.limit or _WINDOWS))
    batch = fixed_batch or min(_BATCH, count)
    windows = np.concatenate([writer.windows(batch) for _ in range(0, count, batch)])

    varied = _without_repeats(windows)
    flaw = _NOISE if writer.writes_noise else ""
    if _is_enough(varied, len(windows), writer.vocabulary) and len(varied) >= rows:
        windows = varied
    elif must_vary:
        raise DataError(_REPEATS)
    else:
        flaw = _REPEATS
    reading.has_given_inputs = False
    reading.written = WrittenText(windows.shape[1], flaw)
    reading.notice(
        "The samples are text that the model wrote itself. Real text of the kind that it will "
        "read calibrates it better, and says more about its accuracy."
    )
    for start in range(0, len(windows) - rows + 1, rows):
        yield Item({writer.tokens_name: windows[start : start + rows]}, origin="Generated text")


def _without_repeats(windows: np.ndarray) -> np.ndarray:
    """Return the windows that mostly hold phrases which neither they nor earlier ones had yet."""
    known: set[bytes] = set()
    is_new = []
    for phrases in sliding_window_view(windows, min(_PHRASE, windows.shape[1]), axis=1):
        before = len(known)
        known.update(phrase.tobytes() for phrase in phrases)
        is_new.append(2 * (len(known) - before) >= len(phrases))
    varied: np.ndarray = windows[is_new]
    return varied


def _is_enough(varied: np.ndarray, written: int, vocabulary: int) -> bool:
    """Return whether the windows that are left of `written` ones can stand for real text."""
    fewest_distinct = min(vocabulary, varied.size) / _TOKENS_PER_DISTINCT_ONE
    return 2 * len(varied) > written and len(np.unique(varied)) >= fewest_distinct


class _Writer:
    """Samples text from a causal language model.

    Args:
        reading: It has the model.
        must_vary: Whether to give up as soon as the text is bound to repeat itself.

    Raises:
        DataError: The model cannot write. The message is a clause that gives the cause.
    """

    def __init__(self, reading: Reading, must_vary: bool) -> None:
        signature = reading.signature
        tokens = signature.tokens
        if tokens is None or len(tokens.shape or ()) != 2:
            raise DataError(f"it expects {signature}")
        if DECODER_INPUT in signature.inputs:
            raise DataError("it writes only in answer to what its encoder reads")
        if others := [spec.name for spec in signature.essential if spec is not tokens]:
            raise DataError(f"it also needs {others[0]!r}")
        if tokens.fixed(1) == 1:
            raise DataError("it takes one token at a time")
        self.tokens_name = tokens.name
        self._must_vary = must_vary
        self._decoder = Decoder(reading.model)
        self._length = self._affordable_length()
        if must_vary and 2 * self._length < (self._decoder.window or 0):
            raise DataError("its fixed window would take too long to fill")
        self._session = reading.open_session()
        self._random = np.random.default_rng(0)
        self.vocabulary = self._check_causal(signature.batch_size or 1)
        self._start = start_token(reading.model_files)
        self._started = 0
        self._surprises: list[float] = []

    @property
    def writes_noise(self) -> bool:
        """Whether the model could hardly predict the tokens that it drew."""
        return bool(np.mean(self._surprises) > math.log(_NOISE_PERPLEXITY * self.vocabulary))

    def _affordable_length(self) -> int:
        """Return the tokens to write in each window, by the number of the model's weights."""
        decoder = self._decoder
        constants = (v for graph in decoder.model.graphs() for v in graph.initializers.values())
        weights = sum(value.const_value.size for value in constants if value.const_value)
        work_per_token = _WINDOWS * max(1, weights)
        if can_use_cache(decoder, decoder):
            return int(np.clip(_WORK / work_per_token, *_LENGTHS))
        tokens_read = _WORK_WITHOUT_CACHE / work_per_token
        if decoder.window:
            length = max(tokens_read / decoder.window, _LENGTHS_WITHOUT_CACHE[0])
            return int(min(length, decoder.window, _LENGTHS[1]))
        return int(np.clip(math.sqrt(2 * tokens_read), *_LENGTHS_WITHOUT_CACHE))

    def windows(self, batch: int) -> np.ndarray:
        """Return `batch` new windows of token ids."""
        decoder = self._decoder
        first, second = self._openings(batch)

        def choose(step: DecodingStep, outputs: Mapping[str, Any]) -> np.ndarray:
            drawn = self._draw(step.scores(outputs))
            return drawn if step.number else np.where(second < 0, drawn, second)

        prompt = {self.tokens_name: first[:, None]}
        steps = decoding_steps(decoder, decoder, prompt, self._run, choose)
        step = next(steps)
        for _ in track(range(self._length), "Writing text"):
            try:
                step = next(steps)
            except ModelError:
                if step.number < _SHORTEST_CONTEXT:
                    raise
                break  # The model's table of positions ends here.
            if self._must_vary and step.number == _FIRST_TOKENS and _is_stuck(step.tokens):
                raise DataError(_REPEATS)
        self._length = step.number
        ids = step.tokens[:, :-1]  # The model has not been run on the last token.
        return np.tile(ids, decoder.window)[:, : decoder.window] if decoder.window else ids

    def _openings(self, batch: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each window's first token, and its second one or -1 to leave that to the model."""
        random = self._random.integers(0, self.vocabulary, batch)
        free = np.full(batch, -1)
        start = self._start
        if start is None or start.id >= self.vocabulary:
            return random, free
        is_free = (self._started + np.arange(batch)) % _FREE_STARTS == _FREE_STARTS - 1
        self._started += batch
        if start.may_be_needed:
            return np.full(batch, start.id), np.where(is_free, free, random)
        return np.where(is_free, start.id, random), free

    def _run(self, step: DecodingStep) -> dict[str, Any]:
        return dict(zip(self._session.output_names, self._session.run(step.feed()), strict=True))

    def _draw(self, logits: np.ndarray) -> np.ndarray:
        """Return one token for each row, drawn from the softmax of its logits."""
        scores = logits[:, : self.vocabulary].astype(np.float32)
        largest = scores.max(1, keepdims=True)
        if not np.isfinite(largest).all():
            raise DataError("the model's logits are not finite")
        scores -= largest
        totals = np.cumsum(np.exp(scores), 1, dtype=np.float64)
        thresholds = self._random.random((len(scores), 1)) * totals[:, -1:]
        drawn: np.ndarray = (totals <= thresholds).sum(1)
        surprises = np.log(totals[:, -1]) - scores[np.arange(len(scores)), drawn]
        self._surprises.append(float(surprises.mean()))
        return drawn

    def _check_causal(self, batch: int) -> int:
        """Return the size of the vocabulary, if no token's logits depend on the tokens after it."""
        table_rows = self._decoder.tokens.table_rows
        one = self._logits(np.tile([0, 0], (batch, 1)))
        other = self._logits(np.tile([0, 1], (batch, 1)))
        if one.ndim != 3 or one.dtype.kind != "f" or one.shape[2] < (table_rows or 0) / 2:
            raise DataError("its first output is no logits for each token")
        if one.shape[1] > 1 and np.abs(one - other)[:, 0].max() > 1e-3 * np.ptp(one):
            raise DataError("it looks at later tokens too")
        return min(int(one.shape[2]), table_rows or one.shape[2])

    def _logits(self, ids: np.ndarray) -> np.ndarray:
        outputs = self._run(DecodingStep(self._decoder, 0, ids, {}, {}))
        return np.asarray(outputs[self._decoder.logits_name])


def _is_stuck(windows: np.ndarray) -> bool:
    """Return whether most windows already repeat themselves, each taken alone."""
    varied = sum(len(_without_repeats(window[None])) for window in windows)
    return len(windows) >= _BATCH and 2 * varied < len(windows)
