"""What depends on constants and shapes alone is computed once, and other shapes still work."""

import numpy as np
import onnx
import pytest

import nc_onnx
from nc_onnx import PrecomputeConfig
from nc_onnx.graph.loading import load_model
from tests.models.builder import GraphBuilder, op_types, run, sqnr
from tests.models.kernels import optimized_op_types
from tests.models.written import written

pytestmark = pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning")

AREA = "s = Shape(x) area = Slice(s, two, four) sizes = Concat<axis = 0>(planes, area)"
RESIZED = f'{AREA} p = Resize<mode = "cubic">(table, , , sizes)'
#: Ways to compute p, which is added to x.
REGIONS = {
    "resized": RESIZED,
    "own shape": f"""{RESIZED.replace("p =", "r =")} rs = Shape(r) f = Flatten(r)
        t = Tanh(f) p = Reshape(t, rs)""",
    "with the batch": """s = Shape(x) ones = ConstantOfShape<value = float[1] {0.1}>(s)
        c = CumSum(ones, last) a = Sin(c) b = Cos(c) m = Mul(a, b) p = Tanh(m)""",
    # The second Resize needs the shape of an activation that the first went into.
    "in two steps": f"""{RESIZED.replace("p =", "r =")} h = Add(x, r) hs = Shape<start = 2>(h)
        again = Concat<axis = 0>(planes, hs) q = Resize<mode = "cubic">(r, , , again)
        p = Mul(h, q)""",
}


def positions(region=RESIZED, outputs="", side=24):
    text = f"""(float[N,32,H,W] x) => (float[N,32,H,W] y{outputs}) {{
        {region} placed = Add(x, p) y = Conv(placed, w) }}"""
    table = GraphBuilder().normal(1, 32, side, side)
    lists = {"two": [2], "four": [4], "planes": [1, 32], "last": 3}
    return written(text, table=table, w=(32, 32, 1, 1), **lists)[0]


def pictures(*shapes):
    g = GraphBuilder(1)
    return [{"x": g.normal(batch, 32, height, width)} for batch, height, width in shapes]


def precomputed(model, **options):
    result = nc_onnx.quantize(model, None, PrecomputeConfig(), verify=False, **options).model
    onnx.checker.check_model(result, full_check=True)
    return result


def assert_same(model, result, feeds):
    for feed in feeds:
        for got, want in zip(run(result, feed), run(model, feed), strict=True):
            np.testing.assert_allclose(got, want, atol=1e-5, strict=True)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("region", REGIONS)
def test_usual_and_other_shapes_give_the_same_results(region, seed):
    model = positions(REGIONS[region], outputs=", float[?,32,H,W] p" * (seed == 2))
    rng = np.random.default_rng(seed)
    usual = [(1, *rng.integers(30, 40, 2)) for _ in range(1 + seed)]
    result = precomputed(model, data=pictures(*usual * 3))
    assert op_types(result)["If"] == len(usual) * (2 if region == "in two steps" else 1)
    assert result.ByteSize() < model.ByteSize() + 1500 * op_types(result)["If"]
    _, height, width = usual[0]
    others = [(3, height, width), (1, width + 1, height), (2, *rng.integers(1, 40, 2))]
    assert_same(model, result, pictures(*usual, *others))


def test_onnxruntime_folds_the_usual_branch_of_the_quantized_model():
    model = positions()
    result = nc_onnx.quantize(model, data=pictures(*[(1, 9, 9)] * 8))
    assert result.report.rewrites["fold_usual_shapes"] == 1
    assert op_types(result.model)["Resize"] == 2
    assert optimized_op_types(load_model(result.model))["Resize"] == 1
    assert model.ByteSize() / result.model.ByteSize() > 3
    assert sqnr(model, result.model, pictures((2, 9, 9), (1, 5, 31)))[0] > 28


@pytest.mark.parametrize(
    ("region", "shapes", "target"),
    [
        (RESIZED, [(1, 9, 9 + index) for index in range(8)], "cpu"),
        (RESIZED, [(1, 9, 9)] * 8, "npu"),
        (f"{AREA} p = ConstantOfShape(sizes)", [(1, 9, 9)] * 8, "cpu"),
        (RESIZED, [], "cpu"),
    ],
    ids=["no usual shape", "another runtime", "nothing to save", "no samples"],
)
def test_the_default_adds_no_needless_branch(region, shapes, target):
    model = positions(region)
    result = nc_onnx.quantize(model, data=pictures(*shapes) or None, target=target, verify=False)
    assert not op_types(result.model)["If"] and "precompute" not in result.report.recipe


def test_noise_is_not_frozen():
    model = positions(f"{RESIZED.replace('p =', 'r =')} n = RandomNormalLike(r) p = Add(n, r)")
    for options in ({"data": pictures(*[(1, 9, 9)] * 2)}, {"axes": {"H": 9, "W": 9}}):
        nodes = precomputed(model, **options).graph.node
        assert [node.op_type for node in nodes].count("RandomNormalLike") == 1


@pytest.mark.parametrize("region", ["resized", "own shape", "in two steps"])
@pytest.mark.parametrize(("height", "width"), [(5, 7), (9, 3)])
def test_fixed_axes_fold_the_table_though_the_batch_is_free(region, height, width):
    model = positions(REGIONS[region])
    result = precomputed(model, axes={"H": height, "W": width})
    # Inference does not follow a Resize, so the shape of a sum with one is not known to be fixed.
    assert op_types(result)["Resize"] <= (region == "in two steps")
    assert result.ByteSize() < model.ByteSize() / 3
    assert_same(model, result, pictures((1, height, width), (3, height, width)))


def test_a_larger_result_is_left_for_the_runtime_to_fold():
    model = positions(side=6)
    result = precomputed(model, axes={"H": 30, "W": 20})
    assert result.ByteSize() < model.ByteSize() + 200
    assert not optimized_op_types(load_model(result))["Resize"]
    assert_same(model, result, pictures((2, 30, 20)))


def test_one_fixed_axis_is_not_taken_for_both():
    model = positions()
    result = precomputed(model, axes={"H": 5})
    assert_same(model, result, pictures((1, 5, 7), (2, 5, 11)))


@pytest.mark.parametrize("target", ["cpu", "onnx", "npu"])
def test_the_default_folds_fixed_axes_and_stores_the_result_as_integers(target):
    model = positions(side=40)
    feeds = pictures(*[(2, 12, 12)] * 8)
    result = nc_onnx.quantize(model, data=feeds, axes={"H": 12, "W": 12}, target=target)
    assert not op_types(result.model)["Resize"] + op_types(result.model)["If"]
    assert result.model.ByteSize() < 4 * 32 * 12 * 12 * 0.6
    assert sqnr(model, result.model, pictures((1, 12, 12)), fused=target != "npu")[0] > 20


def test_a_shape_that_follows_the_values_gets_no_branch():
    model = positions(
        """top = ReduceMax<keepdims = 0>(x) n = Cast<to = 7>(top) k = Mul(n, four) ks = Add(k, two)
        line = ConstantOfShape(ks) ls = Shape(line) sizes = Concat<axis = 0>(planes, ls, ls)
        r = Resize<mode = "cubic">(table, , , sizes) e = Erf(r) m = Mul(e, top)
        p = GlobalAveragePool(m)"""
    )
    feeds = [{"x": np.full((1, 32, 4, 4), level, np.float32)} for level in (3, 5)]
    assert not op_types(precomputed(model, data=feeds))["If"]


def test_branches_hide_no_attention_from_the_rewrite_that_fuses_it():
    """The queries are learned, as in a detector's decoder, so they depend on the batch alone."""
    text = """(float[N,T,64] x) => (float[N,50,64] y) {
        n = Shape<end = 1>(x) size = Concat<axis = 0>(n, rest) e = Expand(queries, size)
        a = MatMul(e, wq) b = Reshape(a, heads) q = Transpose<perm = [0, 2, 1, 3]>(b)
        c = MatMul(x, wk) d = Reshape(c, heads) k = Transpose<perm = [0, 2, 3, 1]>(d)
        f = MatMul(x, wv) g = Reshape(f, heads) v = Transpose<perm = [0, 2, 1, 3]>(g)
        s = MatMul(q, k) p = Softmax<axis = -1>(s) m = MatMul(p, v)
        t = Transpose<perm = [0, 2, 1, 3]>(m) j = Reshape(t, joined) y = MatMul(j, wo) }"""
    weights = dict.fromkeys(("wq", "wk", "wv", "wo"), (64, 64))
    shapes = {"rest": [50, 64], "heads": [0, 0, 4, 16], "joined": [0, 0, 64]}
    model, samples = written(text, queries=(1, 50, 64), **weights, **shapes)
    config = PrecomputeConfig() + nc_onnx.StreamlineConfig()
    result = nc_onnx.quantize(model, None, config, data=samples, verify=False)
    assert {"fuse_attention", "fold_usual_shapes"} <= result.report.rewrites.keys()
    assert_same(model, result.model, [samples[0], {"x": GraphBuilder().normal(3, 7, 64)}])
