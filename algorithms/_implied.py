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
    selected = context.select(config)
    groups = {tuple(storage_choices(config).items()): [layer for layer, _ in selected]}
    for layer, local in selected:
        if local is not config and storage_choices(local) != storage_choices(config):
            groups.setdefault(tuple(storage_choices(local).items()), []).append(layer)
    peers = [c for c in context.configs if isinstance(c, WeightOnlyConfig) and c is not config]
    peers += [local for peer in peers for _, local in context.select(peer) if local is not peer]
    for choices, layers in groups.items():
        if any(context.owner(layer.name) == config.name for layer in layers):
            continue
        specs = [spec for layer in layers if (spec := context.plan.weight_spec(layer))]
        for name, value in choices:
            agreed = any(getattr(peer, name) == value for peer in peers) or (
                name == "weight_bits" and all(spec.grid.dtype.bits == value for spec in specs)
            )
            if not agreed:
                raise ConfigError(
                    f"{config.name}.{name}={value} would have no effect: another config in the "
                    "sum decides how the weights are stored. Set it there."
                )


def plan_static_if_alone(context: Context, config: object) -> None:
    """Plan the default static quantization, if no config in the sum quantizes."""
    planners = [c for c in context.configs if isinstance(c, IntegerConfig | WeightOnlyConfig)]
    if not planners:
        plan_static(context, StaticQuantConfig(), implied=True)
