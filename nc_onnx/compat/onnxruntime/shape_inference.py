"""quant_pre_process. Quantizing does the same work, so it is there for the scripts that call it."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

import onnx_ir as ir

from nc_onnx.errors import ConfigError
from nc_onnx.files import expanded, guarded, output_errors
from nc_onnx.graph.loading import ModelSource, read_model
from nc_onnx.graph.normalize import finalize, infer_shapes, normalize
from nc_onnx.graph.saving import save_model
from nc_onnx.run.folder import PathLike

__all__ = ["quant_pre_process"]


def quant_pre_process(
    input_model: ModelSource | None = None,
    output_model_path: PathLike | None = None,
    skip_optimization: bool = False,
    skip_onnx_shape: bool = False,
    skip_symbolic_shape: bool = False,
    auto_merge: bool = False,
    int_max: int = 2**31 - 1,
    guess_output_rank: bool = False,
    verbose: int = 0,
    save_as_external_data: bool = False,
    all_tensors_to_one_file: bool = False,
    external_data_location: str | None = None,
    external_data_size_threshold: int = 1024,
    *,
    input_model_path: ModelSource | None = None,
) -> None:
    """Fold constants and BatchNorm, infer shapes, and write the float model.

    `auto_merge`, `int_max`, `guess_output_rank` and `verbose` help a symbolic inference past shapes
    that it cannot work out. Here those shapes stay unknown, which is no error.
    """
    given = input_model_path if input_model is None else input_model
    if given is None or not isinstance(output_model_path, str | os.PathLike):
        raise ConfigError("quant_pre_process needs input_model, and a path as output_model_path.")
    output = expanded(output_model_path)
    location = external_data_location or f"{output.name}.data"
    if Path(location).name != location:
        raise ConfigError(f"external_data_location must be a plain file name, not {location!r}.")
    with guarded(
        model=output, weights=output.with_name(location) if save_as_external_data else None
    ):
        model, source = read_model(given)
        if not skip_optimization:
            normalize(model)
            finalize(model)
        if not (skip_onnx_shape and skip_symbolic_shape):
            infer_shapes(model)
        if save_as_external_data:
            _save_apart(model, output, location, external_data_size_threshold)
        else:
            save_model(model, output, source)


def _save_apart(model: ir.Model, output: Path, location: str, threshold: int) -> None:
    """The script names the data file. Both files are complete before either is moved in."""
    with output_errors(output):
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.parent) as folder:
            draft = Path(folder, output.name)
            ir.save(model, draft, external_data=location, size_threshold_bytes=threshold)
            for name in (location, output.name):
                os.replace(Path(folder, name), output.with_name(name))
