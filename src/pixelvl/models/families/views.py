"""Maps each image token of a stock model to the pixels that it covers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate
from transformers import BaseImageProcessor

from pixelvl_core.errors import InputError
from pixelvl_core.media.patches import PATCH_SHAPE, PATCH_SIZE, to_patches

PIXEL_VALUE_NAMES = {"image": "pixel_values", "video": "pixel_values_videos"}


class View(NamedTuple):
    """An image, tile or frame that a grid of placeholders covers in row-major order.

    Attributes:
        pixels: [3, height, width], normalized as in `pixel_values`.
        row_count: The grid's height in tokens.
        column_count: Its width.
        leading_tokens: The number of placeholders before the grid that cover no pixels, such as a class token.
        row_end_tokens: The number of such placeholders after each row.
        trailing_tokens: The number of such placeholders after the grid.
    """

    pixels: Tensor
    row_count: int
    column_count: int
    leading_tokens: int = 0
    row_end_tokens: int = 0
    trailing_tokens: int = 0

    def create_patch_mask(self) -> Tensor:
        """Return whether each of the view's placeholders covers a patch."""
        row = [True] * self.column_count + [False] * self.row_end_tokens
        return torch.tensor([False] * self.leading_tokens + row * self.row_count + [False] * self.trailing_tokens)

    def extract_patches(self, media_processor: BaseImageProcessor) -> Tensor:
        """Undo the normalization of `media_processor`, and return uint8 [rows, columns, 32, 32, 3] patches."""
        pixels = self.pixels.float()
        if media_processor.do_normalize:
            std = torch.tensor(media_processor.image_std).view(-1, 1, 1)
            mean = torch.tensor(media_processor.image_mean).view(-1, 1, 1)
            pixels = pixels * std + mean
        if media_processor.do_rescale:
            pixels = pixels / media_processor.rescale_factor
        pixels = pixels.round().clamp(0, 255).byte()
        size = (self.row_count * PATCH_SIZE, self.column_count * PATCH_SIZE)
        return to_patches(interpolate(pixels[None], size, mode="bicubic", antialias=True)[0])


class PlaceholderViews(NamedTuple):
    """The views that the placeholders with `token_id` cover, and the image or video processor that produced them."""

    token_id: int
    views: list[View]
    media_processor: BaseImageProcessor


def create_square_views(pixels: Tensor, token_count: int, patch_size: int = 1, **extra_tokens: int) -> list[View]:
    """Create views with square grids.

    Args:
        pixels: [..., 3, height, width].
        token_count: The number of tokens in each grid.
        patch_size: The tower's patch size. The tower drops a margin that is narrower than this.
        **extra_tokens: The `View` fields that count placeholders without pixels.

    Returns:
        One view for each image in `pixels`.
    """
    side = round(token_count**0.5)
    height, width = (length // patch_size * patch_size for length in pixels.shape[-2:])
    images = pixels.reshape(-1, *pixels.shape[-3:])
    return [View(image[:, :height, :width], side, side, **extra_tokens) for image in images]


def create_pixel_targets(input_ids: Tensor, placeholder_views: Sequence[PlaceholderViews]) -> dict[str, Tensor]:
    """Align the patches of a sequence's views with its tokens.

    Args:
        input_ids: [length].
        placeholder_views: The views of each type of placeholder.

    Returns:
        `pixel_patches`, in the order of their tokens, and `patch_views`, [1, length], which holds the number of each
        token's view, counted from 1, or 0 for a token that covers no patch.
    """
    view_numbers = torch.zeros_like(input_ids)
    patches_by_start: dict[int, Tensor] = {}
    for token_id, views, media_processor in placeholder_views:
        masks = [view.create_patch_mask() for view in views]
        token_counts = [len(mask) for mask in masks]
        indices = (input_ids == token_id).nonzero()[:, 0]
        if len(indices) != sum(token_counts):
            raise InputError(
                f"The processor produced {len(indices)} placeholders, but pixel supervision expects "
                f"{sum(token_counts)}. Use the processor settings that the model was published with."
            )
        for view, mask, view_indices in zip(views, masks, indices.split(token_counts), strict=False):
            patches_by_start[int(view_indices[0])] = view.extract_patches(media_processor).flatten(0, 1)
            view_numbers[view_indices[mask]] = len(patches_by_start)
    no_patches = torch.empty(0, *PATCH_SHAPE, dtype=torch.uint8)
    patches = torch.cat([no_patches, *(patches_by_start[start] for start in sorted(patches_by_start))])
    return {"pixel_patches": patches, "patch_views": view_numbers[None]}
