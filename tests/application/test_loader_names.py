"""A folder's variants are set aside, and the result lies where each loader looks for it."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import nc_onnx
from nc_onnx.hub import find_variants
from nc_onnx.run import result
from tests.application.test_folders import contents, db
from tests.models.applications import build, linear, normal, session, weight

X = normal(0, 32, 64)
HALF = """g (float[b, 64] x) => (float[b, 64] y) {
    h = Cast <to=10> (x) p = MatMul(h, W) y = Cast <to=1> (p) }"""
DEEP = """g (float[b, 64] x) => (float[b, 64] y) {
    a = MatMul(x, A) b = Tanh(a) c = MatMul(b, B) d = Tanh(c) y = MatMul(d, C) }"""


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.makedirs("in/onnx")
    onnx.save(linear(), "in/onnx/model.onnx")
    write_config()


def write_config(**section):
    config = {"model_type": "bert", **({"transformers.js_config": section} if section else {})}
    Path("in/config.json").write_text(json.dumps(config))


def add_variants():
    half = build(HALF, W=weight(0).astype(np.float16))
    onnx.save(half, "in/onnx/model_fp16.onnx", save_as_external_data=True, location="half.bin")
    for name in ("q4", "quantized"):
        nc_onnx.quantize(linear(), f"in/onnx/model_{name}.onnx", {"rtn": {"weight_bits": 4}})


def as_transformers_js(folder, device, dtype=None):
    """Run the model from the files that transformers.js 4.3 fetches, as in a browser."""
    config = json.loads(Path(folder, "config.json").read_text()).get("transformers.js_config", {})
    config |= config.get("device_config", {}).get(device, {})
    dtype = dtype or config.get("dtype") or ("q8" if device == "wasm" else "fp32")
    dtype = dtype["model"] if isinstance(dtype, dict) else dtype
    name = "model" + {"fp32": "", "q8": "_quantized"}.get(dtype, f"_{dtype}") + ".onnx"
    count = config.get("use_external_data_format") or 0
    count = count.get(name, count.get("model", 0)) if isinstance(count, dict) else count
    shutil.rmtree("fetched", ignore_errors=True)
    os.mkdir("fetched")
    for file in [name, *(f"{name}_data" + f"_{n}" * bool(n) for n in range(count))]:
        shutil.copy(Path(folder, "onnx", file), "fetched")
    return session(Path("fetched", name)).run(None, {"x": X})[0]


def is_the_result(got):
    return np.array_equal(got, session(Path("out/onnx/model.onnx")).run(None, {"x": X})[0])


@pytest.mark.parametrize(
    ("source", "variants", "others"),
    [
        ("model", "model_fp16 model_q4f16 model_O2 model_qint8_arm64 model.int8", "model_large"),
        ("decoder_model", "decoder_model_bnb4", "decoder_model_merged encoder_model_q4"),
        ("a/model_fp16", "a/model_q4 a/model_quantized", "b/model_q4 a/model_fp16_head"),
        ("cpu-fp32/model", "cpu-int4-rtn-block-32/model cpu-fp16/model", "cpu-fp32/model_2"),
        ("model", "fp16/model", "model_fp32 faq4"),
        ("model_q4", "", "model_q8 model_int8"),
    ],
)
def test_variants_are_told_by_their_names(source, variants, others):
    names = [f"{name}.onnx" for name in f"{variants} {others} {source}".split()]
    assert find_variants(names) == {f"{name}.onnx": f"{source}.onnx" for name in variants.split()}


def test_only_the_float_model_is_quantized_and_shipped():
    add_variants()
    Path("in/onnx/model_int8.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    onnx.save(linear(1), "in/onnx/model_q2.onnx")  # The second quarter's, and no variant.
    report = nc_onnx.quantize("in", "out", data=X).report
    assert list(report.parts) == ["onnx/model.onnx", "onnx/model_q2.onnx"]
    assert sorted(os.listdir("out/onnx")) == ["model.onnx", "model_q2.onnx"]
    assert report.left_out["onnx/half.bin"] == "a variant of onnx/model.onnx"
    assert report.verdict == nc_onnx.compare("in", "out", data=X).verdict == "accurate"
    assert is_the_result(as_transformers_js("out", "wasm"))


def test_a_variant_that_the_program_ran_or_the_data_name_stays():
    add_variants()
    with nc_onnx.record("calls"):
        for name in ("model", "model_q4"):
            session(Path(f"in/onnx/{name}.onnx")).run(None, {"x": X})
    nc_onnx.quantize("in", "out", data="calls")
    assert contents(Path("out"))["onnx/model_q4.onnx"] == contents(Path("in"))["onnx/model_q4.onnx"]
    result = nc_onnx.quantize("in", data={"onnx/model_fp16.onnx": X})
    assert list(result.parts) == ["onnx/model.onnx", "onnx/model_fp16.onnx"]


@pytest.mark.parametrize("external_data", [None, True])
@pytest.mark.parametrize("target", ["cpu", "web"])
@pytest.mark.parametrize("has_variants", [False, True])
def test_transformers_js_loads_the_result_on_any_device(has_variants, target, external_data):
    if has_variants:
        add_variants()
        on_gpu = {"dtype": "fp16", "use_external_data_format": 3}
        write_config(dtype="q4", use_external_data_format=True, device_config={"webgpu": on_gpu})
    os.chmod("in/config.json", 0o444)
    for _ in range(2):
        nc_onnx.quantize("in", "out", target=target, external_data=external_data)
    assert all(is_the_result(as_transformers_js("out", each)) for each in ("cpu", "wasm", "webgpu"))
    assert db(X @ weight(0), as_transformers_js("out", "wasm")) > 30
    if has_variants or target == "web":
        assert is_the_result(as_transformers_js("out", "cpu", "q8"))
    assert os.stat("out/config.json").st_mode == os.stat("in/config.json").st_mode


def test_large_data_is_split_into_chunks_that_a_browser_can_hold(monkeypatch):
    weights = {"A": weight(0, 64, 1024), "B": weight(1, 1024, 128), "C": weight(2, 128, 1024)}
    model = build(DEEP.replace("float[b, 64] y", "float[b, 1024] y"), **weights)
    want = session(model).run(None, {"x": X})[0]
    onnx.save(model, "in/onnx/model.onnx", save_as_external_data=True, location="model.onnx.data")
    monkeypatch.setattr(result, "CHUNK_BYTES", 200_000)
    report = nc_onnx.quantize("in", "out", target="web").report
    sizes = [file.stat().st_size for file in Path("out/onnx").glob("model.onnx*")]
    assert len(sizes) > 2 and max(sizes) <= 200_000 and report.quantized_bytes == sum(sizes)
    assert db(want, as_transformers_js("out", "wasm")) > 25

    # The next output leaves nothing of this one behind.
    monkeypatch.setattr(result, "CHUNK_BYTES", 10**9)
    nc_onnx.quantize("in", "out")
    assert sorted(os.listdir("out/onnx")) == ["model.onnx", "model.onnx_data"]
    assert db(want, as_transformers_js("out", "wasm")) > 25


def test_a_model_of_the_users_own_is_not_replaced_by_the_alias():
    add_variants()
    nc_onnx.quantize("in", "out")
    shutil.copy("in/onnx/model_q4.onnx", "out/onnx")
    nc_onnx.quantize("in", "out")
    assert os.path.exists("out/onnx/model_q4.onnx")
    os.remove("out/onnx/model_quantized.onnx")
    onnx.save(linear(5), "out/onnx/model_quantized.onnx")
    with pytest.raises(nc_onnx.OutputError, match=r"model_quantized\.onnx"):
        nc_onnx.quantize("in", "out")


def test_a_folder_for_another_loader_keeps_its_config_and_names():
    os.remove("in/onnx/model.onnx")
    onnx.save(linear(), "in/model.onnx", save_as_external_data=True, location="model.onnx.data")
    nc_onnx.quantize("in", "out")
    before, after = contents(Path("in")), contents(Path("out"))
    assert before.keys() == after.keys() and before["config.json"] == after["config.json"]
