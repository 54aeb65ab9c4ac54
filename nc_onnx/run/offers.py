"""Measure what a rewrite would gain that needs the user's word, and suggest it in the report."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from nc_onnx.data import Samples
from nc_onnx.errors import ModelError
from nc_onnx.interface.signature import InputRole, Signature
from nc_onnx.measure.timing import latencies
from nc_onnx.report.model import Report
from nc_onnx.run.candidate import Candidate
from nc_onnx.runtime.emulation import Runtime

# The gain is measured on a batch of this many samples, as a server would pad them.
_ROWS = 8
# Timing on a busy machine is no finer than this.
_LEAST_GAIN = 1.1


def record_offers(report: Report, candidate: Candidate, runtime: Runtime) -> None:
    """Time each of the candidate's offers against it, and suggest those that are faster."""
    if not candidate.offers or candidate.split is None:
        return
    feed = _padded_batch(candidate.split.samples, Signature(candidate.model))
    for offer in candidate.offers:
        # A batch axis may be declared free and not be.
        with contextlib.suppress(ModelError):
            sessions = [runtime.open(model) for model in (candidate.model, offer.build())]
            now, then = latencies(sessions, feed, 3)
            if now >= _LEAST_GAIN * then:
                gain = f"{now / then:.2f} times as fast on a padded batch of the samples"
                report.suggestions.append(f"{offer.sentence}. That was {gain}.")


def _padded_batch(samples: Samples, signature: Signature) -> Mapping[str, Any]:
    """The first batch or, if that is a single text, several texts padded to the longest."""
    first = samples[0]
    is_text = all(np.ndim(array) == 2 and len(array) == 1 for array in first.values())
    if not is_text or signature.batch_size or not signature.with_role(InputRole.MASK):
        return first
    feeds = list(itertools.islice(samples, _ROWS))
    batch = {}
    for name in first:
        rows = [feed[name] for feed in feeds]
        longest = max(row.shape[1] for row in rows)
        batch[name] = np.concatenate([np.pad(x, [(0, 0), (0, longest - x.shape[1])]) for x in rows])
    return batch
