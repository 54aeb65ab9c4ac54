"""normalize and finalize keep a model's function and interface, and leave the promised form."""

import copy
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import HealthCheck, given, settings
from onnx import TensorProto
from onnx.helper import make_function, make_node, make_opsetid
from onnx.numpy_helper import from_array

from nc_onnx.errors import ModelError
from nc_onnx.graph.loading import load_model
from nc_onnx.graph.normalize import convert_opset, finalize, name_everything, normalize
from tests.models import awkward, networks, traps
from tests.models.builder import GraphBuilder, all_graphs, op_types, sqnr, value
from tests.models.random_graphs import graphs

NETWORKS = {n: getattr(networks, n) for n in ("resnet", "mobilenet", "encoder", "decoder", "mlp")}
CASES = awkward.CASES | traps.CASES | NETWORKS | {"cached": partial(networks.decoder, cache=True)}
ROWS, IMAGE = (8, 16), (1, 4, 8, 8)
HALF = TensorProto.FLOAT16


def normalized(proto, **options):
    model = load_model(proto)
    normalize(model, **options)
    return model


def checked(case, minimum_db=100, **options):
    """The normalised proto, once it has proved valid and equal to the original."""
    proto, samples = case
    result = ir.to_proto(normalized(proto, **options))
    onnx.checker.check_model(result, full_check=True)
    assert min(sqnr(proto, result, samples)) > minimum_db
    return result


def assert_survives_every_step(proto, samples):
    before = proto.SerializeToString()
    model = load_model(proto)
    stored = {tensor.name for tensor in proto.graph.initializer}
    is_half = proto.graph.output[0].type.tensor_type.elem_type == HALF
    for step in (normalize, partial(convert_opset, version=21), finalize):
        step(model)
        result = ir.to_proto(model)
        onnx.checker.check_model(result, full_check=True)
        assert min(sqnr(proto, result, samples)) > (60 if is_half else 100)
        assert list(result.graph.input) == [v for v in proto.graph.input if v.name not in stored]
        assert result.graph.output == proto.graph.output
        assert not {"Constant", "Dropout"} & set(op_types(result))
        assert not result.functions
    assert not any(graph.value_info for graph in all_graphs(result.graph))
    assert proto.SerializeToString() == before


@pytest.mark.parametrize("name", CASES)
def test_function_and_interface_are_kept(name):
    assert_survives_every_step(*CASES[name]())


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(graphs())
def test_random_graphs_are_kept(case):
    assert_survives_every_step(*case)


@pytest.mark.parametrize("name", CASES)
def test_weights_become_float32_initializers_of_the_same_bytes_every_time(name):
    proto, _ = CASES[name]()
    model = normalized(proto)
    weights = [
        operand.const_value
        for node in model.graph.all_nodes()
        if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")
        for operand in node.inputs[:2]
        if operand.is_initializer()
    ]
    assert weights or name == "tied_embedding"
    assert all(weight.dtype == ir.DataType.FLOAT for weight in weights)
    assert ir.to_proto(model) == ir.to_proto(normalized(proto))


@pytest.mark.parametrize("name", ["unnamed_nodes", "if_branches", "if_in_loop", "colliding_names"])
def test_names_are_unique_across_scopes(name):
    proto, _ = CASES[name]()
    model = load_model(proto)
    name_everything(model)
    scopes = list(all_graphs(ir.to_proto(model).graph))
    nodes = [node.name for graph in scopes for node in graph.node]
    values = [output for graph in scopes for node in graph.node for output in node.output]
    values += [v.name for graph in scopes for v in (*graph.input, *graph.initializer)]
    for names in (nodes, values):
        assert all(names) and len(set(names)) == len(names)
    assert {node.name for node in proto.graph.node} - {""} <= set(nodes)


def test_batch_norm_is_folded_on_request_and_remembered():
    proto, _ = networks.resnet()
    model = normalized(proto)
    assert "BatchNormalization" not in op_types(ir.to_proto(model))
    assert normalize(load_model(proto)) == {node.name: node.op_type for node in proto.graph.node}
    assert model.graph[0].name == "Conv_stem"
    assert model.graph[0].outputs[0].shape == ["N", 16, 16, 16]
    assert op_types(checked(networks.resnet(), fold_batch_norm=False))["BatchNormalization"] == 6


def batch_norm(g, source, output, channels):
    arrays = [g.const(f"{output}_{i}", g.rng.uniform(0.5, 2, channels)) for i in range(4)]
    return g.op("BatchNormalization", [source, *arrays], output)


def test_folding_leaves_other_readers_of_a_weight_alone():
    g = GraphBuilder()
    shared = [g.const("w", g.kernel(4, 3, 1)), g.const("b", g.normal(6))]
    batch_norm(g, g.op("ConvTranspose", ["x", *shared], "a", group=2), "y", 6)
    g.op("ConvTranspose", ["x", *shared], "z", group=2)
    result = checked(g.case(IMAGE, dict.fromkeys("yz", (1, 6, 8, 8))))
    assert op_types(result) == {"ConvTranspose": 2}


@pytest.mark.parametrize(
    ("op_type", "operand", "folds"),
    [
        ("Mul", 2.0, True),
        ("Add", np.arange(4).reshape(4, 1, 1), True),
        ("Mul", np.arange(4), False),  # Along the width, which is as long as the channel axis.
        ("Add", np.ones((1, 1, 1, 1, 1)), False),
        ("Add", np.reshape([0, 0, 0, -1e9], (4, 1, 1)), False),
    ],
)
def test_only_per_channel_arithmetic_is_folded(op_type, operand, folds):
    g = GraphBuilder()
    g.op(op_type, [g.const("c", operand), g.conv("x", "a")], "y")
    shape = np.broadcast_shapes((1, 4, 4, 4), np.shape(operand))
    assert (op_type not in op_types(checked(g.case((1, 4, 4, 4), {"y": shape})))) == folds


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("shape", [ROWS, (2, 16, 16)])
def test_batch_norm_folds_into_matmul_only_along_its_columns(shape, biased):
    g = GraphBuilder()
    x = g.linear("x", "a")
    batch_norm(g, g.op("Add", [g.const("b", g.normal(16)), x], "sum") if biased else x, "y", 16)
    found = op_types(checked(g.case(shape, {"y": shape})))
    assert (found == {"MatMul": 1, "Add": 1}) == (len(shape) == 2)


def test_gemm_loses_its_factors_and_gets_a_vector_bias():
    nodes = {node.name: node for node in normalized(traps.gemm_options()[0]).graph}
    assert not any({"alpha", "beta"} & set(node.attributes) for node in nodes.values())
    assert nodes["Gemm_scaled"].inputs[2].shape == nodes["Gemm_scalar"].inputs[2].shape == [16]


def test_tied_weights_stay_tied_even_behind_casts():
    assert op_types(checked(awkward.tied_embedding()))["Transpose"] == 1
    g = GraphBuilder()
    table = g.const("table", g.matrix(16, 16), np.float16)
    x = g.op("MatMul", ["x", g.op("Transpose", [g.op("Cast", [table], "a", to=1)], "t")], "h")
    g.op("MatMul", [x, g.op("Cast", [table], "b", to=1)], "y")
    assert len(checked(g.case(ROWS, {"y": ROWS})).graph.initializer) == 1


def test_compressed_and_growing_constants_are_not_folded():
    g = GraphBuilder()
    codes = g.const("codes", g.rng.integers(-9, 9, (16, 16)), np.int8)
    weight = g.op("Mul", [g.op("Cast", [codes], "wide", to=1), g.const("step", 0.1)], "w")
    g.op("MatMul", ["x", weight], "y")
    grown = g.op("Expand", [g.const("c", 1.0), g.const("size", [512, 8, 16], np.int64)], "grown")
    g.op("Add", ["x", grown], "z")
    proto, samples = g.case(ROWS, {"y": ROWS, "z": (512, *ROWS)})
    assert op_types(checked((proto, samples))) == op_types(proto)


def test_constants_that_are_outputs_or_text():
    g = GraphBuilder()
    g.op("Mul", ["x", g.op("Constant", [], "c", value=from_array(g.normal(16)))], "y")
    labels = g.op("Constant", [], "labels", value_strings=["1.5", "2"])
    g.op("Cast", [labels], "numbers", to=1)
    result = checked(g.case(ROWS, {"c": [16], "y": ROWS, "numbers": [2]}))
    assert "Constant" not in op_types(result)


def test_large_subgraph_weights_move_to_the_main_graph():
    main, *branches = all_graphs(checked(awkward.if_branches()).graph)
    assert len(main.initializer) == 3
    assert [len(branch.initializer) for branch in branches] == [1, 1]


def test_a_dead_subgraph_takes_its_outer_weights_with_it():
    proto, samples = traps.loop_body()
    proto.graph.node.append(make_node("Relu", ["x"], ["z"]))
    proto.graph.output[0].name = "z"
    result = checked((proto, samples))
    assert op_types(result) == {"Relu": 1} and not result.graph.initializer


def test_function_that_returns_its_argument():
    g = GraphBuilder()
    g.nodes.append(make_node("Both", ["x"], ["same", "y"], domain="local"))
    proto, samples = g.case(ROWS, {"same": ROWS, "y": ROWS})
    body, opsets = [make_node("Neg", ["a"], ["b"])], [make_opsetid("", 17)]
    proto.functions.append(make_function("local", "Both", ["a"], ["a", "b"], body, opsets))
    result = ir.to_proto(normalized(proto))
    reference = GraphBuilder()
    reference.op("Identity", ["x"], "same")
    reference.op("Neg", ["x"], "y")
    expected, _ = reference.case(ROWS, {"same": ROWS, "y": ROWS})
    assert sqnr(expected, result, samples) == [np.inf] * 2


def test_recursive_functions_and_cycles_are_refused():
    proto, _ = awkward.local_function()
    proto.functions[0].node[0].op_type, proto.functions[0].node[0].domain = "Dense", "local"
    with pytest.raises(ModelError, match="cannot be inlined"):
        normalize(ir.from_proto(proto))
    g = GraphBuilder()
    g.op("Relu", [g.op("Add", ["x", "y"], "a")], "y")
    with pytest.raises(ModelError, match="cycle"):
        normalize(ir.from_proto(g.case(ROWS, {"y": ROWS})[0]))


def test_stale_shapes_are_replaced():
    proto, _ = awkward.unnamed_nodes()
    proto.graph.value_info.append(value("a", [9, 9]))
    assert normalized(proto).graph[0].outputs[0].shape == list(IMAGE)


def as_float16(case):
    proto, samples = case
    for graph in all_graphs(proto.graph):
        for tensor in graph.initializer:
            if tensor.data_type == TensorProto.FLOAT:
                array = onnx.numpy_helper.to_array(tensor).astype(np.float16)
                tensor.CopyFrom(from_array(array, tensor.name))
        for info in (*graph.input, *graph.output):
            if info.type.tensor_type.elem_type == TensorProto.FLOAT:
                info.type.tensor_type.elem_type = HALF
        for node in graph.node:
            if node.op_type == "Cast" and node.attribute[0].i == TensorProto.FLOAT:
                node.attribute[0].i = HALF
    return proto, [
        {k: v.astype(np.float16) if v.dtype == np.float32 else v for k, v in sample.items()}
        for sample in samples
    ]


@pytest.mark.parametrize(
    "name",
    ["encoder", "resnet", "if_in_loop", "opset7", "relu_input_is_output", "output_is_input"],
)
def test_float16_models_compute_in_float32(name):
    proto, samples = as_float16(CASES[name]())
    result = checked((proto, samples), minimum_db=40)
    assert (result.graph.input, result.graph.output) == (proto.graph.input, proto.graph.output)
    for graph in all_graphs(result.graph):
        assert all(info.type.tensor_type.elem_type != HALF for info in graph.value_info)


@pytest.mark.parametrize("declared", [True, False])
def test_custom_operators_keep_their_float16_interface(declared):
    g = GraphBuilder()
    g.linear(g.op("Mystery", [g.linear("x", "a")], "b", domain="acme"), "y")
    proto, _ = as_float16(g.case(ROWS, {"y": ROWS}))
    if declared:
        proto.graph.value_info.append(value("b", ROWS, HALF))
    model = normalized(proto)
    for node in model.graph:
        if node.op_type == "MatMul":
            assert [operand.dtype for operand in node.inputs] == [ir.DataType.FLOAT] * 2
        if node.op_type == "Mystery":
            assert node.inputs[0].dtype == ir.DataType.FLOAT16
            assert [reader.op_type for reader in node.outputs[0].consumers()] == ["Cast"]


def test_finalize_stores_only_unchanged_float16_weights_as_float16():
    g = GraphBuilder()
    g.linear(g.linear(g.linear("x", "big", 512, 512), "small", 512, 16), "y")
    proto, samples = as_float16(g.case((2, 512), {"y": (2, 16)}))
    model = normalized(proto)
    changed = model.graph.initializers["y_w"]
    changed.const_value = ir.tensor(changed.const_value.numpy() * np.float32(1.00001))
    finalize(model)
    result = ir.to_proto(model)
    stored = {tuple(tensor.dims): tensor.data_type for tensor in result.graph.initializer}
    assert stored == {(512, 512): HALF, (512, 16): HALF, (16, 16): TensorProto.FLOAT}
    assert sqnr(proto, result, samples)[0] > 50


def test_finalize_tidies_imports_and_traces_but_keeps_the_models_metadata():
    proto, _ = awkward.contrib_op_hides_types()
    proto.opset_import[1].domain = "unused"
    proto.doc_string = proto.graph.doc_string = "made by train.py(3)"
    proto.graph.node[0].doc_string = "/home/me/train.py(3): forward"
    proto.graph.node[1].doc_string = "The first projection"
    for holder in (proto, proto.graph, proto.graph.node[0]):
        holder.metadata_props.add(key="pkg.torch.onnx.stack_trace", value="trace")
    model = ir.from_proto(copy.deepcopy(proto))
    finalize(model)
    result = ir.to_proto(model)
    assert {opset.domain for opset in result.opset_import} == {"", "com.microsoft"}
    assert [node.doc_string for node in result.graph.node[:2]] == ["", "The first projection"]
    assert not result.graph.node[0].metadata_props
    for old, new in [(proto, result), (proto.graph, result.graph)]:
        assert (new.doc_string, new.metadata_props) == (old.doc_string, old.metadata_props)


def test_a_new_node_never_takes_the_name_of_one_that_was_folded_away():
    g = GraphBuilder()
    g.nodes.append(onnx.helper.make_node("Identity", ["x"], ["same"], name="pool_Sum"))
    options = {"kernel_shape": [2, 2], "dilations": [2, 2]}
    g.nodes.append(onnx.helper.make_node("AveragePool", ["same"], ["y"], name="pool", **options))
    model = ir.from_proto(g.model([g.value("x", [1, 2, 8, 8])], [g.value("y", None)], opset=19))
    original = normalize(model)
    (fence,) = (node for node in model.graph if node.op_type == "Sum")
    assert original["pool_Sum"] == "Identity"
    assert fence.name not in original
