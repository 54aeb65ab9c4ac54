"""How to rewrite a node whose operator changed its form or its meaning at some opset."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import onnx_ir as ir

from nc_onnx.errors import ModelError
from nc_onnx.graph.edits import Rewriter, drop_if_unused, pop_attribute, set_attributes, set_input
from nc_onnx.graph.normalize._retired import RETIRED_AT_10, adapt_variance_normalization
from nc_onnx.graph.values import attribute, constant_of, graph_of, input_at, is_used

Adapter = Callable[[Rewriter, ir.Node], None]


def _refuse(node: ir.Node, reason: str) -> NoReturn:
    raise ModelError(
        f"{node.op_type} node {node.name!r} cannot be converted to a newer opset: {reason}. "
        "Export the model again with a newer opset."
    )


def _constant(rewriter: Rewriter, node: ir.Node, role: str, data: Any, dtype: Any) -> ir.Value:
    return rewriter.constant(graph_of(node), f"{node.name}_{role}", np.array(data, dtype))


def _to_inputs(*names: str, dtype: Any = np.int64) -> Adapter:
    """The named attributes become the inputs after the first."""

    def adapt(rewriter: Rewriter, node: ir.Node) -> None:
        for index, name in enumerate(names, 1):
            data = pop_attribute(node, name)
            if data is not None and np.size(data):
                set_input(node, index, _constant(rewriter, node, name, data, dtype))

    return adapt


def _input_dtype(node: ir.Node) -> Any:
    """The float type of the first input, which the operator's new inputs must share."""
    source = node.inputs[0]
    assert source is not None
    # Only the result of an undeclared custom operator has no type; those are nearly all float32.
    return (source.dtype or node.outputs[0].dtype or ir.DataType.FLOAT).numpy()


def _clip(rewriter: Rewriter, node: ir.Node) -> None:
    with np.errstate(over="ignore"):
        _to_inputs("min", "max", dtype=_input_dtype(node))(rewriter, node)


def _pad(rewriter: Rewriter, node: ir.Node) -> None:
    fill = pop_attribute(node, "value", 0.0)
    _to_inputs("pads")(rewriter, node)
    if fill:
        set_input(node, 2, _constant(rewriter, node, "value", fill, _input_dtype(node)))


def _top_k(rewriter: Rewriter, node: ir.Node) -> None:
    rewriter.give(node, 1, f"{node.name}_k", np.array([pop_attribute(node, "k")], np.int64))


def _dropout_mask(rewriter: Rewriter, node: ir.Node) -> None:
    if any(is_used(mask) for mask in node.outputs[1:]):
        _refuse(node, "its mask is read, and is undefined outside training")
    node.resize_outputs(1)


def _spatial_batch_norm(rewriter: Rewriter, node: ir.Node) -> None:
    """Statistics per activation are statistics per channel of the flattened input."""
    if pop_attribute(node, "spatial", 1):
        return
    shape = rewriter.before(node, "Shape", node.inputs[:1])
    flat = _constant(rewriter, node, "flat", [-1], np.int64)
    node.replace_input_with(0, rewriter.before(node, "Flatten", node.inputs[:1], axis=1))
    for index in range(1, len(node.inputs)):
        node.replace_input_with(index, rewriter.before(node, "Reshape", [node.inputs[index], flat]))
    rewriter.after(node.outputs[0], "Reshape", shape)


def _training_batch_norm(rewriter: Rewriter, node: ir.Node) -> None:
    if any(output.name for output in node.outputs[1:]):
        _refuse(node, "it is in training mode")
    node.resize_outputs(1)


def _scan(rewriter: Rewriter, node: ir.Node) -> None:
    """Scan lost its batch axis, so an outer Scan now walks over the batch."""
    if node.inputs[0] is not None:
        _refuse(node, "newer versions have no sequence_lens input")
    operands = node.inputs[1:]
    rows = [ir.Value(name=rewriter.value_name(f"{node.name}_row")) for _ in operands]
    results = [ir.Value(name=rewriter.value_name(f"{node.name}_result")) for _ in node.outputs]
    attributes = {name: pop_attribute(node, name) for name in ("body", "num_scan_inputs")}
    if directions := pop_attribute(node, "directions"):
        attributes["scan_input_directions"] = directions
    body = attributes["body"]
    for outer, inner in zip([*rows, *results], [*body.inputs, *body.outputs], strict=True):
        outer.type = inner.type
    name = rewriter.node_name(f"{node.name}_sequence")
    inner_scan = ir.node("Scan", rows, attributes, outputs=results, name=name)
    over_batch = ir.Graph(rows, results, nodes=[inner_scan], name=name)
    set_attributes(node, body=over_batch, num_scan_inputs=len(operands))
    for index, operand in enumerate(operands):
        node.replace_input_with(index, operand)
    node.resize_inputs(len(operands))


def _upsample(rewriter: Rewriter, node: ir.Node) -> None:
    node.op_type = "Resize"
    node.meta["only_enlarges"] = True


def _resize(rewriter: Rewriter, node: ir.Node) -> None:
    """The old Resize has asymmetric coordinates; nearest rounds up on axes that shrink."""
    scales = node.inputs[1]
    region = _constant(rewriter, node, "roi", [], np.float32)
    mode = "nearest" if attribute(node, "mode", "nearest") == "nearest" else "linear"
    options = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    if mode == "nearest":
        options["nearest_mode"] = "floor"
        known = constant_of(scales)
        may_shrink = not node.meta.get("only_enlarges") and (
            known is None or known.numpy().min() < 1
        )
        if may_shrink and known is not None and known.numpy().max() <= 1:
            options["nearest_mode"] = "ceil"
        elif may_shrink:
            one = _constant(rewriter, node, "one", 1.0, np.float32)
            inputs = [node.inputs[0], region, rewriter.before(node, "Min", [scales, one])]
            shrunk = rewriter.before(node, "Resize", inputs, **options | {"nearest_mode": "ceil"})
            node.replace_input_with(0, shrunk)
            scales = rewriter.before(node, "Max", [scales, one])
    set_attributes(node, **options)
    set_input(node, 1, region)
    set_input(node, 2, scales)


def _resize_at_13(rewriter: Rewriter, node: ir.Node) -> None:
    """Resize's empty inputs became omitted ones, and it lost a mode of coordinates."""
    for index in (1, 2):
        value = input_at(node, index)
        tensor = constant_of(value)
        if tensor is not None and tensor.size == 0:
            node.replace_input_with(index, None)
            drop_if_unused(value)
    if attribute(node, "coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        _replace_tf_half_pixel(rewriter, node)


def _replace_tf_half_pixel(rewriter: Rewriter, node: ir.Node) -> None:
    """Rewrite a Resize that reads its input at (x + 0.5) / scale."""
    is_nearest = attribute(node, "mode", "nearest") == "nearest"
    if is_nearest and attribute(node, "nearest_mode") == "floor":
        # This is what TensorFlow's exporter writes. half_pixel reads half a pixel earlier, so
        # rounding to the nearest pixel does what rounding down did.
        set_attributes(
            node, coordinate_transformation_mode="half_pixel", nearest_mode="round_prefer_ceil"
        )
        return
    # The position is also (2x + 1) / (2 * scale): the odd entries of a result twice as large.
    # Axes that are not resized must stay so.
    has_sizes = input_at(node, 3) is not None
    index = 3 if has_sizes else 2
    wanted = node.inputs[index]
    if has_sizes:
        unchanged = rewriter.before(node, "Shape", node.inputs[:1])
    else:
        unchanged = _constant(rewriter, node, "unit_scale", 1, np.float32)
    one = _constant(rewriter, node, "one", 1, np.int64)
    two = _constant(rewriter, node, "two", 2, np.int64)
    is_unchanged = rewriter.before(node, "Equal", [wanted, unchanged])
    steps = rewriter.before(node, "Where", [is_unchanged, one, two])
    starts = rewriter.before(node, "Sub", [steps, one])
    far = _constant(rewriter, node, "far", 2**61, np.int64)
    ends = rewriter.before(node, "Mul", [steps, far])
    dtype = ir.DataType.INT64 if has_sizes else ir.DataType.FLOAT
    factors = rewriter.before(node, "Cast", [steps], to=int(dtype))
    node.replace_input_with(index, rewriter.before(node, "Mul", [wanted, factors]))
    set_attributes(node, coordinate_transformation_mode="asymmetric")
    rewriter.after(node.outputs[0], "Slice", starts, ends, None, steps)


def _scatter(rewriter: Rewriter, node: ir.Node) -> None:
    node.op_type = "ScatterElements"


def _roi_align(rewriter: Rewriter, node: ir.Node) -> None:
    set_attributes(node, coordinate_transformation_mode="output_half_pixel")


def _split(rewriter: Rewriter, node: ir.Node) -> None:
    if input_at(node, 1) is None:
        node.resize_inputs(1)
        set_attributes(node, num_outputs=len(node.outputs))


def _dft(rewriter: Rewriter, node: ir.Node) -> None:
    set_input(node, 2, _constant(rewriter, node, "axis", pop_attribute(node, "axis", 1), np.int64))


def _grid_sample(rewriter: Rewriter, node: ir.Node) -> None:
    set_attributes(node, mode=attribute(node, "mode", "bilinear").removeprefix("bi"))


def _group_normalization(rewriter: Rewriter, node: ir.Node) -> None:
    """Scale and bias had one entry per group, and now have one per channel."""
    groups = _constant(rewriter, node, "groups", [attribute(node, "num_groups")], np.int64)
    column = _constant(rewriter, node, "column", [-1, 1], np.int64)
    flat = _constant(rewriter, node, "flat", [-1], np.int64)
    channels = rewriter.before(node, "Shape", node.inputs[:1], start=1, end=2)
    group_size = rewriter.before(node, "Div", [channels, groups])
    for index in (1, 2):
        per_group = rewriter.before(node, "Reshape", [node.inputs[index], column])
        repeated = rewriter.before(node, "Expand", [per_group, group_size])
        node.replace_input_with(index, rewriter.before(node, "Reshape", [repeated, flat]))


def adapt_softmax(rewriter: Rewriter, node: ir.Node) -> None:
    """Before opset 13, these operators worked on all axes from ``axis`` on, taken together."""
    source = node.inputs[0]
    assert source is not None
    axis = attribute(node, "axis", 1)
    shape = source.shape if source.shape is not None else node.outputs[0].shape
    if axis == -1 or (shape is not None and all(size == 1 for size in shape.dims[axis:][1:])):
        set_attributes(node, axis=axis)
        return
    original_shape = rewriter.before(node, "Shape", [source])
    node.replace_input_with(0, rewriter.before(node, "Flatten", [source], axis=axis))
    set_attributes(node, axis=-1)
    rewriter.after(node.outputs[0], "Reshape", original_shape)


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")

# Keyed by the opset that made the change.
ADAPTERS: dict[int, dict[str, Adapter]] = {
    9: {
        "BatchNormalization": _spatial_batch_norm,
        "MeanVarianceNormalization": adapt_variance_normalization,
        "Scan": _scan,
        "Upsample": _to_inputs("scales", dtype=np.float32),
    },
    10: {
        "Dropout": _dropout_mask,
        "Slice": _to_inputs("starts", "ends", "axes"),
        "TopK": _top_k,
        "Upsample": _upsample,
        **RETIRED_AT_10,
    },
    11: {"Clip": _clip, "Pad": _pad, "Resize": _resize, "Scatter": _scatter},
    12: {"Dropout": _to_inputs("ratio", dtype=np.float32)},
    13: {
        "ReduceSum": _to_inputs("axes"),
        "Resize": _resize_at_13,
        "Split": _to_inputs("split"),
        "Squeeze": _to_inputs("axes"),
        "Unsqueeze": _to_inputs("axes"),
    },
    14: {"BatchNormalization": _training_batch_norm},
    16: {"RoiAlign": _roi_align},
    18: {"Split": _split, **{f"Reduce{name}": _to_inputs("axes") for name in _REDUCTIONS}},
    20: {"DFT": _dft, "GridSample": _grid_sample},
    21: {"GroupNormalization": _group_normalization},
}
