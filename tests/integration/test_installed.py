"""The wheel holds all that the source tree does."""

import shutil
import subprocess
import sys
import zipfile

from tests.paths import ROOT

PACKAGES = {"nc_onnx": "nc_onnx", "algorithms": "nc_onnx_algorithms"}


def test_the_wheel_has_every_file_of_the_packages(tmp_path):
    source, expected = tmp_path / "source", set()
    for folder, package in PACKAGES.items():
        copy = source / folder
        shutil.copytree(ROOT / folder, copy, ignore=shutil.ignore_patterns("__pycache__"))
        files = (file for file in copy.rglob("*") if file.is_file())
        expected |= {f"{package}/{file.relative_to(copy).as_posix()}" for file in files}
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    command = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source]
    subprocess.run(command, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert expected - set(wheel.namelist()) == set()
