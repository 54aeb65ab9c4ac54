"""The base class of configs, with per-node overrides, sums, search spaces and JSON forms."""

from __future__ import annotations

import functools
import inspect
import itertools
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from nc_onnx.config._checked import CheckedFields
from nc_onnx.config._fields import fields_of, parameters_of, to_plain
from nc_onnx.config.selectors import OP_TYPE_PREFIX, select
from nc_onnx.errors import ConfigError, naming, suggest
from nc_onnx.files import atomic_write, parse_json, read_document, upgraded
from nc_onnx.registry import algos_mapping, config_classes

FORMAT_VERSION = 1
FALLBACKS = ("fp32", "fp16", "bf16")


@dataclass(eq=False)
class BaseConfig(CheckedFields):
    """The base of every algorithm's config. Subclass it as a dataclass, and register it.

    Any field may hold a list of alternatives, which `expand` turns into separate configs.

    Attributes:
        white_list: The selectors of the nodes that the config covers, or "*" for all nodes.
    """

    name: ClassVar[str] = ""
    priority: ClassVar[float] = 0
    #: Fields that describe the whole run, so that `set_local` cannot change them.
    model_level_fields: ClassVar[tuple[str, ...]] = ("white_list",)
    #: Whether the algorithm fits to the samples so closely that verification needs unseen ones.
    holds_out_samples: ClassVar[bool] = False

    white_list: Sequence[str] | str | None = field(default="*", kw_only=True)
    _local: list[tuple[str, Any]] = field(default_factory=list, init=False, repr=False)
    #: The fields that the caller passed, even with their default values.
    _given: frozenset[str] = field(init=False, repr=False, compare=False)

    def __new__(cls, *args: Any, **options: Any) -> Self:
        signature = inspect.signature(cls.__init__).parameters.values()
        known = parameters_of(cls)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature):
            for key in (key for key in options if key not in known):
                raise ConfigError(f"{cls.__name__} has no field {key!r}. {suggest(key, known)}")
        config = super().__new__(cls)
        # This is set here, because a hand-written __init__ need not call ours.
        config._local = []
        config._given = frozenset([*list(known)[: len(args)], *options])
        return config

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, BaseConfig) or type(other) is not type(self):
            return False
        return self.to_dict() == other.to_dict()

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy, with the fields that are given as keywords changed."""
        result = type(self)(
            **{**{name: getattr(self, name) for name in fields_of(self)}, **changes}
        )
        result._local = list(self._local)
        result._given = self._given | changes.keys()
        return result

    # Per-node overrides

    def set_local(
        self,
        pattern: str | None = None,
        config: BaseConfig | Mapping[str, Any] | str | None = None,
        *,
        op_type: str | None = None,
    ) -> Self:
        """Give some nodes another config. Where several calls match a node, the last one wins.

        Args:
            pattern: A regular expression that matches from the start of a node's name. So `fc1`
                also picks `fc10`, and `fc1$` does not.
            config: A whole config of this class, a dict of the fields that differ from this one, or
                "fp32", "fp16" or "bf16".
            op_type: An operator type, in place of `pattern`.

        Returns:
            This config, which is changed in place.
        """
        if (pattern is None) == (op_type is None) or not isinstance(pattern or op_type, str):
            raise ConfigError("set_local takes either a name pattern or op_type=, as a string.")
        self._add_rule(pattern or f"{OP_TYPE_PREFIX}{op_type}", self._as_local(config))
        return self

    def _add_rule(self, selector: str, local: BaseConfig | str) -> None:
        self._local = [*(rule for rule in self._local if rule[0] != selector), (selector, local)]

    def _as_local(self, config: BaseConfig | Mapping[str, Any] | str | None) -> BaseConfig | str:
        if isinstance(config, str) and config.lower() in FALLBACKS:
            return config.lower()
        if isinstance(config, Mapping):
            config = self.replace(**config)
        if not isinstance(config, type(self)):
            raise ConfigError(
                f"A local config must be a {type(self).__name__}, a dict of its fields or one of "
                f"{FALLBACKS}, not {config!r}. To mix algorithms, add configs with white lists."
            )
        parameters = parameters_of(type(self))
        for name in self.model_level_fields:
            if name in parameters and getattr(config, name) not in (
                getattr(self, name),
                parameters[name].default,
            ):
                raise ConfigError(f"{name} applies to the whole model: set it on the outer config.")
        local = config._copy()
        local._local = []
        return local

    @property
    def local_config(self) -> dict[str, Any]:
        """The overrides that `set_local` added, by selector and in order."""
        return dict(self._local)

    def _patterns(self) -> Sequence[str]:
        if isinstance(self.white_list, str):
            return [] if self.white_list == "*" else [self.white_list]
        return self.white_list or []

    def resolve(self, nodes: Mapping[str, str]) -> dict[str, Self | str]:
        """Find the config of each node that this config covers.

        Args:
            nodes: The operator type of each of the model's nodes, by name.

        Returns:
            For each covered node, by name, its config or "fp32", "fp16" or "bf16".
        """
        chosen: dict[str, Self | str] = {}
        if self.white_list == "*":
            chosen = dict.fromkeys(nodes, self)
        for pattern in self._patterns():
            chosen.update(dict.fromkeys(select(pattern, nodes), self))
        for selector, local in self._local:
            chosen.update(dict.fromkeys(select(selector, nodes), local))
        return chosen

    def to_config_mapping(self, model_info: Iterable[tuple[str, str]]) -> dict[Any, Any]:
        """Return the config of each covered node, in Neural Compressor's layout.

        Args:
            model_info: `(name, op_type)` for each of the model's nodes.

        Returns:
            `{(name, op_type): config}`, and also the model-level fields by their names.
        """
        nodes = dict(model_info)
        chosen = self.resolve(nodes)
        mapping: dict[Any, Any] = {
            name: getattr(self, name)
            for name in self.model_level_fields
            if name != "white_list" and hasattr(self, name)
        }
        for name, op_type in nodes.items():
            if isinstance(chosen.get(name), BaseConfig):
                mapping[name, op_type] = chosen[name]
        return mapping

    # Sums and search spaces

    @property
    def parts(self) -> list[BaseConfig]:
        """One config per algorithm, in the order they were added."""
        return [self]

    def __add__(self, other: BaseConfig) -> BaseConfig:
        """Combine the algorithms of two configs. Neither config is changed.

        If both have the same algorithm, the sum keeps the fields of the first. The second adds its
        overrides, and applies to the nodes of its `white_list` if it has one.
        """
        if not isinstance(other, BaseConfig):
            raise ConfigError(f"Only a config can be added to a config, not {other!r}.")
        parts: dict[str, BaseConfig] = {}
        for part in (*self.parts, *other.parts):
            if part.name not in parts:
                parts[part.name] = part._copy()
                continue
            first = parts[part.name]
            for pattern in part._patterns():
                local = part._copy()
                local.white_list = first.white_list
                first.set_local(pattern, local)
            for selector, override in part._local:
                first._add_rule(selector, override)
        composed = list(parts.values())
        return composed[0] if len(composed) == 1 else ComposableConfig(composed)

    def expand(self) -> list[BaseConfig]:
        """Return a config for each combination of alternatives. The last field varies fastest.

        An override that has the same list as this config takes the same value from it.
        """
        space = self._search_space()
        expanded = list[BaseConfig]()

        def choices(local: BaseConfig | str, variant: BaseConfig) -> Iterable[BaseConfig | str]:
            if isinstance(local, str):
                return [local]
            shared = [name for name in space if getattr(local, name) == space[name]]
            return local._variants({name: getattr(variant, name) for name in shared})

        for variant in self._variants():
            for overrides in itertools.product(*(choices(c, variant) for _, c in self._local)):
                config = variant._copy()
                config._local = list(zip(self.local_config, overrides, strict=True))
                expanded.append(config)
        return expanded

    # Dict and JSON forms

    def global_fields(self) -> dict[str, Any]:
        """Return the fields as plain values, without the overrides for single nodes."""
        stored = [name for name in fields_of(self) if name not in self.transient_fields]
        return {name: to_plain(getattr(self, name)) for name in stored}

    def to_dict(self) -> dict[str, Any]:
        """Return the fields, or `{"global": fields, "local": {selector: fields}}` if overridden."""
        own = self.global_fields()
        if not self._local:
            return own
        local = {key: c if isinstance(c, str) else c.to_dict() for key, c in self._local}
        return {"global": own, "local": local}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> BaseConfig:
        """Build a config from `to_dict`'s form. For BaseConfig, `fields` is keyed by algorithm."""
        if not isinstance(fields, Mapping):
            raise ConfigError(f"Expected a mapping of config fields, found {fields!r}.")
        if cls in (BaseConfig, ComposableConfig):
            return from_recipe(fields)
        flat = {str(key): value for key, value in fields.items()}
        own = flat.pop("global", None) or {}
        local = flat.pop("local", None) or {}
        if not isinstance(own, Mapping) or not isinstance(local, Mapping):
            raise ConfigError(f"'global' and 'local' of {cls.name} must be mappings.")
        config = cls(**{**own, **flat})
        for selector, override in local.items():
            config.set_local(selector, override)
        return config

    def to_recipe(self) -> dict[str, Any]:
        """Return the dict form that `quantize` takes: each config's fields, by algorithm name."""
        return {part.name: part.to_dict() for part in self.parts}

    def to_json_string(self) -> str:
        """Return the recipe as JSON, with its format's version."""
        try:
            return json.dumps({"version": FORMAT_VERSION, **self.to_recipe()}, indent=2) + "\n"
        except TypeError as error:
            raise ConfigError(f"{error}. List that field in transient_fields.") from None

    def to_json_file(self, path: str | os.PathLike[str]) -> None:
        """Write the recipe to `path` as JSON. The file is replaced atomically."""
        atomic_write(path, self.to_json_string())

    @classmethod
    def from_json_string(cls, text: str) -> BaseConfig:
        """Parse a recipe from JSON. A subclass also takes its bare fields."""
        try:
            fields = parse_json(text)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"The config is not valid JSON: {error}.") from None
        return cls._from_document(fields)

    @classmethod
    def _from_document(cls, fields: Any) -> BaseConfig:
        is_recipe = isinstance(fields, dict) and ("version" in fields or cls.name in fields)
        config = from_recipe(fields) if is_recipe else cls.from_dict(fields)
        if cls.name and [part.name for part in config.parts] != [cls.name]:
            raise ConfigError(f"This is not a {cls.name} config. Read it with BaseConfig.")
        return config

    @classmethod
    def from_json_file(cls, path: str | os.PathLike[str]) -> BaseConfig:
        """Read a recipe from `path`. The file is JSON, or TOML or YAML if its suffix says so."""
        with naming(os.fspath(path), ConfigError):
            return cls._from_document(read_document(path))


@dataclass(eq=False)
class ComposableConfig(BaseConfig):
    """A sum of configs of different algorithms, as `a + b` returns."""

    config_list: list[BaseConfig] = field(default_factory=list)

    def validate(self) -> None:
        self.require(self.white_list == "*", "white_list", "set on the summed configs")

    @property
    def parts(self) -> list[BaseConfig]:
        return [part for config in self.config_list for part in config.parts]

    def set_local(self, *args: Any, **options: Any) -> Self:
        raise ConfigError("Call set_local on one of the configs before adding them together.")

    def to_config_mapping(self, model_info: Iterable[tuple[str, str]]) -> dict[Any, Any]:
        nodes = list(model_info)
        return {k: v for part in self.parts for k, v in part.to_config_mapping(nodes).items()}

    def expand(self) -> list[BaseConfig]:
        combinations = itertools.product(*(part.expand() for part in self.parts))
        return [ComposableConfig(list(parts)) for parts in combinations]

    def to_dict(self) -> dict[str, Any]:
        return self.to_recipe()


def config_class(algorithm: str) -> type[BaseConfig]:
    """Return the config class of an algorithm.

    An algorithm that registered no class gets the fields of the class that its function's second
    parameter is annotated with, or else no fields.
    """
    name = algorithm if algorithm in config_classes else algos_mapping.find(algorithm)
    found: type[BaseConfig] = config_classes.get(name) or _derived(name, _annotated(name))
    return found


def _annotated(algorithm: str) -> type:
    function = algos_mapping[algorithm]
    for parameter in list(inspect.signature(function).parameters.values())[1:2]:
        annotation = parameter.annotation
        if isinstance(annotation, str):
            by_name = {cls.__name__: cls for cls in config_classes.values()}
            annotation = by_name.get(annotation.rpartition(".")[2])
        if isinstance(annotation, type) and issubclass(annotation, BaseConfig):
            return annotation
    return BaseConfig


@functools.cache
def _derived(name: str, base: type) -> type[BaseConfig]:
    return type(f"The config of {name}", (base,), {"name": name})


def from_recipe(recipe: Mapping[str, Any]) -> BaseConfig:
    """Build a config from a recipe, which holds each algorithm's fields under its name."""
    entries = upgraded({"version": FORMAT_VERSION, **recipe}, "a recipe", ConfigError)
    if not entries:
        raise ConfigError('The config names no algorithm. An example: {"static_quant": {}}.')
    configs = [
        config_class(str(name)).from_dict({} if fields is None else fields)
        for name, fields in entries.items()
    ]
    return configs[0] if len(configs) == 1 else ComposableConfig(configs)
