"""Record the installed release: python -m tests.released.freeze [REPOSITORY]"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import nc_onnx
from tests.released import commands, examples, names, stored

TARGETS = ("cpu", "cpu-vnni", "cpu-armv8", "onnx", "openvino", "qnn", "web", "tensorrt", "npu")


def write_record(path, document):
    """Write one entry a line, so that a change to the record is easy to review."""
    sections = []
    for key, value in document.items():
        items = value.items() if isinstance(value, dict) else ()
        lines = ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in items)
        sections.append(f'"{key}": ' + (f"{{\n{lines}\n}}" if lines else json.dumps(value)))
    path.write_text("{\n" + ",\n".join(sections) + "\n}\n", encoding="utf-8")


def freeze(repository):
    folder = Path(__file__).resolve().with_name(nc_onnx.__version__)
    (folder / "files").mkdir(parents=True)  # A release that is frozen already stays as it is.
    with contextlib.chdir(folder / "files"):
        files = stored.write_stored_files()
    manual = names.Manual(repository)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        shutil.copytree(folder / "files", scratch, dirs_exist_ok=True)
        programs = examples.self_contained(manual)
        attributes = names.live_attributes()
        printed = commands.printed_keys()
    configs = {n: cls for n, cls in nc_onnx.registered_configs().items() if names.is_ours(cls)}
    document = {
        "names": names.documented_names(names.describe_names(), manual),
        "attributes": names.documented_attributes(attributes, manual),
        "algorithms": {name: cls().to_dict() for name, cls in configs.items()},
        "targets": TARGETS,
        "commands": commands.describe_commands(),
        "printed": printed,
        "files": files,
        "examples": programs,
    }
    write_record(folder / "record.json", document)
    places = [os.fsencode(p) for p in (folder, repository, sys.prefix, tempfile.gettempdir())]
    for file in filter(Path.is_file, folder.rglob("*")):
        assert not any(p in file.read_bytes() for p in places), f"{file} holds a local path"


if __name__ == "__main__":
    freeze(Path(*sys.argv[1:]).resolve())
