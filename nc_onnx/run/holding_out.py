"""Keep some samples from the algorithms, so that verification can tell if they overfit."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.data import Samples
from nc_onnx.errors import ModelError
from nc_onnx.graph.loading import copy_model
from nc_onnx.graph.normalize import normalize
from nc_onnx.graph.spill import is_huge
from nc_onnx.interface.signature import Signature
from nc_onnx.measure.judge import runs_by_block
from nc_onnx.measure.overfitting import FEWEST_HELD_OUT
from nc_onnx.measure.rules.base import samples_in
from nc_onnx.measure.verdict import FEWEST_SAMPLES
from nc_onnx.ops.layers import LayerKind, find_layers
from nc_onnx.precision.sizes import Sizes
from nc_onnx.runtime.session import RuntimeOptions, Session

_HOLD_OUT_ONE_IN = 16
_MOST_HELD_OUT = 64
# With fewer batches than this, a whole one would be too great a loss to the fit.
_FEWEST_BATCHES = 4
# A layer that gets this many rows from each sample is little flattered by its fit. Judgement.
_MANY_ROWS = 64


@dataclass(frozen=True)
class Split:
    """A model's samples, and which of them are kept for verification."""

    samples: Samples
    #: The places in `samples` of the batches that no algorithm sees.
    held_out: tuple[int, ...] = ()
    #: If the user's batches were divided, the number of the one that each of `samples` is from.
    origins: tuple[int, ...] | None = None

    @property
    def seen(self) -> Samples:
        """The batches that the algorithms may see."""
        if not self.held_out:
            return self.samples
        return self.samples.subset(n for n in range(len(self.samples)) if n not in self.held_out)

    @property
    def unseen(self) -> Samples | None:
        return self.samples.subset(self.held_out) if self.held_out else None


def hold_out(samples: Samples, model: ir.Model, options: RuntimeOptions) -> Split:
    """Keep about one row in 16 from fitting: whole batches if there are enough, and else rows.

    Args:
        samples: All of the user's samples.
        model: The float model.
        options: How to run it, to see its layers' rows and whether it takes a part of a batch.
    """
    batches = len(samples)
    signature = Signature(model)
    if batches >= _FEWEST_BATCHES:
        # A model that wrote its own windows did so for verification as much as for fitting.
        fewest = FEWEST_SAMPLES if samples.written else FEWEST_HELD_OUT
        batch_size = samples_in(samples[0], signature)
        count = _held_out_of(batches, math.ceil(fewest / batch_size))
        usual = _held_out_of(batches, 1)
        # Where fitting has rows to spare, more held-out samples would only cost it accuracy.
        if count > usual and not samples.written:
            has_many = _fewest_rows(model, samples[0], options) >= _MANY_ROWS * batch_size
            count = usual if has_many else count
        count = min(count, _MOST_HELD_OUT)
        return Split(samples, tuple((2 * n + 1) * batches // (2 * count) for n in range(count)))
    rows = [samples_in(feed, signature) for feed in samples]
    if sum(rows) < FEWEST_SAMPLES:  # No verdict can come of so few, so the fit may have them all.
        return Split(samples)
    split = _by_rows(samples, signature, rows)
    if split is not None and split.unseen is not None:
        # An axis may be declared free and not be, as when other inputs index its rows.
        with contextlib.suppress(ModelError):
            if not runs_by_block(model):
                session = Session(model, options)
                for feed in split.samples:
                    session.run(feed)
            return split
    return Split(samples, (batches - 1,) if batches > 1 else ())


def _fewest_rows(model: ir.Model, feed: Mapping[str, Any], options: RuntimeOptions) -> float:
    """The fewest rows that any layer multiplies for a batch. A dense head gets one a sample."""
    # Only normalising shows every layer. A huge model is spared that, and a run.
    may_run = not is_huge(model)
    if may_run:
        normalize(model := copy_model(model))
    sizes = Sizes(model, feed, options, may_run=may_run)
    products = (x for x in find_layers(model) if x.kind in (LayerKind.CONV, LayerKind.LINEAR))
    return min((sizes.count(layer.output) / layer.rows for layer in products), default=0)


def _held_out_of(total: int, needed: int) -> int:
    """One in 16 of `total`, or up to a quarter if it takes that to reach `needed`."""
    return max(total // _HOLD_OUT_ONE_IN, min(needed, total // _FEWEST_BATCHES))


def _by_rows(samples: Samples, signature: Signature, rows: list[int]) -> Split | None:
    """Cut the last rows off each batch, or return None if the model takes only whole batches."""
    if signature.lead is None or signature.batch_size is not None:
        return None
    total = sum(rows)
    wanted = _held_out_of(total, FEWEST_SAMPLES)
    seen = []
    unseen = {}
    for number, (feed, count) in enumerate(zip(samples, rows, strict=True)):
        kept = max(1, count * (total - wanted) // total)
        seen.append(_part(feed, signature, count, slice(kept)))
        if kept < count:
            unseen[number] = _part(feed, signature, count, slice(kept, None))
    feeds = [*seen, *unseen.values()]
    divided = samples.with_feeds(feeds)
    return Split(divided, tuple(range(len(seen), len(feeds))), (*range(len(seen)), *unseen))


def _part(feed: Mapping[str, Any], signature: Signature, count: int, rows: slice) -> dict[str, Any]:
    """These rows of a batch of `count`. An input that all rows share stays whole."""
    part = dict(feed)
    for name, value in feed.items():
        spec = signature.inputs.get(name)
        if spec and signature.has_rows(spec) and isinstance(value, np.ndarray):
            axis = spec.batch_axis
            if value.shape[axis : axis + 1] == (count,):
                part[name] = np.ascontiguousarray(value[(*[slice(None)] * axis, rows)])
    return part
