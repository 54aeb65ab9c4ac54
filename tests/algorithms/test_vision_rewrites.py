"""The rewrites of the operators between Convs, and of the first Conv, keep what a model computes.

Each is tried on seeded random cases, and on other sizes than it was calibrated on.
"""

import numpy as np
import onnx
import pytest

import nc_onnx
from nc_onnx.graph.loading import load_model
from nc_onnx.plugin import Target
from nc_onnx.runtime.profiling import operator_times
from nc_onnx.runtime.session import RuntimeOptions
from tests.models.builder import op_types, run, sqnr
from tests.models.written import written

FORMATS = ["QDQ", "QOperator"]
#: Weights that cannot saturate, and the costs of a processor with AVX-512.
WIDE_VECTORS = Target("wide", "AVX-512", {"reduce_range": True}, costs={"converted_silu": 44})
#: A processor on which every stem gains by blocks.
SLOW_PATCHES = Target("slow", "patches", {"reduce_range": True}, costs={"static_patches": 1000})


def pictures(rng, *shape, count=4):
    return [{"x": rng.normal(size=shape).astype("f")} for _ in range(count)]


def both(model, samples, rule, static=None, **options):
    """The static model with all rewrites, and the same without the field `rule`."""
    options = {"data": samples, "verify": False, **options}
    return [
        nc_onnx.quantize(model, None, {"static_quant": static or {}, "streamline": own}, **options)
        for own in ({}, {rule: False})
    ]


def kernels(result, feed):
    """The operators that run, after onnxruntime has moved and cancelled the Transposes."""
    times = operator_times(load_model(result.model), RuntimeOptions(), feed, runs=1)
    return {name: nodes for name, (nodes, _) in times.items()}


def softmax(rank, axis, opset):
    axes = ",".join("abcde"[:rank])
    text = f"(float[{axes}] x) => (float[{axes}] y) {{ [soft] y = Softmax<axis = {axis}>(x) }}"
    return written(text, opset)[0]


@pytest.mark.parametrize("seed", range(12))
def test_an_inner_softmax_gives_the_same_shares_for_any_shape(seed):
    rng = np.random.default_rng(seed)
    rank = 4 + seed % 2
    axis = int(rng.integers(rank - 2))
    shape = [1] * (rank - 2) + [24, 24]
    shape[axis] = 40 if seed % 4 < 2 and axis else 3
    model = softmax(rank, axis - rank * (seed % 3 == 0), (13, 17, 18, 21)[seed // 3])
    samples = pictures(rng, *shape, count=1)
    result = nc_onnx.quantize(model, None, "streamline", data=samples, verify=False)
    onnx.checker.check_model(result.model, full_check=True)
    assert result.report.rewrites == {"inner_softmax": 1}
    assert op_types(result.model)["Softmax"] == (shape[axis] == 40)
    for other in (rng.integers(1, 7, rank), rng.integers(1, 7, rank), [0, *shape[1:]]):
        x = rng.normal(0, 100, other).astype("f")
        x[x < -150] = -np.inf
        got, want = (run(each, {"x": x})[0] for each in (result.model, model))
        assert got.shape == want.shape
        np.testing.assert_allclose(got[np.isfinite(want)], want[np.isfinite(want)], atol=1e-6)


@pytest.mark.parametrize(
    ("axis", "shape", "fields", "target"),
    [
        (3, (1, 8, 24, 24), {}, "cpu"),
        (2, (1, 8, 64, 24), {}, "cpu"),
        (1, (1, 4, 2, 2), {}, "cpu"),
        (1, (1, 8, 24, 24), {"nodes_to_exclude": ["soft"]}, "cpu"),
        (1, (1, 8, 24, 24), {}, "tensorrt"),
    ],
    ids=["last axis", "fast already", "tiny", "excluded", "another runtime"],
)
def test_a_softmax_stays_where_no_form_pays(axis, shape, fields, target):
    samples = pictures(np.random.default_rng(0), *shape, count=1)
    options = {"data": samples, "target": target, "verify": False}
    result = nc_onnx.quantize(softmax(4, axis, 17), None, {"streamline": fields}, **options)
    assert op_types(result.model) == {"Softmax": 1}


def upsampler(resize, channels=32, opset=17, **constants):
    text = f"""(float[n,4,h,w] x) => (float[n,8,u,v] y) {{
        a = Conv(x, first) {resize} y = Conv(b, second) }}"""
    weights = {"first": (channels, 4, 1, 1), "second": (8, channels, 1, 1)}
    return written(text, opset, **weights, **constants)[0]


COORDINATES = ["asymmetric", "half_pixel", "align_corners", "pytorch_half_pixel"]
ROUNDINGS = ["floor", "round_prefer_floor", "round_prefer_ceil", "ceil"]


@pytest.mark.parametrize("seed", range(12))
def test_a_resize_by_gather_gives_the_same_integers_for_any_size(seed):
    rng = np.random.default_rng(seed)
    how = f'coordinate_transformation_mode = "{rng.choice(COORDINATES)}"'
    operator = f'Resize<{how}, nearest_mode = "{rng.choice(ROUNDINGS)}">'
    scales = rng.choice([0.7, 1.05, 1.5, 2, 2, 3], 2).tolist()
    resize, constants = [
        (f'b = {operator}(a, "", scales)', {"scales": [1.0, 1.0, *scales]}),
        (
            f"""s = Shape(a) front = Slice(s, zero, two) sizes = Concat<axis = 0>(front, area)
            b = {operator}(a, "", "", sizes)""",
            {"zero": [0], "two": [2], "area": [37, 50]},
        ),
        (
            f"""t = Transpose<perm = [0,2,3,1]>(a) r = {operator}(t, "", scales)
            b = Transpose<perm = [0,3,1,2]>(r)""",
            {"scales": [1.0, *scales, 1.0]},
        ),
    ][seed % 3]
    model = upsampler(resize, opset=(13, 19)[seed // 6], **constants)
    static = {"quant_format": FORMATS[seed % 2]}
    fast, plain = both(model, pictures(rng, 1, 4, 32, 32), "resize", static)
    onnx.checker.check_model(fast.model, full_check=True)
    assert fast.report.rewrites == {"resize_by_gather": 1}
    for shape in [(1, 4, 7, 13), (3, 4, 10, 2), (2, 4, 33, 16)]:
        others = pictures(rng, *shape, count=1)
        np.testing.assert_array_equal(run(fast.model, others[0]), run(plain.model, others[0]))
        assert min(sqnr(model, fast.model, others)) > 25
    assert kernels(fast, others[0])["Transpose"] <= kernels(plain, others[0])["Transpose"]


def test_a_height_that_the_samples_keep_is_not_taken_for_the_channels():
    text = """(float[n,4,h,w] x, float[n,p,q,32] like) => (float[n,8,p,q] y) {
        a = Conv(x, first) t = Transpose<perm = [0,2,3,1]>(a) sizes = Shape(like)
        r = Resize(t, "", "", sizes) b = Transpose<perm = [0,3,1,2]>(r) y = Conv(b, second) }"""
    model, _ = written(text, first=(32, 4, 1, 1), second=(8, 32, 1, 1))
    rng = np.random.default_rng(0)
    like = np.zeros((1, 32, 64, 32), "f")
    samples = [{**each, "like": like} for each in pictures(rng, 1, 4, 32, 32)]
    fast, plain = both(model, samples, "resize")
    assert fast.report.rewrites == {"resize_by_gather": 1}
    feed = {**pictures(rng, 1, 4, 16, 16)[0], "like": like}
    np.testing.assert_array_equal(run(fast.model, feed), run(plain.model, feed))


@pytest.mark.parametrize(
    ("mode", "channels", "scales"),
    [("linear", 32, [1, 1, 2, 2]), ("nearest", 4, [1, 1, 2, 2]), ("nearest", 32, [2, 1, 2, 2])],
)
def test_a_resize_stays_if_it_blends_or_has_few_channels_or_resizes_the_batch(
    mode, channels, scales
):
    resize = f'b = Resize<mode = "{mode}">(a, "", scales)'
    model = upsampler(resize, channels, scales=np.float32(scales))
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "m"
    fast, plain = both(model, pictures(np.random.default_rng(0), 1, 4, 32, 32), "resize")
    assert fast.model == plain.model


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(("field", "places"), [("nodes_to_exclude", 0), ("nodes_to_quantize", 1)])
def test_selectors_know_a_quantized_node_by_the_users_name(form, field, places):
    model = upsampler('[up] b = Resize(a, "", scales)', scales=[1.0, 1.0, 2.0, 2.0])
    config = {"static_quant": {"quant_format": form}, "streamline": {field: ["up"]}}
    samples = pictures(np.random.default_rng(0), 1, 4, 32, 32)
    report = nc_onnx.quantize(model, None, config, data=samples, verify=False).report
    assert report.rewrites.get("resize_by_gather", 0) == places


SILU = "g = Sigmoid(a) b = Mul({})"
GELU = "s = Div(a, root) e = Erf(s) g = Add(e, one) p = Mul(a, g) b = Mul(p, half)"


@pytest.mark.parametrize(
    ("activation", "kernel"),
    [(SILU.format("a, g"), "QuickGelu"), (SILU.format("g, a"), "QuickGelu"), (GELU, "Gelu")],
)
def test_a_float_activation_behind_an_integer_conv_is_one_kernel(activation, kernel):
    text = f"(float[n,8,h,w] x) => (float[n,16,h,w] b) {{ a = Conv(x, w) {activation} }}"
    model, _ = written(text, w=(16, 8, 1, 1), root=2**0.5, one=1.0, half=0.5)
    rng = np.random.default_rng(0)
    fast, plain = both(model, pictures(rng, 1, 8, 16, 16), "activations")
    others = pictures(rng, 3, 8, 5, 9, count=1)
    assert fast.report.rewrites == {"fuse_activation": 1}
    assert kernels(fast, others[0])[kernel] == 1 and kernel not in kernels(plain, others[0])
    np.testing.assert_allclose(run(fast.model, others[0]), run(plain.model, others[0]), atol=1e-5)
    assert min(sqnr(model, fast.model, others)) > 25
    portable, _ = both(model, others, "activations", target="onnx")
    assert {node.domain for node in portable.model.graph.node} == {""}


def silu_blocks(axes):
    """Two SiLUs between Convs, with a Split and a Concat as in a YOLO."""
    text = f"""(float[n,8,{axes}] x) => (float[n,8,{axes}] y) {{
        a = Conv(x, w1) {SILU.format("a, g")} left, right = Split<axis = 1>(b)
        c = Conv(right, w2) k = Sigmoid(c) d = Mul(k, c) sum = Add(right, d)
        joined = Concat<axis = 1>(left, right, sum) y = Conv(joined, w3) }}"""
    ones = [1] * len(axes.split(","))
    shapes = {"w1": (32, 8, *ones), "w2": (16, 16, *ones), "w3": (8, 48, *ones)}
    rng = np.random.default_rng(1)
    weights = {name: rng.normal(0, 0.3, shape).astype("f") for name, shape in shapes.items()}
    return written(text, **weights)[0]


@pytest.mark.parametrize(("axes", "sizes"), [("h,w", (32, 32)), ("t", (1024,))])
def test_a_static_silu_in_float_is_no_less_accurate_and_needs_no_transposes(axes, sizes):
    model = silu_blocks(axes)
    rng = np.random.default_rng(0)
    fast, plain = both(model, pictures(rng, 1, 8, *sizes), "silu", target=WIDE_VECTORS)
    others = pictures(rng, 3, 8, *(size // 3 + 1 for size in sizes))
    assert fast.report.rewrites == {"silu_in_float": 2}
    assert min(sqnr(model, fast.model, others)) > min(sqnr(model, plain.model, others)) - 0.1 > 20
    ran = kernels(fast, others[0])
    assert (ran["QuickGelu"], ran["QLinearConv"], ran["QLinearAdd"]) == (2, 3, 1)
    assert ran["Transpose"] == kernels(plain, others[0])["Transpose"]


@pytest.mark.parametrize(
    ("options", "places"),
    [
        ({"target": "cpu-vnni"}, 2),
        ({"target": "cpu-vnni", "min_runtime": "1.23"}, 0),
        ({"target": "cpu"}, 0),
        ({"target": "cpu-armv8"}, 0),
    ],
)
def test_a_static_silu_goes_to_float_only_where_that_kernel_is_fast(options, places):
    samples = pictures(np.random.default_rng(0), 1, 8, 32, 32)
    result, _ = both(silu_blocks("h,w"), samples, "silu", **options)
    assert result.report.rewrites.get("silu_in_float", 0) == places


def stem(attributes, weight, is_nhwc=False, opset=17):
    channels = weight.shape[1]
    given = f"n,h,w,{channels}" if is_nhwc else f"n,{channels},h,w"
    text = f"""(float[{given}] x) => (float[n,8,u,v] y) {{
        picture = {"Transpose<perm = [0,3,1,2]>" if is_nhwc else "Identity"}(x)
        [stem] a = Conv<{attributes}>(picture, first, bias) b = Relu(a)
        [next] y = Conv(b, second) }}"""
    second = (8, len(weight), 1, 1)
    return written(text, opset, first=weight, bias=(len(weight),), second=second)[0]


@pytest.mark.parametrize("seed", range(16))
def test_a_stem_in_blocks_gives_the_same_integers_for_any_size(seed):
    rng = np.random.default_rng(seed)
    channels, strides = [(3, [2, 2]), (1, [2, 2]), (3, [4, 4]), (6, [1, 2])][rng.integers(4)]
    window = [int(rng.integers(stride, 9)) for stride in strides]
    padding = f"pads = {rng.integers(0, 4, 4).tolist()}"
    if seed % 4 == 3:
        padding = f'auto_pad = "{["SAME_UPPER", "SAME_LOWER", "VALID"][seed // 4 % 3]}"'
    is_nhwc = seed % 3 == 0
    weight = rng.normal(0, 0.1, (16, channels, *window)).astype("f")
    model = stem(f"strides = {strides}, {padding}", weight, is_nhwc, (11, 13, 17, 21)[seed // 4])

    def feeds(batch, *area, count):
        shape = (batch, *area, channels) if is_nhwc else (batch, channels, *area)
        return pictures(rng, *shape, count=count)

    static = {"quant_format": FORMATS[seed % 2]}
    fast, plain = both(model, feeds(1, 64, 64, count=4), "stem", static, target=SLOW_PATCHES)
    onnx.checker.check_model(fast.model, full_check=True)
    assert fast.report.rewrites == {"stem_in_blocks": 1}
    for shape in [(1, 8, 8), (2, 9, 14), (3, 31, 17), (1, 22, 23)]:
        others = feeds(*shape, count=1)
        np.testing.assert_array_equal(run(fast.model, others[0]), run(plain.model, others[0]))
        assert min(sqnr(model, fast.model, others)) > 25
    assert kernels(fast, others[0])["QLinearConv"] == 2


@pytest.mark.parametrize("rule", ["SAME_UPPER", "SAME_LOWER"])
def test_a_stem_in_blocks_may_have_a_kernel_smaller_than_its_stride(rule):
    rng = np.random.default_rng(0)
    weight = rng.normal(0, 0.1, (16, 3, 2, 3)).astype("f")
    model = stem(f'strides = [4,4], auto_pad = "{rule}"', weight)
    fast, plain = both(model, pictures(rng, 1, 3, 128, 128), "stem", target=SLOW_PATCHES)
    assert fast.report.rewrites == {"stem_in_blocks": 1}
    for shape in [(1, 3, 8, 12), (2, 3, 9, 14), (1, 3, 15, 7)]:
        (feed,) = pictures(rng, *shape, count=1)
        np.testing.assert_array_equal(run(fast.model, feed), run(plain.model, feed))


def bright_stem():
    """Filters whose neighbours down a column add up, while those that were paired before cancel."""
    weight = np.resize(np.float32([1, -1]), (64, 7 * 6 * 3)).reshape(64, 7, 6, 3)
    model = stem("strides = [2,2], pads = [3,3,3,3]", weight.transpose(0, 3, 1, 2).copy())
    rng = np.random.default_rng(0)
    return model, [{"x": rng.uniform(0, 1, (1, 3, 64, 64)).astype("f")} for _ in range(8)]


@pytest.mark.parametrize("rounding", [{}, {"gptq": {}}])
@pytest.mark.parametrize("is_random", [False, True])
def test_the_pairs_of_a_stem_in_blocks_cannot_saturate(rounding, is_random):
    model, samples = bright_stem()
    if is_random:
        weight = np.random.default_rng(0).normal(0.05, 0.1, (64, 3, 7, 7)).astype("f")
        model = stem("strides = [2,2], pads = [3,3,3,3]", weight)
    config = {"static_quant": {"safe_pairs": True}, "streamline": {}, **rounding}
    result = nc_onnx.quantize(model, None, config, data=samples, verify=False)
    stored = map(onnx.numpy_helper.to_array, result.model.graph.initializer)
    (kernel,) = (array.astype(int) for array in stored if array.shape[:2] == (64, 12))
    assert 120 < np.abs(kernel[:, ::2] + kernel[:, 1::2]).max() <= 128
    assert np.abs(kernel).max() > 100 or not is_random
    # A layer's own error is measured before the rewrite, as a search's trials are.
    assert result.report.layer_errors[0].own_sqnr_db > 25
    assert min(sqnr(model, result.model, samples)) > 25


@pytest.mark.parametrize(
    "more",
    [
        {"mixed_precision": {"layers": {"stem": "float_compute"}}},
        {"streamline": {"nodes_to_exclude": ["stem"]}},
        {"static_quant": {"activation_type": "int8"}},
    ],
)
def test_a_stem_keeps_its_shape_unless_it_gets_the_fast_integer_kernel(more):
    model, samples = bright_stem()
    config = {"static_quant": {}, "streamline": {}, **more}
    result = nc_onnx.quantize(model, None, config, data=samples, verify=False)
    assert not result.report.rewrites and not op_types(result.model)["Pad"]


@pytest.mark.parametrize(
    ("target", "places"),
    [("cpu", 1), ("cpu-vnni", 1), ("cpu-armv8", 0), ("web", 0), ("openvino", 0), ("tensorrt", 0)],
)
def test_a_stem_gets_blocks_only_where_their_kernel_is_faster(target, places):
    model, samples = bright_stem()
    result, _ = both(model, samples, "stem", target=target)
    assert result.report.rewrites.get("stem_in_blocks", 0) == places


@pytest.mark.parametrize("form", FORMATS)
def test_a_stem_is_told_from_a_layer_that_has_its_quantized_name(form):
    model, samples = bright_stem()
    next(node for node in model.graph.node if node.name == "next").name = "stem_quant"
    fast, plain = both(model, samples, "stem", {"quant_format": form})
    assert fast.report.rewrites == {"stem_in_blocks": 1}
    np.testing.assert_array_equal(run(fast.model, samples[0]), run(plain.model, samples[0]))


def test_the_default_recipe_takes_the_rewrites_that_pay_and_keeps_to_an_old_runtime():
    text = """(float[n,3,h,w] x) => (float[n,4,u,v] y) {
        a = Conv<strides = [2,2], pads = [3,3,3,3]>(x, first) b = Relu(a)
        c = Conv<pads = [1,1,1,1]>(b, second) d = Resize(c, "", scales)
        e = Conv<pads = [1,1,1,1]>(d, third) f = Relu(e) g = Conv(f, last, lead)
        y = Softmax<axis = 1>(g) }"""
    rng = np.random.default_rng(0)
    shapes = {"first": (64, 3, 7, 7), "second": (32, 64, 3, 3), "third": (32, 32, 3, 3)}
    shapes["last"] = (4, 32, 1, 1)
    weights = {name: rng.normal(0, 0.05, shape).astype("f") for name, shape in shapes.items()}
    # One class leads clearly, so that no layer is raised for the sake of near ties.
    model, _ = written(text, scales=[1.0, 1.0, 2.0, 2.0], lead=[4.0, 0.0, 0.0, 0.0], **weights)
    result = nc_onnx.quantize(model, data=pictures(rng, 1, 3, 48, 48, count=8), verify=False)
    assert result.report.rewrites.keys() == {"stem_in_blocks", "resize_by_gather", "inner_softmax"}
    assert result.report.min_runtime == "1.17"
    assert min(sqnr(model, result.model, pictures(rng, 2, 3, 21, 35))) > 30


@pytest.mark.parametrize("form", FORMATS)
def test_a_stem_in_blocks_is_reported_and_compared_as_the_users_layer(form):
    model, samples = bright_stem()
    fast, plain = both(model, samples, "stem", {"quant_format": form}, verify=True)
    compared = nc_onnx.compare(model, fast.model, data=samples)
    for report in (fast.report, compared):
        assert (report.layers[0].name, report.layers[0].kernel) == ("stem", "QLinearConv")
        own = report.layer_errors[0].own_sqnr_db
        assert own == pytest.approx(plain.report.layer_errors[0].own_sqnr_db, abs=1)


def test_a_stem_in_blocks_takes_integer_pictures():
    model, samples = bright_stem()
    fast, plain = both(model, samples, "stem", integer_io="inputs")
    assert fast.report.rewrites and fast.report.integer_io == plain.report.integer_io
    feed = {"x": np.random.default_rng(0).integers(0, 256, (2, 3, 15, 20), np.uint8)}
    np.testing.assert_array_equal(run(fast.model, feed), run(plain.model, feed))
