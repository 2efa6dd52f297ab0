"""Reads CSV and TSV files. Every cell stays text: Arrow would convert "007" to a number, and lose line numbers."""

import csv
import io
import re
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any

from pixelvl.data.cells import format_value, is_base64
from pixelvl.data.columns import Columns, normalize_name
from pixelvl.data.files import read_table_text
from pixelvl.data.media import MediaFinder
from pixelvl.data.rows import Rows, compute_fingerprint
from pixelvl.data.schemas import get_schema
from pixelvl_core.errors import InputError

Records = dict[int, list[str]]  # by line number

_DELIMITERS = ",;\t|"
_MAX_HEADER_INDEX = 10


def read_csv(path: Path, columns: Columns) -> Rows:
    """Return a row for each record below the header. Title rows above the header are skipped."""
    text = read_table_text(path)
    fingerprint = compute_fingerprint(text)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    if declaration := re.match(r'"?sep=(.)"?.*', text):  # as Excel writes it
        delimiter, text = declaration[1], text[declaration.end() :]
    else:
        default_delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
        delimiter = max(default_delimiter + _DELIMITERS, key=lambda candidate: _score_delimiter(text, candidate))
    records = _parse_records(text, delimiter, path)
    header_line = _find_header_line(dict(islice(records.items(), 2 * _MAX_HEADER_INDEX)))
    header = [name.strip() for name in records.get(header_line, [])]
    for name, count in Counter(map(normalize_name, filter(None, header))).most_common(1):
        if count > 1:
            raise InputError(f"{path}, line {header_line}: {count} columns are named {format_value(name)}. Rename one.")
    # pandas writes its index under an empty name.
    names = [name or ("row_index" if number == 1 else f"column_{number}") for number, name in enumerate(header, 1)]
    lines = [line for line in records if line > header_line]
    rows = Rows(
        [_build_row(names, records[line]) for line in lines], str(path), MediaFinder((path.parent,)), lines, fingerprint
    )
    _resolve_shared_images(rows)
    _resolve_empty_images(rows, names, columns)
    return rows


def _parse_records(text: str, delimiter: str, path: Path) -> Records:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    records, line = {}, 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                records[line] = cells
            line = reader.line_num + 1
    except csv.Error as error:
        # In IANA's TSV format a quote is an ordinary character, and every line has the same number of cells.
        records = {number: row.split("\t") for number, row in enumerate(text.split("\n"), 1) if row.strip()}
        if delimiter != "\t" or len({len(cells) for cells in records.values()}) > 1:
            raise InputError(
                f"{path}, line {line}: invalid CSV ({error}). Close its quotes, and double any inside."
            ) from error
    return records


def _score_delimiter(text: str, delimiter: str) -> tuple[bool, int]:
    """Return whether `delimiter` gives a header of short names, and how many of the first records have its width."""
    reader = csv.reader(io.StringIO(text[: 1 << 20]), delimiter=delimiter)
    records = dict(enumerate(islice(reader, 2 * _MAX_HEADER_INDEX)))
    header = records.get(_find_header_line(records), [])
    if len(header) < 2 or any(len(name.split()) > 4 or ";" in name for name in header):
        return False, 0
    return True, sum(len(cells) == len(header) for cells in records.values())


def _find_header_line(records: Records) -> int:
    """Return the first record that has at most one cell fewer than the fullest. A title has fewer still."""
    cell_counts = {line: sum(bool(cell.strip()) for cell in cells) for line, cells in records.items()}
    widths = Counter(len(cells) for cells in records.values() if cells)
    has_several_columns = bool(widths) and widths.most_common(1)[0][0] > 1
    min_count = max(2, max(cell_counts.values()) - 1) if has_several_columns else 1
    candidates = (line for line in islice(cell_counts, _MAX_HEADER_INDEX) if cell_counts[line] >= min_count)
    return next(candidates, min(records, default=0))


def _build_row(names: list[str], cells: list[str]) -> dict[str, str] | InputError:
    if any(cells[len(names) :]):
        return InputError(f"The row has {len(cells)} cells, and the header {len(names)}. Quote any cell with a comma.")
    return dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))


def _resolve_shared_images(rows: Rows) -> None:
    """In VLMEvalKit's files, a row's image may be the `index` of the row that embeds it."""
    indexed_rows = [row for row in rows.rows if isinstance(row, dict) and "index" in row and "image" in row]
    images = {row["index"]: row["image"] for row in indexed_rows if is_base64(row["image"])}
    for row in indexed_rows:
        row["image"] = images.get(row["image"], row["image"])


def _resolve_empty_images(rows: Rows, names: list[str], columns: Columns) -> None:
    """An empty image cell may mean a text-only row, or a merged cell that continues the image above it."""
    media_columns = get_schema(dict.fromkeys(names, ""), columns).media_columns
    media_names = [name for name in names if normalize_name(name) in media_columns]
    if not media_names or columns.empty_image == "text":
        return
    previous_cells: dict[str, Any] = {}
    for index, row in enumerate(rows.rows):
        if not isinstance(row, dict):
            previous_cells = {}
        elif any(row[name].strip() for name in media_names):
            previous_cells = {name: row[name] for name in media_names}
        elif columns.empty_image == "previous" and previous_cells:
            row.update(previous_cells)
        else:
            raise InputError(
                f"{rows.format_location(index)}: The cell {media_names[0]!r} is empty, which is ambiguous. Add "
                "--columns empty_image=text if such a row has no image, or empty_image=previous if it has the image "
                "above it."
            )
