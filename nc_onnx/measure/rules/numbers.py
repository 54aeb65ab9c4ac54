"""Plain numbers, embeddings, and labels."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from nc_onnx.measure.closeness import EXACT_DB, without_fills
from nc_onnx.measure.figures import Figure
from nc_onnx.measure.origins import NORMALIZATION
from nc_onnx.measure.rules.base import LOSS_PER_CHANGE, Output, OutputRule, Pair, Tally, rows_of
from nc_onnx.numerics.grid import Array

INACCURATE_DB = 15.0
# The power of fewer values is too unsteady to divide by.
_FEWEST_VALUES = 8
_SILENT = 1e-10
# Samples within this factor of the usual power share it, so like samples give the pooled SQNR.
_USUAL_SPREAD = 4
_NARROWEST_EMBEDDING = 16
_BACKGROUND_SHARE = (0.75, 0.999)
_DECISIONS = frozenset(
    ("ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "Hardmax")
) | {"And", "Or", "Not"}


class Numbers(OutputRule):
    """Noise power over signal power. A quiet or loud sample is held against its own."""

    kind = "numbers"
    loss_limit = 10 ** (-INACCURATE_DB / 10)
    is_divisible = True

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        values = without_fills(output.values().astype(np.float64))[0]
        self._typical = float(np.mean(values**2)) if values.size else 0.0

    @classmethod
    def recognizes(cls, output: Output) -> bool:
        return True

    def measure(self, pair: Pair) -> dict[str, Tally]:
        want, got = without_fills(pair.want, pair.got)
        want = want.astype(np.float64)
        noise, signal = pair.total(np.square(want - got)), pair.total(np.square(want))
        usual = self._typical * pair.total(np.ones(want.shape, bool))
        is_steady = (pair.total(want != 0) >= _FEWEST_VALUES) & (signal > _SILENT * usual)
        is_unusual = (signal * _USUAL_SPREAD < usual) | (signal > usual * _USUAL_SPREAD)
        signal = np.where(is_steady & is_unusual, signal, usual)
        loss = np.divide(noise, signal, out=np.sign(noise), where=signal > 0)
        return {"loss": (loss, np.ones(pair.samples))}

    def derive(self, means: dict[str, Array]) -> dict[str, Array]:
        sqnr = -10 * np.log10(np.maximum(means["loss"], 10 ** (-EXACT_DB / 10)))
        return {**means, "sqnr_db": sqnr}

    def describe(self, figures: Mapping[str, Figure]) -> str:
        return f"the SQNR in dB is {figures['sqnr_db']:.1f}"


class Embedding(OutputRule):
    """Directions. The loss is the squared distance between unit vectors."""

    kind = "embedding"
    loss_limit = 2 * (1 - 0.97)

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
        return {"loss": pair.mean(distance, lengths[0][:, 0] > 0)}

    def derive(self, means: dict[str, Array]) -> dict[str, Array]:
        return {**means, "cosine": np.maximum(1 - means["loss"] / 2, -1)}

    def describe(self, figures: Mapping[str, Figure]) -> str:
        return f"the cosine is {figures['cosine']:.4f}"


def background_of(labels: Array) -> Array | None:
    """The label that nearly everything has, if there is one. The others are then the result."""
    found, counts = np.unique(labels, return_counts=True)
    is_dominant = _BACKGROUND_SHARE[0] < counts.max() / labels.size
    is_all = counts.max() / labels.size > _BACKGROUND_SHARE[1] and found[counts.argmax()] != 0
    return found[counts.argmax()] if is_dominant and not is_all else None


def marked(want: Array, got: Array, background: Array | None) -> Array | None:
    """Weights under which the share of equal labels is Dice's coefficient."""
    return None if background is None else (want != background) * 0.5 + (got != background) * 0.5


class Labels(OutputRule):
    """Decisions, which are equal or not."""

    kind = "labels"
    counts = "the labels agree on"

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        first = output.examples[0]
        is_map = first.dtype.kind in "fiu" and first[:1].size >= _FEWEST_VALUES
        self._background = background_of(output.values()) if is_map or first.dtype == bool else None

    @classmethod
    def recognizes(cls, output: Output) -> bool:
        dtype, is_decided = output.examples[0].dtype, bool(output.origins & _DECISIONS)
        if dtype.kind == "f":
            return is_decided and output.origins <= _DECISIONS
        if dtype.kind not in "iu" or is_decided:
            return True
        # Pixels and audio are narrow integers. Counts are numbers too.
        is_narrow = dtype.itemsize <= 2 and len(np.unique(output.values())) > 2
        is_rounded = bool(output.origins & {"Round", "Floor", "Ceil", "Shape", "Size", "ReduceSum"})
        return not (is_narrow or is_rounded)

    def measure(self, pair: Pair) -> dict[str, Tally]:
        weights = marked(pair.want, pair.got, self._background)
        return {"agreement": pair.mean(pair.want == pair.got, weights)}

    def derive(self, means: dict[str, Array]) -> dict[str, Array]:
        return {**means, "loss": LOSS_PER_CHANGE * (1 - means.get("agreement", np.ones(1))) ** 2}
