"""The default for a language model with samples: the plain int8 kernel, and a scale per token."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import nc_onnx
from nc_onnx import ConfigError, DataError
from nc_onnx.plugin import Target
from tests.models.builder import op_types, sqnr
from tests.models.shipped import built_decoder, divergence, logits_of, merged_decoder, token_ids

pytestmark = pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning")


def default(source, **arguments):
    return nc_onnx.quantize(source, data=token_ids(16), **arguments)


def step(past):
    """A feed for either branch of the merged decoder."""
    return {
        "input_ids": token_ids(2, seed=5),
        "past_key_values.0.key": np.zeros((2, 1, past, 64), np.float32),
        "use_cache_branch": np.array([past > 0]),
    }


def tables_in(model):
    return sum(np.prod(tensor.dims) >= 1024 * 32 for tensor in model.graph.initializer)


@pytest.mark.parametrize("tied", [False, True])
def test_every_product_gets_the_plain_kernel_at_the_accuracy_of_blocks(tied):
    source = built_decoder(tied=tied)
    result = default(source)
    blocks = nc_onnx.quantize(source, None, {"hadamard": {}, "rtn": {"weight_bits": 8}}).model
    ids = token_ids(seed=9)
    assert op_types(result.model)["MatMulIntegerToFloat"] == 11
    assert "MatMulNBits" not in op_types(result.model)
    assert tables_in(result.model) == 2 - tied
    assert divergence(source, result.model, ids) < 1.5 * divergence(source, blocks, ids)
    assert default(source, config=result.report.recipe).model == result.model


def test_a_decoder_spends_no_nodes_on_a_zero_point_for_each_token(monkeypatch):
    """They pay for a long prompt's rows, and slow each step of decoding."""
    monkeypatch.setattr("nc_onnx_algorithms.rewrites.one_pass._pays", lambda *_: True)
    result = default(built_decoder(layers=1), verify=False)
    assert "shorten_row_scales" in result.report.rewrites
    assert "ConstantOfShape" not in op_types(result.model)


def test_no_pair_of_weights_can_saturate_without_vnni():
    model = default(built_decoder()).model
    matrices = [x for x in map(numpy_helper.to_array, model.graph.initializer) if x.ndim == 2]
    weights = [x for x in matrices if x.dtype == np.int8 and np.abs(x).max() > 1]
    assert len(weights) == 11
    for weight in weights:
        by_input = (weight.T if len(weight) == 1024 else weight).astype(int)
        assert np.abs(by_input[0::2] + by_input[1::2]).max() <= 128
        assert np.abs(by_input).max() > 100


def test_a_token_does_not_depend_on_the_other_sequences():
    model = default(built_decoder()).model
    ids = token_ids(3, seed=4)
    np.testing.assert_allclose(logits_of(model, ids)[:1], logits_of(model, ids[:1]), atol=0.3)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("spill", [False, True])
def test_balancing_and_measured_mixing_keep_the_float_function(seed, spill, monkeypatch):
    if spill:
        monkeypatch.setattr("nc_onnx.graph.spill.SPILL_MODEL_BYTES", 0)
        monkeypatch.setattr("nc_onnx.graph.spill.SPILL_ARRAY_BYTES", 1024)
        monkeypatch.setattr("nc_onnx.graph.spill._WRITTEN_AT_ONCE", 1024)
    source = built_decoder(tied=seed != 1, centred=seed == 2, width=64 if seed else 320, layers=1)
    # The plan steers the rewrites, but is not carried out.
    monkeypatch.setattr("nc_onnx.fitting.fitted.apply_plan", lambda model, plan, threads: {})
    model = default(source, verify=False).model
    ids = token_ids(2, seed=seed)
    assert op_types(model)["Reshape"] > 0
    np.testing.assert_allclose(logits_of(model, ids), logits_of(source, ids), atol=1e-2)


def test_both_branches_of_a_merged_decoder_share_their_weights():
    source = merged_decoder()
    model = default(source, verify=False).model
    assert op_types(model)["MatMulIntegerToFloat"] == 4
    assert tables_in(model) == 1
    assert (
        sum(
            list(tensor.dims) == [64, 64] and tensor.name.startswith("inner")
            for tensor in model.graph.initializer
        )
        == 1
    )
    assert all(sqnr(source, model, [step(past)])[0] > 33 for past in (0, 3))


def test_a_layer_that_token_scales_hurt_falls_back_to_blocks_in_both_branches(monkeypatch):
    monkeypatch.setattr("nc_onnx.precision.constants.TOKEN_FLOOR_DB", 80.0)
    source = merged_decoder()
    model = default(source, verify=False).model
    assert op_types(model)["MatMulNBits"] == 4
    assert tables_in(model) == 1
    assert all(sqnr(source, model, [step(past)])[0] > 33 for past in (0, 3))


def test_only_the_hurt_layer_falls_back():
    """The layer's output is the small difference of two large inputs, which rounding drowns."""
    source = built_decoder(layers=1)
    for tensor in source.graph.initializer:
        array = numpy_helper.to_array(tensor).copy()
        if tensor.name == "gate0_w":
            array[:, 1::2] = array[:, 0::2]
        elif tensor.name == "up0_w":
            array[:, 1::2] = array[:, 0::2] + 0.05 * array[:, 1::2]
        elif tensor.name == "down0_w":
            array[1::2] = -array[0::2]
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    result = default(source)
    assert result.report.raised_layers == ["down0"]
    assert op_types(result.model)["MatMulNBits"] == 1


def test_an_excluded_layer_keeps_its_weight():
    source = built_decoder()
    model = default(source, config={"auto": {"nodes_to_exclude": ["down0"]}}).model
    (before,), (after,) = (
        [numpy_helper.to_array(x) for x in each.graph.initializer if x.name == "down0_w"]
        for each in (source, model)
    )
    np.testing.assert_array_equal(before, after)


def test_a_folders_tied_table_has_the_same_integers_in_each_file(tmp_path):
    (tmp_path / "float").mkdir()
    onnx.save(built_decoder(), tmp_path / "float" / "used.onnx")
    onnx.save(built_decoder(), tmp_path / "float" / "unused.onnx")
    result = nc_onnx.quantize(tmp_path / "float", data={"used.onnx": token_ids(16)}, verify=False)
    used, unused = (result.parts[f"{name}.onnx"].model for name in ("used", "unused"))
    assert op_types(used)["MatMulIntegerToFloat"] == 10
    first, second = (
        max(model.graph.initializer, key=lambda tensor: np.prod(tensor.dims))
        for model in (used, unused)
    )
    assert first.raw_data == second.raw_data
    ids = token_ids(seed=9)
    assert divergence(built_decoder(), unused, ids) < 3 * divergence(built_decoder(), used, ids)


def test_a_target_without_the_cpu_kernels_keeps_blocks():
    target = Target("gpu", "a provider with its own kernels", onnxruntime_cpu=False)
    model = default(built_decoder(), target=target, verify=False).model
    assert "MatMulIntegerToFloat" not in op_types(model)


def test_bad_options_are_refused():
    with pytest.raises(ConfigError, match="alpha"):
        nc_onnx.SmoothQuantConfig(shared_weights=True)
    with pytest.raises(DataError, match="block_size='auto'"):
        nc_onnx.quantize(built_decoder(), config={"hadamard": {"block_size": "auto"}})
