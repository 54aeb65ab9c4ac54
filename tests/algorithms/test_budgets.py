"""A budget of bytes is kept, is spent where it helps, and is refused if it cannot be kept."""

import re

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nc_onnx
from nc_onnx import ConfigError
from nc_onnx.cli import main
from tests.models import networks
from tests.models.builder import GraphBuilder, sqnr
from tests.models.written import written

WIDTH, DEPTH = 128, 6
WEIGHTS = DEPTH * WIDTH**2


def uneven():
    """Residual branches, of which one is ten times as loud as the others."""
    g, x = GraphBuilder(), "x"
    for index in range(DEPTH):
        weight = g.const(f"w{index}", g.matrix(WIDTH, WIDTH) * (1 if index == 3 else 0.1))
        x = g.op(
            "Add", [x, g.op("MatMul", [x, weight], f"y{index}", name=f"layer{index}")], f"s{index}"
        )
    return g.case([32, WIDTH], {x: [32, WIDTH]})


def within(case, output=None, data=True, **budget):
    samples = case[1] if data else None
    return nc_onnx.quantize(case[0], output, {"auto": budget}, data=samples, verify=False)


@settings(derandomize=True, max_examples=6, deadline=None)
@given(st.floats(3.2, 14), st.booleans())
def test_a_budget_is_kept_and_mostly_spent(bits, data):
    size = within(uneven(), data=data, bits_per_weight=bits).model.ByteSize()
    assert 0.7 * bits * WEIGHTS / 8 < size <= bits * WEIGHTS / 8


def test_bits_go_to_the_layer_that_matters_and_beat_one_width_for_all():
    case = uneven()
    uniform = nc_onnx.quantize(case[0], None, {"gptq": {"weight_group_size": 16}}, data=case[1])
    result = within(case, max_bytes=uniform.model.ByteSize())
    wide = [layer.name for layer in result.report.layers if "int8" in layer.form]
    assert wide == ["layer3"]
    assert sqnr(case[0], result.model, case[1])[0] > sqnr(case[0], uniform.model, case[1])[0] + 6
    again = nc_onnx.quantize(case[0], None, result.report.recipe, data=case[1], verify=False)
    assert again.model == result.model


@pytest.mark.parametrize("build", [networks.resnet, networks.encoder, networks.decoder])
def test_the_least_size_that_a_refusal_names_can_be_had(build):
    with pytest.raises(ConfigError, match="No model fits in 100 bytes") as caught:
        within(build(), max_bytes=100)
    least = int(re.search(r"here is ([\d,]+)", str(caught.value))[1].replace(",", ""))
    assert within(build(), max_bytes=least).model.ByteSize() <= least
    with pytest.raises(ConfigError, match="No model fits"):
        within(build(), max_bytes=least - 1)


def test_external_data_counts(tmp_path):
    model, samples = uneven()
    config = {"auto": {"max_bytes": WEIGHTS}}
    nc_onnx.quantize(model, tmp_path / "m.onnx", config, data=samples, external_data=True)
    assert 0.7 * WEIGHTS < sum(file.stat().st_size for file in tmp_path.iterdir()) <= WEIGHTS


@pytest.mark.parametrize("flags", ["--bits-per-weight 6", f"--max-bytes {WEIGHTS * 6 // 8}"])
def test_the_flags(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(uneven()[0], "model.onnx")
    assert main(f"quantize model.onnx -o out.onnx {flags}".split()) == 0
    assert 5 < (tmp_path / "out.onnx").stat().st_size * 8 / WEIGHTS <= 6


@pytest.mark.parametrize(
    "fields", [{"max_bytes": 0}, {"bits_per_weight": -1}, {"max_bytes": 9, "bits_per_weight": 4}]
)
def test_bad_budgets(fields):
    with pytest.raises(ConfigError):
        nc_onnx.AutoConfig(**fields)


def test_a_budget_holds_beside_the_users_own_mixed_precision():
    config = {
        "auto": {"max_bytes": WEIGHTS},
        "mixed_precision": {"layers": {"layer0": "blockwise"}},
    }
    result = nc_onnx.quantize(uneven()[0], None, config, verify=False)
    assert result.model.ByteSize() <= WEIGHTS
    assert result.report.layers[0].form == "weight_only int8, groups of 32"


def test_a_budget_may_leave_no_static_layer_around_a_pool():
    model, samples = written(
        """(float[1,16,8,8] x) => (float[1,32] y) {
            c = Conv(x, a) g = GlobalAveragePool(c) f = Flatten(g) y = MatMul(f, b)
        }""",
        a=(64, 16, 3, 3),
        b=(64, 32),
    )
    config = {"auto": {"bits_per_weight": 6.5}}
    result = nc_onnx.quantize(model, None, config, data=samples, target="openvino", verify=False)
    assert sqnr(model, result.model, samples)[0] > 18


def test_a_folders_models_do_not_each_get_all_of_max_bytes(tmp_path):
    for name in ("a.onnx", "b.onnx"):
        onnx.save(uneven()[0], tmp_path / name)
    with pytest.raises(ConfigError, match="one file's budget"):
        nc_onnx.quantize(tmp_path, None, {"auto": {"max_bytes": WEIGHTS}})
    result = nc_onnx.quantize(tmp_path, None, {"auto": {"bits_per_weight": 6}})
    assert result.report.quantized_bytes <= 2 * WEIGHTS * 6 / 8


def narrow(width=12, depth=4):
    body = " ".join(f"x{n + 1} = MatMul(x{n}, w{n})" for n in range(depth))
    text = f"(float[4,{width}] x0) => (float[4,{width}] x{depth}) {{{body}}}"
    return written(text, **{f"w{n}": (width, width) for n in range(depth)})


@pytest.mark.parametrize("target", ["web", "tensorrt"])
def test_the_least_size_is_the_least_where_fewer_bits_need_more_nodes(target):
    model, samples = narrow()

    def size_within(budget):
        config = {"auto": {"max_bytes": budget}}
        made = nc_onnx.quantize(model, None, config, data=samples, target=target, verify=False)
        return made.model.ByteSize()

    with pytest.raises(ConfigError) as caught:
        size_within(100)
    least = int(re.search(r"here is ([\d,]+)", str(caught.value))[1].replace(",", ""))
    assert least == size_within(least) <= size_within(3 * least)
    with pytest.raises(ConfigError, match="No model fits"):
        size_within(least - 1)


def test_a_layer_that_needs_float32_gets_it_if_that_fits():
    units = np.logspace(-2, 3, 40, dtype=np.float32)
    noise = np.random.default_rng(1).normal(size=(48, 8, 40)).astype(np.float32)
    model, samples = written(
        "(float[8,40] x) => (float[8,300] y) {a = MatMul(x, w) r = Relu(a) y = MatMul(r, v)}",
        feed={"x": lambda index: noise[index] * units},
        w=noise[-8:].reshape(64, 40).T / units[:, None],
        v=(64, 300),
    )
    result = within((model, samples), bits_per_weight=12)
    assert sqnr(model, result.model, samples)[0] > 38


def trained(rest):
    pair = "q = QuantizeLinear(w, s, z) d = DequantizeLinear(q, s, z) a = MatMul(x, d)"
    text = f"(float[8,128] x) => (float[8,128] y) {{{pair} {rest}}}"
    return written(text, w=(128, 128), v=(128, 128), s=0.003, z=np.zeros((), np.int8))


def test_trained_integers_count_as_weights():
    size = within(trained("y = MatMul(a, v)"), bits_per_weight=7).model.ByteSize()
    assert 6 < size * 8 / (2 * 128**2) <= 7


def test_a_model_that_no_search_could_shrink_is_not_passed_as_within_budget():
    with pytest.raises(ConfigError, match="where 9,000 are allowed"):
        within(trained("y = Relu(a)"), max_bytes=9000)


def test_tune_raises_no_layer_beyond_its_configs_budget():
    model, samples = narrow(64, 3)
    config = {"auto": {"max_bytes": 10_000}}
    with pytest.warns(nc_onnx.NcOnnxWarning):
        result = nc_onnx.tune(model, None, config, data=samples, tolerable_loss=1e-5, max_trials=4)
    assert result.model.ByteSize() <= 10_000 and not result.goal_met


def test_a_budget_too_large_to_count_is_refused_by_name():
    with pytest.raises(ConfigError, match="bits_per_weight must be under"):
        nc_onnx.quantize(uneven()[0], None, {"auto": {"bits_per_weight": 1e308}})
