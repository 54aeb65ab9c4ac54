"""The flags that make up a config."""

from __future__ import annotations

import argparse
import json
from collections.abc import Mapping
from typing import Any

import nc_onnx
from nc_onnx.cli.usage import size
from nc_onnx.errors import ConfigError, suggest

# Short flags for the fields that people set most.
_FIELDS = {
    "bits": "weight_bits",
    "group_size": "weight_group_size",
    "method": "calibrate_method",
    "format": "quant_format",
    "per_channel": "per_channel",
    "exclude": "nodes_to_exclude",
    "min_elements": "min_elements",
    "size_budget": "max_bytes",
    "bits_per_weight": "bits_per_weight",
    "skip_padding": "skip_padding",
    "last_logits": "last_logits",
    "kv_cache_bits": "kv_cache_bits",
}


def add_recipe_options(parser: argparse.ArgumentParser, *, has_max_bytes: bool = False) -> None:
    """`has_max_bytes` says that the command gives --max-bytes a meaning of its own."""
    group = parser.add_argument_group("recipe (by default chosen from the model and the data)")
    group.add_argument(
        "--algo", action="append", metavar="NAME", help="an algorithm; repeat it to compose them"
    )
    group.add_argument("--config", metavar="FILE", help="a recipe as JSON, TOML or YAML")
    group.add_argument(
        "--target",
        default="cpu",
        metavar="NAME",
        help="where the result will run: cpu (the default), cpu-vnni, cpu-armv8, onnx, openvino, "
        "qnn, web, tensorrt or npu",
    )
    group.add_argument(
        "-b", "--bits", type=int, metavar="N", help="the bits of a weight, from 2 to 8"
    )
    group.add_argument(
        "--bits-per-weight",
        type=float,
        metavar="X",
        help="limit the file's size to X bits for each weight",
    )
    if not has_max_bytes:
        group.add_argument(
            "--max-bytes",
            type=size,
            dest="size_budget",
            metavar="SIZE",
            help="limit the file's size, such as to 50MB",
        )
    group.add_argument(
        "--skip-padding",
        action=argparse.BooleanOptionalAction,
        help="leave padded tokens out, since nothing reads them in the outputs",
    )
    group.add_argument(
        "--last-logits",
        action="store_true",
        default=None,
        help="have a language model score only its last position, as generation needs",
    )
    group.add_argument(
        "--kv-cache-bits", type=int, metavar="N", help="8 stores a decoder's cache as int8"
    )
    group.add_argument("--group-size", type=int, metavar="N", help="how many weights share a scale")
    group.add_argument(
        "--method",
        metavar="NAME",
        help="the calibration method: minmax, percentile, entropy, mse or moving_average",
    )
    group.add_argument("--format", metavar="NAME", help="qdq or qoperator")
    group.add_argument(
        "--per-channel", action=argparse.BooleanOptionalAction, help="a scale per output channel"
    )
    group.add_argument(
        "--exclude",
        action="append",
        metavar="NODE",
        help="keep nodes in float, by name or regular expression; repeatable",
    )
    group.add_argument(
        "--min-elements", type=int, metavar="N", help="keep layers with fewer weights in float"
    )
    group.add_argument(
        "--set", action="append", metavar="[ALGO.]FIELD=VALUE", help="any config field; repeatable"
    )


def recipe_from(args: argparse.Namespace) -> nc_onnx.BaseConfig | None:
    """The config that the flags describe, or None if they describe none."""
    base = nc_onnx.BaseConfig.from_json_file(args.config) if args.config else None
    return build_recipe(vars(args), base, dict(map(_parse_setting, args.set or ())))


def build_recipe(
    flags: Mapping[str, Any], base: nc_onnx.BaseConfig | None, fields: Mapping[str, Any]
) -> nc_onnx.BaseConfig | None:
    """`base` and the algorithms that `flags` name, with the flags' and `fields`' values set."""
    from nc_onnx.config import as_config, compose, fields_of

    settings = {
        field: flags[flag] for flag, field in _FIELDS.items() if flags.get(flag) is not None
    }
    settings.update(fields)
    if flags.get("bits") == 16:
        raise ConfigError("--bits takes 2 to 8. For float16 weights, use --algo half_precision.")
    listed = flags.get("algo") or ()
    names = [name.strip() for text in listed for name in text.replace(",", "+").split("+")]
    configs = [*([base] if base else []), *(as_config({name: {}}) for name in names)]
    if not configs and not settings:
        return None
    if not configs:
        configs = [as_config(_implied_algorithm(settings))]
    parts = compose(configs).parts
    if all(part.name != "auto" for part in parts):
        parts = compose([*parts, *_generation_configs(settings, parts)]).parts
    owned = {field for part in parts for field in fields_of(part)}
    if "weight_bits" in settings and "weight_bits" not in owned and "weight_type" in owned:
        settings["weight_type"] = f"int{settings.pop('weight_bits')}"
    changes: dict[str, dict[str, Any]] = {part.name: {} for part in parts}
    for key, value in settings.items():
        algorithm, _, field = key.rpartition(".")
        owners = [p for p in parts if algorithm in ("", p.name) and field in fields_of(p)]
        if not owners:
            hint = suggest(field, [name for part in parts for name in fields_of(part)])
            raise ConfigError(
                f"{' + '.join(changes)} has no field {key!r}. Choose the algorithm with --algo. "
                + hint
            )
        for part in owners:
            changes[part.name][field] = value
    return compose([part.replace(**changes[part.name]) for part in parts])


def _generation_configs(
    settings: dict[str, Any], parts: list[nc_onnx.BaseConfig]
) -> list[nc_onnx.BaseConfig]:
    """Take the options for generation out of `settings`, as configs of their own."""
    from nc_onnx.config import as_config

    wanted: dict[str, Any] = {"last_logits": {}} if settings.pop("last_logits", None) else {}
    if "kv_cache_bits" in settings:
        wanted["kv_cache"] = {"bits": settings.pop("kv_cache_bits")}
    configs = (as_config({name: fields}) for name, fields in wanted.items())
    return [config for config in configs if config not in parts]


def _implied_algorithm(settings: dict[str, Any]) -> str:
    if settings.keys() & {"calibrate_method", "quant_format"}:
        return "static_quant"
    return "rtn" if settings.keys() & {"weight_bits", "weight_group_size"} else "auto"


def _parse_setting(setting: str) -> tuple[str, Any]:
    key, equals, text = setting.partition("=")
    if not equals:
        raise ConfigError(f"--set takes FIELD=VALUE, not {setting!r}.")
    try:
        return key, json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except ValueError:
        return key, text
