"""Write onnxruntime's fused mixture of experts as QMoE, which multiplies integers."""

from __future__ import annotations

import onnxruntime

from nc_onnx.graph.editor import attributes_of
from nc_onnx.graph.values import MICROSOFT, attribute, input_at, name_of
from nc_onnx.numerics.weights import WeightSpec
from nc_onnx.ops.layers import Layer, layers_of
from nc_onnx.ops.releases import checked_release, is_newer
from nc_onnx.ops.targets import Target
from nc_onnx.quantizer.plan import NodePlan
from nc_onnx.quantizer.storage import Storage
from nc_onnx.quantizer.weight_only import packed_zero_points

# The kernel multiplies integers only for weights in blocks, and with an accuracy level.
_BLOCK = 32
# QMoE has had an accuracy level since this release of onnxruntime.
_FIRST_RELEASE = "1.31"


def has_expert_kernel(layer: Layer, spec: WeightSpec, target: Target) -> bool:
    """Whether QMoE can take the place of this layer's node on the target, with these weights."""
    if layer.node.op_type != "MoE" or not target.contrib_ops:
        return False
    # The installed release counts too, since it has to verify the result.
    releases = (target.min_runtime, checked_release(onnxruntime.__version__))
    if any(is_newer(_FIRST_RELEASE, release) for release in releases):
        return False
    # The CPU's QMoE always normalises the chosen experts' weights, whatever the attribute says.
    if not attribute(layer.node, "normalize_routing_weights"):
        return False
    layers = layers_of(layer.node)
    grid = spec.grid
    block = spec.group_size or _BLOCK
    is_whole = [x.index for x in layers] == [2, 4] and input_at(layer.node, 6) is None
    is_centred = grid.symmetric and grid.dtype.signed and grid.dtype.bits in (4, 8)
    has_kernel = grid.dtype.bits in target.nbits_kernels
    fits = block in (32, 64, 128) and all(x.columns % block == 0 for x in layers)
    return is_whole and is_centred and has_kernel and fits


def write_experts(storage: Storage, layers: list[Layer], plan: NodePlan) -> None:
    """Queue a QMoE in place of the MoE node whose two weights are `layers`."""
    assert plan.weight is not None
    editor = storage.editor
    node = layers[0].node
    block = plan.weight.group_size or _BLOCK
    inputs = [name_of(value) for value in node.inputs[:2]]
    zero_points = []
    for layer in layers:
        blocks = storage.blocks(layer, plan.weight, block)
        scale = blocks.scale_name
        shape = (layer.rows, blocks.count)
        if blocks.scale_shape != shape:
            scale = editor.add("Expand", [scale, storage.integers(*shape)], f"{scale}_expanded")
        by_expert = storage.integers(*layer.shape[:2], -1)
        inputs += [
            editor.add("Reshape", [x, by_expert], f"{x}_stacked") for x in (blocks.data, scale)
        ]
        inputs.append(name_of(input_at(node, layer.index + 1)))
        stacked = (*layer.shape[:2], blocks.count)
        zero_points.append(packed_zero_points(storage, blocks, stacked, plan.accuracy_level))
    # The weight, scales and bias of a third matrix come before the zero points.
    inputs += ["", "", "", *zero_points]
    editor.write(
        "QMoE",
        inputs,
        [name_of(node.outputs[0])],
        stands_for=node,
        domain=MICROSOFT,
        expert_weight_bits=plan.weight.grid.dtype.bits,
        block_size=block,
        accuracy_level=plan.accuracy_level,
        **attributes_of(node),
    )
