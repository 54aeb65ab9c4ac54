"""Python runs this as it starts. Recording begins if and when the program imports onnxruntime."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_SESSIONS = "onnxruntime.capi.onnxruntime_inference_collection"
_TAP = "_nc_onnx_tap"

TYPE_CHECKING = False  # importing typing would slow the start of every process
if TYPE_CHECKING:
    from typing import Any


def _start(sessions: Any, settings: str) -> None:
    """Start a recorder for each list of arguments in the JSON text `settings`."""
    import json

    # The program's Python may lack nc_onnx, so the package `tap` is loaded by its path.
    path = os.path.join(os.path.dirname(_HERE), "tap", "__init__.py")
    spec: Any = importlib.util.spec_from_file_location(_TAP, path)
    sys.modules[_TAP] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[_TAP])
    for arguments in json.loads(settings):
        recorder = importlib.import_module(f"{_TAP}.recorder").Recorder(*arguments)
        importlib.import_module(f"{_TAP}.patches").SessionPatches(sessions, recorder)


class _Watcher:
    """An import hook that starts recording once onnxruntime's sessions are defined."""

    def __init__(self, settings: str) -> None:
        self._settings = settings

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != _SESSIONS:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_start(module: Any) -> None:
            del spec.loader.exec_module
            execute(module)
            with contextlib.suppress(Exception):  # the command then says that it has no calls
                _start(module, self._settings)

        spec.loader.exec_module = execute_and_start
        return spec


if __name__ == "sitecustomize":
    if "NC_ONNX_RECORD" in os.environ:
        sys.meta_path.insert(0, _Watcher(os.environ["NC_ONNX_RECORD"]))
    # The installation may have a sitecustomize of its own, which this one has hidden.
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    _this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, _this)
