"""The settings files that lie with a model, as in a Hugging Face repository."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nc_onnx.errors import DataError
from nc_onnx.files import read_text

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "vocab.json",
    "vocab.txt",
)


class ModelFiles:
    """Finds the JSON files that describe a model, and reads each of them once.

    Such a file lies beside the model, or one folder up if the model is in a folder called `onnx`.
    A tokenizer often serves several models, so its files may be one folder up in any case. In a
    diffusers pipeline, that of `text_encoder_2` lies in `tokenizer_2`.

    Args:
        model_path: The model's file, or "" for a model that exists only in memory.
    """

    def __init__(self, model_path: str | Path = "") -> None:
        self._folders = Path(model_path).parents[:2] if model_path else ()
        self._tokenizer_folders = tuple(self._folders)
        if self._folders and (own := self._folders[0]).name.startswith("text_encoder"):
            sibling = own.with_name(own.name.replace("text_encoder", "tokenizer", 1))
            self._tokenizer_folders = (own, sibling, *self._folders[1:])
        self._settings: dict[str, dict[str, Any]] = {}

    def find(self, name: str) -> Path | None:
        """Return the path of the model's file called `name`, or None if it has none."""
        folders = self._folders
        if name in _TOKENIZER_FILES:
            folders = self._tokenizer_folders
        elif folders and folders[0].name.lower() != "onnx":
            folders = folders[:1]
        return next((folder / name for folder in folders if (folder / name).is_file()), None)

    @property
    def shares_tokenizer(self) -> bool:
        """Whether the tokenizer's files lie one folder up, where they may be another model's."""
        if not self._folders or self._folders[0].name.lower() == "onnx":
            return False
        above = self._folders[1:]
        found = filter(None, map(self.find, _TOKENIZER_FILES))
        return any(file.parent in above for file in found)

    def settings(self, name: str) -> dict[str, Any]:
        """Return the content of the model's file called `name`, or nothing if it has none."""
        if name not in self._settings:
            self._settings[name] = read_settings(self.find(name))
        return self._settings[name]

    def with_tokenizer(self, file: Path, settings: dict[str, Any]) -> ModelFiles:
        """Return the same files, but with a tokenizer that may lie elsewhere.

        Args:
            file: That tokenizer's file. Its other settings are sought beside it.
            settings: The content of `file`.
        """
        files = copy.copy(self)
        files._tokenizer_folders = (file.parent,)
        files._settings = {"tokenizer.json": settings}
        return files


def read_settings(file: Path | None) -> dict[str, Any]:
    """Return the JSON object in `file`. It is empty if there is no such file or no object."""
    if file is None or not file.is_file():
        return {}
    text = read_text(file)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{file} is not valid JSON: {error}. Mend or remove it.") from None
    return content if isinstance(content, dict) else {}


def generation_settings(folders: Iterable[Path]) -> dict[str, Any]:
    """Return the settings for generation, where `generation_config.json` overrides `config.json`.

    Args:
        folders: The folders that may hold those files. Later ones override earlier ones.
    """
    settings: dict[str, Any] = {}
    for folder in folders:
        for name in ("config.json", "generation_config.json"):
            found = read_settings(folder / name)
            settings |= {key: value for key, value in found.items() if value is not None}
    return settings
