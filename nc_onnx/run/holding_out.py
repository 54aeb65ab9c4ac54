"""Keep some samples from the algorithms, so that verification can tell if they overfit."""

from __future__ import annotations

from dataclasses import dataclass

from nc_onnx.data import Samples

_HOLD_OUT_ONE_IN = 16
_MOST_HELD_OUT = 64
_FEWEST_BATCHES = 4


@dataclass(frozen=True)
class Split:
    """A model's samples, and which of them are kept for verification."""

    samples: Samples
    #: The places in `samples` of the batches that no algorithm sees.
    held_out: tuple[int, ...] = ()

    @property
    def seen(self) -> Samples:
        """The batches that the algorithms may see."""
        if not self.held_out:
            return self.samples
        return self.samples.subset(n for n in range(len(self.samples)) if n not in self.held_out)

    @property
    def unseen(self) -> Samples | None:
        return self.samples.subset(self.held_out) if self.held_out else None


def hold_out(samples: Samples) -> Split:
    """Keep one batch in 16 from fitting, evenly spaced."""
    batches = len(samples)
    if batches < _FEWEST_BATCHES:
        return Split(samples)
    count = max(1, min(_MOST_HELD_OUT, batches // _HOLD_OUT_ONE_IN))
    return Split(samples, tuple((2 * n + 1) * batches // (2 * count) for n in range(count)))
