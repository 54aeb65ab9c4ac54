"""Let a class that only adds members stand wherever the class that it extends does."""

from __future__ import annotations


class StandsForBase(type):
    """An instance of the last base counts as one of the class. Adaptors and JSON return those."""

    def __instancecheck__(cls, instance: object) -> bool:
        is_own = cls.__module__.startswith(__package__ or "") and cls.__name__[0] != "_"
        return (is_own and type(instance) is cls.__bases__[-1]) or super().__instancecheck__(
            instance
        )
