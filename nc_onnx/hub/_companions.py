"""The files of a repository that loaders read beside a model: settings, tokenizers and the like."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection
from pathlib import PurePosixPath

from nc_onnx.errors import NcOnnxError
from nc_onnx.files import read_document
from nc_onnx.hub._repository import Repository

# Settings, vocabularies and chat templates, and the card and the licence, which go with any copy.
# Code is never among them.
_COMPANION = re.compile(
    r".+\.(json|txt|jinja|model|spm|tiktoken|codes)|readme\.md|(licen[cs]e|notice)(\.md)?"
)
# What training and other formats leave among those.
_LEFTOVER = re.compile(
    r".*(\.index|results|trainer_state|data_config|quantize_config)\.json|requirements\.txt"
)
# A checkpoint of torch, whole or in shards with their index. The first format holds no code.
_CHECKPOINTS = (
    re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"),
    re.compile(r"pytorch_model(-\d+-of-\d+)?\.bin(\.index\.json)?"),
)


def fetch_companions(repository: Repository, models: Collection[str]) -> list[str]:
    """Download what loaders need beside some models, and return those files' names.

    Args:
        repository: Where the files are.
        models: The paths of the models' files in it.
    """
    folders = {str(parent) for name in models for parent in PurePosixPath(name).parents}
    names = _companions_in(repository, folders | {"additional_chat_templates"})
    repository.download(names)
    modules = {path for name in names for path in _listed_modules(repository, name)} - folders
    more = _companions_in(repository, modules)
    if any(posixpath.basename(name) == "modules.json" for name in names):
        # sentence-transformers runs a module such as 2_Dense in torch, after the ONNX model.
        more += [name for module in sorted(modules) for name in checkpoint_in(repository, module)]
    repository.download(more)
    return names + more


def checkpoint_in(repository: Repository, folder: str) -> list[str]:
    """Return the files of the checkpoint in a folder of the repository, in one format only."""
    paths = [path for path in map(PurePosixPath, repository.files) if str(path.parent) == folder]
    found = ([str(path) for path in paths if form.fullmatch(path.name)] for form in _CHECKPOINTS)
    return next(filter(None, found), [])


def _companions_in(repository: Repository, folders: Collection[str]) -> list[str]:
    paths = (path for path in map(PurePosixPath, repository.files) if str(path.parent) in folders)
    return [
        str(path)
        for path in paths
        if _COMPANION.fullmatch(path.name.lower()) and not _LEFTOVER.fullmatch(path.name.lower())
    ]


def _listed_modules(repository: Repository, name: str) -> list[str]:
    """Return the subfolders that a file lists, if it is an index of a pipeline's modules."""
    path = PurePosixPath(name)
    try:
        if path.name == "modules.json":
            modules = read_document(repository.snapshot / name)
            return [str(path.parent / module["path"]) for module in modules]
        if path.name == "model_index.json":
            return [str(path.parent / key) for key in read_document(repository.snapshot / name)]
    except (NcOnnxError, KeyError, TypeError):  # It is another tool's file of that name.
        pass
    return []
