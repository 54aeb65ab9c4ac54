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
#: The rows that decide how a table is laid out.
HEAD_ROWS = 200
Row = tuple[int, list[str]]


def key_of(name: str) -> str:
    """Equal for the spellings of one column's name."""
    return re.sub(r"[\W_]+", "_", name.strip().casefold())


def table_rows(file: Path, separators: str = "\t;|,") -> Iterator[Row]:
    """Each row that is not empty, with its line number. Of equally good separators, the first."""
    text = read_text(file)
    skipped = 0
    if stated := re.match(r'"?sep=(.)"?\n', text):  # Excel's way to name the separator
        separators = stated[1]
        text = text[stated.end() :]
        skipped = 1
    separator = max(separators, key=lambda candidate: _evenness(text, candidate))
    if not _evenness(text, separator):
        separator = "\t"  # One column, in which a comma is part of the value.
    reader = _reader(text, separator, strict=separator != "\t")
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield reader.line_num + skipped, stripped
    except csv.Error as error:
        raise DataError(
            f"{file}, line {reader.line_num + skipped}: {error}. Check its quotes, or save the "
            "samples as JSON Lines."
        ) from error


def _reader(text: str, separator: str, *, strict: bool = False) -> Any:
    # Tab-separated text mostly comes unquoted, and then a quote is a character like any other.
    quotes = text.count('"')
    at_edges = separator == "\t" and re.findall(r'(?:^|\t)"(?:[^"]|"")*"(?=\t|$)', text, re.M)
    is_plain = at_edges is not False and sum(cell.count('"') for cell in at_edges) < quotes
    return csv.reader(
        io.StringIO(text),
        delimiter=separator,
        skipinitialspace=True,
        quoting=csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL,
        strict=strict,
    )


def _evenness(text: str, separator: str) -> float:
    """The share of rows that have the commonest number of cells, if that is more than one."""
    rows = (row for row in _reader(text[: 1 << 20], separator) if any(row) and row[0] != "#")
    try:
        widths = Counter(map(len, islice(rows, HEAD_ROWS)))
    except csv.Error:
        return 0
    count, width = max(((count, width) for width, count in widths.items()), default=(0, 0))
    return count / widths.total() if width > 1 and 2 * count >= widths.total() else 0


def without_titles(head: list[Row]) -> list[Row]:
    """`head` from the header or the first data on. A title or a comment fills few cells."""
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
    """The row's cells, of which there must be `width`, empty ones at the end aside."""
    line, cells = row
    if len(cells) < width or any(cells[width:]):
        raise DataError(
            f"{file}, line {line}: expected {width} columns, but found {len(cells)}. Remove that "
            "line, or put quotes around values that hold the separator."
        )
    return cells[:width]


def json_records(file: Path) -> Iterator[tuple[str, Any]]:
    """Each line's value, or each item of the file's one list, after where it was found."""
    text = read_text(file)
    is_list = re.match(r"\s*\[" if file.suffix.lower() == ".json" else r"\s*\[\s*\{", text)
    for number, line in enumerate([text] if is_list else text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            value = parse_json(line)
        except (ValueError, RecursionError) as error:
            where = file if is_list else f"{file}, line {number}"
            raise DataError(f"{where} is not valid JSON: {error}.") from None
        if is_list:
            yield from ((f"{file}, item {index}", item) for index, item in enumerate(value, 1))
        else:
            yield f"{file}, line {number}", value
