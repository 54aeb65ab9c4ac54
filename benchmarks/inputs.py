"""The models' inputs. Each reader yields the batches of the part "calib" or "eval"."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

from benchmarks.setting import Folders

Feed = dict[str, np.ndarray]
Reader = Callable[[Folders, str], Iterator[Feed]]

IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
PEOPLE = (183, 203, 243, 391, 395, 411, 422, 432, 552, 582, 585)
PEOPLE += (602, 641, 642, 652, 691, 792, 801, 853, 873, 875, 982)
WORDS = ("Platform", "arrival", "North", "ticket", "valid", "until", "March", "Gate")
WORDS += ("weight", "fragile", "Batch", "expires", "keep", "dry", "Exit", "floor")
#: WordPiece's tokens for the start and the end of a text.
FIRST_TOKEN, LAST_TOKEN = 101, 102


def photos(data: Path, part: str, step: int = 1) -> Iterator[Image.Image]:
    files = sorted((data / "imagenet" / part).glob("*.jpg"))
    return (Image.open(file).convert("RGB") for file in files[::step])


def people(data: Path, part: str) -> Iterator[Image.Image]:
    """All the calibration photos; for evaluation, eight views of each of 22 photos of people."""
    if part == "calib":
        return (photo.resize((320, 320)) for photo in photos(data, part))
    chosen = (Image.open(data / "imagenet" / part / f"{n}.jpg").convert("RGB") for n in PEOPLE)
    framed = (ImageOps.expand(photo, border) for photo in chosen for border in (0, 12, 24, 36))
    return (view.resize((320, 320)) for photo in framed for view in (photo, ImageOps.mirror(photo)))


def _written(text: str, height: int, rng: np.random.Generator) -> Image.Image:
    image = Image.new("RGB", (320, 48), tuple(map(int, rng.integers(170, 256, 3))))
    ink = tuple(map(int, rng.integers(0, 90, 3)))
    font = ImageFont.load_default(height)
    ImageDraw.Draw(image).text((int(rng.integers(3, 10)), 24), text, ink, font, anchor="lm")
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 1.3))))
    noisy = pixels + rng.normal(0, rng.uniform(1, 8), pixels.shape)
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def lines(data: Path, part: str) -> list[Image.Image]:
    """Drawn lines of text: 64 for calibration, and 200 others."""
    rng = np.random.default_rng(0)
    drawn = {}
    for name, count in (("calib", 64), ("eval", 200)):
        texts = [
            f"{rng.choice(WORDS)} {rng.integers(10**4)} {rng.choice(WORDS)}" for _ in range(count)
        ]
        drawn[name] = [_written(text, int(rng.integers(24, 30)), rng) for text in texts]
    return drawn[part]


def pixels(
    name: str,
    pictures: Callable[[Path, str], Iterable[Image.Image]],
    mean: float | tuple[float, ...],
    deviation: float | tuple[float, ...],
) -> Reader:
    """Feed one picture at a time to the input `name`. White is 1 before it is normalised."""

    def read(folders: Folders, part: str) -> Iterator[Feed]:
        for picture in pictures(folders.data, part):
            values = np.asarray(picture, np.float32) / 255
            values = (values - np.float32(mean)) / np.float32(deviation)
            yield {name: np.ascontiguousarray(values.transpose(2, 0, 1)[None])}

    return read


def _padded(ids: np.ndarray, has_types: bool) -> Feed:
    """Return the feed for rows of tokens, padded only as far as the longest."""
    ids = np.ascontiguousarray(ids[:, ids.any(0)], np.int64)
    feed = {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64)}
    return feed | {"token_type_ids": np.zeros_like(ids)} if has_types else feed


def sentences(folders: Folders, part: str, has_types: bool = False) -> Iterator[Feed]:
    ids = np.load(folders.data / "sst2" / f"{part}.npz")["ids"]
    return (_padded(ids[start : start + 8], has_types) for start in range(0, len(ids), 8))


def text_batches(folders: Folders, has_types: bool) -> dict[str, list[Feed]]:
    """Return the kinds of batch that a text model is timed on."""
    ids = np.load(folders.data / "sst2" / "eval.npz")["ids"]
    words = ids[~np.isin(ids, (0, FIRST_TOKEN, LAST_TOKEN))]
    by_length = ids[np.argsort((ids != 0).sum(1), kind="stable")]
    middle = len(ids) // 2
    batches = {
        "8 padded": np.split(ids[:24], 3),
        "32 padded": [ids[:32]],
        "32 sorted": [by_length[middle - 16 : middle + 16]],
        "1 sentence": np.split(ids[:8], 8),
        "128 tokens": [np.r_[FIRST_TOKEN, words[:126], LAST_TOKEN][None]],
        "512 tokens": [np.r_[FIRST_TOKEN, words[:510], LAST_TOKEN][None]],
    }
    return {key: [_padded(rows, has_types) for rows in group] for key, group in batches.items()}


def _wikitext(folders: Folders, part: str) -> np.ndarray:
    return np.load(folders.data / "wikitext2" / f"{part}.npz")["ids"].astype(np.int64)


def windows(folders: Folders, part: str) -> Iterator[Feed]:
    """Windows of 256 tokens: 32 for calibration, and 8 others."""
    rows = _wikitext(folders, part)[: 32 if part == "calib" else 8]
    return ({"input_ids": row[None]} for row in rows)


def passages(folders: Folders, part: str) -> Iterator[Feed]:
    """The first 64 tokens of windows, with a mask: 16 for calibration, and 32 others."""
    rows = _wikitext(folders, part)[: 16 if part == "calib" else 32, None, :64]
    return ({"input_ids": row, "attention_mask": np.ones_like(row)} for row in rows)


def exported(name: str, folders: Folders, part: str) -> Iterator[Feed]:
    """Read the inputs that wide_export.py wrote."""
    found: dict[str, Feed] = {}
    with np.load(folders.zoo / "wide" / f"{name}.npz") as arrays:
        for entry in arrays:
            group, index, key = entry.split()
            if group == part:
                found.setdefault(index, {})[key] = np.ascontiguousarray(arrays[entry])
    return iter(found.values())


def encoder_inputs(name: str, folders: Folders, part: str) -> Iterator[Feed]:
    """Read the inputs that speech_export.py wrote."""
    for row in np.load(folders.zoo / f"{name}.{part}.npz").values():
        if name == "whisper":
            yield {"input_features": row[None]}
        else:
            yield {"input_ids": row[None], "attention_mask": np.ones_like(row[None])}
