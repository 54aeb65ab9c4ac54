"""Quantizer, the one place where a plan becomes quantized nodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from nc_onnx.errors import ConfigError
from nc_onnx.graph.loading import ModelSource
from nc_onnx.graph.model import ONNXModel
from nc_onnx.graph.normalize import convert_opset, name_everything
from nc_onnx.graph.traversal import all_nodes
from nc_onnx.graph.values import name_of
from nc_onnx.quantizer import pairs
from nc_onnx.quantizer.casts import Caster
from nc_onnx.quantizer.lookahead import rounding_ahead
from nc_onnx.quantizer.nodes import NodeQuantizer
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
from nc_onnx.quantizer.tensors import NodeLike

_QUANTIZED_MODES = (Mode.STATIC, Mode.DYNAMIC, Mode.WEIGHT_ONLY)
_HALF_TYPES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}


class Quantizer(NodeQuantizer):
    """Edits `model` in place, as `q_config` says for each node name.

    `mode` is "qdq", or "qlinearops" or "integerops" for integer operators.
    `quantization_params` holds each activation's `[zero_point, scale]`.
    """

    def __init__(
        self,
        model: ModelSource | ONNXModel,
        q_config: Mapping[str, Any],
        mode: Any,
        static: bool,
        quantization_params: Mapping[str, Sequence[Any]] | None,
        op_types_to_quantize: Sequence[str],
        fallback_list: Sequence[str] = ("fp32",),
        reduce_range: bool | None = None,
        add_qdq_pair_to_weight: bool = False,
        optypes_to_exclude_output_quant: Sequence[str] = (),
        dedicated_qdq_pair: bool = False,
    ) -> None:
        operators = wants_operators(mode)
        self.config, self.mode, self.static = q_config, mode, static
        self.quantization_params, self.fallback_list = quantization_params, list(fallback_list)
        self.op_types_to_quantize, self.reduce_range = list(op_types_to_quantize), reduce_range
        wrapper = model if isinstance(model, ONNXModel) else ONNXModel(model)
        default_opset(wrapper.ir_model if not isinstance(model, onnx.ModelProto) else model)
        name_everything(wrapper.ir_model)
        plan = plan_from_q_config(
            wrapper.ir_model,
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
        plan.dedicated_pairs = dedicated_qdq_pair
        expose_constants_and_types(wrapper.ir_model)
        self._start(wrapper, plan)

    @classmethod
    def _for_plan(cls, model: ir.Model, plan: Plan) -> Quantizer:
        quantizer = cls.__new__(cls)
        quantizer._start(ONNXModel(model), plan)
        return quantizer

    def _start(self, model: ONNXModel, plan: Plan) -> None:
        self.model, self._plan = model, plan
        self.opset_version = self.check_opset_version()
        self._attach()
        self._caster = Caster(self._editor)
        self._visited: set[str] = set()
        self._prepared = self._running_all_steps = False

    def check_opset_version(self) -> int:
        """The default-domain opset, after converting the model if quantization needs a newer."""
        model = self.model.ir_model
        opset = default_opset(model)
        needed = max(required_opset(self._plan), 11 if opset < 10 else opset)
        convert_opset(model, needed)
        return needed

    def _require_opset(self, version: int) -> None:
        if self.opset_version < version:
            editor = self._editor
            editor.commit()
            convert_opset(editor.model, version)
            editor.attach(editor.model)
            self.opset_version = version

    def _end_step(self) -> None:
        """Leave a valid model, unless quantize_model is about to go on with it."""
        if self._running_all_steps:
            return
        model = self._editor.model
        # Integer operators take per-channel scales at any opset. Pairs that remain do not.
        if self.opset_version < 13 and has_channel_pairs(model):
            self._require_opset(13)
        keep_pairs_runnable(model, self._plan)
        self.model._publish()

    def should_quantize(self, node: NodeLike) -> bool:
        plan = self._node_plan(node)
        return plan is not None and plan.mode in _QUANTIZED_MODES

    def should_cast(self, node: NodeLike) -> bool:
        """Whether the node is configured as anything but float32."""
        plan = self._node_plan(node)
        return plan is not None and plan.mode is not Mode.FLOAT

    def should_convert(self, node: NodeLike) -> bool:
        """Whether the node is to become an integer operator."""
        plan = self._node_plan(node)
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
        graph = self._editor.model.graph
        if replaced := [v for v in graph.inputs if v.is_initializer() and not v.uses()]:
            for value in replaced:
                graph.inputs.remove(value)
            self._editor.prune()
        self._end_step()

    def insert_qdq(self) -> None:
        """Surround the configured nodes with Q/DQ pairs or Casts."""
        editor = self._editor
        if not self._prepared:
            prepare(editor, self._plan)
            self._prepared = True
        quantized = []
        for node in all_nodes(editor.model):
            plan = self._node_plan(node)
            if plan is None or editor.origin(name_of(node)) in self._visited:
                continue
            self._visited.add(name_of(node))
            editor.beside(node)
            if self.should_quantize(node):
                if self._insert(node, plan):
                    quantized.append(name_of(node))
            elif self.should_cast(node):
                self.dtype_cast(node, plan.mode)
        editor.commit()
        for name in quantized:
            if name in editor.nodes:
                editor.rename(editor.nodes[name], f"{name}_quant")
        editor.commit()
        self._end_step()

    def dtype_cast(self, node: NodeLike, cfg: str, keep_io_types: bool = True) -> None:
        """Queue the Casts that put one node in "fp16" or "bf16", and convert its constants.

        Without `keep_io_types`, model inputs and outputs that only this node uses change type.
        """
        if cfg not in _HALF_TYPES:
            raise ConfigError(f"dtype_cast takes 'fp16' or 'bf16', not {cfg!r}.")
        if cfg == "bf16":
            self._require_opset(13)
        found = self._enter(node)
        self._visited.add(name_of(found))
        self._caster.cast(found, _HALF_TYPES[cfg], keep_io_types)

    def remove_redundant_pairs(self) -> None:
        """Drop each Q that merely undoes a DQ, and each Cast that undoes a Cast."""
        self._editor.commit()
        pairs.remove_round_trips(self._editor, self._caster.half_tensors)
        self._end_step()

    def convert_qdq_to_operator_oriented(self) -> None:
        """Replace DQ, operator, Q with the integer operator, where the config asks for that."""
        editor = self._editor
        editor.commit()
        writer = OperatorWriter(self._storage, self._add_float_bias)
        for node in all_nodes(editor.model):
            plan = self._node_plan(node)
            if plan and plan.mode is not Mode.WEIGHT_ONLY and self.should_convert(node):
                writer.convert(node, plan.weight if plan.mode is Mode.DYNAMIC else None)
        if editor.queue:
            editor.commit()
            editor.prune()
        self._end_step()

    def _add_float_bias(self, node: ir.Node, weight: str, result: str) -> str:
        return self.get_bias_add_nodes(node, weight, result, name_of(node.inputs[2]))

    def merge_dedicated_qdq_pair(self) -> None:
        """Merge equal Q or DQ nodes on one tensor; for dedicated pairs, split them by consumer."""
        editor = self._editor
        editor.commit()
        pairs.merge_siblings(editor)
        editor.prune()
        if self._plan.dedicated_pairs:
            pairs.dedicate_pairs(editor)
            editor.prune()
        self._end_step()


def apply_plan(model: ir.Model, plan: Plan) -> dict[str, str]:
    """Quantize `model` in place. Returns the original name of each node that was renamed."""
    quantizer = Quantizer._for_plan(model, plan)
    with rounding_ahead(model, plan):
        quantizer._apply()
    return quantizer._editor.origins
