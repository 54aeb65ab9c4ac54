"""Choose the Convs that the default recipe writes as matrix products with run-time scales.

The product is faster than a float Conv if it has many output channels. It is slower than a static
Conv, so it replaces one only where fixed scales would be too noisy.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from nc_onnx import DynamicQuantConfig, StaticQuantConfig
from nc_onnx.plugin import (
    Array,
    Context,
    Layer,
    LayerKind,
    Mode,
    NodePlan,
    Plan,
    RowScales,
    Work,
    array_of,
    constants,
    costs_of,
    infer_shapes,
    input_rows,
    integer_weight,
    is_listed,
    is_op,
    layers_of,
    operator_of,
)

from ..rewrites.conv_products import copies_per_patch, why_no_product
from ..static_quant import plan_static
from .config import Task

_BATCHES = 2
_PATCHES_PER_BATCH = 128
_STEPS = 255


@dataclass(frozen=True)
class _Noise:
    """What rounding its activations adds to a Conv's result, as a share of that result's power."""

    #: With one scale for the whole input, and one for the result.
    fixed: float
    #: With a scale for each patch.
    by_patch: float


def better_as_products(task: Task, fixed: list[Layer]) -> list[Layer]:
    """The Convs that are both fast and accurate only as matrix products.

    Args:
        task: What the recipe is chosen for.
        fixed: The layers that fixed scales would speed up.
    """
    context = task.context
    # A quantizer that the user added replaces the recipe's, and with it the scale for each patch.
    if context.samples is None or not context.target.contrib_ops or context.quantizers:
        return []
    convs = [x for x in task.layers if x.kind is LayerKind.CONV and not why_no_product(x)]
    in_regions = _handing_on_integers(context.model, fixed) if convs else set()
    costs = costs_of(context.target)
    saving_per_row = costs["float_conv"] - costs["static_product"]
    # A product with fewer output channels saves less on each value than it takes to quantize it.
    convs = [x for x in convs if x.rows * saving_per_row > costs["quantize"]]
    if not (convs := [layer for layer in convs if layer.node not in in_regions]):
        return []

    work = context.work()
    least = constants.WORTH_A_PRODUCT * sum(work.in_float.values())
    saved = {layer: _time_saved(context, work, layer) for layer in convs}
    convs = [layer for layer in convs if saved[layer] > 0]
    if sum(map(saved.__getitem__, convs)) < least:
        return []
    convs = _quantizable(task, convs)
    noises = _noises(context, convs)
    floor = 10 ** (-constants.LAYER_FLOOR_DB / 10)
    chosen = []
    for chain in _chains(context.model, [layer for layer in convs if layer in noises]):
        static = [layer for layer in chain if layer in fixed]
        as_static = sum(noises[layer].fixed for layer in static)
        as_products = sum(noises[layer].by_patch for layer in chain)
        if as_products < max(floor, constants.PRODUCT_NOISE * as_static):
            chosen += [layer for layer in chain if as_static > floor or layer not in static]
    return chosen if sum(map(saved.__getitem__, chosen)) >= least else []


def integer_region(model: ir.Model, layers: list[Layer]) -> set[ir.Node]:
    """The nodes of static `layers`, and the operators after them that can stay on integers.

    A region goes on through each integer operator that reads nothing from outside it.
    """
    region = {layer.node for layer in layers}
    for node in model.graph.all_nodes():
        is_passing = is_listed(node) and operator_of(node).fuses(node) and not is_op(node, "Conv")
        producers = _float_producers(node)
        if is_passing and producers and producers <= region:
            region.add(node)
    return region


def _float_producers(node: ir.Node) -> set[ir.Node | None]:
    """The node that writes each of this one's float activations, or None for a model's input."""
    floats = (value for value in node.inputs if value and value.dtype == ir.DataType.FLOAT)
    return {value.producer() for value in floats if array_of(value) is None}


def _handing_on_integers(model: ir.Model, fixed: list[Layer]) -> set[ir.Node]:
    """The static Convs that get integers from another one, and the nodes that bring them."""
    region = integer_region(model, fixed)
    linked: set[ir.Node] = set()
    for node in reversed(list(model.graph.all_nodes())):
        if node in region and (is_op(node, "Conv") or node in linked):
            for producer in region.intersection(_float_producers(node)):
                linked.update((node, producer))
    return linked


def _quantizable(task: Task, convs: list[Layer]) -> list[Layer]:
    """Leave out the Convs that must compute in float, such as those of a spectrogram."""
    scratch = task.context.scratch()
    plan_static(scratch, task.config.derive(StaticQuantConfig))
    return [layer for layer in convs if scratch.form(layer).mode is Mode.STATIC]


def _time_saved(context: Context, work: Work, layer: Layer) -> float:
    """How much less time the Conv takes as a dynamic product than in float, by the target's table.

    The Transposes are left out, since most of them cancel.
    """
    patches = work.sizes.count(layer.node.outputs[0]) // layer.rows
    product = _product_alone(layer, patches)
    weight = integer_weight(None, DynamicQuantConfig(), context.target)
    form = NodePlan(Mode.DYNAMIC, weight, rows=RowScales(), operator_form=True)
    multiplying = Work(product, context.target).total(Plan(context.target, {"product": form}))
    copying = costs_of(context.target)["float_copy"] * patches * copies_per_patch(layer)
    return work.in_float[layer.node] - multiplying - copying


def _product_alone(layer: Layer, patches: int) -> ir.Model:
    """A model of just the matrix product that a Conv would become. It is only for pricing."""

    def constant(name: str, *shape: int) -> ir.Value:
        zeros = ir.Tensor(np.broadcast_to(np.float32(0), shape), name=name)
        return ir.val(name, ir.DataType.FLOAT, shape, const_value=zeros)

    rows = ir.val("patches", ir.DataType.FLOAT, (patches, layer.columns))
    weight = constant("weight", layer.columns, layer.rows)
    bias = constant("bias", layer.rows)
    nodes = [ir.node("MatMul", [rows, weight], name="product")]
    if layer.bias is not None:
        nodes.append(ir.node("Add", [nodes[0].outputs[0], bias]))
    graph = ir.Graph(
        [rows], [], nodes=nodes, initializers=[weight, bias], opset_imports={"": 13}, name="product"
    )
    model = ir.Model(graph, ir_version=8)
    infer_shapes(model)
    return model


def _noises(context: Context, convs: list[Layer]) -> dict[Layer, _Noise]:
    """Estimate each Conv's noise on a few batches. One that they do not reach is left out."""
    patches = defaultdict[Layer, list[Array]](list)
    extremes = defaultdict[Layer, list[float]](list)
    for _, samples in context.blocks("auto", convs, at_most=_BATCHES):
        for seed, inputs in enumerate(samples):
            for layer, (arrays,) in inputs.items():
                for array in (a for a in arrays[:_BATCHES] if a.size and np.isfinite(a.sum())):
                    patches[layer].append(input_rows(layer, array, _PATCHES_PER_BATCH, seed)[0])
                    extremes[layer] += [array.min(), array.max()]
    return {x: _noise(x, np.concatenate(patches[x]), np.ptp(extremes[x])) for x in patches}


def _noise(layer: Layer, patches: Array, input_range: float) -> _Noise:
    """Rounding to a step adds noise with a power of a twelfth of that step's square."""
    weight = layer.matrix()
    results = patches.astype(float) @ weight.T
    signal = results.var(axis=0).sum() + 1e-30
    gain = np.square(weight, dtype=float).sum()
    bias = 0 if layer.bias is None else layer.bias
    fixed = gain * (input_range / _STEPS) ** 2 + layer.rows * (np.ptp(results + bias) / _STEPS) ** 2
    by_patch = gain * np.square(np.ptp(patches, axis=1) / _STEPS, dtype=float).mean()
    return _Noise(float(fixed / 12 / signal), float(by_patch / 12 / signal))


def _chains(model: ir.Model, convs: list[Layer]) -> list[list[Layer]]:
    """Group the Convs that follow each other with no skip connection, so that their noise adds."""
    by_node = {layer.node: layer for layer in convs}
    chains = defaultdict[ir.Node, list[Layer]](list)
    # For each node that depends on a single chain, the first Conv of that chain.
    heads: dict[ir.Node | None, ir.Node] = {}
    for node in model.graph.all_nodes():
        sources = {heads.get(producer) for producer in _float_producers(node)}
        head = sources.pop() if len(sources) == 1 else None
        if node in by_node:
            heads[node] = head or node
            chains[heads[node]].append(by_node[node])
        elif head is not None and not layers_of(node):
            heads[node] = head
    return list(chains.values())
