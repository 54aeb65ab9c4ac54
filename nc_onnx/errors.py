"""Every error and warning that nc_onnx raises."""

from __future__ import annotations

import contextlib
import difflib
import importlib
import numbers
from collections.abc import Iterable, Iterator
from typing import Any


class NcOnnxError(Exception):
    """Base of all our errors."""


class ConfigError(NcOnnxError, ValueError):
    """A config, option or argument is invalid."""


class ModelError(NcOnnxError, ValueError):
    """A model cannot be read, converted or run."""


class AlreadyQuantizedError(ModelError):
    """The model's weights are integers already."""


class NothingToQuantizeError(ModelError):
    """The model has no weight that the config applies to."""


class AccuracyError(ModelError):
    """The default recipe found no model that is both accurate and worth having."""


class DataError(NcOnnxError, ValueError):
    """Samples are missing, unreadable or do not fit the model."""


class MissingFileError(NcOnnxError, FileNotFoundError):
    """An input file does not exist."""


class HubError(NcOnnxError, OSError):
    """A model cannot be fetched from the Hugging Face Hub."""


class OutputError(NcOnnxError, OSError):
    """An output cannot be written."""


class MissingExtraError(NcOnnxError, ImportError):
    """A feature needs an optional dependency that is not installed."""


class PluginError(NcOnnxError, RuntimeError):
    """A plugin failed to load or broke its contract."""


class NcOnnxWarning(UserWarning):
    """Something the caller should know about an otherwise usable result."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence for an error message, which offers the nearest choice or lists some.

    Args:
        word: What the user wrote.
        choices: What they may have meant.
    """
    by_lowercase = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lowercase, n=1)
    # A number that is spelt like another is not near it.
    if nearest and not word.isdecimal():
        return f"Did you mean {by_lowercase[nearest[0]]!r}?"
    names = list(by_lowercase.values())
    more = ", ..." if len(names) > 16 else ""
    return f"Choose from: {', '.join(names[:16])}{more}." if names else "There are none to choose."


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ConfigError(f"Unknown {name} {value!r}. {suggest(str(value), choices)}")


def check_positive(
    name: str, value: Any, kind: type = numbers.Integral, *, or_zero: bool = False
) -> None:
    number: Any = value
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    if not is_number or not (number >= 0 if or_zero else number > 0):
        noun = ("whole number" if kind is numbers.Integral else "number") + " or 0" * or_zero
        raise ConfigError(f"{name} must be a positive {noun}, not {value!r}.")


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """An optional dependency's module."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs the {extra} extra ({error}): pip install 'nc-onnx[{extra}]'."
        ) from error


@contextlib.contextmanager
def naming(origin: object, kind: type[NcOnnxError]) -> Iterator[None]:
    """Say, in front of each error of that kind, where it arose."""
    try:
        yield
    except kind as error:
        raise kind(f"{origin}: {error}") from error.__cause__
