"""HaploVL's image processor."""

import math
from dataclasses import replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers.image_utils import SizeDict

from modeling_haplovl.tiling import CanvasLayout, compute_canvas_layout
from pixelvl_core.processing.image_processor import ImagesWithLayouts, ViewImageProcessor, ViewKwargs, get_longest_edge
from pixelvl_core.processing.view_layout import Size, Tiling, ViewLayout, compute_square_layout, get_tiling
from pixelvl_core.storage.bundling import PrivateHubMixin


class HaploVLImageProcessorKwargs(ViewKwargs, total=False):  # type: ignore[call-arg]
    """The settings of `HaploVLImageProcessor`, in addition to those of `ViewKwargs`.

    Args:
        tile_size (`int`, *optional*, defaults to 336):
            The side of a tile, in pixels. Must match the model's `pre_config`.
        image_newline (`bool`, *optional*, defaults to `True`):
            Whether a newline token follows each row. Must match the model's `pre_config`.
        max_grid_patches (`int`, *optional*):
            The patch count to which a larger canvas is downsampled. Must match the model's `pre_config`.
        image_grid_pinpoints (`list[list[int]]`, *optional*):
            The [height, width] of the canvases that a split image may be fitted to. If unset, each tile is a separate
            view and the entire image follows, as in SmolVLM.
        size (`dict[str, int]`, *optional*):
            `{"longest_edge": n}`, the length to which the longer side is scaled first. It does not apply to canvases.
    """

    tile_size: int
    image_newline: bool
    max_grid_patches: int | None
    image_grid_pinpoints: list[list[int]] | None


class HaploVLBaseImageProcessor(ViewImageProcessor):
    """The settings and resizing shared by the image processor and the video processor."""

    patch_size = 14
    merge_size = 1
    tile_size = 336
    image_newline = True

    def _needs_pillow(self, resample: int | None) -> bool:
        # The released checkpoints were trained on Pillow's bicubic, which rounds a little differently.
        return resample == Image.Resampling.BICUBIC or super()._needs_pillow(resample)

    def _compute_square_layout(self, size: Size, settings: dict[str, Any], tiling: Tiling | None) -> ViewLayout:
        token_size = settings["patch_size"] * settings["merge_size"]
        longest_edge = get_longest_edge(
            settings["size"], "A tile's size is fixed; set do_image_splitting for more detail."
        )
        return compute_square_layout(size, settings["tile_size"] // token_size, token_size, longest_edge, tiling)


class HaploVLImageProcessor(PrivateHubMixin, HaploVLBaseImageProcessor):
    """Converts images to `pixel_values`, `image_grid_thw` and `image_sizes`.

    Args:
        **kwargs: The settings in `HaploVLImageProcessorKwargs`. A call can override each of them.
    """

    valid_kwargs = HaploVLImageProcessorKwargs
    model_input_names = ["pixel_values", "image_grid_thw", "image_sizes"]

    do_image_splitting = False
    do_upscale = True

    def get_layout(self, size: Size, /, **kwargs: Any) -> ViewLayout:
        settings = self._merge_and_standardize_kwargs(**kwargs)
        tiling = get_tiling(settings)
        has_newlines = settings["image_newline"]
        canvases = settings["image_grid_pinpoints"]
        if tiling and canvases:
            if tiling.max_tiles:
                tile_size = settings["tile_size"]
                max_area = tiling.max_tiles * tile_size**2
                canvases = [canvas for canvas in canvases if math.prod(canvas) <= max_area] or [[tile_size, tile_size]]
            return compute_canvas_layout(
                size, canvases, settings["patch_size"], settings["max_grid_patches"], has_newlines
            )
        return replace(self._compute_square_layout(size, settings, tiling), has_newlines=has_newlines)

    def _build_model_inputs(self, images: ImagesWithLayouts, settings: dict[str, Any]) -> dict[str, Tensor]:
        """Add `image_sizes`, the shape of each view's content, from which the model computes the padding."""
        sizes = [
            image.shape[1:] if isinstance(layout, CanvasLayout) else (settings["tile_size"],) * 2
            for image, layout in images
            for _ in range(layout.view_count)
        ]
        return {**super()._build_model_inputs(images, settings), "image_sizes": torch.tensor(sizes)}

    def _extract_views(self, image: Tensor, layout: ViewLayout, settings: dict[str, Any]) -> list[Tensor]:
        if not isinstance(layout, CanvasLayout):
            return super()._extract_views(image, layout, settings)
        tile_size, resample = settings["tile_size"], settings["resample"]
        image = self.resize(image, SizeDict(*layout.resize_steps[0]), resample)
        # The padding is symmetric, as in the released models, so with an odd remainder the last tiles are stretched.
        top, left = (
            (canvas_side - side) // 2 for canvas_side, side in zip(layout.canvas, image.shape[1:], strict=True)
        )
        rows = torch.nn.functional.pad(image, (left, left, top, top)).split(tile_size, 1)
        resized_rows = []
        for row in rows:
            tiles = [self.resize(tile, SizeDict(tile_size, tile_size), resample) for tile in row.split(tile_size, 2)]
            resized_rows.append(torch.cat(tiles, 2))
        return [torch.cat(resized_rows, 1)]

    def _extract_pixel_patches(self, view: Tensor, layout: ViewLayout) -> Tensor:
        if isinstance(layout, CanvasLayout):
            rows, cols = (slice(side.start * self.patch_size, side.stop * self.patch_size) for side in layout.window)
            view = view[:, rows, cols]
        return super()._extract_pixel_patches(view, layout)
