"""Text for a terminal."""

import re
from collections.abc import Sequence

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that text from a model or a file cannot send commands to the terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def format_table(rows: Sequence[Sequence[object]]) -> str:
    """Format `rows` as text, with the first column left-aligned and the others right-aligned."""
    cells = [[" ".join(escape_control_characters(str(cell)).split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for first_cell, *other_cells in cells:
        right_aligned = [cell.rjust(width) for cell, width in zip(other_cells, widths[1:], strict=True)]
        lines.append("  ".join([first_cell.ljust(widths[0]), *right_aligned]).rstrip())
    return "\n".join(lines)
