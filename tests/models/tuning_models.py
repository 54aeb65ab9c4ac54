"""A deep model with a few layers that quantization ruins, and ways to score it."""

from types import SimpleNamespace

import numpy as np
import onnx

from nc_onnx.measure import timing
from nc_onnx.runtime.emulation import Runtime
from tests.models.builder import GraphBuilder, run_all

WIDTH = 64


def planted(depth=40, sensitive=(7, 19, 33)):
    """Residual blocks. A sensitive one carries one channel at 1000 times the others' scale."""
    g, x = GraphBuilder(), "x"
    for index in range(depth):
        name, weight, source = f"layer{index}", g.matrix(WIDTH, WIDTH) * 0.2, x
        if index in sensitive:
            scales = np.where(np.arange(WIDTH) == index, 1000, 1).astype(np.float32)
            source = g.op("Mul", [x, g.const(f"{name}_scales", scales)], f"{name}_in")
            weight = weight / scales[:, None]
        product = g.op("MatMul", [source, g.const(f"{name}_w", weight)], f"{name}_y", name=name)
        x = g.op("Add", [x, g.op("Tanh", [product], f"{name}_tanh")], f"{name}_out")
    return g.case([8, WIDTH], {x: [8, WIDTH]})


class Fidelity:
    """An eval_fn: one minus the relative squared error. It counts its calls."""

    def __init__(self, model, samples):
        self.samples, self.calls = samples, 0
        self.expected = np.array(run_all(model, samples))

    def __call__(self, path):
        self.calls += 1
        found = np.array(run_all(onnx.load(path), self.samples))
        return 1 - np.sum((found - self.expected) ** 2) / np.sum(self.expected**2)


def scripted(*scores):
    """An eval_fn that returns or raises each of `scores` in turn."""
    remaining = list(scores)

    def evaluate(path):
        onnx.checker.check_model(path)
        if isinstance(score := remaining.pop(0), BaseException):
            raise score
        return score

    evaluate.remaining = remaining
    return evaluate


class Clock:
    """The time that models take. Each MatMulNBits takes its share of `ms[bits]`, and float 10 ms.

    `noise(bits)` multiplies the time of one run.
    """

    def __init__(self, monkeypatch, ms, noise=lambda bits: 1):
        self.now, self.runs, open_plain = 0.0, 0, Runtime.open_plain

        def opened(runtime, model):
            layers = [node for node in model.graph if node.op_type.startswith("MatMul")]
            bits = [node.attributes.get_int("bits", 32) for node in layers]
            session, cost = open_plain(runtime, model), np.mean([ms.get(b, 10) for b in bits])
            run = session.run

            def timed(*arguments):
                self.now += cost * noise(min(bits)) / 1000
                self.runs += 1
                return run(*arguments)

            session.run = timed
            return session

        monkeypatch.setattr(Runtime, "open_plain", opened)
        clocks = SimpleNamespace(perf_counter=lambda: self.now, process_time=lambda: self.now)
        monkeypatch.setattr(timing, "time", clocks)


def as_stored(path):
    """The eval_fn of the stored tuning states: 1 for float, 0.5 at 2 bits, and otherwise 0.995."""
    nodes = onnx.load(path).graph.node
    bits = {field.i for node in nodes for field in node.attribute if field.name == "bits"}
    return 1 if not bits else 0.5 if bits == {2} else 0.995
