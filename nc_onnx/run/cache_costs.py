"""Measure what an int8 key/value cache gains and costs, against the same model with a float one."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.data.stepwise import LONG_CONTEXTS, StepwiseReader
from nc_onnx.errors import DataError, ModelError
from nc_onnx.fitting.integer_cache import (
    IntegerCache,
    integer_caches,
    with_float_cache,
    with_integer_caches,
)
from nc_onnx.interface.signature import Signature
from nc_onnx.measure.timing import latencies
from nc_onnx.report.content import CacheReport
from nc_onnx.runtime.emulation import Runtime
from nc_onnx.runtime.session import Session

_DECODING_ROUNDS = 7


class IntegerCacheSession(Session):
    """Takes the float model's feeds, for timing. A feed's cache is converted on its first run."""

    def __init__(self, session: Session, caches: list[IntegerCache]) -> None:
        self.output_names = session.output_names
        self._inner = session
        self._caches = caches
        self._given: Mapping[str, Any] = {}
        self._converted: Mapping[str, Any] = {}

    def run(self, feed: Mapping[str, Any], outputs: Sequence[str] | None = None) -> list[Any]:
        if feed is not self._given:
            self._given = feed
            self._converted = with_integer_caches(feed, self._caches)
        return self._inner.run(self._converted, outputs)


class _Generation(Session):
    """Reads a prompt, and from then on takes steps that write into the cache's own buffers.

    onnxruntime-genai decodes in that way. A plain run would copy the whole cache in every step,
    and so flatter the smaller one.
    """

    def __init__(self, session: Session, caches: list[IntegerCache], is_integer: bool) -> None:
        self._inner = session
        self._prompts = IntegerCacheSession(session, caches) if is_integer else session
        self._pasts = {cache.present: cache.past for cache in caches}
        self._caches: dict[str, Any] = {}
        self.is_decoding = False

    def run(self, feed: Mapping[str, Any], outputs: Sequence[str] | None = None) -> list[Any]:
        if self.is_decoding:
            self._inner.run_in_place({**feed, **self._caches}, self._pasts)
        else:
            presents = self._prompts.run(feed, list(self._pasts))
            self._caches = dict(zip(self._pasts.values(), presents, strict=True))
        return []


def cache_report(reference: ir.Model, model: ir.Model, runtime: Runtime) -> CacheReport | None:
    """Return the size and the speed of a model's int8 cache, or None if it has no such cache.

    Args:
        reference: The float model.
        model: The quantized model.
        runtime: Where to time it. If that says nothing of the target, only sizes are given.
    """
    inputs = Signature(reference).inputs
    caches = [cache for cache in integer_caches(model) if cache.past in inputs]
    if not caches:
        return None
    report = CacheReport(bytes_per_token=0, float_bytes_per_token=0)
    for cache in caches:
        spec = inputs[cache.past]
        values = (spec.fixed(1) or 0) * (spec.fixed(-1) or 0) or cache.scale.size
        report.bytes_per_token += values
        report.float_bytes_per_token += values * (spec.dtype.itemsize if spec.dtype else 1)
    reader = StepwiseReader.of(reference)
    if reader is None or not runtime.has_speed:
        return report
    sessions = (runtime.open_plain(each) for each in (model, with_float_cache(model, reference)))
    # The int8 cache leads, since `latencies` would repeat the long prompt if a later one is slower.
    lanes = [_Generation(each, caches, not number) for number, each in enumerate(sessions)]
    for tokens in LONG_CONTEXTS:
        with contextlib.suppress(ModelError, DataError):
            return _timed(report, lanes, reader, tokens)
    return report


def _timed(
    report: CacheReport, lanes: list[_Generation], reader: StepwiseReader, tokens: int
) -> CacheReport:
    """Return the report with the times to read a prompt of this many `tokens`, and to go on."""
    for lane in lanes:
        lane.is_decoding = False
    prompt_ms, float_prompt_ms = latencies(lanes, reader.feed(np.zeros(tokens)), 1)
    for lane in lanes:
        lane.is_decoding = True
    # The step takes the prompt's last place again, so that the buffers have room for it.
    step = reader.feed(np.zeros(1), past=tokens - 1)
    decode_ms, float_decode_ms = latencies(lanes, step, _DECODING_ROUNDS)
    return replace(
        report,
        tokens=tokens,
        prompt_ms=prompt_ms,
        float_prompt_ms=float_prompt_ms,
        decode_ms=decode_ms,
        float_decode_ms=float_decode_ms,
    )
