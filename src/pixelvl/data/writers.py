"""Writes rows as JSONL, CSV or Parquet."""

import csv
import json
import os
import re
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pixelvl_core.errors import InputError

Row = dict[str, Any]

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
# A signed number, with any separators, exponent, currency sign or percent sign. It cannot call a function.
_NUMBER = re.compile(r"\s*[-+]\s?[$€£¥]?\.?\d[\d.,]*(?:[eE][-+]?\d+)?\s?[%$€£¥]?\s*")


def require_new_table_path(file: Path) -> None:
    if file.suffix.lower() not in _WRITERS:
        raise InputError(f"Cannot tell a format from {str(file)!r}. End the name with one of: {', '.join(_WRITERS)}.")
    if os.path.lexists(file):
        raise InputError(f"{str(file)!r} already exists. Choose another name, or remove it.")


def write_table(file: Path, rows: list[Row]) -> None:
    """Write `rows` in the format of the file's suffix. Only Parquet keeps the bytes of an embedded image."""
    _WRITERS[file.suffix.lower()](file, rows, list(dict.fromkeys(name for row in rows for name in row)))


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_describe_value)


def _describe_value(value: Any) -> str:
    return f"<{len(value)} bytes>" if isinstance(value, bytes) else str(value)


def _write_jsonl(file: Path, rows: list[Row], columns: list[str]) -> None:
    file.write_text("".join(_to_json(row) + "\n" for row in rows), encoding="utf-8", errors="backslashreplace")


def _write_csv(file: Path, rows: list[Row], columns: list[str]) -> None:
    # Excel needs the byte order mark.
    with file.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(map(_format_cell, columns))
        writer.writerows([_format_cell(row.get(name)) for name in columns] for row in rows)


def _format_cell(value: Any) -> str:
    """A leading apostrophe keeps a spreadsheet from evaluating text as a formula."""
    if value is None or isinstance(value, int | float):
        return "" if value is None else str(value)
    text = _to_json(value) if isinstance(value, list | dict | bytes) else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _write_parquet(file: Path, rows: list[Row], columns: list[str]) -> None:
    pq.write_table(pa.table({name: _build_array([row.get(name) for row in rows]) for name in columns}), file)


def _build_array(values: list[Any]) -> pa.Array:
    """Values of several types are stored as text."""
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):
        return pa.array([value if value is None or isinstance(value, str) else _to_json(value) for value in values])


_WRITERS = {".jsonl": _write_jsonl, ".csv": _write_csv, ".parquet": _write_parquet}
