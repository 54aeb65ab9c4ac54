"""Fit to the samples what a product with a scale for each row leaves open.

That is the zero point which all its rows share, and whether a smoothing Mul is worth its time.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nc_onnx.plugin import Array, Context, Layer, RowScales, constants

from ._rescaling import Proposal

# Of batches with fewer tokens than this, more are taken.
_FEW_TOKENS = 8
_DECODING_STEPS = 48
# 128 suits rows that are as often negative as positive, and the others suit those of a GELU.
_ZERO_POINTS = (128, 96, 64, 48, 32, 16)


def _batches_to_sample(feed: Mapping[str, Any]) -> int | None:
    """The usual few batches are enough, unless each has as few tokens as a decoder's step."""
    arrays = (value for value in feed.values() if isinstance(value, np.ndarray))
    tokens = [array.size for array in arrays if array.ndim == 2 and array.dtype.kind == "i"]
    return _DECODING_STEPS if tokens and min(tokens) < _FEW_TOKENS else None


def sampled_rows(
    context: Context, algorithm: str, layers: Iterable[Layer]
) -> Iterator[tuple[Layer, Array]]:
    """Yield layers, each with some finite rows of its input. Those that get none are left out."""
    batches = _batches_to_sample(context.require_samples(algorithm)[0])
    for layer, sampled in context.sampled_inputs(algorithm, layers, batches):
        if sampled.rows:
            yield layer, np.concatenate(sampled.rows, axis=1)[0]


def best_scales(form: RowScales, rows: Array) -> tuple[RowScales, float]:
    """`form` with the zero point that gives `rows` the finest scales, and their typical size."""
    forms = [replace(form, zero_point=z) for z in _ZERO_POINTS] if form.zero_point else [form]
    # The geometric mean, so that a few loud rows do not decide for all.
    sizes = [float(np.exp(np.log(each.scales(rows), dtype=float).mean())) for each in forms]
    return forms[int(np.argmin(sizes))], min(sizes)


def fit_zero_points(context: Context, layers: list[Layer]) -> None:
    """Give each of `layers`, which have row scales, the zero point that suits its input best."""
    nodes = context.plan.nodes
    for layer, rows in sampled_rows(context, "dynamic_quant", layers):
        form = nodes[layer.name]
        assert form.rows is not None
        nodes[layer.name] = replace(form, rows=best_scales(form.rows, rows)[0])


def worth_a_mul(context: Context, proposals: list[Proposal]) -> list[Proposal]:
    """Drop the proposals whose channel factors do little that the layers' row scales do not."""
    forms = {layers[0]: context.form(layers[0]).rows for layers, _ in proposals}
    by_rows = [layer for layer, form in forms.items() if form is not None]
    if not by_rows or context.samples is None:
        return proposals
    sampled = dict(sampled_rows(context, "smooth_quant", by_rows))

    def pays(layers: list[Layer], factors: Array) -> bool:
        form = forms[layers[0]]
        if form is None or layers[0] not in sampled:
            return True
        rows = sampled[layers[0]]
        gains = sum(np.square(layer.matrix(), dtype=float).sum(axis=0) for layer in layers)
        before = best_scales(form, rows)[1] ** 2 * np.sum(gains)
        after = best_scales(form, rows / factors)[1] ** 2 * np.sum(gains * factors**2)
        return bool(after < before * (1 - constants.WORTH_A_MUL))

    return [proposal for proposal in proposals if pays(*proposal)]
