import gc
import tempfile

import numpy as np
import onnx_ir as ir
import pytest

import nc_onnx
from nc_onnx.errors import ConfigError, MissingFileError, ModelError
from nc_onnx.graph.loading import load_model, model_fingerprint
from nc_onnx.graph.saving import to_proto
from nc_onnx.runtime import session as session_module
from nc_onnx.runtime.session import RuntimeOptions, Session
from tests.models.builder import op_types
from tests.models.io_models import (
    X,
    info,
    linear,
    model,
    node,
    run,
    save_external,
    scattered,
    weight,
)
from tests.models.written import written


@pytest.mark.parametrize("inline_bytes", [0, 2**26])
@pytest.mark.parametrize("in_memory", [False, True])
def test_weights_anywhere_match_a_default_session(
    tmp_path, monkeypatch, capfd, inline_bytes, in_memory
):
    monkeypatch.setattr(session_module, "NESTED_INLINE_BYTES", inline_bytes)
    loaded = load_model(scattered())
    before = model_fingerprint(loaded)
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path / "absent" if in_memory else tmp_path))
        session = Session(loaded, RuntimeOptions(in_memory=in_memory))
    assert model_fingerprint(loaded) == before
    del loaded
    gc.collect()
    for x in (X, -abs(X)):
        np.testing.assert_array_equal(session.run({"x": x, "label": 1})[0], run(scattered(), x))
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("mapped", [False, True])
def test_fusions_do_not_write_into_the_weights(tmp_path, mapped):
    nodes = [
        node("Conv", ["x", "w", "b"], ["h"]),
        node("BatchNormalization", ["h", "s", "b", "b", "s"], ["y"]),
    ]
    weights = {
        "odd": np.zeros(1025, np.uint8),
        "w": weight(shape=(256, 3, 3, 3)),
        "b": weight(shape=256),
        "s": abs(weight(2, 256)),
    }
    proto, x = model(nodes, weights, (1, 3, 4, 4)), weight(shape=(1, 3, 4, 4))
    loaded = load_model(save_external(proto, tmp_path / "m.onnx") if mapped else proto)
    before = model_fingerprint(loaded)
    np.testing.assert_array_equal(Session(loaded).run({"x": x})[0], run(proto, x))
    assert model_fingerprint(loaded) == before


def test_views_lazy_and_packed_weights():
    nodes = [node("DequantizeLinear", ["q", "s"], ["w"]), node("MatMul", ["x", "w"], ["y"])]
    values = np.random.default_rng(0).integers(-8, 8, (128, 32)).astype(np.int8).T
    loaded = load_model(model(nodes, {"q": values, "s": np.float32(0.5)}))
    narrow = ir.Tensor(values.astype(ir.DataType.INT4.numpy()))
    packed = ir.PackedTensor(
        np.frombuffer(narrow.tobytes(), np.uint8), narrow.dtype, shape=values.shape
    )
    lazy = ir.LazyTensor(lambda: narrow, narrow.dtype, narrow.shape)
    for tensor in (ir.Tensor(values), narrow, packed, lazy):
        loaded.graph.initializers["q"].const_value = tensor
        exact = Session(loaded, optimization="none").run({"x": X})[0]
        np.testing.assert_allclose(exact, X @ values / 2, atol=1e-4)
        np.testing.assert_array_equal(Session(loaded).run({"x": X})[0], run(to_proto(loaded)))


def test_untyped_outputs_and_weights_as_inputs_and_outputs():
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Relu", ["h"], ["y"])]
    proto = model(nodes, {"w": weight(), "table": weight(2)}, outputs=("y", "table"))
    proto.graph.input.append(info("w", [32, 32]))
    loaded = load_model(proto)
    loaded.graph.outputs.append(loaded.graph[0].outputs[0])
    session = Session(loaded)
    assert session.output_names == ["y", "table", "h"]
    assert session.run({"x": X}, []) == []
    np.testing.assert_allclose(session.run({"x": X}, ["h"])[0], X @ weight(), atol=1e-5)
    _, table, replaced = session.run({"x": X, "w": np.eye(32, dtype=np.float32)})
    del session, loaded
    gc.collect()
    np.testing.assert_array_equal(replaced, X)
    np.testing.assert_array_equal(table, weight(2))


def test_errors_carry_a_remedy_and_print_nothing(tmp_path, capfd):
    with pytest.raises(ModelError, match="custom_op_libraries"):
        Session(load_model(model([node("Mine", ["x"], ["y"], domain="local")])))
    with pytest.raises(ModelError, match="shapes"):
        Session(load_model(linear())).run({"x": X.T})
    reshape = load_model(model([node("Reshape", ["x", "s"], ["y"])], {"s": np.int64([7])}))
    with pytest.raises(ModelError, match="Reshape"):
        Session(reshape).run({"x": X})
    (tmp_path / "ops.so").write_text("no library")
    with pytest.raises(ModelError, match=r"ops\.so"):
        Session(reshape, RuntimeOptions(custom_op_libraries=[tmp_path / "ops.so"]))
    with pytest.raises(ConfigError, match="extended"):
        Session(reshape, optimization="extend")
    assert capfd.readouterr() == ("", "")


def test_options(tmp_path):
    assert RuntimeOptions(providers=["CPUExecutionProvider"]) == RuntimeOptions()
    options = RuntimeOptions(providers=[["CPUExecutionProvider", {}]], threads=1)
    result = Session(load_model(linear()), options, spin=True).run({"x": X})[0]
    np.testing.assert_array_equal(result, run(linear()))
    for bad in ({"providers": ["Absent"]}, {"providers": []}, {"providers": 3}, {"threads": -1}):
        with pytest.raises(ConfigError):
            RuntimeOptions(**bad)
    with pytest.raises(MissingFileError, match="library"):
        RuntimeOptions(custom_op_libraries=[tmp_path / "absent.so"])


def test_a_graph_for_gpus_only_is_quantized_without_verification():
    model, _ = written(
        """(float[1,8,8,64] x) => (float[1,8,8,256] y) {
            a = com.microsoft.GroupNorm <groups=8, activation=1> (x, gain, offset)
            y = MatMul(a, w) }""",
        gain=(64,),
        offset=(64,),
        w=(64, 256),
    )
    with pytest.raises(nc_onnx.ModelError, match=r"for a GPU.*--provider.*verify=False"):
        nc_onnx.quantize(model)
    result = nc_onnx.quantize(model, verify=False)
    assert result.report.shrink > 2 and op_types(result.model)["GroupNorm"] == 1
