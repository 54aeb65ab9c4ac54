"""Large constants are stored as integers whichever operator reads them, and equal ones once."""

import numpy as np
import onnx
import onnxruntime
import pytest

import nc_onnx
from tests.models.builder import sqnr
from tests.models.written import written
from tests.run.test_valid_models import ROWS, constants, shrink

pytestmark = pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning")
RNG = np.random.default_rng(0)
SMALL = "(float[4,128] x) => (float[4,8] y)"


def ints(*values):
    return np.array(values, np.int64)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def experts(width=128, options='activation_type="relu"', rows=128, normalised=1):
    return written(
        f"""(float[4,{width}] x) => (float[4,{width}] y) {{ g = Slice(x, zero, four, one)
            ["experts"] y = com.microsoft.MoE <k=2, normalize_routing_weights={normalised},
                {options}> (x, g, up, bias, down) }}""",
        zero=ints(0),
        four=ints(4),
        one=ints(1),
        up=normal(4, rows, width) / 11,
        bias=normal(4, rows) / 10,
        down=normal(4, width, 128) / 11,
    )


CASES = {
    "routed": written(
        """(float[4,128] x, int64[4] expert) => (float[4,1,8] y) {
            w = Gather(stack, expert) u = Unsqueeze(x, one) h = MatMul(u, w)
            y = MatMul(h, out) }""",
        stack=(16, 128, 32),
        out=(32, 8),
        one=ints(1),
    ),
    "einsum": written(
        f"""{SMALL} {{ a = Einsum <equation="bd,dhk->bhk"> (x, w) b = Relu(a)
            y = Einsum <equation="bhk,hkd->bd"> (b, v) }}""",
        w=(128, 4, 64),
        v=(4, 64, 8),
    ),
    "einsum_by_head": written(
        """(float[2,4,64] x) => (float[2,4,96] y) {
            y = Einsum <equation="bhd,hdk->bhk"> (x, w) }""",
        w=(4, 64, 96),
    ),
    "sliced": written(
        """(float[N,128] x) => (float[N,8] y) {
            n = Shape <end=1> (x) ["picks"] p = Slice(table, zero, n, zero)
            a = Add(x, p) y = MatMul(a, w) }""",
        table=normal(500, 128),
        zero=ints(0),
        w=(128, 8),
    ),
    "gather_nd": written(
        """(int64[4,2] at) => (float[4,128] y) { y = GatherND(table, at) }""",
        table=normal(16, 16, 128),
    ),
    "columns": written(
        """(int64[4] at) => (float[128,4] y) { y = Gather <axis=1> (table, at) }""",
        table=normal(128, 256),
    ),
    "added": written(
        "(float[1,256,128] x) => (float[1,256,8] y) { a = Add(x, places) y = MatMul(a, w) }",
        places=normal(1, 256, 128),
        w=(128, 8),
    ),
    "scanned": written(
        """(float[8,64] x) => (float[8,64] y) {
            y = Scan(x, ups, downs) <num_scan_inputs = 2, body = block (
                float[8,64] h, float[64,128] u, float[128,64] d) => (float[8,64] out) {
                a = MatMul(h, u) b = Relu(a) c = MatMul(b, d) out = Add(h, c) }> }""",
        ups=(3, 64, 128),
        downs=(3, 128, 64),
    ),
    "scanned_with_data": written(
        """(float[6,4,64] x) => (float[6,4,96] y) {
            y = Scan(x, stack) <num_scan_inputs = 2, scan_input_axes = [0, 2], body = step (
                float[4,64] row, float[96,64] w) => (float[4,96] out) {
                out = Gemm <transB = 1> (row, w) }> }""",
        stack=normal(96, 64, 6),
    ),
    "queries": written(
        """(float[N,128] x) => (float[N,128] y) {
            s = Shape(x) q = Expand(query, s) a = MatMul(q, u) b = Tanh(a) c = Add(x, b)
            y = MatMul(c, w) }""",
        query=normal(1, 128),
        u=(128, 128),
        w=(128, 128),
    ),
    "deformable": written(
        """(float[1,32,6,6] x, float[1,18,4,4] shift) => (float[1,64,4,4] y) {
            y = DeformConv(x, w, shift) }""",
        19,
        w=(64, 32, 3, 3),
    ),
    "fused_experts": experts(),
    "gated_experts": experts(options='activation_type="swiglu", swiglu_fusion=1', rows=256),
    "limited_experts": experts(
        options="""activation_type="swiglu", swiglu_fusion=1, swiglu_limit=0.7,
            activation_alpha=1.702, activation_beta=1.0""",
        rows=256,
    ),
    "unnormalised_experts": experts(normalised=0),
    "odd_experts": experts(width=120),
}


@pytest.mark.parametrize("config", [None, "static_quant", "dynamic_quant", "rtn", "gptq"])
@pytest.mark.parametrize("name", CASES)
def test_a_large_constant_is_stored_as_integers(name, config):
    model, samples = CASES[name]
    result = nc_onnx.quantize(model, None, config, data=samples)
    assert shrink(model, result) > 3
    assert sqnr(model, result.model, samples)[0] > (13 if config in ("rtn", "gptq") else 28)
    assert sum(layer.weights for layer in result.report.layers) > 0.9 * model.ByteSize() / 4


@pytest.mark.parametrize("name", ["einsum", "fused_experts", "gated_experts"])
def test_integer_kernels_are_used_where_the_runtime_has_them(name):
    model, samples = CASES[name]
    # The default would leave these narrow products in float, which is faster.
    result = nc_onnx.quantize(
        model, None, "dynamic_quant" if name == "einsum" else None, data=samples
    )
    assert all(layer.integer for layer in result.report.layers), str(result.report)


@pytest.mark.parametrize("name", ["routed", "sliced", "added", "einsum_by_head", "scanned"])
@pytest.mark.parametrize("target", ["onnx", "npu"])
def test_other_targets_store_them_too(name, target):
    model, samples = CASES[name]
    result = nc_onnx.quantize(model, data=samples, target=target)
    assert shrink(model, result) > 3
    assert sqnr(model, result.model, samples)[0] > 22


def test_the_node_that_reads_it_can_be_excluded():
    model, _ = CASES["sliced"]
    result = nc_onnx.quantize(model, None, {"dynamic_quant": {"nodes_to_exclude": ["picks"]}})
    np.testing.assert_array_equal(constants(result.model)["table"], constants(model)["table"])


@pytest.mark.parametrize(
    ("use", "table"),
    [
        ("a = Add(x, table)", np.mgrid[:64, :128][1].astype(np.float32)),
        ("a = Add(x, table)", np.where(normal(64, 128) > 2, -1e4, normal(64, 128))),
        ("a = Div(x, table)", np.exp(normal(64, 128))),
        ("t = Mul(x, table) a = Sin(t)", 100 * normal(64, 128)),
        ("t = Less(x, table) a = Cast <to=1> (t)", normal(64, 128)),
        ("a = Sub(x, table)", 300 * normal(128) + normal(64, 128)),
        (
            """a = Scan(x, table) <num_scan_inputs = 2, body = step (
                float[128] row, float[128] by) => (float[128] out) { out = Div(row, by) }>""",
            np.exp(normal(64, 128)),
        ),
    ],
    ids=["coordinates", "mask", "divisor", "angles", "thresholds", "offsets", "scanned divisor"],
)
def test_constants_that_need_their_exact_values_keep_them(use, table):
    text = f"(float[64,128] x) => (float[64,8] y) {{ {use} y = MatMul(a, w) }}"
    model, _ = written(text, table=table.astype(np.float32), w=(128, 8))
    np.testing.assert_array_equal(constants(nc_onnx.quantize(model).model)["table"], table)


def placed(layers):
    """A table of 4,096 positions before some layers of 65,536 weights each."""
    products = " ".join(f"h{i + 1} = MatMul(h{i}, w{i})" for i in range(layers))
    text = f"(float[16,256] x) => (float[16,256] h{layers}) {{ h0 = Add(x, places) {products} }}"
    return written(text, places=normal(16, 256), **{f"w{i}": (256, 256) for i in range(layers)})


def test_a_constant_that_is_little_of_the_result_stays_float():
    assert constants(nc_onnx.quantize(placed(6)[0]).model)["places"].dtype == np.float32


@pytest.mark.parametrize("config", [None, "rtn"])
def test_a_constant_that_is_much_of_the_result_only_gets_8_bits(config):
    model, samples = placed(2)
    result = nc_onnx.quantize(model, None, config)
    assert "places" not in constants(result.model)
    assert "int8" in result.report.layers[0].form
    assert sqnr(model, result.model, samples)[0] > (15 if config else 30)


def test_a_layer_that_computes_indices_from_shapes_stays_float():
    text = """(float[N,128] x) => (float[N,128] y) {
        s = Shape(x) q = Expand(query, s) a = MatMul(q, u) b = Floor(a) c = Add(x, b)
        y = MatMul(c, w) }"""
    model, _ = written(text, query=normal(1, 128), u=(128, 128), w=(128, 128))
    np.testing.assert_array_equal(
        constants(nc_onnx.quantize(model).model)["u"], constants(model)["u"]
    )


def test_the_blocked_layout_is_stored_small_and_its_cause_is_named(tmp_path):
    text = """(float[1,32,8,8] x) => (float[1,32,4,4] y) {
        a = Conv(x, w) b = Relu(a) y = Conv(b, v) }"""
    model, samples = written(text, w=(64, 32, 3, 3), v=(32, 64, 3, 3))
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "o.onnx"), 3
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    blocked = onnx.load(tmp_path / "o.onnx")
    if not any("nchwc" in node.domain for node in blocked.graph.node):
        pytest.skip("onnxruntime has no blocked layout on this processor")
    result = nc_onnx.quantize(blocked, data=samples)
    assert shrink(blocked, result) > 3
    assert sqnr(model, result.model, samples)[0] > 30
    assert any("before onnxruntime optimised it" in text for text in result.report.warnings)


TABLE = normal(1000, 64)
LOOKUP = "(int64[1,8] ids) => (float[1,8,1000] y)"


@pytest.mark.parametrize("config", [None, "dynamic_quant", "rtn"])
@pytest.mark.parametrize(
    ("nodes", "arrays"),
    [
        ("e = Gather(a, ids) y = MatMul(e, b)", {"b": TABLE.T.copy(), "a": TABLE}),
        ("e = Gather(a, ids) t = Transpose(b) y = MatMul(e, t)", {"a": TABLE, "b": TABLE}),
        ("t = Transpose(b) e = Gather(t, ids) y = MatMul(e, b)", {"b": TABLE.T.copy()}),
    ],
    ids=["transposed copy", "copy", "table behind a Transpose"],
)
def test_a_tied_table_is_stored_once_however_it_was_exported(nodes, arrays, config):
    model, samples = written(f"{LOOKUP} {{ {nodes} }}", **arrays)
    result = nc_onnx.quantize(model, None, config)
    assert sum(array.size >= TABLE.size // 2 for array in constants(result.model).values()) == 1
    assert sqnr(model, result.model, samples)[0] > 15


def test_equal_weights_are_stored_once_and_nearly_equal_ones_are_not():
    weight = normal(128, 128) / 11
    other = weight.copy()
    other[5, 77] += 1
    text = f"{ROWS} {{ a = MatMul(x, u) b = MatMul(a, v) y = MatMul(b, w) }}"
    model, samples = written(text, u=weight, v=other, w=weight)
    result = nc_onnx.quantize(model)
    assert sum(array.size == weight.size for array in constants(result.model).values()) == 2
    assert sqnr(model, result.model, samples)[0] > 28
