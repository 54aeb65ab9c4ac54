"""What each deployment target runs well, and what it refuses."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from nc_onnx.config import PowerOfTwo, QuantFormat, QuantType
from nc_onnx.errors import ConfigError, suggest

_DEFAULTS: dict[str, Any] = {
    "activation_type": QuantType.QUInt8,
    "per_channel": True,
    "reduce_range": False,
    "power_of_two": PowerOfTwo.Off,
    "quantize_bias": True,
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

    def setting(self, config: object, name: str) -> Any:
        """A config field's value on this target: the user's if allowed, else the default."""
        value, allowed = getattr(config, name, None), self.allows.get(name)
        if value is None:
            return allowed[0] if allowed else self.prefers.get(name, _DEFAULTS.get(name))
        self.allow(name, value)
        return value

    def allow(self, name: str, value: object) -> None:
        """Raise unless the target takes this value of a config field."""
        allowed = self.allows.get(name)
        if allowed and value not in allowed:
            raise ConfigError(
                f"{name}={value} contradicts the target {self.name!r}, which needs "
                f"{' or '.join(map(str, allowed))}. Leave the field unset, or change the target."
            )


_SYMMETRIC_QDQ: dict[str, tuple[Any, ...]] = {
    "quant_format": (QuantFormat.QDQ,),
    "activation_type": (QuantType.QInt8,),
    "activation_symmetric": (True,),
    "weight_type": (QuantType.QInt8,),
    "weight_symmetric": (True,),
    "quantize_bias": (False,),
}

TARGETS = {
    target.name: target
    for target in (
        Target("cpu", "onnxruntime on any x86 or Arm processor", prefers={"reduce_range": True}),
        Target("cpu-vnni", "onnxruntime on processors with VNNI or Arm dot-product instructions"),
        Target(
            "onnx",
            "any runtime: standard operators only",
            prefers={"reduce_range": True},
            contrib_ops=False,
        ),
        Target(
            "tensorrt",
            "NVIDIA TensorRT's explicit quantization",
            prefers={"add_qdq_pair_to_weight": True},
            allows={**_SYMMETRIC_QDQ, "dedicated_qdq_pair": (True,)},
            contrib_ops=False,
            dynamic=False,
            onnxruntime_cpu=False,
        ),
        Target(
            "npu",
            "fixed-point accelerators: symmetric, per-tensor, power-of-two scales",
            prefers={"quantize_all": True},
            allows={
                **_SYMMETRIC_QDQ,
                "per_channel": (False,),
                "reduce_range": (False,),
                "power_of_two": (PowerOfTwo.MinMSE, PowerOfTwo.NonOverflow),
            },
            contrib_ops=False,
            dynamic=False,
            onnxruntime_cpu=False,
        ),
    )
}


def get_target(target: str | Target) -> Target:
    if isinstance(target, Target):
        return target
    name = str(target).strip().lower()
    if name not in TARGETS:
        raise ConfigError(f"Unknown target {target!r}. {suggest(name, TARGETS)}")
    return TARGETS[name]
