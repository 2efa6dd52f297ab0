"""UVU's image processor."""

import math
from typing import Any

from pixelvl_core.errors import InputError
from pixelvl_core.processing.image_processor import ViewImageProcessor, ViewKwargs, get_longest_edge
from pixelvl_core.processing.view_layout import Size, ViewLayout, compute_square_layout, get_tiling
from pixelvl_core.storage.bundling import PrivateHubMixin


class UVUImageProcessorKwargs(ViewKwargs, total=False):  # type: ignore[call-arg]
    """The settings of `UVUImageProcessor`, in addition to those of `ViewKwargs`.

    Args:
        min_image_tokens (`int`, *optional*, defaults to 64):
            A smaller image is scaled up to about this many tokens.
        max_image_tokens (`int`, *optional*, defaults to 256):
            The maximum number of tokens per view. It takes precedence over `min_image_tokens`.
        keep_aspect_ratio (`bool`, *optional*, defaults to `True`):
            If `False`, every view is the largest square within `max_image_tokens`.
        size (`dict[str, int]`, *optional*):
            `{"longest_edge": n}`, the length to which the longer side is scaled before the image is split or made
            square. It defaults to four tiles when splitting. Otherwise this step is skipped by default.
    """

    min_image_tokens: int
    max_image_tokens: int
    keep_aspect_ratio: bool


class UVUImageProcessor(PrivateHubMixin, ViewImageProcessor):
    """Converts images to `pixel_values` and `image_grid_thw`.

    Args:
        **kwargs: The settings in `UVUImageProcessorKwargs`. A call can override each of them.
    """

    valid_kwargs = UVUImageProcessorKwargs
    model_input_names = ["pixel_values", "image_grid_thw"]

    patch_size = 16
    merge_size = 2
    min_image_tokens = 64
    max_image_tokens = 256
    keep_aspect_ratio = True
    do_image_splitting = False
    do_upscale = True

    def get_layout(self, size: Size, /, **kwargs: Any) -> ViewLayout:
        settings = self._merge_and_standardize_kwargs(**kwargs)
        longest_edge = get_longest_edge(settings["size"], "Set max_image_tokens instead.")
        max_tokens = settings["max_image_tokens"]
        if max_tokens < 1:
            raise InputError(f"max_image_tokens is {max_tokens}. Use 1 or more.")
        token_size = settings["patch_size"] * settings["merge_size"]
        tiling = get_tiling(settings)
        if settings["keep_aspect_ratio"] and tiling is None:
            return ViewLayout(compute_native_grid(size, token_size, settings["min_image_tokens"], max_tokens))
        return compute_square_layout(size, math.isqrt(max_tokens), token_size, longest_edge, tiling)


def compute_native_grid(size: Size, token_size: int, min_tokens: int, max_tokens: int) -> Size:
    """Find the token grid that is closest to an image's original size and aspect ratio.

    Args:
        size: The image's (height, width).
        token_size: The side of a token, in pixels.
        min_tokens: The approximate minimum number of tokens.
        max_tokens: The maximum number of tokens.

    Returns:
        The grid's (rows, cols).
    """
    height, width = size
    token_count = min(max(height * width / token_size**2, min_tokens), max_tokens)
    exact_rows = math.sqrt(token_count * height / width)
    exact_cols = token_count / exact_rows
    candidates = []
    for rows in (math.floor(exact_rows), math.ceil(exact_rows)):
        rows = min(max(1, rows), max_tokens)
        for cols in (math.floor(exact_cols), math.ceil(exact_cols)):
            candidates.append((rows, min(max(1, cols), max_tokens // rows)))

    def compute_distortion(grid: Size) -> float:
        return math.log(grid[0] / exact_rows) ** 2 + math.log(grid[1] / exact_cols) ** 2

    return min(sorted(candidates), key=compute_distortion)
