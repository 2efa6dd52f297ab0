"""Loads a video from any supported source as evenly spaced frames."""

import io
import mimetypes
import os
from typing import Any, BinaryIO

from PIL import Image

from pixelvl_core.errors import InputError
from pixelvl_core.media.image_loading import fetch_url, is_url, load_image
from pixelvl_core.video.decoding import decode_frames, sample_frame_indices

DEFAULT_FRAME_COUNT = 16


def flatten_videos(videos: Any) -> list[Any]:
    """Flatten nested lists of videos. A video is a path, a URL, bytes, a 4-D array or a list of frames."""
    if not isinstance(videos, list | tuple) and getattr(videos, "ndim", 0) < 5:
        return [videos]
    if is_frame_list(videos):
        return [videos]
    return [clip for video in videos for clip in flatten_videos(video)]


def is_frame_list(items: Any) -> bool:
    """Return whether `items` is a non-empty sequence of still images, which counts as one video."""
    return len(items) > 0 and all(map(_is_frame, items))


def load_frames(video: Any, max_frames: int | None, fps: float | None = None) -> list[Image.Image]:
    """Load evenly spaced frames, from the first to the last, without repeating any.

    Args:
        video: A path, a URL, encoded bytes, a 4-D array or a list of frames.
        max_frames: The maximum number of frames, or `None` for all.
        fps: The maximum number of frames per second of video. Requires a video file.

    Returns:
        The frames, as upright RGB images.
    """
    if (max_frames is not None and max_frames < 1) or (fps is not None and fps <= 0):
        raise InputError(f"num_frames is {max_frames} and fps is {fps}. Use numbers above 0.")
    if isinstance(video, str | os.PathLike | bytes):
        return _read_video_file(video, max_frames, fps)
    if fps is not None:
        raise InputError("fps needs a video file, since a list of frames has no frame rate. Use num_frames.")
    is_sequence = isinstance(video, list | tuple) or getattr(video, "ndim", 0) == 4
    if not (is_sequence and len(video)):
        raise InputError(f"Cannot read {str(video)[:80]} as a video. Pass a path, a list of frames or a 4-D array.")
    first_frame = load_image(video[0])
    indices = sample_frame_indices(len(video), max_frames, first_frame.width * first_frame.height)
    return [first_frame, *(load_image(video[index]) for index in indices[1:])]


def _is_frame(item: object) -> bool:
    if isinstance(item, str | os.PathLike):
        mime_type = mimetypes.guess_type(item)[0] or ""
        is_still_image = mime_type.startswith("image/") and mime_type != "image/gif"
        return is_still_image or os.fspath(item).lower().endswith(".webp")
    return isinstance(item, Image.Image) or getattr(item, "ndim", 0) in (2, 3)


def _read_video_file(
    video: str | os.PathLike[str] | bytes, max_frames: int | None, fps: float | None
) -> list[Image.Image]:
    try:
        import av
    except ImportError:
        raise InputError(
            "Video files need PyAV, PixelVL's extra `video`: pip install av. Or pass the frames."
        ) from None
    name = "<bytes>" if isinstance(video, bytes) else repr(os.fspath(video)[:300])
    try:
        with _open_video_file(video) as file:
            return [load_image(frame) for frame in decode_frames(av, file, max_frames, fps)]
    except FileNotFoundError:
        raise InputError(f"Video {name} does not exist. Check the path.") from None
    except InputError as error:
        raise InputError(f"Video {name}: {error}") from error
    except (av.FFmpegError, OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read video {name} ({cause}). Replace or remove it.") from error


def _open_video_file(video: str | os.PathLike[str] | bytes) -> BinaryIO:
    if is_url(video):
        return io.BytesIO(fetch_url(video))
    return io.BytesIO(video) if isinstance(video, bytes) else open(video, "rb")
