"""Valid models of unusual kinds are quantized, or refused for their true reason."""

import numpy as np
import onnx
import pytest

import nc_onnx
from nc_onnx.errors import AlreadyQuantizedError, NothingToQuantizeError
from tests.models.builder import op_types, run, sqnr, worst_sqnr_db
from tests.models.written import written

pytestmark = pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning")
RNG = np.random.default_rng(0)
ROWS = "(float[4,128] x) => (float[4,128] y)"
CONFIGS = [None, "static_quant", "dynamic_quant", "rtn", "gptq"]


def shrink(model, result):
    return model.ByteSize() / result.model.ByteSize()


def constants(model):
    return {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}


@pytest.mark.parametrize("config", CONFIGS[:3])
@pytest.mark.parametrize(
    ("key", "labels"), [("int64", "int64s=[0,1,2]"), ("string", 'strings=["a","b","c"]')]
)
def test_a_classifier_that_ends_in_zip_map(key, labels, config, tmp_path):
    model, samples = written(
        f"""(float[4,128] x) => (seq(map({key}, float)) y) {{
            a = MatMul(x, w) b = Relu(a) c = MatMul(b, v) p = Softmax(c)
            y = ai.onnx.ml.ZipMap <classlabels_{labels}> (p) }}""",
        w=(128, 256),
        v=(256, 3),
    )
    before = model.SerializeToString()
    result = nc_onnx.quantize(model, tmp_path / "out.onnx", config, data=samples)
    saved = onnx.load(tmp_path / "out.onnx")
    assert saved.graph.output[0].type == model.graph.output[0].type
    assert model.SerializeToString() == before
    assert shrink(model, result) > 3
    want, got = (run(each, samples[0])[0] for each in (model, saved))
    assert got == [pytest.approx(row, abs=0.03) for row in want]
    assert worst_sqnr_db(result.report) > 20


@pytest.mark.parametrize("config", CONFIGS[:2])
def test_a_map_as_input(config):
    keys = ",".join(map(str, range(128)))
    text = f"""(map(int64, float) x) => (float[1,128] y) {{
        row = ai.onnx.ml.DictVectorizer <int64_vocabulary=[{keys}]> (x) y = MatMul(row, w) }}"""
    feed = {"x": lambda index: {3: 1.0 + index % 3, 100: -2.0}}
    model, samples = written(text, feed=feed, w=(128, 128))
    result = nc_onnx.quantize(model, None, config, data=samples)
    assert worst_sqnr_db(result.report) > 30
    assert result.model.graph.input[0].type == model.graph.input[0].type
    assert sqnr(model, result.model, samples)[0] > 30


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC"])
def test_the_coefficients_of_a_linear_classifier_are_weights(transform):
    coefficients = ",".join(f"{c:.4f}" for c in RNG.normal(0, 0.03, 3 * 1024))
    model, samples = written(
        f"""(float[4,1024] x) => (int64[4] label, float[4,3] y) {{
            label, y = ai.onnx.ml.LinearClassifier <classlabels_ints=[5,6,7],
                intercepts=[0.1,0.0,-0.1], coefficients=[{coefficients}],
                post_transform="{transform}"> (x) }}"""
    )
    result = nc_onnx.quantize(model)
    assert shrink(model, result) > 3
    assert sqnr(model, result.model, samples)[1] > 30


def fake_quantized(rest="y = Identity(a)", opset=17, axis=None, **more):
    weight = RNG.normal(0, 0.1, (128, 128)).astype(np.float32)
    step = np.abs(weight).max(axis=None if axis is None else 1 - axis) / np.float32(50)
    along = "" if axis is None else f"<axis={axis}>"
    case = written(
        f"""{ROWS} {{ xq = QuantizeLinear(x, xs, xz) xd = DequantizeLinear(xq, xs, xz)
            t = Transpose(w) wq = QuantizeLinear {along} (t, ws, wz)
            wd = DequantizeLinear {along} (wq, ws, wz) a = MatMul(xd, wd) {rest} }}""",
        opset,
        w=np.ascontiguousarray(weight.T),
        ws=np.asarray(step),
        wz=np.zeros(step.shape, np.int8),
        xs=0.03,
        xz=np.array(128, np.uint8),
        **more,
    )
    return *case, np.rint(weight / step)


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize(("opset", "axis"), [(10, None), (13, 1), (21, 1)])
def test_a_fake_quantized_weight_is_stored_as_its_own_integers(opset, axis, config):
    model, samples, levels = fake_quantized(opset=opset, axis=axis)
    result = nc_onnx.quantize(model, None, config, data=samples)
    np.testing.assert_array_equal(constants(result.model)["wq"], levels)
    assert shrink(model, result) > 3.5
    assert sqnr(model, result.model, samples)[0] > 80
    with pytest.raises(AlreadyQuantizedError):
        nc_onnx.quantize(result.model)


@pytest.mark.parametrize("target", ["cpu", "cpu-vnni"])
def test_the_float_rest_is_quantized_on_the_trained_scales(target):
    rest = """aq = QuantizeLinear(a, step, xz) ad = DequantizeLinear(aq, step, xz) b = MatMul(ad, v)
        bq = QuantizeLinear(b, wide, xz) y = DequantizeLinear(bq, wide, xz)"""
    model, samples, _ = fake_quantized(rest, step=0.04, wide=0.05, v=(128, 128))
    config = {"static_quant": {"quantize_all": True, "reduce_range": True}}
    result = nc_onnx.quantize(model, None, config, data=samples, target=target)
    nodes = [node for node in result.model.graph.node if node.op_type == "QuantizeLinear"]
    scales = [constants(result.model)[node.input[1]] for node in nodes]
    assert scales == pytest.approx([0.03, 0.04, 0.05])
    assert shrink(model, result) > 3.3
    assert sqnr(model, result.model, samples)[0] > 28


def test_float_layers_are_quantized_beside_larger_integer_ones():
    model, samples = written(
        """(float[4,128] x) => (float[4,96] y) {
            w = DequantizeLinear(levels, step) a = MatMul(x, w) y = MatMul(a, v) }""",
        levels=RNG.integers(-60, 61, (128, 384)).astype(np.int8),
        step=0.003,
        v=(384, 96),
    )
    result = nc_onnx.quantize(model, data=samples)
    assert shrink(model, result) > 2
    assert sqnr(model, result.model, samples)[0] > 30


@pytest.mark.parametrize("opset", [21, 23])
@pytest.mark.parametrize(
    ("target", "config"),
    [
        ("npu", None),
        ("cpu", {"static_quant": {"activation_type": "int8"}}),
        ("cpu", {"static_quant": {"activation_type": "int8", "activation_symmetric": False}}),
    ],
)
@pytest.mark.parametrize(
    "tail",
    [
        "b = Reshape(a, shape) y = Sigmoid(b)",
        "y = Reshape(a, shape)",
        "b = Expand(a, one) y = Reshape(b, shape)",
        "b = Div(a, unit) c = Cast <to=1> (b) y = Reshape(c, shape)",
        "b = Transpose <perm=[0,1,3,2]> (a) c = Reshape(b, shape) d = Tanh(c) y = Mul(c, d)",
        "b = MaxPool <kernel_shape=[1,1]> (a) y = Reshape(b, shape)",
    ],
)
def test_signed_activations_load_at_new_opsets(tail, target, config, opset):
    text = f"(float[1,8,8,8] x) => (float[1,8,64] y) {{ a = Conv(x, w) {tail} }}"
    values = {"shape": np.array([0, 8, -1]), "one": np.array([1]), "unit": 1.0}
    model, samples = written(text, opset, w=(8, 8, 1, 1), **values)
    result = nc_onnx.quantize(model, None, config, data=samples, target=target)
    assert sqnr(model, result.model, samples)[0] > 20


@pytest.mark.parametrize(
    ("target", "config"), [("npu", None), ("tensorrt", None), ("tensorrt", "rtn")]
)
def test_a_weight_that_two_branches_share_when_one_is_never_taken(target, config):
    model, samples = written(
        """(float[4,64] x, bool c) => (float[4,64] y) { y = If (c) <
            then_branch = t () => (float[4,64] p) { p = MatMul(x, w) },
            else_branch = e () => (float[4,64] r) { k = Relu(x) r = MatMul(k, w) } > }""",
        w=(64, 64),
    )
    result = nc_onnx.quantize(model, None, config, data=samples[::2], target=target)
    assert sqnr(model, result.model, samples)[0] > 15
    assert op_types(result.model)["DequantizeLinear"] >= 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "(float[4,512] x) => (float[4,512] y) { w = ConstantOfShape(shape) y = MatMul(x, w) }",
            "ConstantOfShape.*one value",
        ),
        ("(float[4,8] x, float[8,8] w) => (float[4,8] y) { y = MatMul(x, w) }", "as constants"),
        (
            """(float[4,2] x) => (float[4,1] y) { y = ai.onnx.ml.SVMRegressor <kernel_type="RBF",
                kernel_params=[1.0,0.0,3.0], coefficients=[1.0], n_supports=1, rho=[0.0],
                support_vectors=[1.0,2.0]> (x) }""",
            "attributes of SVMRegressor",
        ),
    ],
)
def test_a_model_without_stored_weights_is_refused_for_its_true_reason(text, cause):
    model, _ = written(text, shape=np.array([512, 512]))
    with pytest.raises(NothingToQuantizeError, match=cause):
        nc_onnx.quantize(model)
