"""Mix each block of a layer's input channels, so that no outlier sets the scale of the others."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal

import numpy as np
import onnx_ir as ir

from nc_onnx import BaseConfig, register_config
from nc_onnx.plugin import (
    Array,
    Claim,
    Context,
    GraphEditor,
    Layer,
    LayerKind,
    Mode,
    NodePlan,
    RowScales,
    Stage,
    changed_by_rows,
    constants,
    name_of,
    register_stage,
    round_weight,
)

from ._families import by_weight, can_transform, families, products_of, stored_input_axis
from ._row_scales import best_scales, sampled_rows

_SIZES = (16, 32, 64, 128, 256)
_USUAL_SIZE = 32
# Beyond this many weights, a fit without samples computes mixed ones each time that it reads them.
_KEPT_WEIGHTS = 250_000_000
# From this opset, Reshape has `allowzero`, without which an empty input cannot keep its shape.
_ALLOWS_EMPTY_OPSET = 14
# The noise of a block size is measured on at most this many rows of the input and of the weight.
_MEASURED_ROWS = 96


@register_config(algo_name="hadamard", priority=45)
@dataclass(kw_only=True)
class HadamardConfig(BaseConfig):
    """A float rewrite for products whose input is quantized by blocks or by rows."""

    #: "auto" measures on the samples which size, if any, is worth its time for each input.
    block_size: int | Literal["auto"] = _USUAL_SIZE

    def validate(self) -> None:
        is_known = self.block_size in (*_SIZES, "auto")
        self.require(is_known, "block_size", "16, 32, 64, 128, 256 or 'auto'")


@dataclass(frozen=True)
class _Mixing:
    """A Hadamard matrix for each block of channels.

    Attributes:
        size: The number of channels in a block.
        flips: Whether the channels get random signs first. Without them, a value that all channels
            share, as those of a GELU do, piles up in the first of each block.
    """

    size: int
    flips: bool = False

    @cached_property
    def signs(self) -> Array:
        """The matrix H, as int8, that each block of the input is multiplied by. H H^T is n I."""
        from scipy.linalg import hadamard

        signs: Array = hadamard(self.size, np.int8)
        if self.flips:
            signs *= np.random.default_rng(0).choice([-1, 1], (self.size, 1)).astype(np.int8)
        return signs

    def mixed_input(self, rows: Array) -> Array:
        mixed: Array = rows.reshape(-1, self.size) @ self.signs.astype(np.float32)
        return mixed.reshape(rows.shape)

    def mixed_weight(self, weight: Array, axis: int) -> Array:
        """The matrix `weight`, with the inverse of H applied along its `axis` of input channels."""
        inverse = self.signs.T / np.float32(self.size)
        if axis:
            mixed: Array = weight.reshape(-1, self.size) @ inverse.T
        else:
            mixed = inverse @ weight.reshape(-1, self.size, weight.shape[1])
        return mixed.reshape(weight.shape)


@register_stage("hadamard", Stage.REWRITE)
def mix_blocks(context: Context, config: HadamardConfig) -> None:
    """Multiply each layer's input by a block-diagonal Hadamard matrix, and undo that in its weight.

    The layer x W equals (x H) (H^T W / n). A lookup in a tied table reads mixed rows, so it is
    followed by H^T, which restores them.
    """
    sizes = mixable(context, config)
    if not sizes:
        context.warnings.append(
            "hadamard changed nothing: it needs matrix products whose inputs divide into blocks."
        )
        return
    mixings = {layer: _Mixing(size) for layer, size in sizes.items() if isinstance(size, int)}
    mixings |= _measured_mixings(context, [layer for layer in sizes if layer not in mixings])
    weights = by_weight(layer for layer in sizes if layer in mixings)
    count = sum(readers[0].size for readers in weights.values())
    # A fit with samples reads each weight many times.
    is_kept = context.samples is not None or count <= _KEPT_WEIGHTS
    mixer = _Mixer(context, config)
    for readers in weights.values():
        mixing = mixings[readers[0]]
        _mix_weight(context, readers[0], mixing, is_kept)
        for layer in readers:
            mixer.serve(layer, mixing)
    mixer.editor.commit()


def mixable(context: Context, config: HadamardConfig) -> dict[Layer, int | str]:
    """The layers that can be mixed, in the graph's order, each with its config's block size."""
    excluded = context.excluded()
    sizes = {x: own.block_size for x, own in context.select(config) if x.name not in excluded}
    found: dict[Layer, int | str] = {}
    for readers in by_weight(sizes).values():
        size, *others = {sizes[layer] for layer in readers}
        least = size if isinstance(size, int) else min(_SIZES)
        if not others and can_transform(readers) and readers[0].columns % least == 0:
            found.update(dict.fromkeys(readers, size))
    return {layer: found[layer] for layer in sizes if layer in found}


def _mix_weight(context: Context, layer: Layer, mixing: _Mixing, is_kept: bool) -> None:
    """Mix the layer's weight now if it `is_kept`, and otherwise each time that it is read."""
    tensor = layer.source.const_value
    assert tensor is not None
    mixed = partial(mixing.mixed_weight, axis=stored_input_axis(layer))
    if is_kept:
        array = changed_by_rows(context.model, tensor.numpy(), lambda part, rows: mixed(part))
        layer.source.const_value = ir.Tensor(array, name=tensor.name)
    else:
        layer.source.const_value = ir.LazyTensor(
            lambda: ir.Tensor(mixed(tensor.numpy()), name=tensor.name),
            tensor.dtype,
            ir.Shape(tensor.shape.numpy()),
            name=tensor.name,
        )


def _measured_mixings(context: Context, layers: list[Layer]) -> dict[Layer, _Mixing]:
    """The mixing that is most worth its time for each family. Those that need none are left out.

    A family that the samples do not reach, or that has no row scales, gets the usual size.
    """
    if not layers:
        return {}
    context.require_samples("hadamard with block_size='auto'")
    by_rows = [layer for layer in products_of(layers) if context.form(layer).rows is not None]
    noises = {
        layer: _noises(layer, context.form(layer), rows)
        for layer, rows in sampled_rows(context, "hadamard", by_rows)
    }
    chosen = {}
    for family in families(layers):
        mixing: _Mixing | None = _Mixing(np.gcd(family[0].columns, _USUAL_SIZE).item())
        if measured := [noises[layer] for layer in family if layer in noises]:
            outputs = sum(readers[0].rows for readers in by_weight(family).values())
            mixing = _best_value(measured, outputs)
        if mixing is not None:
            chosen.update(dict.fromkeys(family, mixing))
    return chosen


def _noises(layer: Layer, form: NodePlan, rows: Array) -> dict[_Mixing | None, float]:
    """The noise that rounding adds to a product with row scales, under each mixing and without."""
    assert form.rows is not None and form.weight is not None
    spec = form.weight
    rows = rows[:: -(-len(rows) // _MEASURED_ROWS)]
    weight = np.ascontiguousarray(layer.matrix()[:: -(-layer.rows // _MEASURED_ROWS)])
    # Every row counts alike, or one token with huge activations would decide for all.
    rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), np.float32(1e-20))

    def noise(scales: RowScales, inputs: Array, matrix: Array) -> float:
        input_error = scales.rounded(inputs) - inputs
        weight_error = round_weight(matrix, spec).dequantize() - matrix
        from_input = _power(input_error) @ _power(matrix)
        from_weight = _power(inputs) @ _power(weight_error)
        return float(from_input + constants.NOISE_AFTER_FITTING * from_weight)

    noises: dict[_Mixing | None, float] = {
        None: noise(best_scales(form.rows, rows)[0], rows, weight)
    }
    signed = replace(form.rows, zero_point=RowScales.zero_point)
    for size in (size for size in _SIZES if layer.columns % size == 0):
        mixing = _Mixing(size, flips=True)
        noises[mixing] = noise(signed, mixing.mixed_input(rows), mixing.mixed_weight(weight, 1))
    return noises


def _power(matrix: Array) -> Array:
    """The sum of squares of each column."""
    power: Array = np.square(matrix, dtype=np.float64).sum(axis=0)
    return power


def _best_value(measured: list[dict[_Mixing | None, float]], outputs: int) -> _Mixing | None:
    """The mixing that gives the least noise for its time, before products with so many outputs."""
    scores = {}
    for mixing in measured[0]:
        if any(mixing not in noises for noises in measured):
            continue
        noise = np.mean([np.log(noises[mixing] + 1e-30) for noises in measured])
        work = constants.MIXING_WORK * mixing.size + constants.MIXING_PASS_WORK if mixing else 0
        scores[mixing] = float(noise) + constants.NOISE_PER_MIXING_TIME * work / outputs
    return min(scores, key=scores.__getitem__)


class _Mixer:
    """Writes the nodes that multiply activations by a mixing's matrix."""

    def __init__(self, context: Context, config: HadamardConfig) -> None:
        self.editor = GraphEditor(context.model)
        self._context = context
        self._config = config
        self._matrices: dict[bytes, str] = {}
        self._shapes: dict[tuple[int, ...], str] = {}
        self._mixed: dict[object, str] = {}

    def serve(self, layer: Layer, mixing: _Mixing) -> None:
        """Mix the input of a product, or restore the output of a lookup."""
        editor = self.editor
        is_lookup = layer.kind is LayerKind.TABLE
        matrix = self._matrix(mixing.signs.T if is_lookup else mixing.signs)
        editor.beside(layer.node)
        if is_lookup:
            rows = name_of(layer.node.outputs[0])
            self._write(layer, editor.divert(rows, "_mixed"), rows, matrix, mixing.size)
            return
        if (key := (layer.input, layer.node.graph, mixing)) not in self._mixed:
            self._mixed[key] = editor.unique(f"mixed_{len(self._mixed)}")
            self._write(layer, name_of(layer.input), self._mixed[key], matrix, mixing.size)
        editor.rewire(layer.node, 0, self._mixed[key])

    def _matrix(self, signs: Array) -> str:
        """The name of a matrix of signs in float."""
        editor = self.editor
        if (key := signs.tobytes()) not in self._matrices:
            # Behind a Cast, which onnxruntime folds at load, it is no weight to be quantized.
            editor.beside(None)
            name = f"hadamard_{len(signs)}"
            stored = editor.constant(f"{name}_signs", np.ascontiguousarray(signs))
            self._matrices[key] = editor.add("Cast", [stored], name, to=int(ir.DataType.FLOAT))
        return self._matrices[key]

    def _shape(self, *dims: int) -> str:
        if dims not in self._shapes:
            self._shapes[dims] = self.editor.constant("hadamard_shape", np.array(dims, np.int64))
        return self._shapes[dims]

    def _write(self, layer: Layer, source: str, output: str, matrix: str, size: int) -> None:
        editor = self.editor
        # The layer's result has the rank of what is mixed. Where that is known, the shapes are
        # constants, which spares each step of a decoder a node for each mixed tensor.
        result_shape = layer.node.outputs[0].shape
        if result_shape is None:
            by_block = self._shape(-1, size)
            whole = editor.add("Shape", [source], f"{output}_shape")
            is_new = self._context.model.opset_imports[""] >= _ALLOWS_EMPTY_OPSET
            allowzero = 1 if is_new else None
        else:
            unchanged = [0] * (len(result_shape) - 1)
            by_block = self._shape(*unchanged, layer.columns // size, size)
            whole = self._shape(*unchanged, layer.columns)
            allowzero = None
        blocks = editor.add("Reshape", [source, by_block], f"{output}_blocks")
        product = editor.add("MatMul", [blocks, matrix], f"{output}_product")
        plan = NodePlan(Mode.FLOAT, reason="it mixes blocks of channels")
        self._context.assign(editor.queue[-1].name, plan, self._config, Claim.NAMED)
        editor.write("Reshape", [product, whole], [output], allowzero=allowzero)
