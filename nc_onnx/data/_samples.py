"""Validated feeds that can be read any number of times."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, overload

import numpy as np


@dataclass(frozen=True)
class WrittenText:
    """Describes text that a language model wrote itself."""

    #: The number of tokens in a window.
    length: int
    #: A clause that says why it cannot stand for real text, or "" if it can.
    flaw: str = ""


class Samples(Sequence[dict[str, np.ndarray]]):
    """Batches that onnxruntime can run as they are. `load_samples` makes them.

    Args:
        feeds: The values of each batch, by input name.
        labels: For each batch, a dict that holds its labels under "label".
        notices: What the user should hear about how the data was read.
        synthetic: Whether the data is random.
        written: None unless the data is text that the model wrote.
    """

    def __init__(
        self,
        feeds: Sequence[dict[str, Any]],
        *,
        labels: Sequence[dict[str, Any]] | None = None,
        notices: Iterable[str] = (),
        synthetic: bool = False,
        written: WrittenText | None = None,
    ) -> None:
        self._feeds = feeds
        self._labels = labels
        self._positions: Sequence[int] = range(len(feeds))
        self.notices = list(notices)
        self.synthetic = synthetic
        self.written = written

    def __len__(self) -> int:
        return len(self._positions)

    @overload
    def __getitem__(self, index: int) -> dict[str, np.ndarray]: ...
    @overload
    def __getitem__(self, index: slice) -> Samples: ...
    def __getitem__(self, index: int | slice) -> dict[str, np.ndarray] | Samples:
        if isinstance(index, slice):
            return self.subset(range(len(self))[index])
        return self._feeds[self._positions[index]]

    def __repr__(self) -> str:
        return f"<Samples: {len(self)} batches>"

    def with_feeds(
        self, feeds: Sequence[dict[str, Any]], labels: Sequence[dict[str, Any]] | None = None
    ) -> Samples:
        """Return samples of the same origin as these, with other `feeds` and `labels`."""
        return Samples(
            feeds,
            labels=labels,
            notices=self.notices,
            synthetic=self.synthetic,
            written=self.written,
        )

    def subset(self, indices: Iterable[int]) -> Samples:
        """Return a view of the batches at `indices`, in that order."""
        view = self.with_feeds(self._feeds, self._labels)
        view._positions = [self._positions[index] for index in indices]
        return view

    def spread(self, count: int) -> Samples:
        """Return a view of at most `count` batches, evenly spaced from the first to the last."""
        return self.subset(evenly(range(len(self)), count))

    @cached_property
    def labels(self) -> list[Any] | None:
        """The labels of each batch, or None if the data had none."""
        if self._labels is None:
            return None
        return [self._labels[position]["label"] for position in self._positions]

    def fingerprint(self) -> str:
        """Return a hash of the feeds' names, types, shapes and values, in order."""
        digest = hashlib.sha256()
        for feed in self:
            digest.update(repr(sorted(feed)).encode())
            for name in sorted(feed):
                for chunk in _content(feed[name]):
                    digest.update(chunk)
        return digest.hexdigest()


def _content(value: Any) -> Iterator[bytes]:
    if isinstance(value, np.ndarray):
        yield f"{value.dtype}{value.shape}".encode()
        yield ascii(value.tolist()).encode() if value.dtype == object else value.tobytes()
    elif isinstance(value, list):
        yield f"[{len(value)}]".encode()
        for item in value:
            yield from _content(item)
    else:
        yield ascii(value).encode()


def evenly(items: Sequence[int], count: int) -> list[int]:
    """Return at most `count` of the `items`, evenly spaced from the first to the last."""
    places = np.linspace(0, len(items) - 1, min(count, len(items)))
    return [items[round(place)] for place in places]
