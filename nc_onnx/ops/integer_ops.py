"""The table of the operators that read or write quantized integers.

`quantized.py` uses it to find the scales in a quantized graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from nc_onnx.graph.values import MICROSOFT


@dataclass(frozen=True)
class IntegerOp:
    """What a quantized operator does, and which inputs hold its integers and their scales."""

    #: The float operator whose work it does. It is empty for a conversion, such as QuantizeLinear.
    family: str = ""
    domain: str = MICROSOFT
    #: The inputs that may hold its weight, the usual one first.
    weights: tuple[int, ...] = ()
    #: The integer inputs that are directly followed by their scale and zero point.
    scaled: Sequence[int] = ()
    #: The input that holds the scale of an integer result. The zero point follows it.
    output_scale: int | None = None
    #: The input that holds an int32 bias, whose scale is the product of the operands' scales.
    bias: int | None = None
    #: False if it only stores integers. For MatMulNBits and QMoE, the accuracy level decides.
    computes: bool = True
    #: The inputs that hold scales or float zero points, beside those that the fields above imply.
    other_scales: Sequence[int] = ()
    #: Whether it writes int32 sums, which later nodes have to rescale.
    writes_int32: bool = False
    #: Whether it measures its input's range on each run.
    is_dynamic: bool = False
    #: Whether its weight is packed in bytes, so that only the attributes K and N give the shape.
    is_packed: bool = False


# QLinearConcat takes any number of (integers, scale, zero point) after its result's parameters.
_CONCATENATED = range(2, 1 << 31, 3)
_UNARY = ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool", "ReduceMean")
INTEGER_OPS = {
    "QuantizeLinear": IntegerOp("", "", output_scale=1, computes=False),
    "DequantizeLinear": IntegerOp("", "", (0,), scaled=(0,), computes=False),
    "DynamicQuantizeLinear": IntegerOp("", "", is_dynamic=True),
    "QLinearConv": IntegerOp("Conv", "", (3,), scaled=(0, 3), output_scale=6, bias=8),
    "QLinearMatMul": IntegerOp("MatMul", "", (3, 0), scaled=(0, 3), output_scale=6),
    "QGemm": IntegerOp("MatMul", weights=(3, 0), scaled=(0, 3), output_scale=7, bias=6),
    "ConvInteger": IntegerOp("Conv", "", (1,), writes_int32=True),
    "MatMulInteger": IntegerOp("MatMul", "", (1, 0), writes_int32=True),
    "MatMulIntegerToFloat": IntegerOp("MatMul", weights=(1, 0), other_scales=(2, 3)),
    "DynamicQuantizeMatMul": IntegerOp("MatMul", weights=(1,), other_scales=(2,), is_dynamic=True),
    "DynamicQuantizeLSTM": IntegerOp("LSTM", weights=(1, 2), other_scales=(8, 10), is_dynamic=True),
    "QAttention": IntegerOp("Attention", weights=(1,), other_scales=(3, 4)),
    "QEmbedLayerNormalization": IntegerOp(
        "EmbedLayerNormalization", weights=(2, 3, 4), other_scales=range(8, 13)
    ),
    "MatMulNBits": IntegerOp(
        "MatMul", weights=(1,), computes=False, other_scales=(2, 3), is_packed=True
    ),
    "QMoE": IntegerOp("MoE", weights=(2, 5, 8), computes=False, other_scales=(3, 6, 9)),
    "MatMulBnb4": IntegerOp(
        "MatMul", weights=(1,), computes=False, other_scales=(2,), is_packed=True
    ),
    "GatherBlockQuantized": IntegerOp("Gather", weights=(0,), computes=False, other_scales=(2,)),
    "QLinearAdd": IntegerOp("Add", scaled=(0, 3), output_scale=6),
    "QLinearMul": IntegerOp("Mul", scaled=(0, 3), output_scale=6),
    "QLinearWhere": IntegerOp("Where", scaled=(1, 4), output_scale=7),
    "QLinearConcat": IntegerOp("Concat", scaled=_CONCATENATED, output_scale=0),
    **{f"QLinear{name}": IntegerOp(name, scaled=(0,), output_scale=3) for name in _UNARY},
}
#: The two operators of a Q/DQ pair.
PAIR = ("QuantizeLinear", "DequantizeLinear")
#: The operators that may lie between a stored weight and the node that reads it.
DECODING = (*PAIR, "Cast", "Mul", "Sub", "Transpose", "Reshape", "Identity")
_FLOAT = IntegerOp(computes=False)


def integer_op(node: ir.Node | None) -> IntegerOp:
    """Return the node's row of the table. A float operator, or None, gets an empty row."""
    return _FLOAT if node is None else INTEGER_OPS.get(node.op_type, _FLOAT)
