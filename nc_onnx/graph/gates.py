"""Recognise gates, and rewrite them with the operators that runtimes fuse.

A gate multiplies a tensor by a factor between 0 and 1, as hard-swish, SiLU and
squeeze-and-excitation do.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.edits import Rewriter, bypass, drop_if_unused, set_attributes
from nc_onnx.graph.traversal import all_nodes
from nc_onnx.graph.values import (
    array_of,
    attribute,
    clamp_bounds,
    constant_of,
    graph_of,
    input_at,
    is_op,
    sole_consumer,
)

# A factor this close to 1 differs from it only by float32's rounding.
_ROUNDING = 2e-7
# A factor this close to 1 differs from it by a constant typed short, such as 0.16667 for a sixth.
_TYPED = 1e-3
# Below this input, a Sigmoid's output is under a tenth of an 8-bit step.
_SILU_FLOOR = -8.0


class _Step(NamedTuple):
    """A node that computes ``scale * source + shift``."""

    node: ir.Node
    source: ir.Value
    scale: float
    shift: float


def hard_gate(node: ir.Node) -> tuple[float, float] | None:
    """Return alpha and beta of a rising HardSigmoid, or of the one in a HardSwish, or else None."""
    if is_op(node, "HardSwish"):
        return 1 / 6, 0.5
    if is_op(node, "HardSigmoid") and (alpha := attribute(node, "alpha", 0.2)) > 0:
        return alpha, attribute(node, "beta", 0.5)
    return None


def gated_bounds(value: ir.Value) -> tuple[float, float] | None:
    """If only a gate reads `value`, return the interval that it can be clipped to harmlessly."""
    readers = value.consumers()
    gate = next((n for n in readers if hard_gate(n) or is_op(n, "Sigmoid")), None)
    if gate is None or value.is_graph_output():
        return None
    product = sole_consumer(gate.outputs[0])
    gates_itself = is_op(product, "Mul") and set(readers) == {gate, product}
    if (line := hard_gate(gate)) is None:
        return (_SILU_FLOOR, math.inf) if gates_itself else None
    alpha, beta = line
    if is_op(gate, "HardSigmoid") and len(readers) == 1:
        return -beta / alpha, (1 - beta) / alpha
    is_swish = len(readers) == 1 if is_op(gate, "HardSwish") else gates_itself
    return (-beta / alpha, math.inf) if is_swish else None


def respell_gates(rewriter: Rewriter) -> None:
    """Rewrite gates with the operators that runtimes fuse. The shapes must have been inferred."""
    for node in all_nodes(rewriter.model):
        if node.graph is None:
            continue
        if is_op(node, "Clip"):
            _respell_clip(rewriter, node)
        elif is_op(node, "ReduceMean"):
            _respell_mean(node)
        elif (step := _scaling(node)) and step.scale == 1 and not _decodes_weight(step):
            _skip(step)


def _decodes_weight(step: _Step) -> bool:
    return is_op(step.source.producer(), "Cast")


def _step(node: ir.Node | None) -> _Step | None:
    """The node as a `_Step`, if it adds, subtracts, multiplies or divides by a scalar constant."""
    if node is None or not is_op(node, "Add", "Sub", "Mul", "Div"):
        return None
    for index in (1, 0) if is_op(node, "Add", "Mul") else (1,):
        tensor = constant_of(node.inputs[index])
        source = node.inputs[1 - index]
        if tensor is None or tensor.size != 1 or tensor.dtype != ir.DataType.FLOAT or not source:
            continue
        number = float(tensor.numpy().item())
        # A constant of a higher rank would add axes.
        if len(tensor.shape) <= len(source.shape or ()) and number and math.isfinite(number):
            scale = {"Mul": number, "Div": 1 / number}.get(node.op_type, 1.0)
            return _Step(node, source, scale, {"Add": number, "Sub": -number}.get(node.op_type, 0))
    return None


def _scaling(node: ir.Node | None) -> _Step | None:
    return _step(node) if is_op(node, "Mul", "Div") else None


def _reader(value: ir.Value) -> ir.Node | None:
    reader = sole_consumer(value)
    return reader if reader is not None and reader.graph is value.graph else None


def _steps_before(value: ir.Value | None) -> Iterator[_Step]:
    """The scalar steps whose results lead only to `value`, the last one first."""
    while value is not None and _reader(value) and (step := _step(value.producer())):
        yield step
        value = step.source


def _factors_after(clip: ir.Node) -> Iterator[tuple[_Step, list[ir.Value]]]:
    """Each constant factor of the product that `clip` is part of, with the results up to it."""
    results = [clip.outputs[0]]
    multiplied = False
    while (reader := _reader(results[-1])) is not None:
        value = results[-1]
        results = [*results, reader.outputs[0]]
        if step := _scaling(reader):
            yield step, results
        elif is_op(reader, "Mul") and not multiplied:
            multiplied = True
            for step in _steps_before(reader.inputs[1 - reader.inputs.index(value)]):
                if step.shift:
                    break
                yield step, results
        else:
            return


def _respell_clip(rewriter: Rewriter, clip: ir.Node) -> None:
    """Rewrite Clip(a x + b, 0, top) and a later division by `top` as one HardSigmoid."""
    low, top = clamp_bounds(clip) or (1, 0)
    if low != 0 or not 0 < top < math.inf or clip.outputs[0].dtype != ir.DataType.FLOAT:
        return
    before = list(_steps_before(clip.inputs[0]))
    after: list[_Step] = []
    factor = top
    results = [clip.outputs[0]]
    for step, products in _factors_after(clip):
        if math.isclose(factor, 1, rel_tol=_TYPED):
            break
        factor = factor * step.scale
        after = [*after, step]
        results = products
    alpha = 1 / top
    beta = 0.0
    for step in before:
        beta = alpha * step.shift + beta
        alpha = alpha * step.scale
    if not math.isclose(factor, 1, rel_tol=_TYPED) or not (before or after) or alpha < 0:
        return
    bounds = clip.inputs[1:]
    clip.op_type = "HardSigmoid"
    clip.resize_inputs(1)
    set_attributes(clip, alpha=alpha, beta=float(beta))
    for bound in set(bounds):
        drop_if_unused(bound)
    # Statistics are stored by tensor name, so a tensor whose values change gets a new name.
    for value in results[:-1]:
        value.name = rewriter.value_name(f"{value.name}_gated")
    name = results[-1].name
    skipped = {step.node for step in after}
    result = next(value for value in reversed(results) if value.producer() not in skipped)
    for step in (*before, *reversed(after)):
        _skip(step)
    result.name = name
    if not math.isclose(factor, 1, rel_tol=_ROUNDING):
        rest = rewriter.constant(graph_of(clip), f"{name}_factor", np.array(factor, np.float32))
        rewriter.after(result, "Mul", rest)


def _skip(step: _Step) -> None:
    """Remove a step from the graph."""
    node = step.node
    operands = set(step.node.inputs)
    # The node may have to stay, if it joins a graph's input to its output.
    node.op_type = "Identity"
    node.resize_inputs(1)
    node.replace_input_with(0, step.source)
    bypass(node)
    for value in operands:
        drop_if_unused(value)


def _respell_mean(node: ir.Node) -> None:
    """Rewrite a mean over the spatial axes as GlobalAveragePool, which has an integer kernel."""
    source = node.inputs[0]
    listed = input_at(node, 1)
    axes = attribute(node, "axes") if listed is None else array_of(listed)
    if source is None or source.shape is None or source.dtype != ir.DataType.FLOAT or axes is None:
        return
    rank = len(source.shape)
    over_image = rank > 3 and sorted(axis % rank for axis in axes) == list(range(2, rank))
    if (
        over_image
        and attribute(node, "keepdims", 1)
        and is_op(sole_consumer(node.outputs[0]), "Conv")
    ):
        node.op_type = "GlobalAveragePool"
        node.attributes.clear()
        node.resize_inputs(1)
        drop_if_unused(listed)
