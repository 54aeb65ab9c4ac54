"""Check config values against their annotations, and convert them to and from JSON types."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import numbers
import os
import re
import types
import typing
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, Literal

from nc_onnx.errors import ConfigError, suggest

_COLLECTIONS = (list, tuple, Sequence)
_LIST_ANNOTATION = (
    r"(typing\.optional\[|optional\[|<class ')?(\w+\.)*(list|sequence)\b[^|]*(\| none)?"
)
_SCALARS: dict[Any, Any] = {int: numbers.Integral, float: numbers.Real, str: str}


def parameters_of(cls: Any) -> dict[str, inspect.Parameter]:
    """Return a constructor's named parameters, and those of bases that its `**kwargs` reach."""
    found: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__[:-1]:
        if "__init__" in vars(base):
            own = list(inspect.signature(base.__init__).parameters.values())[1:]
            named = [p for p in own if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
            found |= {p.name: p for p in named if p.name not in found}
            if not any(p.kind is p.VAR_KEYWORD for p in own):
                break
    return found


@functools.cache
def field_types(cls: Any) -> dict[str, Any]:
    """Return the type of each field. A hand-written `__init__` may take values of any type."""
    hints = typing.get_type_hints(cls)
    declared = {f.name for f in dataclasses.fields(cls)}
    types_by_name = {}
    for name, parameter in parameters_of(cls).items():
        annotation = str(parameter.annotation).lower()
        # `list[int] | int` is how such a class announces a search space.
        only_lists = re.fullmatch(_LIST_ANNOTATION, annotation)
        holds_list = only_lists or isinstance(parameter.default, list | tuple)
        types_by_name[name] = hints[name] if name in declared else list | Any if holds_list else Any
    return types_by_name


def fields_of(config: object) -> dict[str, Any]:
    """Return the fields that a config object has, each with its type."""
    cls: type = type(config)
    return {name: hint for name, hint in field_types(cls).items() if hasattr(config, name)}


def _options(hint: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else (hint,)


def is_search_space(value: Any, hint: Any) -> bool:
    """Whether `value` lists alternatives, as opposed to being one value of a list-typed field."""
    if not isinstance(value, list):
        return False
    if any((typing.get_origin(option) or option) in _COLLECTIONS for option in _options(hint)):
        return bool(value) and all(isinstance(item, list) for item in value)
    return True


def coerce(value: Any, hint: Any) -> Any:
    """Convert `value` to the annotated type `hint`, or raise a ConfigError that says what fits."""
    options = _options(hint)
    if value is None and type(None) in options:
        return None
    problems = []
    for option in options:
        if option is not type(None):
            try:
                return _coerce_to(value, option)
            except ConfigError as problem:
                problems.append(str(problem))
    raise ConfigError(" Or: ".join(problems))


def _coerce_to(value: Any, hint: Any) -> Any:
    origin = typing.get_origin(hint) or hint
    arguments = typing.get_args(hint)
    wants_integer = hint is int or (origin is Literal and isinstance(arguments[0], int))
    if wants_integer and isinstance(value, float) and value.is_integer():
        # JSON has one kind of number, and some writers spell 8 as 8.0.
        value = int(value)
    if origin is Literal:
        return _choose(value, {str(choice): choice for choice in arguments})
    if isinstance(hint, type) and issubclass(hint, Enum):
        return _choose(value, {**{str(m.value): m for m in hint}, **hint.__members__})
    if origin in _COLLECTIONS:
        if not isinstance(value, list | tuple):
            raise ConfigError(f"expected a list, found {value!r}.")
        items = [coerce(item, arguments[0] if arguments else Any) for item in value]
        return tuple(items) if origin is tuple else items
    if origin in (dict, Mapping):
        if not isinstance(value, Mapping):
            raise ConfigError(f"expected a mapping, found {value!r}.")
        return {k: coerce(v, arguments[1] if arguments else Any) for k, v in value.items()}
    if hint is bool and not isinstance(value, bool):
        raise ConfigError(f"expected true or false, found {value!r}.")
    if hint is str and isinstance(value, Enum) and not isinstance(value, str):
        return value.name
    if hint in _SCALARS:
        if isinstance(value, bool) or not isinstance(value, _SCALARS[hint]):
            raise ConfigError(f"expected {hint.__name__}, found {value!r}.")
        return hint(value)
    return value


def _choose(value: Any, choices: dict[str, Any]) -> Any:
    # Another library's enum, such as onnxruntime's QuantType, is taken by its member's name.
    foreign = isinstance(value, Enum) and not isinstance(value, str)
    spelling = value.name if foreign else str(value)
    for name, choice in choices.items():
        if name.lower() == spelling.strip().lower():
            return choice
    raise ConfigError(f"{value!r} is not allowed. {suggest(spelling, choices)}")


def to_plain(value: Any) -> Any:
    """Convert `value` to the types that JSON has."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, numbers.Real) and not isinstance(value, int | float):
        # These are numpy's scalars.
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {key: to_plain(item) for key, item in value.items()}
    return value
