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
    """A runtime or device to quantize for."""

    name: str
    description: str
    #: Values for the config fields that the user left at None.
    prefers: dict[str, Any] = field(default_factory=dict)
    #: The only values that a config field may have. The first one is the default.
    allows: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    #: Whether onnxruntime's com.microsoft operators may be written.
    contrib_ops: bool = True
    #: Whether activation scales may be computed at run time.
    dynamic: bool = True
    #: Whether onnxruntime's CPU provider, whose fusions decide where Q/DQ pay off, runs the model.
    onnxruntime_cpu: bool = True
    #: Whether a float model's own custom operators may stay, for the user to supply kernels.
    has_plugins: bool = True
    #: Whether a layer absorbs the Add after it, given that only the other addend is quantized.
    fuses_residuals: bool = False
    #: Whether embedding tables and recurrent weights may be stored as integers.
    stores_any_weight: bool = True
    #: Entries that replace those of its table of costs, where a float multiply-add takes 1.
    costs: dict[str, float] = field(default_factory=dict)
    #: The subclass of `Runtime` that results are verified on, or its "module:name". Without one,
    #: or if it raises ImportError, onnxruntime emulates the target.
    runtime: type | str | None = None
    #: The operators whose inputs and output must have one scale. Those that only move values do.
    shares_scale: frozenset[str] = frozenset()
    #: The operators without weights that run on integers there, beyond those of onnxruntime's CPU.
    integer_ops: frozenset[str] = frozenset()
    #: Whether the runtime itself takes a scale through the operators that keep it.
    carries_scales: bool = False
    #: Whether the weights of matrix products are limited as with `safe_pairs`, and not halved.
    limits_pairs: bool = False
    #: Whether a layer runs on integers only if its output is integer too.
    quantizes_outputs: bool = False
    #: The type that activations are raised to. Each node then has one type on both sides.
    wide_activations: QuantType | None = None
    #: Whether every axis of the inputs must have a fixed size.
    fixed_shapes: bool = False
    #: Whether a float16 model must stay so, because the runtime computes in the file's types.
    keeps_float16: bool = False
    #: The block sizes of 4-bit weights, the default first. If any are listed, 8 bits take none.
    block_sizes: tuple[int, ...] = ()
    #: The widths at which MatMulNBits multiplies integers there.
    nbits_kernels: tuple[int, ...] = (2, 4, 8)
    #: The oldest release of onnxruntime that must load the result.
    min_runtime: str | None = None

    @property
    def folds_casts(self) -> bool:
        """Whether a float layer's integer weight is best read through Cast and Mul."""
        return self.onnxruntime_cpu or self.prefers.get("weight_format") is WeightFormat.Cast

    def since(self, release: str | None) -> Target:
        """This target, kept to the forms that an older onnxruntime runs."""
        if release is None:
            return self
        release = checked_release(release)
        widths = (bits for bits in self.nbits_kernels if not is_newer(NBITS_SINCE[bits], release))
        return replace(self, min_runtime=release, nbits_kernels=tuple(widths))

    def setting(self, config: object, name: str) -> Any:
        """A config field's value on this target: the user's if allowed, else the default."""
        value = getattr(config, name, None)
        allowed = self.allows.get(name)
        if value is None:
            return allowed[0] if allowed else self.prefers.get(name, _DEFAULTS.get(name))
        self.allow(name, value)
        return value

    def takes(self, name: str, value: object) -> bool:
        """Whether a config field may have this value."""
        return name not in self.allows or value in self.allows[name]

    def allow(self, name: str, value: object, field_name: str = "") -> None:
        """Raise unless the target takes this value. `field_name` is the user's word for it."""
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


def register_target(target: Target) -> Target:
    """Make `target` known by its name, in place of any other that has it."""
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
    return target if isinstance(target, Target) else TARGETS[TARGETS.find(str(target).strip())]
