"""Convert the arguments that Neural Compressor's Quantizer takes to a plan."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.calibration.q_config import choice, grid_of
from nc_onnx.config import QuantType
from nc_onnx.errors import ConfigError, NcOnnxWarning, suggest
from nc_onnx.graph.traversal import all_nodes
from nc_onnx.graph.values import name_of
from nc_onnx.numerics.grid import Grid, TensorScale
from nc_onnx.numerics.observers import ActivationSpec
from nc_onnx.numerics.weights import WeightSpec
from nc_onnx.ops.table import Role, operator_of
from nc_onnx.ops.targets import get_target
from nc_onnx.quantizer.plan import Mode, NodePlan, Plan

_OPERATOR_MODES = ("qlinearops", "integerops", "qoperator", "0", "1")


class QuantizationMode(IntEnum):
    """Either member asks Quantizer for integer operators, as opposed to "qdq"."""

    IntegerOps = 0
    QLinearOps = 1


def wants_operators(mode: Any) -> bool:
    """Whether Quantizer's `mode` asks for integer operators. An unknown mode is a ConfigError."""
    spelling = str(getattr(mode, "name", mode)).lower()
    if spelling not in ("qdq", *_OPERATOR_MODES):
        hint = suggest(spelling, ("qdq", *_OPERATOR_MODES[:3]))
        raise ConfigError(f"Unknown mode {mode!r}. {hint}")
    return spelling != "qdq"


def plan_from_q_config(
    model: ir.Model,
    q_config: Mapping[str, Any],
    parameters: Mapping[str, Sequence[Any]] | None,
    *,
    operators: bool,
    static: bool,
    op_types: Sequence[str],
    fallbacks: Sequence[str],
    reduce_range: bool,
    pair_on_weight: bool,
    float_outputs: Sequence[str],
) -> Plan:
    """Build the plan that Quantizer's arguments describe.

    Args:
        model: The model, whose nodes all have names.
        q_config: Each node's entry, by name. An unknown name gives a warning.
        parameters: Each activation's `[zero_point, scale]`.
        operators: Whether static nodes become integer operators.
        static: Whether an entry without a "quant_mode" is static.
        op_types: The operator types whose "weight" type and scheme are followed.
        fallbacks: The float types that an entry may name.
        reduce_range: Whether 8-bit weights use half of their levels.
        pair_on_weight: Whether weights stay float, behind a Q/DQ pair.
        float_outputs: The operator types whose outputs get no Q/DQ pair.
    """
    plan = Plan(get_target("cpu"))
    for node in all_nodes(model):
        entry = q_config.get(name_of(node))
        if isinstance(entry, Mapping):
            activation = entry.get("activation") or {}
            weight = entry.get("weight") or {}
            dynamic = (
                choice(activation, "quant_mode", "static" if static else "dynamic") != "static"
            )
            per_channel = choice(weight, "granularity", "per_tensor") == "per_channel"
            grid = grid_of(
                weight if node.op_type in op_types else {}, QuantType.QInt8, reduce_range
            )
            plan.nodes[name_of(node)] = NodePlan(
                Mode.DYNAMIC if dynamic else Mode.STATIC,
                WeightSpec(grid, per_channel),
                ActivationSpec(grid_of(activation, QuantType.QUInt8)),
                operator_form=operators or dynamic,
                quantize_output=operators or node.op_type not in float_outputs,
                pair_on_weight=pair_on_weight and not operators and not dynamic,
                optional=operator_of(node).role in (Role.MOVER, Role.CLAMP),
            )
        elif entry is not None:
            if entry not in fallbacks or entry not in ("fp32", "fp16", "bf16"):
                raise ConfigError(
                    f"q_config[{node.name!r}] is {entry!r}. Expected a dict, or one of 'fp32', "
                    f"'fp16' and 'bf16' that fallback_list (now {list(fallbacks)}) includes."
                )
            plan.nodes[name_of(node)] = NodePlan(Mode(entry))
    names = [name_of(node) for node in all_nodes(model)]
    if unknown := sorted(map(str, q_config.keys() - {*names, "calib_iteration"})):
        message = f"q_config names {unknown[0]!r}, which is not a node of the model."
        warnings.warn(f"{message} {suggest(unknown[0], names)}", NcOnnxWarning, stacklevel=3)
    plan.activations = {name: _scale(name, pair) for name, pair in (parameters or {}).items()}
    return plan


def _scale(name: str, pair: Sequence[Any]) -> TensorScale:
    if not isinstance(pair, Sequence | np.ndarray) or len(pair) != 2:
        raise ConfigError(f"quantization_params[{name!r}] must be [zero_point, scale]: {pair!r}.")
    zero_point = np.asarray(pair[0])
    scale = np.asarray(pair[1])
    are_numbers = zero_point.size == scale.size == 1 and scale.dtype.kind in "fiu"
    if not (are_numbers and zero_point.dtype.name in set(QuantType) and 0 < scale.item() < np.inf):
        raise ConfigError(
            f"quantization_params[{name!r}] is {pair!r}. Expected a zero point such as "
            "np.uint8(0), then a finite positive scale."
        )
    return TensorScale(Grid(QuantType(zero_point.dtype.name)), scale.item(), zero_point.item())
