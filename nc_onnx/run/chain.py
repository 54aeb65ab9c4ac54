"""Judge models as the application runs them: each is fed what the others, and it, gave before."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.data import Samples, evenly
from nc_onnx.graph.loading import copy_model
from nc_onnx.graph.values import name_of
from nc_onnx.interface.signature import Signature
from nc_onnx.interface.state import is_cache
from nc_onnx.measure.criteria import Criteria
from nc_onnx.measure.judge import Judge
from nc_onnx.measure.verdict import FEWEST_SAMPLES, Verdict
from nc_onnx.progress import track
from nc_onnx.recording.calls import Call, Step, replay
from nc_onnx.run.examination import affordable_samples
from nc_onnx.run.feeding import Feeding
from nc_onnx.runtime.emulation import Runtime
from nc_onnx.runtime.session import Session
from nc_onnx.runtime.spool import Spool

_TIMED_RUNS = 3
# Quick runs are timed again, as one pause of the machine would decide their figure.
_MOST_ROUNDS = 9
_TIMING_SECONDS = 1.0
#: A file, and the outputs that are judged of some of its calls.
_End = tuple[str, tuple[str, ...]]


class _Played(Session):
    """Gives a judge, call by call, the outputs of a chain that has already run."""

    def __init__(self, names: Sequence[str], in_memory: bool) -> None:
        self.output_names = list(names)
        self.outputs = Spool(in_memory)
        self._next = 0

    def run(self, feed: Mapping[str, Any], outputs: Sequence[str] | None = None) -> list[Any]:
        given = self.outputs[self._next]
        self._next = self._next + 1
        return [given[name] for name in outputs or self.output_names]


class Chain:
    """Runs the float models once, and compares any number of quantized sets with them.

    Tokens and other decisions stay those of the float run, so that both take the same steps.
    """

    def __init__(
        self, feeding: Feeding, models: Mapping[str, ir.Model], runtime: Runtime, criteria: Criteria
    ) -> None:
        self._criteria = criteria
        self._files = feeding.files
        self._models = models
        self._runtime = runtime
        self._runs = _chosen_runs(feeding, models)
        self.calls = sorted((c for run in self._runs for c in run), key=lambda call: call.number)
        self._ends = _ends(self.calls, {key: models[name] for key, name in self._files.items()})
        if criteria.function is not None:  # it is promised all of a model's outputs
            self._ends = {
                k: [*map(name_of, models[n].graph.outputs)] for k, n in self._files.items()
            }
        played, feeds = self._play(models, plain=True)
        self._judges = {
            end: self._judge(end, Samples(feeds[end]), session) for end, session in played.items()
        }

    @property
    def runs(self) -> int:
        return len(self._runs)

    def _judge(self, end: _End, samples: Samples, session: Session) -> Judge:
        model = copy_model(self._models[end[0]])
        model.graph.outputs[:] = [v for v in model.graph.outputs if name_of(v) in end[1]]
        return Judge(model, samples, self._runtime, self._criteria.of(model), session=session)

    def _sessions(self, models: Mapping[str, ir.Model], plain: bool) -> dict[str, Session]:
        opener = self._runtime.open_plain if plain else self._runtime.open
        return {key: opener(models[name]) for key, name in self._files.items()}

    def _play(
        self, models: Mapping[str, ir.Model], plain: bool
    ) -> tuple[dict[_End, _Played], dict[_End, list[dict[str, Any]]]]:
        sessions = self._sessions(models, plain)
        in_memory = self._runtime.plain.in_memory
        played: dict[_End, _Played] = {}
        feeds: dict[_End, list[dict[str, Any]]] = {}
        steps = replay(self.calls, lambda call: sessions[call.model])
        for step in track(steps, "Running the chain", len(self.calls)):
            if names := tuple(n for n in self._ends[step.call.model] if n in step.outputs):
                end = self._files[step.call.model], names
                session = played.setdefault(end, _Played(names, in_memory))
                session.outputs.append({name: step.outputs[name] for name in names})
                feeds.setdefault(end, []).append(_light_feed(step))
        return played, feeds

    def verdicts(self, quantized: Mapping[str, ir.Model]) -> list[tuple[str, Verdict]]:
        """For the outputs that leave the application, each with the file that gives them."""
        played = self._play(quantized, plain=False)[0]
        return [(end[0], judge.verdict(played[end])) for end, judge in self._judges.items()]

    def latencies(self, quantized: Mapping[str, ir.Model]) -> list[float]:
        """Mean milliseconds in the float models and in the quantized ones, for a run."""
        lanes = [self._sessions(models, plain=True) for models in (self._models, quantized)]

        def seconds(calls: Iterable[Call], sessions: Mapping[str, Session]) -> float:
            return sum(step.seconds for step in replay([*calls], lambda c: sessions[c.model]))

        runs = [self._runs[index] for index in evenly(range(self.runs), _TIMED_RUNS)]
        for sessions in lanes:  # a session's first calls allocate its memory
            seconds(runs[0][:3], sessions)
        rounds: list[list[list[float]]] = []
        while len(rounds) < _MOST_ROUNDS and np.sum(rounds) < _TIMING_SECONDS:
            rounds.append([[seconds(run, sessions) for sessions in lanes] for run in runs])
        return [1000 * float(mean) for mean in np.median(rounds, 0).mean(0)]

    def unfollowed(self) -> dict[str, list[str]]:
        """By file, the inputs that no call took from an earlier one."""
        linked = {(c.model, n) for c in self.calls for n, given in c.inputs.items() if given.link}
        return {
            file: [n for n in Signature(self._models[file]).inputs if (key, n) not in linked]
            for key, file in self._files.items()
        }


def _light_feed(step: Step) -> dict[str, Any]:
    """A judge needs only the shapes of caches and encodings, which would fill the memory."""
    return {
        name: np.broadcast_to(np.zeros((), value.dtype), value.shape) if given.link else value
        for (name, value), given in zip(step.feed.items(), step.call.inputs.values(), strict=True)
    }


def _chosen_runs(feeding: Feeding, models: Mapping[str, ir.Model]) -> list[list[Call]]:
    """As many as a verification can afford, with every model among them."""
    runs: dict[int, list[Call]] = {}
    for call in feeding.calls:
        runs.setdefault(call.run, []).append(call)
    run_of = {call.number: call.run for call in feeding.calls}

    def sources(run: int) -> set[int | None]:
        links = ((call, link) for call in runs[run] for link in call.links)
        others = (k for c, k in links if k.model != c.model and k.model in feeding.files)
        return {run_of.get(link.call) for link in others}

    # A run that would read another model's float output says too little of the whole.
    whole = [run for run in runs if None not in sources(run)]
    counts = Counter(call.model for call in feeding.calls)
    share = min(
        affordable_samples(models[name], feeding.samples[name], Signature(models[name]))
        / counts[key]
        for key, name in feeding.files.items()
    )
    chosen: set[int] = set()
    for key in feeding.files:
        using = [run for run in runs if any(call.model == key for call in runs[run])]
        using = sorted(set(using).intersection(whole)) or using
        chosen.update(evenly(using, max(FEWEST_SAMPLES, math.ceil(share * len(using)))))
    chosen |= {source for run in chosen for source in sources(run) if source is not None}
    return [runs[run] for run in sorted(chosen)]


def _ends(calls: Sequence[Call], models: Mapping[str, ir.Model]) -> dict[str, list[str]]:
    """For each model, the outputs that are for the program and not for a later call."""
    links = {(link, call.model) for call in calls for link in call.links}
    made = Counter(call.model for call in calls)
    passed = Counter(link[1:] for link in {link for link, reader in links if reader != link.model})
    fed_back = {link[1:] for link, reader in links if reader == link.model}
    ends = {}
    for key, model in models.items():
        # What is seldom passed on, as through a gate, is a result in its own right.
        kept = [v for v in model.graph.outputs if 2 * passed[key, name_of(v)] <= made[key]]
        results = [v for v in kept if not is_cache(v) and (key, name_of(v)) not in fed_back]
        is_passed = len(kept) < len(model.graph.outputs)
        ends[key] = list(map(name_of, results or ([] if is_passed else kept)))
    if not any(ends.values()):  # models that feed each other in a circle
        last = calls[-1].model
        ends[last] = list(map(name_of, models[last].graph.outputs))
    return ends
