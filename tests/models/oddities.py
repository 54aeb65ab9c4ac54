"""More trap models: odd shapes, types, wiring and operators. Each keeps 20 dB at 8 bits."""

from __future__ import annotations

from functools import partial

import numpy as np

from tests.models.written import written

CASES = {}
W, K = (16, 16), (4, 4, 3, 3)
ROWS = "(float[8,16] x) => (float[8,16] y)"
IMAGE = "(float[2,4,6,6] x) => (float[2,4,6,6] y)"
FREE_IMAGE = "(float[2,4,6,6] x) => (float[a,b,c,d] y)"
EITHER = "(float[8,16] x, bool c) => (float[8,16] y)"
CONV = "Conv<pads=[1,1,1,1]>"
LOWEST = float(np.finfo(np.float32).min)
CAUSAL = np.tril(np.ones((8, 8), bool))


def case(name: str, signature: str, nodes: str, opset: int = 17, **options) -> None:
    CASES[name] = partial(written, f"{signature} {{ {nodes} }}", opset, **options)


def branches(then: str, otherwise: str, kind: str = "float[8,16]") -> str:
    """An If on `c` whose branches make `t` and `e`."""
    return (
        f"If<then_branch=a() => ({kind} t) {{ {then} }}, "
        f"else_branch=b() => ({kind} e) {{ {otherwise} }}>(c)"
    )


def loop(nodes: str, operands: str = "n, , x", more: str = "") -> str:
    """A Loop whose body turns `s` into `t`."""
    return (
        f"Loop<body=b(int64 i, bool go, float[8,16] s) => (bool on, float[8,16] t{more}) "
        f"{{ on = Identity(go) {nodes} }}>({operands})"
    )


# Ranks and broadcasting
LAYER = "m = MatMul(x, w) a = Add(m, b) r = Relu(a) y = MatMul(r, v)"
for name, source, bias, result in [
    ("vector_input", "16", (16,), "16"),
    ("rank5_input", "2,1,3,2,16", (16,), "2,1,3,2,16"),
    ("scalar_bias", "8,16", (), "8,16"),
    ("one_element_bias", "8,16", (1,), "8,16"),
    ("column_bias", "16,16", (16, 1), "16,16"),
    ("full_bias", "8,16", (8, 16), "8,16"),
    ("rank_raising_bias", "8,16", (1, 1, 16), "1,8,16"),
    ("widening_bias", "1,16", (3, 16), "3,16"),
]:
    case(name, f"(float[{source}] x) => (float[{result}] y)", LAYER, w=W, b=bias, v=W)
case("bias_widens_one_column", ROWS, LAYER, w=(16, 1), b=(16,), v=W)
GEMM = "m = Gemm(x, w, b) r = Relu(m) y = Gemm(r, v)"
for name, bias in [("scalar", ()), ("one", (1,)), ("row", (1, 16)), ("column", (8, 1))]:
    case(f"gemm_{name}_bias", ROWS, GEMM, w=W, b=bias, v=W)
case("gemm_computed_bias", ROWS, "m = Gemm(x, w, x) y = Gemm<beta=0.0>(m, v, x)", w=W, v=W)
case(
    "gemm_weight_first", ROWS, "m = Gemm<transA=1>(u, x, b) y = Gemm(m, v)", u=(8, 8), b=(16,), v=W
)
case("gemm_then_add", ROWS, "m = Gemm<alpha=-2.0>(x, w) a = Add(b, m) y = Gemm(a, w)", w=W, b=(16,))
case(
    "conv_computed_bias",
    IMAGE,
    f"b = ReduceMax<axes=[0,2,3], keepdims=0>(x) y = {CONV}(x, k, b)",
    k=K,
)
case("conv_computed_kernel", FREE_IMAGE, f"m = {CONV}(x, k) y = Conv<pads=[2,2,2,2]>(m, x)", k=K)
case("conv_of_constant", FREE_IMAGE, f"m = {CONV}(x, k) y = Conv(p, m)", k=K, p=(1, 4, 9, 9))
case(
    "conv_same_lower",
    FREE_IMAGE,
    'm = Conv<auto_pad="SAME_LOWER", strides=[2,1]>(x, k) y = Conv<dilations=[1,2], '
    "pads=[0,2,1,0]>(m, l)",
    k=(4, 4, 2, 2),
    l=(3, 4, 1, 2),
)
case(
    "depth_multiplier",
    FREE_IMAGE,
    "m = Conv<group=4>(x, k, b) y = Conv(m, l)",
    k=(8, 1, 3, 3),
    b=(8,),
    l=(1, 8, 1, 1),
)
case(
    "conv_add_along_width",
    "(float[2,4,4,4] x) => (float[2,4,4,4] y)",
    f"m = {CONV}(x, k) a = Add(m, b) y = {CONV}(a, k)",
    k=K,
    b=(4,),
)
case(
    "scalar_activations",
    "(float[8,16] x, float s) => (float[8,16] y)",
    "m = MatMul(x, w) g = Sigmoid(s) p = Mul(m, g) y = MatMul(p, w)",
    w=W,
)
case(
    "dot_product",
    "(float[8,16] x) => (float[8] y)",
    "m = MatMul(x, w) y = MatMul(m, v)",
    w=W,
    v=(16,),
)
case(
    "stacked_weights",
    "(float[8,16] x) => (float[3,8,16] y)",
    LAYER,
    w=(3, 16, 16),
    b=(16,),
    v=(1, 16, 16),
)
case("einsum", ROWS, 'm = MatMul(x, w) y = Einsum<equation="ij,kj->ik">(m, w)', w=W)

# Empty tensors
case(
    "always_empty_input",
    "(float[8,16] x, float[0,16] p) => (float[8,16] y, float[0,16] z)",
    "z = MatMul(p, w) m = MatMul(x, w) j = Concat<axis=0>(z, m) y = MatMul(j, v)",
    w=W,
    v=W,
)
case(
    "empty_weight",
    "(float[8,16] x) => (float[8,16] y, float[8,0] z)",
    "z = MatMul(x, e) m = MatMul(x, w) j = Concat<axis=1>(m, z, n) y = MatMul(j, w)",
    w=W,
    e=(16, 0),
    n=(8, 0),
)
case(
    "sometimes_empty_rows",
    "(float[N,16] x) => (float[N,16] y)",
    LAYER,
    w=W,
    b=(16,),
    v=W,
    feed={"x": lambda i: np.sin(np.arange(i % 4 * 64, dtype=np.float32)).reshape(-1, 16)},
)
case(
    "sometimes_empty_images",
    "(float[N,4,6,6] x) => (float[N,4,1,1] y)",
    f"m = {CONV}(x, k) s = Add(m, x) p = GlobalAveragePool(s) y = Conv(p, l)",
    k=K,
    l=(4, 4, 1, 1),
    feed={"x": lambda i: 1 + np.sin(np.arange(i % 3 * 144, dtype=np.float32)).reshape(-1, 4, 6, 6)},
)

# Sequences, optionals, strings and classical machine learning
case(
    "through_a_sequence",
    ROWS,
    "m = MatMul(x, w) s = SequenceConstruct(m, x) a = SequenceAt(s, i) y = MatMul(a, v)",
    w=W,
    v=W,
    i=0,
)
case(
    "sequence_map",
    "(float[8,16] x) => (float[16,16] y)",
    "m = MatMul(x, v) s = SequenceConstruct(m, x) q = SequenceMap<body=b(float[8,16] e) "
    "=> (float[8,16] o) { o = MatMul(e, w) }>(s) y = ConcatFromSequence<axis=0>(q)",
    w=W,
    v=W,
)
case(
    "sequence_in_loop",
    "(float[8,16] x) => (float[24,16] y)",
    "e = SequenceEmpty() q = Loop<body=b(int64 i, bool go, seq(float[8,16]) s) => (bool "
    "on, seq(float[8,16]) t) { on = Identity(go) m = MatMul(x, w) t = SequenceInsert(s, "
    "m) }>(n, , e) y = ConcatFromSequence<axis=0>(q)",
    w=W,
    n=3,
)
case(
    "sequence_input",
    "(seq(float[8,16]) s) => (float[8,16] y)",
    "a = SequenceAt(s, i) y = MatMul(a, w)",
    w=W,
    i=1,
    feed={"s": lambda i: list(np.sin(i + np.arange(256, dtype=np.float32)).reshape(2, 8, 16))},
)
case(
    "optional_value",
    EITHER,
    "m = MatMul(x, w) o = Optional(m) y = "
    + branches("g = OptionalGetElement(o) t = MatMul(g, v)", "e = MatMul(x, v)"),
    w=W,
    v=W,
)
case(
    "optional_input",
    "(float[8,16] x, optional(float[8,16]) o) => (float[8,16] y)",
    "c = OptionalHasElement(o) y = "
    + branches("g = OptionalGetElement(o) t = MatMul(g, v)", "e = MatMul(x, w)"),
    w=W,
    v=W,
    feed={"o": lambda i: np.ones((8, 16), np.float32) if i % 2 else None},
)
case(
    "classical_operators",
    ROWS,
    "s = ai.onnx.ml.Scaler<offset=[0.5], scale=[2.0]>(x) m = MatMul(s, w) n = "
    'ai.onnx.ml.Normalizer<norm="L2">(m) y = MatMul(n, v)',
    w=W,
    v=W,
)
case(
    "string_input",
    "(string[3] x) => (float[3,16] y)",
    'i = ai.onnx.ml.LabelEncoder<keys_strings=["a","b"], values_int64s=[1,2], '
    "default_int64=0>(x) e = Gather(t, i) y = MatMul(e, w)",
    t=W,
    w=W,
    feed={"x": lambda i: np.array(["a", "b", "c" * i], object)},
)
case(
    "byte_image",
    "(uint8[2,6,6,4] x) => (float[2,4,6,6] y)",
    f"f = Cast<to=1>(x) t = Transpose<perm=[0,3,1,2]>(f) y = {CONV}(t, k)",
    k=K,
)
case(
    "integer_matmul",
    "(float[8,16] x, int64[2,16] j) => (float[8,16] y, int64[2,16] z)",
    "y = MatMul(x, w) z = MatMul(j, u)",
    w=W,
    u=np.eye(16, dtype=np.int64),
)
case(
    "byte_lookup_table",
    "(float[8,16] x, int64[8] j) => (float[8,16] y)",
    "g = Gather(t, j) f = Cast<to=1>(g) a = Add(x, f) y = MatMul(a, w)",
    w=W,
    t=np.eye(64, 16, dtype=np.uint8),
)
case(
    "boolean_pattern_as_bytes",
    ROWS,
    "f = Cast<to=1>(t) m = MatMul(x, w) p = Mul(m, f) y = ReduceSum<keepdims=0>(p, a)",
    w=W,
    a=[0],
    t=np.ones((4, 8, 16), np.uint8),
)

# Wiring
case(
    "weight_is_output",
    "(float[8,16] x) => (float[8,16] y, float[16,16] w, float[16] b)",
    "m = MatMul(x, w) y = Add(m, b)",
    w=W,
    b=(16,),
)
case(
    "constant_outputs",
    "(float[8,16] x) => (float[8,16] y, float[2] k, float[16,16] t)",
    "k = Constant<value=float[2] {1, 2}>() t = Transpose(w) y = MatMul(x, t)",
    w=W,
)
case(
    "weight_is_addend",
    "(float[16,16] x) => (float[16,16] y)",
    "m = MatMul(x, w) a = Add(m, w) y = MatMul(a, w)",
    w=W,
)
case(
    "weight_on_both_sides",
    "(float[16,16] x) => (float[16,16] y)",
    "m = MatMul(x, w) a = MatMul(w, m) p = MatMul(w, w) y = MatMul(a, p)",
    w=W,
)
case(
    "weight_shape_is_read",
    ROWS,
    "s = Shape(w) e = ConstantOfShape<value=float[1] {0.1}>(s) m = MatMul(x, w) y = MatMul(m, e)",
    w=W,
)
case(
    "same_operand_twice",
    IMAGE,
    f"m = {CONV}(x, k) a = Add(m, m) j = Concat<axis=1>(a, a) y = {CONV}(j, l)",
    k=K,
    l=(4, 8, 3, 3),
)
case(
    "every_tensor_is_output",
    "(float[2,4,6,6] x) => (float[2,4,6,6] m, float[2,4,6,6] r, float[2,4,6,6] p, "
    "float[2,4,6,6] y)",
    f"m = {CONV}(x, k) r = Relu(m) p = MaxPool<kernel_shape=[1,1]>(r) y = {CONV}(p, k)",
    k=K,
)
case(
    "unused_input",
    "(float[8,16] x, float[3] u) => (float[8,16] y)",
    "d = MatMul(x, v) y = MatMul(x, w)",
    w=W,
    v=W,
)
case(
    "no_inputs",
    "() => (float[8,16] y, float[8,16] z)",
    "x = RandomNormal<shape=[8,16], seed=1.0>() y = MatMul(x, w) z = Identity(y)",
    w=W,
)
case(
    "max_pool_indices",
    FREE_IMAGE,
    f"m = {CONV}(x, k) p, i = MaxPool<kernel_shape=[1,1]>(m) q = {CONV}(p, k) y = "
    "MaxUnpool<kernel_shape=[1,1]>(q, i)",
    k=K,
)
case(
    "pooling_options",
    FREE_IMAGE,
    f"m = {CONV}(x, k) p = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1, "
    f"count_include_pad=1>(m) y = {CONV}(p, k)",
    k=K,
)
case(
    "padded_ceil_pool",
    FREE_IMAGE,
    f"m = {CONV}(x, k) p = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], "
    f"ceil_mode=1, count_include_pad=1>(m) y = {CONV}(p, k)",
    19,
    k=K,
)
case(
    "dilated_pools",
    FREE_IMAGE,
    f"m = {CONV}(x, k) p = AveragePool<kernel_shape=[2,2], dilations=[2,1]>(m) n = "
    f"{CONV}(p, k) q = AveragePool<kernel_shape=[2,2], dilations=[1,1]>(n) y = {CONV}(q, "
    "k)",
    19,
    k=K,
)
# Whatever stands between two integer Convs, onnxruntime may fuse it or move a scale across it.
for name, (node, opset, constants) in {
    "cubic_resize": ('Resize<mode="cubic">(m, , s)', 17, {"s": [1, 1, 1.5, 1.5]}),
    "linear_resize": (
        'Resize<mode="linear", antialias=1, axes=[2,3]>(m, , s)',
        18,
        {"s": [0.5, 0.5]},
    ),
    "cropping_resize": (
        'Resize<coordinate_transformation_mode="tf_crop_and_resize", '
        "extrapolation_value=9.0>(m, r, s)",
        17,
        {"s": [1, 1, 1.0, 1], "r": [0, 0, 0, 0, 1, 1, 1.5, 1.5]},
    ),
    "sized_resize": ("Resize<axes=[3,2]>(m, , , s)", 18, {"s": [9, 4]}),
    "fitting_resize": (
        'Resize<axes=[2,3], keep_aspect_ratio_policy="not_larger">(m, , , s)',
        18,
        {"s": [9, 4]},
    ),
    "reduction": ("ReduceMean(m, s)", 18, {"s": [-1]}),
    "stepped_slice": ("Slice(m, s, e, a, s)", 17, {"s": [-1], "e": [-9], "a": [-2]}),
    "channel_resize": ("Resize(m, , , s)", 19, {"s": [1, 4, 7, 3]}),
    "wrapping_pad": ('Pad<mode="wrap">(m, s, , a)', 19, {"s": [1, 2], "a": [-1]}),
    "cropping_pad": ("Pad(m, s)", 17, {"s": [0, 0, -1, 1, 0, 0, 0, -1]}),
    "dilated_max_pool": (
        "MaxPool<kernel_shape=[2,2], dilations=[2,2], strides=[2,2], ceil_mode=1, "
        "pads=[1,0,0,1]>(m)",
        17,
        {},
    ),
    "same_average_pool": (
        'AveragePool<kernel_shape=[2,3], strides=[2,2], auto_pad="SAME_LOWER", '
        "count_include_pad=1>(m)",
        17,
        {},
    ),
    "uneven_average_pool": (
        "AveragePool<kernel_shape=[3,3], pads=[0,1,2,0], strides=[2,2], ceil_mode=1>(m)",
        22,
        {},
    ),
    "steep_leaky_relu": ("LeakyRelu<alpha=-3.0>(m)", 17, {}),
    "negative_factor": ("Mul(s, m)", 17, {"s": -3.0}),
    "square": ("Mul(m, m)", 17, {}),
    "shift": ("Add(m, s)", 17, {"s": np.full((1, 1, 1, 1), 5, np.float32)}),
    "batch_concat": ("Concat<axis=-4>(m, x, m)", 17, {}),
    "single_concat": ("Concat<axis=1>(m)", 17, {}),
    "channel_shuffle": ("Gather<axis=1>(m, s)", 17, {"s": [3, 0, -2, 1]}),
    "zero_reshape": ("Reshape(m, s)", 21, {"s": [0, 0, -1, 4]}),
    "old_softmax": ("Softmax<axis=2>(m)", 11, {}),
    "group_norm": ("GroupNormalization<num_groups=2>(m, s, s)", 21, {"s": [1, 2, 1, 0.5]}),
    "instance_norm": ("InstanceNormalization(m, s, s)", 17, {"s": [1, 2, 1, 0.5]}),
    "prelu": ("PRelu(m, s)", 17, {"s": (4, 1, 1)}),
    "selection": ("Where(s, m, x)", 17, {"s": CAUSAL[:6, :6]}),
    "inverted_clip": ("Clip(m, s, r)", 17, {"s": 1.0, "r": 0.5}),
}.items():
    nodes = f"m = {CONV}(x, k) p = {node} y = {CONV}(p, l)"
    case(f"between_convs_{name}", FREE_IMAGE, nodes, opset, k=K, l=K, **constants)
case(
    "uneven_split",
    FREE_IMAGE,
    f"m = {CONV}(x, k) p, q, r = Split<axis=1, num_outputs=3>(m) y = Conv(r, l)",
    18,
    k=(8, 4, 3, 3),
    l=(4, 2, 1, 1),
)
case(
    "pad_with_large_value",
    FREE_IMAGE,
    f"m = {CONV}(x, k) p = Pad(m, s, f) y = Conv(p, k)",
    k=K,
    s=[0, 0, 1, 1, 0, 0, 1, 1],
    f=9.0,
)
case(
    "pad_with_infinity",
    FREE_IMAGE,
    f"m = {CONV}(x, k) p = Pad(m, s, f) q = MaxPool<kernel_shape=[3,3]>(p) y = Conv(q, k)",
    k=K,
    s=[0, 0, 1, 1, 0, 0, 1, 1],
    f=-np.inf,
)
case(
    "clip_away_from_zero",
    IMAGE,
    f"m = {CONV}(x, k) r = Clip(m, l, h) y = {CONV}(r, k)",
    k=K,
    l=0.5,
    h=2.0,
)
case(
    "clip_then_clip",
    IMAGE,
    f"m = {CONV}(x, k) r = Relu(m) q = Clip(r, , h) y = {CONV}(q, k)",
    k=K,
    h=1.0,
)
case("channel_softmax", IMAGE, f"m = {CONV}(x, k) s = Softmax<axis=1>(m) y = {CONV}(s, k)", k=K)
case(
    "one_class_softmax",
    IMAGE,
    f"m = {CONV}(x, k) s = Softmax<axis=1>(m) y = {CONV}(s, l)",
    k=(1, 4, 3, 3),
    l=(4, 1, 3, 3),
)
case(
    "wide_softmax",
    ROWS,
    "m = MatMul(x, w) s = Softmax(m) y = MatMul(s, v)",
    w=(16, 1024),
    v=(1024, 16),
)
case(
    "wide_softmax_after_conv",
    "(float[1,4,24,24] x) => (float[1,4,16] y)",
    f"m = {CONV}(x, k) f = Reshape(m, r) s = Softmax(f) y = MatMul(s, v)",
    k=K,
    r=[1, 4, -1],
    v=(576, 16),
)
case(
    "logarithm_after_conv",
    IMAGE,
    f"m = {CONV}(x, k) s = Sigmoid(m) l = Log(s) y = {CONV}(l, k)",
    k=K,
)
case("tiny_inputs", ROWS, "t = Mul(x, s) m = Gemm(t, w) y = Div(m, s)", w=W, s=1e-12)
case("huge_inputs", ROWS, "t = Mul(x, s) m = Gemm(t, w, b) y = Div(m, s)", w=W, b=(16,), s=1e20)
case(
    "zero_weight",
    ROWS,
    "z = Gemm(x, o, b) a = Add(z, x) y = Gemm(a, w)",
    w=W,
    o=np.zeros(W, np.float32),
    b=(16,),
)
case(
    "offsets_in_a_table",
    "(float[8,16] x, int64[8] j) => (float[8,16] y)",
    "g = Gather(t, j) k = Cast<to=7>(g) r = Mod(k, two) f = Cast<to=1>(r) a = Add(x, f) y"
    " = MatMul(a, w)",
    w=W,
    two=2,
    t=np.arange(256, dtype=np.float32).reshape(W) * 7,
)
case(
    "table_lookup_forms",
    "(int32[2,3] j, int64 k) => (float[2,3,16] y)",
    "n = Neg(j) g = Gather(t, n) h = Gather(t, k) a = Add(g, h) y = MatMul(a, w)",
    t=W,
    w=W,
)
case(
    "tied_through_gemm",
    "(int64[8] j) => (float[8,48] y)",
    "g = Gather(t, j) m = MatMul(g, w) y = Gemm<transB=1>(m, t)",
    t=(48, 40),
    w=(40, 40),
)
case("odd_widths", "(float[8,133] x) => (float[8,3] y)", LAYER, w=(133, 7), b=(7,), v=(7, 3))

# Bodies
case(
    "branch_passes_outer_value",
    EITHER,
    "m = MatMul(x, w) y = " + branches("t = Identity(m)", "e = MatMul(m, w)"),
    w=W,
)
case(
    "branch_returns_weight",
    "(float[16,16] x, bool c) => (float[16,16] y)",
    "y = " + branches("t = Identity(w)", "e = MatMul(x, w)", "float[16,16]"),
    w=W,
)
case(
    "branch_chooses_weight",
    EITHER,
    "u = "
    + branches("t = Identity(w)", "e = Identity(v)", "float[16,16]")
    + " m = MatMul(x, u) y = MatMul(m, v)",
    w=W,
    v=W,
)
case(
    "branch_never_taken",
    EITHER,
    "y = " + branches("t = MatMul(x, w)", "s = Neg(x) e = MatMul(s, v)"),
    w=W,
    v=W,
    feed={"c": lambda i: np.array(True)},
)
case(
    "constant_condition",
    ROWS,
    "y = " + branches("t = Gemm(x, w, b)", "e = Gemm(x, v, b)"),
    w=W,
    v=W,
    b=(16,),
    c=True,
)
case(
    "conv_read_in_branches",
    "(float[2,4,6,6] x, bool c) => (float[2,4,6,6] y)",
    f"m = {CONV}(x, k, b) y = "
    + branches(
        f"r = Relu(m) t = {CONV}(r, k, b)", f"s = Add(m, x) e = {CONV}(s, k)", "float[2,4,6,6]"
    ),
    k=K,
    b=(4,),
)
case(
    "bias_added_in_branch",
    EITHER,
    "m = MatMul(x, w) y = " + branches("a = Add(m, b) t = MatMul(a, w)", "e = MatMul(x, w)"),
    w=W,
    b=(16,),
)
case(
    "norm_in_branch",
    "(float[2,4,6,6] x, bool c) => (float[2,4,6,6] y)",
    f"m = {CONV}(x, k) y = "
    + branches("t = BatchNormalization(m, s, b, b, s)", "e = Neg(x)", "float[2,4,6,6]"),
    k=K,
    b=(4,),
    s=[2.0] * 4,
)
case(
    "tied_inside_branches",
    "(int64[8] j, bool c) => (float[8,16] y)",
    "u = Transpose(w) y = "
    + branches("g = Gather(w, j) t = MatMul(g, u)", "h = Gather(w, j) e = Gemm<transB=1>(h, w)"),
    w=W,
)
case("loop_never_runs", ROWS, "l = " + loop("t = MatMul(s, w)") + " y = MatMul(l, w)", w=W, n=0)
case(
    "loop_collects",
    "(float[8,16] x) => (float[3,8,16] y)",
    "l, all = "
    + loop("m = MatMul(s, w) t = Add(m, b) o = Relu(t)", more=", float[8,16] o")
    + " y = MatMul(all, w)",
    w=W,
    b=(16,),
    n=3,
)
case(
    "loop_picks_weight",
    ROWS,
    "l = " + loop("u = Gather(all, i) t = MatMul(s, u)") + " y = MatMul(l, w)",
    w=W,
    all=(3, 16, 16),
    n=3,
)
case(
    "loop_starts_from_weight",
    ROWS,
    "l = " + loop("m = MatMul(s, w) t = Add(m, x)", "n, , z") + " y = MatMul(l, w)",
    w=W,
    z=(8, 16),
    n=2,
)
case(
    "while_loop",
    ROWS,
    "y = Loop<body=b(int64 i, bool go, float[8,16] s) => (bool on, float[8,16] t) { on = "
    "Less(i, n) t = Gemm(s, w) }>(, yes, x)",
    w=W,
    n=2,
    yes=True,
)
case(
    "scan_over_columns",
    ROWS,
    "y = Scan<num_scan_inputs=1, scan_input_axes=[-1], scan_output_axes=[1], "
    "body=b(float[8] s) => (float[8] t) { t = MatMul(s, w) }>(x)",
    w=(8, 8),
)


# Masks
def masked(name: str, nodes: str, **constants) -> None:
    scores = "q = MatMul(x, w) k = MatMul(x, v) t = Transpose(k) p = MatMul(q, t) s = Mul(p, f)"
    mix = "a = Softmax(m) o = MatMul(a, k) y = MatMul(o, w)"
    case(name, ROWS, f"{scores} {nodes} {mix}", w=W, v=W, f=0.25, **constants)


masked("mask_by_where", "m = Where(keep, s, low)", keep=CAUSAL, low=LOWEST)
masked("mask_by_min", "m = Min(s, top)", top=np.where(CAUSAL, np.inf, -np.inf).astype(np.float32))
masked(
    "mask_by_mul",
    "u = Mul(s, keep) m = Sub(u, low)",
    keep=CAUSAL.astype(np.float32),
    low=1e4 * (~CAUSAL).astype(np.float32),
)
masked(
    "mask_from_table",
    "r = Gather(rows, order) m = Add(s, r)",
    order=list(range(8)),
    rows=np.where(CAUSAL, 0, LOWEST).astype(np.float32),
)
masked(
    "mask_as_gemm_bias",
    "g = Gemm<transB=1, alpha=0.25>(q, k, low) m = Identity(g)",
    low=np.where(CAUSAL, 0, -1e9).astype(np.float32),
)
BANNED = np.where(np.arange(16) % 4, 0, -1e9).astype(np.float32)
case(
    "mask_in_bias",
    ROWS,
    "m = MatMul(x, w) a = Add(m, b) s = Softmax(a) y = MatMul(s, w)",
    w=W,
    b=BANNED,
)
case(
    "infinite_mask_in_bias",
    ROWS,
    "a = Gemm(x, w, b) s = Softmax(a) y = MatMul(s, w)",
    w=W,
    b=np.where(BANNED, -np.inf, 0).astype(np.float32),
)
case(
    "mask_in_conv_bias",
    IMAGE,
    f"a = {CONV}(x, k, b) y = Softmax<axis=1>(a)",
    k=K,
    b=BANNED[:4] / 1e5,
)
case(
    "mask_looked_up",
    "(float[8,16] x, int64[8] j) => (float[8,16] y)",
    "m = MatMul(x, w) r = Gather(t, j) a = Add(m, r) y = Softmax(a)",
    w=W,
    t=np.where(np.eye(16), -1e4, np.sin(np.arange(16))).astype(np.float32),
)
case(
    "mask_before_max",
    "(float[2,4,6,6] x, float[2,1,6,6] v) => (float[2,4,1,1] y)",
    f"m = {CONV}(x, k) g = Greater(v, z) f = Cast<to=1>(g) l = Mul(f, low) a = Add(m, l) p"
    " = MaxPool<kernel_shape=[6,6]>(a) y = Conv(p, h)",
    k=K,
    h=(4, 4, 1, 1),
    z=0.0,
    low=-1000.0,
)
case(
    "mask_before_sigmoid",
    IMAGE,
    f"m = {CONV}(x, k) g = Greater(x, z) f = Cast<to=1>(g) h = Conv<group=4>(f, low) a = "
    f"Add(m, h) s = Sigmoid(a) y = {CONV}(s, k)",
    k=K,
    z=1.0,
    low=np.full((4, 1, 1, 1), -1e4, np.float32),
)

# Detection
case(
    "boxes_beside_scores",
    "(float[2,4,6,6] x) => (float[2,4,6,6] b, float[2,4,6,6] s)",
    f"m = {CONV}(x, k) p = Mul(m, px) l = {CONV}(x, h) g = Sigmoid(l) j = "
    "Concat<axis=1>(p, g) b, s = Split<axis=1>(j)",
    k=K,
    h=K,
    px=640.0,
)
case(
    "one_conv_for_boxes_and_scores",
    "(float[2,4,6,6] x) => (float[2,2,6,6] b, float[2,2,6,6] s)",
    f"m = {CONV}(x, k) b, l = Split<axis=1>(m) s = Sigmoid(l)",
    k=(
        np.sin(np.arange(144) ** 2).reshape(K) / 4 * np.array([200, 200, 1, 1]).reshape(4, 1, 1, 1)
    ).astype(np.float32),
)
ROI = {"rois": [[0.5, 0.5, 4.0, 5.0], [1.0, 0.0, 3.5, 3.0]], "batch": [0, 1], "k": K}
for opset in (10, 16):
    case(
        f"roi_align_{opset}",
        FREE_IMAGE,
        f"m = {CONV}(x, k) r = RoiAlign<output_height=3, output_width=3>(m, rois, batch) y = "
        f"{CONV}(r, k)",
        opset,
        **ROI,
    )
case(
    "anchor_table",
    "(float[8,16] x, int64[8] j) => (float[8,8] y)",
    "m = MatMul(x, w) g = Gather(t, j) a = Add(m, g) y = Sub(a, g)",
    w=(16, 8),
    t=np.arange(128, dtype=np.float32).reshape(16, 8) * 5,
)

# Float types
HALF = "(float16[8,16] x) => (float16[8,16] y)"
case(
    "float16_mask",
    HALF,
    "m = MatMul(x, w) a = Add(m, b) s = Softmax(a) y = MatMul(s, w)",
    dtype=np.float16,
    w=W,
    b=np.where(BANNED, -65504, 0).astype(np.float16),
)
case(
    "float16_branches",
    "(float16[8,16] x, bool c) => (float16[8,16] y)",
    "y = " + branches("t = MatMul(x, w)", "e = Gemm(x, w, b)", "float16[8,16]"),
    13,
    dtype=np.float16,
    w=W,
    b=(16,),
)
case(
    "float16_tied",
    "(int64[8] j) => (float16[8,16] y)",
    "g = Gather(w, j) t = Transpose(w) y = MatMul(g, t)",
    21,
    dtype=np.float16,
    w=W,
)
case(
    "float16_and_float32",
    ROWS,
    "h = Cast<to=10>(x) m = MatMul(h, w) f = Cast<to=1>(m) y = MatMul(f, v)",
    w=np.eye(16, dtype=np.float16),
    v=W,
)

# Contrib operators
MS, TOKENS = "com.microsoft", "(float[2,4,32] x) => (float[2,4,32] y)"
case(
    "attention",
    TOKENS,
    f"a = {MS}.Attention<num_heads=2>(x, w, b) y = MatMul(a, v)",
    w=(32, 96),
    b=(96,),
    v=(32, 32),
)
case(
    "attention_with_mask",
    "(float[2,4,32] x, int32[2] n) => (float[2,4,32] y)",
    f"y = {MS}.Attention<num_heads=2, unidirectional=1, scale=0.1>(x, w, b, n)",
    w=(32, 96),
    b=(96,),
    feed={"n": lambda i: np.array([4, 1 + i % 4], np.int32)},
)
case(
    "attention_of_uneven_sizes",
    TOKENS,
    f"y = {MS}.Attention<num_heads=2, qkv_hidden_sizes=[16,16,32]>(x, w, b)",
    w=(32, 64),
    b=(64,),
)
case(
    "fused_conv",
    IMAGE,
    f'm = {MS}.FusedConv<pads=[1,1,1,1], activation="Relu">(x, k, b) y = '
    f'{MS}.FusedConv<pads=[1,1,1,1], activation="Clip", activation_params=[-1.0, 2.0]>(m, '
    "k, b, x)",
    k=K,
    b=(4,),
)
case(
    "fused_matmul",
    ROWS,
    f"m = {MS}.FusedMatMul<alpha=0.5, transB=1>(x, w) y = {MS}.FusedMatMul(m, v)",
    w=W,
    v=W,
)
case(
    "fused_batch_matmul",
    "(float[4,2,16] x) => (float[2,16,16] y)",
    f"y = {MS}.FusedMatMul<transA=1, transBatchA=1>(x, w)",
    w=(2, 4, 16),
)
case(
    "fused_gemm",
    ROWS,
    f'm = {MS}.FusedGemm<activation="LeakyRelu", activation_alpha=0.2, transB=1>(x, w, b) '
    f'y = {MS}.FusedGemm<activation="Tanh">(m, v, b)',
    w=W,
    v=W,
    b=(16,),
)
case(
    "skip_layer_norm",
    TOKENS,
    f"m = MatMul(x, w) n, , , s = {MS}.SkipLayerNormalization(m, x, g, b, b) h = MatMul(n,"
    f" v) e = {MS}.BiasGelu(h, b) y = Add(e, s)",
    w=(32, 32),
    v=(32, 32),
    g=[1.5] * 32,
    b=(32,),
)
case(
    "group_query_attention",
    "(float[1,4,32] x, float[1,1,P,16] pk, float[1,1,P,16] pv) => (float[1,4,32] y, "
    "float[1,1,T,16] nk, float[1,1,T,16] nv)",
    "q = MatMul(x, w) k = MatMul(x, u) v = MatMul(x, t) a, nk, nv = "
    f"{MS}.GroupQueryAttention<num_heads=2, kv_num_heads=1>(q, k, v, pk, pv, last, total) "
    "y = MatMul(a, w)",
    w=(32, 32),
    u=(32, 16),
    t=(32, 16),
    last=np.array([3], np.int32),
    total=np.array(4, np.int32),
    feed=dict.fromkeys(("pk", "pv"), lambda i: np.zeros((1, 1, 0, 16), np.float32)),
)
case(
    "embed_layer_norm",
    "(int32[2,4] j) => (float[2,4,16] y)",
    f"e, n = {MS}.EmbedLayerNormalization(j, , t, p, , g, b) y = MatMul(e, w)",
    t=W,
    p=W,
    g=[1.0] * 16,
    b=(16,),
    w=W,
)
case(
    "standard_attention",
    TOKENS,
    "q = MatMul(x, w) n = RMSNormalization(q, g) a = Attention<q_num_heads=2, "
    "kv_num_heads=2, is_causal=1>(n, x, x) y = MatMul(a, w)",
    23,
    w=(32, 32),
    g=[1.0] * 32,
)
