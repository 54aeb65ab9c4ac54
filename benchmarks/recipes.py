"""Every way in which the benchmark quantizes a model, ours and the peers'."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import peers
from benchmarks.inputs import Feed
from benchmarks.programs import EncoderDecoder

OURS = "nc_onnx"


class Recipe(NamedTuple):
    tool: str
    method: str
    #: Takes the source, the target, the calibration batches and `options`. It runs in an empty
    #: folder, which is deleted afterwards. It returns our report, if the result was verified.
    make: Callable[..., Any]
    options: dict[str, Any]
    #: The peer's packages, whose versions its result depends on.
    packages: tuple[str, ...] = ()
    #: The environment under `Folders.build` that has them, unless the benchmark's own does.
    environment: str = ""

    @property
    def title(self) -> str:
        return f"{self.tool}, {self.method}"


def quantize(source: Path, target: Path, feeds: list[Feed], /, **options: Any) -> Any:
    import nc_onnx

    report = nc_onnx.quantize(source, target, **{"data": feeds, **options}, threads=1).report
    return report if options.get("verify", True) else None


def quantize_recorded(source: Path, target: Path, feeds: list[Feed]) -> Any:
    import nc_onnx

    with nc_onnx.record("calls"):
        EncoderDecoder(source).running(feeds)()
    return quantize(source, target, feeds, data="calls")


def _ours(method: str, **options: Any) -> Recipe:
    return Recipe(OURS, method, quantize, options)


def _auto(field: str, value: object) -> Recipe:
    return _ours(f"`{field}={value}`", config={"auto": {field: value}})


def _rtn(bits: int, **fields: Any) -> Recipe:
    config = {"rtn": {"weight_bits": bits, **fields}}
    return _ours(f"{bits}-bit `rtn`", config=config, data="none", verify=False)


def _onnxruntime(method: str, make: Callable[..., None], *more: str, **options: Any) -> Recipe:
    return Recipe("onnxruntime", method, make, options, ("onnxruntime", *more))


def _aimet(method: str, **options: Any) -> Recipe:
    return Recipe("AIMET", method, peers.aimet, options, ("aimet-onnx",), "aimet")


def _quark(method: str, preset: str, per_channel: bool = True) -> Recipe:
    options = {"preset": preset, "per_channel": per_channel}
    return Recipe("Quark", method, peers.quark, options, ("amd-quark",), "quark")


_BY_CHANNEL = {"per_channel": True, "reduce_range": True}
# Convs stay float, since ConvInteger is slow.
_PRODUCTS = {"op_types_to_quantize": ["MatMul", "Gather"], "extra_options": peers.UNTYPED}
_FASTEST = {
    "op_types_to_quantize": ["MatMul", "Gather", "Attention", "EmbedLayerNormalization"],
    "extra_options": peers.UNTYPED,
    **_BY_CHANNEL,
}

RECIPES = {
    "default": _ours("default"),
    "recorded": Recipe(OURS, "default, from a recording", quantize_recorded, {}),
    "no-data": _ours("default, no data", data=None),
    "data-none": _ours('`data="none"`', data="none"),
    "skip-padding": _auto("skip_padding", True),
    "last-logits": _auto("last_logits", True),
    "int8-cache": _auto("kv_cache_bits", 8),
    # The sizes of llama.cpp's Q4_K_M and IQ4_NL for SmolLM2-135M.
    "6.27-bits": _auto("bits_per_weight", 6.27),
    "5.46-bits": _auto("bits_per_weight", 5.46),
    "static": _ours("`static_quant`", config="static_quant", verify=False),
    "rtn8": _rtn(8),
    "rtn4": _rtn(4, weight_sym=False, weight_group_size=32),
    "rtn2": _rtn(2),
    **{name: _ours(name, target=name, verify=False) for name in ("openvino", "qnn", "web")},
    "ort-static": _onnxruntime("static", peers.ort_static),
    "ort-static-layers": _onnxruntime(
        "static",
        peers.ort_static,
        op_types_to_quantize=["Conv", "ConvTranspose", "MatMul", "Gemm", "Relu"],
    ),
    "ort-dynamic": _onnxruntime("dynamic", peers.ort_dynamic, **_BY_CHANNEL),
    "ort-matmul": _onnxruntime("dynamic", peers.ort_dynamic, **_PRODUCTS),
    "ort-fused": _onnxruntime("optimizer and dynamic", peers.ort_fused, **_FASTEST),
    "ort-slimmed": _onnxruntime("onnxslim and dynamic", peers.ort_slimmed, "onnxslim", **_FASTEST),
    "ort-folder": _onnxruntime(
        "dynamic",
        peers.ort_folder,
        op_types_to_quantize=["MatMul", "Gather", "Transpose"],
        extra_options={"EnableSubgraph": True},
    ),
    "ort-int4": _onnxruntime(
        "4 bits", peers.ort_int4, block_size=32, is_symmetric=False, accuracy_level=4
    ),
    "builder": Recipe(
        "genai's builder",
        "`rtn_last`",
        peers.builder,
        {
            "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "extra": ["algo_config=rtn_last", "is_symmetric=false"],
        },
        ("onnxruntime-genai",),
        "genai",
    ),
    "nncf": Recipe("NNCF", "default", peers.nncf, {}, ("nncf",)),
    "nncf-transformer": Recipe("NNCF", "transformer", peers.nncf, {"transformer": True}, ("nncf",)),
    "aimet": _aimet("default"),
    "aimet-adaround": _aimet("AdaRound", adaround_steps=1000),
    "quark": _quark("default", "INT8_CNN_DEFAULT"),
    "quark-adaround": _quark("AdaRound", "INT8_CNN_ACCURATE"),
    # By channel, this preset crashes in Quark 0.13.
    "quark-transformer": _quark("transformer", "INT8_TRANSFORMER_DEFAULT", per_channel=False),
}
