"""Reading and writing files so that no input, and no earlier output, is ever damaged."""

from nc_onnx.files._guard import Guard, current_guard, guard_of, guarded
from nc_onnx.files._reading import (
    DOCUMENT_SUFFIXES,
    existing,
    is_system_litter,
    parse_json,
    read_document,
    read_text,
    upgraded,
)
from nc_onnx.files._signals import cleaning_up
from nc_onnx.files._writing import (
    atomic_write,
    check_writable,
    draft_file,
    expanded,
    locked,
    output_errors,
    publish,
    reason,
    temporary_errors,
)

__all__ = [
    "DOCUMENT_SUFFIXES",
    "Guard",
    "atomic_write",
    "check_writable",
    "cleaning_up",
    "current_guard",
    "draft_file",
    "existing",
    "expanded",
    "guard_of",
    "guarded",
    "is_system_litter",
    "locked",
    "output_errors",
    "parse_json",
    "publish",
    "read_document",
    "read_text",
    "reason",
    "temporary_errors",
    "upgraded",
]
