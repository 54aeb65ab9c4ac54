"""What commands print."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable
from typing import Any


def complain(level: str, message: str) -> None:
    print(f"nc-onnx: {level}: {_joined(message.splitlines())}", file=sys.stderr)


def show(args: argparse.Namespace, document: Any, *lines: str) -> None:
    """Print `document` as JSON if that was asked for, and otherwise `lines`."""
    print(json.dumps(document, indent=2) if args.json else _joined(lines))


def _joined(lines: Iterable[str]) -> str:
    from nc_onnx.report.text import printable

    return "\n".join(map(printable, lines))
