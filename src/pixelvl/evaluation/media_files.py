"""Gives each sample's images and videos a path that opens."""

import base64
import io
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from pixelvl.data.examples import Conversation
from pixelvl.evaluation.inference_runner import get_media_items
from pixelvl.evaluation.results import Sample
from pixelvl.generation.shared_prefixes import compute_content_key
from pixelvl_core.media.image_loading import load_image

MEDIA_DIRECTORY = "media"


def set_media_paths(
    samples: Sequence[Sample], read_prompt: Callable[[int], Conversation], directory: Path, final_directory: Path
) -> None:
    """Set each sample's `media` to absolute paths. Media that a dataset embeds are saved as files.

    Args:
        samples: The answered samples.
        read_prompt: Returns the conversation for a row's index.
        directory: Receives the files, in a subdirectory.
        final_directory: The path that `directory` will have.
    """
    for sample in samples:
        media_items = get_media_items(read_prompt(sample["row"] - 1))
        files = [file for item in media_items for file in (item if isinstance(item, list) else [item])]
        paths = [file if isinstance(file, Path) else final_directory / _save_media(file, directory) for file in files]
        sample["media"] = [os.path.abspath(path) for path in paths]


def _save_media(item: Any, directory: Path) -> Path:
    """Save bytes, a data URL or a PIL image under its hash, and return the path relative to `directory`."""
    content, suffix = item, ".mp4"  # players detect a video's container from its content
    if isinstance(item, str):
        content = base64.b64decode(item.partition(",")[2] + "==")
    elif isinstance(item, Image.Image):
        load_image(item).save(buffer := io.BytesIO(), "png", compress_level=1)
        content = buffer.getvalue()
    with suppress(OSError), Image.open(io.BytesIO(content)) as image:
        suffix = f".{str(image.format).lower()}"
    path = Path(MEDIA_DIRECTORY, compute_content_key(item)[:12] + suffix)
    (directory / MEDIA_DIRECTORY).mkdir(exist_ok=True)
    (directory / path).write_bytes(content)
    return path
