"""Each task's own measure of the distance from the float model. It shares no code with nc_onnx."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.inputs import Feed

Outputs = list[np.ndarray]
#: What users take from each batch's outputs.
Answers = list[Any]

#: e5's evaluation data is this many passages, and then the queries.
PASSAGES = 300
#: How far the confidence of a detection may move.
SLACK = 0.1
CONFIDENT_FACE = 0.3
CONFIDENT_OBJECT = 0.7
FACE_ROWS = [5, 16]
SPACE = 6624


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _predictions(feed: Feed, outputs: Outputs) -> np.ndarray:
    """Return a row of log-probabilities for each image, sentence or token."""
    return log_softmax(outputs[0].reshape(-1, outputs[0].shape[-1]))


def _divergence(want: Answers, got: Answers) -> float:
    rows = [(np.exp(a) * (a - b)).sum(1) for a, b in zip(want, got, strict=True)]
    return np.concatenate(rows).mean()


def _top_changed(want: Answers, got: Answers) -> float:
    return np.mean(np.concatenate(want).argmax(1) != np.concatenate(got).argmax(1))


def _token_losses(feed: Feed, outputs: Outputs) -> np.ndarray:
    following = feed["input_ids"][0, 1:]
    return -log_softmax(outputs[0][0, :-1])[np.arange(len(following)), following]


def _likelihood_lost(want: Answers, got: Answers) -> float:
    return -np.expm1(np.mean(want) - np.mean(got))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _mean_token(feed: Feed, outputs: Outputs) -> np.ndarray:
    return _unit((outputs[0] * feed["attention_mask"][..., None]).sum(1))


def _first_token(feed: Feed, outputs: Outputs) -> np.ndarray:
    return _unit(outputs[0][:, 0])


def _cosine_distance(want: Answers, got: Answers) -> float:
    return 1 - (np.concatenate(want) * np.concatenate(got)).sum(1).mean()


def _left_the_top(want: np.ndarray, got: np.ndarray, count: int) -> float:
    tops = [np.argsort(-scores, 1)[:, :count] for scores in (want, got)]
    return np.mean([len(set(a) - set(b)) for a, b in zip(*tops, strict=True)]) / count


def _neighbours_changed(count: int, want: Answers, got: Answers) -> float:
    a, b = (rows @ rows.T - 2 * np.eye(len(rows)) for rows in map(np.concatenate, (want, got)))
    return _left_the_top(a, b, count)


def _results_changed(want: Answers, got: Answers) -> float:
    a, b = (rows[PASSAGES:] @ rows[:PASSAGES].T for rows in map(np.concatenate, (want, got)))
    return _left_the_top(a, b, 10)


def _overlap(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Intersection over union, for rows that start with a centre, a width and a height."""
    low = np.maximum(box[:2] - box[2:4] / 2, others[:, :2] - others[:, 2:4] / 2)
    high = np.minimum(box[:2] + box[2:4] / 2, others[:, :2] + others[:, 2:4] / 2)
    shared = (high - low).clip(0).prod(1)
    return shared / (box[2:4].prod() + others[:, 2:4].prod(1) - shared + 1e-9)


def _faces(feed: Feed, outputs: Outputs) -> np.ndarray:
    """Return each face's box, confidence and a class of 0, after non-maximum suppression."""
    found = outputs[0][0]
    rows = np.column_stack([found[:4].T, found[FACE_ROWS].max(0), np.zeros(found.shape[1])])
    rows = rows[rows[:, 4] >= CONFIDENT_FACE - SLACK]
    rows = rows[np.argsort(-rows[:, 4], kind="stable")]
    kept = []
    while len(rows):
        kept.append(rows[0])
        rows = rows[1:][_overlap(rows[0], rows[1:]) < 0.45]
    return np.reshape(kept, (-1, 6))


def _objects(feed: Feed, outputs: Outputs) -> np.ndarray:
    """Return each query's box, confidence and class. The last class is "no object"."""
    scores = np.exp(log_softmax(outputs[0][0]))[:, :-1]
    return np.column_stack([outputs[1][0], scores.max(1), scores.argmax(1)])


def _f1_lost(confident: float, want: Answers, got: Answers) -> float:
    """A confident object holds if the other model has its class over it, about as confidently."""

    def is_among(row: np.ndarray, others: np.ndarray) -> bool:
        is_alike = (others[:, 5] == row[5]) & (abs(others[:, 4] - row[4]) <= SLACK)
        return bool((is_alike & (_overlap(row, others) >= 0.5)).any())

    def held(these: Answers, those: Answers) -> float:
        pairs = zip(these, those, strict=True)
        found = [is_among(r, others) for rows, others in pairs for r in rows if r[4] >= confident]
        return float(np.mean(found or [0]))

    recall = held(want, got)
    precision = held(got, want)
    return 1 - 2 * recall * precision / (recall + precision or 1)


def _characters(feed: Feed, outputs: Outputs) -> list[int]:
    """Greedy CTC decoding, where class 0 is the blank. ppocr's spaces do not count."""
    best = outputs[0][0].argmax(-1)
    return best[(best != 0) & (np.diff(best, prepend=0) != 0) & (best != SPACE)].tolist()


def _lines_changed(want: Answers, got: Answers) -> float:
    return np.mean([a != b for a, b in zip(want, got, strict=True)])


def _character_error(want: Answers, got: Answers) -> float:
    def edits(a: list[int], b: list[int]) -> int:
        row = list(range(len(b) + 1))
        for i, x in enumerate(a, 1):
            above = row
            row = [i]
            for j, y in enumerate(b):
                row.append(min(above[j] + (x != y), above[j + 1] + 1, row[j] + 1))
        return row[-1]

    return sum(map(edits, want, got)) / sum(map(len, want))


def _log_mel(feed: Feed, outputs: Outputs) -> np.ndarray:
    """Return 80 bands in dB for frames of 256 samples, cut off 60 dB under the loudest."""
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(outputs[0].ravel(), 512), 1024)[::256]
    edges = (10 ** np.linspace(0, np.log10(1 + 8000 / 700), 82) - 1) * 700 / 22050 * 1024
    bank = np.stack([np.interp(np.arange(513), edges[i : i + 3], [0, 1, 0]) for i in range(80)], 1)
    power = abs(np.fft.rfft(frames * np.hanning(1024))) ** 2 @ bank
    return 10 * np.log10(np.maximum(power, power.max() * 1e-6 + 1e-20))


def _mel_distance(want: Answers, got: Answers) -> float:
    """Return the mean distance between frames, along the best of all alignments in time."""

    def warped(a: np.ndarray, b: np.ndarray) -> float:
        row = np.r_[0, np.full(len(b), np.inf)]
        for frame in a:
            cost = abs(b - frame).mean(1)
            entered = np.minimum(row[1:] + cost, row[:-1] + 2 * cost)
            walked = np.cumsum(cost)
            row = np.r_[np.inf, walked + np.minimum.accumulate(entered - walked)]
        return row[-1] / (len(a) + len(b))

    return np.mean(list(map(warped, want, got)))


class Measure(NamedTuple):
    title: str
    #: From the float model's answers and another's to a figure. Lower is better, and 0 is float's.
    compute: Callable[[Answers, Answers], float]


class Task(NamedTuple):
    decode: Callable[[Feed, Outputs], Any]
    #: The figure by which tools are compared.
    error: Measure
    #: The figure that verdicts are held against, if `error` does not tell good from bad.
    coarser: Measure | None = None
    #: By convention, the harm up to which a model is clearly good, and from which clearly bad.
    good: float = 0.02
    bad: float = 0.1
    #: Whether some of the batches can stand for all. They cannot where each is ranked among all.
    can_sample: bool = True

    @property
    def harm(self) -> Measure:
        return self.coarser or self.error


CLASSES = Task(_predictions, Measure("KL", _divergence), Measure("top-1 changed", _top_changed))
TOKENS = Task(_predictions, Measure("KL", _divergence), good=0.01, bad=0.2)
LIKELIHOOD = Task(_token_losses, Measure("likelihood lost", _likelihood_lost))
SENTENCES = Task(_mean_token, Measure("cosine distance", _cosine_distance))
FACES = Task(_faces, Measure("F1 lost", partial(_f1_lost, CONFIDENT_FACE)))
OBJECTS = Task(_objects, Measure("F1 lost", partial(_f1_lost, CONFIDENT_OBJECT)))
LINES = Task(_characters, Measure("lines changed", _lines_changed))
TRANSCRIPTS = Task(_characters, Measure("character error", _character_error), good=0.01)
VOICE = Task(_log_mel, Measure("log-mel dB", _mel_distance), good=1.1, bad=4.0)
NEIGHBOURS = Task(
    _first_token,
    Measure("nearest changed", partial(_neighbours_changed, 1)),
    Measure("top 5 changed", partial(_neighbours_changed, 5)),
    good=0.03,
    bad=0.15,
    can_sample=False,
)
SEARCH = Task(
    _mean_token, Measure("top 10 changed", _results_changed), good=0.03, bad=0.15, can_sample=False
)
