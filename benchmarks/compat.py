"""Time the calls of a script for onnxruntime.quantization, there and here.

    python -m benchmarks.compat [CALL]

Each call runs on a small input and on one that is ten times as large. The figures are seconds of
processor time, with sessions on one thread, and leave the imports out.
"""

from __future__ import annotations

import contextlib
import importlib
import io
import logging
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np
import onnx
import onnxruntime

from benchmarks.scaling import chain, samples

TOOLS = ("nc_onnx.compat.onnxruntime", "onnxruntime.quantization")
SOURCE = "float.onnx"
RESULT = "result.onnx"
ROWS = [32, 512]
IMAGE = [1, 64, 48, 48]
#: By what grows: a function of the factor, which gives a model, its input's shape and a count.
INPUTS = {
    "layers": lambda n: (chain("MatMul", 4 * n, (512, 512), ROWS), ROWS, 16),
    "samples": lambda n: (chain("Conv", 4, (64, 64, 3, 3), IMAGE), IMAGE, 8 * n),
}


class Reader:
    def __init__(self, arrays: Iterable[np.ndarray]) -> None:
        self._left = ({"x0": array} for array in arrays)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._left, None)


def part(tool: ModuleType, name: str) -> Any:
    return importlib.import_module(f"{tool.__name__}.{name}")


def through_the_class(tool: ModuleType, reader: Reader) -> None:
    types = tool.QuantType.QInt8, tool.QuantType.QUInt8
    mode = tool.QuantizationMode.IntegerOps
    quantizer = part(tool, "onnx_quantizer").ONNXQuantizer(
        onnx.load(SOURCE), True, True, mode, False, *types, None, [], [], ["MatMul"]
    )
    onnx.save(quantizer.quantize_model(), RESULT)


def in_blocks(tool: ModuleType, reader: Reader, config: str | None = None) -> None:
    module = part(tool, "matmul_nbits_quantizer")
    algorithm = getattr(module, config)() if config else None
    quantizer = module.MatMulNBitsQuantizer(onnx.load(SOURCE), block_size=32, algo_config=algorithm)
    quantizer.process()
    quantizer.model.save_model_to_file(RESULT)


def table(tool: ModuleType, reader: Reader, method: str) -> None:
    calibrator = tool.create_calibrator(SOURCE, calibrate_method=tool.CalibrationMethod[method])
    calibrator.collect_data(reader)
    tool.write_calibration_table(calibrator.compute_data())


def with_qdq_config(tool: ModuleType, reader: Reader) -> None:
    tool.quantize(SOURCE, RESULT, tool.get_qdq_config(SOURCE, reader))


Call = Callable[[ModuleType, Reader], None]
WITHOUT_DATA: dict[str, Call] = {
    "quant_pre_process": lambda tool, _: tool.quant_pre_process(SOURCE, RESULT),
    "quantize_dynamic": lambda tool, _: tool.quantize_dynamic(SOURCE, RESULT),
    "ONNXQuantizer": through_the_class,
    "MatMulNBitsQuantizer": in_blocks,
    "k_quant": partial(in_blocks, config="KQuantWeightOnlyQuantConfig"),
}
WITH_DATA: dict[str, Call] = {
    "quantize_static": lambda tool, reader: tool.quantize_static(SOURCE, RESULT, reader),
    "get_qdq_config": with_qdq_config,
    **{method: partial(table, method=method) for method in ("MinMax", "Percentile", "Entropy")},
}


def seconds(call: Call, grows: str, factor: int) -> list[float]:
    """The time that each of TOOLS takes."""
    model, shape, count = INPUTS[grows](factor)
    arrays = list(samples(count, shape))
    onnx.save(model, SOURCE)
    times = []
    for tool in map(importlib.import_module, TOOLS):
        start = time.process_time()
        with contextlib.redirect_stdout(io.StringIO()):
            call(tool, Reader(arrays))
        times.append(time.process_time() - start)
    return times


def on_one_thread(session: Any, model: Any, sess_options: Any = None, *more: Any, **named: Any):
    """Open a session without idle threads, whose spinning would count as work."""
    sess_options = sess_options or onnxruntime.SessionOptions()
    sess_options.intra_op_num_threads = 1
    OPEN_SESSION(session, model, sess_options, *more, **named)


OPEN_SESSION = onnxruntime.InferenceSession.__init__


def main(chosen: list[str]) -> None:
    print("| Call | What grows | Ours | Theirs | Ours, 10 times | Theirs, 10 times |")
    print("|---|---|---|---|---|---|")
    for name, call in (WITHOUT_DATA | WITH_DATA).items():
        if chosen and name not in chosen:
            continue
        seconds(call, "layers", 1)  # The first call imports.
        for grows in INPUTS if name in WITH_DATA else ["layers"]:
            times = [*seconds(call, grows, 1), *seconds(call, grows, 10)]
            print(f"| {name} | {grows} |", *(f"{each:.2f} |" for each in times), flush=True)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    patched = mock.patch.object(onnxruntime.InferenceSession, "__init__", on_one_thread)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), patched:
        main(sys.argv[1:])
