"""Reading and writing files so that no input, and no earlier output, is ever damaged."""

from nc_onnx.files._guard import Guard, current_guard, guard_of, guarded, resuming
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
    limit_mode,
    locked,
    make_private_folder,
    output_errors,
    publish,
    real_path,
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
    "limit_mode",
    "locked",
    "make_private_folder",
    "output_errors",
    "parse_json",
    "publish",
    "read_document",
    "read_text",
    "real_path",
    "reason",
    "resuming",
    "temporary_errors",
    "upgraded",
]
