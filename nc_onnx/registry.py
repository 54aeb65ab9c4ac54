"""The registries of algorithms, config classes and observers, and the loading of plugins."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
import threading
import warnings
from collections.abc import Callable
from importlib import metadata
from typing import Any, TypeVar

from nc_onnx.errors import ConfigError, NcOnnxWarning, suggest

ENTRY_POINT_GROUP = "nc_onnx.algorithms"

PRIORITY_SMOOTH_QUANT = 80
PRIORITY_GPTQ = 70
PRIORITY_RTN = 60
PRIORITY_AWQ = 50

_Entry = TypeVar("_Entry")
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Class = TypeVar("_Class", bound=type)

_OPERATORS = ("__getitem__", "__contains__", "__iter__", "__len__", "__delitem__")
_lock = threading.RLock()
_failures: dict[str, str] = {}
_discovery_started = False
_tables: list[Registry[Any]] = []


class Registry(dict[str, _Entry]):
    """A dict that loads the installed plugins the first time that it is read.

    Args:
        noun: What error messages call an entry, such as "algorithm".
        group: An entry-point group, each of whose entry points is one entry of this registry.
        register: The function that adds the loaded object of such an entry point.
    """

    def __init__(
        self, noun: str, group: str = "", register: Callable[[Any], object] | None = None
    ) -> None:
        super().__init__()
        self._noun = noun
        self._group = group
        self._register = register
        _tables.append(self)

    def __repr__(self) -> str:
        return repr(self.copy())

    def copy(self) -> dict[str, _Entry]:
        return dict(self.items())

    def find(self, name: str) -> str:
        """Return the registered spelling of `name`, or raise a ConfigError that suggests one."""
        if name in self:
            return name
        for known in self:
            if known.lower() == name.lower():
                return known
        broken = "".join(
            f" Plugin {key!r} failed to load: {why}." for key, why in _failures.items()
        )
        raise ConfigError(f"Unknown {self._noun} {name!r}. {suggest(name, self)}{broken}")


def _after_loading(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        load_plugins()
        return method(*arguments, **options)

    return call


for _reader in (*_OPERATORS, "get", "pop", "keys", "values", "items"):
    setattr(Registry, _reader, _after_loading(getattr(dict, _reader)))

algos_mapping: Registry[Callable[..., Any]] = Registry("algorithm")
config_classes: Registry[Any] = Registry("config")
observers: Registry[Callable[..., tuple[float, float]]] = Registry("calibration method")


def registrar(table: Registry[Any], name: str, decorator: str) -> Callable[[_Function], _Function]:
    """Return a decorator that adds a function to a registry.

    Args:
        table: The registry.
        name: The entry's name.
        decorator: The public decorator's own name, for the error about a missing `name`.
    """
    if not isinstance(name, str) or not name:
        raise ConfigError(f'{decorator} needs a name: write @{decorator}("my_name").')

    def register(function: _Function) -> _Function:
        table[name] = function
        return function

    return register


def register_algo(name: str) -> Callable[[_Function], _Function]:
    """Register a function as an algorithm, in place of any other of that name.

    The function is called as `function(model, quant_config)` with a private copy of the model, and
    must return a ModelProto. If it has a parameter `calibration_data_reader`, it also gets the
    samples.

    Args:
        name: The name by which configs and recipes refer to the algorithm.

    Returns:
        A decorator, which returns the function unchanged.

    Example:
        @nc_onnx.register_algo("stamp")
        def stamp(model, quant_config):
            model.doc_string = "quantized"
            return model

        nc_onnx.quantize("model.onnx", config={"rtn": {}, "stamp": {}})
    """
    return registrar(algos_mapping, name, "register_algo")


def register_config(
    framework_name: str | None = None, algo_name: str | None = None, priority: float = 0
) -> Callable[[_Class], _Class]:
    """Register a subclass of BaseConfig as the config of an algorithm.

    A class without an `__init__` of its own is made a dataclass.

    Args:
        framework_name: Neural Compressor's first argument. There is only one framework, so it is
            read only as the algorithm's name, where `algo_name` gives none.
        algo_name: The algorithm's name.
        priority: Orders `registered_configs()` and the steps within a stage, highest first.

    Returns:
        A decorator, which returns the class.

    Example:
        @nc_onnx.register_config(algo_name="stamp")
        class StampConfig(nc_onnx.BaseConfig):
            note: str = "quantized"

        @nc_onnx.register_algo("stamp")
        def stamp(model, quant_config):
            model.doc_string = quant_config.note
            return model

        nc_onnx.quantize("model.onnx", config=nc_onnx.RTNConfig() + StampConfig(note="4 bits"))
    """
    if isinstance(algo_name, int | float):
        # ONNX Neural Compressor has no framework name: `register_config("name", 50)`.
        priority = algo_name
        algo_name = None
    name = algo_name or framework_name
    if not isinstance(name, str):
        raise ConfigError('register_config needs a name: write algo_name="my_algorithm".')

    def register(cls: _Class) -> _Class:
        config_class: Any = cls
        if not hasattr(cls, "to_config_mapping"):
            raise ConfigError(f"{cls.__name__} must derive from nc_onnx.BaseConfig.")
        if "__init__" not in vars(cls):
            dataclasses.dataclass(config_class)
        config_class.name = name
        config_class.priority = priority
        config_classes[name] = cls
        return cls

    return register


def register_observer(name: str) -> Callable[[_Function], _Function]:
    """Register a function as a calibration method, which `calibrate_method` can then name.

    The function is called as `function(histogram, grid)` with a tensor's `Histogram` and `Grid`,
    and returns the range `(low, high)` to keep. Its further parameters are its settings.

    Args:
        name: The method's name.

    Returns:
        A decorator, which returns the function unchanged.

    Example:
        @nc_onnx.register_observer("trimmed")
        def trimmed(histogram, grid, percent=1.0):
            return histogram.percentile(percent), histogram.percentile(100 - percent)

        config = nc_onnx.StaticQuantConfig(calibrate_method={"trimmed": {"percent": 0.1}})
        nc_onnx.quantize("model.onnx", config=config, data=samples)
    """
    return registrar(observers, name, "register_observer")


def registered_configs() -> dict[str, Any]:
    """Return the config classes by algorithm name, with the highest priority first."""
    return dict(sorted(config_classes.items(), key=lambda item: (-item[1].priority, item[0])))


def load_plugins() -> dict[str, str]:
    """Import the installed plugins, unless that was done before.

    Returns:
        For each plugin that failed to load, by name, the error that it raised.
    """
    global _discovery_started
    with _lock:
        if not _discovery_started:
            _discovery_started = True
            _import_entry_points()
        return dict(_failures)


def load_before_registering() -> None:
    """Load the plugins before an entry is extended, so that they do not overwrite it later.

    Nothing is loaded while the program is importing a plugin's module itself: neither that plugin
    nor those that build on it could be loaded yet.
    """
    specs = (getattr(sys.modules.get(name), "__spec__", None) for name in _plugin_modules())
    if not _discovery_started and not any(getattr(spec, "_initializing", 0) for spec in specs):
        load_plugins()


@functools.cache
def _plugin_modules() -> list[str]:
    return [entry.module for entry in metadata.entry_points(group=ENTRY_POINT_GROUP)]


def _contents() -> list[dict[str, Any]]:
    return [dict(dict.items(table)) for table in _tables]


def _drop_half_imported(before: list[dict[str, Any]]) -> None:
    """Undo what a module registered before it failed. Python has removed it from sys.modules."""
    for index, table in enumerate(_tables):
        # The plugin's imports may have added a registry.
        earlier = before[index] if index < len(before) else {}
        for name, entry in list(table.items()):
            if entry is not earlier.get(name) and entry.__module__ not in sys.modules:
                del table[name]
                table.update({name: earlier[name]} if name in earlier else {})


def _import_entry_points() -> None:
    # What the program registered itself outranks whatever happens to be installed.
    registered = _contents()
    entries = metadata.entry_points(group=ENTRY_POINT_GROUP)
    for entry in sorted(entries, key=lambda e: (e.value != "nc_onnx_algorithms", e.name)):
        before = _contents()
        try:
            target = entry.load()
        except (Exception, SystemExit) as error:
            _failures[entry.name] = f"{type(error).__name__}: {error}"
            _drop_half_imported(before)
        else:
            if inspect.isfunction(target) and target not in algos_mapping.values():
                algos_mapping[entry.name] = target
    for table in list(_tables):
        for entry in metadata.entry_points(group=table._group) if table._register else ():
            try:
                assert table._register is not None
                table._register(entry.load())
            except (Exception, SystemExit) as error:
                _failures[entry.name] = f"{type(error).__name__}: {error}"
    for table, entries_before in zip(_tables, registered, strict=False):
        table.update(entries_before)
    for name, why in _failures.items():
        message = f"Plugin {name!r} failed to load ({why}). Repair or uninstall it."
        warnings.warn(message, NcOnnxWarning, stacklevel=2)
