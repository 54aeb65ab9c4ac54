"""ONNXRTAdaptor, through which another framework's tuning loop quantizes and evaluates."""

from __future__ import annotations

import copy
import io
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.adaptor._capability import capability
from nc_onnx.adaptor._requantize import set_constants
from nc_onnx.adaptor._settings import AdaptorSettings
from nc_onnx.calibration.augment import ONNXRTAugment
from nc_onnx.config import FALLBACKS
from nc_onnx.data import load_samples
from nc_onnx.errors import ConfigError, DataError, check_choice, check_positive, suggest
from nc_onnx.files import atomic_write, upgraded
from nc_onnx.graph.loading import ModelSource
from nc_onnx.graph.model import ONNXModel, read_any
from nc_onnx.graph.normalize import normalize
from nc_onnx.graph.source import Source
from nc_onnx.graph.values import name_of
from nc_onnx.ops.quantized import is_quantized
from nc_onnx.quantizer.quantizer import Quantizer
from nc_onnx.runtime.session import Session

FORMAT_VERSION = 1

Model = ModelSource | ONNXModel


def _prepared(model: Model) -> tuple[ir.Model, Source]:
    """A normalised copy of the model, and where it came from."""
    prepared, source = read_any(model)
    normalize(prepared)
    return prepared, source


class ONNXRTAdaptor:
    """Quantizes, evaluates and inspects models for another framework's tuning loop.

    Every method takes a model as a path, a ModelProto or an ONNXModel. Only `set_tensor` changes
    the model that it is given.

    Args:
        framework_specific_info: The settings. Every key is optional, and others are errors.

            - `approach`: "post_training_static_quant" (the default), "post_training_dynamic_quant",
              or "post_training_auto_quant", which offers both.
            - `backend`: "default" for the CPU, "onnxrt_cuda_ep" or "onnxrt_trt_ep".
            - `device`: "cpu", or "gpu" with one of the GPU backends.
            - `format`: "qoperator" or "qdq". The latter is the default only for TensorRT.
            - `reduce_range`: 7-bit weights, which do not saturate without VNNI. It is on by default
              for the CPU backend, whichever processor this is.
            - `graph_optimization`: onnxruntime's level in `evaluate`, from "DISABLE_ALL" to
              "ENABLE_ALL" (the default), alone or as `{"level": ...}`.
            - `recipes`: `first_conv_or_matmul_quantization`, `last_conv_or_matmul_quantization`,
              `add_qdq_pair_to_weight`, `dedicated_qdq_pair` and `optypes_to_exclude_output_quant`.
            - `workspace_path`: where `inspect_tensor` saves.
            - `q_dataloader`: the data for a call of `quantize` that passes None.
            - `random_seed`: any value, since no result depends on chance.
    """

    def __init__(self, framework_specific_info: Mapping[str, Any] | None = None) -> None:
        self._settings = AdaptorSettings(framework_specific_info or {})
        #: The optimised model whose node names the last `query_fw_capability` returned.
        self.pre_optimized_model: ONNXModel | None = None
        self._float_predictions: list[Any] = []

    def query_fw_capability(self, model: Model) -> dict[str, Any]:
        """List the ways in which each node can be quantized.

        Args:
            model: The float model.

        Returns:
            `{"optypewise": {type: options}, "opwise": {(name, type): options}}`. The last option of
            each list is float.
        """
        prepared, _ = _prepared(model)
        settings = self._settings
        self.pre_optimized_model = ONNXModel(prepared)
        return capability(
            prepared,
            settings.modes,
            signed=settings.on_tensorrt,
            skip_first=settings.skip_first,
            skip_last=settings.skip_last,
        )

    def quantize(
        self, tune_cfg: Mapping[str, Any], model: Model, data_loader: Any, q_func: None = None
    ) -> ONNXModel:
        """Quantize a copy of a model with one option for each node.

        Args:
            tune_cfg: Its "op" maps `(name, type)` to an option, and other nodes stay float.
                "calib_iteration" limits the batches, or else "calib_sampling_size" the samples.
            model: The float model.
            data_loader: The calibration data. With None, the adaptor's "q_dataloader" is used.
            q_func: Must be None, since there is no quantization-aware training.

        Returns:
            The quantized model. Its `q_config` can be stored as JSON and passed to `recover`.
        """
        if q_func is not None:
            raise ConfigError("q_func is for training, and this adaptor quantizes after it.")
        if not isinstance(tune_cfg, Mapping) or not isinstance(tune_cfg.get("op"), Mapping):
            raise ConfigError(
                "tune_cfg needs 'op': a dict from (name, type) to that node's choice."
            )
        prepared, source = _prepared(model)
        nodes = {name_of(node): node for node in prepared.graph.all_nodes()}
        chosen = {}
        for key, choice in tune_cfg["op"].items():
            name = key if isinstance(key, str) else key[0]
            if name not in nodes:
                hint = suggest(name, nodes)
                raise ConfigError(f"The optimised model has no node {name!r}. {hint}")
            chosen[name] = _entry(name, choice, self._settings.modes[0])
        static = [nodes[name] for name, entry in chosen.items() if _is_static(entry)]
        loader = self._settings.data_loader if data_loader is None else data_loader
        q_config = {
            "version": FORMAT_VERSION,
            "op": chosen,
            "options": copy.deepcopy(self._settings.quantizer),
            "scale_info": self._calibrate(prepared, source, static, chosen, loader, tune_cfg),
        }
        return _build(prepared, source, q_config)

    def _calibrate(
        self,
        model: ir.Model,
        source: Source,
        static: list[ir.Node],
        chosen: dict[str, Any],
        loader: Any,
        tune_cfg: Mapping[str, Any],
    ) -> dict[str, list[Any]]:
        if not static:
            return {}
        if loader is None:
            raise DataError("Static quantization needs a data_loader to calibrate on.")
        batches = tune_cfg.get("calib_iteration")
        size = tune_cfg.get("calib_sampling_size")
        samples = load_samples(
            loader, model, limit=batches or size, add_batch_axis=False, source=source
        )
        if size is not None and batches is None:
            check_positive("calib_sampling_size", size)
            rows = np.cumsum([len(np.atleast_1d(next(iter(feed.values())))) for feed in samples])
            samples = samples[: int(np.searchsorted(rows, size)) + 1]
        # A matrix product's bias is added before its output is quantized.
        biases = [n for node in static for n in node.successors() if n.op_type == "Add"]
        augment = ONNXRTAugment(
            ONNXModel(model),
            samples,
            [],
            white_nodes=[name_of(node) for node in (*static, *biases)],
            backend=self._settings.provider,
        )
        return {
            name: [zero_point.dtype.name, zero_point.item(), scale.item()]
            for name, (zero_point, scale) in augment.dump_calibration(chosen).items()
        }

    def recover(self, model: Model, q_config: Mapping[str, Any]) -> ONNXModel:
        """Build a quantized model again, without any data.

        Args:
            model: The float model.
            q_config: The `q_config` of a model that `quantize` returned.

        Returns:
            A model equal to that one.
        """
        stored = {"version": FORMAT_VERSION, **upgraded(q_config, "a q_config", ConfigError)}
        return _build(*_prepared(model), copy.deepcopy(stored))

    def evaluate(
        self,
        input_graph: Model,
        dataloader: Any,
        postprocess: Callable[[tuple[Any, Any]], tuple[Any, Any]] | None = None,
        metrics: Any = None,
        measurer: Any = None,
        iteration: int = -1,
        tensorboard: bool = False,
        fp32_baseline: bool = False,
    ) -> Any:
        """Run a model over a data set, and compute metrics.

        Args:
            input_graph: The model.
            dataloader: The batches, each as `(inputs, label)`.
            postprocess: Maps `(predictions, labels)` to what the metrics get.
            metrics: One or several objects with `update(predictions, labels)` and `result()`. One
                whose `compare_label` is false gets the float model's predictions as labels.
            measurer: An object whose `start` and `end` are called around each run.
            iteration: The most batches to run, or -1 for all.
            tensorboard: Must be False.
            fp32_baseline: Whether this is the float model, whose predictions are then kept.

        Returns:
            The metric's result, a list of results for several metrics, or 0 for none.
        """
        if tensorboard:
            raise ConfigError("There is no TensorBoard output. Use inspect_tensor, or a report.")
        listed = (
            list(metrics) if isinstance(metrics, Sequence) else [metrics] * (metrics is not None)
        )
        against_float = [not getattr(metric, "compare_label", True) for metric in listed]
        model, source = read_any(input_graph)
        limit = None if iteration == -1 else iteration
        samples = load_samples(dataloader, model, limit=limit, add_batch_axis=False, source=source)
        if fp32_baseline:
            self._float_predictions = []
        elif any(against_float) and len(self._float_predictions) < len(samples):
            raise ConfigError(
                "Evaluate the float model on these samples first, with fp32_baseline."
            )
        settings = self._settings
        session = Session(model, settings.runtime, optimization=settings.optimization)
        for metric in listed:
            if hasattr(metric, "reset"):
                metric.reset()
        for index, sample in enumerate(samples):
            if measurer is not None:
                measurer.start()
            predictions = session.run(sample)
            if measurer is not None:
                measurer.end()
            labels = samples.labels[index] if samples.labels else None
            if postprocess is not None:
                predictions, labels = postprocess((predictions, labels))
            if fp32_baseline and any(against_float):
                self._float_predictions.append(predictions)
            for metric, is_relative in zip(listed, against_float, strict=True):
                metric.update(
                    predictions, self._float_predictions[index] if is_relative else labels
                )
        results = [metric.result() for metric in listed]
        return results[0] if len(results) == 1 else results or 0

    def inspect_tensor(
        self,
        model: Model,
        dataloader: Any,
        op_list: Sequence[str | tuple[str, str]] = (),
        iteration_list: Sequence[int] = (),
        inspect_type: str = "activation",
        save_to_disk: bool = False,
        save_path: str | os.PathLike[str] | None = None,
        quantization_cfg: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Read nodes' outputs and weights as real numbers, under the float model's names.

        Args:
            model: The model, float or quantized.
            dataloader: The batches.
            op_list: The nodes, by name or as `(name, type)`. By default they are those of
                `quantization_cfg`, or of the model's own `q_config`, or else all.
            iteration_list: The indices of the batches to use. By default all are used.
            inspect_type: "activation", "weight" or "all".
            save_to_disk: Whether to write inspect_result.npz too.
            save_path: The folder for that file. By default it is the adaptor's "workspace_path".
            quantization_cfg: A `tune_cfg` or `q_config` that names the nodes.

        Returns:
            The tensors, in the layout of `ONNXRTAugment.dump_tensor`.
        """
        check_choice("inspect_type", inspect_type, ("activation", "weight", "all"))
        folder = save_path or self._settings.workspace_path
        if save_to_disk and folder is None:
            raise ConfigError("save_to_disk needs save_path, or the adaptor's workspace_path.")
        loaded = read_any(model)[0]
        present = [name_of(node) for node in loaded.graph.all_nodes()]
        listed = op_list or (quantization_cfg or getattr(model, "q_config", None) or {}).get("op")
        names = [key if isinstance(key, str) else key[0] for key in listed or ()]
        # Capabilities name the nodes of the optimised model, which the original may not have.
        if not is_quantized(loaded) and not (all(present) and set(names) <= set(present)):
            normalize(loaded)
            present = [name_of(node) for node in loaded.graph.all_nodes()]
        augment = ONNXRTAugment(
            ONNXModel(loaded),
            dataloader,
            [],
            white_nodes=names or present,
            iterations=iteration_list,
            backend=self._settings.provider,
        )
        tensors = augment.dump_tensor(inspect_type != "weight", inspect_type != "activation")
        if save_to_disk and folder is not None:
            _save_tensors(tensors, Path(folder) / "inspect_result.npz")
        return tensors

    def set_tensor(self, model: Model, tensor_dict: Mapping[str, Any]) -> ONNXModel:
        """Replace constants. Quantized ones keep their scales, and values beyond them saturate.

        Args:
            model: An ONNXModel is changed in place, and any other model is copied.
            tensor_dict: The new real values, by the constants' names in the float model.

        Returns:
            The changed model.
        """
        wrapper = model if isinstance(model, ONNXModel) else ONNXModel(read_any(model)[0])
        set_constants(wrapper.ir_model, tensor_dict)
        return wrapper

    def save(self, model: Model, path: str | os.PathLike[str]) -> None:
        """Write `model` as best_model.onnx into the folder `path`."""
        wrapper = model if isinstance(model, ONNXModel) else ONNXModel(model)
        wrapper.save(Path(path) / "best_model.onnx")


def _entry(name: str, choice: Any, default_mode: str) -> Any:
    """Convert a node's option to Quantizer's form. Of listed alternatives, the first is taken."""
    if not isinstance(choice, Mapping) or not isinstance(choice.get("activation"), Mapping):
        raise ConfigError(f"The choice for {name!r} needs an 'activation' dict, found {choice!r}.")
    entry = {
        side: {k: v[0] if isinstance(v, list | tuple) else v for k, v in choice[side].items()}
        for side in ("weight", "activation")
        if side in choice
    }
    if (dtype := entry["activation"].get("dtype")) in FALLBACKS:
        return dtype
    entry["activation"].setdefault("quant_mode", default_mode)
    return entry


def _is_static(entry: Any) -> bool:
    return isinstance(entry, dict) and entry["activation"]["quant_mode"] == "static"


def _build(model: ir.Model, source: Source, q_config: dict[str, Any]) -> ONNXModel:
    nodes = {name_of(node): node.op_type for node in model.graph.all_nodes()}
    try:
        unknown = [name for name in q_config["op"] if name not in nodes]
        parameters = {
            name: [np.dtype(dtype).type(zero_point), np.float32(scale)]
            for name, (dtype, zero_point, scale) in q_config["scale_info"].items()
        }
        options = dict(q_config["options"])
        mode = options.pop("mode")
    except (KeyError, TypeError, ValueError, OverflowError, AttributeError) as error:
        raise ConfigError(f"The q_config is damaged ({error!r}). Quantize again.") from error
    if unknown:
        raise ConfigError(f"The q_config is for another model: this one has no {unknown[0]!r}.")
    wrapper = ONNXModel(model)
    op_types = list(dict.fromkeys(nodes.values()))
    quantizer = Quantizer(
        wrapper, q_config["op"], mode, True, parameters, op_types, FALLBACKS, **options
    )
    quantizer.quantize_model()
    wrapper.q_config = q_config
    # The files beside the float model say how to read samples for this one too.
    wrapper._source = Source(path=source.path)
    return wrapper


def _save_tensors(tensors: dict[str, Any], path: Path) -> None:
    groups = {f"activation/{n}": nodes for n, nodes in enumerate(tensors.get("activation", ()))}
    arrays = {
        f"{prefix}/{node}/{name}": array
        for prefix, nodes in {**groups, "weight": tensors.get("weight", {})}.items()
        for node, found in nodes.items()
        for name, array in found.items()
        if isinstance(array, np.ndarray) and array.dtype != object
    }
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)  # type: ignore[arg-type]
    atomic_write(path, buffer.getvalue())
