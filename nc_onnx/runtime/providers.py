"""Execution providers: those built into onnxruntime, and those that are plugins."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any

import onnxruntime as ort

from nc_onnx.errors import ConfigError
from nc_onnx.files import reason

Provider = str | tuple[str, Mapping[str, Any]]
CPU = "CPUExecutionProvider"


def provider_name(provider: Provider) -> str:
    return provider if isinstance(provider, str) else provider[0]


def require_provider(name: str) -> None:
    """Raise unless onnxruntime has the provider, or an installed plugin package supplies it."""
    if name in ort.get_available_providers() or _plugin_devices(name) or _register(name):
        return
    available = ", ".join(ort.get_available_providers())
    builds = sorted(set(metadata.packages_distributions().get("onnxruntime", ())))
    if len(builds) > 1:
        raise ConfigError(
            f"The execution provider {name!r} is not available. {' and '.join(builds)} install "
            "into one folder, so the last one replaced the rest. Uninstall them all and install "
            f"only the one that you need, or choose from: {available}."
        )
    raise ConfigError(
        f"The execution provider {name!r} is not available. Install its plugin, or a build that "
        "has it in place of this one (all builds of onnxruntime share one folder), or choose "
        f"from: {available}."
    )


def _plugin_devices(name: str) -> list[Any]:
    devices = ort.get_ep_devices() if name != CPU else ()
    return [d for d in devices if d.ep_name == name and "library_path" in d.ep_metadata]


def _register(name: str) -> bool:
    """Plugins install as onnxruntime_qnn, onnxruntime_ep_webgpu and so on."""
    stem = name.removesuffix("ExecutionProvider").lower()
    for package in (f"onnxruntime_{stem}", f"onnxruntime_ep_{stem}"):
        if package.isidentifier() and importlib.util.find_spec(package):
            plugin = importlib.import_module(package)
            if name in getattr(plugin, "get_ep_names", tuple)():
                try:
                    ort.register_execution_provider_library(name, plugin.get_library_path())
                except Exception as error:  # onnxruntime's errors share no narrower base
                    raise ConfigError(
                        f"onnxruntime {ort.__version__} cannot load {package}: {reason(error)}. "
                        "Install releases of the two that go together."
                    ) from error
                return True
    return False


def attach(
    providers: Sequence[Provider], settings: ort.SessionOptions
) -> Sequence[Provider] | None:
    """What to pass a session as its providers: nothing, if plugins were put in `settings`."""
    if not any(_plugin_devices(provider_name(provider)) for provider in providers):
        return providers
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    for provider in providers:
        name, options = (provider, {}) if isinstance(provider, str) else provider
        if name == CPU:  # which takes all that is left
            break
        if not (devices := [device for device in ort.get_ep_devices() if device.ep_name == name]):
            raise ConfigError(f"{name!r} cannot be named beside a plugin provider. Leave one out.")
        settings.add_provider_for_devices(devices, {k: str(v) for k, v in options.items()})
    return None
