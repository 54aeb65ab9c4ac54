"""Decide which activations are integers, given which layers are static."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from nc_onnx.calibration.calibrator import Calibrator
from nc_onnx.config import WeightFormat
from nc_onnx.config.builtin import MOVING_AVERAGE
from nc_onnx.errors import ConfigError, suggest
from nc_onnx.graph.gates import gated_bounds, hard_gate
from nc_onnx.graph.traversal import all_nodes
from nc_onnx.graph.values import (
    MASK_LEVEL,
    array_of,
    clamp_bounds,
    input_at,
    is_op,
    name_of,
    sole_consumer,
)
from nc_onnx.numerics.grid import TensorScale
from nc_onnx.numerics.observers import ActivationSpec
from nc_onnx.numerics.summaries import Range
from nc_onnx.ops.layers import LayerKind, layer_at, layers_of
from nc_onnx.ops.roles import becomes_float_gemm
from nc_onnx.ops.table import Role, activation_indices, data_outputs, operator_of
from nc_onnx.quantizer.arrangement import arrange
from nc_onnx.quantizer.gates import has_integer_gate
from nc_onnx.quantizer.plan import Mode, NodePlan, Plan
from nc_onnx.quantizer.shared_scales import share_scales

# With inputs this far apart, the output's one scale leaves the smallest of them 8 levels or fewer
# in a Concat, and a quarter of a level in a sum.
_SPREADS = {"Concat": 32, "Add": 1024}


class Placement:
    """The static nodes worth keeping, and the tensor whose range gives each activation its scale.

    An optional node stays only between integer neighbours: fed by integers, and feeding a node
    that wants them. That leaves masks, shape arithmetic and post-processing in float.
    """

    def __init__(self, model: ir.Model | Sequence[ir.Node], plan: Plan) -> None:
        """Some of a model's nodes, in its order, can be placed as if they were all of it."""
        self._plan = plan
        self.nodes: dict[ir.Node, NodePlan] = {
            node: entry
            for node in (all_nodes(model) if isinstance(model, ir.Model) else model)
            if (entry := plan.nodes.get(name_of(node))) and entry.mode is Mode.STATIC
        }
        #: The activations that each node reads and writes.
        self.inputs = {node: _arguments(node) for node in self.nodes}
        self.outputs = {node: _results(node, entry) for node, entry in self.nodes.items()}
        for node in list(self.nodes):
            if (last := next(iter(self.outputs[node]), None)) and last.producer() is not node:
                self.nodes.pop(last.producer() or node, None)  # a MatMul's bias is part of it
        if plan.target.fuses_residuals:
            self._keep_residuals()
        else:
            self._drop_unfed()
            self._drop_unwanted()
        #: For each integer activation, the tensor that it takes its range from.
        self.range_of: dict[str, str] = {}
        self.specs: dict[str, ActivationSpec] = {}
        #: The ranges that need no calibration, and the bounds beyond which a range is wasted.
        self.known: dict[str, tuple[float, float]] = {}
        self._bounds: dict[str, tuple[float, float]] = {}
        for node, entry in self.nodes.items():
            self._assign_ranges(node, entry)

    @property
    def measured_specs(self) -> dict[str, ActivationSpec]:
        return {name: spec for name, spec in self.specs.items() if name not in self.known}

    def scale_of(self, source: str, low: float, high: float) -> TensorScale:
        """The scale for a measured range, less the part of it that a gate would shut out."""
        grid = self.specs[source].grid
        if given := self.specs[source].fixed:
            low, high = given
        elif source in self._bounds:
            floor, ceiling = self._bounds[source]
            # The zero point is rounded, which moves each end by up to half a step.
            step = TensorScale.covering(grid, max(low, floor), min(high, ceiling)).scale
            low, high = np.clip((low, high), floor - step, ceiling + step)
        return TensorScale.covering(grid, low, high)

    def _keep_residuals(self) -> None:
        """Pairs go on the inputs of layers and on skip connections. The runtime spreads them."""
        products = {
            value
            for node, entry in self.nodes.items()
            if not entry.optional and operator_of(node).role is Role.WEIGHTED
            for value in self.outputs[node]
        }
        paired = {v for node, e in self.nodes.items() if not e.optional for v in self.inputs[node]}
        for node, entry in list(self.nodes.items()):
            if not entry.optional:
                is_layer = operator_of(node).role is Role.WEIGHTED
                wanted = entry.always_quantize_output or not is_layer
                self.nodes[node] = replace(entry, quantize_output=wanted)
                continue
            addends = self.inputs[node] if node.op_type == "Add" else []
            fused = [i for i, v in enumerate(addends) if v in products and sole_consumer(v)][:1]
            skip = addends[1 - fused[0]] if fused and len(addends) == 2 else None
            # A transformer's residual stream is no layer's input, and is too wide for 8 bits.
            if skip in paired or skip in products:
                self.nodes[node] = replace(
                    entry, optional=False, quantize_output=False, float_inputs=tuple(fused)
                )
            else:
                del self.nodes[node]

    def _drop_unfed(self) -> None:
        fixed = [node for node, entry in self.nodes.items() if not entry.optional]
        available = {value for node in fixed for value in self.inputs[node]}
        integer: set[ir.Value] = set()
        # A matrix product can emit floats for free, so no arithmetic follows it into integers.
        on_request: set[ir.Value] = set()
        for node, entry in list(self.nodes.items()):
            arguments = self.inputs[node]
            role = operator_of(node).role
            requested = node.op_type in ("MatMul", "Gemm")
            if entry.optional:
                requested = role is not Role.ARITHMETIC and not on_request.isdisjoint(arguments)
                fed = not integer.isdisjoint(arguments) and _has_only_scalar_constants(node)
                fed = fed and all(v in integer or v in available for v in arguments)
                if not (requested or fed) or not self._has_kernel(node, entry):
                    del self.nodes[node]
                    continue
            (on_request if requested else integer).update(self.outputs[node])

    def _has_kernel(self, node: ir.Node, entry: NodePlan) -> bool:
        return not hard_gate(node) or has_integer_gate(node, entry, self._plan.target)

    def _drop_unwanted(self) -> None:
        wanted: set[ir.Value] = set()
        for node, entry in reversed(list(self.nodes.items())):
            is_wanted = not wanted.isdisjoint(self.outputs[node])
            if entry.optional and not is_wanted and not self._folds_into_conv(node):
                del self.nodes[node]
                continue
            wanted.update(self.inputs[node])
            needs_no_pair = not self._plan.target.onnxruntime_cpu or (
                node.op_type in ("MatMul", "Gemm")
                and (entry.operator_form or not becomes_float_gemm(node))
            )
            keeps_float = needs_no_pair and not is_wanted and not entry.always_quantize_output
            if entry.optional and self._is_left_between_pairs(node, entry):
                entry = replace(entry, operator_form=True)
            self.nodes[node] = replace(entry, optional=False, quantize_output=not keeps_float)

    def _is_left_between_pairs(self, node: ir.Node, entry: NodePlan) -> bool:
        """onnxruntime has an 8-bit SpaceToDepth, but does not drop the Q/DQ around a float one."""
        has_kernel = self._plan.target.onnxruntime_cpu and entry.activation.grid.dtype.bits == 8
        return has_kernel and is_op(node, "SpaceToDepth")

    def _folds_into_conv(self, node: ir.Node) -> bool:
        """A Conv's kernel must emit integers anyway, and a clamp after it narrows their range."""
        source = node.inputs[0]
        producer = source.producer() if source is not None else None
        if source is None or producer is None or producer.op_type != "Conv":
            return False
        return self._plan.target.onnxruntime_cpu and self._clamp_after(source) is node

    def _clamp_after(self, value: ir.Value) -> ir.Node | None:
        after = sole_consumer(value)
        if after is None or after not in self.nodes:
            return None
        return after if self.nodes[after].foldable and clamp_bounds(after) else None

    def _assign_ranges(self, node: ir.Node, entry: NodePlan) -> None:
        role = operator_of(node).role
        arguments = self.inputs[node]
        if role is not Role.CLAMP:
            unpaired = [node.inputs[index] for index in entry.float_inputs]
            for value in (value for value in arguments if value not in unpaired):
                self._take_range(value, name_of(value), entry)
        for value in self.outputs[node] if entry.quantize_output else ():
            if role is Role.MOVER and arguments:
                self._take_range(value, self.range_of[name_of(arguments[0])], entry)
            elif role is Role.MOVER or (clamp := self._clamp_after(value)) is None:
                self._take_range(value, name_of(value), entry)
                if role is not Role.MOVER:
                    self._bound_range(value, node, entry)
            elif self._plan.target.onnxruntime_cpu:
                self._take_range(value, name_of(clamp.outputs[0]), entry)
            else:  # accelerators fuse the operator with its clamp only if no pair divides them
                self.nodes[node] = replace(entry, quantize_output=False)

    def _bound_range(self, value: ir.Value, node: ir.Node, entry: NodePlan) -> None:
        target = self._plan.target
        if is_op(node, "HardSigmoid") and has_integer_gate(node, entry, target):
            self.known[name_of(value)] = 0.0, 1.0
        elif target.onnxruntime_cpu and entry.foldable and (bounds := gated_bounds(value)):
            self._bounds[name_of(value)] = bounds

    def _take_range(self, value: ir.Value, source: str, entry: NodePlan) -> None:
        if name_of(value) not in self.range_of:
            self.range_of[name_of(value)] = source
            override = self._plan.activation_overrides.get(name_of(value))
            self.specs[source] = override or self.specs.get(source, entry.activation)

    def sources(self, node: ir.Node) -> list[str]:
        """The tensors whose ranges a node's inputs and outputs take."""
        tensors = (name_of(value) for value in (*self.inputs[node], *self.outputs[node]))
        return [self.range_of[name] for name in tensors if name in self.range_of]

    def problem(self, node: ir.Node, ranges: dict[str, tuple[float, float]]) -> str:
        """Why the measured ranges rule out quantizing `node`, or ""."""
        for tensor in self.sources(node):
            if tensor not in ranges:
                return f"no calibration sample gave {tensor!r} a value"
            if not Range(*ranges[tensor]).usable:
                return f"the range of {tensor!r} is not finite"
        sources = (self.range_of.get(name_of(value)) for value in self.inputs[node])
        spans = [ranges[source] for source in sources if source is not None]
        if (spread := _SPREADS.get(node.op_type)) is not None:
            peaks = [max(map(abs, span)) for span in spans]
            if any(0 < peak * spread < max(peaks) for peak in peaks):
                return "its inputs have very different ranges"
        if node.op_type == "Pad" and spans and input_at(node, 2) is not None:
            fill = array_of(node.inputs[2])
            (low, high) = spans[0]
            if fill is None or not min(low, 0) <= fill.item() <= max(high, 0):
                return "it pads with a value outside its input's range"
        return ""


def _arguments(node: ir.Node) -> list[ir.Value]:
    values = (node.inputs[i] for i in activation_indices(node) if layer_at(node, i) is None)
    return [value for value in values if value is not None and array_of(value) is None]


def _results(node: ir.Node, entry: NodePlan) -> list[ir.Value]:
    # QLinearMatMul takes no bias, so its integers come before the Add.
    layers = [] if entry.operator_form and entry.always_quantize_output else layers_of(node)
    return (
        [layers[0].output] if layers and layers[0].kind is LayerKind.LINEAR else data_outputs(node)
    )


def _has_only_scalar_constants(node: ir.Node) -> bool:
    constants = (array_of(node.inputs[index]) for index in activation_indices(node))
    return all(
        array is None or (array.size == 1 and abs(array.item()) < -MASK_LEVEL)
        for array in constants
    )


def place_activations(model: ir.Model, plan: Plan, calibrator: Calibrator) -> None:
    """Settle the static part of `plan`: drop what cannot or need not be integer, and fix scales."""
    storage = WeightFormat.Cast if plan.target.folds_casts else WeightFormat.DequantizeLinear
    arrange(model, plan)
    while True:
        placement = Placement(model, plan)
        lacking = calibrator.out_of_reach(specs := placement.measured_specs)
        problems = {
            node: "the statistics lack its ranges"
            for node in (placement.nodes if lacking else ())
            if plan.nodes[name_of(node)].optional and lacking.intersection(placement.sources(node))
        }
        if not problems:
            ranges = calibrator.thresholds(specs) | placement.known
            problems = {
                node: why for node in placement.nodes if (why := placement.problem(node, ranges))
            }
        if not problems:
            break
        for node, why in problems.items():
            entry = plan.nodes[name_of(node)]
            mode = Mode.WEIGHT_ONLY if layers_of(node) else Mode.FLOAT
            plan.nodes[name_of(node)] = replace(entry, mode=mode, storage=storage, reason=why)

    averaged = [name for name, spec in specs.items() if spec.method == MOVING_AVERAGE]
    for name, average in calibrator.averaged_ranges(averaged).items() if averaged else ():
        ranges[name] = placement.specs[name].choose(average)

    plan.nodes = {name: e for name, e in plan.nodes.items() if e.mode is not Mode.STATIC}
    plan.nodes.update((name_of(node), entry) for node, entry in placement.nodes.items())
    for tensor, source in placement.range_of.items():
        plan.activations.setdefault(tensor, placement.scale_of(source, *ranges[source]))
    share_scales(model, plan)
    if unplaced := plan.activation_overrides.keys() - placement.range_of.keys():
        tensor = min(unplaced)
        hint = suggest(tensor, placement.range_of)
        raise ConfigError(f"The config names {tensor!r}, which is not a quantized tensor. {hint}")
    for tensor, spec in plan.activation_overrides.items():
        found = plan.activations[tensor]
        if spec.fixed and found != TensorScale.covering(spec.grid, *spec.fixed):
            sharers = [name for name, other in plan.activations.items() if other == found]
            raise ConfigError(f"The tensors {sharers} share one scale. Give them the same.")


def activation_specs(model: ir.Model, plan: Plan) -> dict[str, ActivationSpec]:
    """The tensors whose ranges an unsettled plan will need, and how each will be quantized.

    Args:
        model: The normalised float model.
        plan: Its plan, before `settle`. It is not changed.
    """
    arrange(model, plan := replace(plan, nodes=dict(plan.nodes)))
    return Placement(model, plan).measured_specs
