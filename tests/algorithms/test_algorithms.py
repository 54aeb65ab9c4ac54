"""Each algorithm beats its plain baseline, and each float rewrite keeps the float function."""

import functools

import numpy as np
import pytest
from onnx import numpy_helper

import nc_onnx
from nc_onnx import ConfigError, DataError, DynamicQuantConfig, RTNConfig, StaticQuantConfig
from nc_onnx.calibration.calibrator import Calibrator
from nc_onnx.plugin import Grid, Stage, WeightSpec, register_stage, round_weight
from nc_onnx.tuning import Experiment
from nc_onnx_algorithms import (
    AdaRoundConfig,
    AWQConfig,
    BiasCorrectionConfig,
    CLEConfig,
    GPTQConfig,
    MixedPrecisionConfig,
    RotationConfig,
    SmoothQuantConfig,
    _regions,
    _solvers,
)
from tests.models import networks
from tests.models.builder import GraphBuilder, op_types, run, sqnr

PER_TENSOR = StaticQuantConfig(per_channel=False)


def uneven_convs():
    """Depthwise channels of very different size, and a bias that its Relu never cuts."""
    g = GraphBuilder()
    spread = np.geomspace(0.02, 5, 8)
    first = ["x", g.const("w0", g.kernel(8, 4, 1)), g.const("b0", [20.0] + [0.1] * 7)]
    hidden = g.op("Relu", [g.op("Conv", first, "a")], "ra")
    depthwise = g.kernel(8, 1) * spread[:, None, None, None]
    depthwise[0] -= depthwise[0].mean()
    second = [hidden, g.const("w1", depthwise), g.const("b1", 0.1 * spread)]
    hidden = g.op("Relu", [g.op("Conv", second, "b", group=8)], "rb")
    g.op("Conv", [hidden, g.const("w2", g.kernel(4, 8, 1) / spread[:, None, None])], "y")
    return g.case((1, 4, 10, 10), {"y": (1, 4, 8, 8)})


def pre_norm():
    """A LayerNorm stream from input to output, whose channel 3 is huge."""
    g, stream = GraphBuilder(), "x"
    for block in "abc":
        affine = [
            g.const(f"{block}_gain", g.rng.uniform(0.5, 2, 64)),
            g.const(f"{block}_shift", g.normal(64, std=0.1)),
        ]
        normed = g.op("LayerNormalization", [stream, *affine], f"{block}_normed")
        hidden = g.op("Tanh", [g.linear(normed, f"{block}_up", 64, 64)], f"{block}_hidden")
        stream = g.op("Add", [stream, g.linear(hidden, f"{block}_down", 64, 64)], f"{block}_sum")
    affine = [g.const("gain", np.ones(64))]
    g.linear(g.op("LayerNormalization", [stream, *affine], "normed"), "y", 64, 16)
    model, samples = g.case((16, 64), {"y": (16, 16)})
    for sample in samples:
        sample["x"][:, 3] *= 12
    return model, samples


def loud_channels():
    g = GraphBuilder()
    g.linear("x", "y", 64, 32)
    model, samples = g.case((16, 64), {"y": (16, 32)})
    for sample in samples:
        sample["x"][:, [3, 40]] *= 30
    return model, samples


@functools.cache
def case(name):
    return (globals().get(name) or getattr(networks, name))()


def quantized(name, config, **options):
    model, samples = case(name)
    return nc_onnx.quantize(model, None, config, data=samples, verify=False, **options)


def score(name, config):
    model, samples = case(name)
    return min(sqnr(model, quantized(name, config).model, samples))


@pytest.mark.parametrize(
    ("name", "baseline", "better", "gain_db"),
    [
        ("resnet", RTNConfig(), GPTQConfig(), 6),
        ("mobilenet", RTNConfig(), GPTQConfig(), 3),
        ("decoder", RTNConfig(), GPTQConfig(), 1.5),
        ("mlp", RTNConfig(), GPTQConfig(), 1),
        ("resnet", StaticQuantConfig(), StaticQuantConfig() + GPTQConfig(), 4),
        ("loud_channels", RTNConfig(), AWQConfig(enable_mse_search=False), 3),
        ("decoder", RTNConfig(), AWQConfig(enable_auto_scale=False), 0.2),
        ("resnet", RTNConfig(), RTNConfig() + AdaRoundConfig(), 2.5),
        ("resnet", StaticQuantConfig(), BiasCorrectionConfig(), 4),
        ("uneven_convs", PER_TENSOR, CLEConfig() + PER_TENSOR, 8),
        ("uneven_convs", CLEConfig(absorb_bias=False) + PER_TENSOR, CLEConfig() + PER_TENSOR, 1),
        ("encoder", StaticQuantConfig(), SmoothQuantConfig(), 3),
        ("encoder", SmoothQuantConfig(alpha=0.1), SmoothQuantConfig(alpha="auto"), 1),
        ("uneven_convs", StaticQuantConfig(), SmoothQuantConfig(alpha="per_channel"), 8),
        ("pre_norm", DynamicQuantConfig(), RotationConfig() + DynamicQuantConfig(), 1),
        (
            "encoder",
            DynamicQuantConfig(),
            DynamicQuantConfig() + MixedPrecisionConfig(max_share=0.5, min_layer_sqnr_db=40),
            1,
        ),
    ],
)
def test_beats_the_baseline(name, baseline, better, gain_db):
    assert score(name, better) > score(name, baseline) + gain_db


def test_bias_correction_does_not_feed_on_itself():
    """Each sample lights one channel, which inhibits all others. Clipping shrinks it a little."""
    g, last = GraphBuilder(), "x"
    for n in range(12):
        inhibiting = g.const(f"w{n}", 1.5 * np.eye(32) - 0.5 + g.normal(32, 32, std=0.01))
        last = g.op("Relu", [g.op("MatMul", [last, inhibiting], f"h{n}")], f"r{n}")
    g.op("Identity", [last], "y")
    model, samples = g.case((32, 32), {"y": (32, 32)})
    samples = [{"x": np.diag(np.exp(0.3 * sample["x"][0]))} for sample in samples]
    plain = StaticQuantConfig(calibrate_method="percentile", percentile=99.5)
    before, after = (
        sqnr(model, nc_onnx.quantize(model, None, x, data=samples, verify=False).model, samples)[0]
        for x in (plain, plain + BiasCorrectionConfig())
    )
    assert after > before - 0.5


def test_a_wide_product_gains_from_gptq_in_slices():
    g = GraphBuilder()
    g.linear("x", "y", 2048, 16)
    model, _ = g.case((512, 2048), {"y": (512, 16)})
    mixing = g.normal(32, 2048)
    *seen, fresh = [{"x": g.normal(512, 32) @ mixing + g.normal(512, 2048)} for _ in range(4)]
    fields = {"weight_bits": 8, "weight_group_size": -1}
    results = (nc_onnx.quantize(model, None, {x: fields}, data=seen) for x in ("rtn", "gptq"))
    nearest, fitted = (sqnr(model, result.model, [fresh])[0] for result in results)
    assert fitted > nearest + 3


def test_bias_correction_cancels_a_last_layers_negative_shift():
    g = GraphBuilder()
    g.op("MatMul", ["x", g.const("w", g.normal(32, 8, std=0.1) - 1)], "y")
    model, samples = g.case((64, 32), {"y": (64, 8)})
    samples = [{"x": np.exp(sample["x"])} for sample in samples]
    config = (
        StaticQuantConfig(calibrate_method="percentile", percentile=99) + BiasCorrectionConfig()
    )
    result = nc_onnx.quantize(model, None, config, data=samples, verify=False).model
    want, got = (np.mean([run(each, x)[0] for x in samples]) for each in (model, result))
    assert got == pytest.approx(want, rel=0.01)


def test_gptq_rounds_the_weights_of_dynamic_quantization():
    both = DynamicQuantConfig() + GPTQConfig()
    assert "MatMulNBits" not in op_types(quantized("mlp", both).model)
    assert score("mlp", both) > score("mlp", DynamicQuantConfig())


@pytest.fixture
def unquantized(monkeypatch):
    """An algorithm that discards the plan, which leaves the float rewrites alone."""
    monkeypatch.setitem(nc_onnx.algos_mapping, "discard", None)

    @register_stage("discard", Stage.CORRECT)
    def discard(context, config):
        context.plan.nodes.clear()


@pytest.mark.parametrize(
    "name", ["resnet", "mobilenet", "encoder", "decoder", "pre_norm", "uneven_convs"]
)
@pytest.mark.parametrize(
    "rewrite",
    [
        {"cle": {}},
        {"rotation": {}},
        {"awq": {}},
        {"smooth_quant": {"alpha": 0.6}},
        {"smooth_quant": {"folding": False, "scales_per_op": True}},
    ],
    ids=str,
)
def test_rewrites_keep_the_float_function(name, rewrite, unquantized):
    assert score(name, {**rewrite, "discard": {}}) > 90


def test_smoothing_folds_into_a_norm_where_that_is_exact():
    folded, unfolded = (
        {
            n.output[0]
            for n in quantized("pre_norm", SmoothQuantConfig(folding=folding)).model.graph.node
        }
        for folding in (True, False)
    )
    assert "a_normed_smooth_output" in unfolded - folded
    assert "a_hidden_smooth_output" in folded  # nothing passes through Tanh


def test_rotation_keeps_a_tied_table_and_multiplies_at_its_borders():
    model, rotated = case("decoder")[0], quantized("decoder", RotationConfig()).model
    assert op_types(rotated)["MatMul"] == op_types(model)["MatMul"] + 2
    added = {t.name for t in rotated.graph.initializer if len(t.dims) == 2}
    assert added - {t.name for t in model.graph.initializer} == {"rotation"}


def test_rotation_says_when_it_does_not_apply():
    warnings = quantized("resnet", RotationConfig()).report.warnings
    assert any("rotation changed nothing" in warning for warning in warnings)


@pytest.mark.parametrize(
    "change",
    [
        {"percdamp": 5.0},
        {"shrinkage": 50.0},
        {"actorder": False},
        {"mse": False},
        {"perchannel": False},
    ],
    ids=str,
)
def test_gptq_fields_change_the_result(change):
    assert quantized("mlp", GPTQConfig(**change)).model != quantized("mlp", GPTQConfig()).model


def test_gptq_in_the_smallest_blocks_is_as_good():
    smallest = GPTQConfig(layer_wise_quant=True, blocksize=1)
    assert score("decoder", smallest) == pytest.approx(score("decoder", GPTQConfig()), abs=1)


def test_composed_algorithms_share_one_calibration(monkeypatch):
    runs, collect = [], Calibrator._collect
    monkeypatch.setattr(Calibrator, "_collect", lambda *args: runs.append(collect(*args)))
    quantized("encoder", SmoothQuantConfig() + StaticQuantConfig() + GPTQConfig())
    assert len(runs) == 1


def test_a_field_that_the_sum_overrides_is_refused():
    with pytest.raises(ConfigError, match="weight_bits=2 would have no effect"):
        quantized("mlp", StaticQuantConfig() + GPTQConfig(weight_bits=2))


@pytest.mark.parametrize("name", ["gptq", "awq", "smooth_quant", "adaround", "bias_correction"])
def test_fitting_without_data_is_refused(name):
    with pytest.raises(DataError, match="data="):
        nc_onnx.quantize(case("mlp")[0], None, name)


def test_sixteen_bit_activations_beat_eight():
    assert (
        score("encoder", StaticQuantConfig(activation_type="uint16"))
        > score("encoder", StaticQuantConfig()) + 3
    )


@pytest.mark.parametrize("method", ["non_overflow", "min_mse"])
def test_scales_stay_powers_of_two_under_gptq(method):
    config = StaticQuantConfig(power_of_two=method) + GPTQConfig()
    graph = quantized("resnet", config).model.graph
    names = {node.input[1] for node in graph.node if node.op_type == "DequantizeLinear"}
    scales = [numpy_helper.to_array(t).ravel() for t in graph.initializer if t.name in names]
    assert (np.frexp(np.concatenate(scales))[0] == 0.5).all()
    assert score("resnet", config) > 25


def test_the_output_floor_is_reached_with_few_layers_raised():
    loss = Experiment(*case("encoder")).judge(quantized("encoder", StaticQuantConfig()))
    floor = -10 * np.log10(loss) + 4
    config = StaticQuantConfig() + MixedPrecisionConfig(min_output_sqnr_db=floor)
    assert score("encoder", config) > score("encoder", StaticQuantConfig()) + 2
    assert any(
        layer.form.startswith("static") for layer in quantized("encoder", config).report.layers
    )


def gain_beside_its_input():
    g = GraphBuilder()
    hidden = g.linear("x", "hidden")
    gained = g.op("Mul", [hidden, g.const("gain", g.rng.uniform(0.5, 2, 16))], "gained")
    g.linear(g.op("Add", [hidden, gained], "sum"), "y")
    return g.case((4, 16), {"y": (4, 16)})


def sum_of_two_ranks():
    g = GraphBuilder()
    hidden = g.conv("x", "hidden")
    mean = g.op("ReduceMean", [hidden], "mean", axes=[2, 3], keepdims=0)
    g.linear(mean, "y", 4, 4)
    g.linear(g.op("Add", [hidden, mean], "sum"), "z", 4, 4)
    return g.case((1, 4, 4, 4), {"y": (1, 4), "z": (1, 4, 4, 4)})


def norm_of_one_channel():
    g = GraphBuilder()
    affine = [g.conv("x", "thin", 4, 1), g.const("gain", [2.0]), g.const("shift", [1.0])]
    normed = g.op("InstanceNormalization", affine, "normed")
    g.conv(g.op("Add", [g.conv("x", "wide"), normed], "sum"), "y")
    return g.case((1, 4, 5, 5), {"y": (1, 4, 5, 5)})


def weight_as_output():
    g = GraphBuilder()
    g.linear(g.op("Relu", [g.linear(g.op("Relu", [g.linear("x", "a")], "ra"), "b")], "rb"), "y")
    return g.case((4, 16), {"y": (4, 16), "b_w": (16, 16)})


def scaled_gemms():
    g = GraphBuilder()
    first = ["x", g.const("w0", g.matrix(16, 16)), g.const("b0", np.full(16, 40))]
    hidden = g.op("Relu", [g.op("Gemm", first, "a", beta=0.5)], "hidden")
    g.op(
        "Gemm",
        [hidden, g.const("w1", g.matrix(16, 16)), g.const("b1", np.ones(16))],
        "y",
        alpha=2.0,
    )
    return g.case((16, 16), {"y": (16, 16)})


def stream_with_offset(shape, dims):
    g = GraphBuilder()
    stream = g.op("Add", [g.linear("x", "stream"), "offset"], "sum")
    g.linear(g.op("LayerNormalization", [stream, g.const("gain", np.ones(16))], "normed"), "y")
    model = g.model([g.value("x", (4, 16)), g.value("offset", dims)], [g.value("y", (4, 16))])
    return model, [{**sample, "offset": g.normal(*shape)} for sample in g.samples((4, 16))]


scalar_offset = functools.partial(stream_with_offset, (), ())
offset_of_unknown_width = functools.partial(stream_with_offset, (4, 1), (4, "width"))


@pytest.mark.parametrize(
    ("name", "rewrite"),
    [
        ("gain_beside_its_input", "smooth_quant"),
        ("sum_of_two_ranks", "smooth_quant"),
        ("norm_of_one_channel", "cle"),
        ("weight_as_output", "cle"),
        ("scaled_gemms", "cle"),
        ("scalar_offset", "rotation"),
        ("offset_of_unknown_width", "rotation"),
    ],
)
def test_rewrites_keep_the_function_of_awkward_graphs(name, rewrite, unquantized):
    assert score(name, {rewrite: {}, "discard": {}}) > 90


def test_a_stream_that_cannot_be_rescaled_is_searched_once(monkeypatch, unquantized):
    g, stream, visits, absorb = GraphBuilder(), "x", [], _regions._absorb
    for index in range(40):
        stream = g.op("Add", [stream, g.linear(stream, f"branch{index}")], f"sum{index}")
    model, _ = g.case((2, 16), {stream: (2, 16)})
    monkeypatch.setattr(_regions, "_absorb", lambda *args: visits.append(1) or absorb(*args))
    nc_onnx.quantize(model, None, {"cle": {}, "discard": {}}, verify=False)
    assert 0 < len(visits) <= len(model.graph.node)


def depthwise_on_uneven_channels():
    g = GraphBuilder()
    g.op("Conv", ["x", g.const("w", g.kernel(8, 1))], "y", group=8)
    model, samples = g.case((1, 8, 10, 10), {"y": (1, 8, 8, 8)})
    for sample in samples:
        sample["x"] *= np.geomspace(0.01, 10, 8, dtype=np.float32)[:, None, None]
    return model, samples


def test_smoothing_knows_that_groups_share_a_per_tensor_scale():
    coarse = StaticQuantConfig(per_channel=False, weight_range_bits=4)
    smoothed = SmoothQuantConfig(alpha="per_channel") + coarse
    assert (
        score("depthwise_on_uneven_channels", smoothed)
        > score("depthwise_on_uneven_channels", coarse) - 1
    )


def test_a_local_field_that_the_sum_overrides_is_refused():
    gptq = GPTQConfig()
    gptq.set_local(op_type="Conv", config={"weight_bits": 2})
    with pytest.raises(ConfigError, match="weight_bits=2 would have no effect"):
        quantized("resnet", StaticQuantConfig() + gptq)


def test_an_output_floor_out_of_reach_is_reported():
    config = StaticQuantConfig() + MixedPrecisionConfig(min_output_sqnr_db=120)
    assert "short of 120 dB" in quantized("mlp", config).report.description


def test_static_rounding_of_a_wide_conv_leaves_no_drift():
    g = GraphBuilder()
    g.conv("x", "y", 64, 16)
    model, samples = g.case((1, 64, 4, 4), {"y": (1, 16, 4, 4)})
    graph = nc_onnx.quantize(model, None, "static_quant", data=samples, verify=False).model.graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    exact = (
        numpy_helper.to_array(model.graph.initializer[0]) / stored["y_w_scale"][:, None, None, None]
    )
    error = (stored["y_w_quantized"] - exact).reshape(16, -1)
    assert np.abs(error.sum(axis=1)).max() <= 0.51 and np.abs(error).max() <= 0.55


@pytest.mark.parametrize("opset", [17, 18])
def test_outlier_tokens_get_scales_of_their_own(opset, unquantized):
    g = GraphBuilder()
    g.linear(g.op("Relu", ["x"], "hidden"), "y", 64, 32)
    model, samples = g.case((16, 64), {"y": (16, 32)}, opset=opset)
    for sample in samples:
        sample["x"][0, :24] *= 60
    config = {"smooth_quant": {"alpha": "per_channel"}, "dynamic_quant": {}}
    exact, rounded = (
        nc_onnx.quantize(model, None, recipe, data=samples, verify=False).model
        for recipe in ({**config, "discard": {}}, config)
    )
    assert op_types(exact)["ReduceMax"] == 1 and min(sqnr(model, exact, samples)) > 90
    want, got = (run(each, samples[0])[0][1:] for each in (model, rounded))
    assert np.linalg.norm(got - want) < 0.03 * np.linalg.norm(want)


def test_smooth_quant_accepts_a_field_on_which_the_quantizing_config_agrees():
    model, samples = networks.mlp()
    fields = {"calibrate_method": "percentile"}
    both, one = (
        nc_onnx.quantize(
            model, None, {"smooth_quant": own, "static_quant": fields}, data=samples, verify=False
        )
        for own in (fields, {})
    )
    assert both.model == one.model


def test_providers_as_a_tuple_agree_with_the_same_as_a_list():
    model, samples = networks.mlp()
    config = RTNConfig(weight_bits=8, providers=["CPUExecutionProvider"])
    result = nc_onnx.quantize(
        model, None, config, providers=("CPUExecutionProvider",), verify=False
    )
    assert min(sqnr(model, result.model, samples)) > 30


@pytest.mark.parametrize(("dtype", "symmetric"), [("uint4", False), ("int4", True)])
@pytest.mark.parametrize("group_size", [16, None])
def test_each_sweep_after_gptq_lowers_every_rows_error(dtype, symmetric, group_size):
    random = np.random.default_rng(0)
    inputs = (random.normal(size=(400, 40)) @ random.normal(size=(40, 40))).astype("f")
    matrix, hessian = random.normal(size=(24, 40)).astype("f"), (inputs.T @ inputs)[None]
    spec = WeightSpec(Grid(nc_onnx.QuantType(dtype), symmetric), group_size=group_size)
    start = _solvers.gptq(
        matrix, round_weight(matrix, spec), _solvers.factorize(hessian, 0.01, True)
    )
    weights = [_solvers.refine(matrix, start, hessian[0], 0.0, sweeps) for sweeps in range(3)]
    errors = np.array([_solvers.output_error(w.dequantize() - matrix, hessian) for w in weights])
    assert (errors[1:] <= errors[:-1] * 1.0001).all() and errors[2].sum() < 0.98 * errors[0].sum()
    low, high = spec.grid.limits
    assert low <= weights[2].levels.min() and weights[2].levels.max() <= high
