"""Flags that several commands share."""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import nc_onnx
from nc_onnx.errors import ConfigError
from nc_onnx.files import existing

if TYPE_CHECKING:
    Commands: TypeAlias = argparse._SubParsersAction[argparse.ArgumentParser]


#: The options that describe --data, under the names of their flags, in the order of the arguments
#: of `TextFile` and of `ImageFolder`.
TEXT_OPTIONS = ("tokenizer", "max_length", "batch_size", "field")
IMAGE_OPTIONS = ("resize", "mean", "std", "max_value", "pixels")


def add_command(commands: Commands, name: str, summary: str) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.add_argument("--json", action="store_true", help="print JSON in place of a summary")
    return parser


def add_data_options(parser: argparse.ArgumentParser) -> None:
    """Add --data to a command's `parser`, with the flags that describe text and images."""
    # argparse would take the -1..1 of --pixels for a flag, as it is no plain negative number.
    parser._negative_number_matcher = re.compile(r"-\.?\d")
    group = parser.add_argument_group("data")
    group.add_argument(
        "--data",
        metavar="PATH",
        help="a .npy, .npz, .csv or text file, a folder of those or images, random, generated "
        "or none",
    )
    group.add_argument(
        "--tokenizer", metavar="FILE", help="for text; default: the model's tokenizer.json"
    )
    group.add_argument("--max-length", type=int, metavar="N", help="tokens in a window of text")
    group.add_argument("--batch-size", type=int, metavar="N", help="lines of text in a batch")
    group.add_argument("--field", metavar="NAME", help="the JSON field or CSV column of the text")
    group.add_argument(
        "--pixels",
        metavar="PRESET",
        help="the values that the model takes for images: imagenet, 0..1, -1..1 or 0..255; "
        "default: as its preprocessor_config.json or its Ultralytics metadata says",
    )
    group.add_argument("--resize", type=int, nargs="+", metavar="N", help="image size, or H W")
    group.add_argument("--mean", type=float, nargs="+", metavar="X", help="of pixels in 0..1")
    group.add_argument("--std", type=float, nargs="+", metavar="X", help="of pixels in 0..1")
    group.add_argument("--max-value", type=float, metavar="X", help="white, in deep images")


def data_source(args: argparse.Namespace) -> Any:
    """Return the `data` argument that a command's parsed `args` describe."""
    return described_data(args.data, vars(args))


def described_data(data: Any, options: Mapping[str, Any]) -> Any:
    """Return some data as a TextFile or an ImageFolder if options describe it, or else as it is.

    Args:
        data: The value of --data, or None.
        options: Values for any of `TEXT_OPTIONS` and `IMAGE_OPTIONS`. Other keys are ignored.
    """
    text = [options.get(name) for name in TEXT_OPTIONS]
    images = [options.get(name) for name in IMAGE_OPTIONS]
    is_text = any(value is not None for value in text)
    is_images = any(value is not None for value in images)
    if (is_text or is_images) and data is None:
        raise ConfigError("The text and image options describe --data, which is missing.")
    if is_text and is_images:
        raise ConfigError("Give either the text options or the image options, not both.")
    if is_text:
        return nc_onnx.TextFile(data, *text)
    return nc_onnx.ImageFolder(data, *images) if is_images else data


def add_runtime_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("running")
    group.add_argument(
        "--provider", action="append", metavar="NAME", help="an execution provider; repeatable"
    )
    group.add_argument(
        "--custom-ops", action="append", metavar="LIBRARY", help="custom operators; repeatable"
    )
    group.add_argument(
        "--threads", type=int, default=0, metavar="N", help="threads to use (default: one a core)"
    )
    group.add_argument("-q", "--quiet", action="store_true", help="draw no progress bars")


def runtime_arguments(args: argparse.Namespace) -> dict[str, Any]:
    providers = {"providers": args.provider} if args.provider else {}
    libraries = [existing(path, "custom operator library") for path in args.custom_ops or ()]
    return {**providers, "custom_op_libraries": libraries, "threads": args.threads}


def add_report_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--report",
        metavar="FILE",
        help="write a report with each layer's error: a page if FILE ends in .html, else JSON",
    )


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="the float .onnx file, a folder or hf://ORG/NAME"
    )
    parser.add_argument(
        "-o", "--output", required=True, metavar="OUT", help="the file or folder to write"
    )
    parser.add_argument(
        "--external-data", action="store_true", default=None, help="put weights in their own file"
    )
