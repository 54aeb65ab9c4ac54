"""What a measurement finds, as plain data."""

from __future__ import annotations

from dataclasses import dataclass

#: Above this, a layer differs from float by no more than the order of a sum can explain.
UNQUANTIZED_DB = 90.0
_WORST_SHOWN = 6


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
    #: A decoder's keys or values. They matter only through the other outputs, so are not judged.
    is_cache: bool = False

    @property
    def variable_length(self) -> bool:
        return self.float_length is not None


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
