"""What each deployment target runs well, and what it refuses. docs/targets.md has the sources."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from nc_onnx.config import PowerOfTwo, QuantFormat, QuantType, WeightFormat
from nc_onnx.errors import ConfigError
from nc_onnx.ops.releases import NBITS_SINCE, checked_release, is_newer
from nc_onnx.registry import Registry

POOLING = frozenset({"AveragePool", "GlobalAveragePool"})
_DEFAULTS: dict[str, Any] = {
    "activation_type": QuantType.QUInt8,
    "per_channel": True,
    "reduce_range": False,
    "power_of_two": PowerOfTwo.Off,
    "quantize_bias": True,
    "int32_bias": True,
    "quantize_all": False,
    "dedicated_qdq_pair": False,
    "add_qdq_pair_to_weight": False,
    "accuracy_level": 4,
}


@dataclass(frozen=True)
class Target:
    """A runtime or device to quantize for: what it runs well, and what it refuses.

    Args:
        name: What `target=` and `--target` call it, once it is registered.
        description: One line that says what runs the model.
        prefers: Values for the config fields that the user left at None, by field name.
        allows: The only values that a config field may have, by field name. The first one is the
            default, and any other value is a ConfigError.
        contrib_ops: Whether onnxruntime's com.microsoft operators may be written.
        dynamic: Whether activation scales may be computed at run time.
        onnxruntime_cpu: Whether onnxruntime's CPU provider runs the model. If so, its fusions
            decide where Q/DQ pairs pay off.
        has_plugins: Whether a float model's own custom operators may stay, for the user to supply
            their kernels.
        fuses_residuals: Whether a layer absorbs the Add after it, given that only the other addend
            is quantized.
        stores_any_weight: Whether embedding tables and recurrent weights may be stored as integers.
        costs: Entries that replace those of its table of costs, where a float multiply-add takes 1.
        runtime: The subclass of `Runtime` that results are verified on, or its "module:name".
            Without one, or if it raises ImportError, onnxruntime emulates the target.
        shares_scale: The operator types whose inputs and output must have one scale. Those that
            only move values always do.
        integer_ops: The operator types without weights that run on integers there, beyond those
            that do on onnxruntime's CPU provider.
        carries_scales: Whether the runtime itself takes a scale through the operators that keep
            it, so that they need no pair of their own.
        limits_pairs: Whether the weights of matrix products avoid saturation as with
            `safe_pairs`, and not by halving their range.
        quantizes_outputs: Whether a layer runs on integers only if its output is integer too.
        wide_activations: The type that activations are raised to for accuracy. Each node then has
            one type on both sides.
        fixed_shapes: Whether every axis of the inputs must have a fixed size.
        keeps_float16: Whether a float16 model must stay so, because the runtime computes in the
            file's types.
        block_sizes: The block sizes of 4-bit weights, the default first. If any are listed, 8-bit
            weights have no blocks.
        nbits_kernels: The widths in bits at which MatMulNBits multiplies integers there.
        min_runtime: The oldest release of onnxruntime that must load the result. `since` sets it.
        separates_layers: Whether consecutive integer matrix products must be kept from fusing into
            one kernel, as on OpenVINO.
    """

    name: str
    description: str
    prefers: dict[str, Any] = field(default_factory=dict)
    allows: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    contrib_ops: bool = True
    dynamic: bool = True
    onnxruntime_cpu: bool = True
    has_plugins: bool = True
    fuses_residuals: bool = False
    stores_any_weight: bool = True
    costs: dict[str, float] = field(default_factory=dict)
    runtime: type | str | None = None
    shares_scale: frozenset[str] = frozenset()
    integer_ops: frozenset[str] = frozenset()
    carries_scales: bool = False
    limits_pairs: bool = False
    quantizes_outputs: bool = False
    wide_activations: QuantType | None = None
    fixed_shapes: bool = False
    keeps_float16: bool = False
    block_sizes: tuple[int, ...] = ()
    nbits_kernels: tuple[int, ...] = (2, 4, 8)
    min_runtime: str | None = None
    separates_layers: bool = False

    @property
    def folds_casts(self) -> bool:
        """Whether a float layer's integer weight is best read through Cast and Mul."""
        return self.onnxruntime_cpu or self.prefers.get("weight_format") is WeightFormat.Cast

    def since(self, release: str | None) -> Target:
        """Return this target, kept to the forms that onnxruntime runs from `release` on."""
        if release is None:
            return self
        release = checked_release(release)
        widths = (bits for bits in self.nbits_kernels if not is_newer(NBITS_SINCE[bits], release))
        return replace(self, min_runtime=release, nbits_kernels=tuple(widths))

    def setting(self, config: object, name: str) -> Any:
        """Return the value that a config field has on this target.

        Args:
            config: The user's config, or None to ask for the target's default.
            name: The field's name.

        Raises:
            ConfigError: The user set a value that the target does not allow.
        """
        value = getattr(config, name, None)
        allowed = self.allows.get(name)
        if value is None:
            return allowed[0] if allowed else self.prefers.get(name, _DEFAULTS.get(name))
        self.allow(name, value)
        return value

    def takes(self, name: str, value: object) -> bool:
        """Whether the config field called `name` may have `value` on this target."""
        return name not in self.allows or value in self.allows[name]

    def allow(self, name: str, value: object, field_name: str = "") -> None:
        """Raise ConfigError unless the target `takes` this value.

        Args:
            name: The field's name in `allows`.
            value: The value to check.
            field_name: What the message calls the field, if the user knows it by another name.
        """
        if not self.takes(name, value):
            raise ConfigError(
                f"{field_name or name}={value} contradicts the target {self.name!r}, which needs "
                f"{' or '.join(map(str, self.allows[name]))}. Change the field or the target."
            )


_SYMMETRIC_QDQ: dict[str, tuple[Any, ...]] = {
    "quant_format": (QuantFormat.QDQ,),
    "activation_symmetric": (True,),
    "weight_type": (QuantType.QInt8,),
    "weight_symmetric": (True,),
}
# The fast float SiLU needs AVX-512, so it costs what it does with AVX2. Only on x86 does a Conv of
# under 64 channels read its input in place, so blocks of pixels are copied like any other patches.
_WITHOUT_X86_KERNELS: dict[str, float] = {"converted_silu": 98, "block_patches": 62}


def register_target(target: Target) -> Target:
    """Make a target known by its name, in place of any other that has that name.

    For example, for a runtime that has only the standard operators and no run-time scales:

        register_target(Target("my-dsp", "our DSP", contrib_ops=False, dynamic=False))
        nc_onnx.quantize("model.onnx", data=samples, target="my-dsp")

    A package can instead list its target in the entry-point group `nc_onnx.targets`.

    Args:
        target: The target to register.

    Returns:
        The same target.
    """
    if not isinstance(target, Target):
        raise ConfigError(f"register_target takes a Target, not {target!r}.")
    TARGETS[target.name] = target
    return target


TARGETS: Registry[Target] = Registry("target", "nc_onnx.targets", register_target)
TARGETS.update(
    (target.name, target)
    for target in (
        Target("cpu", "onnxruntime on any x86 or Arm processor", prefers={"reduce_range": True}),
        Target("cpu-vnni", "onnxruntime on x86 processors with VNNI, and on Arm"),
        Target(
            "cpu-armv8",
            "onnxruntime on Arm processors without dot products, such as the Cortex-A72",
            # There MatMulNBits computes in float, and more slowly than a float MatMul.
            nbits_kernels=(),
            costs=_WITHOUT_X86_KERNELS,
        ),
        Target(
            "onnx",
            "any runtime: standard operators only",
            prefers={"reduce_range": True},
            contrib_ops=False,
            has_plugins=False,
        ),
        Target(
            "openvino",
            "Intel's OpenVINO",
            prefers={"reduce_range": True, "quantize_bias": False},
            allows={
                "quant_format": (QuantFormat.QDQ,),
                "activation_type": (QuantType.QUInt8, QuantType.QInt8),
            },
            contrib_ops=False,
            dynamic=False,
            onnxruntime_cpu=False,
            runtime="nc_onnx.runtime.devices.openvino:OpenVINO",
            carries_scales=True,
            limits_pairs=True,
            separates_layers=True,
            shares_scale=frozenset({"Concat"}),
        ),
        Target(
            "qnn",
            "Qualcomm's Hexagon NPU, through onnxruntime-qnn",
            # The HTP takes no lone DequantizeLinear of a weight. onnxruntime folds Casts at load.
            prefers={"weight_format": WeightFormat.Cast},
            allows={
                "quant_format": (QuantFormat.QDQ,),
                "activation_type": (QuantType.QUInt8, QuantType.QUInt16),
                "add_qdq_pair_to_weight": (False,),
                "quantize_bias": (True,),
                "int32_bias": (True,),
            },
            contrib_ops=False,
            dynamic=False,
            onnxruntime_cpu=False,
            runtime="nc_onnx.runtime.devices.qnn:HTP",
            shares_scale=POOLING,
            integer_ops=frozenset({"HardSwish", "Gelu", "Tanh", "PRelu", "Pad", "Resize", "Sub"}),
            quantizes_outputs=True,
            wide_activations=QuantType.QUInt16,
            fixed_shapes=True,
        ),
        Target(
            "web",
            "onnxruntime-web on WebAssembly",
            prefers={"reduce_range": True},
            runtime="nc_onnx.runtime.devices.web:Browser",
            # There MatMulNBits unpacks its weight to floats on every run.
            nbits_kernels=(),
            costs=_WITHOUT_X86_KERNELS,
        ),
        Target(
            "tensorrt",
            "NVIDIA TensorRT's explicit quantization",
            allows={
                **_SYMMETRIC_QDQ,
                "activation_type": (QuantType.QInt8, QuantType.QFloat8),
                "weight_type": (QuantType.QInt8, QuantType.QFloat8),
                "storage_type": (QuantType.QInt8, QuantType.QInt4, QuantType.QFloat8),
                "quantize_bias": (False,),
                "dedicated_qdq_pair": (True,),
            },
            fuses_residuals=True,
            keeps_float16=True,
            block_sizes=(64, 128),
            stores_any_weight=False,
            contrib_ops=False,
            dynamic=False,
            onnxruntime_cpu=False,
        ),
        Target(
            "npu",
            "fixed-point accelerators: symmetric scales per tensor, by default powers of two",
            prefers={"quantize_all": True, "int32_bias": False},
            allows={
                **_SYMMETRIC_QDQ,
                "activation_type": (QuantType.QInt8, QuantType.QUInt8, QuantType.QInt16),
                "storage_type": (QuantType.QInt8,),
                "quantize_bias": (True,),
                "per_channel": (False,),
                "reduce_range": (False,),
                "power_of_two": (PowerOfTwo.MinMSE, PowerOfTwo.NonOverflow, PowerOfTwo.Off),
            },
            shares_scale=POOLING | {"Concat", "Pad", "Slice"},
            contrib_ops=False,
            dynamic=False,
            onnxruntime_cpu=False,
        ),
    )
)


def get_target(target: str | Target) -> Target:
    """Return the registered target of this name. A `Target` is returned as it is."""
    if isinstance(target, Target):
        return target
    name = str(target).strip()
    if name not in TARGETS and name.lower() in ("cuda", "gpu", "rocm"):
        raise ConfigError(
            f"There is no target {name!r}. For NVIDIA's TensorRT, choose 'tensorrt'. onnxruntime's "
            "CUDA and ROCm providers gain only from quantized weights, so for those keep the "
            "target 'cpu' and choose the algorithm 'rtn' or 'gptq' (--algo)."
        )
    return TARGETS[TARGETS.find(name)]
