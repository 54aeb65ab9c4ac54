"""Parse the dict of settings that Neural Compressor gives to an adaptor."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nc_onnx.errors import ConfigError, check_choice, suggest
from nc_onnx.runtime.session import Optimization, RuntimeOptions

_APPROACHES = {
    "post_training_static_quant": ("static",),
    "post_training_dynamic_quant": ("dynamic",),
    "post_training_auto_quant": ("static", "dynamic"),
}
_BACKENDS = {
    "default": "CPUExecutionProvider",
    "onnxrt_cuda_ep": "CUDAExecutionProvider",
    "onnxrt_trt_ep": "TensorrtExecutionProvider",
}
_LEVELS: dict[str, Optimization] = {
    "disable_all": "none",
    "enable_basic": "basic",
    "enable_extended": "extended",
    "enable_all": "all",
}
_FORMATS = {
    "qdq": "qdq",
    **dict.fromkeys(("default", "qoperator", "qlinearops", "integerops"), "qlinearops"),
}
_KEYS = (
    *("device", "approach", "backend", "workspace_path", "graph_optimization", "format"),
    *("recipes", "reduce_range", "q_dataloader"),
    # Any seed is honoured, because nothing here is random.
    "random_seed",
)
_QUANTIZER_RECIPES: dict[str, Any] = {
    "add_qdq_pair_to_weight": False,
    "optypes_to_exclude_output_quant": [],
    "dedicated_qdq_pair": False,
}
_RECIPES = (
    *_QUANTIZER_RECIPES,
    "first_conv_or_matmul_quantization",
    "last_conv_or_matmul_quantization",
)


def _pick(name: str, value: Any, table: Mapping[str, Any]) -> Any:
    check_choice(name, str(value).lower(), tuple(table))
    return table[str(value).lower()]


def _check_keys(name: str, given: Any, known: tuple[str, ...]) -> None:
    if not isinstance(given, Mapping):
        raise ConfigError(f"{name} must be a dict, not {given!r}.")
    for key in given:
        if key not in known:
            raise ConfigError(f"{name} has no key {key!r}. {suggest(str(key), known)}")


def _optimization(setting: Any) -> Optimization:
    level = (
        setting.get("level") if isinstance(setting, Mapping) else getattr(setting, "level", setting)
    )
    if level is None or isinstance(level, bool):
        return "none" if level is False else "all"
    found: Optimization = _pick("graph_optimization level", level, _LEVELS)
    return found


class AdaptorSettings:
    """The checked settings of an ONNXRTAdaptor. An unknown key or value is a ConfigError."""

    def __init__(self, info: Mapping[str, Any]) -> None:
        _check_keys("The adaptor's settings", info, _KEYS)
        recipes = info.get("recipes") or {}
        _check_keys("recipes", recipes, _RECIPES)
        approach = info.get("approach", "post_training_static_quant")
        self.modes: tuple[str, ...] = _pick("approach", approach, _APPROACHES)
        provider = _pick("backend", info.get("backend", "default"), _BACKENDS)
        on_cpu = provider == _BACKENDS["default"]
        if _pick("device", info.get("device", "cpu"), {"cpu": False, "gpu": True}) and on_cpu:
            raise ConfigError("The device 'gpu' needs the backend onnxrt_cuda_ep or onnxrt_trt_ep.")
        self.provider: str = provider
        self.on_tensorrt = provider == _BACKENDS["onnxrt_trt_ep"]
        self.optimization = _optimization(info.get("graph_optimization"))
        self.workspace_path = info.get("workspace_path")
        self.data_loader = info.get("q_dataloader")
        self.skip_first = not recipes.get("first_conv_or_matmul_quantization", True)
        self.skip_last = not recipes.get("last_conv_or_matmul_quantization", True)
        reduce_range = info.get("reduce_range")
        layout = info.get("format") or "default"
        #: The arguments for Quantizer. The range is reduced on every CPU, because the model may
        #: later run on one without VNNI.
        self.quantizer: dict[str, Any] = {
            "mode": "qdq"
            if self.on_tensorrt and layout == "default"
            else _pick("format", layout, _FORMATS),
            "reduce_range": on_cpu if reduce_range is None else bool(reduce_range),
            **{name: recipes.get(name, default) for name, default in _QUANTIZER_RECIPES.items()},
        }

    @property
    def runtime(self) -> RuntimeOptions:
        return RuntimeOptions((self.provider,))
