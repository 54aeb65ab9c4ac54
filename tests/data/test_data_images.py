"""Images of unusual depth or transparency, and folders that hold more than images."""

import struct
import zlib

import numpy as np
import pytest
from onnx import TensorProto as T
from PIL import Image, features

from nc_onnx.data import ImageFolder
from nc_onnx.errors import DataError
from tests.data.test_data import joined, load, model_of

GREY = model_of({"x": ["N", 1, 2, 2]})
RAW_GREY = model_of({"x": (T.UINT8, ["N", 1, 2, 2])})
SHADES = np.array([[0, 0.2], [0.6, 1]])


def save(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path)


def grey(path, **options):
    return load(ImageFolder(path, pixels="0..1", **options), GREY)


def told(samples, text):
    return any(text in notice for notice in samples.notices)


@pytest.mark.parametrize(
    ("dtype", "white", "suffix"),
    [
        ("float32", 1, "tif"),
        ("float32", 255, "tif"),
        ("uint16", 255, "png"),
        ("uint16", 4095, "png"),
        (">u2", 65535, "tif"),
        ("int32", 4095, "tif"),
        ("int32", 100_000, "tif"),
    ],
)
def test_deep_images_share_one_scale(tmp_path, dtype, white, suffix):
    for index, brightness in enumerate((0.2, 1)):
        save(tmp_path / f"{index}.{suffix}", (SHADES * brightness * white).astype(dtype))
    is_evident = white in (1, 65535)
    if not is_evident:
        with pytest.raises(DataError, match=f"reach {white}.*--max-value"):
            grey(tmp_path)
    samples = grey(tmp_path, max_value=None if is_evident else white)
    np.testing.assert_allclose(joined(samples)[:, 0], [SHADES / 5, SHADES], atol=0.004)
    assert joined(grey(tmp_path, max_value=2 * white)).max() == pytest.approx(0.5)


def save_deep_colour(path, white):
    """Pillow cannot write a PNG with 16 bits in each colour."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    pixels = np.repeat(SHADES * white, 3, -1).astype(">u2")
    header = b"IHDR" + struct.pack(">IIBBBBB", 2, 2, 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT" + rows) + chunk(b"IEND"))


def test_deep_colour_is_read_only_if_its_top_bits_hold_the_picture(tmp_path):
    save_deep_colour(tmp_path / "a.png", 65535)
    np.testing.assert_allclose(grey(tmp_path)[0]["x"][0, 0], SHADES, atol=0.004)
    save_deep_colour(tmp_path / "a.png", 4095)
    for max_value in (None, 4095):
        with pytest.raises(DataError, match="only the top 8"):
            grey(tmp_path, max_value=max_value)


@pytest.mark.parametrize(("dtype", "white", "top"), [(T.UINT8, 4095, 255), (T.UINT16, None, 4095)])
def test_an_integer_input_gets_as_much_depth_as_it_holds(tmp_path, dtype, white, top):
    save(tmp_path / "scan.png", (SHADES * 4095).astype(np.uint16))
    model = model_of({"x": (dtype, ["N", 2, 2, 3])})
    pixels = joined(load(ImageFolder(tmp_path, max_value=white), model))
    assert pixels[0, 1, 1].tolist() == [top] * 3


@pytest.mark.parametrize(("ink", "wanted"), [(0, 1 - SHADES), (255, SHADES)])
@pytest.mark.parametrize("channels", [2, 4])
def test_ink_on_a_transparent_ground_stays_visible(tmp_path, ink, wanted, channels):
    pixels = np.full((2, 2, channels), ink, np.uint8)
    pixels[..., -1] = SHADES * 255
    save(tmp_path / "ink.png", pixels)
    samples = grey(tmp_path)
    np.testing.assert_allclose(samples[0]["x"][0, 0], wanted, atol=0.005)
    assert told(samples, "ground")


@pytest.mark.parametrize(
    ("shape", "count", "notice"),
    [
        ((1, 2, 2), 3, "3 images, 2 other files skipped (extra.npy, notes.txt)"),
        ((30,), 3, "3 images, 2 other files skipped"),
        ((9, 1, 2, 2), 9, "1 array file, 4 other files skipped"),
    ],
)
def test_of_images_and_arrays_those_with_more_samples_are_read(tmp_path, shape, count, notice):
    for index in range(3):
        save(tmp_path / f"{index}.png", np.full((2, 2), 99, np.uint8))
    np.save(tmp_path / "extra.npy", np.ones(shape))
    (tmp_path / "notes.txt").touch()
    samples = load(tmp_path, RAW_GREY)
    assert len(samples) == count and told(samples, notice)


def test_images_without_preprocessing_do_not_give_way_to_their_mean(tmp_path):
    for index in range(3):
        save(tmp_path / f"{index}.png", np.full((2, 2), 99, np.uint8))
    np.save(tmp_path / "mean.npy", np.ones((1, 2, 2)))
    with pytest.raises(DataError, match="--pixels"):
        load(tmp_path, GREY)


def test_linked_subfolders_are_read_once_and_rare_suffixes_too(tmp_path):
    suffixes = ["png", "jfif", *["avif"] * features.check("avif")]
    for suffix in suffixes:
        save(tmp_path / f"elsewhere/a.{suffix}", np.full((2, 2, 3), 99, np.uint8))
    save(tmp_path / "neighbour.png", np.zeros((2, 2), np.uint8))
    (tmp_path / "data").mkdir()
    for name, target in {"day": "../elsewhere", "again": "day", "up": "..", "self": "."}.items():
        (tmp_path / "data" / name).symlink_to(target)
    samples = grey(tmp_path / "data")
    assert len(samples) == len(suffixes) and not told(samples, "skipped")


def test_images_of_another_number_type_do_not_make_the_rest_black(tmp_path):
    for dtype, white in [("float32", 1), ("uint16", 65535)]:
        save(tmp_path / f"{dtype}.tif", (SHADES * white).astype(dtype))
    np.testing.assert_allclose(joined(grey(tmp_path))[:, 0], [SHADES] * 2, atol=0.004)
