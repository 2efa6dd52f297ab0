"""The resizing and tiling of an image. The image processors and all token counts derive from these functions."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from pixelvl_core.errors import require_positive

Size = tuple[int, int]  # height, width
_DEFAULT_TILES_PER_EDGE = 4


class Tiling(NamedTuple):
    """The image processor's settings for splitting an image."""

    max_tiles: int | None
    do_upscale: bool


def get_tiling(settings: dict[str, Any]) -> Tiling | None:
    """Return the tiling in an image processor's `settings`, or `None` if `do_image_splitting` is off."""
    if not settings["do_image_splitting"]:
        return None
    max_tiles = settings["max_tiles"]
    return Tiling(None if max_tiles is None else require_positive("max_tiles", max_tiles), settings["do_upscale"])


@dataclass(frozen=True)
class ViewLayout:
    """How an image becomes views: its tiles, if any, followed by the entire image.

    Args:
        grid: The (rows, cols) of every view, in tokens.
        tiles: The (rows, cols) of tiles, or (0, 0) if the image is not split.
        resize_steps: The sizes to which the image is resized, in order, before it is split.
        has_newlines: Whether a newline token follows each row of a view.
    """

    grid: Size
    tiles: Size = (0, 0)
    resize_steps: tuple[Size, ...] = ()
    has_newlines: bool = False

    @property
    def view_count(self) -> int:
        return self.tiles[0] * self.tiles[1] + 1

    @property
    def tokens_per_view(self) -> int:
        return self.grid[0] * (self.grid[1] + self.has_newlines)


def compute_square_layout(
    size: Size, tokens_per_side: int, token_size: int, longest_edge: int | None, tiling: Tiling | None
) -> ViewLayout:
    """Compute a layout of square views, as SmolVLM's processor does.

    Args:
        size: The image's (height, width).
        tokens_per_side: The side of a view, in tokens.
        token_size: The side of a token, in pixels.
        longest_edge: The length to which the longer side is scaled first. With `tiling`, it defaults to four tiles.
        tiling: The splitting settings, or `None` for a single view.

    Returns:
        The image's layout.
    """
    grid = (tokens_per_side, tokens_per_side)
    if tiling is None:
        return ViewLayout(grid, resize_steps=(scale_to_longest_edge(size, longest_edge),) if longest_edge else ())
    tile_size = tokens_per_side * token_size
    longest_edge = longest_edge or _DEFAULT_TILES_PER_EDGE * tile_size
    if not tiling.do_upscale:
        longest_edge = min(longest_edge, max(size))
    while True:
        scaled_size = scale_to_longest_edge(size, longest_edge)
        rows, cols = count_tiles(scaled_size, tile_size)
        if rows * cols <= (tiling.max_tiles or math.inf):
            break
        longest_edge = (max(rows, cols) - 1) * tile_size
    tiles = (rows, cols) if rows * cols > 1 else (0, 0)
    return ViewLayout(grid, tiles, resize_steps=(scaled_size, (rows * tile_size, cols * tile_size)))


def scale_to_longest_edge(size: Size, longest_edge: int) -> Size:
    """Scale the longer side to `longest_edge`, and round the shorter one up to an even number, as SmolVLM does."""
    shorter = longest_edge if size[0] == size[1] else _scale_shorter_side(size, longest_edge)
    return _match_orientation(size, longest_edge, max(1, shorter + shorter % 2))


def count_tiles(size: Size, tile_size: int) -> Size:
    """Return the (rows, cols) of tiles that cover an image whose longer side is scaled to a multiple of `tile_size`."""
    longer_count = math.ceil(max(size) / tile_size)
    shorter_count = math.ceil(_scale_shorter_side(size, longer_count * tile_size) / tile_size)
    return _match_orientation(size, longer_count, max(1, shorter_count))


def _scale_shorter_side(size: Size, longer: int) -> int:
    # A float ratio instead of integer arithmetic reproduces the rounding of SmolVLM's processor.
    aspect_ratio = size[1] / size[0]
    return int(longer / aspect_ratio if aspect_ratio >= 1 else longer * aspect_ratio)


def _match_orientation(size: Size, longer: int, shorter: int) -> Size:
    return (shorter, longer) if size[1] >= size[0] else (longer, shorter)
