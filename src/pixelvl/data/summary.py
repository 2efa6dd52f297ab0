"""Describes how a source's rows were read."""

import sys
from collections import Counter
from dataclasses import dataclass, field

from pixelvl.data.examples import FieldUsage
from pixelvl.data.rows import Rows
from pixelvl.data.streams import StreamedRows
from pixelvl.data.workers import get_rank_and_world_size
from pixelvl.utils.terminal import escape_control_characters

_MAX_NAMES = 40


@dataclass
class SourceSummary:
    """The number of rows that had each schema and each set of fields."""

    usage_counts: Counter[FieldUsage] = field(default_factory=Counter)

    def describe(self, source: Rows | StreamedRows) -> list[str]:
        """Return lines that give the format, the schemas, the fields as `--columns` would, and the unread fields."""
        schema_counts = Counter[str]()
        names_by_role: dict[str, dict[str, None]] = {}
        unread_names: dict[str, None] = {}
        for usage, count in self.usage_counts.items():
            schema_counts[usage.schema] += count
            for role, name in usage.read:
                names_by_role.setdefault(role, {})[name[:40]] = None
            unread_names |= dict.fromkeys(name[:40] for name in usage.unread)
        lines = list(source.notes)
        if schema_counts:
            schemas = [f"{name} ({count:,} rows)" for name, count in schema_counts.most_common()]
            lines.append(f"Schema: {', '.join(schemas if len(schemas) > 1 else schema_counts)}")
        if source.classes:
            lines.append(f"Classes: {_join_names(list(source.classes))}")
        if names_by_role:
            roles = sorted(names_by_role, key=lambda role: role not in ("image", "video"))
            lines.append("Read: " + " ".join(f"{role}={','.join(names_by_role[role])}" for role in roles))
        if unread_names:
            lines.append(f"Not read: {_join_names(list(unread_names))}")
        if any(name.startswith("preference") for name in schema_counts):
            lines.append("Of a preference row, supervised training and scoring use only the chosen answer.")
        return lines

    def write(self, source: Rows | StreamedRows, *extra_lines: str) -> None:
        """Write the description to standard error, on the main process."""
        if get_rank_and_world_size()[0] == 0:
            sys.stderr.write(
                escape_control_characters("\n  ".join([f"{source.name}:", *self.describe(source), *extra_lines])) + "\n"
            )


def _join_names(names: list[str]) -> str:
    suffix = f" and {len(names) - _MAX_NAMES:,} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(names[:_MAX_NAMES]) + suffix
