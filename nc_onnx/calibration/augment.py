"""ONNXRTAugment, which reads a model's tensors and turns their ranges into scales."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import onnx
import onnx_ir as ir

from nc_onnx.calibration.cache import SummaryCache, observe
from nc_onnx.calibration.overlap import run_each
from nc_onnx.calibration.probe import Probe, Readings, Transform
from nc_onnx.calibration.q_config import grid_of, grid_spanning
from nc_onnx.calibration.ranges import effective_range
from nc_onnx.calibration.statistics import Need, Statistics, Summary, summaries_for
from nc_onnx.calibration.taps import Feed, NodeTensors, Taps
from nc_onnx.config import QuantType
from nc_onnx.data import Samples, load_samples
from nc_onnx.errors import ConfigError, DataError, ModelError, suggest
from nc_onnx.graph.loading import model_fingerprint
from nc_onnx.graph.model import ONNXModel
from nc_onnx.graph.normalize import name_everything
from nc_onnx.graph.pieces import leave_weights_in_place
from nc_onnx.graph.spill import is_huge
from nc_onnx.graph.values import array_of, name_of, sole_consumer
from nc_onnx.numerics.grid import Grid
from nc_onnx.numerics.observers import ActivationSpec
from nc_onnx.numerics.summaries import Range
from nc_onnx.progress import track
from nc_onnx.registry import observers
from nc_onnx.runtime.session import RuntimeOptions

_ALIASES = {"naive": "minmax", "kl": "entropy"}


class ONNXRTAugment:
    """Runs a model on samples, with the tensors of the selected nodes exposed as outputs.

    A node is selected if its type is in `dump_op_types` and its name is not in `black_nodes`, or if
    its name is in `white_nodes`.

    Args:
        model_wrapper: The model, float or quantized. It is not changed.
        dataloader: The samples, as `(inputs, label)` batches or any other data source. It may be
            None if no method has to run the model.
        dump_op_types: The operator types to select.
        black_nodes: The names of nodes to leave out.
        white_nodes: The names of nodes to select, whatever their type.
        iterations: The indices of the batches to use. By default all are used.
        backend: The execution provider, or a list of them.
        reduce_range: Whether 8-bit scales are computed for half of the levels.
    """

    def __init__(
        self,
        model_wrapper: ONNXModel,
        dataloader: Any,
        dump_op_types: Sequence[str],
        black_nodes: Sequence[str] = (),
        white_nodes: Sequence[str] = (),
        iterations: Sequence[int] = (),
        backend: str | Sequence[str] | RuntimeOptions = ("CPUExecutionProvider",),
        reduce_range: bool = False,
    ) -> None:
        if not isinstance(model_wrapper, ONNXModel):
            raise ConfigError("model_wrapper must be an ONNXModel: pass ONNXModel(model).")
        self.model_wrapper = model_wrapper
        self.dataloader = dataloader
        self.dump_op_types = list(dump_op_types)
        self.iterations = list(iterations)
        self.black_nodes = list(black_nodes)
        self.white_nodes = list(white_nodes)
        self.backend = backend
        self.reduce_range = reduce_range
        self._options = backend if isinstance(backend, RuntimeOptions) else RuntimeOptions(backend)
        self._statistics = Statistics()
        self._taps: Taps | None = None

    @property
    def model(self) -> onnx.ModelProto:
        """The model as a ModelProto."""
        return self.model_wrapper.model

    @property
    def statistics(self) -> Statistics:
        """The statistics collected so far. Assign saved ones to avoid running the model."""
        return self._statistics

    @statistics.setter
    def statistics(self, statistics: Statistics) -> None:
        model = self.model_wrapper._snapshot()
        fingerprint = model_fingerprint(model) if statistics._model else ""
        self._statistics = Statistics(fingerprint, summaries_for(statistics, model))

    def _augment_for_ranges(self) -> Taps:
        """Expose the tensors, and drop any statistics from before the model was last edited."""
        self.augment_graph()
        fingerprint = model_fingerprint(self.model_wrapper._snapshot())
        if self._statistics._model not in ("", fingerprint):
            self._statistics = Statistics()
        self._statistics._model = fingerprint
        return self._current_taps()

    @property
    def augmented_model(self) -> onnx.ModelProto | None:
        """A copy of the model with the exposed main-graph tensors as extra outputs."""
        return None if self._taps is None else self._taps.proto

    def _current_taps(self) -> Taps:
        if self._taps is None:
            raise ConfigError("Call augment_graph() first.")
        return self._taps

    def _graph(self) -> ir.Model:
        """The model that is run. Callers must not edit it."""
        wrapper = self.model_wrapper
        return self._taps.model if self._taps else wrapper._graph or wrapper._snapshot()

    @cached_property
    def _samples(self) -> Samples:
        if self.dataloader is None:
            raise DataError("This method runs the model, so ONNXRTAugment needs a dataloader.")
        limit = max(self.iterations) + 1 if self.iterations else None
        source = self.model_wrapper._source
        samples = load_samples(
            self.dataloader, self._graph(), limit=limit, add_batch_axis=False, source=source
        )
        if not self.iterations:
            return samples
        if chosen := sorted({index for index in self.iterations if 0 <= index < len(samples)}):
            return samples.subset(chosen)
        raise DataError(f"iterations={self.iterations} picks none of the {len(samples)} batches.")

    def augment_graph(self, activation_only: bool = False, weight_only: bool = False) -> None:
        """Expose the selected nodes' inputs and outputs, and set `augmented_model`.

        Args:
            activation_only: Expose only the nodes' outputs.
            weight_only: Expose only the nodes' constants.
        """
        if activation_only and weight_only:
            raise ConfigError("Choose one of activation_only and weight_only, or neither.")
        self._taps = Taps(
            self.model_wrapper._snapshot(),
            (self.dump_op_types, self.black_nodes, self.white_nodes),
            "weights" if weight_only else "outputs" if activation_only else "all",
        )

    def read_tensors(
        self,
        tensors: Collection[str | ir.Value],
        feeds: Iterable[Feed] | None = None,
        transform: Transform | None = None,
    ) -> Iterator[Readings]:
        """Read tensors, batch by batch. Only the nodes that they depend on are run.

        Args:
            tensors: The tensors, or their names.
            feeds: Batches to use in place of the dataloader's. They may give inner tensors too.
            transform: A function that edits each extracted part of the graph before it runs.

        Returns:
            An iterator with a `{name: arrays}` for each batch. A tensor has an array for each time
            that it was computed, so one inside a loop has many.
        """
        model = self._graph()
        feeds = self._samples if feeds is None else feeds
        names = [name for name in tensors if isinstance(name, str)]
        known = ir.convenience.create_value_mapping(model.graph) if names else {}
        for name in (name for name in names if name not in known):
            raise ModelError(f"The model has no tensor {name!r}. {suggest(name, known)}")
        values = [known[tensor] if isinstance(tensor, str) else tensor for tensor in tensors]
        if transform is None and is_huge(model):
            transform = leave_weights_in_place
        make_probe = partial(Probe, model, values, transform=transform)
        count = operator.length_hint(feeds) or operator.length_hint(self.dataloader)
        return run_each(make_probe, self._options, feeds, count)

    def summarize(
        self,
        needs: Sequence[Need],
        optional: Iterable[Need] = (),
        feeds: Iterable[Feed] | None = None,
    ) -> dict[Need, Summary]:
        """Collect statistics of tensors in one pass over the samples.

        Args:
            needs: The tensors, each with the kind of statistic that is wanted.
            optional: Further needs, which are skipped if the model lacks their tensor.
            feeds: Batches to use in place of the dataloader's.

        Returns:
            A `Range`, `Histogram` or `ChannelSummary` for each need.
        """
        present = ir.convenience.create_value_mapping(self._graph().graph)
        wanted = (*needs, *(need for need in optional if need.tensor in present))
        summaries = {need: need.empty_summary() for need in wanted}
        runs = self.read_tensors([need.tensor for need in summaries], feeds)
        for readings in track(runs, "Calibrating", operator.length_hint(feeds) or None):
            observe(summaries, readings)
            # Otherwise these arrays would stay in memory throughout the next run.
            del readings
        return summaries

    def get_intermediate_outputs(
        self, calib_mode: str | None = None
    ) -> tuple[list[str], dict[str, list[Any]]]:
        """Run the model, and keep the tensors that `augment_graph` exposed.

        Args:
            calib_mode: None to keep the arrays, or "naive" to keep each one's `[min, max]`.

        Returns:
            The tensors' names, and a dict with each tensor's list of results.
        """
        if calib_mode not in (None, "naive"):
            raise ConfigError(f"calib_mode must be None or 'naive', not {calib_mode!r}.")
        taps = self._current_taps()
        collected: dict[str, list[Any]] = {name: [] for name in taps.exposed}
        for readings in self.read_tensors(taps.exposed.values()):
            for name, value in taps.exposed.items():
                arrays = readings.get(name_of(value), [])
                if calib_mode is not None:
                    arrays = [[a.min(), a.max()] for a in arrays if getattr(a, "size", 0)]
                collected[name].extend(arrays)
        return list(collected), collected

    def _thresholds(self, specs: Mapping[str, ActivationSpec]) -> dict[str, tuple[float, float]]:
        exposed = self._current_taps().exposed
        summaries = self._statistics._summaries
        cache = SummaryCache(
            None if self.dataloader is None and summaries else self.summarize, summaries
        )
        constants = {name: array_of(exposed[name]) for name in specs}
        ranges = cache.thresholds(
            {name_of(exposed[n]): specs[n] for n in specs if constants[n] is None}
        )
        for name, array in constants.items():
            if array is not None and array.dtype.kind == "f" and array.size:
                ranges[name_of(exposed[name])] = float(array.min()), float(array.max())
        return {n: ranges[name_of(exposed[n])] for n in specs if name_of(exposed[n]) in ranges}

    def dump_minmax(self, calib_mode: str = "naive") -> dict[str, tuple[float, float]]:
        """Calibrate the range of each float tensor over all batches.

        Args:
            calib_mode: "naive" for the minimum and maximum, or the name of any observer.

        Returns:
            `{tensor name: (low, high)}`.
        """
        spec = ActivationSpec(method=_observer(calib_mode))
        return self._thresholds(dict.fromkeys(self._augment_for_ranges().exposed, spec))

    def dump_calibration(
        self, q_config: Mapping[str, Any], calib_mode: str = "naive"
    ) -> dict[str, list[Any]]:
        """Calibrate the scale and zero point of each float tensor.

        Args:
            q_config: The settings by node name. A tensor gets the type and scheme of its producer's
                "activation" entry, or else uint8 (int8 on TensorRT).
            calib_mode: The name of an observer. With "naive", a node's own "algorithm" is used.

        Returns:
            `{tensor name: [zero_point, scale]}`, as NumPy scalars.
        """
        specs = {}
        for name, value in self._augment_for_ranges().exposed.items():
            entries = [_activation(q_config, n) for n in (value.producer(), *value.consumers())]
            own = next((entry["algorithm"] for entry in entries if "algorithm" in entry), "naive")
            method = _observer(own if calib_mode == "naive" else calib_mode)
            specs[name] = ActivationSpec(self._grid(q_config, value), method)
        return self.calculate_quantization_params(q_config, self._thresholds(specs))

    def _values(self) -> dict[str, ir.Value]:
        model = self._taps.model if self._taps else self.model_wrapper._snapshot()
        name_everything(model)
        return ir.convenience.create_value_mapping(model.graph)

    def _grid(self, q_config: Mapping[str, Any], value: ir.Value | None) -> Grid:
        names = (p if isinstance(p, str) else p[0] for p in self._options.providers)
        on_tensorrt = "TensorrtExecutionProvider" in names
        entry = _activation(q_config, value.producer() if value is not None else None)
        return grid_of(
            entry, QuantType.QInt8 if on_tensorrt else QuantType.QUInt8, self.reduce_range
        )

    def calculate_quantization_params(
        self,
        q_config: Mapping[str, Any],
        quantization_thresholds: Mapping[str, Sequence[float]] | None,
    ) -> dict[str, list[Any]]:
        """Compute scales and zero points from given ranges.

        Args:
            q_config: The settings by node name, as for `dump_calibration`.
            quantization_thresholds: `{tensor name: [min, max]}`.

        Returns:
            `{tensor name: [zero_point, scale]}`. A tensor whose range is not finite is left out.
        """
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
        """Compute one tensor's scale and zero point.

        Args:
            last_node: The tensor's producer, or None. An activation fused into it sets the range.
            next_node: The tensor's only consumer, or None. A Relu or Clip narrows the range.
            rmin: The tensor's minimum.
            rmax: The tensor's maximum.
            scheme: "sym" or "asym".
            qType: The integer type, as an ONNX type number or a QuantType.
            quantize_range: The number of steps between the lowest and the highest level.

        Returns:
            `[zero_point, scale]`, as NumPy scalars.
        """
        if not Range(rmin, rmax).usable:
            raise DataError(f"No scale covers [{rmin}, {rmax}]. Leave that tensor in float.")
        low, high = effective_range(self._node(last_node), self._node(next_node), rmin, rmax)
        scale, zero_point = grid_spanning(qType, scheme, quantize_range).fit(low, high)
        return [zero_point[()], scale[()]]

    def _node(self, node: onnx.NodeProto | ir.Node | None) -> ir.Node | None:
        if not isinstance(node, onnx.NodeProto):
            return node
        detached = ir.serde.deserialize_node(node)
        values = self._values() if node.op_type == "Clip" else {}
        for value in (v for v in detached.inputs if v is not None and v.name in values):
            value.const_value = ir.convenience.get_const_tensor(values[name_of(value)])
        return detached

    def dump_tensor(self, activation: bool = True, weight: bool = False) -> dict[str, Any]:
        """Read the outputs and weights of the nodes in `white_nodes`.

        A quantized model's tensors come back dequantized, under the float model's names.

        Args:
            activation: Whether to read the nodes' outputs.
            weight: Whether to read the nodes' weights.

        Returns:
            The requested keys of `{"activation": [{node: {tensor: array}} for each batch],
            "weight": {node: {tensor: array}}}`.
        """
        self.augment_graph()
        taps = self._current_taps()
        white = [name for name in self.white_nodes if name in taps.activations]
        result: dict[str, Any] = {}
        if activation:
            outputs = {name: taps.activations[name] for name in white}
            result["activation"] = self._by_node(outputs, self._samples)
        if weight:
            weights = {name: taps.weights[name] for name in white}
            (result["weight"],) = self._by_node(weights, [{}])
        return result

    def _by_node(self, tensors: NodeTensors, feeds: Iterable[Feed]) -> list[dict[str, Any]]:
        """For each feed, the last value of each of `tensors`, by node and by original name."""
        keys = [key for own in tensors.values() for key in own.values()]
        return [
            {
                node: {name: readings[key][-1] for name, key in own.items() if readings.get(key)}
                for node, own in tensors.items()
                if own
            }
            for readings in self.read_tensors(keys, feeds)
        ]


def _observer(name: str) -> str:
    return observers.find(_ALIASES.get(str(name).lower(), str(name)))


def _activation(q_config: Mapping[str, Any], node: ir.Node | None) -> Mapping[str, Any]:
    entry = q_config.get(name_of(node))
    return (entry.get("activation") or {}) if isinstance(entry, Mapping) else {}
