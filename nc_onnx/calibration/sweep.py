"""Run a model block by block over all samples, and keep only the tensors between blocks."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from nc_onnx.calibration.augment import ONNXRTAugment
from nc_onnx.calibration.cache import observe
from nc_onnx.calibration.calibrator import Calibrator
from nc_onnx.calibration.probe import Readings, Transform, owners
from nc_onnx.graph.model import ONNXModel
from nc_onnx.graph.pieces import constant_nodes, upstream
from nc_onnx.graph.values import name_of, reads
from nc_onnx.progress import track
from nc_onnx.runtime.session import RuntimeOptions
from nc_onnx.runtime.spool import Spool

#: A step whose nodes have more bytes of weights than this is split into several.
STEP_BYTES = 1 << 29


class Sweep:
    """One pass over a model, taken in steps. Each node runs once for each sample.

    Only one block's weights are in a session at a time, and the tensors that later blocks need wait
    in a temporary file. Memory therefore grows with neither the model nor the sample count. Plugins
    get one from `context.sweep`.

    Args:
        model: The model to run.
        samples: The feeds.
        options: The settings of onnxruntime's sessions.
        transform: A function that edits each extracted part of the graph before it runs.
        calibrator: If given, the statistics that were declared to it are collected on the way,
            which spares it a pass of its own.
    """

    def __init__(
        self,
        model: ir.Model,
        samples: Sequence[Mapping[str, Any]],
        options: RuntimeOptions,
        transform: Transform | None = None,
        calibrator: Calibrator | None = None,
    ) -> None:
        self._model = model
        self._samples = samples
        self._options = options
        self._calibrator = calibrator
        self._transform = transform
        self._augment = ONNXRTAugment(ONNXModel(model), samples, (), backend=options)
        self._constant = constant_nodes(model.graph)
        self._waiting_readers: dict[ir.Value, set[ir.Node]] = {}
        for node in model.graph:
            for value in reads(node):
                self._waiting_readers.setdefault(value, set()).add(node)
        self._kept: dict[str, ir.Value] = {}
        self._spool: Spool | None = None

    def advance(self, values: Sequence[ir.Value]) -> Iterator[Readings]:
        """Run the model as far as some tensors.

        Args:
            values: The tensors to compute.

        Yields:
            `{name: arrays}` for each sample. Exhaust the iterator before the next call.
        """
        graph = self._model.graph
        arguments = [value for node in owners(graph, values) for value in reads(node)]
        goals = [value for value in (*values, *arguments) if value.graph is graph]
        stops = list(self._stops(goals))
        for stop in track(stops, "Running blocks") if stops else ():
            for _ in self._step(stop, stop, set(goals)):
                pass
        yield from self._step(values, goals, ())

    def _pending(self, goals: Sequence[ir.Value]) -> list[ir.Node]:
        return [node for node in upstream(goals, self._kept)[0] if node not in self._constant]

    def _stops(self, goals: Sequence[ir.Value]) -> Iterator[list[ir.Value]]:
        """The tensors at which to pause on the way to `goals`, to keep within STEP_BYTES."""
        pending = set(self._pending(goals))
        size = 0
        last = None
        for node in (node for node in self._model.graph if node in pending):
            constants = [v for v in reads(node) if v.producer() in self._constant]
            tensors = (v.const_value for v in {*reads(node), *upstream(constants, ())[1]})
            own = sum(tensor.nbytes for tensor in tensors if tensor is not None)
            if last is not None and size and own and size + own > STEP_BYTES:
                yield [value for value in last.outputs if value.uses() or value in goals]
                size = 0
            size = size + own
            last = node

    def _step(
        self, values: Sequence[ir.Value], goals: Sequence[ir.Value], later: Collection[ir.Value]
    ) -> Iterator[Readings]:
        """Run as far as `goals`. The tensors in `later` are kept even if no node reads them."""
        graph = self._model.graph
        nodes = self._pending(goals)
        for node in nodes:
            for value in reads(node):
                self._waiting_readers[value].discard(node)
        available = [*self._kept.values(), *(value for node in nodes for value in node.outputs)]
        kept = {
            name_of(value): value
            for value in available
            if self._waiting_readers.get(value) or value in later
        }

        passing = {name_of(value): value for value in (*graph.inputs, *available)}
        summaries = self._calibrator.outstanding(passing) if self._calibrator else {}
        tapped = [*values, *kept.values(), *(passing[need.tensor] for need in summaries)]
        spool = Spool(in_memory=self._options.in_memory)
        feeds = (
            {**sample, **(self._spool[index] if self._spool else {})}
            for index, sample in enumerate(self._samples)
        )
        for readings in self._augment.read_tensors(tapped, feeds, self._transform):
            spool.append({name: readings[name][0] for name in kept})
            observe(summaries, readings)
            yield readings
        if self._calibrator:
            self._calibrator.keep(summaries)
        self.close()
        self._kept = kept
        self._spool = spool

    def finish(self) -> None:
        """Run the rest of the model if the calibrator still needs it, and then close."""
        values = {name_of(value): value for node in self._model.graph for value in node.outputs}
        if self._calibrator and (needs := self._calibrator.outstanding(values)):
            for _ in self.advance([values[need.tensor] for need in needs]):
                pass
        self.close()

    def close(self) -> None:
        """Free the temporary file."""
        if self._spool is not None:
            self._spool.close()
