"""The searches that keep a model to its limits. All take their moves from the one ladder."""

from __future__ import annotations

import functools
import statistics
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from nc_onnx.fitting.budget import Ranking, SizeBudget
from nc_onnx.fitting.context import Context, Limits
from nc_onnx.fitting.workbench import Workbench
from nc_onnx.graph.saving import EXTERNAL_DATA_BYTES
from nc_onnx.graph.source import Source
from nc_onnx.measure.closeness import decibels
from nc_onnx.measure.judge import Judge
from nc_onnx.measure.rules.base import LOSS_PER_CHANGE
from nc_onnx.measure.rules.rare import Scores
from nc_onnx.measure.rules.sets import Items
from nc_onnx.measure.verdict import Verdict
from nc_onnx.ops.layers import Layer, LayerKind
from nc_onnx.ops.roles import before_last_layer
from nc_onnx.precision.estimate import FEW_SAMPLES, Estimate
from nc_onnx.precision.ladder import (
    Budget,
    Ladder,
    Point,
    affordable,
    choice_of,
    remedy_for,
    steps_of,
)
from nc_onnx.precision.ranking import LayerSensitivity
from nc_onnx.precision.regions import regions_that_pay
from nc_onnx.quantizer.forms import Choice, named_form, stay_float
from nc_onnx.quantizer.plan import Mode, NodePlan

Forms = list[tuple[str, NodePlan]]

# A judge gets as many batches as make this many multiply-adds, within these counts.
_JUDGED_WORK = 1e11
_JUDGED_BATCHES = (FEW_SAMPLES, 128)
# A ranking runs on this many batches, as often as makes this many multiply-adds.
_RANKED_BATCHES = 8
_RANKING_WORK = 4e12
_MEASUREMENTS = (16, 96)
# Building and loading a model takes about a millisecond for each node.
_WORK_PER_NODE = 3e7
# What one move that needs no measuring may add to the time and the bytes, and what all may.
_NEGLIGIBLE = 0.003
_ALL_NEGLIGIBLE = 0.01
# Whole ranges are taken where they leave this share of the loss. Less would be chance.
_CLEARLY_BETTER = 0.85
_RANGE_GROUPS = 4
# At most this share of the weights returns to float32, which keeps the file half the size.
_FLOAT_WEIGHT_SHARE = 0.3
# Where a limit is out of reach, the search settles for this much over the least loss: 1 dB.
_NEARLY = 1.26
# Once layers are being raised, 1% of the answers is worth 15% more time.
_TIME_PER_CHANGE = 15.0


def _within(count: float, bounds: tuple[int, int]) -> int:
    return int(min(max(count, bounds[0]), bounds[1]))


def _per_batch(context: Context, estimates: dict[Layer, Estimate]) -> float:
    count = min(FEW_SAMPLES, len(context.samples or [None]))
    return sum(each.multiply_adds for each in estimates.values()) / count


class Search:
    """One fit's searches: by estimates and sizes `before_rounding`, and by the judge `after`."""

    def __init__(self, context: Context, source: Source) -> None:
        self._context = context
        asked = context._settings.external_data
        self._is_external = source.size > EXTERNAL_DATA_BYTES if asked is None else asked
        self._per_batch = 0.0

    @property
    def _limits(self) -> Limits:
        return self._context._limits

    def before_rounding(self) -> None:
        limits = self._limits
        bench = Workbench(self._context, [])
        if limits.max_input_noise is not None or limits.max_loss is not None or limits.weigh:
            estimates = bench.estimates(self._context, limits.scope)
            ranking = {x.name: x for x in bench.priced(self._context, estimates)}
            self._per_batch = _per_batch(self._context, estimates)
            free = self._negligible(bench, estimates, ranking) if limits.weigh else {}
            self._context.choose({**free, **self._noisy(estimates, ranking)})
        if limits.max_bytes is not None:
            budget = SizeBudget(limits.max_bytes, self._is_external)
            refine = functools.partial(self._refined, bench)
            self._context.choose(budget.choose(bench, limits.scope, refine))

    def _noisy(
        self, estimates: dict[Layer, Estimate], ranking: dict[str, LayerSensitivity]
    ) -> dict[str, str]:
        """The layers whose input's rounding is over the limit, the worst first."""
        limit = self._limits.max_input_noise
        choice = {}
        room = self._limits.max_share * sum(each.multiply_adds for each in estimates.values())
        for layer, found in sorted(estimates.items(), key=lambda item: -item[1].from_input):
            if limit is not None and found.from_input > limit and found.multiply_adds <= room:
                room -= found.multiply_adds
                choice[layer.name] = remedy_for(ranking[layer.name], stored=True)
        return choice

    def _negligible(
        self,
        bench: Workbench,
        estimates: dict[Layer, Estimate],
        ranking: dict[str, LayerSensitivity],
    ) -> dict[str, NodePlan]:
        """Moves that cost next to nothing, for tables, last layers and the noisier of the rest."""
        inner = before_last_layer(self._context.model)
        usual = statistics.median([each.noise for each in estimates.values()] or [0])
        # A tiny model's region of integers was not chosen by its time, so no price divides it.
        is_tiny = bench.work.is_tiny
        moves = [
            move
            for layer, found in estimates.items()
            if not (is_tiny and layer.kind is LayerKind.CONV)
            if layer.kind is LayerKind.TABLE
            or found.noise >= usual
            or inner.isdisjoint(layer.output.consumers())
            for move in steps_of(ranking[layer.name])
            if ranking[layer.name].safer[move.form][1] <= _NEGLIGIBLE
        ]
        moves.sort(key=lambda move: -move.gain / move.cost)
        choice = choice_of(affordable(moves, _ALL_NEGLIGIBLE, lambda move: move.cost))
        # No limit called for these, so they are first forms, and not reported as raised.
        return {
            layer.name: replace(
                named_form(layer, choice[layer.name], self._context.target),
                raised=False,
                reason="more precise at next to no cost",
            )
            for layer in estimates
            if layer.name in choice
        }

    def _refined(
        self, bench: Workbench, settled: Context, estimates: dict[Layer, Estimate], ranking: Ranking
    ) -> Ranking:
        if self._context.samples is None:
            return ranking
        self._per_batch = _per_batch(self._context, estimates)
        return self._measured(bench, settled, ranking, self._judge_on((2, _RANKED_BATCHES)))

    def check_size(self, model: ir.Model) -> None:
        """A config still has its budget where there was no layer to search."""
        budgets = [getattr(x, "max_bytes", None) for x in (self._limits, *self._context.configs)]
        if budget := min(filter(None, budgets), default=None):
            SizeBudget(budget, self._is_external).check(model)

    @functools.cached_property
    def _judge(self) -> Judge:
        return self._judge_on(_JUDGED_BATCHES)

    def _judge_on(self, bounds: tuple[int, int]) -> Judge:
        """On samples that were fitted to, so unseen ones come out a little worse."""
        context = self._context
        count = _within(_JUDGED_WORK / (self._per_batch + 1), bounds)
        samples = context.few_samples("mixed_precision", count)
        return Judge(context.model, samples, context._settings.runtime, context._settings.criteria)

    def _on_worst_batches(self, verdict: Verdict) -> Judge:
        """Those without which the loss would be least, such as the pictures that show an object."""
        judge = self._judge
        numbers = range(len(self._judge.samples))
        if len(numbers) <= _RANKED_BATCHES:
            return judge
        without = [verdict.only([n for n in numbers if n != out]).loss for out in numbers]
        worst = sorted(np.argsort(without, kind="stable")[:_RANKED_BATCHES].tolist())
        return Judge(
            self._context.model, judge.samples.subset(worst), judge.runtime, judge.criteria
        )

    def _measured(
        self, bench: Workbench, settled: Context, ranking: list[LayerSensitivity], judge: Judge
    ) -> list[LayerSensitivity]:
        building = _WORK_PER_NODE * len(settled.model.graph)
        each = building + self._per_batch * len(judge.samples)
        count = _within(_RANKING_WORK / each, _MEASUREMENTS)
        return bench.measured(settled, ranking, lambda model: judge.verdict(model).loss, count)

    def after(self, bench: Workbench, choice: Choice, model: ir.Model) -> tuple[Choice, list[str]]:
        """What to change of `choice`, which gave `model`, and what to tell the user of it."""
        limits = self._limits
        notes = []
        ranges = self._clipped(bench, choice) if limits.weigh else []
        if limits.max_loss is None and not ranges:
            return {}, []
        more, verdict = self._whole_ranges(bench, choice, ranges, model)
        if more:
            notes.append("Some ranges are kept whole, since their rare values decide the result.")
        if limits.max_loss is None or Budget(limits.max_loss).is_met(verdict.loss, 0):
            return more, notes

        start = {**more, **choice}
        judge = self._on_worst_batches(verdict)
        settled = bench.settled(start)
        planned = bench.planned(start)
        ranking = bench.priced(planned, bench.estimates(settled, limits.scope))
        ranking = self._measured(bench, settled, ranking, judge)
        sizes = {layer.name: layer.weights for layer in ranking}
        room = _FLOAT_WEIGHT_SHARE * sum(sizes.values())
        moves = affordable(
            bench.moves(planned, ranking), room, lambda m: sizes[m.layer] * (m.form == "fp32")
        )

        def score(raised: dict[str, str]) -> Point:
            built = bench.model({**start, **raised})
            return Point(raised, self._judge.verdict(built).loss)

        ladder = Ladder(moves, score, Point({}, verdict.loss))
        point = ladder.climb(Budget(limits.max_loss))
        if (least := point.loss or 0.0) > limits.max_loss:
            point = ladder.climb(Budget(least * _NEARLY))
            notes.append(
                f"Raising layers brought the worst output to {decibels(1, point.loss or 0):.1f} "
                f"dB, short of {decibels(1, limits.max_loss):.3g} dB."
            )
        elif limits.weigh:
            point = ladder.best_value(
                point, lambda loss: _TIME_PER_CHANGE * (loss / LOSS_PER_CHANGE) ** 0.5
            )
        return {**more, **point.choice}, notes

    def _whole_ranges(
        self, bench: Workbench, choice: Choice, ranges: Forms, model: ir.Model
    ) -> tuple[dict[str, str | NodePlan], Verdict]:
        """The nodes that are better off without clipping, and the verdict with those so changed."""
        judge = self._judge
        more = dict[str, str | NodePlan]()
        # What makes a detection is too rare for any samples to show that clipping spares it.
        if ranges and any(isinstance(part.rule, Scores | Items) for part in judge.parts):
            more.update(ranges)
            return more, judge.verdict(bench.model({**more, **choice}))
        verdict = judge.verdict(model)
        for group in _groups(ranges):
            tried = {**more, **dict(group)}
            other = judge.verdict(bench.model({**tried, **choice}))
            is_better = other.loss < verdict.loss * _CLEARLY_BETTER
            is_clear = is_better or verdict.loss < other.loss * _CLEARLY_BETTER
            if is_better:
                verdict = other
                more = tried
            if len(group) == len(ranges) and is_clear:
                break
        return more, verdict

    def _clipped(self, bench: Workbench, choice: Choice) -> Forms:
        """The static nodes whose observer may clip, each with a form that keeps its whole range."""
        return [
            (
                name,
                replace(
                    form, activation=replace(form.activation, method="minmax", percentile=None)
                ),
            )
            for name, form in bench.planned(choice).plan.nodes.items()
            if form.mode is Mode.STATIC and form.activation.method == "mse"
        ]


def _groups(nodes: Forms) -> list[Forms]:
    """All the nodes, and then each of a few runs of them, the last first."""
    step = -(-len(nodes) // _RANGE_GROUPS) or 1
    runs = [nodes[start : start + step] for start in range(0, len(nodes), step)]
    return [nodes, *runs[::-1]] if len(runs) > 1 else runs


def faster_on_integers(context: Context, layers: list[Layer], least_gain: float) -> list[Layer]:
    """Those of the static `layers` whose regions are predicted to beat float, on the target.

    Except in a tiny model, they must together save the share `least_gain` of the model's time.
    """
    work = context._work()
    plan = context.plan
    names = regions_that_pay(work, plan)
    paying = [layer for layer in layers if layer.name in names]
    if work.is_tiny:
        return paying

    def time_without(floats: list[Layer]) -> float:
        forms = dict.fromkeys((layer.name for layer in floats), stay_float(""))
        return work.total(replace(plan, nodes=plan.nodes | forms))

    best = time_without([layer for layer in layers if layer.name not in names])
    return paying if best < (1 - least_gain) * time_without(layers) else []
