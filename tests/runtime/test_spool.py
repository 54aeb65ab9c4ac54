import errno
import gc
import io
import tracemalloc
import warnings

import ml_dtypes
import numpy as np
import pytest

from nc_onnx.errors import OutputError
from nc_onnx.runtime import spool
from nc_onnx.runtime.spool import Spool

ARRAYS = {
    "strided": np.arange(24.0).reshape(2, 3, 4).T[::2],
    "scalar": np.array(3),
    "empty": np.zeros((2, 0, 3), np.float16),
    "bool": np.array([True, False]),
    "bfloat16": np.array([1.5, -2], ml_dtypes.bfloat16),
    "unicode": np.array(["a", "äöü"]),
    "objects": np.array([["a\0", "日本"], [b"\xff", ""]], object),
}


@pytest.mark.parametrize("budget", [-1, 100, 1 << 20])
def test_every_kind_of_value_comes_back(monkeypatch, budget):
    monkeypatch.setattr(spool, "MEMORY_BUDGET", budget)
    store = Spool()
    for _ in range(3):
        store.append({**ARRAYS, "none": None, "sequence": [np.ones(2), np.ones(3)]})
        assert store[0]["none"] is None
    assert len(store) == len(store[:]) == 3
    for feed in store:
        for name, array in ARRAYS.items():
            np.testing.assert_array_equal(feed[name], array, strict=True)
        assert [part.sum() for part in feed["sequence"]] == [2, 3]


@pytest.mark.parametrize("budget", [0, 1 << 20])
def test_neither_producer_nor_consumer_changes_the_store(monkeypatch, budget):
    monkeypatch.setattr(spool, "MEMORY_BUDGET", budget)
    store, buffer = Spool(), np.zeros(4)
    for value in range(3):
        buffer[:] = value
        store.append({"x": buffer})
    store[-1]["x"][:] = 9
    assert [feed["x"][0] for feed in store] == [0, 1, 2]


def test_memory_does_not_grow_with_the_length():
    store, megabyte = Spool(), np.ones(1 << 20, np.uint8)
    tracemalloc.start()
    try:
        for index in range(80):
            megabyte[0] = index
            store.append({"x": megabyte})
        assert sum(int(feed["x"][-1]) for feed in store) == 80
        assert tracemalloc.get_traced_memory()[1] < 36 << 20
    finally:
        tracemalloc.stop()


def test_an_array_that_repeats_is_stored_once(monkeypatch):
    monkeypatch.setattr(spool, "MEMORY_BUDGET", 0)
    store, shared = Spool(), np.zeros(1000, np.uint8)
    for index in range(6):
        shared[1] = index // 3
        store.append({"x": np.uint8([index]), "shared": shared})
    assert [(feed["x"][0], feed["shared"].sum()) for feed in store] == [
        (i, i // 3) for i in range(6)
    ]
    assert store._file.seek(0, io.SEEK_END) == 2006


class FullDisk(io.BytesIO):
    def write(self, data):
        raise OSError(errno.ENOSPC, "No space left on device")


def test_a_full_disk_is_an_output_error_unless_in_memory(monkeypatch):
    monkeypatch.setattr(spool, "MEMORY_BUDGET", 0)
    monkeypatch.setattr(spool.tempfile, "TemporaryFile", FullDisk)
    store = Spool()
    with pytest.raises(OutputError, match=r"TMPDIR.*No space"):
        store.append({"x": np.ones(3)})
    assert len(store) == 0
    store = Spool(in_memory=True)
    store.append({"x": np.ones(3)})
    assert store[0]["x"].sum() == 3


def test_collection_closes_the_file_quietly(monkeypatch):
    monkeypatch.setattr(spool, "MEMORY_BUDGET", 0)
    store = Spool()
    store.append({"x": np.ones(3)})
    file = store._file
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        del store
        gc.collect()
    assert file.closed and not [w for w in caught if w.category is ResourceWarning]
