"""Neural Compressor's configs, weight-only quantizers and ONNXModel."""

import pickle

import numpy as np
import onnx
import pytest

import nc_onnx
from nc_onnx import testing
from nc_onnx.compat import neural_compressor as nc
from tests.compat.scripts import Reader, constants, weight_types
from tests.models import networks
from tests.models.builder import op_types, run, sqnr


def names(nodes):
    return [node.name for node in nodes]


@pytest.mark.parametrize("cls", [nc.RTNConfig, nc.GPTQConfig, nc.AWQConfig])
def test_quant_format_of_weight_only_configs(cls):
    model, samples = testing.mlp()
    paired = cls(quant_format=nc.QuantFormat.QDQ)
    back = paired.replace(quant_format="QOperator")
    assert (paired.quant_format, back) == (nc.QuantFormat.QDQ, cls())
    for config, operator in ((paired, "DequantizeLinear"), (back, "MatMulNBits")):
        result = nc._quantize(model, config, samples)
        assert op_types(result)[operator] == 3 and sqnr(model, result, samples)[0] > 14


def test_ours_and_theirs_stand_for_each_other():
    theirs, ours = nc.RTNConfig("int", 8), nc_onnx.RTNConfig(weight_bits=8)
    assert theirs == ours == nc_onnx.BaseConfig.from_json_string(theirs.to_json_string())
    assert isinstance(ours, nc.RTNConfig) and not isinstance(ours, nc.GPTQConfig)
    assert isinstance(nc_onnx.ONNXModel(testing.mlp()[0]), nc.ONNXModel)
    assert pickle.loads(pickle.dumps(theirs.set_local("y", ours))) == theirs != nc.RTNConfig()


def test_a_dynamic_config_takes_activation_symmetric_only_if_off():
    options = {"ActivationSymmetric": False, "WeightSymmetric": False}
    assert nc.DynamicQuantConfig(extra_options=options).weight_symmetric is False
    with pytest.raises(nc_onnx.ConfigError, match="ActivationSymmetric"):
        nc.DynamicQuantConfig(extra_options={"ActivationSymmetric": True})


def test_the_default_static_config_writes_qlinear_matmul_for_every_matmul():
    model, samples = testing.mlp()
    result = nc._quantize(model, nc.StaticQuantConfig(Reader(samples)))
    assert op_types(result)["QLinearMatMul"] == 2 and sqnr(model, result, samples)[0] > 20


def test_the_mapping_of_a_model_is_by_node_and_field():
    model, config = testing.mlp()[0], nc.RTNConfig(nodes_to_exclude=["first"])
    config.set_local("y", {"weight_bits": 8})
    for mapping in (config.to_config_mapping(model), config.to_config_mapping(model=model)):
        assert {name: mapping[name]["weight_bits"] for name in mapping} == {"second": 4, "y": 8}
    by_pair = config.to_config_mapping(model_info=config.get_model_info(model))
    assert by_pair["y", "MatMul"].weight_bits == 8


def test_fields_by_subscript_are_checked():
    config = nc.RTNConfig(weight_group_size=64)
    config["weight_bits"], config["quant_format"] = 8, "QDQ"
    assert (config["weight_group_size"], config.weight_bits) == (64, 8)
    assert config.weight_format == "dequantize_linear"
    with pytest.raises(nc_onnx.ConfigError, match="weight_bits"):
        config["weight_bits"] = 40
    with pytest.raises(nc_onnx.ConfigError, match="Did you mean 'weight_sym'"):
        config["weight_syn"]


def test_ready_made_configs():
    counts = {
        "RTN": 4,
        "GPTQ": 32,
        "AWQ": 16,
        "SmoothQuant": 8,
        "StaticQuant": 2,
        "DynamicQuant": 2,
    }
    for name, count in counts.items():
        cls = getattr(nc, f"{name}Config")
        assert len(cls.get_config_set_for_tuning().expand()) == count
        assert set(cls.params_list) <= cls().to_dict().keys()
    defaults = [getattr(nc, f"get_default_{x}_config")() for x in ("rtn", "gptq", "awq", "sq")]
    assert names(defaults) == ["rtn", "gptq", "awq", "smooth_quant"]
    configs = nc.get_woq_tuning_config()
    assert names(configs) == ["rtn", "gptq", "gptq", "gptq", "awq"]
    model, samples = testing.mlp()
    results = [nc._quantize(model, config, samples) for config in configs]
    assert [op_types(result)["MatMulNBits"] for result in results] == [3, 3, 2, 3, 3]


@pytest.mark.parametrize("bits", [3, 4, 8])
@pytest.mark.parametrize("algorithm", ["RTN", "GPTQ", "AWQ"])
def test_the_nbits_quantizer_takes_only_matmuls(algorithm, bits):
    model, samples = testing.mlp()
    data = [] if algorithm == "RTN" else [Reader(samples)]
    chosen = getattr(nc, f"{algorithm}WeightOnlyQuantConfig")(*data)
    quantizer = nc.MatMulNBitsQuantizer(model, 32, n_bits=bits, algo_config=chosen)
    quantizer.process()
    assert (op_types(quantizer.model)["MatMulNBits"], op_types(quantizer.model)["Gemm"]) == (2, 1)
    assert 6 * bits - 9 < sqnr(model, quantizer.model, samples)[0] < 6 * bits + 4


@pytest.mark.parametrize("signed", [True, False])
def test_the_4_bit_quantizer_excludes_nodes_and_follows_is_signed(signed):
    paired = nc.RTNWeightOnlyQuantConfig(quant_format=nc.QuantFormat.QDQ)
    model, _ = testing.mlp()
    quantizer = nc.MatMul4BitsQuantizer(model, 32, True, signed, 0, ["y"], paired)
    quantizer.process()
    assert weight_types(quantizer.model) == ["float32", "float32", "int4" if signed else "uint4"]


def test_lookups():
    model = nc.ONNXModel(testing.transformer()[0])
    scores, found = model.get_node("scores"), []
    assert (model.get_parent(scores, 1).name, model.get_parent(scores, 2)) == ("keys", None)
    path = model.match_parent_path(scores, ["Transpose", "MatMul"], [None, 0], return_indice=found)
    assert (names(path), found) == (["keys", "key"], [1])
    assert model.match_parent_path(scores, ["Transpose"], [0]) is None
    assert names(model.get_siblings(model.get_node("key"))) == ["query", "value"]
    assert model.get_node_by_weight("wq").name == "query"
    assert [model.get_initializer_share_num(name) for name in ("two", "wq", "ids")] == [3, 1, 0]
    with pytest.raises(nc_onnx.ModelError, match="3 nodes read 'two'"):
        model.get_node_by_weight("two")
    assert (model.graph_info["keys"], model.ir_version, model.hf_config) == ("Transpose", 8, None)
    assert model.is_graph_output("y") and not (model.is_large_model or model.is_smoothquant_model())


@pytest.mark.parametrize("quant_format", ["qdq", "qoperator"])
def test_scales_and_zero_points_are_found(quant_format):
    model, samples = testing.convnet()
    config = nc.StaticQuantConfig(samples, quant_format=quant_format)
    result = nc.ONNXModel(nc._quantize(model, config))
    scale, zero_point = map(onnx.numpy_helper.to_array, result.get_scale_zero("x_quantized"))
    inputs = np.array([sample["x"] for sample in samples])
    assert scale == pytest.approx(np.ptp(inputs) / 255) and zero_point.dtype == np.uint8
    weight = next(name for name, array in constants(result.model).items() if array.ndim == 4)
    assert None not in result.get_scale_zero(weight) and result.get_scale_zero("x") == (None, None)


def test_edits(tmp_path):
    proto, samples = testing.mlp()
    model = nc.ONNXModel(proto)
    model.replace_input_of_all_nodes("features", "hidden", black_optype=["Gemm"])
    model.update()
    model.remove_unused_nodes()
    assert names(model.nodes()) == ["first", "hidden", "y"]
    assert set(constants(proto)) == {"w1", "b1", "w3"}
    model.add_tensors_to_outputs(["hidden", "y"])
    model.re_org_output(["hidden", "y"])
    model.save(tmp_path / "edited.onnx")
    hidden, y = run(onnx.load(tmp_path / "edited.onnx"), samples[0])
    np.testing.assert_allclose(hidden @ constants(proto)["w3"], y, atol=1e-5)
    model.remove_tensors_from_outputs(["hidden"])
    model.replace_output_of_all_nodes("hidden", "other", white_optype=["Relu"])
    assert (model.output(), model.get_node("hidden").output) == (["y"], ["other"])


def test_a_split_runs_in_parts_and_merges_again(tmp_path):
    proto, samples = networks.decoder(cache=True)
    model, feed = nc.ONNXModel(proto), samples[1]
    expected, outputs = run(proto, feed), model.output()
    found = names(model.find_split_nodes())
    assert found == [f"Add_layer{layer}_sum{half}" for layer in (0, 1) for half in (1, 2)]
    first, second = model.split_model_with_node(found[1], tmp_path / "model.onnx")
    for number, part in enumerate((first, second), 1):
        saved = onnx.load(tmp_path / f"split_model_part_{number}.onnx")
        feed |= zip(part.output(), run(saved, {x: feed[x] for x in part.input()}), strict=True)
    first.merge_split_models(second)
    first.re_org_output(outputs)
    merged = run(first.model, {name: feed[name] for name in first.input()})
    for name, wanted, again in zip(outputs, expected, merged, strict=True):
        np.testing.assert_allclose([feed[name], again], [wanted] * 2, atol=1e-4)


def test_weights_move_to_a_file_and_back(tmp_path):
    onnx.save(proto := testing.mlp()[0], path := tmp_path / "model.onnx")
    model = nc.ONNXModel(path)
    model.write_external_data_to_new_location("w.data")
    assert model.is_large_model and model.model.ByteSize() < 2000
    with pytest.raises(nc_onnx.OutputError, match="overwrite=True"):
        model.write_external_data_to_new_location("w.data")
    with pytest.raises(nc_onnx.OutputError, match="overwrite the input"):
        model.write_external_data_to_new_location("model.onnx", overwrite=True)
    model.save(tmp_path / "again.onnx")
    assert sqnr(proto, onnx.load(tmp_path / "again.onnx"), testing.mlp()[1]) == [np.inf]
