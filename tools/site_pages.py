"""A hook for MkDocs, which adds the pages that are made from the README and from the code."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import io
import re
from collections.abc import Iterable
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

import nc_onnx
from nc_onnx import cli, plugin

ROOT = Path(__file__).parent.parent
MODULES = ("tuning", "plugin", "testing", "utility")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    configs = [*nc_onnx.registered_configs().values(), nc_onnx.BaseConfig]
    configs += [plugin.LayerConfig, plugin.IntegerConfig, plugin.WeightOnlyConfig]
    pages = {
        "index.md": _from_root("README.md"),
        "changelog.md": _from_root("CHANGELOG.md"),
        "flags.md": _flags(),
        "api/configs.md": _reference("Configs", configs),
    }
    shown: list[object] = [*configs]
    for name in ("nc_onnx", *(f"nc_onnx.{each}" for each in MODULES)):
        module = importlib.import_module(name)
        exported = (getattr(module, each) for each in module.__all__)
        documented = (x for x in exported if inspect.isclass(x) or inspect.isfunction(x))
        new = [each for each in documented if each not in shown]
        pages[f"api/{name.rpartition('.')[2]}.md"] = _reference(name, new)
        shown += new
    for path, content in pages.items():
        files.append(File.generated(config, path, content=content))
    return files


def _from_root(name: str) -> str:
    """Return a page of the repository's root, with its links as seen from the manual."""
    text = (ROOT / name).read_text(encoding="utf-8")
    return text.replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md")


def _help(*command: str) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        cli.main([*command, "--help"])
    return text.getvalue()


def _flags() -> str:
    commands = re.findall(r"^    (\w+)", _help(), re.M)
    sections = (f"## nc-onnx {name}\n\n```text\n{_help(name)}```" for name in commands)
    return "\n\n".join(["# Flags", *sections])


def _reference(title: str, objects: Iterable[type]) -> str:
    """Return a page on which mkdocstrings describes each class or function."""
    entries = []
    for each in objects:
        # The algorithms' folder installs under another name, and is read from the repository.
        module = each.__module__.replace("nc_onnx_algorithms", "algorithms")
        entries.append(f"::: {module}.{each.__qualname__}")
    return "\n\n".join([f"# {title}", *entries])
