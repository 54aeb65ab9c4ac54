"""For algorithms that quantize weights alone, or else improve the weights that others plan."""

from __future__ import annotations

from nc_onnx import ConfigError, StaticQuantConfig
from nc_onnx.plugin import Context, IntegerConfig, WeightOnlyConfig

from ._planning import plan_weight_only
from .static_quant import plan_static

_STORAGE_FIELDS = (
    "weight_bits",
    "weight_group_size",
    "weight_sym",
    "per_channel",
    "weight_format",
    "accuracy_level",
    "tied_bits",
    "storage_type",
)


def storage_choices(config: WeightOnlyConfig) -> dict[str, object]:
    """The fields about the stored form that differ from their defaults."""
    values = {name: getattr(config, name) for name in _STORAGE_FIELDS}
    return {
        name: value for name, value in values.items() if value != getattr(WeightOnlyConfig, name)
    }


def plan_remaining_layers(context: Context, config: WeightOnlyConfig) -> None:
    """Make weight-only whatever no other config in the sum plans."""
    peers = [c for c in context.configs if isinstance(c, WeightOnlyConfig) and c is not config]
    # Of awq + gptq, the one that says how to store the weights decides.
    if storage_choices(config) or config.local_config or not any(map(storage_choices, peers)):
        plan_weight_only(context, config, implied=True)


def check_storage_choices(context: Context, config: WeightOnlyConfig) -> None:
    """Refuse storage fields that no layer follows, because other configs planned them all."""
    choices = storage_choices(config)
    specs = [(layer, context.plan.weight_spec(layer)) for layer, _ in context.select(config)]
    if not choices or any(context.owner(layer.name) == config.name for layer, _ in specs):
        return
    peers = [c for c in context.configs if isinstance(c, WeightOnlyConfig) and c is not config]
    for name, value in choices.items():
        agreed = any(getattr(peer, name) == value for peer in peers) or (
            name == "weight_bits" and all(s.grid.dtype.bits == value for _, s in specs if s)
        )
        if not agreed:
            raise ConfigError(
                f"{config.name}.{name}={value} would have no effect: another config in the sum "
                "decides how the weights are stored. Set it there."
            )


def plan_static_if_alone(context: Context, config: object) -> None:
    """Plan the default static quantization, if no config in the sum quantizes."""
    planners = [c for c in context.configs if isinstance(c, IntegerConfig | WeightOnlyConfig)]
    if not planners:
        plan_static(context, StaticQuantConfig(), implied=True)
