"""Each field and option of Quark's QuantizationConfig has its effect."""

import copy
import logging
import tempfile
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest

import nc_onnx
from nc_onnx.compat.quark import (
    CalibrationMethod,
    Config,
    ExtendedQuantFormat,
    ModelQuantizer,
    PowerOfTwoMethod,
    QuantFormat,
    QuantizationConfig,
    QuantType,
)
from nc_onnx.compat.quark import ExtendedQuantType as Type
from tests.models import networks
from tests.models.builder import GraphBuilder, op_types, run, run_all, sqnr, value
from tests.models.pairs import Pairs

LAYERS = {"Conv_a", "Conv_b", "Conv_c", "Conv_side", "Conv_y"}


def branches():
    """a, Relu, b, Clip, c beside `side`; their sum goes through Tanh into y."""
    g = GraphBuilder(1)
    x = g.conv(g.op("Relu", [g.conv("x", "a")], "relu"), "b")
    x = g.conv(g.op("Clip", [x, g.const("low", 0), g.const("high", 6)], "clip"), "c")
    x = g.op("Add", [x, g.conv("x", "side")], "sum")
    x = g.op("Transpose", [g.op("Tanh", [x], "tanh")], "swapped", perm=[0, 1, 3, 2])
    g.conv(g.op("Erf", [x], "erf"), "y")
    return g.case([1, 4, 6, 8], {"y": [1, 4, 8, 6]})


def attention():
    g = GraphBuilder(2)
    keys = g.op("Transpose", [g.linear("x", "k")], "keys")
    g.linear(g.op("MatMul", [g.linear("x", "q"), keys], "scores"), "y")
    return g.case([16, 16], {"y": [16, 16]})


class Reader:
    def __init__(self, samples):
        self._samples = iter(samples)

    def get_next(self):
        return next(self._samples, None)


def quantizer(extra=None, **fields):
    fields = {"print_summary": False, "include_cle": False, "log_severity_level": 3, **fields}
    return ModelQuantizer(Config(QuantizationConfig(extra_options=extra or {}, **fields)))


def quantize(case=None, extra=None, **fields):
    model, samples = case or branches()
    result = quantizer(extra, **fields).quantize_model(model, None, Reader(samples))
    onnx.checker.check_model(result, full_check=True)
    return result


def pairs(case=None, extra=None, **fields):
    return Pairs(quantize(case, extra, **fields))


def accuracy(case=None, extra=None, **fields):
    model, samples = case = case or branches()
    return min(sqnr(model, quantize(case, extra, **fields), samples))


def test_defaults_paths_and_data_sources(tmp_path):
    model, samples = branches()
    onnx.save(model, tmp_path / "in.onnx")
    (tmp_path / "data").mkdir()
    for index, sample in enumerate(samples):
        np.save(tmp_path / "data" / f"{index}.npy", sample["x"])
    config = QuantizationConfig(nodes_to_exclude=["Conv_y"], extra_options={"CLESteps": 2})
    before, tool = copy.deepcopy(config), ModelQuantizer(Config(global_quant_config=config))
    paths = tmp_path / "in.onnx", tmp_path / "out.onnx"
    assert tool.quantize_model(*paths, calibration_data_path=tmp_path / "data") is None
    written = onnx.load(paths[1])
    assert config == before
    assert written == tool.quantize_model(model, None, Reader(samples), tmp_path / "missing")
    assert min(sqnr(model, written, samples)) > 15
    with pytest.raises(ValueError, match="UseRandomData"):
        tool.quantize_model(model)
    random = quantizer({"UseRandomData": True}).quantize_model(model)
    assert Pairs(random).quantized_layers() == LAYERS


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, LAYERS),
        ({"nodes_to_quantize": ["Conv_b"]}, {"Conv_b"}),
        ({"nodes_to_exclude": ["Conv_b"]}, LAYERS - {"Conv_b"}),
        ({"input_nodes": ["Conv_b"]}, {"Conv_b", "Conv_c", "Conv_y"}),
        ({"output_nodes": ["Conv_side"]}, {"Conv_side"}),
        ({"input_nodes": ["Relu_relu"], "output_nodes": ["Add_sum"]}, {"Conv_b", "Conv_c"}),
        ({"subgraphs_to_exclude": [(["Conv_a"], ["Conv_b"])]}, LAYERS - {"Conv_a", "Conv_b"}),
        ({"subgraphs_to_exclude": [(["Conv_b", "Conv_side"], ["Add_sum"])]}, {"Conv_a", "Conv_y"}),
    ],
)
def test_selection(fields, expected):
    assert pairs(**fields).quantized_layers() == expected


def test_selection_by_type():
    only = pairs(networks.resnet(), op_types_to_quantize=["Gemm"])
    assert only.quantized_layers() == {"Gemm_y"}
    for extra, fields, tanh, transpose in [
        ({}, {}, False, False),
        ({}, {"extra_op_types_to_quantize": ["Tanh"]}, True, False),
        ({"ForceQuantizeNoInputCheck": True}, {}, False, True),
        ({"QuantizeAllOpTypes": True}, {}, True, True),
    ]:
        found = pairs(None, extra, **fields)
        assert (found.source(found.node("Tanh_tanh")) != "Add") == tanh
        assert found.is_paired(found.node("Erf_erf")) == transpose


def test_a_bound_may_be_a_folded_node():
    model, _ = case = networks.resnet()
    conv, norm = model.graph.node[:2]
    assert pairs(case, output_nodes=[norm.name]).quantized_layers() == {conv.name}


@pytest.mark.parametrize("name", ["QUInt8", "QInt16", "QUInt16", "QInt4", "QUInt4"])
def test_integer_types(name):
    fields = {"activation_type": Type[name], "weight_type": Type[name]}
    found = pairs(**fields, quant_format=ExtendedQuantFormat.QDQ)
    levels = found.behind(found.node("Conv_b"), 1)[0]
    assert {array.dtype.name for array in (levels, *found.activations(2))} == {name[1:].lower()}
    assert accuracy(**fields) > {"4": 3, "8": 25, "6": 65}[name[-1]]


@pytest.mark.parametrize(("name", "low", "high"), [("QFloat16", 55, 80), ("QBFloat16", 35, 55)])
def test_half_types_are_casts_and_need_no_data(name, low, high):
    model, samples = branches()
    result = quantizer(activation_type=Type[name], weight_type=Type[name]).quantize_model(model)
    assert op_types(result)["Cast"] and not op_types(result)["DequantizeLinear"]
    assert low < min(sqnr(model, result, samples)) < high
    mixed = pairs(activation_type=Type[name])
    assert mixed.quantized_layers() == LAYERS
    assert {mixed.source(conv) for conv in mixed.of("Conv")} == {"Cast"}


def test_specific_tensor_precision():
    extra = {"MixedPrecisionTensor": {Type.QInt16: ["erf", "a_w"], Type.QFloat16: ["side_w"]}}
    found = pairs(None, extra, specific_tensor_precision=True)
    assert found.behind(found.node("Conv_y"), 0)[2].dtype == np.int16
    assert found.behind(found.node("Conv_a"), 1)[0].dtype == np.int16
    assert found.behind(found.node("Conv_b"), 1)[0].dtype == np.int8
    assert found.constants[found.node("Conv_side").input[1]].dtype == np.float16
    assert quantize(None, extra) == quantize()


def test_weight_fields():
    def weight(extra=None, **fields):
        found = pairs(None, extra, **fields)
        return found.behind(found.node("Conv_b"), 1)

    levels, scale, zero_point = weight()
    assert (np.abs(levels).max(), scale.shape, zero_point) == (127, (), 0)
    assert weight(per_channel=True)[1].shape == (4,)
    assert np.abs(weight(reduce_range=True)[0]).max() == 64
    assert weight({"WeightSymmetric": False})[2] != 0


def test_formats():
    fields = {"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8}
    assert op_types(quantize(**fields))["QLinearConv"] == 5
    for const_b_only, count in [(None, 3), (False, 4)]:
        tool = quantizer(
            {"MatMulConstBOnly": const_b_only}, use_dynamic_quant=True, reduce_range=True
        )
        model, samples = attention()
        result = tool.quantize_model(model)
        assert op_types(result)["MatMulInteger"] == count
        assert min(sqnr(model, result, samples)) > 25


def test_calibration_methods():
    model, samples = branches()
    samples[-1]["x"][0, 0, 0, 0] = 33.0
    peaks = [(sample["x"].min(), sample["x"].max()) for sample in samples]

    def scale(extra=None, **fields):
        found = pairs((model, samples), extra, **fields)
        return found.behind(found.node("Conv_a"), 0)[1]

    assert scale() == pytest.approx(np.ptp(peaks) / 255)
    assert scale({"CalibDataSize": 2}) == pytest.approx(np.ptp(peaks[:2]) / 255)
    assert scale({"CalibMovingAverage": True}) == pytest.approx(np.ptp(np.mean(peaks, 0)) / 255)
    assert scale({"ActivationSymmetric": True}) == pytest.approx(33 / 127)
    clipped = scale({"Percentile": 99}, calibrate_method=CalibrationMethod.Percentile)
    assert clipped == pytest.approx(2 * 2.33 / 255, rel=0.1)
    assert scale(calibrate_method=PowerOfTwoMethod.NonOverflow) == 0.5
    assert scale(calibrate_method=PowerOfTwoMethod.MinMSE) == 0.25


def test_bias_and_pair_options():
    for extra, dtype in [({}, np.int32), ({"Int32Bias": False}, np.int8)]:
        found = pairs(None, extra)
        assert found.behind(found.node("Conv_b"), 2)[0].dtype == dtype
    found = pairs(None, {"QuantizeBias": False, "AddQDQPairToWeight": True})
    conv = found.node("Conv_b")
    assert found.constants[conv.input[2]].dtype == np.float32
    assert found.source(found.producers[conv.input[1]]) == "QuantizeLinear"
    for dedicated in (False, True):
        found = pairs(None, {"DedicatedQDQPair": dedicated})
        assert sum(node.input[0] == "x" for node in found.of("QuantizeLinear")) == 1 + dedicated


@pytest.mark.parametrize("kept", ["Relu", "Clip"])
def test_pairs_before_activations(kept):
    found = pairs(None, {f"RemoveQDQConv{kept}": False})
    assert [(node.op_type, found.is_paired(node)) for node in found.of("Relu", "Clip")] == [
        (kept, True)
    ]


def test_optimize_and_simplify():
    assert not op_types(quantize(networks.resnet()))["BatchNormalization"]
    assert op_types(quantize(networks.resnet(), optimize_model=False))["BatchNormalization"]
    g = GraphBuilder()
    g.linear(g.op("Add", [g.op("Erf", ["x"], name) for name in "ab"], "sum"), "y")
    case = g.case([4, 16], {"y": [4, 16]})
    assert [op_types(quantize(case, {"SimplifyModel": on}))["Erf"] for on in (True, False)] == [
        1,
        2,
    ]


def test_convert_fp16_to_fp32():
    g, half = GraphBuilder(), onnx.TensorProto.FLOAT16
    product = g.op("MatMul", ["x", g.const("w", g.matrix(16, 16), np.float16)], "h")
    g.op("Sub", [product, g.const("offset", g.normal(16, 16), np.float16)], "y")
    model = g.model([value("x", [16, 16], half)], [value("y", [16, 16], half)])
    samples = [{"x": g.normal(16, 16).astype(np.float16)}]
    assert run(quantize((model, samples)), samples[0])[0].dtype == np.float16
    result = quantize((model, samples), convert_fp16_to_fp32=True, reduce_range=True)
    assert not op_types(result)["Cast"]
    got = run(result, {"x": samples[0]["x"].astype(np.float32)})[0]
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, run(model, samples[0])[0], atol=0.1)


def test_convert_nchw_to_nhwc_takes_samples_in_either_layout():
    model, samples = case = branches()
    nhwc = [{"x": sample["x"].transpose(0, 2, 3, 1)} for sample in samples]
    result = quantize(case, convert_nchw_to_nhwc=True)
    assert result == quantize((model, nhwc), convert_nchw_to_nhwc=True)
    wanted = run(quantize(case), samples[0])[0].transpose(0, 2, 3, 1)
    np.testing.assert_allclose(run(result, nhwc[0])[0], wanted, atol=0.05)


def test_external_data(tmp_path):
    model, samples = networks.mlp()
    quantizer(use_external_data_format=True).quantize_model(model, tmp_path / "q.onnx", samples)
    assert len(list(tmp_path.iterdir())) == 2
    assert min(sqnr(model, onnx.load(tmp_path / "q.onnx"), samples)) > 12


def test_execution_providers(monkeypatch):
    seen, session = [], onnxruntime.InferenceSession

    def recording(model, settings, providers, **options):
        seen.append(list(providers))
        return session(model, settings, providers, **options)

    monkeypatch.setattr(onnxruntime, "InferenceSession", recording)
    chosen = [("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})]
    quantize(execution_providers=chosen)
    assert seen and all(providers == chosen for providers in seen)


def uneven():
    """Two Convs with a Relu between them, whose channels differ a hundredfold."""
    g, factors = GraphBuilder(3), np.geomspace(0.1, 10, 8).reshape(-1, 1, 1, 1)
    x = g.op("Relu", [g.op("Conv", ["x", g.const("a_w", g.kernel(8, 4) * factors)], "a")], "relu")
    g.op("Conv", [x, g.const("y_w", g.kernel(4, 8) / factors.reshape(1, -1, 1, 1))], "y")
    return g.case([1, 4, 8, 8], {"y": [1, 4, 4, 4]})


def test_include_cle():
    plain, safe = accuracy(uneven(), reduce_range=True), {"reduce_range": True, "include_cle": True}
    assert accuracy(uneven(), **safe) > plain + 10
    assert accuracy(uneven(), {"CLESteps": 0}, **safe) == plain
    g, x = GraphBuilder(), "x"
    for name in "abc":
        x = g.op("Relu", [g.conv(x, name)], f"{name}_relu")
    chain = g.case([1, 4, 6, 6], {x: [1, 4, 6, 6]})
    assert quantize(chain, {"CLESteps": -1}, **safe) != quantize(chain, **safe)


def test_include_sq():
    g, factors = GraphBuilder(), np.geomspace(1, 100, 16, dtype=np.float32)
    g.op("MatMul", ["x", g.const("w", g.matrix(16, 16) / factors[:, None])], "y")
    model, samples = g.case([8, 16], {"y": [8, 16]})
    case = model, [{"x": sample["x"] * factors} for sample in samples]
    smoothed = accuracy(case, include_sq=True, reduce_range=True)
    assert smoothed > accuracy(case, reduce_range=True) + 10
    assert smoothed != accuracy(case, {"SmoothAlpha": 0.9}, include_sq=True, reduce_range=True)


def test_include_rotation():
    model, samples = case = networks.decoder()
    fields = {"activation_type": Type.QInt16, "weight_type": Type.QInt16}
    rotated = quantize(case, include_rotation=True, **fields)
    assert rotated != quantize(case, **fields)
    assert min(sqnr(model, rotated, samples)) > 50


def test_include_fast_ft_and_bias_correction():
    fields = {"weight_type": Type.QInt4}
    plain = accuracy(**fields)
    tuning = {"OptimAlgorithm": "adaround", "NumIterations": 100, "LearningRate": 0.1}
    assert accuracy(None, {"FastFinetune": tuning}, include_fast_ft=True, **fields) > plain
    # Only inputs with a mean turn the weights' error into a shift.
    model, samples = branches()
    case = model, [{"x": 1 + sample["x"] / 4} for sample in samples]
    assert accuracy(case, {"BiasCorrection": True}, **fields) > accuracy(case, **fields) + 1


def distance(result):
    model, samples = branches()
    runs = zip(run_all(model, samples), run_all(result, samples), strict=True)
    return np.mean([np.linalg.norm(wanted[0] - got[0]) for wanted, got in runs])


def test_include_auto_mp():
    def mixed(**goal):
        types = {"ActTargetQuantType": Type.QUInt8, "WeightTargetQuantType": Type.QUInt4}
        wide = {"activation_type": Type.QInt16, "weight_type": Type.QInt16}
        result = quantize(None, {"AutoMixprecision": types | goal}, include_auto_mp=True, **wide)
        found = Pairs(result)
        return result, sum(found.behind(c, 1)[0].dtype != np.int16 for c in found.of("Conv"))

    lowest, count = mixed()
    assert count == 5
    result, count = mixed(L2Target=0.7 * distance(lowest))
    assert 0 < count < 5 and distance(result) <= 0.7 * distance(lowest)
    labels = [outputs[0].argmax(1) for outputs in run_all(*branches())]

    def top1(results):
        return np.mean(
            [out[0].argmax(1) == label for out, label in zip(results, labels, strict=True)]
        )

    result, count = mixed(Top1AccTarget=0.05, EvaluateFunction=top1)
    assert count < 5 and top1(run_all(result, branches()[1])) >= 0.95


def test_include_auto_mp_without_options():
    assert distance(quantize(include_auto_mp=True)) <= distance(quantize()) / 2


@pytest.mark.parametrize("activations", [QuantType.QInt8, QuantType.QUInt8])
def test_enable_npu_cnn(activations):
    fields = {"calibrate_method": PowerOfTwoMethod.MinMSE, "activation_type": activations}
    found = pairs(enable_npu_cnn=True, **fields)
    assert all(scale.shape == () and np.log2(scale) % 1 == 0 for scale in found.parameters(1))
    assert {(zero.dtype.name, int(zero)) for zero in found.parameters(2)} <= {
        ("int8", 0),
        ("uint8", 128),
    }


def test_enable_npu_transformer_and_const_b_only():
    assert "MatMul_scores" in pairs(attention()).quantized_layers()
    weighted = {"MatMul_k", "MatMul_q", "MatMul_y"}
    assert pairs(attention(), {"MatMulConstBOnly": True}).quantized_layers() == weighted
    assert pairs(attention(), enable_npu_transformer=True).quantized_layers() == weighted
    assert pairs(networks.resnet(), enable_npu_transformer=True).quantized_layers() == {"Gemm_y"}


@pytest.mark.parametrize("algorithm", ["DEFAULT", "GPTQ", "HQQ"])
def test_matmul_nbits(algorithm):
    params = {"GroupSize": 16, "Bits": 8, "Symmetric": False, "Algorithm": algorithm}
    extra = {"UseMatMulNBits": True, "MatMulNBitsParams": params}
    nodes = pairs(networks.mlp(), extra).of("MatMulNBits")
    found = [{a.name: a.i for a in node.attribute} for node in nodes]
    assert [(entry["bits"], entry["block_size"]) for entry in found] == [(8, 16)]
    assert len(nodes[0].input) > 3 and accuracy(networks.mlp(), extra) > 35


def test_crypto_mode(tmp_path, monkeypatch, caplog, capfd):
    def refuse(*args, **options):
        raise AssertionError("a temporary file")

    for name in ("TemporaryFile", "NamedTemporaryFile", "mkdtemp", "mkstemp"):
        monkeypatch.setattr(tempfile, name, refuse)
    monkeypatch.setattr("nc_onnx.runtime.spool.MEMORY_BUDGET", 0)
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.DEBUG)
    model, samples = networks.resnet()
    loud = {"debug_mode": True, "print_summary": True, "ignore_warnings": False}
    tool = quantizer({"BiasCorrection": True}, crypto_mode=True, include_cle=True, **loud)
    assert Pairs(tool.quantize_model(model, "out.onnx", Reader(samples))).quantized_layers()
    assert not list(tmp_path.iterdir())
    assert (caplog.text, *capfd.readouterr()) == ("", "", "")


def test_messages_stay_local(caplog, capsys):
    def state():
        loggers = logging.root, logging.getLogger("nc_onnx")
        return [(log.level, list(log.handlers)) for log in loggers], list(warnings.filters)

    before, inert = state(), {"SmoothAlpha": 0.3}
    for fields, levels in [
        ({"log_severity_level": 3}, set()),
        ({"log_severity_level": 2}, {"WARNING"}),
        ({"log_severity_level": 1}, {"INFO", "WARNING"}),
        ({"debug_mode": True}, {"DEBUG", "INFO", "WARNING"}),
    ]:
        caplog.clear()
        quantize(None, inert, **fields)
        assert {record.levelname for record in caplog.records} == levels
    assert "Conv_side" in caplog.text and not capsys.readouterr().out
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        quantize(None, inert, print_summary=True)
    assert "smaller" in capsys.readouterr().out
    with pytest.warns(nc_onnx.NcOnnxWarning, match="SmoothAlpha'] has no effect"):
        quantize(None, inert, ignore_warnings=False)
    assert state() == before


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"extra": {"SimulateDPU": True}}, "SimulateDPU"),
        ({"extra": {"FastFinetune": {"OptimDevice": "cuda"}}}, "OptimDevice"),
        ({"extra": {"QuantizeBias": "no"}}, "QuantizeBias"),
        *(({"weight_type": Type[name]}, name) for name in ("QBFP", "QMX", "QInt32", "QUInt32")),
        ({"weight_type": Type.QFloat16}, "No operator"),
        ({"quant_format": ExtendedQuantFormat.QOperator}, "QOperator"),
        ({"enable_npu_cnn": True, "per_channel": True}, "per_channel"),
        ({"enable_npu_cnn": True, "reduce_range": True}, "reduce_range"),
        ({"specific_tensor_precision": True}, "MixedPrecisionTensor"),
        ({"subgraphs_to_exclude": [(["Conv_b"], ["Add_sum"])]}, "is open"),
        ({"subgraphs_to_exclude": [["Conv_b"]]}, "subgraphs_to_exclude"),
        ({"input_nodes": ["conv_b"]}, "Did you mean 'Conv_b'"),
        ({"input_nodes": ["Conv_c"], "output_nodes": ["Conv_a"]}, "No path"),
        ({"execution_providers": ["AbacusExecutionProvider"]}, "Abacus"),
        ({"log_severity_level": 7}, "0 to 4"),
        ({"use_external_data_format": True}, "model_output"),
    ],
)
def test_refusals_name_the_cause(fields, message):
    with pytest.raises(nc_onnx.ConfigError, match=message):
        quantize(**fields)
