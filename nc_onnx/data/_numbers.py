"""A table with a sample in each row as a data source."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from nc_onnx.data._reading import LABEL_KEYS, Item, Reading
from nc_onnx.data._tables import (
    HEAD_ROWS,
    LIKELY_LABELS,
    MISSING_VALUES,
    Row,
    check_width,
    is_number,
    key_of,
    plain_number,
    table_rows,
    without_titles,
)
from nc_onnx.errors import DataError, naming
from nc_onnx.interface.signature import Input

_WORDS = {**dict.fromkeys(MISSING_VALUES, math.nan), "true": 1, "false": 0}
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+([.,]\d*)?") for mark in ".,"}
_LIKELY_INDICES = ("id", "index")
_LISTED_COLUMNS = 8
# One random row in 360 of this length is sorted, one way or the other.
_FEWEST_SORTED = 6
# With fewer rows below it, a sample may lie outside their range by chance.
_FEWEST_FOR_A_RANGE = 5

#: Turns the cells that fill an input into its numbers.
Parser = Callable[[list[str], Input], list[float]]
#: An input, and the indices of the columns that fill it.
Columns = tuple[Input, list[int]]


def read_numbers(file: Path, reading: Reading) -> Iterator[Item]:
    """Yield a sample for each row of the CSV or TSV `file`."""
    rows = table_rows(file, "\t;|, ")
    head = without_titles(list(islice(rows, HEAD_ROWS)))
    if not head:
        return
    width = _filled_width(head[:2])
    names = None
    if _has_header([cells[:width] for _, cells in head], reading):
        names = check_width(file, head.pop(0), width)
    else:
        # The first rows may end in missing values.
        width = min(len(head[0][1]), _filled_width(head))
    with naming(file, DataError):
        columns, label = _assign(names, head, width, reading)
        numeric = [i for spec, own in columns for i in own if not _takes_text(spec)]
        parse = _parser([cells[i] for _, cells in head for i in numeric if i < len(cells)])
    shapes = {spec.name: _row_shape(spec) for spec, _ in columns}
    for row in chain(head, rows):
        cells = check_width(file, row, width)
        origin = f"{file}, line {row[0]}"
        with naming(origin, DataError):
            values = {
                spec.name: _value([cells[i] for i in own], spec, shapes[spec.name], parse)
                for spec, own in columns
            }
        yield Item(values, None if label is None else _label(cells[label]), origin)


def _filled_width(rows: list[Row]) -> int:
    return max(index + 1 for _, cells in rows for index, cell in enumerate(cells) if cell)


def _has_header(rows: list[list[str]], reading: Reading) -> bool:
    """Return whether the first of a table's `rows` names its columns."""
    cells = rows[0]
    if set(map(key_of, cells)) & set(map(key_of, reading.signature.inputs)):
        return True
    words = [cell for cell in cells if cell.casefold() not in _WORDS and not is_number(cell)]
    # One word among numbers is a row's label, or a mistake to report.
    if 2 * len(words) > sum(map(bool, cells)) or {*map(key_of, words)} & {*LABEL_KEYS}:
        return True
    if _are_numbered_columns(rows):
        shown = _listed(list(filter(None, cells)))
        reading.notice(f"The first row of the table ({shown}) was taken as its header.")
        return True
    return False


def _are_numbered_columns(rows: list[list[str]]) -> bool:
    """Return whether the first row's numbers name the columns, as years or wavelengths do.

    Such names differ from each other, and are unlike the rows below. Dropping a sample by mistake
    costs little, while a header among the samples would ruin every calibrated range.
    """
    named = [index for index, cell in enumerate(rows[0]) if is_number(cell)]
    table = np.array([[_rough_value(cells, index) for index in named] for cells in rows])
    first = table[0]
    body = table[1:][np.isfinite(table[1:]).all(1)]
    if len(first) > 2 and first.tolist() == list(range(len(first))):
        return True  # pandas counts the columns that have no names.
    if len(set(first)) < len(first) or not np.isfinite(first).all() or not body.size:
        return False
    steps = np.diff(first)
    is_evenly_spaced = len(first) > 2 and np.allclose(steps, steps[0])
    is_in_order = _are_sorted(first) and (is_evenly_spaced or len(first) >= _FEWEST_SORTED)
    if is_in_order and _are_sorted(body).mean() < 0.5:
        return True
    has_fractions_below = (body % 1 != 0).all(0)
    if len(body) > 1 and len(first) > 1 and not (first % 1).any() and has_fractions_below.all():
        return True
    spread = np.ptp(body, axis=0)
    is_outside = (first < body.min(0) - 2 * spread) | (first > body.max(0) + 2 * spread)
    return len(body) >= _FEWEST_FOR_A_RANGE and bool(is_outside.all())


def _rough_value(cells: list[str], index: int) -> float:
    """Return a cell's number, or NaN. That is enough before the decimal mark is known."""
    try:
        return float(plain_number(cells[index]).replace(",", "."))
    except (IndexError, ValueError):
        return math.nan


def _are_sorted(rows: np.ndarray) -> Any:
    steps = np.diff(rows)
    return (steps > 0).all(-1) | (steps < 0).all(-1)


def _listed(names: list[str]) -> str:
    listed = ", ".join(names[:_LISTED_COLUMNS])
    return f"{listed}, ..." if len(names) > _LISTED_COLUMNS else listed


def _assign(
    names: list[str] | None, head: list[Row], width: int, reading: Reading
) -> tuple[list[Columns], int | None]:
    """Return each input's columns, and the column of the labels if there is one."""
    signature = reading.signature
    keys = [key_of(name) for name in names or ()]
    named = [spec for spec in signature.inputs.values() if key_of(spec.name) in keys]
    free = [key for key in keys if key not in {key_of(spec.name) for spec in named}]
    label = next((keys.index(key) for key in free if key in LABEL_KEYS), None)
    is_by_name = all(spec in named for spec in signature.essential)
    if is_by_name and all(_row_size(spec) in (1, None) for spec in named):
        return [(spec, [keys.index(key_of(spec.name))]) for spec in named], label
    if len(signature.essential) != 1:
        absent = next(
            spec for spec in signature.essential if spec not in named or _row_size(spec) != 1
        )
        raise DataError(
            f"No column holds the input {absent}. A table for a model with several inputs needs a "
            "header that names them, and one column for each. Otherwise use a .npz file."
        )
    (spec,) = signature.essential
    size = _row_size(spec)
    own = [index for index in range(width) if index != label]
    if keys and keys[0] in ("", "unnamed_0"):  # This is pandas' index.
        own.remove(0)
    if size and len(own) > size:  # Spreadsheets often begin with an empty column.
        own = [i for i in own if any(any(cells[i : i + 1]) for _, cells in head)]
    # These names are taken for no features only while the model has no room for them.
    for index, key in enumerate(keys):
        if size and len(own) > size and index in own and key in LIKELY_LABELS + _LIKELY_INDICES:
            own.remove(index)
            label = index if label is None and key in LIKELY_LABELS else label
            reading.notice(f"The column {key!r} of the table was not given to the model.")
    listed = _listed([names[index] for index in own]) if names else ""
    if size and len(own) != size:
        raise DataError(
            f"Input {spec} takes {size} values of each sample, but the table has {len(own)} "
            f"columns{listed and f' ({listed})'}. Remove any others, or name the labels 'label'."
        )
    if listed:
        reading.notice(f"The table's columns went to {spec.name!r} in this order: {listed}.")
    return [(spec, own)], label


def _row_shape(spec: Input) -> list[int]:
    """Return the input's shape for a batch of one. Its first free axis is -1, and the others 1."""
    shape = [spec.fixed(axis) or -1 for axis in range(len(spec.shape or ()))]
    if spec.shape is None or len(shape) > 1:
        shape = shape or [-1, -1]
        shape[spec.batch_axis] = 1
    first_free = shape.index(-1) if -1 in shape else 0
    return [1 if size < 0 and axis > first_free else size for axis, size in enumerate(shape)]


def _row_size(spec: Input) -> int | None:
    """Return the number of values that the input takes of one sample, if that is fixed."""
    return None if -1 in _row_shape(spec) else math.prod(_row_shape(spec))


def _takes_text(spec: Input) -> bool:
    return spec.dtype is not None and spec.dtype.kind in "OSU"


def _value(cells: list[str], spec: Input, shape: list[int], parse: Parser) -> np.ndarray:
    values: list[Any] = cells if _takes_text(spec) else parse(cells, spec)
    if len(values) % abs(math.prod(shape)):
        raise DataError(f"{len(values)} columns do not fill the input {spec}.")
    return np.array(values).reshape(shape)


def _label(cell: str) -> np.ndarray | None:
    if not cell:
        return None
    return np.array([float(cell) if re.fullmatch(r"-?\d+(\.\d*)?", cell) else cell])


def _parser(cells: list[str]) -> Parser:
    """Return a parser for numbers as these cells spell them, with a decimal point or comma."""
    commas = [plain_number(cell) for cell in cells if "," in cell and is_number(cell)]
    has_decimal_comma = any(not _GROUPED[","].fullmatch(cell) for cell in commas)
    has_point = any("." in cell and is_number(cell) for cell in cells)
    if commas and not has_decimal_comma and not has_point:
        raise DataError(
            f"The comma in {commas[0]} may mark decimals or thousands. Save the numbers with a "
            "decimal point, and without thousands separators."
        )
    decimal = "," if has_decimal_comma else "."
    thousands = "." if has_decimal_comma else ","

    def parse(cell: str) -> float:
        text = plain_number(cell)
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

    def parse_all(cells: list[str], spec: Input) -> list[float]:
        if not has_decimal_comma:
            # Most rows are spelled as Python spells numbers, and it reads those many times faster.
            with suppress(ValueError):
                return list(map(int if spec.is_integer else float, cells))
        return list(map(parse, cells))

    return parse_all
