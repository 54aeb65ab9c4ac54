"""Scripts for onnxruntime.quantization run after a change of import."""

import inspect
import runpy
import warnings

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnxruntime import quantization as peer

import nc_onnx
from nc_onnx import testing
from nc_onnx.compat import onnxruntime as oq
from nc_onnx.compat.onnxruntime import matmul_nbits_quantizer as nbits
from tests.compat.scripts import Reader, constants, input_grid, weight_types
from tests.models import networks
from tests.models.builder import GraphBuilder, op_types, sqnr, value
from tests.models.kernels import optimized_op_types
from tests.models.written import written

AXES = "QDQOpTypePerChannelSupportToAxis"
UNSIGNED = {"activation_type": "QUInt8", "reduce_range": True}
SAFE = {"per_channel": True, "reduce_range": True}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.onnx"


def dynamic(model, out, **options):
    oq.quantize_dynamic(model, out, **options)
    return onnx.load(out)


def static(model, samples, out, **options):
    oq.quantize_static(model, out, Reader(samples), **options)
    return onnx.load(out)


def blocks(model, **options):
    quantizer = oq.MatMulNBitsQuantizer(model, **options)
    quantizer.process()
    return quantizer.model.model


@pytest.mark.parametrize(
    "name",
    [
        *("quantize", "quantize_dynamic", "quantize_static", "quant_pre_process", "QDQQuantizer"),
        *("StaticQuantConfig", "DynamicQuantConfig", "get_qdq_config", "create_calibrator"),
        "write_calibration_table",
    ],
)
def test_functions_have_onnxruntimes_parameters_and_defaults(name):
    ours, theirs = (inspect.signature(getattr(m, name)).parameters for m in (oq, peer))
    named = [key for key, parameter in theirs.items() if parameter.kind != parameter.VAR_KEYWORD]
    assert list(ours)[: len(named)] == named
    for key in set(named) - {"calibrate_method", "extra_options"}:
        assert str(ours[key].default) == str(theirs[key].default), key


@pytest.mark.parametrize(
    "name", ["QuantType", "QuantFormat", "CalibrationMethod", "QuantizationMode"]
)
def test_enums_have_onnxruntimes_members(name):
    ours, theirs = ({x.name: x.value for x in getattr(module, name)} for module in (oq, peer))
    assert ours == theirs


@pytest.mark.parametrize("dtype", [oq.QuantType.QInt8, peer.QuantType.QUInt8], ids=str)
def test_dynamic_weights_have_the_stated_type_and_one_scale(dtype, out):
    model, samples = testing.mlp()
    before = model.SerializeToString()
    result = dynamic(model, out, weight_type=dtype, reduce_range=True)
    assert weight_types(result) == [dtype.name[1:].lower()] * 3
    assert {a.size for name, a in constants(result).items() if name.endswith("scale")} == {1}
    assert sqnr(model, result, samples)[0] > 20
    assert model.SerializeToString() == before


def test_matmul_also_selects_gemm_and_absent_types_are_no_error(out):
    types = ["MatMul", "Attention", "FusedMatMul"]
    assert weight_types(dynamic(testing.mlp()[0], out, op_types_to_quantize=types)) == ["int8"] * 3


@pytest.mark.parametrize("name", ["/Net/ModuleList[0]/Linear(fc)/MatMul", "op_type:MatMul", ".*"])
def test_node_names_are_literal(name, out):
    model, _ = testing.mlp()
    model.graph.node[-1].name = name
    assert weight_types(dynamic(model, out, nodes_to_exclude=[name])) == ["float32", "int8", "int8"]
    assert weight_types(dynamic(model, out, nodes_to_quantize=[name]))[1:] == ["float32", "int8"]


def test_an_unknown_name_warns_and_a_renamed_gemm_is_known(out):
    with pytest.warns(nc_onnx.NcOnnxWarning, match="1 name.*'secnd'. Did you mean 'second'"):
        result = dynamic(testing.mlp()[0], out, nodes_to_exclude={"secnd", "first_MatMul"})
    assert weight_types(result) == ["float32", "int8", "int8"]
    with pytest.raises(nc_onnx.NothingToQuantizeError, match="nodes_to_quantize"):
        dynamic(testing.mlp()[0], out, nodes_to_quantize=["secnd"])


@pytest.mark.parametrize("enabled", [True, False])
def test_enable_subgraph(enabled, out):
    g, branches = GraphBuilder(), {}
    for side in ("then", "else"):
        inner = GraphBuilder()
        inner.op("MatMul", ["h", g.const(f"{side}_w", g.matrix(64, 64))], side)
        branches[f"{side}_branch"] = inner.graph([], [value(side, [4, 64])])
    g.linear("x", "h", 64, 64)
    g.op("If", ["c"], "y", **branches)
    inputs = [value("x", [4, 64]), value("c", [], onnx.TensorProto.BOOL)]
    model = g.model(inputs, [value("y", [4, 64])])
    result = dynamic(model, out, extra_options={"EnableSubgraph": enabled}, **SAFE)
    assert op_types(result)["MatMulInteger"] == (3 if enabled else 1)
    feeds = [{"x": g.normal(4, 64), "c": np.array(side)} for side in (True, False)]
    assert sqnr(model, result, feeds)[0] > 28


@pytest.mark.parametrize(("only", "left"), [(True, 2), (False, 0)])
def test_matmul_const_b_only(only, left, out):
    options = {"MatMulConstBOnly": only, "DefaultTensorType": 1, "DisableShapeInference": True}
    assert op_types(dynamic(testing.transformer()[0], out, extra_options=options))["MatMul"] == left


def test_pre_process_folds_batch_norm_and_the_static_default_is_int8_pairs(out, tmp_path):
    (model, samples), prepared = testing.convnet(), tmp_path / "prepared.onnx"
    oq.quant_pre_process(model, prepared, auto_merge=True)
    folded = onnx.load(prepared)
    assert "BatchNormalization" not in op_types(folded) and folded.graph.value_info
    assert sqnr(model, folded, samples)[0] > 100
    result = static(prepared, samples, out, reduce_range=True)
    assert op_types(result)["Conv"] == 4 and input_grid(result)[1].dtype == np.int8
    assert sqnr(model, result, samples)[0] > 22


def test_pre_process_can_skip_and_can_name_its_data_file(out):
    model, samples = testing.convnet()
    apart = {"save_as_external_data": True, "external_data_location": "w.bin"}
    for _ in range(2):
        oq.quant_pre_process(model, out, skip_optimization=True, **apart)
    assert sorted(file.name for file in out.parent.iterdir()) == ["out.onnx", "w.bin"]
    assert "BatchNormalization" in op_types(onnx.load(out))
    assert sqnr(model, onnx.load(out), samples) == [np.inf]
    with pytest.raises(nc_onnx.OutputError, match="overwrite"):
        oq.quant_pre_process(out, out.with_name("next.onnx"), **apart)


@pytest.mark.parametrize("flags", [[], ["--skip_optimization", "True", "--auto_merge"]])
def test_preprocess_runs_as_a_command(out, tmp_path, monkeypatch, flags):
    model, samples = testing.convnet()
    onnx.save(model, tmp_path / "in.onnx")
    files = ["--input", str(tmp_path / "in.onnx"), "--output", str(out)]
    monkeypatch.setattr("sys.argv", ["preprocess", *files, *flags])
    runpy.run_module("nc_onnx.compat.onnxruntime.preprocess", run_name="__main__")
    prepared = onnx.load(out)
    assert ("BatchNormalization" in op_types(prepared)) == bool(flags)
    assert sqnr(model, prepared, samples)[0] > 100


def test_static_is_closer_than_onnxruntimes(out):
    (model, samples), theirs = testing.convnet(24), out.with_name("theirs.onnx")
    oq.quant_pre_process(model, prepared := out.with_name("prepared.onnx"))
    peer.quantize_static(prepared, theirs, Reader(samples[:16]), reduce_range=True)
    ours = static(prepared, samples[:16], out, reduce_range=True)
    assert sqnr(model, ours, samples[16:])[0] > sqnr(model, onnx.load(theirs), samples[16:])[0]


def test_the_operator_format_has_qlinear_matmul_for_every_layer(out):
    model, samples = testing.mlp()
    options = {"quant_format": peer.QuantFormat.QOperator, "activation_type": oq.QuantType.QUInt8}
    result = static(model, samples, out, **options, **SAFE)
    assert (op_types(result)["QLinearMatMul"], op_types(result)["QGemm"]) == (2, 1)
    assert sqnr(model, result, samples)[0] > 25


def test_only_the_listed_types_are_touched(out):
    model, samples = testing.transformer()
    result = static(model, samples, out, op_types_to_quantize=["MatMul"], nodes_to_exclude=["up"])
    assert weight_types(result) == ["float32"] * 2 + ["int8"] * 6


@pytest.mark.parametrize("key", ["ActivationSymmetric", "CalibTensorRangeSymmetric", None])
def test_int8_activations_are_asymmetric_unless_stated(key, out):
    model, samples = testing.mlp()
    shifted = [{"x": sample["x"] + 2} for sample in samples]
    result = static(model, shifted, out, extra_options={key: True} if key else None)
    assert (input_grid(result)[1] == 0) == bool(key)


def test_a_stated_calibration_method_is_followed(out):
    model, samples = testing.mlp()
    samples[4]["x"][0, 0] = 100  # where quantize would hold a sample out

    def scale(method, **options):
        result = static(model, samples, out, calibrate_method=method, extra_options=options)
        return input_grid(result)[0]

    widest = scale(oq.CalibrationMethod.MinMax)
    assert widest == pytest.approx(np.ptp([sample["x"] for sample in samples]) / 255)
    assert scale(peer.CalibrationMethod.Percentile, CalibPercentile=99.0) < widest / 5
    assert scale(oq.CalibrationMethod.MinMax, CalibMovingAverage=True) < widest / 4


def test_further_options_reach_the_model(out):
    model, samples = networks.encoder()
    smoothed = static(model, samples, out, extra_options={"SmoothQuant": True}, **SAFE)
    plain = static(model, samples, out, **SAFE)
    assert sqnr(model, smoothed, samples)[0] > sqnr(model, plain, samples)[0] + 1
    model, samples = testing.convnet()
    kept = {"QDQKeepRemovableActivations": True, "AddQDQPairToWeight": True}
    result = static(model, samples, out, extra_options=kept, activation_type="QUInt8")
    assert op_types(result)["Relu"] == 3 and weight_types(result) == ["float32"]


def test_tensor_overrides(out):
    given = {"scale": np.array(0.5, "f"), "zero_point": np.array(7, "H")}
    overrides = {"x": [{"quant_type": oq.QuantType.QUInt16, **given}]}
    result = static(*testing.mlp(), out, extra_options={"TensorQuantOverrides": overrides})
    scale, zero_point = input_grid(result)
    assert (scale, zero_point, zero_point.dtype) == (0.5, 7, np.uint16)


def test_a_cache_gives_the_same_model_without_samples(out):
    (model, samples), cache = testing.convnet(), out.with_name("cache.json")
    first = static(model, samples, out, calibration_cache_path=cache)
    oq.quantize_static(model, out, calibration_cache_path=cache)
    assert onnx.load(out) == first
    with pytest.raises(nc_onnx.DataError, match="calibration_data_reader"):
        oq.quantize_static(model, out)


def test_only_an_inaccurate_result_warns(out):
    model, samples = testing.mlp(32)
    with warnings.catch_warnings(action="error"):
        dynamic(model, out)
        static(model, samples, out, **SAFE)
    with pytest.warns(nc_onnx.NcOnnxWarning, match="is inaccurate"):
        static(model, samples, out, activation_type="QUInt4", weight_type="QInt4")
    with pytest.warns(nc_onnx.NcOnnxWarning, match="CalibPercentile.*no effect"):
        static(model, samples, out, extra_options={"CalibPercentile": 99.0}, **SAFE)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"weight_type": oq.QuantType.QFLOAT8E4M3FN}, "weight_type=QFLOAT8E4M3FN"),
        ({"calibrate_method": oq.CalibrationMethod.Distribution}, "Distribution"),
        ({"extra_options": {"MinimumRealRange": 5.0}}, "MinimumRealRange.*would widen"),
        ({"extra_options": {"MinimumRealRang": 5.0}}, "Did you mean 'MinimumRealRange'"),
        ({"extra_options": {"BlockSize": 32}}, "BlockSize"),
        ({"extra_options": {"ActivationRestrictedAsymmetric": True}}, "Restricted"),
        ({"extra_options": {"QDQDisableWeightAdjustForInt32Bias": True}}, "with a bias"),
        ({"extra_options": {AXES: {"MatMul": 0}}, "per_channel": True}, "axis 0 for 'second'"),
        ({"extra_options": {"TensorQuantOverrides": {"x": [{"rmin": 0}]}}}, "TensorQuantOverrides"),
        ({"extra_options": {"UseQDQContribOps": True}}, "UseQDQContribOps"),
        ({"extra_options": {"OpTypesToExcludeOutputQuantization": ["Relu"]}}, "OpTypesToExclude"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(options, name, out):
    with pytest.raises(nc_onnx.ConfigError, match=name):
        static(*testing.mlp(), out, **options)
    assert not out.exists()


@pytest.mark.parametrize(
    "options",
    [
        {"MinimumRealRange": 1e-4},
        {"extra.Sigmoid.nnapi": False, "BlockSize": 0, "UseQDQContribOps": False},
        {"OpTypesToExcludeOutputQuantization": ["Conv", "MatMul"]},
        {AXES: {"MatMul": 1, "Conv": 3}, "ForceSymmetric": True},
        {"CalibMovingAverageConstant": 0.5, "ActivationRestrictedAsymmetric": False},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_that_cannot_change_the_model_is_taken_in_silence(options, out):
    model, samples = testing.mlp()
    plain = static(model, samples, out, **SAFE)
    with warnings.catch_warnings(action="error"):
        assert static(model, samples, out, extra_options=options, **SAFE) == plain


def test_options_of_another_mode_only_warn(out):
    model, samples = testing.mlp()
    operators = {"quant_format": "QOperator", "activation_type": "QUInt8", **SAFE}
    plain = static(model, samples, out, **operators)
    options = {"AddQDQPairToWeight": True, "UseQDQContribOps": True}
    with pytest.warns(nc_onnx.NcOnnxWarning, match="no effect"):
        assert static(model, samples, out, extra_options=options, **operators) == plain
    with pytest.warns(nc_onnx.NcOnnxWarning, match="ActivationSymmetric.*no effect"):
        dynamic(model, out, extra_options={"ActivationSymmetric": True})


def test_nnapi_gives_a_sigmoid_its_fixed_scale(out):
    model, samples = written(
        "(float[4,64] x) => (float[4,64] y) { a = MatMul(x, v) b = Sigmoid(a) y = MatMul(b, w) }",
        v=(64, 64),
        w=(64, 64),
    )
    operators = {"quant_format": "QOperator", "activation_type": "QUInt8", **SAFE}
    result = static(model, samples, out, extra_options={"extra.Sigmoid.nnapi": True}, **operators)
    (node,) = (node for node in result.graph.node if node.op_type == "QLinearSigmoid")
    assert [constants(result)[name] for name in node.input[3:]] == [1 / 256, 0]
    assert sqnr(model, result, samples)[0] > 25


def test_a_reader_that_works_in_strides_is_read_whole(out):
    model, samples = testing.mlp(8)

    class Strided(Reader):
        def __len__(self):
            return len(samples)

        def set_range(self, start_index, end_index):
            self._left = iter(samples[start_index:end_index])

    oq.quantize_static(model, out, Strided(samples[:2]), extra_options={"CalibStridedMinMax": 2})
    assert onnx.load(out) == static(model, samples, out)


@pytest.mark.parametrize("module", [oq, peer], ids=["ours", "theirs"])
def test_quantize_with_a_config_is_the_function_with_those_arguments(module, out):
    model, samples = testing.mlp()
    settings = {"nodes_to_exclude": ["first"], **SAFE}
    oq.quantize(model, out, module.DynamicQuantConfig(**settings))
    assert onnx.load(out) == dynamic(model, out, **settings)
    settings["calibrate_method"] = module.CalibrationMethod.Entropy
    oq.quantize(model, out, module.StaticQuantConfig(Reader(samples), **settings))
    assert onnx.load(out) == static(model, samples, out, **settings)
    oq.quantize(model, out, nbits.DefaultWeightOnlyQuantConfig(32))
    assert op_types(onnx.load(out))["MatMulNBits"] == 2
    with pytest.raises(nc_onnx.ConfigError, match=r"nc_onnx\.quantize"):
        oq.quantize(model, out, nc_onnx.DynamicQuantConfig())


@pytest.mark.parametrize("build", [testing.convnet, testing.transformer, networks.encoder])
def test_the_qdq_config_pairs_every_operator_and_is_as_close_as_onnxruntimes(build, out):
    model, samples = build()
    closeness = {}
    for module in (peer, oq):
        oq.quant_pre_process(model, prepared := out.with_name("prepared.onnx"))
        config = module.get_qdq_config(prepared, Reader(samples), min_real_range=1e-4, **SAFE)
        module.quantize(prepared, out, config)
        closeness[module] = sqnr(model, onnx.load(out), samples)[0]
    result = onnx.load(out)
    assert (
        op_types(result)["QuantizeLinear"]
        >= op_types(static(model, samples, out))["QuantizeLinear"]
    )
    assert closeness[oq] > closeness[peer] - 1


def test_the_qdq_config_takes_a_function_that_excludes_and_calibration_arguments(out):
    model, samples = testing.mlp()
    config = oq.get_qdq_config(
        model,
        Reader(samples),
        calibrate_args={"symmetric": True},
        activation_type=oq.QuantType.QInt8,
        nodes_to_exclude=lambda _, node: node.name == "second",
    )
    oq.quantize(model, out, config)
    assert weight_types(onnx.load(out)) == ["float32", "int8", "int8"]
    assert input_grid(onnx.load(out))[1] == 0


def test_k_quant_is_as_close_as_onnxruntimes_and_takes_settings_for_one_node():
    from onnxruntime.quantization import matmul_nbits_quantizer as peer_nbits

    model, samples = testing.mlp(32)
    config = peer_nbits.KQuantWeightOnlyQuantConfig()
    theirs = peer_nbits.MatMulNBitsQuantizer(testing.mlp()[0], block_size=32, algo_config=config)
    theirs.process()
    ours = blocks(model, block_size=32, algo_config=config)
    assert sqnr(model, ours, samples)[0] > sqnr(model, theirs.model.model, samples)[0] - 0.5

    mixed = nbits.KQuantWeightOnlyQuantConfig(
        ratios={"absent": 0.9}, customized_weight_config={"y": {"bits": 8}, "absent": {"bits": 2}}
    )
    result = blocks(model, block_size=32, algo_config=mixed)
    nodes = [node for node in result.graph.node if node.op_type == "MatMulNBits"]
    assert [a.i for node in nodes for a in node.attribute if a.name == "bits"] == [4, 8]
    mixed.ratios = {model.graph.node[-1].input[1]: 0.9}
    with pytest.raises(nc_onnx.ConfigError, match="ratios"):
        blocks(model, algo_config=mixed)


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_model_with_integer_weights_keeps_them_and_gets_its_activations(per_channel, out):
    model, samples = testing.convnet()
    stored = {"weight_bits": 7, "weight_group_size": -1, "weight_format": "dequantize_linear"}
    config = nc_onnx.RTNConfig(**stored, per_channel=per_channel)
    weights_only = nc_onnx.quantize(model, None, config, verify=False).model
    with pytest.warns(nc_onnx.NcOnnxWarning, match="only its activations"):
        result = nc_onnx.quantize(weights_only, None, "static_quant", data=samples)
    assert result.report.verdict != "inaccurate"
    assert optimized_op_types(ir.from_proto(result.model))["QLinearConv"] == 4
    paired = static(weights_only, samples, out, **UNSIGNED)
    assert sqnr(weights_only, paired, samples)[0] > 25
    before, after = constants(weights_only), constants(paired)
    assert all(np.array_equal(after[n], a) for n, a in before.items() if a.dtype == np.int8)
    for again, config in ((paired, "static_quant"), (weights_only, None)):
        with pytest.raises(nc_onnx.AlreadyQuantizedError):
            nc_onnx.quantize(again, None, config, data=samples)


def test_the_input_is_never_overwritten(out):
    onnx.save(testing.mlp()[0], out)
    quantizer = oq.MatMulNBitsQuantizer(str(out))
    quantizer.process()
    for write in (oq.quantize_dynamic, lambda _, path: quantizer.model.save_model_to_file(path)):
        with pytest.raises(nc_onnx.OutputError, match="overwrite"):
            write(out, out)


def test_nbits_has_the_stated_attributes_and_saves(out):
    model, samples = testing.mlp()
    settings = {"block_size": 32, "bits": 8, "accuracy_level": 4}
    quantizer = oq.MatMulNBitsQuantizer(
        model, is_symmetric=True, nodes_to_exclude=["y"], **settings
    )
    quantizer.process()
    quantizer.model.save_model_to_file(out, True)
    (node,) = (n for n in onnx.load(out).graph.node if n.op_type == "MatMulNBits")
    assert settings.items() <= {a.name: a.i for a in node.attribute}.items()
    assert len(list(filter(None, node.input))) == 3  # no zero points
    assert list(out.parent.glob("*.data")) and sqnr(model, onnx.load(out), samples)[0] > 38


def test_nbits_is_closer_than_onnxruntimes_and_leaves_a_tied_head_alone():
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model, samples = networks.decoder()
    theirs = MatMulNBitsQuantizer(networks.decoder()[0], block_size=32)
    theirs.process()
    ours = blocks(model, block_size=32)
    assert op_types(ours)["MatMulNBits"] == op_types(theirs.model.model)["MatMulNBits"]
    assert ours.ByteSize() < 1.05 * theirs.model.model.ByteSize()
    assert sqnr(model, ours, samples)[0] > sqnr(model, theirs.model.model, samples)[0]


def test_nbits_takes_the_configs_of_other_algorithms():
    model, samples = testing.transformer(32)
    configs = [
        nbits.RTNWeightOnlyQuantConfig(),
        nbits.HQQWeightOnlyQuantConfig(block_size=32),
        nbits.GPTQWeightOnlyQuantConfig(Reader(samples)),
    ]
    results = [blocks(model, block_size=32, algo_config=config) for config in configs]
    rtn, hqq, gptq = (sqnr(model, result, samples)[0] for result in results)
    assert 12 < rtn < min(hqq + 0.5, gptq)
    paired = nbits.DefaultWeightOnlyQuantConfig(32, quant_format=oq.QuantFormat.QDQ)
    assert op_types(blocks(model, algo_config=paired))["DequantizeLinear"] == 7
    assert "float32" not in weight_types(blocks(model, nodes_to_include=["embedded"]))
    with pytest.raises(nc_onnx.ConfigError, match="quant_axes"):
        blocks(model, quant_axes=(("MatMul", 1),))


def test_a_model_with_nothing_to_quantize_stays_float_with_a_warning(out):
    model, samples = testing.convnet()
    with pytest.warns(nc_onnx.NcOnnxWarning, match="stays float") as caught:
        results = blocks(model), dynamic(model, out, op_types_to_quantize=["MatMul"])
    assert [warning.filename for warning in caught] == [__file__] * 2
    assert [sqnr(model, result, samples) for result in results] == [[np.inf]] * 2
