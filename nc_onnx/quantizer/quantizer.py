"""Quantizer, which writes the quantized nodes for a plan or a per-node config."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from nc_onnx.calibration.q_config import grid_of
from nc_onnx.config import QuantType
from nc_onnx.errors import ConfigError, ModelError
from nc_onnx.graph.edits import drop_if_unused
from nc_onnx.graph.loading import ModelSource
from nc_onnx.graph.model import ONNXModel
from nc_onnx.graph.narrowing import narrow
from nc_onnx.graph.normalize import convert_opset, name_everything
from nc_onnx.graph.provenance import originals_of, set_originals
from nc_onnx.graph.traversal import all_nodes
from nc_onnx.graph.values import array_of, name_of
from nc_onnx.numerics.grid import Array
from nc_onnx.numerics.weights import WeightSpec
from nc_onnx.ops.layers import layer_at
from nc_onnx.quantizer import biases, pairs
from nc_onnx.quantizer.casts import Caster
from nc_onnx.quantizer.lookahead import rounding_ahead
from nc_onnx.quantizer.nodes import insert_pairs
from nc_onnx.quantizer.operators import OperatorWriter
from nc_onnx.quantizer.opsets import (
    default_opset,
    has_channel_pairs,
    keep_pairs_runnable,
    required_opset,
)
from nc_onnx.quantizer.plan import Mode, Plan
from nc_onnx.quantizer.prepare import expose_constants_and_types, prepare
from nc_onnx.quantizer.q_config import plan_from_q_config, wants_operators
from nc_onnx.quantizer.storage import QuantizedValue
from nc_onnx.quantizer.tensors import NodeLike, Tensors, along

_QUANTIZED_MODES = (Mode.STATIC, Mode.DYNAMIC, Mode.WEIGHT_ONLY)
_HALF_TYPES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}


class Quantizer:
    """Quantizes a model in place, node by node.

    `quantize_model` runs `insert_qdq`, `remove_redundant_pairs`, `convert_qdq_to_operator_oriented`
    and `merge_dedicated_qdq_pair`. Each can be called alone, and leaves a valid model. The methods
    for single tensors queue their nodes in `new_nodes`, and the next step puts those in the graph.

    A node that no kernel takes keeps its Q/DQ pairs: int8 activations with uint8 weights, Attention
    on int8 activations, and a dynamic Conv with a zero point for each channel. An LSTM with
    asymmetric per-channel or int8 weights stores integers and computes in float. A "bf16" node
    rounds its inputs and outputs, and computes in float32. Opsets below 10 are converted to 11, and
    further if the result needs it. Below opset 13, "qdq" gives a weight one scale.

    Args:
        model: A path, a ModelProto or an ONNXModel. A file is not changed.
        q_config: For each node name, `{"weight": ..., "activation": ...}` or a string of
            `fallback_list`. Other nodes stay float. It may also be a `Plan` for a normalised model,
            which holds every decision, so that no further argument is allowed.
        mode: "qdq" for Q/DQ pairs, or "qlinearops", "integerops" or a QuantizationMode for integer
            operators.
        static: Whether an entry without a "quant_mode" is static, and not dynamic.
        quantization_params: Each activation's `[zero_point, scale]`, as NumPy scalars.
        op_types_to_quantize: The operator types whose "weight" type and scheme are followed. The
            weights of other types are symmetric int8.
        fallback_list: Those of "fp32", "fp16" and "bf16" that `q_config` may use.
        reduce_range: Whether 8-bit weights use half of their levels.
        add_qdq_pair_to_weight: Whether weights stay float, behind a Q/DQ pair.
        optypes_to_exclude_output_quant: The operator types whose outputs get no Q/DQ pair.
        dedicated_qdq_pair: Whether each consumer of a tensor gets a pair of its own.
    """

    def __init__(
        self,
        model: ModelSource | ONNXModel,
        q_config: Mapping[str, Any] | Plan,
        mode: Any = "qdq",
        static: bool = True,
        quantization_params: Mapping[str, Sequence[Any]] | None = None,
        op_types_to_quantize: Sequence[str] = (),
        fallback_list: Sequence[str] = ("fp32",),
        reduce_range: bool | None = None,
        add_qdq_pair_to_weight: bool = False,
        optypes_to_exclude_output_quant: Sequence[str] = (),
        dedicated_qdq_pair: bool = False,
    ) -> None:
        operators = wants_operators(mode)
        self.config = q_config
        self.mode = mode
        self.static = static
        self.quantization_params = quantization_params
        self.fallback_list = list(fallback_list)
        self.op_types_to_quantize = list(op_types_to_quantize)
        self.reduce_range = reduce_range
        self.model = model if isinstance(model, ONNXModel) else ONNXModel(model)
        if isinstance(q_config, Plan):
            variants = add_qdq_pair_to_weight, optypes_to_exclude_output_quant, dedicated_qdq_pair
            given = operators, not static, quantization_params, op_types_to_quantize, reduce_range
            if any((*given, *variants, self.fallback_list != ["fp32"])):
                raise ConfigError("A Plan holds every decision. Give Quantizer no other argument.")
            self._plan = q_config
        else:
            default_opset(model if isinstance(model, onnx.ModelProto) else self.model.ir_model)
            name_everything(self.model.ir_model)
            self._plan = plan_from_q_config(
                self.model.ir_model,
                q_config,
                quantization_params,
                operators=operators,
                static=static,
                op_types=op_types_to_quantize,
                fallbacks=fallback_list,
                reduce_range=bool(reduce_range),
                pair_on_weight=add_qdq_pair_to_weight,
                float_outputs=optypes_to_exclude_output_quant,
            )
            self._plan.dedicated_pairs = dedicated_qdq_pair
            expose_constants_and_types(self.model.ir_model)
        self.opset_version = self.check_opset_version()
        self._tensors = Tensors(self.model, self._plan)
        #: The quantized form of each float tensor, by that tensor's name.
        self.quantized_value_map = self._tensors.quantized
        self._caster = Caster(self._tensors.editor)
        self._visited: set[str] = set()
        self._prepared = False
        self._running_all_steps = False

    @property
    def new_nodes(self) -> list[onnx.NodeProto]:
        """The nodes that are queued for insertion. The next step puts them in the graph."""
        return self._tensors.storage.editor.queue

    @new_nodes.setter
    def new_nodes(self, nodes: Iterable[onnx.NodeProto]) -> None:
        self.new_nodes[:] = nodes

    def check_opset_version(self) -> int:
        """Return the model's opset, after converting it if quantization needs a newer one."""
        model = self.model.ir_model
        opset = default_opset(model)
        needed = max(required_opset(self._plan), 11 if opset < 10 else opset)
        convert_opset(model, needed)
        return needed

    def _require_opset(self, version: int) -> None:
        if self.opset_version < version:
            editor = self._tensors.editor
            editor.commit()
            convert_opset(editor.model, version)
            editor.attach(editor.model)
            self.opset_version = version

    def _end_step(self) -> None:
        """Make the model valid after a step, unless `quantize_model` is about to run the next."""
        if self._running_all_steps:
            return
        model = self._tensors.editor.model
        # Integer operators take per-channel scales at any opset. Pairs that remain do not.
        if self.opset_version < 13 and has_channel_pairs(model):
            self._require_opset(13)
        keep_pairs_runnable(model, self._plan)
        self.model._publish()

    def should_quantize(self, node: NodeLike) -> bool:
        """Whether the node is configured to be quantized."""
        plan = self._tensors.node_plan(node)
        return plan is not None and plan.mode in _QUANTIZED_MODES

    def should_cast(self, node: NodeLike) -> bool:
        """Whether the node is configured as anything but float32."""
        plan = self._tensors.node_plan(node)
        return plan is not None and plan.mode is not Mode.FLOAT

    def should_convert(self, node: NodeLike) -> bool:
        """Whether the node is to become an integer operator."""
        plan = self._tensors.node_plan(node)
        return plan is not None and plan.mode in _QUANTIZED_MODES and plan.operator_form

    def quantize_model(self) -> onnx.ModelProto:
        """Run every step, and return the quantized model."""
        self._apply()
        return self.model.model

    def _apply(self) -> None:
        self._running_all_steps = True
        try:
            self.insert_qdq()
            self.remove_redundant_pairs()
            self.convert_qdq_to_operator_oriented()
            self.merge_dedicated_qdq_pair()
        finally:
            self._running_all_steps = False
        # With a plan, listed weights are constants by now, and an input that is left must stay.
        if not isinstance(self.config, Plan):
            graph = self._tensors.editor.model.graph
            for value in [v for v in graph.inputs if v.is_initializer() and not v.uses()]:
                graph.inputs.remove(value)
                drop_if_unused(value)
        self._end_step()

    def insert_qdq(self) -> None:
        """Surround the configured nodes with Q/DQ pairs or Casts."""
        editor = self._tensors.editor
        if not self._prepared:
            prepare(editor, self._plan)
            self._prepared = True
        quantized = []
        for node in all_nodes(editor.model):
            plan = self._tensors.node_plan(node)
            if plan is None or editor.origin(name_of(node)) in self._visited:
                continue
            self._visited.add(name_of(node))
            editor.beside(node)
            if self.should_quantize(node):
                if insert_pairs(self._tensors, node, plan):
                    quantized.append(name_of(node))
            elif self.should_cast(node):
                self.dtype_cast(node, plan.mode)
        editor.commit()
        for name in quantized:
            if name in editor.nodes:
                # The selectors of a FINISH step still know the node by the user's name.
                set_originals(editor.nodes[name], originals_of(editor.nodes[name]))
                editor.rename(editor.nodes[name], f"{name}_quant")
        editor.commit()
        self._end_step()

    def dtype_cast(self, node: NodeLike, cfg: str, keep_io_types: bool = True) -> None:
        """Queue the Casts that make one node compute in 16-bit floats, and convert its constants.

        Args:
            node: The node.
            cfg: "fp16" or "bf16".
            keep_io_types: If False, model inputs and outputs that only this node uses change type.
        """
        if cfg not in _HALF_TYPES:
            raise ConfigError(f"dtype_cast takes 'fp16' or 'bf16', not {cfg!r}.")
        if cfg == "bf16":
            self._require_opset(13)
        found = self._tensors.enter(node)
        self._visited.add(name_of(found))
        self._caster.cast(found, _HALF_TYPES[cfg], keep_io_types)

    def remove_redundant_pairs(self) -> None:
        """Drop each Q that merely undoes a DQ, and each Cast that undoes a Cast."""
        self._tensors.editor.commit()
        pairs.remove_round_trips(self._tensors.editor, self._caster.half_tensors)
        self._end_step()

    def convert_qdq_to_operator_oriented(self) -> None:
        """Replace DQ, operator, Q with the integer operator, where the config asks for that."""
        editor = self._tensors.editor
        editor.commit()
        writer = OperatorWriter(self._tensors.storage)
        for node in all_nodes(editor.model):
            plan = self._tensors.node_plan(node)
            if plan and plan.mode is not Mode.WEIGHT_ONLY and self.should_convert(node):
                writer.convert(node, plan)
        if editor.queue:
            editor.commit()
            editor.prune()
        self._end_step()

    def merge_dedicated_qdq_pair(self) -> None:
        """Merge equal Q or DQ nodes of one tensor, or give each consumer its dedicated pair."""
        editor = self._tensors.editor
        editor.commit()
        pairs.merge_siblings(editor)
        editor.prune()
        if self.opset_version >= 21:
            pairs.pair_moved_int8(editor)
        if self._plan.target.carries_scales:
            pairs.drop_carried_pairs(editor)
        elif self._plan.target.onnxruntime_cpu:
            pairs.keep_float_pools(editor)
        if self._plan.dedicated_pairs:
            pairs.dedicate_pairs(editor)
            editor.prune()
        self._end_step()

    def quantize_inputs(
        self,
        node: NodeLike,
        indices: Iterable[int] | None = None,
        initializer_use_weight_qType: bool = True,
        direct_int8: bool = False,
    ) -> None:
        """Queue a Q/DQ pair for each float input of a node, with one scale per tensor.

        Args:
            node: The node.
            indices: The inputs to quantize. By default all are.
            initializer_use_weight_qType: Whether constants get the weight's type, and not the
                activation's.
            direct_int8: Whether every activation gets the scale of input 0.
        """
        node = self._tensors.enter(node)
        indices = range(len(node.inputs)) if indices is None else indices
        self._tensors.quantize_inputs(node, indices, initializer_use_weight_qType, direct_int8)

    def quantize_outputs(
        self, node: NodeLike, initializer_use_weight_qType: bool = True, direct_int8: bool = False
    ) -> None:
        """Queue a Q/DQ pair for each float output of a node, unless the node is dynamic.

        Args:
            node: The node.
            initializer_use_weight_qType: With `direct_int8`, picks the type of input 0 as in
                `quantize_inputs`, if that is a constant which is not quantized yet.
            direct_int8: Whether the outputs get the scale of input 0.
        """
        node = self._tensors.enter(node)
        self._tensors.quantize_outputs(node, initializer_use_weight_qType, direct_int8)

    def _channel_spec(self, node: ir.Node, dtype: Any, scheme: str) -> WeightSpec:
        plan = self._tensors.node_plan(node)
        asked = grid_of({"dtype": dtype, "scheme": scheme}, QuantType.QInt8)
        unplanned = replace(asked, reduced=bool(self.reduce_range))
        base = plan.weight if plan and plan.weight else WeightSpec(unplanned)
        grid = replace(base.grid, dtype=asked.dtype, symmetric=asked.symmetric)
        return replace(base, grid=grid, per_channel=True)

    def quantize_weights_per_channel(
        self, node: NodeLike, indices: Iterable[int], weight_qType: Any, scheme: str, axis: int
    ) -> None:
        """Quantize a node's weights with a scale for each channel, and queue their DQ nodes.

        Below opset 13, the QDQ format has only one scale per tensor.

        Args:
            node: The node.
            indices: The inputs that hold the weights.
            weight_qType: The integer type, as an ONNX type number, a name or a QuantType.
            scheme: "sym" or "asym".
            axis: The weights' channel axis.
        """
        node = self._tensors.enter(node)
        spec = self._channel_spec(node, weight_qType, scheme)
        for index in indices:
            self._tensors.quantize_channels(node, index, spec, axis)

    def quantize_weight_per_channel(
        self, weight_name: str, weight_qType: Any, scheme: str, channel_axis: int
    ) -> tuple[str, str, str]:
        """Store an initializer as integers, with a scale for each channel.

        Args:
            weight_name: The name of a float32 initializer that some node reads.
            weight_qType: The integer type, as an ONNX type number, a name or a QuantType.
            scheme: "sym" or "asym".
            channel_axis: The weight's channel axis.

        Returns:
            The names of the new initializers: the integers, the zero points and the scales.
        """
        value = self._tensors.editor.values.get(weight_name)
        layer = layer_at(*next(iter(value.uses()))) if value is not None and value.uses() else None
        if layer is None:
            raise ModelError(f"{weight_name!r} is not a float32 initializer that a node reads.")
        spec = self._channel_spec(layer.node, weight_qType, scheme)
        stored = self._tensors.storage.weight(along(layer, channel_axis), spec)
        self.quantized_value_map[weight_name] = stored
        return stored.q_name, stored.zp_name, stored.scale_name

    def is_valid_quantize_weight(self, weight_name: str) -> bool:
        """Whether the tensor is a float32 initializer, or has been quantized already."""
        if (array := array_of(self._tensors.editor.values.get(weight_name))) is not None:
            return bool(array.dtype == np.float32)
        return weight_name in self.quantized_value_map

    def dequantize_tensor(self, node: NodeLike, value_name: str) -> None:
        """Queue a DQ beside `node` that writes `value_name` from its quantized form."""
        self._tensors.dequantize(node, value_name)

    def quantize_bias_tensor(self, node: NodeLike) -> None:
        """Queue an int32 bias behind a DQ. The node's input and weight must be quantized first."""
        biases.quantize_bias_of(self._tensors, self._tensors.enter(node))

    def quantize_bias(
        self, bias_name: str, input_name: str, weight_name: str, beta: float = 1.0
    ) -> tuple[str, QuantizedValue]:
        """Store a bias as int32, with the scale input scale x weight scale x beta.

        Args:
            bias_name: The name of the bias's initializer.
            input_name: The name of the layer's float input.
            weight_name: The name of the layer's float weight, which must be quantized already.
            beta: A further factor of the scale.

        Returns:
            The name of the int32 initializer, and its entry for `quantized_value_map`.
        """
        if (weight := self.quantized_value_map.get(weight_name)) is None:
            raise ConfigError(f"Quantize the weight {weight_name!r} before its bias.")
        source = biases.input_form(self._tensors, input_name)
        value = biases.int32_bias(self._tensors, bias_name, source, weight, beta)
        return value.q_name, value

    def get_bias_add_nodes(
        self, node: NodeLike, weight_name: str, last_output: str, quantized_bias_name: str
    ) -> str:
        """Queue a Reshape of a Conv's bias to [1, -1, 1, ...], and an Add of it.

        Args:
            node: The Conv.
            weight_name: The name of its weight, which gives the rank.
            last_output: The name of the tensor that the bias is added to.
            quantized_bias_name: The name of the bias.

        Returns:
            The name of the sum.
        """
        stem = name_of(node.outputs[0]) if isinstance(node, ir.Node) else node.output[0]
        storage = self._tensors.storage
        rank = self._tensors.array(weight_name).ndim
        return biases.add_conv_bias(storage, stem, rank, last_output, quantized_bias_name)

    @staticmethod
    def tensor_proto_to_array(initializer: onnx.TensorProto) -> Array:
        """Return a float32 initializer's data. Any other type is a ModelError."""
        if initializer.data_type != onnx.TensorProto.FLOAT:
            name = initializer.name
            found = onnx.TensorProto.DataType.Name(initializer.data_type)
            raise ModelError(f"Only float32 weights are supported; {name!r} is {found}.")
        return onnx.numpy_helper.to_array(initializer)


def apply_plan(model: ir.Model, plan: Plan, threads: int = 0) -> dict[str, str]:
    """Quantize a model in place, as a plan says.

    Args:
        model: The normalised float model.
        plan: The form of each node, and the scales and integers that were fitted.
        threads: The most threads that round weights, or 0 for the default.

    Returns:
        The original name of each node that was renamed, by its new name.
    """
    quantizer = Quantizer(model, plan)
    with rounding_ahead(model, plan, threads):
        quantizer._apply()
    origins = quantizer._tensors.editor.origins
    if (kept := plan.float32_nodes) is not None:
        narrow(model, {*kept, *(name for name, origin in origins.items() if origin in kept)})
    return origins
