"""What a model remembers, in its `meta`, about where it came from."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

SOURCE_KEY = "nc_onnx.source"


@dataclasses.dataclass(frozen=True)
class Source:
    """The files and size that a model was loaded from."""

    size: int = 0
    # A quantized copy of a huge model is small, yet is still handled as part of a huge job.
    largest_size: int = 0
    files: tuple[str, ...] = ()


def source_of(model: ir.Model) -> Source:
    """The model's record, which is empty for a model built in memory."""
    source: Source = model.meta.get(SOURCE_KEY, Source())
    return source
