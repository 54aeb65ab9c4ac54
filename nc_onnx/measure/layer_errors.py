"""Measure each layer's own and accumulated error, by comparing the float and quantized graphs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.calibration.probe import Readings
from nc_onnx.calibration.sweep import Sweep
from nc_onnx.errors import NcOnnxError
from nc_onnx.graph.pieces import extract
from nc_onnx.graph.values import name_of
from nc_onnx.interface.padding import Padding
from nc_onnx.measure.channel_fit import ChannelFit
from nc_onnx.measure.figures import InputDistribution, LayerErrorReport, worst_layers
from nc_onnx.measure.matching import first_layers, match_layers
from nc_onnx.measure.spans import Span, find_span
from nc_onnx.numerics.grid import Array
from nc_onnx.numerics.summaries import Histogram
from nc_onnx.ops.layers import LayerKind
from nc_onnx.progress import track
from nc_onnx.runtime.emulation import Runtime, seeded
from nc_onnx.runtime.session import Session
from nc_onnx.runtime.spool import Spool

Feed = Mapping[str, Any]

_BLOCK_LAYERS = 8
_BLOCK_WEIGHTS = 1 << 25
_BINS = 64
# A rewrite such as SmoothQuant rescales channels, which must not count as error. If a factor for
# each channel gains the first of these, it is tried on the layer's input. If it gains the second on
# the output, the layer counts as rescaled.
_SUSPECTED_DB = 1.0
_RESCALED_DB = 6.0
_NOT_FOUND = "not matched: no node of the quantized model does the same work"
_DIFFERENT = "not matched: its tensors were rotated or rearranged"
_NOT_RUN = "not run on these samples"
_RESCALED = "channels were rescaled; measured after fitting a factor to each"


def measure_layers(
    reference: ir.Model,
    quantized: ir.Model,
    samples: Sequence[Feed],
    runtime: Runtime,
    origins: Mapping[str, str] | None,
) -> list[LayerErrorReport]:
    """Measure the error of each weighted layer.

    A layer's own error is measured on the float model's inputs, and its accumulated error on those
    that the quantized model gives it.

    Args:
        reference: The normalised float model.
        quantized: The quantized model, from any tool.
        samples: The feeds to run.
        runtime: Runs both models.
        origins: The original name of each renamed node, if `reference` is the very graph that was
            quantized. With None, a float rewrite may lie between the two models.

    Returns:
        An entry for each weighted node. Only the worst layers keep their input's distribution.
    """
    reference = seeded(reference)
    quantized = seeded(quantized)
    layers = first_layers(reference)
    kernels = match_layers(layers, quantized, origins)
    spans = [
        span
        for layer in layers
        if layer.name in kernels and (span := find_span(layer, kernels[layer.name]))
    ]
    results = {layer.name: LayerErrorReport(layer.name, note=_NOT_FOUND) for layer in layers}
    study = _Study(reference, quantized, samples, runtime, origins is not None)
    measured: set[str] = set()
    try:
        for block in track(list(_blocks(spans)), "Measuring layers"):
            with np.errstate(all="ignore"):
                entries = study.measure(block)
            results.update((entry.name, entry) for entry in entries)
            measured.update(entry.name for entry in entries)
    except NcOnnxError as error:
        # The quantized model and the rest of the report are still good, so this is only noted.
        for name in {span.layer.name for span in spans} - measured:
            results[name] = LayerErrorReport(name, note=f"not measured: {error}")
    finally:
        study.close()
    shown = {entry.name for entry in worst_layers(list(results.values()))}
    return [e if e.name in shown else replace(e, input=None) for e in results.values()]


def _blocks(spans: list[Span]) -> Iterator[list[Span]]:
    block: list[Span] = []
    for span in spans:
        is_full = len(block) >= _BLOCK_LAYERS or sum(s.layer.size for s in block) >= _BLOCK_WEIGHTS
        # Layers with one input stay together, or the later ones would recompute it.
        if is_full and (span.entry is not block[-1].entry or len(block) >= 2 * _BLOCK_LAYERS):
            yield block
            block = []
        block.append(span)
    if block:
        yield block


class _Study:
    """Runs both models a few layers at a time, so that memory does not grow with their size."""

    def __init__(
        self,
        reference: ir.Model,
        quantized: ir.Model,
        samples: Sequence[Feed],
        runtime: Runtime,
        same_tensors: bool,
    ) -> None:
        self._quantized = quantized
        self._samples = samples
        self._options = runtime.plain
        self._reference = reference
        self._may_differ = not same_tensors
        self._padding = Padding(reference)
        self._runtime = runtime
        self._sweeps = (
            Sweep(reference, samples, runtime.plain),
            Sweep(quantized, samples, runtime.options),
        )

    def close(self) -> None:
        for sweep in self._sweeps:
            sweep.close()

    def measure(self, block: list[Span]) -> list[LayerErrorReport]:
        spools = [Spool(in_memory=self._options.in_memory) for _ in block]
        try:
            wanted = [value for span in block for value in (span.layer.input, span.expected)]
            for readings in self._sweeps[0].advance(wanted):
                for span, spool in zip(block, spools, strict=True):
                    inputs, outputs = _read(readings, span.layer.input, span.expected)
                    spool.append({"inputs": inputs, "outputs": outputs})
            totals = self._accumulated(block, spools)
            return [
                self._entry(span, spool, *total)
                for span, spool, total in zip(block, spools, totals, strict=True)
            ]
        finally:
            for spool in spools:
                spool.close()

    def _accumulated(
        self, block: list[Span], spools: list[Spool]
    ) -> list[tuple[ChannelFit, ChannelFit]]:
        """Compare each layer's input and output in the whole quantized model with float's."""
        totals = [(ChannelFit(), ChannelFit()) for _ in block]
        taps = [span.output.value for span in block]
        taps += [span.input.value for span in block if self._may_rescale(span)]
        for index, readings in enumerate(self._sweeps[1].advance(taps)):
            sample = self._samples[index]
            for span, spool, (before, after) in zip(block, spools, totals, strict=True):
                stored = spool[index]
                inputs, outputs = _read(readings, span.input.value, span.output.value)
                for want, got in zip(stored["outputs"], outputs, strict=False):
                    self._add_output(after, span, want, got, sample)
                if self._may_rescale(span):
                    for want, got in zip(stored["inputs"], inputs, strict=False):
                        self._add_input(before, span, want, got, sample)
        return totals

    def _may_rescale(self, span: Span) -> bool:
        has_channels = span.layer.kind is not LayerKind.TABLE and _channel_axis(span) is not None
        return self._may_differ and has_channels

    def _add_input(self, total: ChannelFit, span: Span, want: Any, got: Any, sample: Feed) -> None:
        real = span.input.real(got)
        if span.input.scale is not None and want.shape == got.shape:
            # Clipping shrinks a channel too, and must not pass for a rewrite.
            inside = (got > span.input.dtype.min) & (got < span.input.dtype.max)
            want = want * inside
            real = real * inside
        self._add(total, span, want, real, sample)

    def _add_output(self, total: ChannelFit, span: Span, want: Any, got: Any, sample: Feed) -> None:
        got = span.output.real(got)
        if span.clamp is not None:
            want = np.clip(want, *span.clamp)
            got = np.clip(got, *span.clamp)
        self._add(total, span, want, got, sample)

    def _add(self, total: ChannelFit, span: Span, want: Any, got: Any, sample: Feed) -> None:
        if want.shape == got.shape and want.size:
            total.update(self._rows(span, want, sample), self._rows(span, got, sample))

    def _rows(self, span: Span, tensor: Array, sample: Feed) -> Array:
        axis = _channel_axis(span)
        if axis != 1 and tensor.ndim == 3:
            tensor = self._padding.strip(tensor, sample)
        if axis is None:
            return tensor.reshape(-1, 1)
        return np.moveaxis(tensor, axis, -1).reshape(-1, tensor.shape[axis])

    def _entry(
        self, span: Span, spool: Spool, before: ChannelFit, after: ChannelFit
    ) -> LayerErrorReport:
        name = span.layer.name
        if not any(tensor.size for stored in spool for tensor in stored["outputs"]):
            return LayerErrorReport(name, note=_NOT_RUN)
        try:
            own, seen = self._alone(span, spool, None)
            scaling = before.ratios(_SUSPECTED_DB)
            if scaling is not None:
                other = self._alone(span, spool, scaling)
                if self._fitted_db(other[0]) > self._fitted_db(own) + _SUSPECTED_DB:
                    own, seen = other
                else:
                    scaling = None
        except NcOnnxError as error:
            return LayerErrorReport(name, note=f"not measured: {error}")
        factors = own.factors(_RESCALED_DB) if self._may_differ else None
        if not own.rows or (self._may_differ and factors is None and own.unrelated):
            return LayerErrorReport(name, note=_DIFFERENT)
        return LayerErrorReport(
            name,
            round(own.sqnr_db(factors), 2),
            round(after.sqnr_db(factors), 2) if after.rows else None,
            _distribution(seen, span),
            "" if factors is None and scaling is None else _RESCALED,
        )

    @staticmethod
    def _fitted_db(total: ChannelFit) -> float:
        return total.sqnr_db(total.factors(_RESCALED_DB))

    def _float_runs(self, span: Span, stored: Feed, sample: Feed) -> list[tuple[Any, Any]]:
        """The float layer's input and output, for each time that it ran on one sample."""
        inputs = stored["inputs"]
        outputs = stored["outputs"]
        if not outputs or len(inputs) == len(outputs):
            return list(zip(inputs, outputs, strict=False))
        # The input comes from outside the layer's branch or loop, so the readings do not pair up.
        feeds = [{**sample, name_of(span.layer.input): tensor} for tensor in inputs]
        session = Session(extract(self._reference, [span.expected], feeds[0]), self._options)
        return [(tensor, session.run(feed)[0]) for tensor, feed in zip(inputs, feeds, strict=True)]

    def _alone(
        self, span: Span, spool: Spool, scaling: Array | None
    ) -> tuple[ChannelFit, Histogram]:
        """Run the quantized layer on the float model's inputs, each channel times `scaling`."""
        total = ChannelFit()
        seen = Histogram()
        session = None
        for sample, stored in zip(self._samples, spool, strict=True):
            for given, want in self._float_runs(span, stored, sample):
                if not given.size:
                    continue
                tensor = given if scaling is None else _scaled(given, scaling, _channel_axis(span))
                if tensor.dtype.kind == "f":
                    seen.update(self._rows(span, tensor, sample))
                feed = {**sample, name_of(span.entry): _as_entry(span, tensor)}
                session = session or self._runtime.open(
                    extract(self._quantized, [span.output.value], feed)
                )
                self._add_output(total, span, want, session.run(feed)[0], sample)
        return total, seen


def _read(readings: Readings, *values: ir.Value) -> list[list[Any]]:
    return [readings.get(name_of(value), []) for value in values]


def _channel_axis(span: Span) -> int | None:
    """The channel axis of the layer's input and output, if they agree on one."""
    layer = span.layer
    if layer.node.op_type in ("Conv", "ConvTranspose"):
        return 1
    is_product = layer.kind is LayerKind.LINEAR and layer.input_axis == -1
    return -1 if is_product or layer.kind is LayerKind.TABLE else None


def _scaled(tensor: Array, factors: Array, axis: int | None) -> Array:
    trailing = [1] * (tensor.ndim - 2) if axis == 1 else []
    return np.asarray(tensor * factors.astype(tensor.dtype).reshape(-1, *trailing))


def _as_entry(span: Span, tensor: Array) -> Array:
    if span.input.scale is not None and span.entry is span.input.value:
        return span.input.levels(tensor)
    dtype = span.entry.dtype
    return tensor if dtype is None else tensor.astype(dtype.numpy(), copy=False)


def _distribution(seen: Histogram, span: Span) -> InputDistribution | None:
    if not seen.usable:
        return None
    low = seen.low
    high = seen.high
    counts = np.diff(seen.count_below(np.linspace(low, high, _BINS + 1))).round()
    result = InputDistribution(low, high, counts.astype(int).tolist())
    if span.input.limits is None or span.input.scale is None:
        return result
    first, last = span.input.limits
    margin = span.input.scale / 2
    below, within, everything = seen.count_below(np.array([first - margin, last + margin, np.inf]))
    clipped = float((below + everything - within) / seen.counts.sum())
    return replace(result, clip_low=first, clip_high=last, step=span.input.scale, clipped=clipped)
