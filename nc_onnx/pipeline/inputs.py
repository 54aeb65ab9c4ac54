"""Read what a run is given: the model, the samples and earlier statistics."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from nc_onnx.calibration.statistics import Statistics, summaries_for
from nc_onnx.config import BaseConfig
from nc_onnx.errors import ConfigError, DataError
from nc_onnx.graph.interface import TO_NHWC
from nc_onnx.pipeline.prepare import Prepared
from nc_onnx.pipeline.settings import agreed
from nc_onnx.pipeline.verify import VERIFIED_BATCHES
from nc_onnx.runtime.data import Samples, drain, load_samples

_HOLD_OUT_ONE_IN = 16
_FEWEST_TO_HOLD_OUT_FROM = 4


def data_source(configs: list[BaseConfig], data: Any) -> Any:
    """The samples that the argument or a config gives, still unread, or None."""
    readers = [getattr(config, "calibration_data_reader", None) for config in configs]
    sources = {id(source): source for source in (data, *readers) if source is not None}
    if len(sources) > 1:
        raise ConfigError("Samples are given as both data= and calibration_data_reader. Give one.")
    return next(iter(sources.values()), None)


def load_data(
    configs: list[BaseConfig], data: Any, prepared: Prepared, in_memory: bool
) -> Samples | None:
    """The samples, as the reference model takes them."""
    if (data := data_source(configs, data)) is None:
        return None
    options = {"limit": agreed(configs, "calibration_sampling_size"), "in_memory": in_memory}
    if prepared.reference is prepared.source:
        return load_samples(data, prepared.source, **options)
    data, fits_source = _peek(data, prepared.source)
    if not fits_source:
        return load_samples(data, prepared.reference, **options)
    given = load_samples(data, prepared.source, **options)
    feeds = (
        {n: a.transpose(TO_NHWC) if n in prepared.transposed else a for n, a in feed.items()}
        for feed in given
    )
    samples = load_samples(feeds, prepared.reference, **options)
    samples.notices, samples.synthetic = given.notices, given.synthetic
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


def hold_out(
    samples: Samples | None, configs: list[BaseConfig]
) -> tuple[Samples | None, Samples | None]:
    """The samples to fit to, and those kept for verification. `verify` does not change them."""
    wanted = any(config.holds_out_samples for config in configs)
    if samples is None or not wanted or len(samples) < _FEWEST_TO_HOLD_OUT_FROM:
        return samples, None
    count = max(1, min(VERIFIED_BATCHES, len(samples) // _HOLD_OUT_ONE_IN))
    unseen = [(2 * index + 1) * len(samples) // (2 * count) for index in range(count)]
    fitted = [index for index in range(len(samples)) if index not in unseen]
    return samples.subset(fitted), samples.subset(unseen)


def reusable(
    statistics: Statistics | str | os.PathLike[str] | None, model: ir.Model
) -> dict[Any, Any]:
    """The summaries in `statistics`, if they are this model's."""
    if statistics is None:
        return {}
    known = statistics if isinstance(statistics, Statistics) else Statistics.load(statistics)
    return summaries_for(known, model)
