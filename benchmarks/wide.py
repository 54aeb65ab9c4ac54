"""Models of other tasks than classification, and each task's own figure against the float model.

wide_export.py writes the model NAME to ZOO/wide/NAME/model.onnx, and its inputs to
ZOO/wide/NAME.npz. The figures here share no code with nc_onnx.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import edge
import numpy as np
import onnx
import scoring
import tools
from scoring import Feed

#: e5's evaluation data is this many passages, and then the queries.
PASSAGES = 300
CONFIDENT = 0.7


def log_mel(outputs: list[np.ndarray]) -> np.ndarray:
    """Return 80 bands in dB for frames of 256 samples, cut off 60 dB under the loudest."""
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(outputs[0].ravel(), 512), 1024)[::256]
    edges = (10 ** np.linspace(0, np.log10(1 + 8000 / 700), 82) - 1) * 700 / 22050 * 1024
    bank = np.stack([np.interp(np.arange(513), edges[i : i + 3], [0, 1, 0]) for i in range(80)], 1)
    power = abs(np.fft.rfft(frames * np.hanning(1024))) ** 2 @ bank
    return 10 * np.log10(np.maximum(power, power.max() * 1e-6 + 1e-20))


def mel_distance(want: list[Any], got: list[Any]) -> float:
    """Return the mean distance between frames, along the best of all alignments in time."""

    def warped(a: np.ndarray, b: np.ndarray) -> float:
        row = np.r_[0, np.full(len(b), np.inf)]
        for frame in a:
            cost = abs(b - frame).mean(1)
            entered = np.minimum(row[1:] + cost, row[:-1] + 2 * cost)
            walked = np.cumsum(cost)
            row = np.r_[np.inf, walked + np.minimum.accumulate(entered - walked)]
        return row[-1] / (len(a) + len(b))

    return float(np.mean(list(map(warped, want, got))))


def character_error(want: list[Any], got: list[Any]) -> float:
    def edits(a: list[int], b: list[int]) -> int:
        row = list(range(len(b) + 1))
        for i, x in enumerate(a, 1):
            above = row
            row = [i]
            for j, y in enumerate(b):
                row.append(min(above[j] + (x != y), above[j + 1] + 1, row[j] + 1))
        return row[-1]

    return sum(map(edits, want, got)) / sum(map(len, want))


def objects(outputs: list[np.ndarray]) -> np.ndarray:
    """Return a row for each query: its box, confidence and class. The last class is "no object"."""
    scores = np.exp(scoring.log_softmax(outputs[0][0]))[:, :-1]
    return np.column_stack([outputs[1][0], scores.max(1), scores.argmax(1)])


def detection_f1(want: list[Any], got: list[Any]) -> float:
    """A confident object holds if the other model has its class over it, about as confidently."""

    def is_among(row: np.ndarray, others: np.ndarray) -> bool:
        is_alike = (others[:, 5] == row[5]) & (abs(others[:, 4] - row[4]) <= edge.SLACK)
        return bool((is_alike & (edge.overlap(row, others) >= 0.5)).any())

    def held(these: list[Any], those: list[Any]) -> float:
        pairs = zip(these, those, strict=True)
        found = [is_among(r, others) for rows, others in pairs for r in rows if r[4] >= CONFIDENT]
        return float(np.mean(found or [0]))

    recall = held(want, got)
    precision = held(got, want)
    return 2 * recall * precision / (recall + precision or 1)


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)


def _shared_top(want: np.ndarray, got: np.ndarray, count: int) -> float:
    tops = [np.argsort(-scores, 1)[:, :count] for scores in (want, got)]
    return float(np.mean([len(set(a) & set(b)) for a, b in zip(*tops, strict=True)]) / count)


def shared_neighbours(want: list[Any], got: list[Any]) -> float:
    a, b = (np.stack(rows) @ np.stack(rows).T - 2 * np.eye(len(rows)) for rows in (want, got))
    return _shared_top(a, b, 5)


def shared_results(want: list[Any], got: list[Any]) -> float:
    a, b = (np.stack(rows[PASSAGES:]) @ np.stack(rows[:PASSAGES]).T for rows in (want, got))
    return _shared_top(a, b, 10)


def divergence(want: list[Any], got: list[Any]) -> float:
    pairs = zip(want, got, strict=True)
    return float(np.mean([(np.exp(a) * (a - b)).sum(-1).mean() for a, b in pairs]))


class Model(NamedTuple):
    #: From a sample's outputs to what a user takes from them.
    decode: Callable[[list[np.ndarray]], Any]
    #: From both models' decoded outputs to the task's figure.
    figure: Callable[[list[Any], list[Any]], float]
    #: By convention, the figures from which a model is clearly good, and clearly bad.
    good: float
    bad: float
    #: Whether onnxruntime's static quantizer suits it better than the dynamic one.
    is_static: bool = False


MODELS = {
    "piper": Model(log_mel, mel_distance, 1.1, 4.0, is_static=True),
    "wav2vec2": Model(lambda y: edge.characters(y[0]), character_error, 0.01, 0.1),
    "detr": Model(objects, detection_f1, 0.98, 0.9, is_static=True),
    "dinov2": Model(lambda y: _unit(y[0][0, 0]), shared_neighbours, 0.97, 0.85),
    "e5": Model(lambda y: _unit(y[0][0].mean(0)), shared_results, 0.97, 0.85),
    "distilgpt2": Model(lambda y: scoring.log_softmax(y[0][0]), divergence, 0.01, 0.2),
}


def source(zoo: Path, name: str) -> Path:
    return zoo / "wide" / name / "model.onnx"


def feeds(zoo: Path, name: str, part: str) -> list[Feed]:
    """Return the samples of the part "calib" or "eval"."""
    found: dict[str, Feed] = {}
    with np.load(zoo / "wide" / f"{name}.npz") as arrays:
        for entry in arrays:
            group, index, key = entry.split()
            if group == part:
                found.setdefault(index, {})[key] = np.ascontiguousarray(arrays[entry])
    return list(found.values())


def peer(zoo: Path, name: str, target: Path) -> None:
    """Quantize with onnxruntime: MatMul and Gather dynamically, or all layers statically."""
    from onnxruntime import quantization as oq

    if not MODELS[name].is_static:
        untyped = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        oq.quantize_dynamic(source(zoo, name), target, ["MatMul", "Gather"], extra_options=untyped)
        return
    with tempfile.TemporaryDirectory() as folder:
        prepared = Path(folder) / "prepared.onnx"
        oq.quant_pre_process(source(zoo, name), prepared, skip_symbolic_shape=True)
        oq.quantize_static(
            prepared,
            target,
            tools.reader(feeds(zoo, name, "calib")),
            activation_type=oq.QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,
            op_types_to_quantize=["Conv", "ConvTranspose", "MatMul", "Gemm", "Relu"],
        )


def figure(zoo: Path, name: str, path: Path) -> float:
    """Return the task's figure for the quantized model at `path`, on all the evaluation data."""
    model = MODELS[name]
    samples = feeds(zoo, name, "eval")
    sessions = map(scoring.session, (source(zoo, name), path))
    return model.figure(*([model.decode(s.run(None, feed)) for feed in samples] for s in sessions))
