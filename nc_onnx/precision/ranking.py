"""Rank layers by the harm that each one's quantization does, and say what would lessen it."""

from __future__ import annotations

import itertools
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
#: Each measurement runs much of the model, so there is a limit to them.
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
    """Rank layers by their effect on the outputs, with most care for the most harmful.

    If there are too many, the first are measured singly and the rest in groups, the worst of which
    are split. The members of a group share its error as their estimates do.

    Args:
        ranking: The layers, in the order of their estimates.
        measure: Gives the error of a group.
        limit: The most measurements to make.
        deadline: The `time.monotonic()` at which to give up with TimeoutError.
        kinds: By layer name, a key that layers of about the same harm share.
    """

    def timely(group: Group) -> float:
        if time.monotonic() > deadline:
            raise TimeoutError
        return measure(group)

    quarter = limit // 4
    names = [layer.name for layer in ranking]
    rest = _by_kind(names[quarter:], kinds)
    size = 1 if len(names) <= limit else math.ceil(len(rest) / quarter)
    groups: list[Group] = [(name,) for name in names[:quarter]]
    groups += [rest[start : start + size] for start in range(0, len(rest), size)]
    errors = {group: timely(group) for group in track(groups, "Ranking layers")}
    _split(errors, timely, quarter, errors.__getitem__, lambda group: len(group) // 2)
    return _shared_out(ranking, errors)


def measured_where_costly(
    ranking: Sequence[LayerSensitivity],
    measure: Measure,
    limit: int,
    costs: Mapping[str, float],
    kinds: Mapping[str, Hashable],
) -> list[LayerSensitivity]:
    """Rank layers by their effect on the outputs, with most care where a mistake would cost most.

    A group that is cheap to raise can be raised whole, and a harmless one can be left whole. So
    the groups that are split are those with a large share of both the error and the cost.

    Args:
        ranking: The layers, with their estimates.
        measure: Gives the error of a group.
        limit: The most measurements to make.
        costs: What it costs to raise each layer, by its name.
        kinds: By layer name, a key that layers of about the same harm share.
    """
    if len(ranking) <= limit:
        return measured(ranking, measure, limit)
    cost_shares = _shares(costs)
    estimates = _shares({layer.name: layer.error for layer in ranking})
    stakes = {name: (cost_shares[name] + estimates[name]) / 2 for name in estimates}

    def stake_of(group: Group) -> float:
        return sum(stakes[name] for name in group)

    def middle(group: Group) -> int:
        """The place at which a group's two parts have the most equal stakes."""
        sums = list(itertools.accumulate(stakes[name] for name in group))
        return min(range(1, len(group)), key=lambda place: abs(2 * sums[place - 1] - sums[-1]))

    # Half of the measurements go to groups with about equal stakes, which takes no measuring.
    groups = {_by_kind([name for name in kinds if name in stakes], kinds): 0.0}
    first_groups = limit // 2
    _split(groups, lambda _: 0.0, first_groups - 1, stake_of, middle)
    errors = {group: measure(group) for group in track(list(groups), "Ranking layers")}
    total = sum(errors.values()) or 1

    def at_stake(group: Group) -> float:
        return min(errors[group] / total, sum(cost_shares[name] for name in group))

    _split(errors, measure, (limit - first_groups) // 2, at_stake, middle)
    return _shared_out(ranking, errors)


def _shares(amounts: Mapping[str, float]) -> dict[str, float]:
    total = sum(amounts.values()) or 1
    return {name: amount / total for name, amount in amounts.items()}


def _by_kind(names: Sequence[str], kinds: Mapping[str, Hashable] | None) -> Group:
    """The names, with those of one kind side by side."""
    places = {kind: place for place, kind in enumerate((kinds or {}).values())}
    return tuple(sorted(names, key=lambda name: places[kinds[name]] if kinds else 0))


def _split(
    errors: dict[Group, float],
    measure: Measure,
    times: int,
    urgency: Callable[[Group], float],
    middle: Callable[[Group], int],
) -> None:
    """Replace the most urgent group of `errors` by its two measured parts, so many `times`."""
    for _ in range(times):
        group = max((each for each in errors if len(each) > 1), key=urgency, default=None)
        if group is None:
            return
        del errors[group]
        place = middle(group)
        errors.update({part: measure(part) for part in (group[:place], group[place:])})


def _shared_out(
    ranking: Sequence[LayerSensitivity], errors: Mapping[Group, float]
) -> list[LayerSensitivity]:
    """The layers, the most harmful first. A group's members share its error by their estimates."""
    prior = {layer.name: layer.error + 1e-12 for layer in ranking}
    own = {}
    for group, error in errors.items():
        total = sum(prior[name] for name in group)
        own.update({name: error * (prior[name] / total) for name in group})
    return sorted((replace(x, error=own[x.name]) for x in ranking), key=lambda x: -x.error)
