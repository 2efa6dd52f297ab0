"""Conversions of a single field value: to text, to a list, or to a media type."""

import ast
import json
import math
import re
from contextlib import suppress
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any

from PIL.Image import Image

from pixelvl.data.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from pixelvl_core.errors import InputError
from pixelvl_core.media.image_loading import URL_PREFIXES

_UNSUPPORTED_SUFFIXES = (".wav", ".mp3", ".flac", ".ogg", ".m4a", ".pdf", ".svg", ".dcm", ".nii", ".npy")
_MEDIA_TYPES = {
    **dict.fromkeys(IMAGE_SUFFIXES, "image"),
    **dict.fromkeys(VIDEO_SUFFIXES, "video"),
    **dict.fromkeys(_UNSUPPORTED_SUFFIXES, "other"),
}
_SUFFIX = re.compile(r"(\.\w{3,4})(?:[?#]\S*)?\Z")
_DATA_URL = re.compile(r"data:(image|video|audio|application)/")
# The encoded signatures of JPEG, PNG, GIF and WebP, or any long unbroken run of the alphabet.
_BASE64 = re.compile(r"/9j/|iVBORw0KGgo|R0lGOD|UklGR|[A-Za-z0-9+/]{300}")
_STRING_LITERAL = re.compile(r"""('[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*")""")
_MAX_PATH_LENGTH = 2000


def is_null(value: Any) -> bool:
    """Return whether `value` is None, an empty string, or the NaN that pandas writes for a missing value."""
    if isinstance(value, str):
        return not value
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_empty(value: Any) -> bool:
    """Return whether `value` is null or an empty container."""
    return is_null(value) or (isinstance(value, str | list | dict) and value in ("[]", [], {}))


def to_text(value: Any) -> str:
    """Return a string verbatim, a number or a date as a CSV file stores it, and an object or a list as JSON."""
    if isinstance(value, dict | list | tuple):
        return json.dumps(value, ensure_ascii=False, default=_to_json_value)
    if isinstance(value, date):  # pandas stores a day as its midnight
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, str | int | float | Decimal):
        return str(value)
    if isinstance(value, InputError):  # a JSON object with a duplicate key
        raise value
    raise InputError(f"Cannot convert {format_value(value)} to text. Use a string, a number, a list or an object.")


def _to_json_value(value: Any) -> float | str:
    return float(value) if isinstance(value, Decimal) else to_text(value)


def to_list(value: Any) -> list[Any]:
    """Return the list that `value` is or serializes, or else a list that contains `value`."""
    value = parse_container(value)
    return value if isinstance(value, list) else [value]


def parse_container(value: Any) -> Any:
    """Parse a list or a dictionary that JSON, Python or NumPy serialized. Any other value is returned unchanged."""
    if not (isinstance(value, str) and value[:1] + value[-1:] in ("[]", "{}")):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    segments = _STRING_LITERAL.split(value)
    for index in range(0, len(segments), 2):  # the segments outside string literals
        if len(segments) > 1 and re.fullmatch(r"\s+\.\.\.\s+", segments[index]):
            raise InputError(f"The list {value[:60]!r} was truncated when it was saved. Save the rows as JSONL.")
        # NumPy wraps nested arrays in `array(...)`, and separates items with spaces.
        segment = re.sub(r"array\(|(?:,\s*dtype=\w+)?\)", "", segments[index])
        segments[index] = "," if segment.isspace() else re.sub(r"(?<=[\]}\d.])\s+(?=[\[{\d-])", ", ", segment)
    with suppress(SyntaxError, TypeError, ValueError, RecursionError, MemoryError):
        container = ast.literal_eval("".join(segments))
        if isinstance(container, list | dict):
            return container
    return value


def is_media_feature(value: Any) -> bool:
    """Return whether `value` is an undecoded `Image`, `Video` or `Audio` feature of `datasets`."""
    return isinstance(value, dict) and "bytes" in value and value.keys() <= {"bytes", "path"}


def is_base64(value: Any) -> bool:
    return isinstance(value, str) and len(value) > 60 and bool(_BASE64.match(value)) and "." not in value


def is_embedded(value: Any) -> bool:
    """Return whether `value` contains media data, as opposed to a path or a URL."""
    if isinstance(value, str):
        return value.startswith("data:") or is_base64(value)
    return isinstance(value, bytes | Image) or is_media_feature(value)


def is_web_url(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(URL_PREFIXES)


def matches_any_path(value: Any, media: list[Any]) -> bool:
    """Return whether `value` is the path of an item of `media`, with more or fewer leading directories."""
    paths = [f"/{item}" for item in media if not is_embedded(item)]
    return any(path.endswith(f"/{value}") or f"/{value}".endswith(path) for path in paths)


def get_media_type(value: Any) -> str | None:
    """Return "image", "video" or "other" for embedded media or a media file's name, and None for any other value."""
    if is_media_feature(value):
        return get_media_type(value.get("path")) or "image"
    if isinstance(value, str) and (match := _DATA_URL.match(value)):
        return match[1] if match[1] in ("image", "video") else "other"
    if is_embedded(value):
        return "image"
    if not isinstance(value, str | Path):
        return None
    text = str(value).strip()
    match = _SUFFIX.search(text) if len(text) < _MAX_PATH_LENGTH and "\n" not in text else None
    return _MEDIA_TYPES.get(match[1].lower()) if match else None


def format_value(value: Any) -> str:
    """Return `repr(value)`, truncated for an error message."""
    text = repr(value[:61] if isinstance(value, str | bytes | list) else value)
    return text if len(text) <= 64 else f"{text[:60]}..."
