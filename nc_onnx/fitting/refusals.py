"""The errors and notices that say why a model, or a part of it, is not quantized."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from nc_onnx.config import BaseConfig, QuantFormat, StaticQuantConfig
from nc_onnx.errors import AlreadyQuantizedError, NothingToQuantizeError
from nc_onnx.graph.traversal import all_nodes
from nc_onnx.graph.values import ML_DOMAIN, is_op
from nc_onnx.ops.layers import Layer
from nc_onnx.ops.roles import integer_weight_count
from nc_onnx.ops.table import operator_of
from nc_onnx.quantizer.trained import lacks_input_pair

# A model counts as quantized if its float weights are under this share of its integer ones: those
# few were left float on purpose.
_LEFT_OVER_SHARE = 0.01
_BLOCKED_DOMAIN = "com.microsoft.nchwc"


def _is_quantized(integers: int, layers: list[Layer]) -> bool:
    return integers * _LEFT_OVER_SHARE > sum(layer.size for layer in layers)


def awaiting_pairs(model: ir.Model, layers: list[Layer], config: BaseConfig) -> set[ir.Node]:
    """Return the nodes with integer weights whose activations a config is to quantize.

    There are some only for static Q/DQ pairs, in a model that has had just its weights quantized.

    Args:
        model: The model that is to be quantized.
        layers: Its float layers.
        config: One algorithm's config.
    """
    if not isinstance(config, StaticQuantConfig) or config.quant_format is not QuantFormat.QDQ:
        return set()
    nodes = set(filter(lacks_input_pair, all_nodes(model)))
    return nodes if nodes and _is_quantized(integer_weight_count(model), layers) else set()


def check_integers(
    model: ir.Model, layers: list[Layer], trained: int, configs: Iterable[BaseConfig]
) -> list[str]:
    """Refuse a model that is already quantized, and describe one that is partly so.

    Args:
        model: The model that is to be quantized.
        layers: Its float layers.
        trained: How many weights came with Q/DQ pairs, and have just been stored as integers.
        configs: The parts of the run's config.

    Returns:
        The notices for the report.
    """
    if trained:
        return ["Weights that came with Q/DQ pairs are stored as the integers of their own scales."]
    if any(awaiting_pairs(model, layers, config) for config in configs):
        return ["The model's weights are already integers, so only its activations are quantized."]
    integers = integer_weight_count(model)
    if _is_quantized(integers, layers):
        raise AlreadyQuantizedError(
            "The model is already quantized: its weights are stored as integers. Quantizing it "
            "again would only add error. Start from the float model."
        )
    partly = "Some weights of the model are already quantized. Those are left as they are."
    return [partly] if integers else []


def layout_notices(model: ir.Model) -> list[str]:
    """Return a notice if onnxruntime has converted the model's Convs to its nchwc layout."""
    if all(node.domain != _BLOCKED_DOMAIN for node in all_nodes(model)):
        return []
    return [
        "The model's convolutions are in the blocked layout (nchwc) of one processor, which has no "
        "integer kernels. For speed, quantize the model as it was before onnxruntime optimised it."
    ]


def without_weights(model: ir.Model) -> NothingToQuantizeError:
    """Return the error for a model that has no layer, with the likeliest cause."""
    nodes = all_nodes(model)
    operands = (v for n in nodes for i, v in enumerate(n.inputs) if i in operator_of(n).weights)
    learnt = [
        node.op_type
        for node in nodes
        if node.domain == ML_DOMAIN and node.op_type.startswith(("Tree", "SVM", "Linear"))
    ]
    if any(value and is_op(value.producer(), "ConstantOfShape") for value in operands):
        cause = (
            "the model's weights are placeholders, which ConstantOfShape fills with one value when "
            "it loads. Export it with its trained weights."
        )
    elif learnt:
        cause = (
            f"what the model has learnt is in the attributes of {learnt[0]}, which takes no "
            "integers. Keep the float model."
        )
    else:
        cause = (
            "the model has no Conv, MatMul, Gemm, recurrent or embedding node with a constant "
            "float weight, and no other large constant that 8 bits can hold. If its weights are "
            "inputs, export them as constants."
        )
    return NothingToQuantizeError(
        " ".join([f"There is nothing to quantize: {cause}", *layout_notices(model)])
    )
