"""The one check that a run's outputs replace neither its inputs nor each other."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

from nc_onnx.errors import OutputError
from nc_onnx.files._signals import cleaning_up
from nc_onnx.files._writing import PathLike, check_writable, real_path

INPUT = "input"
_Product = TypeVar("_Product")


@dataclass
class Guard:
    """Gives each file of a run one role, such as "input", "model" or "report".

    A file may be written again in its own role. Results keep the guard of their run, for `save`.
    """

    _roles: dict[str, str] = field(default_factory=dict)
    _inputs: set[str] = field(default_factory=set)
    #: Outputs that are still to be written. Reading a finished one loses nothing.
    _pending: set[str] = field(default_factory=set)

    def reads(self, *paths: PathLike, role: str = INPUT) -> None:
        """Note inputs. One with another role than "input" may be updated in that role."""
        outputs = {_identity(name): name for name in self._pending if self._roles[name] != role}
        for name in map(_real, paths):
            if outputs and (output := outputs.get(_identity(name))):
                raise _clash(self._roles[output], output, INPUT, name)
            if self._roles.setdefault(name, role) == role:
                self._inputs.add(name)

    def will_write(self, role: str, *paths: PathLike) -> None:
        """Raise OutputError now if an output is unwritable, or is a file with another role."""
        for path in paths:
            check_writable(path)
        outputs: dict[Hashable, str] = {}
        for name in map(_real, paths):
            if _identity(name) in outputs:
                raise OutputError(f"Two results would both be written to {name}. Name them apart.")
            outputs[_identity(name)] = name
        # What does not exist has no other name, and a run may have read a great many files.
        names = self._roles if any(map(os.path.exists, outputs.values())) else self._pending
        for other in list(names):
            output = self._roles[other] != role and outputs.get(_identity(other))
            if output and (other in self._pending or os.path.exists(other)):
                raise _clash(role, output, self._roles[other], other)
        self._roles.update(dict.fromkeys(outputs.values(), role))
        self._pending.update(outputs.values())

    @contextlib.contextmanager
    def writing(self, role: str, path: PathLike) -> Iterator[None]:
        """Check an output, for the block to write."""
        self.will_write(role, path)
        try:
            yield
        finally:
            self._pending.discard(_real(path))

    def wrote(self, role: str, path: PathLike) -> None:
        """Note a file whose name was not known beforehand, and which replaced no other."""
        self._roles.setdefault(_real(path), role)

    def adopt(self, product: _Product) -> _Product:
        """Have something that the run made saved through this guard: see `guard_of`."""
        vars(product)["_guard"] = self
        return product

    def is_input(self, path: PathLike) -> bool:
        return _identity(_real(path)) in map(_identity, self._inputs)


_active: ContextVar[Guard | None] = ContextVar("nc_onnx_guard", default=None)


def current_guard() -> Guard:
    """That of the run in progress, or else a new one."""
    return _active.get() or Guard()


def guard_of(product: object) -> Guard:
    """That of the run that made it, or else a new one."""
    return getattr(product, "_guard", None) or Guard()


@contextlib.contextmanager
def guarded(**outputs: PathLike | None) -> Iterator[Guard]:
    """A run with these outputs, by role. Every file that is opened for it counts as an input.

    A run inside another respects that one's files, and does not add to them.
    """
    outer = current_guard()
    guard = Guard(dict(outer._roles), set(outer._inputs), set(outer._pending))
    for role, path in outputs.items():
        if path is not None:
            guard.will_write(role, path)
    token = _active.set(guard)
    try:
        with cleaning_up():
            yield guard
    finally:
        _active.reset(token)


@contextlib.contextmanager
def resuming(guard: Guard) -> Iterator[None]:
    """Respect the files of a run that has ended, for a block that saves one of its results."""
    token = _active.set(guard)
    try:
        with guarded():
            yield
    finally:
        _active.reset(token)


def _real(path: PathLike) -> str:
    # realpath also sees through "missing/../model.onnx", whose folder a write would create.
    return str(real_path(path))


def _identity(name: str) -> Hashable:
    """Equal for hard links, and for spellings that the file system does not tell apart."""
    try:
        status = os.stat(name)
    except OSError:
        return os.path.normcase(name)
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.normcase(name)


def _clash(role: str, output: str, other_role: str, other: str) -> OutputError:
    where = f"{other}" if output == other else f"{other}, which is also {output}"
    return OutputError(f"The {role} would overwrite the {other_role} {where}. Choose another path.")
