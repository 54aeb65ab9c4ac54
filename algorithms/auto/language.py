"""The recipe for a language model."""

from __future__ import annotations

from nc_onnx import (
    BaseConfig,
    RTNConfig,
)
from nc_onnx.plugin import (
    is_language_model,
)

from ..hadamard import HadamardConfig, mixable
from .config import Task


def is_language_task(task: Task) -> bool:
    target = task.context.target
    return target.dynamic and target.contrib_ops and is_language_model(task.context.model)


def language_recipe(task: Task) -> list[BaseConfig]:
    """Use 8-bit blocks. A few tokens have huge activations, which ruin a whole tensor's scale."""
    note = "A language model has outlier tokens, so each block gets its own scale."
    task.context.notes.append(note)
    return [*channel_mixing(task), task.config.derive(RTNConfig, weight_bits=8)]


def channel_mixing(task: Task) -> list[BaseConfig]:
    """Hadamard mixing, if it can act.

    A folder's models go without, since a table that they share must get the same integers in each.
    """
    mixing = HadamardConfig(white_list=task.config.white_list)
    return [mixing] if not task.context.has_siblings and mixable(task.context, mixing) else []
