"""Fit the table of costs to timed kernels, or see how well the tables predict real models.

python benchmarks/costs.py fit
python benchmarks/costs.py check MODEL.onnx ...     # each with a sample in MODEL.npz
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import cost_networks
import numpy as np
import onnx
import onnx_ir as ir
from scipy.optimize import nnls

from nc_onnx.config import as_config
from nc_onnx.fitting.settings import Arguments
from nc_onnx.fitting.stages import jobs_for
from nc_onnx.ops.cost_tables import costs_of
from nc_onnx.ops.targets import get_target
from nc_onnx.precision.costs import Work
from nc_onnx.quantizer.plan import Plan
from nc_onnx.run.application import Application
from nc_onnx.runtime.session import RuntimeOptions, Session

Feed = dict[str, np.ndarray]
Amounts = dict[str, float]

_STORED = {"weight_bits": 8, "weight_group_size": -1}
PLANS: dict[str, dict[str, Any]] = {
    "static": {"static_quant": {}},
    "dynamic": {"dynamic_quant": {}},
    "blockwise": {"rtn": {"weight_bits": 8}},
    "weight-only": {"rtn": {**_STORED, "weight_format": "cast"}},
    "dynamic Conv": {"dynamic_quant": {"op_types_to_quantize": ["Conv"]}},
    "4 bits": {"rtn": {"weight_bits": 4}},
    "dequantized": {"rtn": {**_STORED, "weight_format": "dequantize_linear"}},
}
ONE_THREAD = RuntimeOptions(threads=1)
ROUNDS = 7


def variants(
    source: Path | onnx.ModelProto, sample: Feed, plans: Iterable[str]
) -> tuple[list[Amounts], list[Session]]:
    """The normalised float model, and then the model under each plan."""
    amounts, sessions = [], []
    for name in plans:
        config = as_config(PLANS[name])
        arguments = Arguments(target="cpu-vnni", threads=1)
        data = [sample] if name == "static" else None
        app = Application.open(source, arguments, configs=config, data=data)
        fitted = app.only_run("the benchmark").fit(jobs_for(config))
        settings = fitted.settings
        model = fitted.context.model
        if not amounts:
            work = Work(model, settings.target, sample)
            amounts.append(work.amounts(Plan(settings.target)))
            sessions.append(Session(model, ONE_THREAD))
        amounts.append(work.amounts(fitted.context.plan))
        sessions.append(Session(fitted.build().model, ONE_THREAD))
    return amounts, sessions


def relative_times(runs: Sequence[tuple[Session, Feed]]) -> np.ndarray:
    """Each run's time over the first one's: the median of rounds in which they take turns."""
    seconds = np.empty((ROUNDS, len(runs)))
    for row in seconds:
        for index, (session, feed) in enumerate(runs):
            session.run(feed)  # to bring its weights back into the cache
            start = time.process_time()
            session.run(feed)
            row[index] = time.process_time() - start
    return np.asarray(np.median(seconds / seconds[:, :1], axis=0))


def measure() -> list[tuple[str, Amounts, float]]:
    _, model, feed = cost_networks.yardstick()
    yardstick = Session(ir.from_proto(model), ONE_THREAD), feed
    rows = []
    for index, (name, model, sample) in enumerate(cost_networks.networks()):
        plans = ["static", "dynamic", "blockwise", "4 bits"]
        if not name.startswith("dense"):
            plans = ["static", *(["dynamic Conv", "dequantized"] if index % 5 == 0 else [])]
        amounts, sessions = variants(model, sample, plans)
        times = relative_times([yardstick, *((session, sample) for session in sessions)])[1:]
        labels = [f"{name}: {plan}" for plan in ("float", *plans)]
        amounts = [{**each, "run": 1} for each in amounts]  # what a call of a session costs
        rows += zip(labels, amounts, times, strict=True)
    return rows


def fit_table(rows: list[tuple[str, Amounts, float]]) -> dict[str, float]:
    """Non-negative least squares on the relative error."""
    kinds = sorted({kind for _, amounts, _ in rows for kind in amounts})
    matrix = np.array([[amounts.get(k, 0) / taken for k in kinds] for _, amounts, taken in rows])
    norms = np.linalg.norm(matrix, axis=0)
    costs = nnls(matrix / norms, np.ones(len(rows)))[0] / norms
    median, worst_tenth = np.quantile(np.abs(matrix @ costs - 1), [0.5, 0.9])
    print(f"{len(rows)} timings, off by {median:.0%} in the median, {worst_tenth:.0%} at 9 in 10")
    costs /= costs[kinds.index("float_conv")]
    return {kind: float(f"{cost:.2g}") for kind, cost in zip(kinds, costs, strict=True)}


def predicted(amounts: list[Amounts], target: str) -> np.ndarray:
    costs = costs_of(get_target(target))
    totals = np.array([sum(costs[kind] * n for kind, n in each.items()) for each in amounts])
    return np.asarray(totals[0] / totals[1:])


def check(path: Path) -> None:
    sample, plans = dict(np.load(path.with_suffix(".npz"))), list(PLANS)[:4]
    amounts, sessions = variants(path, sample, plans)
    speeds = 1 / relative_times([(session, sample) for session in sessions])[1:]
    columns = zip(speeds, predicted(amounts, "cpu-vnni"), predicted(amounts, "cpu"), strict=True)
    cells = (" / ".join(f"{speed:.2f}" for speed in column) for column in columns)
    print(f"| {path.stem} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["fit", "check"])
    parser.add_argument("models", nargs="*", type=Path)
    arguments = parser.parse_args()
    if arguments.task == "fit":
        table = fit_table(measure())
        print({kind: cost for kind, cost in table.items() if kind != "run"})
    else:
        print(f"Measured / predicted for cpu-vnni / for cpu: {', '.join(list(PLANS)[:4])}")
        for each in arguments.models:
            check(each)
