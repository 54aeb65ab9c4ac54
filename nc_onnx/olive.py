"""The quantization pass for Olive workflows. It needs the `olive` extra."""

from __future__ import annotations

import json
import logging
import os
import warnings
from pathlib import Path
from typing import Any

import nc_onnx
from nc_onnx.errors import ConfigError, NcOnnxWarning, import_extra
from nc_onnx.telemetry import importing_olive

with importing_olive():
    import_extra("olive.passes", "olive", "The Olive pass")

from olive.common.config_utils import validate_config
from olive.data.config import DataConfig
from olive.model import ONNXModelHandler
from olive.model.utils import resolve_onnx_path
from olive.package_config import OlivePackageConfig
from olive.passes import Pass
from olive.passes.pass_config import PassConfigParam

__all__ = ["NcOnnxQuantization", "package_config"]

# Olive shows only the records of its own loggers.
_log = logging.getLogger("olive.passes.nc_onnx")
#: Each parameter's type, default and description.
_PARAMETERS: dict[str, tuple[Any, Any, str]] = {
    "data_config": (DataConfig | dict, None, "Samples for calibration and verification."),
    "recipe": (dict | str, None, "A config's dict form, name or file. By default one is chosen."),
    "target": (str, "cpu", "The runtime or device to quantize for."),
    "verify": (bool, True, "Whether to run the result beside the float model."),
    "threads": (int, 0, "The threads to use. By default, one for each core."),
    "save_as_external_data": (bool, False, "Write the weights apart even if under 2 GB."),
}


class NcOnnxQuantization(Pass):  # type: ignore[misc]
    """Quantize an ONNX model with nc_onnx, and log how close it stays to the float one."""

    @classmethod
    def _default_config(cls, accelerator_spec: Any) -> dict[str, Any]:
        return {
            name: PassConfigParam(type_=kind, default_value=default, description=text)
            for name, (kind, default, text) in _PARAMETERS.items()
        }

    def _run_for_config(self, model: Any, config: Any, output_model_path: str) -> Any:
        if not isinstance(model, ONNXModelHandler):
            raise ConfigError(
                "NcOnnxQuantization takes an ONNX model. Put OnnxConversion before it."
            )
        data = None
        if config.data_config is not None:
            container = validate_config(config.data_config, DataConfig).to_data_container()
            data = container.create_calibration_dataloader(model.model_path, model.io_config)
        output = Path(resolve_onnx_path(output_model_path, Path(model.model_path).name))
        earlier_files = set(os.listdir(output.parent))
        with warnings.catch_warnings(action="ignore", category=NcOnnxWarning):
            report = nc_onnx.quantize(
                model.model_path,
                output,
                config.recipe,
                data=data,
                target=config.target,
                verify=config.verify,
                external_data=config.save_as_external_data or None,
                threads=config.threads,
            ).report
        _log.info("%s", report)
        for message in report.warnings:
            _log.warning("%s", message)
        # Olive carries external data along only if it is handed the folder.
        if set(os.listdir(output.parent)) - earlier_files - {output.name}:
            return ONNXModelHandler(output.parent, onnx_file_name=output.name)
        return ONNXModelHandler(output)


def package_config() -> dict[str, Any]:
    """Return Olive's table of passes with ours added.

    Olive has no entry point for passes, so a workflow is given this table:

        olive.workflows.run(workflow, package_config=package_config())
    """
    default = Path(OlivePackageConfig.get_default_config_path())
    table: dict[str, Any] = json.loads(default.read_bytes())
    table["passes"][NcOnnxQuantization.__name__] = {
        "module_path": f"{__name__}.{NcOnnxQuantization.__name__}",
        "supported_providers": ["*"],
        "supported_accelerators": ["*"],
        "supported_precisions": ["int4", "int8", "uint4", "uint8"],
        "supported_algorithms": [],
        "supported_quantization_encodings": [],
        "dataset": "dataset_optional",
    }
    return table
