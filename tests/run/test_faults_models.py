"""What quantization preserves in a model, and the models that it refuses."""

import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import nc_onnx
from nc_onnx.errors import AlreadyQuantizedError, ModelError, NothingToQuantizeError
from tests.models import networks, oddities
from tests.models.builder import all_graphs, newest_opset, op_types, sqnr, worst_sqnr_db
from tests.models.oddities import ROWS, W
from tests.models.written import written
from tests.run.test_any_model import ALGORITHMS, BASIC
from tests.run.test_faults import QOPERATOR, quantized

FORMS = {
    **BASIC,
    **{
        f"rtn{bits}-{form}": {"rtn": {"weight_bits": bits, "weight_format": form}}
        for bits in (4, 8)
        for form in ("cast", "dequantize_linear")
    },
    "rtn4": "rtn",
    "rtn2": {"rtn": {"weight_bits": 2}},
    "rtn4-asymmetric": {"rtn": {"weight_sym": False, "weight_format": "cast"}},
    "per-tensor": {"static_quant": {"per_channel": False}},
    "16-bit": {"static_quant": {"weight_type": "int16", "activation_type": "uint16"}},
}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    compiler = shutil.which("cc")
    if compiler is None or sys.platform == "win32":
        pytest.skip("needs a C compiler")
    path = tmp_path_factory.mktemp("operators") / "twice.so"
    source = Path(oddities.__file__).with_name("custom_operator.c")
    subprocess.run([compiler, "-shared", "-fPIC", source, "-o", path], check=True)
    return path


@pytest.mark.parametrize("config", [*BASIC, *ALGORITHMS])
def test_a_custom_operator_library_serves_calibration_and_verification(library, config):
    layers = "m = MatMul(x, w) d = example.Twice(m) r = Relu(d) y = MatMul(r, v)"
    case = written(f"{ROWS} {{ {layers} }}", w=W, v=W)
    config = (BASIC | ALGORITHMS)[config]
    result = quantized(case, config, custom_op_libraries=[library], verify=True)
    assert worst_sqnr_db(result.report) > 20
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(library))
    session = onnxruntime.InferenceSession(result.model.SerializeToString(), options)
    w, v = map(onnx.numpy_helper.to_array, case[0].graph.initializer)
    expected = np.maximum(2 * case[1][0]["x"] @ w, 0) @ v
    np.testing.assert_allclose(session.run(None, case[1][0])[0], expected, atol=0.3)


def test_a_missing_custom_operator_library_is_named():
    case = written(f"{ROWS} {{ d = example.Twice(x) y = MatMul(d, w) }}", w=W)
    with pytest.raises(ModelError, match="custom_op_libraries"):
        quantized(case)
    assert op_types(quantized(case, "rtn").model)["Twice"] == 1


@pytest.mark.parametrize("config", BASIC)
@pytest.mark.parametrize(
    "layers",
    [
        "f = Cast<to=1>(w) y = MatMul(x, f)",
        "h = Cast<to=16>(x) m = MatMul(h, w) y = Cast<to=1>(m)",
        "h = Cast<to=16>(x) m = MatMul(h, w) a = Add(m, b) r = Relu(a) y = Cast<to=1>(r)",
    ],
)
def test_bfloat16_models(layers, config):
    model, samples = written(f"{ROWS} {{ {layers} }}", dtype=ml_dtypes.bfloat16, w=W, b=(16,))
    twin, _ = written(f"{ROWS} {{ {layers.replace('to=16', 'to=1')} }}", w=W, b=(16,))
    assert sqnr(twin, quantized((model, samples), BASIC[config]).model, samples)[0] > 25


@pytest.mark.parametrize("config", sorted({*FORMS, *ALGORITHMS} - {"fake"}))
@pytest.mark.parametrize("head", ["u = Transpose(t) y = MatMul(n, u)", "y = Gemm<transB=1>(n, t)"])
def test_tied_weights_are_stored_once(head, config):
    body = "g = Gather(t, j) m = MatMul(g, w) a = Add(m, g) n = RMSNormalization(a, gain)"
    text = f"(int64[8] j) => (float[8,512] y) {{ {body} {head} }}"
    case = written(text, 23, t=(512, 64), w=(64, 64), gain=np.linspace(1, 2, 64, dtype=np.float32))
    model = quantized(case, (FORMS | ALGORITHMS)[config]).model
    sizes = [np.prod(t.dims) for graph in all_graphs(model.graph) for t in graph.initializer]
    assert sum(size >= 512 * 64 / 4 for size in sizes) == 1
    assert model.ByteSize() < 0.6 * case[0].ByteSize()


@pytest.mark.parametrize("config", BASIC)
@pytest.mark.parametrize("opset", [9, 17])
def test_metadata_and_interface_are_preserved(opset, config):
    text = "(float[N,16] z, float[N,16] a) => (float[N,16] y, float[N,16] b)"
    model, samples = written(
        f"{text} {{ b = MatMul(a, w) y = Gemm(z, w, c) }}", opset, w=W, c=(16,)
    )
    fields = {"producer_name": "p", "producer_version": "2", "domain": "d", "model_version": 7}
    model.MergeFrom(onnx.ModelProto(doc_string="é", **fields))
    for item in (model, model.graph, model.graph.input[0], model.graph.output[1]):
        item.doc_string = "described"
        onnx.helper.set_metadata_props(item, {"labels": "cat,dog", "author": ""})
    model.graph.input[0].type.denotation = "TENSOR"
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    result = quantized((model, samples), BASIC[config]).model

    def described(item):
        return item.doc_string, {entry.key: entry.value for entry in item.metadata_props}

    def interface(graph):
        return [(v.name, v.type, described(v)) for v in (*graph.input, *graph.output)]

    assert {name: getattr(result, name) for name in fields} == fields
    assert (described(result), described(result.graph)) == (
        described(model),
        described(model.graph),
    )
    assert (result.graph.name, interface(result.graph)) == ("written", interface(model.graph))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("build", [networks.resnet, networks.decoder])
def test_every_quantized_form_is_recognised(build, form):
    model, samples = build()
    once = quantized((model, samples), FORMS[form])
    if left := [layer.name for layer in once.report.layers if layer.form == "fp32"]:
        once = quantized((once.model, samples), "dynamic_quant")
        assert [layer.name for layer in once.report.layers] == left
    with pytest.raises(AlreadyQuantizedError, match="already quantized"):
        nc_onnx.quantize(once.model, data=samples)


@pytest.mark.parametrize("build", [networks.resnet, networks.decoder])
def test_float_weights_behind_pairs_become_the_integers_of_those_pairs(build):
    model, samples = build()
    fake = quantized((model, samples), {"static_quant": {"add_qdq_pair_to_weight": True}}).model
    stored = quantized((fake, samples), None).model
    assert stored.ByteSize() < 0.6 * fake.ByteSize()
    assert sqnr(model, stored, samples)[0] > sqnr(model, fake, samples)[0] - 1


def test_a_partly_quantized_model_is_finished_with_a_notice():
    model, samples = written(f'{ROWS} {{ m = MatMul(x, w) ["b"] y = MatMul(m, v) }}', w=W, v=W)
    partly = quantized((model, samples), {"rtn": {"weight_bits": 8, "nodes_to_exclude": ["b"]}})
    result = quantized((partly.model, samples), QOPERATOR)
    assert any("already quantized" in warning for warning in result.report.warnings)
    assert sqnr(model, result.model, samples)[0] > 25


@pytest.mark.parametrize("config", [*BASIC, *ALGORITHMS])
@pytest.mark.parametrize(
    "layers", ["y = Relu(x)", "t = Transpose(x) s = MatMul(t, x) y = MatMul(x, s)"]
)
def test_nothing_to_quantize_is_said_and_nothing_is_written(tmp_path, layers, config):
    model, samples = written(f"{ROWS} {{ {layers} }}")
    with pytest.raises(NothingToQuantizeError, match="nothing to quantize"):
        nc_onnx.quantize(model, tmp_path / "q.onnx", (BASIC | ALGORITHMS)[config], data=samples)
    assert not list(tmp_path.iterdir())


HALF_FALLBACKS = {
    "no_inputs": "n = RandomUniform<shape=[8,16], low=1.0, high=1.001>() y = Add(m, n)",
    "body": "y = Scan<num_scan_inputs=1, body=b (float[16] r) => (float[16] s) {s = Neg(r)}>(m)",
    "no_schema": "y = SimplifiedLayerNormalization<axis=-1, epsilon=1e-5>(m, g)",
}


@pytest.mark.parametrize("nodes", HALF_FALLBACKS.values(), ids=HALF_FALLBACKS)
def test_every_node_can_be_asked_for_in_float16(nodes):
    model, samples = written(f"{ROWS} {{ m = MatMul(x, w) {nodes} }}", w=W, g=(16,))
    for index, node in enumerate(model.graph.node):
        node.name = f"node{index}"
    names = [node.name for node in model.graph.node]
    config = {"half_precision": {"nodes_to_quantize": names}}
    result = nc_onnx.quantize(model, None, config, verify=False).model
    assert 50 < sqnr(model, result, samples)[0] < 90


def test_onnxruntimes_own_standard_operators_pass_at_the_newest_opset():
    text = f"{ROWS} {{ m = MatMul(x, w) {HALF_FALLBACKS['no_schema']} }}"
    model, samples = written(text, newest_opset(), w=W, g=(16,))
    result = nc_onnx.quantize(model, None, "static_quant", data=samples, verify=False).model
    assert sqnr(model, result, samples)[0] > 30
