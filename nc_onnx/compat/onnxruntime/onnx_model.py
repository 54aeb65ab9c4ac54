"""The wrapper in which onnxruntime's quantizer classes keep their model."""

from __future__ import annotations

from typing import Self

from nc_onnx.graph import model as graph_model
from nc_onnx.graph.saving import save_model
from nc_onnx.run.folder import PathLike
from nc_onnx.run.result import QuantizationResult

__all__ = ["ONNXModel"]


class ONNXModel(graph_model.ONNXModel):
    """`nc_onnx.ONNXModel`, with onnxruntime's method for saving. `model` is the ModelProto."""

    def save_model_to_file(
        self, output_path: PathLike, use_external_data_format: bool = False
    ) -> None:
        """Write the model to `output_path`, with its weights apart if that is asked or needed."""
        external = bool(use_external_data_format) or None
        model = self._graph or self._snapshot()
        save_model(model, output_path, self._source, external_data=external)

    def _quantized(self, result: QuantizationResult | None) -> Self:
        """Wrap a result of this model, so that saving it cannot overwrite this model's files."""
        if result is None:
            return self
        quantized = type(self)(result.one_model().model)
        quantized._source = self._source
        return quantized
