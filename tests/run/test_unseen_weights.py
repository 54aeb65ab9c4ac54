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
        f"""{SMALL} {{ n = Shape <end=1> (x) ["picks"] p = Slice(table, zero, n, zero)
            a = Add(x, p) y = MatMul(a, w) }}""",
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


@pytest.mark.parametrize("name", ["routed", "sliced", "added", "einsum_by_head"])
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
    ],
    ids=["coordinates", "mask", "divisor", "angles", "thresholds"],
)
def test_constants_that_need_their_exact_values_keep_them(use, table):
    text = f"(float[64,128] x) => (float[64,8] y) {{ {use} y = MatMul(a, w) }}"
    model, _ = written(text, table=table.astype(np.float32), w=(128, 8))
    np.testing.assert_array_equal(constants(nc_onnx.quantize(model).model)["table"], table)


def test_a_constant_that_is_little_of_the_file_stays_float():
    text = "(float[32,128] x) => (float[32,1024] y) { a = Add(x, places) y = MatMul(a, w) }"
    model, _ = written(text, places=normal(32, 128), w=(128, 1024))
    assert constants(nc_onnx.quantize(model).model)["places"].dtype == np.float32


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
