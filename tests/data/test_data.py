import contextlib
import itertools

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto as T
from onnx import helper, numpy_helper

from nc_onnx.data import CalibrationDataReader, RandomData, load_samples
from nc_onnx.errors import ConfigError, DataError
from tests.models.written import written

X = np.random.default_rng(0).normal(size=(5, 3, 4, 6))
IDS = np.arange(1, 13).reshape(3, 4)


def model_of(inputs, table_rows=None):
    """A model that returns its inputs, given as name: shape or name: (type, shape)."""
    specs = {n: s if isinstance(s, tuple) else (T.FLOAT, s) for n, s in inputs.items()}
    nodes = [helper.make_node("Identity", [name], [f"{name}_out"]) for name in specs]
    tables = []
    if table_rows:
        tables = [numpy_helper.from_array(np.ones((table_rows, 2), "f"), "table")]
        nodes.append(helper.make_node("Gather", ["table", "input_ids"], ["embedded"]))
    graph = helper.make_graph(
        nodes,
        "g",
        [helper.make_tensor_value_info(name, *spec) for name, spec in specs.items()],
        [helper.make_empty_tensor_value_info(node.output[0]) for node in nodes],
        tables,
    )
    opsets = [helper.make_opsetid("", 18)]
    return ir.from_proto(helper.make_model(graph, opset_imports=opsets, ir_version=9))


def load(data, model, **options):
    """The samples, after onnxruntime has accepted each."""
    samples = load_samples(data, model, **options)
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    for feed in samples:
        session.run(None, feed)
    return samples


def joined(samples, name="x"):
    return np.concatenate([feed[name] for feed in samples])


IMAGE = model_of({"x": ["N", 3, 4, 6]})
TOKENS = (T.INT64, ["batch_size", "sequence_length"])
ENCODER = model_of({"input_ids": TOKENS, "attention_mask": TOKENS, "token_type_ids": TOKENS}, 20)
CACHE = ["batch_size", 2, "past_sequence_length", 8]
DECODER = model_of(
    {
        "input_ids": TOKENS,
        "attention_mask": (T.INT64, ["batch_size", "past_sequence_length + 1"]),
        "position_ids": TOKENS,
        "past_key_values.0.key": (T.FLOAT16, CACHE),
        "past_key_values.0.value": (T.FLOAT16, CACHE),
        "use_cache_branch": (T.BOOL, [1]),
    }
)


class Tensor:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


class OneShotReader(CalibrationDataReader):
    def __init__(self):
        self.feeds = ({"x": row[None]} for row in X)

    def get_next(self):
        return next(self.feeds, None)


class Reader(OneShotReader):
    rewind = OneShotReader.__init__


class Dataset:
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index % len(X)], index


def reusing_buffer():
    buffer = np.empty((1, 3, 4, 6), np.float32)
    for row in X:
        buffer[:] = row
        yield buffer


FORMS = {
    "array": lambda: X,
    "dict": lambda: {"x": X},
    "stack of batches": lambda: X[:, None],
    "tensor": lambda: Tensor(X),
    "rows": lambda: list(X),
    "nested lists": X.tolist,
    "dict of lists": lambda: {"x": list(X)},
    "tuples": lambda: [(row,) for row in X],
    "pairs": lambda: [({"x": row}, 0) for row in X],
    "loader": lambda: [[Tensor(X[:2]), Tensor(np.ones(2))], [Tensor(X[2:]), Tensor(np.ones(3))]],
    "whole pair": lambda: (X, np.arange(5)),
    "generator": reusing_buffer,
    "reader": OneShotReader,
    "dataset": Dataset,
}


@pytest.mark.parametrize("batch", ["N", 1, 2])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows(form, batch):
    rows = joined(load(FORMS[form](), model_of({"x": [batch, 3, 4, 6]})))
    expected = X[[0, 1, 2, 3, 4, 4]] if batch == 2 else X
    np.testing.assert_array_equal(rows, expected.astype(np.float32), strict=True)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.integers(1, 7), min_size=1, max_size=5), st.integers(1, 5))
def test_regrouping_keeps_every_row_with_its_label(sizes, batch):
    numbers = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    items = [({"x": np.stack([n, n], 1), "y": n, "scale": [1, 2] * 4}, n) for n in numbers]
    samples = load_samples(items, model_of({"scale": [8], "x": [batch, 2], "y": [batch]}))
    assert len(samples) == -(-sum(sizes) // batch)
    assert joined(samples, "y")[: sum(sizes)].tolist() == list(range(sum(sizes)))
    for feed, labels in zip(samples, samples.labels, strict=True):
        assert feed["x"][:, 0].tolist() == feed["y"].tolist() == labels.tolist()
        assert feed["scale"].shape == (8,)


def test_items_stay_batches_and_arrays_are_split():
    assert [len(feed["x"]) for feed in load([X[:2], X[2:]], IMAGE)] == [2, 3]
    assert [len(feed["x"]) for feed in load(X, IMAGE)] == [1] * 5
    assert [feed["x"].shape for feed in load(X[0], IMAGE)] == [(1, 3, 4, 6)]


def test_settings_are_shared_and_a_named_batch_axis_is_used():
    model = model_of({"x": ["N", 3, 4, 6], "h": [2, "batch", 3], "k": [], "gain": [1]})
    state = np.arange(30).reshape(2, 5, 3)
    samples = load({"x": X, "h": state, "k": 0.5, "gain": 2}, model)
    assert samples[3]["h"].tolist() == state[:, 3:4].tolist()
    assert (samples[3]["k"].tolist(), samples[3]["gain"].tolist()) == (0.5, [2])


@pytest.mark.parametrize("batch", ["batch", "N", 1])
def test_one_state_serves_all_samples_though_its_batch_axis_comes_second(batch):
    text = f"""(float[{batch}, 4] x, float[2, {batch}, 3] h) => (float[1, 2, {batch}, 3] y) {{
        zero = Constant<value_ints = [0]>()  steps = Unsqueeze(x, zero)
        y = GRU<hidden_size = 3, direction = "bidirectional">(steps, w, r, , , h) }}"""
    model = ir.from_proto(written(text, w=(2, 9, 4), r=(2, 9, 3))[0])
    state = np.arange(6).reshape(2, 1, 3)
    samples = load({"x": X[:, 0, :, 0], "h": state}, model)
    np.testing.assert_allclose(joined(samples), X[:, 0, :, 0], rtol=1e-6)
    assert all(feed["h"].tolist() == state.tolist() for feed in samples)


@pytest.mark.parametrize("batch", ["batch", "N"])
@pytest.mark.parametrize("rows", [1, 5])
def test_a_state_of_higher_rank_than_the_data_is_shared_or_split(batch, rows):
    state = np.arange(6 * rows).reshape(2, rows, 3)
    samples = load({"x": X[:, 0, 0], "h": state}, model_of({"x": [batch, 6], "h": [2, batch, 3]}))
    assert len(samples) == 5 and samples[4]["h"].tolist() == state[:, -1:].tolist()


@pytest.mark.parametrize(("axis", "rows"), [("classes", 3), (None, 3), ("classes", 5)])
def test_an_input_without_a_batch_axis_is_given_once(axis, rows):
    model = model_of({"prompts": [axis, 2], "x": ["batch", 2]})
    if rows == 5:  # As many as there are samples: only the output tells.
        model.graph.outputs[1].shape = ir.Shape(["batch", "classes"])
        model.graph.outputs[1].dtype = ir.DataType.FLOAT
    samples = load({"prompts": np.ones((rows, 2)), "x": np.ones((5, 2))}, model)
    assert [(len(feed["x"]), len(feed["prompts"])) for feed in samples] == [(1, rows)] * 5


def test_inputs_with_one_batch_axis_must_have_as_many_samples():
    for axis in ("N", None):
        with pytest.raises(DataError, match="number of samples"):
            load({"a": X, "b": X[:3]}, model_of({name: [axis, 3, 4, 6] for name in "ab"}))


IMPUTER = "ai.onnx.ml.Imputer<imputed_value_floats = [0.0], replaced_value_float = {}>"


@pytest.mark.parametrize(
    ("nodes", "accepted"),
    [
        (f"a = Neg(x)  y = {IMPUTER.format('nan')}(a)", True),
        ("n = IsNaN(x)  y = Where(n, w, x)", True),
        (f"y = {IMPUTER.format('-1.0')}(x)", False),
        ("a = MatMul(x, w)  n = IsNaN(a)  y = Where(n, w, a)", False),
    ],
)
def test_nan_is_accepted_where_the_model_fills_it_in(nodes, accepted):
    proto, _ = written(f"(float[2,2] x) => (float[2,2] y) {{ {nodes} }}", w=(2, 2))
    model = ir.from_proto(proto)
    with contextlib.nullcontext() if accepted else pytest.raises(DataError, match="NaN"):
        assert np.isnan(load([[[1, np.nan], [2, 3]]], model)[0]["x"]).sum() == 1
    with pytest.raises(DataError, match="infinity"):
        load([[[1, np.inf], [2, 3]]], model)


def test_a_used_reader_is_rewound_and_a_spent_one_explained():
    reader, spent = Reader(), OneShotReader()
    assert len(list(reader)) == len(list(spent)) == len(load(reader, IMAGE)) == 5
    with pytest.raises(DataError, match="only once"):
        load(spent, IMAGE)


def test_limit_ends_an_endless_generator_and_views_keep_labels():
    samples = load(((X[0], n) for n in itertools.count()), IMAGE, limit=4)
    assert load_samples(samples, IMAGE) is samples
    assert len(load_samples(samples, IMAGE, limit=2)) == 2
    assert np.concatenate(samples.subset([3, 1, 2]).subset([1, 0]).labels).tolist() == [1, 3]
    with pytest.raises(ConfigError, match="limit"):
        load(X, IMAGE, limit=0)


def test_labels_and_unused_keys():
    samples = load({"x": X, "labels": [4, 3, 2, 1, 0], "file": "a"}, IMAGE)
    assert np.concatenate(samples.labels).tolist() == [4, 3, 2, 1, 0]
    assert len(samples.notices) == 1 and "'file'" in samples.notices[0]
    assert load(X, IMAGE).labels is None
    assert load([(X[0], {"boxes": [1]})], IMAGE).labels == [{"boxes": [1]}]


def test_fingerprint_follows_content():
    prints = [load(data, IMAGE).fingerprint() for data in (X, list(X), X[::-1], [X])]
    assert prints[0] == prints[1] and len(set(prints)) == 3


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "No samples"),
        ([], "No samples"),
        (X[:0], "No samples"),
        (3, "Cannot read samples from a int"),
        ({"X": X}, r"expects 'x' \[N, 3, 4, 6\], but found 'X'.*Did you mean 'x'"),
        (X.transpose(0, 2, 3, 1), r"found \[5, 4, 6, 3\].*NHWC"),
        ([X[0], X[0, :2]], r"Sample 2.*expects shape \[N, 3, 4, 6\], but found \[2, 4, 6\]"),
        ([X[0], X[0] * np.nan], "Sample 2.*NaN"),
        (np.where(X > 0, 0, -np.inf), "infinity"),
        (X * 1e300, "cannot hold"),
        (np.full(X.shape, 200, np.uint8), "uint8 pixels.*astype"),
        (X * 1j, "complex"),
        (["some text"], "TextFile"),
        ({"x": X, "label": [1, 2]}, "5 samples but 2 labels"),
    ],
)
def test_bad_samples_are_explained(data, message):
    with pytest.raises(DataError, match=message):
        load_samples(data, IMAGE)


def test_no_batch_axis_is_added_on_request():
    with pytest.raises(DataError, match="expects shape"):
        load(list(X), IMAGE, add_batch_axis=False)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (IDS + 0.5, "cannot hold"),
        ({"input_ids": IDS, "mask": IDS % 2}, "Did you mean 'attention_mask'"),
        ({"input_ids": IDS, "attention_masks": IDS % 2}, "Did you mean 'attention_mask'"),
        ({"input_ids": IDS, "segment_ids": IDS % 2}, "Did you mean 'token_type_ids'"),
        (IDS + 10, "table of 20 rows"),
        ({"input_ids": IDS, "attention_mask": IDS[:2]}, "number of samples"),
    ],
)
def test_bad_token_ids_are_explained(data, message):
    with pytest.raises(DataError, match=message):
        load_samples(data, ENCODER)


def test_an_additive_mask_may_be_minus_infinity():
    model = model_of({"x": ["N", 2], "mask": (T.FLOAT16, ["N", 3])})
    samples = load({"x": [[1, 2]], "mask": [[0, -np.inf, -1e38]]}, model)
    assert samples[0]["mask"].tolist() == [[0, -np.inf, -65504]]
    with pytest.raises(DataError, match="infinity"):
        load({"x": [[1, 2]], "mask": [[0, np.inf, 0]]}, model)


@pytest.mark.parametrize(
    "data",
    [IDS, IDS.astype(np.uint16), IDS.tolist(), [(row, 1) for row in IDS], {"input_ids": IDS}],
)
def test_a_decoder_needs_only_token_ids(data):
    samples = load(data, DECODER)
    assert {name: value.tolist() for name, value in samples[1].items()} == {
        "input_ids": [[5, 6, 7, 8]],
        "attention_mask": [[1, 1, 1, 1]],
        "position_ids": [[0, 1, 2, 3]],
        "past_key_values.0.key": [[[], []]],
        "past_key_values.0.value": [[[], []]],
        "use_cache_branch": [False],
    }
    assert len(samples.notices) == 4


def test_derived_inputs_respect_padding_and_a_given_cache():
    padded = load([(IDS[:1], np.array([[0, 0, 1, 1]]))], DECODER)
    assert padded[0]["position_ids"].tolist() == [[0, 0, 0, 1]] and padded.labels is None
    past = {f"past_key_values.0.{part}": np.ones((1, 2, 3, 8)) for part in ("key", "value")}
    feed = load([{"input_ids": [[7]], **past}], DECODER)[0]
    assert feed["position_ids"].tolist() == [[3]] and feed["attention_mask"].shape == (1, 4)
    assert feed["use_cache_branch"].tolist() == [True]


def test_token_labels_are_not_taken_for_a_mask():
    samples = load([(IDS, IDS)], ENCODER)
    assert (samples[0]["attention_mask"] == 1).all() and (samples.labels[0] == IDS).all()


def test_ragged_token_lists_and_a_tuple_of_columns():
    ragged = load({"input_ids": [[1, 2], [3]], "attention_mask": [[1, 0], [1]]}, ENCODER)
    assert [feed["attention_mask"].tolist() for feed in ragged] == [[[1, 0]], [[1]]]
    assert (joined(load((IDS, IDS % 2), ENCODER), "attention_mask") == IDS % 2).all()


def test_stacked_caches_are_derived_and_ambiguous_ones_are_not():
    stacked = model_of({"input_ids": TOKENS, "past_0": [2, "b", 4, "past", 8]})
    assert load([IDS], stacked)[0]["past_0"].shape == (2, 3, 4, 0, 8)
    for shape in (["b", "heads", "past", 8], [1, 2, 64, 8], ["batch_size x num_heads", "p", 8]):
        with pytest.raises(DataError, match="No value for input 'past_0'"):
            load(IDS, model_of({"input_ids": TOKENS, "past_0": shape}))


def test_lookalike_inputs_are_not_derived():
    features = np.ones((2, 8, 5))
    mask = (T.INT64, ["N", "T"])
    fitting = load(features, model_of({"x": ["N", "T", 5], "attention_mask": mask}))
    assert fitting[0]["attention_mask"].shape == (1, 8)
    for other in ({"attention_mask": mask}, {"past_values": ["N", "T", 3]}):
        with pytest.raises(DataError, match="No value for input"):
            load({"x": features}, model_of({"x": ["N", 8, "T"], **other}))


def test_strings_and_sequences():
    text = load(["a", b"b"], model_of({"x": (T.STRING, ["N"])}))
    assert joined(text).tolist() == ["a", "b"]
    model = model_of({"x": [2]})
    model.graph.inputs[0].type = ir.SequenceType(ir.TensorType(ir.DataType.FLOAT))
    parts = load([[np.ones(2), np.zeros(2)]], model)[0]["x"]
    assert [(part.dtype, part.sum()) for part in parts] == [(np.float32, 2), (np.float32, 0)]


def test_random_data_is_seeded_safe_and_announced():
    samples = load("random", ENCODER)
    assert samples.synthetic and "random" in samples.notices[0]
    assert set(joined(samples, "input_ids").flat) == set(range(20))
    assert samples.fingerprint() == load(RandomData(), ENCODER).fingerprint()
    assert samples.fingerprint() != load(RandomData(seed=1), ENCODER).fingerprint()
    rows = joined(load(RandomData(2, {"x": [3, 3, 4, 6]}), IMAGE))
    assert len(rows) == 6 and 0 <= rows.min() < rows.max() < 1
    assert load("random", DECODER)[0]["past_key_values.0.key"].size == 0


def test_absurd_declared_sizes_are_refused_without_allocating():
    with pytest.raises(DataError, match="limit"):
        load_samples("random", model_of({"x": [1, 2**40, 2**40]}))
    with pytest.raises(DataError, match="limit"):
        load_samples(np.ones((2, 4)), model_of({"x": [2**40, 4]}))
