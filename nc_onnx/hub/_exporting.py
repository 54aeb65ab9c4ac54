"""Export a repository's checkpoint to ONNX through optimum, once for each commit."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from nc_onnx.errors import MissingExtraError, ModelError
from nc_onnx.files import cleaning_up, output_errors
from nc_onnx.hub._companions import checkpoint_in, fetch_companions
from nc_onnx.hub._repository import Repository
from nc_onnx.hub._variants import merged_halves
from nc_onnx.progress import announce

_EXPORTER = Path(__file__).with_name("_run_optimum.py")


def has_checkpoint(repository: Repository) -> bool:
    """Return whether the top of a repository holds a model as transformers and timm save one."""
    return "config.json" in repository.files and bool(checkpoint_in(repository, "."))


def exported(repository: Repository) -> Path:
    """Return the folder with the repository's export, which is made if the cache has none.

    The models lie in its subfolder `onnx`, the one place where every loader looks for them.
    """
    folder = repository.assets / "export"
    if folder.is_dir():
        return folder
    if not _is_optimum_installed():
        raise MissingExtraError(
            f"{repository.address} has no float ONNX model, and exporting it needs the export "
            f"extra: pip install 'nc-onnx[export]'. {_by_hand(repository)}"
        )
    checkpoint = checkpoint_in(repository, ".")
    companions = fetch_companions(repository, checkpoint)
    repository.download(checkpoint)
    announce(f"Exporting {repository.address}")
    with output_errors(folder), cleaning_up():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
            draft = Path(temporary, "export")
            _run_optimum(repository, draft / "onnx")
            _arrange(draft, repository.snapshot, companions)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.is_dir():  # Otherwise another process has just made the same export.
                    raise
    return folder


def _is_optimum_installed() -> bool:
    try:
        return importlib.util.find_spec("optimum.exporters.onnx") is not None
    except ImportError:
        return False


def _by_hand(repository: Repository) -> str:
    address = repository.address
    command = f"optimum-cli export onnx --model {address.repository} {address.name}"
    if address.revision:  # That command always takes the main branch.
        arguments = f"'{address.repository}', '{address.name}', revision='{repository.commit}'"
        command = f'python -c "import optimum.exporters.onnx as o; o.main_export({arguments})"'
    return f"To export it yourself, run `{command}`, and give that folder."


def _run_optimum(repository: Repository, output: Path) -> None:
    """Export in a process of its own, so that torch's memory, threads and logs stay out of ours."""
    pinned = f"{repository.address.repository}@{repository.commit}"
    arguments = [str(repository.snapshot), pinned, repository.task, str(output)]
    environment = {
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "ORT_DISABLE_TELEMETRY": "1",
        **os.environ,
        # A checkpoint that is a pickle may then hold tensors, and no code.
        "TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1",
        "PYTHONIOENCODING": "utf-8",
    }
    done = subprocess.run(
        [sys.executable, "-P", _EXPORTER, *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        env=environment,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode:
        lines = done.stderr.strip().splitlines()
        is_killed = done.returncode < 0 or not lines
        cause = "it was killed, perhaps for lack of memory" if is_killed else lines[-1].rstrip(".")
        raise ModelError(
            f"optimum cannot export {repository.address}: {cause}. {_by_hand(repository)}"
        )


def _arrange(draft: Path, snapshot: Path, companions: list[str]) -> None:
    """Leave in `onnx` only the models that loaders take, and add the files that optimum omits."""
    entries = list((draft / "onnx").iterdir())
    halves = tuple(merged_halves([entry.name for entry in entries]))
    for entry in entries:
        if entry.name.startswith(halves):
            entry.unlink()
        elif ".onnx" not in entry.name:
            entry.rename(draft / entry.name)
    for name in companions:
        if not (draft / name).exists():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(snapshot / name, draft / name)
