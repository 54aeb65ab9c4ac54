"""Where a model came from."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Source:
    """The bytes and files that a model was loaded from, external data included."""

    size: int = 0
    files: tuple[str, ...] = ()


#: For a model that was built in memory.
NO_SOURCE = Source()
