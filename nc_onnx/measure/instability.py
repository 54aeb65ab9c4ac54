"""Measure how much a float model's outputs depend on the last bit of its own arithmetic.

Some models amplify rounding without bound. A vocoder that reads the phase of a near-silent
frequency is one: two processors give it different waveforms, and no precision brings a quantized
model any closer than that.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.editor import GraphEditor
from nc_onnx.graph.loading import copy_model
from nc_onnx.graph.normalize import name_everything
from nc_onnx.graph.values import name_of
from nc_onnx.measure.doubts import Doubt
from nc_onnx.measure.verdict import Verdict
from nc_onnx.ops.layers import LayerKind, find_layers

#: A loss of up to this many times the float model's own may be the same instability, set off by a
#: larger change. Judgement: on calibration clips, Kokoro's loss grew threefold between a change in
#: the last bit and one of float16's size, and no further at 8 bits.
EXPLAINED_LOSS = 8.0
#: The batches on which the float model is compared with itself.
NUDGED_BATCHES = 4


def nudged(model: ir.Model) -> ir.Model:
    """Return a copy of a float model, with each float32 product's input changed in its last bit."""
    name_everything(model := copy_model(model))
    editor = GraphEditor(model)
    factor = editor.constant("nudge", np.nextafter(np.float32(1), np.float32(2)))
    for layer in find_layers(model):
        is_product = layer.kind in (LayerKind.CONV, LayerKind.LINEAR)
        if is_product and layer.source.dtype == ir.DataType.FLOAT:
            editor.beside(layer.node)
            changed = editor.add("Mul", [name_of(layer.input), factor], f"{layer.name}/nudged")
            editor.rewire(layer.node, 0, changed)
    editor.commit()
    return model


def instability(verdict: Verdict, own: Verdict, max_loss: float) -> Iterator[Doubt]:
    """Yield a doubt if the float model's own instability explains each loss over the limit.

    Args:
        verdict: The verdict on a quantized model, whose loss is over `max_loss`.
        own: The same judge's verdict on the nudged float model.
        max_loss: The most loss that an accurate model has.
    """
    pairs = zip(verdict.parts, own.parts, strict=True)
    failing = [(part, itself) for part, itself in pairs if part.loss > max_loss]
    if failing and all(part.loss <= EXPLAINED_LOSS * itself.loss for part, itself in failing):
        yield Doubt(
            "the float model is unstable: with only the last bit of its own arithmetic changed, "
            f"{failing[0][1].finding().summary}. Judge the result by your task's own metric",
            voids_failure=True,
        )
