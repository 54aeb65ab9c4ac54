"""The functions and constants of nc_onnx.utility."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.helper import make_node

import nc_onnx
from nc_onnx import ONNXModel, utility
from tests.models.operator_cases import CASES


def test_constants():
    assert (str(utility.ONNXRT116_VERSION), str(utility.ONNXRT1161_VERSION)) == ("1.16.0", "1.16.1")
    assert (utility.WHITE_MODULE_LIST, utility.MAXIMUM_PROTOBUF) == (["MatMul", "Conv"], 2147483648)
    assert [getattr(utility, f"PRIORITY_{n}") for n in ("SMOOTH_QUANT", "GPTQ", "RTN", "AWQ")] == [
        80,
        70,
        60,
        50,
    ]
    names = "fp32 uint8 int8 uint16 int16 int32 int64 string bool fp16 double uint32 uint64"
    numbered = enumerate([*names.split(), "complex64", "complex128", "bf16"], 1)
    assert utility.dtype_mapping == {n: i for i, n in numbered} | {
        "float32": 1,
        "float16": 10,
        "bfloat16": 16,
    }
    assert utility.algos_mapping is nc_onnx.algos_mapping


def test_small_helpers(capsys):
    nodes = [make_node("Gemm", [], [], "a", transB=1), make_node("Gemm", [], [], "a", transB=0)]
    assert utility.find_by_name("a", nodes) is nodes[0]
    assert utility.find_by_name("b", nodes) is None
    assert [utility.is_B_transposed(node) for node in nodes] == [True, False]
    utility.simple_progress_bar(4, 2)
    assert capsys.readouterr().out == "\rProgress: [##########          ] 50.00%"


def test_model_questions_take_a_proto_a_path_or_a_wrapper(tmp_path):
    plain, _ = CASES["Add"][0]()
    for model, inferred in ((plain, False), (onnx.shape_inference.infer_shapes(plain), True)):
        onnx.save(model, path := tmp_path / "model.onnx")
        for source in (model, path, str(path), ONNXModel(path), ONNXModel(ONNXModel(path))):
            assert utility.get_model_info(source, ["Conv"]) == [
                ("Conv_a", "Conv"),
                ("Conv_b", "Conv"),
            ]
            assert utility.check_model_with_infer_shapes(source) is inferred


def test_ranges():
    assert [utility.get_qrange_for_qType(t, r) for t in (2, 3) for r in (False, True)] == [
        255,
        127,
        254,
        128,
    ]
    for dtype in (1, 5, 99):
        with pytest.raises(ValueError, match="ype"):
            utility.get_qrange_for_qType(dtype)


@pytest.mark.parametrize(
    ("data", "arguments", "expected"),
    [
        ([-0.75, 126.75], (255, 2, "asym"), (-0.75, 126.75, 2, 0.5, [0, 255])),  # saturates
        ([-55, 200], (255, 2, "asym"), (-55, 200, 55, 1, [0, 255])),
        ([0.5, 1.5, 127], (254, 3, "sym"), (0, 127, 0, 1, [0, 2, 127])),  # ties go to even
        ([-2, 1], (128, 3, "sym"), (-2, 1, 0, 1 / 32, [-64, 32])),
        ([0, 0], (255, 2, "asym"), (0, 0, 0, 1, [0, 0])),
    ],
)
def test_quantize_data(data, arguments, expected):
    *parameters, levels = utility.quantize_data(data, *arguments)
    assert (*parameters, levels.tolist()) == expected
    assert levels.dtype == (np.uint8 if arguments[1] == 2 else np.int8)


@pytest.mark.parametrize(
    "arguments",
    [
        ([1], 255, 2, "sym"),
        ([1], 254, 3, "asym"),
        ([1], [0, 255], 2, "asym"),
        ([np.nan], 255, 2, "asym"),
    ],
)
def test_quantize_data_refuses(arguments):
    with pytest.raises(nc_onnx.NcOnnxError) as caught:
        utility.quantize_data(*arguments)
    assert isinstance(caught.value, ValueError)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(
    st.lists(st.floats(-1e6, 1e6, width=32), min_size=1),
    st.sampled_from([(255, 2, "asym"), (254, 3, "sym")]),
)
def test_quantize_data_errs_by_half_a_step_at_most(data, arguments):
    _, _, zero_point, scale, levels = utility.quantize_data(data, *arguments)
    assert np.abs((levels.astype(float) - zero_point) * scale - data).max() <= 0.501 * scale
