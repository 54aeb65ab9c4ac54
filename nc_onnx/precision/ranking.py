"""Rank layers by the harm that each one's quantization does, and say what would lessen it."""

from __future__ import annotations

import heapq
import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nc_onnx.ops.layers import Layer
from nc_onnx.precision.estimate import Estimate
from nc_onnx.progress import track
from nc_onnx.quantizer.forms import named_form
from nc_onnx.quantizer.plan import Mode, NodePlan, Plan

Group = tuple[str, ...]
#: The error of the outputs with only these layers quantized.
Measure = Callable[[Group], float]
#: Each measurement runs the whole model, so there is a limit to them.
MEASUREMENTS = 144


@dataclass(frozen=True)
class LayerSensitivity:
    """The harm that one layer's quantization does."""

    name: str
    #: The loss of the model with this layer alone quantized.
    error: float
    weights: int
    #: For each safer form: the share of the error that it leaves, and what it adds to the model's
    #: size and work, as shares of those.
    safer: Mapping[str, Sequence[float]] = field(default_factory=dict, compare=False)


def estimated(
    plan: Plan,
    estimates: Mapping[Layer, Estimate],
    price: Callable[[Layer, NodePlan], float],
    fitting: float = 1.0,
) -> list[LayerSensitivity]:
    """A ranking by the noise at each layer's own output.

    `price` is what a form would add, and `fitting` the share of its noise that rounding will leave.
    """
    ranking = []
    for layer, found in estimates.items():
        now = plan.nodes[layer.name]
        safer = {}
        for name, noise in found.safer.items():
            left = fitting * noise / found.noise if found.noise else 0.0
            if name in ("float_compute", "wide") and now.mode is not Mode.WEIGHT_ONLY:
                # No estimate sees the output's rounding, which is as large, or its clipping.
                left = min(left / 2, 0.5)
            safer[name] = left, price(layer, named_form(layer, name, plan.target))
        ranking.append(LayerSensitivity(layer.name, found.noise, layer.size, safer))
    return sorted(ranking, key=lambda layer: -layer.error)


def measured(
    ranking: Sequence[LayerSensitivity],
    measure: Measure,
    limit: int = MEASUREMENTS,
    deadline: float = math.inf,
    kinds: Mapping[str, Hashable] | None = None,
) -> list[LayerSensitivity]:
    """The same layers, by their effect on the outputs, from at most `limit` measurements.

    If there are too many, the first are measured singly and the rest in groups of like `kinds`,
    the worst of which are split. The members of a group share its error as their estimates do.
    Raises TimeoutError once `time.monotonic()` passes `deadline`.
    """

    def entry(group: Group) -> tuple[bool, float, Group]:
        if time.monotonic() > deadline:
            raise TimeoutError
        return len(group) == 1, -measure(group), group

    prior = {layer.name: layer.error + 1e-12 for layer in ranking}
    quarter = limit // 4
    places = {kind: n for n, kind in enumerate((kinds or {}).values())}
    rest = sorted(list(prior)[quarter:], key=lambda name: places[kinds[name]] if kinds else 0)
    names = (*list(prior)[:quarter], *rest)
    size = 1 if len(names) <= limit else math.ceil((len(names) - quarter) / quarter)
    groups: list[Group] = [(name,) for name in names[:quarter]]
    groups += [names[start : start + size] for start in range(quarter, len(names), size)]
    heap = list(map(entry, track(groups, "Ranking layers")))
    heapq.heapify(heap)
    for _ in range(quarter):
        if not heap or heap[0][0]:
            break
        group = heapq.heappop(heap)[2]
        for half in (group[: len(group) // 2], group[len(group) // 2 :]):
            heapq.heappush(heap, entry(half))
    errors = {}
    for _, error, group in heap:
        total = sum(prior[name] for name in group)
        errors.update({name: -error * (prior[name] / total) for name in group})
    return sorted((replace(x, error=errors[x.name]) for x in ranking), key=lambda x: -x.error)
