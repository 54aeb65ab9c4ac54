"""Scale each token of a layer's input, where the outliers are whole tokens and not channels.

Each row is divided by its own peak before a matrix product, and the result multiplied by it again.
"""

from __future__ import annotations

import numpy as np

from nc_onnx.plugin import Array, Context, GraphEditor, Layer, constants, name_of

# The two ways of scaling are compared on this many batches.
_SAMPLES = 4


def _span(array: Array) -> float:
    return float(max(array.max(), 0) - min(array.min(), 0))


def _is_better(layer: Layer, arrays: list[Array], factors: Array, floor: float) -> bool:
    """Whether token scaling leaves clearly less noise on `arrays` than the channel factors."""
    matrix = layer.matrix()
    gains = np.einsum("rc,rc->c", matrix, matrix)
    by_channel = by_token = 0.0
    for array in arrays:
        peaks = np.maximum(array.max(axis=-1, keepdims=True), floor)
        by_channel += _span(array / factors) ** 2 * float(gains @ factors**2)
        by_token += (_span(array / peaks) * float(np.median(peaks))) ** 2 * float(gains.sum())
    return by_token < constants.TOKEN_SCALING_NOISE * by_channel


def scale_tokens(context: Context, proposals: dict[Layer, tuple[Array, float]]) -> set[Layer]:
    """Scale by token wherever that beats the proposed channel factors. Returns those layers.

    Args:
        context: Holds the model to edit, and the samples.
        proposals: For each layer, its channel factors and the magnitude of its most negative
            input. Peaks are kept above that magnitude, which saves an Abs at run time.
    """
    if not proposals or context.samples is None:
        return set()
    chosen = []
    for block, samples in context.blocks("smooth_quant", proposals, at_most=_SAMPLES):
        inputs = list(samples)
        for layer in block:
            arrays = [array for one in inputs for array in one[layer][0] if array.size]
            if _is_better(layer, arrays, *proposals[layer]):
                chosen.append(layer)
    editor = GraphEditor(context.model)
    for layer in chosen:
        _rewrite(editor, layer, proposals[layer][1])
    editor.commit()
    return set(chosen)


def _rewrite(editor: GraphEditor, layer: Layer, floor: float) -> None:
    """Queue the nodes that divide each row before the layer and multiply it back afterwards."""
    source = name_of(layer.input)
    output = name_of(layer.node.outputs[0])
    editor.beside(layer.node)
    if editor.model.opset_imports[""] >= 18:
        peak = editor.add(
            "ReduceMax", [source, editor.constant("last_axis", [-1])], f"{source}_peak"
        )
    else:
        peak = editor.add("ReduceMax", [source], f"{source}_peak", axes=[-1])
    peak = editor.add("Max", [peak, editor.constant(f"{source}_floor", np.float32(floor))], peak)
    inverse = editor.add("Reciprocal", [peak], f"{source}_inverse_peak")
    editor.rewire(layer.node, 0, editor.add("Mul", [source, inverse], f"{source}_by_token"))
    editor.write("Mul", [editor.divert(output, "_by_token"), peak], [output])
