"""Input size limits. Each is checked before the work that it bounds."""

from pixelvl_core.errors import InputError

MAX_PIXELS = 120_000_000  # per image or frame
MAX_IMAGES = 1024  # images per prompt, and frames sampled per video
MAX_CLIP_PIXELS = 4_000_000_000  # summed over the frames sampled from one video
MAX_CHARACTERS = 4_000_000


def check_prompt_size(character_count: int, image_count: int) -> None:
    """Raise `InputError` if a prompt exceeds `MAX_CHARACTERS` or `MAX_IMAGES`."""
    if character_count > MAX_CHARACTERS:
        raise InputError(f"The text has {character_count:,} characters, and the limit is {MAX_CHARACTERS:,}. Split it.")
    if image_count > MAX_IMAGES:
        raise InputError(
            f"There are {image_count:,} images, and the limit for one prompt is {MAX_IMAGES:,}. Use fewer."
        )


def check_video_size(frame_count: int, pixels_per_frame: int = 0) -> None:
    """Raise `InputError` if the frames sampled from a video exceed `MAX_IMAGES` or `MAX_CLIP_PIXELS`."""
    max_frames = min(MAX_IMAGES, MAX_CLIP_PIXELS // max(pixels_per_frame, 1))
    if frame_count > max_frames:
        raise InputError(
            f"Cannot sample {frame_count:,} frames of a video: its limit is {max_frames:,}. Use a lower num_frames."
        )
