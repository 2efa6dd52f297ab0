"""Selects a split, from named splits or from a `split` column."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from pixelvl.data.cells import is_null
from pixelvl.data.columns import Columns, normalize_name
from pixelvl.data.rows import LazyRows, Rows
from pixelvl_core.errors import InputError

HELD_OUT_SPLITS = ("validation", "val", "valid", "dev", "test")
SPLIT_NAMES = ("train", *HELD_OUT_SPLITS)
_MAX_LISTED_SPLITS = 10


class MissingSplitError(InputError):
    """The source has none of the requested splits."""

    def __init__(self, message: str, available_splits: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.available_splits = available_splits


def choose_split(available: Collection[str], splits: Sequence[str], source: object) -> str:
    """Return the first of `splits` that is in `available`, or raise `MissingSplitError`."""
    for split in splits:
        if split in available:
            return split
    raise build_missing_split_error(available, splits, source)


def build_missing_split_error(available: Collection[str], splits: Sequence[str], source: object) -> MissingSplitError:
    names = sorted(available, key=lambda name: name != "train")[:_MAX_LISTED_SPLITS]
    requested = "held-out split" if len(splits) > 1 else splits[0]
    fix = f"To read one of those, add --split {names[0]}." if names else "Drop --split."
    return MissingSplitError(f"{source} has the splits {names}, and no {requested}. {fix}", names)


def get_split_in_name(name: str) -> str | None:
    """Return the split that is a word of a file's name or relative path, as in `train-0001.jsonl` or `val2017`."""
    return next((word for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_NAMES), None)


def require_no_named_split(source: str, splits: Sequence[str]) -> None:
    """A source without splits serves for training and as held-out data, but refuses a split that its path lacks."""
    if len(splits) == 1 and splits[0] != "train":
        words = re.findall("[a-z]+", " ".join(Path(source).parts[-2:]).lower())
        if splits[0].lower() not in words:
            raise MissingSplitError(f"{source} has no splits, so it has no {splits[0]!r}. Drop --split.")


def get_split_column(columns: Columns) -> str | None:
    (name,) = columns.by_role.get("split", ("split",))
    return None if name in columns.ignored else name


def get_row_split(row: Any, column: str) -> str | None:
    for name, value in row.items() if isinstance(row, dict) else ():
        if normalize_name(name) == column and not is_null(value):
            return unicodedata.normalize("NFKC", str(value)).strip().lower() or None
    return None


def filter_by_split_column(rows: Rows, splits: Sequence[str], selected_split: str | None) -> Rows:
    """Return the rows of the first of `splits` that the split column has.

    Args:
        rows: The rows of a source.
        splits: The acceptable splits, in order of preference.
        selected_split: The named split of the source that `rows` already are, or None if it has no named splits.

    Returns:
        The selected rows, or all of them if there is no split column.
    """
    column = get_split_column(rows.columns)
    may_have_column = rows.rows.may_have_column if isinstance(rows.rows, LazyRows) else None
    indices_by_split = defaultdict[str | None, list[int]](list)
    unreadable_indices: list[int] = []
    if column and (may_have_column is None or may_have_column(column)):
        for index, row in enumerate(rows.rows):
            if isinstance(row, dict):
                indices_by_split[get_row_split(row, column)].append(index)
            else:
                unreadable_indices.append(index)
    available = [split for split in indices_by_split if split]
    # Within a named split, a column with one other value is another spelling of it, or the rows' origin.
    if not available or (selected_split and len(indices_by_split) == 1):
        if selected_split is None:
            require_no_named_split(rows.name, splits)
        return rows.add_note(f"Split: {selected_split}") if selected_split else rows
    if None in indices_by_split:
        raise InputError(
            f"{rows.format_location(indices_by_split[None][0])}: The column {column!r} is empty, unlike in other rows. "
            f"Fill it in, or add --columns ignore={column} to read all rows."
        )
    split = choose_split(available, [split.lower() for split in splits], f"The column {column!r} of {rows.name}")
    indices = sorted(indices_by_split[split] + unreadable_indices)
    counts = ", ".join(f"{name!r} ({len(indices_by_split[name]):,})" for name in available[:_MAX_LISTED_SPLITS])
    return rows.select(indices).add_note(f"Split: {split}, of the column's {counts}")
