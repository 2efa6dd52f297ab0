"""Decodes a conversation's media for a model, and counts its tokens."""

import io
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

from PIL import ExifTags, Image

from pixelvl.data.anchor_prompts import LONG_PROMPT, add_anchor_prompt
from pixelvl.data.conversations import Conversation, check_conversation_size, get_parts, is_unlabelled
from pixelvl.data.media import TimedFrames
from pixelvl.models.chat.thinking import require_trainable_reasoning
from pixelvl.models.families import get_processor_family
from pixelvl.models.families.base import Expansions, Family
from pixelvl.models.image_options import count_views_and_tokens
from pixelvl.models.messages import REASONING_FIELD
from pixelvl_core.errors import InputError
from pixelvl_core.media.image_loading import load_image
from pixelvl_core.media.limits import MAX_PIXELS
from pixelvl_core.pretrained.chat_format import TOKENIZER_LOCK
from pixelvl_core.processing.view_layout import Size
from pixelvl_core.video.loading import DEFAULT_FRAME_COUNT

_MARKUP_PATTERN = re.compile(r"<[/|\w]")  # such as a reasoning block, which a template may rewrite
_BOUNDARY_TOKENS = 4  # per message, since its text may split a token of the template


class RowSize(NamedTuple):
    """The counts and checksums of one row."""

    tokens: int  # words, without a processor
    images: int
    videos: int
    text_checksum: int  # with `media_checksum`, detects changed data on resume
    media_checksum: int
    views: tuple[tuple[int, int], ...] = ()  # each image's number of views, and of tokens
    unlabelled: bool = False
    checksums: tuple[int, ...] = ()  # of each image, and of each video's frames together

    @classmethod
    def from_json(cls, values: list[Any]) -> Self:
        *counts, views, unlabelled, checksums = values
        return cls._make((*counts, tuple(map(tuple, views)), unlabelled, tuple(checksums)))


class ImageMetadata(NamedTuple):
    """An image's upright `(height, width)`, and the CRC-32 of its content."""

    size: Size
    checksum: int

    def __repr__(self) -> str:
        """`unfinished_run.json` stores a checksum of this text, so it must not change."""
        return f"ImageFacts(size={self.size!r}, checksum={self.checksum})"


@dataclass(frozen=True)
class RowReader:
    """Decodes and measures conversations for one processor.

    Args:
        processor: The model's processor. With None, `measure_row` counts words instead of tokens.
        num_frames: The number of frames to sample from a video.
        frames_as_images: Whether a video becomes a list of images. It always does without a video processor.
        anchor_tokens: The length of the answer that is reserved for a row of images alone.
        exact_count_threshold: If an upper bound on a row's tokens is at most this, `measure_row` returns the
            bound and skips tokenization.
    """

    processor: Any
    num_frames: int | None = None
    frames_as_images: bool = False
    anchor_tokens: int = 0
    exact_count_threshold: int = 0
    _layouts: dict[Any, Any] = field(default_factory=dict, repr=False, compare=False)
    _expansions: dict[Any, Expansions] = field(default_factory=dict, repr=False, compare=False)
    _tokens_by_shape: dict[Any, int] = field(default_factory=dict, repr=False, compare=False)

    @cached_property
    def family(self) -> Family:
        return get_processor_family(self.processor)

    def decode_media(self, conversation: Conversation) -> Conversation:
        """Return `conversation` with every image and frame decoded, upright and composited on white."""
        conversation = self.decode_videos(conversation)
        return [turn | {"content": [_load_image_part(part) for part in turn["content"]]} for turn in conversation]

    def decode_videos(self, conversation: Conversation) -> Conversation:
        """Return `conversation` with each video replaced by its sampled frames."""
        video_processor = None if self.frames_as_images else getattr(self.processor, "video_processor", None)

        def decode_part(part: dict[str, Any]) -> list[dict[str, Any]]:
            if part["type"] != "video":
                return [part]
            video = TimedFrames(part["video"], part["fps"]) if "fps" in part else part["video"]
            frames = self.family.load_video(
                self.processor, video, self.num_frames or (None if video_processor else DEFAULT_FRAME_COUNT)
            )
            if video_processor:
                return [{"type": "video", "video": frames}]
            return [{"type": "image", "image": frame} for frame in frames]

        check_conversation_size(conversation)
        if not get_parts(conversation, "video"):
            return conversation
        decoded = [
            turn | {"content": [new for part in turn["content"] for new in decode_part(part)]} for turn in conversation
        ]
        check_conversation_size(decoded)
        return decoded

    def measure_row(
        self, conversation: Conversation, get_metadata: Callable[[Any], ImageMetadata] | None = None
    ) -> RowSize:
        """Measure a row. Its media is decoded, which proves it readable, but not resized.

        Args:
            conversation: The row's messages.
            get_metadata: Replaces `read_image_metadata` for images, such as with a cache lookup.

        Returns:
            The row's counts and checksums.
        """
        get_metadata = get_metadata or read_image_metadata
        images, videos = (len(get_parts(conversation, media_type)) for media_type in ("image", "video"))
        texts = [part["text"] for part in get_parts(conversation, "text")]
        if unlabelled := is_unlabelled(conversation):
            conversation = add_anchor_prompt(conversation, 0, 0, LONG_PROMPT)
        conversation, processor = self.decode_videos(conversation), self.processor
        image_metadata = [get_metadata(part["image"]) for part in get_parts(conversation)]
        clips = [[*map(read_image_metadata, part["video"])] for part in get_parts(conversation, "video")]
        media = [*image_metadata, *(frame for clip in clips for frame in clip)]
        checksums = (
            *(image.checksum for image in image_metadata),
            *(zlib.crc32(repr(clip).encode()) for clip in clips),
        )
        counts = (images, videos, zlib.crc32(repr(texts).encode()), zlib.crc32(repr(media).encode()))
        if processor is None:
            return RowSize(sum(len(text.split()) for text in texts), *counts, (), unlabelled, checksums)
        require_trainable_reasoning(processor, conversation)
        sizes = [image.size for image in image_metadata]
        layout = self._get_layout(sizes)
        count_tokens = self._count_tokens if videos or unlabelled else self._estimate_tokens
        tokens = count_tokens(conversation, sizes, layout) + unlabelled * self.anchor_tokens
        return RowSize(tokens, *counts, layout[0], unlabelled, checksums)

    def _get_layout(self, sizes: list[Size]) -> Any:
        """Return the images' view and token counts, followed by each image's tile grid."""
        if (key := tuple(sizes)) not in self._layouts:
            try:
                views = tuple(count_views_and_tokens(self.processor, sizes))
            except ValueError as error:  # such as an aspect ratio that Qwen does not support
                raise InputError(f"The model's processor refuses an image: {error}") from error
            self._layouts[key] = (views, *(self.family.get_tile_grid(self.processor, size) for size in sizes))
        return self._layouts[key]

    def _estimate_tokens(self, conversation: Conversation, sizes: list[Size], layout: Any) -> int:
        """Return an upper bound on the token count if it is within `exact_count_threshold`, or else the exact count.

        Text has no more tokens than bytes, and the template adds a fixed number for each sequence of roles and parts.
        """
        text = "".join(part["text"] for part in get_parts(conversation, "text"))
        if (
            not self.exact_count_threshold
            or _MARKUP_PATTERN.search(text)
            or any(REASONING_FIELD in turn for turn in conversation)
        ):
            return self._count_tokens(conversation, sizes, layout)
        shape = (layout, *((turn["role"], *(part["type"] for part in turn["content"])) for turn in conversation))
        if shape not in self._tokens_by_shape:  # this also checks that the template accepts the shape
            placeholder = [turn | {"content": [*map(_replace_text, turn["content"])]} for turn in conversation]
            self._tokens_by_shape[shape] = self._count_tokens(placeholder, sizes, layout)
        sequence_count = sum(turn["role"] == "assistant" for turn in conversation)  # at most
        bound = self._tokens_by_shape[shape] + sequence_count * (
            len(text.encode()) + _BOUNDARY_TOKENS * len(conversation)
        )
        return bound if bound <= self.exact_count_threshold else self._count_tokens(conversation, sizes, layout)

    def _count_tokens(self, conversation: Conversation, sizes: list[Size], layout: Any) -> int:
        """Count exactly. A stock processor runs once for each layout of images, whose marker expansions are cached."""
        frames = [len(part["video"]) for part in get_parts(conversation, "video")]
        expansions = self.family.compute_expansions(self.processor, sizes, frames) or (
            None if frames else self._expansions.get(layout)
        )
        if expansions and (token_count := self.family.count_training_tokens(self.processor, conversation, expansions)):
            return token_count
        with TOKENIZER_LOCK:
            sequences = self.family.encode_answers(self.processor, self.decode_media(conversation))
        if sequences[-1].expansions and not frames:
            self._expansions[layout] = sequences[-1].expansions
        return sum(sequence.inputs["input_ids"].shape[1] for sequence in sequences)


def _replace_text(part: dict[str, Any]) -> dict[str, Any]:
    return part | {"text": "A"} if part["type"] == "text" else part


def _load_image_part(part: dict[str, Any]) -> dict[str, Any]:
    return part | {"image": load_image(part["image"])} if part["type"] == "image" else part


def read_image_metadata(image: Any) -> ImageMetadata:
    """Return the metadata of `image`, which is anything that `load_image` takes."""
    if isinstance(image, Path) and image.is_file():
        status = image.stat()
        return _read_file_metadata(image.absolute(), status.st_mtime_ns, status.st_size)
    if isinstance(image, bytes):
        return decode_image_metadata(image, image)
    loaded = load_image(image)
    return ImageMetadata(loaded.size[::-1], zlib.crc32(loaded.tobytes()))


@lru_cache(maxsize=1 << 16)
def _read_file_metadata(file: Path, *version: int) -> ImageMetadata:
    """Cached, since many rows may share an image. `version` is only part of the cache key."""
    return decode_image_metadata(file.read_bytes(), file)


def decode_image_metadata(content: bytes, source: Any) -> ImageMetadata:
    """Return the metadata of the image file `source`, whose bytes are `content`.

    A JPEG is decoded in greyscale at an eighth of its size, which still reads all of its data.
    """
    with suppress(OSError, SyntaxError, ValueError, Image.DecompressionBombError):  # `load_image` names the cause
        image = Image.open(io.BytesIO(content), formats=["JPEG"])
        if (size := image.size)[0] * size[1] <= MAX_PIXELS:
            image.draft("L", (1, 1))
            image.load()
            is_transposed = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return ImageMetadata(size if is_transposed else size[::-1], zlib.crc32(content))
    return ImageMetadata(load_image(source).size[::-1], zlib.crc32(content))
