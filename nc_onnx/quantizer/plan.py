"""The plan: every decision about a model's quantization, before any node is written."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import StrEnum

import numpy as np
from numpy.typing import DTypeLike

from nc_onnx.config import QuantType, WeightFormat
from nc_onnx.errors import ConfigError
from nc_onnx.numerics.grid import Array, TensorScale
from nc_onnx.numerics.observers import ActivationSpec
from nc_onnx.numerics.row_scales import RowScales
from nc_onnx.numerics.weights import QuantizedWeight, WeightSpec, round_weight, within_pair_limit
from nc_onnx.ops.layers import Layer
from nc_onnx.ops.targets import Target

WeightKey = tuple[tuple[str, tuple[int, ...]], WeightSpec]


class Mode(StrEnum):
    """How a node computes."""

    STATIC = "static"
    DYNAMIC = "dynamic"
    WEIGHT_ONLY = "weight_only"
    FLOAT = "fp32"
    FLOAT16 = "fp16"
    BFLOAT16 = "bf16"


@dataclass(frozen=True)
class NodePlan:
    """What becomes of one node."""

    mode: Mode
    weight: WeightSpec | None = None
    activation: ActivationSpec = field(default_factory=ActivationSpec)
    #: For a dynamic MatMul or Gemm: the scales of its input's rows, in place of a single one.
    rows: RowScales | None = None
    #: For weight-only nodes: how they read their integers, and MatMulNBits' accuracy level.
    storage: WeightFormat = WeightFormat.Cast
    accuracy_level: int = 4
    #: Write an integer operator, in place of Q/DQ pairs around the float one.
    operator_form: bool = False
    quantize_output: bool = True
    #: Quantize the output even where no integer node reads it.
    always_quantize_output: bool = False
    quantize_bias: bool = True
    #: Store the bias in the weight's type, with one scale of its own, in place of int32.
    narrow_bias: bool = False
    #: The inputs of a node without weights that get no pair.
    float_inputs: tuple[int, ...] = ()
    #: Keep the float weight, behind a Q/DQ pair.
    pair_on_weight: bool = False
    #: For Relu and Clip: vanish if the producer's saturation does the same job.
    foldable: bool = True
    #: Quantize only if that saves conversions between its integer neighbours.
    optional: bool = False
    #: Whether the node was given a safer form than its config asks for.
    raised: bool = False
    #: Whether it computes in float because that is faster, so that no node is added for its sake.
    for_speed: bool = False
    #: For a static Conv with a stride: whether a FINISH step is going to make each block of pixels
    #: one pixel of more channels, which changes what the layer costs.
    in_blocks: bool = False
    #: Why the node does not get an integer kernel, for the report.
    reason: str = ""


@dataclass
class Plan:
    """Decisions by node and tensor name. Nodes that it does not list stay as they are."""

    target: Target
    nodes: dict[str, NodePlan] = field(default_factory=dict)
    activations: dict[str, TensorScale] = field(default_factory=dict)
    #: Tensors that are not quantized the way their node's plan says.
    activation_overrides: dict[str, ActivationSpec] = field(default_factory=dict)
    #: What to add to each layer's bias, by node name.
    bias_shifts: dict[str, Array] = field(default_factory=dict)
    dedicated_pairs: bool = False
    #: If set, every other node of the result computes in float16, as the float model did.
    float32_nodes: frozenset[str] | None = None
    #: The integers that algorithms have set. Every other weight is rounded to nearest.
    fitted_weights: dict[WeightKey, QuantizedWeight] = field(default_factory=dict, repr=False)
    _latest: tuple[WeightKey, QuantizedWeight] | None = field(default=None, repr=False)
    _rounded_ahead: Callable[[WeightKey], QuantizedWeight | None] | None = field(
        default=None, repr=False
    )

    def weight_spec(self, layer: Layer) -> WeightSpec | None:
        node = self.nodes.get(layer.name)
        return node.weight if node else None

    def weight(self, layer: Layer, spec: WeightSpec | None = None) -> QuantizedWeight:
        """The layer's integers: those that an algorithm set, or else the nearest ones."""
        spec = spec or self.weight_spec(layer)
        assert spec is not None, f"{layer.name} has no quantized weight"
        key = layer.key, spec
        if key in self.fitted_weights:
            return self.fitted_weights[key]
        # Nearest rounding is redone on demand, so that a large model's integers are not all held.
        if self._latest is None or self._latest[0] != key:
            ready = self._rounded_ahead(key) if self._rounded_ahead else None
            self._latest = key, ready or round_weight(layer.matrix(), spec)
        return self._latest[1]

    def has_weight(self, layer: Layer, spec: WeightSpec) -> bool:
        return (layer.key, spec) in self.fitted_weights

    def set_weight(
        self, layer: Layer, weight: QuantizedWeight, store: Callable[[Array], Array] = np.asarray
    ) -> None:
        """Fix the integers of `layer`, and of every layer with the same matrix and spec."""
        if weight.spec.grid.dtype is QuantType.QFloat8:
            raise ConfigError(
                "float8 weights are rounded to the nearest value. Use static_quant alone."
            )
        # numpy readily computes in 64 bits, which a model cannot hold.
        weight = replace(
            weight,
            levels=_narrowed(weight.levels, weight.spec.grid.storage),
            scale=np.asarray(weight.scale, np.float32),
            zero_point=_narrowed(weight.zero_point, weight.spec.grid.storage),
        )
        levels = store(within_pair_limit(weight).levels)
        self.fitted_weights[layer.key, weight.spec] = replace(weight, levels=levels)


def _narrowed(values: Array, dtype: DTypeLike) -> Array:
    """Convert to `dtype` if no value changes. Others stay as they are, to be reported as faults."""
    with np.errstate(invalid="ignore"):
        converted = np.asarray(values).astype(dtype, copy=False)
    return converted if converted is values or np.array_equal(converted, values) else values
