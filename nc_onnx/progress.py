"""Progress bars, shown only where the caller asked for them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

_Item = TypeVar("_Item")
_shown = ContextVar("nc_onnx_progress", default=False)


@contextmanager
def show_progress(enabled: bool = True) -> Iterator[None]:
    """Draw progress bars, if stderr is a terminal, for the long work done inside this block."""
    token = _shown.set(enabled)
    try:
        yield
    finally:
        _shown.reset(token)


def track(items: Iterable[_Item], label: str, total: int | None = None) -> Iterable[_Item]:
    """Iterate over `items`, with a bar once the loop has lasted a second."""
    if not _shown.get():
        return items
    from tqdm import tqdm

    return tqdm(items, desc=label, total=total, delay=1.0, leave=False, disable=None)
