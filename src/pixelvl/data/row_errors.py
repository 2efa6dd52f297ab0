"""Bad rows: how many a run allows, and how they are reported."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Self

from pixelvl.data.unread_fields import UnreadFieldError
from pixelvl_core.errors import InputError

_MAX_MESSAGE_LENGTH, _MAX_EXAMPLE_LOCATIONS = 600, 3
_VALUES = re.compile(r"""'[^']*'|"[^"]*"|\[.*\]|\{.*\}|\b\d+\b""")


class RowError(NamedTuple):
    """The error of one row. One with an `unread_field` stops the run for any `max_bad_share`."""

    location: str
    message: str
    unread_field: str | None = None

    @classmethod
    def from_error(cls, location: str, error: Exception) -> Self:
        return cls(location, str(error), error.field_name if isinstance(error, UnreadFieldError) else None)

    def __str__(self) -> str:
        text, half = f"{self.location}: {self.message}", _MAX_MESSAGE_LENGTH // 2
        return text if len(text) <= _MAX_MESSAGE_LENGTH else f"{text[:half]} ... {text[-half:]}"


def summarize_errors(errors: Sequence[RowError]) -> list[str]:
    """Return a line for each unread field, and for each set of messages that differ only in their values."""
    groups = defaultdict[str, list[RowError]](list)
    for error in errors:
        groups[error.unread_field or _VALUES.sub("", error.message[: 4 * _MAX_MESSAGE_LENGTH])].append(error)
    lines = []
    for first, *others in sorted(groups.values(), key=len, reverse=True):
        locations = ", ".join(error.location.rpartition(", ")[2][:80] for error in others[:_MAX_EXAMPLE_LOCATIONS])
        lines.append(f"{first} ({len(others) + 1:,} rows, such as {locations})" if others else str(first))
    return lines


def check_error_count(errors: Sequence[RowError], row_count: int, max_error_count: float) -> None:
    """Raise `InputError` if a field is unread, if all rows are bad, or if more than `max_error_count` are."""
    fatal_errors = [error for error in errors if error.unread_field is not None]
    if fatal_errors or len(errors) > max_error_count or len(errors) == row_count:
        hint = " Raise --max_bad_share to skip them." if len(errors) < row_count and not fatal_errors else ""
        summary = f"{len(errors)} of {row_count} rows cannot be used.{hint}"
        raise InputError(f"{(fatal_errors or errors)[0]}\n{summary} `pixelvl data check` lists each cause.")
