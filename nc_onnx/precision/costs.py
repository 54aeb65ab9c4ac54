"""What a form costs in bytes and in work. No clock is read, so any machine decides alike."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import onnx_ir as ir

from nc_onnx.config import WeightFormat
from nc_onnx.graph.traversal import all_nodes
from nc_onnx.graph.values import is_op, name_of
from nc_onnx.ops.cost_tables import costs_of
from nc_onnx.ops.layers import Layer, LayerKind, find_layers
from nc_onnx.ops.targets import Target
from nc_onnx.precision.constants import CACHED_WEIGHT_COST, CACHED_WEIGHTS, MANY_ROWS
from nc_onnx.precision.operations import Operations
from nc_onnx.precision.sizes import Sizes, SizesCache
from nc_onnx.quantizer.placement import Placement
from nc_onnx.quantizer.plan import NodePlan, Plan
from nc_onnx.runtime.session import RuntimeOptions

# How many nodes around a layer are placed anew to price a change of its form.
_NEIGHBOURS = 48


def bytes_of(layer: Layer, form: NodePlan) -> float:
    """The bytes that a layer's weight takes in `form`, with its scales and zero points."""
    if (spec := form.weight) is None:
        return 4 * layer.size
    scales = layer.size / spec.group_width(layer.columns) if spec.per_channel else 1
    if spec.group_size is None or form.storage is WeightFormat.DequantizeLinear:
        return layer.size * spec.grid.dtype.bits / 8 + 4 * scales
    # Each row is padded to whole groups.
    scales = layer.rows * -(-layer.columns // spec.group_width(layer.columns))
    zero_points = 0 if spec.grid.symmetric else scales
    return (
        scales * spec.group_width(layer.columns) + zero_points
    ) * spec.grid.dtype.bits / 8 + 2 * scales


class Work:
    """The time that one run of a normalised model takes under a plan, by the target's table.

    The unit is one multiply-add of a float Conv. The body of an If, Loop or Scan counts once.
    """

    def __init__(
        self,
        model: ir.Model,
        target: Target,
        sample: Mapping[str, Any] | None = None,
        options: RuntimeOptions | None = None,
        cache: SizesCache | None = None,
    ) -> None:
        self.model = model
        self._target = target
        self._costs = costs_of(target)
        self._sizes = (cache or SizesCache()).of(model, sample, options)
        self._nodes = all_nodes(model)
        self._places = {name_of(node): index for index, node in enumerate(self._nodes)}

    @property
    def sizes(self) -> Sizes:
        """The shape that each tensor has in the run."""
        return self._sizes

    @cached_property
    def in_float(self) -> dict[ir.Node, float]:
        """Each node's time with nothing quantized."""
        return self.by_node(Plan(self._target))

    def with_fastest_integers(self) -> Work:
        """The same model's time on those of the target's processors that gain most by integers."""
        other = copy.copy(self)
        other._costs = costs_of(self._target, fastest_integers=True)
        for cached in ("in_float", "_costs_with_caches"):
            vars(other).pop(cached, None)
        return other

    def total(self, plan: Plan) -> float:
        return sum(self.by_node(plan).values())

    def by_node(self, plan: Plan) -> dict[ir.Node, float]:
        return self._priced(self._nodes, plan)

    def amounts(self, plan: Plan) -> dict[str, float]:
        """How much there is of each kind in the table."""
        operations = Operations(self._sizes, plan, Placement(self._nodes, plan))
        amounts: dict[str, float] = defaultdict(float)
        for kind, amount in (item for node in self._nodes for item in operations.of(node)):
            amounts[kind] += amount
        return dict(amounts)

    def of_layer(self, layer: Layer, form: NodePlan, plan: Plan) -> float:
        """What `total` gains if this layer alone takes `form`, judged from the nodes around it."""
        nodes, forms = self._around(self._nodes[self._places[layer.name]], plan)
        before, after = (
            sum(self._priced(nodes, replace(plan, nodes=each)).values())
            for each in (forms, {**forms, layer.name: form})
        )
        return after - before

    def is_faster_in_float(self, layers: list[Layer], plan: Plan) -> bool:
        """Whether `plan` slows matrix products down, at any number of rows that they may get.

        Args:
            layers: MatMul or Gemm layers that read one tensor, and so share its quantizer.
            plan: It has their forms.
        """
        first = layers[0]
        columns = first.columns if len(first.shape) == 2 else first.shape[-2]
        counts = {max(self._sizes.count(first.input) // columns, 1)}
        shape = first.input.shape
        if shape is None or not shape.is_static():
            # Time is linear in the rows, so the two ends decide. A matrix may be a batch of one.
            is_matrix = shape is not None and len(shape) == 2
            counts |= {1, MANY_ROWS} if is_matrix else {MANY_ROWS}
        nodes = [layer.node for layer in layers]

        def time(under: Plan, rows: int) -> float:
            sizes = self._sizes.with_rows(layers, rows)
            operations = Operations(sizes, under, Placement(nodes, under))
            amounts = (item for node in nodes for item in operations.of(node))
            return sum(self._costs_with_caches[kind] * amount for kind, amount in amounts)

        return any(time(Plan(self._target), rows) < time(plan, rows) for rows in counts)

    @cached_property
    def _costs_with_caches(self) -> dict[str, float]:
        """The table, with cheaper weights if the processor's caches hold all of this model's."""
        read = {x.key: x.size for x in find_layers(self.model) if x.kind is not LayerKind.TABLE}
        if sum(read.values()) > CACHED_WEIGHTS:
            return self._costs
        kinds = ("float_weight", "static_weight")
        return self._costs | {kind: self._costs[kind] * CACHED_WEIGHT_COST for kind in kinds}

    def _priced(self, nodes: Sequence[ir.Node], plan: Plan) -> dict[ir.Node, float]:
        operations = Operations(self._sizes, plan, Placement(nodes, plan))
        return {
            node: sum(self._costs[kind] * amount for kind, amount in operations.of(node))
            for node in nodes
        }

    def _around(self, start: ir.Node, plan: Plan) -> tuple[list[ir.Node], dict[str, NodePlan]]:
        """The nodes whose placement can depend on `start`, in order, with their forms."""
        found = [start]
        seen = {start}
        forms: dict[str, NodePlan] = {}
        for node in found:
            form = plan.nodes.get(name_of(node))
            passes_on = node is start or (form is not None and form.optional)
            if passes_on and len(found) < _NEIGHBOURS:
                fresh = [n for n in _neighbours(node) if n not in seen]
                found += fresh
                seen.update(fresh)
            elif passes_on and form is not None and not is_op(node, "Relu", "Clip"):
                form = replace(form, optional=False)  # out of sight, integers are taken to go on
            if form is not None:
                forms[name_of(node)] = form
        return sorted(found, key=lambda node: self._places[name_of(node)]), forms


def _neighbours(node: ir.Node) -> list[ir.Node]:
    """The nodes that write or read any of this one's activations."""
    values = [v for v in (*node.inputs, *node.outputs) if v is not None and not v.is_initializer()]
    near = (n for value in values for n in (value.producer(), *value.consumers()[:_NEIGHBOURS]))
    return [n for n in dict.fromkeys(near) if n is not None]
