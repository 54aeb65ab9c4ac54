"""Turn off the telemetry of the libraries that we load, unless the user has chosen otherwise.

Each library reads its switch from the environment once, as it starts. The variable is set for that
moment only, so the program and the processes that it starts keep the environment that they had.

Importing this module is what arranges that for onnxruntime. It loads no library itself.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, cast

# onnxruntime also has a function for this, but sends its first event before that can be called.
_ONNXRUNTIME_SWITCH = "ORT_DISABLE_TELEMETRY"


@contextlib.contextmanager
def _switched_on(variable: str) -> Iterator[None]:
    """Set an environment variable to 1 during the block, unless it has a value already."""
    previous = os.environ.get(variable)
    if previous:
        yield
        return
    os.environ[variable] = "1"
    try:
        yield
    finally:
        if previous is None:
            os.environ.pop(variable, None)
        else:
            os.environ[variable] = previous


class _OnnxruntimeLoader:
    """Wraps the loader of the package `onnxruntime`, to set the switch while that loads."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        # The loaded package keeps no trace of this wrapper.
        module.__loader__ = self._loader
        module.__spec__.loader = self._loader
        with _switched_on(_ONNXRUNTIME_SWITCH):
            self._loader.exec_module(module)


class _OnnxruntimeFinder:
    """An import hook, which covers every module that may be the first to need onnxruntime."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "onnxruntime":
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        # Another import hook may load the package in the course of finding it.
        with _switched_on(_ONNXRUNTIME_SWITCH):
            specs = (finder.find_spec(name, path, target) for finder in later_finders)
            spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = cast(Any, _OnnxruntimeLoader(spec.loader))
        return spec


def importing_hub() -> contextlib.AbstractContextManager[None]:
    """Around the import of `huggingface_hub.constants`, which reads that library's switch."""
    return _switched_on("HF_HUB_DISABLE_TELEMETRY")


@contextlib.contextmanager
def importing_olive() -> Iterator[None]:
    """Around the import of Olive: turn off its telemetry, if that has not started yet."""
    # Olive imports huggingface_hub, which has a switch of its own.
    with importing_hub():
        yield
    if (os.environ.get("OLIVE_DISABLE_TELEMETRY") or "1") == "1":
        telemetry = importlib.import_module("olive.telemetry.telemetry")
        # Olive sends a heartbeat before it reads its own switch. Only in CI does it send nothing.
        # The class has one instance, which decides this once for the process.
        with _switched_on("CI"):
            telemetry.Telemetry()


if "onnxruntime" not in sys.modules:
    sys.meta_path.insert(0, _OnnxruntimeFinder())
