"""Flags that several commands share."""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import nc_onnx
from nc_onnx.cli.usage import examples
from nc_onnx.errors import ConfigError
from nc_onnx.files import existing

if TYPE_CHECKING:
    Commands: TypeAlias = argparse._SubParsersAction[argparse.ArgumentParser]


#: For each class of data, the options that describe it. They have the names of their flags, and
#: the order of its arguments.
DATA_OPTIONS = {
    "TextFile": ("tokenizer", "max_length", "batch_size", "field", "pair_field"),
    "ImageFolder": ("resize", "mean", "std", "max_value", "pixels"),
    "AudioFolder": ("sampling_rate", "max_seconds"),
}


def add_command(
    commands: Commands, name: str, summary: str, arguments: str, *uses: str, note: str = ""
) -> argparse.ArgumentParser:
    """Add a command that can print JSON.

    Args:
        commands: The program's commands.
        name: The command's name.
        summary: One sentence on what it does.
        arguments: What it cannot do without, for the line of usage.
        uses: The arguments of each example.
        note: A sentence for the end of its help.
    """
    parser = commands.add_parser(
        name,
        help=summary,
        description=summary,
        usage=f"%(prog)s {arguments} [options]".replace("  ", " "),
        epilog=examples(*(f"{name} {use}" for use in uses), note=note),
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of a summary")
    return parser


def add_data_options(parser: argparse.ArgumentParser) -> None:
    """Add --data to a command's `parser`, with the flags that describe text, images and audio."""
    # argparse would take the -1..1 of --pixels for a flag, as it is no plain negative number.
    parser._negative_number_matcher = re.compile(r"-\.?\d")
    group = parser.add_argument_group("data")
    group.add_argument(
        "--data",
        metavar="PATH",
        help="samples for calibration and verification: a .npy, .npz, .csv, .jsonl or text file; "
        "a folder of those, of images or of audio clips; a recording; or random, generated or none",
    )
    group.add_argument(
        "--tokenizer", metavar="FILE", help="for text; default: the model's tokenizer.json"
    )
    group.add_argument("--max-length", type=int, metavar="N", help="the most tokens in a sample")
    group.add_argument("--batch-size", type=int, metavar="N", help="the lines of text in a batch")
    group.add_argument("--field", metavar="NAME", help="the JSON field or CSV column of the text")
    group.add_argument("--pair-field", metavar="NAME", help="that of a pair's second text")
    group.add_argument(
        "--pixels",
        metavar="PRESET",
        help="the values that the model takes for images: imagenet, 0..1, -1..1 or 0..255; "
        "default: as its preprocessor_config.json or its Ultralytics metadata says",
    )
    group.add_argument("--resize", type=int, nargs="+", metavar="N", help="image size, or H W")
    group.add_argument(
        "--mean", type=float, nargs="+", metavar="X", help="subtracted from pixels in 0..1"
    )
    group.add_argument("--std", type=float, nargs="+", metavar="X", help="divides them after that")
    group.add_argument(
        "--max-value", type=float, metavar="X", help="the value of white, in images of over 8 bits"
    )
    group.add_argument(
        "--sampling-rate",
        type=int,
        metavar="HZ",
        help="the rate of the audio that the model takes; default: as its files say",
    )
    group.add_argument(
        "--max-seconds", type=float, metavar="X", help="the longest sample that a clip is cut into"
    )


def data_source(args: argparse.Namespace) -> Any:
    """Return the `data` argument that a command's parsed `args` describe."""
    return described_data(args.data, vars(args))


def described_data(data: Any, options: Mapping[str, Any]) -> Any:
    """Return some data as the class that its options belong to, or as it is if it has none.

    Args:
        data: The value of --data, or None.
        options: Values for any of the `DATA_OPTIONS`. Other keys are ignored.
    """
    values = {kind: [options.get(name) for name in names] for kind, names in DATA_OPTIONS.items()}
    kinds = [kind for kind in values if any(value is not None for value in values[kind])]
    if not kinds:
        return data
    if data is None:
        raise ConfigError("The text, image and audio options describe --data, which is missing.")
    if len(kinds) > 1:
        raise ConfigError("Give either the text options, the image options or the audio options.")
    return getattr(nc_onnx, kinds[0])(data, *values[kinds[0]])


def add_runtime_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("runtime")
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
