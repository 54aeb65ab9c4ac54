"""Opening inputs: text, and documents in JSON, TOML or YAML."""

from __future__ import annotations

import json
import os
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nc_onnx.errors import ConfigError, DataError, MissingFileError, NcOnnxError, import_extra
from nc_onnx.files._guard import INPUT, current_guard
from nc_onnx.files._writing import PathLike, expanded, is_url, reason

# File managers leave the first three in any folder, and file systems the others at their root.
_LITTER = (
    ".ds_store",
    "thumbs.db",
    "desktop.ini",
    "lost+found",
    "system volume information",
    "$recycle.bin",
    ".fseventsd",
    ".spotlight-v100",
    ".temporaryitems",
    ".trashes",
)
DOCUMENT_SUFFIXES = (".toml", ".yaml", ".yml", ".json")
# PyYAML follows YAML 1.1, where 1e-2 and 1.0e2 are text.
_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")


def existing(path: PathLike, what: str = "file", role: str = INPUT) -> Path:
    """The path of an input, which must be there, and which the run will then not overwrite."""
    found = expanded(path)
    if not os.fspath(path) or not os.path.exists(found):
        remedy = "Download it, and give its path" if is_url(path) else "Check the path"
        raise MissingFileError(f"The {what} {os.fspath(path)!r} does not exist. {remedy}.")
    current_guard().reads(found, role=role)
    return found


def read_text(path: PathLike, role: str = INPUT) -> str:
    """A UTF-8 file's text, without its BOM and with "\\n" line ends."""
    file = existing(path, role=role)
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(
            f"{os.fspath(path)} is not UTF-8 text (byte {error.start}). Save it as UTF-8."
        ) from None
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot read {os.fspath(path)}: {reason(error)}.") from error


def parse_json(text: str) -> Any:
    """JSON that a person wrote. Two values for a key are a ValueError: `json` keeps the last."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for key, value in pairs:
            if key in table and table[key] != value:
                raise ValueError(f"the key {key!r} is given two values")
            table[key] = value
        return table

    return json.loads(text, object_pairs_hook=unique)


def read_document(path: PathLike) -> Any:
    """The content of a TOML or YAML file, and under any other suffix of a JSON file."""
    text = read_text(path)
    suffix = Path(path).suffix.lower()
    parse: Callable[[str], Any]
    name = "JSON"
    parse = parse_json
    if suffix in (".yaml", ".yml"):
        name = "YAML"
        parse = _parse_yaml
    elif suffix == ".toml" and not text.startswith("{"):  # We write JSON, whatever the name.
        name = "TOML"
        parse = tomllib.loads
    try:
        return parse(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"This is not valid {name}: {error}") from None


def _parse_yaml(text: str) -> Any:
    import_extra("yaml", "yaml", "A YAML file")
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
            # PyYAML would silently keep the last of two equal keys.
            seen = set()
            for key, _ in node.value:
                if isinstance(key, yaml.ScalarNode) and key.value in seen:
                    raise ValueError(f"line {key.start_mark.line + 1} repeats {key.value!r}.")
                seen.add(key.value if isinstance(key, yaml.ScalarNode) else None)
            return super().construct_mapping(node, deep)

    Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+.0123456789"))
    try:
        return yaml.load(text, Loader)
    except yaml.YAMLError as error:
        raise ValueError(error) from None


def upgraded(
    document: Any,
    noun: str,
    error: type[NcOnnxError],
    migrations: Sequence[Callable[[dict[str, Any]], dict[str, Any]]] = (),
) -> dict[str, Any]:
    """A stored document in the newest format, without its version.

    `migrations[n]` takes a document from version n + 1 to the next.
    """
    version = document.get("version") if isinstance(document, Mapping) else None
    known = [str(number + 1) for number in range(len(migrations) + 1)]
    if (spelling := str(version).removesuffix(".0")) not in known:
        raise error(
            f"This is not {noun} of format version {' or '.join(known)}: it has "
            + ("no version." if version is None else f"version {version!r}. Upgrade nc-onnx.")
        )
    content = {key: value for key, value in document.items() if key != "version"}
    for migrate in migrations[known.index(spelling) :]:
        content = migrate(content)
    return content


def is_system_litter(name: str) -> bool:
    """Whether an entry of this name is one that the operating system leaves in a folder."""
    return name.lower() in _LITTER or name.startswith("._")
