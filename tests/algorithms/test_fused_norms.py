import numpy as np
import pytest

import nc_onnx
from tests.models.builder import op_types, sqnr
from tests.models.shipped import built_decoder, divergence, logits_of, token_ids
from tests.models.written import written

pytestmark = pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning")


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize(("tied", "packed"), [(False, True), (True, True), (True, False)])
def test_rotation_passes_fused_skip_norms(tied, packed, centred):
    source, ids = built_decoder(tied=tied, centred=centred, packed=packed), token_ids(2)
    result = nc_onnx.quantize(source, config="rotation")
    assert "changed nothing" not in str(result.report.warnings)
    np.testing.assert_allclose(logits_of(result.model, ids), logits_of(source, ids), atol=5e-3)
    before, after = op_types(source), op_types(result.model)
    assert all(after[name] == count for name, count in before.items() if "Norm" in name)
    assert tied or after["MatMul"] == before["MatMul"]


@pytest.mark.parametrize("leaks", ["", ", float[10,32] rows"], ids=["private", "rows read"])
def test_rotation_passes_the_reshapes_around_a_gemm(leaks):
    """GPT-2 is exported so. Rows that are also an output must stay as they were."""
    block = """n{0} = LayerNormalization({1}, gain{0}, shift{0})  {2} = Reshape(n{0}, flat)
        a{0} = Gemm({2}, up{0})  b{0} = Relu(a{0})  c{0} = Gemm(b{0}, down{0}, bias{0})
        d{0} = Reshape(c{0}, deep)  s{0} = Add({1}, d{0})"""
    text = f"""(float[2,5,32] x) => (float[2,5,32] y{leaks}) {{ s = MatMul(x, first)
        {block.format(0, "s", "r")} {block.format(1, "s0", "rows")}
        e = LayerNormalization(s1, gain2, shift2)  y = MatMul(e, head) }}"""
    shapes = {f"{name}{i}": (32,) for name in ("gain", "shift", "bias") for i in range(3)}
    shapes |= dict.fromkeys(("first", "head", "up0", "up1", "down0", "down1"), (32, 32))
    source, samples = written(text, flat=[-1, 32], deep=[2, 5, 32], **shapes)
    result = nc_onnx.quantize(source, config="rotation", verify=False)
    assert "changed nothing" not in str(result.report.warnings)
    assert op_types(result.model)["MatMul"] == 2 + bool(leaks)
    assert min(sqnr(source, result.model, samples)) > 90


@pytest.mark.parametrize("centred", [False, True])
def test_awq_folds_into_the_gain_of_a_fused_skip_norm(centred):
    source, ids = built_decoder(centred=centred), token_ids()
    model = nc_onnx.quantize(source, config="awq", data=ids, verify=False).model
    norms = {node.output[0] for node in model.graph.node if node.op_type.startswith("Skip")}
    assert not [n.name for n in model.graph.node if n.op_type == "Mul" and norms & set(n.input)]
    plain, unseen = nc_onnx.quantize(source, config="rtn").model, token_ids(seed=2)
    assert divergence(source, model, unseen) < divergence(source, plain, unseen)
