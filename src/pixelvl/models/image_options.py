"""Sets and reports the processor options that determine the number of views and tokens of an image."""

from collections.abc import Iterable
from statistics import fmean
from typing import Any

from pixelvl.models.families import get_processor_family
from pixelvl.models.protocols import Processor
from pixelvl_core.errors import InputError, require_positive
from pixelvl_core.processing.view_layout import Size

IMAGE_OPTIONS = ("do_image_splitting", "max_tiles", "do_upscale", "max_image_tokens")
DEFAULT_MAX_TOKENS = 4096  # of an image or a video in training
_EXAMPLE_SIZES = ((480, 640), (3000, 3000))


def set_image_options(
    processor: Processor,
    do_image_splitting: bool | None = None,
    max_tiles: int | None = None,
    do_upscale: bool | None = None,
    max_image_tokens: int | None = None,
) -> None:
    """Store image options in a processor of any family. An option that is None keeps the processor's setting.

    Args:
        processor: The processor to modify.
        do_image_splitting: Whether a large image is split into tiles.
        max_tiles: The maximum number of tiles. It enables splitting.
        do_upscale: Whether a small image is enlarged before it is tiled. It enables splitting.
        max_image_tokens: The maximum number of tokens of an image.

    Raises:
        InputError: If the options conflict, or the processor does not support one of them.
    """
    tiling_options = {"max_tiles": max_tiles, "do_upscale": do_upscale}
    tiling_names = [name for name, value in tiling_options.items() if value is not None]
    if tiling_names:
        if do_image_splitting is False:
            raise InputError(f"{tiling_names[0]} requires image splitting, which is turned off. Drop one of the two.")
        do_image_splitting = True if hasattr(processor.image_processor, "do_image_splitting") else None
    options = tiling_options | {"do_image_splitting": do_image_splitting, "max_image_tokens": max_image_tokens}
    for name, value in options.items():
        if value is not None:
            checked_value = require_positive(name, value) if name.startswith("max_") else value
            get_processor_family(processor).set_image_option(processor, name, checked_value)


def limit_media_tokens(processor: Processor, max_image_tokens: int | None, max_video_tokens: int | None) -> None:
    """Apply a training run's token limits. One that is None becomes the lower of the processor's and the default.

    Args:
        processor: The processor to modify.
        max_image_tokens: The run's limit for an image, which `set_image_options` has already stored.
        max_video_tokens: The run's limit for a video.
    """
    family = get_processor_family(processor)
    limits = family.get_media_token_limits(processor)
    if max_image_tokens is None and limits.get("image", 0) > DEFAULT_MAX_TOKENS:
        family.set_image_option(processor, "max_image_tokens", DEFAULT_MAX_TOKENS)
    if max_video_tokens is not None or limits.get("video", 0) > DEFAULT_MAX_TOKENS:
        family.set_max_video_tokens(processor, max_video_tokens or DEFAULT_MAX_TOKENS)


def get_image_options(processor: Processor) -> dict[str, Any]:
    """Return the image processor's value of each of `IMAGE_OPTIONS`, or None if it has no such attribute."""
    return {name: getattr(processor.image_processor, name, None) for name in IMAGE_OPTIONS}


def count_views_and_tokens(processor: Processor, sizes: Iterable[Size]) -> list[tuple[int, int]]:
    """Return `(view_count, token_count)` for each (height, width), or an empty list for an unknown family."""
    sizes = list(sizes)
    return get_processor_family(processor).count_views_and_tokens(processor, sizes) if sizes else []


def summarize_views(counts: Iterable[tuple[int, int]]) -> dict[str, dict[str, float]]:
    """Aggregate the `(view_count, token_count)` of several images.

    Returns:
        The minimum, mean and maximum of `views` and of `tokens`, with the keys of results.json. Empty without images.
    """
    return {
        name: {"least": min(values), "mean": round(fmean(values), 1), "most": max(values)}
        for name, values in zip(("views", "tokens"), zip(*counts, strict=True), strict=False)
    }


def describe_image_settings(processor: Processor) -> str:
    """Describe the views and tokens of a small and a large example image."""
    summaries = (summarize_views(count_views_and_tokens(processor, [size])) for size in _EXAMPLE_SIZES)
    small, large = (describe_views(summary) for summary in summaries)
    if not small:
        return "resized by the processor's settings"
    return f"one of 640 x 480 pixels gets {small}, and one of 3,000 x 3,000 gets {large}"


def describe_views(summary: dict[str, dict[str, float]]) -> str:
    """Format a result of `summarize_views`, as in "13 to 17 views (mean 13.4) and 832 to 1,088 tokens (mean 858)"."""
    descriptions = []
    for unit, statistics in summary.items():
        minimum, maximum = statistics["least"], statistics["most"]
        if minimum != maximum:
            descriptions.append(f"{minimum:,} to {maximum:,} {unit} (mean {statistics['mean']:,g})")
        else:
            descriptions.append(f"{maximum:,} {unit.removesuffix('s') if maximum == 1 else unit}")
    return " and ".join(descriptions)
