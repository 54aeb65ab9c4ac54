"""Pick the samples that a model is verified on, and say when they are too weak to rely on."""

from __future__ import annotations

import math
import pickle
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.choosing.effort import judged_batches
from nc_onnx.data import Samples, evenly
from nc_onnx.fitting.fitted import Fitted
from nc_onnx.interface.signature import Signature
from nc_onnx.measure.doubts import Doubt
from nc_onnx.measure.rules.base import samples_in
from nc_onnx.measure.verdict import FEWEST_SAMPLES, Verdict
from nc_onnx.precision.sizes import Sizes
from nc_onnx.run.holding_out import Split

#: Verification takes as many batches as this many multiply-adds allow.
WORK_BUDGET = 2e11
#: If only more samples can settle the verdict, it looks again, at this many times as many.
SECOND_LOOK = 4
# Comparing the outputs of a batch takes about as long as this, however small the model is.
_WORK_OF_ANY_BATCH = 2e8
# Repeated rows make an interval look narrower than it is. From this many distinct ones, the
# verdict hardly depends on that.
_ENOUGH_AMONG_REPEATS = 32


def affordable_batches(
    normalized: ir.Model,
    samples: Samples,
    signature: Signature,
    slowness: int = 1,
    counted_work: float = 0.0,
) -> int:
    """How many batches verification can afford. Work is counted, not timed, so a verdict repeats.

    Args:
        normalized: The float model, in its normalised form.
        samples: All of the samples.
        signature: The float model's.
        slowness: How many times slower than onnxruntime the target's runtime is on this machine.
        counted_work: The multiply-adds of a batch, if a fit has counted them in real runs. They
            are otherwise estimated, which cannot follow a length that depends on the data.
    """
    feeds = [samples[index] for index in sorted({0, len(samples) // 2, len(samples) - 1})]
    needed = math.ceil(FEWEST_SAMPLES / min(samples_in(feed, signature) for feed in feeds))
    if samples.written:  # A fifth of the room then goes to seen batches, and the rest to unseen.
        needed += needed // 4
    if len(samples) <= needed:
        return needed
    work = counted_work or _estimated_work(normalized, feeds)
    return max(int(WORK_BUDGET // max(_WORK_OF_ANY_BATCH, work * slowness)), needed)


def _estimated_work(normalized: ir.Model, feeds: list[dict[str, Any]]) -> float:
    """The multiply-adds for the feed of the middle size, by shape inference."""
    typical = sorted(feeds, key=lambda feed: sum(map(np.size, _arrays(feed))))[len(feeds) // 2]
    return Sizes(normalized, typical, None, may_run=False).multiply_adds(normalized)


def lacks_only_samples(verdict: Verdict, max_loss: float) -> bool:
    """Whether the loss is within its limit, and only the width of an interval leaves it open."""
    against = [finding for finding in verdict.findings if finding.verdict != "accurate"]
    is_open = all(finding.verdict == "unverified" and not finding.doubt for finding in against)
    return bool(against) and is_open and verdict.loss <= max_loss


def batches_to_search_on(split: Split, fitted: Fitted, signature: Signature) -> Samples:
    """As many of the batches that fitting saw as a search can afford to judge its models on.

    Those that verification will take come first, since the float model then runs once for both.

    Args:
        split: The model's samples.
        fitted: The fit that the search builds its models from.
        signature: The float model's.
    """
    count = judged_batches(fitted)
    if count >= len(split.seen):
        return split.seen
    seen = set(range(len(split.samples))).difference(split.held_out)
    room = affordable_batches(fitted.model, split.samples, signature, 1, fitted.work_per_batch)
    shared = evenly([n for n in Rows(split, signature).choose(room) if n in seen], count)
    others = evenly(sorted(seen.difference(shared)), count - len(shared))
    return split.samples.subset(sorted(shared + others))


def _arrays(feed: Mapping[str, Any]) -> list[np.ndarray]:
    return [value for value in feed.values() if isinstance(value, np.ndarray)]


def row_keys(feed: Mapping[str, Any], signature: Signature) -> list[int]:
    """A hash for each row of a batch, which is equal for equal rows."""
    count = samples_in(feed, signature)
    along_rows = []
    shared = []
    for name, value in sorted(feed.items()):
        spec = signature.inputs.get(name)
        axis = spec.batch_axis if spec else 0
        if isinstance(value, np.ndarray) and value.shape[axis : axis + 1] == (count,):
            along_rows.append(np.moveaxis(value, axis, 0))
        else:
            shared.append(value)
    common = hash(pickle.dumps(shared))
    return [hash((common, *(_content(each[row]) for each in along_rows))) for row in range(count)]


def _content(row: Any) -> bytes:
    array = np.asarray(row)
    return pickle.dumps(array.tolist()) if array.dtype.hasobject else array.tobytes()


class Rows:
    """The rows of a model's samples, told apart by their values."""

    def __init__(self, split: Split, signature: Signature) -> None:
        self._split = split
        self._keys = [row_keys(feed, signature) for feed in split.samples]
        held_out = set(split.held_out)
        seen_batches = [n for n in range(len(self._keys)) if n not in held_out]
        seen = {key for number in seen_batches for key in self._keys[number]}
        #: The held-out batches that are not mostly repeats of rows that fitting saw.
        self.unseen = [
            number
            for number in split.held_out
            if 2 * sum(key in seen for key in self._keys[number]) < len(self._keys[number])
        ]
        #: The batches with some row that no earlier one has. Those that fitting saw count first.
        self.fresh: set[int] = set()
        known: set[int] = set()
        for number in (*seen_batches, *split.held_out):
            if not known.issuperset(self._keys[number]):
                self.fresh.add(number)
                known.update(self._keys[number])

    def choose(self, room: int) -> list[int]:
        """At most `room` batches, each with some row that the others lack.

        Held-out batches come first, but some seen ones are always taken, to show the difference.
        """
        unseen = evenly([n for n in self.unseen if n in self.fresh], room - room // 4)
        seen = sorted(self.fresh.difference(self.unseen))
        return sorted(unseen + evenly(seen, room - len(unseen)))

    def doubts(self, chosen: Collection[int]) -> Iterator[Doubt]:
        """Why figures on these batches would say little of other inputs."""
        if self._split.samples.synthetic:
            # Noise lies outside the ranges that real data calibrated, so a good model can fail.
            yield Doubt("they are random and say little of real inputs", voids_failure=True)
        if (written := self._split.samples.written) and written.flaw:
            yield Doubt(written.flaw, voids_failure=True)
        keys = [key for number in chosen for key in self._keys[number]]
        distinct = len(set(keys))
        has_repeats = distinct < sum(map(len, self._keys))
        is_mostly_repeats = FEWEST_SAMPLES <= distinct < len(keys) / 2
        needed = _ENOUGH_AMONG_REPEATS if is_mostly_repeats else FEWEST_SAMPLES
        if distinct < needed:
            verb = "differs" if distinct == 1 else "differ"
            reason = f"only {distinct} of them {verb}, and it takes {needed} to tell"
            yield Doubt(reason, voids_failure=has_repeats and distinct < FEWEST_SAMPLES)
