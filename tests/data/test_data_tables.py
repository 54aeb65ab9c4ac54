"""Samples in CSV and JSON Lines files."""

import csv

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto as T

from nc_onnx.data import load_samples
from nc_onnx.errors import DataError
from tests.data.test_data import joined, load, model_of

ROWS = model_of({"x": ["N", 3]})
WANTED = [[1, 2500.5, -0.25], [4, 5, 0.125]]


@pytest.mark.parametrize(
    "content",
    [
        "1,2500.5,-0.25\n4,5,.125",
        "\ufeffa,b,c\r\n1,2500.5,-0.25\r\n\r\n,,\r\n4,5,1.25e-1\r\n",
        "Results;;\n\na;b;c\n1;2.500,5;\u22120,25\n4;5;0,125\n",
        'sep=,\na,b,c,\n1,"2,500.5",-0.25,\n4,5,0.125,\n',
        "1\t2500,5\t-0,25\n4\t5\t0,125\n",
        "# from savetxt\n1.0e+00 2.5005e+03 -2.5e-01\n4 5 0.125\n",
        ",0,1,2\n0,1,2500.5,-0.25\n1,4,5,0.125\n",
        "0,1,2\n1,2500.5,-0.25\n4,5,0.125\n",
        "ID,a,b,c\n7,1,2500.5,-0.25\n8,4,5,0.125\n",
    ],
)
def test_a_table_of_numbers_however_it_was_saved(tmp_path, content):
    (tmp_path / "rows.csv").write_bytes(content.encode())
    assert joined(load(tmp_path / "rows.csv", ROWS)).tolist() == WANTED


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(1, 5), st.integers(1, 5), st.sampled_from(",;\t "), st.booleans())
def test_what_numpy_writes_comes_back(tmp_path_factory, rows, columns, separator, has_header):
    values = np.random.default_rng(rows).normal(size=(rows, columns)).astype("f")
    file, names = tmp_path_factory.getbasetemp() / "t.csv", separator.join("abcde"[:columns])
    np.savetxt(file, values, delimiter=separator, header=names * has_header)
    assert (joined(load(file, model_of({"x": ["N", columns]}))) == values).all()


@pytest.mark.parametrize("name", ["label", "Target"])
def test_rows_take_the_inputs_shape_and_keep_their_labels(tmp_path, name):
    (tmp_path / "digits.csv").write_text(f"{name},a,b,c,d\n7,1,2,3,4\n9,5,6,7,8\n")
    samples = load(tmp_path, model_of({"x": [2, 1, 2, 2]}))
    assert samples[0]["x"].tolist() == [[[[1, 2], [3, 4]]], [[[5, 6], [7, 8]]]]
    assert np.ravel(samples.labels).tolist() == [7, 9]


def test_columns_go_to_the_inputs_of_their_names(tmp_path):
    (tmp_path / "people.csv").write_text("note,Home town,age\nx,Köln,31\ny,007,45\n", "utf-8")
    model = model_of({"age": (T.INT64, [None, 1]), "home_town": (T.STRING, [None, 1])})
    samples = load(tmp_path / "people.csv", model)
    assert joined(samples, "age").tolist() == [[31], [45]]
    assert joined(samples, "home_town").tolist() == [["Köln"], ["007"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1;2,500;3\n4;5;6", "decimals or thousands"),
        ("1;2,5;3\n4;5.5;6", "line 2: '5.5' is not a number"),
        ("1,2,3\n4,,6", "line 2.*NaN"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8", "line 3: expected 3 columns"),
        ("a,b,c\n1,2,3\nTotal,2,3", "line 3: 'Total' is not a number"),
        ("a,b,c,d\n1,2,3,4", r"takes 3 values.*4 columns \(a, b, c, d\)"),
        ("a,b,c\n", "No samples"),
    ],
)
def test_an_ambiguous_or_broken_table_is_explained(tmp_path, content, message):
    (tmp_path / "rows.csv").write_text(content)
    with pytest.raises(DataError, match=message):
        load(tmp_path / "rows.csv", ROWS)


@pytest.mark.parametrize(
    "header",
    ["1,2,3", "2019,2020,2021", "400.5,410.5,420.5", "7157,672,1956", "1100.2,900.7,1450.1"],
)
def test_a_header_of_numbers_is_no_sample(tmp_path, header):
    values = np.random.default_rng(0).normal(size=(12, 3)).astype("f")
    np.savetxt(tmp_path / "rows.csv", values, delimiter=",", header=header, comments="")
    samples = load(tmp_path / "rows.csv", ROWS)
    assert (joined(samples) == values).all() and "header" in samples.notices[0]


@pytest.mark.parametrize("columns", [1, 2, 3, 8])
def test_the_first_of_ordinary_samples_is_hardly_ever_taken_for_a_header(tmp_path, columns):
    model = model_of({"x": ["N", columns]})
    for seed in range(25):
        random = np.random.default_rng(seed)
        values = (
            random.normal(size=(20, columns)) if seed % 2 else random.poisson(50, (20, columns))
        )
        np.savetxt(tmp_path / "rows.csv", values, delimiter=",")
        assert len(load_samples(tmp_path / "rows.csv", model)) == 20


def test_a_cell_may_be_of_any_length(tmp_path):
    limit = csv.field_size_limit()
    long = "word, " * limit + "end"
    (tmp_path / "rows.csv").write_text(f'note,age\n"{long}",31\nshort,45\n')
    model = model_of({"age": (T.INT64, [None, 1]), "note": (T.STRING, [None, 1])})
    assert joined(load(tmp_path / "rows.csv", model), "note").tolist() == [[long], ["short"]]
    assert csv.field_size_limit() == limit


def test_json_lines_of_feeds(tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"x": {row}}}\n' for row in WANTED))
    assert joined(load(tmp_path / "rows.jsonl", ROWS)).tolist() == WANTED


def test_plain_rows_and_rows_that_need_more_care_give_the_same_numbers(tmp_path):
    (tmp_path / "a.tsv").write_text(
        "1000.5\t-2\t1\n1,000.5\t\N{MINUS SIGN}2\ttrue\n", encoding="utf-8"
    )
    samples = load(tmp_path / "a.tsv", model_of({"x": ["N", 3]}))
    assert [feed["x"].tolist() for feed in samples] == [[[1000.5, -2, 1]]] * 2


def test_large_integers_stay_exact(tmp_path):
    (tmp_path / "a.csv").write_text(f"{2**60 + 1},-{2**60 + 1}\n")
    (feed,) = load(tmp_path / "a.csv", model_of({"x": (T.INT64, ["N", 2])}))
    assert feed["x"].tolist() == [[2**60 + 1, -(2**60) - 1]]


def test_labels_keep_their_rows_if_the_first_rows_have_none(tmp_path):
    (tmp_path / "a.csv").write_text("x,label\n1,\n2,\n3,7\n4,\n")
    samples = load(tmp_path / "a.csv", model_of({"x": ["N", 1]}))
    assert samples.labels == [None, None, 7, None]
