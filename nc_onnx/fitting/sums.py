"""Decide how the configs of a sum, such as `static_quant + gptq`, share the work.

Algorithms ask these functions, and never read one another's configs.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from nc_onnx.config import (
    BaseConfig,
    IntegerConfig,
    LayerConfig,
    RTNConfig,
    StaticQuantConfig,
    WeightOnlyConfig,
)
from nc_onnx.errors import ConfigError
from nc_onnx.fitting.context import Context
from nc_onnx.numerics.weights import WeightSpec
from nc_onnx.ops.layers import Layer

_STORAGE_FIELDS = (
    *("weight_bits", "weight_group_size", "weight_sym", "per_channel"),
    *("weight_format", "accuracy_level", "tied_bits", "storage_type"),
)


def is_alone(context: Context, config: BaseConfig) -> bool:
    """Return whether no other config of the sum quantizes, so that this one has to.

    Args:
        context: The context of the running step.
        config: The algorithm's own config.
    """
    stores = RTNConfig if isinstance(config, IntegerConfig) else WeightOnlyConfig
    return not any(
        isinstance(c, IntegerConfig | stores) for c in context.configs if c is not config
    )


def require_effect(context: Context, config: LayerConfig) -> None:
    """Raise ConfigError if the other configs of the sum took all of a config's nodes.

    Args:
        context: The context of a step after the PLAN stage.
        config: The algorithm's own config.
    """
    owners = {context.owner(name) for name, plan in context.plan.nodes.items() if not plan.optional}
    if config.name not in owners:
        raise ConfigError(
            f"{config.name} would have no effect: the other configs already cover all of its "
            "nodes. Divide the nodes with white_list or op_types_to_quantize."
        )


def _stated(config: WeightOnlyConfig) -> dict[str, object]:
    """The fields about the stored form that differ from their defaults."""
    values = {name: getattr(config, name) for name in _STORAGE_FIELDS}
    return {name: v for name, v in values.items() if v != getattr(WeightOnlyConfig, name)}


def _peers(context: Context, config: BaseConfig) -> list[WeightOnlyConfig]:
    return [c for c in context.configs if isinstance(c, WeightOnlyConfig) and c is not config]


def yields_storage(context: Context, config: WeightOnlyConfig) -> bool:
    """Whether `config` only rounds weights, while another config decides how they are stored."""
    has_partner = any(isinstance(other, IntegerConfig) for other in context.configs)
    # In a sum such as awq + gptq, the config that says how to store the weights decides.
    is_silent = not _stated(config) and not config.local_config
    is_outspoken = is_silent and any(map(_stated, _peers(context, config)))
    return is_outspoken or (has_partner and not context.target.onnxruntime_cpu)


def require_followed(context: Context, config: WeightOnlyConfig | StaticQuantConfig) -> None:
    """Raise ConfigError if a field that the user set is overruled by another config of the sum.

    Args:
        context: The context of a step after the PLAN stage.
        config: The algorithm's own config. Only its fields about the layers' form are checked.
    """
    is_static = isinstance(config, StaticQuantConfig)
    for name in (_static_overruled if is_static else _storage_overruled)(context, config):
        raise ConfigError(
            f"{config.name}.{name} would have no effect: another of the configs decides how "
            "the layers are quantized. Set it there."
        )


def _static_overruled(context: Context, config: Any) -> list[str]:
    own = config.global_fields()
    plain = StaticQuantConfig().to_dict()
    others = [other for other in context.configs if other is not config]
    return [
        name
        for name in sorted(plain.keys() - set(config.model_level_fields))
        if own[name] != plain[name]
        and all(getattr(other, name, None) != getattr(config, name) for other in others)
    ]


def _storage_overruled(context: Context, config: Any) -> Iterator[str]:
    selected = context.select(config)
    peers = _peers(context, config)
    peers += [local for peer in peers for _, local in context.select(peer) if local is not peer]
    groups = {_wishes(config): [layer for layer, _ in selected]}
    for layer, local in selected:
        if _wishes(local) != _wishes(config):
            groups.setdefault(_wishes(local), []).append(layer)
    for wishes, layers in groups.items():
        if all(context.owner(layer.name) != config.name for layer in layers):
            specs = {x: spec for x in layers if (spec := context.plan.weight_spec(x))}
            for name, value in wishes:
                is_agreed = any(getattr(peer, name) == value for peer in peers)
                if not is_agreed and not all(_has(*item, name, value) for item in specs.items()):
                    yield f"{name}={value}"


def _wishes(config: WeightOnlyConfig) -> tuple[tuple[str, object], ...]:
    """The storage fields that the user set, even to their defaults.

    A stored recipe spells out every field, so there only those that differ from the default count.
    """
    given = () if config._given.issuperset(_STORAGE_FIELDS) else config._given
    asked = {name: getattr(config, name) for name in _STORAGE_FIELDS[:4] if name in given}
    return tuple(sorted({**asked, **_stated(config)}.items()))


def _has(layer: Layer, spec: WeightSpec, name: str, value: object) -> bool:
    if name == "weight_group_size" and isinstance(value, int):
        return spec.group_width(layer.columns) == (
            value if 0 < value < layer.columns else layer.columns
        )
    found = {
        "weight_bits": spec.grid.dtype.bits,
        "weight_sym": spec.grid.symmetric,
        "per_channel": spec.per_channel,
    }
    return name in found and found[name] == value
