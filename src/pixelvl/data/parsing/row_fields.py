"""Groups a row's fields by role, and records which of them are read."""

import os
from typing import Any

from pixelvl.data.cells import get_media_type, is_embedded, is_web_url, parse_container, to_list
from pixelvl.data.columns import Columns
from pixelvl.data.examples import FieldUsage
from pixelvl.data.markers import Media
from pixelvl.data.messages import MessageParser
from pixelvl.data.schemas import get_schema
from pixelvl.data.unread_fields import build_unread_error
from pixelvl_core.video.loading import flatten_videos


class RowFields:
    """One row's fields. The parsing steps update `metadata`, `read` and `ignored` as they consume fields.

    Args:
        row: A dictionary.
        columns: The user's roles for columns.

    Attributes:
        row: The values by normalized name.
        values: The values by role, except for media.
        media: The items of each media type.
        metadata: The values without a role, by normalized name.
        read: The `(role, name)` pairs of the fields that are read.
        ignored: The names of the fields that are deliberately not read.
    """

    def __init__(self, row: Any, columns: Columns) -> None:
        self.schema = schema = get_schema(row, columns)
        self.row = dict(zip(schema.names, row.values(), strict=True))
        self.values = {role: self.row[name] for role, name in schema.fields.items()}
        self.metadata = {name: self.row[name] for name in schema.unread}
        self.read = list(schema.fields.items())
        self.ignored = list(schema.ignored)
        self.message_parser = MessageParser(columns.ignored)
        self.media: Media = {}
        for media_type, names in schema.media_groups:
            self._read_media_group(media_type, names)

    def format_names(self) -> str:
        """Return the field names for an error message, truncated."""
        return str([name[:40] for name in self.schema.names[:30]])

    def get_usage(self, schema_name: str) -> FieldUsage:
        """Return the read and the unread fields, for a row that was parsed as `schema_name`."""
        unread = (*self.metadata, *self.ignored, *self.message_parser.unread)
        if self.schema.dataset:
            schema_name = f"{schema_name} ({self.schema.dataset})"
        return FieldUsage(schema_name, tuple(self.read), tuple(dict.fromkeys(unread)))

    def _read_media_group(self, media_type: str, names: list[str]) -> None:
        """Of several fields for one item, read embedded data before a path, and a path before a URL."""
        name = names[0]
        if len(names) > 1:
            items = {name: to_list(self.row[name]) for name in names}
            ranks = {name: _rank_media_form(items[name][0]) for name in names}
            name, *other_names = sorted(names, key=lambda name: (ranks[name], -len(items[name])))
            for other in other_names:
                is_other_form = ranks[other] > ranks[name] and len(items[other]) <= len(items[name])
                if not (is_other_form or set(map(_get_stem, items[other])) <= set(map(_get_stem, items[name]))):
                    raise build_unread_error(other, self.row[other])
                self.ignored.append(other)
        value = parse_container(self.row[name])
        # Only these names state the media type. For `file_name` and a typed column, the file's suffix does.
        if not name.startswith(("image", "img")):
            actual_type = get_media_type(value[0] if isinstance(value, list) and value else value)
            if actual_type == "other" and is_embedded(value):
                raise build_unread_error(name, value)
            media_type = "video" if actual_type == "video" else media_type
        self.media.setdefault(media_type, []).extend(flatten_videos(value) if media_type == "video" else to_list(value))
        self.read.append((media_type, name))


def _rank_media_form(item: Any) -> int:
    if is_embedded(item):
        return 0
    return 2 if is_web_url(item) else 1


def _get_stem(item: Any) -> str:
    return os.path.splitext(os.path.basename(item))[0] if isinstance(item, str) else repr(item)
