"""Generate unique names for new nodes and tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable


class Namer:
    """Called with a stem, returns a name that is not in `taken` and was not returned before."""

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
