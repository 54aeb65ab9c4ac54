"""What each deployment target runs well, and what it refuses. docs/targets.md has the sources."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from nc_onnx.config import PowerOfTwo, QuantFormat, QuantType
from nc_onnx.errors import ConfigError
from nc_onnx.registry import Registry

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
    #: The time of a multiply-add in each kind of kernel, where a float one takes 1.
    costs: dict[str, float] = field(default_factory=lambda: {"integer": 0.4, "blockwise": 0.8})

    def setting(self, config: object, name: str) -> Any:
        """A config field's value on this target: the user's if allowed, else the default."""
        value, allowed = getattr(config, name, None), self.allows.get(name)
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
            "tensorrt",
            "NVIDIA TensorRT's explicit quantization",
            allows={
                **_SYMMETRIC_QDQ,
                "activation_type": (QuantType.QInt8,),
                "storage_type": (QuantType.QInt8, QuantType.QInt4),
                "quantize_bias": (False,),
                "dedicated_qdq_pair": (True,),
            },
            fuses_residuals=True,
            stores_any_weight=False,
            contrib_ops=False,
            dynamic=False,
            onnxruntime_cpu=False,
        ),
        Target(
            "npu",
            "fixed-point accelerators: symmetric, per-tensor, power-of-two scales",
            prefers={"quantize_all": True, "int32_bias": False},
            allows={
                **_SYMMETRIC_QDQ,
                "activation_type": (QuantType.QInt8, QuantType.QUInt8),
                "storage_type": (QuantType.QInt8,),
                "quantize_bias": (True,),
                "per_channel": (False,),
                "reduce_range": (False,),
                "power_of_two": (PowerOfTwo.MinMSE, PowerOfTwo.NonOverflow),
            },
            contrib_ops=False,
            dynamic=False,
            onnxruntime_cpu=False,
        ),
    )
)


def get_target(target: str | Target) -> Target:
    return target if isinstance(target, Target) else TARGETS[TARGETS.find(str(target).strip())]
