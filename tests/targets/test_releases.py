"""The oldest onnxruntime for a result. benchmarks/releases.py runs the real ones."""

import json

import onnx
import onnx_ir as ir
import onnxruntime
import pytest

import nc_onnx
from nc_onnx.cli import main
from nc_onnx.ops.releases import is_newer, oldest_runtime
from tests.models import networks
from tests.models.builder import op_types, sqnr
from tests.models.written import written
from tests.targets.forms import experts
from tests.targets.models import feed_forward


@pytest.mark.parametrize(
    ("config", "release"),
    [
        ("dynamic_quant", "1.17"),
        ("rtn", "1.17"),
        ({"static_quant": {"activation_type": "uint16"}}, "1.18"),
        ({"rtn": {"weight_bits": 8}}, "1.22"),
    ],
)
def test_every_report_names_it(config, release):
    model, samples = feed_forward()
    report = nc_onnx.quantize(model, None, config, data=samples, verify=False).report
    assert report.min_runtime == release and f"onnxruntime {release} and newer" in str(report)


@pytest.mark.parametrize("network", ["mobilenet", "encoder", "decoder"])
def test_the_default_keeps_to_min_runtime(network):
    model, samples = getattr(networks, network)()
    model.ir_version = 10
    result = nc_onnx.quantize(model, data=samples, min_runtime="1.17.3")
    assert result.report.min_runtime == "1.17" and result.model.ir_version <= 9
    assert sqnr(model, result.model, samples)[0] > 20


@pytest.mark.parametrize(
    ("bits", "release", "packed"), [(8, "1.21", 0), (8, "1.22", 2), (2, "1.23", 0)]
)
def test_a_width_without_a_kernel_is_stored_behind_casts(bits, release, packed):
    config = {"rtn": {"weight_bits": bits}}
    result = nc_onnx.quantize(feed_forward()[0], None, config, min_runtime=release)
    assert op_types(result.model)["MatMulNBits"] == packed and result.report.shrink > 3


@pytest.mark.parametrize(
    ("config", "opset", "release", "problem"),
    [
        (
            {"static_quant": {"activation_type": "uint16"}},
            17,
            "1.17",
            "result needs onnxruntime 1.18",
        ),
        ("static_quant", 22, "1.20", "float model needs onnxruntime 1.21"),
        (None, 17, 1.2, "as text"),
        (None, 17, "new", "as text"),
        (None, 17, "1.9", "older than 1.17"),
    ],
)
def test_what_cannot_be_kept_to_is_refused(config, opset, release, problem):
    model, samples = feed_forward()
    model.opset_import[0].version = opset
    with pytest.raises(nc_onnx.ConfigError, match=problem):
        nc_onnx.quantize(model, None, config, data=samples, min_runtime=release)


def test_the_commands_flags(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(feed_forward(rows="n")[0], "m.onnx")
    flags = "--algo rtn -b 8 --min-runtime 1.20 --axis n=4 --integer-io inputs --data random --json"
    assert main(f"quantize m.onnx -o q.onnx {flags}".split()) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["min_runtime"] == "1.17" and list(report["integer_io"]) == ["x"]
    assert onnx.load("q.onnx").graph.input[0].type.tensor_type.shape.dim[1].dim_value == 4


@pytest.mark.skipif(is_newer("1.31", onnxruntime.__version__), reason="its QMoE has no level")
@pytest.mark.parametrize("config", [None, "dynamic_quant", "rtn", {"rtn": {"weight_bits": 8}}])
@pytest.mark.parametrize(("release", "has_kernel"), [("1.24", 0), ("1.30", 0), ("1.31", 1)])
def test_experts_get_their_kernel_only_from_the_release_that_loads_it(config, release, has_kernel):
    model, samples = experts()
    result = nc_onnx.quantize(model, None, config, min_runtime=release)
    assert op_types(result.model)["QMoE"] == has_kernel
    assert result.report.min_runtime == ("1.31" if has_kernel else "1.24")
    assert result.report.shrink > 3 and sqnr(model, result.model, samples)[0] > 14


@pytest.mark.parametrize(
    ("node", "release", "cause"),
    [
        ("QMoE <block_size=32> (x)", "1.24", "block_size of com.microsoft.QMoE"),
        ("MatMulNBits (x, x, x, x, x, x)", "1.19", "input 5 of com.microsoft.MatMulNBits"),
        ("GroupQueryAttention <softcap=1.0> (x)", "1.20", "softcap of"),
    ],
)
def test_attributes_and_inputs_that_came_later_count(node, release, cause):
    model, _ = written(f"(float[1] x) => (float[1] y) {{ y = com.microsoft.{node} }}")
    found, why = oldest_runtime(ir.from_proto(model))
    assert found == release and cause in why
