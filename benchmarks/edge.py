"""Small vision models as other people exported them: their inputs, and their tasks' figures."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

PEOPLE = (183, 203, 243, 391, 395, 411, 422, 432, 552, 582, 585)
PEOPLE += (602, 641, 642, 652, 691, 792, 801, 853, 873, 875, 982)
WORDS = ("Platform", "arrival", "North", "ticket", "valid", "until", "March", "Gate")
WORDS += ("weight", "fragile", "Batch", "expires", "keep", "dry", "Exit", "floor")
CONFIDENT, SLACK = 0.3, 0.1
FACE_ROWS, SPACE = [5, 16], 6624


def photos(data: Path, part: str) -> list[Image.Image]:
    files = sorted((data / "imagenet" / part).glob("*.jpg"))
    return [Image.open(file).convert("RGB") for file in files]


def people(data: Path, part: str) -> list[Image.Image]:
    """All the calibration photos; for evaluation, eight views of each of 22 photos of people."""
    if part == "calib":
        return [photo.resize((320, 320)) for photo in photos(data, part)]
    chosen = [Image.open(data / "imagenet" / part / f"{n}.jpg").convert("RGB") for n in PEOPLE]
    framed = [ImageOps.expand(photo, border) for photo in chosen for border in (0, 12, 24, 36)]
    return [view.resize((320, 320)) for photo in framed for view in (photo, ImageOps.mirror(photo))]


def _written(text: str, height: int, rng: np.random.Generator) -> Image.Image:
    image = Image.new("RGB", (320, 48), tuple(map(int, rng.integers(170, 256, 3))))
    ink, font = tuple(map(int, rng.integers(0, 90, 3))), ImageFont.load_default(height)
    ImageDraw.Draw(image).text((int(rng.integers(3, 10)), 24), text, ink, font, anchor="lm")
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 1.3))))
    noisy = pixels + rng.normal(0, rng.uniform(1, 8), pixels.shape)
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def lines(data: Path, part: str) -> list[Image.Image]:
    """Drawn lines of text: 64 for calibration, and 200 others."""
    rng, drawn = np.random.default_rng(0), {}
    for name, count in (("calib", 64), ("eval", 200)):
        texts = [
            f"{rng.choice(WORDS)} {rng.integers(10**4)} {rng.choice(WORDS)}" for _ in range(count)
        ]
        drawn[name] = [_written(text, int(rng.integers(24, 30)), rng) for text in texts]
    return drawn[part]


def overlap(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Intersection over union, for rows that start with a centre, a width and a height."""
    low = np.maximum(box[:2] - box[2:4] / 2, others[:, :2] - others[:, 2:4] / 2)
    high = np.minimum(box[:2] + box[2:4] / 2, others[:, :2] + others[:, 2:4] / 2)
    shared = (high - low).clip(0).prod(1)
    return shared / (box[2:4].prod() + others[:, 2:4].prod(1) - shared + 1e-9)


def faces(output: np.ndarray) -> np.ndarray:
    """Each face's box and confidence, after non-maximum suppression."""
    rows = np.column_stack([output[0, :4].T, output[0, FACE_ROWS].max(0)])
    rows, kept = rows[rows[:, 4] >= CONFIDENT - SLACK], []
    rows = rows[np.argsort(-rows[:, 4], kind="stable")]
    while len(rows):
        kept.append(rows[0])
        rows = rows[1:][overlap(rows[0], rows[1:]) < 0.45]
    return np.reshape(kept, (-1, 5))


def detection_f1(want: list[Any], got: list[Any]) -> float:
    """A confident detection holds if the other model has a box over it, about as confident."""

    def held(these: list[Any], those: list[Any]) -> float:
        found = [
            ((overlap(row, others) >= 0.5) & (abs(others[:, 4] - row[4]) <= SLACK)).any()
            for rows, others in zip(these, those, strict=True)
            for row in rows[rows[:, 4] >= CONFIDENT]
        ]
        return float(np.mean(found or [0]))

    recall, precision = held(want, got), held(got, want)
    return 2 * recall * precision / (recall + precision or 1)


def characters(output: np.ndarray) -> list[int]:
    """Greedy CTC decoding, where class 0 is the blank. Spaces do not count."""
    best = output[0].argmax(-1)
    return best[(best != 0) & (np.diff(best, prepend=0) != 0) & (best != SPACE)].tolist()


def equal(want: list[Any], got: list[Any]) -> float:
    return float(np.mean([a == b for a, b in zip(want, got, strict=True)]))


class Model(NamedTuple):
    input_name: str
    pictures: Callable[[Path, str], list[Image.Image]]
    #: From pixels of 0 to 255 to the input.
    scale: Callable[[np.ndarray], np.ndarray]
    #: From the output to what a user sees.
    decode: Callable[[np.ndarray], Any]
    agreement: Callable[[list[Any], list[Any]], float]


MODELS = {
    "yolov8n": Model("images", people, lambda x: x / 255, faces, detection_f1),
    "efficientnet": Model("image", photos, lambda x: (x - 127) / 128, np.argmax, equal),
    "ppocr": Model("x", lines, lambda x: x / 127.5 - 1, characters, equal),
}


def feeds(data: Path, name: str, part: str) -> Iterator[dict[str, np.ndarray]]:
    model = MODELS[name]
    for picture in model.pictures(data, part):
        pixels = np.ascontiguousarray(np.asarray(picture).transpose(2, 0, 1)[None], np.float32)
        yield {model.input_name: model.scale(pixels)}
