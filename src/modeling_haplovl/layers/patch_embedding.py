"""Embeds raw patches as the vectors that replace the placeholder tokens."""

import torch
from torch import Tensor, nn

from modeling_haplovl.configuration_haplovl import HaploVLPreDecoderConfig
from modeling_haplovl.tiling import get_token_grid, get_unpadded_window
from pixelvl_core.errors import InputError
from pixelvl_core.media.patches import merge_patches
from pixelvl_core.processing.view_layout import Size


def remove_padding(canvas: Tensor, size: Size, max_patches: int | None) -> Tensor:
    """Crop a canvas to the patches that the image covers, and downsample them if they exceed `max_patches`.

    Args:
        canvas: [rows, cols, width] patch embeddings.
        size: The image's original (height, width).
        max_patches: The configuration's `max_grid_patches`.

    Returns:
        [token_rows, token_cols, width] embeddings.
    """
    window = get_unpadded_window(size, (canvas.shape[0], canvas.shape[1]))
    cropped = canvas[window]
    grid = get_token_grid(window, max_patches)
    if grid == cropped.shape[:2]:
        return cropped
    return nn.functional.interpolate(cropped.permute(2, 0, 1)[None], grid, mode="bilinear")[0].permute(1, 2, 0)


def _get_embedding_weight(embedding: nn.Embedding, device: torch.device) -> Tensor:
    """Return the weight of `embedding`. An offloaded module loads its weight only during a forward call."""
    if embedding.weight.is_meta:
        return embedding(torch.arange(embedding.num_embeddings, device=device))
    return embedding.weight


class HaploVLPatchEmbedding(nn.Module):
    """A linear projection of each patch, plus the ViT's position embeddings, which repeat for every tile."""

    def __init__(self, config: HaploVLPreDecoderConfig) -> None:
        super().__init__()
        self.config = config
        self.patch_proj = nn.Linear(3 * config.patch_size**2, config.hidden_size, bias=config.patch_bias)
        self.position_table = nn.Embedding(config.tile_patches**2, config.hidden_size)
        self.newline = nn.Embedding(1, config.hidden_size) if config.image_newline else None

    def forward(
        self, pixel_values: Tensor, grids: list[list[int]], image_sizes: list[Size] | None = None
    ) -> list[Tensor]:
        """Embed the patches of several views or videos.

        Args:
            pixel_values: [patches, patch_size**2 * 3].
            grids: The (frames, rows, cols) of each view or video.
            image_sizes: The (height, width) of each view's content, or `None` for videos.

        Returns:
            [tokens, merge_size**2 * hidden_size] embeddings for each entry of `grids`.
        """
        side = self.config.tile_patches
        position_embeddings = _get_embedding_weight(self.position_table, pixel_values.device)
        for _, rows, cols in grids:
            if rows % side or cols % side or (self.config.gated_fusion and rows * cols != side**2):
                raise InputError(
                    f"A view has {rows} x {cols} patches, but a tile has {side} x {side}. Use the model's processor."
                )
        patches = self.patch_proj(pixel_values.to(position_embeddings.device, position_embeddings.dtype))
        embeddings = []
        for index, view in enumerate(patches.split([frames * rows * cols for frames, rows, cols in grids])):
            cols = grids[index][2]  # a video's frames are stacked vertically
            tiles = view.view(-1, side, cols // side, side, view.shape[1])
            canvas = (tiles + position_embeddings.view(side, 1, side, -1)).flatten(2, 3).flatten(0, 1)
            if image_sizes is not None:
                canvas = remove_padding(canvas, image_sizes[index], self.config.max_grid_patches)
            token_rows = merge_patches(canvas, self.config.merge_size)
            if image_sizes is None:  # a video is a single row, with one newline at its end
                token_rows = token_rows.flatten(0, 1)[None]
            if self.newline is not None:
                newlines = _get_embedding_weight(self.newline, token_rows.device).expand(len(token_rows), 1, -1)
                token_rows = torch.cat([token_rows, newlines], 1)
            embeddings.append(token_rows.flatten(0, 1))
        return embeddings
