"""Fit the costs of row scales, or check the default's speed on a grid of matrix products.

python benchmarks/cost_products.py fit
python benchmarks/cost_products.py check
"""

from __future__ import annotations

import argparse
import itertools
import warnings
from typing import Any

import cost_networks
import numpy as np
import onnx
import onnx_ir as ir
from costs import ONE_THREAD, Feed, relative_times

import nc_onnx
from nc_onnx.ops.cost_tables import costs_of
from nc_onnx.ops.targets import get_target
from nc_onnx.runtime.session import Session

COSTS = costs_of(get_target("cpu-vnni"))
ROWS = (1, 16, 256, 4096)
WIDTHS = (8, 64, 192, 512, 2048)
#: Larger products are left out of the grid. Integers win there by far.
MOST_MULTIPLY_ADDS = 3e8
BY_ROWS = {"dynamic_quant": {"row_scales": True}}
#: A product that reads the model's input makes three reductions, a Div, a Mul and an Add.
PASSES = 6


def quantized(model: onnx.ModelProto, config: Any = None) -> onnx.ModelProto:
    return nc_onnx.quantize(model, None, config, verify=False, threads=1).model


def times(runs: list[tuple[onnx.ModelProto, Feed]]) -> np.ndarray:
    """Each run's time over the first one's."""
    return relative_times([(Session(ir.from_proto(m), ONE_THREAD), feed) for m, feed in runs])


def in_table_units(runs: list[tuple[onnx.ModelProto, Feed]]) -> np.ndarray:
    """Each run's time in the table's units, by comparing it with a large float product."""
    size = 512
    _, large, feed = cost_networks.product(size, size, size)
    return np.asarray(times([(large, feed), *runs])[1:] * COSTS["float_product"] * size**3)


def row_pass() -> float:
    """What a row adds to each pass, from timing the same numbers as short and as long rows."""
    found = []
    for width in (16, 32, 64):
        rows = 2**17 // width
        runs = []
        for shape in ((rows, width, width), (rows // 4, 4 * width, 4 * width)):
            _, model, sample = cost_networks.product(*shape)
            runs += [(quantized(model, config), sample) for config in (BY_ROWS, "dynamic_quant")]
        short, short_plain, long, long_plain = in_table_units(runs)
        extra = (short - short_plain) - (long - long_plain)
        found.append(extra / (rows - rows // 4) / PASSES)
    return float(np.median(found))


def cached_weight_cost() -> float:
    """What integers save for each weight of a small product of one row, over the table's figure."""
    widths = 128, 256, 384, 512
    runs = []
    for width in widths:
        _, model, sample = cost_networks.product(1, width, width)
        runs += [(model, sample), (quantized(model, BY_ROWS), sample)]
    in_float, on_integers = in_table_units(runs).reshape(-1, 2).T
    saved = np.polyfit(np.square(widths), in_float - on_integers, 1)[0]
    return float(saved / (COSTS["float_weight"] - COSTS["static_weight"]))


def fit() -> None:
    print(f"row_pass: {row_pass():.0f}, CACHED_WEIGHT_COST: {cached_weight_cost():.2f}")


def check() -> None:
    """Print the default's speed over float. A star marks the products that compute on integers."""
    print(f"| Inputs, outputs | {' | '.join(f'{rows} rows' for rows in ROWS)} |")
    for inputs, outputs in itertools.product(WIDTHS, WIDTHS):
        cells = []
        for rows in (rows for rows in ROWS if rows * inputs * outputs <= MOST_MULTIPLY_ADDS):
            _, model, sample = cost_networks.product(rows, inputs, outputs)
            result = quantized(model)
            has_integers = any("Integer" in node.op_type for node in result.graph.node)
            speed = 1 / times([(model, sample), (result, sample)])[1]
            cells.append(f"{speed:.2f}{'*' * has_integers}")
        print(f"| {inputs}, {outputs} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["fit", "check"])
    warnings.simplefilter("ignore", nc_onnx.NcOnnxWarning)
    {"fit": fit, "check": check}[parser.parse_args().task]()
