"""Make an output folder load in transformers.js, which goes by file names and by `config.json`.

It reads `onnx/NAME<suffix>.onnx`, where the suffix stands for a `dtype`. That is the caller's, or
else the config's, or else "q8" on WebAssembly and "fp32" elsewhere. In a browser it fetches
external data only as `NAME<suffix>.onnx_data`, `..._data_1` and so on, as the config counts them.
"""

from __future__ import annotations

import copy
import json
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nc_onnx.errors import DataError
from nc_onnx.interface.model_files import read_settings
from nc_onnx.run.data_files import chunks_of, link_model
from nc_onnx.run.folder import Folder

#: A browser holds each chunk in one ArrayBuffer, and Chrome allocates none of 2 GiB or more.
CHUNK_BYTES = 2 * 10**9
_CONFIG = "config.json"
_SECTION = "transformers.js_config"
_CHUNKS = "use_external_data_format"
_Q8_SUFFIX = "_quantized"
_SUFFIX = re.compile(r"_(fp16|u?int8|quantized|q[124](f16)?|bnb4)$")


@dataclass(frozen=True)
class JsNames:
    """The names under which transformers.js will look for a folder's models."""

    #: The models that it can reach.
    models: tuple[str, ...]
    #: The files that it reads for "q8", each with the model that is to stand there too.
    aliases: dict[str, str]
    #: The content of the input's `config.json`.
    config: dict[str, Any]

    def finish(self, draft: Path) -> None:
        """Add the aliases to a finished folder, and correct its config where that would mislead."""
        for alias, model in self.aliases.items():
            link_model(draft / model, draft / alias)
        files = [draft / name for name in (*self.models, *self.aliases)]
        config = copy.deepcopy(self.config)
        section = config.get(_SECTION) or {}
        by_device = (section.get("device_config") or {}).values()

        # Without a dtype, each device takes its own default. With aliases, all of them are there.
        dtypes = dict(_split(draft / name) for name in sorted(self.models, reverse=True))
        for settings in (section, *by_device):
            settings.pop("dtype", None)
        if not self.aliases:
            section["dtype"] = "fp32" if set(dtypes.values()) == {"fp32"} else dtypes

        for settings in (section, *by_device):
            settings.pop(_CHUNKS, None)
        if counts := {file.name: count for file in files if (count := len(chunks_of(file)))}:
            section[_CHUNKS] = counts

        if section:
            config[_SECTION] = section
        if config != self.config:
            # The copy has the input's mode, which may not allow writing.
            mode = (draft / _CONFIG).stat().st_mode
            (draft / _CONFIG).unlink()
            (draft / _CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
            (draft / _CONFIG).chmod(mode)


def js_names(folder: Folder, *, is_for_web: bool) -> JsNames | None:
    """Return the names that transformers.js needs, or None for a folder that it cannot load.

    Args:
        folder: The input folder, with its variants set aside.
        is_for_web: Whether the target is the browser, where "q8" is the usual choice. The result
            also takes that name if the input had it, so that a program which asks for it goes on.
    """
    try:
        config = read_settings(folder.path / _CONFIG) if _CONFIG in folder.files else {}
    except DataError:
        return None
    if not _is_well_formed(config) or not ("model_type" in config or _SECTION in config):
        return None
    models = [name for name in folder.models if posixpath.dirname(name) == "onnx"]
    if not models and (is_for_web or _SECTION in config):  # The caller then passes subfolder: "".
        models = [name for name in folder.models if "/" not in name]
    if not models:
        return None
    aliases = {alias_of(name): name for name in models}
    is_wanted = is_for_web or any(alias in folder.skipped for alias in aliases)
    is_plain = all(_split(Path(name))[1] == "fp32" for name in models)
    return JsNames(tuple(models), aliases if is_wanted and is_plain else {}, config)


def alias_of(model: str) -> str:
    """Return the name under which transformers.js looks for a model with the dtype "q8"."""
    stem, extension = posixpath.splitext(model)
    return f"{stem}{_Q8_SUFFIX}{extension}"


def _split(model: Path) -> tuple[str, str]:
    """Return a file's name as transformers.js knows it, and the dtype that selects the file."""
    match = _SUFFIX.search(model.stem)
    if match is None:
        return model.stem, "fp32"
    return model.stem[: match.start()], "q8" if match[0] == _Q8_SUFFIX else match[1]


def _is_well_formed(config: dict[str, Any]) -> bool:
    section = config.get(_SECTION) or {}
    by_device = (section.get("device_config") or {}) if isinstance(section, dict) else None
    return isinstance(by_device, dict) and all(isinstance(x, dict) for x in by_device.values())
