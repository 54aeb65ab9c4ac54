"""Quantize several models in turn: what `batch` and `job` share."""

from __future__ import annotations

import argparse
import contextlib
import glob
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nc_onnx
from nc_onnx.cli import judging, options
from nc_onnx.cli.deployment import add_deployment_options, deployment_arguments
from nc_onnx.cli.output import complain, show
from nc_onnx.errors import MissingFileError, NcOnnxError, OutputError
from nc_onnx.files import current_guard, existing, is_system_litter, real_path
from nc_onnx.hub import Address, is_address


@dataclass(frozen=True)
class Task:
    """One model to quantize."""

    #: A path, or an address on the Hub.
    input: Path | str
    output: Path
    config: nc_onnx.BaseConfig | None
    target: str = "cpu"
    data: Any = None
    verify: bool = True
    skip_existing: bool = False
    continue_on_error: bool = False


def add_task_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--skip-existing", action="store_true", help="keep outputs that exist")
    parser.add_argument("--continue-on-error", action="store_true", help="go on after a failure")
    parser.add_argument("--dry-run", action="store_true", help="check and list; write nothing")
    add_deployment_options(parser)
    judging.add_judging_options(parser, strict=False)
    options.add_runtime_options(parser)


def model_at(name: str, base: Path) -> Path | str:
    """Return a checked address on the Hub as it is, and anything else as a path from `base`."""
    return str(Address.parse(name)) if is_address(name) else base / name


def find_models(pattern: str, base: Path = Path()) -> Sequence[Path | str]:
    """The file or address, the .onnx files of the folder, or the matches of the wildcards."""
    if is_address(pattern):
        return [model_at(pattern, base)]
    pattern = os.path.expanduser(pattern)
    path = base / pattern
    if os.path.isdir(path):
        found = [file for file in path.glob("*") if file.suffix.lower() == ".onnx"]
    elif os.path.exists(path) or glob.escape(pattern) == pattern:
        return [path]
    else:
        found = [base / name for name in glob.glob(pattern, root_dir=base, recursive=True)]
    files = sorted(file for file in found if file.is_file() and not is_system_litter(file.name))
    if not files:
        raise MissingFileError(f"No model matches {path}. Check the path.")
    return files


def name_outputs(
    models: Sequence[Path | str], folder: Path, config: nc_onnx.BaseConfig | None
) -> dict[Path | str, Path]:
    """Each model's output in `folder`. What an earlier run wrote there is not an input."""
    unique = {os.path.realpath(model): model for model in models}
    bits = _weight_bits(config)
    outputs = {model: folder / _output_name(model, bits) for model in unique.values()}
    written = set(map(os.path.realpath, outputs.values()))
    return {
        model: path for model, path in outputs.items() if os.path.realpath(model) not in written
    }


def _output_name(model: Path | str, bits: int) -> str:
    if isinstance(model, Path):
        return f"{model.stem}_int{bits}.onnx"
    address = Address.parse(model)
    return f"{address.name}_int{bits}{'.onnx' if address.is_file else ''}"


def _weight_bits(config: nc_onnx.BaseConfig | None) -> int:
    from nc_onnx.config import IntegerConfig, WeightOnlyConfig

    parts = [part.expand()[0] for part in config.parts] if config else []
    widths = [part.weight_type.bits for part in parts if isinstance(part, IntegerConfig)]
    widths += [part.weight_bits for part in parts if isinstance(part, WeightOnlyConfig)]
    return widths[0] if widths else 8


def run_tasks(tasks: Sequence[Task], args: argparse.Namespace) -> int:
    """Run or list the tasks. The exit status is 1 if any failed."""
    from nc_onnx.runtime.session import RuntimeOptions

    RuntimeOptions(**options.runtime_arguments(args))  # A wrong provider is no model's fault.
    judging.judging_arguments(args)  # Nor is a function that cannot be imported.
    _guard_files(tasks, args)
    entries: list[dict[str, Any]] = []
    for task in tasks:
        entry: dict[str, Any] = {"input": str(task.input), "output": str(task.output)}
        entries.append(entry)
        try:
            detail = _run_task(task, args, entry)
        except NcOnnxError as error:
            entry.update(status="failed", error=str(error))
            complain("error", f"{task.input}: {error}")
            detail = ""
        if not args.json:
            show(args, None, f"{entry['status']:<8} {task.input} -> {task.output}{detail}")
        goes_on = task.continue_on_error or args.continue_on_error or args.dry_run
        if entry["status"] == "failed" and not goes_on:
            break
    statuses = [entry["status"] for entry in entries] + ["not run"] * (len(tasks) - len(entries))
    counts = Counter(statuses)
    summary = ", ".join(f"{count} {status}" for status, count in counts.items())
    show(args, {"version": 1, "models": entries, "counts": counts}, summary)
    return int("failed" in counts)


def _guard_files(tasks: Sequence[Task], args: argparse.Namespace) -> None:
    """Refuse, before any task starts, an output that another one would read or write."""
    from nc_onnx.data import sample_files
    from nc_onnx.graph.loading import read_model
    from nc_onnx.run.folder import is_folder

    guard = current_guard()
    # The run of a folder checks its own output, but would take another's for an earlier one.
    writing = (task for task in tasks if not _is_skipped(task, args))
    outputs = []
    folders: dict[Path, Path | str] = {}
    for task in writing:
        if not is_folder(task.input):
            outputs.append(task.output)
        elif folders.setdefault(real_path(task.output), task.input) != task.input:
            raise OutputError(
                f"Two results would both be written to {task.output}. Name them apart."
            )
    inputs = [task.input for task in tasks if not is_address(task.input)]
    sources = {repr(task.data): task.data for task in tasks}.values()
    if any(map(os.path.exists, outputs)):
        for model in inputs:
            with contextlib.suppress(NcOnnxError):  # The task will report it.
                read_model(model, check_weights=False)  # which notes its external data
    guard.will_write("model", *outputs)
    guard.reads(*inputs, *(f for s in sources for f in sample_files(s)))


def _is_skipped(task: Task, args: argparse.Namespace) -> bool:
    from nc_onnx.run.folder import is_folder

    exists = any(task.output.rglob("*.onnx")) if is_folder(task.input) else task.output.is_file()
    return (task.skip_existing or args.skip_existing) and exists


def _run_task(task: Task, args: argparse.Namespace, entry: dict[str, Any]) -> str:
    """Record the outcome in `entry`, and return the rest of its line."""
    if _is_skipped(task, args):
        entry["status"] = "skipped"
        return " (exists)"
    arguments: dict[str, Any] = {
        "target": task.target,
        "tolerance": judging.tolerance_argument(args),
        **deployment_arguments(args),
        **judging.judging_arguments(args),
        **options.runtime_arguments(args),
    }
    if args.dry_run:
        from nc_onnx.data import sample_files
        from nc_onnx.fitting.settings import Arguments, Settings

        Settings(task.config.parts if task.config else [], Arguments.among(arguments))
        # The first of the samples' files is the one that the user named.
        for path in (task.input, *sample_files(task.data)[:1]):
            if not is_address(path):  # A dry run does not reach the network.
                existing(path)
        recipe = task.config.to_recipe() if task.config else {"auto": {}}
        entry.update(status="planned", recipe=recipe, target=task.target)
        return f" ({' + '.join(recipe)} for {task.target})"
    report = nc_onnx.quantize(
        task.input, task.output, task.config, data=task.data, verify=task.verify, **arguments
    ).report
    entry["status"] = "done"
    if args.json:
        entry["report"] = report.to_dict()
    for warning in report.warnings:
        complain("warning", f"{task.input}: {warning}")
    return f" ({report.shrink:.2f}x smaller, {report.verdict})"
