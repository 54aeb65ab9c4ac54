"""The forms that a layer can take on a target."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from nc_onnx.config import (
    DynamicQuantConfig,
    IntegerConfig,
    QuantType,
    RTNConfig,
    StaticQuantConfig,
    WeightFormat,
    WeightOnlyConfig,
)
from nc_onnx.errors import ConfigError
from nc_onnx.numerics.grid import Grid
from nc_onnx.numerics.observers import ActivationSpec
from nc_onnx.numerics.weights import WeightSpec
from nc_onnx.ops.layers import MINOR, Layer, LayerKind
from nc_onnx.ops.targets import Target
from nc_onnx.quantizer.experts import has_expert_kernel
from nc_onnx.quantizer.plan import Mode, NodePlan

#: By layer name: the name of a safer form, or a form itself.
Choice = Mapping[str, str | NodePlan]

NBITS_GROUP_SIZES = (16, 32, 64, 128, 256)
_LOOKUP = "a lookup: stored as integers, with nothing to multiply"
_UNSTORABLE = "the target takes integer weights only for convolutions and matrix products"
_RAISED = "higher precision for accuracy"
#: The forms that trade speed and size for accuracy, the safest first.
SAFER = ("fp32", "float_compute", "blockwise")
#: The forms that a budget of bytes chooses from: bits, and weights to a scale. Groups of 16 have no
#: integer kernel at 2 bits, and at 4 bits they slow decoding by a tenth.
WIDTHS = {
    **{f"int2/{size}": (2, size) for size in (128, 64, 32)},
    **{f"int4/{size}": (4, size) for size in (128, 64, 32)},
    **{f"int8/{size}": (8, size) for size in (-1, 128, 32)},
}


def named_form(layer: Layer, name: str, target: Target) -> NodePlan:
    """Plan a layer in one of the forms of SAFER or WIDTHS. ConfigError if the target refuses."""
    if name in WIDTHS:
        bits, size = WIDTHS[name]
        symmetric = bits == 8 or not target.takes("weight_symmetric", False)
        fields: Any = {"weight_bits": bits, "tied_bits": bits, "weight_group_size": size}
        form = weight_only_plan(layer, RTNConfig(weight_sym=symmetric, **fields), target)
    elif name == "fp32":
        form = stay_float(_RAISED)
    elif name == "wide":
        form = _wide(layer, target)
    elif name == "blockwise" and layer.kind is LayerKind.LINEAR and _has_nbits(8, target):
        form = weight_only_plan(layer, RTNConfig(weight_bits=8), target)
    else:
        form = replace(stored_only(layer, DynamicQuantConfig(), target, _RAISED), reason=_RAISED)
    return replace(form, raised=True)


def safer_forms(
    layer: Layer, now: NodePlan, target: Target, menu: Collection[str] = SAFER
) -> dict[str, NodePlan]:
    """Return the forms of `menu`, by name, that the target takes and that differ from `now`."""
    is_narrow = now.mode is Mode.STATIC and now.activation.grid.dtype.bits <= 8
    if target.wide_activations and is_narrow and "fp32" in menu:
        return {"wide": named_form(layer, "wide", target)}
    forms: dict[str, NodePlan] = {}
    for name in menu:
        try:
            form = named_form(layer, name, target)
        except ConfigError:
            continue
        if all((form.mode, form.weight) != (f.mode, f.weight) for f in (now, *forms.values())):
            forms[name] = form
    return forms


def _wide(layer: Layer, target: Target) -> NodePlan:
    """Plan a layer that stays on integers, with 16-bit activations."""
    if target.wide_activations is None:
        raise ConfigError(
            f"The precision 'wide' contradicts the target {target.name!r}. Choose another."
        )
    weight = integer_weight(layer, StaticQuantConfig(), target)
    activation = ActivationSpec(Grid(target.wide_activations))
    return NodePlan(
        Mode.STATIC, weight, activation, always_quantize_output=target.quantizes_outputs
    )


def _has_nbits(bits: int, target: Target) -> bool:
    return target.contrib_ops and bits in target.nbits_kernels


def stay_float(reason: str) -> NodePlan:
    """Plan a node that is left as it is. The report shows `reason`."""
    return NodePlan(Mode.FLOAT, reason=reason)


def integer_weight(layer: Layer | None, config: IntegerConfig, target: Target) -> WeightSpec:
    """Return how to round the weight of an integer kernel.

    Args:
        layer: The layer, or None for a typical one.
        config: Its fields describe the weights.
        target: It decides the fields that the config leaves unset, and may refuse others.
    """
    dtype: QuantType = target.setting(config, "weight_type")
    per_channel = target.setting(config, "per_channel")
    is_conv = layer is not None and layer.kind is LayerKind.CONV
    symmetric = target.setting(config, "weight_symmetric")
    if symmetric is None:
        symmetric = dtype.signed or (is_conv and per_channel)
    reduced = target.setting(config, "reduce_range")
    if config.reduce_range is None:
        # Only uint8 x int8 kernels saturate, and the depthwise ones do not.
        activations = getattr(config, "activation_type", None) or QuantType.QUInt8
        saturates = dtype is QuantType.QInt8 and activations.bits == 8
        reduced = reduced and saturates and not (layer is not None and layer.is_depthwise)
    # Kernels take no per-column scales for a stack of matrices.
    stacked = layer is not None and layer.node.op_type == "MatMul" and len(layer.shape) != 2
    grid = Grid(dtype, symmetric, reduced, target.setting(config, "power_of_two"))
    if config.weight_range_bits is not None:
        grid = replace(grid, reduced=False, steps=2**config.weight_range_bits - 1)
    is_linear = layer is not None and layer.kind is LayerKind.LINEAR
    # A target that limits pairs by itself is known to pair only the weights of matrix products as
    # onnxruntime does. OpenVINO's Conv of three input channels does not, and would saturate.
    has_pairs = is_linear or (is_conv and not target.limits_pairs)
    if getattr(config, "safe_pairs", False) and reduced and layer and has_pairs:
        positions = math.prod(layer.shape[2:])
        return WeightSpec(replace(grid, reduced=False), safe_pairs=True, positions=positions)
    return WeightSpec(grid, per_channel and not stacked)


def _can_store(layer: Layer, target: Target) -> bool:
    multiplies = layer.node.op_type in ("Conv", "ConvTranspose", "MatMul", "Gemm")
    return multiplies or target.stores_any_weight


def stored_only(layer: Layer, config: IntegerConfig, target: Target, reason: str = "") -> NodePlan:
    """Plan a layer whose weight is stored as integers, and whose arithmetic stays float.

    Args:
        layer: The layer. It stays float if the target cannot store its kind of weight.
        config: Its fields describe the weights.
        target: It decides how the integers are read back.
        reason: What the report says of the layer. By default, that it has no integer kernel.
    """
    if not _can_store(layer, target):
        return stay_float(_UNSTORABLE)
    spec = integer_weight(None, config, target)
    spec = replace(spec, grid=replace(spec.grid, reduced=bool(config.reduce_range)))
    if not reason and has_expert_kernel(layer, spec, target):
        return NodePlan(Mode.WEIGHT_ONLY, spec, storage=WeightFormat.MatMulNBits)
    if layer.kind is LayerKind.TABLE:
        reason = _LOOKUP
    reason = reason or f"no integer kernel takes this {layer.node.op_type}'s weight"
    is_native = not target.folds_casts or spec.grid.dtype.bits > 8
    storage = WeightFormat.DequantizeLinear if is_native else WeightFormat.Cast
    return NodePlan(Mode.WEIGHT_ONLY, spec, storage=storage, reason=reason)


def weight_only_plan(layer: Layer, config: WeightOnlyConfig, target: Target) -> NodePlan:
    """Plan a layer as a weight-only config asks. ConfigError if the target refuses that."""
    is_spared = layer.is_tied or layer.source.meta.get(MINOR)
    bits = max(config.weight_bits, config.tied_bits) if is_spared else config.weight_bits
    named = QuantType(config.storage_type) if config.storage_type else None
    signed = named.signed if named else config.weight_sym
    dtype = QuantType.of(max(1 << (bits - 1).bit_length(), named.bits if named else 0), signed)
    target.allow("weight_symmetric", config.weight_sym, "weight_sym")
    target.allow("per_channel", config.per_channel)
    target.allow("storage_type", dtype, "storage_type" if named else f"weight_bits={bits}, type")
    if not _can_store(layer, target):
        return stay_float(_UNSTORABLE)
    size = config.weight_group_size
    if target.block_sizes:
        size = _block_size(layer, config, dtype, target)
        if size < 0 and dtype.bits < 8:
            dtype = QuantType.QInt8
            bits = 8
    grid = Grid(
        dtype,
        config.weight_sym,
        power_of_two=target.setting(None, "power_of_two"),
        steps=2**bits - 1 if bits < dtype.bits else None,
    )
    grouped = config.per_channel and 0 < size < layer.columns
    spec = WeightSpec(grid, config.per_channel, size if grouped else None)
    level = target.setting(config, "accuracy_level")
    storage = _storage(layer, spec, config.weight_format, target)
    if storage is WeightFormat.DequantizeLinear and _breaks_fusion(layer, target):
        storage = WeightFormat.Cast
    if layer.kind is LayerKind.TABLE:
        reason = _LOOKUP
    elif storage is WeightFormat.MatMulNBits:
        reason = "" if level == 4 else f"accuracy level {level} computes in float"
        if dtype.bits not in target.nbits_kernels:
            reason = "the target's MatMulNBits computes in float"
    else:
        reason = "weight-only: stored as integers, computed in float"
    return NodePlan(Mode.WEIGHT_ONLY, spec, storage=storage, accuracy_level=level, reason=reason)


def _block_size(layer: Layer, config: WeightOnlyConfig, dtype: QuantType, target: Target) -> int:
    """Return the block size on a target that lists its own, or -1 if this weight can have none."""
    taken = target.block_sizes if dtype.bits < 8 else (-1,)
    size = config.weight_group_size
    if size == WeightOnlyConfig.weight_group_size and size not in taken:  # left unset
        size = taken[0]
    if size not in taken or not (config.per_channel or dtype.bits >= 8):
        raise ConfigError(
            f"weight_group_size={size} contradicts the target {target.name!r}, which for {dtype} "
            f"needs {' or '.join(map(str, taken))}. Change the field or the target."
        )
    divides = layer.columns > size and not layer.columns % size
    return size if layer.kind is LayerKind.LINEAR and divides else -1


def _breaks_fusion(layer: Layer, target: Target) -> bool:
    """Whether a DequantizeLinear would fail to load, as in a body that reads an outer weight."""
    return target.onnxruntime_cpu and layer.kind is not LayerKind.CONV and layer.in_subgraph


def _storage(layer: Layer, spec: WeightSpec, wanted: WeightFormat, target: Target) -> WeightFormat:
    if wanted is WeightFormat.MatMulNBits and not target.contrib_ops:
        raise ConfigError(
            f"MatMulNBits is not a standard operator, so it contradicts the target "
            f"{target.name!r}. Leave weight_format unset."
        )
    if wanted is WeightFormat.Cast and not target.folds_casts:
        raise ConfigError(
            f"weight_format=cast contradicts the target {target.name!r}, which knows integer "
            "weights by their DequantizeLinear. Leave weight_format unset."
        )
    if wanted in (WeightFormat.DequantizeLinear, WeightFormat.Cast):
        return wanted
    if not target.contrib_ops:
        return WeightFormat(target.prefers.get("weight_format", WeightFormat.DequantizeLinear))
    if wanted is WeightFormat.Auto and spec.grid.dtype.bits not in target.nbits_kernels:
        return WeightFormat.Cast
    fits = layer.kind is LayerKind.LINEAR and spec.group_size in (None, *NBITS_GROUP_SIZES)
    if fits or has_expert_kernel(layer, spec, target):
        return WeightFormat.MatMulNBits
    return WeightFormat.Cast
