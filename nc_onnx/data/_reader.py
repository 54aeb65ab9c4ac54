"""Readers with `get_next`, the protocol that other quantizers use for calibration data."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self


class CalibrationDataReader(ABC):
    """A source of samples that hands out one feed at a time. Only `get_next` has to be written."""

    @abstractmethod
    def get_next(self) -> dict[str, Any] | None:
        """Return the next feed, by input name, or None after the last."""

    def rewind(self) -> None:
        """Start again from the first feed."""
        raise NotImplementedError(f"{type(self).__name__} cannot rewind.")

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Any]:
        feed = self.get_next()
        if feed is None:
            raise StopIteration
        return feed


def drain(reader: Any) -> Iterator[Any]:
    """Yield all the feeds of a reader, from the start if it can rewind.

    Args:
        reader: Any object with `get_next`, and perhaps with `rewind`.
    """
    if hasattr(reader, "rewind"):
        with suppress(NotImplementedError):
            reader.rewind()
    while True:
        try:
            item = reader.get_next()
        except StopIteration:
            return
        if item is None or (isinstance(item, dict) and not item):
            return
        yield item
