"""Give the SiLU or GELU behind an integer Conv its fastest form.

onnxruntime gives each reader of a DequantizeLinear a copy of its own. Both activations read their
input twice, so it no longer recognises them, and runs their parts one by one.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import onnx_ir as ir
from packaging.version import Version

from nc_onnx.plugin import (
    Context,
    GraphEditor,
    Match,
    RewriteRule,
    Stage,
    is_op,
    name_of,
    sole_consumer,
)

from ._pairs import channels_first, channels_last, dequantizer_of, grid_of, price, quantizer_of
from .gelu import exact_gelus

_ONNXRUNTIME = "com.microsoft"
# The first release of onnxruntime whose SiLU is one pass with AVX-512. Measured: with its
# conversions, it takes 1.3 times as long as the integer kernels on 1.24, and 0.8 times on 1.25.
_FAST_SILU_SINCE = Version("1.25")


@dataclass(frozen=True, kw_only=True)
class Activation(Match):
    """The nodes of a SiLU or GELU of `source`. The last of them writes the result."""

    source: ir.Value
    is_silu: bool = True


class FuseActivation(RewriteRule[Activation]):
    """Write a float SiLU or GELU that reads a DequantizeLinear as onnxruntime's one operator."""

    name = "fuse_activation"
    stage = Stage.FINISH

    def find(self, context: Context, nodes: Collection[ir.Node]) -> Iterator[Activation]:
        if not _has_fused_operators(context):
            return
        for node in nodes:
            source = _dequantized_input(node) if is_op(node, "Sigmoid") else None
            if source is not None and (product := _product_of(source, node.outputs[0])):
                yield Activation(replaced=[node, product], source=source)
        for gelu in exact_gelus(node for node in nodes if is_op(node, "Erf")):
            if grid_of(dequantizer_of(gelu.source)) and not gelu.kept:
                yield Activation(replaced=gelu.replaced, source=gelu.source, is_silu=False)

    def check(self, context: Context, match: Activation) -> str | None:
        # For each value, the parts take one more conversion and at least one more pass.
        saved = price(context, {"dequantize": 1, "float_elementwise": 1})
        return None if saved > 0 else "the target's costs show no gain"

    def replace(self, context: Context, editor: GraphEditor, match: Activation) -> None:
        source = [name_of(match.source)]
        result = [name_of(match.replaced[-1].outputs[0])]
        if match.is_silu:
            editor.write("QuickGelu", source, result, domain=_ONNXRUNTIME, alpha=1.0)
        else:
            editor.write("Gelu", source, result, domain=_ONNXRUNTIME)


@dataclass(frozen=True, kw_only=True)
class StaticSilu(Match):
    """A SiLU on integers, between the nodes `before` (a DQ) and `after` (a Q)."""

    before: ir.Node
    after: ir.Node


class SiluInFloat(RewriteRule[StaticSilu]):
    """Replace the table of the sigmoid and the integer product by the float kernel.

    With AVX-512 that is faster, conversions included. It also rounds once less.
    """

    name = "silu_in_float"
    stage = Stage.FINISH

    def find(self, context: Context, nodes: Collection[ir.Node]) -> Iterator[StaticSilu]:
        # This spares the search where no size could make the float kernel pay.
        if _has_fused_operators(context) and _saves_time(context, values=1, calls=0):
            yield from filter(None, (_static_silu(n) for n in nodes if is_op(n, "Sigmoid")))

    def check(self, context: Context, match: StaticSilu) -> str | None:
        oldest = context.target.min_runtime
        if oldest and Version(oldest) < _FAST_SILU_SINCE:
            return f"the float kernel is faster only from onnxruntime {_FAST_SILU_SINCE} on"
        sizes = context.probe().sizes(match.before.inputs[0])
        if sizes is None or not _saves_time(context, math.prod(n for n, _ in sizes), calls=1):
            return "on so few values, the float kernel is no faster"
        return None

    def replace(self, context: Context, editor: GraphEditor, match: StaticSilu) -> None:
        levels, *input_grid = map(name_of, match.before.inputs)
        output_grid = list(map(name_of, match.after.inputs[1:]))
        result = name_of(match.after.outputs[0])
        rank = len(context.probe().sizes(match.before.inputs[0]) or ())
        # onnxruntime does not move its own Transposes through this operator.
        levels = editor.add("Transpose", [levels], f"{result}_input", perm=channels_last(rank))
        values = editor.add("DequantizeLinear", [levels, *input_grid], f"{result}_values")
        values = editor.add("QuickGelu", [values], f"{result}_silu", domain=_ONNXRUNTIME, alpha=1.0)
        levels = editor.add("QuantizeLinear", [values, *output_grid], f"{result}_levels")
        editor.write("Transpose", [levels], [result], perm=channels_first(rank))


def _has_fused_operators(context: Context) -> bool:
    return context.target.onnxruntime_cpu and context.target.contrib_ops


def _saves_time(context: Context, values: int, calls: int) -> bool:
    """Whether the float kernel beats the two integer ones, if it takes `calls` more calls."""
    in_float = price(context, {"converted_silu": values, "static_call": calls})
    return in_float < price(context, {"static_curve": values, "static_mul": values})


def _dequantized_input(node: ir.Node) -> ir.Value | None:
    source = node.inputs[0]
    return source if grid_of(dequantizer_of(source)) else None


def _product_of(source: ir.Value, gate: ir.Value) -> ir.Node | None:
    """The Mul of `source` and `gate`, if nothing else reads `gate`."""
    product = sole_consumer(gate)
    return product if product and is_op(product, "Mul") and source in product.inputs else None


def _static_silu(sigmoid: ir.Node) -> StaticSilu | None:
    """Match Conv, Q, DQ, then x * DQ(Q(Sigmoid(x))), and Q."""
    source = _dequantized_input(sigmoid)
    before = dequantizer_of(source)
    rounding = quantizer_of(sigmoid.outputs[0])
    gate = sole_consumer(rounding.outputs[0]) if rounding else None
    if source is None or before is None or gate is None or not is_op(gate, "DequantizeLinear"):
        return None
    product = _product_of(source, gate.outputs[0])
    after = quantizer_of(product.outputs[0]) if product else None
    layers = [node for quantizer in before.predecessors() for node in quantizer.predecessors()]
    if product is None or after is None or not any(is_op(node, "Conv") for node in layers):
        return None
    return StaticSilu(replaced=[sigmoid, product], before=before, after=after)
