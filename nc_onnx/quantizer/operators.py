"""Fuse DequantizeLinear, a float operator and QuantizeLinear into an integer operator."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.editor import attributes_of
from nc_onnx.graph.edits import set_constant
from nc_onnx.graph.values import (
    MICROSOFT,
    array_of,
    input_at,
    is_op,
    is_used,
    name_of,
    sole_consumer,
)
from nc_onnx.numerics.weights import WeightSpec
from nc_onnx.ops.integer_ops import INTEGER_OPS
from nc_onnx.ops.layers import layers_of
from nc_onnx.ops.table import Role, activation_indices, data_outputs, operator_of
from nc_onnx.quantizer.biases import add_conv_bias
from nc_onnx.quantizer.kernel_steps import KernelSteps, left_operand
from nc_onnx.quantizer.pairs import parameters_of
from nc_onnx.quantizer.plan import Mode, NodePlan
from nc_onnx.quantizer.storage import Storage, onnx_type


def _dequantizer(node: ir.Node, index: int) -> ir.Node | None:
    value = input_at(node, index)
    producer = value.producer() if value is not None else None
    return producer if is_op(producer, "DequantizeLinear") else None


def _operand(node: ir.Node, index: int) -> list[str]:
    """The integers, scale and zero point behind an input; empty if it is not quantized."""
    producer = _dequantizer(node, index)
    return [name_of(input_at(producer, i)) for i in range(3)] if producer is not None else []


def _quantizer(value: ir.Value) -> ir.Node | None:
    consumer = sole_consumer(value)
    return consumer if is_op(consumer, "QuantizeLinear") else None


def _result(node: ir.Node) -> list[str]:
    """The integers, scale and zero point that the output becomes; empty if it stays float."""
    after = _quantizer(node.outputs[0])
    return [name_of(v) for v in (*after.outputs, *after.inputs[1:])] if after is not None else []


class OperatorWriter:
    """Queues integer operators. A node that none can express keeps its Q/DQ pairs."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.editor = storage.editor
        self._contrib = storage.plan.target.contrib_ops

    def convert(self, node: ir.Node, plan: NodePlan) -> None:
        """Queue the integer operator for a node that has its pairs, and whose form is `plan`."""
        operator = operator_of(node)
        if not operator.convertible(node):
            return
        self.editor.beside(node)
        if operator.role is Role.MOVER:
            self._mover(node)
        elif plan.rows is not None:
            self._product_by_rows(node)
        elif node.op_type in ("Conv", "MatMul", "Gemm"):
            self._product(node)
        elif not self._contrib:
            return
        elif node.op_type == "LSTM" and plan.mode is Mode.DYNAMIC and plan.weight is not None:
            self._lstm(node, plan.weight)
        elif node.op_type == "Attention":
            self._attention(node)
        elif node.op_type == "EmbedLayerNormalization":
            self._embedding(node)
        elif operator.role is Role.ARITHMETIC and operator.static_form:
            self._arithmetic(node, operator.static_form)

    def _write(
        self,
        node: ir.Node,
        op_type: str,
        inputs: list[str],
        result: list[str],
        *omit: str,
        **more: object,
    ) -> None:
        outputs = result[:1] or list(map(name_of, node.outputs))
        domain = INTEGER_OPS[op_type].domain or None
        attributes = {**attributes_of(node, *omit), **more}
        self.editor.write(op_type, inputs, outputs, stands_for=node, domain=domain, **attributes)

    def _mover(self, node: ir.Node) -> None:
        before = _dequantizer(node, 0)
        outputs = data_outputs(node)
        after = {value: _quantizer(value) for value in outputs if is_used(value)}
        if before is None or any(
            q is None or parameters_of(q) != parameters_of(before) for q in after.values()
        ):
            return
        inputs = [name_of(before.inputs[0]), *map(name_of, node.inputs[1:])]
        if node.op_type == "Pad":
            real = name_of(input_at(node, 2))
            (_, scale, zero_point) = _operand(node, 0)
            if real:
                zero_point = self.editor.add(
                    "QuantizeLinear", [real, scale, zero_point], f"{real}_quantized"
                )
            inputs[2:3] = [zero_point]
        names = []
        for value in node.outputs:
            if (q := after.get(value)) is not None:
                names.append(name_of(q.outputs[0]))
            else:
                unread = value in outputs
                names.append(
                    self.editor.unique(f"{value.name}_quantized") if unread else name_of(value)
                )
        self.editor.write(node.op_type, inputs, names, stands_for=node, **attributes_of(node))

    def _arithmetic(self, node: ir.Node, form: str) -> None:
        operands = [_operand(node, i) for i in activation_indices(node)]
        result = _result(node)
        if (
            not result
            or not operands
            or not all(operands)
            or not self._same_type(result, *operands)
        ):
            return
        flat = [name for operand in operands for name in operand]
        inputs = [*result[1:], *flat] if node.op_type == "Concat" else [*flat, *result[1:]]
        if node.op_type == "Softmax":
            opset = self.editor.model.opset_imports[""]
            axis = node.attributes.get_int("axis", -1 if opset >= 13 else 1)
            self._write(node, form, inputs, result, opset=opset, axis=axis)
        else:
            self._write(node, form, inputs, result)

    def _type(self, operand: list[str]) -> ir.DataType:
        tensor = self.editor.values[operand[2]].const_value if operand[2] else None
        return ir.DataType.UINT8 if tensor is None else tensor.dtype  # DynamicQuantizeLinear's

    def _same_type(self, *operands: list[str]) -> bool:
        return len(set(map(self._type, operands))) == 1

    def _is_dynamic(self, operand: list[str]) -> bool:
        return array_of(self.editor.values[operand[1]]) is None

    def _product(self, node: ir.Node) -> None:
        x = _operand(node, 0)
        w = _operand(node, 1)
        result = _result(node)
        # No kernel multiplies int8 activations by uint8 weights.
        if not x or not w or not (self._type(x) == ir.DataType.UINT8 or self._same_type(x, w)):
            return
        bias = _operand(node, 2)
        integer_bias = bias[:1] if input_at(node, 2) is not None else [""]
        if not self._is_dynamic(x) and integer_bias:
            result = result if result and self._same_type(x, result) else []
            if node.op_type == "Gemm" and self._contrib:
                if node.attributes.get_float("alpha", 1.0) == 1 or integer_bias == [""]:
                    inputs = [*x, *w, *integer_bias, *result[1:]]
                    self._write(node, "QGemm", inputs, result, "beta")
                    return
            elif node.op_type != "Gemm" and result:
                weight = w if node.op_type == "Conv" else self._per_batch(node, w)
                inputs = [*x, *weight, *result[1:], *integer_bias]
                self._write(node, f"QLinear{node.op_type}", inputs, result)
                return
        if node.op_type == "Conv":
            self._integer_conv(node, x, w)
        else:
            self._integer_matmul(node, x, w)

    def _per_batch(self, node: ir.Node, w: list[str]) -> list[str]:
        """Kernels want the column scales of a stack of matrices repeated for each matrix."""
        levels, scale = (array_of(self.editor.values[name]) for name in w[:2])
        if levels is None or scale is None or levels.ndim < 3 or not scale.ndim:
            return w
        shape = self.storage.integers(*levels.shape[:-2], 1, levels.shape[-1])
        return [w[0], *(self.editor.add("Expand", [p, shape], f"{p}_expanded") for p in w[1:])]

    def _rescale(self, steps: KernelSteps, x_scale: str, w_scale: str) -> None:
        scale = self.editor.add("Mul", [x_scale, w_scale], f"{w_scale}_product")
        steps.then("Cast", to=int(ir.DataType.FLOAT))
        steps.then("Mul", scale)

    def _right_operand(self, node: ir.Node, w: list[str]) -> tuple[str, str, str]:
        """The integers, scale and zero point of a product's second input, as kernels take them."""
        zero = array_of(self.editor.values[w[2]])
        w = self._per_batch(node, w)
        weight = self._transposed(w[0]) if node.attributes.get_int("transB", 0) else w[0]
        # Leaving out an all-zero zero point spares the kernel its correction term.
        zero_point = "" if zero is not None and not zero.any() else w[2]
        return weight, w[1], zero_point

    def _integer_matmul(self, node: ir.Node, x: list[str], w: list[str]) -> None:
        weight, scale, zero_point = self._right_operand(node, w)
        inputs = [left_operand(self.editor, node, x[0]), weight, x[2], zero_point]
        steps = KernelSteps(self.editor, node, "MatMulInteger", inputs)
        self._rescale(steps, x[1], scale)
        steps.apply_gemm_terms()
        steps.finish()

    def _product_by_rows(self, node: ir.Node) -> None:
        """A product whose input has a scale for each row.

        The bias is added afterwards. MatMulIntegerToFloat would multiply its own by those scales,
        and so would the fusion that onnxruntime applies to the nodes of `_rescale`.
        """
        x = _operand(node, 0)
        levels, row_scales = (left_operand(self.editor, node, name) for name in x[:2])
        weight, scale, zero_point = self._right_operand(node, _operand(node, 1))
        if self._contrib:
            inputs = [levels, weight, row_scales, scale, x[2], zero_point]
            steps = KernelSteps(self.editor, node, "MatMulIntegerToFloat", inputs, domain=MICROSOFT)
        else:
            steps = KernelSteps(
                self.editor, node, "MatMulInteger", [levels, weight, x[2], zero_point]
            )
            steps.then("Cast", to=int(ir.DataType.FLOAT))
            steps.then("Mul", scale)
            steps.then("Mul", row_scales)
        steps.apply_gemm_terms()
        steps.finish()

    def _transposed(self, name: str) -> str:
        value = self.editor.values[name]
        array = array_of(value)
        if array is None or len(value.uses()) > 1:
            return self.editor.add("Transpose", [name], f"{name}_transposed", perm=[1, 0])
        set_constant(value, ir.Tensor(array.T))
        return name

    def _integer_conv(self, node: ir.Node, x: list[str], w: list[str]) -> None:
        levels = array_of(self.editor.values[w[0]])
        zero = array_of(self.editor.values[w[2]])
        if levels is None or zero is None or zero.min() != zero.max():
            return  # ConvInteger takes one zero point for all channels
        scale, zero_point = w[1:]
        if zero.ndim:
            zero_point = self.editor.constant(zero_point, zero.flat[0])
            shape = self.storage.integers(-1, *[1] * (levels.ndim - 2))
            scale = self.editor.add("Reshape", [scale, shape], f"{scale}_reshaped")
        inputs = [x[0], w[0], x[2], zero_point]
        steps = KernelSteps(self.editor, node, "ConvInteger", inputs, **attributes_of(node))
        self._rescale(steps, x[1], scale)
        if bias := name_of(input_at(node, 2)):
            output = name_of(node.outputs[0])
            steps.result = add_conv_bias(self.storage, output, levels.ndim, steps.result, bias)
        steps.finish()

    def _attention(self, node: ir.Node) -> None:
        x = _operand(node, 0)
        w = _operand(node, 1)
        if x and w and self._type(x) == ir.DataType.UINT8:
            bias, mask, past = (name_of(input_at(node, index)) for index in (2, 3, 4))
            self._write(
                node, "QAttention", [x[0], w[0], bias, x[1], w[1], mask, x[2], w[2], past], []
            )

    def _embedding(self, node: ir.Node) -> None:
        operands = [_operand(node, i) if node.inputs[i] else ["", "", ""] for i in range(2, 7)]
        if all(operands):
            levels, scales, zero_points = zip(*operands, strict=True)
            ids, segments, mask = (name_of(input_at(node, index)) for index in (0, 1, 7))
            inputs = [ids, segments, *levels, mask, *scales, *zero_points]
            self._write(node, "QEmbedLayerNormalization", inputs, [], "mask_index_type")

    def _lstm(self, node: ir.Node, spec: WeightSpec) -> None:
        layers = layers_of(node)
        if len(layers) < 2:
            return
        inputs = [name_of(input_at(node, index)) for index in range(8)]
        for layer in layers:
            weight = self.storage.plan.weight(layer, spec)
            stem = name_of(layer.source)
            levels = np.ascontiguousarray(layer.from_matrix(weight.levels).transpose(0, 2, 1))
            inputs[layer.index] = self.editor.constant(f"{stem}_quantized", levels)
            directions = layer.shape[0]
            scale, zero_point = (
                part.reshape(directions, -1) if len(part) > 1 else np.repeat(part, directions)
                for part in (weight.scale, weight.zero_point)
            )
            inputs.append(self.editor.constant(f"{stem}_scale", scale))
            inputs.append(
                self.editor.constant(f"{stem}_zero_point", zero_point, onnx_type(spec.grid))
            )
        self._write(node, "DynamicQuantizeLSTM", inputs, [], "layout")
