"""Where a run's files lie, and the facts that its results depend on."""

from __future__ import annotations

import ast
import hashlib
import importlib.metadata
import json
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).absolute().parent.parent
#: Parts of the package that no job runs.
UNUSED_SOURCE = ("nc_onnx/cli/", "nc_onnx/compat/")
NOT_INSTALLED = "not installed"


class Folders(NamedTuple):
    #: The samples, laid out as docs/benchmarks.md says.
    data: Path
    #: The float models, and all that the jobs write.
    zoo: Path
    #: The environments of the tools that need torch, and onnxruntime-web.
    build: Path

    def python(self, environment: str) -> Path:
        if not environment:
            return Path(sys.executable)
        return self.build / f"{environment}-venv" / "bin" / "python"


@cache
def version(folders: Folders, package: str, environment: str = "") -> str:
    if package == "onnxruntime-web":
        manifest = folders.build / "node_modules" / package / "package.json"
        return json.loads(manifest.read_bytes())["version"] if manifest.exists() else NOT_INSTALLED
    path = sys.path
    if environment:
        path = list(map(str, folders.python(environment).parents[1].glob("lib/*/site-packages")))
    found = importlib.metadata.distributions(name=package, path=path)
    return next((each.version for each in found), NOT_INSTALLED)


@cache
def processor() -> str:
    """Name the processor. Virtual machines hide its full name, so its numbers count too."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    facts = {key.strip(): value.strip() for key, _, value in (n.partition(":") for n in lines)}
    has_vnni = "vnni" in facts["flags"]
    numbers = f"family {facts['cpu family']}, model {facts['model']}"
    return f"{facts['model name']} ({numbers}, {'with' if has_vnni else 'no'} VNNI)"


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(p).digest() for p in parts)).hexdigest()[:12]


def _files(path: Path) -> list[Path]:
    return sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]


@cache
def fingerprint(*paths: Path) -> str:
    """Tell files or folders apart by sizes and first bytes, since the models take gigabytes."""
    parts = []
    for file in (file for path in paths for file in _files(path)):
        if not file.exists():
            return NOT_INSTALLED
        with file.open("rb") as stream:
            parts.append(f"{file.name} {file.stat().st_size}".encode() + stream.read(1 << 16))
    return _digest(parts)


@cache
def _without_prose(source: bytes) -> bytes:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        is_documented = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
        if is_documented and ast.get_docstring(node) is not None:
            del node.body[0]
    return ast.dump(tree).encode()


def source_hash(root: Path = ROOT) -> str:
    """Hash our code and its tables. Comments, docstrings and layout do not count."""
    parts = []
    for file in _files(root / "nc_onnx") + _files(root / "algorithms"):
        name = file.relative_to(root).as_posix()
        if file.suffix in (".py", ".json") and not name.startswith(UNUSED_SOURCE):
            content = file.read_bytes()
            parts += [name.encode(), _without_prose(content) if file.suffix == ".py" else content]
    return _digest(parts)
