"""The texts, pairs of texts and chats in a plain, JSON Lines or CSV file, or in Python objects."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, product
from pathlib import Path
from typing import Any, NamedTuple

from nc_onnx.data._chats import Chat, as_chat, is_chat
from nc_onnx.data._folders import is_named
from nc_onnx.data._items import is_array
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
from nc_onnx.interface.pairs import scores_pairs

_USUAL_FIELDS = ("text", "sentence", "content")
# transformers' own names for a pair say that the model gets the two texts together.
_JOINED_FIELDS = ("text", "text_pair")
_PAIR_FIELDS = (
    _JOINED_FIELDS,
    *((f"{stem}1", f"{stem}2") for stem in ("sentence", "text", "question", "sentence_", "text_")),
    *((f"{stem}_a", f"{stem}_b") for stem in ("sentence", "text")),
    *product(("query", "question"), ("passage", "document", "context", *_USUAL_FIELDS)),
    ("premise", "hypothesis"),
    ("anchor", "positive"),
)
_IDENTIFIER = re.compile(r"(.*_)?(u?u?id|guid|idx|index)")
_JSON_LINE = re.compile(r'\s*(\[\s*)?[\[{]\s*".*[\]}],?\s*')
_REMEDY = (
    "Name the one with the text as field (--field), and the second text of a pair as pair_field "
    "(--pair-field)."
)


class Pair(NamedTuple):
    """Two texts that the model reads at once."""

    first: str
    second: str


Passage = str | Pair | Chat
#: The names, or the numbers from 1, of the one or two fields or columns that hold the text.
Fields = Sequence[str | int]


def passages(file: Path, fields: Fields, reading: Reading) -> Iterator[Passage]:
    """Yield the text, pair or chat of each line, row or record that has any.

    Args:
        file: A plain text, JSON Lines, JSON, CSV or TSV file.
        fields: Those that the user named. If there are none, they have to be evident.
        reading: The reading that the file belongs to.
    """
    if is_named(file, TABLE_NAMES):
        return _from_columns(file, fields, reading)
    if is_named(file, RECORD_NAMES) or file.suffix.lower() == ".json":
        return record_passages(json_records(file), file.name, fields, reading)
    lines = list(filter(None, map(str.strip, read_text(file).split("\n"))))
    head = lines[:HEAD_ROWS]
    if fields and head and head[0].startswith(("[", "{")):
        return record_passages(json_records(file), file.name, fields, reading)
    if fields:
        return _from_columns(file, fields, reading)
    are_records = bool(head) and all(map(_JSON_LINE.fullmatch, head))
    if are_records or (head and all("\t" in line for line in head)):
        reading.notice(
            f"Each line of {file.name} was read as one text, though it looks like "
            f"{'JSON' if are_records else 'a row of a table'}. To read a part of it, name that as "
            "field (--field), and the second text of a pair as pair_field (--pair-field)."
        )
    return iter(lines)


def holds_text(file: Path, token_input: str) -> bool:
    """Return whether a table or a JSON Lines file holds text, and not token ids.

    Args:
        file: The file.
        token_input: The name of the model's input for token ids.
    """
    if not is_named(file, TABLE_NAMES):
        return is_text_record(next((record for _, record in json_records(file)), None), token_input)
    rows = [cells for _, cells in without_titles(list(islice(table_rows(file), HEAD_ROWS)))]
    if not rows or key_of(token_input) in map(key_of, rows[0]):
        return False
    return any(_may_be_text(rows[0][index]) for index in _columns_of_words(rows))


def is_text_record(record: Any, token_input: str) -> bool:
    """Return whether a value is a text, a pair or a chat, or has one in its fields.

    Args:
        record: A line of a JSON Lines file, or an item of the user's collection.
        token_input: The name of the model's input for token ids.
    """
    if not isinstance(record, Mapping):
        return isinstance(record, str) or _is_two_texts(record) or is_chat(record)
    if token_input in record or not all(isinstance(key, str) for key in record):
        return False
    # Beside an array under a misspelt name, a word is only a note on the sample.
    has_array = any(map(is_array, record.values()))
    return bool(_usual_fields(record)) or (not has_array and _has_words(record))


def _named(names: Iterable[str], field: str | int) -> str | None:
    """Return the one of `names` that `field` means, in any spelling."""
    return {key_of(name): name for name in names}.get(key_of(str(field)))


def _usual_fields(names: Iterable[str]) -> list[str]:
    """Return those of `names` that usually hold a pair, or else the one that usually holds text."""
    by_key = {key_of(name): name for name in names}
    choices = [*_PAIR_FIELDS, *((field,) for field in _USUAL_FIELDS)]
    found = next((keys for keys in choices if by_key.keys() >= set(keys)), ())
    return [by_key[key] for key in found]


def _is_two_texts(value: Any) -> bool:
    return isinstance(value, list | tuple) and [isinstance(x, str) for x in value] == [True, True]


def _are_joined(stated: Fields, found: Iterable[str | int], reading: Reading) -> bool:
    """Return whether the model gets the texts of the fields `found` together, if there are two."""
    is_said = len(stated) == 2 or tuple(key_of(str(name)) for name in found) == _JOINED_FIELDS
    return is_said or scores_pairs(reading.model)


def _as_passages(texts: Iterable[str], are_joined: bool, reading: Reading) -> Sequence[Passage]:
    """Return the passages that the one or two texts of a record or a row make."""
    filled = [text for text in map(str.strip, texts) if text]
    if len(filled) < 2:
        return filled
    if are_joined:
        return [Pair(*filled)]
    reading.notice(
        "The model gives no score for a pair, so it got the two texts of each one at a time. To "
        "keep them together, name them as field and pair_field (--field, --pair-field)."
    )
    return filled


def _may_be_text(name: str) -> bool:
    """Return whether a field of this name may be taken for the text, when nobody names it."""
    key = key_of(name).strip("_")
    return key not in (*LABEL_KEYS, *LIKELY_LABELS) and not _IDENTIFIER.fullmatch(key)


def record_passages(
    records: Iterable[tuple[str, Any]], origin: str, stated: Fields, reading: Reading
) -> Iterator[Passage]:
    """Yield the text, pair or chat of each record that has any.

    Args:
        records: Where each record is, for errors, and its value.
        origin: What holds them, such as a file's name, for notices.
        stated: The fields that the user named. If there are none, they have to be evident.
        reading: The reading that the records belong to.
    """
    fields = stated
    are_joined = _are_joined(stated, fields, reading)
    second_texts: list[str] = []
    for where, record in records:
        values = [record]
        tools = None
        if _is_two_texts(record):
            values = list(record)
            second_texts.append(record[1])
        if isinstance(record, Mapping):
            if not fields:
                fields = _evident_fields(record, where)
                are_joined = _are_joined(stated, fields, reading)
                reading.notice(_unread_notice(origin, record, fields))
            values = [_value(record, field, where) for field in fields]
            tools = record.get("tools")
        if len(values) == 1 and is_chat(values[0]):
            yield as_chat(values[0], tools, where)
            continue
        for value in values:
            if not isinstance(value, str | None):
                raise DataError(f"{where} holds {value!r:.40}, which is not text. {_REMEDY}")
        yield from _as_passages(filter(None, values), are_joined, reading)
    if _look_like_labels(second_texts):
        reading.notice(
            f"The second of each two texts in {origin} was read as text too, though it looks like "
            "a label. If it is one, leave it out."
        )


def _look_like_labels(texts: Sequence[str]) -> bool:
    """Return whether `texts` are single words, each of which comes twice or more on average."""
    distinct = set(texts)
    return 0 < 2 * len(distinct) <= len(texts) and not any(" " in text for text in distinct)


def _value(record: Mapping[Any, Any], field: str | int, where: str) -> Any:
    name = field if field in record else _named(record, field)
    if name is None:
        raise DataError(f"{where} has no field {field!r}. {suggest(str(field), record)}")
    return record[name]


def _evident_fields(record: Mapping[str, Any], where: str) -> list[str]:
    """Return the fields with usual names for text, or else the only chat, or the only words."""
    if usual := _usual_fields(record):
        return usual
    chats = [name for name, value in record.items() if is_chat(value)]
    if len(chats) == 1 or "messages" in chats:
        return chats if len(chats) == 1 else ["messages"]
    wordy = [name for name, value in record.items() if _may_be_text(name) and _has_words(value)]
    if len(wordy) == 1 and isinstance(record[wordy[0]], str):
        return wordy
    fields = f"{where} has the fields {', '.join(record):.200}."
    if not chats and any(not isinstance(record[name], str) for name in wordy):
        raise DataError(
            f"{fields} Text within lists or objects is read only as a chat, in which each message "
            "has a 'role' and its 'content'. Otherwise write each sample into a field 'text', or "
            "name another as field (--field)."
        )
    raise DataError(f"{fields} {_REMEDY}")


def _unread_notice(origin: str, record: Mapping[str, Any], read: Fields) -> str | None:
    """Return a sentence on the fields that are `read`, if others in the record have text too."""
    others = (value for name, value in record.items() if name not in read and _may_be_text(name))
    if not any(isinstance(value, str) for value in others):
        return None
    if len(read) == 1:
        return f"Only the field {read[0]!r} of {origin} was read."
    return f"Only the fields {read[0]!r} and {read[1]!r} of {origin} were read."


def _has_words(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_has_words, value.values()))
    return any(map(_has_words, value)) if isinstance(value, list) else isinstance(value, str)


def _from_columns(file: Path, stated: Fields, reading: Reading) -> Iterator[Passage]:
    rows = table_rows(file)
    head = list(islice(rows, HEAD_ROWS))
    header = _header_with(stated, [cells for _, cells in head])
    if header is not None:
        names = head[header][1]
        head = head[header + 1 :]
        indices = [_column_index(file, names, field) for field in stated or _usual_fields(names)]
    elif head := without_titles(head):
        names = head[0][1]
        indices = [_column_index(file, names, field) for field in stated]
        indices = indices or [_only_column_of_words(file, [cells for _, cells in head])]
        # A header has words above the columns of numbers as well.
        if len(head) > 1 and sum(map(_is_text, names)) > sum(map(_is_text, head[1][1])):
            del head[0]
        if len(indices) == 1:
            reading.notice(f"Column {indices[0] + 1} of {file.name} was read as the text.")
    else:
        return
    are_joined = _are_joined(stated, [names[index] for index in indices], reading)
    for row in chain(head, rows):
        cells = check_width(file, row, len(names))
        yield from _as_passages((cells[index] for index in indices), are_joined, reading)


def _header_with(stated: Fields, rows: list[list[str]]) -> int | None:
    """Return the index of the row that is a header and names the columns of the text, if any."""

    def is_header(cells: list[str]) -> bool:
        if not stated:
            return bool(_usual_fields(cells))
        return any(_named(cells, field) for field in stated if isinstance(field, str))

    start = next((index for index, cells in enumerate(rows) if is_header(cells)), None)
    if start is None:
        return None
    # Above a header there are only titles, which fill one cell, or fewer than the header does.
    filled = [sum(map(bool, cells)) for cells in rows[: start + 1]]
    return start if all(count < max(filled[start], 2) for count in filled[:start]) else None


def _column_index(file: Path, first_row: list[str], field: str | int) -> int:
    """Return the index of the column that `field` names or numbers."""
    if isinstance(field, str) and (name := _named(first_row, field)):
        return first_row.index(name)
    if str(field).isdecimal() and 1 <= int(field) <= len(first_row):
        return int(field) - 1
    raise DataError(f"{file} has no column {field!r}. {suggest(str(field), first_row)}")


def _only_column_of_words(file: Path, rows: list[list[str]]) -> int:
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
