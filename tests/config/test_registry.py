"""Registering algorithms and configs, and discovering installed plugins."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import nc_onnx
from nc_onnx import (
    BaseConfig,
    ConfigError,
    PluginError,
    RTNConfig,
    algos_mapping,
    register_algo,
    register_config,
)
from nc_onnx.registry import config_classes, observers
from tests.algorithms.test_precompute import pictures, positions
from tests.models import networks
from tests.models.builder import op_types, sqnr
from tests.models.operator_cases import CASES
from tests.models.shifted import WIDTH, normed


@pytest.fixture(autouse=True)
def restore_the_registry():
    saved = [(table, table.copy()) for table in (algos_mapping, config_classes, observers)]
    yield
    for table, entries in saved:
        table.clear()
        table.update(entries)


def quantize(config, **options):
    return nc_onnx.quantize(CASES["MatMul"][0]()[0], config=config, verify=False, **options)


def recording(name):
    configs = []

    @register_algo(name=name)
    def algorithm(model, quant_config):
        configs.append(quant_config)
        model.doc_string = name
        return model

    assert algos_mapping[name] is algorithm
    return configs


def test_a_plain_function_needs_no_config_class_and_composes():
    recording("mine")
    assert quantize("mine").model.doc_string == "mine"
    for recipe in ({"mine": {}, "rtn": {}}, {"rtn": {}, "mine": {}}):
        model = quantize(recipe).model
        assert (model.doc_string, op_types(model)["MatMulNBits"]) == ("mine", 1)
    with pytest.raises(ConfigError, match="no field 'level'"):
        quantize({"mine": {"level": 1}})


def test_an_annotation_lends_its_fields():
    @register_algo("wrapped")
    def wrapped(model, quant_config: RTNConfig):
        return algos_mapping["rtn"](model, quant_config)

    node = next(n for n in quantize({"wrapped": {"weight_bits": 8}}).model.graph.node if n.domain)
    assert onnx.helper.get_node_attr_value(node, "bits") == 8


def test_registering_again_replaces_a_built_in():
    configs = recording("rtn")
    assert "MatMulNBits" not in op_types(quantize(RTNConfig(weight_bits=8)).model)
    assert configs[0].weight_bits == 8


def test_a_reader_reaches_functions_that_ask_for_one():
    counts, samples = [], CASES["MatMul"][0]()[1]

    @register_algo("reads")
    def reads(model, quant_config, calibration_data_reader):
        for _ in range(2):
            counts.append(len(list(calibration_data_reader)))
            calibration_data_reader.rewind()
        return model

    quantize("reads", data=samples)
    assert counts == [len(samples)] * 2
    with pytest.raises(nc_onnx.DataError, match="needs calibration samples"):
        quantize("reads")


def test_a_function_must_return_a_model():
    register_algo("forgetful")(lambda model, quant_config: None)
    with pytest.raises(PluginError, match="returned NoneType"):
        quantize("forgetful")


def test_a_declared_config_is_validated_and_sorted_by_priority():
    @register_config("onnxrt", "mine", priority=1000)
    class MineConfig(BaseConfig):
        level: int = 1

    configs = recording("mine")
    quantize({"mine": {"level": 3}})
    assert configs == [MineConfig(level=3)]
    assert next(iter(nc_onnx.registered_configs())) == "mine"
    with pytest.raises(ConfigError, match="expected int"):
        MineConfig(level="high")


def test_a_config_class_in_neural_compressors_style():
    @register_config(framework_name="onnxrt", algo_name="mine", priority=1)
    class MineConfig(BaseConfig):
        def __init__(
            self,
            bits: list[int] | int = 4,
            op_types=["MatMul", "Conv"],  # noqa: B006
            axes: list[int] | None = None,
            hook=None,
            white_list="*",
        ):
            super().__init__(white_list=white_list)
            self.bits, self.op_types, self.axes, self.hook = bits, op_types, axes, hook
            self._post_init()

        def validate(self):
            self.require(self.bits > 0, "bits", "positive")

    configs = recording("mine")
    quantize(MineConfig(8, axes=[0, 1], hook=print))
    assert (configs[0].bits, configs[0].axes, configs[0].hook) == (8, [0, 1], print)
    assert [config.bits for config in MineConfig([4, 8]).expand()] == [4, 8]
    config = MineConfig().set_local("fc", MineConfig(8))
    assert MineConfig.from_json_string(config.to_json_string()) == config != MineConfig()
    with pytest.raises(ConfigError, match="positive"):
        MineConfig(0)
    with pytest.raises(ConfigError, match="transient_fields"):
        configs[0].to_json_string()


def test_hand_written_constructors_may_skip_ours_or_forward_to_it():
    @register_config(algo_name="bare")
    class Bare(BaseConfig):
        def __init__(self, level=1):
            self._level = level

    @register_config(algo_name="forwarding")
    class Forwarding(RTNConfig):
        def __init__(self, extra=1, **fields):
            super().__init__(**fields)
            self.extra = extra

    bare, forwarding = (Bare(5) + Forwarding(2, weight_bits=8)).parts
    assert bare._level == 5
    restored = Forwarding.from_dict(forwarding.to_dict())
    assert (restored.extra, restored.weight_bits) == (2, 8)


def test_a_registered_observer_sets_the_ranges():
    nc_onnx.register_observer("fixed")(lambda histogram, grid: (0.0, 51.0))
    model = quantize(
        {"static_quant": {"calibrate_method": "fixed"}}, data=CASES["MatMul"][0]()[1]
    ).model
    scale = nc_onnx.utility.find_by_name("x_scale", model.graph.initializer)
    assert onnx.numpy_helper.to_array(scale) == np.float32(0.2)


# These two change a decoder's interface, and their own tests run them alone.
@pytest.mark.parametrize("name", sorted(algos_mapping.keys() - {"kv_cache", "last_logits"}))
def test_every_entry_is_callable_as_a_plain_function(name):
    needed = {
        "rotation": networks.decoder,
        "centring": lambda: normed(np.ones(WIDTH)),
        "streamline": networks.encoder,
        "conv_as_matmul": networks.resnet,
        "precompute": lambda: (positions(), pictures(*[(1, 9, 9)] * 2)),
    }
    model, samples = needed.get(name, networks.mlp)()
    config_class = nc_onnx.registered_configs()[name]
    fields = {"iterations": 10} if name == "adaround" else {}
    if name == "mixed_precision":
        fields = {"layers": {"Gemm_fc1": "blockwise"}}
    before = model.SerializeToString()
    result = algos_mapping[name](model, config_class(**fields), calibration_data_reader=samples)
    assert model.SerializeToString() == before != result.SerializeToString()
    assert min(sqnr(model, result, samples)) > 10


PLUGINS = {
    "a_broken": "import nc_onnx, good\nnc_onnx.register_algo('rtn')(lambda m, c: m)\nimport absent",
    "exits": "raise SystemExit(0)",
    "good": "import nc_onnx\n@nc_onnx.register_algo('good')\ndef f(model, config):\n    'Is good.'",
    "bare": "def run(model, config):\n    'Has no decorator.'",
}


def test_broken_plugins_are_named_and_leave_the_others_alone(tmp_path):
    for name, source in PLUGINS.items():
        (tmp_path / f"{name}.py").write_text(source)
    (info := tmp_path / "plugins-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugins\nVersion: 1\n")
    entries = [f"{name} = {name}{':run' * (name == 'bare')}" for name in PLUGINS]
    (info / "entry_points.txt").write_text("\n".join(["[nc_onnx.algorithms]", *entries]))
    script = (
        "import nc_onnx.cli\n"
        "assert nc_onnx.algos_mapping['rtn'].__module__.startswith('nc_onnx_algorithms')\n"
        "nc_onnx.cli.main(['algorithms', '--json'])"
    )
    command = [sys.executable, "-c", script]
    done = subprocess.run(
        command,
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
        check=True,
    )
    document = json.loads(done.stdout)
    summaries = {entry["name"]: entry["summary"] for entry in document["algorithms"]}
    assert (summaries["good"], summaries["bare"]) == ("Is good.", "Has no decorator.")
    assert list(document["failed_plugins"]) == ["a_broken", "exits"]
    assert "'a_broken'" in done.stderr
    assert "absent" in done.stderr
    assert "NcOnnxWarning: Plugin 'exits'" in done.stderr


def test_a_plugin_that_fails_after_importing_the_tuner_is_only_a_warning(tmp_path):
    (tmp_path / "late.py").write_text(
        "from nc_onnx import register_strategy\nregister_strategy('late')(lambda s: 0)\n1 / 0"
    )
    (info := tmp_path / "late-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: late\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[nc_onnx.algorithms]\nlate = late\n")
    script = (
        "import nc_onnx; failed = nc_onnx.load_plugins()\n"
        "from nc_onnx.tuning.strategies import strategies\n"
        "print(*failed, *sorted(strategies))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "late grid mixed_precision\n", done.stderr
