"""Read any tensor of a running model, even one inside the body of an If, Loop or Scan."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.pieces import extract
from nc_onnx.graph.traversal import all_nodes
from nc_onnx.graph.values import array_of, is_op, is_random, name_of, reads, subgraphs_of
from nc_onnx.runtime.session import RuntimeOptions, Session

#: The values of each tensor in one run. A tensor inside a loop has many, and one in a branch that
#: was not taken has none.
Readings = dict[str, list[Any]]
Transform = Callable[[ir.Model], None]


def owners(graph: ir.Graph, values: Iterable[ir.Value]) -> dict[ir.Node, list[ir.Value]]:
    """Group those of `values` that lie in subgraphs by the node of `graph` that contains them."""
    nested = [value for value in values if value.graph is not graph and not value.is_initializer()]
    held = {}
    for node in graph if nested else ():
        bodies = {g for body in subgraphs_of(node) for g in (body, *body.subgraphs())}
        if bodies and (inside := [value for value in nested if value.graph in bodies]):
            held[node] = inside
    return held


class Probe:
    """Computes chosen tensors of a model, and runs only the nodes that they depend on.

    The feed may give inner tensors as well as inputs. onnxruntime cannot expose a tensor inside a
    subgraph, so a subgraph with a chosen tensor runs as a model of its own, and this class does the
    work of its If, Loop or Scan.

    Args:
        model: The model.
        values: The tensors to read.
        options: The settings of onnxruntime's sessions.
        transform: A function that edits each extracted part of the graph before it runs.
        graph: The subgraph to run, for a nested probe. By default it is the main graph.
    """

    def __init__(
        self,
        model: ir.Model,
        values: Iterable[ir.Value],
        options: RuntimeOptions | None = None,
        transform: Transform | None = None,
        graph: ir.Graph | None = None,
    ) -> None:
        self._model = model
        self._options = options
        self._transform = transform
        self._session: Session | None = None
        self._is_random = False
        optional = (v for v in model.graph.inputs if isinstance(v.type, ir.OptionalType))
        self._omitted = dict.fromkeys(map(name_of, optional))
        values = list(dict.fromkeys(values))
        nested = owners(model.graph if graph is None else graph, values)
        inside = {value for held in nested.values() for value in held}
        self._chosen = [value for value in values if value not in inside]
        self._driven = [node for node in nested if is_op(node, "If", "Loop", "Scan")]
        results = [] if graph is None else list(graph.outputs)
        arguments = [
            value
            for node in self._driven
            for value in reads(node)
            if value in node.inputs or not _is_transposed_weight(value)
        ]
        self._fetched = list(dict.fromkeys([*self._chosen, *arguments, *results]))
        self._bodies: dict[ir.Graph, Probe] = {}
        for node in self._driven:
            for body in subgraphs_of(node):
                scopes = {body, *body.subgraphs()}
                if held := [value for value in nested[node] if value.graph in scopes]:
                    self._bodies[body] = Probe(model, held, options, transform, body)

    @property
    def is_reentrant(self) -> bool:
        """Whether two threads may run the probe at once. This is known after the first run."""
        return not self._bodies and not self._is_random

    def run(self, feed: Mapping[str, Any]) -> Readings:
        """Run one sample, and return the values of the chosen tensors."""
        readings: Readings = {}
        self._run({**self._omitted, **feed}, readings)
        return readings

    def _run(self, feed: Mapping[str, Any], readings: Readings) -> dict[str, Any]:
        tensors = dict(feed)
        computed = [v for v in self._fetched if v.name not in feed and not v.is_initializer()]
        if computed:
            if self._session is None:
                piece = extract(self._model, computed, feed)
                self._is_random = any(map(is_random, all_nodes(piece)))
                if self._transform:
                    self._transform(piece)
                self._session = Session(piece, self._options)
            tensors.update(zip(map(name_of, computed), self._session.run(feed), strict=True))
        for value in self._chosen:
            readings.setdefault(name_of(value), []).append(_read(value, tensors))
        for node in self._driven:
            drive = {"If": self._branch, "Loop": self._loop, "Scan": self._scan}[node.op_type]
            drive(node, tensors, readings)
        return tensors

    def _step(
        self, body: ir.Graph, arguments: list[Any], outer: dict[str, Any], readings: Readings
    ) -> list[Any]:
        feed = {**outer, **dict(zip(map(name_of, body.inputs), arguments, strict=True))}
        tensors = self._bodies[body]._run(feed, readings)
        return [_read(value, tensors) for value in body.outputs]

    def _branch(self, node: ir.Node, tensors: dict[str, Any], readings: Readings) -> None:
        taken = "then_branch" if _read(node.inputs[0], tensors).item() else "else_branch"
        if (body := node.attributes[taken].as_graph()) in self._bodies:
            self._step(body, [], tensors, readings)

    def _loop(self, node: ir.Node, tensors: dict[str, Any], readings: Readings) -> None:
        body = node.attributes["body"].as_graph()
        trips, condition, *state = (_read(value, tensors) for value in node.inputs)
        going = np.array(True) if condition is None else condition
        for trip in itertools.count() if trips is None else range(trips.item()):
            if not going.item():
                break
            counter = np.full((1,) * len(body.inputs[0].shape or ()), trip, np.int64)
            going, *results = self._step(body, [counter, going, *state], tensors, readings)
            state = results[: len(state)]

    def _scan(self, node: ir.Node, tensors: dict[str, Any], readings: Readings) -> None:
        body = node.attributes["body"].as_graph()
        attributes = node.attributes
        count = attributes["num_scan_inputs"].as_int()
        arguments = [_read(value, tensors) for value in node.inputs]
        axes = attributes.get_ints("scan_input_axes", [0] * count)
        backwards = attributes.get_ints("scan_input_directions", [0] * count)
        sequences = [
            np.moveaxis(array, axis, 0)[:: -1 if backward else 1]
            for array, axis, backward in zip(arguments[-count:], axes, backwards, strict=True)
        ]
        state = arguments[:-count]
        for items in zip(*sequences, strict=True):
            slices = [np.array(item, order="C") for item in items]
            state = self._step(body, [*state, *slices], tensors, readings)[: len(state)]


def _is_transposed_weight(value: ir.Value) -> bool:
    """Whether `value` is a constant's Transpose, which a body computes to keep it a weight."""
    node = value.producer()
    source = node.inputs[0] if node is not None and is_op(node, "Transpose") else None
    return source is not None and source.is_initializer() and not value.is_graph_output()


def _read(value: ir.Value | None, tensors: Mapping[str, Any]) -> Any:
    return tensors[name_of(value)] if name_of(value) in tensors else array_of(value)
