"""Check whether a model with run-time scales gets worse when many samples share a batch."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.errors import ModelError
from nc_onnx.measure.judge import Judge
from nc_onnx.measure.rules.base import samples_in
from nc_onnx.measure.verdict import Verdict
from nc_onnx.ops.quantized import has_dynamic_scales
from nc_onnx.runtime.session import Session

# Batches with fewer rows than the first number are joined into one of at most the second.
_REALISTIC_BATCH = (32, 256)


def in_one_batch(
    judge: Judge, sessions: Sequence[Session], model: ir.Model, room: int
) -> Verdict | None:
    """The verdict with the samples joined into one batch, or None if that would show nothing.

    A run-time scale may span a whole batch, so that one loud sample coarsens the others.

    Args:
        judge: It has the samples, and the float model's outputs for each alone.
        sessions: Those of the float model and of the quantized one.
        model: The quantized model.
        room: How many batches verification can afford.
    """
    signature = judge.signature
    first = judge.samples[0]
    rows = samples_in(first, signature)
    is_free = signature.lead and not signature.batch_size and not signature.lead.batch_axis
    if not is_free or rows >= _REALISTIC_BATCH[0] or any(judge.links):
        return None
    if not has_dynamic_scales(model):
        return None

    def shapes(feed: Mapping[str, Any]) -> list[Any]:
        return [(name, getattr(value, "shape", None)) for name, value in feed.items()]

    alike = [number for number, feed in enumerate(judge.samples) if shapes(feed) == shapes(first)]
    batches = alike[: min(_REALISTIC_BATCH[1] // rows, room // 4)]
    if len(batches) < 2 or not all(isinstance(value, np.ndarray) for value in first.values()):
        return None
    with contextlib.suppress(ModelError):  # A batch axis may be declared free and not be.
        verdict = judge.verdict_in_one_batch(sessions[1], batches)
        if verdict is None or verdict.loss <= judge.criteria.max_loss:
            return verdict
        # The float model may itself mix its rows, or draw other random numbers for them.
        control = judge.verdict_in_one_batch(sessions[0], batches)
        return verdict if control is not None and control.loss < verdict.loss / 100 else None
    return None
