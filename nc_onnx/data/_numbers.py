"""A table with a sample in each row as a data source."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from nc_onnx.data._reading import LABEL_KEYS, Item, Reading
from nc_onnx.data._tables import (
    HEAD_ROWS,
    Row,
    check_width,
    key_of,
    table_rows,
    without_titles,
)
from nc_onnx.errors import DataError, naming
from nc_onnx.interface.signature import Input

_WORDS = {
    **dict.fromkeys(("", "na", "n/a", "#n/a", "null", "none", "?"), math.nan),
    "true": 1,
    "false": 0,
}
_SPELLING = str.maketrans({"\N{MINUS SIGN}": "-", **dict.fromkeys(" '\xa0\u202f", "")})
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+([.,]\d*)?") for mark in ".,"}
# Names of columns that are taken for something else only if the model has no room for them.
_LIKELY_LABELS = ("target", "class", "y")
_LIKELY_INDICES = ("id", "index")
Parser = Callable[[str], float]


def read_numbers(file: Path, reading: Reading) -> Iterator[Item]:
    rows = table_rows(file, "\t;|, ")
    head = without_titles(list(islice(rows, HEAD_ROWS)))
    if not head:
        return
    width = max(i + 1 for _, cells in head[:2] for i, cell in enumerate(cells) if cell)
    has_header = _is_header(head[0][1][:width], reading)
    if not has_header:  # The first rows may end in missing values.
        width = min(len(head[0][1]), max(i + 1 for _, r in head for i, c in enumerate(r) if c))
    names = check_width(file, head.pop(0), width) if has_header else None
    with naming(file, DataError):
        columns, label = _assign(names, head, width, reading)
        numeric = [i for spec, own in columns for i in own if not _takes_text(spec)]
        parse = _parser([cells[i] for _, cells in head for i in numeric if i < len(cells)])
    for row in chain(head, rows):
        cells = check_width(file, row, width)
        origin = f"{file}, line {row[0]}"
        with naming(origin, DataError):
            values = {
                spec.name: _value([cells[i] for i in own], spec, parse) for spec, own in columns
            }
        yield Item(values, None if label is None else _label(cells[label]), origin)


def _is_header(cells: list[str], reading: Reading) -> bool:
    if set(map(key_of, cells)) & set(map(key_of, reading.signature.inputs)):
        return True
    counting = (
        cells[1:] if not cells[0] else cells
    )  # pandas numbers the columns that have no names.
    if len(counting) > 2 and counting == [str(index) for index in range(len(counting))]:
        reading.notice("The first row of the table counts from 0, and was taken as its header.")
        return True
    words = [cell for cell in cells if cell.casefold() not in _WORDS and not _is_number(cell)]
    # One word among numbers is a row's label, or a mistake to report.
    return 2 * len(words) > sum(map(bool, cells)) or bool({*map(key_of, words)} & {*LABEL_KEYS})


def _is_number(cell: str) -> bool:
    try:
        float(re.sub("[.,]", "", cell.translate(_SPELLING)))
    except ValueError:
        return False
    return True


def _assign(
    names: list[str] | None, head: list[Row], width: int, reading: Reading
) -> tuple[list[tuple[Input, list[int]]], int | None]:
    """Each input's columns, and the column of the labels."""
    signature = reading.signature
    keys = [key_of(name) for name in names or ()]
    specs = [spec for spec in signature.inputs.values() if key_of(spec.name) in keys]
    free = [key for key in keys if key not in {key_of(spec.name) for spec in specs}]
    label = next((keys.index(key) for key in free if key in LABEL_KEYS), None)
    is_by_name = all(spec in specs for spec in signature.essential)
    if is_by_name and all(_row_size(spec) in (1, None) for spec in specs):
        return [(spec, [keys.index(key_of(spec.name))]) for spec in specs], label
    if len(signature.essential) != 1:
        absent = next(
            spec for spec in signature.essential if spec not in specs or _row_size(spec) != 1
        )
        raise DataError(
            f"No column holds the input {absent}. A table for a model with several inputs needs a "
            "header that names them, and one column for each. Otherwise use a .npz file."
        )
    spec = signature.essential[0]
    size = _row_size(signature.essential[0])
    own = [index for index in range(width) if index != label]
    if keys and keys[0] in ("", "unnamed_0"):  # pandas' index
        own.remove(0)
    if size and len(own) > size:  # Spreadsheets often begin with an empty column.
        own = [i for i in own if any(any(cells[i : i + 1]) for _, cells in head)]
    for index, key in enumerate(keys):
        if size and len(own) > size and index in own and key in _LIKELY_LABELS + _LIKELY_INDICES:
            own.remove(index)
            label = index if label is None and key in _LIKELY_LABELS else label
            reading.notice(f"The column {key!r} of the table was not given to the model.")
    listed = (
        ", ".join(names[index] for index in own[:8]) + ", ..." * (len(own) > 8) if names else ""
    )
    if len(own) != (size or len(own)):
        raise DataError(
            f"Input {spec} takes {size} values of each sample, but the table has {len(own)} "
            f"columns{listed and f' ({listed})'}. Remove any others, or name the labels 'label'."
        )
    reading.notice(listed and f"The table's columns went to {spec.name!r} in this order: {listed}.")
    return [(spec, own)], label


def _row_shape(spec: Input) -> list[int]:
    """Of a batch of one. -1 stands for the first free axis."""
    shape = [spec.fixed(axis) or -1 for axis in range(len(spec.shape or ()))]
    if spec.shape is None or len(shape) > 1:
        shape = shape or [-1, -1]
        shape[spec.batch_axis] = 1
    first_free = shape.index(-1) if -1 in shape else 0
    return [1 if size < 0 and axis > first_free else size for axis, size in enumerate(shape)]


def _row_size(spec: Input) -> int | None:
    return None if -1 in _row_shape(spec) else math.prod(_row_shape(spec))


def _takes_text(spec: Input) -> bool:
    return spec.dtype is not None and spec.dtype.kind in "OSU"


def _value(cells: list[str], spec: Input, parse: Parser) -> np.ndarray:
    values: list[Any] = cells if _takes_text(spec) else list(map(parse, cells))
    if len(values) % math.prod(size for size in _row_shape(spec) if size > 0):
        raise DataError(f"{len(values)} columns do not fill the input {spec}.")
    return np.array(values).reshape(_row_shape(spec))


def _label(cell: str) -> np.ndarray | None:
    if not cell:
        return None
    return np.array([float(cell) if re.fullmatch(r"-?\d+(\.\d*)?", cell) else cell])


def _parser(cells: list[str]) -> Parser:
    """For numbers as these cells spell them: with a decimal point, or a decimal comma."""
    cells = [cell.translate(_SPELLING) for cell in cells if _is_number(cell)]
    commas = [cell for cell in cells if "," in cell]
    has_decimal_comma = any(not _GROUPED[","].fullmatch(cell) for cell in commas)
    if commas and not has_decimal_comma and not any("." in cell for cell in cells):
        raise DataError(
            f"The comma in {commas[0]} may mark decimals or thousands. Save the numbers with a "
            "decimal point, and without thousands separators."
        )
    decimal, thousands = ",." if has_decimal_comma else ".,"

    def parse(cell: str) -> float:
        text = cell.translate(_SPELLING)
        if thousands in text and _GROUPED[thousands].fullmatch(text):
            text = text.replace(thousands, "")
        try:
            if thousands not in text:
                return int(text) if text.isdigit() else float(text.replace(decimal, "."))
        except ValueError:
            if cell.casefold() in _WORDS:
                return _WORDS[cell.casefold()]
        raise DataError(
            f"{cell[:40]!r} is not a number with {decimal!r} before its decimals. Correct it. For "
            "text, use TextFile with a tokenizer (--tokenizer)."
        )

    return parse
