"""Which model a recorded call belongs to."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper, numpy_helper

import nc_onnx
from nc_onnx.graph.loading import load_model
from nc_onnx.recording.reading import identity_of, read_recording
from nc_onnx.recording.tap.identity import identify_source
from tests.models import applications as apps
from tests.models.applications import build, linear, normal, session, weight
from tests.recording.test_recording import FIXTURE, assert_same, recorded


def export(length=8, alpha=0.1, shift=1, operands="m, a"):
    text = f"""g (float[1, {length}, 64] x) => (float[1, {length}, 64] y) {{
        m = MatMul(x, W) a = LeakyRelu <alpha = {alpha}> (m) d = Sub({operands})
        k = Constant <value = int64 {{{shift}}}> () f = Cast <to = 1> (k) y = Add(d, f) }}"""
    return build(text, W=weight(0))


def identity(model):
    found = identify_source(model.SerializeToString())
    assert found == identity_of(load_model(model))
    return found


def test_a_model_is_known_by_content_however_it_is_stored(tmp_path):
    model = apps.decoder()
    half = onnx.helper.make_tensor("half", onnx.TensorProto.FLOAT16, [3], [1, 2, -3])
    plain = onnx.helper.make_tensor("plain", onnx.TensorProto.FLOAT, [600], np.arange(600))
    model.graph.initializer.extend([half, plain])
    name = identify_source(model.SerializeToString())
    assert name == identity_of(load_model(model)) != identity_of(load_model(apps.decoder()))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert name == identify_source(str(tmp_path / "m.onnx"))
    assert name == identity_of(load_model(tmp_path / "m.onnx"))


@pytest.mark.parametrize(
    "change", [{"length": 64}, {"length": "T"}, {"alpha": 0.2}, {"shift": 2}, {"operands": "a, m"}]
)
def test_exports_that_behave_differently_have_different_identities(change):
    assert identity(export(**change)) != identity(export())


def test_what_does_not_change_the_behaviour_does_not_change_the_identity():
    model = export("T")
    want = identity(model)
    assert identity(export("frames")) == want
    assert identity(onnx.shape_inference.infer_shapes(model)) == want
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = -1
    model.graph.input.append(helper.make_tensor_value_info("W", TensorProto.FLOAT, [64, 64]))
    model.graph.node[0].name = "renamed"
    assert identity(model) == want


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "?"])
def test_integers_count_by_value_however_they_are_stored(dtype, tmp_path):
    values = np.arange(-3, 2000).astype(dtype)
    raw, listed = linear(), linear()
    raw.graph.initializer.append(numpy_helper.from_array(values, "table"))
    kind = helper.np_dtype_to_tensor_dtype(values.dtype)
    listed.graph.initializer.append(helper.make_tensor("table", kind, values.shape, values))
    assert identity(raw) == identity(listed) != identity(linear())
    onnx.save(raw, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert identify_source(str(tmp_path / "m.onnx")) == identity(listed)


def test_exports_for_two_lengths_each_get_their_own_calls(tmp_path):
    feeds = {length: {"x": normal(0, 1, length, 64)} for length in (8, 64)}
    with nc_onnx.record(tmp_path):
        for length, feed in feeds.items():
            session(export(length)).run(None, feed)
    for length, feed in feeds.items():
        assert_same(recorded(tmp_path, export(length)), [feed])


def test_a_recording_serves_a_model_whose_axes_are_fixed_afterwards(tmp_path):
    with nc_onnx.record(tmp_path):
        for seed in range(12):
            session(export("T")).run(None, {"x": normal(seed, 1, 8, 64)})
    assert not read_recording(tmp_path).has_run(identity(export(8)))
    result = nc_onnx.quantize(export("T"), data=tmp_path, axes={"T": 8}, threads=1)
    assert result.report.verdict == "accurate"


def test_the_chain_of_a_version_1_recording_names_its_models_by_their_identities():
    recording = read_recording(FIXTURE)
    encoder, decoder = identity(apps.encoder()), identity(apps.decoder())
    assert [len(recording.calls_of(model)) for model in (encoder, decoder)] == [2, 6]
    assert {call.model for call in recording.calls} == {encoder, decoder}
    assert {link.model for call in recording.calls for link in call.links} == {encoder, decoder}


def test_a_model_from_bytes_with_a_folder_of_weights_is_recorded(tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(linear(), path, save_as_external_data=True, location="weights.bin")
    options = ort.SessionOptions()
    key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, str(tmp_path))
    feed = {"x": normal(0, 2, 64)}
    with nc_onnx.record(tmp_path / "calls"):
        ort.InferenceSession(path.read_bytes(), options).run(None, feed)
    assert_same(recorded(tmp_path / "calls", path), [feed])
