"""Mix each block of a layer's input channels, so that no outlier sets the block's scale."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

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
    Stage,
    is_op,
    name_of,
    register_stage,
)

_SIZES = (16, 32, 64, 128, 256)
# Beyond this many weights, mixed ones are not kept but computed each time that they are read.
_KEPT_WEIGHTS = 250_000_000
# From this opset, Reshape has `allowzero`, without which an empty input cannot keep its shape.
_ALLOWS_EMPTY_OPSET = 14


@register_config(algo_name="hadamard", priority=45)
@dataclass(kw_only=True)
class HadamardConfig(BaseConfig):
    """A float rewrite for weights and activations that are quantized in blocks. Needs no data."""

    block_size: int = 32

    def validate(self) -> None:
        self.require(self.block_size in _SIZES, "block_size", "16, 32, 64, 128 or 256")


@register_stage("hadamard", Stage.REWRITE)
def mix_blocks(context: Context, config: HadamardConfig) -> None:
    """Multiply each layer's input and its weight by a block-diagonal Hadamard matrix H.

    Since H H = n I, the layer x W equals (x H) (H W / n). A lookup in a tied table reads mixed
    rows, so it is followed by H, which restores them.
    """
    groups = mixable(context, config)
    is_kept = sum(next(iter(layers)).size for layers in groups) <= _KEPT_WEIGHTS
    mixer = _Mixer(context, config)
    for layers in groups:
        first, size = next(iter(layers.items()))
        tensor = first.source.const_value
        assert tensor is not None
        mixed = partial(_mixed_weight, tensor, 1 - first.key[1][0], size)
        shape = ir.Shape(tensor.shape.numpy())
        first.source.const_value = (
            mixed() if is_kept else ir.LazyTensor(mixed, tensor.dtype, shape, name=tensor.name)
        )
        for layer in layers:
            mixer.serve(layer, size)
    mixer.editor.commit()
    if not groups:
        context.warnings.append(
            "hadamard changed nothing: it needs matrix products whose inputs divide into blocks."
        )


def mixable(context: Context, config: HadamardConfig) -> list[dict[Layer, int]]:
    """For each weight that can be mixed, the layers that read it, with their block size."""
    excluded = context.excluded()
    by_weight = defaultdict[ir.Value, dict[Layer, int]](dict)
    for layer, local in context.select(config):
        if layer.name not in excluded:
            by_weight[layer.source][layer] = local.block_size
    return [layers for source, layers in by_weight.items() if _can_mix(source, layers)]


def _can_mix(source: ir.Value, layers: dict[Layer, int]) -> bool:
    """Whether `layers` are the weight's only readers, and agree on its axes and block size."""
    turned = [node.outputs[0] for node in source.consumers() if is_op(node, "Transpose")]
    uses = sum(len(value.uses()) + value.is_graph_output() for value in (source, *turned))
    kinds = {layer.kind for layer in layers}
    return (
        uses == len(layers) + len(turned)
        and kinds - {LayerKind.TABLE} == {LayerKind.LINEAR}
        and len({(layer.key, size) for layer, size in layers.items()}) == 1
        and all(x.input_axis == -1 and x.columns % size == 0 for x, size in layers.items())
    )


def _signs(size: int) -> Array:
    from scipy.linalg import hadamard

    signs: Array = hadamard(size, np.int8)
    return signs


def _mixed_weight(tensor: ir.TensorProtocol, axis: int, size: int) -> ir.TensorProtocol:
    """Compute H W / n, where `axis` is the weight's axis of input channels."""
    weight = tensor.numpy()
    mixing = _signs(size) / np.float32(size)
    if axis:
        mixed = weight.reshape(-1, size) @ mixing
    else:
        mixed = mixing @ weight.reshape(-1, size, weight.shape[1])
    return ir.Tensor(mixed.reshape(weight.shape), name=tensor.name)


class _Mixer:
    """Writes the nodes that multiply activations by H."""

    def __init__(self, context: Context, config: HadamardConfig) -> None:
        self.editor = GraphEditor(context.model)
        self._context = context
        self._config = config
        self._constants: dict[int, tuple[str, str]] = {}
        self._mixed: dict[object, str] = {}

    def serve(self, layer: Layer, size: int) -> None:
        """Mix the input of a product, or restore the output of a lookup, in blocks of `size`."""
        editor = self.editor
        if size not in self._constants:
            # Behind a Cast, which onnxruntime folds at load, it is no weight to be quantized.
            editor.beside(None)
            stored = editor.constant(f"hadamard_{size}_signs", _signs(size))
            self._constants[size] = (
                editor.add("Cast", [stored], f"hadamard_{size}", to=int(ir.DataType.FLOAT)),
                editor.constant(f"hadamard_{size}_shape", np.array([-1, size], np.int64)),
            )
        editor.beside(layer.node)
        if layer.kind is LayerKind.TABLE:
            rows = name_of(layer.node.outputs[0])
            self._write(editor.divert(rows, "_mixed"), rows, size)
            return
        if (key := (layer.input, layer.node.graph, size)) not in self._mixed:
            self._mixed[key] = editor.unique(f"mixed_{len(self._mixed)}")
            self._write(name_of(layer.input), self._mixed[key], size)
        editor.rewire(layer.node, 0, self._mixed[key])

    def _write(self, source: str, output: str, size: int) -> None:
        editor = self.editor
        matrix, by_block = self._constants[size]
        blocks = editor.add("Reshape", [source, by_block], f"{output}_blocks")
        product = editor.add("MatMul", [blocks, matrix], f"{output}_product")
        plan = NodePlan(Mode.FLOAT, reason="it mixes blocks of channels")
        self._context.assign(editor.queue[-1].name, plan, self._config, Claim.NAMED)
        shape = editor.add("Shape", [source], f"{output}_shape")
        is_new = self._context.model.opset_imports[""] >= _ALLOWS_EMPTY_OPSET
        editor.write("Reshape", [product, shape], [output], allowzero=1 if is_new else None)
