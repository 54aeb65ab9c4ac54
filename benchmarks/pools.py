"""What each thread pool, and the pause of the collector, saves: python benchmarks/pools.py DATA ZOO

Prints the median time without the device over that with it, the two taking turns.
"""

import contextlib
import statistics
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

from scoring import calibration

import nc_onnx

OFF = {
    "two samples at once": (
        "resnet18",
        "static_quant",
        "nc_onnx.calibration.overlap._FEWEST_SAMPLES",
        1 << 60,
    ),
    "the collector's pause": ("smollm2", "rtn", "gc.disable", lambda: None),
    "rounding ahead": ("smollm2", "rtn", "nc_onnx.quantizer.lookahead._SMALLEST", 1 << 60),
}


def main(data: Path, zoo: Path) -> None:
    for label, (name, config, switch, value) in OFF.items():
        samples = calibration(data, name) if config != "rtn" else None
        ratios = []
        for _ in range(3):
            seconds = []
            for device in (mock.patch(switch, value), contextlib.nullcontext()):
                with device:
                    start = time.perf_counter()
                    nc_onnx.quantize(zoo / f"{name}.onnx", None, config, data=samples, verify=False)
                    seconds.append(time.perf_counter() - start)
            ratios.append(seconds[0] / seconds[1])
        print(f"{label} ({name}, {config}): {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(*map(Path, sys.argv[1:]))
