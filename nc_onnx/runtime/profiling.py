"""Measure how long each type of operator takes, with onnxruntime's profiler."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import onnx_ir as ir

from nc_onnx.graph.values import subgraphs_of
from nc_onnx.runtime.session import RuntimeOptions, Session, private_folder

#: For each type of operator, the number of its nodes and their milliseconds in one run.
OperatorTimes = dict[str, tuple[int, float]]


def operator_times(
    model: ir.Model, options: RuntimeOptions, feed: Mapping[str, Any], runs: int
) -> OperatorTimes:
    """Run a model under the profiler, in a session of its own.

    Args:
        model: The model.
        options: The settings of onnxruntime's session.
        feed: The inputs of each run.
        runs: How often to run it. A first run allocates memory, and other programs may lengthen
            any run, so each node counts with its quickest.

    Returns:
        The times of the operators that are left after onnxruntime's fusions.
    """
    with private_folder() as folder:
        session = Session(model, options, profile_prefix=folder / "profile")
        for _ in range(runs):
            session.run(feed)
        try:
            events = json.loads(session.end_profiling().read_bytes())
        except ValueError:  # Older releases do not escape the quotes in a node's name.
            return {}
    # The nodes in a body have times of their own, which those of an If or Loop would repeat.
    with_bodies = {node.op_type for node in model.graph.all_nodes() if subgraphs_of(node)}
    return {name: times for name, times in _by_operator(events).items() if name not in with_bodies}


def _by_operator(events: Iterable[Mapping[str, Any]]) -> OperatorTimes:
    """Sum the profiler's events, whose durations are in microseconds."""
    by_node = defaultdict[tuple[str, str], list[int]](list)
    this_run = Counter[tuple[str, str]]()
    for event in events:
        if event["name"].endswith("_kernel_time"):
            this_run[event["args"]["op_name"], event["name"]] += event["dur"]
        elif event["name"] == "model_run":
            for node, duration in this_run.items():
                by_node[node].append(duration)
            this_run.clear()
    times: OperatorTimes = {}
    for (op_type, _), durations in by_node.items():
        nodes, milliseconds = times.get(op_type, (0, 0.0))
        times[op_type] = nodes + 1, milliseconds + min(durations) / 1000
    return times
