"""The rows of a CSV or JSON Lines file, however it was saved."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from nc_onnx.errors import DataError
from nc_onnx.files import parse_json, read_text

#: Patterns for the names of the files.
TABLE_NAMES = r".*\.(csv|tsv)"
RECORD_NAMES = r".*\.(jsonl|ndjson)"
#: The number of rows that decide how a table is laid out.
HEAD_ROWS = 200
#: Names of columns that often hold the labels, but may be features too.
LIKELY_LABELS = ("target", "class", "y")
#: How a cell says that it has no value, in lower case.
MISSING_VALUES = ("", "na", "n/a", "#n/a", "null", "none", "?")
#: A row's line number, and its cells.
Row = tuple[int, list[str]]

_HEAD_CHARACTERS = 1 << 20
_LARGEST_FIELD_LIMIT = 2**31 - 1
_NUMBER_SPELLING = str.maketrans({"\N{MINUS SIGN}": "-", **dict.fromkeys(" '\xa0\u202f", "")})


def key_of(name: str) -> str:
    """Return a key that is equal for all the spellings of one column's `name`."""
    return re.sub(r"[\W_]+", "_", name.strip().casefold())


def plain_number(cell: str) -> str:
    """Return `cell` with an ASCII minus, and without spaces or apostrophes between thousands."""
    is_plain = cell.isascii() and " " not in cell and "'" not in cell
    return cell if is_plain else cell.translate(_NUMBER_SPELLING)


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number, whichever of point and comma marks its decimals."""
    try:
        float(re.sub("[.,]", "", plain_number(cell)))
    except ValueError:
        return False
    return True


def table_rows(file: Path, separators: str = "\t;|,") -> Iterator[Row]:
    """Yield each row of a table that is not empty.

    Args:
        file: A CSV or TSV file.
        separators: The characters that may separate its cells. Of equally good ones, the first is
            taken.
    """
    text = read_text(file)
    skipped = 0
    if stated := re.match(r'"?sep=(.)"?\n', text):  # This is how Excel names the separator.
        separators = stated[1]
        text = text[stated.end() :]
        skipped = 1
    evenness = {candidate: _evenness(text, candidate) for candidate in separators}
    separator = max(evenness, key=evenness.__getitem__)
    if not evenness[separator]:
        separator = "\t"  # There is one column, in which a comma is part of the value.
    reader = _reader(text, separator, strict=separator != "\t")
    try:
        for cells in _with_long_fields(reader):
            if any(stripped := list(map(str.strip, cells))):
                yield reader.line_num + skipped, stripped
    except csv.Error as error:
        raise DataError(
            f"{file}, line {reader.line_num + skipped}: {error}. Check its quotes, or save the "
            "samples as JSON Lines."
        ) from error


def _reader(text: str, separator: str, *, strict: bool = False) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL
    if separator == "\t" and '"' in text:
        # Tab-separated text mostly comes unquoted, and then a quote is a character like any other.
        quoted_cells = re.findall(r'(?:^|\t)"(?:[^"]|"")*"(?=\t|$)', text, re.MULTILINE)
        if sum(cell.count('"') for cell in quoted_cells) < text.count('"'):
            quoting = csv.QUOTE_NONE
    lines = io.StringIO(text)
    return csv.reader(
        lines, delimiter=separator, skipinitialspace=True, quoting=quoting, strict=strict
    )


def _with_long_fields(reader: Iterator[list[str]]) -> Iterator[list[str]]:
    """Yield a csv reader's rows, however long their cells are.

    The module's limit of 131,072 characters holds for the whole process, so it is lifted only while
    a row is read.
    """
    while True:
        limit = csv.field_size_limit(_LARGEST_FIELD_LIMIT)
        try:
            cells = next(reader, None)
        finally:
            csv.field_size_limit(limit)
        if cells is None:
            return
        yield cells


def _evenness(text: str, separator: str) -> float:
    """Return the share of rows that have the commonest number of cells, if that is over one."""
    reader = _with_long_fields(_reader(text[:_HEAD_CHARACTERS], separator))
    rows = (row for row in reader if any(row) and row[0] != "#")
    try:
        widths = Counter(map(len, islice(rows, HEAD_ROWS)))
    except csv.Error:
        return 0
    count, width = max(((count, width) for width, count in widths.items()), default=(0, 0))
    return count / widths.total() if width > 1 and 2 * count >= widths.total() else 0


def without_titles(head: list[Row]) -> list[Row]:
    """Return the first rows of a table, `head`, without the titles and comments above them.

    A title or a comment fills fewer cells than the usual row does.
    """
    filled = [sum(map(bool, cells)) for _, cells in head]
    plain = sorted(n for n, (_, cells) in zip(filled, head, strict=True) if cells[0][:1] != "#")
    usual = plain[len(plain) // 2] if plain else 0
    for index, (_, cells) in enumerate(head):
        is_comment = cells[0].startswith("#") and filled[index] != usual
        is_title = filled[index] < min(usual, 2 + usual // 2) and re.search(r"[^\W\d]{4}", cells[0])
        if not (is_comment or is_title):
            return head[index:]
    return []


def check_width(file: Path, row: Row, width: int) -> list[str]:
    """Return a row's cells, and refuse a row that has too few or too many.

    Args:
        file: The table, for the message.
        row: One of its rows.
        width: The number of columns. Empty cells beyond them are dropped.
    """
    line, cells = row
    if len(cells) < width or any(cells[width:]):
        raise DataError(
            f"{file}, line {line}: expected {width} columns, but found {len(cells)}. Remove that "
            "line, or put quotes around values that hold the separator."
        )
    return cells[:width]


def json_records(file: Path) -> Iterator[tuple[str, Any]]:
    """Yield where each record of `file` is, and its value.

    The file may also be one JSON list of records, or one record over several lines.
    """
    text = read_text(file)
    opens_list = re.match(r"\s*\[" if file.suffix.lower() == ".json" else r"\s*\[\s*\{", text)
    # Within one JSON value, a comma would stand between two lists.
    is_list = opens_list and not re.search(r"\][ \t]*\n\s*\[", text)
    is_one_value = is_list or re.match(r"\s*\{[ \t]*\n", text)
    for number, line in enumerate([text] if is_one_value else text.split("\n"), 1):
        if not line.strip():
            continue
        where = str(file) if is_one_value else f"{file}, line {number}"
        try:
            value = parse_json(line)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{where} is not valid JSON: {error}.") from None
        if is_list:
            yield from ((f"{file}, item {index}", item) for index, item in enumerate(value, 1))
        else:
            yield where, value
