"""Exact products must load and not saturate, however many kernels read one weight."""

import numpy as np
import pytest

import nc_onnx
from tests.models.builder import worst_sqnr_db
from tests.models.written import written

ENDS = "(float[4,64] x) => (float[4,64] y)"
# Weights near their limit saturate most.
FLAT = np.random.default_rng(0).choice([-0.125, 0.125], (64, 64)).astype(np.float32)
SHARING = {
    "in_turn": written(f"{ENDS} {{ a = MatMul(x, w) t = Tanh(a) y = MatMul(t, w) }}", w=FLAT),
    "three_times": written(
        f"{ENDS} {{ a = Gemm(x, w) t = Tanh(a) b = MatMul(t, w) c = Gemm(x, w) y = Add(b, c) }}",
        w=FLAT,
    ),
    "tied": written(
        """(int64[4] ids) => (float[4,64] y) { e = Gather(w, ids) v = Transpose(w)
            a = MatMul(e, v) t = Tanh(a) y = MatMul(t, v) }""",
        w=FLAT,
    ),
    "convolutions": written(
        """(float[1,16,6,6] x) => (float[1,16,6,6] y) {
            a = Conv(x, w) r = Relu(a) b = Conv(r, w) y = Relu(b) }""",
        w=(16, 16, 1, 1),
    ),
    "in_a_body": written(
        f"""{ENDS} {{ a = MatMul(x, w)
            y = Loop(two, , a) <body = step (int64 i, bool c, float[4,64] h)
            => (bool d, float[4,64] n) {{ d = Identity(c) t = Tanh(h) n = MatMul(t, w) }}> }}""",
        w=FLAT,
        two=2,
    ),
}
CONFIGS = {
    "default": None,
    "pairs": "static_quant",
    "one_scale": {"static_quant": {"per_channel": False}},
    "operators": {"static_quant": {"quant_format": "qoperator"}},
    "dynamic": "dynamic_quant",
}


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("case", SHARING)
def test_a_shared_weight_on_cpu_vnni(case, config):
    model, samples = SHARING[case]
    result = nc_onnx.quantize(model, None, CONFIGS[config], data=samples, target="cpu-vnni")
    assert worst_sqnr_db(result.report) > 25
    stored = [tensor for tensor in result.model.graph.initializer if len(tensor.raw_data) >= 4096]
    assert len(stored) <= 1
