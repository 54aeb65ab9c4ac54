"""Images come out as transformers' own processors prepare them."""

import json
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import transformers
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper
from PIL import Image

from nc_onnx.data import load_samples
from nc_onnx.data._processors import PROCESSORS
from nc_onnx.graph.source import Source

SIZES = [(333, 500), (640, 427), (97, 131), (224, 224), (150, 901)]
#: Published files, in the older and the newer spellings.
REPOSITORIES = {
    "google/vit-base-patch16-224": "ViT",
    "microsoft/resnet-50": "ConvNext",
    "facebook/dinov2-small": "Bit",
    "facebook/detr-resnet-50": "Detr",
}
#: optimum holds transformers at release 4, and nc_onnx follows the defaults of release 5.
IS_RELEASE_4 = transformers.__version__.startswith("4.")
CHANGED_IN_RELEASE_5 = {
    "Beit": {"size": 224, "do_center_crop": False},
    "ConvNext": {"resample": 3},
    "MobileViT": {"resample": 3},
    "Pvt": {"resample": 3},
}


def processor_class(name):
    """The one that works with Pillow, which has a name of its own since transformers 5."""
    name += "ImageProcessor"
    return getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)


def model_with(inputs):
    shapes = {"pixel_values": ["N", "C", "H", "W"], "pixel_mask": ["N", "H", "W"]}
    types = {"pixel_values": TensorProto.FLOAT, "pixel_mask": TensorProto.INT64}
    values = [helper.make_tensor_value_info(name, types[name], shapes[name]) for name in inputs]
    return ir.from_proto(helper.make_model(helper.make_graph([], "g", values, [])))


def assert_same_as(processor, folder):
    (folder / "photos").mkdir()
    random = np.random.default_rng(0)
    wanted = []
    for number, size in enumerate(SIZES):
        image = Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8))
        image.save(folder / f"photos/{number}.png")
        prepared = processor(image)
        wanted.append({name: prepared[name] for name in prepared if name.startswith("pixel_")})
    source = Source(path=str(folder / "onnx/model.onnx"))
    samples = load_samples(folder / "photos", model_with(wanted[0]), source=source)
    for feed, want in zip(samples, wanted, strict=True):
        for name, value in want.items():
            np.testing.assert_allclose(feed[name], np.asarray(value), atol=1e-5)


@pytest.mark.parametrize(("repository", "name"), REPOSITORIES.items())
def test_published_files(repository, name, tmp_path):
    hf_hub_download(repository, "preprocessor_config.json", local_dir=tmp_path)
    assert_same_as(processor_class(name).from_pretrained(tmp_path), tmp_path)


@pytest.mark.parametrize("name", PROCESSORS)
def test_files_that_transformers_saves(name, tmp_path):
    processor = processor_class(name)()
    processor.save_pretrained(tmp_path)
    assert_same_as(processor, tmp_path)


@pytest.mark.parametrize("name", PROCESSORS)
def test_defaults_where_the_file_is_silent(name, tmp_path):
    config = {"image_processor_type": f"{name}ImageProcessor"}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    changed = CHANGED_IN_RELEASE_5.get(name, {}) if IS_RELEASE_4 else {}
    assert_same_as(processor_class(name)(**changed), tmp_path)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("CLIP", {"size": 101, "crop_size": 99, "resample": 1}),
        ("CLIP", {"size": 100, "crop_size": 127, "do_normalize": False}),
        ("ConvNext", {"size": 200, "crop_pct": 0.9, "resample": 3}),
        ("Detr", {"size": 200, "max_size": 300}),
        (
            "Detr",
            {
                "size": {"max_height": 90, "max_width": 120},
                "pad_size": {"height": 128, "width": 128},
            },
        ),
        ("DPT", {"size": 140, "keep_aspect_ratio": True, "ensure_multiple_of": 14}),
        ("Sam", {"size": {"longest_edge": 99}, "pad_size": {"height": 99, "width": 101}}),
        ("Yolos", {"size": 200, "max_size": 300}),
        ("ViT", {"do_resize": False, "do_rescale": False, "image_mean": [120, 110, 100]}),
    ],
)
def test_other_settings(name, settings, tmp_path):
    config = {"image_processor_type": f"{name}ImageProcessor", **settings}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    assert_same_as(processor_class(name).from_pretrained(tmp_path), tmp_path)


@pytest.mark.parametrize(
    "settings",
    [{}, {"crop_pct": 0.9, "interpolation": "bilinear"}, {"crop_pct": 0.93, "crop_mode": "squash"}],
)
def test_timm(settings, tmp_path):
    data = pytest.importorskip("timm.data")
    file = Path(hf_hub_download("timm/resnet18.a1_in1k", "config.json", local_dir=tmp_path))
    stated = json.loads(file.read_text())["pretrained_cfg"] | settings
    file.write_text(json.dumps({"pretrained_cfg": stated}))
    transform = data.create_transform(**data.resolve_data_config(pretrained_cfg=stated))
    assert_same_as(lambda image: {"pixel_values": transform(image)[None]}, tmp_path)
