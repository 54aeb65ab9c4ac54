import numpy as np
import pytest

import nc_onnx
from tests.models.builder import op_types, sqnr
from tests.models.shipped import built_decoder, divergence, merged_decoder, token_ids

pytestmark = pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning")


def test_without_samples_the_default_mixes_blocks_and_beats_plain_8_bits():
    source, ids = built_decoder(), token_ids()
    default, plain = (
        nc_onnx.quantize(source, None, c, data="none") for c in (None, {"rtn": {"weight_bits": 8}})
    )
    assert list(default.report.recipe)[:2] == ["hadamard", "rtn"]
    assert divergence(source, default.model, ids) < 0.7 * divergence(source, plain.model, ids)
    assert nc_onnx.quantize(source, None, default.report.recipe).model == default.model


def test_the_default_does_not_mix_a_layer_that_is_excluded():
    model = nc_onnx.quantize(built_decoder(), None, {"auto": {"nodes_to_exclude": ["down0"]}}).model
    (node,) = (node for node in model.graph.node if node.name == "down0")
    assert node.input == ["gated0", "down0_w"]


@pytest.mark.parametrize(
    ("config", "floor"),
    [({"gptq": {"tied_bits": 4}}, 12), ({"auto": {"bits_per_weight": 7}}, 12)],
)
def test_both_branches_of_a_merged_decoder_share_one_table(config, floor):
    source = merged_decoder()
    data = {"data": "generated"} if "gptq" in config else {"data": token_ids()}
    model = nc_onnx.quantize(source, None, config, verify=False, **data).model
    assert sum(np.prod(t.dims) >= 1024 * 32 for t in model.graph.initializer) == 1
    assert op_types(model)["MatMulNBits"] >= 2
    for past in (0, 3):
        feed = {
            "input_ids": token_ids(2, seed=5),
            "past_key_values.0.key": np.zeros((2, 1, past, 64), np.float32),
            "use_cache_branch": np.array([past > 0]),
        }
        assert sqnr(source, model, [feed])[0] > floor


def test_a_budget_is_used_up_where_wide_groups_would_pad_the_rows():
    source = built_decoder(width=192, layers=3)
    weights = sum(np.prod(t.dims) for t in source.graph.initializer if len(t.dims) == 2)
    report = nc_onnx.quantize(source, None, {"auto": {"bits_per_weight": 5.5}}, data="none").report
    assert 5.4 < 8 * report.quantized_bytes / weights <= 5.5
