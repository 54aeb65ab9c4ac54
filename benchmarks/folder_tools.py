"""Run one tool on one folder, in this process: python folder_tools.py DATA ZOO NAME RECIPE OUT

Prints the wall time and peak memory as JSON, like tools.py.
"""

from __future__ import annotations

import argparse
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import speech_app
from run import GENAI, SPEECH, cost_cells, in_fresh_process
from tools import cost

CALIBRATION_WINDOWS = 32


def float_folder(zoo: Path, name: str) -> Path:
    return zoo / ("genai-fp32" if name == GENAI else name)


def without_data(data: Path, zoo: Path, name: str, target: Path) -> None:
    import nc_onnx

    nc_onnx.quantize(float_folder(zoo, name), target)


def recorded(data: Path, zoo: Path, name: str, target: Path) -> None:
    import nc_onnx

    with tempfile.TemporaryDirectory() as calls:
        with nc_onnx.record(calls):
            application = speech_app.Application(name, zoo / name)
            for sample in speech_app.inputs(zoo, name, "calib"):
                application.run(sample)
        del application  # its sessions are no part of the quantizer's memory
        nc_onnx.quantize(zoo / name, target, data=calls)


def ort_dynamic(data: Path, zoo: Path, name: str, target: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    shutil.copytree(zoo / name, target, ignore=shutil.ignore_patterns("*.onnx"))
    for file in speech_app.FILES:
        quantize_dynamic(
            zoo / name / file,
            target / file,
            ["MatMul", "Gather", "Transpose"],  # not Conv, since ConvInteger is slow
            extra_options={"EnableSubgraph": True},
        )


def within_budget(data: Path, zoo: Path, name: str, target: Path, bits: float) -> None:
    import nc_onnx

    windows = np.load(data / "wikitext2" / "calib.npz")["ids"][:CALIBRATION_WINDOWS]
    feeds = [{"input_ids": window[None].astype(np.int64)} for window in windows]
    config = {"auto": {"bits_per_weight": bits}}
    nc_onnx.quantize(float_folder(zoo, name), target, config, data=feeds, verify=False)


Recipes = dict[str, Callable[[Path, Path, str, Path], None]]
FOR_SPEECH: Recipes = {
    "nc-default": recorded,
    "nc-no-data": without_data,
    "ort-dynamic": ort_dynamic,
}
FOR_GENAI: Recipes = {
    "nc-no-data": without_data,
    # The sizes of llama.cpp's Q4_K_M and IQ4_NL for this model.
    **{f"nc-{bits}": partial(within_budget, bits=bits) for bits in (6.27, 5.46)},
}
RECIPES = {**dict.fromkeys(SPEECH, FOR_SPEECH), GENAI: FOR_GENAI}


def quantized(args: argparse.Namespace, name: str) -> Iterator[tuple[str, Path | None, list[str]]]:
    """Run each chosen recipe. Yield its name, its folder unless it failed, and its cost's cells."""
    (args.zoo / "quantized").mkdir(exist_ok=True)
    for recipe in RECIPES[name]:
        if not args.recipes or recipe in args.recipes:
            target = args.zoo / "quantized" / f"{name}.{recipe}"
            shutil.rmtree(target, ignore_errors=True)
            spent = in_fresh_process("folder_tools.py", args.data, args.zoo, name, recipe, target)
            yield recipe, target if spent else None, cost_cells(spent)


if __name__ == "__main__":
    data, zoo, name, recipe, out = sys.argv[1:]
    print(cost(partial(RECIPES[name][recipe], Path(data), Path(zoo), name, Path(out))))
