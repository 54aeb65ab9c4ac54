"""Choose each layer's width for the least loss within a number of bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import onnx_ir as ir

from nc_onnx.config import WeightFormat
from nc_onnx.errors import ConfigError
from nc_onnx.fitting.context import Context
from nc_onnx.fitting.workbench import Workbench
from nc_onnx.graph.normalize import finalize
from nc_onnx.graph.saving import serialized_size
from nc_onnx.graph.values import name_of
from nc_onnx.ops.layers import Layer
from nc_onnx.precision.costs import bytes_of
from nc_onnx.precision.estimate import Estimate
from nc_onnx.precision.ladder import affordable, choice_of, moves_of
from nc_onnx.precision.ranking import LayerSensitivity, estimated
from nc_onnx.quantizer.forms import WIDTHS, Choice, safer_forms
from nc_onnx.quantizer.plan import Mode, NodePlan

Ranking = list[LayerSensitivity]
#: Improves on a ranking that was made from these estimates, under this context's plan.
Refine = Callable[[Context, dict[Layer, Estimate], Ranking], Ranking]

# A form is a step of its own if it leaves this share of the error.
_WORTH_BYTES = 0.97
# The forms that each start may give a layer, the widest first.
_STARTS = (["int8/-1"], ["int4/128", "int4/64"], ["int2/128", "int2/64"], list(WIDTHS), ["fp32"])
# A node takes about this many bytes, and its weight's name three times.
_NODE_BYTES = 85


class SizeBudget:
    """Starts all layers at the widest form that fits, and spends the rest where it helps most."""

    def __init__(self, max_bytes: int, is_external: bool) -> None:
        self._max_bytes = max_bytes
        self._is_external = is_external

    def check(self, model: ir.Model) -> None:
        """Trained integers, raised layers and later rewrites are beyond the search's reach."""
        if (size := serialized_size(model, self._is_external)) > self._max_bytes:
            raise ConfigError(
                f"The model takes {size:,} bytes where {self._max_bytes:,} are allowed, since not "
                "all of it is the budget's to choose. Raise the budget, or combine it with less."
            )

    def choose(self, bench: Workbench, scope: frozenset[str], refine: Refine) -> Choice:
        base, size = self._first_that_fits(bench, scope)
        settled = bench.settled(base)
        estimates = bench.estimates(settled, scope, ["fp32", *WIDTHS])
        forms = settled.plan.nodes
        ranking = estimated(
            settled.plan, estimates, lambda x, form: _written(x, form) - _written(x, forms[x.name])
        )
        ranking = refine(settled, estimates, ranking)
        room = float(self._max_bytes - size)
        # Sizes are only predicted, so the choice is built to see.
        while raised := _spend(ranking, room):
            choice: dict[str, str | NodePlan] = {**base, **raised}
            is_float = list(raised.values()).count("fp32") == len(ranking)
            excess = 1 if is_float else self._size(bench, choice) - self._max_bytes
            if excess <= 0:
                return choice
            room = min(room, _cost_of(raised, ranking)) - excess
        return base

    def _size(self, bench: Workbench, choice: Choice) -> int:
        finalize(model := bench.model(choice))
        return serialized_size(model, self._is_external)

    def _first_that_fits(self, bench: Workbench, scope: frozenset[str]) -> tuple[Choice, int]:
        sizes = []
        for start in _starts(bench.context, scope):
            sizes.append(self._size(bench, start))
            if sizes[-1] <= self._max_bytes:
                return start, sizes[-1]
        raise ConfigError(
            f"No model fits in {self._max_bytes:,} bytes. The least possible here is "
            f"{min(sizes):,}: raise the budget, or exclude fewer layers."
        )


def _starts(context: Context, scope: frozenset[str]) -> Iterator[Choice]:
    """The plan as it is, and then ever smaller ones. In a small model, 2 bits can take more."""
    layers = [x for x in context.layers() if x.name in scope and context.plan.weight_spec(x)]
    start: dict[str, NodePlan] = {}
    yield {}
    for menu in _STARTS:
        before = dict(start)
        for layer in layers:
            now = start.get(layer.name, context.plan.nodes[layer.name])
            forms = safer_forms(layer, now, context.target, menu).values()
            best = min((now, *forms), key=lambda form: _written(layer, form))
            if best is not now:
                start[layer.name] = replace(best, raised=False)
        floats = sum(form.mode is Mode.FLOAT for form in start.values())
        if start != before and floats < len({layer.name for layer in layers}):
            yield dict(start)


def _written(layer: Layer, form: NodePlan) -> float:
    """A weight's bytes with those of the nodes that read it, which decide for a small one."""
    if form.weight is None:
        nodes = 0
    elif form.mode is not Mode.WEIGHT_ONLY:
        nodes = 5
    elif form.storage is WeightFormat.Cast:
        nodes = 4 if form.weight.grid.dtype.bits >= 8 and not form.weight.group_size else 8
    else:
        nodes = 2
    return bytes_of(layer, form) + nodes * (_NODE_BYTES + 3 * len(name_of(layer.source)))


def _cost_of(choice: dict[str, str], ranking: Ranking) -> float:
    """Unlike a move's cost, this counts the bytes that a better and smaller form frees."""
    return sum(x.safer[choice[x.name]][1] for x in ranking if x.name in choice)


def _spend(ranking: Ranking, room: float) -> dict[str, str]:
    """The ladder's moves that fit, and then for each layer the best form that the rest buys."""
    choice = choice_of(affordable(moves_of(ranking, _WORTH_BYTES), room, lambda move: move.cost))
    room -= _cost_of(choice, ranking)
    for layer in (layer for layer in ranking if layer.error > 0):
        left, spent = layer.safer.get(choice.get(layer.name, ""), (1.0, 0.0))
        better = {
            form: (rest, cost)
            for form, (rest, cost) in layer.safer.items()
            if rest < left * _WORTH_BYTES and max(cost - spent, 0) <= room
        }
        if better:
            choice[layer.name] = min(better, key=better.__getitem__)
            room -= better[choice[layer.name]][1] - spent
    return choice
