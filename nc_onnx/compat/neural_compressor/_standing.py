"""Let a class that only adds members stand wherever the class that it extends does."""

from __future__ import annotations


class StandsForBase(type):
    """An instance of the last base counts as one of the class. Adaptors and JSON return those."""

    def __instancecheck__(cls, instance: object) -> bool:
        # A program's own subclass has members that the base lacks.
        is_own = cls.__module__.startswith(__package__ or "") and cls.__name__[0] != "_"
        is_base = type(instance) is cls.__bases__[-1]
        return (is_own and is_base) or super().__instancecheck__(instance)
