"""Keys that identify media, and conversations that share a prefix with media."""

import hashlib
from pathlib import Path
from typing import Any

from PIL import Image

from pixelvl.data.conversations import Conversation
from pixelvl_core.media.image_loading import load_image


def compute_prefix_key(conversation: Conversation) -> str:
    """Equal for conversations that are the same up to their last image or video. Those belong in one batch."""
    parts = [(message["role"], part) for message in conversation for part in message["content"]]
    last = max((index for index, (_, part) in enumerate(parts) if part["type"] != "text"), default=-1)
    return compute_content_key([(role, part["type"], part[part["type"]]) for role, part in parts[: last + 1]])


def compute_content_key(item: Any) -> str:
    """Equal for equal texts, paths, bytes or images, and for lists of them."""
    if isinstance(item, list | tuple):
        item = " ".join(map(compute_content_key, item))
    elif isinstance(item, Image.Image):
        item = str(item.size).encode() + load_image(item).tobytes()
    return hashlib.sha256(ascii(item).encode() if isinstance(item, str | Path) else item).hexdigest()
