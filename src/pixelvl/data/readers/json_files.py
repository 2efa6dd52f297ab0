"""Reads JSON and JSONL files. Arrow would convert "2020-01-01" to a timestamp, and refuse columns of mixed types."""

import json
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from pixelvl.data.cells import format_value
from pixelvl.data.columns import Columns, normalize_name
from pixelvl.data.files import read_table_text
from pixelvl.data.media import MediaFinder
from pixelvl.data.readers.coco import is_coco, read_coco
from pixelvl.data.readers.label_studio import is_label_studio, read_label_studio
from pixelvl.data.rows import LazyRows, Rows, compute_fingerprint
from pixelvl_core.errors import InputError

_WRAPPER_KEYS = ("data", "rows", "samples", "questions")


def read_json(path: Path, columns: Columns) -> Rows:
    """Read one object a line, an array of objects, objects by id, a wrapped array, COCO or Label Studio."""
    text = read_table_text(path)
    finder, fingerprint = MediaFinder((path.parent,)), compute_fingerprint(text)
    start = _skip_whitespace(text, 0)
    if text.startswith("[", start) or path.suffix.lower() == ".json":
        try:
            document, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {getattr(error, 'lineno', 1)}: {_describe_error(error)}") from error
        if _skip_whitespace(text, end) == len(text):  # otherwise it is JSONL
            if is_coco(document):
                return read_coco(document, path, fingerprint)
            if is_label_studio(document):
                return read_label_studio(document, path, columns)
            items, locations = _unwrap_rows(document)
            return Rows(items, str(path), finder, locations, fingerprint)
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line and not line.isspace()}
    texts = list(lines.values())
    return Rows(
        LazyRows(texts, decode_json, partial(_may_have_key, texts)), str(path), finder, list(lines), fingerprint
    )


def decode_json(text: str) -> Any:
    """Decode `text`, or raise `InputError`. An object with a duplicate key becomes an `InputError` instance."""
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise InputError(_describe_error(error)) from error


def _skip_whitespace(text: str, index: int) -> int:
    while index < len(text) and text[index].isspace():
        index += 1
    return index


def _may_have_key(lines: list[str], name: str) -> bool:
    first_word = name.strip("_").partition("_")[0]
    return not first_word.isascii() or any(first_word in line.lower() for line in lines)


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any] | InputError:
    fields = dict(pairs)
    if len(fields) == len(pairs):
        return fields
    duplicate = Counter(name for name, _ in pairs).most_common(1)[0][0]
    return InputError(f"The row has two fields named {format_value(duplicate)}. Rename or remove one.")


_DECODER = json.JSONDecoder(object_pairs_hook=_build_object)


def _unwrap_rows(document: Any) -> tuple[list[Any], list[str] | None]:
    """Return the rows of a JSON document, and their locations if they have keys."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document], None
    if document and all(isinstance(value, dict | InputError) for value in document.values()):
        if _is_column_oriented(list(document.values())):
            indices = list(next(iter(document.values())))
            rows = [{name: column[index] for name, column in document.items()} for index in indices]
            return rows, [f"row {format_value(index)}" for index in indices]
        return [_add_id(row, key) for key, row in document.items()], [f"row {format_value(key)}" for key in document]
    list_keys = [key for key, value in document.items() if isinstance(value, list)]
    if len(list_keys) != 1 or list_keys[0] not in _WRAPPER_KEYS:
        return [document], None
    rows = document[list_keys[0]]
    if rows and not isinstance(rows[0], dict):
        return [document], None
    shared_fields = {key: value for key, value in document.items() if key != list_keys[0]}
    return [shared_fields | row if isinstance(row, dict) else row for row in rows], None


def _add_id(row: Any, key: str) -> Any:
    """Store the row's key as `id`, or as `key` if it has another id."""
    if not isinstance(row, dict):
        return row
    values = {normalize_name(name): value for name, value in row.items()}
    if "id" not in values:
        return {"id": key} | row
    return row if str(values["id"]) == key or "key" in values else {"key": key} | row


def _is_column_oriented(values: list[Any]) -> bool:
    """By default, pandas writes each column as an object whose keys are the row numbers."""
    have_same_keys = all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values)
    return have_same_keys and "".join(values[0]).isdigit()


def _describe_error(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "The JSON is nested too deeply, or has a number of thousands of digits. Correct it."
    return f"invalid JSON ({error.msg}, column {error.colno}). Write one object a line, or one array of objects."
