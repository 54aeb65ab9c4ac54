"""What commands print."""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any

from nc_onnx.report.text import printable


def complain(level: str, message: str) -> None:
    lines = "\n".join(map(printable, message.splitlines()))
    print(f"nc-onnx: {level}: {lines}", file=sys.stderr)


def show(args: argparse.Namespace, document: Any, text: str) -> None:
    """Print `document` as JSON if that was asked for, and otherwise `text`."""
    encoding = sys.stdout.encoding or "utf-8"
    text = json.dumps(document, indent=2) if args.json else text
    print(text.encode(encoding, "backslashreplace").decode(encoding))
