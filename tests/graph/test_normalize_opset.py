"""convert_opset keeps the results of every operator that changed between opsets."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto
from onnx.helper import make_node

from nc_onnx.errors import ModelError
from nc_onnx.graph.normalize import convert_opset
from tests.models import awkward, traps
from tests.models.builder import GraphBuilder, newest_opset, op_types, run, sqnr, value

SHAPE = (2, 4, 6, 6)
RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.uniform(0.2, 1.0, shape).astype(np.float32)


def scales(height, width):
    return np.float32([1, 1, height, width])


def single(opset, op_type, constants=(), outputs=1, shape=SHAPE, **attributes):
    g = GraphBuilder()
    inputs = ["x", *(g.const(f"c{i}", array, array.dtype) for i, array in enumerate(constants))]
    names = [f"y{index}" for index in range(outputs)]
    g.nodes.append(make_node(op_type, inputs, names, name="subject", **attributes))
    untyped = [onnx.ValueInfoProto(name=name) for name in names]
    return g.model([value("x", shape)], untyped, opset, ir_version=4), g.samples(SHAPE)[:2]


def converted(proto, version):
    model = ir.from_proto(onnx.load_from_string(proto.SerializeToString()))
    convert_opset(model, version)
    return ir.to_proto(model)


EMPTY = np.float32([])
CHANGED = {
    "upsample7": single(7, "Upsample", scales=[1.0, 1.0, 1.5, 2.5]),
    "upsample9_linear": single(9, "Upsample", [scales(2, 1.5)], mode="linear"),
    "resize10_up": single(10, "Resize", [scales(1.5, 2.5)]),
    "resize10_down": single(10, "Resize", [scales(0.7, 0.4)]),
    "resize10_both_ways": single(10, "Resize", [scales(0.7, 1.7)]),
    "resize10_linear": single(10, "Resize", [scales(0.7, 1.7)], mode="linear"),
    "resize11_sizes": single(11, "Resize", [EMPTY, EMPTY, np.int64([2, 4, 9, 5])]),
    "softmax_default_axis": single(11, "Softmax"),
    "softmax_unknown_rank": single(11, "Softmax", shape=None, axis=2),
    "log_softmax": single(7, "LogSoftmax", axis=2),
    "hardmax": single(11, "Hardmax", axis=-2),
    "clip_one_bound": single(7, "Clip", max=0.5),
    "pad": single(7, "Pad", pads=[0, 0, 1, 2, 0, 0, 2, 1], value=1.5),
    "pad_reflect": single(10, "Pad", pads=[0, 0, 1, 2, 0, 0, 2, 1], mode="reflect"),
    "dropout": single(7, "Dropout", ratio=0.3),
    "slice": single(9, "Slice", starts=[1, -4], ends=[3, 99], axes=[1, 3]),
    "top_k": single(9, "TopK", outputs=2, k=2),
    "split_sizes": single(11, "Split", outputs=2, axis=1, split=[1, 3]),
    "split_evenly": single(11, "Split", outputs=3, axis=2),
    "squeeze": single(11, "Squeeze"),
    "unsqueeze": single(11, "Unsqueeze", axes=[0, -1]),
    "reduce_sum": single(11, "ReduceSum", axes=[1]),
    "reduce_all": single(11, "ReduceMax"),
    "reduce_l2": single(11, "ReduceL2", axes=[1, -1], keepdims=0),
    "scatter": single(9, "Scatter", [np.int64([[[[3, 1]]]]), floats(1, 1, 1, 2)], axis=3),
    "batch_norm_per_activation": single(7, "BatchNormalization", floats(4, 4, 6, 6), spatial=0),
    "roi_align": single(10, "RoiAlign", [np.float32([[0, 1, 4, 5]]), np.int64([1])]),
    "grid_sample": single(16, "GridSample", [floats(2, 3, 3, 2)], mode="bicubic"),
    "group_norm": single(18, "GroupNormalization", floats(2, 2), num_groups=2),
}


@pytest.mark.parametrize("version", [13, 21, newest_opset()])
@pytest.mark.parametrize("name", CHANGED)
def test_results_are_unchanged(name, version):
    proto, samples = CHANGED[name]
    if name == "roi_align":
        version = min(version, 21)  # onnxruntime has no kernel for the newer RoiAlign.
    result = converted(proto, version)
    assert result.opset_import[0].version == max(version, proto.opset_import[0].version)
    assert "subject" in [node.name for node in result.graph.node]
    assert min(sqnr(proto, result, samples)) > 100


def test_dft_keeps_its_default_axis():
    g = GraphBuilder()
    g.op("DFT", ["x"], "y")
    proto, samples = g.case((1, 4, 6, 1), {"y": (1, 4, 6, 2)})
    assert sqnr(proto, converted(proto, 20), samples)[0] > 100


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("axis", [3, -1])
def test_softmax_over_the_last_axis_stays_one_node(op_type, axis):
    assert op_types(converted(single(11, op_type, axis=axis)[0], 13)) == {op_type: 1}


def test_softmax_after_a_computed_reshape_stays_one_node():
    g = GraphBuilder()
    batch = g.op("Gather", [g.op("Shape", ["x"], "shape"), g.const("first", 0, np.int64)], "batch")
    parts = [g.op("Unsqueeze", [batch], "sizes", axes=[0]), g.const("rest", [-1, 4], np.int64)]
    x = g.op("Reshape", ["x", g.op("Concat", parts, "target", axis=0)], "heads")
    g.op("Neg", [g.op("Softmax", [x], "attention", axis=2)], "y")
    proto = g.model([value("x", ["N", 16])], [value("y", ["N", 4, 4])], opset=11)
    assert op_types(converted(proto, 13)) == op_types(proto)


def test_clip_bounds_take_the_type_of_the_data():
    g = GraphBuilder()
    x = g.op("Cast", ["x"], "half", to=TensorProto.FLOAT16)
    g.op("Cast", [g.op("Clip", [x], "clipped", min=0.0, max=1.0)], "y", to=TensorProto.FLOAT)
    result = converted(g.case([3], {"y": [3]}, opset=9)[0], 13)
    assert run(result, {"x": np.float32([-1, 0.5, 2])})[0].tolist() == [0, 0.5, 1]


@pytest.mark.parametrize(("version", "ir_version"), [(21, 10), (25, 13)])
@pytest.mark.parametrize(
    "build", [awkward.constant_node_weights, traps.nested_functions, traps.CASES["scan_opset8"]]
)
def test_whole_models_convert_without_normalising(build, version, ir_version):
    proto, samples = build()
    result = converted(proto, version)
    onnx.checker.check_model(result, full_check=True)
    assert result.ir_version == ir_version
    assert "Constant" not in op_types(result)
    assert min(sqnr(proto, result, samples)) > 100


@pytest.mark.parametrize(
    ("proto", "version", "message"),
    [
        (single(6, "Relu")[0], 13, "oldest supported is 7"),
        (single(13, "Relu")[0], 999, "no opset 999"),
        (single(9, "Relu", bogus=1)[0], 13, "'subject'.*'bogus'"),
        (single(9, "BatchNormalization", floats(4, 4), outputs=5)[0], 21, "training mode"),
    ],
)
def test_what_cannot_be_converted_is_refused(proto, version, message):
    with pytest.raises(ModelError, match=message):
        converted(proto, version)


@pytest.mark.parametrize(
    "options",
    [
        *(
            {"nearest_mode": x}
            for x in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
        ),
        {"mode": "linear"},
        {"mode": "cubic"},
    ],
    ids=str,
)
def test_resize_loses_the_mode_that_opset_13_dropped(options):
    by_scales = [[EMPTY, scales(*pair)] for pair in ((1.6, 2), (0.5, 0.7), (1, 3), (2.5, 0.25))]
    by_sizes = [[EMPTY, EMPTY, np.int64([2, 4, *pair])] for pair in ((9, 5), (6, 3), (1, 14))]
    dropped = {"coordinate_transformation_mode": "tf_half_pixel_for_nn"}
    for operands in (*by_scales, *by_sizes):
        proto, samples = single(11, "Resize", operands, **dropped, **options)
        result = converted(proto, 13)
        assert b"tf_half_pixel_for_nn" not in result.SerializeToString()
        assert min(sqnr(proto, result, samples)) > 100
