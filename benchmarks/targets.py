"""Run a result on its target's own runtime."""

from __future__ import annotations

import json
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import timing
from benchmarks.inputs import Feed
from benchmarks.results import Figures

WEB_ROUNDS = 9
#: The outputs for each batch, and figures on how the model ran.
Measured = tuple[list[list[np.ndarray]], Figures]


def _own_runtime(target: str) -> Any:
    from nc_onnx.ops.targets import get_target
    from nc_onnx.runtime.emulation import Runtime
    from nc_onnx.runtime.session import RuntimeOptions

    return Runtime(RuntimeOptions(threads=1), get_target(target)).of_target()


def _on_openvino(baseline: Path, path: Path, feeds: list[Feed]) -> Measured:
    import onnx_ir as ir

    sessions = [_own_runtime("openvino").open(ir.load(each)) for each in (baseline, path)]
    speed = timing.speed_over(*(partial(session.run, feeds[0]) for session in sessions))
    return [[np.array(sessions[1].run(feed)[0])] for feed in feeds], {"speed": speed}


def _on_qnn(baseline: Path, path: Path, feeds: list[Feed]) -> Measured:
    import onnx_ir as ir

    runtime = _own_runtime("qnn")
    model = ir.load(path)
    session = runtime.open(model)
    outputs = [session.run(feed) for feed in feeds]
    return outputs, {"on_cpu": sorted(set(runtime.left_to_cpu(model).values()))}


def _on_web(baseline: Path, path: Path, feeds: list[Feed]) -> Measured:
    def stored(number: int, name: str, array: np.ndarray) -> dict[str, Any]:
        array.tofile(file := f"{number}-{name}")
        return {"name": name, "type": array.dtype.name, "shape": array.shape, "file": file}

    job = {
        "paths": [str(baseline), str(path)],
        "feeds": [[stored(n, *item) for item in feed.items()] for n, feed in enumerate(feeds)],
        "rounds": WEB_ROUNDS,
        "output": "output",
    }
    # Without the flag, node starts with a quick compiler whose code is several times slower.
    command = ["node", "--no-liftoff", Path(__file__).with_name("web.js")]
    printed = subprocess.check_output(command, input=json.dumps(job), text=True)
    found = json.loads(printed.splitlines()[-1])
    ends = np.cumsum([np.prod(shape) for shape in found["shapes"]])
    parts = np.split(np.fromfile(job["output"], np.float32), ends[:-1])
    outputs = [[part.reshape(shape)] for part, shape in zip(parts, found["shapes"], strict=True)]
    return outputs, {"speed": timing.median_ratio(np.reshape(found["seconds"], (-1, 2)))}


class Target(NamedTuple):
    package: str
    run: Callable[[Path, Path, list[Feed]], Measured]
    models: tuple[str, ...]
    #: The batches that a slow runtime is scored on.
    batches: int | None = None
    #: The tool whose model its speed is set against, unless that is the float model.
    rival: str = ""


TARGETS = {
    "openvino": Target(
        "openvino", _on_openvino, ("resnet18", "minilm", "efficientnet", "yolov8n"), rival="NNCF"
    ),
    "web": Target("onnxruntime-web", _on_web, ("resnet18", "minilm"), 32),
    "qnn": Target("onnxruntime-qnn", _on_qnn, ("resnet18", "minilm"), 8),
}
