"""Images are prepared as the user or the model says, and otherwise refused."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto as T
from PIL import Image

import nc_onnx
from nc_onnx.cli import main
from nc_onnx.data import ImageFolder
from nc_onnx.errors import DataError
from nc_onnx.graph.source import Source
from tests.data.test_data import load, model_of
from tests.models.written import written

FREE = {"x": ["N", 3, "H", "W"]}
FIXED = {"x": ["N", 3, 8, 8]}
COLOUR = np.array([255, 102, 51])
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


@pytest.fixture
def photo(tmp_path):
    """20 x 40 pixels of one colour, with black in the outer eighths."""
    pixels = np.zeros((20, 40, 3), np.uint8)
    pixels[:, 5:35] = COLOUR
    (tmp_path / "photos").mkdir()
    Image.fromarray(pixels).save(tmp_path / "photos/a.png")
    return tmp_path / "photos"


def by_config(data, folder, config, inputs=FREE, model_name="model.onnx"):
    (folder / "preprocessor_config.json").write_text(json.dumps(config))
    return load(data, model_of(inputs), source=Source(path=str(folder / model_name)))[0]


def by_metadata(data, inputs=FREE, **metadata):
    model = model_of(inputs)
    model.metadata_props.update({"author": "Ultralytics", "imgsz": "[16, 16]", **metadata})
    return load(data, model)[0]["x"][0]


def test_without_a_source_the_error_names_the_presets(photo):
    with pytest.raises(DataError, match=r"--pixels.*imagenet.*0\.\.1, -1\.\.1 or 0\.\.255"):
        load(photo, model_of(FIXED))
    with pytest.raises(DataError, match="--pixels"):
        load(ImageFolder(photo, size=8), model_of(FREE))


@pytest.mark.parametrize(
    ("pixels", "want"),
    [
        ("ImageNet", (COLOUR / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]),
        ("0..1", COLOUR / 255),
        ("-1..1", COLOUR / 127.5 - 1),
        ("0..255", COLOUR),
    ],
)
def test_presets(photo, pixels, want):
    samples = load(ImageFolder(photo, pixels=pixels), model_of(FIXED))
    np.testing.assert_allclose(samples[0]["x"][0, :, 4, 4], want, atol=1e-5)
    assert not samples.notices


def test_free_sides_need_a_size_unless_one_side_sets_the_other(photo):
    data = ImageFolder(photo, pixels="0..1")
    with pytest.raises(DataError, match="--resize"):
        load(data, model_of(FREE))
    assert load(data, model_of({"x": ["N", 3, 10, "W"]}))[0]["x"].shape == (1, 3, 10, 20)


def test_integer_inputs_take_raw_pixels_or_nothing(photo):
    raw = model_of({"x": (T.UINT8, FIXED["x"])})
    assert load(photo, raw)[0]["x"][0, :, 4, 4].tolist() == COLOUR.tolist()
    with pytest.raises(DataError, match="raw pixels"):
        load(ImageFolder(photo, pixels="imagenet"), raw)
    with pytest.raises(DataError, match="int8"):
        load(photo, model_of({"x": (T.INT8, FIXED["x"])}))


@pytest.mark.parametrize(
    ("config", "shape", "has_edges"),
    [
        ({"size": 10}, (10, 10), True),
        ({"do_resize": False}, (20, 40), True),
        ({"size": {"shortest_edge": 10}}, (10, 20), True),
        ({"size": {"shortest_edge": 10, "longest_edge": 16}}, (8, 16), True),
        ({"size": {"max_height": 30, "max_width": 30}}, (15, 30), True),
        ({"image_processor_type": "CLIPImageProcessor", "size": 10, "crop_size": 8}, (8, 8), False),
        ({"feature_extractor_type": "ConvNextFeatureExtractor", "size": 14}, (14, 14), False),
    ],
)
def test_the_config_sets_the_geometry_and_the_scale(photo, tmp_path, config, shape, has_edges):
    (x,) = by_config(photo, tmp_path, {**HALVES, **config})["x"]
    assert x.shape[1:] == shape and (x[0, 0, 0] < 0) == has_edges
    np.testing.assert_allclose(x[:, 4, shape[1] // 2], COLOUR / 127.5 - 1, atol=1e-5)


def test_the_config_sets_the_order_of_channels(photo, tmp_path):
    config = {"image_processor_type": "MobileViTImageProcessor", "size": 10, "crop_size": 8}
    x = by_config(photo, tmp_path, config)["x"]
    np.testing.assert_allclose(x[0, :, 4, 4], COLOUR[::-1] / 255, atol=1e-6)


@pytest.mark.parametrize("mask_sides", [("H", "W"), (5, 5)])
def test_padding_is_zero_after_scaling_and_is_masked(photo, tmp_path, mask_sides):
    sizes = {"size": {"max_height": 16, "max_width": 16}, "pad_size": {"height": 20, "width": 20}}
    inputs = {**FREE, "pixel_mask": (T.INT64, ["N", *mask_sides])}
    config = {"image_processor_type": "DetrImageProcessor", **sizes}
    feed = by_config(photo, tmp_path, config, inputs)
    is_image = np.outer(np.arange(20) < 8, np.arange(20) < 16)
    np.testing.assert_array_equal(feed["x"][0, 0] != 0, is_image)
    step = 4 if mask_sides == (5, 5) else 1
    np.testing.assert_array_equal(feed["pixel_mask"][0], is_image[::step, ::step])


def test_the_config_is_sought_above_an_onnx_folder_only(photo, tmp_path):
    config = {**HALVES, "size": 16}
    assert by_config(photo, tmp_path, config, model_name="onnx/model.onnx")["x"].min() == -1
    with pytest.raises(DataError, match="Nothing says"):
        by_config(photo, tmp_path, config, model_name="other/model.onnx")


def test_the_user_overrides_the_config(photo, tmp_path):
    x = by_config(ImageFolder(photo, size=16), tmp_path, {**HALVES, "size": 8})["x"]
    assert x.shape[2:] == (16, 16) and x.min() == -1
    stated = ImageFolder(photo, pixels="0..255")
    assert by_config(stated, tmp_path, {"do_thumbnail": True}, FIXED)["x"].max() == 255


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({**HALVES, "size": 8, "do_thumbnail": True}, "'do_thumbnail' is not known.*--pixels"),
        ({"image_processor_type": "DonutImageProcessor"}, "DonutImageProcessor are not known"),
        ({"size": 8}, "no 'image_mean'"),
        ({**HALVES, "size": {"longest_edge": 8}}, "of 'size'"),
        ({**HALVES, "size": "big"}, "of 'size'"),
        ({**HALVES, "size": 8, "resample": 9}, "of 'resample'"),
        ({**HALVES, "size": 8, "image_std": 0}, "of 'image_std'"),
        ({**HALVES, "size": 8, "image_std": [1, 1]}, "2 std values"),
        ({**HALVES, "size": 9}, "9 x 9 pixels.*--resize"),
        ({**HALVES, "size": 10**6}, "limit"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(photo, tmp_path, config, message):
    with pytest.raises(DataError, match=message):
        by_config(photo, tmp_path, config, FIXED)


def test_ultralytics_detectors_are_letterboxed(photo):
    x = by_metadata(photo, task="detect")
    assert x.shape == (3, 16, 16)
    np.testing.assert_allclose(x[:, [0, 3, 12, 15]], 114 / 255)
    np.testing.assert_allclose(x[:, [4, 11], 8].T, [COLOUR / 255] * 2)
    assert by_metadata(photo, FIXED, task="pose").shape == (3, 8, 8)


def test_other_ultralytics_models_are_cropped_or_stretched(photo):
    np.testing.assert_allclose(by_metadata(photo, task="classify")[:, 0, 0], COLOUR / 255)
    stretched = by_metadata(photo, task="detect", head="RTDETRDecoder")
    np.testing.assert_allclose(stretched[:, 0, [0, 8]].T, [[0, 0, 0], COLOUR / 255])
    for metadata in ({"task": "juggle"}, {"task": "detect", "imgsz": "big"}):
        with pytest.raises(DataError, match=r"Ultralytics.*--pixels"):
            by_metadata(photo, **metadata)


@pytest.fixture
def model_file(tmp_path):
    proto, _ = written(
        "(float[N,3,8,8] x) => (float[N,8,8,8] y) { y = Conv(x, w) }", w=(8, 3, 1, 1)
    )
    onnx.save(proto, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def input_range(file):
    """The width of the range that a statically quantized model gives to its input."""
    (reader,) = ir.load(file).graph.inputs[0].consumers()
    return 255 * reader.inputs[1].const_value.numpy().item()


@pytest.mark.parametrize(("pixels", "width"), [("-1..1", 2), ("0..255", 255)])
def test_the_flag_and_the_job_file_select_a_preset(photo, model_file, tmp_path, pixels, width):
    command = ["quantize", model_file, "-o", tmp_path / "a.onnx", "--algo", "static_quant"]
    assert main([*map(str, command), "--data", str(photo)]) == 1
    assert main([*map(str, command), "--data", str(photo), "--pixels", pixels]) == 0
    task = {"input": "model.onnx", "output": "b.onnx", "data": "photos", "pixels": pixels}
    (tmp_path / "job.json").write_text(json.dumps({"algo": "static_quant", "models": [task]}))
    assert main(["job", str(tmp_path / "job.json")]) == 0
    for name in ("a.onnx", "b.onnx"):
        assert input_range(tmp_path / name) == pytest.approx(width, rel=0.05)


@pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning")
def test_quantize_finds_the_config_beside_the_model(photo, model_file, tmp_path):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({**HALVES, "size": 8}))
    nc_onnx.quantize(model_file, tmp_path / "a.onnx", "static_quant", data=photo)
    assert input_range(tmp_path / "a.onnx") == pytest.approx(2, rel=0.05)


def by_timm(photo, inputs=FREE, **settings):
    stated = {"input_size": [3, 10, 10], "mean": [0.5] * 3, "std": [0.25] * 3, **settings}
    (photo.parent / "config.json").write_text(json.dumps({"pretrained_cfg": stated}))
    source = Source(path=str(photo.parent / "onnx/model.onnx"))
    return load(photo, model_of(inputs), source=source)[0]["x"][0]


def test_a_model_of_timm_gets_its_own_crop_and_scaling(photo):
    colour = (COLOUR / 255 - 0.5) / 0.25
    # The crop leaves out the black sides, which squashing keeps.
    cropped = by_timm(photo, crop_pct=0.5)
    np.testing.assert_allclose(cropped.T, np.broadcast_to(colour, (10, 10, 3)), atol=1e-5)
    squashed = by_timm(photo, crop_pct=1, crop_mode="squash", interpolation="nearest")
    np.testing.assert_allclose(squashed[:, 0, [0, 5]].T, [[-2] * 3, colour], atol=1e-5)
    assert by_timm(photo, FIXED).shape == (3, 8, 8)


@pytest.mark.parametrize(
    "settings", [{"crop_mode": "border"}, {"interpolation": "random"}, {"input_size": [224]}]
)
def test_an_unknown_step_of_timm_is_refused(photo, settings):
    with pytest.raises(DataError, match=rf"config\.json: .*'{next(iter(settings))}'.*--pixels"):
        by_timm(photo, **settings)
