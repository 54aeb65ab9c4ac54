"""A class for each step of a sequence: language models, and recognisers of text or speech."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from nc_onnx.interface.signature import InputRole
from nc_onnx.interface.vocabulary import vocabulary_size
from nc_onnx.measure.figures import Figure, Word
from nc_onnx.measure.origins import NORMALIZATION
from nc_onnx.measure.rules.base import LOST_CLASS, Measurements, Output, Pair, complement
from nc_onnx.measure.rules.class_axes import class_axes
from nc_onnx.measure.rules.classes import Logits, Probabilities, joined
from nc_onnx.numerics.grid import Array

# A hundredth more perplexity is as much harm as a hundredth of changed answers.
_LOSS_PER_KL = 0.25
# Trained models' logits vary by about this much. KL is scaled up for those that vary less.
_TRAINED_VARIANCE = 8.0
# At the default tolerance. Changed answers go with the root of the KL divergence, so these limits
# go with the square of the tolerance.
_ACCURATE_KL = 0.06
_INACCURATE_KL = 0.15
_INACCURATE_PERPLEXITY_GAIN = 1 / 9
# In tolerances: the share of next tokens that may change, and the share that condemns a model.
_ACCURATE_CHANGE = 2.0
_INACCURATE_CHANGE = 6.0
_LINE_LENGTH = 25
# A frame is a close call if its lead is under this share of the usual one.
_CLOSE_CALL = 0.2
_EXAMPLES_FOR_FRAGILITY = 32
# A recogniser's noise gathers in a few frames, where its power overstates how many change. On
# wav2vec2 it does so by this factor and more.
_UNEVEN_NOISE = 1.5
# Other samples have close calls, even where the examples show none.
_LEAST_FRAGILITY = 0.2


def _is_class_sequence(output: Output) -> bool:
    return output.ndim == 3 and (Probabilities.recognizes(output) or Logits.recognizes(output))


def scores_a_vocabulary(output: Output) -> bool:
    """Return whether the output has a score for each token that the model can read."""
    return output.is_float and vocabulary_size(output.value) == output.shape[-1]


class Tokens(Logits):
    """A language model's next token. Text has many near ties, so perplexity says most."""

    kind = "tokens"
    loss_limit = _LOSS_PER_KL * _ACCURATE_KL
    option = None
    needs_all_classes = True
    counts_classes = False

    def __init__(self, output: Output) -> None:
        if output.ndim < 2:
            raise TypeError("that takes a vector for each sample")
        super().__init__(replace(output, axis=-1))
        rows = self._scores(output.rows()[:16])
        variance = np.mean([row[row > row.max() - 1e3].var() for row in rows])
        self._scale = _LOSS_PER_KL * max(1, _TRAINED_VARIANCE / max(float(variance), 1e-12))

    @property
    def task(self) -> str:
        return "a language model"

    @classmethod
    def layouts(cls, output: Output) -> list[Output]:
        return [output]

    @classmethod
    def recognizes(cls, output: Output) -> bool:
        if not output.is_float or output.ndim != 3 or NORMALIZATION in output.origins:
            return False
        tokens = output.signature.tokens
        # A decoder that is given embeddings has no table to show its vocabulary.
        has_cache = bool(output.signature.with_role(InputRole.CACHE))
        if has_cache and (scores_a_vocabulary(output) or _is_class_sequence(output)):
            return True
        if tokens is None or not scores_a_vocabulary(output):
            return False
        # A masked language model gives each token back, where a causal one gives the next.
        ids = np.asarray(output.feeds[0].get(tokens.name))
        best = output.examples[0].argmax(-1)
        if ids.ndim != 2 or ids.shape[0] < len(best) or ids.shape[1] < best.shape[1]:
            return True
        return bool(np.mean(ids[: len(best), : best.shape[1]] == best) < 0.5)

    def _next_tokens(self, pair: Pair) -> Array:
        """Return for each row the token that followed in the sample, or -1."""
        spec = self.output.signature.tokens
        unknown = np.full(pair.want.shape[:-1], -1).reshape(-1)
        ids = np.asarray(pair.feed.get(spec.name if spec else ""))
        if ids.shape != (pair.want.shape[:2] if pair.real is None else pair.real.shape):
            return unknown
        real = np.ones(ids.shape, bool) if pair.real is None else pair.real
        following = np.full(ids.shape, -1)
        following[:, :-1] = np.where(real & (ids < pair.want.shape[-1]), ids, -1)[:, 1:]
        return following[real] if real.sum() == len(unknown) else unknown

    def measure(self, pair: Pair) -> Measurements:
        targets = self._next_tokens(pair)
        pieces = []
        start = 0
        for odds in self.odds(pair):
            piece = odds.figures()
            wanted = targets[start : start + len(odds.best)]
            piece["want_surprise"] = piece["want_total"] - odds.at(odds.want, wanted)
            piece["got_surprise"] = piece["got_total"] - odds.at(odds.got, wanted)
            pieces.append({**piece, "loss": self._scale * piece["kl"]})
            start += len(wanted)
        rows = joined(pieces)
        surprises = {k: pair.mean(rows[k], targets >= 0) for k in ("want_surprise", "got_surprise")}
        return {**self.tallies(pair, rows), **surprises}

    def derive(self, means: dict[str, Array]) -> dict[str, Array]:
        figures = dict(means)
        if "want_surprise" in figures:
            want = figures.pop("want_surprise")
            got = figures.pop("got_surprise")
            figures["float_perplexity"] = np.exp(want)
            figures["perplexity"] = np.exp(got)
            figures["perplexity_ratio"] = np.exp(got - want)
        return figures

    def _reads_text(self, figures: Mapping[str, Figure]) -> bool:
        """Return whether the float model can predict the samples, as perplexity requires."""
        width = self.output.shape[-1]
        return "perplexity" in figures and figures["float_perplexity"].value < width / 4

    def describe(self, figures: Mapping[str, Figure]) -> str:
        top_1 = f"the next token is the same for {figures['agreement']:.1%}"
        if self._reads_text(figures):
            return f"perplexity is {figures['perplexity_ratio']:.3f} times float's and {top_1}"
        return f"{top_1} and the KL divergence is {figures['kl']:.2g}"

    def decide(self, figures: Mapping[str, Figure]) -> Word:
        kl = figures["kl"]
        change = complement(figures["agreement"])
        accurate_kl = _ACCURATE_KL * self.loss_factor
        gain = figures["perplexity_ratio"].value - 1 if self._reads_text(figures) else 0
        is_perplexed = (
            gain > _INACCURATE_PERPLEXITY_GAIN * self.loss_factor and kl.low > accurate_kl
        )
        is_far = kl.low > _INACCURATE_KL * self.loss_factor
        if is_perplexed or is_far or change.low > _INACCURATE_CHANGE * self.tolerance:
            return "inaccurate"
        is_close = kl.high <= accurate_kl and change.value <= _ACCURATE_CHANGE * self.tolerance
        return "accurate" if is_close else "unverified"


class Transcript(Logits):
    """Speech recognition by CTC: a class for each frame, mostly the blank. Characters count."""

    kind = "ctc"
    counts_classes = False

    def __init__(self, output: Output) -> None:
        if output.ndim < 2:
            raise TypeError("that takes a vector for each frame")
        super().__init__(output)
        self._blank = int(np.bincount(output.rows(self.axis).argmax(1)).argmax())
        self._loss_scale = self._fragility() ** 2

    def _fragility(self) -> float:
        """Return how many characters noise changes, against the share of frames that it predicts.

        Most close calls are between a symbol and the blank at its edge, and change no text. This
        turns all close calls in the examples, and counts the edits.
        """
        edits = 0
        symbols = 0
        for example in self.output.examples[:_EXAMPLES_FOR_FRAGILITY]:
            scores = self._scores(self._rows([example]))
            best = scores.argmax(1)
            others = np.where(np.arange(scores.shape[1]) == best[:, None], -np.inf, scores)
            is_close = scores.max(1) - others.max(1) < _CLOSE_CALL * self._usual_lead
            text = _decoded(best, self._blank)
            turned = _decoded(np.where(is_close, others.argmax(1), best), self._blank)
            edits += _edit_distance(text, turned)
            symbols += len(text)
        # The loss takes leads to be spread exponentially.
        expected = -np.expm1(-_CLOSE_CALL) * _UNEVEN_NOISE
        return max(float(edits / max(symbols, 1) / expected), _LEAST_FRAGILITY)

    @property
    def task(self) -> str:
        return "speech recognition"

    @classmethod
    def recognizes(cls, output: Output) -> bool:
        if output.signature.tokens is not None or not _is_class_sequence(output):
            return False
        axis = class_axes(output)[0]
        path = output.rows(axis).argmax(1)
        width = output.shape[axis]
        blank = int(np.bincount(path).argmax())
        is_blank = path == blank
        if width < 10 or blank not in (0, width - 1) or not 0.25 < is_blank.mean() < 0.97:
            return False
        # A symbol lasts a frame or two, where a segment's label lasts many.
        return bool((~is_blank).sum() < 3 * len(_decoded(path, blank)))

    def _units(self, symbols: int, edits: int) -> int:
        """Return how many answers a sample's text counts as. Each edit spoils one."""
        return max(symbols, edits)

    def measure(self, pair: Pair) -> Measurements:
        rows = self.by_row(pair)
        rows["loss"] *= self._loss_scale
        owners = pair.owners_of(rows["best"])
        units = np.zeros(pair.samples)
        edits = np.zeros(pair.samples)
        for sample in range(pair.samples):
            want, got = (
                _decoded(rows[k][owners == sample], self._blank) for k in ("best", "chosen")
            )
            edits[sample] = _edit_distance(want, got)
            units[sample] = self._units(len(want), int(edits[sample]))
        return {**self.tallies(pair, rows), "agreement": (np.maximum(units - edits, 0), units)}

    def describe(self, figures: Mapping[str, Figure]) -> str:
        if "agreement" not in figures:
            return "no sample gives any text"
        text = f"{complement(figures['agreement']):.1%} of the characters differ"
        if self.rests_on_prediction(figures):
            text += f" and the noise predicts {self.predicted(figures['loss']):.1%}"
        return text

    def decide(self, figures: Mapping[str, Figure]) -> Word:
        return super().decide(figures) if "agreement" in figures else "unverified"


class UnlikelyTags(Logits):
    """Frames that look like a recogniser's, and are a tagger's only by a rare chance.

    A recogniser's symbols may move by a frame at no harm, so only a class that is lost counts.
    """

    def decide(self, figures: Mapping[str, Figure]) -> Word:
        return "inaccurate" if LOST_CLASS in figures else "accurate"


class Lines(Transcript):
    """Text recognition in pictures, by CTC. One wrong symbol spoils a line, such as a number."""

    kind = "lines"
    # A line has a few doubtful frames, and any of them can spoil it.
    predicts = 2.5

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        self.counts = "the whole line is read the same for"

    @property
    def task(self) -> str:
        return "text recognition"

    @classmethod
    def recognizes(cls, output: Output) -> bool:
        return 3 in output.picture_channels and super().recognizes(output)

    def _fragility(self) -> float:
        return 1.0

    def _units(self, symbols: int, edits: int) -> int:
        return max(1, symbols // _LINE_LENGTH)

    def describe(self, figures: Mapping[str, Figure]) -> str:
        return Logits.describe(self, figures)

    def decide(self, figures: Mapping[str, Figure]) -> Word:
        # Near ties alone, such as doubtful spaces, do not condemn a model.
        word = super().decide(figures)
        is_slight = self.predicted(figures["loss"]).high < self.tolerance
        return "unverified" if word == "inaccurate" and is_slight else word


def _decoded(path: Array, blank: int) -> Array:
    """Return the symbols of a path of classes: without repeats, and then without blanks."""
    symbols: Array = path[(path != blank) & (np.diff(path, prepend=blank) != 0)]
    return symbols


def _edit_distance(want: Array, got: Array) -> int:
    """Return Levenshtein's distance: the fewest symbols to insert, delete or replace."""
    if np.array_equal(want, got):
        return 0
    insertions = np.arange(len(got) + 1)
    costs = insertions
    for done, symbol in enumerate(want, 1):
        arriving = np.append(done, np.minimum(costs[1:] + 1, costs[:-1] + (got != symbol)))
        costs = np.minimum.accumulate(arriving - insertions) + insertions
    return int(costs[-1])
