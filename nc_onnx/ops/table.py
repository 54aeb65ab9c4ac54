"""The table of the float operators that can be quantized, and `register_operator`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

import onnx_ir as ir

from nc_onnx.errors import ConfigError
from nc_onnx.graph.values import MICROSOFT, input_at, integer_pool_differs


class Role(Enum):
    """What an operator does to its input, which decides how it is quantized."""

    #: It multiplies by a constant, or looks values up in one.
    WEIGHTED = auto()
    #: It computes new values, so its output needs a scale of its own.
    ARITHMETIC = auto()
    #: It only selects or moves values, so its output shares the input's scale.
    MOVER = auto()
    #: It clips values, which the saturation of its producer's output can do instead.
    CLAMP = auto()


def _always(node: ir.Node) -> bool:
    return True


def _never(node: ir.Node) -> bool:
    return False


@dataclass(frozen=True)
class Operator:
    """How one operator type is quantized.

    Attributes:
        op_type: The operator's type.
        role: What it does to its input.
        domain: Its domain, which is empty for a standard operator.
        activations: The inputs that carry activations. None means all of them.
        outputs: How many of its leading outputs can be integers. None means all of them.
        weights: The inputs that may hold a constant weight.
        channel_axes: Given a node and a weight's input index, returns the axes of that weight that
            index output channels.
        bias: The input that holds a bias.
        static_form: The integer operator for fixed activation scales. A mover needs none.
        dynamic_form: The integer operator for activation scales that are measured at run time.
        convertible: Given a node, returns whether those integer operators can express it.
        fuses: Given a node, returns whether onnxruntime's CPU provider runs it on integers when
            Q/DQ pairs surround it.
    """

    op_type: str
    role: Role
    domain: str = ""
    activations: tuple[int, ...] | None = (0,)
    outputs: int | None = 1
    weights: tuple[int, ...] = ()
    channel_axes: Callable[[ir.Node, int], tuple[int, ...]] = lambda node, index: (0,)
    bias: int | None = None
    static_form: str | None = None
    dynamic_form: str | None = None
    convertible: Callable[[ir.Node], bool] = _always
    fuses: Callable[[ir.Node], bool] = _always

    @property
    def keeps_scale(self) -> bool:
        """Whether the output holds values of the first input, so that both have one scale."""
        return self.role is Role.MOVER and self.outputs != 0


def _has_input(node: ir.Node, *indices: int) -> bool:
    return any(input_at(node, index) is not None for index in indices)


def _gemm_axes(node: ir.Node, index: int) -> tuple[int, ...]:
    transposed = bool(node.attributes.get_int("transB" if index else "transA", 0))
    return (0,) if transposed == bool(index) else (1,)


def _plain_attention(node: ir.Node) -> bool:
    unsupported = {"qkv_hidden_sizes", "rotary_embedding_dim"} & set(node.attributes)
    return _has_input(node, 2) and not _has_input(node, 5, 6) and not unsupported


def _plain_embedding(node: ir.Node) -> bool:
    return _has_input(node, 6) and not _has_input(node, 8) and len(node.outputs) == 2


def _plain_pool(node: ir.Node) -> bool:
    return not integer_pool_differs(node)


def _recurrent(op_type: str, dynamic_form: str | None = None) -> Operator:
    return Operator(
        op_type,
        Role.WEIGHTED,
        outputs=0,
        weights=(1, 2),
        channel_axes=lambda node, index: (0, 1),
        dynamic_form=dynamic_form,
        convertible=lambda node: not node.attributes.get_int("layout", 0),
        fuses=_never,
    )


def _arithmetic(
    op_type: str, activations: tuple[int, ...] | None, ok: Callable[[ir.Node], bool] = _always
) -> Operator:
    form = f"QLinear{op_type}"
    return Operator(
        op_type, Role.ARITHMETIC, "", activations, static_form=form, convertible=ok, fuses=ok
    )


_ROWS = [
    Operator(
        "Conv",
        Role.WEIGHTED,
        weights=(1,),
        bias=2,
        static_form="QLinearConv",
        dynamic_form="ConvInteger",
    ),
    Operator(
        "ConvTranspose",
        Role.WEIGHTED,
        weights=(1,),
        channel_axes=lambda node, index: (1,),
        fuses=_never,
    ),
    Operator(
        "MatMul",
        Role.WEIGHTED,
        activations=(0, 1),
        weights=(1, 0),
        channel_axes=lambda node, index: (-1,) if index else (-2,),
        static_form="QLinearMatMul",
        dynamic_form="MatMulInteger",
    ),
    Operator(
        "Gemm",
        Role.WEIGHTED,
        activations=(0, 1),
        weights=(1, 0),
        channel_axes=_gemm_axes,
        bias=2,
        static_form="QGemm",
        dynamic_form="MatMulInteger",
    ),
    Operator(
        "Attention",
        Role.WEIGHTED,
        MICROSOFT,
        outputs=0,
        weights=(1,),
        channel_axes=lambda node, index: (1,),
        static_form="QAttention",
        dynamic_form="QAttention",
        convertible=_plain_attention,
        fuses=_never,
    ),
    Operator(
        "EmbedLayerNormalization",
        Role.WEIGHTED,
        MICROSOFT,
        activations=(),
        outputs=0,
        weights=(2, 3, 4),
        static_form="QEmbedLayerNormalization",
        dynamic_form="QEmbedLayerNormalization",
        convertible=_plain_embedding,
        fuses=_never,
    ),
    Operator("DeformConv", Role.WEIGHTED, weights=(1,), convertible=_never, fuses=_never),
    Operator(
        "MoE",
        Role.WEIGHTED,
        MICROSOFT,
        outputs=0,
        weights=(2, 4, 6),
        channel_axes=lambda node, index: (0, 1),
        convertible=_never,
        fuses=_never,
    ),
    _recurrent("LSTM", "DynamicQuantizeLSTM"),
    _recurrent("GRU"),
    _recurrent("RNN"),
    Operator("Gather", Role.MOVER, weights=(0,)),
    *(_arithmetic(op_type, None) for op_type in ("Add", "Mul", "Concat")),
    *(_arithmetic(name, (0,)) for name in ("Sigmoid", "LeakyRelu", "Softmax", "GlobalAveragePool")),
    _arithmetic("AveragePool", (0,), _plain_pool),
    *(Operator(name, Role.MOVER) for name in ("Reshape", "Transpose", "Squeeze", "Unsqueeze")),
    *(Operator(name, Role.MOVER) for name in ("Flatten", "MaxPool", "Slice", "Expand", "Tile")),
    *(Operator(name, Role.MOVER) for name in ("GatherElements", "ReduceMax", "ReduceMin")),
    *(Operator(name, Role.MOVER) for name in ("DepthToSpace", "SpaceToDepth")),
    # They have no kernels of their own. quantizer/gates.py writes them as Add and Mul.
    *(Operator(name, Role.ARITHMETIC) for name in ("HardSigmoid", "HardSwish")),
    Operator("Split", Role.MOVER, outputs=None),
    Operator("ArgMax", Role.MOVER, outputs=0, fuses=_never),
    Operator("Pad", Role.MOVER, fuses=_never),
    Operator(
        "Resize",
        Role.MOVER,
        convertible=lambda node: (
            node.attributes.get_string("mode", "nearest") != "cubic"
            and "extrapolation_value" not in node.attributes
        ),
        fuses=lambda node: node.attributes.get_string("mode", "nearest") == "nearest",
    ),
    *(Operator(name, Role.CLAMP) for name in ("Relu", "Clip")),
]

OPERATORS = {(row.domain, row.op_type): row for row in _ROWS}
_UNLISTED = Operator("", Role.ARITHMETIC, activations=None, convertible=_never, fuses=_never)


def register_operator(operator: Operator) -> Operator:
    """Say how an operator is quantized. This replaces any row that the table has for it.

    Args:
        operator: The row. A WEIGHTED one must list its `weights`. Leave `static_form` and
            `dynamic_form` unset, since only built-in operators have an integer form.

    Returns:
        The same row.

    Example:
        # A custom operator that computes x @ weight, so its output channels are the columns.
        register_operator(
            Operator(
                "Dense",
                Role.WEIGHTED,
                "com.acme",
                weights=(1,),
                channel_axes=lambda node, index: (1,),
            )
        )
        nc_onnx.quantize("model.onnx", config="rtn", custom_op_libraries=["libacme.so"])
    """
    if not isinstance(operator, Operator) or not isinstance(operator.role, Role):
        raise ConfigError(f"register_operator takes an Operator with a Role, not {operator!r}.")
    name = operator.op_type
    own = next((row for row in _ROWS if row.op_type == name), None)
    if own and own.domain != operator.domain:
        raise ConfigError(f"{name} would be taken for the built-in operator of that name.")
    own = own or _UNLISTED
    for field in ("static_form", "dynamic_form"):
        if getattr(operator, field) not in (None, getattr(own, field)):
            raise ConfigError(f"{name}'s {field} cannot be written. Leave it unset, to get pairs.")
    if operator.role is Role.CLAMP and own.role is not Role.CLAMP:
        raise ConfigError(f"{name} cannot be a CLAMP, as its bounds are unknown. Use ARITHMETIC.")
    if operator.role is Role.WEIGHTED and not operator.weights:
        raise ConfigError(f"{name} is WEIGHTED, so `weights` must list the inputs that are.")
    OPERATORS[operator.domain, operator.op_type] = operator
    return operator


def operator_of(node: ir.Node) -> Operator:
    """Look up how a node's operator is quantized.

    Args:
        node: Any node.

    Returns:
        Its row of the table. An unlisted operator gets a row that allows only Q/DQ pairs around it.
    """
    return OPERATORS.get((node.domain, node.op_type), _UNLISTED)


def is_listed(node: ir.Node) -> bool:
    """Return whether the table has a row for the operator of `node`."""
    return (node.domain, node.op_type) in OPERATORS


def _may_be_float(value: ir.Value | None) -> bool:
    return value is not None and bool(value.name) and value.dtype in (None, ir.DataType.FLOAT)


def activation_indices(node: ir.Node) -> list[int]:
    """Return the indices of the inputs that carry float data, and not shapes, axes or bounds."""
    listed = operator_of(node).activations
    return [
        index
        for index, value in enumerate(node.inputs)
        if (listed is None or index in listed) and _may_be_float(value)
    ]


def data_outputs(node: ir.Node) -> list[ir.Value]:
    """Return the node's outputs that can be quantized."""
    return [value for value in node.outputs[: operator_of(node).outputs] if _may_be_float(value)]
