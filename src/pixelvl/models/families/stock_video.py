"""Samples the frames of a video for a stock processor."""

import os
from collections.abc import Sequence
from typing import Any

from PIL import Image
from transformers import BaseVideoProcessor
from transformers.video_utils import VideoMetadata

from pixelvl.models.protocols import Processor
from pixelvl_core.video.loading import DEFAULT_FRAME_COUNT, load_frames

_TICKS_PER_SECOND = 1000


def sample_frames(
    processor: Processor, video: Any, num_frames: int | None, *, repeat_to_max: bool
) -> list[Image.Image]:
    """Decode a video. A file is sampled at the processor's `fps`, if it has one.

    Args:
        processor: The model's processor.
        video: Any source that `load_frames` takes.
        num_frames: The maximum number of frames. Defaults to the processor's.
        repeat_to_max: Repeat the frames of a shorter video up to that maximum.

    Returns:
        The frames, of which there are at least as many as one token covers.
    """
    video_processor = getattr(processor, "video_processor", None)
    max_frames = num_frames or get_max_frames(processor)
    fps = getattr(video_processor, "fps", None) if isinstance(video, str | os.PathLike | bytes) else None
    frames = load_frames(video, max_frames, fps)
    frame_count = max_frames if repeat_to_max else max(len(frames), getattr(video_processor, "temporal_patch_size", 1))
    return [frames[index * len(frames) // frame_count] for index in range(frame_count)]


def get_max_frames(processor: Processor) -> int:
    """Return the maximum number of frames that are sampled from a video."""
    video_processor = getattr(processor, "video_processor", None)
    return getattr(video_processor, _get_frame_limit_name(video_processor), None) or DEFAULT_FRAME_COUNT


def set_max_frames(processor: Processor, max_frames: int) -> None:
    """Store the maximum number of frames in the processor, if it takes videos."""
    if video_processor := getattr(processor, "video_processor", None):
        setattr(video_processor, _get_frame_limit_name(video_processor), max_frames)


def create_video_metadata(frames: Sequence[Image.Image]) -> VideoMetadata:
    """Return the frames' timestamps, which some prompts contain. Frames that have none are one second apart.

    A processor computes a timestamp as `index / fps`, so the indices are given in milliseconds.
    """
    timestamps = [frame.info.get("seconds", index) for index, frame in enumerate(frames)]
    ticks = [round((timestamp - timestamps[0]) * _TICKS_PER_SECOND) for timestamp in timestamps]
    total_ticks = ticks[-1] * len(ticks) // (len(ticks) - 1) if ticks[-1] else _TICKS_PER_SECOND
    duration = ticks[-1] / _TICKS_PER_SECOND
    return VideoMetadata(total_ticks, _TICKS_PER_SECOND, *frames[0].size, duration=duration, frames_indices=ticks)


def _get_frame_limit_name(video_processor: BaseVideoProcessor | None) -> str:
    """Return the attribute that limits the frames. Some processors reject `num_frames` together with `fps`."""
    samples_by_rate = getattr(video_processor, "fps", None) and not getattr(video_processor, "num_frames", None)
    return "max_frames" if samples_by_rate else "num_frames"
