"""ModelQuantizer, and what it says while it works."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import onnx

from nc_onnx.compat._options import Options
from nc_onnx.compat.quark._config import Config, QuantizationConfig
from nc_onnx.compat.quark._options import SCHEMA
from nc_onnx.compat.quark._translate import Translation, translate
from nc_onnx.compat.quark._two_precisions import mix_precisions
from nc_onnx.errors import ConfigError, DataError, NcOnnxWarning
from nc_onnx.files import guarded
from nc_onnx.fitting.settings import Arguments
from nc_onnx.graph.loading import ModelSource
from nc_onnx.report.model import Report
from nc_onnx.report.text import printable
from nc_onnx.run.application import Application
from nc_onnx.run.quantizing import deliver, run_quantization
from nc_onnx.run.result import QuantizationResult
from nc_onnx.run.verify import Verification

_Path = str | os.PathLike[str]
_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)


class ModelQuantizer:
    """Quantizes models as a Quark `Config` says. `report` describes the latest one."""

    def __init__(self, config: Config) -> None:
        if not isinstance(getattr(config, "global_quant_config", None), QuantizationConfig):
            raise ConfigError("Pass Config(global_quant_config=QuantizationConfig(...)).")
        self.config = config.global_quant_config
        self.report: Report | None = None

    def quantize_model(
        self,
        model_input: ModelSource,
        model_output: _Path | None = None,
        calibration_data_reader: Any = None,
        calibration_data_path: _Path | None = None,
    ) -> onnx.ModelProto | None:
        """Write the quantized model; or return it, without a path or in crypto mode."""
        quark = self.config
        options = Options(self.config.extra_options, SCHEMA)
        translation = translate(quark, options)
        log = _logger(quark)
        output = None if quark.crypto_mode else model_output
        if quark.use_external_data_format and output is None:
            raise ConfigError("use_external_data_format needs model_output, and no crypto_mode.")
        data = calibration_data_path if calibration_data_reader is None else calibration_data_reader
        if options.get("UseRandomData") and data is None:
            data = "random"
        names = [part.name for part in translation.config.parts]
        if data is None and "static_quant" in names:
            raise DataError(
                "Static quantization needs samples: pass calibration_data_reader or "
                "calibration_data_path, or set extra_options['UseRandomData']."
            )
        unused = [f"{name} has no effect with this configuration." for name in options.unread()]

        log.info("Quantizing with %s for the target %s.", " + ".join(names), translation.target)
        log.debug("Recipe: %s", translation.config.to_recipe())
        with _onnx_logs_hidden() if quark.crypto_mode else contextlib.nullcontext():
            result = self._run(translation, model_input, output, data)
            model = result.model if output is None else None
        self.report = result.report
        self.report.warnings.extend(unused)
        if not quark.crypto_mode:
            self._tell(self.report, log)
        return model

    def _run(
        self, translation: Translation, model: ModelSource, output: _Path | None, data: Any
    ) -> QuantizationResult:
        quark = self.config
        arguments = Arguments(
            target=translation.target,
            providers=quark.execution_providers or None,
            external_data=quark.use_external_data_format or None,
            in_memory=quark.crypto_mode,
        )
        config = translation.config
        if translation.search is None:
            return run_quantization(model, output, config, arguments, data=data)
        with guarded():
            app = Application.open(model, arguments, configs=config, data=data, output=output)
            run = app.only_run("include_auto_mp")
            candidates = dict.fromkeys(app.runs, mix_precisions(run, config, translation.search))
            result = QuantizationResult(*deliver(app, Verification(app, candidates)))
            if output is not None:
                result.save(output)
        return result

    def _tell(self, report: Report, log: logging.Logger) -> None:
        for layer in report.layers:
            log.debug("%s (%s): %s", printable(layer.name), layer.op_type, layer.form)
        for message in report.warnings:
            log.warning("%s", printable(message))
            if not self.config.ignore_warnings:
                warnings.warn(message, NcOnnxWarning, stacklevel=3)
        if self.config.print_summary:
            print(report)  # noqa: T201  (the field asks for exactly this)


def _logger(quark: QuantizationConfig) -> logging.Logger:
    """A logger for one run. It is not registered, so its level and handler affect no other."""
    if quark.log_severity_level not in range(len(_LEVELS)):
        raise ConfigError(f"log_severity_level must be 0 to 4, not {quark.log_severity_level!r}.")
    level = _LEVELS[0 if quark.debug_mode else int(quark.log_severity_level)]
    log = logging.Logger("nc_onnx.compat.quark", level)
    log.parent = logging.getLogger("nc_onnx")
    log.disabled = quark.crypto_mode
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())
    return log


@contextlib.contextmanager
def _onnx_logs_hidden() -> Iterator[None]:
    """Drop what the ONNX libraries log from this thread: their messages name nodes."""
    thread = threading.get_ident()

    def is_another_thread(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    names = [name for name in list(logging.root.manager.loggerDict) if name.startswith("onnx")]
    loggers = [logging.getLogger(name) for name in names]
    for logger in loggers:
        logger.addFilter(is_another_thread)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_another_thread)
