"""Reads the media markers, inline paths and placeholders that other tools write in a message's text.

Only string contents are read. A part of the type `text` is always plain text.
"""

import re
from typing import Any

from pixelvl.boxes import Box, format_box
from pixelvl.data.cells import format_value, get_media_type, parse_container
from pixelvl.data.media import MediaFinder, read_image_size
from pixelvl.data.messages import Message
from pixelvl_core.errors import InputError

Media = dict[str, list[Any]]  # a row's items, under "image" and "video"

# Some tools put one marker, or one for each image token, between an opening and a closing marker.
_MARKER_TEMPLATE = (
    r"<\|?(?:(?:vision|{0})_start|(?:begin|start)_of_{0})\|?>(?:<\|?{0}\w*\|?>)+<\|?(?:(?:vision|{0})_end|end_of_{0})\|?>"
    r"|<im_start><{0}><im_end>|\(?<{0}>\./</{0}>\)?|<img><{0}(?:here)?></img>|<{0}here>"
    r"|<\|?(?:start_of_)?{0}(?:_pad|_placeholder|_token)?\|?>|\[{0}\]"
)
_MARKERS = {
    "image": re.compile(
        _MARKER_TEMPLATE.format("(?:image|img)") + r"|<(?:img_context|pic|\|media\||__media__)>", re.IGNORECASE
    ),
    "video": re.compile(_MARKER_TEMPLATE.format("video"), re.IGNORECASE),
}
_NUMBERED_MARKER = re.compile(r"(?:<\|?(?:image|img)[ _-]?|\[img)(\d{1,3})(?:\|?>|\])", re.IGNORECASE)
_INLINE_IMAGE = re.compile(
    r"<(?P<tag>img|image)>(?P<tagged>[^<>\n]+)</(?P=tag)>"
    r"|!\[[^\]\n]{0,200}\]\((?P<markdown>[^)\s]+)\)"
    r"""|<img\s[^<>]{0,200}?src=["'](?P<html>[^"']+)["'][^<>]{0,200}>"""
)
_INLINE_FILE = re.compile(r"<(audio|video)>([^<>\n]+)</\1>")
_OBJECT_PLACEHOLDER = re.compile(r"<ref-object>|<bbox>")
_PLACEHOLDER = re.compile(r"<(ref-object|bbox|audio)>")


def normalize_markers(messages: list[Message], media: Media, finder: MediaFinder, objects: Any = None) -> bool:
    """Rewrite the user messages in place, so that `<image>` and `<video>` mark the items of `media` in order.

    Args:
        messages: The row's messages.
        media: The row's media. Inline paths are added to it.
        finder: Resolves paths.
        objects: The row's `objects` field, which fills ms-swift's placeholders.

    Returns:
        Whether `objects` was read.
    """
    messages = [
        message
        for message in messages
        if isinstance(message["content"], str) and ("<" in message["content"] or "[" in message["content"])
    ]
    if not messages:
        return False
    user_messages = [message for message in messages if message["role"] == "user"]
    has_objects = objects is not None and any(_OBJECT_PLACEHOLDER.search(message["content"]) for message in messages)
    if has_objects:
        _fill_objects(messages, parse_container(objects), media, finder)
    extract_inline_paths(user_messages, media, finder)
    for media_type in _MARKERS:
        _replace_foreign_markers(user_messages, media, media_type)
    _replace_numbered_markers(user_messages, media)
    for message in messages:
        _require_no_placeholder(message["content"])
    return has_objects


def extract_inline_paths(messages: list[Message], media: Media, finder: MediaFinder) -> None:
    """Move the image paths in the user's text to `media`, and leave `<image>` in their positions."""
    paths = []

    def replace_path(match: re.Match[str]) -> str:
        path = (match["tagged"] or match["markdown"] or match["html"]).strip()
        if match["tagged"]:
            is_image = bool(get_media_type(path)) or "://" in path
        else:  # Markdown and HTML may be quoted source code
            is_available = not match["html"] or path.startswith("data:") or finder.find_file(path) is not None
            is_image = bool(get_media_type(path)) and is_available and "```" not in match.string
        if not is_image:
            return match[0]
        paths.append(path)
        return "<image>"

    for message in messages:
        if message["role"] != "user" or not isinstance(message["content"], str):
            continue
        for _, path in _INLINE_FILE.findall(message["content"]):
            if get_media_type(path):
                raise InputError(f"The text names the file {format_value(path)}. Use `video`. Audio is not read.")
        message["content"] = _INLINE_IMAGE.sub(replace_path, message["content"])
    if paths and media.setdefault("image", paths) != paths:
        raise InputError(f"The text holds the image {format_value(paths[0])}, and a field holds others. Use only one.")


def _replace_foreign_markers(messages: list[Message], media: Media, media_type: str) -> None:
    """If the counts differ, a marker inside a line is plain text, and one at a line's boundary is an error."""
    marker, item_count = f"<{media_type}>", len(media.get(media_type, []))
    matches = [match for message in messages for match in _MARKERS[media_type].finditer(message["content"])]
    if matches and len(matches) == item_count:
        for message in messages:
            message["content"] = _MARKERS[media_type].sub(marker, message["content"])
        return
    unmatched = [match[0] for match in matches if _is_at_boundary(match) and not (match[0] == marker and media)]
    if unmatched:
        raise InputError(
            f"The text has {len(unmatched)} {unmatched[0]} marker(s) for {item_count} {media_type}(s). "
            "Make the counts equal, or name the media's column with --columns image=NAME."
        )


def _is_at_boundary(match: re.Match[str]) -> bool:
    return match.start() == 0 or match.end() == len(match.string) or match.string[match.end()] == "\n"


def _replace_numbered_markers(messages: list[Message], media: Media) -> None:
    """As in MMMU, the text may refer to an image twice, or not at all."""
    numbers = [int(number) for message in messages for number in _NUMBERED_MARKER.findall(message["content"])]
    if not numbers:
        return
    images, first_number = media.get("image", []), min(1, *numbers)
    if max(numbers) - first_number >= len(images):
        raise InputError(f"The text refers to image {max(numbers)}, and the row has {len(images)}. Add the others.")
    has_plain_markers = any("<image>" in message["content"] for message in messages)
    for message in messages:
        message["content"] = _NUMBERED_MARKER.sub(r"image \1" if has_plain_markers else "<image>", message["content"])
    if not has_plain_markers:
        unreferenced = [image for number, image in enumerate(images, first_number) if number not in numbers]
        messages[0]["content"] = "<image>" * len(unreferenced) + messages[0]["content"]
        media["image"] = unreferenced + [images[number - first_number] for number in numbers]


def _fill_objects(messages: list[Message], objects: Any, media: Media, finder: MediaFinder) -> None:
    """Replace ms-swift's placeholders with its names, and with its boxes and points in fractions of the image."""
    try:
        fields = {name: value for name, value in objects.items() if value is not None}
        boxes = fields.get("bbox", [])
        image_indices = fields.get("image_id", [0] * len(boxes))
        is_in_pixels = {"real": True, "norm1": False}[fields.get("bbox_type", "real")]
        images = {index: media["image"][index] for index in image_indices}
        sizes = {i: read_image_size(finder.locate(image)) if is_in_pixels else (1, 1) for i, image in images.items()}
        box_texts = [_format_coordinates(box, sizes[index]) for box, index in zip(boxes, image_indices, strict=True)]
        replacements = {"<ref-object>": [str(name) for name in fields.get("ref", [])], "<bbox>": box_texts}
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"Cannot read the objects {format_value(objects)}. Give lists of `ref` and `bbox`, and an image."
        ) from error
    for placeholder, texts in replacements.items():
        count = sum(message["content"].count(placeholder) for message in messages)
        if count != len(texts):
            raise InputError(f"The text has {count} {placeholder} placeholder(s), and `objects` has {len(texts)}.")
    for message in messages:
        message["content"] = _OBJECT_PLACEHOLDER.sub(lambda match: replacements[match[0]].pop(0), message["content"])


def _format_coordinates(coordinates: Any, image_size: tuple[int, int]) -> str:
    if len(coordinates) == 2:  # a point
        return ",".join(format_box(Box(*coordinates, *coordinates), image_size).split(",")[:2]) + "]"
    return format_box(Box(*coordinates), image_size)


def _require_no_placeholder(text: str) -> None:
    """A tag that is closed, or is in a text with code spans, is not a placeholder."""
    for name in _PLACEHOLDER.findall(text):
        if f"</{name}>" not in text and "`" not in text:
            raise InputError(f"The text has the unfilled placeholder <{name}>. Fill it in, or put it in `backticks`.")
