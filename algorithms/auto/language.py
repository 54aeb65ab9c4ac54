"""The recipe for a language model."""

from __future__ import annotations

from nc_onnx import BaseConfig, DynamicQuantConfig, RTNConfig
from nc_onnx.plugin import Layer, LayerKind, constants, is_language_model

from ..centring import CentringConfig
from ..gptq import GPTQConfig
from ..hadamard import HadamardConfig, mixable
from ..mixed_precision import MixedPrecisionConfig
from ..smooth_quant import SmoothQuantConfig
from .config import Task
from .speed import streamlining


def is_language_task(task: Task) -> bool:
    target = task.context.target
    return target.dynamic and target.contrib_ops and is_language_model(task.context.model)


def language_recipe(task: Task) -> list[BaseConfig]:
    """Use 8 bits, with no scale that tokens share, since a few of them have huge activations."""
    context = task.context
    has_real_samples = context.samples is not None and not context.samples.synthetic
    in_blocks = [layer for layer in task.layers if _stays_in_blocks(task, layer)]
    if has_real_samples and context.target.onnxruntime_cpu and len(in_blocks) < len(task.layers):
        return _by_token(task, in_blocks)
    context.notes.append("A language model has outlier tokens, so each block gets its own scale.")
    blocks = [*channel_mixing(task), task.config.derive(RTNConfig, weight_bits=8)]
    return [task.config.derive(CentringConfig), *blocks] if has_real_samples else blocks


def _stays_in_blocks(task: Task, layer: Layer) -> bool:
    """Whether the plain int8 kernel cannot or must not take the layer.

    A folder's tied table is left as it is, since it must get the same integers in each file.
    """
    if layer.is_tied:
        return task.context.has_siblings
    return layer.kind is not LayerKind.LINEAR


def _by_token(task: Task, in_blocks: list[Layer]) -> list[BaseConfig]:
    """The plain int8 kernel, which reads a prompt faster than MatMulNBits does.

    It has one scale for each token and each output channel. So the input's channels are centred,
    balanced and mixed first, and the weights' rounding is fitted.
    """
    config = task.config
    task.context.notes.append("A language model has outlier tokens, so each gets its own scale.")
    names = [*(config.nodes_to_exclude or ()), *dict.fromkeys(x.name for x in in_blocks)]
    balancing = config.derive(
        SmoothQuantConfig, alpha="rms", op_types=("MatMul", "Gemm"), shared_weights=True
    )
    kernel = config.derive(DynamicQuantConfig, safe_pairs=True, row_scales=True)
    mixing = HadamardConfig(white_list=config.white_list, block_size="auto")
    can_mix = any(layer.name not in names for layer in mixable(task.context, mixing))
    return [
        config.derive(CentringConfig),
        balancing.replace(nodes_to_exclude=names or None),
        *([mixing] if can_mix else []),
        kernel.replace(nodes_to_exclude=names or None),
        *([config.derive(RTNConfig, weight_bits=8)] if in_blocks else []),
        config.derive(GPTQConfig),
        MixedPrecisionConfig(min_layer_sqnr_db=constants.TOKEN_FLOOR_DB, max_share=1.0),
        *streamlining(task, []),
    ]


def channel_mixing(task: Task) -> list[BaseConfig]:
    """Hadamard mixing, if it can act.

    A folder's models go without, since a table that they share must get the same integers in each.
    """
    mixing = HadamardConfig(white_list=task.config.white_list)
    return [mixing] if not task.context.has_siblings and mixable(task.context, mixing) else []
