"""Read a job file: settings, a list of models, and a batch."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from nc_onnx.cli.options import described_data
from nc_onnx.cli.recipe import build_recipe
from nc_onnx.cli.tasks import Task, find_models, model_at, name_outputs
from nc_onnx.config import as_config, coerce
from nc_onnx.errors import ConfigError, naming, suggest
from nc_onnx.files import DOCUMENT_SUFFIXES, read_document, upgraded
from nc_onnx.ops.targets import get_target

#: What the top level sets for all, and each model or the batch for itself.
_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("bits", "group_size", "min_elements", "kv_cache_bits"), int),
    **dict.fromkeys(("method", "format", "target", "data"), str),
    **dict.fromkeys(("per_channel", "verify", "skip_existing", "continue_on_error"), bool),
    **dict.fromkeys(("algo", "exclude"), str | list[str]),
    "last_logits": bool,
    "recipe": dict,
    **dict.fromkeys(("pixels", "tokenizer"), str),
    **dict.fromkeys(("mean", "std"), float | list[float]),
    **dict.fromkeys(("max_length", "batch_size", "sampling_rate"), int),
    "resize": int | list[int],
    **dict.fromkeys(("max_value", "max_seconds"), float),
    **dict.fromkeys(("field", "pair_field"), int | str),
    "set": dict,
}
_TOP = {**_SETTINGS, "version": int, "models": list, "batch": dict}


def read_job(path: Path) -> list[Task]:
    """Return the checked tasks of the job file `path`. Relative paths start at its folder."""
    with naming(path, ConfigError):
        if path.suffix.lower() not in DOCUMENT_SUFFIXES:
            raise ConfigError("a job file's name ends in .toml, .yaml, .yml or .json.")
        document = read_document(path)
        if isinstance(document, dict) and isinstance(document.get("version"), int | float):
            document = upgraded(document, "a job file", ConfigError)
        top = _checked(document, _TOP, "the top level")
        tasks = []
        for number, item in enumerate(top.get("models", ()), 1):
            entry = _entry(item, f"model {number}", "input", "output")
            tasks.append(_task({**top, **entry}, path.parent, entry["input"], entry["output"]))
        if "batch" in top:
            entry = _entry(top["batch"], "batch", "input_dir", "output_dir")
            task = _task({**top, **entry}, path.parent, entry["input_dir"], entry["output_dir"])
            models = find_models(entry["input_dir"], path.parent)
            outputs = name_outputs(models, task.output, task.config)
            tasks.extend(replace(task, input=m, output=output) for m, output in outputs.items())
        if not tasks:
            raise ConfigError("there is nothing to do. List models, or describe a batch.")
    return tasks


def _checked(table: Any, schema: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Return a table's values in the types that `schema` gives its keys, and refuse other keys."""
    if not isinstance(table, dict):
        raise ConfigError(f"{where} must hold keys and values, not {table!r:.40}.")
    values = {}
    for key, value in table.items():
        if key not in schema:
            raise ConfigError(f"{where} has the unknown key {key!r}. {suggest(str(key), schema)}")
        if value is None and key not in ("models", "batch"):
            raise ConfigError(f"{key} in {where} has no value. Give it one, or remove it.")
        if value is not None:
            with naming(f"{key} in {where}", ConfigError):
                values[key] = coerce(value, schema[key])
    return values


def _entry(table: Any, where: str, *paths: str) -> dict[str, Any]:
    entry = _checked(table, {**dict.fromkeys(paths, str), **_SETTINGS}, where)
    for key in paths:
        if not entry.get(key) or "\0" in entry[key]:
            raise ConfigError(f"{where} needs a path as its {key!r}.")
        entry[key] = os.path.expanduser(entry[key])
    return entry


def _data(settings: Mapping[str, Any], base: Path) -> Any:
    """Return the data that a task's settings describe. Its paths start at `base`."""
    data = settings.get("data")
    if data is not None and data.lower() not in ("random", "generated", "none"):
        data = base / os.path.expanduser(data)
    options = dict(settings)
    if "tokenizer" in options:
        options["tokenizer"] = base / os.path.expanduser(options["tokenizer"])
    return described_data(data, options)


def _task(settings: dict[str, Any], base: Path, source: str, destination: str) -> Task:
    lists = {key: [v] for key in ("algo", "exclude") if isinstance(v := settings.get(key), str)}
    recipe = as_config(settings["recipe"]) if "recipe" in settings else None
    return Task(
        model_at(source, base),
        base / destination,
        build_recipe({**settings, **lists}, recipe, settings.get("set", {})),
        get_target(settings.get("target", "cpu")).name,
        _data(settings, base),
        settings.get("verify", True),
        settings.get("skip_existing", False),
        settings.get("continue_on_error", False),
    )
