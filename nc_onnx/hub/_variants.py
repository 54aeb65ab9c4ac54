"""Recognise the variants of a model, such as `model_fp16.onnx` and `model_q4.onnx`, by name.

Loaders choose a variant by its name, and a name is all that is known of a file before a download.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

# How transformers.js, sentence-transformers, optimum and onnxruntime-genai name a precision.
_FLOAT32 = r"fp32|f32|float32"
_OPTIMIZED = r"o[1-4]|optimized"
_HALF = r"b?fp?16|b?float16|half"
_INTEGER = r"q?u?int(4|8|16)|q[1-8](f16)?|bnb4|quantized|quant"
# These say for which processor, or how, a variant was made. They count only after a precision.
_DETAIL = r"avx2|avx512|vnni|arm64|static|dynamic|qdq|rtn|awq|gptq|block|acc|level|\d+"
_PRECISION = f"{_FLOAT32}|{_OPTIMIZED}|{_HALF}|{_INTEGER}"
_ENDING = re.compile(rf"(^|[-_.])({_PRECISION})([-_.]({_PRECISION}|{_DETAIL}))*$")
# From the best source to the worst. A name without any of the words comes before them all.
_RANKS = (_FLOAT32, _OPTIMIZED, _HALF, _INTEGER)
_HALF_OF_DECODER = re.compile(r"decoder(_with_past)?_model\.onnx$")


def find_variants(models: Iterable[str]) -> dict[str, str]:
    """Return each variant's name with that of its float model. That is the widest of its family.

    Args:
        models: The paths of .onnx files within a folder. A subfolder's name may state the
            precision too, as in `fp16/model.onnx`.
    """
    families = defaultdict(list)
    for name in models:
        stems = (_ENDING.sub("", part) for part in _parts(name))
        families[tuple(filter(None, stems))].append(name)
    variants: dict[str, str] = {}
    for family in families.values():
        source = min(family, key=lambda name: (_rank(name), len(name), name))
        if not is_named_quantized(source):
            # Of `model.onnx` and `model_fp32.onnx`, either may be the float one, so both count.
            others = (name for name in family if name != source and _rank(name) > 1)
            variants |= dict.fromkeys(others, source)
    return variants


def merged_halves(models: Collection[str]) -> list[str]:
    """Return optimum's two decoders wherever their merged form, which loaders take, is there too.

    Args:
        models: The paths of .onnx files within a folder.
    """
    return [
        name
        for name in models
        if (merged := _HALF_OF_DECODER.sub("decoder_model_merged.onnx", name)) != name
        and merged in models
    ]


def is_named_quantized(name: str) -> bool:
    """Return whether a model's path says that its weights are integers."""
    return _rank(name) > _RANKS.index(_INTEGER)


def is_named_float32(name: str) -> bool:
    """Return whether a model's path states no precision below float32."""
    return _rank(name) <= _RANKS.index(_HALF)


def _parts(name: str) -> list[str]:
    return name.lower().removesuffix(".onnx").split("/")


def _rank(name: str) -> int:
    """Return 0 for a plain name, or else the place in `_RANKS`, from 1, of its worst word."""
    endings = filter(None, map(_ENDING.search, _parts(name)))
    words = [word for ending in endings for word in re.split("[-_.]", ending[0])]
    ranks = enumerate(_RANKS, 1)
    return max((n for n, kind in ranks for word in words if re.fullmatch(kind, word)), default=0)
