"""Find out whether the rows of a batch are samples, or the steps of one sequence.

An input may give time first, with nothing in the graph to say so. Samples do not affect each other
and steps do, so the float model's behaviour tells them apart.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nc_onnx.errors import ModelError
from nc_onnx.measure.doubts import Doubt
from nc_onnx.measure.judge import Judge
from nc_onnx.measure.rules.base import samples_in
from nc_onnx.measure.verdict import FEWEST_SAMPLES
from nc_onnx.runtime.session import Session

# A change of over this share of an output's deviation is more than rounding.
_NOTICEABLE = 0.05


def linked_rows(judge: Judge, floats: Session) -> Iterator[Doubt]:
    """Yield a doubt if each batch is one sequence, and there are too few of them.

    Args:
        judge: The judge, with its samples.
        floats: The float model.
    """
    lead = judge.signature.lead
    feed = judge.samples[0]
    count = samples_in(feed, judge.signature)
    if lead is None or count < 2 or len(judge.samples) >= FEWEST_SAMPLES:
        return
    given = feed[lead.name]
    # A table beside other inputs may hold the nodes of a graph, each with an answer of its own.
    may_be_nodes = given.ndim == 2 and len(judge.signature.essential) > 1
    if may_be_nodes or "batch" in lead.batch_name.lower():
        return
    half = count // 2
    changed = given.take([*range(count - half, count), *range(half, count)], lead.batch_axis)
    try:
        are_linked = _later_rows_change(judge, floats, {**feed, lead.name: changed}, count)
    except ModelError:  # Other inputs describe the rows, and no longer fit them.
        return
    # Random operators change the answers whatever the input is.
    if are_linked and not _later_rows_change(judge, floats, feed, count):
        yield Doubt(
            f"the entries along axis {lead.batch_axis} of {lead.name!r} affect each other, like "
            f"the steps of one sequence: give {FEWEST_SAMPLES} batches or more"
        )


def _later_rows_change(judge: Judge, floats: Session, feed: Mapping[str, Any], count: int) -> bool:
    """Return whether `feed` gives other answers than the first batch did, in its second half."""
    runs = judge.float_outputs(0), judge.outputs_for(floats, feed)
    for part in judge.parts:
        before, after = map(part.take, runs)
        if before is None or after is None or before.shape != after.shape:
            continue
        if len(before) != count or not before.size or part.rule.aligns:
            continue
        before, after = before[count // 2 :], after[count // 2 :]
        if before.dtype.kind in "fiub":
            with np.errstate(all="ignore"):
                change = np.abs(after.astype(np.float64) - before).max()
                limit = _NOTICEABLE * before.std(dtype=np.float64) + 1e-4 * np.abs(before).max()
            if change > limit:
                return True
    return False
