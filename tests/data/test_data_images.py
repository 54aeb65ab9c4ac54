"""Images of unusual depth or transparency, and folders that hold more than images."""

import numpy as np
import pytest
from onnx import TensorProto as T
from PIL import Image, features

from nc_onnx.data import ImageFolder
from tests.data.test_data import joined, load, model_of

GREY = model_of({"x": ["N", 1, 2, 2]})
SHADES = np.array([[0, 0.2], [0.6, 1]])


def save(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path)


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
    samples = load(tmp_path, GREY)
    np.testing.assert_allclose(joined(samples)[:, 0], [SHADES / 5, SHADES], atol=0.004)
    assert told(samples, f"{white} was taken as white")
    halved = load(ImageFolder(tmp_path, max_value=2 * white), GREY)
    assert joined(halved).max() == pytest.approx(0.5)


@pytest.mark.parametrize(("dtype", "top"), [(T.UINT8, 255), (T.UINT16, 4095)])
def test_an_integer_input_gets_as_much_depth_as_it_holds(tmp_path, dtype, top):
    save(tmp_path / "scan.png", (SHADES * 4095).astype(np.uint16))
    pixels = joined(load(tmp_path, model_of({"x": (dtype, ["N", 2, 2, 3])})))
    assert pixels[0, 1, 1].tolist() == [top] * 3


@pytest.mark.parametrize(("ink", "wanted"), [(0, 1 - SHADES), (255, SHADES)])
@pytest.mark.parametrize("channels", [2, 4])
def test_ink_on_a_transparent_ground_stays_visible(tmp_path, ink, wanted, channels):
    pixels = np.full((2, 2, channels), ink, np.uint8)
    pixels[..., -1] = SHADES * 255
    save(tmp_path / "ink.png", pixels)
    samples = load(tmp_path, GREY)
    np.testing.assert_allclose(samples[0]["x"][0, 0], wanted, atol=0.005)
    assert told(samples, "ground")


def test_a_folder_of_black_images_is_pointed_out(tmp_path):
    save(tmp_path / "0.png", np.full((2, 2, 3), 15, np.uint8))
    assert told(load(tmp_path, GREY), "nearly black")
    save(tmp_path / "1.png", np.full((2, 2, 3), 99, np.uint8))
    assert not told(load(tmp_path, GREY), "nearly black")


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
    samples = load(tmp_path, GREY)
    assert len(samples) == count and told(samples, notice)


def test_linked_subfolders_are_read_once_and_rare_suffixes_too(tmp_path):
    suffixes = ["png", "jfif", *["avif"] * features.check("avif")]
    for suffix in suffixes:
        save(tmp_path / f"elsewhere/a.{suffix}", np.full((2, 2, 3), 99, np.uint8))
    save(tmp_path / "neighbour.png", np.zeros((2, 2), np.uint8))
    (tmp_path / "data").mkdir()
    for name, target in {"day": "../elsewhere", "again": "day", "up": "..", "self": "."}.items():
        (tmp_path / "data" / name).symlink_to(target)
    samples = load(tmp_path / "data", GREY)
    assert len(samples) == len(suffixes) and not told(samples, "skipped")


def test_images_of_another_number_type_do_not_make_the_rest_black(tmp_path):
    for dtype, white in [("float32", 1), ("uint16", 4095), ("int32", 2**24 - 1)]:
        save(tmp_path / f"{dtype}.tif", (SHADES * white).astype(dtype))
    np.testing.assert_allclose(joined(load(tmp_path, GREY))[:, 0], [SHADES] * 3, atol=0.004)
