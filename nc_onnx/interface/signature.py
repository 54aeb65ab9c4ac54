"""What a model's inputs accept, and what each is for."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.errors import DataError
from nc_onnx.graph.default_inputs import default_inputs, feedable_weights
from nc_onnx.interface.caches import cache_shape, is_cache

MAX_GENERATED_BYTES = 2 << 30
#: The name of the input that tells an image from its padding.
PIXEL_MASK = "pixel_mask"
_LISTED_INPUTS = 8
_KEEPS_VALUES = {"Cast", "Identity", "Reshape", "Unsqueeze", "Squeeze", "Flatten", "Expand"}
_SPREADS_NAN = {"MatMul", "Gemm", "Einsum", "Conv", "Softmax", "Shape", "Size"}
_RECURRENT = ("RNN", "GRU", "LSTM")
# Their inputs for the first hidden state and the first cell state.
_INITIAL_STATES = (5, 6)
# These leave the two leading axes of their first input as they are.
_KEEPS_AXES = {
    *("Cast", "Identity", "Dropout", "Add", "Sub", "Mul", "Div", "MatMul"),
    *("Relu", "Tanh", "Sigmoid", "Clip", "LayerNormalization"),
}
_TOKEN_NAME = re.compile(r"(input_|token_|input_word_)ids|(input_)?tokens", re.IGNORECASE)
_ANY_MASK_NAME = re.compile(r"mask|att(entio)?n_?bias", re.IGNORECASE)


class InputRole(Enum):
    """The purpose of an input whose value follows from the other inputs."""

    MASK = auto()
    TOKEN_TYPES = auto()
    POSITIONS = auto()
    CACHE = auto()
    #: Tells a merged decoder whether it is given a cache.
    CACHE_SWITCH = auto()
    #: The number of last tokens that get logits.
    LOGITS_KEPT = auto()


# The names that exporters give these inputs. `caches.is_cache` knows those of caches.
_ROLE_NAMES = {
    InputRole.MASK: r"(encoder_|decoder_)?(attention|attn|input)_?mask",
    InputRole.TOKEN_TYPES: r"(token_type|segment|input_type)_ids",
    InputRole.POSITIONS: r"position_ids|cache_position",
    InputRole.CACHE_SWITCH: r"use_cache_branch",
    InputRole.LOGITS_KEPT: r"(num_)?logits_to_keep",
}


def role_by_name(name: str) -> InputRole | None:
    """Return the role that exporters give an input called `name`, if any. Caches are left out."""
    roles = (role for role, names in _ROLE_NAMES.items() if re.fullmatch(names, name, re.I))
    return next(roles, None)


@dataclass(frozen=True)
class Input:
    """One input of a model: its declared type and shape, and how the graph uses it."""

    name: str
    dtype: np.dtype[Any] | None
    #: None if the rank is unknown. A string, which may be empty, stands for a free axis.
    shape: tuple[int | str, ...] | None
    role: InputRole | None
    #: Whether it is a sequence or a map, rather than a single tensor.
    is_sequence: bool
    is_map: bool
    #: Whether a feed may leave it out, because of its type or its default value.
    is_optional: bool
    #: The number of rows of the smallest constant table that the input indexes.
    table_rows: int | None
    #: Whether it goes into an addition or an attention operator.
    is_added: bool
    #: Whether the model looks for NaN in it, and fills the gaps.
    is_imputed: bool
    #: Whether it is the first state of a recurrent operator.
    is_initial_state: bool
    #: The axis along which the samples of a batch lie.
    batch_axis: int

    @property
    def batch_name(self) -> str:
        """The name of the batch axis, or "" if that axis is fixed or has no name."""
        size = self.shape[self.batch_axis] if self.shape else ""
        return size if isinstance(size, str) else ""

    @property
    def is_integer(self) -> bool:
        return self.dtype is not None and self.dtype.kind in "iu"

    @property
    def is_named_as_mask(self) -> bool:
        """Whether its name calls it a mask or an attention bias, of any kind or rank."""
        return _ANY_MASK_NAME.search(self.name) is not None

    @property
    def describes_encoder(self) -> bool:
        """Whether a decoder's input goes with the encoder's sequence, and not with its own.

        Such an input stays the same through all the steps of decoding.
        """
        name = self.name.lower()
        return "encoder" in name if self.role is InputRole.CACHE else name.startswith("encoder_")

    def fixed(self, axis: int) -> int | None:
        """Return the size that the model demands of `axis`, or None if that axis is free."""
        size = self.shape[axis] if self.shape else None
        return size if isinstance(size, int) else None

    def fits(self, shape: Sequence[int], *, any_batch: bool = False) -> bool:
        """Return whether the input takes a tensor of this shape.

        Args:
            shape: The tensor's shape.
            any_batch: Whether to allow any size of the batch axis, even if that is fixed.
        """
        if self.shape is None:
            return True
        if len(shape) != len(self.shape):
            return False
        # This runs for each value of each sample, and a plain loop takes a third of the time.
        for axis, size in enumerate(self.shape):
            is_wrong = isinstance(size, int) and size != shape[axis]
            if is_wrong and not (any_batch and axis == self.batch_axis):
                return False
        return True

    def __str__(self) -> str:
        return f"{self.name!r} {shape_text(self.shape)}"


class Signature:
    """The inputs of a model that samples can feed.

    Attributes:
        inputs: The inputs by name, in the model's order. Those with a default value come last.
        positional: The names of the inputs that a tuple fills, which have no default value.
        essential: The inputs that samples must give. The others are optional, or can be derived.
        lead: The essential input whose batch axis counts the samples.
        batch_size: The number of samples that the model demands in a batch, if it is fixed.
        tokens: The input that holds token ids, if exactly one does.
    """

    def __init__(self, model: ir.Model) -> None:
        graph = model.graph
        imputed = _imputed_values(graph)
        fed = [value for value in graph.inputs if value.name not in graph.initializers]
        self.inputs = {
            value.name: _describe(value, graph, value in imputed)
            for value in [*fed, *default_inputs(model)]
            if value.name
        }
        self.positional = [value.name for value in fed if value.name]
        self._listed_weights = feedable_weights(model)
        self._output_shapes = [tuple(map(_axis, v.shape)) for v in graph.outputs if v.shape]
        self.lead = self._find_lead()
        if self.lead is not None:
            self._align_batch_axes(self.lead)
        self.essential = self._find_essential()
        self.batch_size = None
        if self.lead is not None and _rank(self.lead) > 1:
            self.batch_size = self.lead.fixed(self.lead.batch_axis)
        self.tokens = self._find_tokens()

    def _find_essential(self) -> list[Input]:
        required = [spec for spec in self.inputs.values() if not spec.is_optional]
        return [spec for spec in required if spec.role is None] or required

    def _find_lead(self) -> Input | None:
        """Prefer data to state, then a free batch axis, then the first input of highest rank."""
        leading_axes = {shape[0] for shape in self._output_shapes} - {""}

        def merit(spec: Input) -> tuple[int, ...]:
            is_free = spec.fixed(spec.batch_axis) is None
            is_batch = "batch" in spec.batch_name.lower() or spec.batch_name in leading_axes
            return not spec.is_initial_state, _rank(spec) > 1, is_free, is_batch, _rank(spec)

        tensors = [spec for spec in self._find_essential() if not spec.is_sequence]
        return max(tensors, key=merit, default=None)

    def _align_batch_axes(self, lead: Input) -> None:
        """Give an input such as [layers, N, width] the batch axis N of the lead, wherever it is."""
        for name, spec in self.inputs.items():
            shape = spec.shape or ()
            if lead.batch_name and lead.batch_name in shape and not spec.batch_name:
                self.inputs[name] = replace(spec, batch_axis=shape.index(lead.batch_name))
            elif lead.batch_axis == 1 and spec.is_initial_state and len(shape) == 3:
                self.inputs[name] = replace(spec, batch_axis=1)

    def _find_tokens(self) -> Input | None:
        integers = [spec for spec in self.essential if spec.is_integer and _rank(spec) > 0]
        named = [spec for spec in integers if _TOKEN_NAME.fullmatch(spec.name)]
        candidates = named or [spec for spec in integers if spec.name != PIXEL_MASK]
        return candidates[0] if len(candidates) == 1 else None

    def with_role(self, role: InputRole) -> list[Input]:
        """Return the inputs that have `role`, in the model's order."""
        return [spec for spec in self.inputs.values() if spec.role is role]

    def meant_by(self, key: str) -> Input | None:
        """Return the input that could be derived, and that a sample's `key` is another name for."""
        role = InputRole.MASK if key.lower() in ("mask", "masks") else role_by_name(key)
        derivable = {spec.name: spec for spec in self.inputs.values() if spec.role is not None}
        near = difflib.get_close_matches(key.lower(), derivable, n=1, cutoff=0.9)
        if near and derivable[near[0]].role is not InputRole.CACHE:
            return derivable[near[0]]
        return next(iter(self.with_role(role)), None) if role else None

    def refuse_listed_weights(self, keys: Iterable[Any]) -> None:
        """Raise DataError if a feed with these `keys` sets something that becomes a constant."""
        for key in keys:
            if key in self._listed_weights:
                raise DataError(
                    f"A value is given for {key!r}, but the model lists its weights as inputs, and "
                    f"all of them become constants. To keep {key!r} an input, remove the others "
                    "from the graph's inputs. Otherwise leave it out."
                )

    def has_rows(self, spec: Input) -> bool:
        """Return whether `spec` holds an entry for each sample, and no setting for the batch."""
        if spec.is_sequence or spec.shape == ():
            return False
        axes = {spec.batch_name, self.lead.batch_name if self.lead else ""}
        # An output that has both axes, such as [batch, classes], shows that they are not one.
        are_distinct = "" not in axes and any(map(axes.issubset, self._output_shapes))
        if are_distinct and self.may_be_shared(spec):
            return False
        return spec.fixed(spec.batch_axis) in (None, self.batch_size)

    def may_be_shared(self, spec: Input) -> bool:
        """Return whether all samples may share `spec`, as nothing says that it has a batch axis."""
        has_batch_axis = "batch" in spec.batch_name.lower() or spec.role is not None
        if has_batch_axis or self.lead is None:
            return False
        return spec.batch_name != self.lead.batch_name

    def __str__(self) -> str:
        specs = [str(spec) for spec in self.inputs.values()]
        unlisted = len(specs) - _LISTED_INPUTS
        more = f" and {unlisted} more" if unlisted > 0 else ""
        return ", ".join(specs[:_LISTED_INPUTS]) + more or "no inputs"


def shape_text(shape: Sequence[int | str] | None) -> str:
    """Return `shape` as messages write it, such as "[batch, 3, ?, ?]"."""
    if shape is None:
        return "[any shape]"
    return f"[{', '.join(str(size) or '?' for size in shape)}]"


def check_size(name: str, shape: Sequence[int]) -> None:
    """Refuse to generate a tensor that no real model takes, before it is allocated.

    Args:
        name: The input that the tensor is for.
        shape: The tensor's shape.
    """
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
    is_optional = isinstance(kind, ir.OptionalType) or value.is_initializer()
    if isinstance(kind, ir.OptionalType):
        kind = kind.elem_type
    has_type = value.dtype not in (None, ir.DataType.UNDEFINED)
    dtype = value.dtype.numpy() if value.dtype is not None and has_type else None
    shape = None if value.shape is None else tuple(_axis(size) for size in value.shape)
    role = InputRole.CACHE if is_cache(value) else role_by_name(name)
    uses = list(_final_uses(value))
    if role is InputRole.CACHE and shape is not None:
        shape = cache_shape(shape, (node for node, _ in uses))
    tables = [_table_rows(node) for node, index in uses if index == 1 and node.graph is graph]
    batch_axes = (axis for axis, size in enumerate(shape or ()) if "batch" in str(size).lower())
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
        is_initial_state=_is_initial_state(value),
        batch_axis=next(batch_axes, int(_is_time_first(value))),
    )


def _is_time_first(value: ir.Value) -> bool:
    """Return whether a recurrent operator steps along axis 0 of `value`. Axis 1 is the batch."""
    sizes = list(value.shape or ())
    if sizes[:2] == [1, 1]:  # It is one step of one sample, and users stack those along axis 0.
        return False
    rank = len(sizes)
    pending = [value] if rank == 3 else []
    if rank == 2:  # Token ids get their third axis from a table.
        pending = [node.outputs[0] for node, index in value.uses() if index and _table_rows(node)]
    seen = set(pending)
    while pending:
        for node, index in pending.pop().uses():
            if node.op_type in _RECURRENT and index == 0:
                return node.attributes.get_int("layout", 0) == 0
            is_operand = index == 0 or node.op_type in ("Add", "Mul")
            if node.op_type in _KEEPS_AXES and is_operand and node.outputs[0] not in seen:
                seen.add(node.outputs[0])
                pending.append(node.outputs[0])
    return False


def _is_initial_state(value: ir.Value) -> bool:
    """Return whether a recurrent operator starts from `value`, or from one layer's part of it."""
    for node, index in _final_uses(value):
        if node.op_type in _RECURRENT and index in _INITIAL_STATES:
            return True
        is_part = node.op_type in ("Slice", "Split", "Gather") and index == 0
        uses = (use for part in node.outputs for use in _final_uses(part)) if is_part else ()
        if any(reader.op_type in _RECURRENT and at in _INITIAL_STATES for reader, at in uses):
            return True
    return False


def _imputed_values(graph: ir.Graph) -> set[ir.Value]:
    """Return the values that reach a node that handles NaN, before any node that spreads it."""
    pending = [node.inputs[0] for node in graph.all_nodes() if _handles_nan(node)]
    found: set[ir.Value] = set()
    while pending:
        value = pending.pop()
        if value is None or value in found:
            continue
        found.add(value)
        node = value.producer()
        if node is not None and node.op_type not in _SPREADS_NAN:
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
    """Yield the uses of `value`, looking through the operators that only rearrange it."""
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
    """Return the number of rows, if the node looks rows up in a constant table."""
    table = node.inputs[0]
    axis = 0
    producer = table.producer() if table is not None else None
    if producer is not None and producer.op_type == "Transpose":
        table = producer.inputs[0]
        axis = producer.attributes.get_ints("perm", [-1])[0]
    if node.op_type != "Gather" or table is None or table.const_value is None:
        return None
    shape = table.const_value.shape.numpy()
    return shape[axis] if shape and node.attributes.get_int("axis", 0) == 0 else None
