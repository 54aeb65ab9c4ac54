"""The pieces of text in a plain, JSON Lines or CSV file."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path

from nc_onnx.data._folders import is_named
from nc_onnx.data._reading import Reading
from nc_onnx.data._tables import (
    HEAD_ROWS,
    RECORD_NAMES,
    TABLE_NAMES,
    check_width,
    json_records,
    key_of,
    table_rows,
    without_titles,
)
from nc_onnx.errors import DataError, suggest
from nc_onnx.files import read_text

_USUAL_FIELDS = ("text", "sentence", "content")
_REMEDY = "Name the one with the text as field (--field)."


def passages(file: Path, field: str | int | None, reading: Reading) -> Iterator[str]:
    found: Iterable[str]
    if is_named(file, TABLE_NAMES):
        found = _column(file, field, reading)
    elif field is not None or is_named(file, RECORD_NAMES) or file.suffix.lower() == ".json":
        found = _field(file, field, reading)
    else:
        found = read_text(file).split("\n")
    return filter(None, map(str.strip, found))


def _named(names: Iterable[str], field: str | int | None) -> str | None:
    """The name that `field` means, or by default a usual one."""
    by_key = {key_of(name): name for name in names}
    wanted = _USUAL_FIELDS if field is None else [key_of(str(field))]
    return next((by_key[key] for key in wanted if key in by_key), None)


def _field(file: Path, field: str | int | None, reading: Reading) -> Iterator[str]:
    for where, record in json_records(file):
        if isinstance(record, Mapping):
            name = field if field in record else _named(record, field)
            texts = [key for key, value in record.items() if isinstance(value, str)]
            if field is None:
                field = name = texts[0] if name is None and len(texts) == 1 else name
                if name is None:
                    raise DataError(f"{where} has the fields {', '.join(record)}. {_REMEDY}")
                if len(texts) > 1:
                    reading.notice(f"Only the field {name!r} of {file.name} was read.")
            if name is None:
                raise DataError(f"{where} has no field {field!r}. {suggest(str(field), record)}")
            record = record[name]
        if not isinstance(record, str | None):
            raise DataError(f"{where} holds {record!r:.40}, which is not text. {_REMEDY}")
        yield record or ""


def _column(file: Path, field: str | int | None, reading: Reading) -> Iterator[str]:
    rows = table_rows(file)
    head = list(islice(rows, HEAD_ROWS))
    start = next((i for i, (_, cells) in enumerate(head) if _named(cells, field)), None)
    filled = [sum(map(bool, cells)) for _, cells in head]
    # Above a header there are only titles, which fill no more than one cell, or fewer than it does.
    is_header = start is not None and all(n < max(filled[start], 2) for n in filled[:start])
    if start is not None and is_header and not isinstance(field, int):
        names = head[start][1]
        head = head[start + 1 :]
        index = names.index(_named(names, field) or "")
    elif head := without_titles(head):
        names = head[0][1]
        index = _unnamed_column(file, [cells for _, cells in head], field)
        # A header has words above the columns of numbers as well.
        if len(head) > 1 and sum(map(_is_text, names)) > sum(map(_is_text, head[1][1])):
            del head[0]
        reading.notice(f"Column {index + 1} of {file.name} was read as the text.")
    else:
        return
    for row in chain(head, rows):
        yield check_width(file, row, len(names))[index]


def _unnamed_column(file: Path, rows: list[list[str]], field: str | int | None) -> int:
    width = len(rows[0])
    if str(field).isdigit() and 1 <= int(str(field)) <= width:
        return int(str(field)) - 1
    if field is not None:
        raise DataError(f"{file} has no column {field!r}. {suggest(str(field), rows[0])}")
    body = rows[1:] or rows
    texts = [i for i in range(width) if any(_is_text("".join(row[i : i + 1])) for row in body)]
    if len(texts) != 1:
        raise DataError(f"{file} has the columns {', '.join(rows[0]):.200}. {_REMEDY}")
    return texts[0]


def _is_text(cell: str) -> bool:
    return re.search(r"[^\W\d]", cell) is not None
