"""What makes a folder a recording."""

from __future__ import annotations

import re
from pathlib import Path

MANIFEST = "recording.json"
FORMAT_VERSION = 1
NO_CALLS = (
    "No session of onnxruntime's Python package was run. A program in another language, a library "
    "with a runtime of its own, and Python before 3.9 or with -E, -I or -S cannot be recorded."
)


def process_folders(recording: Path) -> list[Path]:
    """Each process writes its own. The earliest comes first."""
    return sorted(p for p in recording.iterdir() if re.fullmatch(r"process-\d+-\d+", p.name))
