"""Measure how much a float model's outputs depend on the last bit of its own arithmetic.

Some models amplify rounding without bound. A vocoder that reads the phase of a near-silent
frequency is one: two processors give it different waveforms, and no precision brings a quantized
model any closer than that.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.editor import GraphEditor
from nc_onnx.graph.loading import copy_model
from nc_onnx.graph.normalize import name_everything
from nc_onnx.graph.values import name_of
from nc_onnx.measure.doubts import Doubt
from nc_onnx.measure.verdict import Verdict
from nc_onnx.numerics.grid import Array
from nc_onnx.ops.layers import LayerKind, find_layers

#: A loss of up to this many times the float model's own may be the same instability, set off by a
#: larger change. Judgement: on calibration clips, Kokoro's loss grew threefold between a change in
#: the last bit and one of float16's size, and no further at 8 bits.
EXPLAINED_LOSS = 8.0
#: The batches on which the float model is compared with itself.
NUDGED_BATCHES = 4
# Weights that were learned in floating point, even in bfloat16, span more bits than this.
_FIXED_POINT_BITS = 12
# This many rows of a weight show that, and spare the copies of a language model's whole head.
_EXAMINED_ROWS = 256


def nudged(model: ir.Model) -> ir.Model:
    """Return a copy of a float model, with each float32 product's input changed in its last bit.

    Fixed-point weights are left out. They select, count or average, as in a decision tree or on a
    mask. Every processor does that exactly, so the model may well test the result for equality.
    """
    name_everything(model := copy_model(model))
    editor = GraphEditor(model)
    factor = editor.constant("nudge", np.nextafter(np.float32(1), np.float32(2)))
    for layer in find_layers(model):
        is_product = layer.kind in (LayerKind.CONV, LayerKind.LINEAR)
        if is_product and not _is_fixed_point(layer.matrix()):
            editor.beside(layer.node)
            changed = editor.add("Mul", [name_of(layer.input), factor], f"{layer.name}/nudged")
            editor.rewire(layer.node, 0, changed)
    editor.commit()
    return model


def _is_fixed_point(matrix: Array) -> bool:
    """Return whether a weight holds small integers, or such integers times one power of two."""
    rows = matrix[:: -(-len(matrix) // _EXAMINED_ROWS)]
    exponent = np.frexp(np.abs(rows).max())[1]
    steps = np.ldexp(rows, _FIXED_POINT_BITS - exponent)
    return np.array_equal(steps, np.rint(steps))


def own_losses(own: Verdict) -> dict[str, float]:
    """Return the loss of each part of the outputs by its label, from the nudged model's verdict.

    A NaN counts for nothing, since it would excuse any error. It only shows that a value lay on the
    edge of a function's domain, as a cosine of 1 does for Acos.
    """
    return {part.label: part.loss if part.is_finite else 0.0 for part in own.parts}


def beyond_chance(verdict: Verdict, own: Mapping[str, float], max_loss: float) -> Verdict:
    """Return a verdict for a search, in which an unstable part meets `max_loss` sooner.

    Such a part meets it at half of the loss that verification puts down to instability, since
    verification takes other batches. A stable part counts in full.

    Args:
        verdict: The verdict on a quantized model.
        own: The `own_losses` of the same judge.
        max_loss: The loss that the search aims for.
    """
    parts = []
    for part in verdict.parts:
        hidden = EXPLAINED_LOSS / 2 * own.get(part.label, 0)
        parts.append(part.weighted(max_loss / hidden) if hidden > max_loss else part)
    return replace(verdict, parts=parts)


def instability(verdicts: Iterable[Verdict], own: Verdict, max_loss: float) -> Iterator[Doubt]:
    """Yield a doubt if the float model's own instability explains each loss over the limit.

    Args:
        verdicts: The verdicts on a quantized model, one for each way in which it was run.
        own: The verdict on the nudged float model.
        max_loss: The most loss that an accurate model has.
    """
    explained = {label: EXPLAINED_LOSS * loss for label, loss in own_losses(own).items()}
    failing = [part for verdict in verdicts for part in verdict.parts if part.loss > max_loss]
    if failing and all(x.is_finite and x.loss <= explained.get(x.label, 0) for x in failing):
        itself = next(part for part in own.parts if part.label == failing[0].label)
        yield Doubt(
            "the float model is unstable: with only the last bit of its own arithmetic changed, "
            f"{itself.finding().summary}. Judge the result by your task's own metric",
            voids_failure=True,
            explained_loss=max(explained.values()),
        )
