"""Quantize the reference models for other runtimes, and measure the results on those runtimes.

Speed is over NNCF's model on OpenVINO, which run.py must have left in ZOO/quantized, and over the
float model on WebAssembly, which needs node and onnxruntime-web on NODE_PATH.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import scoring
from scoring import Feed

import nc_onnx
from nc_onnx.ops.targets import get_target
from nc_onnx.runtime.emulation import Runtime
from nc_onnx.runtime.session import RuntimeOptions

MODELS = {
    "openvino": ("resnet18", "minilm", "yolov8n", "efficientnet"),
    "qnn": ("resnet18", "efficientnet", "minilm"),
    "web": ("resnet18", "minilm"),
}
#: The batches that the slow runtimes are scored on.
BATCHES = {"qnn": 8, "web": 32}
ROUNDS = {"openvino": 61, "web": 9}
#: The first output for each batch, and the cell of the table that says how it ran.
Measured = tuple[list[np.ndarray], str]


def median_ratio(seconds: list[float]) -> float:
    """Of two models that took turns. The first two rounds warm up."""
    first, second = np.reshape(seconds, (-1, 2))[2:].T
    return float(np.median(first / second))


def own_runtime(target: str) -> Runtime:
    return Runtime(RuntimeOptions(threads=1), get_target(target)).of_target()


def on_openvino(reference: Path, path: Path, feeds: list[Feed]) -> Measured:
    peer = next(path.parent.glob(f"{reference.stem}.nncf*.onnx"))
    sessions = [own_runtime("openvino").open(ir.load(each)) for each in (peer, path)]
    seconds = []
    for session in sessions * ROUNDS["openvino"]:
        start = time.process_time()
        session.run(feeds[0])
        seconds.append(time.process_time() - start)
    outputs = [sessions[1].run(feed)[0] for feed in feeds]
    return outputs, f"{median_ratio(seconds):.2f} of NNCF's speed"


def on_qnn(reference: Path, path: Path, feeds: list[Feed]) -> Measured:
    runtime, model = own_runtime("qnn"), ir.load(path)
    outputs = [runtime.open(model).run(feed)[0] for feed in feeds]
    left = sorted(set(runtime.left_to_cpu(model).values()))
    return outputs, f"on the CPU: {', '.join(left) or 'nothing'}"


def on_web(reference: Path, path: Path, feeds: list[Feed]) -> Measured:
    with tempfile.TemporaryDirectory() as folder:

        def stored(number: int, name: str, array: np.ndarray) -> dict[str, Any]:
            array.tofile(file := f"{folder}/{number}-{name}")
            return {"name": name, "type": array.dtype.name, "shape": array.shape, "file": file}

        job = {
            "paths": [str(reference), str(path)],
            "feeds": [[stored(n, *item) for item in feed.items()] for n, feed in enumerate(feeds)],
            "rounds": ROUNDS["web"],
            "output": f"{folder}/output",
        }
        # Without the flag, node starts with a quick compiler whose code is several times slower.
        command = ["node", "--no-liftoff", Path(__file__).with_name("web.js")]
        printed = subprocess.check_output(command, input=json.dumps(job), text=True)
        found, values = json.loads(printed.splitlines()[-1]), np.fromfile(job["output"], np.float32)
    parts = np.split(values, np.cumsum([np.prod(shape) for shape in found["shapes"]]))
    outputs = [part.reshape(shape) for part, shape in zip(parts, found["shapes"], strict=False)]
    return outputs, f"{median_ratio(found['seconds']):.2f} of float's speed"


RUNTIMES: dict[str, Callable[[Path, Path, list[Feed]], Measured]] = {
    "openvino": on_openvino,
    "qnn": on_qnn,
    "web": on_web,
}


def benchmark(args: argparse.Namespace, target: str, name: str) -> None:
    reference, path = args.zoo / f"{name}.onnx", args.zoo / "quantized" / f"{name}.{target}.onnx"
    samples = scoring.calibration(args.data, name)
    nc_onnx.quantize(reference, path, data=samples, target=target, verify=False)
    count = args.batches or BATCHES.get(target)
    batches = list(islice(scoring.batches(args.data, name, "eval"), count))
    feeds = [feed for feed, _ in batches]
    outputs, how = RUNTIMES[target](reference, path, feeds)
    got = [
        row
        for batch, output in zip(batches, outputs, strict=True)
        for row in scoring.decoded(name, *batch, output)
    ]
    error = scoring.distance(name, scoring.float_predictions(args.data, args.zoo, name), got)
    session, few = scoring.session(reference), BATCHES["web"]
    wanted = np.concatenate([session.run(None, feed)[0].ravel() for feed in feeds[:few]])
    noise = wanted - np.concatenate([output.ravel() for output in outputs[:few]])
    decibels = 20 * np.log10(np.linalg.norm(wanted) / np.linalg.norm(noise))
    shrink = scoring.size(reference) / scoring.size(path)
    cells = target, name, len(got), f"{error:.4f}", f"{decibels:.1f}", f"{shrink:.2f}", how
    print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("--targets", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--models", nargs="+", help="default: all")
    parser.add_argument("--batches", type=int, help="how many to score on")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", nc_onnx.NcOnnxWarning)
    print(
        "| Target | Model | Examples | Error | SQNR, dB | Shrink | Runs at |\n" + "|---" * 7 + "|"
    )
    for chosen in arguments.targets:
        for model in MODELS[chosen]:
            if not arguments.models or model in arguments.models:
                benchmark(arguments, chosen, model)
