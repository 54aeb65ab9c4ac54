"""What one node does in one run, as amounts of the kinds in a target's table of costs."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator

import onnx_ir as ir

from nc_onnx.config import WeightFormat
from nc_onnx.graph.gates import hard_gate
from nc_onnx.graph.values import attribute, input_at, is_op, name_of, sole_consumer
from nc_onnx.ops.layers import Layer, LayerKind, layers_of
from nc_onnx.ops.table import Role, operator_of
from nc_onnx.precision.constants import CONV_LANES
from nc_onnx.precision.sizes import Sizes
from nc_onnx.quantizer.placement import Placement
from nc_onnx.quantizer.plan import Mode, NodePlan, Plan

Amounts = Iterator[tuple[str, float]]

_VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Shape", "Size")
_POOLS = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
_CURVES = (
    *("Sigmoid", "Tanh", "Erf", "Gelu", "Exp", "Log", "Elu", "Selu", "Celu", "Softplus", "Mish"),
    *("Softmax", "LogSoftmax", "Sin", "Cos", "Swish", "BiasGelu", "FastGelu", "QuickGelu"),
)


def _dequantizes(form: NodePlan | None) -> bool:
    """Whether a layer that computes in float decodes its weight in every run."""
    if form is None or form.weight is None:
        return False
    return form.mode is Mode.STATIC or form.storage is WeightFormat.DequantizeLinear


class Operations:
    """Counts for the nodes of one placement. Each conversion is charged to one integer node."""

    def __init__(self, sizes: Sizes, plan: Plan, placement: Placement) -> None:
        self._sizes = sizes
        self._plan = plan
        self._placement = placement
        self._static = placement.nodes
        self._writers = {v: node for node in self._static for v in placement.outputs[node]}
        self._first_readers = {
            value: node for node in reversed(self._static) for value in placement.inputs[node]
        }
        self._first_dynamic_readers: dict[Hashable, ir.Node] = {}

    def of(self, node: ir.Node) -> Amounts:
        form = self._plan.nodes.get(name_of(node))
        layers = [x for x in layers_of(node) if x.kind is not LayerKind.TABLE and not x.loose]
        if is_op(node, "Conv") and layers:
            yield from self._convolution(layers[0], form)
        elif layers or is_op(node, "MatMul", "Gemm", "Conv"):
            yield from self._product(node, layers, form)
        elif not is_op(node, *_VIEWS) and node.outputs[0].dtype in (None, ir.DataType.FLOAT):
            yield from self._weightless(node)
        if node in self._static:
            yield from self._conversions(node)

    def _arithmetic(self, node: ir.Node) -> str:
        """How the node's kernel computes: "float", "static", "dynamic" or "blockwise"."""
        form = self._plan.nodes.get(name_of(node))
        if form is None or (form.mode is Mode.STATIC and node not in self._static):
            return "float"
        if form.mode is Mode.WEIGHT_ONLY:
            return "blockwise" if form.storage is WeightFormat.MatMulNBits else "float"
        grids = [form.activation.grid, *([form.weight.grid] if form.weight else [])]
        widths = {grid.dtype.bits for grid in grids}
        # An accelerator's 16 bits are priced as its floats, which are float16.
        has_kernel = widths == {8} if self._plan.target.onnxruntime_cpu else max(widths) <= 8
        return (
            form.mode.value if has_kernel and form.mode in (Mode.STATIC, Mode.DYNAMIC) else "float"
        )

    def _convolution(self, layer: Layer, form: NodePlan | None) -> Amounts:
        how = self._arithmetic(layer.node)
        results = self._sizes.count(layer.node.outputs[0])
        yield from self._weights(layer, form, how)
        yield f"{how}_call", 1
        if how == "float" and _dequantizes(form):
            how = "unpacked"  # only a constant weight is laid out for the fast kernels
        if layer.is_depthwise:
            is_odd = how == "static" and layer.rows % CONV_LANES
            yield f"{how}_depthwise{'_odd' if is_odd else ''}", results * layer.columns
        elif how == "static" and form is not None and form.in_blocks:
            yield from self._in_blocks(layer, results)
        else:
            rows = layer.rows // layer.groups
            yield (
                f"{how}_conv",
                results / rows * -(-rows // CONV_LANES) * CONV_LANES * layer.columns,
            )
            is_pointwise = layer.columns == layer.shape[1]
            if how == "static" and not is_pointwise and (layer.shape[1] % 4 or layer.groups > 1):
                yield "static_patches", results / rows * layer.columns
        yield f"{how}_conv_result", results
        if how == "dynamic":
            yield "dynamic_input", self._sizes.count(layer.input)

    def _in_blocks(self, layer: Layer, results: int) -> Amounts:
        """A Conv on blocks of pixels. It takes a Pad and two Transposes, and a larger kernel."""
        strides = attribute(layer.node, "strides")
        sides = (side + -side % step for side, step in zip(layer.shape[2:], strides, strict=True))
        columns = layer.shape[1] * math.prod(sides)
        yield "static_conv", results * columns
        yield "block_patches", results / layer.rows * columns
        yield "static_copy", 3 * self._sizes.count(layer.input)
        yield "static_call", 6

    def _product(self, node: ir.Node, layers: list[Layer], form: NodePlan | None) -> Amounts:
        how = self._arithmetic(node)
        sizes = self._sizes
        dims = sizes.dims(node.inputs[0]) or (1,)
        results = sizes.count(node.outputs[0])
        if is_op(node, "Conv"):
            multiply_adds = results * math.prod(sizes.dims(node.inputs[1])[1:])
        elif layers and is_op(node, "ConvTranspose"):
            multiply_adds = math.prod(dims) * layers[0].size // layers[0].shape[0]
        elif layers and is_op(node, "MatMul", "Gemm", "DeformConv"):
            stacked = is_op(node, "MatMul") and layers[0].index and len(layers[0].shape) > 2
            multiply_adds = results * (layers[0].shape[-2] if stacked else layers[0].columns)
        elif layers:
            multiply_adds = math.prod(dims[:-1]) * sum(layer.size for layer in layers)
        else:
            multiply_adds = results * dims[0 if attribute(node, "transA") else -1]
        kernel = "static" if how == "dynamic" else how
        yield f"{kernel}_product", multiply_adds
        yield f"{kernel}_product_result", results
        yield f"{how}_call", 1
        for layer in layers:
            yield from self._weights(layer, form, how)
        if how == "dynamic" and form is not None:
            yield from self._run_time_scales(node, form, math.prod(dims), results)

    def _run_time_scales(self, node: ir.Node, form: NodePlan, inputs: int, results: int) -> Amounts:
        """The work around a dynamic product. The first reader of a tensor pays to quantize it."""
        if form.rows is None:
            yield "dynamic_input", inputs
            return
        is_first = self._quantizes(node, form)
        layer = layers_of(node)[0]
        rows = inputs // (layer.columns if len(layer.shape) == 2 else layer.shape[-2])
        # The scales and the bias take a pass over the result each. Without onnxruntime's own
        # kernel, so do the Cast and the weight's scales.
        passes = 1 + (layer.bias_slot is not None) + (0 if self._plan.target.contrib_ops else 2)
        yield "float_elementwise", passes * results
        yield "float_call", passes
        yield "row_pass", passes * rows
        if is_first:
            reductions = len(form.rows.reductions)
            yield "float_reduce", reductions * inputs
            yield "float_elementwise", inputs
            yield "quantize", inputs
            yield "row_pass", (reductions + 1) * rows
            yield "static_call", 2 * reductions + 3

    def _quantizes(self, node: ir.Node, form: NodePlan) -> bool:
        """Whether no earlier node that is being priced reads the same run-time integers."""
        key = node.inputs[0], form.rows
        return self._first_dynamic_readers.setdefault(key, node) is node

    def _weights(self, layer: Layer, form: NodePlan | None, how: str) -> Amounts:
        if form is None or form.weight is None:
            yield "float_weight", layer.size
        elif how != "float":
            kind = "blockwise_weight" if how == "blockwise" else "static_weight"
            yield kind, layer.size * form.weight.grid.dtype.bits / 8
        else:
            yield "float_weight", layer.size
            if _dequantizes(form):
                yield "dequantized_weight", layer.size

    def _weightless(self, node: ir.Node) -> Amounts:
        how = "static" if self._arithmetic(node) == "static" else "float"
        results = sum(map(self._sizes.count, node.outputs))
        role = operator_of(node).role
        if node.outputs[0] in self._writers and node not in self._static:
            return  # the bias of a static MatMul
        if how == "static" and role is Role.CLAMP:
            return
        if how == "float" and self._joins_float_layer(node):
            if hard_gate(node):
                yield "float_fused_gate", results
            return
        yield f"{how}_call", 1
        if how == "static" and is_op(node, "AveragePool"):
            yield "static_average", results * math.prod(attribute(node, "kernel_shape"))
        elif is_op(node, *_POOLS) or node.op_type.startswith("Reduce"):
            window = math.prod(attribute(node, "kernel_shape", ()))
            kind = f"{how}_pool" if window > 1 else f"{how}_reduce"
            yield kind, max(results * window, self._sizes.count(input_at(node, 0)))
        elif is_op(node, "Resize") and attribute(node, "mode") == "cubic":
            yield "cubic_resize", results
        elif role is Role.MOVER or is_op(node, "Concat"):
            yield f"{how}_copy", results
        elif node.op_type in _CURVES or "Normalization" in node.op_type:
            yield f"{how}_curve", results
        elif how == "float":
            yield "float_elementwise", results * (2 if is_op(node, "HardSwish") else 1)
        else:
            if not is_op(node, "Mul"):
                yield "static_add", results
            if is_op(node, "Mul", "HardSwish"):
                yield "static_mul", results

    def _joins_float_layer(self, node: ir.Node) -> bool:
        """Whether onnxruntime fuses the node into a layer before it that computes in float."""
        is_activation = is_op(node, "Relu", "Clip", "LeakyRelu") or hard_gate(node)
        for value in node.inputs:
            before = value.producer() if value is not None else None
            if value is None or before is None or before in self._static:
                continue
            if is_op(before, "Conv") and self._arithmetic(before) == "float":
                is_alone = sole_consumer(value) is node and (is_activation or is_op(node, "Add"))
                if is_alone or hard_gate(node):
                    return True
            elif is_op(node, "Add") and (layers := layers_of(before)):
                if layers[0].output is node.outputs[0]:
                    return True
            elif is_op(before, "Add") and is_op(node, "Relu") and sole_consumer(value):
                return self._joins_float_layer(before)
            elif is_op(node, "Mul") and is_op(before, "HardSigmoid", "Sigmoid"):
                return before.inputs[0] in node.inputs  # a swish is one kernel
        return False

    def _conversions(self, node: ir.Node) -> Amounts:
        integers = self._placement.range_of
        for value in dict.fromkeys(self._placement.inputs[node]):
            is_ours = self._first_readers[value] is node and name_of(value) in integers
            if is_ours and value not in self._writers:
                yield from self._conversion("quantize", value)
        has_kernel = self._arithmetic(node) == "static"
        for value in self._placement.outputs[node]:
            if name_of(value) not in integers:
                continue
            readers = [n for n in value.consumers() if not is_op(n, "Shape", "Size")]
            if not has_kernel:
                yield from self._conversion("quantize", value)
            if not has_kernel or value.is_graph_output() or not self._static.keys() >= {*readers}:
                yield from self._conversion("dequantize", value)

    def _conversion(self, kind: str, value: ir.Value) -> Amounts:
        yield "static_call", 1
        yield kind, self._sizes.count(value)
        if len(self._sizes.dims(value)) > 3:
            # Integer Convs keep channels last, and float ones keep them in blocks.
            yield "layout", self._sizes.count(value)
