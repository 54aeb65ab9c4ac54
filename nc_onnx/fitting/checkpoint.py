"""The work folder of a quantization: fitted weights, kept so that a killed run can go on."""

from __future__ import annotations

import hashlib
import io
import os
import zipfile
from functools import partial
from pathlib import Path

import numpy as np

from nc_onnx.files import atomic_write, current_guard, expanded
from nc_onnx.fitting.context import Context
from nc_onnx.fitting.stages import Job, Stage, run_stage, steps_of
from nc_onnx.graph.loading import model_fingerprint
from nc_onnx.numerics.weights import QuantizedWeight, WeightSpec
from nc_onnx.ops.layers import Layer

# Part of each name, so that files of another format are never opened.
_FORMAT_VERSION = 1
_ARRAYS = ("levels", "scale", "zero_point")


def check_work_dir(folder: str | os.PathLike[str]) -> None:
    current_guard().will_write("work folder", expanded(folder) / "weight.npz")


def round_resumably(context: Context, jobs: list[Job], folder: str | os.PathLike[str]) -> None:
    """The ROUND stage, in which each algorithm skips the layers that it has finished before.

    A weight's file is named after all that it depends on, so another run's is never read.
    """
    plan = context.plan
    scope = context._only
    samples = context.samples and context.samples.fingerprint()
    recipe = [config.to_recipe() for config in context.configs]
    run = _FORMAT_VERSION, model_fingerprint(context.model), samples, recipe, plan.nodes
    rounding = [job for job in jobs if Stage.ROUND in steps_of(job[0])]
    for number, job in enumerate(sorted(rounding, key=lambda job: -job[1].priority)):
        stem = expanded(folder) / f"weight-{_digest(run, plan.target.name, number)}"
        waiting = set()
        resumed = set()
        for layer in (x for x in context.layers() if scope is None or x.name in scope):
            spec = plan.weight_spec(layer)
            if spec is not None and (weight := _load(_path(stem, layer, spec), spec)):
                context.set_weight(layer, weight)
                resumed.add(layer.key)
            else:
                waiting.add(layer.name)
        if resumed:
            context.notes.append(f"{len(resumed)} weight(s) of {job[1].name} were resumed.")
        context._only = waiting
        plan._watcher = partial(_save, stem)
        run_stage(context, [job], Stage.ROUND)
        context._only = scope
        plan._watcher = None


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _path(stem: Path, layer: Layer, spec: WeightSpec) -> Path:
    return Path(f"{stem}-{_digest(layer.key, spec)}.npz")


def _save(stem: Path, layer: Layer, weight: QuantizedWeight) -> None:
    np.savez(content := io.BytesIO(), **{name: getattr(weight, name) for name in _ARRAYS})
    atomic_write(_path(stem, layer, weight.spec), content.getvalue())


def _load(path: Path, spec: WeightSpec) -> QuantizedWeight | None:
    """None if it is missing or fails its checksum. It is then fitted again."""
    try:
        with open(path, "rb") as file, np.load(file) as stored:
            return QuantizedWeight(spec, *(stored[name] for name in _ARRAYS))
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return None
