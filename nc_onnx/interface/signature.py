"""What a model's inputs accept, and what each is for."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.errors import DataError
from nc_onnx.interface.heads import cache_shape

MAX_GENERATED_BYTES = 2 << 30
_KEEPS_VALUES = {"Cast", "Identity", "Reshape", "Unsqueeze", "Squeeze", "Flatten", "Expand"}
_SPREADS_NAN = {"MatMul", "Gemm", "Einsum", "Conv", "Softmax", "Shape", "Size"}
_TOKEN_NAME = re.compile(r"(input_|token_|input_word_)ids|(input_)?tokens", re.IGNORECASE)


class InputRole(Enum):
    """Inputs that follow from the others. The values are the names that exporters give them."""

    MASK = r"(encoder_|decoder_)?(attention|attn|input)_?mask"
    TOKEN_TYPES = r"(token_type|segment|input_type)_ids"
    POSITIONS = r"position_ids|cache_position"
    CACHE = r"past(.*(\d|key).*)?"
    CACHE_SWITCH = r"use_cache_branch"
    LOGITS_KEPT = r"(num_)?logits_to_keep"


Role = InputRole


def role_by_name(name: str) -> InputRole | None:
    """Return the role that exporters give an input of this name, if any."""
    return next((role for role in InputRole if re.fullmatch(role.value, name, re.I)), None)


@dataclass(frozen=True)
class Input:
    """One model input. In `shape`, a string (possibly empty) is a free axis."""

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int | str, ...] | None
    role: InputRole | None
    is_sequence: bool  # Whether it is no single tensor: a sequence, or a map.
    is_map: bool
    is_optional: bool
    table_rows: int | None  # Of the smallest constant table that this input indexes.
    is_added: bool  # Whether it goes into an addition or an attention operator.
    is_imputed: bool  # Whether the model looks for NaN in it.

    @property
    def batch_axis(self) -> int:
        names = (str(size).lower() for size in self.shape or ())
        return next((axis for axis, name in enumerate(names) if "batch" in name), 0)

    @property
    def batch_name(self) -> str:
        """That of the batch axis, or "" if it is fixed or has none."""
        size = self.shape[self.batch_axis] if self.shape else ""
        return size if isinstance(size, str) else ""

    @property
    def is_integer(self) -> bool:
        return self.dtype is not None and self.dtype.kind in "iu"

    def fixed(self, axis: int) -> int | None:
        """The size that the model demands of `axis`, if any."""
        size = self.shape[axis] if self.shape else None
        return size if isinstance(size, int) else None

    def fits(self, shape: Sequence[int], *, any_batch: bool = False) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            self.fixed(axis) in (None, size) or (any_batch and axis == self.batch_axis)
            for axis, size in enumerate(shape)
        )

    def __str__(self) -> str:
        return f"{self.name!r} {shape_text(self.shape)}"


class Signature:
    """The inputs that samples have to feed."""

    def __init__(self, model: ir.Model) -> None:
        graph = model.graph
        imputed = _imputed_values(graph)
        self.inputs = {
            value.name: _describe(value, graph, value in imputed)
            for value in graph.inputs
            if value.name and value.name not in graph.initializers
        }
        required = [spec for spec in self.inputs.values() if not spec.is_optional]
        self.essential = [spec for spec in required if spec.role is None] or required
        self._output_shapes = [tuple(map(_axis, v.shape)) for v in graph.outputs if v.shape]
        leading = {shape[0] for shape in self._output_shapes} - {""}
        # The input that sets the batch: one with a free batch axis, else the first of highest rank.
        self.lead = lead = max(
            (spec for spec in self.essential if not spec.is_sequence),
            key=lambda s: (
                _rank(s) > 1,
                s.fixed(s.batch_axis) is None,
                "batch" in s.batch_name.lower() or s.batch_name in leading,
                _rank(s),
            ),
            default=None,
        )
        self.batch_size = lead.fixed(lead.batch_axis) if lead and _rank(lead) > 1 else None
        integers = [spec for spec in self.essential if spec.is_integer and _rank(spec) > 0]
        named = [spec for spec in integers if _TOKEN_NAME.fullmatch(spec.name)]
        candidates = named or integers
        self.tokens = candidates[0] if len(candidates) == 1 else None

    def with_role(self, role: InputRole) -> list[Input]:
        return [spec for spec in self.inputs.values() if spec.role is role]

    def has_rows(self, spec: Input) -> bool:
        """Whether the input holds one entry per sample, rather than a setting for the batch."""
        if spec.is_sequence or spec.shape == ():
            return False
        axes = {spec.batch_name, self.lead.batch_name if self.lead else ""}
        # An output that has both axes, such as [batch, classes], shows that they are not one.
        if (
            self.may_be_shared(spec)
            and "" not in axes
            and any(map(axes.issubset, self._output_shapes))
        ):
            return False
        return spec.fixed(spec.batch_axis) in (None, self.batch_size)

    def may_be_shared(self, spec: Input) -> bool:
        """Whether nothing says that the input's leading axis is the batch."""
        is_named_so = "batch" in spec.batch_name.lower() or spec.role is not None
        return not is_named_so and self.lead is not None and spec.batch_name != self.lead.batch_name

    def __str__(self) -> str:
        specs = [str(spec) for spec in self.inputs.values()]
        more = f" and {len(specs) - 8} more" if len(specs) > 8 else ""
        return ", ".join(specs[:8]) + more or "no inputs"


def shape_text(shape: Sequence[int | str] | None) -> str:
    if shape is None:
        return "[any shape]"
    return f"[{', '.join(str(size) or '?' for size in shape)}]"


def check_size(name: str, shape: Sequence[int]) -> None:
    """Refuse to generate a tensor that no real model takes, before allocating it."""
    if 4 * np.prod(shape, dtype=object) > MAX_GENERATED_BYTES:
        raise DataError(
            f"Input {name!r} would have shape {shape_text(shape)}, beyond the limit of "
            f"{MAX_GENERATED_BYTES // 4:,} values for a generated input. Check the declared sizes."
        )


def _rank(spec: Input) -> int:
    return 1 if spec.shape is None else len(spec.shape)


def _describe(value: ir.Value, graph: ir.Graph, is_imputed: bool) -> Input:
    name = value.name or ""
    kind = value.type
    is_optional = isinstance(kind, ir.OptionalType)
    if isinstance(kind, ir.OptionalType):
        kind = kind.elem_type
    known = value.dtype not in (None, ir.DataType.UNDEFINED)
    dtype = value.dtype.numpy() if value.dtype is not None and known else None
    shape = None if value.shape is None else tuple(_axis(size) for size in value.shape)
    role = role_by_name(name)
    if role is InputRole.CACHE and (
        len(shape or ()) < 3 or (dtype is not None and dtype.kind in "iu")
    ):
        role = None
    uses = list(_final_uses(value))
    if role is InputRole.CACHE and shape is not None:
        shape = cache_shape(shape, (node for node, _ in uses))
    tables = [_table_rows(node) for node, index in uses if index == 1 and node.graph is graph]
    return Input(
        name=name,
        dtype=dtype,
        shape=shape,
        role=role,
        is_sequence=isinstance(kind, ir.SequenceType | ir.OpaqueType),
        is_map=isinstance(kind, ir.OpaqueType),
        is_optional=is_optional,
        table_rows=min((rows for rows in tables if rows), default=None),
        is_added=any(node.op_type == "Add" or "Attention" in node.op_type for node, _ in uses),
        is_imputed=is_imputed,
    )


def _imputed_values(graph: ir.Graph) -> set[ir.Value]:
    """Those that lead to a node that handles NaN, and not through one that would spread it."""
    pending = [node.inputs[0] for node in graph.all_nodes() if _handles_nan(node)]
    found: set[ir.Value] = set()
    while pending:
        if (value := pending.pop()) is not None and value not in found:
            found.add(value)
            if (node := value.producer()) is not None and node.op_type not in _SPREADS_NAN:
                pending.extend(node.inputs)
    return found


def _handles_nan(node: ir.Node) -> bool:
    if node.op_type == "Imputer":
        return math.isnan(node.attributes.get_float("replaced_value_float", 0.0))
    is_self_test = node.op_type == "Equal" and node.inputs[0] is node.inputs[1]
    return is_self_test or node.op_type == "IsNaN" or node.op_type.startswith("TreeEnsemble")


def _axis(size: int | ir.SymbolicDim) -> int | str:
    if isinstance(size, int):
        return size if size >= 0 else ""
    return size.value or ""


def _final_uses(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """The uses of `value`, looking through operators that only rearrange it."""
    pending = [value]
    seen = {value}
    while pending:
        for node, index in pending.pop().uses():
            if node.op_type not in _KEEPS_VALUES or index != 0:
                yield node, index
            elif node.outputs[0] not in seen:
                seen.add(node.outputs[0])
                pending.append(node.outputs[0])


def _table_rows(node: ir.Node) -> int | None:
    table = node.inputs[0]
    axis = 0
    if table is not None and (turn := table.producer()) and turn.op_type == "Transpose":
        table = turn.inputs[0]
        axis = turn.attributes.get_ints("perm", [-1])[0]
    if node.op_type != "Gather" or table is None or table.const_value is None:
        return None
    shape = table.const_value.shape.numpy()
    return shape[axis] if shape and node.attributes.get_int("axis", 0) == 0 else None
