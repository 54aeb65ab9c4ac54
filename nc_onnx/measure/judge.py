"""The judge, which measures how close a model is to its float original."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.calibration.sweep import Sweep
from nc_onnx.data import Samples
from nc_onnx.errors import ModelError
from nc_onnx.graph.loading import copy_model
from nc_onnx.graph.normalize import name_everything
from nc_onnx.graph.spill import is_huge
from nc_onnx.graph.values import name_of
from nc_onnx.interface.next_token import next_token_of
from nc_onnx.interface.padding import Padding, token_axis
from nc_onnx.interface.signature import Signature
from nc_onnx.interface.state import fed_back, is_cache
from nc_onnx.measure.criteria import Criteria, OwnRule
from nc_onnx.measure.instability import NUDGED_BATCHES, nudged
from nc_onnx.measure.last_tokens import LastTokens
from nc_onnx.measure.origins import selected_tensors
from nc_onnx.measure.outputs import pool
from nc_onnx.measure.parts import Tensors, find_parts
from nc_onnx.measure.readings import STATED, Reading, StatedKind
from nc_onnx.measure.rules.base import Measurements, OutputRule, Pair, samples_in
from nc_onnx.measure.rules.numbers import State
from nc_onnx.measure.tally import LENGTH_ERROR, Measured, without_broken
from nc_onnx.measure.timing import timed
from nc_onnx.measure.verdict import MeasuredPart, Verdict
from nc_onnx.measure.weak_outputs import Sameness, rows_with_a_result
from nc_onnx.numerics.grid import Array
from nc_onnx.progress import track
from nc_onnx.runtime.emulation import Runtime, draws_numbers, seeded, weighted_branches
from nc_onnx.runtime.session import Session
from nc_onnx.runtime.spool import KeyedSpool, Spool

#: Each batch's outputs.
Outputs = list[list[Any]]
#: The float model's outputs and the quantized one's, to a loss.
LossFunction = Callable[[Outputs, Outputs], float]

# Kinds are read from this many of the float model's values, in at most this many batches.
_EXAMPLE_VALUES = 1 << 20
_EXAMPLE_BATCHES = 256


def runs_by_block(model: ir.Model) -> bool:
    """Return whether the float model is too large to be opened whole, and need not be."""
    return is_huge(model) and not weighted_branches(model)


class Judge:
    """Runs the float model once, and compares any number of quantized ones with it.

    Where a sample holds the outputs of the one before, a quantized model is fed its own in their
    place, so that error builds up as it would in use.

    Args:
        model: The float model.
        samples: The batches to compare the models on.
        runtime: What runs the models.
        criteria: How they are judged.
        session: The float model, if it is open already. It must come from `runtime`, as must those
            that are compared with it, or random operators will differ.
        caches: Whether to compare a decoder's caches too. They are large, and never judged.
        states: The outputs that may be state, if the samples do not show that they are fed back.
        float_runs: The runs that other judges of this float model have made, which are not made
            again. This judge's are added.
    """

    def __init__(
        self,
        model: ir.Model,
        samples: Samples,
        runtime: Runtime,
        criteria: Criteria,
        *,
        session: Session | None = None,
        caches: bool = False,
        states: Collection[str] = (),
        float_runs: KeyedSpool | None = None,
    ) -> None:
        self._model = model
        self.samples = samples
        self.runtime = runtime
        self.criteria = criteria
        self.signature = Signature(model)
        self._padding = Padding(model)
        values = {name_of(value): value for value in model.graph.outputs}
        criteria.check_names(model)
        kinds = {name: StatedKind.parse(kind).kind for name, kind in criteria.kinds.items()}
        cached = {name for name, value in values.items() if name not in kinds and is_cache(value)}
        if len(cached) == len(values):  # The caches are then the result.
            cached = set()
        self._caches = cached | {name for name, kind in kinds.items() if kind == State.kind}
        is_kept = caches or criteria.function is not None
        self._values = {name: v for name, v in values.items() if is_kept or name not in cached}
        self._own = criteria.function and OwnRule(criteria.function, criteria.tolerance)
        self._perfect: list[float] = []
        next_token = next_token_of(model)
        #: For a language model, what compares it with one that scores fewer positions.
        self.last_tokens = None
        if next_token is not None and next_token.logits in self._values:
            self.last_tokens = LastTokens(model, next_token)
        #: For each batch, the number of positions that such a float model scored.
        self._lengths: list[int] = []
        #: For each batch, the inputs that were outputs of the batch before, with those outputs.
        self.links: list[dict[str, str]] = []
        #: The values that the float session's other outputs took.
        self.watched: dict[str, set[Any]] = {}
        #: The milliseconds that each batch took, in the float model and in the latest other.
        self.times: list[list[float]] = [[], []]
        self._wanted = Spool(in_memory=runtime.plain.in_memory)
        # A random operator's numbers depend on how often its session has run.
        self._float_runs = None if float_runs is None or draws_numbers(model) else float_runs
        if session is None and runs_by_block(model):
            outputs = self._by_block(model)
            extra = list[str]()
        else:
            outputs, extra = self._whole(session or runtime.open_float(model))
        examples = self._run_float(outputs, extra)

        selected = selected_tensors(model.graph)
        self._variable = {
            name
            for name, value in values.items()
            if value in selected and (value.shape is None or not value.shape.is_static())
        }
        judged = [v for name, v in values.items() if name not in self._caches and not self._own]
        carried = {name for links in self.links for name in links.values()}
        # What is fed back may be no result at all, provided that the model has another.
        if not carried.issuperset(map(name_of, judged)):
            states = carried.union(states)
        with np.errstate(all="ignore"):
            self.parts = find_parts(
                judged,
                examples,
                self.signature,
                criteria.of(model),
                selected=selected,
                states=states,
            )

    @property
    def needs_whole_ranges(self) -> bool:
        """Whether what decides the task is too rare for samples to show that clipping spares it."""
        return any(part.rule.needs_whole_ranges for part in self.parts)

    def _whole(self, session: Session) -> tuple[Iterator[list[Any]], list[str]]:
        """Return each batch's outputs, and the names of the watched ones at their end."""
        extra = [name for name in session.output_names if name.startswith(Runtime.WATCHED)]
        names = [*self._values, *extra]
        feeds = track(self.samples, "Running the float model")
        return (self._float_run(session, feed, names) for feed in feeds), extra

    def _float_run(self, session: Session, feed: Tensors, names: list[str]) -> list[Any]:
        """Return the float model's outputs for a batch, and note how long they took."""
        if self._float_runs is None:
            return timed(session, feed, self.times[0], names)
        key = self.runtime.name, *names, Samples([dict(feed)]).fingerprint()
        if key not in self._float_runs:
            times: list[float] = []
            self._float_runs[key] = {"raw": timed(session, feed, times, names), "times": times}
        run = self._float_runs[key]
        self.times[0] += run["times"]
        return list(run["raw"])

    def _by_block(self, model: ir.Model) -> Iterator[list[Any]]:
        name_everything(model := copy_model(seeded(model)))
        sweep = Sweep(model, self.samples, self.runtime.plain)
        for readings in sweep.advance([v for v in model.graph.outputs if v.name in self._values]):
            yield [readings[name][0] for name in self._values]
        sweep.close()

    def _run_float(
        self, outputs: Iterable[list[Any]], extra: list[str]
    ) -> list[tuple[Tensors, Tensors]]:
        examples: list[tuple[Tensors, Tensors]] = []
        earlier: Tensors = {}
        stride = 1
        for number, (raw, feed) in enumerate(zip(outputs, self.samples, strict=True)):
            self.links.append(fed_back(feed, earlier))
            for name, value in zip(extra, raw[len(self._values) :], strict=True):
                self.watched.setdefault(name, set()).add(value.item())
            raw = raw[: len(self._values)]
            if self._own:
                self._perfect.append(self._own.score(raw, raw))
            earlier = self._named(raw)
            if self.last_tokens:
                shape = np.shape(earlier[self.last_tokens.logits])
                self._lengths.append(shape[1] if len(shape) == 3 else 0)
            self._wanted.append({"raw": raw} if self._own else earlier)
            if not number:
                size = sum(v.size for v in earlier.values() if isinstance(v, np.ndarray))
                room = max(1, min(_EXAMPLE_BATCHES, _EXAMPLE_VALUES // max(1, size)))
                stride = -(-len(self.samples) // max(room, 4))
            if number % stride == 0:
                examples.append((feed, {name: _trimmed(v) for name, v in earlier.items()}))
        return examples

    def float_outputs(self, batch: int) -> Tensors:
        """Return the float model's outputs for a batch, by name."""
        stored: Tensors = self._wanted[batch]
        return self._named(stored["raw"]) if self._own else stored

    def outputs_for(self, session: Session, feed: Tensors) -> Tensors:
        """Return a model's outputs for any feed, in the form that `float_outputs` has."""
        return self._named(session.run(dict(feed), list(self._values)))

    def _named(self, raw: list[Any]) -> dict[str, Any]:
        return dict(zip(self._values, map(_as_arrays, raw), strict=True))

    def _session(self, model: ir.Model | Session) -> Session:
        session = model if isinstance(model, Session) else self.runtime.open(model)
        if missing := set(self._values) - set(session.output_names):
            raise ModelError(
                f"The quantized model lacks the float model's outputs {sorted(missing)}. "
                "Check that the two belong together."
            )
        return session

    def _runs(
        self, model: ir.Model | Session, steps: int | None, times: list[float]
    ) -> Iterator[list[Any]]:
        """Yield a model's outputs for each batch, and add the batch's milliseconds to `times`."""
        session = self._session(model)
        earlier: Tensors = {}
        for number, feed in enumerate(track(self.samples, "Judging")):
            own = {name: earlier[output] for name, output in self.links[number].items()}
            fitting = {n: v for n, v in own.items() if np.shape(v) == np.shape(feed[n])}
            raw = timed(session, {**feed, **fitting}, times, list(self._values))
            earlier = dict(zip(self._values, raw, strict=True))
            if last := self.last_tokens:
                logits = earlier[last.logits]
                earlier[last.logits] = last.decoded(
                    session, feed, logits, self._lengths[number], steps
                )
            yield list(earlier.values())

    def verdict(self, model: ir.Model | Session, *, steps: int | None = None) -> Verdict:
        """Run a model on all the samples, and return how close it is to the float one.

        Args:
            model: The quantized model.
            steps: A language model is judged on this many last tokens of each sample, which it
                reads one by one. 0 runs each batch just once. So does None, unless the model
                scores fewer positions than the float one.
        """
        self.times[1] = []
        return self._verdict(range(len(self.samples)), self._runs(model, steps, self.times[1]))

    @cached_property
    def on_itself(self) -> Verdict | None:
        """The verdict on the float model with its last bits changed.

        It is None if the model is too large, or if the user's own function judges. That function
        says what the task needs, so nothing excuses a model that fails it.
        """
        if self._own or is_huge(self._model):
            return None
        batches = range(min(NUDGED_BATCHES, len(self.samples)))
        runs = self._runs(self.runtime.open_float(nudged(self._model)), None, [])
        return self._verdict(batches, itertools.islice(runs, len(batches)))

    def verdict_in_one_batch(self, session: Session, batches: Sequence[int]) -> Verdict | None:
        """Return the verdict with the `batches` run as one, or None if they cannot be joined."""
        feeds = [self.samples[number] for number in batches]
        sizes = [samples_in(feed, self.signature) for feed in feeds]
        joined = dict(feeds[0])
        for name, first in feeds[0].items():
            if self.signature.has_rows(self.signature.inputs[name]) and len(first) == sizes[0]:
                joined[name] = np.concatenate([feed[name] for feed in feeds])
            elif not all(np.array_equal(first, feed[name]) for feed in feeds):
                return None
        raw = self._session(session).run(joined, list(self._values))
        if any(
            not isinstance(v, np.ndarray | list) or np.shape(v)[:1] != (sum(sizes),) for v in raw
        ):
            return None
        ends = np.cumsum(sizes)
        runs = ([v[end - size : end] for v in raw] for end, size in zip(ends, sizes, strict=True))
        return self._verdict(batches, runs)

    def _verdict(self, batches: Iterable[int], runs: Iterable[list[Any]]) -> Verdict:
        # For each part and each of its readings, the measurements by batch.
        found: list[list[dict[int, Measurements]]] = [[{} for _ in p.readings] for p in self.parts]
        own: dict[int, Measurements] = {}
        sizes = {}
        sameness = Sameness()
        is_listed = any(part.rule.aligns for part in self.parts)
        pooled = {}
        for number, raw in zip(batches, runs, strict=True):
            feed: Tensors = self.samples[number]
            stored = self._wanted[number]
            want = self._named(stored["raw"]) if self._own else stored
            got = self._named(raw)
            count = samples_in(feed, self.signature)
            if last := self.last_tokens:
                feed, want = last.aligned(feed, want, got)
            if self._own:
                float_raw = dict(zip(self._values, stored["raw"], strict=True))
                if last:
                    float_raw[last.logits] = want[last.logits]
                score = self._own.score(list(float_raw.values()), raw)
                own[number] = without_broken(self._own.tallies(score, self._perfect[number], count))
            wanted = [part.take(want) for part in self.parts]
            sizes[number] = count if is_listed else rows_with_a_result(wanted, count)
            sameness.add(wanted, count)
            with np.errstate(all="ignore"):
                for part, tensor, by_reading in zip(self.parts, wanted, found, strict=True):
                    tensors = tensor, part.take(got)
                    for reading, by_batch in zip(part.readings, by_reading, strict=True):
                        if measured := self._measure(reading.rule, feed, *tensors):
                            by_batch[number] = without_broken(measured)
                pooled[number] = {
                    name: pool(value, want[name], got[name], feed, self._padding)
                    for name, value in self._values.items()
                }
        parts = [
            MeasuredPart(part.label, list(map(Measured, part.readings, by_reading)))
            for part, by_reading in zip(self.parts, found, strict=True)
        ]
        if self._own:
            by_function = Measured(Reading(self._own, STATED), own)
            parts.append(MeasuredPart(", ".join(self._values), [by_function]))
        tolerance = self.criteria.tolerance
        is_constant = sameness.is_constant
        return Verdict(parts, sizes, pooled, self._caches, self._variable, tolerance, is_constant)

    def _measure(
        self, rule: OutputRule, feed: Tensors, want: Array | None, got: Array | None
    ) -> Measurements:
        """Return what a rule finds in one batch, or nothing if the batch holds no result."""
        samples = samples_in(feed, self.signature)
        if want is None or (not want.size and not rule.aligns and (got is None or not got.size)):
            return {}
        if got is None or (want.shape != got.shape and not rule.aligns):
            change = 1 if got is None else abs(got.size - want.size) / max(1, want.size) or 1
            return {LENGTH_ERROR: (np.full(samples, min(change, 1) ** 2), np.ones(samples))}
        if not len(want):
            return {}
        if len(want) % samples:  # Axis 0 is not the batch.
            samples = 1
        owners = np.arange(len(want)) * samples // len(want)
        declared = rule.output.value.shape
        real = None if rule.keeps_padding else self._padding.real(want, feed, declared)
        if real is not None:
            axis = token_axis(want)
            owners = owners[np.nonzero(real)[0]]
            want, got = (np.expand_dims(np.moveaxis(t, axis, 1)[real], axis) for t in (want, got))
        if want.dtype.kind == "f" and not rule.aligns and not want.max() < np.inf:
            want, got = (np.where(want < np.inf, tensor, 0) for tensor in (want, got))
        measured = rule.measure(Pair(want, got, owners, samples, feed, real))
        return {**measured, LENGTH_ERROR: (np.zeros(samples), np.ones(samples))}

    def loss_by(self, function: LossFunction, model: ir.Model) -> float:
        """Return the loss by a measure of the caller's own, which sees all batches at once."""
        wanted = [list(self.float_outputs(batch).values()) for batch in range(len(self.samples))]
        runs = self._runs(model, 0, [])
        return function(wanted, [list(map(_as_arrays, raw)) for raw in runs])


def _trimmed(output: Any) -> Any:
    """Return enough of a large output to tell its kind: all of it, or the first tokens."""
    if not isinstance(output, np.ndarray) or output.size <= _EXAMPLE_VALUES or output.ndim != 3:
        return output
    if output.shape[1] >= output.shape[2] or output.shape[2] < 1 << 14:
        return output
    return output[:1, : max(8, _EXAMPLE_VALUES // 4 // output.shape[2])].copy()


def _as_arrays(output: Any) -> Any:
    """Return maps, such as scikit-learn's classifiers give, as arrays in the order of the keys."""
    if isinstance(output, dict):
        return np.array([output[key] for key in sorted(output)])
    if isinstance(output, list) and output and isinstance(output[0], dict):
        return np.array(list(map(_as_arrays, output)))
    return output
