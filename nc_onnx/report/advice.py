"""Advice on a report: which layers hurt, and what to try next."""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterator
from typing import Any

from nc_onnx.config import as_config
from nc_onnx.errors import NcOnnxError
from nc_onnx.measure.figures import (
    UNQUANTIZED_DB,
    LayerErrorReport,
    own_db,
    worst_layers,
)
from nc_onnx.measure.rules.numbers import INACCURATE_DB
from nc_onnx.precision.recipes import has_size_budget, raised_layers, raising
from nc_onnx.report.content import Evidence

PASTE = "by adding this to the config: "
_STANDS_OUT_DB = 6.0
_BLAMED_BY_DEFAULT = 3
_SUDDEN_DROP_DB = 12.0
# Timing on a busy machine is no finer than this.
_SLOWER = 0.9


def culprits(report: Evidence) -> list[LayerErrorReport]:
    """The worst layers: those that stand out, if any do."""
    errors = report.layer_errors
    if not (worst := worst_layers(errors)):
        return []
    typical = statistics.median_high(own_db(e) for e in errors if own_db(e) < UNQUANTIZED_DB)
    return [e for e in worst if own_db(e) < typical - _STANDS_OUT_DB] or worst[:_BLAMED_BY_DEFAULT]


def unexplained_drop(report: Evidence) -> str:
    """A sentence on where accuracy is lost between the layers, or "" if it is not."""
    before = UNQUANTIZED_DB
    for entry in report.layer_errors:
        if (after := entry.accumulated_sqnr_db) is None:
            continue
        before = min(before, own_db(entry))
        if after < min(INACCURATE_DB, before - _SUDDEN_DROP_DB):
            return (
                f"The SQNR falls to {after:.1f} dB at {entry.name!r}, which no layer's own error "
                "explains: look at the tensors quantized just before it."
            )
        before = min(before, after)
    return ""


def short_recipe(report: Evidence) -> dict[str, Any]:
    """The report's recipe without the fields that have their default values."""
    if report.parts:
        return {name: _without_defaults(recipe) for name, recipe in report.recipe.items()}
    return _without_defaults(report.recipe)


def _without_defaults(whole: dict[str, Any]) -> dict[str, Any]:
    recipe = {}
    for name, fields in whole.items():
        try:
            defaults = as_config({name: {}}).to_recipe()[name]
        except NcOnnxError:  # a stored report may name a plugin that is not installed
            defaults = {}
        recipe[name] = {k: v for k, v in fields.items() if k not in defaults or defaults[k] != v}
    return recipe


def remedy(report: Evidence) -> dict[str, Any]:
    """The report's recipe with the culprits raised too; empty if there are none, or no room."""
    blamed = {entry.name: entry.safer_form for entry in culprits(report)}
    if not blamed or has_size_budget(report.recipe):
        return {}
    raised = raising(report.recipe, {**raised_layers(report.recipe), **blamed})
    return {**(short_recipe(report) or {"auto": {}}), **_without_defaults(raised.to_recipe())}


def _next_step(report: Evidence) -> str:
    if has_size_budget(report.recipe):
        return "Allow a larger size (--bits-per-weight or --max-bytes)."
    if not (blamed := culprits(report)):
        return "Give the default recipe representative data, or use tune."
    named = ", ".join(f"{entry.name!r} ({entry.own_sqnr_db:.1f} dB)" for entry in blamed)
    raised = {"mixed_precision": remedy(report)["mixed_precision"]}
    return (
        f"The most error arises in {named}. Give them higher precision {PASTE}{json.dumps(raised)}"
    )


def is_slower(report: Evidence) -> bool:
    """A decoder spends most of its time decoding, so a slower prompt alone is no fault."""
    return report.speedup is not None and max(report.speedup, report.decode_speedup or 0) < _SLOWER


def advice(report: Evidence) -> Iterator[str]:
    """Warnings that say plainly if the result is inaccurate, slower or no smaller."""
    if report.verdict == "inaccurate":
        fault = f"The quantized model is inaccurate: {report.reason}."
        sentences = fault, unexplained_drop(report), _next_step(report)
        yield " ".join(filter(None, sentences))
    if is_slower(report):
        yield (
            f"The quantized model is slower on this machine: {report.speedup:.2f} of float's "
            "speed. Measure it on the hardware that will run it."
        )
    if report.shrink <= 1:
        yield (
            "The quantized file is no smaller than the float one: it has too few weights, or "
            "keeps them in float."
        )
