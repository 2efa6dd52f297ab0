"""Decodes selected frames of a video file, skipping the other frames where the format allows it."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from pixelvl_core.media.limits import MAX_PIXELS, check_video_size

# PyAV's objects are typed `Any`: an import of `av`, even under TYPE_CHECKING, would make every checkpoint require it.
# These containers store an index and each frame's timestamp, so seeking is exact.
_SEEKABLE_FORMATS = ("mov,", "matroska")


def sample_frame_indices(frame_count: int, max_frames: int | None, pixels_per_frame: int = 0) -> list[int]:
    """Return up to `max_frames` evenly spaced indices from 0 to `frame_count - 1`, after checking the size limits."""
    sample_count = min(frame_count, max_frames or frame_count)
    check_video_size(sample_count, pixels_per_frame)
    return np.linspace(0, frame_count - 1, sample_count).round().astype(int).tolist()


def decode_frames(av: ModuleType, file: BinaryIO, max_frames: int | None, fps: float | None) -> list[Image.Image]:
    """Decode evenly spaced frames of a video file.

    Args:
        av: The PyAV module, which the caller imports.
        file: The seekable video file.
        max_frames: The maximum number of frames.
        fps: The maximum number of frames per second of video.

    Returns:
        The frames, rotated upright.
    """
    with _open_video_stream(av, file) as (container, stream):
        pixels_per_frame = stream.width * stream.height
        is_seekable = container.format.name.startswith(_SEEKABLE_FORMATS)
        if pixels_per_frame > MAX_PIXELS:
            raise ValueError(f"its frames have over {MAX_PIXELS:,} pixels")
        # Count packets: WebM stores no frame count, and that of a trimmed MP4 includes discarded frames.
        packets = [
            (packet.pts, packet.is_keyframe)
            for packet in container.demux(stream)
            if packet.size > 0 and not packet.is_discard
        ]
        if fps is not None:
            frames_at_fps = math.ceil(len(packets) * fps / (stream.average_rate or stream.guessed_rate))
            max_frames = min(max_frames or len(packets), frames_at_fps)
    indices = sample_frame_indices(len(packets), max_frames, pixels_per_frame)
    timestamps = sorted({timestamp for timestamp, _ in packets if timestamp is not None})
    if is_seekable and 0 < len(timestamps) == len(packets):
        keyframe_timestamps = sorted(timestamp for timestamp, is_keyframe in packets if is_keyframe)
        selected_timestamps = [timestamps[index] for index in indices]
        # A file with inconsistent timestamps falls back to sequential decoding.
        with suppress(LookupError), _open_video_stream(av, file) as (container, stream):
            return list(_seek_frames(container, stream, selected_timestamps, keyframe_timestamps))
    with _open_video_stream(av, file) as (container, stream):
        index_set = set(indices)
        frames = [
            _to_upright_image(frame) for index, frame in enumerate(container.decode(stream)) if index in index_set
        ]
    if not frames:
        raise ValueError("it has no frames")
    return frames


def _seek_frames(
    container: Any, stream: Any, timestamps: list[int], keyframe_timestamps: list[int]
) -> Iterator[Image.Image]:
    """Yield the frame at each of `timestamps`. Raise `LookupError` if no frame has that exact timestamp."""

    def decode_packets() -> Iterator[Any]:
        for packet in container.demux(stream):
            # Skip frames that are neither selected nor referenced by other frames.
            is_selected = packet.pts is None or packet.pts in timestamps
            stream.codec_context.skip_frame = "DEFAULT" if is_selected else "NONREF"
            yield from packet.decode()

    frames = decode_packets()
    previous_keyframe_count = 0
    for timestamp in timestamps:
        keyframe_count = bisect_right(keyframe_timestamps, timestamp)
        if keyframe_count > max(previous_keyframe_count, 1):
            container.seek(keyframe_timestamps[keyframe_count - 1], stream=stream)
            frames = decode_packets()
        previous_keyframe_count = keyframe_count
        frame = next((frame for frame in frames if frame.pts is None or frame.pts >= timestamp), None)
        if frame is None or frame.pts != timestamp:
            raise LookupError
        yield _to_upright_image(frame)


@contextmanager
def _open_video_stream(av: ModuleType, file: BinaryIO) -> Iterator[tuple[Any, Any]]:
    """Yield the container and its first video stream."""
    file.seek(0)
    # With a file object and no allowed protocol, a playlist named as a video cannot make FFmpeg open other resources.
    with av.open(file, "r", container_options={"protocol_whitelist": "none"}) as container:
        if not container.streams.video:
            raise ValueError("it has no video stream")
        container.streams.video[0].thread_type = "AUTO"
        yield container, container.streams.video[0]


def _to_upright_image(frame: Any) -> Image.Image:
    image = Image.fromarray(frame.to_ndarray(format="rgb24")).rotate(frame.rotation, expand=True)
    if frame.time is not None:
        image.info["seconds"] = frame.time
    return image
