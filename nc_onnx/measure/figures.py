"""What a measurement finds, as plain data."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

#: Above this, a layer differs from float by no more than the order of a sum can explain.
UNQUANTIZED_DB = 90.0
_WORST_SHOWN = 6

Word = Literal["accurate", "inaccurate", "unverified"]


@dataclass(frozen=True)
class Figure:
    """A measured value, its 95% interval from resampling, and its value on the worst sample."""

    value: float
    low: float
    high: float
    worst: float | None = None

    def __format__(self, spec: str) -> str:
        if math.isclose(self.low, self.high):  # as for one sample, which resampling cannot vary
            return format(self.value, spec)
        low, high = (format(bound, spec).removesuffix("%") for bound in (self.low, self.high))
        dash = " to " if low.startswith("-") else "\N{EN DASH}"
        return f"{self.value:{spec}} ({low}{dash}{high})"


@dataclass(frozen=True)
class Finding:
    """What the rule for its `kind` finds of an output, of a part of one, or of several together."""

    output: str
    kind: str
    verdict: Word
    #: The task's figure, in words.
    summary: str
    figures: dict[str, Figure]
    #: The batch that holds the sample with the highest loss, counted from 0 in the data given.
    worst_batch: int = 0
    #: What the output was taken for, in words, and why: "assumed", "stated" or "from config.json".
    task: str = ""
    basis: str = ""
    #: Where another reading of the output comes to another verdict: what it finds, and the remedy.
    doubt: str = ""


@dataclass(frozen=True)
class Check:
    """The findings on one group of samples."""

    #: "all", "held out", "seen in fitting" or "in one batch".
    group: str
    samples: int
    verdict: Word
    reason: str
    findings: list[Finding]
    #: The tolerance that they were held to.
    tolerance: float | None = None


@dataclass(frozen=True)
class OutputReport:
    """How close one output is to the float model's, pooled over the samples.

    An output that is not floating point has only `agreement`, the share of equal elements.
    """

    name: str
    sqnr_db: float | None = None
    cosine: float | None = None
    agreement: float | None = None
    #: For an output whose length depends on the data, such as a detector's boxes: how many values
    #: each model gave. The figures above then cover only the batches where the lengths agree.
    float_length: int | None = None
    quantized_length: int | None = None
    #: State that is fed back, such as a decoder's keys. It is judged through the other outputs.
    is_cache: bool = False

    @property
    def variable_length(self) -> bool:
        return self.float_length is not None


@dataclass(frozen=True)
class FloatConstant:
    """A large constant that quantization left as it was, and the first node that reads it."""

    name: str
    node: str
    op_type: str
    bytes: int


@dataclass(frozen=True)
class InputDistribution:
    """A layer's float input: counts of non-zero values in equal bins from `low` to `high`.

    The other fields are None unless the input is quantized with a fixed scale.
    """

    low: float
    high: float
    counts: list[int]
    clip_low: float | None = None
    clip_high: float | None = None
    step: float | None = None
    #: The share of values that lie outside the clipping range.
    clipped: float | None = None


@dataclass(frozen=True)
class LayerErrorReport:
    """The SQNR at one layer's output. Both figures are None if `note` says it has none."""

    name: str
    #: With this layer alone quantized, and fed the float model's input.
    own_sqnr_db: float | None = None
    #: In the whole quantized model.
    accumulated_sqnr_db: float | None = None
    #: Kept for the worst layers only.
    input: InputDistribution | None = None
    note: str = ""
    #: For the worst layers: the form that the ladder would raise it to.
    safer_form: str = "fp32"


def own_db(entry: LayerErrorReport) -> float:
    return UNQUANTIZED_DB if entry.own_sqnr_db is None else entry.own_sqnr_db


def worst_layers(errors: list[LayerErrorReport]) -> list[LayerErrorReport]:
    """The few layers with the most error of their own, worst first."""
    return sorted((e for e in errors if own_db(e) < UNQUANTIZED_DB), key=own_db)[:_WORST_SHOWN]
