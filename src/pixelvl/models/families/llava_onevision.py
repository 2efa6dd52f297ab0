"""LLaVA-OneVision: the whole image, and then, if it is the only one, a canvas of tiles with newlines."""

import math

import torch
from torch import Tensor
from transformers.models import llava_onevision  # which loads its modules when they are first used

from pixelvl.models.families.stock_family import StockFamily
from pixelvl.models.families.views import PIXEL_VALUE_NAMES, View, create_square_views
from pixelvl.models.protocols import Inputs, Processor
from pixelvl_core.media.patches import from_patches, to_patches


class LlavaOnevision(StockFamily):
    model_types = ("llava_onevision",)
    processor_classes = ("LlavaOnevisionProcessor",)
    paths = StockFamily.paths | {"model.image_newline": "projector"}
    needs_fixed_frame_count = True
    tiles_only_single_images = True

    def extract_views(self, processor: Processor, inputs: Inputs, kind: str) -> list[View]:
        pixels = inputs[PIXEL_VALUE_NAMES[kind]]
        grid_side = math.isqrt(processor.num_image_tokens)
        patch_size = pixels.shape[-1] // grid_side
        if kind == "video":  # frames are pooled to half their side, and one newline token ends a video
            views = []
            for video in pixels:
                *frames, last_frame = create_square_views(video, math.ceil(grid_side / 2) ** 2, patch_size)
                views += [*frames, last_frame._replace(trailing_tokens=1)]
            return views
        if len(pixels) > 1:
            return create_square_views(pixels[:, 0], grid_side**2, patch_size, trailing_tokens=1)
        global_view, *tiles = create_square_views(pixels[0], grid_side**2, patch_size)
        image_size = inputs["image_sizes"][0]
        max_tokens = int(processor.vision_aspect_ratio.removeprefix("anyres_max_")) * grid_side**2
        _, tiles_per_row = llava_onevision.modeling_llava_onevision.get_anyres_image_grid_shape(
            image_size, processor.image_processor.image_grid_pinpoints, pixels.shape[-1]
        )
        return [global_view, _create_canvas_view(tiles, tiles_per_row, patch_size, image_size, max_tokens)]


def _create_canvas_view(
    tiles: list[View], tiles_per_row: int, patch_size: int, image_size: Tensor, max_tokens: int
) -> View:
    """Join the tiles and remove the padding patches. The model downsamples a grid well above `max_tokens`."""
    tile_pixels = torch.stack([tile.pixels.permute(1, 2, 0) for tile in tiles])
    canvas = from_patches(tile_pixels.unflatten(0, (-1, tiles_per_row)))
    padded_patches = to_patches(canvas, patch_size).flatten(2).permute(2, 0, 1)  # [values, rows, columns]
    patches = llava_onevision.modeling_llava_onevision.unpad_image(padded_patches, image_size).permute(1, 2, 0)
    row_count, column_count = patches.shape[:2]
    ratio = math.sqrt(row_count * column_count / max_tokens)
    if ratio > 1.1:  # as in the model's `pack_image_features`
        row_count, column_count = int(row_count // ratio), int(column_count // ratio)
    pixels = from_patches(patches.unflatten(2, (patch_size, patch_size, 3)))
    return View(pixels, row_count, column_count, row_end_tokens=1)
