"""One row per operator that reads or writes quantized integers."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from nc_onnx.graph.values import MICROSOFT


@dataclass(frozen=True)
class IntegerOp:
    """What an operator does, and at which inputs it finds its integers and their scales."""

    #: The float operator whose work it does. A conversion has none.
    family: str = ""
    domain: str = MICROSOFT
    #: Where its weight may be, the usual place first.
    weights: tuple[int, ...] = ()
    #: The operands that their scale and zero point follow directly.
    scaled: tuple[int, ...] = ()
    #: The scale of an integer result. The zero point follows it.
    output_scale: int | None = None
    #: An int32 bias, whose scale is the product of the operands' scales.
    bias: int | None = None
    #: False if it only stores integers. MatMulNBits and QMoE go by their accuracy level.
    computes: bool = True


_UNARY = ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool", "ReduceMean")
INTEGER_OPS = {
    "QuantizeLinear": IntegerOp("", "", output_scale=1, computes=False),
    "DequantizeLinear": IntegerOp("", "", (0,), scaled=(0,), computes=False),
    "DynamicQuantizeLinear": IntegerOp("", ""),
    "QLinearConv": IntegerOp("Conv", "", (3,), scaled=(0, 3), output_scale=6, bias=8),
    "QLinearMatMul": IntegerOp("MatMul", "", (3, 0), scaled=(0, 3), output_scale=6),
    "QGemm": IntegerOp("MatMul", weights=(3, 0), scaled=(0, 3), output_scale=7, bias=6),
    "ConvInteger": IntegerOp("Conv", "", (1,)),
    "MatMulInteger": IntegerOp("MatMul", "", (1, 0)),
    "MatMulIntegerToFloat": IntegerOp("MatMul", weights=(1, 0)),
    "DynamicQuantizeMatMul": IntegerOp("MatMul", weights=(1,)),
    "DynamicQuantizeLSTM": IntegerOp("LSTM", weights=(1, 2)),
    "QAttention": IntegerOp("Attention", weights=(1,)),
    "QEmbedLayerNormalization": IntegerOp("EmbedLayerNormalization", weights=(2, 3, 4)),
    "MatMulNBits": IntegerOp("MatMul", weights=(1,), computes=False),
    "QMoE": IntegerOp("MoE", weights=(2, 5, 8), computes=False),
    "MatMulBnb4": IntegerOp("MatMul", weights=(1,), computes=False),
    "GatherBlockQuantized": IntegerOp("Gather", weights=(0,), computes=False),
    "QLinearAdd": IntegerOp("Add", scaled=(0, 3), output_scale=6),
    "QLinearMul": IntegerOp("Mul", scaled=(0, 3), output_scale=6),
    "QLinearWhere": IntegerOp("Where", scaled=(1, 4), output_scale=7),
    "QLinearConcat": IntegerOp("Concat", output_scale=0),
    **{f"QLinear{name}": IntegerOp(name, scaled=(0,), output_scale=3) for name in _UNARY},
}
#: The operators that may lie between a stored weight and the node that reads it.
DECODING = ("DequantizeLinear", "QuantizeLinear", "Cast", "Mul", "Sub", "Transpose", "Reshape")
_FLOAT = IntegerOp(computes=False)


def integer_op(node: ir.Node | None) -> IntegerOp:
    """The node's row, which for a float operator is empty."""
    return _FLOAT if node is None else INTEGER_OPS.get(node.op_type, _FLOAT)
