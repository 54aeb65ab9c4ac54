"""A metaclass with which `isinstance` accepts nc_onnx's objects for this package's classes."""

from __future__ import annotations


class StandsForBase(type):
    """Makes an instance of a class's last base count as an instance of the class.

    This package's classes only add members to nc_onnx's, and the adaptor and `from_json_file`
    return instances of those bases.
    """

    def __instancecheck__(cls, instance: object) -> bool:
        # A program's own subclass has members that the base lacks.
        is_own = cls.__module__.startswith(__package__ or "") and cls.__name__[0] != "_"
        is_base = type(instance) is cls.__bases__[-1]
        return (is_own and is_base) or super().__instancecheck__(instance)
