"""Vectors whose direction is the result: embeddings for search, and features for other models."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from nc_onnx.interface.signature import InputRole
from nc_onnx.measure.figures import Figure, Word
from nc_onnx.measure.origins import NORMALIZATION, is_pooled_normalization
from nc_onnx.measure.rules.base import Measurements, Output, OutputRule, Pair, Tally, rows_of
from nc_onnx.numerics.grid import Array

#: The ways in which the vectors of a sample's tokens become one, and their names in a reason.
POOLINGS = {"mean": "the mean of the tokens", "first": "the first token", "last": "the last token"}

_NARROWEST = 16
# Variation under this share of the power is rounding.
_SILENT = 1e-10
# A direction that all features share tells little, so the signal is at most ten times the rest.
_SIGNAL_PER_VARIATION = 10
# A sample's neighbours are the nearest twelfth of the others, and ten at most. The share that noise
# displaces then depends little on how many samples there are.
_SAMPLES_PER_NEIGHBOUR = 12
_MOST_NEIGHBOURS = 10
# More samples than this search in groups of about this size, so that time grows in proportion.
_LARGEST_GROUP = 512
# A near tie, in tolerances: of the deviation of the similarities, and of the distance from the last
# neighbour to the one at twice its rank. The two agree for normal similarities, and the second is
# the smaller within clusters.
_TIE_OF_DEVIATION = 2.0
_TIE_OF_DISTANCE = 6.0
# Noise displaces neighbours in proportion to its size against what varies between samples. With
# this factor, a search stops where about 8% change, two thirds of them at near ties.
_LOSS_PER_NOISE = 2.0
# Training shaped only the pooling that a model is meant for. By another, similarities lie closer
# together, and neighbours change more easily.
_LEEWAY_OF_OTHER_POOLING = 1.2


def _units(rows: Array) -> Array:
    rows = rows.astype(np.float64)
    units: Array = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)
    return units


def _distances(want: Array, got: Array) -> Array:
    """Return the squared distances between unit vectors. One that is zero is unrelated to any."""
    distances: Array = np.where(got.any(1) | ~want.any(1), np.square(want - got).sum(1), 2)
    return distances


def _variation(units: Array) -> float:
    """Return the power of unit vectors without their mean, or 0 if they do not show it."""
    units = units[np.isfinite(units).all(1) & units.any(1)]
    variation = float(units.var(0, ddof=1).sum()) if len(units) > 1 else 0.0
    return variation if variation > _SILENT else 0.0


class Features(OutputRule):
    """A vector for each token or patch, which another model reads. Their cosines are judged."""

    kind = "features"
    loss_limit = 2 * (1 - 0.97)

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        if output.ndim < 2:
            raise TypeError("that takes a vector for each sample")
        self._signal = min(1.0, _SIGNAL_PER_VARIATION * _variation(_units(output.rows())) or 1)

    @property
    def task(self) -> str:
        return "features for another model"

    @classmethod
    def recognizes(cls, output: Output) -> bool:
        if not output.is_float or output.ndim < 2 or output.shape[-1] < _NARROWEST:
            return False
        is_signed = output.examples[0].min() < 0
        lengths = (np.linalg.norm(example, axis=-1) for example in output.examples)
        is_unit = is_signed and all(np.allclose(each, 1, atol=2e-3) for each in lengths)
        return is_unit or output.origins == {NORMALIZATION}

    def measure(self, pair: Pair) -> Measurements:
        want = _units(rows_of(pair.want, -1))
        distances = _distances(want, _units(rows_of(pair.got, -1)))
        is_real = np.asarray(want.any(1))
        return {
            "loss": pair.mean(distances / self._signal, is_real),
            "cosine": pair.mean(1 - distances / 2, is_real),
        }

    def describe(self, figures: Mapping[str, Figure]) -> str:
        return f"the cosine with float's vectors is {figures['cosine']:.4f}"


class Embedding(Features):
    """One vector for each sample, by which users search. Its neighbours among the samples count."""

    kind = "embedding"
    counts = "the nearest neighbours stay the same for"
    predicts = 1
    option = "pooling"

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        self._pooling = output.pooling or "mean"
        self._variation = _variation(_pooled_examples(output, self._pooling)) or 1.0

    @property
    def task(self) -> str:
        if self.output.ndim == 2:
            return "embeddings for search"
        return f"embeddings for search by {POOLINGS[self._pooling]}"

    @classmethod
    def recognizes(cls, output: Output) -> bool:
        is_pooled = output.ndim == 2 and is_pooled_normalization(output.value)
        is_wide = output.is_float and output.shape[-1] >= _NARROWEST
        return (is_pooled and is_wide) or (output.ndim <= 3 and super().recognizes(output))

    @classmethod
    def layouts(cls, output: Output) -> list[Output]:
        if output.pooling or output.ndim <= 2:
            return [output]
        # A first token that hears nothing of the others is the same in every text. The model is
        # then causal, and only its last token has seen all.
        token = "first" if _variation(_pooled_examples(output, "first")) else "last"
        # Encoders of text mostly serve by their mean, and those of pictures by their class token.
        reads_pictures = bool(output.picture_channels)
        likelier, other = (token, "mean") if reads_pictures else ("mean", token)
        loosely = _LEEWAY_OF_OTHER_POOLING * output.tolerance
        return [
            replace(output, pooling=likelier),
            replace(output, pooling=other, tolerance=loosely),
        ]

    def measure(self, pair: Pair) -> Measurements:
        tokens = super().measure(pair)
        owners = pair.owners_of(rows_of(pair.want, -1))
        want, got = (
            _pooled(rows_of(tensor, -1), owners, pair.samples, self._pooling)
            for tensor in (pair.want, pair.got)
        )
        distances = _distances(want, got)
        counted = np.asarray(want.any(1), np.float64)
        # Users may read the tokens' vectors too, so the pooled one cannot cover for them.
        token_loss = tokens["loss"][0] / np.maximum(tokens["loss"][1], 1)
        loss = np.maximum(_LOSS_PER_NOISE * distances / self._variation, token_loss)
        measured = {
            "loss": (loss * counted, counted),
            "cosine": ((1 - distances / 2) * counted, counted),
            "token_loss": tokens["loss"],
        }
        if want.shape[1] != self.output.shape[-1]:
            return measured
        return {**measured, "want": want.astype(np.float32), "got": got.astype(np.float32)}

    def across(self, records: Mapping[str, Array]) -> dict[str, Tally]:
        kept = np.zeros(len(records["want"]))
        sought = np.zeros(len(kept))
        # Copies of a sample would be each other's neighbours whatever the model does.
        distinct = np.sort(np.unique(records["want"], axis=0, return_index=True)[1])
        distinct = distinct[records["want"][distinct].any(1)]
        if len(distinct) > 3:
            groups = -(-len(distinct) // _LARGEST_GROUP)
            for group in (distinct[start::groups] for start in range(groups)):
                vectors = [records[name][group].astype(np.float64) for name in ("want", "got")]
                held = _neighbours_held(vectors[0], vectors[1], self.tolerance)
                kept[group] = held.sum(1)
                sought[group] = held.shape[1]
        return {"agreement": (kept, sought)}

    def describe(self, figures: Mapping[str, Figure]) -> str:
        cosine = super().describe(figures)
        if "agreement" not in figures:
            return cosine
        if self.decide(figures) != super().decide(figures):
            return "the neighbours stay the same, and yet single vectors are far from float's"
        return (
            f"{OutputRule.describe(self, figures)}, with a cosine of {figures['cosine'].value:.4f}"
        )

    def decide(self, figures: Mapping[str, Figure]) -> Word:
        word = super().decide(figures)
        are_close = super().decide({"loss": figures["token_loss"]}) == "accurate"
        return "unverified" if word == "accurate" and not are_close else word


def _pooled(rows: Array, owners: Array, samples: int, pooling: str) -> Array:
    """Return one unit vector for each sample, given the sample that each row belongs to."""
    present, starts, counts = np.unique(owners, return_index=True, return_counts=True)
    vectors = np.zeros((samples, rows.shape[1]))
    if pooling == "mean":
        vectors[present] = np.add.reduceat(rows, starts, dtype=np.float64)
    else:
        vectors[present] = rows[starts if pooling == "first" else starts + counts - 1]
    return _units(vectors)


def _pooled_examples(output: Output, pooling: str) -> Array:
    """Return the unit vector of each sample in the float model's examples."""
    masks = [spec.name for spec in output.signature.with_role(InputRole.MASK)]
    vectors = []
    for example, feed in zip(output.examples, output.feeds, strict=True):
        if example.shape[-1] != output.shape[-1]:
            continue
        tokens = example.reshape(len(example), -1, example.shape[-1])
        fitting = [
            feed[name] > 0 for name in masks if np.shape(feed.get(name, ())) == tokens.shape[:2]
        ]
        is_real = fitting[0] if fitting and fitting[0].any() else np.ones(tokens.shape[:2], bool)
        vectors.append(_pooled(tokens[is_real], np.nonzero(is_real)[0], len(tokens), pooling))
    return np.concatenate(vectors)


def _neighbours_held(want: Array, got: Array, tolerance: float) -> Array:
    """Return whether each neighbour by `got` is one by `want`, as [samples, neighbours].

    One that the float model all but ties with its last neighbour is as good as that.
    """
    count = int(np.clip(round(len(want) / _SAMPLES_PER_NEIGHBOUR), 1, _MOST_NEIGHBOURS))
    similar, found = (vectors @ vectors.T for vectors in (want, got))
    for matrix in (similar, found):
        np.fill_diagonal(matrix, -np.inf)
    ranked = -np.sort(-similar, 1)[:, :-1]
    last = ranked[:, count - 1]
    by_deviation = _TIE_OF_DEVIATION * np.median(ranked.std(1))
    by_distance = _TIE_OF_DISTANCE * np.median(last - ranked[:, 2 * count - 1])
    least = last - tolerance * min(by_deviation, by_distance) - _SILENT
    chosen = np.argpartition(-found, count, 1)[:, :count]
    held: Array = np.take_along_axis(similar, chosen, 1) >= least[:, None]
    return held
