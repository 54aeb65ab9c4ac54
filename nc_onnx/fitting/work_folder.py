"""The work folder of a quantization, which keeps fitted weights so that a killed run can go on."""

from __future__ import annotations

import hashlib
import io
import os
import zipfile
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nc_onnx.files import atomic_write, current_guard, expanded, make_private_folder
from nc_onnx.fitting.context import Context
from nc_onnx.graph.loading import model_fingerprint
from nc_onnx.numerics.weights import QuantizedWeight, WeightSpec
from nc_onnx.ops.layers import Layer

# This is part of each file's name, so that files of another format are never opened.
_FORMAT_VERSION = 1
_ARRAYS = ("levels", "scale", "zero_point")


class WorkFolder:
    """A folder with a file for each fitted weight. Making one checks that it can be written."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = expanded(path)
        current_guard().will_write("work folder", self._path / "weight.npz")

    def files_of(self, context: Context, steps: int) -> list[WeightFiles]:
        """The files of each of a fit's ROUND steps, in the order in which they run.

        The names are hashes of all that the weights depend on, so another run's are never read.
        """
        samples = context.samples and context.samples.fingerprint()
        recipe = [config.to_recipe() for config in context.configs]
        plan = context.plan
        make_private_folder(self._path)
        fit = _FORMAT_VERSION, model_fingerprint(context.model), samples, recipe, plan.nodes
        names = (f"weight-{_digest(fit, plan.target.name, number)}" for number in range(steps))
        return [WeightFiles(self._path / name) for name in names]


@dataclass(frozen=True)
class WeightFiles:
    """The weights that one step has fitted, in files whose paths start with `stem`."""

    stem: Path

    def resume(self, context: Context, algorithm: str, skipped: Container[str]) -> set[str]:
        """Set the weights that have a file, except the `skipped`. Returns their layers' names."""
        resumed = []
        for layer in context.layers():
            spec = context.plan.weight_spec(layer)
            if spec and layer.name not in skipped and (weight := self._load(layer, spec)):
                context.set_weight(layer, weight)
                resumed.append(layer)
        if count := len({layer.key for layer in resumed}):
            context.notes.append(f"{count} weight(s) of {algorithm} were resumed.")
        return {layer.name for layer in resumed}

    def save(self, layer: Layer, weight: QuantizedWeight) -> None:
        content = io.BytesIO()
        np.savez(content, **{name: getattr(weight, name) for name in _ARRAYS})
        atomic_write(self._path(layer, weight.spec), content.getvalue())

    def _load(self, layer: Layer, spec: WeightSpec) -> QuantizedWeight | None:
        """None if the file is missing or fails its checksum. The weight is then fitted again."""
        try:
            with open(self._path(layer, spec), "rb") as file, np.load(file) as stored:
                return QuantizedWeight(spec, *(stored[name] for name in _ARRAYS))
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return None

    def _path(self, layer: Layer, spec: WeightSpec) -> Path:
        return Path(f"{self.stem}-{_digest(layer.key, spec)}.npz")


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
