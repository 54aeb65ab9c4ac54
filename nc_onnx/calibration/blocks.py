"""Split a model's layers into blocks, and read their inputs one block at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from nc_onnx.calibration.sweep import Sweep
from nc_onnx.graph.values import name_of, reads, subgraphs_of
from nc_onnx.numerics.grid import Array
from nc_onnx.ops.layers import Layer
from nc_onnx.progress import track

#: The memory that the weights and Hessians of one block may take.
BLOCK_BYTES = 160 << 20
#: Input rows are buffered until there are this many. BLAS's threads spin after each call, and would
#: slow onnxruntime down if the two took turns often.
BUFFERED_ROWS = 8500

#: The layers' inputs for one sample. Each layer has a list for each sweep, with an array for each
#: time that the layer ran.
Inputs = dict[Layer, list[list[Array]]]
Walk = Iterator[tuple[list[Layer], Iterator[Inputs]]]


def walk(blocks: Iterable[list[Layer]], sweeps: list[Sweep], label: str) -> Walk:
    """Yield each block of layers, together with an iterator over its inputs.

    Args:
        blocks: The blocks, in an order in which they can run.
        sweeps: The passes that compute the inputs, such as a float and a quantized one.
        label: The name under which progress is shown.

    Yields:
        A block, and an iterator with its `Inputs` for each sample. Exhaust that iterator before you
        ask for the next block.
    """

    def inputs_of(block: list[Layer]) -> Iterator[Inputs]:
        values = [layer.input for layer in block]
        for readings in zip(*(sweep.advance(values) for sweep in sweeps), strict=True):
            yield {x: [one.get(name_of(x.input), []) for one in readings] for x in block}

    for block in track(list(blocks), label):
        yield block, inputs_of(block)
    for sweep in sweeps:
        sweep.finish()


def by_memory(
    layers: list[Layer], second_order: bool = True, block_bytes: int = BLOCK_BYTES
) -> Iterator[list[Layer]]:
    """Split layers into consecutive blocks of bounded memory.

    Args:
        layers: The layers, in graph order.
        second_order: Whether a Hessian is kept for each input, and has to be counted.
        block_bytes: The most that a block's weights and Hessians may take. Layers that share an
            input stay in one block even if they exceed it.
    """
    block: list[Layer] = []
    size = 0
    for layer in layers:
        is_new_input = not block or block[-1].input is not layer.input
        hessian = layer.groups * layer.columns * (layer.columns + BUFFERED_ROWS)
        cost = 4 * (layer.size + hessian * (is_new_input and second_order))
        if block and is_new_input and size + cost > block_bytes:
            yield block
            block = []
            size = 0
        block.append(layer)
        size += cost
    if block:
        yield block


def by_depth(model: ir.Model, layers: list[Layer]) -> Iterator[list[Layer]]:
    """Split layers into blocks, so that each layer depends only on those of earlier blocks."""
    chosen = {layer.node for layer in layers}
    depth: dict[object, int] = {}
    nested: dict[object, int] = {}
    for node in model.graph:
        own = max((depth.get(value.producer(), 0) for value in reads(node)), default=0)
        inside = [node, *(inner for body in subgraphs_of(node) for inner in body.all_nodes())]
        nested.update(dict.fromkeys(inside, own))
        depth[node] = own + (not chosen.isdisjoint(inside))
    ordered = sorted(layers, key=lambda layer: nested[layer.node])
    for _, wave in itertools.groupby(ordered, key=lambda layer: nested[layer.node]):
        yield list(wave)
