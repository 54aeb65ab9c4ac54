"""Read what a run is given: the model, the samples and earlier statistics."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from nc_onnx.config import BaseConfig
from nc_onnx.data import Samples, drain, load_samples, with_tokenizer
from nc_onnx.errors import ConfigError, DataError
from nc_onnx.fitting.prepare import Prepared
from nc_onnx.fitting.settings import Settings
from nc_onnx.graph.interface import TO_NHWC
from nc_onnx.graph.source import Source
from nc_onnx.graph.values import name_of
from nc_onnx.measure.criteria import Criteria
from nc_onnx.ops.layers import layers_of
from nc_onnx.report.model import LayerReport

_MOST_HELD_OUT = 64
_HOLD_OUT_ONE_IN = 16
_FEWEST_TO_HOLD_OUT_FROM = 4


@dataclass(frozen=True)
class Inputs:
    """What a result is held against."""

    source: Source
    #: The float model, with the interface that was asked for. None if nothing is compared to it.
    reference: ir.Model | None
    samples: Samples | None
    criteria: Criteria
    #: Those of the samples that no algorithm saw.
    unseen: Samples | None = None
    #: Whether the samples were given for verification, so that no budget limits it.
    verifies_all: bool = False


def weighted_nodes(model: ir.Model) -> list[LayerReport]:
    """A blank entry for each node with a constant weight."""
    return [
        LayerReport(name_of(node), node.op_type, sum(layer.size for layer in layers))
        for node in model.graph.all_nodes()
        if (layers := layers_of(node))
    ]


def data_source(configs: list[BaseConfig], data: Any) -> Any:
    """The samples that the argument or a config gives, still unread, or None."""
    readers = [getattr(config, "calibration_data_reader", None) for config in configs]
    sources = {id(source): source for source in (data, *readers) if source is not None}
    if len(sources) > 1:
        raise ConfigError(
            "Samples are given more than once, as data= or calibration_data_reader. Give one."
        )
    return next(iter(sources.values()), None)


def load_data(data: Any, prepared: Prepared, settings: Settings, source: Source) -> Samples:
    """The samples, as the reference model takes them."""
    options: dict[str, Any] = {
        "limit": settings.sampling_size,
        "options": settings.options,
        "source": source,
    }
    if prepared.reference is prepared.source:
        return load_samples(data, prepared.source, **options)
    data, fits_source = _peek(with_tokenizer(data, source), prepared.source)
    if not fits_source:
        return load_samples(data, prepared.reference, **options)
    given = load_samples(data, prepared.source, **options)
    feeds = (
        {n: a.transpose(TO_NHWC) if n in prepared.transposed else a for n, a in feed.items()}
        for feed in given
    )
    samples = load_samples(feeds, prepared.reference, **options)
    samples.notices = given.notices
    samples.synthetic = given.synthetic
    return samples


def _peek(data: Any, model: ir.Model) -> tuple[Any, bool]:
    """The data, still unread, and whether its first sample suits the unconverted model."""
    head = data = drain(data) if hasattr(data, "get_next") else data
    if isinstance(data, Samples):  # checked against some model, but perhaps not this one
        head = [data[0]]
    elif isinstance(data, Iterator):
        head = list(itertools.islice(data, 1))
        data = itertools.chain(head, data)
    try:
        load_samples(head, model, limit=1, in_memory=True)
    except DataError:
        return data, False
    return data, True


def held_out_places(batches: int) -> list[int]:
    count = max(1, min(_MOST_HELD_OUT, batches // _HOLD_OUT_ONE_IN))
    return [(2 * index + 1) * batches // (2 * count) for index in range(count)]


def hold_out(samples: Samples | None, settings: Settings) -> tuple[Samples | None, Samples | None]:
    """The samples to fit to, and those kept for verification. `verify` does not change them."""
    if samples is None or not settings.holds_out or len(samples) < _FEWEST_TO_HOLD_OUT_FROM:
        return samples, None
    unseen = held_out_places(len(samples))
    fitted = [index for index in range(len(samples)) if index not in unseen]
    return samples.subset(fitted), samples.subset(unseen)
