"""What the files beside a model say about its text: the pad token, the tokenizer, the length."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nc_onnx.data import TextFile
from nc_onnx.errors import DataError
from nc_onnx.graph.source import Source
from nc_onnx.interface.tokens import PadToken
from tests.data.test_data import DECODER, ENCODER, TOKENS, joined, load, model_of
from tests.data.test_language_data import counter

VOCABULARY = {"?": 0, "one": 1, "two": 2, "<end>": 3}
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "model": {"type": "WordLevel", "vocab": VOCABULARY, "unk_token": "?"},
}
PADDED = np.array([[1, 2, 3, 3], [3, 3, 1, 2], [1, 3, 2, 1]])
MASK = [[1, 1, 0, 0], [0, 0, 1, 1], [1, 1, 1, 1]]


def beside(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return Source(path=str(folder / "model.onnx"))


@pytest.mark.parametrize(
    "files",
    [
        {"config": {"pad_token_id": 3}},
        {"generation_config": {"pad_token_id": 3}, "config": {"pad_token_id": None}},
        {"tokenizer": {"padding": {"pad_id": 3}}, "config": {"pad_token_id": 1}},
        {"tokenizer": TOKENIZER, "tokenizer_config": {"pad_token": "<end>"}},
        {"tokenizer": TOKENIZER, "special_tokens_map": {"pad_token": {"content": "<end>"}}},
        {"tokenizer_config": {"pad_token": "_", "added_tokens_decoder": {"3": {"content": "_"}}}},
        {"tokenizer": {"added_tokens": [{"id": 3, "content": "[PAD]"}]}},
        {"tokenizer": {"model": {"vocab": [["a", 0], ["b", 0], ["c", 0], ["<pad>", 0]]}}},
    ],
)
def test_padding_is_masked_wherever_the_pad_token_is_declared(tmp_path, files):
    samples = load(PADDED, ENCODER, source=beside(tmp_path, **files))
    assert joined(samples, "attention_mask").tolist() == MASK


@pytest.mark.parametrize("form", ["list", "dict", "ids.npy", "ids.csv", "ids.jsonl"])
def test_every_source_of_ids_gets_the_mask_and_positions_that_skip_padding(tmp_path, form):
    np.save(tmp_path / "ids.npy", PADDED)
    np.savetxt(tmp_path / "ids.csv", PADDED, "%d", ",")
    lines = (json.dumps({"input_ids": row}) for row in PADDED.tolist())
    (tmp_path / "ids.jsonl").write_text("\n".join(lines))
    data = {"list": [PADDED], "dict": {"input_ids": PADDED}}.get(form, tmp_path / form)
    source = beside(tmp_path, config={"pad_token_id": 3}, tokenizer=TOKENIZER)
    samples = load(data, DECODER, source=source)
    assert joined(samples, "attention_mask").tolist() == MASK
    assert joined(samples, "position_ids")[1].tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("config", "ids", "mask"),
    [
        ({"pad_token_id": 3, "eos_token_id": 3}, [1, 2, 3, 3, 3], [1, 1, 1, 0, 0]),
        ({"pad_token_id": 3, "eos_token_id": [4, 3]}, [3, 3, 1, 3, 2, 3], [0, 0, 1, 1, 1, 1]),
        ({"eos_token_id": 3, "bos_token_id": 3}, [3, 3, 1, 2], [0, 0, 1, 1]),
        ({"eos_token_id": 3, "bos_token_id": 3}, [3, 1, 3, 3], [1, 1, 1, 0]),
        ({"pad_token_id": 3}, [3, 3, 3], [1, 0, 0]),
        ({"pad_token_id": -1}, [1, 0, 0], [1, 1, 1]),
    ],
)
def test_a_pad_token_with_another_meaning_keeps_it(tmp_path, config, ids, mask):
    (feed,) = load([np.array([ids])], DECODER, source=beside(tmp_path, config=config))
    assert feed["attention_mask"].tolist() == [mask]


def test_a_decoder_keeps_the_pad_token_that_starts_it_and_its_encoder_does_not(tmp_path):
    names = ["input_ids", "attention_mask", "decoder_input_ids", "decoder_attention_mask"]
    ids = np.array([[3, 1, 3, 3]])
    source = beside(tmp_path, config={"pad_token_id": 3, "decoder_start_token_id": 3})
    given = {"input_ids": ids, "decoder_input_ids": ids}
    (feed,) = load([given], model_of(dict.fromkeys(names, TOKENS)), source=source)
    assert feed["attention_mask"].tolist() == [[0, 1, 0, 0]]
    assert feed["decoder_attention_mask"].tolist() == [[1, 1, 0, 0]]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(0, 3), max_size=4), st.integers(0, 3), st.integers(0, 3), st.booleans())
def test_the_mask_gives_the_text_back(inner, left, right, is_end):
    text = [1, *inner, 2, *[3] * is_end]
    ids = np.array([*[3] * left, *text, *[3] * right])
    assert ids[PadToken(3, is_end).real_tokens(ids)].tolist() == text


def test_a_given_mask_and_made_up_ids_are_left_alone(tmp_path):
    source = beside(tmp_path, config={"pad_token_id": 3})
    given = {"input_ids": PADDED, "attention_mask": np.ones_like(PADDED)}
    assert joined(load(given, ENCODER, source=source), "attention_mask").all()
    assert joined(load("random", DECODER, source=source), "attention_mask").all()


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(DataError, match=r"config\.json is not valid JSON"):
        load(PADDED, ENCODER, source=beside(tmp_path))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "id\tsentence\n7\tone two\n8\ttwo"),
        ("a.csv", "5,one two\n4,two"),
        ("a.jsonl", '{"text": "one two", "label": 1}\n{"text": "two", "label": 0}'),
        ("a.jsonl", '"one two"\n"two"'),
        ("a.json", '["one two", "two"]'),
    ],
)
def test_text_in_any_format_finds_the_tokenizer(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    samples = load(tmp_path / name, ENCODER, source=beside(tmp_path, tokenizer=TOKENIZER))
    assert [feed["input_ids"].tolist() for feed in samples] == [[[1, 2]], [[2]]]


def test_a_table_of_ids_with_worded_labels_is_no_text(tmp_path):
    (tmp_path / "a.csv").write_text("a,b,label\n2,1,good\n1,1,bad")
    samples = load(tmp_path / "a.csv", ENCODER, source=beside(tmp_path, tokenizer=TOKENIZER))
    assert joined(samples, "input_ids").tolist() == [[2, 1], [1, 1]]


def lengths_of(folder, model, max_length=None, **files):
    (folder / "text.txt").write_text("one two\n" + "one " * 90)
    source = beside(folder, **{"tokenizer": TOKENIZER, **files})
    samples = load(TextFile(folder / "text.txt", max_length=max_length), model, source=source)
    return [feed["input_ids"].shape[1] for feed in samples]


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer": {**TOKENIZER, "truncation": {"max_length": 77}}},
        {"tokenizer_config": {"model_max_length": 77}},
        {"tokenizer_config": {"model_max_length": 10**30}, "config": {"n_positions": 77}},
        {"config": {"text_config": {"max_position_embeddings": 77}}},
    ],
)
def test_windows_keep_to_the_declared_length(tmp_path, files):
    assert lengths_of(tmp_path, ENCODER, **files) == [2, 45, 45]
    assert lengths_of(tmp_path, ENCODER, 100, **files) == [2, 90]


@pytest.mark.parametrize("files", [{}, {"config": {"max_position_embeddings": 31}}])
@pytest.mark.parametrize("max_length", [None, 100])
def test_windows_keep_to_the_positions_that_the_model_has(tmp_path, files, max_length, capfd):
    assert lengths_of(tmp_path, counter("n", positions=29), max_length, **files) == [
        2,
        23,
        23,
        22,
        22,
    ]
    assert lengths_of(tmp_path, counter("n", positions=30), max_length, **files) == [2, 30, 30, 30]
    assert not capfd.readouterr().err
