"""The pad token is found in each layout of files that exporters write."""

import json

import pytest

from nc_onnx.interface.model_files import ModelFiles
from nc_onnx.interface.tokens import pad_token

NAMED = {"pad_token": "<blank>"}
LAYOUTS = {
    "vocab.txt": {"m/tokenizer_config.json": NAMED, "m/vocab.txt": "a\r\nb\r\nc\r\n<blank>\r\n"},
    "vocab.json": {"m/special_tokens_map.json": NAMED, "m/vocab.json": {"<blank>": 3}},
    "genai": {"m/genai_config.json": {"model": {"pad_token_id": 3}}},
    "nested": {"m/config.json": {"text_config": {"pad_token_id": 3}}},
    "another model's tokenizer": {
        "m/config.json": {"pad_token_id": 3},
        "tokenizer.json": {"padding": {"pad_id": 0}},
    },
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_pad_token_is_found(layout, tmp_path):
    write(tmp_path, LAYOUTS[layout])
    assert pad_token(ModelFiles(tmp_path / "m/model.onnx")).id == 3


def test_a_text_encoder_has_the_tokenizer_of_its_number(tmp_path):
    for ending, number in (("", 1), ("_2", 3)):
        write(tmp_path, {f"tokenizer{ending}/tokenizer.json": {"padding": {"pad_id": number}}})
    assert pad_token(ModelFiles(tmp_path / "text_encoder_2/model.onnx")).id == 3
