"""What the outputs' figures come to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nc_onnx.measure.closeness import EXACT_DB
from nc_onnx.measure.figures import OutputReport

INACCURATE_DB = 15.0
# A NaN output counts as this many times the signal, so that losses stay finite and sortable.
_WORST = 1e6
_LOW_AGREEMENT = 0.9


@dataclass(frozen=True)
class Verdict:
    """How close a model is. A decoder's caches are listed, and not judged."""

    outputs: Sequence[OutputReport]

    @property
    def _judged(self) -> list[OutputReport]:
        return [output for output in self.outputs if not output.is_cache]

    @property
    def loss(self) -> float:
        """The worst output's noise over its signal, in power, or its share of unequal elements."""
        return max(map(_loss, self._judged))

    @property
    def sqnr_db(self) -> float | None:
        """The lowest SQNR. Outputs of variable length count only if all are such."""
        measured = [(o.variable_length, o.sqnr_db) for o in self._judged if o.sqnr_db is not None]
        return min(measured)[1] if measured else None

    @property
    def inaccurate(self) -> list[OutputReport]:
        """The outputs that are far from the float model's, those with the lowest SQNR first."""
        found = filter(_is_inaccurate, self._judged)
        return sorted(found, key=lambda o: INACCURATE_DB if o.sqnr_db is None else o.sqnr_db)

    @property
    def unsettled(self) -> list[OutputReport]:
        """The outputs of variable length that differ, but may well list the same things."""
        lists = (o for o in self._judged if o.variable_length and not _is_inaccurate(o))
        return [o for o in lists if o.float_length != o.quantized_length or _differs(o)]


def _loss(output: OutputReport) -> float:
    wanted, found = output.float_length or 0, output.quantized_length or 0
    if output.sqnr_db is not None:
        error = 0.0 if output.sqnr_db >= EXACT_DB else 10 ** (-output.sqnr_db / 10)
    else:
        error = float(wanted > 0) if output.agreement is None else 1 - output.agreement
    # A detector's outputs are also wrong by the items that they lose or gain.
    return min(max(error, abs(found - wanted) / max(wanted, 1)), _WORST)


def _differs(output: OutputReport) -> bool:
    if output.sqnr_db is not None:
        return output.sqnr_db < INACCURATE_DB
    return output.agreement is not None and output.agreement < _LOW_AGREEMENT


def _is_inaccurate(output: OutputReport) -> bool:
    if not output.variable_length:
        return _differs(output)
    shorter, longer = sorted((output.float_length or 0, output.quantized_length or 0))
    return longer > 2 * shorter
