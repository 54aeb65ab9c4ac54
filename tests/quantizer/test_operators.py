"""Quantizer on every operator that it converts, run against the float model."""

import numpy as np
import onnx
import pytest

from tests.models.builder import op_types, run, sqnr
from tests.models.operator_cases import (
    CASES,
    INT8,
    PER_CHANNEL,
    UINT8,
    calibrate,
    q_config,
    quantizer_for,
)

ASYMMETRIC_CHANNELS = {**UINT8, "granularity": "per_channel"}
TYPES = {"u8s8": (PER_CHANNEL, UINT8), "u8u8": (UINT8, UINT8), "s8s8": (INT8, INT8)}
MOVERS = (
    "Reshape",
    "Transpose",
    "Squeeze",
    "Unsqueeze",
    "Split",
    "ArgMax",
    "MaxPool",
    "Resize",
    "Pad",
    "Gather",
)


def quantize(case, mode, weight, activation, opset=13, quant_mode="static"):
    model, samples = CASES[case][0](opset)
    samples, config = samples[:2], q_config(model, weight, activation, quant_mode)
    parameters = calibrate(model, samples, config)
    if activation is INT8 and "x" in parameters:  # a graph input has no producer to set its type
        parameters["x"] = [np.int8(0), np.abs([s["x"] for s in samples]).max() / 127]
    quantized = quantizer_for(model, samples, mode, config, parameters).quantize_model()
    onnx.checker.check_model(quantized, full_check=True)
    assert sqnr(model, quantized, samples)[0] > 22
    return model, quantized, samples


def reads_integers(model, op_type):
    writers = {name: node.op_type for node in model.graph.node for name in node.output}
    stored = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    sources = [node.input[0] for node in model.graph.node if node.op_type == op_type]
    return any(writers.get(s, "").startswith("Q") or stored.get(s) in (2, 3) for s in sources)


@pytest.mark.parametrize(
    ("case", "types"),
    # Those with a dynamic form have weights of their own, whose type is worth varying.
    [(case, types) for case in CASES for types in TYPES if CASES[case][2] or types != "u8u8"],
)
def test_static_forms_are_close_to_float_and_to_each_other(case, types):
    _, pairs, samples = quantize(case, "qdq", *TYPES[types])
    assert not any(name.startswith("QLinear") for name in op_types(pairs))
    _, operators, _ = quantize(case, "qlinearops", *TYPES[types])
    assert sqnr(pairs, operators, samples)[0] > 28
    expected = CASES[case][1]
    if expected in MOVERS:
        assert reads_integers(operators, expected)
    elif expected and (case, types) != ("Attention", "s8s8"):  # QAttention takes uint8 only
        assert expected in op_types(operators)
    if types != "s8s8":  # a symmetric range lets negatives through, so there the clamp must stay
        assert not {"Relu", "Clip"} & set(op_types(operators))


@pytest.mark.parametrize("types", TYPES)
@pytest.mark.parametrize("case", [name for name in CASES if CASES[name][2]])
def test_dynamic_nodes_become_integer_operators_even_in_qdq_mode(case, types):
    _, quantized, _ = quantize(case, "qdq", *TYPES[types], quant_mode="dynamic")
    expected = CASES[case][2]
    if expected == "Gather":
        assert reads_integers(quantized, "Gather")
    elif (case, types) != ("Attention", "s8s8"):
        assert expected in op_types(quantized)


@pytest.mark.parametrize("opset", [9, 11])
@pytest.mark.parametrize(
    "case",
    [
        "Conv",
        "ConvTranspose",
        "Gemm-alpha",
        "FusedConv-Tanh",
        "Clip",
        "Pad",
        "Resize",
        "MaxPool",
        "Squeeze",
    ],
)
def test_old_opsets_are_converted_and_never_just_relabelled(case, opset):
    for mode in ("qdq", "qlinearops"):
        _, quantized, _ = quantize(case, mode, PER_CHANNEL, UINT8, opset)
        assert quantized.opset_import[0].version in (11, 13)


def test_per_channel_scales_below_opset_13_need_an_integer_operator():
    for mode, count in (("qdq", 1), ("qlinearops", 4)):
        _, quantized, _ = quantize("Conv", mode, PER_CHANNEL, UINT8, opset=11)
        scale = next(t for t in quantized.graph.initializer if t.name == "y_w_scale")
        assert (np.prod(scale.dims), quantized.opset_import[0].version) == (count, 11)


@pytest.mark.parametrize("weight", [ASYMMETRIC_CHANNELS, {**INT8, "scheme": "asym"}, UINT8])
@pytest.mark.parametrize("case", ["Conv", "MatMul-3d", "Gemm", "LSTM"])
def test_asymmetric_weights_run_whether_or_not_a_kernel_takes_them(case, weight):
    activation = INT8 if weight is UINT8 else UINT8
    for quant_mode in ("static", "dynamic"):
        _, quantized, _ = quantize(case, "qlinearops", weight, activation, 11, quant_mode)
        assert any(t.data_type in (2, 3) and len(t.dims) > 1 for t in quantized.graph.initializer)


def test_a_stack_of_matrices_has_a_scale_for_each_column_of_its_last_axis():
    _, quantized, _ = quantize("MatMul-3d", "qdq", PER_CHANNEL, UINT8)
    assert list(next(t for t in quantized.graph.initializer if t.name == "w_scale").dims) == [8]


def test_argmax_on_integers_finds_the_maximum():
    _, quantized, samples = quantize("ArgMax", "qlinearops", INT8, UINT8)
    values, best = run(quantized, samples[0])
    np.testing.assert_array_equal(np.take_along_axis(values, best, 1)[:, 0], values.max(1))
