"""The command that onnxruntime's manual runs before quantizing, and the function that it calls."""

from __future__ import annotations

import argparse
import inspect

from nc_onnx.compat.onnxruntime.shape_inference import quant_pre_process
from nc_onnx.errors import NcOnnxError

__all__ = ["quant_pre_process"]


def _parser() -> argparse.ArgumentParser:
    """Return a parser with a flag for each option of `quant_pre_process`."""
    parser = argparse.ArgumentParser(description="Fold constants and BatchNorm, and infer shapes.")
    parser.add_argument("--input", dest="input_model", required=True)
    parser.add_argument("--output", dest="output_model_path", required=True)
    _, _, *options = inspect.signature(quant_pre_process).parameters.values()
    for option in options:
        flag = f"--{option.name}"
        if option.default is False:
            parser.add_argument(flag, nargs="?", type=_truth, const=True, default=False)
        elif option.kind is not option.KEYWORD_ONLY:
            kind = int if isinstance(option.default, int) else str
            parser.add_argument(flag, type=kind, default=option.default)
    return parser


def _truth(text: str) -> bool:
    """Read the value of a switch, which some of onnxruntime's flags take and others do not."""
    return text.lower() not in ("", "0", "false")


if __name__ == "__main__":
    command = _parser()
    try:
        quant_pre_process(**vars(command.parse_args()))
    except NcOnnxError as error:
        command.error(str(error))
