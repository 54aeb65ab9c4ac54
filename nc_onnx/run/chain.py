"""Judge models as their application runs them, each fed the outputs of the calls before it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.data import Samples, evenly
from nc_onnx.fitting.settings import Settings
from nc_onnx.graph.loading import copy_model
from nc_onnx.graph.values import name_of
from nc_onnx.interface.signature import Signature
from nc_onnx.interface.state import is_cache, state_inputs
from nc_onnx.measure.judge import Judge
from nc_onnx.measure.verdict import FEWEST_SAMPLES, Verdict
from nc_onnx.progress import track
from nc_onnx.recording.calls import Call, Step, replay
from nc_onnx.run.feeding import Feeding
from nc_onnx.run.run import Run
from nc_onnx.run.sampling import affordable_batches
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
    """Runs the float models on an application's calls, and compares quantized ones with them.

    Tokens and other decisions stay those of the float run, so that both take the same steps.

    Args:
        feeding: It has the calls and the float models.
        settings: Each model's, by the name of its file.
        rooms: How many of a model's calls verification can afford, by the name of its file.
    """

    def __init__(
        self, feeding: Feeding, settings: Mapping[str, Settings], rooms: Mapping[str, int]
    ) -> None:
        self._files = feeding.files
        self._models = {name: feeding.models[key] for key, name in feeding.files.items()}
        self._settings = settings
        self.runtime = next(iter(settings.values())).runtime
        self._runs = _chosen_runs(feeding, rooms)
        self.calls = sorted((c for run in self._runs for c in run), key=lambda call: call.number)
        self._ends = _ends(self.calls, feeding.models)
        for key, name in self._files.items():
            if settings[name].criteria.function is not None:  # It is promised all of the outputs.
                self._ends[key] = list(map(name_of, self._models[name].graph.outputs))
        played, feeds = self._play(self._models, plain=True)
        self._judges = {
            end: self._judge(end, Samples(feeds[end]), session) for end, session in played.items()
        }

    @property
    def runs(self) -> int:
        """How many runs of the application, such as clips, the calls belong to."""
        return len(self._runs)

    def _judge(self, end: _End, samples: Samples, session: Session) -> Judge:
        name, outputs = end
        model = copy_model(self._models[name])
        model.graph.outputs[:] = [v for v in model.graph.outputs if name_of(v) in outputs]
        settings = self._settings[name]
        criteria = settings.criteria.of(model)
        states = self._states(name)
        return Judge(model, samples, settings.runtime, criteria, session=session, states=states)

    def _states(self, name: str) -> set[str]:
        """The outputs that a file's later calls read, provided that it has another."""
        calls = (call for call in self.calls if self._files[call.model] == name)
        fed_back = {link.output for c in calls for link in c.links if link.model == c.model}
        results = (v for v in self._models[name].graph.outputs if not is_cache(v))
        return set() if fed_back.issuperset(map(name_of, results)) else fed_back

    def _sessions(self, models: Mapping[str, ir.Model], plain: bool) -> dict[str, Session]:
        """A session for each identity, opened as users do if `plain`, or else as the target."""
        sessions = {}
        for key, name in self._files.items():
            runtime = self._settings[name].runtime
            sessions[key] = (runtime.open_plain if plain else runtime.open)(models[name])
        return sessions

    def _play(
        self, models: Mapping[str, ir.Model], plain: bool
    ) -> tuple[dict[_End, _Played], dict[_End, list[dict[str, Any]]]]:
        """Run the calls. Returns the outputs that leave the application, and their feeds."""
        sessions = self._sessions(models, plain)
        in_memory = self.runtime.plain.in_memory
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
        """The verdicts on the outputs that leave the application, each with its file's name."""
        played = self._play(quantized, plain=False)[0]
        return [
            (end[0], judge.verdict(played[end], steps=0)) for end, judge in self._judges.items()
        ]

    def loss(self, quantized: Mapping[str, ir.Model]) -> float:
        """The judge's loss at the worst of those outputs."""
        return max(verdict.loss for _, verdict in self.verdicts(quantized))

    def latencies(self, quantized: Mapping[str, ir.Model]) -> list[float]:
        """The mean milliseconds that one run spends in the float models, and in the quantized."""
        lanes = [self._sessions(models, plain=True) for models in (self._models, quantized)]

        def seconds(calls: Iterable[Call], sessions: Mapping[str, Session]) -> float:
            return sum(step.seconds for step in replay([*calls], lambda c: sessions[c.model]))

        runs = [self._runs[index] for index in evenly(range(self.runs), _TIMED_RUNS)]
        for sessions in lanes:  # A session's first calls allocate its memory.
            seconds(runs[0][:3], sessions)
        rounds: list[list[list[float]]] = []
        while len(rounds) < _MOST_ROUNDS and np.sum(rounds) < _TIMING_SECONDS:
            rounds.append([[seconds(run, sessions) for sessions in lanes] for run in runs])
        return [1000 * float(mean) for mean in np.median(rounds, 0).mean(0)]

    def unfollowed_state(self) -> dict[str, str]:
        """By file, an input that looks like state and that no call took from an earlier one."""
        linked = {(c.model, n) for c in self.calls for n, given in c.inputs.items() if given.link}
        found: dict[str, str] = {}
        for key, file in self._files.items():
            model = self._models[file]
            for name in state_inputs(model, Signature(model)):
                if (key, name) not in linked:
                    found.setdefault(file, name)
        return found


def chain_of(feeding: Feeding, runs: Mapping[str, Run]) -> Chain:
    """A chain for a search to score many sets of models with, under the runs' own settings."""
    settings = {name: runs[name].settings() for name in feeding.files.values()}
    rooms = {}
    for name in settings:
        run = runs[name]
        rooms[name] = affordable_batches(
            run.normalized, feeding.samples[name], Signature(run.model)
        )
    return Chain(feeding, settings, rooms)


def _light_feed(step: Step) -> dict[str, Any]:
    """A call's feed without the values of caches and encodings, which would fill the memory."""
    return {
        name: np.broadcast_to(np.zeros((), value.dtype), value.shape) if given.link else value
        for (name, value), given in zip(step.feed.items(), step.call.inputs.values(), strict=True)
    }


def _chosen_runs(feeding: Feeding, rooms: Mapping[str, int]) -> list[list[Call]]:
    """As many of the application's runs as verification can afford, with every model in some."""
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
    shares = (rooms[name] / counts[key] for key, name in feeding.files.items() if name in rooms)
    share = min(shares, default=1.0)
    chosen: set[int] = set()
    for key in feeding.files:
        using = [run for run in runs if any(call.model == key for call in runs[run])]
        using = sorted(set(using).intersection(whole)) or using
        chosen.update(evenly(using, max(FEWEST_SAMPLES, math.ceil(share * len(using)))))
    chosen |= {source for run in chosen for source in sources(run) if source is not None}
    return [runs[run] for run in sorted(chosen)]


def _ends(calls: Sequence[Call], models: Mapping[str, ir.Model]) -> dict[str, list[str]]:
    """For each model, the outputs that the program may read, which are not just passed on."""
    links = {(link, call.model) for call in calls for link in call.links}
    made = Counter(call.model for call in calls)
    passed = Counter(link[1:] for link in {link for link, reader in links if reader != link.model})
    ends = {}
    for key, model in models.items():
        # What is seldom passed on, as through a gate, is a result in its own right.
        kept = [v for v in model.graph.outputs if 2 * passed[key, name_of(v)] <= made[key]]
        results = [v for v in kept if not is_cache(v)]
        is_passed = len(kept) < len(model.graph.outputs)
        ends[key] = list(map(name_of, results or ([] if is_passed else kept)))
    if not any(ends.values()):  # The models feed each other in a circle.
        last = calls[-1].model
        ends[last] = list(map(name_of, models[last].graph.outputs))
    return ends
