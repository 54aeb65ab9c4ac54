import os

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from nc_onnx.errors import MissingFileError, ModelError, NcOnnxError
from nc_onnx.graph import spill, validation
from nc_onnx.graph.loading import load_model, model_fingerprint, read_model
from nc_onnx.graph.saving import to_proto
from tests.models.builder import GraphBuilder
from tests.models.io_models import (
    X,
    constant,
    function,
    graph,
    linear,
    model,
    node,
    run,
    save_external,
    scattered,
    weight,
)


def test_every_form_of_source_gives_the_same_model(tmp_path):
    proto = scattered()
    onnx.save(proto, tmp_path / "inline.onnx")
    external = save_external(proto, tmp_path / "m.onnx", convert_attribute=True)
    sources = [proto, tmp_path / "inline.onnx", str(external), ir.from_proto(proto)]
    loaded = [load_model(source) for source in sources]
    assert len({model_fingerprint(each) for each in loaded}) == 1
    for each in loaded:
        np.testing.assert_array_equal(run(to_proto(each)), run(proto))
        tensor = each.graph.initializers["w"].const_value
        assert np.shares_memory(tensor.numpy(), tensor.numpy())
        assert not tensor.numpy().flags.writeable
    sizes = [read_model(source)[1].size for source in sources]
    assert sizes[0] == sizes[1] == proto.ByteSize()
    assert sizes[2] == external.stat().st_size + (tmp_path / "w.data").stat().st_size
    assert model_fingerprint(load_model(linear(1))) != model_fingerprint(load_model(linear(2)))


def test_edits_reach_neither_a_proto_nor_an_ir_model():
    proto = scattered()
    before = proto.SerializeToString()
    first = load_model(proto)
    fingerprint = model_fingerprint(first)
    second = load_model(first)
    shared = [m.graph.initializers["w"].const_value.numpy() for m in (first, second)]
    assert np.shares_memory(*shared)
    for edited in (second, load_model(proto)):
        edited.graph.initializers["w"].name = "renamed"
        edited.graph.inputs[0].dtype = ir.DataType.DOUBLE
        edited.graph[1].attributes["value"].value.name = "renamed too"
    assert proto.SerializeToString() == before
    assert model_fingerprint(first) == fingerprint
    assert first.graph.initializers["w"].const_value.name == "w"


@pytest.mark.parametrize("indices", [[1, 34], [[0, 1], [1, 2]]])
@pytest.mark.parametrize("as_constant", [False, True])
def test_sparse_tensors_become_dense(indices, as_constant):
    values = numpy_helper.from_array(np.float32([2, 3]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [32, 32])
    head = [node("Constant", [], ["w"], sparse_value=sparse)] if as_constant else []
    proto = model([*head, node("MatMul", ["x", "w"], ["y"])])
    if not as_constant:
        proto.graph.sparse_initializer.append(sparse)
    before = proto.SerializeToString()
    dense = np.zeros((32, 32), np.float32)
    dense[0, 1], dense[1, 2] = 2, 3
    np.testing.assert_allclose(run(to_proto(load_model(proto))), X @ dense)
    assert proto.SerializeToString() == before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not an ONNX model"),
        (linear().SerializeToString()[:2000], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    ],
    ids=["empty", "html", "truncated", "lfs"],
)
def test_bad_files(tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        load_model(tmp_path / "m.onnx")


def test_bad_sources(tmp_path):
    with pytest.raises(MissingFileError, match="does not exist"):
        load_model(tmp_path / "absent.onnx")
    with pytest.raises(ModelError, match="folder"):
        load_model(tmp_path)
    with pytest.raises(ModelError, match="bytes value is not an ONNX model"):
        load_model(b"model")
    with pytest.raises(ModelError, match="not int"):
        load_model(3)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(0, 10**6), st.integers(0, 255))
def test_a_damaged_file_loads_or_raises_our_error(tmp_path_factory, position, byte):
    nodes = [constant("c", np.float32([1])), node("Gemm", ["x", "w", "c"], ["y"], transB=1)]
    content = bytearray(model(nodes, {"w": weight(shape=(1, 2))}).SerializeToString())
    content[position % len(content)] = byte
    path = tmp_path_factory.getbasetemp() / "damaged.onnx"
    path.write_bytes(content)
    try:
        loaded = load_model(path)
    except NcOnnxError:
        return
    assert to_proto(loaded).graph.output


def test_bad_external_data(tmp_path):
    path = save_external(linear(), tmp_path / "m.onnx")
    with pytest.raises(ModelError, match="not loaded"):
        load_model(onnx.load(path, load_external_data=False))
    (tmp_path / "w.data").write_bytes(b"short")
    with pytest.raises(ModelError, match="truncated"):
        load_model(path)
    (tmp_path / "w.data").write_bytes(b"version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ModelError, match="LFS"):
        load_model(path)
    (tmp_path / "w.data").unlink()
    with pytest.raises(MissingFileError, match=r"w\.data"):
        load_model(path)


@pytest.mark.parametrize("location", ["../w.data", "a/../../w.data", "{root}/w.data", "link"])
def test_data_outside_the_folder_is_refused(tmp_path, location):
    proto = onnx.load(save_external(linear(), tmp_path / "m.onnx"), load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = location.format(root=tmp_path)
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/link").symlink_to(tmp_path / "w.data")
    (tmp_path / "inner/m.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(ModelError, match="outside the model's folder"):
        load_model(tmp_path / "inner/m.onnx")


def test_hugging_face_cache_and_a_link_into_it(tmp_path):
    folder = tmp_path / "models--org--name/snapshots/abc/onnx"
    save_external(linear(), folder / "m.onnx")
    blobs = tmp_path / "models--org--name/blobs"
    blobs.mkdir()
    for index, file in enumerate(sorted(folder.iterdir())):
        file.rename(blobs / str(index))
        file.symlink_to(f"../../../blobs/{index}")
    (tmp_path / "link.onnx").symlink_to(folder / "m.onnx")
    for path in (folder / "m.onnx", tmp_path / "link.onnx"):
        assert model_fingerprint(load_model(path)) == model_fingerprint(load_model(linear()))


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="counts descriptors")
def test_mapped_and_stashed_tensors_hold_no_descriptors(tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "SPILL_MODEL_BYTES", 0)
    monkeypatch.setattr(spill, "SPILL_ARRAY_BYTES", 1)
    proto = model([node("Relu", ["x"], ["y"])], {f"w{i}": weight(i) for i in range(40)})
    path = save_external(proto, tmp_path / "m.onnx", all_tensors_to_one_file=False)
    before = len(os.listdir("/dev/fd"))
    loaded = load_model(path)
    stashed = [spill.stash(loaded, weight(i).T) for i in range(40)]
    assert len(os.listdir("/dev/fd")) <= before
    for i, array in enumerate(stashed):
        assert not array.flags.writeable
        np.testing.assert_array_equal(array.T, loaded.graph.initializers[f"w{i}"].const_value)


def test_stash_leaves_small_and_in_memory_models_alone(monkeypatch):
    loaded, array = load_model(linear()), np.ones(2**20, np.float32)
    assert spill.stash(loaded, array) is array
    monkeypatch.setattr(spill, "SPILL_MODEL_BYTES", 0)
    assert spill.stash(loaded, array) is not array
    with spill.spilling("never"):
        assert spill.stash(loaded, array) is array


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Relu", ["ghost"], ["y"])], "ghost"),
        ([node("Relu", ["x"], ["z"])], "output 'y'"),
        ([node("Relu", ["x"], ["y"])] * 2, "twice"),
        ([node("Relu", ["z"], ["y"]), node("Relu", ["y"], ["z"])], "cycle"),
        ([node("MatMul", ["x"], ["y"])], "required input"),
        ([node("Cast", ["x"], ["y"])], "'to'"),
    ],
)
def test_invalid_graphs(nodes, message):
    with pytest.raises(ModelError, match=message):
        load_model(model(nodes))


def test_unsorted_nodes_are_sorted():
    loaded = load_model(model([node("Neg", ["z"], ["y"]), node("Relu", ["x"], ["z"])]))
    assert [each.op_type for each in loaded.graph] == ["Relu", "Neg"]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    "nodes",
    [
        [node("MatMul", ["x", "w"], ["y"])],
        [node("Transpose", ["w"], ["t"]), node("Gemm", ["x", "t"], ["y"])],
        [node("MatMul", ["x", "fine"], ["h"]), node("Add", ["h", "w"], ["y"])],
        [node("Gather", ["w", "x"], ["y"])],
        [node("F", ["x", "w"], ["y"], domain="local")],
    ],
)
def test_weights_must_be_finite(nodes, bad):
    array = weight()
    array[-1, -1] = bad
    functions = [function("F", [node("MatMul", ["a", "k"], ["b"])], ["a", "k"])]
    for proto in (
        model(nodes, {"w": array, "fine": weight()}, functions=functions),
        model([constant("w", array), *nodes], {"fine": weight()}, functions=functions),
    ):
        with pytest.raises(ModelError, match=r"'w'.*NaN or infinity"):
            load_model(proto)
        assert load_model(proto, check_weights=False).graph.outputs[0].name == "y"


def test_masks_may_be_infinite():
    mask = np.triu(np.full((32, 32), -np.inf, np.float32), 1)
    nodes = [
        node("MatMul", ["x", "x"], ["h"]),
        node("Add", ["h", "mask"], ["y"]),
        node("Gather", ["mask", "x"], ["rows"]),
    ]
    loaded = load_model(model(nodes, {"mask": mask}))
    np.testing.assert_array_equal(loaded.graph.initializers["mask"].const_value, mask)


def nested(depth):
    proto = model([], {"go": np.bool_(True)})
    body = proto.graph
    for level in range(depth):
        other = graph([node("Neg", ["x"], [f"e{level}"])], outputs=[f"e{level}"])
        body.node.append(node("If", ["go"], [body.output[0].name], else_branch=other))
        inner = body.node[0].attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        inner.CopyFrom(graph([], outputs=[f"t{level}"]))
        body = inner
    body.node.append(node("Relu", ["x"], [body.output[0].name]))
    return proto


def test_subgraph_depth_limit(tmp_path):
    deepest = load_model(load_model(nested(validation.MAX_SUBGRAPH_DEPTH)))
    np.testing.assert_array_equal(run(to_proto(deepest)), np.maximum(X, 0))
    for depth in (validation.MAX_SUBGRAPH_DEPTH + 1, 200):
        (tmp_path / "m.onnx").write_bytes(nested(depth).SerializeToString())
        for source in (nested(depth), tmp_path / "m.onnx"):
            with pytest.raises(ModelError, match="depth limit"):
                load_model(source)


@pytest.mark.parametrize(
    ("count", "step", "message"), [(1, 0, "recursive"), (500, 1, "depth"), (40, 1, "expand")]
)
def test_function_limits(count, step, message):
    def calls(i):
        pairs = [("a", "h"), ("h", "b")]
        return [node(f"F{i + step}", [a], [b], domain="local") for a, b in pairs]

    functions = [function(f"F{i}", calls(i)) for i in range(count)]
    with pytest.raises(ModelError, match=message):
        load_model(model([node("F0", ["x"], ["y"], domain="local")], functions=functions))


@pytest.mark.parametrize(
    ("dims", "message"),
    [([2**31] * 2, "limit"), ([1] * 65, "limit"), ([-1], "negative"), ([2**30], "holds 0")],
)
def test_declared_sizes(dims, message):
    tensor = TensorProto(name="w", dims=dims, data_type=TensorProto.FLOAT)
    with pytest.raises(ModelError, match=message):
        load_model(model([node("Add", ["x", "w"], ["y"])], {"w": tensor}))


def test_declared_sizes_of_inputs_generated_and_sparse_tensors():
    sparse = model([node("Relu", ["x"], ["y"])])
    parts = [numpy_helper.from_array(a, "s") for a in (np.float32([1]), np.int64([0]))]
    sparse.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2**16, 2**16]))
    for proto in (
        model([node("Relu", ["x"], ["y"])], shape=[2**30, 2**30]),
        model([node("ConstantOfShape", ["s"], ["y"])], {"s": np.int64([2**30, 2**30])}),
        sparse,
    ):
        with pytest.raises(ModelError, match="limit"):
            load_model(proto)


def test_large_inline_weights_load_as_the_parser_reads_them(tmp_path):
    g = GraphBuilder()
    g.linear(g.linear("x", "hidden", 200, 300), "y", 300, 200)
    model, _ = g.case((1, 200), {"y": (1, 200)})
    model.graph.initializer[0].doc_string = "after the data on the wire"
    onnx.save(model, path := tmp_path / "model.onnx")
    assert to_proto(load_model(path)) == to_proto(load_model(model))
    path.write_bytes(path.read_bytes()[:300_000])
    with pytest.raises(ModelError, match="truncated"):
        load_model(path)


@pytest.mark.parametrize("is_marked", [True, False])
def test_the_store_that_a_hugging_face_cache_shares_between_repositories(tmp_path, is_marked):
    folder = tmp_path / "models--org--name/snapshots/abc/onnx"
    save_external(linear(), folder / "m.onnx")
    own = tmp_path / "models--org--name/blobs"
    shared = tmp_path / "blobs/3f"
    own.mkdir()
    shared.mkdir(parents=True)
    for index, file in enumerate(sorted(folder.iterdir())):
        file.rename(shared / str(index))
        (own / str(index)).symlink_to(f"../../blobs/3f/{index}")
        file.symlink_to(f"../../../blobs/{index}")
    if is_marked:
        (tmp_path / "blobs/.huggingface-shared-blobs").write_text("1\n")
        loaded = load_model(folder / "m.onnx")
        assert model_fingerprint(loaded) == model_fingerprint(load_model(linear()))
    else:
        with pytest.raises(ModelError, match="outside the model's folder"):
            load_model(folder / "m.onnx")


def test_a_file_in_the_ort_format_is_named_as_such(tmp_path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(tmp_path / "m.ort")
    onnxruntime.InferenceSession(linear().SerializeToString(), options)
    for source in (tmp_path / "m.ort", (tmp_path / "m.ort").read_bytes()):
        with pytest.raises(ModelError, match=r"ORT format.*Quantize the \.onnx file"):
            load_model(source)
