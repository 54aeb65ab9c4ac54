"""Say how far a run is: with bars, to a callback and in the log, each only where it is wanted."""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from nc_onnx.errors import ConfigError

#: Takes what is being done, how many of its items are finished, and how many there are if known.
Progress = Callable[[str, int, int | None], object]

_Item = TypeVar("_Item")
_log = logging.getLogger("nc_onnx")
_shown = ContextVar("nc_onnx_progress", default=False)
#: None outside `reporting`, where nothing is logged either.
_callbacks = ContextVar[tuple[Progress, ...] | None]("nc_onnx_callbacks", default=None)


class _Cancelled(BaseException):
    """Carries a callback's exception past the handlers that would only fail one trial for it."""


@contextmanager
def show_progress(enabled: bool = True) -> Iterator[None]:
    """Draw progress bars, if stderr is a terminal, for the long work done inside this block."""
    token = _shown.set(enabled)
    try:
        yield
    finally:
        _shown.reset(token)


def is_progress_shown() -> bool:
    """Return whether bars are wanted, for a library that draws its own."""
    return _shown.get()


@contextmanager
def reporting(callback: Progress | None = None) -> Iterator[None]:
    """Log the work inside this block, and tell `callback`, whose exception ends the block."""
    if callback is not None and not callable(callback):
        raise ConfigError(f"progress must be a function of (step, done, total), not {callback!r}.")
    outer = _callbacks.get() or ()
    cause = None
    token = _callbacks.set(outer if callback is None else (*outer, callback))
    try:
        yield
    except _Cancelled as cancelled:
        if callback is None or cancelled.args[0] is not callback:
            raise
        cause = cancelled.args[1]
    finally:
        _callbacks.reset(token)
    if cause is not None:
        raise cause


def _tell(step: str, done: int, total: int | None) -> None:
    for callback in _callbacks.get() or ():
        try:
            callback(step, done, total)
        except Exception as error:
            raise _Cancelled(callback, error) from None


def log(level: int, message: str) -> None:
    # Without a handler, logging would print each warning that `warnings` prints too.
    if _callbacks.get() is not None and _log.hasHandlers():
        _log.log(level, "%s", message)


def announce(step: str, level: int = logging.INFO) -> None:
    """A step that has no items begins."""
    log(level, step)
    _tell(step, 0, None)


def track(items: Iterable[_Item], label: str, total: int | None = None) -> Iterable[_Item]:
    """Iterate, and tell the user's `progress` callback. The command draws a bar after a second.

    Args:
        items: What to iterate over.
        label: What is being done.
        total: How many items there are, if `items` has no length.
    """
    log(logging.DEBUG, label)
    if _callbacks.get():
        total = total or operator.length_hint(items) or None
        items = _counted(items, label, total)
    if not _shown.get():
        return items
    from tqdm import tqdm

    return tqdm(items, desc=label, total=total, delay=1.0, smoothing=0, leave=False, disable=None)


def _counted(items: Iterable[_Item], label: str, total: int | None) -> Iterator[_Item]:
    _tell(label, 0, total)
    for done, item in enumerate(items, 1):
        yield item
        _tell(label, done, total)
