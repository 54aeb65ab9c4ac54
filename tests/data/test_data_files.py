import json
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto as T
from onnx.numpy_helper import from_array
from PIL import Image

from nc_onnx.data import ImageFolder, TextFile
from nc_onnx.errors import ConfigError, DataError, MissingExtraError, MissingFileError
from tests.data.test_data import ENCODER, IDS, IMAGE, X, joined, load, model_of


def test_array_files_and_folders(tmp_path):
    folder = tmp_path / "many"
    folder.mkdir()
    for index, row in enumerate(X):
        np.save(folder / f"{index + 8}.npy", row)
    (folder / "._8.npy").write_text("resource fork")
    np.save(tmp_path / "all.npy", np.asfortranarray(X).astype(">f8"))
    np.savez(tmp_path / "unnamed.npz", X)
    np.savez_compressed(tmp_path / "named.npz", x=X, unused=np.array([{}]))
    np.savez(tmp_path / "other.npz", images=X, labels=np.arange(5))
    for name in ("many", "all.npy", "unnamed.npz", "named.npz", "other.npz"):
        assert load(str(tmp_path / name), IMAGE).fingerprint() == load(X, IMAGE).fingerprint()


@pytest.mark.parametrize("pattern", ["{}.npy", "{}/0.npy"])
def test_files_or_subfolders_named_after_inputs(tmp_path, pattern):
    for name, array in {"input_ids": IDS, "attention_mask": IDS % 2}.items():
        file = tmp_path / pattern.format(name)
        file.parent.mkdir(exist_ok=True)
        np.save(file, array)
    assert (joined(load(tmp_path, ENCODER), "attention_mask") == IDS % 2).all()


@pytest.mark.parametrize("named", [True, False])
def test_onnx_test_data(tmp_path, named):
    for index in range(3):
        (folder := tmp_path / f"test_data_set_{index}").mkdir()
        tensors = [("input_ids", IDS[index:]), ("attention_mask", IDS[index:] % 2)]
        for number, (name, array) in enumerate(tensors[:: -1 if named else 1]):
            onnx.save_tensor(from_array(array, name * named), folder / f"input_{number}.pb")
        onnx.save_tensor(from_array(X), folder / "output_0.pb")
    samples = load(tmp_path, ENCODER)
    assert [len(feed["input_ids"]) for feed in samples] == [3, 2, 1]
    assert (joined(samples, "attention_mask") == joined(samples, "input_ids") % 2).all()
    assert not any("skipped" in notice for notice in samples.notices)
    (folder / "input_1.pb").write_text("junk")
    with pytest.raises(DataError, match=r"Cannot read.*input_1\.pb"):
        load(tmp_path, ENCODER)


def test_bad_files_are_explained(tmp_path):
    with pytest.raises(MissingFileError):
        load(tmp_path / "absent.npy", IMAGE)
    with pytest.raises(DataError, match="No samples"):
        load(tmp_path, IMAGE)
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.savez(tmp_path / "objects.npz", x=np.array([{}]))
    np.save(tmp_path / "cut.npy", X)
    np.savez(tmp_path / "cut.npz", x=X)
    for file in tmp_path.glob("cut.*"):
        file.write_bytes(file.read_bytes()[:400])
    (tmp_path / "empty.npy").touch()
    (tmp_path / "data.pkl").touch()
    with (tmp_path / "huge.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (2**40, 3, 4, 6)}
        np.lib.format.write_array_header_1_0(file, header)
    for file in tmp_path.iterdir():
        with pytest.raises(DataError, match=f"Cannot read.*{file.name}"):
            load(file, IMAGE)


@pytest.fixture
def images(tmp_path):
    for name, colour in {"a/1.PNG": (255, 0, 51), "a/2.bmp": (0, 0, 0), "b/1.png": "white"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (9, 7), colour).save(tmp_path / name)
    (tmp_path / "notes.txt").touch()
    return tmp_path


def test_images_are_resized_normalised_and_drawn_from_all_folders(images):
    rows = joined(load(ImageFolder(images, mean=0.5, std=(0.5, 0.25, 0.1)), IMAGE, limit=2))
    np.testing.assert_allclose(rows[:, :, 0, 0], [[1, -2, -3], [1, 2, 5]], atol=1e-5)


def test_the_model_sets_layout_and_type(images):
    model = model_of({"x": (T.UINT8, ["N", "H", "W", 3])})
    pixels = load(ImageFolder(images, size=(2, 5)), model)[0]["x"]
    assert pixels.shape == (1, 2, 5, 3) and pixels[0, 0, 0].tolist() == [255, 0, 51]


def test_bad_images_and_options_are_explained(images):
    wrong = [{"size": 0}, {"size": (1, 2, 3)}, {"std": 0}, {"mean": "high"}, {"pixels": "0..2"}]
    for options in [*wrong, {"pixels": "0..1", "mean": 0}]:
        with pytest.raises(ConfigError):
            ImageFolder(images, **options)
    for options, message in [
        ({"size": 9}, "size"),
        ({"mean": 127}, "255"),
        ({"mean": 0, "std": 255}, "255"),
        ({"std": (1, 1)}, "3"),
        ({"mean": 0.5}, "both mean and std"),
    ]:
        with pytest.raises(DataError, match=message):
            load(ImageFolder(images, **options), IMAGE)
    (images / "broken.jpg").write_text("no image")
    with pytest.raises(DataError, match=r"broken\.jpg"):
        load(ImageFolder(images, pixels="0..1"), IMAGE)


@pytest.fixture
def text(tmp_path):
    vocab = {"[UNK]": 0, "[PAD]": 1, "one": 2, "two": 3, "three": 4}
    settings = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "[UNK]"},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    (tmp_path / "text.txt").write_text("one two three\ntwo\n")
    return tmp_path / "text.txt"


@pytest.mark.parametrize(
    "content", [b"one two three\ntwo", b"\xef\xbb\xbfone two three \r\n\r\n \r\ntwo\r\n"]
)
def test_text_is_tokenized_split_and_padded(text, content):
    text.write_bytes(content)
    (feed,) = load(TextFile(text, text.parent, max_length=2, batch_size=3), ENCODER)
    assert feed["input_ids"].tolist() == [[2, 3], [4, 1], [3, 1]]
    assert feed["attention_mask"].tolist() == [[1, 1], [1, 0], [1, 0]]


def test_each_window_gets_the_special_tokens(text):
    tokenizer = text.with_name("tokenizer.json")
    special = {"type": "BertProcessing", "cls": ["[CLS]", 8], "sep": ["[SEP]", 9]}
    settings = json.loads(tokenizer.read_text("utf-8-sig"))
    settings["model"]["vocab"] |= {"[CLS]": 8, "[SEP]": 9}
    tokenizer.write_text(json.dumps({**settings, "post_processor": special}))
    text.write_text("one two three two one")
    samples = load(TextFile(text, tokenizer, max_length=5), ENCODER)
    assert [feed["input_ids"][0].tolist() for feed in samples] == [[8, 2, 3, 4, 9], [8, 3, 2, 9]]
    assert any("windows" in notice for notice in samples.notices)
    with pytest.raises(DataError, match="adds 2 tokens"):
        load(TextFile(text, tokenizer, max_length=2), ENCODER)


@pytest.mark.parametrize(
    ("name", "field", "content"),
    [
        ("a.jsonl", None, '{"id": "x", "Text": "one two three"}\n\n{"Text": "two", "id": "y"}'),
        ("a.jsonl", None, '{"review": "one two three", "stars": 1}\n{"review": "two"}'),
        ("a.jsonl", None, '{"id": "x", "review": "one two three"}\n{"id": "y", "review": "two"}'),
        ("a.txt", "b", '{"a": "one", "b": "one two three"}\n{"a": "one", "b": "two"}'),
        ("a.json", None, '[\n"one two three",\n"two"]'),
        ("a.csv", None, 'Reviews;\n\nlabel;Sentence\n1;"one two\nthree"\n;\n0;two\n'),
        ("a.csv", None, "stars,review\n1,one two three\n5,two\n"),
        ("a.csv", None, "1,one two three\n5,two\n"),
        ("a.csv", "2", "one,one two three\ncontent,two\n"),
        ("a.tsv", "B", 'a\tb\n"one\tone two three\none\ttwo\n'),
    ],
)
def test_structured_text_gives_its_bare_sentences(text, name, field, content):
    text.with_name(name).write_text(content)
    found = load(TextFile(text.with_name(name), text.parent, field=field), ENCODER)
    assert found.fingerprint() == load(TextFile(text, text.parent), ENCODER).fingerprint()


@pytest.mark.parametrize(
    ("name", "field", "content", "message"),
    [
        ("a.jsonl", None, '{"a": "one", "b": "two"}', "fields a, b.*--field"),
        ("a.jsonl", "txt", '{"text": "one"}', "Did you mean 'text'"),
        ("a.jsonl", None, '{"text": "one"}\n{"text": [1]}', "line 2.*not text"),
        ("a.jsonl", None, '{"text": "one"}\n{"text"', "line 2 is not valid JSON"),
        ("a.jsonl", None, '{"id": "a1", "messages": [{"content": "one"}]}', "only as a chat"),
        ("a.jsonl", None, '{"messages": [{"role": "user", "text": "one"}]}', "its 'content'"),
        ("a.jsonl", None, '{"name": "a1", "turns": ["one"]}', "only as a chat"),
        ("a.jsonl", None, '{"doc_id": "a1", "review": null}', "fields doc_id, review"),
        ("a.csv", None, "id,stars\na1,5\na2,4", "columns id, stars"),
        ("a.csv", None, "question,answer\none,two", "columns question, answer.*--field"),
        ("a.csv", None, "id,text\n1,one\n2,one,two\n3,two", "line 3: expected 2 columns"),
        ("a.csv", None, 'id,text\n1,one\n2,two\n3,"two\n4,one', "quotes"),
    ],
)
def test_ambiguous_or_broken_structured_text_is_explained(text, name, field, content, message):
    text.with_name(name).write_text(content)
    with pytest.raises(DataError, match=message):
        load(TextFile(text.with_name(name), text.parent, field=field), ENCODER)


def test_text_meets_a_fixed_shape(text):
    (feed,) = load(TextFile(text, text.parent), model_of({"ids": (T.INT32, [3, 4])}))
    assert feed["ids"].tolist() == [[2, 3, 4, 1], [3, 1, 1, 1], [2, 3, 4, 1]]


def test_bad_text_is_explained(text):
    with pytest.raises(DataError, match="token ids"):
        load(TextFile(text, text.parent), IMAGE)
    with pytest.raises(DataError, match="Cannot read the tokenizer"):
        load(TextFile(text, text), ENCODER)
    text.write_text("\n \n")
    with pytest.raises(DataError, match=r"text\.txt has no text"):
        load(TextFile(text, text.parent), ENCODER)
    for encoding in ("utf-16", "utf-16-le", "cp1252"):
        text.write_text("one twö", encoding=encoding)
        with pytest.raises(DataError, match="UTF-8"):
            load(TextFile(text, text.parent), ENCODER)


def test_missing_extras_are_named(images, text, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(MissingExtraError, match="images extra"):
        load(ImageFolder(images, pixels="0..1"), IMAGE)
    with pytest.raises(MissingExtraError, match="text extra"):
        load(TextFile(text, text.parent), ENCODER)
