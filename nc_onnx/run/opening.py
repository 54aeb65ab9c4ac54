"""Open one float model, give it the interface that was asked for, and read samples for that."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from nc_onnx.data import Samples, VariedText, drain, load_samples, with_tokenizer
from nc_onnx.errors import DataError
from nc_onnx.fitting.garbage import collector_paused
from nc_onnx.fitting.settings import Settings
from nc_onnx.graph.axes import with_axes
from nc_onnx.graph.interface import TO_NHWC, use_channels_last, use_float32
from nc_onnx.graph.loading import copy_model
from nc_onnx.graph.source import Source
from nc_onnx.recording.reading import is_recording


@dataclass(frozen=True)
class Opened:
    """A float model in three stages. They are one object unless the settings change it."""

    #: As the user gave it, and as a recording knows it.
    original: ir.Model
    #: With its free axes fixed.
    fixed: ir.Model
    #: With its types and its layout converted too. The quantized model is held against this one.
    reference: ir.Model
    #: The inputs that became NHWC.
    transposed: list[str]
    source: Source
    settings: Settings

    @classmethod
    def of(cls, model: ir.Model, source: Source, settings: Settings) -> Opened:
        with collector_paused():
            fixed = with_axes(model, settings.axes)
            converts = settings.float32 or settings.channels_last
            reference = copy_model(fixed) if converts else fixed
            if settings.float32:
                use_float32(reference)
            transposed = use_channels_last(reference) if settings.channels_last else []
        return cls(model, fixed, reference, transposed, source, settings)

    def read(self, data: Any) -> Samples:
        """The samples as `reference` takes them. They may come in the original's layout too."""
        if self.reference is self.original:
            return self._load(data, self.reference)
        if is_recording(data):
            data = self._load(data, self.original)
        if isinstance(data, Samples):  # These were checked, but against some other model.
            return _like(data, self.read(iter(data)))
        if self.reference is self.fixed:
            return self._load(data, self.reference)
        data, has_original_layout = _peek(with_tokenizer(data, self.source), self.fixed)
        if not has_original_layout:
            return self._load(data, self.reference)
        given = self._load(data, self.fixed)
        feeds = (
            {n: a.transpose(TO_NHWC) if n in self.transposed else a for n, a in feed.items()}
            for feed in given
        )
        return _like(given, self._load(feeds, self.reference))

    def write_text(self) -> Samples:
        """Text that the model writes itself. A DataError gives the cause if it cannot."""
        return self._load(VariedText(), self.reference)

    def _load(self, data: Any, model: ir.Model) -> Samples:
        limit = self.settings.sampling_size
        options = self.settings.options
        return load_samples(data, model, limit=limit, options=options, source=self.source)


def _like(given: Samples, converted: Samples) -> Samples:
    """Carry over what is known of the origin of samples that were read a second time."""
    converted.notices = given.notices
    converted.synthetic = given.synthetic
    converted.written = given.written
    return converted


def _peek(data: Any, model: ir.Model) -> tuple[Any, bool]:
    """The data, still unread, and whether its first sample suits the model."""
    if hasattr(data, "get_next"):
        data = drain(data)
    head = data
    if isinstance(data, Iterator):
        head = list(itertools.islice(data, 1))
        data = itertools.chain(head, data)
    try:
        load_samples(head, model, limit=1, in_memory=True)
    except DataError:
        return data, False
    return data, True
