"""Make up names that are still free."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable


class Namer:
    """Hands out names that differ from the taken ones and from each other."""

    def __init__(self, taken: Iterable[str | None] = ()) -> None:
        self.taken = set(taken)
        self._suffixes: Counter[str] = Counter()

    def __call__(self, stem: str) -> str:
        name = stem
        while name in self.taken:
            self._suffixes[stem] += 1
            name = f"{stem}_{self._suffixes[stem]}"
        self.taken.add(name)
        return name
