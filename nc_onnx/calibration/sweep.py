"""Run a model block by block over all samples, keeping only the tensors between blocks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from nc_onnx.calibration.augment import ONNXRTAugment
from nc_onnx.calibration.cache import observe
from nc_onnx.calibration.calibrator import Calibrator
from nc_onnx.calibration.probe import Readings, Transform, owners
from nc_onnx.graph.model import ONNXModel
from nc_onnx.graph.pieces import constant_nodes, upstream
from nc_onnx.graph.values import name_of, reads
from nc_onnx.runtime.session import RuntimeOptions
from nc_onnx.runtime.spool import Spool


class Sweep:
    """One pass over a model in steps. Each node runs once a sample, however many steps there are.

    Only one block's weights are in a session at a time, and the tensors that later blocks need
    wait in a temporary file, so memory follows neither the model's size nor the sample count.
    On its way it collects what was declared to `calibrator`, which spares that a pass of its own.
    """

    def __init__(
        self,
        model: ir.Model,
        samples: Sequence[Mapping[str, Any]],
        options: RuntimeOptions,
        transform: Transform | None = None,
        calibrator: Calibrator | None = None,
    ) -> None:
        self._model, self._samples = model, samples
        self._options, self._transform, self._calibrator = options, transform, calibrator
        self._augment = ONNXRTAugment(ONNXModel(model), samples, (), backend=options)
        self._constant = constant_nodes(model.graph)
        self._waiting_readers: dict[ir.Value, set[ir.Node]] = {}
        for node in model.graph:
            for value in reads(node):
                self._waiting_readers.setdefault(value, set()).add(node)
        self._kept: dict[str, ir.Value] = {}
        self._spool: Spool | None = None

    def advance(self, values: Sequence[ir.Value]) -> Iterator[Readings]:
        """Compute `values` for each sample in turn. Exhaust the iterator before the next call."""
        graph = self._model.graph
        arguments = [value for node in owners(graph, values) for value in reads(node)]
        goals = [value for value in (*values, *arguments) if value.graph is graph]
        nodes = [node for node in upstream(goals, self._kept)[0] if node not in self._constant]
        for node in nodes:
            for value in reads(node):
                self._waiting_readers[value].discard(node)
        available = [*self._kept.values(), *(value for node in nodes for value in node.outputs)]
        kept = {name_of(value): value for value in available if self._waiting_readers.get(value)}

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
        self._kept, self._spool = kept, spool

    def finish(self) -> None:
        """Run on as far as the calibrator still has needs, and free the temporary file."""
        values = {name_of(value): value for node in self._model.graph for value in node.outputs}
        if self._calibrator and (needs := self._calibrator.outstanding(values)):
            for _ in self.advance([values[need.tensor] for need in needs]):
                pass
        self.close()

    def close(self) -> None:
        if self._spool is not None:
            self._spool.close()
