"""Every trap model under every basic algorithm: valid, integer, and close to float."""

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, given, settings

import nc_onnx
from tests.models import awkward, oddities, traps
from tests.models.builder import all_graphs, sqnr
from tests.models.random_graphs import graphs

CASES = {**awkward.CASES, **traps.CASES, **oddities.CASES}
METHODS = ["minmax", "percentile", "entropy", "mse"]
CONFIGS = {
    **{
        f"{method}-{form}": {"static_quant": {"calibrate_method": method, "quant_format": form}}
        for method in METHODS
        for form in ("qdq", "qoperator")
    },
    "dynamic": {"dynamic_quant": {}},
    "rtn8": {"rtn": {"weight_bits": 8}},
    "rtn8-standard": {"rtn": {"weight_bits": 8, "weight_format": "dequantize_linear"}},
    "default": None,
}
BASIC = {
    name: CONFIGS[name] for name in ("minmax-qdq", "minmax-qoperator", "dynamic", "rtn8", "default")
}
ALGORITHMS = {
    **{name: {name: {"weight_bits": 8}} for name in ("gptq", "awq")},
    **{name: name for name in ("smooth_quant", "bias_correction")},
    "cle": {"cle": {}, "static_quant": {}},
    "adaround": {"adaround": {"iterations": 5}},
    "rotation": {"rotation": {}, "rtn": {"weight_bits": 8}},
}
BYTES = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)


def interface(model):
    constants = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in constants]
    return [(v.name, v.type.tensor_type.elem_type) for v in (*inputs, *model.graph.output)]


def check(model, samples, config, floor=20):
    before = model.SerializeToString()
    quantized = nc_onnx.quantize(model, None, config, data=samples, verify=False).model
    assert model.SerializeToString() == before
    onnx.checker.check_model(quantized, full_check=True)
    assert interface(quantized) == interface(model)
    tensors = [tensor for graph in all_graphs(quantized.graph) for tensor in graph.initializer]
    assert any(t.data_type in BYTES and len(t.dims) > 1 and np.prod(t.dims) > 1 for t in tensors)
    ratios = sqnr(model, quantized, samples)
    assert all(ratio >= floor for ratio in ratios), ratios
    return quantized


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("case", awkward.CASES)
def test_trap_models_stay_close_to_float(case, config):
    check(*CASES[case](), CONFIGS[config])


@pytest.mark.parametrize("case", [*traps.CASES, *oddities.CASES])
def test_odd_models_stay_close_to_float(case):
    model, samples = CASES[case]()
    for config in BASIC.values():
        check(model, samples, config)


@pytest.mark.parametrize(
    "case",
    [
        *awkward.CASES,
        "bias_added_in_branch",
        "tied_inside_branches",
        "gemm_column_bias",
        "gemm_computed_bias",
        "conv_computed_bias",
    ],
)
def test_every_algorithm_handles_the_traps(case):
    model, samples = CASES[case]()
    for config in ALGORITHMS.values():
        check(model, samples, config)


@settings(max_examples=15, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(graphs())
def test_random_graphs_stay_close_and_both_formats_agree(case):
    model, samples = case
    results = {name: check(model, samples, config, floor=15) for name, config in CONFIGS.items()}
    for config in ALGORITHMS.values():
        check(model, samples, config, floor=15)
    assert min(sqnr(results["minmax-qdq"], results["minmax-qoperator"], samples)) >= 30
