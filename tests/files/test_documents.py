"""Recipes in each format."""

import pytest

from nc_onnx import BaseConfig, ConfigError
from nc_onnx.config import as_config

RECIPES = {
    "r.json": '{"gptq": {"percdamp": 2e-2, "nodes_to_exclude": ["1e3"]}}',
    "r.toml": '[gptq]\npercdamp = 2e-2\nnodes_to_exclude = ["1e3"]',
    "r.yaml": "gptq:\n  percdamp: 2e-2\n  nodes_to_exclude: ['1e3']",
    "r.YML": "version: 1\ngptq: {percdamp: 0.002E1, nodes_to_exclude: ['1e3']}",
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_means_the_same_in_each_format(tmp_path, name):
    (file := tmp_path / name).write_text(RECIPES[name])
    config = as_config(str(file))
    assert (config.percdamp, config.nodes_to_exclude) == (0.02, ["1e3"])
    config.to_json_file(file)
    assert BaseConfig.from_json_file(file).to_recipe() == config.to_recipe()
    file.write_text("gptq: [")
    with pytest.raises(ConfigError, match=f"{name}.*not valid"):
        as_config(file)
