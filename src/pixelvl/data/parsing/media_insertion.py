"""Inserts a row's images and videos into its messages."""

import re
from typing import Any

from pixelvl.data.cells import matches_any_path
from pixelvl.data.examples import Conversation
from pixelvl.data.media import MediaFinder, require_single_page
from pixelvl.data.messages import get_parts, parse_fps
from pixelvl.data.parsing.row_fields import RowFields
from pixelvl.data.schemas import MEDIA_ID_NAMES
from pixelvl_core.errors import InputError
from pixelvl_core.media.limits import check_prompt_size

# In these fields `<image>` and `<video>` are always markers, as in LLaVA's, ShareGPT's and ms-swift's rows.
_MARKER_FIELDS = {"conversations", "conversation", "query"}


def insert_media(fields: RowFields, conversation: Conversation, finder: MediaFinder) -> None:
    """Insert `fields.media` into `conversation` in place, and resolve the path in every media part with `finder`."""
    for media_type in ("video", "image"):
        _insert_items(fields, conversation, media_type, finder)
    _apply_fps(fields, conversation)


def _insert_items(fields: RowFields, conversation: Conversation, media_type: str, finder: MediaFinder) -> None:
    """Fill the empty parts in order. Without such parts, replace the markers, or prepend to the first user message."""
    items, parts = fields.media.get(media_type, []), get_parts(conversation, media_type)
    has_marker_field = not _MARKER_FIELDS.isdisjoint(fields.schema.fields.values())
    if not parts and (items or has_marker_field):
        marker = f"<{media_type}>"
        if items and "image" not in fields.media and not _count_markers(conversation, marker):
            marker = "<image>"  # LLaVA's marker for a video
        _add_empty_parts(conversation, media_type, marker, len(items), strip_newline=has_marker_field)
        parts = get_parts(conversation, media_type)
    if media_type == "image":
        check_prompt_size(sum(len(part["text"]) for part in get_parts(conversation, "text")), len(parts))
    empty_parts = [part for part in parts if part[media_type] is None]
    if items and not empty_parts and _is_duplicate_of_parts(fields, media_type, [part[media_type] for part in parts]):
        items = []
    indices = [part.pop("index", index) for index, part in enumerate(empty_parts)]
    if set(indices) != set(range(len(items))):
        raise InputError(
            f"The messages have placeholders for {len(empty_parts)} {media_type}(s), and {len(items)} given. "
            "Make the counts equal."
        )
    for part, index in zip(empty_parts, indices, strict=True):
        part[media_type] = items[index]
    for part in parts:
        part[media_type] = finder.locate(part[media_type], media_type)
        if media_type == "image":
            require_single_page(part["image"])


def _is_duplicate_of_parts(fields: RowFields, media_type: str, part_items: list[Any]) -> bool:
    """Return whether the row's media fields only identify `part_items` again, by path or by id."""
    is_id = all(name in MEDIA_ID_NAMES for role, name in fields.read if role == media_type)
    return bool(part_items) and (is_id or all(matches_any_path(item, part_items) for item in fields.media[media_type]))


def _apply_fps(fields: RowFields, conversation: Conversation) -> None:
    """A video file has its own timestamps, so only a list of frames keeps `fps`."""
    has_frames = False
    for part in get_parts(conversation, "video"):
        if not isinstance(part["video"], list):
            part.pop("fps", None)
        elif "fps" in fields.values:
            part.setdefault("fps", parse_fps(fields.values["fps"]))
            has_frames = True
    if "fps" in fields.values and not has_frames:
        fields.read.remove(("fps", fields.schema.fields["fps"]))
        fields.ignored.append(fields.schema.fields["fps"])


def _count_markers(conversation: Conversation, marker: str) -> int:
    user_messages = [message for message in conversation if message["role"] == "user"]
    return sum(part["text"].count(marker) for part in get_parts(user_messages, "text"))


def _add_empty_parts(conversation: Conversation, media_type: str, marker: str, count: int, strip_newline: bool) -> None:
    """With `strip_newline`, the newline beside a marker belongs to the schema, and is removed from the text."""
    user_messages = [message for message in conversation if message["role"] == "user"]
    marker_count = _count_markers(conversation, marker)
    if marker_count not in (0, count):
        raise InputError(
            f"The text has {marker_count} {marker} marker(s) for {count} {media_type}(s). Make the counts equal, or "
            f"position the {media_type}s with parts of the type `{media_type}`."
        )
    if user_messages and not marker_count:
        user_messages[0]["content"][:0] = [{"type": media_type, media_type: None} for _ in range(count)]
        return
    pattern = re.compile(rf"\n{marker}\Z|{marker}\n?" if strip_newline else marker)
    for message in user_messages:
        parts = []
        for part in message["content"]:
            if part["type"] != "text":
                parts.append(part)
                continue
            for index, text in enumerate(pattern.split(part["text"])):
                if index:
                    parts.append({"type": media_type, media_type: None})
                if text:
                    parts.append({"type": "text", "text": text})
        message["content"] = parts
