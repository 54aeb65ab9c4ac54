"""The loop that steps a decoder, and the table of sources."""

import numpy as np
import onnx
import pytest

from nc_onnx.data import TextFile, load_samples, sample_files
from nc_onnx.data._reading import Item
from nc_onnx.data._sources import SOURCES, DataSource
from nc_onnx.data.generation import decoding_step
from nc_onnx.graph.loading import load_model
from nc_onnx.runtime.session import Session
from tests.data.test_data import joined, load, model_of
from tests.models import applications
from tests.models.shipped import built_decoder


def outputs_of(model, feed):
    session = Session(model)
    return dict(zip(session.output_names, session.run(feed), strict=True))


def with_outputs_reversed(proto):
    changed = onnx.ModelProto()
    changed.CopyFrom(proto)
    del changed.graph.output[1:]
    changed.graph.output.extend(proto.graph.output[:0:-1])
    return changed


def test_a_step_from_the_cache_gives_the_logits_of_the_whole_text():
    model = load_model(with_outputs_reversed(built_decoder()))
    (prompt,) = load_samples([np.array([[5, 9, 3]])], model)
    (longer,) = load_samples([np.array([[5, 9, 3, 3]])], model)
    step = decoding_step(model, prompt, outputs_of(model, prompt))
    want = outputs_of(model, longer)["logits"][:, -1:]
    np.testing.assert_allclose(outputs_of(model, step)["logits"], want, atol=1e-3)


def test_generated_text_does_not_depend_on_the_order_of_the_caches():
    protos = built_decoder(tied=False), with_outputs_reversed(built_decoder(tied=False))
    first, second = (load_samples("generated", load_model(proto), limit=1) for proto in protos)
    assert first.fingerprint() == second.fingerprint()


def test_the_cache_of_cross_attention_outlives_the_dummies_of_later_steps():
    model = load_model(applications.decoder())
    given = {"input_ids": [[1]], "encoder_hidden_states": applications.normal(0, 1, 5, 64)}
    (feed,) = load_samples([given], model)
    cross = outputs_of(model, feed)["present.0.encoder.key"]
    for _ in range(3):
        feed = decoding_step(model, feed, outputs_of(model, feed))
    assert feed["past_key_values.0.decoder.key"].shape[2] == 3
    np.testing.assert_array_equal(feed["past_key_values.0.encoder.key"], cross)


def test_a_new_format_is_one_row(tmp_path, monkeypatch):
    def read_bytes(listing, reading):
        for file in listing.files:
            yield Item({"x": list(file.read_bytes())}, origin=str(file))

    row = DataSource("dump", read_bytes, file_names=r".*\.raw")
    monkeypatch.setattr("nc_onnx.data._sources.SOURCES", [*SOURCES, row])
    for number in (9, 10):
        (tmp_path / f"{number}.raw").write_bytes(bytes([number, 1]))
    (tmp_path / "notes").touch()
    samples = load(tmp_path, model_of({"x": ["N", 2]}))
    assert joined(samples).tolist() == [[9, 1], [10, 1]]
    assert "2 dumps, 1 other file skipped" in samples.notices[0]
    assert sample_files(tmp_path) == [tmp_path, tmp_path / "9.raw", tmp_path / "10.raw"]


@pytest.mark.parametrize("data", [None, "random", "Generated", np.ones(3), [1, 2], 7])
def test_data_that_is_no_file_names_none(data):
    assert sample_files(data) == []


def test_the_path_that_the_data_names_comes_first(tmp_path):
    assert sample_files(TextFile(tmp_path / "a.txt", "tok"))[0] == tmp_path / "a.txt"
    assert sample_files(tmp_path / "absent.npy")[0] == tmp_path / "absent.npy"
