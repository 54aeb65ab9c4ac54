"""The settings of a transformers processor, for images or for sound, and the checks on them."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from nc_onnx.errors import DataError
from nc_onnx.interface.model_files import ModelFiles

Settings = Mapping[str, Any]

_CLASS_KEYS = ("image_processor_type", "feature_extractor_type")
_DESCRIPTIVE_KEYS = (*_CLASS_KEYS, "processor_class", "transformers_version")


def stated_settings(files: ModelFiles, *parts: str) -> tuple[Path, Settings] | None:
    """Return the file that describes a model's preprocessing and its settings, if there is one.

    Args:
        files: The files that lie with the model.
        parts: The keys under which `processor_config.json` may hold the settings. A processor with
            several parts, such as one for images and one for text, keeps them all in that file.
    """
    name = "processor_config.json"
    nested = (files.settings(name).get(part) for part in parts)
    stated = next((table for table in nested if isinstance(table, dict)), None)
    if stated is None:
        name = "preprocessor_config.json"
        stated = files.settings(name)
    file = files.find(name)
    if file is None:
        return None
    # Keys with an underscore in front are transformers' own notes.
    public = {key: value for key, value in stated.items() if not key.startswith("_")}
    return file, {key: value for key, value in public.items() if value is not None}


def class_name(stated: Settings) -> str:
    """Return the class of transformers that the `stated` settings name, or "" if they name none."""
    return str(next((stated[key] for key in _CLASS_KEYS if key in stated), ""))


def unknown_class(name: str) -> DataError:
    """Return the error for a processor called `name`, which may take steps that no file shows."""
    return DataError(f"the steps of {name} are not known to nc_onnx.")


def refuse_unknown_keys(stated: Settings, known: Collection[str]) -> None:
    """Refuse any of the `stated` settings that could be a step, unless its key is `known`."""
    for key, value in stated.items():
        is_known = key in known or key in _DESCRIPTIVE_KEYS
        if not is_known and value is not False:
            raise DataError(f"the setting {key!r} is not known to nc_onnx.")


def numbers(
    settings: Settings, key: str, *, is_positive: bool = False, most: int = 4
) -> tuple[float, ...]:
    """Return the setting `key`, which is a number or a list of up to `most` numbers."""
    value: Any = settings.get(key)
    found = tuple(value) if isinstance(value, list | tuple) else (value,)
    lowest = 0 if is_positive else -math.inf
    are_valid = all(isinstance(x, int | float) and lowest < x < math.inf for x in found)
    if not are_valid or not 0 < len(found) <= most:
        raise wrong_value(settings, key)
    return found


def number(settings: Settings, key: str, *, is_positive: bool = False) -> float:
    """Return the setting `key`, which is one number."""
    return numbers(settings, key, is_positive=is_positive, most=1)[0]


def count(settings: Settings, key: str, most: int) -> int:
    """Return the setting `key`, which is a whole number from 1 to `most`."""
    value = number(settings, key, is_positive=True)
    if value != int(value) or value > most:
        raise wrong_value(settings, key)
    return int(value)


def wrong_value(settings: Settings, key: str) -> DataError:
    """Return the error for the setting `key`, which is missing from `settings` or unusable."""
    if key not in settings:
        return DataError(f"it gives no {key!r}.")
    return DataError(f"the value {settings[key]!r:.60} of {key!r} is not understood.")
