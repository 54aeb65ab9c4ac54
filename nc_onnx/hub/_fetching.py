"""Choose the files of a repository that make up a model, and bring them to this machine."""

from __future__ import annotations

import mmap
import os
import posixpath
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from nc_onnx.errors import HubError, ModelError, suggest
from nc_onnx.hub._address import Address
from nc_onnx.hub._companions import fetch_companions
from nc_onnx.hub._exporting import exported, has_checkpoint
from nc_onnx.hub._repository import Repository
from nc_onnx.hub._variants import find_variants, is_named_quantized, merged_halves

# An application has a few models. A repository with more is a collection, of many gigabytes.
_MOST_MODELS = 16
# A tensor's entry "location", as protobuf stores it, up to the length of the file's name.
_LOCATION = re.compile(rb"\n\x08location\x12([\x00-\x7f]|[\x80-\xff][\x01-\x7f])")


@dataclass(frozen=True)
class Fetched:
    """A repository's models, on this machine. Names are paths within `folder`."""

    folder: Path
    #: The files that count. The cache may hold more of the repository, from other downloads.
    files: tuple[str, ...]
    #: The variants that were not fetched, each with the name of its float model.
    variants: dict[str, str]
    #: The other files that were not fetched.
    others: tuple[str, ...] = ()


def fetch(text: str) -> Fetched:
    """Download the float models at an address, with their data and what loaders need beside them.

    A repository that has a checkpoint and no float ONNX model is exported.

    Args:
        text: `hf://ORG/NAME[/PATH][@REVISION]`.
    """
    address = Address.parse(text)
    repository = Repository(address)
    available = [name for name in repository.files if _is_model(name)]
    named = [name for name in available if PurePosixPath(name).is_relative_to(address.path)]
    variants = find_variants(named)
    models = [name for name in named if name not in variants]
    models = sorted(set(models).difference(merged_halves(models)))
    if not address.path and has_checkpoint(repository) and all(map(is_named_quantized, models)):
        folder = exported(repository)
        files = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
        return Fetched(folder, tuple(sorted(file.as_posix() for file in files)), {})
    _check_choice(address, models, available)

    repository.download(models)
    data = [name for model in models for name in _data_files(repository, model)]
    repository.download(data)
    wanted = {*models, *data, *fetch_companions(repository, models)}

    root = posixpath.dirname(address.path) if address.is_file else address.path

    def within(names: Collection[str]) -> tuple[str, ...]:
        inside = (name for name in sorted(names) if PurePosixPath(name).is_relative_to(root))
        return tuple(posixpath.relpath(name, root or ".") for name in inside)

    return Fetched(
        repository.snapshot / root,
        within(wanted),
        {within([name])[0]: within([source])[0] for name, source in variants.items()},
        within(set(repository.files) - wanted - set(variants)),
    )


def fetch_file(text: str) -> Path:
    """Download the one float model at an address, as `fetch` does, and return its file."""
    fetched = fetch(text)
    models = list(filter(_is_model, fetched.files))
    if len(models) > 1:
        raise ModelError(
            f"One model is needed here, and {text} has {len(models)}. Give one of their files, "
            f"such as {fetched.folder / models[0]}."
        )
    return fetched.folder / models[0]


def _is_model(name: str) -> bool:
    is_hidden = any(part.startswith(".") for part in name.split("/"))
    return name.lower().endswith(".onnx") and not is_hidden


def _check_choice(address: Address, models: list[str], available: list[str]) -> None:
    """Refuse an address that names no model, or a whole collection, before any is downloaded."""
    if not available:
        place = f"at {address.path}" if address.path else "and no checkpoint that can be exported"
        raise HubError(
            f"{address.repository} has no .onnx file {place}. An export takes a repository of "
            "transformers or timm, with config.json and the weights at its top. Export any other "
            "yourself, as with `optimum-cli export onnx`, and give that folder."
        )
    if not models:
        raise HubError(
            f"{address.repository} has no .onnx file at {address.path}. "
            + suggest(address.path, available)
        )
    if len(models) > _MOST_MODELS:
        raise HubError(
            f"{address} holds {len(models)} models, and at most {_MOST_MODELS} are fetched at "
            f"once. Name a folder or a file in it, as in hf://{address.repository}/{models[0]}."
        )


def _data_files(repository: Repository, model: str) -> list[str]:
    """Return the repository's files that hold the external data of a downloaded model."""
    folder = posixpath.dirname(model)
    locations = _locations(repository.snapshot / model)
    names = {posixpath.normpath(posixpath.join(folder, location)) for location in locations}
    return sorted(names.intersection(repository.files))


def _locations(model: Path) -> Iterator[str]:
    """Yield the file names that a model's tensors refer to.

    A search of the bytes spares parsing up to 2 GB of weights that are about to be read anyway.
    """
    if not model.stat().st_size:  # An empty file cannot be mapped. Loading it will say so.
        return
    with open(model, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        spans = [(match.end(), match[1]) for match in _LOCATION.finditer(data)]
        for start, varint in spans:
            length = sum((byte & 0x7F) << (7 * place) for place, byte in enumerate(varint))
            yield os.fsdecode(data[start : start + length])
