import errno
import os
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nc_onnx.errors import DataError, MissingFileError, OutputError
from nc_onnx.files import atomic_write, check_writable, read_text
from nc_onnx.graph import saving
from nc_onnx.graph.loading import load_model, model_fingerprint, read_model
from nc_onnx.graph.saving import save_model, serialized_size, to_proto
from tests.models.io_models import linear, model, node, run, save_external, scattered, weight


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("external", [None, True])
def test_round_trip(tmp_path, external):
    proto = scattered()
    onnx.helper.set_model_props(proto, {"labels": "cat,dog"})
    loaded = load_model(proto)
    before = model_fingerprint(loaded)
    for folder in ("a", "b"):
        size = save_model(loaded, tmp_path / folder / "m.onnx", external_data=external)
    files = contents(tmp_path / "a")
    assert files == contents(tmp_path / "b")
    assert (len(files), sum(map(len, files.values()))) == (2 if external else 1, size)
    assert (
        model_fingerprint(loaded) == before == model_fingerprint(load_model(tmp_path / "a/m.onnx"))
    )
    assert onnx.load(tmp_path / "a/m.onnx").metadata_props == proto.metadata_props
    np.testing.assert_array_equal(run(tmp_path / "a/m.onnx"), run(proto))


@settings(derandomize=True, max_examples=80, deadline=None)
@given(
    st.sampled_from(["FLOAT", "FLOAT16", "BFLOAT16", "INT64", "BOOL", "INT4", "UINT4", "INT2"]),
    st.lists(st.sampled_from([0, 1, 3, 67, 129]), max_size=2),
    st.booleans(),
    st.booleans(),
)
def test_any_tensor_survives(tmp_path_factory, dtype, shape, lazy, external):
    dtype = ir.DataType[dtype]
    array = np.random.default_rng(0).integers(0, 2, shape).astype(dtype.numpy()).T
    tensor = ir.Tensor(array, doc_string="about", metadata_props={"k": "v"})
    loaded = load_model(scattered())
    loaded.graph.initializers["unused"].const_value = (
        ir.LazyTensor(lambda: tensor, dtype, tensor.shape) if lazy else tensor
    )
    path = tmp_path_factory.getbasetemp() / "any.onnx"
    save_model(loaded, path, external_data=external)
    whole = to_proto(loaded).SerializeToString()
    assert serialized_size(loaded) == len(whole)
    assert external or path.read_bytes() == whole
    by_onnx = onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[1])
    for found in (by_onnx, load_model(path).graph.initializers["unused"].const_value.numpy()):
        assert (found.dtype, found.shape) == (array.dtype, array.shape)
        np.testing.assert_array_equal(found.astype(float), array.astype(float))


def test_large_models_get_aligned_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "EXTERNAL_DATA_BYTES", 2**20)
    weights = {"small": weight(shape=(301,)), "large": weight(shape=(513, 513))}
    loaded, source = read_model(model([node("Relu", ["x"], ["y"])], weights))
    save_model(loaded, tmp_path / "m.onnx")
    large = onnx.load(tmp_path / "m.onnx", load_external_data=False).graph.initializer[1]
    assert onnx.external_data_helper.ExternalDataInfo(large).offset == 2**16
    del loaded.graph.initializers["large"]
    save_model(loaded, tmp_path / "shrunk/m.onnx", source)
    assert len(contents(tmp_path / "shrunk")) == 2
    monkeypatch.setattr(saving, "MAX_PROTO_BYTES", 10)
    with pytest.raises(OutputError, match="external data"):
        save_model(loaded, tmp_path / "m.onnx", external_data=False)


def test_only_the_old_outputs_own_data_is_removed(tmp_path):
    path = tmp_path / "m.onnx"
    save_model(load_model(linear(1)), path, external_data=True)
    path.rename(tmp_path / "kept.onnx")
    kept = contents(tmp_path)
    for seed in (2, 3, 3):
        save_model(load_model(linear(seed)), path, external_data=True)
        assert len(contents(tmp_path)) == 4
        np.testing.assert_array_equal(run(path), run(linear(seed)))
    save_model(load_model(linear(4)), path)
    path.unlink()
    assert contents(tmp_path) == kept


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
@pytest.mark.parametrize("call", ["fsync", "replace"])
@pytest.mark.parametrize(("external", "fail_at"), [(False, 1), (True, 1), (True, 2)])
def test_failure_leaves_the_earlier_output(tmp_path, monkeypatch, error, call, external, fail_at):
    save_model(load_model(linear(1)), tmp_path / "m.onnx", external_data=True)
    before, real, calls = contents(tmp_path), getattr(os, call), []

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) == fail_at:
            raise error
        real(*arguments)

    monkeypatch.setattr(os, call, failing)
    with pytest.raises(OutputError if isinstance(error, OSError) else KeyboardInterrupt):
        save_model(load_model(linear(2)), tmp_path / "m.onnx", external_data=external)
    assert contents(tmp_path) == before


def test_death_between_the_two_renames_leaves_the_earlier_output(tmp_path):
    save_model(load_model(linear(1)), tmp_path / "m.onnx", external_data=True)
    onnx.save(linear(2), tmp_path / "new.onnx")
    script = """
import os
from nc_onnx.graph.loading import load_model
from nc_onnx.graph.saving import save_model
replace = os.replace
os.replace = lambda *paths: (replace(*paths), os._exit(9))
save_model(load_model("new.onnx"), "m.onnx", external_data=True)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 9
    np.testing.assert_array_equal(run(tmp_path / "m.onnx"), run(linear(1)))


@pytest.mark.parametrize("name", ["m.onnx", "w.data", "soft", "hard", "new/../m.onnx"])
def test_the_input_is_never_overwritten(tmp_path, name):
    loaded, source = read_model(save_external(linear(), tmp_path / "m.onnx"))
    (tmp_path / "soft").symlink_to("m.onnx")
    (tmp_path / "hard").hardlink_to(tmp_path / "w.data")
    before = contents(tmp_path)
    with pytest.raises(OutputError, match="overwrite the input"):
        save_model(loaded, tmp_path / name, source)
    assert contents(tmp_path) == before


def test_check_writable_leaves_nothing(tmp_path):
    check_writable(tmp_path / "a/b/out.txt")
    assert not contents(tmp_path)
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "file/out", tmp_path / ("x" * 300), "", f"{tmp_path}/new/"):
        with pytest.raises(OutputError):
            check_writable(path)


def test_text_files(tmp_path):
    path = tmp_path / "new/notes.txt"
    with pytest.raises(MissingFileError):
        read_text(path)
    atomic_write(path, "\ufeffcafé\r\ntwo\r\n")
    assert read_text(path) == "café\ntwo\n"
    path.chmod(0o600)
    mode = path.stat().st_mode
    atomic_write(path, "café".encode("utf-16"))
    assert path.stat().st_mode == mode
    with pytest.raises(DataError, match="UTF-8"):
        read_text(path)
