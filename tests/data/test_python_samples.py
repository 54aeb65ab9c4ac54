"""Texts and paths in Python's own collections are read like the files that could hold them."""

import numpy as np
import onnx
import pytest
import soundfile
from onnx import TensorProto as T
from PIL import Image

import nc_onnx
from nc_onnx.data import load_samples, sample_files
from nc_onnx.errors import DataError, MissingFileError
from tests.data.test_audio import PLAIN, WAVEFORM, tone
from tests.data.test_audio import beside as with_extractor
from tests.data.test_data import DECODER, model_of
from tests.data.test_pairs_and_chats import (
    CHAT,
    SPECIAL,
    TEMPLATE,
    TOKENIZER,
    WORDS,
    WRITTEN,
    encoder,
    texts,
)
from tests.data.test_token_files import beside
from tests.models.written import written

ONE_BY_ONE = ["[CLS] a b [SEP]", "[CLS] c [SEP]"]


class Rows:
    """A data set that can only be indexed."""

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return {"text": ["a b", "c"][index], "label": index}


@pytest.mark.parametrize(
    ("data", "want"),
    [
        (["a b", "c"], ONE_BY_ONE),
        (("a b", " ", "c"), ONE_BY_ONE),
        (iter(["a b", "c"]), ONE_BY_ONE),
        (Rows(), ONE_BY_ONE),
        ([("a", "b c"), ["d", "a"]], ["[CLS] a [SEP] b c [SEP]", "[CLS] d [SEP] a [SEP]"]),
        ([{"query": "a", "passage": "b"}], ["[CLS] a [SEP] b [SEP]"]),
    ],
)
def test_texts_and_pairs_find_the_models_tokenizer(tmp_path, data, want):
    samples = load_samples(data, encoder("N", 1), source=beside(tmp_path, tokenizer=TOKENIZER))
    assert texts(samples) == want and not samples.notices


def test_chats_go_through_the_template(tmp_path):
    config = {"chat_template": TEMPLATE, **SPECIAL}
    source = beside(tmp_path, tokenizer=TOKENIZER, tokenizer_config=config)
    assert texts(load_samples([CHAT], DECODER, source=source)) == [WRITTEN]


def test_labels_in_the_place_of_second_texts_are_pointed_out(tmp_path):
    data = [("a b", "c"), ("b", "d"), ("a", "c"), ("b a", "d")]
    samples = load_samples(data, encoder("N", 2), source=beside(tmp_path, tokenizer=TOKENIZER))
    assert "looks like a label" in " ".join(samples.notices)


def test_arrays_under_a_wrong_name_are_not_passed_over_for_a_note(tmp_path):
    data = [{"input_id": np.array([3, 4]), "source": "a b"}]
    with pytest.raises(DataError, match="No value for input 'input_ids'"):
        load_samples(data, encoder("N", 1), source=beside(tmp_path, tokenizer=TOKENIZER))


def embedder():
    text = """(int64[N, T] input_ids) => (float[N, T, 64] y) {
        rows = Gather(table, input_ids)
        y = MatMul(rows, weight)
    }"""
    return written(text, table=(len(WORDS), 64), weight=(64, 64))[0]


@pytest.mark.parametrize("name", ["", "a.txt", "a.csv", "a.jsonl"])
def test_text_in_any_form_says_that_the_tokenizer_is_missing(tmp_path, name):
    onnx.save(embedder(), tmp_path / "model.onnx")
    data = ["a b"]
    if name:
        data = tmp_path / name
        data.write_text('{"text": "a b"}' if name == "a.jsonl" else "text\na b")
    with pytest.raises(DataError, match=r"is text, and there is no tokenizer\.json.*AutoTokenizer"):
        nc_onnx.quantize(tmp_path / "model.onnx", data=data)


def test_a_list_of_sentences_gives_the_model_that_their_file_does(tmp_path):
    beside(tmp_path, tokenizer=TOKENIZER)
    onnx.save(embedder(), tmp_path / "model.onnx")
    sentences = [" ".join(np.random.default_rng(n).choice(WORDS, 6)) for n in range(16)]
    (tmp_path / "a.txt").write_text("\n".join(sentences))
    results = [
        nc_onnx.quantize(tmp_path / "model.onnx", data=data)
        for data in (sentences, tmp_path / "a.txt")
    ]
    assert results[0].model == results[1].model and results[0].report.verdict == "accurate"


@pytest.mark.parametrize("form", [list, iter, lambda paths: list(map(str, paths))])
def test_paths_of_clips_are_read_in_their_order(tmp_path, form):
    paths = [tmp_path / "b.wav", tmp_path / "a.flac"]
    for seconds, path in enumerate([*paths, tmp_path / "unlisted.wav"], 1):
        soundfile.write(path, tone(seconds), 16000)
    samples = load_samples(form(paths), WAVEFORM, source=with_extractor(paths[0], PLAIN))
    assert [feed["x"].shape for feed in samples] == [(1, 16000), (1, 32000)]
    assert set(sample_files(paths)) == set(paths) and not samples.notices


def test_paths_of_images_are_read_unless_the_model_takes_strings(tmp_path):
    photo = str(tmp_path / "a.png")
    Image.new("RGB", (4, 4), (1, 2, 3)).save(photo)
    pixels = model_of({"x": (T.UINT8, ["N", 3, 4, 4])})
    assert load_samples([photo], pixels)[0]["x"][0, :, 0, 0].tolist() == [1, 2, 3]
    assert load_samples([photo], model_of({"x": (T.STRING, ["N"])}))[0]["x"].tolist() == [photo]
    with pytest.raises(MissingFileError, match=r"b\.png"):
        load_samples([photo, tmp_path / "b.png"], pixels)
    with pytest.raises(DataError, match="Sample 2 is no path"):
        load_samples([photo, np.zeros((3, 4, 4))], pixels)
