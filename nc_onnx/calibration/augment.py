"""ONNXRTAugment: dump a model's tensors, and turn their ranges into scales and zero points."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import onnx
import onnx_ir as ir

from nc_onnx.calibration import dequantized
from nc_onnx.calibration.calibrator import Calibrator
from nc_onnx.calibration.probe import Probe, Readings
from nc_onnx.calibration.q_config import grid_of, grid_spanning
from nc_onnx.calibration.ranges import effective_range, with_constants
from nc_onnx.calibration.statistics import Statistics
from nc_onnx.config import QuantType
from nc_onnx.errors import ConfigError, DataError, suggest
from nc_onnx.graph.editor import GraphEditor
from nc_onnx.graph.loading import model_fingerprint
from nc_onnx.graph.model import ONNXModel
from nc_onnx.graph.normalize import convert_opset, infer_shapes, name_everything
from nc_onnx.graph.saving import to_proto
from nc_onnx.graph.values import array_of, name_of, sole_consumer
from nc_onnx.numerics.grid import Grid
from nc_onnx.numerics.observers import ActivationSpec
from nc_onnx.numerics.summaries import Range
from nc_onnx.registry import observers
from nc_onnx.runtime.data import Samples, load_samples
from nc_onnx.runtime.session import RuntimeOptions

_ALIASES = {"naive": "minmax", "kl": "entropy"}


class ONNXRTAugment:
    """Runs a model on samples with the tensors of selected nodes exposed.

    A node is selected if its type is in `dump_op_types` and its name is not in `black_nodes`, or
    if its name is in `white_nodes`. `iterations` lists the batches to use; by default, all.
    """

    def __init__(
        self,
        model_wrapper: ONNXModel,
        dataloader: Any,
        dump_op_types: Sequence[str],
        black_nodes: Sequence[str] = (),
        white_nodes: Sequence[str] = (),
        iterations: Sequence[int] = (),
        backend: str | Sequence[str] = ("CPUExecutionProvider",),
        reduce_range: bool = False,
    ) -> None:
        if not isinstance(model_wrapper, ONNXModel):
            raise ConfigError("model_wrapper must be an ONNXModel: pass ONNXModel(model).")
        self.model_wrapper, self.dataloader = model_wrapper, dataloader
        self.dump_op_types, self.iterations = list(dump_op_types), list(iterations)
        self.black_nodes, self.white_nodes = list(black_nodes), list(white_nodes)
        self.backend, self.reduce_range = backend, reduce_range
        self._options = RuntimeOptions((backend,) if isinstance(backend, str) else tuple(backend))
        self._statistics = Statistics()
        self._augmented: ir.Model | None = None
        self._augmented_proto: onnx.ModelProto | None = None
        self._tapped: dict[str, ir.Value] = {}
        self._activations: dict[str, dict[str, str]] = {}
        self._weights: dict[str, dict[str, str]] = {}

    @property
    def model(self) -> onnx.ModelProto:
        return self.model_wrapper.model

    @property
    def statistics(self) -> Statistics:
        """Everything measured so far. Save it, or assign loaded statistics to skip the runs."""
        return self._statistics

    @statistics.setter
    def statistics(self, statistics: Statistics) -> None:
        if statistics._model not in ("", model_fingerprint(self.model_wrapper._snapshot())):
            raise DataError("The statistics were collected on another model. Calibrate this one.")
        self._statistics = Statistics(statistics._model, statistics._summaries)

    def _augment_for_ranges(self) -> None:
        """Expose the tensors, and forget what was measured before the model was last edited."""
        self.augment_graph()
        fingerprint = model_fingerprint(self.model_wrapper._snapshot())
        if self._statistics._model not in ("", fingerprint):
            self._statistics = Statistics()
        self._statistics._model = fingerprint

    @property
    def augmented_model(self) -> onnx.ModelProto | None:
        """A copy of the model with the exposed main-graph tensors as extra outputs."""
        if self._augmented is None:
            return None
        if self._augmented_proto is None:
            model = self._augmented.clone()
            infer_shapes(model)  # a graph output must have a type
            values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
            for name in map(name_of, self._tapped.values()):
                if name in values and not values[name].is_graph_output():
                    model.graph.outputs.append(values[name])
            self._augmented_proto = to_proto(model)
        return self._augmented_proto

    @cached_property
    def _samples(self) -> Samples:
        if self.dataloader is None:
            raise DataError("This method runs the model, so ONNXRTAugment needs a dataloader.")
        limit = max(self.iterations) + 1 if self.iterations else None
        model = self._augmented or self.model_wrapper._snapshot()
        samples = load_samples(self.dataloader, model, limit=limit, add_batch_axis=False)
        if not self.iterations:
            return samples
        if chosen := sorted({index for index in self.iterations if 0 <= index < len(samples)}):
            return samples.subset(chosen)
        raise DataError(f"iterations={self.iterations} picks none of the {len(samples)} batches.")

    def _select(self, editor: GraphEditor, quantized: bool) -> dict[str, ir.Node]:
        named = {*self.black_nodes, *self.white_nodes}
        nodes = {
            dequantized.original_node_name(name, named) if quantized else name: node
            for name, node in editor.nodes.items()
        }
        # A quantizer removes folded activations, so there a missing name need not be a typo.
        unknown = sorted(named - nodes.keys())
        if unknown and (not quantized or len(unknown) == len(named)):
            hint = suggest(unknown[0], nodes)
            raise ConfigError(f"The model has no node {unknown[0]!r}. {hint}")
        white, black = set(self.white_nodes), set(self.black_nodes)
        return {
            name: node
            for name, node in nodes.items()
            if name in white or (node.op_type in self.dump_op_types and name not in black)
        }

    def augment_graph(self, activation_only: bool = False, weight_only: bool = False) -> None:
        """Expose the selected nodes' inputs and outputs, or only their outputs or constants."""
        if activation_only and weight_only:
            raise ConfigError("Choose one of activation_only and weight_only, or neither.")
        model = self.model_wrapper._snapshot()
        name_everything(model)
        if quantized := dequantized.is_quantized(model):
            convert_opset(model, 13)  # for DequantizeLinear with a scale per channel
        elif any(node.op_type == "Scan" for node in model.graph.all_nodes()):
            convert_opset(model, 9)  # before that, Scan had a batch axis
        editor = GraphEditor(model)
        names: dict[str, str] = {}
        self._activations, self._weights = {}, {}
        for name, node in self._select(editor, quantized).items():
            inputs = {name_of(v): name_of(v) for v in node.inputs if v is not None}
            outputs = {name_of(v): name_of(v) for v in node.outputs if v.name}
            weights = {key: key for key in inputs if array_of(editor.values[key]) is not None}
            if quantized:
                outputs = dict(dequantized.real_output(editor, editor.values[k]) for k in outputs)
                weights = dequantized.real_weights(editor, node)
                inputs = dequantized.real_inputs(editor, node) | weights
            self._activations[name], self._weights[name] = outputs, weights
            names.update(
                weights if weight_only else outputs if activation_only else inputs | outputs
            )
        editor.commit()
        self._augmented, self._augmented_proto = model, None
        self._tapped = {name: editor.values[tensor] for name, tensor in names.items()}

    def _run(self, tapped: Mapping[str, ir.Value]) -> Iterator[Readings]:
        assert self._augmented is not None
        probe = Probe(self._augmented, tapped.values(), self._options)
        for sample in self._samples:
            readings = probe.run(sample)
            yield {name: readings.get(name_of(value), []) for name, value in tapped.items()}

    def _exposed(self) -> dict[str, ir.Value]:
        if self._augmented is None:
            raise ConfigError("Call augment_graph() first.")
        return {
            **{name_of(value): value for value in self._augmented.graph.outputs},
            **self._tapped,
        }

    def get_intermediate_outputs(
        self, calib_mode: str | None = None
    ) -> tuple[list[str], dict[str, list[Any]]]:
        """The exposed names, and for each its array per batch, or with "naive" its [min, max]."""
        if calib_mode not in (None, "naive"):
            raise ConfigError(f"calib_mode must be None or 'naive', not {calib_mode!r}.")
        exposed = self._exposed()
        collected: dict[str, list[Any]] = {name: [] for name in exposed}
        for readings in self._run(exposed):
            for name, arrays in readings.items():
                if calib_mode is not None:
                    arrays = [[a.min(), a.max()] for a in arrays if getattr(a, "size", 0)]
                collected[name].extend(arrays)
        return list(exposed), collected

    def _thresholds(self, specs: Mapping[str, ActivationSpec]) -> dict[str, tuple[float, float]]:
        assert self._augmented is not None
        exposed, summaries = self._exposed(), self.statistics._summaries
        reuse = self.dataloader is None and summaries
        calibrator = Calibrator(
            self._augmented, None if reuse else self._samples, self._options, summaries
        )
        constants = {name: array_of(exposed[name]) for name in specs}
        ranges = calibrator.thresholds(
            {name_of(exposed[n]): specs[n] for n in specs if constants[n] is None}
        )
        for name, array in constants.items():
            if array is not None and array.dtype.kind == "f" and array.size:
                ranges[name_of(exposed[name])] = float(array.min()), float(array.max())
        return {n: ranges[name_of(exposed[n])] for n in specs if name_of(exposed[n]) in ranges}

    def dump_minmax(self, calib_mode: str = "naive") -> dict[str, tuple[float, float]]:
        """Each float tensor's range over all batches. `calib_mode` may name any observer."""
        self._augment_for_ranges()
        spec = ActivationSpec(method=_observer(calib_mode))
        return self._thresholds(dict.fromkeys(self._exposed(), spec))

    def dump_calibration(
        self, q_config: Mapping[str, Any], calib_mode: str = "naive"
    ) -> dict[str, list[Any]]:
        """`[zero_point, scale]` for each tensor. With "naive", a node's own `algorithm` counts."""
        self._augment_for_ranges()
        specs = {}
        for name, value in self._exposed().items():
            entries = [_activation(q_config, n) for n in (value.producer(), *value.consumers())]
            own = next((entry["algorithm"] for entry in entries if "algorithm" in entry), "naive")
            method = _observer(own if calib_mode == "naive" else calib_mode)
            specs[name] = ActivationSpec(self._grid(q_config, value), method)
        return self.calculate_quantization_params(q_config, self._thresholds(specs))

    def _values(self) -> dict[str, ir.Value]:
        model = self._augmented or self.model_wrapper._snapshot()
        name_everything(model)
        return ir.convenience.create_value_mapping(model.graph)

    def _grid(self, q_config: Mapping[str, Any], value: ir.Value | None) -> Grid:
        on_tensorrt = "TensorrtExecutionProvider" in self.backend
        entry = _activation(q_config, value.producer() if value is not None else None)
        return grid_of(
            entry, QuantType.QInt8 if on_tensorrt else QuantType.QUInt8, self.reduce_range
        )

    def calculate_quantization_params(
        self,
        q_config: Mapping[str, Any],
        quantization_thresholds: Mapping[str, Sequence[float]] | None,
    ) -> dict[str, list[Any]]:
        """`[zero_point, scale]` for each `[min, max]`. A range that is not finite gets none."""
        if quantization_thresholds is None:
            raise ConfigError("quantization_thresholds is None. Get them from dump_minmax().")
        values = self._values()
        parameters = {}
        for name, (low, high) in quantization_thresholds.items():
            if Range(low, high).usable:
                value = values.get(name)
                grid = self._grid(q_config, value)
                parameters[name] = self.calculate_scale_zeropoint(
                    value.producer() if value is not None else None,
                    sole_consumer(value) if value is not None else None,
                    low,
                    high,
                    "sym" if grid.symmetric else "asym",
                    grid.dtype,
                    grid.span,
                )
        return parameters

    def calculate_scale_zeropoint(
        self,
        last_node: onnx.NodeProto | ir.Node | None,
        next_node: onnx.NodeProto | ir.Node | None,
        rmin: float,
        rmax: float,
        scheme: str,
        qType: int | QuantType,
        quantize_range: int,
    ) -> list[Any]:
        """`[zero_point, scale]` for a tensor, narrowed to what its sole consumer keeps of it."""
        if not Range(rmin, rmax).usable:
            raise DataError(f"No scale covers [{rmin}, {rmax}]. Leave that tensor in float.")
        low, high = effective_range(self._node(last_node), self._node(next_node), rmin, rmax)
        scale, zero_point = grid_spanning(qType, scheme, quantize_range).fit(low, high)
        return [zero_point[()], scale[()]]

    def _node(self, node: onnx.NodeProto | ir.Node | None) -> ir.Node | None:
        if not isinstance(node, onnx.NodeProto):
            return node
        return with_constants(node, self._values() if node.op_type == "Clip" else {})

    def dump_tensor(self, activation: bool = True, weight: bool = False) -> dict[str, Any]:
        """The white nodes' outputs per batch and their weights, dequantized, by original name."""
        self.augment_graph()
        assert self._augmented is not None
        values = ir.convenience.create_value_mapping(self._augmented.graph)
        white = [name for name in self.white_nodes if name in self._activations]
        result: dict[str, Any] = {}
        if activation:
            tensors = _listed(self._activations, white, values)
            result["activation"] = [
                _by_node(self._activations, white, readings) for readings in self._run(tensors)
            ]
        if weight:
            probe = Probe(
                self._augmented, _listed(self._weights, white, values).values(), self._options
            )
            result["weight"] = _by_node(self._weights, white, probe.run({}))
        return result


def _observer(name: str) -> str:
    return observers.find(_ALIASES.get(str(name).lower(), str(name)))


def _activation(q_config: Mapping[str, Any], node: ir.Node | None) -> Mapping[str, Any]:
    entry = q_config.get(name_of(node))
    return (entry.get("activation") or {}) if isinstance(entry, Mapping) else {}


def _listed(
    tensors: Mapping[str, Mapping[str, str]], nodes: list[str], values: Mapping[str, ir.Value]
) -> dict[str, ir.Value]:
    return {tensor: values[tensor] for node in nodes for tensor in tensors[node].values()}


def _by_node(
    tensors: Mapping[str, Mapping[str, str]], nodes: list[str], readings: Readings
) -> dict[str, dict[str, Any]]:
    return {
        node: {name: readings[key][-1] for name, key in tensors[node].items() if readings.get(key)}
        for node in nodes
        if tensors[node]
    }
