"""Run a float model with a few nodes quantized, without building or loading the whole of it again.

The model is cut into consecutive pieces, each with a session of its own. One float run records the
tensors between them. To measure some quantized nodes, only the pieces that hold them are built
anew, and only those pieces run whose inputs have changed.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from nc_onnx.graph.loading import copy_model
from nc_onnx.graph.pieces import constant_nodes, extract, upstream
from nc_onnx.graph.traversal import all_nodes
from nc_onnx.graph.values import name_of, reads
from nc_onnx.ops.layers import layers_of
from nc_onnx.quantizer.plan import Plan
from nc_onnx.quantizer.quantizer import apply_plan
from nc_onnx.runtime.emulation import Runtime, draws_numbers
from nc_onnx.runtime.session import Session
from nc_onnx.runtime.spool import Spool

Tensors = Mapping[str, Any]

# More pieces make each measurement cheaper, but every session has its own threads and memory.
_MOST_PIECES = 24


class _Piece:
    """Consecutive nodes of the float model, with what they were given for each sample."""

    def __init__(self, inputs: list[str], outputs: list[ir.Value], runtime: Runtime) -> None:
        #: The tensors that it takes from earlier pieces, and those that it hands on.
        self.inputs = inputs
        self.outputs = outputs
        self.recorded = Spool(in_memory=runtime.plain.in_memory)
        self._runtime = runtime

    def open(self, model: ir.Model, feed: Tensors) -> None:
        """Cut the piece out of `model`. The types of its inputs are those of `feed`."""
        self._model = extract(model, self.outputs, feed)
        self._names = set(map(name_of, all_nodes(self._model)))
        self._is_random = draws_numbers(self._model)
        self.session = self._runtime.open(self._model)

    def is_changed_by(self, plan: Plan) -> bool:
        return not self._names.isdisjoint(plan.nodes)

    def session_under(self, plan: Plan) -> Session:
        """A session of the piece, in which the nodes that `plan` lists are quantized."""
        if not self.is_changed_by(plan):
            # Only a new session draws the float run's random numbers again.
            return self._runtime.open(self._model) if self._is_random else self.session
        model = copy_model(self._model)
        forms = {name: form for name, form in plan.nodes.items() if name in self._names}
        # The tensors between pieces are float32, even where the whole result will be float16.
        apply_plan(model, replace(plan, nodes=forms, float32_nodes=None))
        return self._runtime.open(model)


class SplitModel(Session):
    """A session of a float model that runs in pieces, and records the tensors between them.

    Args:
        model: The normalised float model.
        runtime: What runs the pieces.
    """

    def __init__(self, model: ir.Model, runtime: Runtime) -> None:
        self.output_names = [name_of(value) for value in model.graph.outputs]
        self._model = model
        self._pieces = _pieces_of(model, runtime)
        self._results = Spool(in_memory=runtime.plain.in_memory)

    def run(self, feed: Tensors, outputs: Sequence[str] | None = None) -> list[Any]:
        """Run the next sample in float. The arguments are those of `Session.run`."""
        tensors = dict(feed)
        for piece in self._pieces:
            given = {name: tensors[name] for name in piece.inputs}
            if not self._results:
                piece.open(self._model, {**feed, **given})
            piece.recorded.append(given)
            tensors.update(_named_run(piece.session, {**feed, **given}))
        names = self.output_names if outputs is None else outputs
        self._results.append({name: tensors[name] for name in names})
        return [tensors[name] for name in names]

    def spliced(self, plan: Plan, *, has_same_feeds: bool) -> Session:
        """A session with some nodes quantized. It must run the recorded samples once, in order.

        Args:
            plan: A settled plan that lists only those nodes.
            has_same_feeds: False if a feed may hold the session's own outputs, as in a stream.
                Then nothing that was recorded applies, and every piece runs.
        """
        steps = []
        changed = set[str]()
        for piece in self._pieces:
            is_reached = not has_same_feeds or not changed.isdisjoint(piece.inputs)
            if is_reached or piece.is_changed_by(plan):
                steps.append((piece, piece.session_under(plan)))
                changed.update(map(name_of, piece.outputs))
        return _Spliced(self.output_names, steps, self._results)


class _Spliced(Session):
    """Runs some of a model's pieces, and takes all else from the float run of the same sample."""

    def __init__(
        self, output_names: list[str], steps: list[tuple[_Piece, Session]], results: Spool
    ) -> None:
        self.output_names = output_names
        self._steps = steps
        self._results = results
        self._numbers = itertools.count()

    def run(self, feed: Tensors, outputs: Sequence[str] | None = None) -> list[Any]:
        number = next(self._numbers)
        changed: dict[str, Any] = {}
        for piece, session in self._steps:
            changed.update(_named_run(session, {**feed, **piece.recorded[number], **changed}))
        tensors = {**self._results[number], **feed, **changed}
        return [tensors[name] for name in (self.output_names if outputs is None else outputs)]


def _named_run(session: Session, feed: Tensors) -> dict[str, Any]:
    return dict(zip(session.output_names, session.run(feed), strict=True))


def _pieces_of(model: ir.Model, runtime: Runtime) -> list[_Piece]:
    """Cut a model into pieces with about equally many layers. Each computes its own constants."""
    graph = model.graph
    needed = set(upstream(graph.outputs, ())[0]) - constant_nodes(graph)
    nodes = [node for node in graph if node in needed]
    bounds = [0, *_cuts(nodes), len(nodes)]
    runs = [nodes[start:end] for start, end in itertools.pairwise(bounds)]
    run_of: dict[ir.Node | None, int] = {node: n for n, run in enumerate(runs) for node in run}
    inputs = [
        dict.fromkeys(v for node in run for v in reads(node) if run_of.get(v.producer(), n) < n)
        for n, run in enumerate(runs)
    ]
    outputs: list[list[ir.Value]] = [[] for _ in runs]
    for value in dict.fromkeys(itertools.chain(*inputs, graph.outputs)):
        # An output that is a constant, or one of the model's inputs, goes with the last piece.
        outputs[run_of.get(value.producer(), -1)].append(value)
    return [
        _Piece(list(map(name_of, taken)), given, runtime)
        for taken, given in zip(inputs, outputs, strict=True)
    ]


def _cuts(nodes: list[ir.Node]) -> list[int]:
    """The places in `nodes` at which a new piece begins. Each is that of a layer."""
    # No cut parts a product from its bias, and only plain tensors pass from piece to piece.
    biased = {
        node.outputs[0]
        for node in nodes
        if any(layer.output is not node.outputs[0] for layer in layers_of(node))
    }
    last_readers = {
        value: place
        for place, node in enumerate(nodes)
        for value in reads(node)
        if value in biased or not isinstance(value.type, ir.TensorType | None)
    }
    spacing = sum(bool(layers_of(node)) for node in nodes) / _MOST_PIECES
    cuts = []
    layers = 0
    joined_until = 0
    for place, node in enumerate(nodes):
        is_layer = bool(layers_of(node))
        if is_layer and layers >= spacing and place > joined_until:
            cuts.append(place)
            layers = 0
        layers += is_layer
        joined_until = max([joined_until, *(last_readers.get(v, 0) for v in node.outputs)])
    return cuts
