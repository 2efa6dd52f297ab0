"""Decides whether a field without a role stops the run: only if it holds media or has a role's name."""

from collections.abc import Collection
from typing import Any

from pixelvl.data.cells import format_value, get_media_type, is_embedded, matches_any_path, parse_container, to_list
from pixelvl.data.columns import normalize_name
from pixelvl.data.schemas import FIELD_NAMES, MEDIA_ID_NAMES, TARGET_ROLES
from pixelvl_core.errors import InputError

TARGET_NAMES = frozenset(name for role in TARGET_ROLES for name in FIELD_NAMES.get(role, ())) - {"class", "cls"}
PROMPT_NAMES = frozenset(
    name
    for role in ("messages", "question", "hint", "history", "choices", "system", "reasoning")
    for name in FIELD_NAMES[role]
) | {"audio", "audios", "tools", "functions"}
# Training on the whole video, or on a class without its box, would change the example's meaning.
CLIP_NAMES = frozenset(
    ("start", "end", "start_time", "end_time", "start_frame", "end_frame", "video_start", "video_end", "timestamps")
)
BOX_NAMES = frozenset(("box", "boxes", "bbox", "bboxes", "xmin", "x_min", "x1", "x_center", "bbox_x"))
# In a row that has media, these record where the media came from.
_PROVENANCE_NAMES = frozenset(
    (
        *("id", "key", "uid", "name", "path", "file", "file_path", "filepath", "file_name", "filename", "file_upload"),
        *("source", "source_file", "source_path", "source_url", "origin", "original_filename", "original_path"),
        *("url", "link", "original_url", "coco_url", "flickr_url", "flickr_original_url", "flickr_300k_url"),
        *MEDIA_ID_NAMES,
    )
)
_MAX_DEPTH = 4


class UnreadFieldError(InputError):
    """A field that would be lost. It stops the run for any `max_bad_share`."""

    def __init__(self, message: str, field_name: str = "") -> None:
        super().__init__(message)
        self.field_name = field_name


def build_unread_error(name: str, value: Any, *, is_in_message: bool = False) -> UnreadFieldError:
    name = name[:60]
    subject = "The message field" if is_in_message else "The field"
    fix = "Remove it" if is_in_message else f"Assign it with --columns ROLE={name}"
    message = f"{subject} {name!r} holds {format_value(value)}, and is not read. {fix}, or add --columns ignore={name}."
    return UnreadFieldError(message, name)


def check_unread_field(name: str, value: Any, role_names: Collection[str], texts: list[str], media: list[Any]) -> None:
    """Raise `UnreadFieldError` if the field holds other media, or is in `role_names` and does not repeat a text.

    Args:
        name: The field's normalized name.
        value: The field's value.
        role_names: The names that are not allowed to be unread.
        texts: The texts that were read from the row.
        media: The images and videos that were read from the row.
    """
    is_rejected_answer = name == "kto_tag" and str(value).lower() in ("false", "0")
    is_conflict = name in role_names and not _is_repeated_text(value, texts)
    if is_rejected_answer or is_conflict or contains_other_media(name, value, media):
        raise build_unread_error(name, value)


def contains_other_media(name: str, value: Any, media: list[Any], depth: int = _MAX_DEPTH) -> bool:
    """Return whether `value`, or a value nested in it, is media that is not an item of `media` or its origin."""
    if isinstance(value, int | float):
        return False
    if get_media_type(value):
        return is_embedded(value) or not (media and (name in _PROVENANCE_NAMES or matches_any_path(value, media)))
    try:
        container = parse_container(value) if depth else None
    except InputError:  # a truncated list, in a field that is not read
        return False
    if isinstance(container, dict):
        return any(contains_other_media(normalize_name(key), item, media, depth - 1) for key, item in container.items())
    return isinstance(container, list) and any(contains_other_media(name, item, media, depth - 1) for item in container)


def _is_repeated_text(value: Any, texts: list[str]) -> bool:
    items = [str(item).strip() for item in to_list(value)]
    return all(item in texts or (len(item) > 2 and any(item in text for text in texts)) for item in items)
