"""Any-resolution tiling. The processor and the model both derive their token counts from these functions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from transformers.image_processing_utils import select_best_resolution

from pixelvl_core.processing.view_layout import Size, ViewLayout

Window = tuple[slice, slice]


@dataclass(frozen=True, kw_only=True)
class CanvasLayout(ViewLayout):
    """A single view: the resized image, centered on a black canvas.

    Args:
        canvas: The canvas's (height, width), each a multiple of the tile size.
        window: The rows and columns of the canvas's patches that become tokens.
    """

    canvas: Size
    window: Window


def get_grid_pinpoints(tile_size: int, max_tiles: int) -> list[list[int]]:
    """Return the [height, width] of every canvas with at most `max_tiles` tiles."""
    return [
        [tile_size * rows, tile_size * cols]
        for rows in range(1, max_tiles + 1)
        for cols in range(1, max_tiles // rows + 1)
    ]


def compute_canvas_layout(
    size: Size, canvases: Sequence[Sequence[int]], patch_size: int, max_patches: int | None, has_newlines: bool
) -> CanvasLayout:
    """Select the best canvas for an image, and fit the image to it without changing its aspect ratio.

    Args:
        size: The image's (height, width).
        canvases: The [height, width] of the candidate canvases.
        patch_size: The side of a patch, in pixels.
        max_patches: The configuration's `max_grid_patches`.
        has_newlines: Whether a newline token follows each row.

    Returns:
        The image's layout.
    """
    height, width = select_best_resolution(size, canvases)
    height_scale, width_scale = height / size[0], width / size[1]
    if width_scale < height_scale:
        fitted_size = (min(math.ceil(size[0] * width_scale), height), width)
    else:
        fitted_size = (height, min(math.ceil(size[1] * height_scale), width))
    window = get_unpadded_window(size, (height // patch_size, width // patch_size))
    grid = get_token_grid(window, max_patches)
    return CanvasLayout(
        grid, resize_steps=(fitted_size,), has_newlines=has_newlines, canvas=(height, width), window=window
    )


def get_unpadded_window(size: Size, grid: Size) -> Window:
    """Return the rows and columns of a canvas's patch `grid` that an image of `size` covers, at least one of each."""
    height, width = size
    rows, cols = grid

    def get_centered_slice(length: int, covered_length: float) -> slice:
        margin = (length - max(1, int(round(covered_length, 7)))) // 2
        return slice(margin, length - margin)

    if width / height > cols / rows:
        return get_centered_slice(rows, height * cols / width), slice(0, cols)
    return slice(0, rows), get_centered_slice(cols, width * rows / height)


def get_token_grid(window: Window, max_patches: int | None) -> Size:
    """Return the (rows, cols) of tokens for `window`, scaled down if it has over 1.21 times `max_patches` patches."""
    rows, cols = (side.stop - side.start for side in window)
    ratio = math.sqrt(rows * cols / max_patches) if max_patches else 1
    if ratio <= 1.1:
        return rows, cols
    return max(1, int(rows // ratio)), max(1, int(cols // ratio))
