"""The calls of other quantizers. Each imports its own tool, which others may lack."""

from __future__ import annotations

import runpy
import shutil
import sys
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

from benchmarks.inputs import Feed

#: The fused operators of onnxruntime's optimizer have no inferred type.
UNTYPED = {"DefaultTensorType": onnx.TensorProto.FLOAT}


def hold_sessions_to_one_thread() -> None:
    """The tools have no option for it, and workers that spin would add to their seconds."""
    opening = ort.InferenceSession.__init__

    def open_session(self: Any, path_or_bytes: Any, sess_options: Any = None, *a: Any, **k: Any):
        options = sess_options or ort.SessionOptions()
        options.intra_op_num_threads = 1
        opening(self, path_or_bytes, options, *a, **k)

    ort.InferenceSession.__init__ = open_session


def _with_opset_13(source: Path) -> onnx.ModelProto:
    """Scales by channel need it, and the peers do not convert a model themselves."""
    model = onnx.load(source)
    is_old = any(not entry.domain and entry.version < 13 for entry in model.opset_import)
    return onnx.version_converter.convert_version(model, 13) if is_old else model


def _reader(feeds: list[Feed]) -> Any:
    from onnxruntime.quantization import CalibrationDataReader

    class Reader(CalibrationDataReader):
        remaining = iter(feeds)

        def get_next(self) -> Feed | None:
            return next(self.remaining, None)

        def rewind(self) -> None:
            self.remaining = iter(feeds)

    return Reader()


def ort_static(source: Path, target: Path, feeds: list[Feed], **options: Any) -> None:
    from onnxruntime import quantization as oq

    onnx.save(_with_opset_13(source), "source.onnx")  # Given a proto, its optimizer can fail.
    oq.quant_pre_process("source.onnx", "prepared.onnx", skip_symbolic_shape=True)
    oq.quantize_static(
        "prepared.onnx",
        target,
        _reader(feeds),
        activation_type=oq.QuantType.QUInt8,
        per_channel=True,
        reduce_range=True,
        **options,
    )


def _quantize_dynamic(model: onnx.ModelProto, target: Path, **options: Any) -> None:
    from onnxruntime.quantization import quantize_dynamic

    del model.graph.value_info[:]  # They are stale once the tool turns Gemm into MatMul.
    quantize_dynamic(model, target, **options)


def ort_dynamic(source: Path, target: Path, feeds: list[Feed], **options: Any) -> None:
    _quantize_dynamic(onnx.load(source), target, **options)


def ort_slimmed(source: Path, target: Path, feeds: list[Feed], **options: Any) -> None:
    """For a model in which a session makes the useful fusions unaided."""
    import onnxslim

    _quantize_dynamic(onnxslim.slim(onnx.load(source)), target, **options)


def ort_fused(source: Path, target: Path, feeds: list[Feed], **options: Any) -> None:
    """Run onnxruntime's optimizer first, without the three fusions that slow a model down."""
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_model

    # This is what the optimizer's opt_level=1 does, which would import torch.
    basic = ort.SessionOptions()
    basic.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    basic.optimized_model_filepath = "basic.onnx"
    ort.InferenceSession(str(source), basic, disabled_optimizers=["ConstantSharing"])

    kind = "vit" if "pixel_values" in feeds[0] else "bert"
    fusions = FusionOptions(kind)
    fusions.enable_skip_layer_norm = False
    fusions.enable_attention = False
    fusions.enable_bias_gelu = False
    fused = optimize_model(onnx.load("basic.onnx"), kind, 12, 768, fusions, opt_level=0)
    _quantize_dynamic(fused.model, target, **options)


def ort_folder(source: Path, target: Path, feeds: list[Feed], **options: Any) -> None:
    from onnxruntime.quantization import quantize_dynamic

    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.onnx"))
    for file in source.glob("*.onnx"):
        quantize_dynamic(file, target / file.name, **options)


def ort_int4(source: Path, target: Path, feeds: list[Feed], **options: Any) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), **options)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


def builder(source: Path, target: Path, feeds: list[Feed], model: str, extra: list[str]) -> None:
    """onnxruntime-genai's builder starts from the checkpoint, and not from the float export."""
    sys.argv = ["builder", "-m", model, "-o", str(target), "-c", str(source.parent / "cache")]
    sys.argv += ["-e", "cpu", "-p", "int4", "--extra_options", "hf_token=false", *extra]
    runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")


def nncf(source: Path, target: Path, feeds: list[Feed], transformer: bool = False) -> None:
    import nncf

    kind = nncf.ModelType.TRANSFORMER if transformer else None
    model = nncf.quantize(
        _with_opset_13(source), nncf.Dataset(feeds), subset_size=len(feeds), model_type=kind
    )
    onnx.save(model, target)


def aimet(source: Path, target: Path, feeds: list[Feed], adaround_steps: int = 0) -> None:
    """Weights use the full int8 range, which can saturate on a processor without VNNI."""
    import aimet_onnx
    from aimet_onnx.batch_norm_fold import fold_all_batch_norms_to_weight

    model = _with_opset_13(source)
    fold_all_batch_norms_to_weight(model)
    simulation = aimet_onnx.QuantizationSimModel(
        model,
        param_type="int8",
        activation_type="int8",
        quant_scheme="tf_enhanced",
        dummy_input=feeds[0],
    )
    if adaround_steps:
        aimet_onnx.apply_adaround(simulation, feeds, adaround_steps)
    simulation.compute_encodings(feeds)
    onnx.save(simulation.to_onnx_qdq(prequantize_constants=True), target)


def quark(source: Path, target: Path, feeds: list[Feed], preset: str, per_channel: bool) -> None:
    from quark.onnx import ModelQuantizer, QConfig

    config = QConfig.get_default_config(preset)
    config.global_quant_config.per_channel = per_channel
    onnx.save(_with_opset_13(source), "float.onnx")
    ModelQuantizer(config).quantize_model("float.onnx", str(target), _reader(feeds))
