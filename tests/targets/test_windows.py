"""Behaviour on Windows that can be shown on any system."""

import builtins
import os
import tempfile
import types

import pytest

import nc_onnx
from tests.targets.models import feed_forward


def test_a_denied_folder_fails_at_the_first_try(tmp_path, monkeypatch):
    """There, tempfile takes a denial for a name in use, and goes on almost for ever."""
    tries = []

    def denying(opener):
        def opened(path, *arguments, **options):
            if str(path).startswith(str(tmp_path)):
                tries.append(path)
                raise PermissionError(13, "Access is denied") if len(tries) < 50 else OSError()
            return opener(path, *arguments, **options)

        return opened

    windows = {**vars(os), "name": "nt", "O_TEMPORARY": 0, "open": denying(os.open)}
    monkeypatch.setattr(tempfile, "_os", types.SimpleNamespace(**windows))
    monkeypatch.setattr(tempfile, "TemporaryFile", tempfile.NamedTemporaryFile)
    monkeypatch.setattr(builtins, "open", denying(open))
    with pytest.raises(nc_onnx.OutputError, match="Access is denied"):
        nc_onnx.quantize(feed_forward()[0], tmp_path / "out.onnx")
    assert len(tries) == 1
