"""Plain numbers and embeddings."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from nc_onnx.measure.closeness import EXACT_DB, without_fills
from nc_onnx.measure.figures import Figure, Word
from nc_onnx.measure.origins import NORMALIZATION, PRODUCTS
from nc_onnx.measure.rules.base import (
    ACCURATE_LOSS,
    Output,
    OutputRule,
    Pair,
    Tally,
    rows_of,
)
from nc_onnx.numerics.grid import Array

INACCURATE_DB = 15.0
# The power of fewer values is too unsteady to divide by.
_FEWEST_VALUES = 8
_SILENT = 1e-10
# Samples within this factor of the usual power share it, so like samples give the pooled SQNR.
_USUAL_SPREAD = 4
# In the usual power, no sample counts for more than this many times the ninth decile's.
_LOUDEST = 10
# What all samples share tells nothing, so the signal is at most this many times what varies.
_SIGNAL_PER_VARIATION = 10
# With more noise than these shares of what varies, numbers and embeddings are not accurate.
_DOUBTED_NUMBERS = 0.1
_DOUBTED_EMBEDDINGS = 0.25
# Scores are read to about this much, however little they vary.
_SCORE_STEP = 0.03
# Up to this many channels are quantities of their own, each with its mean.
_MOST_QUANTITIES = 64
_DOUBTED_TOP_1 = 0.9
_NARROWEST_EMBEDDING = 16


def _varying_share(rows: Array, least: float = 0) -> float:
    """How much of the power is not the columns' means. It is 1 where that cannot be told."""
    if len(rows) < _FEWEST_VALUES:
        return 1.0
    power = float(np.mean(rows**2))
    variation = float(rows.var(0).mean())
    return min(1.0, max(variation, least) / power) if variation > _SILENT * power else 1.0


def _quantities(output: Output) -> Array:
    """The examples with a column for each channel, or in one column if channels are many."""
    shape = output.examples[0].shape
    axis = 1 if len(shape) > 2 and shape[1] <= shape[-1] else -1
    has_few = len(shape) > 1 and shape[axis] <= _MOST_QUANTITIES
    rows = output.rows(axis) if has_few else output.values()[:, None]
    return without_fills(rows.astype(np.float64))[0]


def _usual_power(output: Output) -> float:
    examples = (without_fills(e.astype(np.float64))[0] for e in output.examples if e.size)
    entries = [np.square(example).reshape(len(example), -1) for example in examples]
    if not entries:
        return 0.0
    powers = np.concatenate([each.mean(1) for each in entries])
    sizes = np.concatenate([np.full(len(each), each.shape[1]) for each in entries])
    if powers.any() and not _is_squashed(output):
        decile = np.quantile(powers[powers > 0], 0.9, method="lower")
        powers = np.minimum(powers, _LOUDEST * decile)
    return float(np.average(powers, weights=sizes))


def _is_squashed(output: Output) -> bool:
    return bool(output.origins & {"Sigmoid", "Softmax"}) and output.values().max(initial=0) <= 1


class Numbers(OutputRule):
    """Noise power over signal power. A quiet or loud sample is held against its own."""

    kind = "numbers"
    loss_limit = 10 ** (-INACCURATE_DB / 10)
    is_divisible = True

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        self._typical = _usual_power(output)
        least = _SCORE_STEP**2 * _is_squashed(output)
        self._varying = _varying_share(_quantities(output), least)
        self._signal_share = min(1.0, _SIGNAL_PER_VARIATION * self._varying)
        values = output.values()
        self._is_void = output.is_float and bool(values.size and np.isnan(values).all())
        is_linear = bool(output.origins) and output.origins <= PRODUCTS and output.ndim == 2
        self._may_be_logits = is_linear and output.is_float and not output.is_stated

    @classmethod
    def recognizes(cls, output: Output) -> bool:
        return True

    def measure(self, pair: Pair) -> dict[str, Tally]:
        want, got = without_fills(pair.want, pair.got)
        if self._is_void and not want.any():
            return {}
        want = want.astype(np.float64)
        noise = pair.total(np.square(want - got))
        signal = pair.total(np.square(want))
        usual = self._typical * pair.total(np.ones(want.shape, bool))
        is_steady = (pair.total(want != 0) >= _FEWEST_VALUES) & (signal > _SILENT * usual)
        is_unusual = (signal * _USUAL_SPREAD < usual) | (signal > usual * _USUAL_SPREAD)
        is_loud = signal > usual * _LOUDEST**2
        signal = np.where((is_steady & is_unusual) | is_loud, signal, usual) * self._signal_share
        loss = np.divide(noise, signal, out=np.sign(noise), where=signal > 0)
        tallies = {"loss": (loss, np.ones(pair.samples))}
        if self._may_be_logits and want.ndim == 2 and want.shape[1] > 1:
            tallies["same_largest"] = pair.mean(pair.want.argmax(1) == pair.got.argmax(1))
        return tallies

    def derive(self, means: dict[str, Array]) -> dict[str, Array]:
        sqnr = -10 * np.log10(np.maximum(means["loss"], 10 ** (-EXACT_DB / 10)))
        return {**means, "sqnr_db": sqnr}

    def describe(self, figures: Mapping[str, Figure]) -> str:
        text = f"the SQNR in dB is {figures['sqnr_db']:.1f}"
        if self._signal_share < 1:
            text += " without most of the mean"
        if super().decide(figures) == "accurate" and self._fails_as_logits(figures):
            same = figures["same_largest"]
            text += f", but if it holds logits (state its kind), top-1 agrees on {same:.1%}"
        return text

    def _fails_as_logits(self, figures: Mapping[str, Figure]) -> bool:
        same = figures.get("same_largest")
        return bool(same and same.value < _DOUBTED_TOP_1 and figures["loss"].value > ACCURATE_LOSS)

    def decide(self, figures: Mapping[str, Figure]) -> Word:
        word = super().decide(figures)
        noise = figures["loss"].value * self._signal_share
        is_doubted = noise > _DOUBTED_NUMBERS * self._varying or self._fails_as_logits(figures)
        return "unverified" if word == "accurate" and is_doubted else word


class Embedding(OutputRule):
    """Directions. The loss is the squared distance between unit vectors."""

    kind = "embedding"
    loss_limit = 2 * (1 - 0.97)

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        rows = output.rows().astype(np.float64)
        lengths = np.linalg.norm(rows, axis=1)
        is_real = np.isfinite(lengths) & (lengths > 0)
        self._varying = _varying_share(rows[is_real] / lengths[is_real, None])
        self._signal_share = min(1.0, _SIGNAL_PER_VARIATION * self._varying)

    @classmethod
    def recognizes(cls, output: Output) -> bool:
        if not output.is_float or output.ndim < 2:
            return False
        if output.examples[0].shape[-1] < _NARROWEST_EMBEDDING:
            return False
        is_signed = output.examples[0].min() < 0
        lengths = (np.linalg.norm(example, axis=-1) for example in output.examples)
        is_unit = is_signed and all(np.allclose(each, 1, atol=2e-3) for each in lengths)
        return is_unit or output.origins == {NORMALIZATION}

    def measure(self, pair: Pair) -> dict[str, Tally]:
        want, got = (rows_of(tensor, -1).astype(np.float64) for tensor in (pair.want, pair.got))
        lengths = [np.sqrt(np.einsum("rc,rc->r", rows, rows))[:, None] for rows in (want, got)]
        gap = want / np.maximum(lengths[0], 1e-300) - got / np.maximum(lengths[1], 1e-300)
        distance = np.where(lengths[1][:, 0] == 0, 2, np.einsum("rc,rc->r", gap, gap))
        return {"loss": pair.mean(distance / self._signal_share, lengths[0][:, 0] > 0)}

    def derive(self, means: dict[str, Array]) -> dict[str, Array]:
        return {**means, "cosine": np.maximum(1 - means["loss"] * self._signal_share / 2, -1)}

    def describe(self, figures: Mapping[str, Figure]) -> str:
        text = f"the cosine is {figures['cosine']:.4f}"
        if self._is_doubted(figures):
            text += f", against {1 - self._varying:.4f} between unrelated samples,"
        return text

    def _is_doubted(self, figures: Mapping[str, Figure]) -> bool:
        distance = figures["loss"].value * self._signal_share
        return _DOUBTED_EMBEDDINGS * self._varying < distance <= self.loss_limit

    def decide(self, figures: Mapping[str, Figure]) -> Word:
        word = super().decide(figures)
        return "unverified" if word == "accurate" and self._is_doubted(figures) else word
