"""Configs: validation, overrides, sums, search spaces and stored forms."""

import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nc_onnx import (
    BaseConfig,
    ComposableConfig,
    ConfigError,
    DynamicQuantConfig,
    QuantFormat,
    RTNConfig,
    StaticQuantConfig,
)
from tests.paths import FIXTURES

NODES = [("fc1", "MatMul"), ("fc10", "MatMul"), ("stem", "Conv")]


def bits(config):
    mapping = config.to_config_mapping(model_info=NODES)
    return {key[0]: local.weight_bits for key, local in mapping.items() if isinstance(key, tuple)}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RTNConfig(weight_bit=8), "Did you mean 'weight_bits'"),
        (lambda: RTNConfig(weight_bits=9), "weight_bits"),
        (lambda: RTNConfig(weight_sym="no"), "true or false"),
        (lambda: RTNConfig(weight_bits=[]), "empty"),
        (lambda: RTNConfig(weight_group_size=[32, 0]), "weight_group_size"),
        (lambda: StaticQuantConfig(quant_format="qoperater"), "Did you mean 'QOperator'"),
        (lambda: BaseConfig.from_dict({"static_qaunt": {}}), "Did you mean 'static_quant'"),
        (lambda: BaseConfig.from_json_string('{"version": 2, "rtn": {}}'), "Upgrade"),
        (lambda: BaseConfig.from_json_string("{"), "not valid JSON"),
        (
            lambda: RTNConfig.from_json_string(StaticQuantConfig().to_json_string()),
            "not a rtn config",
        ),
        (lambda: bits(RTNConfig().set_local("stme", "fp32")), "Did you mean 'stem'"),
        (lambda: bits(RTNConfig().set_local("MatMul", "fp32")), "op_type:MatMul"),
        (
            lambda: bits(RTNConfig().set_local(op_type="Matmul", config="fp32")),
            "Did you mean 'MatMul'",
        ),
        (lambda: bits(RTNConfig(white_list=["*c1"])), "regular expression"),
        (lambda: RTNConfig().set_local("fc", StaticQuantConfig()), "must be a RTNConfig"),
        (lambda: RTNConfig().set_local("fc", {"quant_last_matmul": False}), "whole model"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


def test_enums_take_names_and_values():
    assert {StaticQuantConfig(quant_format=f).quant_format for f in ("QOperator", "qoperator")} == {
        QuantFormat.QOperator
    }


def test_patterns_match_from_the_start_and_the_last_match_wins():
    config = RTNConfig()
    assert config.set_local("fc1", RTNConfig(weight_bits=8)) is config
    assert bits(config) == {"fc1": 8, "fc10": 8, "stem": 4}
    config.set_local("fc1$", {"weight_bits": 2}).set_local(op_type="Conv", config="fp32")
    assert bits(config) == {"fc1": 2, "fc10": 8}
    assert bits(RTNConfig(white_list=["fc10", "st"])) == {"fc10": 4, "stem": 4}


def test_a_sum_of_one_class_takes_the_second_configs_overrides_and_changes_neither():
    first = RTNConfig().set_local("fc", {"weight_bits": 8}).set_local("fc10", {"weight_bits": 8})
    second = RTNConfig(weight_bits=8).set_local("fc", {"weight_bits": 2})
    before = first.to_dict(), second.to_dict()
    assert bits(first + second) == {"fc1": 2, "fc10": 2, "stem": 4}
    assert (first.to_dict(), second.to_dict()) == before
    assert bits(RTNConfig() + RTNConfig(weight_bits=8, white_list=["stem"])) == {
        "fc1": 4,
        "fc10": 4,
        "stem": 8,
    }


def test_a_sum_of_several_classes_is_keyed_by_algorithm():
    total = StaticQuantConfig() + RTNConfig(weight_bits=8) + DynamicQuantConfig()
    assert isinstance(total, ComposableConfig)
    assert list(total.to_dict()) == ["static_quant", "rtn", "dynamic_quant"]
    assert BaseConfig.from_dict(total.to_dict()) == total == pickle.loads(pickle.dumps(total))
    assert total != StaticQuantConfig() + RTNConfig() + DynamicQuantConfig()


def test_expand_varies_the_last_field_fastest_and_keeps_overrides():
    space = RTNConfig(
        weight_bits=[4, 8], weight_sym=[True, False], nodes_to_exclude=["fc1", "fc10"]
    )
    configs = space.set_local("stem", {"weight_group_size": 64}).expand()
    assert [(c.weight_bits, c.weight_sym) for c in configs] == [
        (4, True),
        (4, False),
        (8, True),
        (8, False),
    ]
    for config in configs:
        local = config.local_config["stem"]
        assert (local.weight_bits, local.weight_group_size) == (config.weight_bits, 64)
    assert len((space + StaticQuantConfig(per_channel=[True, False])).expand()) == 8
    assert [
        bits(c)["stem"] for c in RTNConfig().set_local("stem", {"weight_bits": [2, 8]}).expand()
    ] == [2, 8]


FIELDS = st.fixed_dictionaries(
    {}, optional={"weight_bits": st.sampled_from([2, 8, [4, 8]]), "weight_sym": st.booleans()}
)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    FIELDS,
    st.dictionaries(
        st.sampled_from(["fc", "größe$", "op_type:Conv", "local"]),
        FIELDS | st.just("fp16"),
        max_size=3,
    ),
)
def test_json_round_trip(fields, overrides):
    config = RTNConfig(**fields)
    for pattern, override in overrides.items():
        config.set_local(pattern, override)
    assert RTNConfig.from_json_string(config.to_json_string()) == config
    assert RTNConfig.from_dict(config.to_dict()) == config


def test_a_file_may_start_with_a_byte_order_mark(tmp_path):
    config, path = RTNConfig(white_list=["größe"]), tmp_path / "recipe.json"
    config.to_json_file(path)
    assert RTNConfig.from_json_file(path) == config
    path.write_text('{"white_list": ["größe"]}', encoding="utf-8-sig")
    assert RTNConfig.from_json_file(path) == config


def test_a_recipe_of_format_version_1_still_loads():
    static = StaticQuantConfig(calibrate_method="mse", op_types_to_quantize=["Conv"])
    static.set_local("stem", "fp32").set_local(op_type="Conv", config={"per_channel": False})
    expected = static + RTNConfig(weight_bits=8, weight_group_size=64, white_list=["head"])
    assert BaseConfig.from_json_file(FIXTURES / "recipe-v1.json") == expected


def test_a_recipe_as_other_programs_and_people_write_it():
    text = """{"version": "1", "rtn": {"weight_bits": 8.0, "weight_group_size": 64.0},
               "static_quant": {"calibrate_method": " MSE "}}"""
    expected = RTNConfig(weight_bits=8, weight_group_size=64)
    expected += StaticQuantConfig(calibrate_method="mse")
    assert BaseConfig.from_json_string(text).to_json_string() == expected.to_json_string()
    with pytest.raises(ConfigError, match="expected int"):
        RTNConfig(weight_group_size=64.5)
    with pytest.raises(ConfigError, match="'weight_bits' is given two values"):
        BaseConfig.from_json_string('{"rtn": {"weight_bits": 8, "weight_bits": 4}}')
