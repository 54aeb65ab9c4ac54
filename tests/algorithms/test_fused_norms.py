import numpy as np
import pytest

import nc_onnx
from tests.models.builder import op_types
from tests.models.shipped import built_decoder, divergence, logits_of, token_ids

pytestmark = pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning")


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_rotation_passes_fused_skip_norms(tied, centred):
    source, ids = built_decoder(tied=tied, centred=centred), token_ids(2)
    result = nc_onnx.quantize(source, config="rotation")
    assert "changed nothing" not in str(result.report.warnings)
    np.testing.assert_allclose(logits_of(result.model, ids), logits_of(source, ids), atol=5e-3)
    before, after = op_types(source), op_types(result.model)
    assert all(after[name] == count for name, count in before.items() if "Norm" in name)
    assert tied or after["MatMul"] == before["MatMul"]


@pytest.mark.parametrize("centred", [False, True])
def test_awq_folds_into_the_gain_of_a_fused_skip_norm(centred):
    source, ids = built_decoder(centred=centred), token_ids()
    model = nc_onnx.quantize(source, config="awq", data=ids, verify=False).model
    norms = {node.output[0] for node in model.graph.node if node.op_type.startswith("Skip")}
    assert not [n.name for n in model.graph.node if n.op_type == "Mul" and norms & set(n.input)]
    plain, unseen = nc_onnx.quantize(source, config="rtn").model, token_ids(seed=2)
    assert divergence(source, model, unseen) < divergence(source, plain, unseen)
