"""The address of a model on the Hugging Face Hub."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TypeGuard

from nc_onnx.errors import ConfigError

_PREFIX = "hf://"
# The revision comes last, because the name of a branch may hold slashes, as "refs/pr/1" does.
_FORM = re.compile(
    r"hf://(?P<repository>\w[\w.-]*/\w[\w.-]*)(?P<path>(/[^/@]+)*)/?(@(?P<revision>\S+))?", re.ASCII
)


def is_address(model: object) -> TypeGuard[str]:
    """Return whether a model is given as `hf://...`. A path object never is."""
    return isinstance(model, str) and model.startswith(_PREFIX)


def likely_address(text: str) -> str | None:
    """Return the address that was probably meant, if `text` is a repository's name or its page."""
    address = _PREFIX + text.removeprefix("https://huggingface.co/")
    match = _FORM.fullmatch(address)
    return address if match and not match["path"] and ".onnx" not in text.lower() else None


@dataclass(frozen=True)
class Address:
    """The parts of `hf://ORG/NAME[/PATH][@REVISION]`."""

    #: "ORG/NAME".
    repository: str
    #: A folder or an .onnx file in the repository, or "" for all of it.
    path: str
    #: A branch, a tag or a commit. None means the main branch.
    revision: str | None

    @classmethod
    def parse(cls, text: str) -> Address:
        """Read an address, or raise ConfigError. This needs no network."""
        match = _FORM.fullmatch(text)
        if match is None or ".." in re.split("[/@]", text):
            raise ConfigError(
                f"{text!r} is no address of a model. Write hf://ORG/NAME[/PATH][@REVISION], "
                "as in hf://Xenova/all-MiniLM-L6-v2."
            )
        return cls(match["repository"], match["path"].lstrip("/"), match["revision"])

    @property
    def is_file(self) -> bool:
        """Whether the address names one model's file, and not a folder."""
        return self.path.lower().endswith(".onnx")

    @property
    def name(self) -> str:
        """A name for the result: the repository's own, with the parts of the path."""
        path = self.path[: -len(".onnx")] if self.is_file else self.path
        return "_".join(filter(None, [self.repository.split("/")[1], *path.split("/")]))

    def __str__(self) -> str:
        path = f"/{self.path}" if self.path else ""
        revision = f"@{self.revision}" if self.revision else ""
        return f"{_PREFIX}{self.repository}{path}{revision}"
