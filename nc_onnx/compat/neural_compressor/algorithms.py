"""Neural Compressor's Smoother, which applies SmoothQuant and leaves the model in float."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import onnx

from nc_onnx.config import as_config
from nc_onnx.errors import ConfigError
from nc_onnx.files import guarded
from nc_onnx.fitting.settings import Arguments
from nc_onnx.fitting.stages import jobs_for
from nc_onnx.graph.loading import ModelSource
from nc_onnx.graph.model import ONNXModel
from nc_onnx.graph.normalize import finalize
from nc_onnx.graph.saving import to_proto
from nc_onnx.run.application import Application

__all__ = ["Smoother"]

# Neural Compressor's default. Our factors come from each channel's largest value.
_PERCENTILE = 99.999


class Smoother:
    """Moves the range of outlier channels from activations into weights.

    Args:
        model: A path, a ModelProto or an ONNXModel. It is not changed.
        dataloader: The samples.
        execution_provider: The provider that runs them.
        providers: Several providers, in place of that one.
    """

    def __init__(
        self,
        model: ModelSource | ONNXModel,
        dataloader: Any,
        execution_provider: str = "CPUExecutionProvider",
        *,
        providers: Sequence[str] | None = None,
    ) -> None:
        arguments = Arguments(providers=providers or [execution_provider], holds_out=False)
        with guarded():
            self._run = Application.open(model, arguments, data=dataloader).only_run("Smoother")

    def transform(
        self,
        alpha: float | Literal["auto"] = 0.5,
        folding: bool = True,
        percentile: float = _PERCENTILE,
        op_types: Sequence[str] = ("Gemm", "Conv", "MatMul", "FusedConv"),
        scales_per_op: bool = False,
        calib_iter: int = 100,
        auto_alpha_args: Mapping[str, Any] | None = None,
    ) -> onnx.ModelProto:
        """Return a float model that computes the same function, and is easier to quantize.

        The arguments are the fields of `SmoothQuantConfig`, except `percentile`, which cannot be
        lower than its default. Each call starts from the model that was given.
        """
        if not _PERCENTILE <= percentile <= 100:
            raise ConfigError(
                f"percentile={percentile} is not supported: smoothing reads each channel's largest "
                "value. Leave it out."
            )
        fields = {
            "alpha": alpha,
            "folding": folding,
            "op_types": op_types,
            "scales_per_op": scales_per_op,
            "calib_iter": calib_iter,
            "auto_alpha_args": auto_alpha_args,
        }
        smoothed = self._run.fit(jobs_for(as_config({"smooth_quant": fields}))).model
        finalize(smoothed)
        return to_proto(smoothed)
