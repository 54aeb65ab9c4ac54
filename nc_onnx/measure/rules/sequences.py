"""A class for each step of a sequence: language models, and recognisers of text or speech."""

from __future__ import annotations

import difflib
from collections.abc import Mapping

import numpy as np

from nc_onnx.interface.signature import InputRole
from nc_onnx.interface.vocabulary import vocabulary_size
from nc_onnx.measure.figures import Figure, Word
from nc_onnx.measure.origins import NORMALIZATION
from nc_onnx.measure.rules.base import Output, Pair, Tally
from nc_onnx.measure.rules.classes import Logits, Probabilities, joined
from nc_onnx.numerics.grid import Array

# A hundredth more perplexity is as much harm as a hundredth of changed answers.
_LOSS_PER_KL = 0.25
# Trained models' logits vary by about this much. KL is scaled up for those that vary less.
_TRAINED_VARIANCE = 8.0
_ACCURATE_KL = 0.06
_ACCURATE_TOP_1 = 0.9
_INACCURATE_KL = 0.15
_INACCURATE_TOP_1 = 0.7
_INACCURATE_PERPLEXITY = 1 / 0.9
_LINE_LENGTH = 25


def _is_class_sequence(output: Output) -> bool:
    return output.ndim == 3 and (Probabilities.recognizes(output) or Logits.recognizes(output))


class Tokens(Logits):
    """The next token. Text has many near-ties, so perplexity says more than top-1 does."""

    kind = "tokens"
    needs_all_classes = True
    is_divisible = False

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        self._background = None
        rows = self._scores(output.rows()[:16])
        variance = np.mean([row[row > row.max() - 1e3].var() for row in rows])
        self._scale = _LOSS_PER_KL * max(1, _TRAINED_VARIANCE / max(float(variance), 1e-12))

    @classmethod
    def recognizes(cls, output: Output) -> bool:
        if not output.is_float or output.ndim != 3 or NORMALIZATION in output.origins:
            return False
        tokens = output.signature.tokens
        width = output.examples[0].shape[-1]
        if output.signature.with_role(InputRole.CACHE) and _is_class_sequence(output):
            return True
        if tokens is None or vocabulary_size(output.value) != width:
            return False
        # A masked language model gives each token back, where a causal one gives the next.
        ids = np.asarray(output.feeds[0].get(tokens.name))
        best = output.examples[0].argmax(-1)
        if ids.ndim != 2 or ids.shape[0] < len(best) or ids.shape[1] < best.shape[1]:
            return True
        return bool(np.mean(ids[: len(best), : best.shape[1]] == best) < 0.5)

    def _next_tokens(self, pair: Pair) -> Array:
        """For each row, the token that followed in the sample, or -1."""
        spec = self.output.signature.tokens
        unknown = np.full(pair.want.shape[:-1], -1).reshape(-1)
        ids = np.asarray(pair.feed.get(spec.name if spec else ""))
        if ids.shape != (pair.want.shape[:2] if pair.real is None else pair.real.shape):
            return unknown
        real = np.ones(ids.shape, bool) if pair.real is None else pair.real
        following = np.full(ids.shape, -1)
        following[:, :-1] = np.where(real & (ids < pair.want.shape[-1]), ids, -1)[:, 1:]
        return following[real] if real.sum() == len(unknown) else unknown

    def measure(self, pair: Pair) -> dict[str, Tally]:
        targets = self._next_tokens(pair)
        pieces = []
        start = 0
        for ranking in self.rankings(pair):
            piece = ranking.figures()
            wanted = targets[start : start + len(ranking.best)]
            piece["want_surprise"] = piece["want_total"] - ranking.at(ranking.want, wanted)
            piece["got_surprise"] = piece["got_total"] - ranking.at(ranking.got, wanted)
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
        """Perplexity means nothing on tokens that the float model cannot predict."""
        width = self.output.examples[0].shape[-1]
        return "perplexity" in figures and figures["float_perplexity"].value < width / 4

    def describe(self, figures: Mapping[str, Figure]) -> str:
        top_1 = f"top-1 agrees on {figures['agreement']:.1%}"
        if self._reads_text(figures):
            return f"perplexity is {figures['perplexity_ratio']:.3f} times float's and {top_1}"
        return f"{top_1} and the KL divergence is {figures['kl']:.2g}"

    def decide(self, figures: Mapping[str, Figure]) -> Word:
        kl = figures["kl"]
        top_1 = figures["agreement"]
        ratio = figures["perplexity_ratio"] if self._reads_text(figures) else Figure(1, 1, 1)
        is_perplexed = ratio.value > _INACCURATE_PERPLEXITY and kl.low > _ACCURATE_KL
        if is_perplexed or kl.low > _INACCURATE_KL or top_1.high < _INACCURATE_TOP_1:
            return "inaccurate"
        is_close = kl.high <= _ACCURATE_KL and top_1.value >= _ACCURATE_TOP_1
        return "accurate" if is_close else "unverified"


class Transcript(Logits):
    """CTC: a class for each frame, mostly the blank. One wrong symbol spoils a line."""

    kind = "ctc"
    counts = "the decoded lines agree on"
    # A line has a few doubtful frames, and any of them can spoil it.
    predicts = 2.5
    is_divisible = False

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        self._background = None
        self._blank = int(np.bincount(output.rows().argmax(1)).argmax())

    @classmethod
    def recognizes(cls, output: Output) -> bool:
        if output.signature.tokens is not None or not _is_class_sequence(output):
            return False
        path = output.rows().argmax(1)
        width = output.examples[0].shape[-1]
        is_blank = path == (blank := np.bincount(path).argmax())
        if width < 10 or blank not in (0, width - 1) or not 0.25 < is_blank.mean() < 0.97:
            return False
        # A symbol lasts a frame or two, where a segment's label lasts many.
        return bool((~is_blank).sum() < 3 * len(_collapsed(path, blank)))

    def measure(self, pair: Pair) -> dict[str, Tally]:
        rows = self.by_row(pair)
        owners = np.repeat(pair.owners, len(rows["best"]) // len(pair.owners))
        chosen = np.where(rows["agrees"], rows["best"], rows["chosen"])
        lines, wrong = np.zeros((2, pair.samples))
        for sample in range(pair.samples):
            want, got = (
                _collapsed(p[owners == sample], self._blank) for p in (rows["best"], chosen)
            )
            steps = difflib.SequenceMatcher(None, want, got, False).get_opcodes()
            edits = sum(max(b - a, d - c) for step, a, b, c, d in steps if step != "equal")
            lines[sample] = max(1, len(want) // _LINE_LENGTH)
            wrong[sample] = min(edits, lines[sample])
        return {**self.tallies(pair, rows), "agreement": (lines - wrong, lines)}

    def decide(self, figures: Mapping[str, Figure]) -> Word:
        # Near-ties alone, such as doubtful spaces, do not condemn a model.
        word = super().decide(figures)
        is_slight = self.predicted(figures["loss"]).high < self.line
        return "unverified" if word == "inaccurate" and is_slight else word


def _collapsed(path: Array, blank: int | np.integer) -> list[int]:
    symbols: list[int] = path[(path != blank) & (np.diff(path, prepend=blank) != 0)].tolist()
    return symbols
