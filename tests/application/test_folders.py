"""A folder in, a folder out."""

import json
import os
import pickle

import numpy as np
import onnx
import pytest

import nc_onnx
from nc_onnx.cli import main
from nc_onnx.run import folder_output as folders
from tests.models import applications as apps
from tests.models.applications import build, linear, normal, session, weight

PLAIN = "g (float[b, 64] x) => (float[b, 64] y) { y = Relu(x) }"


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def integers(path):
    tensors = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    return [array for array in tensors if array.dtype.kind in "iu" and array.size > 1000]


def db(want, got):
    return 10 * np.log10((want**2).sum() / ((want - got) ** 2).sum())


def closeness(source, out, name, feed):
    return db(*(session(folder / name).run(None, feed)[0] for folder in (source, out)))


@pytest.fixture
def source(tmp_path):
    (root := tmp_path / "float").joinpath("onnx").mkdir(parents=True)
    onnx.save(linear(0), root / "a.onnx")
    onnx.save(linear(1), root / "onnx/b.onnx", save_as_external_data=True, location="b.onnx_data")
    onnx.save(build(PLAIN), root / "onnx/plain.onnx")
    (root / "config.json").write_text("{}")
    return root


def test_the_output_has_the_same_files_and_one_report(source, tmp_path, capsys):
    before, out, x = contents(source), tmp_path / "out", normal(0, 32, 64)
    np.save(data := tmp_path / "x.npy", x)
    command = ["quantize", source, "-o", out, "--data", data, "--report", tmp_path / "r.json"]
    assert main(list(map(str, command))) == 0
    after, report = contents(out), nc_onnx.Report.load(tmp_path / "r.json")
    assert contents(source) == before and after.keys() == before.keys()
    assert [name for name in after if after[name] == before[name]] in (
        ["config.json", "onnx/plain.onnx"],
        ["onnx/plain.onnx", "config.json"],
    )
    assert min(closeness(source, out, name, {"x": x}) for name in ("a.onnx", "onnx/b.onnx")) > 30
    assert list(report.parts) == ["a.onnx", "onnx/b.onnx", "onnx/plain.onnx"]
    assert report.quantized_bytes == sum(map(len, after.values())) - 2 and report.shrink > 2.5
    assert report.verdict == "accurate" and report.parts["a.onnx"].layer_errors
    assert "onnx/b.onnx, alone, is accurate" in report.to_html()
    assert "onnx/b.onnx" in capsys.readouterr().out


def test_a_result_is_saved_later_and_has_parts_in_place_of_a_model(source, tmp_path):
    result = nc_onnx.quantize(source)
    result.save(tmp_path / "later")
    nc_onnx.quantize(source, tmp_path / "now")
    assert contents(tmp_path / "later") == contents(tmp_path / "now")
    assert result.report.verdict == "unverified"
    assert result.parts["a.onnx"].model == onnx.load(result.parts["a.onnx"].path)
    assert pickle.loads(pickle.dumps(result)).parts["a.onnx"].model == result.parts["a.onnx"].model
    with pytest.raises(nc_onnx.ConfigError, match="parts"):
        _ = result.model


@pytest.mark.parametrize("system", ["linux", "other"])
def test_an_earlier_output_survives_a_failure_and_is_replaced_by_a_success(
    source, tmp_path, monkeypatch, system
):
    monkeypatch.setattr(folders, "_CAN_EXCHANGE", folders._CAN_EXCHANGE and system == "linux")
    nc_onnx.quantize(source, out := tmp_path / "out", external_data=True)
    earlier = contents(out)
    onnx.save(
        build(PLAIN.replace("Relu(x)", "MatMul(x, W)"), W=weight(0) * np.nan), source / "z.onnx"
    )
    with pytest.raises(nc_onnx.ModelError, match=r"z\.onnx"):
        nc_onnx.quantize(source, out, {"rtn": {"weight_bits": 4}})
    assert contents(out) == earlier
    (source / "z.onnx").unlink()
    nc_onnx.quantize(source, out, {"rtn": {"weight_bits": 4}})
    assert contents(out).keys() == contents(source).keys()
    assert contents(out)["a.onnx"] != earlier["a.onnx"]
    assert sorted(os.listdir(tmp_path)) == ["float", "out"]


def test_outputs_that_would_lose_files_are_refused(source, tmp_path):
    (mine := tmp_path / "mine").mkdir()
    (mine / "notes.txt").write_text("keep")
    cases = {
        mine: "notes.txt",
        source: "overlaps",
        source / "int8": "overlaps",
        tmp_path: "overlaps",
    }
    for output, cause in {**cases, mine / "notes.txt": "is a file"}.items():
        with pytest.raises(nc_onnx.OutputError, match=cause):
            nc_onnx.quantize(source, output)
    for report in (source / "config.json", tmp_path / "out/config.json"):
        assert main(["quantize", str(source), "-o", str(tmp_path / "out"), "--report", str(report)])
    assert (mine / "notes.txt").read_text() == "keep" and not (tmp_path / "out").exists()


def test_folders_that_cannot_be_quantized_say_why(source, tmp_path):
    (source / "loop").symlink_to(source)
    with pytest.raises(nc_onnx.ModelError, match="links to a folder that holds it"):
        nc_onnx.quantize(source)
    (source / "loop").unlink()
    with pytest.raises(nc_onnx.DataError, match=r"fit no model.*a\.onnx"):
        nc_onnx.quantize(source, data=normal(0, 4, 7))
    with pytest.raises(nc_onnx.ConfigError, match=r"Did you mean 'onnx/b\.onnx'"):
        nc_onnx.quantize(source, data={"onnx/c.onnx": normal(0, 4, 64)})
    (empty := tmp_path / "empty").mkdir()
    with pytest.raises(nc_onnx.ModelError, match=r"no \.onnx file"):
        nc_onnx.quantize(empty)
    onnx.save(build(PLAIN), empty / "plain.onnx")
    with pytest.raises(nc_onnx.NothingToQuantizeError):
        nc_onnx.quantize(empty)


def test_a_snapshot_of_the_hugging_face_cache_gives_real_files(source, tmp_path):
    snapshot, blobs = tmp_path / "repo/snapshots/abc", tmp_path / "repo/blobs"
    blobs.mkdir(parents=True)
    for number, (name, content) in enumerate(contents(source).items()):
        (blobs / str(number)).write_bytes(content)
        (link := snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(blobs / str(number), link.parent))
    nc_onnx.quantize(snapshot, tmp_path / "out")
    nc_onnx.quantize(source, tmp_path / "plain")
    assert contents(tmp_path / "out") == contents(tmp_path / "plain")
    assert not any(file.is_symlink() for file in (tmp_path / "out").rglob("*"))


def test_a_selector_need_match_in_one_file_only(tmp_path):
    source, out = apps.export(tmp_path / "float"), tmp_path / "out"
    report = nc_onnx.quantize(source, out, nc_onnx.RTNConfig(nodes_to_exclude=["p_node"])).report
    assert [x.name for x in report.parts[apps.DECODER].layers if x.form == "fp32"] == ["p_node"]
    with pytest.raises(nc_onnx.ConfigError, match="matches no node"):
        nc_onnx.quantize(source, out, nc_onnx.RTNConfig(nodes_to_exclude=["nowhere"]))


@pytest.mark.parametrize("second_has_data", [True, False])
@pytest.mark.parametrize("config", [None, "gptq", "awq", "static_quant", "smooth_quant"])
def test_a_shared_weight_gets_the_same_integers_in_each_file(tmp_path, config, second_has_data):
    (source := tmp_path / "float").mkdir()
    text = "g (float[b, 64] x) => (float[b, 64] y) { a = %s(x) y = MatMul(a, W) }"
    loud = np.geomspace(0.05, 20, 64, dtype=np.float32)
    data = {"a.onnx": normal(1, 64, 64) * loud, "b.onnx": normal(2, 64, 64) * loud * 0.9}
    for name, op_type in zip(data, ("Softplus", "Relu"), strict=True):
        onnx.save(build(text % op_type, W=weight(0)), source / name)
    given = data if second_has_data else {"a.onnx": data["a.onnx"]}
    # At this tolerance, no layer of either file is raised.
    out = tmp_path / "out"
    report = nc_onnx.quantize(source, out, config, data=given, tolerance=0.2).report
    first, second = (integers(out / name)[0] for name in data)
    assert np.array_equal(first, second) or np.array_equal(first, second.T)
    assert min(closeness(source, out, name, {"x": x}) for name, x in data.items()) > 18
    assert any("b.onnx got no samples" in text for text in report.warnings) != second_has_data


def test_a_table_takes_the_integers_of_the_head_that_it_is_tied_to_in_another_file(tmp_path):
    (source := tmp_path / "float").mkdir()
    start, table = (
        "g (int64[b, t] ids) => (float[b, t, n] y) { e = Gather(E, ids) ",
        normal(0, 2000, 64),
    )
    head = build(
        start + "h = MatMul(e, A) T = Transpose(E) y = MatMul(h, T) }", E=table, A=weight(1)
    )
    onnx.save(head, source / "decoder.onnx")
    onnx.save(build(start + "y = Neg(e) }", E=table), source / "encoder.onnx")
    nc_onnx.quantize(source, out := tmp_path / "out")
    tables = [max(integers(out / name), key=np.size) for name in ("decoder.onnx", "encoder.onnx")]
    np.testing.assert_array_equal(*(each.ravel() for each in tables))
    assert closeness(source, out, "encoder.onnx", {"ids": np.arange(2000)[None]}) > 35


def test_compare_pairs_files_by_name(source, tmp_path):
    nc_onnx.quantize(source, out := tmp_path / "out")
    assert nc_onnx.compare(source, out, data=normal(0, 32, 64)).verdict == "accurate"
    onnx.save(linear(5), out / "a.onnx")
    (out / "onnx/plain.onnx").unlink()
    report = nc_onnx.compare(source, out, data=normal(0, 32, 64))
    assert report.verdict == "inaccurate" and report.reason.startswith("a.onnx")
    assert "plain.onnx is not in" in report.unchecked[0]
    with pytest.raises(nc_onnx.ModelError, match="folder"):
        nc_onnx.compare(source, out / "a.onnx")


def test_a_stated_kind_need_be_an_output_of_one_file_only(source):
    onnx.save(linear(2, result="scores"), source / "c.onnx")
    report = nc_onnx.quantize(
        source, data=normal(0, 32, 64), output_kinds={"scores": "logits"}
    ).report
    assert report.parts["c.onnx"].checks[0].findings[0].kind == "logits"
    with pytest.raises(nc_onnx.ConfigError, match="Did you mean 'scores'"):
        nc_onnx.quantize(source, output_kinds={"score": "logits"})


def test_info_describes_each_model(source, capsys):
    assert main(["info", str(source), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert [part["float_weights"] for part in facts["parts"].values()] == [4096, 4096, 0]
    assert "config.json" in facts["other_files"]
