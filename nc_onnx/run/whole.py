"""A folder with its models and data read, from which a quantized folder is put together."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from nc_onnx.errors import (
    AlreadyQuantizedError,
    ConfigError,
    ModelError,
    NcOnnxError,
    NothingToQuantizeError,
    naming,
    suggest,
)
from nc_onnx.files import current_guard
from nc_onnx.graph.loading import read_model
from nc_onnx.graph.source import Source
from nc_onnx.graph.values import name_of
from nc_onnx.measure.criteria import Criteria
from nc_onnx.report.model import Report
from nc_onnx.run.feeding import share_out
from nc_onnx.run.folder import check_output, draft_folder, read_folder
from nc_onnx.run.folder_result import FolderResult
from nc_onnx.run.reporting import combine, judge_chain
from nc_onnx.run.result import PathLike, QuantizationResult
from nc_onnx.runtime.emulation import Runtime

#: From a model's name, and where to save it if anywhere, to its result.
MakePart = Callable[[str, Path | None], QuantizationResult]


class Application:
    def __init__(
        self,
        path: PathLike,
        output: PathLike | None,
        data: Any,
        runtime: Runtime,
        criteria: Criteria,
    ):
        self.criteria = criteria
        self.folder = read_folder(path)
        self.output = output
        self.runtime = runtime
        if output is not None:
            check_output(output, self.folder)
        self.models: dict[str, ir.Model] = {}
        self.sources: dict[str, Source] = {}
        for name in self.folder.models:
            with naming(name, ModelError):
                loaded = read_model(self.folder.path / name, check_weights=False)
            self.models[name], self.sources[name] = loaded
        self.data_files = {n: self.folder.data_files(n, s.files) for n, s in self.sources.items()}
        self._check_criteria()
        self.feeding = share_out(data, self.folder, self.models, runtime.plain)

    def _check_criteria(self) -> None:
        criteria = self.criteria
        outputs = [name_of(v) for model in self.models.values() for v in model.graph.outputs]
        for name in sorted(criteria.kinds.keys() - set(outputs)):
            raise ConfigError(
                f"No model of the folder has the output {name!r}. {suggest(name, outputs)}"
            )
        if criteria.function is not None and len(self.models) > 1:
            raise ConfigError(
                "agreement_fn takes one model's outputs, and the folder has several models. State "
                "output_kinds, or tune the folder with an eval_fn."
            )

    def kinds_of(self, name: str) -> Mapping[str, str]:
        return self.criteria.of(self.models[name]).kinds

    def largest_first(self, names: Iterable[str]) -> list[str]:
        return sorted(names, key=lambda name: -self.sources[name].size)

    def assemble(self, order: Iterable[str], make: MakePart, *, verify: bool) -> FolderResult:
        """Quantize the files in this order. Those with nothing to quantize are copied."""
        output = self.output
        parts = dict[str, QuantizationResult]()
        reports: dict[str, Report] = {}
        with contextlib.ExitStack() as stack:
            draft = (
                None if output is None else stack.enter_context(draft_folder(output, self.folder))
            )
            for name in order:
                try:
                    parts[name] = make(name, draft and draft / name)
                    reports[name] = parts[name].report
                except (NothingToQuantizeError, AlreadyQuantizedError) as error:
                    reports[name] = _copied(self.sources[name].size, error)
                    refusal = error
                except NcOnnxError as error:
                    error.args = (f"{name}: {error}",)
                    raise
            if not parts:
                raise type(refusal)(f"No model of the folder was quantized. {name}: {refusal}")
            quantized = {**self.models, **{name: part._model for name, part in parts.items()}}
            ordered = {name: reports[name] for name in self.models}
            report = self.report(ordered, quantized, verify, reports.keys() - parts.keys())
            result = FolderResult(self.folder, self.data_files, parts, report)
            if draft is not None and output is not None:
                result._complete(draft, output)
        return result

    def report(
        self,
        parts: Mapping[str, Report],
        quantized: Mapping[str, ir.Model],
        verify: bool,
        copied: set[str],
    ) -> Report:
        report = current_guard().adopt(combine(parts, self.feeding, copied))
        if verify and self.feeding.is_chained:
            judge_chain(report, self.feeding, self.models, quantized, self.runtime, self.criteria)
        return report


def _copied(size: int, why: NcOnnxError) -> Report:
    description = f"Copied. {str(why).partition('. ')[0].rstrip('.')}."
    return Report(size, size, description=description, verdict="accurate", reason="it is unchanged")
