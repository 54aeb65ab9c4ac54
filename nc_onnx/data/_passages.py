"""The pieces of text in a plain, JSON Lines or CSV file."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from nc_onnx.data._folders import is_named
from nc_onnx.data._reading import LABEL_KEYS, Reading
from nc_onnx.data._tables import (
    HEAD_ROWS,
    LIKELY_LABELS,
    MISSING_VALUES,
    RECORD_NAMES,
    TABLE_NAMES,
    check_width,
    is_number,
    json_records,
    key_of,
    table_rows,
    without_titles,
)
from nc_onnx.errors import DataError, suggest
from nc_onnx.files import read_text

_USUAL_FIELDS = ("text", "sentence", "content")
_IDENTIFIER = re.compile(r"(.*_)?(u?u?id|guid|idx|index)")
_REMEDY = "Name the one with the text as field (--field)."


def passages(file: Path, field: str | int | None, reading: Reading) -> Iterator[str]:
    """Yield the text of each line, row or record that has any.

    Args:
        file: A plain text, JSON Lines, JSON, CSV or TSV file.
        field: The field or column that holds the text. By default it has to be evident.
        reading: The reading that the file belongs to.
    """
    found: Iterable[str]
    if is_named(file, TABLE_NAMES):
        found = _column(file, field, reading)
    elif field is not None or is_named(file, RECORD_NAMES) or file.suffix.lower() == ".json":
        found = _field(file, field, reading)
    else:
        found = read_text(file).split("\n")
    return filter(None, map(str.strip, found))


def holds_text(file: Path, token_input: str) -> bool:
    """Return whether a table or a JSON Lines file holds text, and not token ids.

    Args:
        file: The file.
        token_input: The name of the model's input for token ids.
    """
    if not is_named(file, TABLE_NAMES):
        record = next((record for _, record in json_records(file)), None)
        has_other_keys = isinstance(record, Mapping) and token_input not in record
        return has_other_keys or isinstance(record, str)
    rows = [cells for _, cells in without_titles(list(islice(table_rows(file), HEAD_ROWS)))]
    if not rows or key_of(token_input) in map(key_of, rows[0]):
        return False
    return any(_may_be_text(rows[0][index]) for index in _columns_of_words(rows))


def _named(names: Iterable[str], field: str | int | None) -> str | None:
    """Return the one of `names` that `field` means, or by default a usual one."""
    by_key = {key_of(name): name for name in names}
    wanted = _USUAL_FIELDS if field is None else [key_of(str(field))]
    return next((by_key[key] for key in wanted if key in by_key), None)


def _may_be_text(name: str) -> bool:
    """Return whether a field of this name may be taken for the text, when nobody names it."""
    key = key_of(name).strip("_")
    return key not in (*LABEL_KEYS, *LIKELY_LABELS) and not _IDENTIFIER.fullmatch(key)


def _field(file: Path, field: str | int | None, reading: Reading) -> Iterator[str]:
    for where, record in json_records(file):
        text = record
        if isinstance(record, Mapping):
            if field is None:
                field = _evident_field(record, where)
                if sum(isinstance(value, str) for value in record.values()) > 1:
                    reading.notice(f"Only the field {field!r} of {file.name} was read.")
            name = field if field in record else _named(record, field)
            if name is None:
                raise DataError(f"{where} has no field {field!r}. {suggest(str(field), record)}")
            text = record[name]
        if not isinstance(text, str | None):
            raise DataError(f"{where} holds {text!r:.40}, which is not text. {_REMEDY}")
        yield text or ""


def _evident_field(record: Mapping[str, Any], where: str) -> str:
    """Return the field with a usual name for text, or else the only one that has words in it."""
    if usual := _named(record, None):
        return usual
    wordy = [name for name, value in record.items() if _may_be_text(name) and _has_words(value)]
    if len(wordy) == 1 and isinstance(record[wordy[0]], str):
        return wordy[0]
    fields = f"{where} has the fields {', '.join(record):.200}."
    if any(not isinstance(record[name], str) for name in wordy):
        raise DataError(
            f"{fields} Text within lists or objects, as in a chat, is not read. Write each sample "
            "as the model gets it into a field 'text', or name another as field (--field)."
        )
    raise DataError(f"{fields} {_REMEDY}")


def _has_words(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_has_words, value.values()))
    return any(map(_has_words, value)) if isinstance(value, list) else isinstance(value, str)


def _column(file: Path, field: str | int | None, reading: Reading) -> Iterator[str]:
    rows = table_rows(file)
    head = list(islice(rows, HEAD_ROWS))
    header = _header_with(field, [cells for _, cells in head])
    if header is not None:
        names = head[header][1]
        head = head[header + 1 :]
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


def _header_with(field: str | int | None, rows: list[list[str]]) -> int | None:
    """Return the index of the row that is a header and names the column of the text, if any."""
    start = next((index for index, cells in enumerate(rows) if _named(cells, field)), None)
    if start is None or isinstance(field, int):
        return None
    # Above a header there are only titles, which fill one cell, or fewer than the header does.
    filled = [sum(map(bool, cells)) for cells in rows[: start + 1]]
    return start if all(count < max(filled[start], 2) for count in filled[:start]) else None


def _unnamed_column(file: Path, rows: list[list[str]], field: str | int | None) -> int:
    """Return the index of the column that `field` numbers, or else of the only one with words."""
    if str(field).isdigit() and 1 <= int(str(field)) <= len(rows[0]):
        return int(str(field)) - 1
    if field is not None:
        raise DataError(f"{file} has no column {field!r}. {suggest(str(field), rows[0])}")
    wordy = _columns_of_words(rows)
    if len(wordy) != 1 or not _may_be_text(rows[0][wordy[0]]):
        raise DataError(f"{file} has the columns {', '.join(rows[0]):.200}. {_REMEDY}")
    return wordy[0]


def _columns_of_words(rows: list[list[str]]) -> list[int]:
    """Return the indices of the columns that have words below the first row."""
    body = rows[1:] or rows
    columns = range(len(rows[0]))
    return [i for i in columns if any(_is_text(row[i]) for row in body if i < len(row))]


def _is_text(cell: str) -> bool:
    if is_number(cell) or cell.casefold() in MISSING_VALUES:
        return False
    return re.search(r"[^\W\d]", cell) is not None
