"""The entry points `quantize` and `compare`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from nc_onnx.calibration.statistics import Statistics
from nc_onnx.config import ConfigLike
from nc_onnx.files import guarded
from nc_onnx.fitting.settings import Arguments
from nc_onnx.graph.loading import ModelSource
from nc_onnx.graph.model import ONNXModel
from nc_onnx.measure.criteria import AgreementFunction
from nc_onnx.ops.targets import Target
from nc_onnx.progress import Progress, reporting
from nc_onnx.report.model import Report
from nc_onnx.run.application import Application, read_configs
from nc_onnx.run.counterparts import read_counterparts
from nc_onnx.run.folder import PathLike
from nc_onnx.run.quantizing import run_quantization, warn
from nc_onnx.run.result import QuantizationResult
from nc_onnx.run.verify import Verification
from nc_onnx.runtime.session import Provider


def quantize(
    model: ModelSource | ONNXModel,
    output: PathLike | None = None,
    config: ConfigLike | None = None,
    *,
    data: Any = None,
    target: str | Target = "cpu",
    verify: bool = True,
    statistics: Statistics | PathLike | None = None,
    providers: Sequence[Provider] | None = None,
    custom_op_libraries: Sequence[PathLike] = (),
    external_data: bool | None = None,
    min_runtime: str | None = None,
    axes: Mapping[str, int] | None = None,
    integer_io: bool | str = False,
    in_memory: bool = False,
    threads: int = 0,
    progress: Progress | None = None,
    output_kinds: Mapping[str, str] | None = None,
    agreement_fn: AgreementFunction | None = None,
    tolerance: float | None = None,
    work_dir: PathLike | None = None,
) -> QuantizationResult:
    """Quantize a model or a folder of them, and measure the result against it.

    Args:
        model: A file or folder, "hf://ORG/NAME", a ModelProto or its bytes. It is never changed.
        output: Where to save the result, if anywhere.
        config: A config, combined configs, their dict form, an algorithm's name or a file.
            By default a recipe is chosen from the graph and the data, and AccuracyError is raised
            if that cannot be made accurate. For a folder, `config` and `data` may also be mappings
            from the names of its files.
        data: Samples for calibration and verification, a recording, a text file, "random", or
            "generated" for what a language model writes by itself. It does that unasked if there
            are no data or statistics and the config needs samples. "none" prevents it.
        target: The runtime or device to quantize for.
        verify: Whether to run the result beside the float model.
        statistics: Those of an earlier result, or their file.
        providers: The execution providers that calibration and verification run on.
        custom_op_libraries: Shared libraries with operators that the model uses.
        external_data: Whether weights go in a file of their own. By default, only over 2 GB.
        min_runtime: The oldest onnxruntime that must run the result, such as "1.17".
        axes: Sizes for free axes of the inputs, by their names.
        integer_io: True, "inputs" or "outputs": the result takes or gives integers.
        in_memory: Write no temporary file, so that nothing but `output` reaches the disk.
        threads: The threads of our sessions and pools. By default, one for each core.
        progress: Called with (step, done, total) as the run goes on. What it raises cancels it.
        output_kinds: Kinds by output name, such as "logits", in place of the recognised ones.
        agreement_fn: Judges in place of all rules. It takes one batch's float outputs and its
            quantized ones, and returns the share of answers that agree, or that differ.
        tolerance: The share of answers that may change, or the relative error of numbers. It is
            0.05 by default. The verdict and the default recipe both follow it.
        work_dir: A folder that keeps each rounded weight, so that the same call resumes.
    """
    arguments = Arguments.among(locals(), work_dir=work_dir)
    with reporting(progress), guarded():
        configs = read_configs(config, model)
        result = run_quantization(
            model,
            output,
            configs,
            arguments,
            data=data,
            measure=verify,
            statistics=statistics,
            writes_text=statistics is None,
        )
    warn(result.report)
    return result


def compare(
    float_model: ModelSource,
    quantized_model: ModelSource,
    *,
    data: Any = None,
    target: str | Target = "cpu",
    providers: Sequence[Provider] | None = None,
    custom_op_libraries: Sequence[PathLike] = (),
    min_runtime: str | None = None,
    axes: Mapping[str, int] | None = None,
    in_memory: bool = False,
    threads: int = 0,
    progress: Progress | None = None,
    output_kinds: Mapping[str, str] | None = None,
    agreement_fn: AgreementFunction | None = None,
    tolerance: float | None = None,
) -> Report:
    """Measure a quantized model from any tool against its float original.

    Args:
        float_model: A file or folder, "hf://ORG/NAME", a ModelProto or its bytes.
        quantized_model: The same. The files of two folders are paired by name.
        data: Samples to compare the outputs and the latency on. All of them are used. Without
            any, the report has only sizes and kernels.
        target: The runtime or device whose numbers to measure.
        min_runtime: The oldest onnxruntime that must load the model. If the model needs a newer
            one, it is "unverified" at best.
        axes: The sizes to which free axes of the float model were fixed in the quantized one.
        providers, custom_op_libraries, in_memory, threads, progress: As for `quantize`.
        output_kinds, agreement_fn, tolerance: As for `quantize`.
    """
    arguments = Arguments.among(locals())
    with reporting(progress), guarded():
        app = Application.open(float_model, arguments, data=data)
        app.require_samples_to_judge()
        return Verification(app, read_counterparts(app, quantized_model)).report()
