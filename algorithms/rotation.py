"""Rotate a transformer's residual stream, so that no channel is an outlier (QuaRot, 2024)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from nc_onnx import BaseConfig, register_config
from nc_onnx.plugin import (
    Array,
    Claim,
    Context,
    GraphEditor,
    LayerKind,
    Mode,
    NodePlan,
    Stage,
    array_of,
    name_of,
    register_stage,
)

from ._norms import is_skip_norm
from ._stream import Slot, Stream, find_streams


@register_config(algo_name="rotation", priority=90)
@dataclass(kw_only=True)
class RotationConfig(BaseConfig):
    """A float rewrite for pre-norm transformers. Add it to a quantizing config."""

    #: It picks the signs of the Hadamard matrix.
    seed: int = 0

    def validate(self) -> None:
        self.require(self.seed >= 0, "seed", "zero or more")


@register_stage("rotation", Stage.REWRITE)
def rotate(context: Context, config: RotationConfig) -> None:
    """Rotate each residual stream whose layers are all selected and whose borders are few."""
    allowed = {layer.node for layer, _ in context.select(config)}
    editor = GraphEditor(context.model)
    rotated = False
    for stream in find_streams(context.model):
        readers = [*stream.readers, *(layer for found in stream.exits for layer in found.readers)]
        crossings = (*stream.foreign_sources, *stream.foreign_readers)
        borders = {node if is_skip_norm(node) else node.inputs[i] for node, i in crossings}
        widths = {layer.columns for layer in readers} | {
            layer.columns if layer.kind is LayerKind.TABLE else layer.rows
            for layer in stream.writers
        }
        layers = {layer.node for layer in (*readers, *stream.writers)}
        # Each border costs a float MatMul at run time.
        has_few_borders = len(borders) <= max(2, len(layers) // 8)
        if readers and len(widths) == 1 and has_few_borders and layers <= allowed:
            rotation = hadamard_rotation(widths.pop(), config.seed)
            _fold(context, stream, rotation)
            _cross_borders(context, config, editor, stream, rotation)
            rotated = True
    editor.commit()
    if rotated:
        context.calibrator.changed(config.to_json_string())
    else:
        context.warnings.append(
            "rotation changed nothing: it needs a residual stream that its layers read through "
            "a norm, as in a pre-norm transformer, and all of those layers selected."
        )


def hadamard_rotation(width: int, seed: int) -> Array:
    """An orthogonal matrix that spreads each channel over all, and keeps a constant vector.

    Keeping constants lets it pass through LayerNormalization as it does through RMS norms. A width
    that is no power of two takes a random orthogonal factor for the remainder.
    """
    from scipy.linalg import hadamard

    random = np.random.default_rng(seed)
    power = width & -width
    remainder = np.linalg.qr(random.standard_normal((width // power,) * 2))[0]
    rotation: Array = np.kron(remainder, hadamard(power) / np.sqrt(power))
    rotation *= random.choice([-1.0, 1.0], (width, 1)) * random.choice([-1.0, 1.0], width)
    mirror = rotation.sum(0) - 1
    if (length := mirror @ mirror) > 1e-12:
        rotation -= np.outer(rotation @ mirror, 2 * mirror / length)
    return rotation.astype(np.float32)


def _constant(slot: Slot) -> Array:
    return np.asarray(array_of(slot[0].inputs[slot[1]]))


def _fold(context: Context, stream: Stream, rotation: Array) -> None:
    """Multiply the rotation into the weights and constants around the stream."""
    for layer in stream.writers:
        matrix = layer.matrix()
        matrix = matrix @ rotation if layer.kind is LayerKind.TABLE else rotation.T @ matrix
        context.set_constant(layer.node, layer.index, layer.from_matrix(matrix))
    for slot in stream.constants:
        context.set_constant(*slot, _constant(slot) @ rotation)
    for layer in stream.readers:
        context.set_constant(layer.node, 1, layer.from_matrix(layer.matrix() @ rotation))
    for found in stream.exits:
        gain = _constant(found.gain)
        for layer in found.readers:
            context.set_constant(layer.node, 1, layer.from_matrix(layer.matrix() * gain @ rotation))
        if found.shift is not None and (shift := _constant(found.shift)).any():
            context.set_constant(
                *found.shift, np.broadcast_to(shift / gain, len(rotation)) @ rotation
            )
        context.set_constant(*found.gain, np.ones_like(gain))


def _has_width(value: ir.Value | None, width: int) -> bool:
    return value is not None and value.shape is not None and value.shape.dims[-1:] == (width,)


def _cross_borders(
    context: Context, config: RotationConfig, editor: GraphEditor, stream: Stream, rotation: Array
) -> None:
    """Add a MatMul wherever no weight can take the rotation, such as at a tied embedding."""
    stored: list[str] = []
    products: dict[object, str] = {}

    def multiply(source: str, output: str, back: bool) -> None:
        if not stored:
            stored.append(editor.constant("rotation", rotation))
        matrix = (
            editor.add("Transpose", stored, "rotation_back", perm=[1, 0]) if back else stored[0]
        )
        editor.write("MatMul", [source, matrix], [output])
        plan = NodePlan(Mode.FLOAT, reason="it rotates the whole residual stream")
        context.assign(editor.queue[-1].name, plan, config, Claim.NAMED)

    rotated_names = {}
    foreign_readers = set(stream.foreign_readers)
    for value in stream.tensors:
        if value.is_graph_output():
            editor.beside(value.producer())
            rotated_names[value] = editor.divert(name_of(value), "_rotated")
            multiply(rotated_names[value], name_of(value), back=True)
            for use in value.uses():
                if use not in foreign_readers:
                    editor.rewire(*use, rotated_names[value])
    for slots, back in ((stream.foreign_sources, False), (stream.foreign_readers, True)):
        for node, index in slots:
            source = node.inputs[index]
            if back and source in rotated_names:
                continue
            if (key := (source, node.graph)) not in products:
                editor.beside(node)
                products[key] = editor.unique(f"{name_of(source)}_{'un' * back}rotated")
                name = name_of(source)
                if not back and not _has_width(source, len(rotation)):
                    # It may be one number a row, which the sum that reads it would broadcast.
                    zeros = editor.constant("rotation_width", np.zeros(len(rotation), np.float32))
                    name = editor.add("Add", [name, zeros], f"{name}_widened")
                multiply(name, products[key], back)
            editor.rewire(node, index, products[key])
