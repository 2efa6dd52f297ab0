"""Bounds the memory that the decoded images and videos of one conversation take."""

import math
from typing import Any

from PIL import Image

from pixelvl.data.conversations import Conversation, get_parts
from pixelvl.data.row_sizes import RowReader


def decode_within_budget(reader: RowReader, conversation: Conversation, max_pixels: int) -> Conversation:
    """Decode the images and videos one at a time, and scale down each that exceeds an equal share of `max_pixels`.

    Args:
        reader: Decodes media for the model.
        conversation: Messages whose images and videos are paths, bytes or PIL images.
        max_pixels: The limit for all images and frames together.

    Returns:
        The messages with PIL images.
    """
    media_count = len(get_parts(conversation, "image")) + len(get_parts(conversation, "video"))

    def decode_part(part: dict[str, Any]) -> list[dict[str, Any]]:
        """A video becomes several image parts for a model without a video processor."""
        if part["type"] == "text":
            return [part]
        parts = reader.decode_media([{"role": "user", "content": [part]}])[0]["content"]
        return [_scale_part(decoded_part, max_pixels / media_count / len(parts)) for decoded_part in parts]

    return [
        message | {"content": [decoded_part for part in message["content"] for decoded_part in decode_part(part)]}
        for message in conversation
    ]


def _scale_part(part: dict[str, Any], max_pixels: float) -> dict[str, Any]:
    if part["type"] == "image":
        return part | {"image": _scale_image(part["image"], max_pixels)}
    return part | {"video": [_scale_image(frame, max_pixels / len(part["video"])) for frame in part["video"]]}


def _scale_image(image: Image.Image, max_pixels: float) -> Image.Image:
    scale = math.sqrt(max_pixels / (image.width * image.height))
    if scale >= 1:
        return image
    size = (max(1, int(image.width * scale)), max(1, int(image.height * scale)))
    return image.resize(size, Image.Resampling.BICUBIC, reducing_gap=2)
