"""Time a quantized model against its float original. Timings are reported, and never steer."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from nc_onnx.errors import NcOnnxError
from nc_onnx.graph.values import name_of
from nc_onnx.measure.origins import is_cache
from nc_onnx.runtime.data import Role, Signature, load_samples
from nc_onnx.runtime.session import Session

_MOST_ROUNDS = 15
# Rounds beyond those asked for go on for this long, which only quick models profit from.
_SPARE_SECONDS = 0.05


def timed(
    session: Session, feed: Mapping[str, Any], times: list[float], names: list[str] | None = None
) -> list[Any]:
    """The outputs. The milliseconds that they took are added to `times`."""
    start = time.perf_counter()
    outputs = session.run(feed, names)
    times.append(1000 * (time.perf_counter() - start))
    return outputs


def latencies(sessions: Sequence[Session], feed: Mapping[str, Any], rounds: int) -> list[float]:
    """Median milliseconds, the sessions taking turns so that they share the machine's noise."""
    times: list[list[float]] = [[] for _ in sessions]
    deadline = time.perf_counter() + _SPARE_SECONDS
    for number in range(_MOST_ROUNDS):
        if number >= rounds and time.perf_counter() > deadline:
            break
        for session, record in zip(sessions, times, strict=True):
            timed(session, feed, record)
    return [statistics.median(record) for record in times]


def decoding_step(
    model: ir.Model, prompt: Mapping[str, Any], outputs: Mapping[str, Any]
) -> Mapping[str, Any] | None:
    """The feed for one more token after `prompt`, which gave `outputs`, if the model takes one."""
    signature = Signature(model)
    if signature.tokens is None:
        return None
    past = [spec.name for spec in signature.with_role(Role.CACHE)]
    present = [outputs[name_of(value)] for value in model.graph.outputs if is_cache(value)]
    if len(past) != len(present):
        return None
    # Masks and positions are left out, to be derived for the new length.
    step = {
        name: value
        for name, value in prompt.items()
        if signature.inputs[name].role is None or name.startswith("encoder_")
    }
    step[signature.tokens.name] = prompt[signature.tokens.name][..., -1:]
    try:
        return load_samples([step | dict(zip(past, present, strict=True))], model, in_memory=True)[
            0
        ]
    except NcOnnxError:
        return None
