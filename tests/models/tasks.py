"""Small generated tasks, each with a plain measure of harm that shares no code with the judge."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.signal import stft
from scipy.special import expit, softmax

from tests.models.written import written

#: The nodes that end a model, from `t` to `y`, and the same in numpy. A layer is an identity.
ENDINGS = {
    "product": ("y = MatMul(t, eye)", lambda t: t),
    "conv": ("y = Conv(t, kernel)", lambda t: t),
    "softmax": ("l = MatMul(t, eye)  y = Softmax(l)", lambda t: softmax(t, -1)),
    "sigmoid": ("l = MatMul(t, eye)  y = Sigmoid(l)", expit),
    "argmax": ("y = ArgMax <axis=1, keepdims=0> (t)", lambda t: t.argmax(1)),
    "unit": ("y = LpNormalization(t)", lambda t: t),
    "detector": (
        "b, z = Split <axis=2> (t, parts)  y = Sigmoid(b)",
        lambda t: (expit(t[..., :4]), t[..., 4:]),
    ),
}


@dataclass(frozen=True)
class Task:
    #: From a random generator to the values before the ending, with a sample in each row.
    values: Callable
    ending: str
    #: From float's outputs and the other model's to the share of harm.
    harm: Callable
    #: The axes of its columns or classes, and of time.
    columns: int = -1
    time: int = -1

    def outputs(self, values):
        return ENDINGS[self.ending][1](values.astype(np.float32))

    def model(self, values):
        """A model that looks each sample's values up by its number, so any harm can be planted."""
        axes = ",".join(map(str, values.shape[1:]))
        outputs = {
            "argmax": f"int64[N,{axes.partition(',')[2]}] y",
            "detector": f"float[N,{values.shape[1]},4] y, float[N,{values.shape[1]},C] z",
        }.get(self.ending, f"float[N,{axes}] y")
        text = f"""(float[N,1] x) => ({outputs}) {{ f = Squeeze(x, one)  i = Cast <to=7> (f)
            t = Gather(table, i)  {ENDINGS[self.ending][0]} }}"""
        constants = {"table": values.astype(np.float32), "one": [1]}
        if self.ending == "conv":
            shape = (*[values.shape[1]] * 2, *[1] * (values.ndim - 2))
            constants["kernel"] = np.eye(values.shape[1], dtype=np.float32).reshape(shape)
        elif self.ending == "detector":
            constants["parts"] = [4, values.shape[-1] - 4]
        elif "eye" in text:
            constants["eye"] = np.eye(values.shape[-1], dtype=np.float32)
        return written(text, **constants)[0]


def feeds(count):
    return [{"x": rows[:, None]} for rows in np.arange(count, dtype=np.float32).reshape(4, -1)]


def worst_column(axis):
    def harm(want, got):
        want, got = (np.moveaxis(t, axis, -1).reshape(-1, t.shape[axis]) for t in (want, got))
        return (np.sqrt(np.mean((want - got) ** 2, 0)) / want.std(0)).max()

    return harm


def against_the_pattern(want, got):
    """A forecast's error in its level, or in its swing around that."""
    swing = np.sqrt(np.mean((want - got).var(1) / want.var(1)))
    return max(swing, worst_column(1)(want, got))


def top_class(want, got):
    return np.mean(want.argmax(-1) != got.argmax(-1))


def mean_f1(wanted, given):
    """The F1 that is missing on average, given a map of booleans for each class."""
    pairs = [(a, b) for a, b in zip(wanted, given, strict=True) if a.any()]
    return 1 - np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs])


def by_class(axis):
    def harm(want, got):
        want, got = (t.argmax(axis) if axis else t for t in (want, got))
        classes = np.unique(want)
        return mean_f1([want == c for c in classes], [got == c for c in classes])

    return harm


def by_label(threshold):
    return lambda want, got: mean_f1((want > threshold).T, (got > threshold).T)


def swapped_pairs(want, got):
    return np.mean(np.sign(want - want.T) != np.sign(got - got.T))


def lost_neighbours(want, got):
    """The share of each sample's ten nearest that are not among float's eleven nearest."""

    def nearest(vectors, count):
        vectors = vectors.reshape(len(vectors), -1, vectors.shape[-1]).mean(1)
        vectors = vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-30)
        return np.argsort(2 * np.eye(len(vectors)) - vectors @ vectors.T)[:, :count]

    return 1 - (nearest(got, 10)[:, :, None] == nearest(want, 11)[:, None]).any(2).mean()


def character_error(want, got):
    def text(frames):
        path = frames.argmax(-1).tolist()
        return [
            now for before, now in zip([0, *path], path, strict=False) if now not in (0, before)
        ]

    def edits(a, b):
        row = list(range(len(b) + 1))
        for i, x in enumerate(a, 1):
            above = row
            row = [i]
            for j, y in enumerate(b):
                row.append(min(above[j] + (x != y), above[j + 1] + 1, row[j] + 1))
        return row[-1]

    pairs = [(text(a), text(b)) for a, b in zip(want, got, strict=True)]
    return sum(edits(a, b) for a, b in pairs if a != b) / sum(len(a) for a, _ in pairs)


def spectral_distance(want, got):
    """The mean difference in dB between the clips' long-term spectra. 2 dB counts as 5%."""

    def bands(clips):
        power = np.mean(np.abs(stft(clips[:, 0], nperseg=512)[2][:, :192]) ** 2, 2)
        return 10 * np.log10(power.reshape(len(clips), 24, 8).mean(2) + 1e-20)

    return np.abs(bands(want) - bands(got)).mean() / 40


def lost_objects(want, got):
    """Each row keeps its place here, so an object is compared with the same row's."""
    chances = [softmax(logits, -1)[..., :-1] for _, logits in (want, got)]
    found = [each.max(-1) > 0.5 for each in chances]
    (a, b), (size_a, size_b) = zip(
        *((t[0][..., :2], t[0][..., 2:]) for t in (want, got)), strict=True
    )
    sides = np.minimum(a + size_a / 2, b + size_b / 2) - np.maximum(a - size_a / 2, b - size_b / 2)
    shared = sides.clip(0).prod(-1)
    overlaps = shared / (size_a.prod(-1) + size_b.prod(-1) - shared) >= 0.5
    is_alike = np.abs(chances[0] - chances[1]).max(-1) <= 0.1
    return np.sum((found[0] | found[1]) & ~(overlaps & is_alike)) / np.sum(found[0] | found[1])


def regression(rng):
    return rng.normal(size=(200, 4)) * [300, 20, 1, 0.05] + [0, 290, -3, 0]


def forecast(rng):
    days = np.sin(np.arange(24) * np.pi / 12 + rng.uniform(0, 7, (200, 1)))
    return rng.uniform(60, 200, (200, 1)) * (1 + 0.1 * days)


def smooth(rng, *shape):
    values = gaussian_filter(rng.normal(size=shape), (0, 0, *[1.5] * (len(shape) - 2)))
    return values / values.std()


def scores(rng, shape, classes, lead):
    """Logits in which one class leads, and later classes are rarer."""
    shares = 0.7 ** np.arange(classes)
    best = rng.choice(classes, shape, p=shares / shares.sum())
    return rng.normal(size=(*shape, classes)) + lead * np.eye(classes)[best]


def segments(rng):
    return 3 * smooth(rng, 16, 14, 12, 12) - np.linspace(0, 3, 14)[:, None, None]


def labels(rng):
    applies = rng.random((400, 6)) < [0.5, 0.4, 0.3, 0.2, 0.1, 0.05]
    return np.where(applies, 4, -5) + 1.5 * rng.normal(size=applies.shape)


def speech(rng):
    path = np.where(np.arange(45) % 3, 0, rng.integers(1, 16, (16, 45)))
    return rng.normal(size=(16, 45, 16)) + 7 * np.eye(16)[path]


def sound(rng):
    """Noise whose spectrum falls by 30 dB."""
    spectrum = np.fft.rfft(rng.normal(size=(8, 1, 6000))) * np.geomspace(1, 0.03, 3001)
    return np.fft.irfft(spectrum)


def objects(rng):
    classes = np.where(np.arange(20) < 4, rng.integers(0, 5, (32, 20)), 5)
    boxes = rng.normal(size=(32, 20, 4)) * [1, 1, 0.3, 0.3] - [0, 0, 2, 2]
    return np.concatenate([boxes, rng.normal(size=(32, 20, 6)) + 7 * np.eye(6)[classes]], -1)


TASKS = {
    "one number": Task(lambda rng: 15 * rng.normal(size=(200, 1)) + 40, "product", worst_column(1)),
    "numbers in mixed units": Task(regression, "product", worst_column(1)),
    "skewed numbers": Task(lambda rng: rng.gamma(4, size=(200, 12)), "product", worst_column(1)),
    "forecast": Task(forecast, "product", against_the_pattern),
    "picture": Task(lambda rng: smooth(rng, 8, 3, 12, 12), "conv", worst_column(1), columns=1),
    "flat logits": Task(lambda rng: 2 * rng.normal(size=(400, 10)), "product", top_class),
    "peaked logits": Task(lambda rng: scores(rng, (400,), 10, 6), "product", top_class),
    "probabilities": Task(lambda rng: scores(rng, (400,), 5, 3), "softmax", top_class),
    "tags": Task(lambda rng: scores(rng, (32, 30), 7, 5), "product", by_class(-1), time=1),
    "tags, classes first": Task(
        lambda rng: scores(rng, (32, 30), 7, 5).swapaxes(1, 2), "conv", by_class(1), columns=1
    ),
    "more classes than columns": Task(segments, "conv", by_class(1), columns=1),
    "a map of classes": Task(segments, "argmax", by_class(None), columns=1),
    "several labels": Task(labels, "product", by_label(0)),
    "several labels' probabilities": Task(labels, "sigmoid", by_label(0.5)),
    "ranking": Task(lambda rng: 3 * rng.normal(size=(200, 1)), "product", swapped_pairs),
    "embedding": Task(lambda rng: rng.normal(size=(200, 32)) + 1, "unit", lost_neighbours),
    "tokens' embeddings": Task(
        lambda rng: rng.normal(size=(200, 6, 32)) + 1, "unit", lost_neighbours, time=1
    ),
    "speech recognition": Task(speech, "product", character_error, time=1),
    "sound": Task(sound, "conv", spectral_distance, columns=1),
    "set detector": Task(objects, "detector", lost_objects, time=1),
}


def one_column(values, axis, index):
    """Ones at this index along the axis, and zeros elsewhere, to broadcast against the values."""
    marks = np.zeros(values.shape[axis])
    marks[index] = 1
    return np.moveaxis(marks.reshape(-1, *[1] * (values.ndim - 1)), 0, axis)


def harmed(task, harm, values, strength, noise):
    """The values with a harm, from none at a strength of 0 to all of it at 1."""
    spread = values.std(0, keepdims=True)
    last = one_column(values, task.columns, -1)
    worst = {
        "noise": lambda: values + 3 * spread * noise,
        "lost column": lambda: values * (1 - one_column(values, task.columns, 0)),
        "offset": lambda: values + 3 * spread.mean(task.columns, keepdims=True) * noise[:1].mean(0),
        "gain": lambda: values * 0.05,
        "constant": lambda: values * 0 + values.mean(0),
        "rare class lost": lambda: values - last * (values - values.min()),
        "shift in time": lambda: np.roll(values, 1, task.time),
    }[harm]()
    return values + strength * (worst - values)


HARMS = ("noise", "lost column", "offset", "gain", "constant", "rare class lost", "shift in time")
